"""Circular writes and the gather. A step's fields lie packed in one row, and only bytes are moved."""

from jitreplay.kernels.compiler.arguments import ByteArray, Float64Array, Int64Array, Struct
from jitreplay.kernels.compiler.decorators import callback, kernel
from jitreplay.kernels.intrinsics.copies import copy_bytes, copy_each
from jitreplay.kernels.intrinsics.primitives import (
    LOCAL,
    bytes_at,
    fetch_add,
    finish_reads,
    finish_writes,
    int64s_at,
    load_acquire,
    local_ints,
    prefetch_once,
    select,
    slice_of,
)
from jitreplay.kernels.ring import HAS_PRIORITY, ID_LIMIT, Cursors, Ring, env_of, is_evicted, publish, slot_of

_LINE = 64
_GROUP = 8  # rows that are copied together, column by column
_AHEAD = 4 * _GROUP  # rows between a prefetch and its use
_MOST_PREFETCHED = 512  # bytes of a row; the processor follows a longer one by itself


class Rows(Struct):
    ring: Ring
    data: ByteArray  # a row per slot, one of zeros, and 8 bytes so that a word can be read anywhere
    width: int


class RowColumns(Struct):
    """Fields to move between rows and arrays of their own."""

    offsets: Int64Array  # in a row
    sizes: Int64Array
    places: Int64Array  # of the arrays: addresses for `append`, offsets in the output for `gather`
    start: int  # the part of a row that they cover
    stop: int


class Flags(Struct):
    """A step's mark gets `marks[i]` if the byte at `offsets[i]` in its row has any of `masks[i]` set."""

    offsets: Int64Array
    masks: Int64Array
    marks: Int64Array


@kernel
def append(
    rows: Rows, columns: RowColumns, flags: Flags, steps: int, envs: Int64Array, priorities: Float64Array
) -> bool:
    """Write and publish `steps` steps from arrays shaped (steps, len(envs), ...), skipping envs of -1.

    `priorities` has the same leading shape, or is empty. Returns False, with nothing written, if ids would run out.
    """
    ring = rows.ring
    if (ring.version[0] + steps + 1) * ring.envs > ID_LIMIT:
        return False
    for step in range(steps):
        finish_writes()  # a reader that sees any of a row's new bytes must also see that its old step has left
        for lane in range(len(envs)):
            env, item = envs[lane], step * len(envs) + lane
            if env < 0:
                continue
            slot = slot_of(ring, ring.ends[env])
            row = slot * rows.width
            for c in range(len(columns.sizes)):
                size = columns.sizes[c]
                copy_bytes(
                    rows.data, row + columns.offsets[c], bytes_at(columns.places[c] + item * size, size), 0, size
                )
            mark = 0
            for f in range(len(flags.marks)):
                if rows.data[row + flags.offsets[f]] & flags.masks[f]:
                    mark |= flags.marks[f]
            if len(priorities) > 0:
                ring.priorities[slot] = priorities[item]
                mark |= HAS_PRIORITY
            ring.marks[slot] = mark
            publish(ring, env, slot)
        fetch_add(ring.version, 0, 1)
    return True


class GatherJob(Struct):
    rows: Rows
    cursors: Cursors
    columns: RowColumns
    count: int  # of ids
    ids_at: int  # in a block
    nbytes: int  # of a block


@callback
def gather(job: GatherJob, block: int, start: int, stop: int) -> int:
    """Copy the columns of a block's `ids[start:stop]` into it, or zeros for an id of -1.

    Returns how many of the steps a writer has evicted since the snapshot: their copies may be torn.
    """
    rows, columns, ring = job.rows, job.columns, job.rows.ring
    ids, out, starts = int64s_at(block + job.ids_at, job.count), bytes_at(block, job.nbytes), local_ints()
    finish_reads()  # the caller has read the count of edits
    reach = min(columns.stop - columns.start, _MOST_PREFETCHED)
    for first in range(start - _AHEAD, stop, _GROUP):
        for i in range(first + _AHEAD, min(first + _AHEAD + _GROUP, stop)):
            row = starts[(i - start) & (LOCAL - 1)] = (
                select(slot_of(ring, ids[i]), ids[i] >= 0, ring.slots) * rows.width
            )
            at = 0
            while at < reach:
                prefetch_once(rows.data, row + columns.start + at)
                at += _LINE
            prefetch_once(rows.data, row + columns.start + reach - 1)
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
                lost += is_evicted(ring, env_of(ring, ids[i]), ids[i])
    return lost


@kernel
def find_rows(ring: Ring, ids: Int64Array, out: Int64Array) -> None:
    """The row of each id, which for -1 is the row of zeros."""
    for i in range(len(ids)):
        out[i] = slot_of(ring, ids[i]) if ids[i] >= 0 else ring.slots
