"""The steps themselves: the rings, and their rows once the first add has completed the fields."""

import threading
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitreplay.fields import Ends, Layout, Leaf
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

    rows: Rows

    def allocate(self, layout: Layout) -> None:
        nbytes = (self.ring.slots + 1) * layout.width
        self.arrays.require(f"a buffer of {self.capacity:,} steps of {layout.width:,} bytes", nbytes)
        data = self.arrays.new("rows", nbytes, np.uint8, per_step=True)
        self.rows = Rows(ring=self.ring, data=data, width=layout.width)
        self.layout = layout

    def nbytes(self, filled: float) -> int:
        return self.arrays.nbytes(filled)

    def column(self, leaf: Leaf) -> NDArray[Any]:
        """One field of every slot, as a strided view of the rows."""
        field = leaf.field
        if field.nbytes == 0:
            return np.empty((self.ring.slots, *field.shape), field.dtype)
        strides = (self.rows.width, *np.empty(field.shape, field.dtype).strides)
        return np.ndarray((self.ring.slots, *field.shape), field.dtype, self.rows.data, leaf.offset, strides)


def columns_of(leaves: list[Leaf], places: NDArray[np.int64]) -> Columns:
    return Columns(
        offsets=np.array([leaf.offset for leaf in leaves], np.int64),
        sizes=np.array([leaf.size for leaf in leaves], np.int64),
        places=places,
        start=min((leaf.offset for leaf in leaves), default=0),
        stop=max((leaf.offset + leaf.size for leaf in leaves), default=0),
    )
