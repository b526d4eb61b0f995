"""The order in which a custom sampler sees steps: by age, and within one age, the envs that hold the most first."""

import functools
from typing import Protocol

import numpy as np

from jitreplay.kernels.servable import ServableSet, count_since
from jitreplay.table.snapshot import Snapshot
from jitreplay.utils.arrays import Ids, Mask

_LOOKUP_COST = 4  # of one env's share of a bisection, in steps that could be listed instead


class Numbering(Protocol):
    """Positions from 0 for some of a snapshot's steps, until it is refreshed. Its arguments are checked."""

    def __len__(self) -> int: ...

    def ids_at(self, positions: Ids) -> Ids: ...

    def positions_of(self, ids: Ids) -> Ids: ...


class HeldNumbering:
    """Numbers every held step."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        counts = np.diff(snapshot.cursors.before)
        self.env_order = np.argsort(-counts, kind="stable")  # those that hold a step of some age come first
        self.greatest_age = int(counts.max()) - 1
        self._ranks = np.argsort(self.env_order)
        # From `_ages[i]` on, the i envs that hold the fewest have run out, and `_before[i]` steps are younger.
        self._ages = np.concatenate([[0], np.sort(counts)[:-1]])
        self._before = np.cumsum(self._ages) + self._ages * np.arange(len(counts), 0, -1)

    def __len__(self) -> int:
        return int(self._snapshot.cursors.before[-1])

    def ids_at(self, positions: Ids) -> Ids:
        envs = self._snapshot.ring.envs
        ran_out = np.searchsorted(self._before, positions, "right") - 1
        older, rank = np.divmod(positions - self._before[ran_out], envs - ran_out)
        return self._snapshot.cursors.ends[self.env_order[rank]] - (self._ages[ran_out] + older + 1) * envs

    def positions_of(self, ids: Ids) -> Ids:
        envs, ages = self._snapshot.ring.envs, self._snapshot.ages(ids)
        ran_out = np.searchsorted(self._ages, ages, "right") - 1
        younger = self._before[ran_out] + (ages - self._ages[ran_out]) * (envs - ran_out)
        return younger + self._ranks[ids % envs]


class ServableNumbering:
    """Numbers the steps that the views can serve.

    A look-up visits every env. Where a call's look-ups would cost more than a list of the steps held, it makes one.
    """

    def __init__(self, snapshot: Snapshot, steps: ServableSet) -> None:
        self._snapshot, self._steps = snapshot, steps
        self._held = HeldNumbering(snapshot)
        self._length = int(steps.bits.counts[1])

    def __len__(self) -> int:
        return self._length

    def ids_at(self, positions: Ids) -> Ids:
        if self._is_cheaper_to_list(positions.size):
            return self._held.ids_at(self._listed[positions])
        ages = self._ages_at(positions)
        ids, is_servable = self._steps_aged(ages)
        to_pass = positions - self._younger_than(ages)
        columns = np.argmax(np.cumsum(is_servable, -1) > to_pass[..., None], -1, keepdims=True)
        return np.take_along_axis(ids, columns, -1).squeeze(-1)[()]  # one position gives a scalar, as indexing does

    def positions_of(self, ids: Ids) -> Ids:
        if self._is_cheaper_to_list(ids.size):
            return np.searchsorted(self._listed, self._held.positions_of(ids))
        ages = self._snapshot.ages(ids)
        peers, is_servable = self._steps_aged(ages)
        comes_first = np.cumsum(peers == ids[..., None], -1) == 0
        return self._younger_than(ages) + (is_servable & comes_first).sum(-1)

    def _ages_at(self, positions: Ids) -> Ids:
        """By bisection: for each position, the greatest age below which no more steps are servable."""
        ages = np.zeros_like(positions)
        for bit in reversed(range(self._held.greatest_age.bit_length())):
            older = ages + (1 << bit)
            ages = np.where(self._younger_than(older) <= positions, older, ages)
        return ages

    def _younger_than(self, ages: Ids) -> Ids:
        firsts = self._snapshot.cursors.ends - ages[..., None] * self._snapshot.ring.envs
        counts = np.zeros(firsts.shape[:-1], np.int64)
        count_since(self._steps, firsts.ravel(), counts.reshape(-1))
        return counts

    def _steps_aged(self, ages: Ids) -> tuple[Ids, Mask]:
        """Along a new last axis, in the order of positions: each env's id of that age, and whether it is servable."""
        snapshot = self._snapshot
        ids = snapshot.cursors.ends[self._held.env_order] - (ages[..., None] + 1) * snapshot.ring.envs
        return ids, snapshot.can_serve(ids)

    def _is_cheaper_to_list(self, lookups: int) -> bool:
        return lookups * self._snapshot.ring.envs * _LOOKUP_COST > len(self._held)

    @functools.cached_property
    def _listed(self) -> Ids:
        """The servable steps' positions among the held ones."""
        ids = self._held.ids_at(np.arange(len(self._held)))
        return np.flatnonzero(self._snapshot.can_serve(ids))
