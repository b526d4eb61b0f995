"""The workers' reports, as means over a window of time or over the whole run: a dict, a table or TensorBoard."""

import logging
import math
import os
import threading
import time
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from jitreplay.collecting.stats import LOST, WorkerStats, steps_word
from jitreplay.storage.disk import as_path
from jitreplay.utils.extras import needed_by

LOG = logging.getLogger("jitreplay.collector")

_EPISODES = 100  # of each worker, in the window

# Each figure's heading, scale and format in the table.
_COLUMNS = {
    "steps": ("steps", 1, ",.0f"),
    "episodes": ("episodes", 1, ",.0f"),
    "steps_per_second": ("steps/s", 1, ",.0f"),
    "episode_return": ("return", 1, ",.2f"),
    "episode_length": ("length", 1, ",.1f"),
    "policy_time": ("policy us", 1e6, ",.1f"),
    "env_time": ("env us", 1e6, ",.1f"),
    "buffer_time": ("buffer us", 1e6, ",.1f"),
    "timestep_size": ("bytes", 1, ",.0f"),
    "norm_env_time": ("env s/MB", 1, ".3g"),
    "policy_lag": ("lag", 1, ".2f"),
    "policy_version": ("version", 1, ",.0f"),
    "lost_steps": ("lost", 1, ",.0f"),
    "restarts": ("restarts", 1, ".0f"),
}


@dataclass
class WorkerReport:
    """Sums over a worker's steps since its last report, and the env, return and length of each episode that ended."""

    seconds: float = 0.0
    steps: int = 0
    policy_time: float = 0.0
    env_time: float = 0.0
    buffer_time: float = 0.0
    lag: int = 0
    step_bytes: float = 0.0
    version: int = 0
    ignores_weights: bool = False
    episodes: list[tuple[int, float, int]] = field(default_factory=list)


def _sum(rows: Iterable[tuple[float, ...]], width: int) -> tuple[float, ...]:
    return tuple(map(sum, zip((0,) * width, *rows, strict=True)))


def _ratio(part: float, whole: float) -> float:
    return part / whole if whole else math.nan


class WorkerHistory:
    """One worker's history, across its restarts. Sums are of steps, three times, bytes and lag."""

    def __init__(self, envs: int) -> None:
        self.recent: deque[tuple[float, float, tuple[float, ...]]] = deque()  # each report's start, end and sums
        self.sums: tuple[float, ...] = (0,) * 6
        self.latest: deque[tuple[float, ...]] = deque(maxlen=_EPISODES)
        self.episode_sums: tuple[float, ...] = (0, 0, 0)
        self.returns: list[float] = []
        self.episodes = [0] * envs
        self.version = self.restarts = 0
        self.began: float | None = None
        self.ended: float | None = None


class Monitor:
    """Takes reports on one thread, and is read on any. With `keep_returns`, its summary lists every return."""

    def __init__(
        self, workers: int, envs: int, window: float, every: float | None, folder: Any, keep_returns: bool
    ) -> None:
        self.histories = [WorkerHistory(envs) for _ in range(workers)]
        self._window, self._every, self._keep_returns = window, every or math.inf, keep_returns
        self._tensorboard = None if folder is None else _TensorBoardFile(folder)
        self._worker_stats, self._due = WorkerStats(workers), math.inf
        self._lock = threading.Lock()
        self._has_warned = False

    def begin(self, worker_stats: WorkerStats) -> None:
        self._worker_stats, self._due = worker_stats, time.monotonic() + self._every

    def add_report(self, worker: int, report: WorkerReport) -> None:
        history, now, steps = self.histories[worker], time.monotonic(), report.steps
        sums = steps, report.policy_time, report.env_time, report.buffer_time, steps * report.step_bytes, report.lag
        if report.ignores_weights and not self._has_warned:
            self._has_warned = True
            LOG.warning(
                "update_policy() has had no effect on worker %d: its policy has no load_state_dict, and hasn't read "
                "current_worker().weights. Pass the module or one of its methods as the policy, or read those.",
                worker,
            )
        episodes = [(1, total, length) for _, total, length in report.episodes]
        with self._lock:
            history.version, history.began = report.version, history.began or now - report.seconds
            history.sums = _sum([history.sums, sums], 6)
            if steps:
                history.recent.append((history.recent[-1][1] if history.recent else history.began, now, sums))
            self._drop_old_reports(history, now)
            history.latest += episodes
            history.episode_sums = _sum([history.episode_sums, *episodes], 3)
            for env, total, _ in report.episodes:
                history.episodes[env] += 1
                if self._keep_returns:
                    history.returns.append(total)

    def finish(self, worker: int) -> None:
        self.histories[worker].ended = self.histories[worker].ended or time.monotonic()

    def _drop_old_reports(self, history: WorkerHistory, now: float) -> None:
        """The last report stays, so that a worker that is held back still has its means."""
        while len(history.recent) > 1 and history.recent[0][1] < now - self._window:
            history.recent.popleft()

    def stats(self, whole: bool = False) -> dict[str, Any]:
        everyone, now = range(len(self.histories)), time.monotonic()
        with self._lock:
            for history in self.histories:
                self._drop_old_reports(history, history.ended or now)
            stats: dict[str, Any] = self._figures(everyone, whole, now)
            stats["workers"] = [self._figures([worker], whole, now) for worker in everyone]
            if whole and self._keep_returns:
                stats["returns"] = [total for history in self.histories for total in history.returns]
        return stats

    def _figures(self, workers: Any, whole: bool, now: float) -> dict[str, float]:
        histories = [self.histories[worker] for worker in workers]
        if whole:
            sums, episodes = [each.sums for each in histories], [each.episode_sums for each in histories]
        else:
            sums = [_sum((sums for _, _, sums in each.recent), 6) for each in histories]
            episodes = [episode for each in histories for episode in each.latest]
        starts = [each.began if whole or not each.recent else each.recent[0][0] for each in histories]
        last = max(each.ended or now for each in histories)
        rates = (row[0] / (last - start) for row, start in zip(sums, starts, strict=True) if start and start < last)
        steps, policy, env, buffer, size, lag = _sum(sums, 6)
        count, returns, lengths = _sum(episodes, 3)
        return {
            "steps": self._worker_stats.steps(workers),
            "episodes": sum(sum(each.episodes) for each in histories),
            "steps_per_second": sum(rates, 0.0),
            "episode_return": _ratio(returns, count),
            "episode_length": _ratio(lengths, count),
            "policy_time": _ratio(policy, steps),
            "env_time": _ratio(env, steps),
            "buffer_time": _ratio(buffer, steps),
            "timestep_size": _ratio(size, steps),
            "norm_env_time": _ratio(env, size / 1e6),
            "policy_lag": _ratio(lag, steps),
            "policy_version": min(each.version for each in histories),
            "lost_steps": sum(self._worker_stats.words[steps_word(worker) + LOST] for worker in workers),
            "restarts": sum(each.restarts for each in histories),
        }

    def log_if_due(self) -> None:
        if (now := time.monotonic()) >= self._due:
            self._due = now + self._every
            stats = self.stats()
            LOG.info("Collecting:\n%s", table(stats))
            if self._tensorboard is not None:
                self._tensorboard.write(stats)

    def close(self) -> dict[str, Any]:
        for worker in range(len(self.histories)):
            self.finish(worker)
        summary = self.stats(whole=True)
        if self._due < math.inf:
            LOG.info("Collected:\n%s", table(summary))
        if self._tensorboard is not None:
            self._tensorboard.write(self.stats())
            self._tensorboard.close()
        return summary


def _rows(stats: dict[str, Any]) -> list[tuple[str, dict[str, float]]]:
    return [*((str(number), row) for number, row in enumerate(stats["workers"])), ("total", stats)]


def table(stats: dict[str, Any]) -> str:
    lines = [["worker", *(heading for heading, _, _ in _COLUMNS.values())]]
    for name, row in _rows(stats):
        cells = (
            "-" if math.isnan(row[key]) else format(scale * row[key], form)
            for key, (_, scale, form) in _COLUMNS.items()
        )
        lines.append([name, *cells])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.rjust, line, widths)) for line in lines)


class _TensorBoardFile:
    """TensorBoard's event file, which is made at the first write."""

    def __init__(self, folder: Any) -> None:
        self._folder = os.fspath(as_path(folder))
        with needed_by("tensorboard=", extra="tensorboard"):
            from tensorboard.compat.proto.event_pb2 import Event
            from tensorboard.summary.writer.event_file_writer import EventFileWriter
        os.makedirs(self._folder, exist_ok=True)
        self._new_event, self._open = Event, EventFileWriter
        self._file: Any = None

    def write(self, stats: dict[str, Any]) -> None:
        event = self._new_event(wall_time=time.time(), step=stats["steps"])
        for name, row in _rows(stats):
            for key in _COLUMNS:
                if not math.isnan(row[key]):
                    group = "collector" if name == "total" else f"collector_worker_{name}"
                    event.summary.value.add(tag=f"{group}/{key}", simple_value=row[key])
        self._file = self._file or self._open(self._folder)
        self._file.add_event(event)
        self._file.flush()

    def close(self) -> None:
        self._file.close()
