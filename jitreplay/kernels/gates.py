"""Why a reader may not draw a step that the views can serve, and the draws that count uses."""

from jitreplay.kernels.compiler.arguments import ByteArray, Float64Array, Int32Array, Int64Array, Struct
from jitreplay.kernels.compiler.decorators import helper, kernel
from jitreplay.kernels.compiler.tasks import Task, run
from jitreplay.kernels.intrinsics.primitives import LOCAL, int64s_at, local_ints, prefetch, slice_of
from jitreplay.kernels.ring import Cursors, is_held, is_slot_held, slot_of
from jitreplay.kernels.trails import HELD_BACK, LEFT, REGATED

# The bits of a step's bans.
EXCLUDED = 1
USED_UP = 2
STALE = 4
DEQUEUED = 8
EXPIRED = USED_UP | STALE


class Gates(Struct):
    cursors: Cursors
    bans: ByteArray  # per slot; 0 where no step is held
    uses: Int32Array  # per slot; empty unless they are limited
    most_uses: int
    is_queue: bool  # whether a step is drawn once, whatever its uses
    claims: Int32Array  # per slot: the rows that it has in the draw under way; empty if nothing limits them
    viewed: ByteArray  # per slot: whether the views can serve it; empty if they hold nothing back
    own: ByteArray  # per slot, for a half
    servable: ByteArray  # per slot: the result, which is 0 where no step is held


class Regating(Struct):
    gates: Gates
    tell: tuple[Task, ...]  # the sampler's, for the slots whose gates have opened or closed


@kernel
def forget_bans(gates: Gates, slots: Int64Array, kind: int) -> int:
    for i in range(len(slots)):
        gates.bans[slots[i]] = 0
        if len(gates.uses) > 0:
            gates.uses[slots[i]] = 0
    return 0


@helper
def _is_fully_claimed(gates: Gates, slot: int) -> bool:
    if len(gates.claims) == 0 or gates.claims[slot] == 0:
        return False
    return gates.is_queue or gates.claims[slot] >= gates.most_uses - gates.uses[slot]


@helper
def _is_open(gates: Gates, slot: int) -> bool:
    if len(gates.viewed) > 0 and not gates.viewed[slot]:
        return False
    return gates.bans[slot] == 0 and (len(gates.own) == 0 or gates.own[slot] != 0)


@kernel
def follow_gates(gates: Gates, slots: Int64Array, kind: int) -> int:
    for i in range(len(slots)):
        gates.servable[slots[i]] = kind != LEFT and _is_open(gates, slots[i])
    return 0


@kernel
def regate(job: Regating, slots: Int64Array, kind: int) -> None:
    """Open or close the gates of these slots, as is due."""
    gates, changed, count = job.gates, local_ints(), 0
    for i in range(len(slots)):
        slot = slots[i]
        is_open = _is_open(gates, slot) and not _is_fully_claimed(gates, slot) and is_slot_held(gates.cursors, slot)
        if is_open != (gates.servable[slot] != 0):
            gates.servable[slot], changed[count] = is_open, slot
            count += 1
        if (count == LOCAL) | ((count > 0) & (i == len(slots) - 1)):
            for task in range(len(job.tell)):
                run(job.tell[task], slice_of(changed, 0, count), kind)
            count = 0


@kernel
def set_bans(job: Regating, slots: Int64Array, added: int, removed: int) -> None:
    for i in range(len(slots)):
        job.gates.bans[slots[i]] = int(job.gates.bans[slots[i]]) & ~removed | added
    regate(job, slots, REGATED)


@kernel
def claim(gates: Gates, ids: Int64Array, masses: Float64Array) -> int:
    """Move the rows whose steps have a use left to the front, and take those uses for now. Returns their number."""
    ring, kept = gates.cursors.ring, 0
    for i in range(len(ids)):
        slot = slot_of(ring, ids[i])
        prefetch(gates.claims, slot)
        prefetch(gates.uses, slot)
    for i in range(len(ids)):
        slot = slot_of(ring, ids[i])
        if not _is_fully_claimed(gates, slot):
            gates.claims[slot] += 1
            ids[kept], masses[kept] = ids[i], masses[i]
            kept += 1
    return kept


@kernel
def hold_back(job: Regating, ids: Int64Array, is_over: bool) -> None:
    """Close the gates of the steps that are fully claimed. Once the draw `is_over`, give all claims up instead."""
    gates, slots, count = job.gates, local_ints(), 0
    for i in range(len(ids)):
        if ids[i] >= 0:
            slots[count] = slot = slot_of(gates.cursors.ring, ids[i])
            count += _is_fully_claimed(gates, slot)
            if is_over:
                gates.claims[slot] = 0
        if (count == LOCAL) | (i == len(ids) - 1):
            regate(job, slice_of(slots, 0, count), HELD_BACK)
            count = 0


class LimitedDraw(Struct):
    regating: Regating
    draw: Task  # the sampler's
    rng: Int64Array
    changed: Int64Array  # the few words beside `rng` that the sampler's draw changes


@kernel
def draw_within_uses(job: LimitedDraw, ids: Int64Array, masses: Float64Array, size: int) -> int:
    """Draw again the rows that found their step's uses taken. Returns False, with nothing drawn, if they run out."""
    before, drawn, held_back = local_ints(), 0, 0
    before[len(job.changed)] = job.rng[0]
    for i in range(len(job.changed)):
        before[i] = job.changed[i]
    while drawn < len(ids):
        hold_back(job.regating, slice_of(ids, held_back, drawn - held_back), False)
        held_back, count = drawn, size - drawn % size
        if not run(job.draw, slice_of(ids, drawn, count), slice_of(masses, drawn, count), count):
            job.rng[0] = before[len(job.changed)]
            for i in range(len(job.changed)):
                job.changed[i] = before[i]
            break
        drawn += claim(job.regating.gates, slice_of(ids, drawn, count), slice_of(masses, drawn, count))
    hold_back(job.regating, slice_of(ids, 0, held_back), True)
    for i in range(held_back, drawn):  # whose gates were never closed
        job.regating.gates.claims[slot_of(job.regating.gates.cursors.ring, ids[i])] = 0
    return drawn == len(ids)


class UseJob(Struct):
    regating: Regating
    ids_at: int  # in a block
    then: tuple[Task, ...]


@kernel
def count_uses(job: UseJob, block: int, first: int, stop: int) -> int:
    gates, slots, count = job.regating.gates, local_ints(), 0
    ids = int64s_at(block + job.ids_at + 8 * first, stop - first)
    for i in range(len(ids)):
        prefetch(gates.bans, slot_of(gates.cursors.ring, ids[i]))
        prefetch(gates.servable, slot_of(gates.cursors.ring, ids[i]))
    for i in range(len(ids)):
        if is_held(gates.cursors, ids[i]):
            slot, bans = slot_of(gates.cursors.ring, ids[i]), DEQUEUED if gates.is_queue else 0
            if len(gates.uses) > 0:
                gates.uses[slot] += 1
                bans |= USED_UP if gates.uses[slot] >= gates.most_uses else 0
            if bans:
                gates.bans[slot] |= bans
                slots[count] = slot
                count += 1
        if (count == LOCAL) | (i == len(ids) - 1):
            regate(job.regating, slice_of(slots, 0, count), REGATED)
            count = 0
    for i in range(len(job.then)):
        run(job.then[i])
    return 0
