"""Hold samples and adds back, across threads and processes: to a ratio, or so that a queue loses nothing."""

import math
import time
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any

from jitreplay.engine.lease import RingLease
from jitreplay.kernels.compiler.decorators import bind
from jitreplay.kernels.ring import atomic_add, count_added, lacks_room
from jitreplay.samplers import Fifo
from jitreplay.storage.claims import LEARNERS, READERS, WRITERS
from jitreplay.table.table import HANDLES, LEARNING, SAMPLED, Table
from jitreplay.utils.arrays import Ids
from jitreplay.utils.checks import check_float, check_int, set_frozen
from jitreplay.utils.commits import Change, set_items

_PAUSES = 5e-5, 2e-3  # seconds


@dataclass(frozen=True)
class RateLimit:
    """Holds back whichever side runs ahead, so that `samples_per_insert` rows are sampled for each step added.

    A call waits only while its side is already past the tolerance, so the two sides never both wait. After a load or
    `clear()`, nothing is owed.

    Args:
        samples_per_insert: The rows for each step beyond `min_size`, over all readers and writers. A window is one row.
        min_size: The steps to add before the first sample. Make it enough for the views to serve a batch.
        tolerance: The sampled rows by which either side may be ahead.
        timeout: The seconds after which a waiting call raises `RateLimitError`, or None for no limit.
    """

    samples_per_insert: float
    min_size: int
    tolerance: float
    _: KW_ONLY
    timeout: float | None = 60.0

    def __post_init__(self) -> None:
        set_frozen(self, samples_per_insert=check_float("samples_per_insert", self.samples_per_insert, 1e-9, 1e4))
        set_frozen(
            self, min_size=check_int("min_size", self.min_size), tolerance=check_float("tolerance", self.tolerance)
        )
        if self.timeout is not None:
            set_frozen(self, timeout=check_float("timeout", self.timeout))


class RateLimitError(TimeoutError):
    """A `RateLimit` or `Fifo(block=True)` held a call back for too long, or in vain. The call has changed nothing.

    Attributes:
        peer_gone: Whether it was raised at once, since waiting can't help. For `sample`, a writer handle has been used,
            and every writer that was used has closed or died. For `add` and `extend`, every reader that has sampled
            has, or before the first sample, every reader. It is also set if another thread closes the buffer or the
            handle. An actor that dies before its first add is noticed only by the timeout.
    """

    def __init__(self, message: str, peer_gone: bool = False) -> None:
        super().__init__(message)
        self.peer_gone = peer_gone


class NoRoomError(Exception):
    """An add of so many steps to these envs must wait for a queue's reader. Nothing has changed."""

    def __init__(self, steps: int, lanes: Ids) -> None:
        self.steps, self.lanes = steps, lanes


def writers_lead(limit: RateLimit, added: int, sampled: int) -> float:
    """By how many sampled rows the writers are ahead."""
    over = added - limit.min_size
    return over * limit.samples_per_insert - sampled if over >= 0 else -math.inf


def hold_back(
    call: str, peer: str, limit: RateLimit | Fifo, is_free: Callable[[], bool], pauses: tuple[float, float]
) -> None:
    """Wait until `is_free()`, which raises if it never will be. Pauses double, between the two given."""
    began, (pause, longest) = time.monotonic(), pauses
    while not is_free():
        if limit.timeout is not None and time.monotonic() - began >= limit.timeout:
            raise RateLimitError(f"{call}() waited {limit.timeout:g} s for a {peer} to catch up, under {limit}")
        time.sleep(pause)
        pause = min(2 * pause, longest)


def peer_gone_error(call: str, limit: RateLimit | Fifo, peer: str | None = None) -> RateLimitError:
    """The error for a held call once every `peer` is gone, or with None, once its own side is closed."""
    why = "it was closed" if peer is None else f"every {peer} has closed or died"
    return RateLimitError(f"{call}() is held back by {limit}, and {why}", True)


class Pace:
    """What holds a reader or a writer back. As it stands, nothing does.

    A reader's methods take `has_rows`, which says whether the sample could be drawn now.
    """

    #: Whether each call must go through it. Otherwise a shortcut declines those that must wait.
    needs_python = False
    waits_for_rows = False

    def add(self, call: str, write: Callable[[], None]) -> None:
        """Write, once `call` may."""
        write()

    def before_sample(self, has_rows: Callable[[], bool]) -> None:
        """Wait until a sample may be drawn."""

    def may_sample_after(self, lock: Any, has_rows: Callable[[], bool]) -> bool:
        """Whether a sample may follow the one that holds `lock`, if any does, without waiting."""
        return True

    def counting(self, rows: int) -> list[Change]:
        """What counts these rows as sampled."""
        return []

    def paying(self) -> list[Change]:
        """What counts the steps added so far as paid for."""
        return []

    def close(self) -> None:
        """Make a call that is waiting raise."""


UNLIMITED = Pace()


class _WaitingPace(Pace):
    """A call waits until it may go on, its time is up, or its own side or the other is gone."""

    _limit: RateLimit | Fifo

    def __init__(self, table: Table, lease: RingLease | None) -> None:
        self._table, self._lease = table, lease
        self._claims = table.arrays.claims
        self._words = table.pace.data
        self._closed = False

    def close(self) -> None:
        self._closed = True
        self._claims.leave(LEARNERS, self)

    def _register_writer(self) -> None:
        if self._lease is not None and not self._lease.is_ready:
            self._lease.register_alive()

    def _has_writer(self) -> bool:
        return not self._words[HANDLES] or self._claims.anyone(WRITERS)

    def _wait(self, call: str, peer: str, is_free: Callable[[], bool], peer_lives: Callable[[], bool]) -> None:
        def check() -> bool:
            is_gone = self._closed or not peer_lives()  # first, since a peer's last call may free this side
            if not (free := is_free()) and is_gone:
                raise peer_gone_error(call, self._limit, None if self._closed else peer)
            return free

        if not is_free():
            hold_back(call, peer, self._limit, check, _PAUSES)


class LimitedPace(_WaitingPace):
    """One reader's or writer's part in the rate limit of a table, whose `pace` holds the counts that all share."""

    needs_python = True
    _limit: RateLimit

    def __init__(self, table: Table, limit: RateLimit, lease: RingLease | None = None) -> None:
        super().__init__(table, lease)
        self._limit = limit
        self._is_learner = False
        self._claims.watchers.add(self)

    def after_fork(self) -> None:
        self._is_learner = False

    def paying(self) -> list[Change]:
        owed = (count_added(self._table.ring) - self._limit.min_size) * self._limit.samples_per_insert
        return [set_items(self._table.pace, SAMPLED, max(math.ceil(owed), 0))]

    def add(self, call: str, write: Callable[[], None]) -> None:
        self._register_writer()
        self._wait("add", "reader", self._may_add_now, self._has_reader)
        write()

    def _may_add_now(self) -> bool:
        return writers_lead(self._limit, count_added(self._table.ring), self._words[SAMPLED]) <= self._limit.tolerance

    def before_sample(self, has_rows: Callable[[], bool]) -> None:
        if not self._is_learner:
            self._claims.join(LEARNERS, self)
            self._words[LEARNING], self._is_learner = 1, True
        self._wait("sample", "writer", self._may_sample_now, self._has_writer)

    def may_sample_after(self, lock: Any, has_rows: Callable[[], bool]) -> bool:
        with lock:
            return self._may_sample_now()

    def _may_sample_now(self) -> bool:
        return writers_lead(self._limit, count_added(self._table.ring), self._words[SAMPLED]) >= -self._limit.tolerance

    def _has_reader(self) -> bool:
        """Once sampling has begun, a reader that never sampled, such as an owner that only looks on, doesn't count."""
        return self._claims.anyone(LEARNERS if self._words[LEARNING] else READERS)

    def counting(self, rows: int) -> list[Change]:
        return [bind(atomic_add, self._table.pace, SAMPLED, rows)]


class QueuePace(_WaitingPace):
    """A writer's part in a queue that blocks, or with no lease, its one reader's.

    Args:
        look: Has the reader catch up, if it is at hand. It may find that it doesn't need some steps.
    """

    waits_for_rows = True

    def __init__(
        self, table: Table, queue: Fifo, lease: RingLease | None = None, look: Callable[[], None] = lambda: None
    ) -> None:
        super().__init__(table, lease)
        self._limit, self._look = queue, look
        if lease is None:
            self._claims.join(LEARNERS, self)

    def add(self, call: str, write: Callable[[], None]) -> None:
        self._register_writer()
        while True:
            try:
                return write()
            except NoRoomError as error:
                has_room = partial(self._has_room, error.steps, error.lanes)
            self._wait(call, "reader", has_room, partial(self._claims.anyone, LEARNERS))

    def _has_room(self, steps: int, lanes: Ids) -> bool:
        if self._closed:  # as by a resize, after which these rings say nothing
            return False
        self._look()
        return not lacks_room(self._table.ring, steps, lanes)

    def before_sample(self, has_rows: Callable[[], bool]) -> None:
        self._wait("sample", "writer", has_rows, self._has_writer)

    def may_sample_after(self, lock: Any, has_rows: Callable[[], bool]) -> bool:
        return has_rows()
