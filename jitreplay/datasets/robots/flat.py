"""Demonstrations as columns in which one episode follows another, with a list of the episodes' ends."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitreplay.datasets import sources
from jitreplay.datasets.columns import Column, count_rows, open_column
from jitreplay.datasets.robots.demonstrations import (
    Demonstrations,
    checked_row_bytes,
    kept_keys,
    leave_out,
    rows_per_block,
    spelled_as,
)
from jitreplay.datasets.robots.folder import DatasetFolder
from jitreplay.datasets.robots.hdf5 import hdf5_tree
from jitreplay.datasets.spellings import role_of
from jitreplay.datasets.steps import rows
from jitreplay.datasets.tree import Tree, find, is_under, key_of, leaves, without
from jitreplay.storage.disk import as_path
from jitreplay.utils import nests
from jitreplay.utils.checks import check_names
from jitreplay.utils.messages import describe


class FlatDemonstrations(Demonstrations):
    """`ends` is a column too, and `what` names it."""

    def __init__(self, name: str, tree: Tree, what: str, ends: Any, fields: Mapping[str, Any]) -> None:
        self.name = name
        self._columns = open_columns(kept_keys(tree, fields), fields)
        counts = {key: column.shape[0] for key, column in leaves(self._columns).items()}
        self.lengths = _lengths(what, ends, counts)

    def blocks(self, *, pictures: bool = True) -> Iterator[Tree]:
        return blocks_of(self._columns, sum(self.lengths))


def open_tree(source: Any, files: ExitStack) -> Tree:
    """A source of `from_arrays` as columns. No link in a folder or an HDF5 file is followed out of it."""
    if isinstance(source, str | os.PathLike) and (path := as_path(source)).is_dir():
        DatasetFolder(path).check_below("")
    source = sources.open_source(source, files, sources.open_npz)
    h5py = sys.modules.get("h5py")
    return hdf5_tree(source) if h5py and isinstance(source, h5py.Group) and source else sources.columns_of(source)


def from_tree(tree: Tree, episode_ends: Any, ignore: Any, fields: Mapping[str, Any]) -> FlatDemonstrations:
    """The demonstrations in the columns of `from_arrays`. The key that lists the ends is no field."""
    unread = [key.removesuffix("/*") for key in check_names("ignore", ignore)]
    what, ends = "episode_ends", list(episode_ends) if isinstance(episode_ends, tuple) else episode_ends
    if isinstance(ends, str):
        ends = spelled_as(ends, leaves(tree)) or ends
        unread.append(ends)
        what, ends = f"key {ends!r}", find(tree, ends)
    for key, data in leaves(tree).items():
        if role_of(key) == "episode_ends" and count_rows(data) == count_rows(ends):
            unread.append(key)
    left_out = [key for key, spec in leaves(dict(fields)).items() if spec is None]
    unread = [key for key in unread if not is_under(key, left_out)]  # `fields` must find those that it names
    return FlatDemonstrations("the arrays", without(tree, unread), what, ends, fields)


def open_columns(tree: Tree, fields: Mapping[str, Any]) -> Tree:
    specs, columns = dict(nests.leaves(fields)), []
    for path, data in nests.leaves(tree):
        try:
            columns.append(open_column(key_of(path), data, specs.get(path)))
        except MemoryError:
            raise
        except (TypeError, ValueError) as error:
            error.args = (f"{str(error).removesuffix('.')}. {leave_out(key_of(path))}",)
            raise
    return nests.fill(tree, iter(columns))


def blocks_of(columns: Tree, length: int) -> Iterator[Tree]:
    sizes = (checked_row_bytes(key, column.shape[1:], column.itemsize) for key, column in leaves(columns).items())
    size = rows_per_block(sum(sizes))
    for start in range(0, length, size):
        yield rows(columns, slice(start, min(start + size, length)))


def _lengths(what: str, data: Any, counts: dict[str, int]) -> list[int]:
    ends = _read_ends(what, data, max(counts.values()))
    total = int(ends[-1])
    is_rising = ends[0] >= 0 and (ends[1:] >= ends[:-1]).all()
    if total not in counts.values() or not is_rising:
        key, count = max(counts.items(), key=lambda item: item[1])
        advice = ""
        if is_rising and total == count - 1:
            advice = " If these are the episodes' last rows, add 1 to each."
        elif sum(map(int, ends)) == count:
            advice = " If these are the episodes' lengths, use their cumulative sum."
        raise ValueError(
            f"{what} must list the row after each episode's last, rising to the {count:,} rows of key {key!r}, "
            f"but it is {describe(ends.tolist())}, and ends at {total:,}.{advice}"
        )
    for key, count in counts.items():
        if count != total:
            raise ValueError(f"key {key!r} has {count:,} rows, but the episodes have {total:,}. {leave_out(key)}")
    if not total:
        raise ValueError("the data holds no step")
    return [length for length in np.diff(ends.astype(np.int64), prepend=0).tolist() if length]


def _read_ends(what: str, data: Any, most_rows: int) -> NDArray[Any]:
    wanted = f"{what} must be a list of whole numbers, the row after each episode's last"
    if isinstance(data, Mapping | bytes) or np.isscalar(data):
        raise TypeError(f"{wanted}, not {describe(data)}")
    column = Column(what.removeprefix("key ").strip("'"), data)
    if column.shape[1:] not in ((), (1,)) or not 0 < column.shape[0] <= 2 * most_rows + 1:
        raise ValueError(f"{wanted}, but it has shape {column.shape}, for data of {most_rows:,} rows")
    checked_row_bytes(what, column.shape, column.itemsize)
    ends = column[:].ravel()
    if ends.dtype.kind not in "iuf" or not np.isfinite(ends).all() or (ends % 1 != 0).any():
        advice = " For a flag at each last step, use np.flatnonzero(flags) + 1." if ends.dtype == bool else ""
        raise ValueError(f"{wanted}, but it is {describe(ends.tolist())}.{advice}")
    return ends
