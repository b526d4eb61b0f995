"""Rank-based prioritized replay (Schaul et al. 2016)."""

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from jitreplay.checks import real, settle, whole
from jitreplay.kernels import priorities
from jitreplay.kernels.ring import HAS_PRIORITY
from jitreplay.ring import Held, Ids, id_ranges
from jitreplay.samplers.base import Floats, Sampler, SamplerState
from jitreplay.samplers.masses import MassState
from jitreplay.storage import Arrays
from jitreplay.sumtree import TREE_BYTES

_ALWAYS_EXACT = 1024  # steps
_CHANGES, _SORTED = range(2)


@dataclass(frozen=True)
class Ranked(Sampler):
    """Stratified draws in proportion to `rank ** -alpha`, where the largest priority has rank 1.

    A step that has no priority yet ranks above all that have one. Among equals, the newest ranks first.

    Args:
        alpha: How much ranks matter.
        beta: The weights are `(N * P) ** -beta`, over the largest in the batch. `sample(n, beta=)` overrides it.
        refresh_every: A sample sorts all steps again once this many were added, updated or judged by a view. Until
            then, a changed step takes the rank that its priority had in the last sort. By default it is 1 up to 1,024
            steps held, so that ranks are exact, and a quarter of the steps held above that.
    """

    alpha: float = 0.7
    beta: float = 0.5
    refresh_every: int | None = None

    prioritized: ClassVar[bool] = True
    step_bytes: ClassVar[int] = TREE_BYTES + 16

    def __post_init__(self) -> None:
        settle(self, alpha=real("alpha", self.alpha, 0, 32), beta=real("beta", self.beta))  # no mass underflows
        if self.refresh_every is not None:
            settle(self, refresh_every=whole("refresh_every", self.refresh_every))

    def start(self, held: Held, arrays: Arrays, rng: Ids) -> SamplerState:
        return _RankedState(held, arrays, rng, self)


class _RankedState(MassState):
    def __init__(self, held: Held, arrays: Arrays, rng: Ids, config: Ranked) -> None:
        super().__init__(held, arrays, rng, replace=True, stratified=True)
        self._config = config
        # Keys are negated priorities, so that ascending order is the order of ranks.
        self._keys = arrays.new("ranked.keys", held.ring.slots, np.float64, per_step=True)
        self._sorted = arrays.new("ranked.sorted", held.ring.slots, np.float64, per_step=True)
        self._counts = arrays.new("ranked.counts", 2)
        self._counted = arrays.new("ranked.counted", held.ring.envs)

    def catch_up(self) -> None:
        ring, seen = self.held.ring, self.held.seen
        if self.held.gated:
            self._counts[_CHANGES] += ((self.held.settled - self._opened) // ring.envs).sum()
        super().catch_up()
        slots = id_ranges(np.maximum(self._counted, seen.oldest), seen.ends) % ring.slots
        self._set(slots, np.where(ring.marks[slots] & HAS_PRIORITY, -ring.priorities[slots], -math.inf))
        self._counts[_CHANGES] += ((seen.ends - self._counted) // ring.envs).sum()
        self._counted[:] = seen.ends

    def regate(self) -> None:
        super().regate()
        self._counts[_SORTED] = 0

    def clear(self) -> None:
        super().clear()
        self._counts[_SORTED] = 0

    def update(self, slots: Ids, values: Floats, count: int) -> None:
        self._set(slots[:count], -values[:count])
        self._counts[_CHANGES] += count

    def _set(self, slots: Ids, keys: Floats) -> None:
        self._keys[slots] = keys
        self._set_ranks(slots, np.searchsorted(self._sorted[: self._counts[_SORTED]], keys) + 1.0)

    def _set_ranks(self, slots: Ids, ranks: Floats) -> None:
        priorities.set_masses(self.state, slots, self._masses_of(ranks), len(slots))

    def _masses_of(self, ranks: Floats) -> Floats:
        priorities.to_masses(ranks, len(ranks), self._config.alpha, 0.0, 0.0)
        return 1 / ranks

    def _is_due(self) -> bool:
        held = len(self.held)
        interval = self._config.refresh_every or (1 if held <= _ALWAYS_EXACT else held // 4)
        return bool(self._counts[_CHANGES] >= interval or self._counts[_SORTED] == 0)

    def _slots_by_rank(self) -> Ids:
        ids = self.held.servable_ids()
        slots = (ids if self.held.ring.envs == 1 else np.sort(ids))[::-1] % self.held.ring.slots
        return slots[np.argsort(self._keys[slots], kind="stable")]

    def draw(self, ids: Ids, masses: Floats, size: int) -> int:
        if self._is_due() and len(slots := self._slots_by_rank()):
            self._sorted[: len(slots)] = self._keys[slots]
            self._set_ranks(slots, np.arange(1, len(slots) + 1).astype(np.float64))
            self._counts[:] = 0, len(slots)
        return super().draw(ids, masses, size)

    def weigh(self, masses: Floats, weights: NDArray[np.float32], size: int, beta: float | None) -> None:
        priorities.weigh(masses, weights, size, self._config.beta if beta is None else beta, math.inf)

    def masses(self, ids: Ids) -> Floats:
        if not self._is_due():
            return super().masses(ids)
        slots, ranks = self._slots_by_rank(), np.empty(self.held.ring.slots)  # as the next sample will set them
        ranks[slots] = np.arange(1, len(slots) + 1)
        return self._masses_of(ranks[ids % self.held.ring.slots])
