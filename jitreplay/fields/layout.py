"""Where the fields of a step lie in a packed row."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from jitreplay.fields.specs import Field, Frames, twin_of
from jitreplay.utils import nests
from jitreplay.utils.arrays import Ids
from jitreplay.utils.nests import Path

MAX_LEAVES = 4096


@dataclass(frozen=True)
class Leaf:
    """One array-valued field, and where it lies in a row."""

    path: Path
    field: Field
    offset: int
    frames: Frames | None = None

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


class Layout:
    """A nest of fields, packed in order into a row of `width` bytes. `Frames` of unknown shape or dtype have no leaf.

    Attributes:
        pools: Each `Frames` leaf, with its `next_` twin if they can share frames.
    """

    def __init__(self, nest: dict[str, Any]) -> None:
        self.nest = nest
        self.leaves: dict[Path, Leaf] = {}
        self.width = 0
        for path, spec in nests.leaves(nest):
            field, frames = (spec.field, spec) if isinstance(spec, Frames) else (spec, None)
            if field is not None:
                self.leaves[path] = Leaf(path, field, self.width, frames)
                self.width += self.leaves[path].size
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
