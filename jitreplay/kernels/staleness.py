"""Expire the steps whose field lies below a bound that only rises."""

from jitreplay.kernels.columns import HIGHEST, NumberColumn, key_in
from jitreplay.kernels.compiler.arguments import Int64Array, Struct
from jitreplay.kernels.compiler.decorators import kernel
from jitreplay.kernels.gates import STALE, Regating, regate, set_bans
from jitreplay.kernels.intrinsics.primitives import local_ints, slice_of
from jitreplay.kernels.lowest import GROUP, Tournament, key_of, lowest_key, lowest_leaf, replay, replay_all, set_key
from jitreplay.kernels.trails import EDITED, HELD_BACK, LEFT, REGATED


class Staleness(Struct):
    regating: Regating
    column: NumberColumn
    fresh: Tournament  # over the slots: the keys of the held steps that aren't stale
    bound: Int64Array  # one word: the lowest key that isn't stale


@kernel
def follow_staleness(job: Staleness, slots: Int64Array, kind: int) -> int:
    stale, count = local_ints(), 0
    for i in range(len(slots)):
        key = HIGHEST if kind == LEFT else key_in(job.column, slots[i])
        if kind != LEFT and key < job.bound[0]:
            job.regating.gates.bans[slots[i]] |= STALE
            stale[count], key = slots[i], HIGHEST
            count += 1
        set_key(job.fresh, slots[i], key)
    replay_all(job.fresh, slots, -1)
    regate(job.regating, slice_of(stale, 0, count), REGATED if kind == EDITED else HELD_BACK)
    return 0


@kernel
def expire_stale(job: Staleness) -> None:
    fresh, stale = job.fresh, local_ints()
    while lowest_key(fresh) < job.bound[0]:
        first, count = lowest_leaf(fresh) // GROUP * GROUP, 0
        for slot in range(first, min(first + GROUP, len(fresh.keys))):
            if key_of(fresh, slot) < job.bound[0]:
                set_key(fresh, slot, HIGHEST)
                stale[count] = slot
                count += 1
        replay(fresh, first, -1)
        set_bans(job.regating, slice_of(stale, 0, count), STALE, 0)
