"""Describe a layout to the kernel that checks a step's values in place."""

import itertools
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitreplay.fields.layout import Layout
from jitreplay.kernels import intake as kernels
from jitreplay.kernels.intake import Intake
from jitreplay.utils import nests

#: The address of an array's first item.
address: Callable[[NDArray[Any]], int] = kernels.data_address if kernels.AVAILABLE else lambda a: a.ctypes.data


def _ints(values: Any) -> NDArray[np.int64]:
    return np.array(list(values), np.int64)


def _integer_range(dtype: np.dtype[Any]) -> tuple[int, int]:
    if dtype.kind in "iu":
        return np.iinfo(dtype).min, min(np.iinfo(dtype).max, 2**63 - 1)
    return (0, 1) if dtype.kind == "b" else (1, 0)


def new_intake(layout: Layout, envs: int) -> Intake:
    """It refers to the layout's keys and types by address, so the layout must outlive it."""
    nodes: list[tuple[int, int, Any]] = []

    def visit(parent: int, key: int, node: Any) -> None:
        nodes.append((parent, key, node))
        if nests.is_container(node):
            here = len(nodes) - 1
            for name, child in nests.children(node):
                visit(here, ~name if isinstance(node, tuple) else id(name), child)

    visit(-1, 0, layout.nest)
    fields = [leaf.field for leaf in layout.leaves.values()]
    ranges = [_integer_range(field.dtype) for field in fields]
    staged = np.cumsum([0, *(envs * field.nbytes if field.dtype == np.float32 else 0 for field in fields)])
    return Intake(
        python=kernels.PYTHON,
        parents=_ints(parent for parent, _, _ in nodes),
        keys=_ints(key for _, key, _ in nodes),
        lengths=_ints(len(node) if nests.is_container(node) else -1 for _, _, node in nodes),
        kinds=_ints(
            id(kind)
            for _, _, node in nodes
            for kind in ((tuple, type(node)) if isinstance(node, tuple) else (dict, OrderedDict))
        ),
        objects=np.zeros(len(nodes), np.int64),
        nodes=_ints(i for i, (_, _, node) in enumerate(nodes) if not nests.is_container(node)),
        codes=_ints(kernels.code_of(field.dtype) for field in fields),
        dim_starts=_ints(itertools.accumulate((len(field.shape) for field in fields), initial=0)),
        dims=_ints(size for field in fields for size in field.shape),
        lowest=_ints(lowest for lowest, _ in ranges),
        highest=_ints(highest for _, highest in ranges),
        words=np.zeros(2 * len(fields), np.int64),
        staging=np.empty(staged[-1] // 4, np.float32),
        staging_starts=_ints(staged // 4),
        sources=np.zeros(len(fields), np.int64),
    )
