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
from dataclasses import dataclass
from typing import Any

import numpy as np

from jitreplay.collecting.delivery import delivering
from jitreplay.collecting.loops import Job, Nowhere, Share, new_loop
from jitreplay.collecting.policy import Worker, acting_as
from jitreplay.collecting.stats import STOP, SharedWorkerStats
from jitreplay.fields.spaces import env_count
from jitreplay.storage import Storage

HEADER = 8  # bytes, that give a message's length
GRACE = 10.0  # seconds from the order to stop until a kill
_LOOK_EVERY, _STEP_GRACE = 0.05, 0.25  # seconds


@dataclass(frozen=True)
class WorkerFailure:
    trace: str
    error: bytes | None  # pickled, if it can be


class _Stopped(BaseException):
    """Ends a step that is held back by a rate limit, or is stuck, when the worker must stop."""


class _Watch(threading.Thread):
    """Stops the worker on its parent's order or death. Ctrl-C by itself does nothing here, since the parent decides."""

    def __init__(self, board: SharedWorkerStats) -> None:
        super().__init__(daemon=True)
        self._board, self._target_thread = board, threading.get_ident()
        self.may_interrupt = self._overdue = False
        signal.signal(signal.SIGINT, self._interrupt)

    def _interrupt(self, *_: object) -> None:
        if self._overdue and self.may_interrupt:
            raise _Stopped

    def run(self) -> None:
        while not self._board.words[STOP] and self._board.owner_lives():
            time.sleep(_LOOK_EVERY)
        self._board.words[STOP] = 1
        for _ in range(int(GRACE / _STEP_GRACE)):
            time.sleep(_STEP_GRACE)
            self._overdue = True
            if self.may_interrupt:
                signal.pthread_kill(self._target_thread, signal.SIGINT)
        os._exit(1)


def work(pipe: Any, address: Storage, worker: Worker, share: Share, handle: bytes | None, job: Job | None) -> None:
    """`job` is given only to a fork. Others read it from the board, since a pipe would hold up the parent."""
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    multiprocessing.current_process().daemon = False  # so that an env may start processes
    watch = None

    def send(message: object) -> None:
        data = pickle.dumps(message)
        with _interruptible(watch, False), contextlib.suppress(BrokenPipeError):
            left = len(data).to_bytes(HEADER, "little") + data
            while left:
                left = left[os.write(pipe.fileno(), left) :]

    try:
        board = SharedWorkerStats(worker.count, address)
        (watch := _Watch(board)).start()
        with contextlib.ExitStack() as stack, contextlib.suppress(_Stopped), _interruptible(watch, True):
            job = job or pickle.loads(board.read("job") or b"")
            writer = Nowhere() if handle is None else pickle.loads(handle)
            stack.enter_context(delivering(writer, board, worker.id))
            _seed_globals(worker.seed)
            stack.enter_context(acting_as(worker))
            worker.env = job.make_env()
            stack.callback(worker.env.close)
            if (count := env_count(worker.env) or 1) != len(share.episodes):
                raise ValueError(f"make_env gave {count} envs here, but {len(share.episodes)} to the parent")
            loop = new_loop(job, worker, writer, share, board, send, patient=True)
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


@contextlib.contextmanager
def _interruptible(watch: _Watch | None, allowed: bool) -> Any:
    before = watch is not None and watch.may_interrupt
    try:
        if watch is not None:
            watch.may_interrupt = allowed
        yield
    finally:
        if watch is not None:
            watch.may_interrupt = before


def _seed_globals(seed: int) -> None:
    """Forks would otherwise all draw the same numbers. One thread each keeps workers off each other's cores."""
    random.seed(seed)
    np.random.seed(seed)  # noqa: NPY002
    if (torch := sys.modules.get("torch")) is not None:
        torch.set_num_threads(1)
        torch.manual_seed(seed)
