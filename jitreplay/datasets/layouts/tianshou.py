"""Tianshou's `save_hdf5`: the group `_meta` holds the whole of each ring, and the rest says which rows are steps."""

from typing import Any

import numpy as np

from jitreplay.datasets.columns import select_rows, unreadable
from jitreplay.datasets.layouts.base import Layout, ring_runs
from jitreplay.datasets.request import Request
from jitreplay.datasets.tree import Tree
from jitreplay.utils import nests


def recognise(source: Any, tree: Tree, request: Request) -> Layout | None:
    if not hasattr(source, "attrs") or not hasattr(source, "parent"):
        return None
    is_inner = str(source.name).endswith("/_meta")
    saved = source.parent if is_inner else source
    if "_meta" not in saved or not {"_size", "maxsize"} <= saved.attrs.keys():
        return None
    rings = _rings(saved)
    if not any(size for _, size, _ in rings):
        raise ValueError("Tianshou's buffer was empty when it was saved")
    runs = [run for ring in rings if ring[1] for run in ring_runs(*ring)]
    steps = nests.map_leaves(lambda data: _held_rows(data, runs), tree if is_inner else tree["_meta"])
    steps = {key: node for key, node in steps.items() if node != {}}
    if any(key and key.startswith("_meta/") for key in request.names.values()):
        steps = {"_meta": steps}
    warnings = []
    if (stack := int(saved.attrs.get("stack_num", 1))) > 1:
        warnings.append(
            f"Tianshou stacked {stack} observations when it sampled, but saved them singly, and so they are loaded. "
            f"To sample the {stack - 1} before each, pass views=[Sequence(1, burn_in={stack - 1})]."
        )
    return Layout(steps, np.cumsum([size for _, size, _ in rings]).tolist(), ["_meta/info"], warnings)


def _rings(saved: Any) -> list[tuple[int, int, int]]:
    """Each ring's first row, its number of steps, and how far into it the oldest one lies."""
    if "_offset" in saved:  # a ring for each env
        places = zip(*(saved[key][:].tolist() for key in ("_offset", "_lengths", "last_index")), strict=True)
        rings = [(start, size, newest + 1 - start) for start, size, newest in places]
    else:
        cursor = saved.attrs.get("_insertion_idx", saved.attrs.get("_index", 0))  # the second in older files
        rings = [(0, int(saved.attrs["_size"]), int(cursor))]
    for start, size, oldest in rings:
        if start < 0 or size < 0 or (size and not 0 <= oldest <= size):
            raise ValueError(f"Tianshou's file is damaged: a ring of {size:,} steps has its cursor at {oldest:,}")
    return rings


def _held_rows(data: Any, runs: list[tuple[int, int]]) -> Any:
    if data.attrs.get("__data_type__", "ndarray") not in ("ndarray", "Tensor"):
        return unreadable("was pickled by Tianshou, and nothing is unpickled. Leave it out with ignore=.")
    return select_rows(data, runs)
