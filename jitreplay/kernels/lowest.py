"""A 16-way tournament, which knows the leaf with the lowest key."""

from jitreplay.kernels.columns import HIGHEST
from jitreplay.kernels.compiler.arguments import Int64Array, Struct
from jitreplay.kernels.compiler.decorators import helper, kernel
from jitreplay.kernels.intrinsics.primitives import select

GROUP = 16
NODE_WORDS = 3  # the key, the tie and the leaf of its winner


class Tournament(Struct):
    """Keys are stored xor `HIGHEST`, so that memory which was never written holds that key."""

    keys: Int64Array  # per leaf
    ties: Int64Array  # per leaf: among equal keys, the lowest of these wins; empty if any may
    nodes: Int64Array  # level by level, up to the root


@helper
def key_of(tree: Tournament, leaf: int) -> int:
    return tree.keys[leaf] ^ HIGHEST


@helper
def set_key(tree: Tournament, leaf: int, key: int) -> None:
    """The nodes above it are out of date until `replay`."""
    tree.keys[leaf] = key ^ HIGHEST


@helper
def lowest_key(tree: Tournament) -> int:
    return tree.nodes[len(tree.nodes) - NODE_WORDS] ^ HIGHEST


@helper
def lowest_leaf(tree: Tournament) -> int:
    return tree.nodes[len(tree.nodes) - 1]


@kernel
def replay(tree: Tournament, leaf: int, absent: int) -> None:
    """Find the winners above a leaf again. The leaf `absent` takes no part."""
    node, key, tie, winner = leaf // GROUP, int(HIGHEST), int(HIGHEST), leaf
    for other in range(node * GROUP, min((node + 1) * GROUP, len(tree.keys))):
        its_key, its_tie = key_of(tree, other), tree.ties[other] if len(tree.ties) > 0 else 0
        wins = (other != absent) & ((its_key < key) | ((its_key == key) & (its_tie < tie)))
        key, tie, winner = select(its_key, wins, key), select(its_tie, wins, tie), select(other, wins, winner)
    start, count, nodes = 0, (len(tree.keys) + GROUP - 1) // GROUP, tree.nodes
    while True:
        at = NODE_WORDS * (start + node)
        is_same = (nodes[at] == key ^ HIGHEST) & (nodes[at + 1] == tie ^ HIGHEST) & (nodes[at + 2] == winner)
        nodes[at], nodes[at + 1], nodes[at + 2] = key ^ HIGHEST, tie ^ HIGHEST, winner
        if is_same | (count == 1):
            return
        node, key, tie = node // GROUP, int(HIGHEST), int(HIGHEST)
        for other in range(start + node * GROUP, start + min((node + 1) * GROUP, count)):
            at = NODE_WORDS * other
            its_key, its_tie = nodes[at] ^ HIGHEST, nodes[at + 1] ^ HIGHEST
            wins = (its_key < key) | ((its_key == key) & (its_tie < tie))
            key, tie, winner = (
                select(its_key, wins, key),
                select(its_tie, wins, tie),
                select(nodes[at + 2], wins, winner),
            )
        start, count = start + count, (count + GROUP - 1) // GROUP


@helper
def replay_all(tree: Tournament, leaves: Int64Array, absent: int) -> None:
    for i in range(len(leaves)):
        if i == 0 or leaves[i] // GROUP != leaves[i - 1] // GROUP:
            replay(tree, leaves[i], absent)
