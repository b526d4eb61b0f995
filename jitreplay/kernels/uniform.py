"""Equally likely draws from a snapshot."""

from jitreplay.kernels.compiler.arguments import Float64Array, Int64Array, Struct
from jitreplay.kernels.compiler.decorators import helper, kernel
from jitreplay.kernels.intrinsics.primitives import select, slice_of
from jitreplay.kernels.random import below, fraction_after, shuffle, skip
from jitreplay.kernels.ring import Cursors, id_in_bag, is_bag


class UniformDraw(Struct):
    cursors: Cursors
    rng: Int64Array
    table: Int64Array  # scratch for a hash set of distinct steps: its length is a power of two above their number


@helper
def _id_at(cursors: Cursors, position: int) -> int:
    """The held step at a position from 0 to their number."""
    if cursors.level[0]:
        return cursors.oldest[0] + position
    if is_bag(cursors.ring):
        return id_in_bag(cursors, position + (position >= cursors.spare[0]))
    env, span = 0, cursors.ring.envs
    while span > 1:
        half = span >> 1
        env += select(half, cursors.before[env + half] <= position, 0)
        span -= half
    return cursors.oldest[env] + (position - cursors.before[env]) * cursors.ring.envs


@kernel
def draw(job: UniformDraw, ids: Int64Array, masses: Float64Array, size: int) -> int:
    """Draw with replacement. Returns False, with nothing drawn, if nothing is held."""
    cursors, rng = job.cursors, job.rng
    held = cursors.before[cursors.ring.envs]
    if held == 0:
        return False
    state, first = skip(rng, len(ids)), select(cursors.oldest[0], cursors.level[0] != 0, 0)
    for i in range(len(ids)):
        ids[i] = first + int(fraction_after(state, i + 1) * held)
    if not cursors.level[0]:
        for i in range(len(ids)):
            ids[i] = _id_at(cursors, ids[i])
    return True


@kernel
def draw_distinct(job: UniformDraw, ids: Int64Array, masses: Float64Array, size: int) -> int:
    """Draw runs of `size` distinct steps by Floyd's method. Returns False, with nothing drawn, if too few are held."""
    cursors, rng, table = job.cursors, job.rng, job.table
    held = cursors.before[cursors.ring.envs]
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
            ids[start + i] = _id_at(cursors, position)
        shuffle(rng, slice_of(ids, start, size))
    return True


@kernel
def permute(rng: Int64Array, values: Int64Array) -> None:
    shuffle(rng, values)
