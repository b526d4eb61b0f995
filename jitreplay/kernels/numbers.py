"""The real numbers of one field of a row, whatever their dtype."""

from jitreplay.kernels.compiler.arguments import Struct
from jitreplay.kernels.compiler.decorators import helper, kernel
from jitreplay.kernels.intrinsics.numbers import FLOAT32, load_number
from jitreplay.kernels.intrinsics.primitives import slice_of, start_of
from jitreplay.kernels.rows import Rows


class Numbers(Struct):
    """A field of `count` real numbers at `offset` in each row."""

    offset: int
    count: int
    size: int  # of one number
    code: int  # of its dtype


@helper
def number_in(rows: Rows, field: Numbers, slot: int, index: int) -> float:
    address = start_of(slice_of(rows.data, slot * rows.width + field.offset + index * field.size, field.size))
    return load_number(address, FLOAT32) if field.code == FLOAT32 else load_number(address, field.code)


@kernel
def are_all_set(rows: Rows, field: Numbers, slot: int) -> bool:
    count = 0
    for index in range(field.count):
        count += number_in(rows, field, slot, index) != 0
    return count == field.count
