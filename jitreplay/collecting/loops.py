"""A worker's loop over policy, env and add, for a single env and for a vector env."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from time import perf_counter as clock
from typing import Any

import numpy as np

from jitreplay.adapters.recording import record
from jitreplay.adapters.transitions import adder, clashes, copied, copied_action, transition
from jitreplay.buffer.handles import BufferWriter
from jitreplay.collecting.delivery import is_remote
from jitreplay.collecting.monitor import WorkerReport
from jitreplay.collecting.policy import Worker, caller, copies, split, unpack
from jitreplay.collecting.stats import BLOCKED, STOP, VERSION, WorkerStats, steps_word
from jitreplay.engine.pacing import RateLimitError
from jitreplay.fields.spaces import env_count
from jitreplay.fields.specs import Ends
from jitreplay.utils import nests
from jitreplay.utils.arrays import to_array

_REPORT_EVERY = 0.1  # seconds
_NUMBERS = frozenset({int, float, np.int64, np.int32})


@dataclass(frozen=True)
class Job:
    """The user's code. It is pickled as one, so a transform that is a method of the policy stays one."""

    make_env: Callable[[], Any]
    policy: Any
    transform: Callable[[Any], Any] | None
    ends: Ends


@dataclass(frozen=True)
class Share:
    """A worker's part of the limits: its steps since the start, and the episodes left for each of its envs."""

    steps: float
    episodes: list[float]


class Nowhere:
    """The writer of an evaluation."""

    def add(self, *_: object, **__: object) -> None:
        pass

    end_episode = close = add


class Loop:
    """It stands before the writer, as the buffer of `record` or `adder`, to time and count what they add.

    Args:
        send: Takes each report.
        patient: Whether it has a process of its own. Then it waits out a rate limit's timeouts, and owns its policy.
    """

    def __init__(
        self,
        job: Job,
        worker: Worker,
        writer: Any,
        share: Share,
        board: WorkerStats,
        send: Callable[[WorkerReport], None],
        patient: bool,
    ) -> None:
        self.num_envs, self.ends, self.end_episode = env_count(worker.env), job.ends, writer.end_episode
        self._job, self._worker, self._writer, self._board = job, worker, writer, board
        self._send, self._patient, self._owns_policy = send, patient, patient
        self._act, self._space = caller(job.policy), worker.env.action_space
        self._word, self._quota, self._left = steps_word(worker.id), share.steps, np.array(share.episodes, float)
        self._counts_episodes = bool(np.isfinite(self._left).all())
        self._space.seed(int(worker.rng.integers(2**31)))
        self._report = WorkerReport()
        self._first = 0  # its count of steps when the first weights came
        self._load()
        self._begin(None if job.transform is None else self._transform)

    def _begin(self, transform: Any) -> None:
        raise NotImplementedError

    def _burst(self, goal: float, due: float) -> int:
        """Take at least one step, and return the count of the last. Stop at the goal, the time or news on the board."""
        raise NotImplementedError

    @property
    def done(self) -> bool:
        words = self._board.words
        return bool(words[STOP] or words[self._word] >= self._quota or not self._left.any())

    def run(self, steps: float = math.inf, deadline: float = math.inf) -> None:
        words, worker = self._board.words, self._worker
        goal, began = min(self._quota, words[self._word] + steps), clock()
        try:
            while not self.done and words[self._word] < goal and clock() < deadline:
                if words[VERSION] > worker.version:
                    self._load()
                before = words[self._word]
                try:
                    last = self._burst(goal, min(began + _REPORT_EVERY, deadline))
                finally:
                    self._report.steps += words[self._word] - before
                self._report.lag += last * max(words[VERSION] - self._version, 0)
                # Under a limit in episodes, a replacement goes on from those that were reported.
                if clock() >= began + _REPORT_EVERY or (self._counts_episodes and self._report.episodes):
                    began = self._flush(began)
        finally:
            self._flush(began)

    def _flush(self, began: float) -> float:
        report, self._report, now = self._report, WorkerReport(), clock()
        report.seconds, report.version = now - began, self._version
        report.ignores_weights = report.version < self._worker.version and self._board.words[self._word] > self._first
        self._send(report)
        return now

    @property
    def _version(self) -> int:
        """Weights that nothing has loaded or read don't count."""
        worker = self._worker
        return worker.version if worker._uses_weights or not worker._weights else 0

    def _load(self) -> None:
        if (note := self._board.read("weights")) is not None:
            if not self._owns_policy:
                policy, transform = copies(self._job.policy, self._job.transform)
                self._job, self._act = replace(self._job, policy=policy, transform=transform), caller(policy)
                self._owns_policy = True
            if not self._worker.version:
                self._first = self._board.words[self._word]
            unpack(note, self._worker, self._job.policy)

    def _transform(self, step: Any) -> Any:
        start = clock()
        result = self._job.transform(step)  # type: ignore[misc]
        self._report.policy_time += clock() - start
        return result

    def add(self, values: dict[str, Any], **options: Any) -> None:
        report = self._report
        if not report.step_bytes:
            sizes = (to_array(nests.label(path), value).nbytes for path, value in nests.leaves(values))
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
        return self._patient and not (error.peer_gone and (self._board.words[BLOCKED] or is_remote(self._writer)))

    def _check(self, extra: dict[str, Any]) -> None:
        for name in clashes(extra, self.ends):
            raise TypeError(f"the policy can't return an extra field named {name!r}. To change it, use transform=.")

    def _end(self, lane: int, total: float, length: int) -> None:
        self._left[lane] -= 1
        self._report.episodes.append((lane, float(total), int(length)))


def _bare_add(writer: Any) -> Callable[[dict[str, Any], None, None, None], None]:
    """A handle's `add`, past the frame that sorts its keywords, which costs a twentieth of a light env's step."""
    return writer._writer.add if type(writer) is BufferWriter else lambda values, *_: writer.add(values)


class SingleLoop(Loop):
    """It does without `record`'s wrapper, which costs as much as a light env's step."""

    def _begin(self, transform: Any) -> None:
        self._add = adder(self, transform)
        self._is_plain = transform is None and self.ends == Ends()
        self._state = self._worker.env.reset(seed=self._worker.seed)[0], 0.0, 0
        self.end_episode()

    def _burst(self, goal: float, due: float) -> int:
        env, version, report = self._worker.env, self._worker.version, self._report
        act, step, add, is_plain = self._act, env.step, _bare_add(self._writer), self._is_plain
        words, word, array = self._board.words, self._word, np.ndarray
        (seen, total, length), count, now = self._state, words[word], clock()
        in_policy = in_env = in_buffer = 0.0
        try:
            while True:
                obs = seen.copy() if type(seen) is array else copied(seen)  # the policy or the env may write over it
                action = taken = act(seen)
                extra = None
                if type(action) not in _NUMBERS:
                    action, extra = split(action, self._space)
                    taken = action.copy() if type(action) is array else self._keep(action)
                acted = clock()
                in_policy += acted - now
                seen, reward, terminated, truncated, info = step(action)
                stepped = clock()
                in_env += stepped - acted
                if is_direct := is_plain and report.step_bytes and not extra:
                    try:
                        values = {
                            "obs": obs,
                            "action": taken,
                            "reward": reward,
                            "next_obs": seen,
                            "terminated": terminated,
                            "truncated": truncated,
                        }
                        add(values, None, None, None)
                    except RateLimitError as error:
                        if not self._waits_out(error):
                            raise
                        is_direct = False
                    in_buffer += (now := clock()) - stepped
                if not is_direct:
                    self._check(extra := extra or {})
                    self._add(transition(obs, taken, reward, seen, extra), terminated, truncated, info)
                    now = clock()
                words[word] = count = count + 1
                total += float(reward)
                length += 1
                if terminated or truncated:
                    self._end(0, total, length)
                    if not is_plain:  # the flags may not be kept
                        self.end_episode()
                    stepped, seen, total, length = clock(), env.reset()[0], 0.0, 0
                    in_env += (now := clock()) - stepped
                    if self._counts_episodes:
                        return 1
                if count >= goal or now >= due or words[VERSION] > version or words[STOP]:
                    return 1
        finally:
            self._state = seen, total, length
            report.policy_time += in_policy
            report.env_time += in_env
            report.buffer_time += in_buffer

    def _keep(self, action: Any) -> Any:
        return action if type(action) in _NUMBERS else copied_action(self._space, action)


class VectorLoop(Loop):
    """An env that has had its episodes goes on stepping with the rest, but nothing more of it is stored or counted."""

    _kept: Any  # the envs whose latest step was stored, if any was

    def _begin(self, transform: Any) -> None:
        self._env = record(self._worker.env, self, transform)
        self._totals, self._lengths = np.zeros(len(self._left)), np.zeros(len(self._left), np.int64)
        self._obs = self._env.reset(seed=self._worker.seed)[0]

    def add(self, values: dict[str, Any], where: Any = None, **options: Any) -> None:
        words = self._board.words
        kept = self._left > 0 if where is None else where & (self._left > 0)
        if (count := int(np.count_nonzero(kept))) > (room := self._quota - words[self._word]):
            kept[np.flatnonzero(kept)[(count := int(room)) :]] = False
        if count:
            super().add(values, where=None if count == len(kept) else kept, **options)
            words[self._word] += count
            self._kept = kept

    def _burst(self, goal: float, due: float) -> int:
        report, start = self._report, clock()
        action, extra = split(self._act(self._obs), self._space)
        self._check(extra)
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
        for lane in np.flatnonzero(ended & kept).tolist():
            self._end(lane, self._totals[lane], self._lengths[lane])
            self._totals[lane] = self._lengths[lane] = 0
        return int(np.count_nonzero(kept))


def new_loop(job: Job, worker: Worker, *rest: Any, patient: bool) -> Loop:
    kind: Any = SingleLoop if env_count(worker.env) is None else VectorLoop
    return kind(job, worker, *rest, patient)
