"""The order in which a custom sampler sees steps: by age, and within one age, the envs that hold the most first."""

import functools
from typing import Protocol

import numpy as np

from jitreplay.table.ring import id_slices
from jitreplay.table.snapshot import Snapshot
from jitreplay.utils.arrays import Ids, Mask
from jitreplay.utils.commits import commit, set_items

_SLICE = 2**15  # steps that are counted at a time
_LOOKUP_COST = 4  # of one env's share of a bisection, in steps that could be listed instead


class Numbering(Protocol):
    """Positions from 0 for some of a snapshot's steps, until it is refreshed. Its arguments are checked."""

    def __len__(self) -> int: ...

    def ids_at(self, positions: Ids) -> Ids: ...

    def positions_of(self, ids: Ids) -> Ids: ...


def ages_of(snapshot: Snapshot, ids: Ids) -> Ids:
    """For each held step, how many its env has added since."""
    envs = snapshot.ring.envs
    return (snapshot.cursors.ends[ids % envs] - ids) // envs - 1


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
        return len(self._snapshot)

    def ids_at(self, positions: Ids) -> Ids:
        envs = self._snapshot.ring.envs
        ran_out = np.searchsorted(self._before, positions, "right") - 1
        older, rank = np.divmod(positions - self._before[ran_out], envs - ran_out)
        return self._snapshot.cursors.ends[self.env_order[rank]] - (self._ages[ran_out] + older + 1) * envs

    def positions_of(self, ids: Ids) -> Ids:
        envs, ages = self._snapshot.ring.envs, ages_of(self._snapshot, ids)
        ran_out = np.searchsorted(self._ages, ages, "right") - 1
        younger = self._before[ran_out] + (ages - self._ages[ran_out]) * (envs - ran_out)
        return younger + self._ranks[ids % envs]


class ServableCounts:
    """Follows a gated snapshot until its views change. Each step notes how many servable ones its env had before it.

    The counts wrap around, and no ring is long enough for a difference of two to.
    """

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._earlier = snapshot.derived.new("custom.earlier", snapshot.ring.slots, np.uint32, per_step=True)
        self._totals = np.zeros(snapshot.ring.envs, np.uint32)
        self._counted = np.zeros(snapshot.ring.envs, np.int64)  # per env: the first id that isn't counted

    def catch_up(self) -> None:
        """Count the steps that the views have decided on since the last call."""
        snapshot, ring = self._snapshot, self._snapshot.ring
        totals = self._totals.copy()
        for ids in id_slices(np.maximum(self._counted, snapshot.cursors.oldest), snapshot.decided, _SLICE):
            envs, slots = ids % ring.envs, ring.slots_of(ids)
            is_servable = snapshot.servable[slots] != 0
            before = np.cumsum(is_servable) - is_servable
            before_env = before[np.searchsorted(envs, envs)]
            self._earlier[slots] = totals[envs] + before - before_env
            totals += np.bincount(envs[is_servable], minlength=ring.envs).astype(np.uint32)
        commit(set_items(self._totals, ..., totals), set_items(self._counted, ..., snapshot.decided))

    def since(self, firsts: Ids) -> Ids:
        """How many servable steps there are from these ids on. The last axis has one for each env, and is summed."""
        firsts = np.maximum(firsts, self._snapshot.cursors.oldest)
        counts = self._totals - self._earlier[self._snapshot.ring.slots_of(firsts)]
        return counts.sum(-1, np.int64, where=firsts < self._counted)


class ServableNumbering:
    """Numbers the steps that the views can serve.

    A look-up visits every env. Where a call's look-ups would cost more than a list of the steps held, it makes one.
    """

    def __init__(self, snapshot: Snapshot, counts: ServableCounts) -> None:
        self._snapshot, self._counts = snapshot, counts
        self._held = HeldNumbering(snapshot)
        counts.catch_up()
        self._length = int(counts.since(snapshot.cursors.oldest))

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
        ages = ages_of(self._snapshot, ids)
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
        return self._counts.since(self._snapshot.cursors.ends - ages[..., None] * self._snapshot.ring.envs)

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
