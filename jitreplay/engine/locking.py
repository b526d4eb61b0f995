"""The order in which a reader's two locks are taken, even by a signal's handler."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

from jitreplay.table.table import Table
from jitreplay.utils.commits import T, with_cleanup

_PATIENCE = 1e-3  # seconds between a handler's looks at who holds a lock


class ReaderLocks:
    """The base of `Reader`. It takes `lock`, and then in `_lock_table` the table's.

    Args:
        is_exclusive: Whether the two are one lock, so that this process's writers wait for every call.

    Attributes:
        awaits_table: Whether the holder of `lock` is about to wait for the table's, or is waiting.
    """

    def __init__(self, table: Table, *, is_exclusive: bool) -> None:
        self.table = table
        self.lock: Any = table.lock if is_exclusive else threading.RLock()
        self.awaits_table = False

    def locked(self, work: Callable[[], T]) -> T:
        """Work with `lock`, even in a signal's handler that has interrupted a holder of the table's.

        That would wait for ever if the holder of `lock` waited for the table's. But such a holder can't stir before
        the handler returns, and has left everything whole, so the handler works in its stead.
        """
        lock = self.lock
        if not self.table.lock._is_owned() or lock._is_owned():
            with lock:
                return work()

        def wait_and_work() -> T:
            while not self.awaits_table and not lock.acquire(timeout=_PATIENCE):
                pass
            return work()

        return with_cleanup(wait_and_work, lambda: lock._is_owned() and lock.release())

    def with_table(self, work: Callable[[], T]) -> T:
        """Work with both locks, so that nothing else in this process changes the buffer."""
        return self.locked(partial(self._lock_table, work))

    def _lock_table(self, work: Callable[[], T]) -> T:
        before = self.awaits_table
        try:
            self.awaits_table = True
            with self.table.lock:
                self.awaits_table = before
                return work()
        finally:
            self.awaits_table = before

    def unedited(self, work: Callable[[], T]) -> T:
        """Work with both locks, while other processes can only add."""
        return self.with_table(partial(self.table.arrays.claims.unedited, work))


class RefusingLock:
    """Stands in, in a forked child, for the lock of a reader that only the parent can use."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def __enter__(self) -> NoReturn:
        raise ValueError(self._reason)

    def __exit__(self, *_: object) -> None:
        pass

    _is_owned = __enter__
