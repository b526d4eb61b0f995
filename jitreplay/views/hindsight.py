"""Hindsight experience replay (Andrychowicz et al. 2017)."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jitreplay.fields import casting
from jitreplay.fields.layout import Layout
from jitreplay.fields.specs import Ends, Field
from jitreplay.kernels.compiler.tasks import new_task
from jitreplay.kernels.goals import STRATEGIES, EpisodeBounds, draw_goals, index_episodes
from jitreplay.table.plan import Block, Plan, Swaps
from jitreplay.table.snapshot import Snapshot
from jitreplay.utils import nests
from jitreplay.utils.arrays import Ids, to_array
from jitreplay.utils.checks import check_choice, check_float, check_names, set_frozen
from jitreplay.utils.messages import describe
from jitreplay.utils.nests import Path
from jitreplay.views.base import View, ViewState, new_episode_bounds, require_real

_FLAG = Field((), bool)


class _Goals(NamedTuple):
    outcome: Path  # the goal that a step achieved by its end
    desired: list[Path]


@dataclass(frozen=True)
class Hindsight(View):
    """Replace the desired goal of some rows by one that their episode achieved, and recompute their rewards.

    Goals are either entries of dict observations (`obs["desired_goal"]`, `next_obs["achieved_goal"]`), or fields of
    their own (`desired_goal`, `next_achieved_goal`, and optionally `next_desired_goal`). They must have one shape and
    dtype. `batch.relabelled` marks the rows. If a function raises, the stored steps are unharmed, but that draw is
    spent.

    Args:
        reward_fn: `reward_fn(achieved, desired, **reward_fields)` gets numpy batches of the relabelled steps, once per
            sample, where `achieved` is the goal after the step. It returns one reward for each.
        terminated_fn: Takes the same, and its result replaces the stored flag. So if the env also terminates for other
            reasons, store those in a field and pass it through `reward_fields`. `None` says that reaching a goal ends
            nothing, and keeps the stored flag.
        strategy: The goal is the outcome of this step or a later one (`"future"`), of the last (`"final"`), or of any
            held step (`"episode"`) of the episode. An open episode ends, for now, at its newest step.
        ratio: The chance that a row is relabelled.
        achieved: The name of the goal that a step achieved, without `next_`.
        desired: The name of the goal that was asked for.
        reward_fields: The names of further fields, which both functions get as keyword arguments.
    """

    reward_fn: Callable[..., Any]
    _: KW_ONLY
    terminated_fn: Callable[..., Any] | None
    strategy: str = "future"
    ratio: float = 0.8
    achieved: str = "achieved_goal"
    desired: str = "desired_goal"
    reward_fields: tuple[str, ...] = ()

    stage: ClassVar[int] = 1
    holds_code: ClassVar[bool] = True
    follows_rings: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if not callable(self.reward_fn) or not (self.terminated_fn is None or callable(self.terminated_fn)):
            given = f"{describe(self.reward_fn)} and {describe(self.terminated_fn)}"
            raise TypeError(f"reward_fn must be a function, and terminated_fn a function or None, not {given}")
        if not isinstance(self.achieved, str) or not isinstance(self.desired, str) or self.achieved == self.desired:
            raise ValueError(
                f"achieved and desired must be two names, not {describe(self.achieved)} and {describe(self.desired)}"
            )
        check_choice("strategy", self.strategy, *STRATEGIES)
        set_frozen(
            self,
            ratio=check_float("ratio", self.ratio, 0, 1),
            reward_fields=check_names("reward_fields", self.reward_fields),
        )

    @property
    def adds(self) -> tuple[str, ...]:
        return ("relabelled",)

    def rewrites(self, layout: Layout, ends: Ends) -> set[str]:
        require_real("Hindsight", "reward", layout.nest.get("reward"))
        _check_inputs(self, layout)
        if self.terminated_fn and not ends.terminated:
            raise ValueError("terminated_fn needs a field for its result, but ends has terminated=None")
        if self.terminated_fn and ends.per_agent:
            raise ValueError(
                "terminated_fn gives one flag a step, but ends has per_agent=True: pass terminated_fn=None"
            )
        return {str(path[0]) for path in relabelled_paths(self, layout, ends)}

    def start(self, snapshot: Snapshot, rng: Ids) -> ViewState:
        return _HindsightState(self, snapshot, rng)


def _check_inputs(view: Hindsight, layout: Layout) -> None:
    """Refuse goals and `reward_fields` that the user's functions can't be given."""
    goals = _find_goals(view, layout)
    outcome = layout.leaves[goals.outcome]
    for path in goals.desired:
        if layout.leaves[path].field != outcome.field:
            raise ValueError(
                f"Hindsight needs goals of one shape and dtype, but {nests.label(path)} is "
                f"{layout.leaves[path].field} and {nests.label(outcome.path)} is {outcome.field}"
            )
    if unknown := view.reward_fields - layout.nest.keys():
        raise ValueError(f"reward_fields names {min(unknown)!r}, but the fields are {list(layout.nest)}")
    for leaf in layout.ragged:
        if leaf.path in (goals.outcome, *goals.desired) or leaf.path[0] in view.reward_fields:
            raise ValueError(
                f"Hindsight needs goals and reward_fields of one shape, but {nests.label(leaf.path)} varies"
            )


def relabelled_paths(view: Hindsight, layout: Layout, ends: Ends) -> list[Path]:
    """The leaves that it changes in a relabelled row."""
    flags = [(ends.terminated,)] if view.terminated_fn and ends.terminated else []
    return [("reward",), *flags, *_find_goals(view, layout).desired]


def _find_goals(view: Hindsight, layout: Layout) -> _Goals:
    leaves = layout.leaves
    for goals in (
        _Goals(("next_obs", view.achieved), [("obs", view.desired), ("next_obs", view.desired)]),
        _Goals((f"next_{view.achieved}",), [(view.desired,), (f"next_{view.desired}",)]),
    ):
        if goals.outcome in leaves and goals.desired[0] in leaves:
            return _Goals(goals.outcome, [path for path in goals.desired if path in leaves])
    raise ValueError(
        f"Hindsight needs the arrays obs[{view.desired!r}] and next_obs[{view.achieved!r}], or the fields "
        f"{view.desired!r} and 'next_{view.achieved}', but there are only {[nests.dotted(path) for path in leaves]}"
    )


class _HindsightState(ViewState):
    def __init__(self, config: Hindsight, snapshot: Snapshot, rng: Ids) -> None:
        self._config, self._rng = config, rng
        self._index = new_episode_bounds(snapshot, "episodes")
        self.followers = (new_task(index_episodes, self._index),)

    def edit(self, plan: Plan) -> None:
        _Relabelling(self._config, self._index, self._rng, plan)


class _Relabelling:
    """Hindsight's steps in one plan: choose goals, score the steps under them, and patch the gathered batch."""

    def __init__(self, config: Hindsight, index: EpisodeBounds, rng: Ids, plan: Plan) -> None:
        self._config, self._index, self._rng = config, index, rng
        layout, shape = plan.layout, plan.positions.shape
        goals, chain = _find_goals(config, layout), (*shape, plan.horizon)
        self._horizon, self._positions, self._envs = plan.horizon, plan.positions, index.cursors.ring.envs
        self._reward = layout.leaves[("reward",)].field
        self._relabelled = plan.compute(("relabelled",), plan.shape, bool)
        self._goal_ids, self._chains = plan.part(shape, np.int64), plan.part(chain, np.int64)
        self._swapped, self._rewards = plan.part(shape, bool), plan.part(chain + self._reward.shape, np.float64)
        self._ends = plan.part(chain, bool) if config.terminated_fn else None
        plan.swaps = Swaps(self._swapped, self._ends, self._rewards)

        plan.steps.append(self._choose)
        (self._goals,) = plan.read([layout.leaves[goals.outcome]], self._goal_ids)
        self._extra = {name: layout.nest[name] for name in config.reward_fields}
        paths = [goals.outcome, *(path for path, _ in nests.leaves(self._extra))]
        self._inputs = plan.read([layout.leaves[path] for path in paths], self._chains)
        plan.steps.append(self._score)
        self._desired, self._flag = goals.desired, (plan.table.ends.terminated or "",)
        plan.patched |= {*self._desired, self._flag, ("reward",)}
        plan.after_gather.append(self._patcher)

    def _choose(self, block: Block) -> int:
        config, flat = self._config, block.flat
        steps, goal_ids, chains = flat[self._positions.number], flat[self._goal_ids.number], flat[self._chains.number]
        relabelled = flat[self._relabelled.number].view(np.uint8)
        draw_goals(
            self._index, self._rng, STRATEGIES.index(config.strategy), config.ratio, steps, relabelled, goal_ids, chains
        )
        np.greater_equal(goal_ids, 0, out=flat[self._swapped.number])
        return 0

    def _score(self, block: Block) -> int:
        links = (block.flat[self._chains.number] >= 0).nonzero()[0]
        if not len(links):
            return 0
        achieved, *extra = (block.items(part, self._chains).take(links, 0) for part in self._inputs)
        desired = block.items(self._goals, self._goal_ids).take(links // self._horizon, 0)
        named = nests.fill(self._extra, iter(extra))
        if self._ends is not None and self._config.terminated_fn is not None:
            copies = nests.map_leaves(np.copy, (achieved, desired, named))  # in case it works in place
            ends = self._config.terminated_fn(*copies[:2], **copies[2])
            block.flat[self._ends.number][links] = _result("terminated_fn", ends, _FLAG, len(links))
        rewards = self._config.reward_fn(achieved, desired, **named)
        block.items(self._rewards, self._chains)[links] = _result("reward_fn", rewards, self._reward, len(links))
        return 0

    def _patcher(self, plan: Plan) -> Callable[[Block], int]:
        desired, lasts = [plan.outputs[path] for path in self._desired], plan.lasts
        # A reward that isn't gathered is a return, which `NStep` has summed from the new rewards already.
        reward = plan.outputs[("reward",)] if ("reward",) in plan.sources else None
        flag = plan.outputs.get(self._flag)

        def patch(block: Block) -> int:
            rows = block.flat[self._swapped.number].nonzero()[0]
            goals = block.items(self._goals, self._goal_ids).take(rows, 0)
            for part in desired:
                block.items(part, lasts)[rows] = goals
            if reward is not None:
                block.items(reward, lasts)[rows] = block.items(self._rewards, self._chains).take(rows, 0)
            if self._ends is not None and flag is not None:
                ahead = (block.flat[lasts.number][rows] - block.flat[self._positions.number][rows]) // self._envs
                block.flat[flag.number][rows] = block.flat[self._ends.number][rows * self._horizon + ahead]
            return 0

        return patch


def _result(name: str, value: Any, field: Field, count: int) -> NDArray[Any]:
    """A function's result as a field's values. It may add or leave out an axis of 1."""
    array, shape = to_array(f"the result of {name}", value), (count, *field.shape)
    if array.shape not in (shape, (*shape, 1)) and (*array.shape, 1) != shape:
        raise ValueError(f"{name} was given {count} goals, so it must return shape {shape}, not {array.shape}")
    return casting.cast((f"{name}(...)",), field, array.reshape(shape), (count,))
