"""The work on one level of an 8-way sum tree: each step as a plain loop, then in its vector form.

Compiled as it stands, the descent becomes branches that can't be predicted, and takes several times as long.
"""

from functools import partial
from typing import Any

from llvmlite import ir

from jitreplay.kernels.compiler.arguments import WORD, Float64Array, Int64Array, item_pointer
from jitreplay.kernels.intrinsics.primitives import emits

LANES = 4


def _shuffle(builder: Any, a: Any, b: Any, order: list[int]) -> Any:
    return builder.shuffle_vector(a, b, ir.VectorType(ir.IntType(32), len(order))(order))


def _vector_at(context: Any, builder: Any, array: Any, index: Any, kind: Any) -> Any:
    return builder.bitcast(item_pointer(context, builder, array, index, WORD(kind.count)), kind.as_pointer())


def sum_children(level: Float64Array, node: int) -> float:
    c = level[8 * node : 8 * node + 8]
    return ((c[0] + c[1]) + (c[2] + c[3])) + ((c[4] + c[5]) + (c[6] + c[7]))


@emits(sum_children)
def _sum_children(context: Any, builder: Any, level: Any, node: Any) -> Any:
    children = _vector_at(context, builder, level, builder.shl(node, WORD(3)), ir.VectorType(ir.DoubleType(), 8))
    sums = builder.load(children, align=8)
    for left, right in (([0, 4, 2, 6], [1, 5, 3, 7]), ([0, 1], [2, 3]), ([0], [1])):
        sums = builder.fadd(_shuffle(builder, sums, sums, left), _shuffle(builder, sums, sums, right))
    return builder.extract_element(sums, WORD(0))


def descend(level: Float64Array, nodes: Int64Array, rests: Float64Array, first: int, last_node: int) -> None:
    """Move `LANES` searches from their `nodes` to the children, in `level`, whose intervals hold their `rests`."""
    for i in range(first, first + LANES):
        c, child = level[8 * nodes[i] : 8 * nodes[i] + 8], 0
        for half in (4, 2, 1):
            left = (c[0] + c[1]) + (c[2] + c[3]) if half == 4 else c[child] + c[child + 1] if half == 2 else c[child]
            if rests[i] >= left:
                rests[i] -= left
                child += half
        nodes[i] = min(8 * nodes[i] + child, last_node)


@emits(descend)
def _descend(context: Any, builder: Any, level: Any, nodes: Any, rests: Any, first: Any, last_node: Any) -> None:
    words, floats = ir.VectorType(WORD, LANES), ir.VectorType(ir.DoubleType(), LANES)
    vector_at, shuffle = partial(_vector_at, context, builder), partial(_shuffle, builder)

    # Transpose, so that c[k] holds child k of each lane's node.
    parents = [builder.load(item_pointer(context, builder, nodes, builder.add(first, WORD(i)))) for i in range(LANES)]
    c = []
    for k in range(0, 8, 2):
        starts = [builder.add(builder.shl(parent, WORD(3)), WORD(k)) for parent in parents]
        p, q, r, s = (builder.load(vector_at(level, at, ir.VectorType(floats.element, 2)), align=8) for at in starts)
        even, odd = shuffle(p, r, [0, 1, 2, 3]), shuffle(q, s, [0, 1, 2, 3])
        c += [shuffle(even, odd, [0, 4, 2, 6]), shuffle(even, odd, [1, 5, 3, 7])]

    node = builder.shl(builder.load(vector_at(nodes, first, words), align=8), words(3))
    rest = builder.load(vector_at(rests, first, floats), align=8)

    def turn(left: Any, half: int) -> Any:
        nonlocal node, rest
        right = builder.fcmp_ordered(">=", rest, left)
        rest = builder.fsub(rest, builder.select(right, left, floats(0.0)))
        node = builder.or_(node, builder.select(right, words(half), words(0)))
        return right

    low_pair = builder.fadd(c[0], c[1])
    upper = turn(builder.fadd(low_pair, builder.fadd(c[2], c[3])), 4)
    second = turn(builder.select(upper, builder.fadd(c[4], c[5]), low_pair), 2)
    turn(builder.select(second, builder.select(upper, c[6], c[2]), builder.select(upper, c[4], c[0])), 1)

    limit = builder.insert_element(words(ir.Undefined), last_node, WORD(0))
    limit = shuffle(limit, limit, [0] * LANES)
    node = builder.select(builder.icmp_signed("<", node, limit), node, limit)
    builder.store(node, vector_at(nodes, first, words), align=8)
    builder.store(rest, vector_at(rests, first, floats), align=8)
