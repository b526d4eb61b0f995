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
from jitreplay.collecting.loops import Job, Loop, Nowhere, Share, new_loop
from jitreplay.collecting.monitor import LOG, Monitor, WorkerReport
from jitreplay.collecting.policy import Worker, acting_as, new_worker
from jitreplay.collecting.process import GRACE, HEADER, WorkerFailure, work
from jitreplay.collecting.stats import BLOCKED, FLUSHED, FLUSHES, LOST, STOP, SharedWorkerStats, WorkerStats, steps_word
from jitreplay.engine.pacing import RateLimitError

_LOOK_EVERY = 0.1  # seconds


class WorkerError(RuntimeError):
    """A worker raised an exception, whose traceback is in the message, or died too often. `worker` is its id."""

    def __init__(self, message: str, worker: int | None = None) -> None:
        super().__init__(message)
        self.worker = worker


@dataclass(frozen=True)
class RunSettings:
    """Limits are dealt out beforehand. Taking the first episodes to end would favour the short ones."""

    workers: int
    lanes: int
    steps: int | None
    episodes: int | None
    entropy: int

    def share(self, worker: int, finished: list[int]) -> Share:
        def part(limit: int | None, number: int, count: int) -> float:
            return math.inf if limit is None else limit // count + (number < limit % count)

        envs = self.workers * self.lanes
        left = [part(self.episodes, lane * self.workers + worker, envs) - done for lane, done in enumerate(finished)]
        return Share(part(self.steps, worker, self.workers), left)


class InlineWorker:
    """One worker, which runs while its caller waits. Its exceptions come up as they are, and end the collection."""

    error: BaseException | None = None

    def __init__(self, job: Job, plan: RunSettings, monitor: Monitor, worker: Worker, writer: Any) -> None:
        self._job, self._plan, self._monitor, self._worker = job, plan, monitor, worker
        self._writer: Any = Nowhere() if writer is None else writer
        self._loop: Loop | None = None
        self._lock = threading.RLock()
        self.board = WorkerStats(1)
        self.pids: list[int | None] = []

    @property
    def running(self) -> bool:
        return self._loop is not None

    def start(self, release: Callable[[], None]) -> None:
        self._release = release
        share = self._plan.share(0, [0] * self._plan.lanes)
        with acting_as(self._worker):
            self._loop = new_loop(self._job, self._worker, self._writer, share, self.board, self._take, patient=False)

    def _take(self, report: WorkerReport) -> None:
        self._monitor.take(0, report)
        self._monitor.tick()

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
                    self.board.words[steps_word(0) + LOST] = getattr(self._writer, "lost_steps", 0)
                    if not goes_on:
                        self.close()

    def close(self) -> None:
        self.board.words[STOP] = 1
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
    heard: bytearray = field(default_factory=bytearray)
    has_ended: bool = False
    deadline: float = math.inf


class WorkerPool:
    """Worker processes. The first error stops them all, and is kept in `error`."""

    def __init__(
        self, job: Job, plan: RunSettings, monitor: Monitor, handles: list[bytes | None], method: str, max_restarts: int
    ) -> None:
        self._job, self._plan, self._monitor, self._handles = job, plan, monitor, handles
        self._method, self._max_restarts = method, max_restarts
        self._members: dict[int, _WorkerProcess] = {}
        self._unready = set(range(plan.workers))
        self._thread = threading.Thread(target=self._watch, name="jitreplay-collector", daemon=True)
        self._ready, self._over = threading.Event(), threading.Event()
        self.error: BaseException | None = None
        self.board = SharedWorkerStats(plan.workers)

    @property
    def running(self) -> bool:
        return not self._over.is_set()

    @property
    def pids(self) -> list[int | None]:
        members = dict(self._members)
        return [members[number].process.pid if number in members else None for number in range(self._plan.workers)]

    def start(self, release: Callable[[], None]) -> None:
        """`release` is called once no worker is left."""
        self._release = release
        if self._method != "fork":
            self.board.post("job", _pickle(self._job))
        for number in range(self._plan.workers):
            self._launch(number)
        self._thread.start()
        self._ready.wait()

    def _launch(self, number: int) -> None:
        plan, record = self._plan, self._monitor.records[number]
        context: Any = multiprocessing.get_context(self._method)
        worker = new_worker(plan.entropy, number, plan.workers, record.restarts)
        share = plan.share(number, record.episodes)
        ours, theirs = context.Pipe(duplex=False)
        job = self._job if self._method == "fork" else None
        args = theirs, self.board.address, worker, share, self._handles[number], job
        process = context.Process(target=work, args=args, name=f"jitreplay-worker-{number}", daemon=True)
        with theirs:
            process.start()
        self._members[number] = _WorkerProcess(process, ours)
        os.set_blocking(ours.fileno(), False)

    def _watch(self) -> None:
        try:
            while members := list(self._members.items()):
                pipes = [member.pipe for _, member in members if not member.pipe.closed]
                multiprocessing.connection.wait(pipes + [member.process.sentinel for _, member in members], _LOOK_EVERY)
                for number, member in members:
                    self._attend(number, member)
                self._monitor.tick()
        except BaseException as error:
            self._fail(error)
        finally:
            try:
                self._kill()
                self._release()
            finally:
                self._over.set()
                self._ready.set()

    def _attend(self, number: int, member: _WorkerProcess) -> None:
        code = member.process.exitcode  # before listening, so that its last words are heard
        self._listen(number, member)
        if member.has_ended or self.board.words[STOP]:
            member.deadline = min(member.deadline, time.monotonic() + GRACE)
        if code is None:
            if time.monotonic() > member.deadline:
                member.process.kill()
            return
        member.pipe.close()
        record, how = self._monitor.records[number], f"signal {-code}" if code < 0 else f"exit code {code}"
        if member.has_ended:
            pass
        elif self.board.words[STOP]:
            LOG.warning("Worker %d didn't stop cleanly (%s).", number, how)
        elif code >= 0 and number in self._unready:
            advice = 'See its output. A script must start a collector under `if __name__ == "__main__":`.'
            self._fail(WorkerError(f"worker {number} died as it started ({how}). {advice}", number))
        elif record.restarts >= self._max_restarts:
            self._fail(
                WorkerError(f"worker {number} died ({how}) after max_restarts={record.restarts} restarts", number)
            )
        else:
            LOG.warning("Worker %d died (%s), and is restarted.", number, how)
            record.restarts += 1
            self._launch(number)
            return
        del self._members[number]
        self._monitor.finish(number)

    def _listen(self, number: int, member: _WorkerProcess) -> None:
        """It never waits for the rest of a message, which a killed worker wouldn't send."""
        heard = member.heard
        if not member.pipe.closed:
            with contextlib.suppress(BlockingIOError):
                heard += (data := os.read(member.pipe.fileno(), 2**20))
                if not data:
                    member.pipe.close()
        while len(heard) >= (end := HEADER + int.from_bytes(heard[:HEADER], "little")):
            message = pickle.loads(heard[HEADER:end])
            del heard[:end]
            if isinstance(message, WorkerReport):
                self._monitor.take(number, message)
            elif message == "ready":
                self._unready.discard(number)
                if not self._unready:
                    self._ready.set()
            else:
                member.has_ended = True
                self._monitor.finish(number)
                if isinstance(message, WorkerFailure):
                    error = WorkerError(f"worker {number} raised an exception:\n\n{message.trace.rstrip()}", number)
                    with contextlib.suppress(Exception):
                        error.__cause__ = pickle.loads(message.error or b"")
                    self._fail(error)

    def _fail(self, error: BaseException) -> None:
        self.error = self.error or error
        self.board.words[STOP] = 1

    def _kill(self) -> None:
        for member in (members := list(self._members.values())):
            member.process.kill()
        for member in members:
            member.process.join()
        self._members.clear()

    def wait(self, steps: float, seconds: float) -> None:
        everyone, deadline = range(self._plan.workers), time.monotonic() + seconds
        goal, pause = self._monitor.steps(everyone) + steps, 1e-3 if steps < math.inf else _LOOK_EVERY
        self.board.words[BLOCKED] = int(seconds == math.inf)
        try:
            self._until(lambda: self._monitor.steps(everyone) >= goal, deadline, pause)
        finally:
            self.board.words[BLOCKED] = 0

    def flush(self, seconds: float) -> None:
        """Wait until the workers' shards hold the steps that have been counted."""
        words = self.board.words
        words[FLUSHES] = asked = words[FLUSHES] + 1
        self._until(
            lambda: all(words[steps_word(number) + FLUSHED] >= asked for number in list(self._members)),
            time.monotonic() + seconds,
            1e-3,
        )

    def _until(self, condition: Callable[[], bool], deadline: float, pause: float) -> None:
        while self.running and not condition() and (left := deadline - time.monotonic()) > 0:
            self._over.wait(min(left, pause))

    def close(self) -> None:
        self.board.words[STOP] = 1
        try:
            if self._thread.ident is not None:
                self._over.wait()
        finally:  # a second Ctrl-C doesn't wait
            self._kill()
            self.board.close()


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
