"""A thread for long writes."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor


class BackgroundThread:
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
