"""N-step returns."""

import math
import weakref
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from jitreplay.fields.agents import count_agents
from jitreplay.fields.intake import numbers_of
from jitreplay.fields.layout import Layout, Leaf
from jitreplay.fields.specs import Ends, Field, is_flag
from jitreplay.kernels.compiler.tasks import Task, new_task
from jitreplay.kernels.returns import AgentReturnsJob, ReturnsJob, sum_agent_returns, sum_returns
from jitreplay.table.plan import Plan
from jitreplay.table.snapshot import Snapshot
from jitreplay.table.table import Table
from jitreplay.utils import nests
from jitreplay.utils.arrays import Ids
from jitreplay.utils.checks import check_float, check_int, set_frozen
from jitreplay.utils.commits import Change, set_items
from jitreplay.utils.messages import warn_caller
from jitreplay.utils.nests import Path
from jitreplay.views.base import View, ViewState, require_real

_WARNED: "weakref.WeakSet[Table]" = weakref.WeakSet()


@dataclass(frozen=True)
class NStep(View):
    """`reward` becomes the discounted sum over k ≤ n steps, ending early at an episode's end or the newest step.

    The `next_*` fields and the flags come from the last of those steps. `batch.discount` is `gamma ** k`, or 0 if
    that step terminated. It has shape (B,), or that of a stored `discount` field. With `Ends(per_agent=True)`, each
    agent's sum stops at its own termination, and `discount` is (B, agents).

    `reward` may be an array or a dict. The results are float32, or float64 if the stored field is. A reward of shape
    (1,) would make `reward + discount * value` broadcast to (B, B), so the first sample warns of it.

    Args:
        n: The most rewards in a sum. With 1, it only adds `batch.discount`.
        gamma: The discount for one step, from 0 to 1. A stored `discount` field multiplies it step by step.
    """

    n: int
    gamma: float

    stage: ClassVar[int] = 2

    def __post_init__(self) -> None:
        set_frozen(self, n=check_int("n", self.n), gamma=check_float("gamma", self.gamma, 0, 1))

    @property
    def horizon(self) -> int:
        return self.n

    @property
    def needs_order(self) -> bool:
        return self.n > 1

    def rewrites(self, layout: Layout, ends: Ends) -> set[str]:
        for path, spec in list(nests.leaves(layout.nest.get("reward"), ("reward",))) or [(("reward",), None)]:
            if require_real("NStep", nests.dotted(path), spec).nbytes == 0:
                raise ValueError(f"NStep needs rewards, but {nests.label(path)} is empty")
        if "discount" in layout.nest:
            _check_discount(layout.nest["discount"], count_agents(layout.nest, ends))
        return {"reward", "discount", *_from_the_last_step(layout, ends)}

    def start(self, snapshot: Snapshot, rng: Ids) -> ViewState:
        return _NStepState(self, snapshot.capacity // snapshot.ring.envs)


def _check_discount(spec: Any, agents: int | None) -> None:
    if not is_flag(spec) and not (is_flag(spec, per_agent=True) and spec.shape == (agents,)):
        each = "" if agents is None else f" or one for each of the {agents} agents"
        raise ValueError(f"NStep needs field 'discount' to be one number a step{each}, not {spec}")
    require_real("NStep", "discount", spec)


def is_read_at_last_step(name: str, ends: Ends) -> bool:
    """Whether a field comes from the last step of a return, rather than from the drawn one."""
    return name.startswith("next_") or name in (ends.terminated, ends.truncated)


def _from_the_last_step(layout: Layout, ends: Ends) -> list[str]:
    return [name for name in layout.nest if is_read_at_last_step(name, ends)]


def rewards_unlike_discount(nest: dict[str, Any], ends: Ends) -> list[tuple[Path, str]]:
    """The rewards of one number that `reward + discount * v` would broadcast over the batch, each with both shapes."""
    agents = count_agents(nest, ends)
    shape = getattr(nest.get("discount"), "shape", ()) if agents is None else (agents,)
    return [
        (path, f"has shape {spec.shape} and NStep's discount {shape}")
        for path, spec in nests.leaves(nest.get("reward"), ("reward",))
        if isinstance(spec, Field) and math.prod(spec.shape) == 1 and spec.shape != shape
    ]


def excuse_reward_shape(table: Table) -> None:
    """Never warn that this table's rewards would broadcast against `discount`."""
    _WARNED.add(table)


def _warn_once_of_shapes(table: Table) -> None:
    if table in _WARNED:
        return
    _WARNED.add(table)
    if unlike := rewards_unlike_discount(table.nest, table.ends):
        path, shapes = unlike[0]
        warn_caller(
            f"{nests.label(path)} {shapes}, so `batch.reward + batch.discount * v` broadcasts to (B, B). "
            "Add scalars, as in reward=reward[..., 0], or use batch.discount.reshape(batch.reward.shape)."
        )


def _dtype(*leaves: Leaf | None) -> Any:
    return np.float64 if any(leaf and leaf.field.dtype == np.float64 for leaf in leaves) else np.float32


class _NStepState(ViewState):
    def __init__(self, config: NStep, ring_steps: int) -> None:
        self._ring_steps = ring_steps
        self._terms = np.array([min(config.n, ring_steps), config.gamma], np.float64)
        self._has_swaps = False  # whether a plan has Hindsight's new rewards, with room for n and no more

    def retuning(self, view: NStep) -> Change | None:
        old, new = self._terms.item(0), min(view.n, self._ring_steps)
        if new != old and (self._has_swaps or 1 in (old, new)):  # for one step, a plan reads all fields at the same ids
            return None
        return set_items(self._terms, ..., (new, view.gamma))

    def edit(self, plan: Plan) -> None:
        _warn_once_of_shapes(plan.table)
        leaves, shape = plan.layout.leaves, plan.positions.shape
        rewards = [leaf for path, leaf in leaves.items() if path[0] == "reward"]
        stored = leaves.get(("discount",))
        if self._terms[0] > 1:
            plan.lasts = plan.part(shape, np.int64)
            plan.read_from(plan.lasts, _from_the_last_step(plan.layout, plan.table.ends))
        agents = count_agents(plan.layout.nest, plan.table.ends)
        each = (agents,) if agents else stored.field.shape if stored else ()  # the shape of one step's discount
        discount = plan.compute(("discount",), shape + each, _dtype(stored, *rewards))
        swaps = plan.swaps
        self._has_swaps = swaps is not None
        for leaf in rewards:
            job = ReturnsJob(
                rows=plan.table.rows,
                cursors=plan.snapshot.cursors,
                terms=self._terms,
                rewards=numbers_of(leaf),
                discounts=numbers_of(stored),
                count=math.prod(shape),
                firsts_at=plan.positions.offset,
                lasts_at=plan.lasts.offset,
                sums_at=plan.compute(leaf.path, shape + leaf.field.shape, _dtype(leaf)).offset,
                wide_sums=_dtype(leaf) is np.float64,
                discounts_at=discount.offset,
                wide_discounts=discount.dtype == np.float64,
                swapped_at=swaps.swapped.offset if swaps else 0,
                new_rewards_at=swaps.rewards.offset if swaps else 0,
                new_ends_at=swaps.ends.offset if swaps and swaps.ends else 0,
            )
            plan.add_task(_agents_task(plan, job, agents) if agents else new_task(sum_returns, job), plan.positions)


def _agents_task(plan: Plan, job: ReturnsJob, agents: int) -> Task:
    name = plan.table.ends.terminated
    terminations = numbers_of(None if name is None else plan.layout.leaves[name,])
    return new_task(sum_agent_returns, AgentReturnsJob(returns=job, agents=agents, terminations=terminations))
