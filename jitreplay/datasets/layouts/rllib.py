"""RLlib's recordings. Its columns are flat already, in Parquet or in JSON with a batch of steps on each line."""

import json
from pathlib import Path
from typing import Any

from jitreplay.datasets.layouts.base import Layout
from jitreplay.datasets.request import Request
from jitreplay.datasets.tree import Tree


def recognise(source: Any, tree: Tree, request: Request) -> Layout | None:
    if list(tree) == ["item"]:
        raise ValueError(
            "the only key is 'item', as where RLlib records whole episodes as serialised objects, which aren't read. "
            "Record with output_write_episodes=False and output_compress_columns=[]."
        )
    if not {"new_obs", "eps_id"} <= tree.keys():
        return None
    return Layout(tree, bookkeeping=("t", "unroll_id", "agent_id", "agent_index", "module_id", "env_id"))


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
