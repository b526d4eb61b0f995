"""Which bytes a save must write: all that matter, or those that changed since an earlier save.

Steps are found by arithmetic on the rings' cursors, so finding them reads no data. A reader's arrays change
anywhere, so blocks of them are compared by their digests.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitreplay.checkpoint.manifest import File
from jitreplay.checkpoint.queue import QUEUE, pack_queue
from jitreplay.engine.parts import Parts
from jitreplay.kernels.codec import SLACK
from jitreplay.kernels.digest import digest_blocks
from jitreplay.kernels.ring import HAS_PRIORITY, Ring
from jitreplay.storage.arrays import is_bulk
from jitreplay.table.frames import FramePool
from jitreplay.table.ring import id_slices, oldest_ids
from jitreplay.table.snapshot import Snapshot
from jitreplay.utils.arrays import Bytes, Ids
from jitreplay.utils.progress import Progress

_BLOCK = 2**12  # bytes; the least that is compared, and a gap that costs less to write than to describe
_MOST_BLOCKS = 2**12  # of an array
_WIDEST_GAP = 2**18  # bytes that may be bridged to keep the pieces few

Ranges = tuple[Ids, Ids]  # starts and stops


@dataclass(frozen=True)
class SavePoint:
    """How far a buffer had come at a save. An array that has no digests is written whole."""

    ends: Ids
    edits: int
    digests: dict[str, Ids]


@dataclass(frozen=True)
class LastSave:
    """A checkpoint that holds this buffer as of `mark`, as long as its manifest is still `text`."""

    mark: SavePoint
    text: bytes
    files: list[File]


def save_point_of(parts: Parts, ends: Ids, *, digest: bool = True) -> SavePoint:
    digests = {}
    for name, array in parts.reader.arrays.kept.items():
        if digest and array.nbytes > _BLOCK:
            data, block = _written(parts, name, ends), _block_of(array)
            digests[name] = np.zeros(-(-array.nbytes // block), np.int64)
            digest_blocks(data, block, digests[name][: -(-len(data) // block)])
    return SavePoint(ends, int(parts.table.ring.version[1]) & -2, digests)


def _block_of(array: NDArray[Any]) -> int:
    return max(_BLOCK, 1 << (array.nbytes // _MOST_BLOCKS).bit_length())


def _written(parts: Parts, name: str, ends: Ids) -> Bytes:
    """The bytes of a reader's array, as far as they can have been written."""
    arrays = parts.reader.arrays
    return (arrays.kept[name][: ends.max() + 1] if name in arrays.per_step else arrays.kept[name]).view(np.uint8)


@contextlib.contextmanager
def frozen(parts: Parts) -> Iterator[None]:
    """Keep everything from changing, except that other processes may add."""
    with parts.reader.lock, parts.table.arrays.claims.editing(shared=True):
        parts.reader.state.before_save()
        yield


class Changes:
    """An iterable of an array's name, an offset and bytes, each of which must be copied before the next is taken.

    The cursors come last. They leave out the steps that other processes overwrote up to then.
    """

    def __init__(self, parts: Parts, since: SavePoint | None, progress: Progress) -> None:
        if since is None and parts.check_source is not None:
            parts.check_source(progress)
            parts.check_source = None
        self._parts, table = parts, parts.table
        self._snapshot = Snapshot(table.ring)
        self._snapshot.refresh()
        cursors = self._snapshot.cursors
        self.mark = save_point_of(parts, cursors.ends)
        self._ranges: dict[str, Ranges] = {}
        if table.layout is not None:
            self._add_steps(cursors.oldest if since is None else np.maximum(cursors.oldest, since.ends), since)
        for name in parts.reader.arrays.kept:
            self._add_blocks(name, since)
        self.queue, self._queued = pack_queue(parts.reader)
        self._ranges[QUEUE] = _merge(np.array([0]), np.array([len(self._queued)]))
        self._last = [name for name in table.arrays.kept if name not in table.arrays.per_step and not is_bulk(name)]
        self.nbytes = sum(map(_size, self._ranges.values()))
        self.nbytes += sum(table.arrays.kept[name].nbytes for name in self._last)
        self.count = sum(len(starts) for starts, _ in self._ranges.values())

    def _add_steps(self, firsts: Ids, since: SavePoint | None) -> None:
        table, ring, cursors = self._parts.table, self._parts.table.ring, self._snapshot.cursors
        starts, stops = _slots_of(firsts, cursors.ends, ring.slots)
        if len(ring.priorities):
            self._ranges["ring.priorities"] = _priorities_of(ring, starts, stops)
        if since is not None:
            starts, stops = map(np.concatenate, zip((starts, stops), table.edited_since(since.edits), strict=True))
        if table.rows.width:
            self._ranges["rows"] = _merge(starts * table.rows.width, stops * table.rows.width)
        # The newest step at the last save may have been cut since.
        self._ranges["ring.marks"] = _slots_of(np.maximum(firsts - ring.envs, cursors.oldest), cursors.ends, ring.slots)
        for pool in table.pools:
            self._ranges[f"{pool.name}.data"] = _frames_of(pool, firsts, cursors.ends)

    def _add_blocks(self, name: str, since: SavePoint | None) -> None:
        digests, array = self.mark.digests.get(name), self._parts.reader.arrays.kept[name]
        size = len(_written(self._parts, name, self.mark.ends))
        if digests is None or (since is not None and name not in since.digests):
            self._ranges[name] = np.array([0]), np.array([size])
        else:
            starts = np.flatnonzero(digests != (0 if since is None else since.digests[name])) * _block_of(array)
            self._ranges[name] = _merge(starts, np.minimum(starts + _block_of(array), size), 0)

    @property
    def whole_size(self) -> int:
        """About the bytes that a save of everything would write."""
        table, kept = self._parts.table, self._parts.reader.arrays.kept
        slots = _slots_of(self._snapshot.cursors.oldest, self.mark.ends, table.ring.slots)  # with those of idle envs
        steps = _size(slots) * (1 + (table.rows.width if table.layout else 0))
        steps += _size(_priorities_of(table.ring, *slots))
        bookkeeping = sum(len(_written(self._parts, name, self.mark.ends)) for name in kept)
        return steps + bookkeeping + len(self._queued) + sum(pool.nbytes for pool in table.pools)

    def __iter__(self) -> Iterator[tuple[str, int, Bytes]]:
        kept = self._parts.kept | {QUEUE: self._queued}
        for name, (starts, stops) in self._ranges.items():
            for start, stop in zip(starts.tolist(), stops.tolist(), strict=True):
                yield name, start, kept[name].view(np.uint8)[start:stop]
        ring, ends = self._snapshot.ring, self.mark.ends
        now = Snapshot(ring)
        now.refresh()
        floors = np.where(
            now.cursors.oldest > oldest_ids(ring, ends), np.minimum(now.cursors.oldest, ends), ring.floors
        )
        origins = np.where(floors == ends, ends, np.minimum(now.cursors.origins, ends))
        kept |= {"ring.ends": ends, "ring.floors": floors, "ring.origins": origins}
        for name in self._last:
            yield name, 0, kept[name].view(np.uint8)


def _slots_of(firsts: Ids, ends: Ids, slots: int) -> Ranges:
    """Ranges that hold the slots of each env's ids from its first to its end."""
    some = firsts < ends
    starts = firsts[some] % slots
    stops = starts + (ends - firsts)[some] - len(ends) + 1
    return _merge(np.append(starts, np.zeros_like(starts)), np.append(np.minimum(stops, slots), stops - slots), 0)


def _size(ranges: Ranges) -> int:
    return int((ranges[1] - ranges[0]).sum())


def _priorities_of(ring: Ring, starts: Ids, stops: Ids) -> Ranges:
    """The priorities of those ranges of slots in which a step was given one."""
    given = np.array([ring.marks[a:b].max() >= HAS_PRIORITY for a, b in zip(starts, stops, strict=True)], bool)
    return _merge(8 * starts[given], 8 * stops[given])


def _frames_of(pool: FramePool, firsts: Ids, ends: Ids) -> Ranges:
    found, size = [(np.zeros(0, np.int64),) * 2], pool.memory.chunk
    for ids in id_slices(firsts, ends, 2**18 // pool.memory.stack):
        chunks = pool.chunks_of(ids % pool.memory.rows.ring.slots)
        found.append(_merge(chunks * size, (chunks + 1) * size, SLACK))
    starts, stops = map(np.concatenate, zip(*found, strict=True))
    return _merge(starts, stops)


def _merge(starts: Ids, stops: Ids, gap: int = _BLOCK) -> Ranges:
    """The same bytes as ordered ranges that lie more than `gap` apart, or further if they would be very many."""
    order = np.argsort(starts[starts < stops], kind="stable")
    starts, stops = starts[starts < stops][order], np.maximum.accumulate(stops[starts < stops][order])
    if not len(starts):
        return starts, stops
    gaps = starts[1:] - stops[:-1]
    if gap and len(gaps) > _MOST_BLOCKS:
        gap = max(gap, min(int(np.partition(gaps, -_MOST_BLOCKS)[-_MOST_BLOCKS]), _WIDEST_GAP))
    return starts[np.append(True, gaps > gap)], stops[np.append(gaps > gap, True)]
