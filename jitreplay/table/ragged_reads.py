"""The step of a plan that reads the values of `Ragged` and `Text` fields, once their lengths are in the block."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jitreplay.kernels.ragged import count_entries, read_values
from jitreplay.kernels.ring import Cursors
from jitreplay.table.logs import RaggedLog
from jitreplay.utils.nests import label
from jitreplay.utils.recycling import recycled_bytes

if TYPE_CHECKING:
    from jitreplay.table.plan import Block, Part

_ATTEMPTS = 8


class RaggedRead(NamedTuple):
    log: RaggedLog
    at: "Part"  # the ids
    lengths: "Part"


class ValuesStep:
    """Values have memory of their own, which goes into `Block.values`.

    Args:
        cursors: Those at which the steps were held.
        checks: Steps that count how many of these ids have left.
    """

    def __init__(
        self, reads: list[RaggedRead], cursors: Cursors, checks: list[Callable[[Any], int]], *, is_shared: bool
    ) -> None:
        self._reads, self._cursors, self._checks, self._is_shared = reads, cursors, checks, is_shared

    def __call__(self, block: "Block") -> int:
        lost = sum([self._read(block, *read) for read in self._reads])
        return lost + sum([check(block) for check in self._checks])

    def _read(self, block: "Block", log: RaggedLog, at: "Part", part: "Part") -> int:
        ids, lengths, entry = block.flat[at.number], block.flat[part.number], log.leaf.entry
        count = count_entries(log.memory, ids, lengths)
        data = recycled_bytes("the values of this batch", count * log.memory.entry)
        block.values[part.number] = np.ndarray((count, *entry.shape), entry.dtype, data)
        for _ in range(_ATTEMPTS):  # another process may move a record to a region that is new
            if self._is_shared:
                log.map_reached()
            if (lost := read_values(log.memory, self._cursors, ids, lengths, data)) >= 0:
                return lost
        raise RuntimeError(f"the values of {label(log.leaf.path)} can't be read: their log is damaged")
