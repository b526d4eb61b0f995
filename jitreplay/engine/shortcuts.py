"""Put a reader's parts together for the kernels that do a whole call each.

A public call tries its shortcut first. If that declines, the reader's own method runs, which binds the shortcut for
next time wherever the sampler, the views and the delivery need no Python.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from jitreplay.delivery import BlockPool, BlockPools
from jitreplay.delivery.pool import rounded_up
from jitreplay.engine.coverage import Coverage
from jitreplay.fields.intake import forms_of, int64s, notice_torch
from jitreplay.kernels import editing, reading
from jitreplay.kernels.compiler.decorators import bind
from jitreplay.kernels.interpreter import INTERPRETER
from jitreplay.kernels.priorities import Update
from jitreplay.kernels.reading import BatchJob, DrawJob, Followers, GetJob, SampleJob, UpdateJob
from jitreplay.kernels.rows import Fill
from jitreplay.kernels.warming import lines_of
from jitreplay.samplers.base import SamplerTasks
from jitreplay.table.table import Table
from jitreplay.utils.arrays import Ids

Shortcut = Callable[..., Any]

_STAGED_IDS = 2**15  # bytes


def decline(*_: object) -> None:
    """The shortcut of a call that has none."""


class Binder:
    """It lasts as long as the reader's views and its sampler's tasks do."""

    def __init__(self, followers: Followers, sampler: SamplerTasks, coverage: Coverage | None) -> None:
        self._followers, self._sampler, self._coverage = followers, sampler, coverage
        self._draws: dict[BlockPool, DrawJob] = {}
        self._gets: dict[BlockPool, BatchJob] = {}
        self._get_pools = BlockPools()
        notice_torch()

    def has_bound(self, pools: BlockPools) -> bool:
        return list(self._draws) == list(pools.values())

    def bind_sample(self, pools: BlockPools, sampled: Ids) -> Shortcut:
        draws = {pool: self._draws.get(pool) or self.draw_job(pool) for pool in pools.values()}
        job = self.sample_job(tuple(draws.values()), sampled)
        self._draws = draws
        return bind(reading.sample, job)

    def sample_job(self, draws: tuple[DrawJob, ...], sampled: Ids) -> SampleJob:
        return SampleJob(
            lines=lines_of(self._followers, *draws, self._sampler.weigh, sampled),
            python=INTERPRETER,
            followers=self._followers,
            draws=draws,
            weigh=self._sampler.weigh,
            sampled=sampled,
        )

    def draw_job(self, pool: BlockPool) -> DrawJob:
        plan = pool.plan
        counts: tuple[Fill, ...] = () if self._coverage is None else (self._coverage.counter(plan),)
        counts += tuple(plan.fill_of(task, plan.ids) for task in self._sampler.new_counts(plan.ids.offset))
        return DrawJob(batch=_batch_job(pool), draw=self._sampler.new_draw(plan.shape), counts=counts)

    def bind_get(self, shape: tuple[int, ...], new_pool: Callable[[tuple[int, ...]], BlockPool]) -> Shortcut:
        """The shortcut, with a free block for this shape. `new_pool` makes one without views."""
        pools = self._get_pools
        pools.take(pools.serving(shape) or new_pool(rounded_up(shape)))
        self._gets = {pool: self._gets.get(pool) or _batch_job(pool) for pool in self._get_pools.values()}
        job = GetJob(python=INTERPRETER, followers=self._followers, batches=tuple(self._gets.values()))
        return bind(reading.get, job)

    def bind_update(self, update: Update) -> Shortcut:
        return bind(reading.update_priorities, self.update_job(update))

    def update_job(self, update: Update) -> UpdateJob:
        return UpdateJob(
            lines=lines_of(INTERPRETER, self._followers, update, self._sampler.update),
            python=INTERPRETER,
            followers=self._followers,
            update=update,
            staging=np.empty(16 * len(update.slots), np.uint8),
            apply=self._sampler.update,
        )

    def bind_assign(self, table: Table, fixed: tuple[str | None, ...]) -> Shortcut:
        """`fixed` names the fields that can't be assigned, beside those that aren't in the rows."""
        assert table.layout is not None
        leaves = table.layout.leaves.values()
        job = editing.AssignJob(
            forms=forms_of(table.layout, 0),
            followers=self._followers,
            rows=table.rows,
            offsets=int64s(leaf.offset if leaf.is_in_row and leaf.path[0] not in fixed else -1 for leaf in leaves),
            is_watched=table.is_watched,
            stamps=table.stamps,
            group=table.stamp_group,
            device_reads=table.reads,
            staged_ids=np.empty(_STAGED_IDS, np.uint8),
        )
        return bind(editing.assign, job)


def _batch_job(pool: BlockPool) -> BatchJob:
    plan, fills = pool.plan, pool.plan.fills()
    assert fills is not None
    return BatchJob(
        first_axis=plan.shape[0],
        second_axis=plan.shape[1] if len(plan.shape) > 1 else 0,
        owners=pool.owners,
        ids_at=plan.ids.offset,
        masses_at=plan.masses.offset,
        weights_at=plan.weights.offset,
        fills=fills,
        form=plan.extra,
    )
