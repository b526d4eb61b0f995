"""Count how often each step was shown."""

from jitreplay.kernels.compiler.arguments import Float64Array, Int32Array, Int64Array, Struct
from jitreplay.kernels.compiler.decorators import kernel
from jitreplay.kernels.intrinsics.primitives import int64s_at, prefetch, select
from jitreplay.kernels.ring import Cursors, env_of, is_held, slot_of

MOST = 2**31 - 1  # a count stays here

# The running totals. SEEN counts the steps that were ever shown, and AGES adds up their ages at each showing.
SHOWN, SEEN, AGES, TOTALS = range(4)


class CoverageCounts(Struct):
    cursors: Cursors
    counts: Int32Array  # per slot
    zeroed: Int64Array  # per env: the first id whose count is left over from an older step
    totals: Float64Array
    slots: Int64Array  # scratch


@kernel
def zero_arrivals(state: CoverageCounts) -> int:
    cursors, ring = state.cursors, state.cursors.ring
    for env in range(ring.envs):
        for step in range(max(state.zeroed[env], cursors.oldest[env]), cursors.ends[env], ring.envs):
            state.counts[slot_of(ring, step)] = 0
        state.zeroed[env] = cursors.ends[env]
    return 0


@kernel
def zero_slots(state: CoverageCounts, slots: Int64Array, kind: int) -> int:
    """A bag's `zero_arrivals`, for a trail."""
    for i in range(len(slots)):
        state.counts[slots[i]] = 0
    return 0


class CountJob(Struct):
    state: CoverageCounts
    ids_at: int  # in a block


@kernel
def count_shown(job: CountJob, block: int, first: int, stop: int) -> int:
    """Count each held step among a block's ids once more."""
    state, cursors, ring = job.state, job.state.cursors, job.state.cursors.ring
    ids = int64s_at(block + job.ids_at + 8 * first, stop - first)
    shown = first_seen = ages = 0
    oldest, newest, lap = cursors.oldest[0], cursors.ends[0] - ring.envs, cursors.laps[0]
    for start in range(0, len(ids), len(state.slots)):
        count = 0
        for i in range(start, min(start + len(state.slots), len(ids))):  # this starts all of the cache misses at once
            step = ids[i]
            if ring.envs > 1:
                env = env_of(ring, max(step, 0))
                oldest, newest, lap = cursors.oldest[env], cursors.ends[env] - ring.envs, cursors.laps[env]
            if oldest <= step <= newest:
                slot = step - lap - select(ring.slots, step - lap >= ring.slots, 0)
                state.slots[count] = slot
                prefetch(state.counts, slot)
                ages += newest - step
                count += 1
        for i in range(count):
            before = state.counts[state.slots[i]]
            state.counts[state.slots[i]] = min(before + 1, MOST)
            first_seen += before == 0
        shown += count
    state.totals[SHOWN] += shown
    state.totals[SEEN] += first_seen
    state.totals[AGES] += ages / ring.envs
    return 0


@kernel
def count_shown_in_bag(job: CountJob, block: int, first: int, stop: int) -> int:
    state, cursors, ring = job.state, job.state.cursors, job.state.cursors.ring
    ids = int64s_at(block + job.ids_at + 8 * first, stop - first)
    for i in range(len(ids)):
        if is_held(cursors, ids[i]):
            slot = slot_of(ring, ids[i])
            state.totals[SHOWN] += 1
            state.totals[SEEN] += state.counts[slot] == 0
            state.totals[AGES] += max(cursors.ends[0] - ring.arrivals[slot], 0)
            state.counts[slot] = min(state.counts[slot] + 1, MOST)
    return 0
