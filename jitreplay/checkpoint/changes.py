"""Which bytes a save must write: all that matter, or those that changed since an earlier save.

A table says which of its bytes hold the new steps. A reader's arrays change anywhere, so blocks of them are compared
by their digests.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitreplay.checkpoint.manifest import File
from jitreplay.checkpoint.queue import QUEUE, pack_queue
from jitreplay.engine.parts import Parts
from jitreplay.kernels.digest import digest_blocks
from jitreplay.kernels.ring import finished_edits
from jitreplay.utils.arrays import Bytes, Ids
from jitreplay.utils.commits import T
from jitreplay.utils.progress import Progress
from jitreplay.utils.ranges import merge_ranges, size_of_ranges

_BLOCK = 2**12  # bytes; the least that is compared
_MOST_BLOCKS = 2**12  # of an array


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
    return SavePoint(ends, finished_edits(int(parts.table.ring.version[1])), digests)


def _block_of(array: NDArray[Any]) -> int:
    return max(_BLOCK, 1 << (array.nbytes // _MOST_BLOCKS).bit_length())


def _written(parts: Parts, name: str, ends: Ids) -> Bytes:
    """The bytes of a reader's array, as far as they can have been written."""
    arrays = parts.reader.arrays
    array = arrays.kept[name]
    if name in arrays.per_step:
        array = array[: ends.max() + 1]
    return array.view(np.uint8)


def while_frozen(parts: Parts, save: Callable[[], T]) -> T:
    """Keep everything from changing, except that other processes may add."""
    reader = parts.reader
    # A load may bring another limit, so the steps that are stale under this one must be marked. A signal's handler
    # can't do that, since the call that it has interrupted counts on its snapshot.
    if reader.expire is not None and not (reader.lock._is_owned() or parts.table.lock._is_owned()):
        with reader.lock:
            reader.catch_up()

    def prepare_and_save() -> T:
        reader.followed[0] = -1  # it must see all that is saved, and a killed writer may not have raised the version
        reader.state.before_save()
        return save()

    def frozen() -> T:
        return parts.table.arrays.claims.unedited(lambda: reader.state.journal.as_before(prepare_and_save))

    return reader.with_table(lambda: parts.table.while_saving(frozen))


class Changes:
    """An iterable of an array's name, an offset and bytes, each of which must be copied before the next is taken.

    The cursors come last. They leave out the steps that other processes overwrote up to then.
    """

    def __init__(self, parts: Parts, since: SavePoint | None, progress: Progress) -> None:
        if since is None and parts.check_source is not None:
            parts.check_source(progress)
            parts.check_source = None
        self._parts, table = parts, parts.table
        self._snapshot = table.new_snapshot()
        self._snapshot.refresh()
        cursors = self._snapshot.cursors
        self.mark = save_point_of(parts, cursors.ends)
        ends, edits = (None, 0) if since is None else (since.ends, since.edits)
        self._ranges = table.ranges_to_save(self._snapshot, ends, edits)
        self._last = [name for name in table.kept if name not in self._ranges]
        for name in parts.reader.arrays.kept:
            self._add_blocks(name, since)
        self.queue, self._queued = pack_queue(parts.reader)
        self._ranges[QUEUE] = merge_ranges(np.array([0]), np.array([len(self._queued)]))
        self.nbytes = sum(map(size_of_ranges, self._ranges.values()))
        self.nbytes += sum(table.arrays.kept[name].nbytes for name in self._last)
        self.count = sum(len(starts) for starts, _ in self._ranges.values())

    def _add_blocks(self, name: str, since: SavePoint | None) -> None:
        digests, array = self.mark.digests.get(name), self._parts.reader.arrays.kept[name]
        size = len(_written(self._parts, name, self.mark.ends))
        if digests is None or (since is not None and name not in since.digests):
            self._ranges[name] = np.array([0]), np.array([size])
        else:
            starts = np.flatnonzero(digests != (0 if since is None else since.digests[name])) * _block_of(array)
            self._ranges[name] = merge_ranges(starts, np.minimum(starts + _block_of(array), size), 0)

    @property
    def whole_size(self) -> int:
        """About the bytes that a save of everything would write."""
        bookkeeping = sum(len(_written(self._parts, name, self.mark.ends)) for name in self._parts.reader.arrays.kept)
        return self._parts.table.size_to_save(self._snapshot) + bookkeeping + len(self._queued)

    def __iter__(self) -> Iterator[tuple[str, int, Bytes]]:
        kept = self._parts.kept | {QUEUE: self._queued}
        for name, (starts, stops) in self._ranges.items():
            for start, stop in zip(starts.tolist(), stops.tolist(), strict=True):
                yield name, start, kept[name].view(np.uint8)[start:stop]
        kept |= self._parts.table.cursors_to_save(self.mark.ends)
        for name in self._last:
            yield name, 0, kept[name].view(np.uint8)
