"""Samplers that users write in plain numpy. Whatever they return is checked before a kernel sees it."""

import math
from abc import abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from jitreplay.kernels.priorities import weigh
from jitreplay.kernels.servable import ServableSet, follow_servable
from jitreplay.samplers.base import Sampler, SamplerState, TooFewError
from jitreplay.samplers.numbering import HeldNumbering, Numbering, ServableNumbering
from jitreplay.samplers.servable import following, new_servable_set
from jitreplay.samplers.sumtree import largest_mass
from jitreplay.storage import Arrays
from jitreplay.table.ring import check_cursors, id_ranges
from jitreplay.table.snapshot import Snapshot
from jitreplay.utils.arrays import Floats, Ids, to_float_array, to_int_array
from jitreplay.utils.checks import check_float
from jitreplay.utils.commits import Change, set_items
from jitreplay.utils.priorities import check_priorities

_RESERVED_ATTRIBUTES = ("continues", "distinct", "exclusive", "largest_priority", "start", "step_bytes")


class Candidates:
    """The steps that can be drawn right now, in a row from the newest to the oldest. It is valid for one call.

    With several envs, each env's newest step comes first, then each one's second newest, and so on.

    Its calls cost the same at any capacity. Where some held steps can't be drawn, as under a `Sequence`, the buffer
    keeps 4 more bytes a step, each position or id costs a visit to every env, and `at` bisects the ages.
    """

    def __init__(self, snapshot: Snapshot, numbering: Numbering, priorities: Callable[[Ids], Floats]) -> None:
        self._snapshot, self._numbering, self._priorities = snapshot, numbering, priorities

    def __len__(self) -> int:
        """The number of steps that can be drawn."""
        return len(self._numbering)

    def at(self, positions: Any) -> Ids:
        """The ids at these positions.

        Args:
            positions: Integers of any shape, from 0 for the newest step to `len(steps) - 1`.
        """
        positions = to_int_array("positions", positions)
        wrong = positions[(positions < 0) | (positions >= len(self))]
        if len(wrong):
            raise ValueError(f"there is no position {wrong[0]} among {len(self):,} steps")
        return self._numbering.ids_at(positions)

    def positions(self, ids: Any) -> Ids:
        """The positions of these steps, where 0 is the newest.

        Args:
            ids: Of any shape. One that can't be drawn raises.
        """
        return self._numbering.positions_of(_check_servable(self._snapshot, ids))

    def ages(self, ids: Any) -> Ids:
        """For each step, how many its env has added since.

        Args:
            ids: Of any shape. One that can't be drawn raises.
        """
        return self._snapshot.ages(_check_servable(self._snapshot, ids))

    def priorities(self, ids: Any) -> Floats:
        """The size of each step's latest priority, from `add` or `update_priorities`, or NaN if it has had none.

        The sampler's class must set `prioritized = True`.

        Args:
            ids: Of any shape. One that can't be drawn raises.
        """
        return self._priorities(_check_servable(self._snapshot, ids))


def _check_servable(snapshot: Snapshot, ids: Any) -> Ids:
    """A user's ids as a new int64 array, refusing any that can't be drawn."""
    checked = snapshot.issued(ids)
    wrong = checked[~snapshot.can_serve(checked)]
    if len(wrong):
        raise ValueError(f"the step with id {wrong[0]} isn't among those that can be drawn")
    return checked


class CustomSampler(Sampler):
    """The base of a sampler of your own, which needs only `masses`. Make it a frozen dataclass with no state.

    Both methods' results are checked: an id that can't be drawn, a drawn step with no mass, or a negative mass raises,
    and changes nothing. A class that reuses one of the base's own names, such as `start` or `distinct`, is refused.

    Attributes:
        prioritized: Set this to True in the class to keep priorities, at 16 bytes a step, and to give batches the
            weights `mass ** -beta`, over the largest in the batch. Otherwise they are all 1, at any `beta`.
        beta: The weights' exponent where `sample` is given none. It is 0 unless the class sets it.
    """

    prioritized: ClassVar[bool] = False
    beta: float = 0.0

    @property
    def step_bytes(self) -> int:  # type: ignore[override]
        return 8 if self.prioritized else 0

    def _check(self) -> None:
        for name in _RESERVED_ATTRIBUTES:
            if name in vars(self) or getattr(type(self), name) is not getattr(CustomSampler, name):
                raise TypeError(f"{type(self).__name__}.{name} needs another name: CustomSampler uses that one itself")

    @abstractmethod
    def masses(self, steps: Candidates, ids: NDArray[np.int64]) -> Any:
        """For each of `ids`, the number that it is drawn in proportion to. `buffer.masses` reports it.

        Args:
            steps: The steps that can be drawn.
            ids: Some of those, along one axis.
        """

    def draw(self, steps: Candidates, n: int, rng: np.random.Generator) -> Any:
        """Draw the ids of one batch. `sample((k, n))` calls it k times.

        As it stands, this asks for every step's mass and draws with replacement, so override it for speed.

        Args:
            steps: The steps that can be drawn.
            n: How many ids to return.
            rng: Take every random number from it, so that a seed repeats a run.
        """
        ids = steps.at(np.arange(len(steps)))
        masses = _masses_of(self, steps, ids)
        if not masses.any():
            raise TooFewError(f"{type(self).__name__} gives none of the {len(ids):,} steps any mass")
        return rng.choice(ids, n, p=masses / masses.sum())

    def start(self, snapshot: Snapshot, arrays: Arrays, rng: Ids) -> SamplerState:
        return _CustomState(snapshot, arrays, rng, self)


def _masses_of(sampler: CustomSampler, steps: Candidates, ids: Ids) -> Floats:
    name = f"the result of {type(sampler).__name__}.masses()"
    masses = to_float_array(name, sampler.masses(steps, ids.copy()))
    if masses.shape != ids.shape:
        raise ValueError(f"{name} has shape {masses.shape}, but it was given {len(ids):,} ids")
    check_priorities(name, masses, largest_mass(len(steps)))
    return masses


class _CustomState(SamplerState):
    def __init__(self, snapshot: Snapshot, arrays: Arrays, rng: Ids, sampler: CustomSampler) -> None:
        super().__init__(snapshot, arrays, rng)
        self._sampler, self._beta = sampler, check_float("beta", sampler.beta)
        slots = snapshot.ring.slots if sampler.prioritized else 0
        self._values = arrays.new("custom.priorities", slots, np.float64, per_step=True)
        self._taken = arrays.new("custom.taken", snapshot.ring.envs)  # per env: the first id that has no value yet
        self._follow_gates()

    def _follow_gates(self) -> None:
        self._servable: ServableSet | None = None
        self._held: Candidates | None = None
        if self.snapshot.gated:
            self._servable = new_servable_set(self.snapshot, by_env=True)
            self._follower, regate = following(self.snapshot, follow_servable, self._servable)
            self.regate = (regate,)

    def catch_up(self) -> None:
        ring, cursors = self.snapshot.ring, self.snapshot.cursors
        if self._sampler.prioritized:
            ids = id_ranges(np.maximum(self._taken, cursors.oldest), cursors.ends)
            self._values[ring.slots_of(ids)] = ring.given_priorities(ids)
        self._taken[:] = cursors.ends
        self._held = None
        if self._servable is not None:
            self._follower()

    def refresh_gates(self) -> None:
        self._follow_gates()
        self.catch_up()

    def restore(self, exact: bool) -> None:
        check_cursors("custom.taken", self._taken, self.snapshot.ring.ends, or_zero=True)

    def _candidates(self) -> Candidates:
        if self._servable is not None:  # its gates may have changed since the last call
            return Candidates(self.snapshot, ServableNumbering(self.snapshot, self._servable), self.priorities)
        if self._held is None:
            self._held = Candidates(self.snapshot, HeldNumbering(self.snapshot), self.priorities)
        return self._held

    def draw(self, ids: Ids, masses: Floats, size: int) -> int:
        steps, name = self._candidates(), f"the result of {type(self._sampler).__name__}.draw()"
        if not len(steps):
            raise self.too_few(size)
        self._beta = check_float("beta", self._sampler.beta)  # which may be assigned, unless the sampler is frozen
        rng = np.random.default_rng(self.rng.view(np.uint64))
        next_state = rng.integers(2**63)
        for batch, its_masses in zip(ids.reshape(-1, size), masses.reshape(-1, size), strict=True):
            drawn = to_int_array(name, self._sampler.draw(steps, size, rng))
            if drawn.shape != (size,):
                raise ValueError(f"{name} has shape {drawn.shape}, but {size:,} ids were asked for")
            batch[:] = _check_servable(self.snapshot, drawn)
            its_masses[:] = _masses_of(self._sampler, steps, batch)
            massless = batch[its_masses == 0]
            if len(massless):
                raise ValueError(f"{name} holds the id {massless[0]}, to which masses() gives 0")
        _check_servable(self.snapshot, ids)  # the sampler's own calls on the buffer may have moved `snapshot` on
        self.rng[0] = next_state
        return len(ids)

    def masses(self, ids: Ids) -> Floats:
        return _masses_of(self._sampler, self._candidates(), ids) if len(ids) else np.zeros(0)

    def weigh(self, masses: Floats, weights: NDArray[np.float32], size: int, beta: float | None) -> None:
        weigh(masses, weights, size, self._beta if beta is None else beta, math.inf)

    def priorities(self, ids: Ids) -> Floats:
        if not self._sampler.prioritized:
            raise ValueError(f"{type(self._sampler).__name__} keeps no priorities: set prioritized = True in the class")
        return np.abs(self._values[self.snapshot.ring.slots_of(ids)])

    def updating(self, slots: Ids, priorities: Floats, count: int) -> list[Change]:
        return [set_items(self._values, slots[:count], priorities[:count])] if self._sampler.prioritized else []
