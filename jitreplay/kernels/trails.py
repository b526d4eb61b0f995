"""Tell a follower which slots have changed since it last looked, in rings and in a bag alike.

The follower is a task that is given up to `LOCAL` slots, and what happened to them.
"""

from jitreplay.kernels.compiler.arguments import Int64Array, Struct
from jitreplay.kernels.compiler.decorators import helper, kernel
from jitreplay.kernels.compiler.tasks import Task, run
from jitreplay.kernels.intrinsics.primitives import LOCAL, finish_reads, load_acquire, local_ints, slice_of
from jitreplay.kernels.ring import Cursors, is_bag, is_slot_held, slot_after, slot_of

LEFT = 0  # it holds no step. This may be said twice.
ARRIVED = 1  # it holds a new step, maybe in place of one that was never said to have left
DECIDED = 2  # the views have decided on its step, maybe anew
EDITED = 3  # a watched field of its step may have been assigned
# Gates use the same tasks.
REGATED = 4
HELD_BACK = 5  # the same, but only for the rest of a draw, or for a step whose arrival is yet to be told


class Trail(Struct):
    cursors: Cursors
    visit: Task
    taken: Int64Array  # per env: its end, at the last look
    dropped: Int64Array  # per env: its oldest id then, or a bag's origin
    decided: Int64Array  # per env: the first id that the views haven't decided on; empty if none holds steps back
    narrowing: int  # `Snapshot.narrowing`
    opened: Int64Array  # `decided`, at the last look
    edits: Int64Array  # `Table.edits`, or empty for a follower that reads no field
    seen_edits: Int64Array  # one word


@kernel
def _visit_ids(trail: Trail, first: int, stop: int, kind: int) -> None:
    """These are of one ring."""
    ring, slots, count = trail.cursors.ring, local_ints(), 0
    slot = slot_of(ring, first)
    for step in range(first, stop, ring.envs):
        slots[count], slot = slot, slot_after(ring, slot)
        count += 1
        if (count == LOCAL) | (step + ring.envs >= stop):
            run(trail.visit, slice_of(slots, 0, count), kind)
            count = 0


@helper
def _follow_rings(trail: Trail) -> None:
    cursors, ring = trail.cursors, trail.cursors.ring
    for env in range(ring.envs):
        oldest, end = cursors.oldest[env], cursors.ends[env]
        _visit_ids(trail, max(trail.dropped[env], end - ring.slots), oldest, LEFT)
        _visit_ids(trail, max(trail.taken[env], oldest), end, ARRIVED)
        if trail.narrowing > 0 and trail.dropped[env] < oldest:
            _visit_ids(trail, oldest, min(oldest + trail.narrowing * ring.envs, end), DECIDED)
        trail.dropped[env], trail.taken[env] = max(trail.dropped[env], oldest), max(trail.taken[env], end)
        if len(trail.decided) > 0:
            _visit_ids(trail, max(trail.opened[env], oldest), trail.decided[env], DECIDED)
            trail.opened[env] = trail.decided[env]


@helper
def _has_happened(trail: Trail, slot: int, kind: int) -> bool:
    if not is_slot_held(trail.cursors, slot):
        return kind == LEFT
    return kind == EDITED or (kind == ARRIVED and trail.cursors.ring.arrivals[slot] > trail.taken[0])


@kernel
def _visit_logged(trail: Trail, log: Int64Array, first: int, stop: int, kind: int) -> None:
    """Look at some entries of a log that wraps around, or with an empty log, at that range of slots."""
    slots, count, last = local_ints(), 0, -1
    for entry in range(first, stop):
        slot = log[entry % len(log)] if len(log) > 0 else entry
        if slot != last and _has_happened(trail, slot, kind):
            slots[count] = slot
            count += 1
        last = slot
        if (count == LOCAL) | ((count > 0) & (entry == stop - 1)):
            run(trail.visit, slice_of(slots, 0, count), kind)
            count = 0


@helper
def _written_slots(cursors: Cursors) -> int:
    return min(cursors.ends[0], cursors.ring.slots) if cursors.ring.envs == 1 else cursors.ring.slots


@helper
def _follow_bag(trail: Trail) -> None:
    cursors, ring = trail.cursors, trail.cursors.ring
    first, end, log = trail.taken[0], cursors.ends[0], ring.spares
    if end < first:
        return
    is_logged = (trail.dropped[0] == cursors.origins[0]) & (end - first < len(log) - 1)
    if is_logged:
        _visit_logged(trail, log, first, end + 1, LEFT)
        _visit_logged(trail, log, first, end, ARRIVED)
        finish_reads()
    if not is_logged or load_acquire(ring.ends, 0) - first >= len(log) - 1:
        _visit_logged(trail, slice_of(log, 0, 0), 0, _written_slots(cursors), LEFT)
        _visit_logged(trail, slice_of(log, 0, 0), 0, _written_slots(cursors), ARRIVED)
    trail.dropped[0], trail.taken[0] = cursors.origins[0], end


@helper
def _follow_edits(trail: Trail) -> None:
    first, stop = trail.seen_edits[0], load_acquire(trail.edits, 0)
    log = slice_of(trail.edits, 1, len(trail.edits) - 1)
    if first < stop <= first + len(log):
        _visit_logged(trail, log, first, stop, EDITED)
    if stop > first + len(log) or (first < stop and load_acquire(trail.edits, 0) != stop):
        _visit_logged(trail, slice_of(log, 0, 0), 0, _written_slots(trail.cursors), EDITED)
    trail.seen_edits[0] = stop


@kernel
def follow_trail(trail: Trail) -> int:
    """A snapshot that has never been refreshed changes nothing."""
    if is_bag(trail.cursors.ring):
        _follow_bag(trail)
    else:
        _follow_rings(trail)
    if len(trail.edits) > 0:
        _follow_edits(trail)
    return 0
