"""Write checked steps into their rings, and publish them."""

from typing import Protocol

import numpy as np

from jitreplay.engine.lease import RingLease
from jitreplay.fields.layout import Layout
from jitreplay.fields.specs import is_flag
from jitreplay.kernels import ring
from jitreplay.kernels.rows import Flags, append
from jitreplay.table.table import Table, columns_of
from jitreplay.utils.arrays import Floats, Ids


class StepSink(Protocol):
    """Where a writer's steps go once they are checked. It is called with the table's lock held."""

    def append(self, sources: Ids, steps: int, lanes: Ids, priorities: Floats) -> None:
        """Take arrays shaped (steps, len(lanes), ...), whose addresses are `sources`, one for each leaf.

        `lanes` has each one's env, or -1 to skip it. `priorities` has that leading shape, flattened, or is empty.
        """

    def cut(self, lanes: Ids) -> None:
        """End the open episodes of these envs."""


class Appender:
    """The sink of a buffer's own rings."""

    def __init__(self, lease: RingLease) -> None:
        self._lease, self._table = lease, lease.table
        self._layout: Layout | None = None

    def _bind(self, layout: Layout) -> None:
        leaves = list(layout.leaves.values())
        self._columns = columns_of(leaves, np.zeros(len(leaves), np.int64))
        self._flags = _flags_of(layout, self._table)
        self._pools = [(pool, np.array([leaves.index(leaf) for leaf in pool.leaves])) for pool in self._table.pools]
        self._layout = layout

    def cut(self, lanes: Ids) -> None:
        self._table.finish_reads()
        self._lease.claim(lanes)
        ring.cut_episodes(self._table.ring, lanes)

    def append(self, sources: Ids, steps: int, lanes: Ids, priorities: Floats) -> None:
        table = self._table
        if self._layout is not table.layout and table.layout is not None:
            self._bind(table.layout)
        if table.reads:
            table.finish_reads()
        self._columns.places[:] = sources
        if self._pools:
            self._append_with_frames(steps, lanes, priorities)
            return
        if not self._lease.is_ready and steps:
            self._lease.prepare_write(lanes, sources)
        if not append(table.rows, self._columns, self._flags, steps, lanes, priorities):
            raise _out_of_ids()

    def _append_with_frames(self, steps: int, lanes: Ids, priorities: Floats) -> None:
        """A step's frames go into its spare row before the rest does, so this takes one step at a time."""
        # `append` checks this too, but only once frames are stored, and after the steps before it are published.
        if (self._table.ring.version[0] + steps + 1) * self._table.ring.envs > ring.ID_LIMIT:
            raise _out_of_ids()
        assert self._layout is not None
        sources, width = self._columns.places, len(lanes)
        for pool, _ in self._pools:
            pool.require_room(steps * width)
        if not self._lease.is_ready and steps:
            self._lease.prepare_write(lanes, sources)
        for step in range(steps):
            if step:
                sources += width * self._layout.value_bytes
            for pool, leaves in self._pools:
                pool.store(sources[leaves], lanes)
            append(
                self._table.rows, self._columns, self._flags, 1, lanes, priorities[step * width : (step + 1) * width]
            )
        for pool, _ in self._pools:
            pool.warn_once_if_nothing_overlaps()


def _out_of_ids() -> OverflowError:
    return OverflowError(f"this buffer has run out of ids: it can issue {ring.ID_LIMIT:,}")


def _flags_of(layout: Layout, table: Table) -> Flags:
    """Which bytes of a row make a flag true: any bit, except a float's sign."""
    found = []
    for name, mark in ((table.ends.terminated, ring.TERMINATED), (table.ends.truncated, ring.TRUNCATED)):
        if name is not None and is_flag(layout.nest.get(name)):
            leaf = layout.leaves[(name,)]
            sign = np.array([-0.0]).astype(leaf.field.dtype).view(np.uint8).tolist()
            found += [(leaf.offset + i, 0xFF & ~bits, mark) for i, bits in enumerate(sign)]
    offsets, masks, marks = np.array(found, np.int64).reshape(-1, 3).T.copy()
    return Flags(offsets=offsets, masks=masks, marks=marks)
