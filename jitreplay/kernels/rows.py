"""The gather. A step's fields lie packed in one row, and only bytes are moved."""

from jitreplay.kernels.compiler.arguments import ByteArray, Int64Array, Struct
from jitreplay.kernels.compiler.decorators import kernel
from jitreplay.kernels.compiler.tasks import Task
from jitreplay.kernels.intrinsics.copies import copy_each
from jitreplay.kernels.intrinsics.primitives import (
    LOCAL,
    bytes_at,
    finish_reads,
    int64s_at,
    load_acquire,
    local_ints,
    prefetch_row,
    select,
    slice_of,
)
from jitreplay.kernels.ring import Cursors, Ring, may_be_torn, slot_of

_LINE = 64
_GROUP = 8  # rows that are copied together, column by column
_AHEAD = 4 * _GROUP  # rows between a prefetch and its use
_MOST_PREFETCHED = 512  # bytes of a row; the processor follows a longer one by itself


class Rows(Struct):
    ring: Ring
    data: ByteArray  # a row per slot, one of zeros, and 8 bytes so that a word can be read anywhere
    width: int


class Fill(Struct):
    """A step of a plan. Its task takes a block's address and a range of items. It returns how many may be torn."""

    task: Task
    items: int  # for each row of the batch


class RowColumns(Struct):
    """Fields to copy from rows into arrays of their own."""

    offsets: Int64Array  # in a row
    sizes: Int64Array
    places: Int64Array  # of the arrays, in a block
    start: int  # the part of a row that they cover
    stop: int


class GatherJob(Struct):
    rows: Rows
    cursors: Cursors
    columns: RowColumns
    count: int  # of ids
    ids_at: int  # in a block
    nbytes: int  # of a block


@kernel
def gather(job: GatherJob, block: int, start: int, stop: int) -> int:
    """Copy the columns of a block's `ids[start:stop]` into it, or zeros for an id of -1.

    Returns how many of the steps a writer has evicted since the snapshot: their copies may be torn.
    """
    rows, columns, ring = job.rows, job.columns, job.rows.ring
    ids, out, starts = int64s_at(block + job.ids_at, job.count), bytes_at(block, job.nbytes), local_ints()
    finish_reads()  # the caller has read the count of edits
    reach = min(columns.stop - columns.start, _MOST_PREFETCHED)
    for first in range(start - _AHEAD, stop if len(columns.sizes) > 0 else start - _AHEAD, _GROUP):  # or only a check
        for i in range(first + _AHEAD, min(first + _AHEAD + _GROUP, stop)):
            row = starts[(i - start) & (LOCAL - 1)] = (
                select(slot_of(ring, ids[i]), ids[i] >= 0, ring.slots) * rows.width
            )
            at = 0
            while at < reach:
                prefetch_row(rows.data, row + columns.start + at)
                at += _LINE
            prefetch_row(rows.data, row + columns.start + reach - 1)
        if first >= start:
            group = slice_of(starts, (first - start) & (LOCAL - 1), min(_GROUP, stop - first))
            for c in range(len(columns.sizes)):
                size = columns.sizes[c]
                copy_each(out, columns.places[c] + first * size, rows.data, group, columns.offsets[c], size)
    finish_reads()
    lost = 0
    if load_acquire(ring.version, 0) != job.cursors.version[0]:
        for i in range(start, stop):
            if ids[i] >= 0:
                lost += may_be_torn(job.cursors, ids[i])
    return lost


@kernel
def find_rows(ring: Ring, ids: Int64Array, out: Int64Array) -> None:
    """The row of each id, which for -1 is the row of zeros."""
    for i in range(len(ids)):
        out[i] = slot_of(ring, ids[i]) if ids[i] >= 0 else ring.slots
