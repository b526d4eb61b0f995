"""Read and write one real number whose dtype is known only at run time, each as plain Python and as instructions."""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from jitreplay.kernels.compiler.arguments import WORD
from jitreplay.kernels.intrinsics.primitives import INT32, bytes_at, emits

# A dtype's code is its position here, from 1. Other dtypes have the code 0, which matches nothing.
DTYPES = [np.dtype(name) for name in "i8 i4 i2 i1 u8 u4 u2 u1 ? f8 f4 f2 V2 c8 c16".split()]
INT64, UINT64, UINT8, BOOL, FLOAT64, FLOAT32, FLOAT16, BFLOAT16 = 1, 5, 8, 9, 10, 11, 12, 13  # numpy has no bfloat16

_DOUBLE, _FLOAT = ir.DoubleType(), ir.FloatType()


def code_of(dtype: np.dtype[Any]) -> int:
    return DTYPES.index(dtype) + 1 if dtype in DTYPES and dtype.kind != "V" else 0


def load_number(address: int, code: int) -> float:
    """The number at an address, which needn't be aligned. The code is at most `BFLOAT16`."""
    data = bytes_at(address, DTYPES[code - 1].itemsize)
    if code == BFLOAT16:
        return float((data.view(np.uint16).astype(np.uint32) << 16).view(np.float32)[0])
    return float(data[0] != 0 if code == BOOL else data.view(DTYPES[code - 1])[0])


def store_number(address: int, code: int, value: float) -> None:
    """Write a number that the dtype can hold, or round to. The code is at most `FLOAT32`."""
    bytes_at(address, DTYPES[code - 1].itemsize).view(DTYPES[code - 1])[0] = value


def _switch(builder: Any, code: Any, last: int, emit_case: Callable[[int, np.dtype[Any]], None]) -> None:
    end = builder.append_basic_block()
    switch = builder.switch(code, end)
    for case in range(1, last + 1):
        block = builder.append_basic_block()
        switch.add_case(WORD(case), block)
        builder.position_at_end(block)
        emit_case(case, DTYPES[case - 1])
        builder.branch(end)
    builder.position_at_end(end)


def _from_float16(builder: Any, bits: Any) -> Any:
    """By arithmetic, since the instruction for it needs a library on some processors."""
    bits = builder.zext(bits, WORD)
    size = builder.and_(bits, WORD(0x7FFF))
    wide = builder.shl(size, WORD(42))  # the same bits in a float64, whose exponent has a larger bias
    finite = builder.bitcast(builder.fmul(builder.bitcast(wide, _DOUBLE), _DOUBLE(2.0**1008)), WORD)
    wide = builder.select(builder.icmp_signed("<", size, WORD(0x7C00)), finite, builder.or_(wide, WORD(0x7FF << 52)))
    return builder.bitcast(builder.or_(wide, builder.shl(builder.xor(bits, size), WORD(48))), _DOUBLE)


@emits(load_number)
def _load_number(context: Any, builder: Any, address: Any, code: Any) -> Any:
    result = cgutils.alloca_once(builder, _DOUBLE)

    def emit_case(case: int, dtype: np.dtype[Any]) -> None:
        bits = builder.load(builder.inttoptr(address, ir.IntType(8 * dtype.itemsize).as_pointer()), align=1)
        if case == FLOAT64:
            value = builder.bitcast(bits, _DOUBLE)
        elif case == FLOAT16:
            value = _from_float16(builder, bits)
        elif case in (FLOAT32, BFLOAT16):
            bits = builder.shl(builder.zext(bits, INT32), INT32(32 - 8 * dtype.itemsize))
            value = builder.fpext(builder.bitcast(bits, _FLOAT), _DOUBLE)
        elif case == BOOL:
            value = builder.uitofp(cgutils.is_not_null(builder, bits), _DOUBLE)
        else:
            value = (builder.sitofp if dtype.kind == "i" else builder.uitofp)(bits, _DOUBLE)
        builder.store(value, result)

    _switch(builder, code, BFLOAT16, emit_case)
    return builder.load(result)


@emits(store_number)
def _store_number(context: Any, builder: Any, address: Any, code: Any, value: Any) -> None:
    def emit_case(case: int, dtype: np.dtype[Any]) -> None:
        if dtype.kind == "f":
            stored = value if case == FLOAT64 else builder.fptrunc(value, _FLOAT)
        else:
            stored = builder.trunc(builder.fptosi(value, WORD), ir.IntType(8 * dtype.itemsize))
        builder.store(stored, builder.inttoptr(address, stored.type.as_pointer()), align=1)

    _switch(builder, code, FLOAT32, emit_case)
