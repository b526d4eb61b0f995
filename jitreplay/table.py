"""The steps themselves: the rings, and their rows once the first add has completed the fields."""

import threading
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitreplay.fields import Ends, Layout, Leaf
from jitreplay.frames import FramePool, expected_bytes
from jitreplay.kernels.rows import Columns, Rows
from jitreplay.ring import new_ring
from jitreplay.storage import Arrays


class Table:
    """What a buffer's writer and reader share. Whoever changes rows or cursors holds `lock`."""

    def __init__(
        self, arrays: Arrays, capacity: int, envs: int, declared: dict[str, Any], ends: Ends, *, priorities: bool
    ) -> None:
        self.arrays = arrays
        self.capacity = capacity
        self.declared = declared
        self.ends = ends
        self.ring = new_ring(arrays, capacity, envs, priorities=priorities)
        self.lock = threading.RLock()
        self.layout: Layout | None = None
        self.pools: list[FramePool] = []

    rows: Rows

    def allocate(self, layout: Layout) -> None:
        each = step_bytes(layout)
        self.arrays.require(f"a buffer of {self.capacity:,} steps of {each:,} bytes", self.ring.slots * each)
        data = self.arrays.new("rows", (self.ring.slots + 1) * layout.width + 8, np.uint8, per_step=True)
        self.rows = Rows(ring=self.ring, data=data, width=layout.width)
        self.pools = [FramePool(self.arrays, f"frames.{i}", self.rows, leaves) for i, leaves in enumerate(layout.pools)]
        self.layout = layout

    def discard(self) -> None:
        """Undo `allocate`, for a first add that was refused after all."""
        self.layout, self.pools = None, []
        for name in [name for name in self.arrays.named if name.split(".")[0] in ("rows", "frames")]:
            self.arrays.drop(name)

    def nbytes(self, filled: float) -> int:
        return self.arrays.nbytes(filled) + sum(pool.nbytes for pool in self.pools)

    def column(self, leaf: Leaf) -> NDArray[Any]:
        """One field of every slot, as a strided view of the rows."""
        field = leaf.field
        if field.nbytes == 0:
            return np.empty((self.ring.slots, *field.shape), field.dtype)
        strides = (self.rows.width, *np.empty(field.shape, field.dtype).strides)
        return np.ndarray((self.ring.slots, *field.shape), field.dtype, self.rows.data, leaf.offset, strides)


def step_bytes(layout: Layout) -> int:
    """What a step is expected to take."""
    return layout.width + sum(map(expected_bytes, layout.pools))


def columns_of(leaves: list[Leaf], places: NDArray[np.int64]) -> Columns:
    """The columns that `append` or `gather` copies. Those of `Frames` are empty, since their pool sees to them."""
    return Columns(
        offsets=np.array([leaf.offset for leaf in leaves], np.int64),
        sizes=np.array([0 if leaf.frames else leaf.size for leaf in leaves], np.int64),
        places=places,
        start=min((leaf.offset for leaf in leaves), default=0),
        stop=max((leaf.offset + leaf.size for leaf in leaves), default=0),
    )
