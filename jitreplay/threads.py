"""A second thread for large gathers and long writes."""

import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

_executor: ThreadPoolExecutor


def _start_afresh() -> None:
    """The thread itself starts at its first job. A forked child has none, and needs an executor that knows it."""
    global _executor
    _executor = ThreadPoolExecutor(1, "jitreplay")


_start_afresh()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh)


def share(work: Callable[[T], None], own: T, other: T) -> None:
    """Call `work(own)` here and `work(other)` beside it. Each must take pieces of one job until none is left."""
    try:
        helper = _executor.submit(work, other)
    except RuntimeError:  # no thread can be started, or the interpreter is exiting
        work(own)
        return
    try:
        work(own)
    finally:
        if not helper.cancel():
            helper.result()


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
