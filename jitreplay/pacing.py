"""Hold samples and adds to a ratio, across threads and processes."""

import math
import os
import time
import weakref
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

from jitreplay.batch import Batch
from jitreplay.checks import real, settle, whole
from jitreplay.kernels.ring import bump, count_added
from jitreplay.reader import Reader
from jitreplay.storage.claims import LEARNERS, READERS, WRITERS
from jitreplay.table import HANDLES, LEARNING, SAMPLED, Table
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
        self._words = table.pace.data
        self._closed = False
        self._leave: Any = None
        self._claims.watchers.add(self)

    def after_fork(self) -> None:
        self._leave = None

    def close(self) -> None:
        self._closed = True
        if self._leave is not None:
            self._leave()

    def level(self) -> None:
        """Count the steps added so far as paid for."""
        owed = (count_added(self._table.ring) - self._limit.min_size) * self._limit.samples_per_insert
        self._words[SAMPLED] = max(math.ceil(owed), 0)

    def _lead(self) -> float:
        """By how many sampled rows the writers are ahead."""
        over = count_added(self._table.ring) - self._limit.min_size
        return over * self._limit.samples_per_insert - self._words[SAMPLED] if over >= 0 else -math.inf

    def before_add(self) -> None:
        self._wait("add", "reader", lambda: self._lead() <= self._limit.tolerance, self._may_sample)

    def before_sample(self) -> None:
        if self._leave is None:
            with self._claims.lock:
                if self._leave is None:
                    self._claims.join(LEARNERS)
                    self._leave = weakref.finalize(self, self._claims.leave, LEARNERS, os.getpid())
                    self._words[LEARNING] = 1
        self._wait("sample", "writer", self.may_sample_now, self._may_add)

    def may_sample_now(self) -> bool:
        return self._lead() >= -self._limit.tolerance

    def _may_sample(self) -> bool:
        """Once sampling has begun, a reader that never sampled, such as an owner that only looks on, doesn't count."""
        return self._claims.anyone(LEARNERS if self._words[LEARNING] else READERS)

    def _may_add(self) -> bool:
        return not self._words[HANDLES] or self._claims.anyone(WRITERS)

    def count(self, batch: Batch) -> None:
        bump(self._table.pace, SAMPLED, batch._raw_ids.size)

    def _wait(self, call: str, peer: str, is_free: Callable[[], bool], peer_lives: Callable[[], bool]) -> None:
        if is_free():
            return
        began, pause, timeout = time.monotonic(), _FIRST_PAUSE, self._limit.timeout
        while True:
            is_gone = self._closed or not peer_lives()
            if is_free():
                return
            if is_gone:
                why = "it was closed" if self._closed else f"every {peer} has closed or died"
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
        self.pace.count(batch)
        return batch

    def after_clear(self) -> None:
        """The steps that are gone can't be paid for any more."""
        super().after_clear()
        self.pace.level()


class PacedWriter(Writer):
    pace: Pace

    def add(self, values: dict[str, Any], where: Any, envs: Any, priority: Any) -> None:
        self._wait()
        super().add(values, where, envs, priority)

    def extend(self, columns: dict[str, Any], envs: Any, priority: Any) -> None:
        self._wait()
        super().extend(columns, envs, priority)

    def _wait(self) -> None:
        if not self.tenure.settled:
            self.tenure.attend()
        self.pace.before_add()
