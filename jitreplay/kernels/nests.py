"""A nest of fields as a list of nodes, each parent before its children, for kernels to walk or to build."""

from jitreplay.kernels.compiler.arguments import Int64Array, Struct
from jitreplay.kernels.compiler.decorators import helper
from jitreplay.kernels.interpreter import TYPE, Interpreter
from jitreplay.kernels.intrinsics.objects import dict_item, length_of, tuple_item
from jitreplay.kernels.intrinsics.primitives import local_ints, word_at

LEAF, DICT = 0, 1  # any other kind of node is the address of a tuple's class


class Nodes(Struct):
    """The root, which is a dict, is left out."""

    depths: Int64Array  # 0 for the root's children
    keys: Int64Array  # the address of a dict's key, or `~index` in a tuple
    kinds: Int64Array
    lengths: Int64Array  # of a container
    blanks: Int64Array  # the address of a dict with its keys, or of the arguments of `tuple.__new__`
    root: object  # such a dict
    kept: object  # all that lies at those addresses


@helper
def is_dict(python: Interpreter, obj: int) -> bool:
    return (word_at(obj, TYPE) == python.dict) | (word_at(obj, TYPE) == python.ordered_dict)


@helper
def find_leaves(python: Interpreter, nodes: Nodes, mapping: int, named: int, leaves: Int64Array) -> int:
    """Set each leaf to its value in a call's `mapping`, which may be None, or among its keywords, or else to 0.

    Returns how many were found, or -1 unless each value belongs to a field, and each nest that is given is whole.
    """
    if mapping != python.none and not is_dict(python, mapping):
        return -1
    unmatched = length_of(named) + (0 if mapping == python.none else length_of(mapping))
    parents, leaf, count = local_ints(), 0, 0
    for node in range(len(nodes.keys)):
        depth, key, kind = nodes.depths[node], nodes.keys[node], nodes.kinds[node]
        if depth == 0:
            obj = dict_item(named, key)
            if (obj == 0) & (mapping != python.none):
                obj = dict_item(mapping, key)
            unmatched -= obj != 0
        elif parents[depth - 1] == 0:
            obj = 0
        else:
            obj = tuple_item(parents[depth - 1], ~key) if key < 0 else dict_item(parents[depth - 1], key)
            if obj == 0:
                return -1
        parents[depth] = obj
        if kind == LEAF:
            leaves[leaf] = obj
            leaf += 1
            count += obj != 0
        elif obj != 0:
            is_tuple = (word_at(obj, TYPE) == python.tuple) | (word_at(obj, TYPE) == kind)
            if not (is_dict(python, obj) if kind == DICT else is_tuple) or length_of(obj) != nodes.lengths[node]:
                return -1
        elif nodes.lengths[node] == 0:  # no leaf would show that it is missing
            return -1
    return -1 if unmatched else count
