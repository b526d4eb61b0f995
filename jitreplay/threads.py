"""A second thread for large batches, and one for long writes."""

import functools
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from jitreplay.kernels import objects, team
from jitreplay.kernels.compiler import IS_CHECKED, IS_COMPILED, THREADS, address_of_callback, preload

T = TypeVar("T", bound=int)


@functools.cache
def _team() -> team.Team | None:
    """Start the helper, if there can be one. An index error in it would go unseen, so checked kernels have none."""
    locks = turn, offered, finished = [objects.new_lock() for _ in range(3)]
    if THREADS < 2 or IS_CHECKED or not IS_COMPILED or not all(locks):
        return None
    objects.take(offered, 0)
    objects.take(finished, 0)
    made = team.Team(turn=turn, offered=offered, finished=finished, words=np.zeros(team.WORDS, np.int64))
    preload(team.serve)
    try:
        threading.Thread(target=_serve, args=(made, threading.get_native_id()), name="jitreplay", daemon=True).start()
    except RuntimeError:  # no thread can be started, or the interpreter is exiting
        return None
    return made


def _serve(made: team.Team, starter: int) -> None:
    if threading.get_native_id() != starter:  # under gevent it is the same thread, which must not wait for ever
        team.serve(made)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_team.cache_clear)


def share(job: Callable[[T, int, int, int], int], own: T, other: T, where: int, count: int, piece: int) -> int:
    """Sum `job(own, where, start, stop)` over pieces of `count` items. The helper does some of them, with `other`."""
    if (helpers := _team()) is None:
        return sum(job(own, where, start, min(start + piece, count)) for start in range(0, count, piece))
    return team.share(helpers, address_of_callback(job), own, other, where, count, piece)


def errand(job: Callable[[T, int, int, int], int], what: T, count: int) -> team.Errand | None:
    """A short job as `team.run` takes it. None if kernels are checked or not compiled: C would hide their errors."""
    if IS_CHECKED or not IS_COMPILED:
        return None
    return team.Errand(job=address_of_callback(job), what=what, count=count)


class Background:
    """Runs one job at a time on a thread of its own, or at once where no thread can be started."""

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(1, "jitreplay")
        self._job: Future[object] | None = None

    def start(self, job: Callable[[], object]) -> None:
        """Wait for the last job, and start this one."""
        self.wait()
        try:
            self._job = self._executor.submit(job)
        except RuntimeError:
            job()

    def wait(self) -> None:
        job, self._job = self._job, None
        if job is not None:
            job.result()

    def close(self) -> None:
        self._executor.shutdown()
