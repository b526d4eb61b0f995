"""Rank-based prioritized replay (Schaul et al. 2016)."""

import math
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jitreplay.kernels import priorities
from jitreplay.kernels.compiler.decorators import bind
from jitreplay.kernels.compiler.tasks import new_task
from jitreplay.samplers.base import Sampler, SamplerState
from jitreplay.samplers.masses import MassState
from jitreplay.samplers.ranking import rank_steps
from jitreplay.samplers.sumtree import TREE_BYTES
from jitreplay.storage import Arrays
from jitreplay.table.ring import check_cursors, id_ranges, id_slices
from jitreplay.table.snapshot import Snapshot
from jitreplay.utils.arrays import Floats, Ids
from jitreplay.utils.checks import check_float, check_int, set_frozen
from jitreplay.utils.commits import Change, commit, set_items
from jitreplay.utils.stored import check_stored

_ALWAYS_EXACT = 1024  # steps
_SLICE = 2**14  # steps that are worked on at a time, so that temporary arrays stay in the caches
_BANDS = 34  # more than a rank has bits
_GOLDEN = (5**0.5 - 1) / 2  # its multiples spread evenly, modulo 1
_CHANGES, _SORTED = range(2)


@dataclass(frozen=True)
class Ranked(Sampler):
    """Stratified draws in proportion to `rank ** -alpha`, where the largest priority has rank 1.

    A step that has no priority yet ranks above all that have one. Among equals, the newest ranks first.

    Args:
        alpha: How much ranks matter, from 0 to 32.
        beta: The weights are `(N * P) ** -beta`, over the largest in the batch. `sample(n, beta=)` overrides it.
        refresh_every: A sample sorts all steps again once this many were added, updated or judged by a view. Until
            then, a changed step's rank is estimated from its priority's place in the last sort, allowing for the steps
            that have moved since, and unchanged steps keep theirs. By default it is 1 up to 1,024 steps held, so that
            ranks are exact, and a quarter of the steps held above that. A sort takes 12 more bytes a step as it runs.
    """

    alpha: float = 0.7
    beta: float = 0.5
    refresh_every: int | None = None

    prioritized: ClassVar[bool] = True
    step_bytes: ClassVar[int] = TREE_BYTES + 17
    needs_order: ClassVar[bool] = True

    def __post_init__(self) -> None:
        set_frozen(self, alpha=check_float("alpha", self.alpha, 0, 32))  # up to there, no mass underflows
        set_frozen(self, beta=check_float("beta", self.beta))
        if self.refresh_every is not None:
            set_frozen(self, refresh_every=check_int("refresh_every", self.refresh_every))

    def start(self, snapshot: Snapshot, arrays: Arrays, rng: Ids) -> SamplerState:
        return _RankedState(snapshot, arrays, rng, self)


class _Placement(NamedTuple):
    """Estimates for some changed steps, which aren't in force yet."""

    changes: list[Change]
    slots: Ids  # those that can be served
    masses: Floats


_NO_PLACEMENT = _Placement([], np.zeros(0, np.int64), np.zeros(0))


class _RankedState(MassState):
    """Between sorts, steps are counted in bands: band b + 1 holds those placed from 2**b - 1 in the last sort, up to
    the next band. A changed step's rank is its place, stretched by how the bands have filled or emptied since. So a
    crowd of new or tied steps spreads over as many ranks as it has steps.
    """

    def __init__(self, snapshot: Snapshot, arrays: Arrays, rng: Ids, config: Ranked) -> None:
        super().__init__(snapshot, arrays, rng, replace=True, stratified=True)
        self._config = config
        # Keys are negated priorities, so that ascending order is the order of ranks.
        self._keys = arrays.new("ranked.keys", snapshot.ring.slots, np.float64, per_step=True)
        self._sorted = arrays.new("ranked.sorted", snapshot.ring.slots, np.float64, per_step=True)
        self._bands = arrays.new("ranked.bands", snapshot.ring.slots, np.uint8, per_step=True)  # 0 is none
        self._band_sizes = arrays.scratch("ranked.band_sizes", _BANDS)
        self._counts = arrays.new("ranked.counts", 2)
        self._keyed = arrays.new("ranked.keyed", snapshot.ring.envs)
        self._placed = arrays.new("ranked.placed", snapshot.ring.envs)
        self._count_regated()

    def refresh_gates(self) -> None:
        super().refresh_gates()
        self._count_regated()

    def _count_regated(self) -> None:
        if self.regate:
            self.regate += (new_task(priorities.count_regated, priorities.Tally(count=self._counts[_CHANGES:])),)

    def _take_arrivals(self) -> None:
        """Ranks depend on which steps are placed together, so this waits for a sample or an update."""
        commit(*self._place_arrivals()[0].changes)

    def _place_arrivals(self) -> tuple[_Placement, bool]:
        """Their placement, and whether a sort is due after it. Their keys are set at once, which changes no draw."""
        snapshot, ring, cursors = self.snapshot, self.snapshot.ring, self.snapshot.cursors
        changes = int(((cursors.ends - self._keyed) // ring.envs).sum())
        if snapshot.gated:
            changes += int(((snapshot.decided - self._placed) // ring.envs).sum())
        if not changes:
            return _NO_PLACEMENT, self._is_due(0)
        unkeyed = np.maximum(self._keyed, cursors.oldest)
        arrivals = [id_ranges(unkeyed, cursors.ends)] if changes <= _SLICE else id_slices(unkeyed, cursors.ends, _SLICE)
        for ids in arrivals:
            keys = -np.abs(ring.given_priorities(ids))
            self._keys[ring.slots_of(ids)] = np.fmax(keys, -math.inf)  # which NaN becomes
        taken = [set_items(self._keyed, ..., cursors.ends), set_items(self._placed, ..., snapshot.decided)]
        taken += self._counting(changes)
        if self._is_due(changes):
            return _NO_PLACEMENT._replace(changes=taken), True
        unplaced = np.maximum(self._placed, cursors.oldest) if snapshot.gated else unkeyed
        slots = ring.slots_of(id_ranges(unplaced, snapshot.decided))
        placement = self._place(slots, self._keys[slots])
        placement.changes.extend(taken)
        return placement, False

    def taking_over(self) -> list[Change]:
        return [set_items(self._placed, ..., self.snapshot.decided), set_items(self._counts, _SORTED, 0)]

    def clearing(self) -> list[Change]:
        return [set_items(self._counts, _SORTED, 0)]

    reopening = clearing

    def restore(self, exact: bool) -> None:
        super().restore(exact)
        if not exact:
            self._placed[:] = self._counts[:] = 0
        check_cursors("ranked.keyed", self._keyed, self.snapshot.ring.ends, or_zero=True)
        check_cursors("ranked.placed", self._placed, self.snapshot.ring.ends, or_zero=True)
        check_stored("ranked.counts", self._counts, 0, np.array([2**62, self.snapshot.capacity]))
        check_stored("ranked.keys", self._keys, -math.inf, 0)
        check_stored("ranked.sorted", self._sorted, -math.inf, 0)
        check_stored("ranked.bands", self._bands, 0, _BANDS - 1)
        for start in range(0, len(self._bands), 2**20):
            self._band_sizes += np.bincount(self._bands[start : start + 2**20], minlength=_BANDS)

    def priorities(self, ids: Ids) -> Floats:
        self._take_arrivals()
        keys = self._keys[self.snapshot.ring.slots_of(ids)]
        return np.where(keys == -math.inf, math.nan, -keys)

    def updating(self, slots: Ids, values: Floats, count: int) -> list[Change]:
        self._take_arrivals()
        changes = [set_items(self._keys, slots[:count], -values[:count]), *self._counting(count)]
        if not self._is_due(count):
            changed, lasts = np.unique(slots[:count][::-1], return_index=True)
            changes += self._place(changed, -values[:count][::-1][lasts]).changes
        return changes

    def _place(self, slots: Ids, keys: Floats) -> _Placement:
        """Estimate the ranks that these steps have with these keys."""
        band_sizes = self._band_sizes - np.bincount(self._bands[slots], minlength=_BANDS)
        changes = []
        if self.snapshot.gated:
            changes.append(set_items(self._bands, slots, 0))
            is_servable = self.snapshot.servable[slots] != 0
            slots, keys = slots[is_servable], keys[is_servable]
        order = self._sorted[: self._counts[_SORTED]]
        first, last = np.searchsorted(order, keys), np.searchsorted(order, keys, "right")
        among_ties = slots * _GOLDEN % 1 * np.maximum(last - first, 1)
        places = np.minimum(first, len(order) - 1) + among_ties
        bands = _count_in_bands(np.floor(places) + 1, band_sizes)
        starts = 2.0 ** (bands - 1) - 1
        within = (places - starts) / np.minimum(starts + 1, len(order) - starts)
        sizes = band_sizes[1:]
        before = np.cumsum(sizes) - sizes
        masses = self._masses_of(np.floor(before[bands - 1] + within * sizes[bands - 1]) + 1)
        changes += [set_items(self._bands, slots, bands), set_items(self._band_sizes, ..., band_sizes)]
        changes.append(bind(priorities.set_masses, self.state, slots.copy(), masses, len(slots)))
        return _Placement(changes, slots, masses)

    def _masses_of(self, ranks: Floats) -> Floats:
        priorities.to_masses(ranks, len(ranks), self._config.alpha, 0.0, 0.0)
        return 1 / ranks

    def _is_due(self, more: int) -> bool:
        """Whether a sample would sort, after so many more changes."""
        held = len(self.snapshot)
        interval = self._config.refresh_every or (1 if held <= _ALWAYS_EXACT else held // 4)
        changes, count = self._counts.tolist()
        return bool(changes + more >= interval or count == 0)

    def _counting(self, more: int) -> list[Change]:
        """What counts more changes. A sort that is due stays so, even if the interval grows."""
        changes, count = self._counts.tolist()
        return [set_items(self._counts, ..., (changes + more, 0 if self._is_due(more) else count))]

    def _sort(self) -> None:
        """Give every servable step its exact rank. This goes in the order of slots, in which the tree lies."""
        self._counts[_SORTED] = 0  # so it is still due if it is interrupted
        order = rank_steps(self.snapshot, self._keys)
        count = len(order.sorted_keys)
        if not count:
            return
        self._sorted[:count] = order.sorted_keys
        self._band_sizes[:] = 0
        self._bands[: len(order.ranks)] = 0
        for start in range(0, len(order.ranks), _SLICE):
            slots = start + np.flatnonzero(order.ranks[start : start + _SLICE] != 0)
            ranks = order.ranks[slots].astype(np.float64)
            self._bands[slots] = _count_in_bands(ranks, self._band_sizes)
            priorities.set_masses(self.state, slots, self._masses_of(ranks), len(slots))
        self._counts[:] = 0, count

    def draw(self, ids: Ids, masses: Floats, size: int) -> int:
        self._take_arrivals()
        if self._is_due(0):
            self._sort()
        return super().draw(ids, masses, size)

    def weigh(self, masses: Floats, weights: NDArray[np.float32], size: int, beta: float | None) -> None:
        priorities.weigh(masses, weights, size, self._config.beta if beta is None else beta, math.inf)

    def masses(self, ids: Ids) -> Floats:
        """Arrivals count as the next sample would place them, but stay unplaced, so that no draw changes."""
        placement, is_due = self._place_arrivals()
        slots = self.snapshot.ring.slots_of(ids)
        if is_due:
            return self._masses_of(rank_steps(self.snapshot, self._keys).ranks[slots].astype(np.float64))
        masses, is_new = super().masses(ids), np.isin(slots, placement.slots)
        order = np.argsort(placement.slots)
        masses[is_new] = placement.masses[order[np.searchsorted(placement.slots, slots[is_new], sorter=order)]]
        return masses


def _count_in_bands(ranks: Floats, sizes: Ids) -> NDArray[np.intc]:
    """The bands of these ranks of the last sort, which are the ranks' lengths in bits. They are added to `sizes`."""
    _, bands = np.frexp(ranks)
    sizes += np.bincount(bands, minlength=_BANDS)
    return bands
