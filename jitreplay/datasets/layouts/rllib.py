"""RLlib's recordings. Its columns are flat already, in Parquet or in JSON with a batch of steps on each line."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

from jitreplay.datasets.columns import Column, count_rows
from jitreplay.datasets.layouts.base import Layout
from jitreplay.datasets.request import Request
from jitreplay.datasets.tree import Tree

_PACKED = "BCJNG"  # how an LZ4 frame begins, in base64


def has_its_keys(keys: Collection[Any]) -> bool:
    return list(keys) == ["item"] or {"new_obs", "eps_id"} <= set(keys)


def recognise(source: Any, tree: Tree, request: Request) -> Layout | None:
    if not has_its_keys(tree):
        return None
    if list(tree) == ["item"]:
        raise ValueError(
            "the only key is 'item', as where RLlib records whole episodes as serialised objects, which aren't read. "
            "Record with output_write_episodes=False and output_compress_columns=[]."
        )
    for key in ("obs", "new_obs", "actions"):
        if _is_packed(tree.get(key)):
            raise ValueError(
                f"key {key!r} holds RLlib's compressed pickles, which are never unpickled. Record with "
                "output_compress_columns=[]. Or, if you trust the file, unpack the values with RLlib, and pass the "
                "arrays."
            )
    return Layout(tree, bookkeeping=("t", "unroll_id", "agent_id", "agent_index", "module_id", "env_id"))


def _is_packed(data: Any) -> bool:
    if isinstance(data, dict) or not count_rows(data):
        return False
    first = Column("", data)[:1].ravel()[:1]
    return first.dtype.kind in "SU" and first.astype("U5").tolist() == [_PACKED]


def read_json(paths: list[Path]) -> dict[str, list[Any]]:
    columns: dict[str, list[Any]] = {}
    for path in paths:
        with path.open("rb") as file:
            for number, line in enumerate(file, 1):
                if line.strip():
                    for key, values in _batch(line, f"line {number:,} of {str(path)!r}").items():
                        columns.setdefault(key, []).extend(values if isinstance(values, list) else [values])
    return columns


def _batch(line: bytes, place: str) -> dict[str, Any]:
    try:
        batch = json.loads(line)
    except ValueError:
        batch = None
    kind = batch.pop("type", None) if isinstance(batch, dict) else None
    if kind == "MultiAgentBatch":
        raise ValueError(f"{place} holds RLlib's steps of several policies. Pass one policy's columns as a mapping.")
    if kind != "SampleBatch":
        raise ValueError(f"{place} isn't one of RLlib's batches. For other JSON, load it and pass its columns.")
    return batch
