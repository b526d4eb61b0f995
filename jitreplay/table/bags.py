"""A table whose steps leave as a rule chooses, and a reader's view of it. `kernels/ring.py` explains its ids."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jitreplay.fields.layout import Layout
from jitreplay.fields.specs import Frames
from jitreplay.kernels import bags
from jitreplay.kernels.compiler.tasks import Task, new_task
from jitreplay.kernels.ring import ID_LIMIT, Ring
from jitreplay.kernels.writing import AppendJob
from jitreplay.table.keeping import Bag, BagKeep
from jitreplay.table.ring import MARKS, PRIORITIES, log_length, new_ring
from jitreplay.table.snapshot import Snapshot
from jitreplay.table.table import ROWS, Table
from jitreplay.utils import nests
from jitreplay.utils.arrays import Ids, Mask
from jitreplay.utils.checks import check_int
from jitreplay.utils.commits import Change, T, set_items
from jitreplay.utils.ranges import Ranges, merge_ranges
from jitreplay.utils.stored import CheckpointError, check_stored

MAX_BAG = 2**30  # steps

_ARRIVALS, _WRITES, _SPARES = "bag.arrivals", "bag.writes", "bag.spares"


class BagSnapshot(Snapshot):
    """A step that a writer has begun to replace since the last `refresh` counts as gone."""

    def _last_written(self, slots: Ids) -> Ids:
        return (self.ring.writes[slots].astype(np.int64) - 1) * self.ring.slots + slots

    def _are_filled(self, slots: Ids) -> Mask:
        cursors, arrivals = self.cursors, self.ring.arrivals[slots]
        return (cursors.origins[0] < arrivals) & (arrivals <= cursors.ends[0]) & (slots != cursors.spare[0])

    def _ids_in(self, slots: Ids) -> Ids:
        return self._last_written(slots)[self._are_filled(slots)]

    def ids(self) -> Ids:
        return self._ids_in(np.arange(min(len(self) + 1, self.ring.slots)))

    def slices(self, most: int = 2**18) -> Iterator[Ids]:
        stop = min(len(self) + 1, self.ring.slots)
        found = (self._ids_in(np.arange(start, min(start + most, stop))) for start in range(0, stop, most))
        return filter(len, found)

    def slices_since(self, ends: Ids, most: int) -> Iterator[Ids]:
        first, end, log = int(ends[0]), int(self.cursors.ends[0]), self.ring.spares
        if end - first < min(most, len(log)):
            slots = np.unique(log[np.arange(first, end) % len(log)])
            if self.ring.ends[0] - first < len(log) - 1:
                return iter([self._ids_in(slots[self.ring.arrivals[slots] > first])])
        return (ids[~self.came_before(ids, ends)] for ids in self.slices(most))

    def came_before(self, ids: Ids, ends: Ids) -> Mask:
        is_earlier: Mask = self.ring.arrivals[self.ring.slots_of(ids)] <= ends[0]
        return is_earlier

    def ages(self, ids: Ids) -> Ids:
        ages: Ids = self.cursors.ends[0] - self.ring.arrivals[self.ring.slots_of(ids)]
        return ages

    def holds(self, ids: Ids) -> Mask:
        slots = self.ring.slots_of(ids)
        return (ids == self._last_written(slots)) & self._are_filled(slots)

    def were_issued(self, ids: Ids) -> Mask:
        return (ids <= self._last_written(self.ring.slots_of(ids))) | (ids == -1)


class BagTable(Table):
    """Its `seed` is one word, from which a rule takes its random numbers."""

    keep: BagKeep

    def _new_ring(self, envs: int, *, priorities: bool, blocks: bool) -> Ring:
        slots, arrays = check_int(f"the capacity under {self.keep}", self.capacity, 1, MAX_BAG) + 1, self.arrays
        self.seed = arrays.new("bag.seed", 1)
        return new_ring(
            arrays,
            self.capacity,
            1,
            priorities=priorities,
            arrivals=arrays.new(_ARRIVALS, slots, per_step=True),
            writes=arrays.new(_WRITES, slots, np.int32, per_step=True),
            spares=arrays.new(_SPARES, log_length(slots)),
        )

    def check_fields(self, nest: dict[str, Any], *, is_complete: bool) -> None:
        super().check_fields(nest, is_complete=is_complete)
        for path, spec in nests.leaves(nest):
            if isinstance(spec, Frames):
                self.keep.require_order(f"{nests.label(path)}, which is Frames,")

    def new_snapshot(self) -> Snapshot:
        return BagSnapshot(self.ring)

    def prepare(self, layout: Layout) -> None:
        self._rule: bags.Rule | None = None
        super().prepare(layout)

    def append_task(self, job: AppendJob) -> Task:
        if self._rule is None:
            assert self.prepared is not None
            bag = Bag(self.arrays, self.rows, self.prepared, self.new_snapshot().cursors, self.seed, self.edits)
            self._rule = self.keep.start(bag)
        return new_task(bags.offer, bags.BagJob(target=job, rule=self._rule))

    def clearing(self, floors: Ids) -> list[Change]:
        ring = self.ring
        return [*super().clearing(floors), set_items(ring.spares, ring.ends[0] % len(ring.spares), 0)]

    def while_saving(self, work: Callable[[], T]) -> T:
        """A ring can leave out the steps that are overwritten during a save, but a bag can have no holes."""
        return self.arrays.claims.alone(f"a save under {self.keep}", 1, work)

    def _slot_arrays(self) -> dict[str, int]:
        """The kept arrays that have an item for each slot, and its bytes."""
        sizes = {ROWS: self.rows.width if self.layout else 0, MARKS: 1, _ARRIVALS: 8, _WRITES: 4}
        sizes[PRIORITIES] = 8 if len(self.ring.priorities) else 0
        return {name: size for name, size in sizes.items() if size}

    def ranges_to_save(self, snapshot: Snapshot, ends: Ids | None, edits: int) -> dict[str, Ranges]:
        """Slots that hold no step are saved too, since their next ids follow from them."""
        arrivals = self.ring.arrivals[: snapshot.cursors.ends[0]]
        edges = np.flatnonzero(np.diff(arrivals > (0 if ends is None else ends[0]), prepend=False, append=False))
        starts, stops = edges[::2], edges[1::2]
        ranges = {name: merge_ranges(starts * size, stops * size) for name, size in self._slot_arrays().items()}
        if ROWS in ranges:
            ranges[ROWS] = self._ranges_of_rows((starts, stops), ends, edits)
        return ranges | self._ranges_of_logs(snapshot, ends, edits)

    def size_to_save(self, snapshot: Snapshot) -> int:
        written = int(np.count_nonzero(self.ring.arrivals[: snapshot.cursors.ends[0]]))
        return (
            written * sum(self._slot_arrays().values())
            + self.ring.spares.nbytes
            + sum(log.nbytes + log.memory.refs.nbytes for log in self.logs.values())
        )

    def cursors_to_save(self, ends: Ids) -> dict[str, Ids]:
        return {}

    def _restore_ring(self) -> None:
        super()._restore_ring()
        ring, snapshot = self.ring, self.new_snapshot()
        check_stored(_SPARES, ring.spares, 0, ring.slots - 1)
        check_stored(_ARRIVALS, ring.arrivals, 0, ring.ends[0] + 1)
        check_stored(_WRITES, ring.writes, 0, ID_LIMIT // ring.slots)
        ring.origins[:] = ring.floors
        if ring.ends[0] == ring.floors[0]:  # a kill may have cut a `clear` short
            ring.spares[ring.ends[0] % len(ring.spares)] = 0
        snapshot.refresh()
        held = sum(np.count_nonzero(ids >= 0) for ids in snapshot.slices())
        if held != len(snapshot) or (held < self.capacity and snapshot.cursors.spare[0] != held):
            raise CheckpointError(f"the array {_ARRIVALS!r} doesn't hold the {len(snapshot):,} steps that it should")
