"""What every format of demonstrations gives to a load, and which of its keys `fields` keeps."""

import difflib
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import numpy as np

from jitreplay.datasets.columns import Slabs
from jitreplay.datasets.spellings import fold
from jitreplay.datasets.steps import CHUNK_BYTES, prune, rows
from jitreplay.datasets.tree import Tree, key_of, leaves, listing
from jitreplay.utils import nests
from jitreplay.utils.memory import require_memory

_MOST_ROWS = 2**14


class Demonstrations:
    """Episodes, one after another, that can be read from their start any number of times.

    Attributes:
        name: For the line of progress.
        lengths: Of each episode. None is 0.
    """

    name: str
    lengths: list[int]

    def blocks(self, *, pictures: bool = True) -> Iterator[Tree]:
        """All the rows, a few at a time, as arrays or lists. A block may span episodes.

        Args:
            pictures: Whether to include the encoded pictures, which a load decodes only once.
        """
        raise NotImplementedError

    def first_row(self) -> Tree:
        """A block of only the first row."""
        return rows(next(self.blocks()), slice(1))

    def check(self) -> None:
        """Refuse what can be found wrong without reading the bulk of the data."""


def kept_keys(tree: Tree, fields: Mapping[str, Any]) -> Tree:
    """The columns that `fields` doesn't leave out. It may name no other key."""
    for path, _ in nests.leaves(fields):
        node: Any = tree
        for key in path:
            if isinstance(node, tuple):  # which the buffer matches
                break
            if not isinstance(node, dict) or key not in node:
                keys = leaves(tree)
                close = difflib.get_close_matches(key_of(path), keys, 1)
                raise ValueError(
                    f"the fields name {key_of(path)!r}, but the data's keys are {listing(keys)}."
                    + (f" Did you mean {close[0]!r}?" if close else "")
                )
            node = node[key]
    kept = without_empty_groups(prune(tree, fields))
    if not kept:
        raise ValueError(f"there is nothing to load: the data's keys are {listing(leaves(tree))}, and none is kept")
    return kept


def spelled_as(wanted: str, keys: Collection[str]) -> str | None:
    """This key, or else the one that differs only in case and separators."""
    if wanted in keys:
        return wanted
    found = [key for key in keys if isinstance(key, str) and fold(key) == fold(wanted)]
    if len(found) > 1:
        raise ValueError(f"keys {found[0]!r} and {found[1]!r} could both be {wanted!r}: rename one of them")
    return found[0] if found else None


def without_empty_groups(tree: Tree) -> Tree:
    inner = {key: without_empty_groups(node) if isinstance(node, dict) else node for key, node in tree.items()}
    return {key: node for key, node in inner.items() if not isinstance(node, dict) or node}


def leave_out(key: str) -> str:
    return f"To leave it out, pass fields={{{key!r}: None}}."


def checked_row_bytes(key: str, shape: tuple[int, ...], itemsize: int) -> int:
    """The size of one row of this shape, which is refused if it can't fit."""
    nbytes = math.prod(shape) * itemsize
    require_memory(f"one step of key {key!r}, of shape {shape},", nbytes, leave_out(key))
    return nbytes


def chunked_column(key: str, array: Any, read: Callable[[slice], Any]) -> Any:
    """An array of zarr's or h5py's. A chunk is unpacked whole, so one that can't fit is refused."""
    if not array.shape:
        return np.zeros(())
    chunks = array.chunks or (1,)
    require_memory(f"one chunk of key {key!r}", math.prod(chunks) * array.dtype.itemsize, leave_out(key))
    return Slabs(read, array.shape, array.dtype, chunks[0])


def rows_per_block(step_bytes: int) -> int:
    return min(max(CHUNK_BYTES // max(step_bytes, 1), 1), _MOST_ROWS)
