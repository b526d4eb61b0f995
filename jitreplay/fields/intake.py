"""Describe a nest of fields to the kernels that read users' values in place, and to those that build batches."""

import itertools
import math
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitreplay.fields.layout import Layout, Leaf
from jitreplay.kernels.intake import COUNTS, FieldForms, Intake
from jitreplay.kernels.interpreter import AVAILABLE, INTERPRETER, learn_torch
from jitreplay.kernels.intrinsics.numbers import code_of
from jitreplay.kernels.nests import DICT, LEAF, Nodes
from jitreplay.kernels.numbers import Numbers
from jitreplay.kernels.values import data_address
from jitreplay.utils import nests
from jitreplay.utils.arrays import Ids

_SPARE_STAGING = 2**17  # bytes beyond one step of each env, so that a short `extend` or `assign` fits too
_MOST_STAGING = 2**26
_SPARE_PRIORITIES = 2**10

#: The address of an array's first item.
address: Callable[[NDArray[Any]], int] = data_address if AVAILABLE else lambda array: array.ctypes.data


def notice_torch() -> None:
    """Have kernels read tensors from now on, if the program has imported torch."""
    if (torch := sys.modules.get("torch")) is not None:
        learn_torch(torch)


def int64s(values: Iterable[int]) -> Ids:
    return np.array(list(values), np.int64)


def numbers_of(leaf: Leaf | None) -> Numbers:
    if leaf is None:
        return Numbers(offset=0, count=0, size=0, code=0)
    field = leaf.field
    return Numbers(
        offset=leaf.offset, count=math.prod(field.shape), size=field.dtype.itemsize, code=code_of(field.dtype)
    )


def _walk(container: Any, depth: int) -> Iterator[tuple[int, Any, Any]]:
    for key, child in nests.children(container):
        yield depth, ~key if isinstance(container, tuple) else id(key), child
        if nests.is_container(child):
            yield from _walk(child, depth + 1)


def _kind_and_blank(node: Any) -> tuple[int, Any]:
    if not nests.is_container(node):
        return LEAF, None
    if isinstance(node, tuple):
        kind = type(node) if hasattr(node, "_fields") else tuple
        return id(kind), (kind, [None] * len(node))
    return DICT, dict.fromkeys(node)


def nodes_of(nest: dict[str, Any]) -> Nodes:
    depths, keys, children = zip(*_walk(nest, 0), strict=True)
    kinds, blanks = zip(*map(_kind_and_blank, children), strict=True)
    return Nodes(
        depths=int64s(depths),
        keys=int64s(keys),
        kinds=int64s(kinds),
        lengths=int64s(len(child) if nests.is_container(child) else 0 for child in children),
        blanks=int64s(map(id, blanks)),
        root=dict.fromkeys(nest),
        kept=blanks,
    )


def forms_of(layout: Layout, envs: int) -> FieldForms:
    fields = [leaf.field for leaf in layout.leaves.values()]
    return FieldForms(
        python=INTERPRETER,
        nodes=nodes_of(layout.nest),
        codes=int64s(code_of(field.dtype) for field in fields),
        axes=int64s(size for field in fields for size in field.shape),
        axis_starts=int64s(itertools.accumulate((len(field.shape) for field in fields), initial=0)),
        sizes=layout.value_bytes,
        staging=np.empty(min(envs * int(layout.value_bytes.sum()) + _SPARE_STAGING, _MOST_STAGING), np.uint8),
        sources=np.zeros(len(fields), np.int64),
    )


def new_intake(
    layout: Layout,
    never_nan: Iterable[str],
    envs: Ids,
    *,
    is_batched: bool,
    largest_priority: float,
    keeps_priorities: bool,
) -> Intake:
    return Intake(
        forms=forms_of(layout, len(envs)),
        envs=envs,
        is_batched=is_batched,
        largest_priority=largest_priority,
        keeps_priorities=keeps_priorities,
        float_flags=int64s(
            list(layout.leaves).index((name,)) for name in never_nan if layout.nest[name].dtype.kind == "f"
        ),
        named_in=np.zeros(len(envs), np.int64),
        lanes=np.zeros(len(envs), np.int64),
        priorities=np.empty(len(envs) + _SPARE_PRIORITIES),
        counts=np.zeros(COUNTS, np.int64),
    )
