"""Hindsight goals, drawn in constant time from an index of where each step's episode starts and ends."""

from jitreplay.kernels.compiler.arguments import ByteArray, Int32Array, Int64Array, Struct
from jitreplay.kernels.compiler.decorators import kernel
from jitreplay.kernels.intrinsics.primitives import slice_of
from jitreplay.kernels.random import below, fraction
from jitreplay.kernels.ring import ENDED, Cursors, begins_episode, env_of, slot_of

STRATEGIES = ("future", "final", "episode")
_FUTURE, _FINAL, _EPISODE = range(3)
_OPEN = -1


class EpisodeBounds(Struct):
    cursors: Cursors
    behind: Int32Array  # per slot: the steps before it in its episode, as far as they could still be held
    ahead: Int32Array  # per slot: the steps after it in its episode, or -1 while that is open
    indexed: Int64Array  # per env: the first id that isn't in the index


@kernel
def index_episodes(index: EpisodeBounds) -> int:
    cursors, ring = index.cursors, index.cursors.ring
    for env in range(ring.envs):
        oldest, fresh = cursors.oldest[env], index.indexed[env]
        for step in range(max(fresh - ring.envs, oldest), cursors.ends[env], ring.envs):  # the last seen may now be cut
            slot = slot_of(ring, step)
            if step >= fresh:
                index.behind[slot], index.ahead[slot] = 0, _OPEN
                if step > oldest and not begins_episode(cursors, env, step):
                    before = index.behind[slot_of(ring, step - ring.envs)]
                    index.behind[slot] = min(before + 1, (step - oldest) // ring.envs)
            if ring.marks[slot] & ENDED and index.ahead[slot] == _OPEN:
                for k in range(min(index.behind[slot], (step - oldest) // ring.envs) + 1):
                    index.ahead[slot_of(ring, step - k * ring.envs)] = k
        index.indexed[env] = cursors.ends[env]
    return 0


@kernel
def draw_goals(
    index: EpisodeBounds,
    rng: Int64Array,
    strategy: int,
    ratio: float,
    steps: Int64Array,
    relabelled: ByteArray,
    goals: Int64Array,
    chains: Int64Array,
) -> None:
    """Choose rows of `steps` to relabel, and for each episode in such a row, the step whose outcome is its new goal.

    `chains` gets the ids from each relabelled step on, as far as its episode goes. Everything else is -1.
    """
    cursors, ring = index.cursors, index.cursors.ring
    span, horizon = len(steps) // len(relabelled), len(chains) // len(steps)
    for i in range(len(chains)):
        chains[i] = -1
    for row in range(len(relabelled)):
        relabelled[row] = fraction(rng) < ratio
        goal = last = -1
        for i in range((row + 1) * span - 1, row * span - 1, -1):
            step = steps[i]
            goals[i] = -1
            if step < 0 or not relabelled[row]:
                continue
            env, slot = env_of(ring, step), slot_of(ring, step)
            if goal < 0 or index.ahead[slot] == 0:
                last = (
                    cursors.ends[env] - ring.envs
                    if index.ahead[slot] == _OPEN
                    else step + index.ahead[slot] * ring.envs
                )
                last = max(last, step)  # an overwritten window may run past the newest step, until it is drawn again
                first = last if strategy == _FINAL else step
                if strategy == _EPISODE:
                    first = max(step - index.behind[slot] * ring.envs, cursors.oldest[env])
                goal = first + below(rng, (last - first) // ring.envs + 1) * ring.envs
            goals[i] = goal
            chain = slice_of(chains, i * horizon, horizon)
            for k in range(horizon):
                if step + k * ring.envs <= last:
                    chain[k] = step + k * ring.envs
