"""Who does the collecting: processes, which a thread here hears from and replaces, or the caller itself."""

import contextlib
import math
import multiprocessing
import multiprocessing.connection
import os
import pickle
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from jitreplay.collecting.delivery import is_remote
from jitreplay.collecting.loops import Job, Loop, NullWriter, Quota, loop_class
from jitreplay.collecting.monitor import LOG, Monitor, WorkerReport
from jitreplay.collecting.policy import Worker, acting_as, new_worker
from jitreplay.collecting.process import GRACE, HEADER, WorkerFailure, work
from jitreplay.collecting.stats import BLOCKED, FLUSHED, FLUSHES, LOST, STOP, SharedWorkerStats, WorkerStats, steps_word
from jitreplay.engine.pacing import RateLimitError

_POLL_EVERY = 0.1  # seconds


class WorkerError(RuntimeError):
    """A worker raised an exception, or died too often.

    Args:
        message: What happened, with the worker's traceback.
        worker: The worker's id.
    """

    def __init__(self, message: str, worker: int | None = None) -> None:
        super().__init__(message)
        self.worker = worker


@dataclass(frozen=True)
class RunSettings:
    """Limits are dealt out beforehand. Taking the first episodes to end would favour the short ones."""

    workers: int
    envs_each: int
    steps: int | None
    episodes: int | None
    entropy: int

    def quota(self, worker: int, finished: list[int]) -> Quota:
        def part(limit: int | None, number: int, count: int) -> float:
            return math.inf if limit is None else limit // count + (number < limit % count)

        envs = self.workers * self.envs_each
        left = [part(self.episodes, env * self.workers + worker, envs) - done for env, done in enumerate(finished)]
        return Quota(part(self.steps, worker, self.workers), left)


class InlineWorker:
    """One worker, which runs while its caller waits. Its exceptions come up as they are, and end the collection."""

    error: BaseException | None = None

    def __init__(self, job: Job, settings: RunSettings, monitor: Monitor, worker: Worker, writer: Any) -> None:
        self._job, self._settings, self._monitor, self._worker = job, settings, monitor, worker
        self._writer: Any = NullWriter() if writer is None else writer
        self._loop: Loop | None = None
        self._lock = threading.RLock()
        self.stats = WorkerStats(1)
        self.pids: list[int | None] = []

    @property
    def running(self) -> bool:
        return self._loop is not None

    def start(self, release: Callable[[], None]) -> None:
        self._release = release
        worker, quota = self._worker, self._settings.quota(0, [0] * self._settings.envs_each)
        with acting_as(worker):
            self._loop = loop_class(worker.env)(self._job, worker, self._writer, quota, self.stats, self._report)

    def _report(self, report: WorkerReport) -> None:
        self._monitor.add_report(0, report)
        self._monitor.log_if_due()

    def wait(self, steps: float, seconds: float) -> None:
        with self._lock:
            if (loop := self._loop) is not None:
                goes_on = False
                try:
                    with acting_as(self._worker):
                        loop.run(steps, time.perf_counter() + seconds)
                    if is_remote(self._writer):
                        self._writer.flush()
                    goes_on = not loop.done
                finally:
                    self.stats.words[steps_word(0) + LOST] = getattr(self._writer, "lost_steps", 0)
                    if not goes_on:
                        self.close()

    def close(self) -> None:
        self.stats.words[STOP] = 1
        with self._lock:
            loop, self._loop = self._loop, None
            if loop is not None:
                self._monitor.finish(0)
                with contextlib.suppress(ValueError, RateLimitError):  # the buffer was closed first
                    loop.end_episode()
                self._release()


@dataclass
class _WorkerProcess:
    process: Any
    pipe: Any
    received: bytearray = field(default_factory=bytearray)
    has_ended: bool = False
    deadline: float = math.inf


class WorkerPool:
    """Worker processes. The first error stops them all, and is kept in `error`."""

    def __init__(
        self,
        job: Job,
        settings: RunSettings,
        monitor: Monitor,
        handles: list[bytes | None],
        method: str,
        max_restarts: int,
    ) -> None:
        self._job, self._settings, self._monitor, self._handles = job, settings, monitor, handles
        self._method, self._max_restarts = method, max_restarts
        self._processes: dict[int, _WorkerProcess] = {}
        self._unready = set(range(settings.workers))
        self._thread = threading.Thread(target=self._watch, name="jitreplay-collector", daemon=True)
        self._ready, self._finished = threading.Event(), threading.Event()
        self.error: BaseException | None = None
        self.stats = SharedWorkerStats(settings.workers)

    @property
    def running(self) -> bool:
        return not self._finished.is_set()

    @property
    def pids(self) -> list[int | None]:
        pids = {number: child.process.pid for number, child in self._processes.copy().items()}
        return [pids.get(number) for number in range(self._settings.workers)]

    def start(self, release: Callable[[], None]) -> None:
        """`release` is called once no worker is left."""
        self._release = release
        if self._method != "fork":
            self.stats.post("job", _pickle(self._job))
        for number in range(self._settings.workers):
            self._launch(number)
        self._thread.start()
        self._ready.wait()

    def _launch(self, number: int) -> None:
        settings, history = self._settings, self._monitor.histories[number]
        context: Any = multiprocessing.get_context(self._method)
        worker = new_worker(settings.entropy, number, settings.workers, history.restarts)
        quota = settings.quota(number, history.episodes)
        ours, theirs = context.Pipe(duplex=False)
        job = self._job if self._method == "fork" else None
        args = theirs, self.stats.address, worker, quota, self._handles[number], job
        process = context.Process(target=work, args=args, name=f"jitreplay-worker-{number}", daemon=True)
        with theirs:
            process.start()
        self._processes[number] = _WorkerProcess(process, ours)
        os.set_blocking(ours.fileno(), False)

    def _watch(self) -> None:
        try:
            while children := list(self._processes.items()):
                pipes = [child.pipe for _, child in children if not child.pipe.closed]
                multiprocessing.connection.wait(pipes + [child.process.sentinel for _, child in children], _POLL_EVERY)
                for number, child in children:
                    self._supervise(number, child)
                self._monitor.log_if_due()
        except BaseException as error:
            self._fail(error)
        finally:
            try:
                self._kill()
                self._release()
            finally:
                self._finished.set()
                self._ready.set()

    def _supervise(self, number: int, child: _WorkerProcess) -> None:
        code = child.process.exitcode  # before reading, so that its last messages are read
        self._read_messages(number, child)
        if child.has_ended or self.stats.words[STOP]:
            child.deadline = min(child.deadline, time.monotonic() + GRACE)
        if code is None:
            if time.monotonic() > child.deadline:
                child.process.kill()
            return
        child.pipe.close()
        history, how = self._monitor.histories[number], f"signal {-code}" if code < 0 else f"exit code {code}"
        if child.has_ended:
            pass
        elif self.stats.words[STOP]:
            LOG.warning("Worker %d didn't stop cleanly (%s).", number, how)
        elif code >= 0 and number in self._unready:
            advice = 'See its output. A script must start a collector under `if __name__ == "__main__":`.'
            self._fail(WorkerError(f"worker {number} died as it started ({how}). {advice}", number))
        elif history.restarts >= self._max_restarts:
            message = f"worker {number} died ({how}) after max_restarts={history.restarts} restarts"
            self._fail(WorkerError(message, number))
        else:
            LOG.warning("Worker %d died (%s), and is restarted.", number, how)
            history.restarts += 1
            self._launch(number)
            return
        del self._processes[number]
        self._monitor.finish(number)

    def _read_messages(self, number: int, child: _WorkerProcess) -> None:
        """It never waits for the rest of a message, which a killed worker wouldn't send."""
        received = child.received
        if not child.pipe.closed:
            with contextlib.suppress(BlockingIOError):
                data = os.read(child.pipe.fileno(), 2**20)
                received += data
                if not data:
                    child.pipe.close()
        while len(received) >= (end := HEADER + int.from_bytes(received[:HEADER], "little")):
            message = pickle.loads(received[HEADER:end])
            del received[:end]
            if isinstance(message, WorkerReport):
                self._monitor.add_report(number, message)
            elif message == "ready":
                self._unready.discard(number)
                if not self._unready:
                    self._ready.set()
            else:
                child.has_ended = True
                self._monitor.finish(number)
                if isinstance(message, WorkerFailure):
                    error = WorkerError(f"worker {number} raised an exception:\n\n{message.trace.rstrip()}", number)
                    with contextlib.suppress(Exception):
                        error.__cause__ = pickle.loads(message.error or b"")
                    self._fail(error)

    def _fail(self, error: BaseException) -> None:
        self.error = self.error or error
        self.stats.words[STOP] = 1

    def _kill(self) -> None:
        children = list(self._processes.values())
        for child in children:
            child.process.kill()
        for child in children:
            child.process.join()
        self._processes.clear()

    def wait(self, steps: float, seconds: float) -> None:
        everyone, deadline = range(self._settings.workers), time.monotonic() + seconds
        goal, pause = self.stats.steps(everyone) + steps, 1e-3 if steps < math.inf else _POLL_EVERY
        self.stats.words[BLOCKED] = int(seconds == math.inf)
        try:
            self._wait_until(lambda: self.stats.steps(everyone) >= goal, deadline, pause)
        finally:
            self.stats.words[BLOCKED] = 0

    def flush(self, seconds: float) -> None:
        """Wait until the workers' shards hold the steps that have been counted."""
        words = self.stats.words
        words[FLUSHES] = asked = words[FLUSHES] + 1
        self._wait_until(
            lambda: all(words[steps_word(number) + FLUSHED] >= asked for number in list(self._processes)),
            time.monotonic() + seconds,
            1e-3,
        )

    def _wait_until(self, condition: Callable[[], bool], deadline: float, pause: float) -> None:
        while self.running and not condition() and (left := deadline - time.monotonic()) > 0:
            self._finished.wait(min(left, pause))

    def close(self) -> None:
        self.stats.words[STOP] = 1
        try:
            if self._thread.ident is not None:
                self._finished.wait()
        finally:  # a second Ctrl-C doesn't wait
            self._kill()
            self.stats.close()


def _pickle(job: Job) -> bytes:
    """Not by multiprocessing's pickler, which would share a module's tensors with the learner that is changing them."""
    try:
        from cloudpickle import dumps
    except ModuleNotFoundError:
        dumps = pickle.dumps
    try:
        return dumps(job)
    except Exception as error:
        raise TypeError(
            f"make_env, policy and transform must pickle to reach a worker, but: {error}. "
            'Make such objects inside them, or pass start_method="fork".'
        ) from error
