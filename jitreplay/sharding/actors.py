"""The learner's side of the shards: their actors, what each last reported, and the updates that wait for a call."""

import contextlib
import logging
import math
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jitreplay.delivery.tags import RESTORES, SHARD, SOURCE
from jitreplay.delivery.varying import join_varying
from jitreplay.engine.pacing import RateLimit, writers_lead
from jitreplay.fields.layout import Layout, Leaf
from jitreplay.fields.ragged import new_ragged
from jitreplay.fields.specs import Text
from jitreplay.sharding import cluster
from jitreplay.sharding.cluster import CallFailure
from jitreplay.sharding.shard import LearnerNews, Shard, ShardReport, ShardRows
from jitreplay.sharding.spec import MAX_SHARDS, Spec
from jitreplay.utils import nests
from jitreplay.utils.arrays import Floats, Ids, Mask
from jitreplay.utils.priorities import check_errors, to_update_arrays

_log = logging.getLogger("jitreplay")

_MOST_WAITING = 2**16  # updated rows
_NAME_WAIT = 30  # seconds for Ray to free a dead actor's name


class PendingCalls(NamedTuple):
    """One call in flight to each shard that may be alive."""

    serial: int
    calls: dict[int, Any]


class ShardActors:
    """Its buffer calls it from one thread at a time.

    Attributes:
        lost: The shards whose latest call failed, with Ray's reason. Those known to be dead have no actor either.
        sampled: The rows that were handed out.
        stale: The updates that were skipped here, for lost or restored shards.
    """

    def __init__(self, spec: Spec, views: Any, options: dict[str, Any], restores: list[int]) -> None:
        self.spec, self.views, self._options = spec, views, options
        self.address = cluster.new_address()
        self.restores = restores
        self.actors: dict[int, Any] = {}
        self.reports: dict[int, ShardReport] = {}
        self.lost: dict[int, str] = {}
        self.sampled = self.stale = 0
        self._prepaid = 0  # the steps that a rate limit counts beside those that the shards report
        self._serial = self._heard = 0
        self._waiting: list[tuple[Ids, Floats]] = []
        self._waiting_rows = 0
        self._envs = np.ones(MAX_SHARDS, np.int64)
        self._envs[: spec.num_shards] = [spec.envs_on(shard) for shard in range(spec.num_shards)]
        self._ends = np.zeros((MAX_SHARDS, spec.envs_on(0)), np.int64)
        self._tags = np.full(MAX_SHARDS, -1)

    def tag(self, shard: int) -> int:
        return SHARD.bits_for(shard) | RESTORES.bits_for(self.restores[shard])

    def start(self, sources: Mapping[int, tuple[int | None, Path | None]]) -> None:
        """Start these shards, each with a seed and perhaps from a checkpoint: all of them, or none."""
        started: dict[int, Any] = {}
        try:
            for shard, (seed, path) in sources.items():
                self._remove(shard)
                arguments = self.spec, shard, self.views, seed, path
                started[shard] = cluster.start(Shard, self.address, shard, self._options, *arguments)
            reports = {shard: cluster.answer(cluster.call(actor, "check")) for shard, actor in started.items()}
            for shard, report in reports.items():
                if isinstance(report, CallFailure):
                    raise RuntimeError(
                        f"shard {shard} died as it started. Is jitreplay installed on each node? "
                        f"Ray says: {report.reason}"
                    )
        except BaseException:
            for actor in started.values():
                cluster.stop(actor)
            raise
        for shard, report in reports.items():
            if shard in self.reports:
                self.restores[shard] += 1
                self._prepaid += self.reports[shard].added - report.added
            self._tags[shard] = self.tag(shard)
            self._note(shard, report)
        self.actors |= started
        self._heard = self._serial

    def _remove(self, shard: int) -> None:
        if shard in self.actors:
            cluster.stop(self.actors.pop(shard))
        deadline = time.monotonic() + _NAME_WAIT
        while cluster.find(self.address, shard) is not None and time.monotonic() < deadline:
            time.sleep(0.05)

    def close(self) -> None:
        for shard in list(self.actors):
            with contextlib.suppress(RuntimeError):  # Ray has shut down, and the shards with it
                self._remove(shard)

    def _note(self, shard: int, report: ShardReport) -> None:
        self.reports[shard] = report
        self._ends[shard, : len(report.ends)] = report.ends
        self.lost.pop(shard, None)

    def _fail(self, shard: int, failure: CallFailure) -> None:
        if shard not in self.lost:
            _log.warning(
                "shard %d is lost. The others go on, and restore() brings it back. Ray says: %s", shard, failure.reason
            )
        self.lost.setdefault(shard, failure.reason)
        if failure.is_dead:
            self.actors.pop(shard, None)

    def why_lost(self, shard: int) -> str:
        return f"Of shard {shard}, Ray says: {self.lost[shard]}"

    @property
    def living(self) -> dict[int, ShardReport]:
        return {shard: report for shard, report in self.reports.items() if shard not in self.lost}

    def lead(self, limit: RateLimit) -> float:
        """The writers' lead, as of the last reports."""
        return writers_lead(limit, self._added(), self.sampled)

    def mark_paid(self) -> None:
        """Count the steps added so far as paid for."""
        limit = self.spec.rate_limit
        if limit is not None and (self.sampled or self._added() > limit.min_size):
            self._prepaid += limit.min_size + math.ceil(self.sampled / limit.samples_per_insert) - self._added()

    def _added(self) -> int:
        return self._prepaid + sum(report.added for report in self.reports.values())

    def send(self, counts: Ids | None = None) -> PendingCalls:
        """Send each shard the waiting updates and the news of the others, and ask for its column of `counts`."""
        ids, errors = np.zeros(0, np.int64), np.zeros(0)
        if self._waiting:
            ids, errors = map(np.concatenate, zip(*self._waiting, strict=True))
        self._waiting, self._waiting_rows = [], 0
        room, limit = math.inf, self.spec.rate_limit
        if limit is not None:
            room = limit.min_size + (self.sampled + limit.tolerance) / limit.samples_per_insert - self._added()
        own = SHARD.strip(ids)
        tags, calls, living = ids - own, {}, self.living
        self.stale += int(np.count_nonzero(ids >= 0))
        for shard, actor in self.actors.items():
            rows = np.flatnonzero(tags == self.tag(shard))
            self.stale -= len(rows)
            largest = max((report.largest for other, report in living.items() if other != shard), default=0.0)
            news = LearnerNews(own[rows], errors[rows], largest, self.reports[shard].added + room)
            calls[shard] = cluster.call(actor, "visit", news, None if counts is None else counts[:, shard].copy())
        self._serial += 1
        return PendingCalls(self._serial, calls)

    def receive(self, visit: PendingCalls) -> dict[int, tuple[ShardReport, ShardRows | None]]:
        """The answers of the shards that gave one. Reports that are older than those at hand aren't noted."""
        answers = {shard: cluster.answer(pending) for shard, pending in visit.calls.items()}
        if visit.serial > self._heard:
            self._heard = visit.serial
            for shard, answer in answers.items():
                if isinstance(answer, CallFailure):
                    self._fail(shard, answer)
                else:
                    self._note(shard, answer[0])
        return {shard: answer for shard, answer in answers.items() if not isinstance(answer, CallFailure)}

    def refresh(self) -> None:
        self.receive(self.send())

    def ask(self, method: str, arguments: Mapping[int, tuple[Any, ...]]) -> dict[int, Any]:
        """Call these shards, each with its own arguments. Returns the answers of those that gave one."""
        calls = {
            shard: cluster.call(self.actors[shard], method, *arguments[shard])
            for shard in sorted(arguments.keys() & self.actors.keys())
        }
        answers = {}
        for shard, pending in calls.items():
            answer = cluster.answer(pending)
            if isinstance(answer, CallFailure):
                self._fail(shard, answer)
            else:
                answers[shard] = answer
        return answers

    def get(self, ids: Ids) -> dict[str, Any]:
        """The fields of the steps with these ids, of any shape."""
        flat = ids.ravel()
        gone = flat[~self._check_issued(flat)]
        if len(gone):
            raise ValueError(
                "the id -1 is no step" if gone[0] < 0 else f"the step with id {gone[0]} has left the buffer"
            )
        shards = _shards_of(flat)
        rows = {shard: np.flatnonzero(shards == shard) for shard in np.unique(shards).tolist()}
        answers = self.ask("get", {shard: (flat[its_rows],) for shard, its_rows in rows.items()})
        lost = sorted(rows.keys() - answers.keys())
        if lost:
            step = flat[rows[lost[0]][0]]
            raise RuntimeError(
                f"the step with id {step} is on shard {lost[0]}, which is lost. {self.why_lost(lost[0])}"
            )
        columns = (
            _join_leaf(leaf, {shard: answers[shard][path] for shard in rows}, rows, ids.shape)
            for path, leaf in Layout(self.spec.fields).leaves.items()
        )
        return nests.fill(self.spec.fields, columns)

    def update(self, ids: Any, errors: Any) -> None:
        """Refuse whatever a shard would, and keep a copy of the rest for the next call."""
        ids, errors = to_update_arrays(ids, errors)
        check_errors(errors, self.spec.largest_priority)
        self._check_issued(ids)
        self._waiting.append((ids, errors))
        self._waiting_rows += len(ids) + 16
        if self._waiting_rows > _MOST_WAITING:
            self.refresh()

    def _check_issued(self, ids: Ids) -> Mask:
        """Refuse ids that no batch can have held. Returns which are of their shard since its last restore."""
        shards, own = _shards_of(ids), SHARD.strip(ids)
        is_current = ids - own == self._tags[shards]
        is_issued = is_current & (own < self._ends[shards, own % self._envs[shards]])
        if not is_issued.all():
            unknown = ids[~is_issued & (is_current | ~self._is_earlier(ids, shards))]
            if len(unknown):
                raise ValueError(f"this buffer never issued the id {unknown[0]}. Ids come from batch.ids.")
        return is_issued

    def _is_earlier(self, ids: Ids, shards: Ids) -> Mask:
        """Whether each id is -1, or may be from before its shard was restored."""
        restores = np.array(self.restores + [0] * (MAX_SHARDS - len(self.restores)))[shards]
        return (ids == -1) | ((SOURCE.read(ids) == 0) & (RESTORES.read(ids) < restores))


def _join_leaf(leaf: Leaf, parts: dict[int, Any], rows: dict[int, Ids], shape: tuple[int, ...]) -> Any:
    """One leaf's values from each shard, put back at the `rows` where their ids stood."""
    if leaf.ragged is not None:
        order = np.concatenate([np.zeros(0, np.int64), *rows.values()]).argsort().reshape(shape)
        return join_varying(list(parts.values()) or [_no_rows(leaf)], order)
    column = np.empty((math.prod(shape), *leaf.field.shape), leaf.field.dtype)
    for shard, values in parts.items():
        column[rows[shard]] = values
    return column.reshape(shape + leaf.field.shape)


def _no_rows(leaf: Leaf) -> Any:
    if isinstance(leaf.ragged, Text):
        return []
    return new_ragged(np.zeros((0, *leaf.entry.shape), leaf.entry.dtype), np.zeros((0, *leaf.field.shape), np.int64))


def _shards_of(ids: Ids) -> Ids:
    return SHARD.read(ids) & (MAX_SHARDS - 1)
