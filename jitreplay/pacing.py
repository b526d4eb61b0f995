"""Hold samples and adds to a ratio, across threads and processes."""

import math
import time
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

from jitreplay.batch import Batch
from jitreplay.checks import real, settle, whole
from jitreplay.kernels.ring import bump
from jitreplay.reader import Reader
from jitreplay.ring import steps_added
from jitreplay.storage.claims import READERS, WRITERS
from jitreplay.table import HANDLES, SAMPLED, Table
from jitreplay.writer import Writer

_FIRST_PAUSE, _LONGEST_PAUSE = 5e-5, 2e-3  # seconds


@dataclass(frozen=True)
class RateLimit:
    """Holds back whichever side runs ahead, so that `samples_per_insert` rows are sampled for each step added.

    A call waits only while its side is already past the tolerance, so the two sides never both wait.

    Args:
        samples_per_insert: Counted over all readers and writers, from `min_size` steps on.
        min_size: The steps to add before the first sample.
        tolerance: The sampled rows by which either side may be ahead.
        timeout: The seconds after which a waiting call raises `RateLimitError`, or None for no limit.
    """

    samples_per_insert: float
    min_size: int
    tolerance: float
    _: KW_ONLY
    timeout: float | None = 60.0

    def __post_init__(self) -> None:
        settle(self, samples_per_insert=real("samples_per_insert", self.samples_per_insert, 1e-9, 1e4))
        settle(self, min_size=whole("min_size", self.min_size), tolerance=real("tolerance", self.tolerance))
        if self.timeout is not None:
            settle(self, timeout=real("timeout", self.timeout))


class RateLimitError(TimeoutError):
    """A call was held back for too long, or the other side is gone, as `peer_gone` says. Nothing has changed."""

    def __init__(self, message: str, peer_gone: bool = False) -> None:
        super().__init__(message)
        self.peer_gone = peer_gone


class Pace:
    def __init__(self, table: Table, limit: RateLimit) -> None:
        self._table, self._limit = table, limit
        self._claims = table.arrays.claims
        self.closed = False

    def level(self) -> None:
        """Count the steps added so far as paid for."""
        owed = (steps_added(self._table.ring) - self._limit.min_size) * self._limit.samples_per_insert
        self._table.pace[SAMPLED] = max(int(owed), 0)

    def _lead(self) -> float:
        """By how many sampled rows the writers are ahead."""
        over = steps_added(self._table.ring) - self._limit.min_size
        return over * self._limit.samples_per_insert - int(self._table.pace[SAMPLED]) if over >= 0 else -math.inf

    def before_add(self) -> None:
        self._wait("add", "reader", lambda: self._lead() <= self._limit.tolerance, lambda: self._claims.anyone(READERS))

    def before_sample(self) -> None:
        def may_write() -> bool:
            return not self._table.pace[HANDLES] or self._claims.anyone(WRITERS)

        self._wait("sample", "writer", lambda: self._lead() >= -self._limit.tolerance, may_write)

    def count(self, rows: int) -> None:
        bump(self._table.pace, SAMPLED, rows)

    def _wait(self, call: str, peer: str, is_free: Callable[[], bool], peer_lives: Callable[[], bool]) -> None:
        if is_free():
            return
        began, pause, timeout = time.monotonic(), _FIRST_PAUSE, self._limit.timeout
        while True:
            is_gone = self.closed or not peer_lives()
            if is_free():
                return
            if is_gone:
                why = "it was closed" if self.closed else f"every {peer} has closed or died"
                raise RateLimitError(f"{call}() is held back by {self._limit}, and {why}", True)
            if timeout is not None and time.monotonic() - began >= timeout:
                raise RateLimitError(f"{call}() waited {timeout:g} s for a {peer} to catch up, under {self._limit}")
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)


class PacedReader(Reader):
    pace: Pace

    def sample(self, n: Any, beta: Any) -> Batch:
        self.pace.before_sample()
        batch = super().sample(n, beta)
        size = batch.batch_size
        self.pace.count(size if isinstance(size, int) else math.prod(size))
        return batch


class PacedWriter(Writer):
    pace: Pace

    def add(self, values: dict[str, Any], where: Any, envs: Any, priority: Any) -> None:
        self.pace.before_add()
        super().add(values, where, envs, priority)

    def extend(self, columns: dict[str, Any], envs: Any, priority: Any) -> None:
        self.pace.before_add()
        super().extend(columns, envs, priority)
