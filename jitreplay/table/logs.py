"""The logs behind a `Ragged` or `Text` field, and the memory that they take and give back. See `kernels/logs.py`."""

import contextlib
from collections.abc import Callable

import numpy as np

from jitreplay.fields.layout import Layout, Leaf
from jitreplay.kernels import logs as kernels
from jitreplay.kernels.compiler.decorators import bind
from jitreplay.kernels.compiler.tasks import Task, new_task
from jitreplay.kernels.logs import (
    ASSIGNED,
    BOUND_WORDS,
    COUNT_WORDS,
    FIRST_REGION,
    LOGGED,
    NOTE_WORDS,
    REACHED,
    REGIONS,
    SEGMENT,
    SPARE,
    WRITTEN,
    Log,
)
from jitreplay.kernels.rows import Rows
from jitreplay.storage import Arrays
from jitreplay.storage.reservations import Reservation
from jitreplay.table.ring import slot_ranges
from jitreplay.table.snapshot import Snapshot
from jitreplay.utils.arrays import Bytes, Ids
from jitreplay.utils.commits import commit, set_items
from jitreplay.utils.memory import TooLargeError
from jitreplay.utils.nests import label
from jitreplay.utils.ranges import Ranges, merge_ranges
from jitreplay.utils.stored import CheckpointError

STEP_BYTES = 24  # beside the lengths and the values: a reference, a header and padding

_GRANT = 2**25  # bytes that a log may grow by between two looks at the free memory
_HUGE = 512  # segments in a huge page, of which each ring may leave one half used
_SPARE = 256  # segments that all rings together may keep spare, beside their share
_SPARE_SHARE = 64  # one in so many


def _size_of_region(number: int) -> int:
    """In segments of one ring. It is also the first segment of any region but the first."""
    return FIRST_REGION << max(number - 1, 0)


class _Stock:
    """The segments that one ring's log has. It takes the lowest free ones, so that its regions stay few."""

    def __init__(self, is_taken: Bytes) -> None:
        self.is_taken = is_taken
        self.lowest = 1  # no free one lies below it

    def find(self, count: int) -> Ids:
        span = count
        while True:
            if self.lowest + span > len(self.is_taken):
                self.is_taken = np.append(self.is_taken, np.zeros(self.lowest + span, np.uint8))
            found = np.flatnonzero(self.is_taken[self.lowest : self.lowest + span] == 0)[:count]
            if len(found) == count:
                self.lowest += int(found[0])
                return found + (self.lowest - int(found[0]))
            span *= 2


class RaggedLog:
    def __init__(self, arrays: Arrays, name: str, rows: Rows, layout: Layout, leaf: Leaf, snapshot: Snapshot) -> None:
        spec, ring = leaf.ragged, rows.ring
        assert spec is not None
        self.name, self.leaf, self._arrays, self._snapshot = name, leaf, arrays, snapshot
        self.memory = Log(
            rows=rows,
            cursors=snapshot.cursors,
            offset=leaf.offset,
            count=spec.count or 1,
            entry=leaf.entry.nbytes,
            max_length=spec.max_length,
            source=layout.source_of_entries(leaf),
            refs=arrays.new(f"{name}.refs", ring.slots, per_step=True),
            bounds=arrays.new(f"{name}.bounds", ring.envs * BOUND_WORDS),
            counts=arrays.new(f"{name}.counts", ring.envs * COUNT_WORDS, kept=0),
            regions=np.zeros(REGIONS, np.int64),
            mapped=np.zeros(1, np.int64),
        )
        self._counts = self.memory.counts.reshape(ring.envs, COUNT_WORDS)
        self._regions: dict[int, Reservation] = {}
        self._stocks: dict[int, _Stock] = {}
        self._missing = np.zeros(ring.envs, np.int64)
        self._least_spare = max(_SPARE // ring.envs, 1)
        self._granted = 0

    @property
    def nbytes(self) -> int:
        return int(self._counts[:, LOGGED].sum() + self._counts[:, SPARE].sum()) * (SEGMENT + 8 * NOTE_WORDS)

    def _map(self, segments: int) -> None:
        """Make so many segments of each ring reachable. Any thread may call it, with no lock."""
        log, envs, number = self.memory, len(self._counts), 0
        while log.mapped[0] < segments:
            if number == REGIONS:
                raise TooLargeError(f"{label(self.leaf.path)} can't take more than {log.mapped[0] * SEGMENT:,} bytes")
            if number not in self._regions:
                count, is_huge = envs * _size_of_region(number), _size_of_region(number) >= _HUGE * min(envs, 16)
                region = self._arrays.region(f"{self.name}.{number}", count * (SEGMENT + 8 * NOTE_WORDS), huge=is_huge)
                region.secure(self._adding, count * SEGMENT, len(region.data))
                self._regions.setdefault(number, region)
            log.regions[number] = self._regions[number].data.ctypes.data
            number += 1
            np.maximum.at(log.mapped, 0, _size_of_region(number))

    def map_reached(self) -> None:
        """Reach what other processes have written."""
        self._map(int(self._counts[:, REACHED].max()))

    def map_stored(self, is_stored: Callable[[str], bool]) -> None:
        """Make the regions that a checkpoint or a folder has."""
        number = 0
        while number < REGIONS and is_stored(f"{self.name}.{number}"):
            number += 1
            self._map(_size_of_region(number))

    def _notes(self, number: int) -> Ids:
        """Shaped (envs, segments, words)."""
        envs, size = len(self._counts), _size_of_region(number)
        return self._regions[number].data[envs * size * SEGMENT :].view(np.int64).reshape(envs, size, NOTE_WORDS)

    def _spans(self, env: int, segments: Ids) -> list[tuple[Reservation, int, int]]:
        """Where some of a ring's segments lie."""
        spans = []
        for start, stop in zip(*(edges.tolist() for edges in merge_ranges(segments, segments + 1, 0)), strict=True):
            while start < stop:
                number = (start // FIRST_REGION).bit_length()
                size = _size_of_region(number)
                first, count = env * size + start % size, min(stop - start, size - start % size)
                spans.append((self._regions[number], first * SEGMENT, (first + count) * SEGMENT))
                start += count
        return spans

    @property
    def _adding(self) -> str:
        return f"adding to {label(self.leaf.path)}"

    def require_room(self, sources: Ids, steps: int, lanes: Ids) -> None:
        """Take the memory for the values of a `StepSink.append`, or refuse them."""
        if kernels.count_missing(self.memory, sources, steps, lanes, self._missing):
            for env in np.unique(lanes[lanes >= 0]).tolist():
                if (missing := int(self._missing[env])) > 0:
                    self._grow(env, missing)
                    with contextlib.suppress(TooLargeError):
                        self._grow(env, min(self._least_spare, int(self._counts[env, LOGGED])))

    def _grow(self, env: int, count: int) -> None:
        if count * SEGMENT > self._granted:
            self._granted = count * SEGMENT + self._arrays.grant(self._adding, count * SEGMENT, _GRANT)
        self._granted -= count * SEGMENT
        stock = self._stocks.setdefault(env, _Stock(np.zeros(0, np.uint8)))
        segments = stock.find(count)
        self._map(int(segments[-1]) + 1)
        spans = self._spans(env, segments)
        spans[0][0].require(self._adding, count * SEGMENT)
        for region, start, stop in spans:
            region.secure(self._adding, start, stop)
        commit(set_items(stock.is_taken, segments, 1), bind(kernels.add_segments, self.memory, env, segments))

    def store_task(self) -> Task:
        """Its part of `AppendJob.spills`."""
        return new_task(kernels.store_values, self.memory)

    def tidy(self, lanes: Ids) -> None:
        """Give back the memory that these rings no longer need."""
        while missing := kernels.tidy(self.memory, lanes):
            try:
                self._grow(0, missing)
            except TooLargeError:  # the steps have been added, and a later add will try again
                return
        lane = -1
        while (lane := kernels.find_excess(self.memory, lanes, lane + 1, self._least_spare, _SPARE_SHARE)) >= 0:
            self._shrink(int(lanes[lane]))

    def _shrink(self, env: int) -> None:
        counts, stock = self._counts[env], self._stocks[env]
        segments = np.empty(counts[SPARE] - self._least_spare - counts[LOGGED] // _SPARE_SHARE, np.int64)
        kernels.list_spare(self.memory, env, segments)
        stock.lowest = min(stock.lowest, int(segments.min()))
        commit(bind(kernels.remove_segments, self.memory, env, segments), set_items(stock.is_taken, segments, 0))
        self._release(env, segments)

    def _release(self, env: int, segments: Ids) -> None:
        for region, start, stop in self._spans(env, segments):
            region.release(start, stop)

    def recount(self, envs: Ids) -> None:
        """Take over these rings' logs from whoever wrote them, and refuse any that is damaged."""
        self.map_reached()
        self._snapshot.refresh()
        for env in envs.tolist():
            is_taken = np.zeros(self.memory.mapped[0], np.uint8)
            self._stocks[env] = _Stock(is_taken)
            if not kernels.retrace(self.memory, env, is_taken):
                raise self._damaged()
            for number in list(self._regions):
                first, written = _size_of_region(number) * (number > 0), self._notes(number)[env, :, WRITTEN]
                if (written[np.flatnonzero(is_taken[first : first + len(written)])] <= 0).any():
                    raise self._damaged()  # a save would leave that segment out
                used = np.flatnonzero(written)
                left_over = used[is_taken[first + used] == 0]
                written[left_over] = 0
                self._release(env, first + left_over)

    def _damaged(self) -> CheckpointError:
        return CheckpointError(f"the values of {label(self.leaf.path)} lead outside the arrays of {self.name!r}")

    def restore(self) -> None:
        """Check what came from a file."""
        self.map_stored(self._arrays.has)
        self.recount(np.arange(len(self._counts), dtype=np.int64))
        for number in self._regions:
            assigned = self._notes(number)[..., ASSIGNED]
            assigned[assigned != 0] = 0  # the count of edits starts again

    def ranges_to_save(self, snapshot: Snapshot, ends: Ids | None, edits: int) -> dict[str, Ranges]:
        """Its part of `Table.ranges_to_save`."""
        self.map_reached()
        ranges, cursors = {}, snapshot.cursors
        for number in list(self._regions):  # another reader may map more
            notes = self._notes(number)
            is_due = notes[..., WRITTEN] > (0 if ends is None else ends[:, None])
            if ends is not None:
                is_due |= (notes[..., ASSIGNED] > edits) & (notes[..., WRITTEN] > 0)
            due = np.flatnonzero(is_due)
            segments = merge_ranges(due * SEGMENT, (due + 1) * SEGMENT, 0)  # a gap between them may have no memory
            starts = is_due.size * SEGMENT + 8 * NOTE_WORDS * due
            its_notes = merge_ranges(starts, starts + 8 * NOTE_WORDS)
            ranges[f"{self.name}.{number}"] = np.append(segments[0], its_notes[0]), np.append(segments[1], its_notes[1])
        if not snapshot.ring.is_bag:  # whose records move, so that all references are saved
            firsts = cursors.oldest if ends is None else np.maximum(cursors.oldest, ends)
            starts, stops = slot_ranges(snapshot.ring, firsts, cursors.ends)
            ranges[f"{self.name}.refs"] = merge_ranges(8 * starts, 8 * stops)
        return ranges
