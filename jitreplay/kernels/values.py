"""Read a user's number, array, CPU tensor or nested lists of them, with no Python.

This only ever accepts what `fields.casting` would accept with the same result. Whatever it doesn't recognise goes
there, and so do all refusals. Objects are given by address.
"""

import math

from jitreplay.kernels.compiler.arguments import OBJECT_BODY, ByteArray, Int64Array
from jitreplay.kernels.compiler.decorators import helper, kernel
from jitreplay.kernels.interpreter import (
    ARRAY_DATA,
    ARRAY_DTYPE,
    ARRAY_RANK,
    ARRAY_SHAPE,
    ARRAY_STRIDES,
    CPP_WORD,
    DESCRIBE,
    DTYPE_LETTERS,
    DTYPE_NUMBERS,
    EXACT,
    INFERENCE_KEYS,
    KEYS_WORD,
    LOW_HALF,
    PLAIN_KEYS,
    TENSOR,
    TYPE,
    Interpreter,
)
from jitreplay.kernels.intrinsics.copies import move_bytes
from jitreplay.kernels.intrinsics.numbers import BFLOAT16, BOOL, FLOAT32, FLOAT64, INT64, load_number, store_number
from jitreplay.kernels.intrinsics.objects import (
    address_of,
    as_int64,
    call_for_status,
    clear_error,
    length_of,
    list_item,
    tuple_item,
)
from jitreplay.kernels.intrinsics.primitives import float32s_at, float64s_at, local_ints, start_of, word_at

# Sets of dtypes, with a bit for each code.
ANY_DTYPE, INTEGERS, BOOLS, REALS = -2, (1 << BOOL) - 2, 1 << BOOL, (2 << BFLOAT16) - 2

# The words that `find_array` fills. The first six lie as in DLPack's `DLTensor`.
DATA, DEVICE, RANK, SHAPE, STRIDES, OFFSET, STRIDE_UNIT, NUMBER, OVERFLOW = range(9)

_BIG_ENDIAN = ord(">")
_FLOAT32_OVERFLOW = 2.0**128 - 2.0**103  # the smallest number that rounds to infinity
_MOST_CONVERTED = 2**13  # numbers of one array that go one by one; past this numpy is faster, for all its overhead


@helper
def _find_tensor(python: Interpreter, obj: int, found: Int64Array) -> int:
    keys = word_at(word_at(obj, python.torch[CPP_WORD]), python.torch[KEYS_WORD])
    if (keys != python.torch[PLAIN_KEYS]) & (keys != python.torch[INFERENCE_KEYS]):
        return 0
    if call_for_status(python.torch[DESCRIBE], obj, start_of(found)):
        clear_error()
        return 0
    kind, size, lanes = (found[RANK] >> 32) & 0xFF, (found[RANK] >> 43) & 31, found[RANK] >> 48
    if (kind > 7) | (lanes != 1) | (found[DATA] == 0):
        return 0
    found[DATA] += found[OFFSET]
    found[RANK] &= LOW_HALF
    found[STRIDE_UNIT] = size
    return python.dlpack_codes[32 * kind + size]


@kernel
def find_array(python: Interpreter, obj: int, found: Int64Array) -> int:
    """Say where a number, an array or a tensor has its items. Returns its dtype's code, or 0 for anything else."""
    kind = word_at(obj, TYPE)
    if kind == python.array:
        found[DATA], found[RANK] = word_at(obj, ARRAY_DATA), word_at(obj, ARRAY_RANK) & LOW_HALF
        found[SHAPE], found[STRIDES], found[STRIDE_UNIT] = word_at(obj, ARRAY_SHAPE), word_at(obj, ARRAY_STRIDES), 1
        letters = word_at(word_at(obj, ARRAY_DTYPE), DTYPE_LETTERS)
        if ((letters >> 16) & 0xFF == _BIG_ENDIAN) | (letters >> 32 >= DTYPE_NUMBERS) | (letters < 0):
            return 0
        return python.numpy_codes[letters >> 32]
    if kind == python.torch[TENSOR]:
        return _find_tensor(python, obj, found)
    found[DATA], found[RANK], found[OVERFLOW] = obj + 8 * OBJECT_BODY, 0, 0
    if (kind == python.integer) | (kind == python.boolean):
        found[DATA], found[NUMBER] = start_of(found) + 8 * NUMBER, as_int64(obj, start_of(found) + 8 * OVERFLOW)
        return 0 if found[OVERFLOW] else INT64 if kind == python.integer else BOOL
    for i in range(len(python.scalars)):
        if kind == python.scalars[i]:
            return python.scalar_codes[i]
    return 0


@helper
def convert_numbers(
    python: Interpreter, source: int, stride: int, code: int, target: int, wanted: int, count: int
) -> bool:
    """Lay numbers that lie `stride` bytes apart end to end, in the wanted dtype. False if it can't hold one."""
    size = python.sizes[wanted]
    if (code == FLOAT64) & (wanted == FLOAT32) & (stride == 8):  # the common case, as a loop that vectorises
        overflows = False
        for i in range(count):
            value = float32s_at(target, count)[i] = float64s_at(source, count)[i]
            overflows |= (abs(value) >= _FLOAT32_OVERFLOW) & (abs(value) < math.inf)
        return not overflows
    if (count > _MOST_CONVERTED) | ((code != wanted) & ((code > BFLOAT16) | (wanted > FLOAT32))):
        return False
    for i in range(count):
        if code == wanted:
            move_bytes(target + i * size, source + i * stride, size)
            continue
        value = load_number(source + i * stride, code)
        if wanted <= BOOL:
            fits = python.lowest[wanted] <= value <= python.highest[wanted] and value == int(value)
        else:
            fits = (wanted == FLOAT64) | (abs(value) < _FLOAT32_OVERFLOW) | (abs(value) == math.inf) | (value != value)
        if not fits or (code < BOOL) & (abs(value) >= EXACT):
            return False
        store_number(target + i * size, wanted, value)
    return True


@helper
def _is_list(python: Interpreter, obj: int) -> bool:
    return (word_at(obj, TYPE) == python.list) | (word_at(obj, TYPE) == python.tuple)


@helper
def _item(python: Interpreter, items: int, index: int) -> int:
    return list_item(items, index) if word_at(items, TYPE) == python.list else tuple_item(items, index)


@kernel
def read_value(python: Interpreter, value: int, shape: Int64Array, wanted: int, accepted: int, room: ByteArray) -> int:
    """The address of a value's numbers, in order and in the wanted dtype, or 0. It is `room`'s if they had to move.

    The value must have this shape, and dtypes among those `accepted`. It moves a run along its last axis at a time.
    """
    if wanted == 0:
        return 0
    found, index = local_ints(), local_ints()
    rank, size, done = len(shape), python.sizes[wanted], 0
    count = 1
    for axis in range(rank):
        index[axis] = 0
        count *= shape[axis]
    while True:
        obj, depth = value, 0
        while _is_list(python, obj):
            if (depth == rank) | (count == 0) or length_of(obj) != shape[depth]:
                return 0
            obj = _item(python, obj, index[depth])
            depth += 1
        code = find_array(python, obj, found)
        if ((accepted >> code) & 1 == 0) | (found[RANK] != rank - depth):
            return 0
        # The last axes over which the items lie evenly apart make one run. `source` becomes the present run's start.
        source, stride, run, outer = found[DATA], python.sizes[code], 1, rank
        for axis in range(rank - 1, depth - 1, -1):
            if word_at(found[SHAPE], axis - depth) != shape[axis]:
                return 0
            step = word_at(found[STRIDES], axis - depth) * found[STRIDE_UNIT]
            if (outer == axis + 1) & ((run == 1) | (shape[axis] == 1) | (step == run * stride)):
                stride = step if (run == 1) & (shape[axis] > 1) else stride
                run, outer = run * shape[axis], axis
            source += index[axis] * step
        is_whole = (depth == 0) & (run == count) & (source != start_of(found) + 8 * NUMBER)
        if is_whole & (code == wanted) & (stride == size):
            return source
        if (count * size > len(room)) | (count == 0) | ((outer > depth) & (count > _MOST_CONVERTED)):
            return 0
        if not convert_numbers(python, source, stride, code, start_of(room) + done * size, wanted, run):
            return 0
        done += run
        if done == count:
            return start_of(room)
        index[outer - 1] += 1
        while index[outer - 1] == shape[outer - 1]:
            index[outer - 1] = 0
            outer -= 1
            index[outer - 1] += 1


@kernel
def read_shape(python: Interpreter, value: int, shape: Int64Array) -> int:
    """Write the first `len(shape)` axes of a value, going by its lists' first items. Returns its rank, or -1."""
    found, rank = local_ints(), 0
    while _is_list(python, value):
        if (rank == len(shape)) | (length_of(value) == 0):
            return rank + 1 if length_of(value) else -1
        shape[rank] = length_of(value)
        value = _item(python, value, 0)
        rank += 1
    if not find_array(python, value, found):
        return -1
    for axis in range(rank, rank + found[RANK]):
        if axis < len(shape):
            shape[axis] = word_at(found[SHAPE], axis - rank)
    return rank + found[RANK]


@kernel
def data_address(array: object) -> int:
    """`array.ctypes.data`, ten times faster."""
    return word_at(address_of(array), ARRAY_DATA)
