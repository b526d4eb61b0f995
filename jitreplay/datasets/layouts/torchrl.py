"""TorchRL's TensorDicts, which keep what each step led to under `next`, and may have axes before that of time."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np

from jitreplay.datasets.columns import Column, Deferred, Flattened, read_whole, select_rows, unreadable
from jitreplay.datasets.layouts.base import Layout, ring_runs
from jitreplay.datasets.request import Request
from jitreplay.datasets.spellings import role_of
from jitreplay.datasets.tree import Tree, leaves
from jitreplay.utils import nests

_BOOKKEEPING = ("index", "collector/mask", "step_count", "next/is_init", "next/step_count")


def recognise(source: Any, tree: Tree, request: Request) -> Layout | None:
    after = tree.get("next")
    if not isinstance(after, dict) or "done" not in after or isinstance(after["done"], dict):
        return None
    lead = Column("next/done", after["done"]).shape[:-1]
    stops: range = range(0)
    if len(lead) > 1 and math.prod(lead):
        tree = nests.map_leaves(lambda data: Deferred(lambda key: Flattened(Column(key, data), lead)), tree)
        stops = range(0, math.prod(lead), lead[-1])
    for key, data in leaves(tree).items():
        is_padding = key == "collector/mask" or (key == "mask" and len(lead) > 1)
        if is_padding and not read_whole(key, data).all():
            raise ValueError(
                f"key {key!r} says that TorchRL padded the trajectories with rows that aren't steps. "
                f"Pass only the steps: data[data[{tuple(key.split('/'))}]]."
            )
    if "obs" not in request.names and not any(role_of(str(key)) == "obs" for key in tree):
        tree = _with_observation(tree, request)
    return Layout(tree, stops, _BOOKKEEPING)


def _with_observation(tree: Tree, request: Request) -> Tree:
    """The entries that a step has both before and after it are its observation: one array, or a dict of several."""
    root, after = dict(tree), dict(tree["next"])
    names = [name for name in root if name in after and role_of(str(name)) is None and name not in request.extras]
    names = [name for name in names if name not in ("episode_reward", "info", *_BOOKKEEPING)]
    for side in (root, after) if names else ():
        entries = {name: side.pop(name) for name in names}
        side["observation"] = entries if len(names) > 1 else entries[names[0]]
    return root | {"next": after}


def read_folder(folder: Path) -> Tree:
    """What a TensorDict's `memmap` wrote, or the steps that a replay buffer's `dumps` did."""
    if (folder / "storage/meta.json").is_file():
        folder = folder / "storage"
    tree = _mapped(folder, 0)
    if not (folder / "storage_metadata.json").is_file():
        return tree
    if len(_json(folder / "meta.json")["shape"]) != 1:
        raise ValueError(
            f"{str(folder)!r} holds a TorchRL storage of several axes. Restore the buffer with loads(), "
            "and pass buffer[:]."
        )
    size = _json(folder / "storage_metadata.json")["len"]
    writer = folder.parent / "writer/metadata.json"
    cursor = _json(writer).get("cursor", 0) if writer.is_file() else 0
    runs = ring_runs(0, size, cursor if 0 <= cursor < size else 0)
    return nests.map_leaves(lambda data: select_rows(data, runs), tree)


def _mapped(folder: Path, depth: int) -> Tree:
    if depth > nests.MAX_DEPTH:
        raise nests.too_deep((folder.name,))
    entries = _json(folder / "meta.json")
    tree: Tree = {}
    for path in sorted(folder.iterdir()):
        if (path / "meta.json").is_file():
            tree[path.name] = _mapped(path, depth + 1) or unreadable("holds no tensor")
        elif path.suffix == ".memmap" and path.stem in entries:
            tree[path.stem] = _mapped_tensor(path, entries[path.stem])
    return tree


def _mapped_tensor(path: Path, entry: dict[str, Any]) -> Deferred:
    dtype = entry["dtype"].removeprefix("torch.")
    if entry.get("is_nested") or dtype not in np.sctypeDict or np.dtype(dtype).kind not in "biufc":
        return unreadable("is a kind of tensor that numpy lacks. Pass TensorDict.load_memmap(path) instead.")
    return Deferred(lambda key: np.memmap(path, dtype, "r", shape=tuple(entry["shape"])))


def _json(path: Path) -> Any:
    return json.loads(path.read_bytes())
