"""Passes over the data, each in a new order."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from jitreplay.kernels.ring import ID_LIMIT
from jitreplay.kernels.uniform import permute
from jitreplay.samplers.base import Sampler, SamplerState
from jitreplay.storage import Arrays
from jitreplay.table.snapshot import Snapshot
from jitreplay.utils.arrays import Floats, Ids
from jitreplay.utils.checks import check_bool, set_frozen
from jitreplay.utils.commits import Change, commit, set_items
from jitreplay.utils.stored import check_stored

_NEXT, _LENGTH, _PASSES = range(3)


@dataclass(frozen=True)
class Epochs(Sampler):
    """Each servable step once per pass, if it is still held, in a new order each pass.

    Steps added during a pass join the next. `stats()["passes"]` counts the passes that have begun.

    Args:
        drop_last: Leave out a pass's last batch if it would be short. `sample((k, n))` needs this.
    """

    drop_last: bool = False

    step_bytes: ClassVar[int] = 8
    exclusive: ClassVar[bool] = True

    def __post_init__(self) -> None:
        set_frozen(self, drop_last=check_bool("drop_last", self.drop_last))

    def start(self, snapshot: Snapshot, arrays: Arrays, rng: Ids) -> SamplerState:
        return _EpochsState(snapshot, arrays, rng, self.drop_last)


class _EpochsState(SamplerState):
    def __init__(self, snapshot: Snapshot, arrays: Arrays, rng: Ids, drop_last: bool) -> None:
        super().__init__(snapshot, arrays, rng)
        self._drop_last = drop_last
        self._order = arrays.new("epochs.order", snapshot.capacity, per_step=True)
        self._cursor = arrays.new("epochs.cursor", 3)

    def check_shape(self, shape: tuple[int, ...]) -> None:
        if len(shape) > 1 and not self._drop_last:
            raise ValueError("sample((k, n)) needs Epochs(drop_last=True), since a pass's last batch may be short")

    def draw(self, ids: Ids, masses: Floats, size: int) -> int:
        least = size if self._drop_last else 1
        self.journal.note(self._cursor)
        for start in range(0, len(ids), size):
            found, position = self._next(size)
            if len(found) < least:
                self._begin_pass(least)
                position = min(size, self.pass_length)
                found = self._order[:position]  # in a bag, a second look could find them replaced
            ids[start : start + len(found)] = found
            self.journal.note(self._order[self._cursor[_NEXT] : position])  # which a later pass would overwrite
            self._cursor[_NEXT] = position
        return start + len(found)

    @property
    def pass_length(self) -> int:
        """How many steps this pass began with."""
        return int(self._cursor[_LENGTH])

    def is_pass_over(self, size: int) -> bool:
        """Whether a draw of `size` would begin a new pass."""
        least = size if self._drop_last else 1
        return len(self._next(least)[0]) < least

    def _next(self, size: int) -> tuple[Ids, int]:
        """Up to `size` more steps of this pass, and the position after them."""
        position, length = self._cursor[:_PASSES].tolist()
        span = size
        while True:
            ahead = self._order[position : min(position + span, length)]
            found = np.flatnonzero(self.snapshot.can_serve(ahead))[:size]
            if len(found) == size:
                return ahead[found], position + int(found[-1]) + 1
            if position + span >= length:
                return ahead[found], length
            span *= 2

    def _begin_pass(self, least: int) -> None:
        ids = self.snapshot.servable_ids()
        if len(ids) < least:
            raise self.too_few(least)
        permute(self.rng, ids)
        self.journal.note(self._order[self._cursor[_NEXT] : self._cursor[_LENGTH]])
        commit(
            set_items(self._cursor, slice(_PASSES), 0),  # first, in case of a kill
            set_items(self._order, slice(len(ids)), ids),
            set_items(self._cursor, ..., (0, len(ids), self._cursor[_PASSES] + 1)),
        )

    def take_place_of(self, other: SamplerState) -> None:
        if isinstance(other, _EpochsState):
            self._cursor[_PASSES] = other._cursor[_PASSES]

    def clearing(self) -> list[Change]:
        return [set_items(self._cursor, slice(_PASSES), 0)]

    def restore(self, exact: bool) -> None:
        highest = np.array([self._cursor[_LENGTH], self.snapshot.capacity, 2**62])
        check_stored("epochs.cursor", self._cursor, 0, highest)
        order = self._order[: self._cursor[_LENGTH]]
        self.snapshot.refresh()
        for start in range(0, len(order), 2**20):
            ids = order[start : start + 2**20]
            check_stored("epochs.order", ids, 0, np.where(self.snapshot.were_issued(ids), ID_LIMIT, -1))

    def stats(self) -> dict[str, float]:
        return {"passes": int(self._cursor[_PASSES])}
