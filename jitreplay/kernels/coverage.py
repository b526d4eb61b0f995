"""Count how often each step was shown."""

from jitreplay.kernels.arguments import Floats, Ints, Shorts, Struct
from jitreplay.kernels.compiler import kernel
from jitreplay.kernels.primitives import pick, prefetch
from jitreplay.kernels.ring import Snapshot, env_of, slot_of

MOST = 2**31 - 1  # a count stays here

# The running totals. SEEN counts the steps that were ever shown, and AGES adds up their ages at each showing.
SHOWN, SEEN, AGES, TOTALS = range(4)


class Tally(Struct):
    seen: Snapshot
    counts: Shorts  # per slot
    zeroed: Ints  # per env: the first id whose count is left over from an older step
    totals: Floats
    slots: Ints  # scratch


@kernel
def zero_arrivals(tally: Tally) -> None:
    seen, ring = tally.seen, tally.seen.ring
    for env in range(ring.envs):
        for step in range(max(tally.zeroed[env], seen.oldest[env]), seen.ends[env], ring.envs):
            tally.counts[slot_of(ring, step)] = 0
        tally.zeroed[env] = seen.ends[env]


@kernel
def count_shown(tally: Tally, ids: Ints) -> None:
    """Count each held step of `ids` once more."""
    seen, ring = tally.seen, tally.seen.ring
    shown = first_seen = ages = 0
    oldest, newest, lap = seen.oldest[0], seen.ends[0] - ring.envs, seen.laps[0]
    for start in range(0, len(ids), len(tally.slots)):
        count = 0
        for i in range(start, min(start + len(tally.slots), len(ids))):  # this starts all of the cache misses at once
            step = ids[i]
            if ring.envs > 1:
                env = env_of(ring, max(step, 0))
                oldest, newest, lap = seen.oldest[env], seen.ends[env] - ring.envs, seen.laps[env]
            if oldest <= step <= newest:
                slot = step - lap - pick(ring.slots, step - lap >= ring.slots, 0)
                tally.slots[count] = slot
                prefetch(tally.counts, slot)
                ages += newest - step
                count += 1
        for i in range(count):
            before = tally.counts[tally.slots[i]]
            tally.counts[tally.slots[i]] = min(before + 1, MOST)
            first_seen += before == 0
        shown += count
    tally.totals[SHOWN] += shown
    tally.totals[SEEN] += first_seen
    tally.totals[AGES] += ages / ring.envs
