"""Write checked steps into their rings, and publish them."""

from typing import Protocol

import numpy as np

from jitreplay.engine.lease import RingLease
from jitreplay.engine.pacing import NoRoomError
from jitreplay.fields.intake import int64s, numbers_of
from jitreplay.fields.layout import Layout
from jitreplay.fields.specs import is_flag
from jitreplay.kernels import ring
from jitreplay.kernels.compiler.decorators import bind
from jitreplay.kernels.compiler.tasks import Task, new_task
from jitreplay.kernels.intake import Intake
from jitreplay.kernels.rows import Rows
from jitreplay.kernels.warming import lines_of
from jitreplay.kernels.writing import AddJob, AppendJob, Flags
from jitreplay.table.table import Table
from jitreplay.utils.arrays import Floats, Ids
from jitreplay.utils.commits import Change, set_attributes


class StepSink(Protocol):
    """Where a writer's steps go once they are checked. It is called with the table's lock held."""

    def append(self, sources: Ids, steps: int, lanes: Ids, priorities: Floats) -> None:
        """Take arrays shaped (steps, len(lanes), ...), whose addresses are `sources`, as `Layout` orders them.

        `lanes` has each one's env, or -1 to skip it. `priorities` has that leading shape, flattened, or is empty.
        """

    def cut(self, lanes: Ids) -> None:
        """End the open episodes of these envs."""


class Appender:
    """The sink of a buffer's own rings."""

    def __init__(self, lease: RingLease) -> None:
        self._lease, self._table = lease, lease.table
        self._bound: tuple[Rows, Task] | None = None

    def _task(self) -> Task:
        if self._bound is None or self._bound[0] is not self._table.rows:  # a first add may have been undone
            self._bound = self._table.rows, self._table.append_task(self._new_job())
        return self._bound[1]

    def _new_job(self) -> AppendJob:
        table, layout = self._table, self._table.prepared
        assert layout is not None
        return AppendJob(
            rows=table.rows,
            offsets=int64s(leaf.offset for leaf in layout.leaves.values()),
            sizes=int64s(0 if leaf.frames else leaf.size for leaf in layout.leaves.values()),
            flags=_flags_of(layout, table),
            stores=tuple(pool.store_task() for pool in table.pools),
            spills=tuple(log.store_task() for log in table.logs.values()),
        )

    def add_job(self, intake: Intake) -> AddJob:
        """What a kernel needs to do all of this too, whenever there is nothing to prepare."""
        table = self._table
        doubts = tuple(pool.doubt_task() for pool in table.pools)
        return AddJob(
            lines=lines_of(intake, self._task(), self._lease.ready_envs),
            intake=intake,
            ring=table.ring,
            append=self._task(),
            is_ready=self._lease.ready_envs,
            device_reads=table.reads,
            doubts=(*doubts, new_task(ring.lacks_room, table.ring)) if len(table.ring.fronts) else doubts,
        )

    def cut(self, lanes: Ids) -> None:
        self._table.finish_reads()
        self._lease.write(lanes, None, lambda: [bind(ring.cut_episodes, self._table.ring, lanes)])

    def append(self, sources: Ids, steps: int, lanes: Ids, priorities: Floats) -> None:
        table = self._table
        if table.reads:
            table.finish_reads()

        def writing() -> list[Change]:
            self._require_room(sources, steps, lanes)  # once the rings are claimed, so that nobody else uses it up
            write = self._task().bound(sources, steps, lanes, priorities)
            return [set_attributes(table, layout=table.prepared), write]

        if steps and (table.layout is None or not self._lease.is_ready):
            has_ids = self._lease.write(lanes, sources, writing)[-1]
        else:
            self._require_room(sources, steps, lanes)
            has_ids = self._task()(sources, steps, lanes, priorities)
        if not has_ids:
            raise OverflowError(f"this buffer has run out of ids: it can issue {ring.ID_LIMIT:,}")
        for pool in table.pools:
            pool.warn_once_if_nothing_overlaps()
        for log in table.logs.values() if steps else ():
            log.tidy(lanes)

    def _require_room(self, sources: Ids, steps: int, lanes: Ids) -> None:
        table = self._table
        if len(table.ring.fronts) and ring.lacks_room(table.ring, steps, lanes):
            if steps > (most := table.capacity // table.ring.envs):
                raise ValueError(
                    f"a queue that blocks has room for {most:,} steps of an env, so it can't take {steps:,} at once. "
                    "Extend it with fewer at a time."
                )
            raise NoRoomError(steps, lanes.copy())
        for each in table.outside:
            each.require_room(sources, steps, lanes)


def _flags_of(layout: Layout, table: Table) -> Flags:
    """Which bytes of a row make a flag true: any bit, except a float's sign."""
    ends, found, terminations = table.ends, [], None
    for name, mark in ((ends.terminated, ring.TERMINATED), (ends.truncated, ring.TRUNCATED)):
        if name is None or not is_flag(layout.nest.get(name), ends.per_agent):
            continue
        leaf = layout.leaves[(name,)]
        if ends.per_agent and mark == ring.TERMINATED:
            terminations = leaf
        else:
            signs = np.full(leaf.field.shape, -0.0).astype(leaf.field.dtype).tobytes()
            found += [(leaf.offset + i, 0xFF & ~bits, mark) for i, bits in enumerate(signs)]
    offsets, masks, marks = np.array(found, np.int64).reshape(-1, 3).T.copy()
    return Flags(offsets=offsets, masks=masks, marks=marks, terminations=numbers_of(terminations))
