"""A worker's process. It tells its parent, over a pipe of its own: "ready", reports, and then "done" or an error."""

import contextlib
import multiprocessing
import os
import pickle
import random
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from jitreplay.collecting.delivery import delivering
from jitreplay.collecting.loops import Job, NullWriter, Quota, loop_class
from jitreplay.collecting.policy import Worker, acting_as
from jitreplay.collecting.stats import STOP, SharedWorkerStats
from jitreplay.fields.spaces import env_count
from jitreplay.storage import Storage

HEADER = 8  # bytes, that give a message's length
GRACE = 10.0  # seconds from the order to stop until a kill
_POLL_EVERY, _STEP_GRACE = 0.05, 0.25  # seconds


@dataclass(frozen=True)
class WorkerFailure:
    trace: str
    error: bytes | None  # pickled, if it can be


class _Stopped(BaseException):
    """Ends a step that is held back by a rate limit, or is stuck, when the worker must stop."""


class _Watchdog:
    """Stops the worker on its parent's order or death. Ctrl-C by itself does nothing here, since the parent decides."""

    _may_interrupt = _overdue = False

    def start(self, stats: SharedWorkerStats) -> None:
        signal.signal(signal.SIGINT, self._interrupt)
        threading.Thread(target=self._watch, args=(stats, threading.get_ident()), daemon=True).start()

    @contextlib.contextmanager
    def interruptible(self, allowed: bool) -> Iterator[None]:
        before = self._may_interrupt
        try:
            self._may_interrupt = allowed
            yield
        finally:
            self._may_interrupt = before

    def _interrupt(self, *_: object) -> None:
        if self._overdue and self._may_interrupt:
            raise _Stopped

    def _watch(self, stats: SharedWorkerStats, worker_thread: int) -> None:
        while not stats.words[STOP] and stats.owner_lives():
            time.sleep(_POLL_EVERY)
        stats.words[STOP] = 1
        for _ in range(int(GRACE / _STEP_GRACE)):
            time.sleep(_STEP_GRACE)
            self._overdue = True
            if self._may_interrupt:
                signal.pthread_kill(worker_thread, signal.SIGINT)
        os._exit(1)


def work(pipe: Any, address: Storage, worker: Worker, quota: Quota, handle: bytes | None, job: Job | None) -> None:
    """`job` is given only to a fork. Others read it from `stats`, since a pipe would hold up the parent."""
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    multiprocessing.current_process().daemon = False  # so that an env may start processes
    watchdog = _Watchdog()

    def send(message: object) -> None:
        data = pickle.dumps(message)
        with watchdog.interruptible(False), contextlib.suppress(BrokenPipeError):
            left = len(data).to_bytes(HEADER, "little") + data
            while left:
                left = left[os.write(pipe.fileno(), left) :]

    try:
        stats = SharedWorkerStats(worker.count, address)
        watchdog.start(stats)
        with contextlib.ExitStack() as stack, contextlib.suppress(_Stopped), watchdog.interruptible(True):
            job = job or pickle.loads(stats.read("job") or b"")
            writer = NullWriter() if handle is None else pickle.loads(handle)
            stack.enter_context(delivering(writer, stats, worker.id))
            _seed_globals(worker.seed)
            stack.enter_context(acting_as(worker))
            worker.env = job.make_env()
            stack.callback(worker.env.close)
            if (count := env_count(worker.env) or 1) != len(quota.episodes):
                raise ValueError(f"make_env gave {count} envs here, but {len(quota.episodes)} to the parent")
            loop = loop_class(worker.env)(job, worker, writer, quota, stats, send)
            stack.callback(writer.end_episode)
            send("ready")
            loop.run()
    except BaseException as error:
        pickled = None
        with contextlib.suppress(Exception):
            pickled = pickle.dumps(error)
        send(WorkerFailure(traceback.format_exc(), pickled))
    else:
        send("done")


def _seed_globals(seed: int) -> None:
    """Forks would otherwise all draw the same numbers. One thread each keeps workers off each other's cores."""
    random.seed(seed)
    np.random.seed(seed)  # noqa: NPY002
    if (torch := sys.modules.get("torch")) is not None:
        torch.set_num_threads(1)
        torch.manual_seed(seed)
