"""Machine operations that Python has no words for.

Each is a plain Python function that says what it does, and runs under `NUMBA_DISABLE_JIT=1`, followed by the
instructions that replace it in a kernel.
"""

import ctypes
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin

from jitreplay.kernels.compiler.arguments import (
    WORD,
    ByteArray,
    Float32Array,
    Float64Array,
    Int64Array,
    item_pointer,
    make_flat,
    numba_type,
)

_BYTE = ir.IntType(8)
INT32 = ir.IntType(32)
_DOUBLE = ir.DoubleType()
_ATOMIC = threading.Lock()
LOCAL = 128

Emitter = Callable[..., Any]


def emits(twin: Callable[..., Any]) -> Callable[[Emitter], Emitter]:
    """Register `emit(context, builder, *args)` as the compiled form of `twin`.

    The types come from the twin's annotations. An argument annotated `Any` keeps its type, and a result
    annotated `Any` has the type of the first argument. The last annotation holds for any further arguments.
    """
    *parameters, result = twin.__annotations__.values()

    def register(emit: Emitter) -> Emitter:
        class Typing(AbstractTemplate):
            key = twin

            def generic(self, args: Any, kws: Any) -> Any:
                annotations = parameters + parameters[-1:] * len(args)
                taken = [a if p is Any else numba_type(p) for a, p in zip(args, annotations, strict=False)]
                return (args[0] if result is Any else numba_type(result))(*taken)

        infer_global(twin, types.Function(Typing))

        @lower_builtin(twin, types.VarArg(types.Any))
        def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            value = emit(context, builder, *args)
            return context.get_dummy_value() if result is None else value

        return emit

    return register


def slice_of(array: Any, start: int, count: int) -> Any:
    """A view of `count` items from `start`."""
    return array[start : start + count]


@emits(slice_of)
def _part(context: Any, builder: Any, array: Any, start: Any, count: Any) -> Any:
    moved = builder.insert_value(array, item_pointer(context, builder, array, start, count), 0)
    return builder.insert_value(moved, count, 1)


def start_of(array: Any) -> int:
    """The address of an array's first item."""
    return int(array.ctypes.data)


@emits(start_of)
def _start_of(context: Any, builder: Any, array: Any) -> Any:
    return builder.ptrtoint(builder.extract_value(array, 0), WORD)


def bytes_at(address: int, count: int) -> ByteArray:
    """The memory at an address, as an array."""
    return np.frombuffer(memoryview((ctypes.c_uint8 * int(count)).from_address(int(address))), np.uint8)


def int64s_at(address: int, count: int) -> Int64Array:
    return bytes_at(address, 8 * count).view(np.int64)


def float64s_at(address: int, count: int) -> Float64Array:
    return bytes_at(address, 8 * count).view(np.float64)


def float32s_at(address: int, count: int) -> Float32Array:
    return bytes_at(address, 4 * count).view(np.float32)


def word_at(address: int, index: int) -> int:
    """One of the int64s from an address on."""
    return int(int64s_at(address + 8 * index, 1)[0])


@emits(word_at)
def _word_at(context: Any, builder: Any, address: Any, index: Any) -> Any:
    return builder.load(builder.gep(builder.inttoptr(address, WORD.as_pointer()), [index]))


def _emit_array_at(annotation: Any) -> Emitter:
    return lambda context, builder, *args: make_flat(context, builder, numba_type(annotation), *args)


for _twin in (bytes_at, int64s_at, float64s_at, float32s_at):
    emits(_twin)(_emit_array_at(_twin.__annotations__["return"]))


def local_ints() -> Int64Array:
    """`LOCAL` words of scratch on the calling thread's stack, which may hold anything at first."""
    return np.zeros(LOCAL, np.int64)


def local_floats() -> Float64Array:
    return np.zeros(LOCAL)


def _emit_local(annotation: Any) -> Emitter:
    def emit(context: Any, builder: Any) -> Any:
        with builder.goto_entry_block():
            words = builder.alloca(ir.ArrayType(WORD, LOCAL))
        words.align = 64
        return make_flat(context, builder, numba_type(annotation), words, WORD(LOCAL))

    return emit


emits(local_ints)(_emit_local(Int64Array))
emits(local_floats)(_emit_local(Float64Array))


def prefetch(array: Any, index: int) -> None:
    """Start loading the cache line of `array[index]`. The index may be out of bounds."""


def prefetch_row(array: Any, index: int) -> None:
    """The same, as far as the second-level cache. The non-temporal hint makes a gather of 256 rows a third slower."""


def _emit_prefetch(locality: int) -> Emitter:
    def emit(context: Any, builder: Any, array: Any, index: Any) -> None:
        pointer = builder.bitcast(builder.gep(builder.extract_value(array, 0), [index]), _BYTE.as_pointer())
        signature = ir.FunctionType(ir.VoidType(), [pointer.type, INT32, INT32, INT32])
        function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
        builder.call(function, [pointer, INT32(0), INT32(locality), INT32(1)])  # for a read, of data

    return emit


emits(prefetch)(_emit_prefetch(3))
emits(prefetch_row)(_emit_prefetch(2))


def equal_bytes(a: ByteArray, b: ByteArray, count: int) -> bool:
    return a[:count].tobytes() == b[:count].tobytes()


@emits(equal_bytes)
def _equal_bytes(context: Any, builder: Any, a: Any, b: Any, count: Any) -> Any:
    a, b = (item_pointer(context, builder, array, WORD(0), count) for array in (a, b))
    memcmp = cgutils.get_or_insert_function(builder.module, ir.FunctionType(INT32, [a.type, b.type, WORD]), "memcmp")
    return builder.icmp_signed("==", builder.call(memcmp, [a, b, count]), INT32(0))


def load_word(data: ByteArray, at: int) -> int:
    """The int64 in eight bytes, which needn't be aligned."""
    return int(data[at : at + 8].view(np.int64)[0])


@emits(load_word)
def _load_word(context: Any, builder: Any, data: Any, at: Any) -> Any:
    return builder.load(builder.bitcast(item_pointer(context, builder, data, at, WORD(8)), WORD.as_pointer()), align=1)


def trailing_zeros(bits: int) -> int:
    """The position of the lowest bit that is set. One is."""
    return (int(bits) & -int(bits)).bit_length() - 1


@emits(trailing_zeros)
def _trailing_zeros(context: Any, builder: Any, bits: Any) -> Any:
    return builder.cttz(bits, ir.IntType(1)(1))


def count_ones(bits: int) -> int:
    return (int(bits) % 2**64).bit_count()


@emits(count_ones)
def _count_ones(context: Any, builder: Any, bits: Any) -> Any:
    return builder.ctpop(bits)


def load_acquire(words: Int64Array, index: int) -> int:
    """Read a word. Whatever was written before its `store_release` is visible afterwards."""
    return words[index]


@emits(load_acquire)
def _load_acquire(context: Any, builder: Any, words: Any, index: Any) -> Any:
    return builder.load_atomic(item_pointer(context, builder, words, index), "acquire", 8)


def store_release(words: Int64Array, index: int, value: int) -> None:
    """Write a word, after all earlier writes."""
    words[index] = value


@emits(store_release)
def _store_release(context: Any, builder: Any, words: Any, index: Any, value: Any) -> None:
    builder.store_atomic(value, item_pointer(context, builder, words, index), "release", 8)


def fetch_add(words: Int64Array, index: int, amount: int) -> int:
    """Add to a word atomically, after all earlier writes. Returns its old value."""
    with _ATOMIC:
        words[index] += amount
        return words[index] - amount


@emits(fetch_add)
def _fetch_add(context: Any, builder: Any, words: Any, index: Any, amount: Any) -> Any:
    return builder.atomic_rmw("add", item_pointer(context, builder, words, index), amount, "seq_cst")


def finish_reads() -> None:
    """Complete all earlier reads before any later one."""


@emits(finish_reads)
def _finish_reads(context: Any, builder: Any) -> None:
    builder.fence("acquire")


def finish_writes() -> None:
    """Complete all earlier writes before any later one."""


@emits(finish_writes)
def _finish_writes(context: Any, builder: Any) -> None:
    builder.fence("release")


def bits_of(value: float) -> int:
    return int(np.float64(value).view(np.int64))


@emits(bits_of)
def _bits_of(context: Any, builder: Any, value: Any) -> Any:
    return builder.bitcast(value, WORD)


def from_bits(bits: int) -> float:
    return float(np.int64(bits).view(np.float64))


@emits(from_bits)
def _from_bits(context: Any, builder: Any, bits: Any) -> Any:
    return builder.bitcast(bits, _DOUBLE)


def shift_right(bits: int, count: int) -> int:
    """Shift 64 bits, filling with zeros."""
    return (int(bits) % 2**64) >> int(count)


@emits(shift_right)
def _shift_right(context: Any, builder: Any, bits: Any, count: Any) -> Any:
    return builder.lshr(bits, count)


def shift_left(bits: int, count: int) -> int:
    """Shift 64 bits, dropping those that leave."""
    return wrapping_product(bits, 1 << int(count))


@emits(shift_left)
def _shift_left(context: Any, builder: Any, bits: Any, count: Any) -> Any:
    return builder.shl(bits, count)


def wrapping_product(a: int, b: int) -> int:
    """The low 64 bits of a product."""
    return (int(a) * int(b) + 2**63) % 2**64 - 2**63


@emits(wrapping_product)
def _wrapping_product(context: Any, builder: Any, a: Any, b: Any) -> Any:
    return builder.mul(a, b)


def select(a: Any, condition: bool, b: Any) -> Any:
    """`a if condition else b` with no branch, for conditions that can't be predicted. Both have one type."""
    return a if condition else b


@emits(select)
def _pick(context: Any, builder: Any, a: Any, condition: Any, b: Any) -> Any:
    value = builder.select(condition, a, b)
    value.set_metadata("unpredictable", builder.module.add_metadata([]))
    return value


def polynomial(x: float, coefficients: Any) -> float:
    """Evaluate a tuple of coefficients, lowest power first, pairing terms so that they run side by side."""
    return _estrin(x, list(coefficients), lambda a, b: a + b, lambda a, b: a * b)


@emits(polynomial)
def _polynomial(context: Any, builder: Any, x: Any, coefficients: Any) -> Any:
    return _estrin(x, cgutils.unpack_tuple(builder, coefficients), builder.fadd, builder.fmul)


def _estrin(x: Any, terms: list[Any], add: Emitter, multiply: Emitter) -> Any:
    while len(terms) > 1:
        pairs = [terms[i : i + 2] for i in range(0, len(terms), 2)]
        terms = [add(pair[0], multiply(pair[1], x)) if len(pair) == 2 else pair[0] for pair in pairs]
        x = multiply(x, x)
    return terms[0]
