"""A field of one number a step, read from the rows."""

from jitreplay.kernels.compiler.arguments import Struct
from jitreplay.kernels.compiler.decorators import helper
from jitreplay.kernels.intrinsics.numbers import INT64, UINT64, load_number
from jitreplay.kernels.intrinsics.primitives import bits_of, bytes_at, load_word, select, start_of
from jitreplay.kernels.rows import Rows

LOWEST, HIGHEST = -(2**63), 2**63 - 1


class NumberColumn(Struct):
    rows: Rows
    leaf: int  # its number in the layout
    offset: int  # in a row
    size: int
    code: int  # of its dtype


@helper
def place_of(column: NumberColumn, slot: int) -> int:
    return start_of(column.rows.data) + slot * column.rows.width + column.offset


@helper
def key_at(column: NumberColumn, address: int) -> int:
    """A word that is ordered as the column's numbers are, with none rounded. NaN is the lowest."""
    if (column.code == INT64) | (column.code == UINT64):
        return load_word(bytes_at(address, 8), 0) ^ select(LOWEST, column.code == UINT64, 0)
    value = load_number(address, column.code)
    size = bits_of(abs(value))
    return size if value >= 0 else -size if value < 0 else LOWEST


@helper
def key_in(column: NumberColumn, slot: int) -> int:
    return key_at(column, place_of(column, slot))
