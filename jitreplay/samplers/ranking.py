"""Rank all servable steps by their keys.

A stable `argsort` of millions of floats takes seconds and several copies of them. A plain sort of integers is
vectorised and works in place, so a large buffer is ranked that way, in 12 bytes a step.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from jitreplay.table.snapshot import Snapshot
from jitreplay.utils.arrays import Floats, Ids

_SLICE = 2**14  # steps that are worked on at a time, so that temporary arrays stay in the caches
_MOST_LOW_BITS = 31  # they fit twice in a word
_LARGEST_WORD = 2**63 - 1


class Order(NamedTuple):
    ranks: NDArray[np.int32]  # for each slot that was ever written: its step's, from 1, or 0 if it can't be served
    sorted_keys: Floats


def rank_steps(snapshot: Snapshot, keys: Floats) -> Order:
    """`keys` has one for each slot, none above 0. The smallest ranks first, and among equals the largest id."""
    cursors = snapshot.cursors
    end = int(cursors.ends.max())
    ranks = np.zeros(min(end, snapshot.ring.slots), np.int32)
    if len(snapshot) > _SLICE:
        oldest = int(cursors.oldest[cursors.oldest < cursors.ends].min())
        low_bits = (end - oldest).bit_length()
        if low_bits <= _MOST_LOW_BITS:  # unless one env is billions of ids behind another
            return _WordSort(snapshot, keys, end - 1, low_bits).run(ranks)
    newest_first = snapshot.ring.slots_of(np.sort(snapshot.servable_ids())[::-1])
    slots = newest_first[np.argsort(keys[newest_first], kind="stable")]
    ranks[slots] = np.arange(1, len(slots) + 1)
    return Order(ranks, keys[slots])


class _WordSort:
    """A step's word holds the high bits of its key, and in its low bits how far its id lies before the newest.

    Once the words are sorted, only a run of those that share their high bits can be out of order.
    """

    def __init__(self, snapshot: Snapshot, keys: Floats, newest: int, low_bits: int) -> None:
        self._snapshot, self._keys, self._newest, self._low_bits = snapshot, keys, newest, low_bits
        self._low = (1 << low_bits) - 1

    def run(self, ranks: NDArray[np.int32]) -> Order:
        words = self._make_words()
        words.sort()
        sorted_keys = words.view(np.float64)  # each key takes the place of its word
        done = 0
        while done < len(words):
            end = done + self._prepare_next_runs(words[done:])
            for start in range(done, end, _SLICE):
                stop = min(start + _SLICE, end)
                slots = self._slots_of(words[start:stop])
                keys = self._keys.take(slots)
                order = np.argsort(keys, kind="stable")  # which is quick, since few are out of place
                ranks[slots[order]] = np.arange(start + 1, stop + 1, dtype=np.int32)
                sorted_keys[start:stop] = keys[order]
            done = end
        return Order(ranks, sorted_keys)

    def _make_words(self) -> Ids:
        snapshot = self._snapshot
        words, count = np.empty(len(snapshot), np.int64), 0
        for held in snapshot.slices(_SLICE):
            ids = held[snapshot.can_serve(held)] if snapshot.gated else held
            high = self._bits_of(snapshot.ring.slots_of(ids)) & ~self._low
            words[count : count + len(ids)] = high | (self._newest - ids)
            count += len(ids)
        return words[:count]

    def _prepare_next_runs(self, words: Ids) -> int:
        """The number of leading words that can be finished a slice at a time: whole short runs, or one long run."""
        if len(words) <= _SLICE:
            return len(words)
        in_short_runs = int(words.searchsorted(words[_SLICE] & ~self._low))
        if in_short_runs:
            return in_short_runs
        run = words[: words.searchsorted(words[0] | self._low, "right")]
        for start in range(0, len(run), _SLICE):  # the keys' low bits take the place of the shared ones
            part = run[start : start + _SLICE]
            low = self._bits_of(self._slots_of(part)) & self._low
            part[:] = (low << self._low_bits) | (part & self._low)
        run.sort()
        return len(run)

    def _bits_of(self, slots: Ids) -> Ids:
        """Integers from 0 that are ordered as these slots' keys are. A float's size is ordered as its bits are."""
        return _LARGEST_WORD - np.abs(self._keys.take(slots)).view(np.int64)

    def _slots_of(self, words: Ids) -> Ids:
        return self._snapshot.ring.slots_of(self._newest - (words & self._low))
