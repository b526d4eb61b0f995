"""N-step returns."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from jitreplay.fields.layout import Layout, Leaf
from jitreplay.fields.specs import Ends, is_flag
from jitreplay.kernels.returns import Numbers, ReturnsJob, sum_returns
from jitreplay.table.plan import Block, Plan
from jitreplay.table.snapshot import Snapshot
from jitreplay.utils import nests
from jitreplay.utils.arrays import Ids
from jitreplay.utils.checks import check_float, check_int, set_frozen
from jitreplay.views.base import View, ViewState, require_real

_NONE = np.zeros(0, np.uint8)
_NO_REWARDS = np.zeros(0)


@dataclass(frozen=True)
class NStep(View):
    """`reward` becomes the discounted sum over k ≤ n steps, ending early at an episode's end or the newest step.

    The `next_*` fields and the flags come from the last of those steps. `batch.discount` is `gamma ** k`, or 0 if
    that step terminated. A stored `discount` field multiplies gamma step by step.
    """

    n: int
    gamma: float

    stage: ClassVar[int] = 2

    def __post_init__(self) -> None:
        set_frozen(self, n=check_int("n", self.n), gamma=check_float("gamma", self.gamma, 0, 1))

    @property
    def horizon(self) -> int:
        return self.n

    def rewrites(self, layout: Layout, ends: Ends) -> set[str]:
        for path, spec in list(nests.leaves(layout.nest.get("reward"), ("reward",))) or [(("reward",), None)]:
            if require_real("NStep", nests.dotted(path), spec).nbytes == 0:
                raise ValueError(f"NStep needs rewards, but {nests.label(path)} is empty")
        if "discount" in layout.nest and not is_flag(layout.nest["discount"]):
            raise ValueError(f"NStep needs field 'discount' to be one number a step, not {layout.nest['discount']}")
        return {"reward", "discount", *_from_the_last_step(layout, ends)}

    def start(self, snapshot: Snapshot, rng: Ids) -> ViewState:
        return _NStepState(self)


def _from_the_last_step(layout: Layout, ends: Ends) -> list[str]:
    return [name for name in layout.nest if name.startswith("next_") or name in (ends.terminated, ends.truncated)]


def _numbers(leaf: Leaf | None) -> Numbers:
    if leaf is None:
        return Numbers(offset=0, count=0, size=0, signed=False, mantissa=0, scale=0.0)
    dtype = leaf.field.dtype
    return Numbers(
        offset=leaf.offset,
        count=math.prod(leaf.field.shape),
        size=dtype.itemsize,
        signed=dtype.kind == "i",
        mantissa=np.finfo(dtype).nmant if dtype.kind == "f" else 0,
        scale=2.0 ** (1024 - np.finfo(dtype).maxexp) if dtype.kind == "f" else 0.0,
    )


def _dtype(*leaves: Leaf | None) -> Any:
    return np.float64 if any(leaf and leaf.field.dtype == np.float64 for leaf in leaves) else np.float32


class _NStepState(ViewState):
    def __init__(self, config: NStep) -> None:
        self._gamma = config.gamma

    def edit(self, plan: Plan) -> None:
        leaves, shape = plan.layout.leaves, plan.positions.shape
        rewards = [leaf for path, leaf in leaves.items() if path[0] == "reward"]
        stored = leaves.get(("discount",))
        if plan.horizon > 1:
            plan.lasts = plan.part(shape, np.int64)
            plan.read_from(plan.lasts, _from_the_last_step(plan.layout, plan.table.ends))
        discount = plan.compute(("discount",), shape + (stored.field.shape if stored else ()), _dtype(stored, *rewards))
        jobs = [
            ReturnsJob(
                rows=plan.table.rows,
                cursors=plan.snapshot.cursors,
                n=plan.horizon,
                gamma=self._gamma,
                rewards=_numbers(leaf),
                discounts=_numbers(stored),
                sums_at=plan.compute(leaf.path, shape + leaf.field.shape, _dtype(leaf)).offset,
                wide_sums=_dtype(leaf) is np.float64,
                discounts_at=discount.offset,
                wide_discounts=discount.dtype == np.float64,
            )
            for leaf in rewards
        ]
        first, last, swaps = plan.positions.number, plan.lasts.number, plan.swaps

        def step(block: Block) -> int:
            flat, swapped, new_rewards, new_ends = block.flat, _NONE, _NO_REWARDS, _NONE
            if swaps is not None:
                swapped, new_rewards = flat[swaps.swapped.number].view(np.uint8), flat[swaps.rewards.number]
                new_ends = _NONE if swaps.ends is None else flat[swaps.ends.number].view(np.uint8)
            for job in jobs:
                sum_returns(job, block.address, flat[first], flat[last], swapped, new_rewards, new_ends)
            return 0

        plan.steps.append(step)
