"""Check one step's values where they lie, as a C extension would, so that `add` runs no Python per field.

This only ever accepts values that `jitreplay.casting` would accept with the same result. Whatever it doesn't
recognise goes there, and so do all refusals.
"""

import math
import sys
from typing import Any

import numpy as np

from jitreplay.kernels.compiler.arguments import Float32Array, Int64Array, Struct
from jitreplay.kernels.compiler.decorators import helper, kernel
from jitreplay.kernels.intrinsics.objects import address_of, as_int64, dict_item, length_of, tuple_item
from jitreplay.kernels.intrinsics.primitives import bytes_at, float64s_at, int64s_at, slice_of, start_of

# Words of a Python object: its type ends the header, and its own members follow.
_BODY = object.__basicsize__ // 8
_TYPE = _BODY - 1
_DATA, _NDIM, _DIMS, _DESCR, _FLAGS = (_BODY + i for i in (0, 1, 2, 5, 6))  # numpy's PyArrayObject
_PLAIN = 0x101  # C-contiguous and aligned
_LOW_HALF = 0xFFFFFFFF
_BIG_ENDIAN = ord(">")
_FLOAT32_OVERFLOW = 2.0**128 - 2.0**103  # the smallest number that rounds to infinity

# A dtype's code is its position here, from 1. Other dtypes have the code 0, which matches nothing.
DTYPES = [np.dtype(name) for name in "f8 f4 i8 ? u1 i4 f2 i1 i2 u2 u4 u8 c8 c16".split()]
FLOAT64, FLOAT32, INT64, BOOL, UINT8 = range(1, 6)


def code_of(dtype: np.dtype[Any]) -> int:
    return DTYPES.index(dtype) + 1 if dtype in DTYPES else 0


class Python(Struct):
    """The addresses of the types that the fast path knows, in this process."""

    array: int
    integer: int
    true: int
    false: int
    scalars: Int64Array  # types that hold their value right after the header
    scalar_codes: Int64Array
    char_codes: Int64Array  # a dtype's code, by its character


class Intake(Struct):
    """The expected nest of values, with parents before their children, and what each leaf must hold."""

    python: Python
    # Per node.
    parents: Int64Array
    keys: Int64Array  # the address of a dict's key, or `~index` in a tuple
    lengths: Int64Array  # of a container, or -1 for a leaf
    kinds: Int64Array  # two per node: the addresses of the types that a container may have
    objects: Int64Array  # scratch
    # Per leaf.
    nodes: Int64Array
    codes: Int64Array
    dim_starts: Int64Array  # and one more
    dims: Int64Array
    lowest: Int64Array  # the integers that an integer leaf can hold; none for other leaves
    highest: Int64Array
    words: Int64Array  # scratch: two per leaf, for a Python integer
    staging: Float32Array  # scratch: the converted values of float32 leaves
    staging_starts: Int64Array
    sources: Int64Array  # the result: the address of each leaf's bytes


@helper
def _word(address: int, index: int) -> int:
    return int64s_at(address, index + 1)[index]


@helper
def _array_code(intake: Intake, leaf: int, array: int, lanes: int) -> int:
    """The code of an array's dtype, or 0 unless it is plain, native and of the right shape."""
    first, lead = intake.dim_starts[leaf], int(lanes >= 0)
    rank = intake.dim_starts[leaf + 1] - first
    if _word(array, _NDIM) & _LOW_HALF != lead + rank or _word(array, _FLAGS) & _PLAIN != _PLAIN:
        return 0
    for axis in range(-lead, rank):
        if _word(_word(array, _DIMS), lead + axis) != (lanes if axis < 0 else intake.dims[first + axis]):
            return 0
    letters = _word(_word(array, _DESCR), _BODY + 1)  # the dtype's kind, character and byte order
    return 0 if (letters >> 16) & 0xFF == _BIG_ENDIAN else intake.python.char_codes[(letters >> 8) & 0xFF]


@helper
def _to_float32(source: int, code: int, out: Float32Array) -> bool:
    """Convert numbers of a common dtype. False for any other dtype, or if one is too large."""
    count, overflows = len(out), False
    if code == FLOAT64:
        for i in range(count):
            value = float64s_at(source, count)[i]
            out[i] = value
            overflows |= (abs(value) >= _FLOAT32_OVERFLOW) & (abs(value) < math.inf)
    elif code == INT64:
        for i in range(count):
            out[i] = int64s_at(source, count)[i]
    elif code == BOOL or code == UINT8:  # noqa: SIM109 (`in` is slow to compile)
        for i in range(count):
            out[i] = bytes_at(source, count)[i]
    else:
        return False
    return not overflows


@helper
def _take_leaf(intake: Intake, leaf: int, lanes: int) -> bool:
    python, obj, wanted = intake.python, intake.objects[intake.nodes[leaf]], intake.codes[leaf]
    kind, code, source, count = _word(obj, _TYPE), 0, obj + 8 * _BODY, 1
    if kind == python.array:
        code, source = _array_code(intake, leaf, obj, lanes), _word(obj, _DATA)
        count = abs(lanes)
        for axis in range(intake.dim_starts[leaf], intake.dim_starts[leaf + 1]):
            count *= intake.dims[axis]
    elif lanes >= 0 or intake.dim_starts[leaf] < intake.dim_starts[leaf + 1]:
        return False
    elif kind == python.integer or obj == python.true or obj == python.false:
        source = start_of(intake.words) + 16 * leaf
        intake.words[2 * leaf] = as_int64(obj, source + 8)
        code = 0 if intake.words[2 * leaf + 1] else INT64
    else:
        for i in range(len(python.scalars)):
            if kind == python.scalars[i]:
                code = python.scalar_codes[i]
                break
    intake.sources[leaf] = source
    if code == 0 or code == wanted:
        return code != 0
    if wanted == FLOAT32:
        staged = slice_of(intake.staging, intake.staging_starts[leaf], count)
        intake.sources[leaf] = start_of(staged)
        return _to_float32(source, code, staged)
    # A narrower integer is the first bytes of a wider one.
    return code == INT64 and count == 1 and intake.lowest[leaf] <= _word(source, 0) <= intake.highest[leaf]


@kernel
def collect(intake: Intake, values: object, lanes: int) -> bool:
    """Point `sources` at each leaf's bytes, if all are recognised. They last as long as `values` is unchanged.

    Each value has a leading axis of `lanes`, unless that is -1.
    """
    for node in range(len(intake.parents)):
        key = intake.keys[node]
        if node == 0:
            obj = address_of(values)
        elif key < 0:
            obj = tuple_item(intake.objects[intake.parents[node]], ~key)
        else:
            obj = dict_item(intake.objects[intake.parents[node]], key)
        if obj == 0:
            return False
        if intake.lengths[node] >= 0:
            kind = _word(obj, _TYPE)
            if kind != intake.kinds[2 * node] and kind != intake.kinds[2 * node + 1]:
                return False
            if length_of(obj) != intake.lengths[node]:
                return False
        intake.objects[node] = obj
    for leaf in range(len(intake.nodes)):  # noqa: SIM110 (Numba has no generator expressions)
        if not _take_leaf(intake, leaf, lanes):
            return False
    return True


@kernel
def data_address(array: object) -> int:
    """`array.ctypes.data`, ten times faster."""
    return _word(address_of(array), _DATA)


def _layout_is_known() -> bool:
    """Whether this interpreter and this numpy lay their objects out as the kernel above assumes."""
    if sys.implementation.name != "cpython" or sys.byteorder != "little" or sys.maxsize != 2**63 - 1:
        return False
    array, number = np.zeros((2, 3), np.float32), 1.5
    words = int64s_at(id(array), _FLAGS + 1)
    expected = [id(np.ndarray), array.ctypes.data, 2, id(array.dtype), array.flags.num]
    if [words[_TYPE], words[_DATA], words[_NDIM] & _LOW_HALF, words[_DESCR], words[_FLAGS] & _LOW_HALF] != expected:
        return False
    scalar = np.float64(number)
    return bytes(bytes_at(id(array.dtype) + 8 * (_BODY + 1), 3)) == b"ff=" and all(
        float64s_at(id(each) + 8 * _BODY, 1)[0] == number for each in (number, scalar)
    )


def _describe_python() -> Python:
    scalars = {float: FLOAT64} | {dtype.type: code_of(dtype) for dtype in DTYPES}
    char_codes = np.zeros(256, np.int64)
    for char in "?" + np.typecodes["AllInteger"] + np.typecodes["AllFloat"]:
        char_codes[ord(np.dtype(char).char)] = code_of(np.dtype(char))
    return Python(
        array=id(np.ndarray),
        integer=id(int),
        true=id(True),
        false=id(False),
        scalars=np.array([id(kind) for kind in scalars], np.int64),
        scalar_codes=np.array(list(scalars.values()), np.int64),
        char_codes=char_codes,
    )


PYTHON = _describe_python()
AVAILABLE = _layout_is_known()
