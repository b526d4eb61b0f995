"""An 8-way sum tree. The children of a node share one cache line, and a batch moves through it level by level.

A node is always the pairwise sum of its children, so the whole tree is a function of its leaves.
"""

import math

from jitreplay.kernels.compiler.arguments import Float64Array, Int64Array, Struct
from jitreplay.kernels.compiler.decorators import helper, kernel, nogil_kernel
from jitreplay.kernels.intrinsics.nodes import LANES, descend, sum_children
from jitreplay.kernels.intrinsics.primitives import (
    LOCAL,
    float64s_at,
    int64s_at,
    local_floats,
    local_ints,
    prefetch,
    select,
    slice_of,
    word_at,
)
from jitreplay.kernels.random import below, fraction

FAN = 8
_BLOCK_BITS = 6
BLOCK = 1 << _BLOCK_BITS  # leaves under one entry of a heap of bounds
GROUP = LOCAL  # searches that go down together, so that one's cache misses overlap the others' work
_CACHED = 256  # the children of this few nodes stay in the first cache
NOTHING = -math.inf


class Tree(Struct):
    """Level 0 is the root. Every level is followed by at least one node of zero, whose children exist too.

    The levels lie from the leaves up, so the start of `nodes` is all that needs saving.

    `highs` and `lows` are binary heaps over blocks of leaves, each entry an upper bound on the masses (or the
    negated positive masses) beneath it. A write only ever loosens a bound, and `extreme_mass` tightens those in its
    way. `lows` is empty where nobody asks for the smallest mass.
    """

    nodes: Float64Array
    starts: Int64Array  # where each level starts in `nodes`
    counts: Int64Array  # its real nodes
    leaves: Float64Array  # the last level's real nodes
    total: Float64Array  # the root
    highs: Float64Array
    lows: Float64Array


@helper
def _loosen(bounds: Float64Array, slot: int, key: float) -> None:
    at = (len(bounds) >> 1) + (slot >> _BLOCK_BITS)
    while at > 0 and bounds[at] < key:
        bounds[at] = key
        at >>= 1


@helper
def bound_leaf(tree: Tree, slot: int, mass: float) -> None:
    _loosen(tree.highs, slot, mass)
    if len(tree.lows) > 0 and mass > 0:
        _loosen(tree.lows, slot, -mass)


@helper
def set_leaf(tree: Tree, slot: int, mass: float) -> None:
    """Write one leaf. The sums above it are out of date until `refresh_sums`."""
    tree.leaves[slot] = mass
    bound_leaf(tree, slot, mass)


@helper
def _level(tree: Tree, depth: int) -> Float64Array:
    return slice_of(tree.nodes, tree.starts[depth], len(tree.nodes) - tree.starts[depth])


@kernel
def refresh_sums(tree: Tree, slots: Int64Array, count: int) -> None:
    """Recompute the sums above `slots[:count]`, which is overwritten. A count past its end recomputes all."""
    for level in range(len(tree.starts) - 2, -1, -1):
        parents, children = _level(tree, level), _level(tree, level + 1)
        if count > len(slots) or count >= tree.counts[level]:
            for node in range(tree.counts[level]):
                parents[node] = sum_children(children, node)
        else:
            for i in range(count):
                node = slots[i] = slots[i] >> 3
                parents[node] = sum_children(children, node)


@kernel
def set_leaves(tree: Tree, slots: Int64Array, masses: Float64Array) -> None:
    """Write leaves and the sums above them. The last of equal slots wins. `slots` is overwritten."""
    for i in range(len(slots)):
        set_leaf(tree, slots[i], masses[i])
    refresh_sums(tree, slots, len(slots))


@kernel
def extreme_mass(tree: Tree, bounds: Float64Array, sign: float) -> float:
    """The largest mass (`highs`, 1) or the smallest positive one (`lows`, -1), or 0 if there is none."""
    first = len(bounds) >> 1
    while bounds[1] > NOTHING:
        at = 1
        while at < first:
            at = 2 * at + (bounds[2 * at + 1] > bounds[2 * at])
        start = (at - first) * BLOCK
        best = NOTHING
        for slot in range(start, min(start + BLOCK, len(tree.leaves))):
            key = select(sign * tree.leaves[slot], tree.leaves[slot] > 0, NOTHING)
            best = select(key, key > best, best)
        if best == bounds[1]:
            return sign * best
        bounds[at] = best
        while at > 1:
            at >>= 1
            bounds[at] = select(bounds[2 * at], bounds[2 * at] > bounds[2 * at + 1], bounds[2 * at + 1])
    return 0.0


@helper
def _find_with_care(tree: Tree, mass: float) -> int:
    """Descend without ever entering an empty node, for a mass at the total or one that rounding took past it."""
    node = 0
    for level in range(1, len(tree.starts)):
        first, passed = FAN * node, 0.0
        for child in range(first, first + FAN):
            size = tree.nodes[tree.starts[level] + child]
            if size > 0 and mass >= passed:
                mass -= passed
                node, passed = child, size
    return node


@nogil_kernel
def find(tree: Tree, points: Float64Array, slots: Int64Array, masses: Float64Array) -> None:
    """Find the slot whose interval holds each point, and its mass, which is never zero. The total is positive.

    `masses` may be `points`.
    """
    at, rests = local_ints(), local_floats()  # the node that each search has reached, and how far into it it is
    last = len(tree.starts) - 1
    for start in range(0, len(points), GROUP):
        count = min(GROUP, len(points) - start)
        for i in range(count + -count % LANES):
            at[i], rests[i] = 0, points[start + min(i, count - 1)]
        for depth in range(1, last + 1):
            level, children, nodes = _level(tree, depth), _level(tree, min(depth + 1, last)), tree.counts[depth]
            for first in range(0, count, LANES):
                descend(level, at, rests, first, nodes)
                if depth < last and nodes > _CACHED:
                    for lane in range(LANES):
                        prefetch(children, FAN * at[first + lane])
        for i in range(count):
            slot = at[i]
            if slot == len(tree.leaves) or tree.leaves[slot] == 0:
                slot = _find_with_care(tree, points[start + i])
            slots[start + i], masses[start + i] = slot, tree.leaves[slot]


@kernel
def find_some(tree: Tree, addresses: int, start: int, stop: int) -> int:
    """`find` as a task, given the addresses of the slots, and of the points, which their masses replace."""
    points = float64s_at(word_at(addresses, 1) + 8 * start, stop - start)
    find(tree, points, int64s_at(word_at(addresses, 0) + 8 * start, stop - start), points)
    return 0


@kernel
def scatter_points(tree: Tree, rng: Int64Array, points: Float64Array, strata: int) -> bool:
    """Draw points below the total: in each run of `strata`, one from each equal slice of it, in random order.

    Returns False, with nothing drawn, if the tree has no mass.
    """
    if tree.total[0] == 0:
        return False
    width = tree.total[0] / strata
    for start in range(0, len(points), strata):
        for i in range(strata):
            j = below(rng, i + 1) if i else 0
            points[start + i] = points[start + j]
            points[start + j] = (i + fraction(rng)) * width
    return True


@kernel
def draw_distinct(
    tree: Tree, rng: Int64Array, points: Float64Array, slots: Int64Array, masses: Float64Array, scratch: Int64Array
) -> bool:
    """Draw slots one after another, each in proportion to its mass among those not yet drawn, and shuffle them.

    Returns False if too few have mass. The tree ends as it began.
    """
    size, drawn = len(slots), 0
    # Independent draws with the repeats dropped have this distribution, and each round keeps at least one.
    while drawn < size and scatter_points(tree, rng, slice_of(points, 0, size - drawn), 1):
        start = drawn
        find(
            tree,
            slice_of(points, 0, size - start),
            slice_of(slots, start, size - start),
            slice_of(masses, start, size - start),
        )
        for i in range(start, size):
            if tree.leaves[slots[i]] > 0:
                tree.leaves[slots[i]] = 0.0
                slots[drawn], masses[drawn], scratch[drawn - start] = slots[i], masses[i], slots[i]
                drawn += 1
        refresh_sums(tree, scratch, drawn - start)
    for i in range(drawn):
        tree.leaves[slots[i]], scratch[i] = masses[i], slots[i]
        j = below(rng, i + 1)
        slots[i], slots[j], masses[i], masses[j] = slots[j], slots[i], masses[j], masses[i]
    refresh_sums(tree, scratch, drawn)
    return drawn == size


@kernel
def set_heap_leaf(heap: Float64Array, at: int, mass: float) -> None:
    """Write a leaf of a binary sum tree in heap order, and the sums above it."""
    heap[at] = mass
    while at > 0:
        at = (at - 1) >> 1
        heap[at] = heap[2 * at + 1] + heap[2 * at + 2]
