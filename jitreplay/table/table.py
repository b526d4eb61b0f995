"""The steps themselves: the rings, and their rows once the first add has completed the fields."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitreplay.fields.agents import check_agent_fields
from jitreplay.fields.layout import Layout, Leaf
from jitreplay.fields.specs import Ends
from jitreplay.kernels.compiler.decorators import bind
from jitreplay.kernels.compiler.tasks import Task, new_task
from jitreplay.kernels.ring import Ring, atomic_add
from jitreplay.kernels.rows import Rows
from jitreplay.kernels.writing import AppendJob, append
from jitreplay.storage import Arrays
from jitreplay.table import logs
from jitreplay.table.columns import require_number
from jitreplay.table.frames import FramePool, expected_bytes
from jitreplay.table.keeping import Keep, Newest
from jitreplay.table.logs import RaggedLog
from jitreplay.table.ring import MARKS, cursors_to_save, log_length, new_ring, restore_ring, ring_ranges, slot_ranges
from jitreplay.table.snapshot import Snapshot
from jitreplay.utils.arrays import Ids
from jitreplay.utils.commits import Change, T, set_items
from jitreplay.utils.nests import Path
from jitreplay.utils.ranges import Ranges, merge_ranges, size_of_ranges

# The words of `Table.pace`: the rows sampled, whether a handle has ever added, and whether anyone has ever sampled.
SAMPLED, HANDLES, LEARNING = range(3)

ROWS = "rows"  # the array's name

_EDIT_BYTES = 2**14  # of rows, that share one stamp of their last edit
_MOST_STAMPS = 2**20


class Table:
    """What a buffer's writers and readers share. Whoever changes rows or cursors in this process holds `lock`.

    Args:
        bookkeeping: The bytes that a step takes beside its values, for the check that the buffer fits.
        watched: The fields that decide what is kept or drawn, and by what. They can't be NaN.
        blocks: Whether writers wait for a reader.

    Attributes:
        prepared: The layout that its rows are made for, which becomes `layout` with the first step.
        unverified: For each env, whether its next step continues its episode only if the observations match.
        is_viewed: One byte: whether any reader, in any process, has had views.
        restored: Whether its steps came from a file.
        stamps: For each `stamp_group` slots, the count of edits when one of them was last edited.
        is_watched: For each leaf, whether anyone must hear of its edits.
        edits: The count of slots in which such a leaf was assigned, and then the latest of them, which wrap around.
        reads: For each GPU that may still be reading rows in place, the event that ends its reads.
    """

    def __init__(
        self,
        arrays: Arrays,
        capacity: int,
        envs: int,
        declared: dict[str, Any],
        ends: Ends,
        *,
        priorities: bool,
        bookkeeping: int,
        keep: Keep = Newest(),
        watched: dict[str, object] | None = None,
        blocks: bool = False,
    ) -> None:
        self.arrays = arrays
        self.capacity = capacity
        self.declared = declared
        self.ends = ends
        self.keep = keep
        self.watched = dict.fromkeys(keep.watched, keep) | (watched or {})
        self.check_fields(declared, is_complete=False)
        self.ring = self._new_ring(envs, priorities=priorities, blocks=blocks)
        self.unverified = arrays.new("ring.doubted", self.ring.envs, np.uint8)
        self.edits = arrays.new("rows.edits", 1 + (log_length(self.ring.slots) if self.watched else 0), kept=0)
        self.pace = arrays.new("pace", 3, kept=0)
        self.is_viewed = arrays.new("viewed", 1, np.uint8, kept=0)
        self.lock = arrays.claims.lock
        self.layout: Layout | None = None
        self.prepared: Layout | None = None
        self.pools: list[FramePool] = []
        self.logs: dict[Path, RaggedLog] = {}
        self.restored = False
        self.reads: dict[object, Any] = {}
        self._bookkeeping = bookkeeping
        self._bare = set(arrays.named)  # the arrays that it has before any fields

    rows: Rows

    def _new_ring(self, envs: int, *, priorities: bool, blocks: bool) -> Ring:
        return new_ring(self.arrays, self.capacity, envs, priorities=priorities, blocks=blocks)

    def new_snapshot(self) -> Snapshot:
        return Snapshot(self.ring)

    def check_fields(self, nest: dict[str, Any], *, is_complete: bool) -> None:
        self.keep.check_fields(nest, is_complete=is_complete)
        check_agent_fields(nest, self.ends)
        for name, user in self.watched.items():
            require_number(user, name, nest, is_complete=is_complete)

    def append_task(self, job: AppendJob) -> Task:
        return new_task(append, job)

    def clearing(self, floors: Ids) -> list[Change]:
        """What drops the steps before each env's id in `floors`."""
        ring = self.ring
        return [set_items(ring.floors, ..., floors), set_items(ring.origins, ..., floors), set_items(ring.lost, ..., 0)]

    def while_saving(self, work: Callable[[], T]) -> T:
        return work()

    @property
    def nest(self) -> dict[str, Any]:
        return self.declared if self.layout is None else self.layout.nest

    @property
    def kept(self) -> dict[str, NDArray[Any]]:
        """The arrays that a checkpoint holds."""
        return {name: array for name, array in self.arrays.kept.items() if self.layout or name in self._bare}

    def allocate(self, layout: Layout) -> None:
        self.prepare(layout)
        self.layout = layout

    def prepare(self, layout: Layout) -> None:
        self.check_fields(layout.nest, is_complete=True)
        each, slots, width = step_bytes(layout), self.ring.slots, layout.width
        what = f"a buffer of {self.capacity:,} steps of {each:,} bytes"
        self.arrays.require(what, slots * each, slots * self._bookkeeping)
        size = slots * width
        data = self.arrays.new(ROWS, size + width + 8, np.uint8, per_step=True, kept=size, bulk=True)
        self.rows = Rows(ring=self.ring, data=data, width=width)
        self.stamp_group = max(_EDIT_BYTES // (width + 1), slots // _MOST_STAMPS) + 1
        self.stamps = self.arrays.new("rows.stamps", -(-slots // self.stamp_group), kept=0)
        self.is_watched = self.arrays.new("rows.watched", len(layout.leaves), np.uint8, kept=0)
        self.is_watched[[list(layout.leaves).index((name,)) for name in self.watched]] = True
        self.pools = [
            FramePool(self.arrays, f"frames.{i}", self.rows, layout, each) for i, each in enumerate(layout.pools)
        ]
        self.logs = {
            leaf.path: RaggedLog(self.arrays, f"ragged.{i}", self.rows, layout, leaf, self.new_snapshot())
            for i, leaf in enumerate(layout.ragged)
        }
        self.prepared = layout

    def discard(self) -> None:
        """Undo `prepare`, for a first add that was refused or interrupted."""
        self.prepared, self.pools, self.logs = None, [], {}
        for name in self.arrays.named.keys() - self._bare:
            self.arrays.drop(name)

    def ranges_to_save(self, snapshot: Snapshot, ends: Ids | None, edits: int) -> dict[str, Ranges]:
        """The bytes of all steps, or of those that came since the rings had these `ends` or were edited since `edits`.

        A kept array that isn't named here is saved whole.
        """
        ranges, firsts = {}, snapshot.cursors.oldest if ends is None else np.maximum(snapshot.cursors.oldest, ends)
        if self.layout is not None and self.rows.width:
            ranges[ROWS] = self._ranges_of_rows(slot_ranges(self.ring, firsts, snapshot.cursors.ends), ends, edits)
        ranges |= ring_ranges(snapshot.cursors, firsts)
        for pool in self.pools if self.layout else ():
            ranges |= pool.ranges_to_save(firsts, snapshot.cursors.ends)
        return ranges | self._ranges_of_logs(snapshot, ends, edits)

    def _ranges_of_rows(self, slots: Ranges, ends: Ids | None, edits: int) -> Ranges:
        """The bytes of these slots and, unless all steps are saved, of those that were edited."""
        starts, stops = slots
        if ends is not None:
            edited_starts, edited_stops = self.edited_since(edits)
            starts, stops = np.append(starts, edited_starts), np.append(stops, edited_stops)
        return merge_ranges(starts * self.rows.width, stops * self.rows.width)

    def _ranges_of_logs(self, snapshot: Snapshot, ends: Ids | None, edits: int) -> dict[str, Ranges]:
        ranges: dict[str, Ranges] = {}
        for log in self.logs.values() if self.layout else ():
            ranges |= log.ranges_to_save(snapshot, ends, edits)
        return ranges

    @property
    def outside(self) -> list[FramePool | RaggedLog]:
        """What holds the bytes that aren't in the rows."""
        return [*self.pools, *self.logs.values()]

    def size_to_save(self, snapshot: Snapshot) -> int:
        """About the bytes of `ranges_to_save` for all steps, without reading any."""
        cursors = snapshot.cursors
        slots = size_of_ranges(slot_ranges(self.ring, cursors.oldest, cursors.ends))  # with those of idle envs
        size = sum(map(size_of_ranges, ring_ranges(cursors, cursors.oldest).values()))
        return size + slots * (self.rows.width if self.layout else 0) + sum(each.nbytes for each in self.outside)

    def cursors_to_save(self, ends: Ids) -> dict[str, Ids]:
        """The cursors for steps that were copied up to `ends`, leaving out those that were overwritten meanwhile."""
        now = Snapshot(self.ring)
        now.refresh()
        return cursors_to_save(now.cursors, ends)

    def restore(self) -> None:
        """Check what came from a file, except the rows' references to frames, which their first writer checks."""
        self._restore_ring()
        if self.layout is None and (self.ring.ends > self.ring.floors).any():
            raise ValueError("it has steps, but no fields")
        for pool in self.pools:
            pool.check()
        for log in self.logs.values():
            log.restore()
        self.restored = True

    def _restore_ring(self) -> None:
        restore_ring(self.ring)

    def finish_reads(self) -> None:
        for event in self.reads.values():
            event.synchronize()
        self.reads.clear()

    def editing(self, slots: Ids, writes: list[Change]) -> list[Change]:
        """These writes to held rows, made in such a way that other readers and the next save notice."""
        self.finish_reads()
        version = self.ring.version
        rise = 1 + int(version[1]) % 2
        stamp = set_items(self.stamps, slots // self.stamp_group, version[1] + rise)
        return [bind(atomic_add, version, 1, rise), stamp, *writes, bind(atomic_add, version, 1, 1)]

    def announcing(self, slots: Ids) -> list[Change]:
        """What tells those who watch a leaf that it has been assigned in these slots."""
        count, log = int(self.edits[0]) + len(slots), self.edits[1:]
        latest = slots[max(len(slots) - len(log), 0) :]
        entries = np.arange(count - len(latest), count) % max(len(log), 1)
        return [
            set_items(log, entries, latest),
            bind(atomic_add, self.edits, 0, len(slots)),
            bind(atomic_add, self.ring.version, 0, 1),
        ]

    def edited_since(self, edits: int) -> tuple[Ids, Ids]:
        """The starts and stops of ranges of slots, which hold all that were edited since the count was `edits`."""
        starts = np.flatnonzero(self.stamps > edits) * self.stamp_group
        return starts, np.minimum(starts + self.stamp_group, self.ring.slots)

    def nbytes(self, filled: float) -> int:
        return self.arrays.nbytes(filled) + sum(each.nbytes for each in self.outside)

    def column(self, leaf: Leaf) -> NDArray[Any]:
        """One field of every slot, as a strided view of the rows."""
        field = leaf.field
        if field.nbytes == 0:
            return np.empty((self.ring.slots, *field.shape), field.dtype)
        strides = (self.rows.width, *np.empty(field.shape, field.dtype).strides)
        return np.ndarray((self.ring.slots, *field.shape), field.dtype, self.rows.data, leaf.offset, strides)


def required_sizes(slots: int, layout: Layout | None) -> dict[str, int]:
    """The bytes of the kept arrays that show a table's capacity and fields to be what a file says that they are."""
    return {MARKS: slots, ROWS: slots * (layout.width if layout else 0)}


def step_bytes(layout: Layout) -> int:
    """What a step is expected to take."""
    return layout.width + sum(map(expected_bytes, layout.pools)) + logs.STEP_BYTES * len(layout.ragged)
