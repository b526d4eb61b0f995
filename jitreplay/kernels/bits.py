"""A set of positions that can count its members before any position, and find its n-th, in logarithmic time."""

from jitreplay.kernels.compiler.arguments import Int32Array, Int64Array, Struct
from jitreplay.kernels.compiler.decorators import helper, kernel
from jitreplay.kernels.intrinsics.primitives import (
    LOCAL,
    count_ones,
    local_ints,
    select,
    shift_left,
    shift_right,
    slice_of,
)


class Bits(Struct):
    words: Int64Array  # a power of two of them, with room past the last position
    counts: Int32Array  # a binary tree in heap order, from 1: the members beneath each node, down to single words


@helper
def count_members(bits: Bits) -> int:
    return bits.counts[1]


@helper
def _count_left(bits: Bits, node: int) -> int:
    return bits.counts[2 * node]


@helper
def is_member(bits: Bits, position: int) -> bool:
    return shift_right(bits.words[position >> 6], position & 63) & 1 != 0


@helper
def write_bit(bits: Bits, position: int, value: bool) -> None:
    """The counts are out of date until `recount`."""
    if is_member(bits, position) != value:
        bits.words[position >> 6] ^= shift_left(1, position & 63)


@helper
def recount(bits: Bits, position: int) -> None:
    """Bring the counts above a position's word up to date."""
    node = len(bits.words) + (position >> 6)
    change = count_ones(bits.words[position >> 6]) - bits.counts[node]
    while (node > 0) & (change != 0):
        bits.counts[node] += change
        node >>= 1


@helper
def set_member(bits: Bits, position: int, value: bool) -> None:
    write_bit(bits, position, value)
    recount(bits, position)


@kernel
def count_before(bits: Bits, position: int) -> int:
    node = len(bits.words) + (position >> 6)
    total = count_ones(bits.words[position >> 6] & ~shift_left(-1, position & 63))
    while node > 1:
        total += bits.counts[node - 1] & -(node & 1)
        node >>= 1
    return total


@helper
def _nth_in_word(word: int, n: int) -> int:
    position = 0
    for halvings in range(6):
        width = 32 >> halvings
        low = count_ones(shift_right(word, position) & ((1 << width) - 1))
        position += select(width, low <= n, 0)
        n -= select(low, low <= n, 0)
    return position


@kernel
def nth_member(bits: Bits, n: int) -> int:
    """`n` counts from 0, and is below the number of members."""
    node = 1
    while node < len(bits.words):
        left = _count_left(bits, node)
        node = 2 * node + (left <= n)
        n -= select(left, left <= n, 0)
    return 64 * (node - len(bits.words)) + _nth_in_word(bits.words[node - len(bits.words)], n)


@kernel
def nth_members(bits: Bits, numbers: Int64Array) -> None:
    """Replace each number by its `nth_member`. The searches go down together, so that none waits for another."""
    nodes = local_ints()
    for start in range(0, len(numbers), LOCAL):
        group, width = slice_of(numbers, start, min(LOCAL, len(numbers) - start)), 1
        for i in range(len(group)):
            nodes[i] = 1
        while width < len(bits.words):
            for i in range(len(group)):
                left, n = _count_left(bits, nodes[i]), group[i]
                nodes[i], group[i] = 2 * nodes[i] + (left <= n), n - select(left, left <= n, 0)
            width *= 2
        for i in range(len(group)):
            group[i] = 64 * (nodes[i] - width) + _nth_in_word(bits.words[nodes[i] - width], group[i])


@kernel
def nth_around(bits: Bits, first: int, stop: int, start: int, n: int) -> int:
    """The n-th member from `start` on, in the positions from `first` to `stop` as a circle, which has so many."""
    n += count_before(bits, start)
    position = nth_member(bits, n) if n < count_members(bits) else stop
    if position < stop:
        return position
    return nth_member(bits, n - count_before(bits, stop) + count_before(bits, first))
