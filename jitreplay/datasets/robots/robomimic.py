"""`from_robomimic`, which reads an HDF5 file with a group for each demonstration."""

import math
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import Any

from jitreplay.buffer.replay import ReplayBuffer
from jitreplay.datasets.columns import Column
from jitreplay.datasets.robots.demonstrations import (
    Demonstrations,
    checked_row_bytes,
    kept_keys,
    leave_out,
    spelled_as,
    without_empty_groups,
)
from jitreplay.datasets.robots.flat import blocks_of, open_columns
from jitreplay.datasets.robots.hdf5 import OUTSIDE, hdf5_tree, member_of
from jitreplay.datasets.robots.loader import Loader
from jitreplay.datasets.sources import in_order, open_hdf5
from jitreplay.datasets.spellings import fold
from jitreplay.datasets.steps import prune
from jitreplay.datasets.tree import Tree, leaves, listing
from jitreplay.storage.disk import as_path
from jitreplay.utils.extras import needed_by
from jitreplay.utils.messages import describe, warn_caller
from jitreplay.utils.progress import Progress


def from_robomimic(
    source: Any,
    *,
    mask: str | None = None,
    capacity: int | float | None = None,
    fields: Mapping[str, Any] | None = None,
    into: ReplayBuffer | None = None,
    **options: Any,
) -> ReplayBuffer:
    """A buffer of the arrays in each `data/demo_<i>` of robomimic's HDF5, in the order of the demos' numbers.

    Each demo is an episode, which is read and stored as by `from_zarr`. All demos must have the same keys and shapes,
    among those that are kept. Anything in the file beside the demos and the masks is named in a warning.

    Args:
        source: The file's path, or the open file, which stays open.
        mask: The name of a list of demos in the file's `mask` group, such as `"train"`.
        capacity: By default, what the data needs. With less, the newest steps stay.
        fields: As for `ReplayBuffer`, but `next_obs` follows `obs`. A key with None is never read, as in
            `{"next_obs": None}` or `{"obs/depth": None}`.
        into: A buffer to add to and return, instead of a new one. Its open episodes are cut first, and `fields`
            can then only leave keys out.
        options: For the new buffer's constructor, as in `from_zarr`.
    """
    loader = Loader(into, capacity, fields, options)
    if mask is not None and not isinstance(mask, str):
        raise TypeError(f"mask must be the name of a list of demos in the file, such as 'train', not {describe(mask)}")
    with needed_by("from_robomimic()", extra="datasets"):
        import h5py
    with ExitStack() as files:
        if isinstance(source, str | os.PathLike):
            source = open_hdf5(as_path(source), files)
        if not isinstance(source, h5py.Group):
            raise TypeError(f"the source must be the path of an HDF5 file, or an open one, not {describe(source)}")
        if not source:
            raise ValueError("the HDF5 file has been closed: pass its path")
        demos = _demos(source, mask)
        if into is None:
            _declare_next_obs(loader.fields, hdf5_tree(demos[0]))
        return loader.fill(_Robomimic(demos, loader.fields))


def _demos(file: Any, mask: str | None) -> list[Any]:
    import h5py

    data = member_of(file, data_name := spelled_as("data", file))
    members = {name: member_of(data, name) for name in data} if isinstance(data, h5py.Group) else {}
    names = [name for name, member in members.items() if not isinstance(member, h5py.Dataset)]
    if not names:
        raise ValueError(
            f"robomimic's layout has groups such as 'data/demo_0', but {file.name!r} holds {listing(list(file))}, with "
            "none of those. For flat arrays, use from_arrays(source, episode_ends=) or from_d4rl()."
        )
    unread = [name for name in file if name != data_name and fold(name) not in ("mask", "masks")]
    if unread := unread + [f"{data_name}/{name}" for name in members if name not in names]:
        warn_caller(f"the keys {listing(unread)} are no demos, so they aren't loaded")
    if mask is not None:
        listed = _listed(file, mask)
        if missing := listed.difference(names):
            raise ValueError(f"mask {mask!r} lists {min(missing)!r}, but the demos are {listing(in_order(names))}")
        names = list(listed)
    for name in names:
        if members[name] is None:
            raise ValueError(f"demo {name!r} {OUTSIDE}")
    return [members[name] for name in sorted(in_order(names), key=_number_of)]


def _number_of(name: str) -> float:
    """However `demo_` is spelled. Other names come last."""
    match = re.fullmatch(r"demo(\d{1,15})", fold(name))
    return int(match[1]) if match else math.inf


def _listed(file: Any, mask: str) -> set[str]:
    import h5py

    group = member_of(file, spelled_as("mask", file) or spelled_as("masks", file))
    masks = leaves(hdf5_tree(group)) if isinstance(group, h5py.Group) else {}
    if (key := spelled_as(mask, masks)) is None:
        raise ValueError(f"the file has no mask {mask!r}: its masks are {listing(masks)}")
    column = Column(f"mask/{key}", masks[key])
    checked_row_bytes(f"mask/{key}", column.shape, column.itemsize)
    names = column[:].ravel()
    if names.dtype.kind != "U" or not len(names):
        raise ValueError(f"mask {mask!r} must list demos by name, such as 'demo_0', not {describe(names.tolist())}")
    return set(names.tolist())


def _declare_next_obs(fields: Tree, tree: Tree) -> None:
    if "obs" in fields and "next_obs" in tree and "next_obs" not in fields:
        obs, after = fields["obs"], tree["next_obs"]
        are_groups = isinstance(obs, dict) and isinstance(after, dict)
        fields["next_obs"] = {key: spec for key, spec in obs.items() if key in after} if are_groups else obs


class _Robomimic(Demonstrations):
    """Only one demo's arrays are open at a time, since each keeps a cache."""

    name = "the robomimic file"

    def __init__(self, demos: list[Any], fields: Mapping[str, Any]) -> None:
        self._fields, self._demos, self.lengths = fields, [], []
        kept_keys(hdf5_tree(demos[0]), fields)
        first: dict[str, tuple[int, ...]] = {}
        with Progress(f"Indexing {self.name}", True) as progress:  # opening thousands of demos takes a while
            share = max(demos[0].file.id.get_filesize() // len(demos), 1)
            progress.expect(share * len(demos))
            for demo in demos:
                shapes = {key: column.shape for key, column in leaves(self._columns(demo)).items()}
                if length := _length(demo.name, shapes):
                    first = first or shapes
                    self._demos.append(demo)
                    self.lengths.append(length)
                    _require_alike(demo.name, shapes, self._demos[0].name, first)
                progress.advance(share)
        if not self.lengths:
            raise ValueError("the data holds no step")

    def _columns(self, demo: Any) -> Tree:
        return open_columns(without_empty_groups(prune(hdf5_tree(demo), self._fields)), self._fields)

    def blocks(self, *, pictures: bool = True) -> Iterator[Tree]:
        for demo, length in zip(self._demos, self.lengths, strict=True):
            yield from blocks_of(self._columns(demo), length)


def _length(name: str, shapes: dict[str, tuple[int, ...]]) -> int:
    counts = [shape[0] for shape in shapes.values()]
    length = max(counts, key=counts.count, default=0)
    for key, shape in shapes.items():
        if shape[0] != length:
            raise ValueError(f"key {key!r} of {name!r} has {shape[0]:,} rows, but others {length:,}. {leave_out(key)}")
    return length


def _require_alike(name: str, shapes: dict[str, Any], first_name: str, first: dict[str, Any]) -> None:
    if first.keys().isdisjoint(shapes):
        raise ValueError(
            f"{name!r} and {first_name!r} share no key, so they can't both be demos. Move the other group out of "
            "'data', or pass a mask that lists the demos."
        )
    for key in first | shapes:
        if key not in shapes or key not in first:
            has, lacks = (first_name, name) if key in first else (name, first_name)
            raise ValueError(f"{has!r} has key {key!r}, but {lacks!r} doesn't. {leave_out(key)}")
        if shapes[key][1:] != first[key][1:]:
            raise ValueError(
                f"a step of key {key!r} has shape {shapes[key][1:]} in {name!r}, but {first[key][1:]} in "
                f"{first_name!r}. {leave_out(key)}"
            )
