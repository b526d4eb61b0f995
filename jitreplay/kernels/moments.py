"""Sums over one field of many rows, which are read where they lie."""

from jitreplay.kernels.compiler.arguments import ByteArray, Float64Array, Int64Array, Struct
from jitreplay.kernels.compiler.decorators import helper, kernel
from jitreplay.kernels.intrinsics.numbers import FLOAT32, FLOAT64, UINT8, load_number
from jitreplay.kernels.intrinsics.primitives import finish_reads, prefetch_row, start_of

_LINE = 64
_AHEAD = 16  # rows between a prefetch and its use
_MOST_PREFETCHED = 512  # bytes of a row; the processor follows a longer one by itself


class Sums(Struct):
    """For each of a field's numbers. The sums are of its distances from `shifts`, which keeps them small."""

    shifts: Float64Array
    sums: Float64Array
    squares: Float64Array
    lowest: Float64Array  # these two pass over NaN
    highest: Float64Array


@helper
def _add_rows(out: Sums, data: ByteArray, starts: Int64Array, code: int, size: int) -> None:
    shifts, sums, squares, lowest, highest = out.shifts, out.sums, out.squares, out.lowest, out.highest
    reach = min(len(sums) * size, _MOST_PREFETCHED)
    for i in range(len(starts)):
        ahead, at = starts[min(i + _AHEAD, len(starts) - 1)], 0
        while at < reach:
            prefetch_row(data, ahead + at)
            at += _LINE
        prefetch_row(data, ahead + reach - 1)
        row = start_of(data) + starts[i]
        for j in range(len(sums)):
            value = load_number(row + j * size, code)
            distance = value - shifts[j]
            sums[j] += distance
            squares[j] += distance * distance
            lowest[j] = value if value < lowest[j] else lowest[j]
            highest[j] = value if value > highest[j] else highest[j]


@kernel
def sum_rows(out: Sums, data: ByteArray, starts: Int64Array, code: int, size: int) -> None:
    """Fill `out` from the values at these places in `data`, of which there is at least one. Each has some numbers."""
    finish_reads()
    for j in range(len(out.sums)):
        first = load_number(start_of(data) + starts[0] + j * size, code)
        out.shifts[j] = first if first - first == 0 else 0.0
        out.sums[j] = out.squares[j] = 0.0
        out.lowest[j] = out.highest[j] = first
    # The usual dtypes get loops of their own, which vectorise.
    if code == FLOAT32:
        _add_rows(out, data, starts, FLOAT32, 4)
    elif code == FLOAT64:
        _add_rows(out, data, starts, FLOAT64, 8)
    elif code == UINT8:
        _add_rows(out, data, starts, UINT8, 1)
    else:
        _add_rows(out, data, starts, code, size)
    finish_reads()  # the caller goes on to look whether the steps are still held
