"""One shard: an ordinary buffer, the writers that hold its rings, and what it knows of the other shards."""

import math
import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jitreplay.buffer.calls import reader_of
from jitreplay.buffer.replay import ReplayBuffer, load
from jitreplay.delivery.tags import SHARD
from jitreplay.delivery.varying import is_varying, reshape_rows, select_varying
from jitreplay.fields.layout import Layout
from jitreplay.samplers import Prioritized
from jitreplay.sharding import cluster
from jitreplay.sharding.blocks import StepBlock, values_of
from jitreplay.sharding.spec import LEASE, Spec
from jitreplay.table.ring import steps_added
from jitreplay.utils import nests
from jitreplay.utils.arrays import Floats, Ids


class WriterId(NamedTuple):
    """Names one writer."""

    machine: str
    process: int
    token: str


@dataclass
class _WriterLease:
    heard: float
    block: int  # the number of its last block that arrived


class LearnerNews(NamedTuple):
    """What the learner sends with each call."""

    ids: Ids
    errors: Floats
    largest: float  # mass, on the other shards
    allowance: float  # the steps that this shard may have been given in all, under a rate limit


class ShardReport(NamedTuple):
    """What each answer to the learner says of the shard."""

    total: float  # mass
    largest: float
    smallest: float  # if weights are normalised by the buffer
    size: int
    added: int
    ends: Ids  # per env: its first id that wasn't issued
    writers: int | None  # those alive, or None if there never was one


class ShardRows(NamedTuple):
    """The shard's rows of several batches, one batch after another."""

    fields: dict[str, Any]
    ids: Ids
    masses: Floats  # empty without priorities


class Shard:
    """Runs as a Ray actor, one call at a time. It starts from the checkpoint at `path`, if there is one."""

    def __init__(self, spec: Spec, number: int, views: Any, seed: int | None, path: Path | None) -> None:
        self._spec, self._layout = spec, Layout(spec.fields)
        self._writer_ids: dict[int, WriterId] = {}
        self._leases: dict[WriterId, _WriterLease] = {}
        self._had_writer = False
        self._largest_elsewhere = 0.0
        limit = spec.rate_limit
        self._allowance = math.inf if limit is None else limit.min_size + limit.tolerance / limit.samples_per_insert
        self._fault: Exception | None = None
        options = {"sampler": spec.sampler, "views": views, "ends": spec.ends, "output": "numpy", "seed": seed}
        options |= {"capacity": spec.capacity_of(number), "num_envs": spec.envs_on(number), "fields": spec.fields}
        try:
            if path is None:
                self._buffer = ReplayBuffer(**options)
                reader_of(self._buffer).accept(self._layout)
            else:
                self._buffer = load(path, open_episodes="cut", progress=False, **options)
        except Exception as error:  # Ray would report only that the actor died
            self._fault = error

    def check(self) -> ShardReport:
        if self._fault is not None:
            raise self._fault
        return self._report()

    def _report(self) -> ShardReport:
        reader = reader_of(self._buffer)
        reader.catch_up()
        total, largest, smallest = reader.state.totals()
        writers = sum(time.monotonic() - lease.heard < LEASE for lease in self._leases.values())
        ends = reader.snapshot.cursors.ends.copy()
        return ShardReport(
            total, largest, smallest, len(reader.snapshot), self._added(), ends, writers if self._had_writer else None
        )

    def _added(self) -> int:
        return steps_added(reader_of(self._buffer).table.ring)

    # The learner's calls.

    def visit(self, news: LearnerNews, counts: Ids | None = None) -> tuple[ShardReport, ShardRows | None]:
        """Take the news, and draw so many rows for each of several batches, if they can be drawn."""
        self._largest_elsewhere, self._allowance = news.largest, news.allowance
        if len(news.ids):
            self._buffer.update_priorities(news.ids, news.errors)
        report = self._report()
        if counts is None:
            return report, None
        width = int(counts.max())
        if not width or not report.total or (self._spec.sampler.distinct and width > report.total):
            return report, None
        if not (self._spec.stratified or self._spec.sampler.distinct):
            width += -width % (1 << max(width.bit_length() - 4, 0))  # few shapes, so that their memory is reused
        batch = self._buffer.sample((len(counts), width))
        # Rows come in random order, so the first of them are a fair draw too.
        wanted = np.flatnonzero(np.arange(width) < counts[:, None])

        def trim(leaf: Any) -> Any:
            flat = reshape_rows(leaf, 2, (len(counts) * width,))
            if is_varying(flat):
                return select_varying(flat, wanted)
            return flat[: len(wanted)] if wanted[-1] < len(wanted) else flat.take(wanted, axis=0)

        ids = trim(batch.ids)
        masses = self._buffer.masses(ids) if self._spec.sampler.prioritized else np.zeros(0)
        return report, ShardRows(nests.map_leaves(trim, dict(batch)), ids, masses)

    def get(self, ids: Ids) -> dict[nests.Path, Any]:
        """The leaves of these steps. The ids keep their tags, so that an error names one that the user knows."""
        reader, own = reader_of(self._buffer), SHARD.strip(ids)
        reader.catch_up()
        gone = ids[~reader.snapshot.holds(own)]
        if len(gone):
            raise ValueError(f"the step with id {gone[0]} has left the buffer")
        return dict(nests.leaves(dict(self._buffer.get(own))))

    def stats(self) -> dict[str, Any]:
        return self._buffer.stats() | {"node": cluster.this_node(), "pid": os.getpid()}

    def save(self, path: Path) -> None:
        self._buffer.save(path, progress=False)

    # The writers' calls.

    def claim(self, writer: WriterId, envs: list[int], dead: list[WriterId]) -> dict[WriterId, float]:
        """Give a writer these rings, or else return who holds them, and for how many seconds each has been silent."""
        now, others = time.monotonic(), {self._writer_ids.get(env, writer) for env in envs} - {writer}
        silent = {other: now - self._leases[other].heard for other in others}
        living = {other: seconds for other, seconds in silent.items() if seconds < LEASE and other not in dead}
        if living:
            return living
        for other in others:
            self.release(other)
        self._writer_ids |= dict.fromkeys(envs, writer)
        self._leases[writer] = _WriterLease(now, -1)  # no block follows this one, so the first cuts too
        self._had_writer = True
        self._buffer.end_episode(envs)
        return {}

    def release(self, writer: WriterId) -> None:
        self._leases.pop(writer, None)
        self._writer_ids = {env: writer_id for env, writer_id in self._writer_ids.items() if writer_id != writer}

    def add(self, writer: WriterId, number: int, block: StepBlock) -> float | cluster.CallFailure | None:
        """Returns how many more steps the rate limit allows, or None if another writer has taken the rings."""
        if self._fault is not None:
            return cluster.CallFailure(False, str(self._fault))
        if writer not in self._leases and self.claim(writer, block.envs, []):
            return None
        lease = self._leases[writer]
        if number != lease.block + 1:
            self._buffer.end_episode(block.envs)
        values, priorities = values_of(self._layout, block), self._priorities(block.priorities)
        for env, steps, is_cut in block.runs():
            if steps.start < steps.stop:
                columns = nests.fill(self._spec.fields, (column[steps] for column in values))
                self._buffer.extend(columns, envs=env, priority=None if priorities is None else priorities[steps])
            if is_cut:
                self._buffer.end_episode(env)
        lease.heard, lease.block = time.monotonic(), number
        return self._allowance - self._added()

    def _priorities(self, given: Floats) -> Floats | None:
        """Steps that have no priority get that of the largest mass on any shard."""
        sampler = self._spec.sampler
        if not isinstance(sampler, Prioritized):
            return None
        missing = np.isnan(given)
        if not missing.any():
            return given
        mass = max(self._report().largest, self._largest_elsewhere) or 1.0
        with np.errstate(over="ignore"):
            first = np.float64(mass) ** (1 / sampler.alpha) - sampler.eps if sampler.alpha else 1.0
        return np.where(missing, np.clip(first, 0, self._spec.largest_priority), given)
