"""A thread for long reads and writes."""

import _thread
from collections.abc import Callable
from functools import partial

from jitreplay.utils.commits import T, commit, set_attributes


class BackgroundThread:
    """Runs one job at a time on a thread of its own, or at once where no thread can be started.

    It shares no lock with any other, as executors do, so a signal's handler can use one in the middle of another's use.
    """

    def __init__(self) -> None:
        self._running = _thread.allocate_lock()
        self._errors: list[BaseException] = []

    def start(self, job: Callable[[], object]) -> None:
        """Wait for the last job, and start this one."""
        self.wait()
        running = _thread.allocate_lock()
        running.acquire()
        begin = partial(_thread.start_new_thread, _run, (job, running, self._errors))
        try:
            commit(begin, set_attributes(self, _running=running))
        except RuntimeError as error:
            if self._running is running or "new thread" not in str(error):  # a signal's handler has raised it
                raise
            job()

    def wait(self) -> None:
        self.close()
        if self._errors:
            raise self._errors.pop()

    def close(self) -> None:
        """Wait for the last job, whatever becomes of it."""
        with self._running:
            pass


def beyond_interrupts(job: Callable[[], T]) -> T:
    """Wait for a job that waits on an `Event` or a future, whose lock an interrupt could leave in the wrong state."""
    results: list[T] = []
    thread = BackgroundThread()
    thread.start(lambda: results.append(job()))
    thread.wait()
    return results[0]


def _run(job: Callable[[], object], running: _thread.LockType, errors: list[BaseException]) -> None:
    try:
        job()
    except BaseException as error:
        errors.append(error)
    finally:
        running.release()
