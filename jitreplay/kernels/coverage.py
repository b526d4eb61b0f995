"""Count how often each step was shown."""

from jitreplay.kernels.arguments import Floats, Ints, Shorts, Struct
from jitreplay.kernels.compiler import kernel
from jitreplay.kernels.primitives import prefetch
from jitreplay.kernels.ring import Snapshot, env_of, slot_of

MOST = 2**31 - 1  # a count stays here
_AHEAD = 32

# The running totals. SEEN counts the steps that were ever shown, and AGES adds up their ages at each showing.
SHOWN, SEEN, AGES, TOTALS = range(4)


class Tally(Struct):
    seen: Snapshot
    counts: Shorts  # per slot
    zeroed: Ints  # per env: the first id whose count is left over from an older step
    totals: Floats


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
    for i in range(-_AHEAD, len(ids)):
        if i + _AHEAD < len(ids):
            prefetch(tally.counts, slot_of(ring, ids[i + _AHEAD]))
        if i >= 0 and ids[i] >= 0:
            env, slot = env_of(ring, ids[i]), slot_of(ring, ids[i])
            if ids[i] >= seen.oldest[env]:
                shown += 1
                first_seen += tally.counts[slot] == 0
                ages += seen.ends[env] - ring.envs - ids[i]
                tally.counts[slot] += tally.counts[slot] < MOST
    tally.totals[SHOWN] += shown
    tally.totals[SEEN] += first_seen
    tally.totals[AGES] += ages / ring.envs
