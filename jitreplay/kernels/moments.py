"""Sums over one field of many rows, which are read where they lie."""

from jitreplay.kernels.compiler.arguments import ByteArray, Float64Array, Int64Array, Struct
from jitreplay.kernels.compiler.decorators import helper, kernel
from jitreplay.kernels.intrinsics.numbers import FLOAT32, FLOAT64, UINT8, load_number
from jitreplay.kernels.intrinsics.primitives import (
    LOCAL,
    bytes_at,
    finish_reads,
    float32s_at,
    float64s_at,
    local_floats,
    prefetch_row,
    slice_of,
    start_of,
)

_LINE = 64
_GROUP = 32  # rows that are summed together, some columns at a time, while the next group is prefetched


class Sums(Struct):
    """For each of a field's numbers. The sums are of its distances from `shifts`, which keeps them small."""

    shifts: Float64Array
    sums: Float64Array
    squares: Float64Array
    lowest: Float64Array  # these two pass over NaN
    highest: Float64Array


@helper
def _number(row: int, count: int, j: int, code: int, size: int) -> float:
    """An item of an array can be loaded with its neighbours, which `load_number`'s can't."""
    if code == FLOAT32:
        return float(float32s_at(row, count)[j])
    if code == FLOAT64:
        return float(float64s_at(row, count)[j])
    if code == UINT8:
        return float(bytes_at(row, count)[j])
    return load_number(row + j * size, code)


@helper
def _add_tile(out: Sums, data: ByteArray, starts: Int64Array, first: int, code: int, size: int) -> None:
    """Take a group of rows' numbers from the `first` on. The loop vectorises only with its sums on the stack."""
    shifts, sums, squares = local_floats(), local_floats(), local_floats()
    lowest, highest, count = local_floats(), local_floats(), min(len(out.sums) - first, LOCAL)
    for j in range(count):
        shifts[j], lowest[j], highest[j] = out.shifts[first + j], out.lowest[first + j], out.highest[first + j]
        sums[j] = squares[j] = 0.0
    for i in range(min(len(starts), _GROUP)):
        ahead, at = starts[min(i + _GROUP, len(starts) - 1)] + first * size, 0
        while at < count * size:
            prefetch_row(data, ahead + at)
            at += _LINE
        prefetch_row(data, ahead + count * size - 1)
        row = start_of(data) + starts[i] + first * size
        for j in range(count):
            value, low, high = _number(row, count, j, code, size), lowest[j], highest[j]
            distance = value - shifts[j]
            sums[j] += distance
            squares[j] += distance * distance
            lowest[j] = value if value < low else low
            highest[j] = value if value > high else high
    for j in range(count):
        out.sums[first + j] += sums[j]
        out.squares[first + j] += squares[j]
        out.lowest[first + j], out.highest[first + j] = lowest[j], highest[j]


@kernel
def sum_rows(out: Sums, data: ByteArray, starts: Int64Array, code: int, size: int) -> None:
    """Fill `out` from the values at these places in `data`, of which there is at least one. Each has some numbers."""
    finish_reads()
    for j in range(len(out.sums)):
        first = load_number(start_of(data) + starts[0] + j * size, code)
        out.shifts[j] = first if first - first == 0 else 0.0
        out.sums[j] = out.squares[j] = 0.0
        out.lowest[j] = out.highest[j] = first
    for done in range(0, len(starts), _GROUP):
        rest = slice_of(starts, done, len(starts) - done)
        for column in range(0, len(out.sums), LOCAL):
            if code == FLOAT32:  # the usual dtypes get loops of their own
                _add_tile(out, data, rest, column, FLOAT32, 4)
            elif code == FLOAT64:
                _add_tile(out, data, rest, column, FLOAT64, 8)
            elif code == UINT8:
                _add_tile(out, data, rest, column, UINT8, 1)
            else:
                _add_tile(out, data, rest, column, code, size)
    finish_reads()  # the caller goes on to look whether the steps are still held
