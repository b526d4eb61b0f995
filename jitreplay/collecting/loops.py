"""A worker's loop over policy, env and add, for a single env and for a vector env."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from time import perf_counter as clock
from typing import Any

import numpy as np

from jitreplay.adapters.recording import record
from jitreplay.adapters.transitions import adder, check_extra, copiers, is_dense, transition
from jitreplay.collecting.delivery import is_remote
from jitreplay.collecting.monitor import WorkerReport
from jitreplay.collecting.policy import Worker, copy_policy, load_weights, split_result, version_in_use, wrap_policy
from jitreplay.collecting.stats import BLOCKED, STOP, VERSION, SharedWorkerStats, WorkerStats, steps_word
from jitreplay.delivery.varying import nbytes_of
from jitreplay.engine.pacing import RateLimitError
from jitreplay.fields.ragged import RaggedArray
from jitreplay.fields.spaces import env_count, spaces_of
from jitreplay.fields.specs import Ends
from jitreplay.utils import nests
from jitreplay.utils.arrays import to_array

_REPORT_EVERY = 0.1  # seconds
_NUMBER_TYPES = frozenset({int, float, np.int64, np.int32})
_CLASH = "the policy can't return an extra field named {!r}"


@dataclass(frozen=True)
class Job:
    """The user's code. It is pickled as one, so a transform that is a method of the policy stays one."""

    make_env: Callable[[], Any]
    policy: Any
    transform: Callable[[Any], Any] | None
    ends: Ends


@dataclass(frozen=True)
class Quota:
    """A worker's part of the limits: its steps since the start, and the episodes left for each of its envs."""

    steps: float
    episodes: list[float]


class NullWriter:
    """The writer of an evaluation."""

    def add(self, *_: object, **__: object) -> None:
        pass

    end_episode = close = add


def _size_of(path: nests.Path, value: Any) -> int:
    if isinstance(value, str | RaggedArray):
        return nbytes_of(value)
    if isinstance(value, list) and value and not np.isscalar(value[0]):  # its items may differ in length
        return sum(_size_of(path, leaf) for item in value for _, leaf in nests.leaves(item))
    return to_array(nests.label(path), value).nbytes


class Loop:
    """It stands before the writer, as the buffer of `record` or `adder`, to time and count what they add.

    In a process of its own, it waits out a rate limit's timeouts, and owns its policy.
    """

    def __init__(
        self, job: Job, worker: Worker, writer: Any, quota: Quota, stats: WorkerStats, send_report: Callable[..., None]
    ) -> None:
        self.num_envs, self.ends, self.end_episode = env_count(worker.env), job.ends, writer.end_episode
        self._job, self._worker, self._writer, self._stats = job, worker, writer, stats
        self._is_process = self._owns_policy = isinstance(stats, SharedWorkerStats)
        self._act, self._space = wrap_policy(job.policy), worker.env.action_space
        self._word, self._max_steps = steps_word(worker.id), quota.steps
        self._episodes_left = np.array(quota.episodes, float)
        self._counts_episodes = bool(np.isfinite(self._episodes_left).all())
        self._space.seed(int(worker.rng.integers(2**31)))
        self._report, self._send_report = WorkerReport(), send_report
        self._steps_before_weights = 0
        self._load_weights()
        self._begin(None if job.transform is None else self._transform)

    def _begin(self, transform: Any) -> None:
        raise NotImplementedError

    def _take_steps(self, goal: float, due: float) -> int:
        """Step until the goal, the time, new weights or a stop, and at least once. Returns the count of the last."""
        raise NotImplementedError

    @property
    def done(self) -> bool:
        words = self._stats.words
        return bool(words[STOP] or words[self._word] >= self._max_steps or not self._episodes_left.any())

    def run(self, steps: float = math.inf, deadline: float = math.inf) -> None:
        words, worker = self._stats.words, self._worker
        goal, began = min(self._max_steps, words[self._word] + steps), clock()
        try:
            while not self.done and words[self._word] < goal and clock() < deadline:
                if words[VERSION] > worker.version:
                    self._load_weights()
                before = words[self._word]
                try:
                    last = self._take_steps(goal, min(began + _REPORT_EVERY, deadline))
                finally:
                    self._report.steps += words[self._word] - before
                self._report.lag += last * max(words[VERSION] - version_in_use(self._worker), 0)
                # Under a limit in episodes, a replacement goes on from those that were reported.
                if clock() >= began + _REPORT_EVERY or (self._counts_episodes and self._report.episodes):
                    began = self._flush_report(began)
        finally:
            self._flush_report(began)

    def _flush_report(self, began: float) -> float:
        report, self._report, now = self._report, WorkerReport(), clock()
        report.seconds, report.version = now - began, version_in_use(self._worker)
        has_stepped = self._stats.words[self._word] > self._steps_before_weights
        report.ignores_weights = has_stepped and report.version < self._worker.version
        self._send_report(report)
        return now

    def _load_weights(self) -> None:
        if (message := self._stats.read("weights")) is not None:
            if not self._owns_policy:
                policy, transform = copy_policy(self._job.policy, self._job.transform)
                self._job, self._act = replace(self._job, policy=policy, transform=transform), wrap_policy(policy)
                self._owns_policy = True
            if not self._worker.version:
                self._steps_before_weights = self._stats.words[self._word]
            load_weights(message, self._worker, self._job.policy)

    def _transform(self, step: Any) -> Any:
        start = clock()
        result = self._job.transform(step)  # type: ignore[misc]
        self._report.policy_time += clock() - start
        return result

    def add(self, values: dict[str, Any], **options: Any) -> None:
        report = self._report
        if not report.step_bytes:
            sizes = (_size_of(path, value) for path, value in nests.leaves(values))
            report.step_bytes = sum(sizes) / (self.num_envs or 1)
        start = clock()
        try:
            while True:
                try:
                    return self._writer.add(values, **{k: v for k, v in options.items() if v is not None})
                except RateLimitError as error:
                    if not self._waits_out(error):
                        raise
                time.sleep(1e-3)
        finally:
            report.buffer_time += clock() - start

    def _waits_out(self, error: RateLimitError) -> bool:
        """With the readers gone, the parent may yet sample, unless it waits for this worker or has lost its shards."""
        return self._is_process and not (error.peer_gone and (self._stats.words[BLOCKED] or is_remote(self._writer)))

    def _count_episode(self, env: int, total: float, length: int) -> None:
        self._episodes_left[env] -= 1
        self._report.episodes.append((env, float(total), int(length)))


class SingleLoop(Loop):
    """It does without `record`'s wrapper, which costs as much as a light env's step."""

    def _begin(self, transform: Any) -> None:
        self._add = adder(self, transform)
        self._copy_obs, self._copy_action = copiers(self._worker.env)
        self._is_dense = is_dense(spaces_of(self._worker.env)[0])  # so the env's observations can be added as they are
        self._is_plain = transform is None and self.ends == Ends() and self._is_dense
        self._state = self._worker.env.reset(seed=self._worker.seed)[0], 0.0, 0
        self.end_episode()

    def _take_steps(self, goal: float, due: float) -> int:
        env, version, report = self._worker.env, self._worker.version, self._report
        act, step, add, is_plain = self._act, env.step, self._writer.add, self._is_plain
        words, word, array = self._stats.words, self._word, np.ndarray
        (env_obs, total, length), count, now = self._state, words[word], clock()
        in_policy = in_env = in_buffer = 0.0
        try:
            while True:
                obs = env_obs.copy() if type(env_obs) is array else self._copy_obs(env_obs)  # either may write over it
                action = taken = act(env_obs)
                extra = None
                if type(action) not in _NUMBER_TYPES:
                    action, extra = split_result(action, self._space)
                    taken = action.copy() if type(action) is array else self._taken(action)
                acted = clock()
                in_policy += acted - now
                env_obs, reward, terminated, truncated, info = step(action)
                stepped = clock()
                in_env += stepped - acted
                is_direct = is_plain and report.step_bytes and not extra
                if is_direct:
                    try:
                        values = {
                            "obs": obs,
                            "action": taken,
                            "reward": reward,
                            "next_obs": env_obs,
                            "terminated": terminated,
                            "truncated": truncated,
                        }
                        add(values)
                    except RateLimitError as error:
                        if not self._waits_out(error):
                            raise
                        is_direct = False
                    now = clock()
                    in_buffer += now - stepped
                if not is_direct:
                    extra = extra or {}
                    check_extra(extra, self.ends, _CLASH)
                    next_obs = env_obs if self._is_dense else self._copy_obs(env_obs)
                    self._add(transition(obs, taken, reward, next_obs, extra), terminated, truncated, info)
                    now = clock()
                words[word] = count = count + 1
                total += float(reward)
                length += 1
                if terminated or truncated:
                    self._count_episode(0, total, length)
                    if not is_plain:  # the flags may not be kept
                        self.end_episode()
                    stepped, env_obs, total, length = clock(), env.reset()[0], 0.0, 0
                    now = clock()
                    in_env += now - stepped
                    if self._counts_episodes:
                        return 1
                if count >= goal or now >= due or words[VERSION] > version or words[STOP]:
                    return 1
        finally:
            self._state = env_obs, total, length
            report.policy_time += in_policy
            report.env_time += in_env
            report.buffer_time += in_buffer

    def _taken(self, action: Any) -> Any:
        return action if type(action) in _NUMBER_TYPES else self._copy_action(action)


class VectorLoop(Loop):
    """An env that has had its episodes goes on stepping with the rest, but nothing more of it is stored or counted."""

    _kept: Any  # the envs whose latest step was stored, if any was

    def _begin(self, transform: Any) -> None:
        self._env = record(self._worker.env, self, transform)
        self._totals, self._lengths = np.zeros(len(self._episodes_left)), np.zeros(len(self._episodes_left), np.int64)
        self._obs = self._env.reset(seed=self._worker.seed)[0]

    def add(self, values: dict[str, Any], where: Any = None, **options: Any) -> None:
        words = self._stats.words
        kept = self._episodes_left > 0 if where is None else where & (self._episodes_left > 0)
        count, room = int(np.count_nonzero(kept)), self._max_steps - words[self._word]
        if count > room:
            count = int(room)
            kept[np.flatnonzero(kept)[count:]] = False
        if count:
            super().add(values, where=None if count == len(kept) else kept, **options)
            words[self._word] += count
            self._kept = kept

    def _take_steps(self, goal: float, due: float) -> int:
        report, start = self._report, clock()
        action, extra = split_result(self._act(self._obs), self._space)
        check_extra(extra, self.ends, _CLASH)
        self._kept = None
        acted, elsewhere = clock(), report.policy_time + report.buffer_time
        self._obs, reward, terminated, truncated, _ = self._env.step(action, **extra)
        ended = np.logical_or(to_array("terminated", terminated), to_array("truncated", truncated))
        if not self._env.resets_itself and ended.any():
            self._obs = self._env.reset(options={"reset_mask": ended.copy()})[0]
        report.env_time += clock() - acted - (report.policy_time + report.buffer_time - elsewhere)
        report.policy_time += acted - start
        if (kept := self._kept) is None:
            return 0
        np.add(self._totals, to_array("reward", reward), out=self._totals, where=kept)
        self._lengths += kept
        for env in np.flatnonzero(ended & kept).tolist():
            self._count_episode(env, self._totals[env], self._lengths[env])
            self._totals[env] = self._lengths[env] = 0
        return int(np.count_nonzero(kept))


def loop_class(env: Any) -> type[Loop]:
    return SingleLoop if env_count(env) is None else VectorLoop
