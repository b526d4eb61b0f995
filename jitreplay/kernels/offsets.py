"""Fields that are read at steps around the drawn one: which steps can be served, and which are read."""

from jitreplay.kernels.compiler.arguments import ByteArray, Int64Array, Struct
from jitreplay.kernels.compiler.decorators import helper, kernel
from jitreplay.kernels.intrinsics.copies import copy_each, move_bytes
from jitreplay.kernels.intrinsics.primitives import (
    bytes_at,
    finish_reads,
    int64s_at,
    load_word,
    local_ints,
    prefetch,
    prefetch_row,
    select,
    slice_of,
)
from jitreplay.kernels.ring import ENDED, Cursors, begins_episode, ends_episode, env_of, slot_after, slot_of
from jitreplay.kernels.rows import RowColumns, Rows

_ENDED_IN_WORD = ENDED * 0x0101010101010101
_AHEAD = 8  # rows between a prefetch and its use


class Needs(Struct):
    """The steps of its episode that a step needs around it, and around the last step of its return."""

    before: int
    after: int
    links: int  # the most steps from the one to the other
    before_last: int
    after_last: int


class Reach(Struct):
    cursors: Cursors
    needs: Needs
    wait: int  # the steps after one in an open episode that it waits for
    servable: ByteArray  # per slot
    # Per env.
    arrived: Int64Array  # the first id whose byte in `servable` is left over from an older step
    decided: Int64Array  # the first id that is undecided
    unbroken: Int64Array  # no episode ends from `decided` up to this id, exclusive
    starts: Int64Array  # the id that began the episode of the last step decided
    narrowed: Int64Array  # its oldest id, when the steps after that last lost some of those before them


@helper
def _is_enough(needs: Needs, before: int, after: int) -> bool:
    links = min(after, needs.links)
    has_own = (before >= needs.before) & (after >= needs.after)
    return has_own & (before + links >= needs.before_last) & (after - links >= needs.after_last)


@helper
def _count_after(cursors: Cursors, env: int, step: int, most: int) -> int:
    """The held steps that follow one in its episode, up to `most`."""
    ring, slot, count = cursors.ring, slot_of(cursors.ring, step), 0
    while (count < most) & (step + (count + 1) * ring.envs < cursors.ends[env]) and not ring.marks[slot] & ENDED:
        slot, count = slot_after(ring, slot), count + 1
    return count


@helper
def _count_before(cursors: Cursors, env: int, step: int, most: int) -> int:
    ring, count = cursors.ring, 0
    while (count < most) & (step - count * ring.envs > cursors.oldest[env]):
        if ends_episode(ring, step - (count + 1) * ring.envs):
            break
        count += 1
    return count


@helper
def _narrow(reach: Reach, env: int) -> None:
    """Close the oldest steps, if those that they need before them have left."""
    cursors, ring, needs = reach.cursors, reach.cursors.ring, reach.needs
    oldest = cursors.oldest[env]
    if reach.narrowed[env] != oldest:
        for before in range(min(max(needs.before, needs.before_last), (reach.decided[env] - oldest) // ring.envs)):
            step = oldest + before * ring.envs
            if reach.servable[slot_of(ring, step)] and not _is_enough(
                needs, before, _count_after(cursors, env, step, reach.wait)
            ):
                reach.servable[slot_of(ring, step)] = 0
        reach.narrowed[env] = oldest


@kernel
def decide_reach(reach: Reach) -> int:
    cursors, ring = reach.cursors, reach.cursors.ring
    for env in range(ring.envs):
        oldest, end = cursors.oldest[env], cursors.ends[env]
        for step in range(max(reach.arrived[env], oldest), end, ring.envs):
            reach.servable[slot_of(ring, step)] = 0
        _narrow(reach, env)
        step, unbroken, start = max(reach.decided[env], oldest), reach.unbroken[env], reach.starts[env]
        while step < end:
            last, unbroken = step + reach.wait * ring.envs, max(unbroken, step)
            while unbroken < min(last, end) and not ends_episode(ring, unbroken):
                unbroken += ring.envs
            if unbroken >= end:
                break
            start = step if step == oldest or begins_episode(cursors, env, step) else max(start, oldest)
            is_enough = _is_enough(reach.needs, (step - start) // ring.envs, (unbroken - step) // ring.envs)
            reach.servable[slot_of(ring, step)] = is_enough
            step += ring.envs
        reach.arrived[env], reach.decided[env], reach.starts[env] = end, step, start
        reach.unbroken[env] = min(unbroken, end - ring.envs)  # the newest step may yet be cut
    return 0


class Shifts(Struct):
    """Offsets from `count` ids, and where in a block those lie."""

    cursors: Cursors
    offsets: Int64Array
    before: int  # the furthest that they reach
    after: int
    repeats: bool  # whether the nearest step stands in for one that isn't there, or else zeros
    skips: bool  # whether only steps that have all the others are served
    count: int
    ids_at: int
    valid_at: Int64Array  # each gets the same


class ShiftJob(Struct):
    shifts: Shifts
    steps_at: int


class ShiftedReadJob(Struct):
    """For narrow fields, whose gather would spend its time on the ids. There are at most `LOCAL` offsets."""

    shifts: Shifts
    rows: Rows
    columns: RowColumns
    distances: Int64Array  # the offsets, in bytes of rows
    fetched: Int64Array  # as few distances as reach every cache line that is read
    nbytes: int  # of a block
    oldest_at: int  # each row's oldest id, which tells whether any was overwritten


@helper
def _shift(shifts: Shifts, step: int, steps: Int64Array, valid: ByteArray) -> int:
    """Fill in one row's ids, with -1 for zeros, and which are inside. Returns the oldest that it may read."""
    cursors, offsets, envs = shifts.cursors, shifts.offsets, shifts.cursors.ring.envs
    env = env_of(cursors.ring, step)
    if shifts.skips:  # a mark before it would be a newer step's, and would hide from the gather that those have left
        lowest = -min(shifts.before, (step - cursors.oldest[env]) // envs)
    else:
        lowest = -_count_before(cursors, env, step, shifts.before)
    highest = _count_after(cursors, env, step, shifts.after)
    for k in range(len(offsets)):
        nearest = min(max(offsets[k], lowest), highest)
        valid[k] = nearest == offsets[k]
        steps[k] = select(step + nearest * envs, shifts.repeats | (nearest == offsets[k]), -1)
    return step + lowest * envs


@helper
def _copy_valid(shifts: Shifts, block: int, start: int, stop: int) -> None:
    first, nbytes = block + start * len(shifts.offsets), (stop - start) * len(shifts.offsets)
    for other in range(1, len(shifts.valid_at)):
        move_bytes(first + shifts.valid_at[other], first + shifts.valid_at[0], nbytes)


@kernel
def shift_ids(job: ShiftJob, block: int, start: int, stop: int) -> int:
    shifts, size = job.shifts, len(job.shifts.offsets)
    ids, steps = int64s_at(block + shifts.ids_at, shifts.count), int64s_at(block + job.steps_at, shifts.count * size)
    valid = bytes_at(block + shifts.valid_at[0], shifts.count * size)
    for i in range(start, stop):
        _shift(shifts, ids[i], slice_of(steps, i * size, size), slice_of(valid, i * size, size))
    _copy_valid(shifts, block, start, stop)
    return 0


@helper
def _is_unbroken(shifts: Shifts, step: int, slot: int) -> bool:
    """Whether all steps within reach are held, in one episode, and don't wrap around their ring."""
    cursors, ring = shifts.cursors, shifts.cursors.ring
    env, back, ahead = env_of(ring, step), shifts.before * ring.envs, shifts.after * ring.envs
    is_held = (step - back >= cursors.oldest[env]) & (step + ahead < cursors.ends[env])
    if not (is_held & (slot >= back) & (slot + ahead < ring.slots)):
        return False
    marks, at = 0, slot - back
    while (ring.envs == 1) & (at + 8 <= slot + ahead):
        marks, at = marks | load_word(ring.marks, at), at + 8
    while at < slot + ahead:
        marks, at = marks | int(ring.marks[at]), at + ring.envs
    return marks & _ENDED_IN_WORD == 0


@helper
def _fetch_around(job: ShiftedReadJob, step: int) -> None:
    slot = slot_of(job.rows.ring, step)
    prefetch(job.rows.ring.marks, slot)
    for k in range(len(job.fetched)):
        prefetch_row(job.rows.data, slot * job.rows.width + job.fetched[k])


@kernel
def read_shifted(job: ShiftedReadJob, block: int, start: int, stop: int) -> int:
    shifts, rows, columns, ring, size = job.shifts, job.rows, job.columns, job.rows.ring, len(job.distances)
    ids, oldest = int64s_at(block + shifts.ids_at, shifts.count), int64s_at(block + job.oldest_at, shifts.count)
    valid, out = bytes_at(block + shifts.valid_at[0], shifts.count * size), bytes_at(block, job.nbytes)
    finish_reads()  # as in `gather`
    for i in range(start * size, stop * size):
        valid[i] = True
    for i in range(start, min(start + _AHEAD, stop)):
        _fetch_around(job, ids[i])
    for i in range(start, stop):
        if i + _AHEAD < stop:
            _fetch_around(job, ids[i + _AHEAD])
        slot = slot_of(ring, ids[i])
        starts, row, oldest[i] = job.distances, slot * rows.width, ids[i] - shifts.before * ring.envs
        if not _is_unbroken(shifts, ids[i], slot):
            starts, row = slice_of(local_ints(), 0, size), 0
            oldest[i] = _shift(shifts, ids[i], starts, slice_of(valid, i * size, size))
            for k in range(size):
                starts[k] = select(slot_of(ring, starts[k]), starts[k] >= 0, ring.slots) * rows.width
        for c in range(len(columns.sizes)):
            place = columns.places[c] + i * size * columns.sizes[c]
            copy_each(out, place, rows.data, starts, row + columns.offsets[c], columns.sizes[c])
    _copy_valid(shifts, block, start, stop)
    return 0
