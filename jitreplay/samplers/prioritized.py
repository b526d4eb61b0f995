"""Proportional prioritized replay (Schaul et al. 2016), and its loss-adjusted form (Fujimoto et al. 2020)."""

import math
import sys
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from jitreplay.kernels import priorities, tree
from jitreplay.kernels.compiler.decorators import bind
from jitreplay.kernels.compiler.tasks import Task, new_task
from jitreplay.samplers.base import Sampler, SamplerState, SamplerTasks
from jitreplay.samplers.masses import MassState
from jitreplay.samplers.sumtree import TREE_BYTES, largest_mass
from jitreplay.storage import Arrays
from jitreplay.table.snapshot import Snapshot
from jitreplay.table.trails import follower_of, new_trail
from jitreplay.utils.arrays import Floats, Ids
from jitreplay.utils.checks import check_bool, check_choice, check_float, set_frozen
from jitreplay.utils.commits import Change, set_items


@dataclass(frozen=True)
class Prioritized(Sampler):
    """Draws in proportion to the mass `max(priority + eps, floor) ** alpha`.

    A new step gets the largest mass held when the last sample or update ended, or 1 if there was none.
    `floor=1, beta=0` is loss-adjusted prioritized replay (LAP).

    Args:
        alpha: How much priorities matter. A mass of zero stays zero at any alpha, and is never drawn.
        beta: The weights are `(N * P) ** -beta`, over the largest weight. `sample(n, beta=)` overrides it.
        eps: Added to each priority, so that no step becomes unreachable.
        floor: The least that `priority + eps` counts as.
        normalize: Whether the largest weight is that in the `"batch"`, or among all steps with mass in the `"buffer"`.
        stratified: Draw once from each of n equal slices of the total. The default with replacement; refused without.
        replace: With False, steps are drawn one after another from those not yet drawn, and asking for more than have
            mass raises. The weights use the same formula, so they correct for it only approximately.
    """

    alpha: float = 0.6
    beta: float = 0.4
    eps: float = 1e-6
    floor: float = 0.0
    normalize: str = "batch"
    stratified: bool | None = None
    replace: bool = True

    prioritized: ClassVar[bool] = True
    step_bytes: ClassVar[int] = TREE_BYTES

    def __post_init__(self) -> None:
        set_frozen(self, **{name: check_float(name, getattr(self, name)) for name in ("alpha", "beta", "eps", "floor")})
        set_frozen(self, replace=check_bool("replace", self.replace))
        check_choice("normalize", self.normalize, "batch", "buffer")
        if self.stratified is not None:
            set_frozen(self, stratified=check_bool("stratified", self.stratified))
        if self.stratified and not self.replace:
            raise ValueError("stratified=True needs replace=True: a heavy step can span several slices of the total")

    @property
    def distinct(self) -> bool:
        return not self.replace

    def largest_priority(self, capacity: int) -> float:
        largest = sys.float_info.max * (1 - 2**-40)
        if self.alpha * math.log(largest) > math.log(largest_mass(capacity)):
            largest = (largest_mass(capacity) * (1 - 2**-30)) ** (1 / self.alpha)
        if max(self.eps, self.floor) > largest:
            raise ValueError(f"under {self}, the masses of {capacity:,} steps would overflow at any priority")
        return largest - self.eps

    def continues(self, other: Sampler) -> bool:
        if not isinstance(other, Prioritized):
            return False
        return (other.alpha, other.eps, other.floor) == (self.alpha, self.eps, self.floor)

    def start(self, snapshot: Snapshot, arrays: Arrays, rng: Ids) -> SamplerState:
        return _PrioritizedState(snapshot, arrays, rng, self)


class _PrioritizedState(MassState):
    def __init__(self, snapshot: Snapshot, arrays: Arrays, rng: Ids, config: Prioritized) -> None:
        self._config = config
        stratified, lows = config.stratified is not False, config.normalize == "buffer"
        super().__init__(snapshot, arrays, rng, replace=config.replace, stratified=stratified, lows=lows)

    def _bind(self) -> None:
        super()._bind()
        config, limit = self._config, self._config.largest_priority(self.snapshot.capacity)
        self._follower_tasks: tuple[Task, ...] | None = None  # which compile, so they wait until they are needed
        self._job = priorities.PriorityJob(
            masses=self.state,
            alpha=config.alpha,
            beta=config.beta,
            assigned_beta=self.assigned_beta,
            eps=config.eps,
            floor=config.floor,
            limit=limit,
        )

    def _followers(self) -> tuple[Task, ...]:
        if self._follower_tasks is None:
            self._follower_tasks = self._new_followers()
        return self._follower_tasks

    def _new_followers(self) -> tuple[Task, ...]:
        if not self.snapshot.ring.is_bag:
            return (new_task(priorities.follow_priorities, self._job),)
        trail = new_trail(self.snapshot.cursors, priorities.follow_bag, self._job, taken=self._taken)
        return new_task(priorities.fix_first, self.state), follower_of(trail)

    def tasks(self) -> SamplerTasks:
        weigh, update = new_task(priorities.weigh_priorities, self._job), new_task(priorities.set_priorities, self._job)
        return SamplerTasks(self._followers(), self.new_draw, (weigh,), (update,))

    def _follow_rings(self) -> None:
        for follower in self._followers():
            follower()

    def refresh_gates(self) -> None:
        priorities.fix_first_mass(self.state)
        super().refresh_gates()

    def clearing(self) -> list[Change]:
        return [set_items(self._first_mass, 0, 1.0)]

    def before_save(self) -> None:
        if self.snapshot.gated and self._taken.any():  # otherwise `restore` can read it off the masses
            priorities.fix_first_mass(self.state)

    def restore(self, exact: bool) -> None:
        super().restore(exact)
        if not self.snapshot.has_bans:  # with them, the tree will tell which masses count
            self._first_mass[0] = self._first_mass[0] or self.state.kept.max() or 1.0

    def priorities(self, ids: Ids) -> Floats:
        alpha, eps = self._config.alpha, self._config.eps
        if alpha == 0:
            return super().priorities(ids)
        with np.errstate(over="ignore"):
            return np.maximum(self.state.kept[self.snapshot.ring.slots_of(ids)] ** (1 / alpha) - eps, 0)

    def inherit(self, other: SamplerState, ids: Ids, limit: float) -> None:
        if not isinstance(other, _PrioritizedState) or not self._config.continues(other._config):
            return super().inherit(other, ids, limit)
        masses = np.minimum(other.state.kept[other.snapshot.ring.slots_of(ids)], largest_mass(self.snapshot.capacity))
        priorities.set_masses(self.state, self.snapshot.ring.slots_of(ids), masses, len(ids))
        self._first_mass[0] = 0

    def weigh(self, masses: Floats, weights: NDArray[np.float32], size: int, beta: float | None) -> None:
        priorities.weigh_priorities(self._job, masses, weights, size, math.nan if beta is None else beta)

    def updating(self, slots: Ids, values: Floats, count: int) -> list[Change]:
        return [bind(priorities.set_priorities, self._job, slots, values, count)]

    def totals(self) -> tuple[float, float, float]:
        smallest = tree.extreme_mass(self.tree, self.tree.lows, -1.0) if self._lows else 0.0
        return float(self.tree.total[0]), tree.extreme_mass(self.tree, self.tree.highs, 1.0), smallest

    def stats(self) -> dict[str, float]:
        return {"total_mass": float(self.tree.total[0]), "max_mass": tree.extreme_mass(self.tree, self.tree.highs, 1.0)}
