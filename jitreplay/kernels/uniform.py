"""Equally likely draws from a snapshot."""

from jitreplay.kernels.arguments import Ints
from jitreplay.kernels.compiler import helper, kernel
from jitreplay.kernels.primitives import part, pick
from jitreplay.kernels.random import below, fraction_after, shuffle, skip
from jitreplay.kernels.ring import Snapshot


@helper
def _id_at(seen: Snapshot, position: int) -> int:
    """The held step at a position from 0 to their number."""
    if seen.level[0]:
        return seen.oldest[0] + position
    env, span = 0, seen.ring.envs
    while span > 1:
        half = span >> 1
        env += pick(half, seen.before[env + half] <= position, 0)
        span -= half
    return seen.oldest[env] + (position - seen.before[env]) * seen.ring.envs


@kernel
def draw(seen: Snapshot, rng: Ints, ids: Ints) -> bool:
    """Draw with replacement. Returns False, with nothing drawn, if nothing is held."""
    held = seen.before[seen.ring.envs]
    if held == 0:
        return False
    state, first = skip(rng, len(ids)), pick(seen.oldest[0], seen.level[0] != 0, 0)
    for i in range(len(ids)):
        ids[i] = first + int(fraction_after(state, i + 1) * held)
    if not seen.level[0]:
        for i in range(len(ids)):
            ids[i] = _id_at(seen, ids[i])
    return True


@kernel
def draw_distinct(seen: Snapshot, rng: Ints, ids: Ints, size: int, table: Ints) -> bool:
    """Draw runs of `size` distinct steps by Floyd's method. Returns False, with nothing drawn, if too few are held.

    `table` is scratch for a hash set: its length is a power of two above `size`.
    """
    held = seen.before[seen.ring.envs]
    if held < size:
        return False
    for start in range(0, len(ids), size):
        for at in range(len(table)):
            table[at] = -1
        for i in range(size):
            newest = held - size + i  # no earlier round could have chosen it
            position = below(rng, newest + 1)
            at = position & (len(table) - 1)
            while table[at] >= 0:
                if table[at] == position:
                    position, at = newest, newest - 1
                at = (at + 1) & (len(table) - 1)
            table[at] = position
            ids[start + i] = _id_at(seen, position)
        shuffle(rng, part(ids, start, size))
    return True


@kernel
def permute(rng: Ints, values: Ints) -> None:
    shuffle(rng, values)
