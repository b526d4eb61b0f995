"""d3rlpy 2's HDF5, where episode 3 has `observations_3`, or `observations_3_0` and so on for a tuple.

An episode has no final observation, and one `terminated` flag. If that is false, the episode timed out.
"""

from typing import Any

import numpy as np

from jitreplay.datasets.columns import Column, Deferred, Joined, Piece, read_whole
from jitreplay.datasets.layouts.base import Layout, at_last_steps
from jitreplay.datasets.request import Request
from jitreplay.datasets.steps import as_flags
from jitreplay.datasets.tree import Tree
from jitreplay.utils.arrays import to_array


def recognise(source: Any, tree: Tree, request: Request) -> Layout | None:
    if not {"columns", "num_episodes", "actions_0"} <= tree.keys():
        return None
    rest = {key: data for key, data in tree.items() if key not in ("columns", "num_episodes", "version")}
    episodes = range(int(to_array("key 'num_episodes'", tree["num_episodes"])))
    if not episodes:
        raise ValueError("d3rlpy's file holds no episode")
    flags = [to_array("key 'terminated'", _take(rest, f"terminated_{index}")) for index in episodes]
    lengths = [Column(f"actions_{index}", tree.get(f"actions_{index}", ())).shape[0] for index in episodes]
    terminated = as_flags("key 'terminated'", np.array(flags))
    flat: Tree = {"terminated": at_last_steps(terminated, lengths), "timeouts": at_last_steps(~terminated, lengths)}
    for name in read_whole("columns", tree["columns"]).astype(str).tolist():
        if f"{name}_0" in rest:
            flat[name] = _join(rest, [f"{name}_{index}" for index in episodes], lengths)
        elif f"{name}_0_0" in rest:
            parts = range(sum(str(key).startswith(f"{name}_0_") for key in rest))
            flat[name] = tuple(_join(rest, [f"{name}_{i}_{part}" for i in episodes], lengths) for part in parts)
    return Layout(rest | flat)


def _take(tree: Tree, key: str) -> Any:
    if key not in tree:
        raise ValueError(f"d3rlpy's file lacks key {key!r}, which its 'num_episodes' and 'columns' call for")
    return tree.pop(key)


def _join(tree: Tree, keys: list[str], lengths: list[int]) -> Deferred:
    """Take an entry of each episode out of the tree, as one column."""
    entries = {key: _take(tree, key) for key in keys}

    def join(_: str) -> Joined:
        columns = [Column(key, data) for key, data in entries.items()]
        for column, length in zip(columns, lengths, strict=True):
            if column.shape[0] != length:
                raise ValueError(f"{column.name} has {column.shape[0]:,} rows, but d3rlpy's episode has {length:,}")
        return Joined([Piece(column, 0, column.shape[0]) for column in columns])

    return Deferred(join)
