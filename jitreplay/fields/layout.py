"""Where the fields of a step lie in a packed row."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from jitreplay.fields.specs import Field, Frames, Ragged, Text, entry_of, twin_of
from jitreplay.utils import nests
from jitreplay.utils.arrays import Ids
from jitreplay.utils.nests import Path

MAX_LEAVES = 4096


@dataclass(frozen=True)
class Leaf:
    """One array-valued field, and where it lies in a row. The `field` of one that is `ragged` holds its lengths."""

    path: Path
    field: Field
    offset: int
    frames: Frames | None = None
    ragged: Ragged | Text | None = None

    @functools.cached_property
    def entry(self) -> Field:
        """The shape and dtype of its value, or if that is ragged, of one entry."""
        return self.field if self.ragged is None else entry_of(self.ragged)

    @property
    def is_in_row(self) -> bool:
        return self.frames is None and self.ragged is None

    @property
    def size(self) -> int:
        """The bytes that it takes in a row: its value, or a reference to each of its frames."""
        return self.field.nbytes if self.frames is None else 8 * self.frames.stack

    @property
    def stack_shape(self) -> tuple[int, int, int]:
        """The bytes of a `Frames` value as three axes, of which the middle one counts its frames."""
        assert self.frames is not None
        stack = self.frames.stack
        runs = math.prod(self.field.shape[: self.frames.axis]) if stack > 1 else 1
        return runs, stack, self.field.nbytes // runs // stack


def _leaf_of(path: Path, spec: Any, offset: int) -> Leaf | None:
    if isinstance(spec, Frames):
        return None if spec.field is None else Leaf(path, spec.field, offset, frames=spec)
    if isinstance(spec, Ragged | Text):
        return Leaf(path, Field(() if spec.count is None else spec.count, np.int64), offset, ragged=spec)
    return None if spec is None else Leaf(path, spec, offset)


class Layout:
    """A nest of fields, packed in order into a row of `width` bytes. `Frames` of unknown shape or dtype have no leaf.

    Attributes:
        pools: Each `Frames` leaf, with its `next_` twin if they can share frames.
        ragged: The leaves that are `Ragged` or `Text`.
    """

    def __init__(self, nest: dict[str, Any]) -> None:
        self.nest = nest
        self.leaves: dict[Path, Leaf] = {}
        self.width = 0
        for path, spec in nests.leaves(nest):
            if (found := _leaf_of(path, spec, self.width)) is not None:
                self.leaves[path] = found
                self.width += found.size
        self.ragged = [leaf for leaf in self.leaves.values() if leaf.ragged is not None]
        self.pools: list[list[Leaf]] = []
        framed = {path: leaf for path, leaf in self.leaves.items() if leaf.frames}
        for path in sorted(framed, key=lambda path: len(str(path[0]))):  # a field comes before its twin
            if (leaf := framed.pop(path, None)) is not None:
                is_pair = twin_of(path) in framed and framed[twin_of(path)].frames == leaf.frames
                self.pools.append([leaf, framed.pop(twin_of(path))] if is_pair else [leaf])
        if len(self.leaves) > MAX_LEAVES:
            raise ValueError(f"a step can have at most {MAX_LEAVES} arrays, not {len(self.leaves)}")

    @functools.cached_property
    def value_bytes(self) -> Ids:
        """The size of each leaf's value, as it is added."""
        return np.array([leaf.field.nbytes for leaf in self.leaves.values()], np.int64)

    def source_of_entries(self, leaf: Leaf) -> int:
        """An append has a source for each leaf, then two for each ragged one: its entries, and each item's first."""
        return len(self.leaves) + 2 * self.ragged.index(leaf)

    @functools.cached_property
    def source_strides(self) -> Ids:
        """The bytes from one item to the next, in each source of an append."""
        return np.append(self.value_bytes, np.tile(np.array([0, 8], np.int64), len(self.ragged)))
