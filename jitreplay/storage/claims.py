"""Who is using a buffer: the one live writer of each ring, and its readers.

Between processes these are POSIX record locks on single bytes of one file. The system drops such a lock when its
holder dies, and a forked child doesn't inherit it. It also drops all of a process's locks when that process closes
any descriptor of the file, so each process opens the file once, through `open_claims`.
"""

import contextlib
import errno
import io
import os
import sys
import threading
import time
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

if sys.platform != "win32":
    import fcntl

# The locked bytes. Ring e has byte `_RINGS + e`, which is tried only by the holder of `_TURN`: so a ring that is
# found locked has a writer, and not just someone who is checking for one.
OWNER, ALIVE, EDITS, READERS, LEARNERS, WRITERS, _TURN, _RINGS = range(0, 16, 2)

_ALL_CLAIMS: "weakref.WeakSet[Claims]" = weakref.WeakSet()
_OPEN: "weakref.WeakValueDictionary[tuple[int, int], FileClaims]" = weakref.WeakValueDictionary()
_DESCRIPTORS: dict[tuple[int, int], int] = {}
_opening = threading.RLock()


class Claims:
    """The claims within one process. A forked child starts with none.

    Attributes:
        lock: This process's one lock on the buffer's rows and cursors.
        watchers: Objects whose `after_fork()` is called in a forked child.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.watchers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._forget()
        _ALL_CLAIMS.add(self)

    def _forget(self) -> None:
        self._rings: set[int] = set()
        self._holds = [0] * _RINGS  # how often this process holds each byte

    def after_fork(self) -> None:
        self.lock._at_fork_reinit()  # type: ignore[attr-defined]
        self._forget()
        for watcher in list(self.watchers):
            watcher.after_fork()

    def _lock(self, start: int, count: int = 1, *, shared: bool = False, wait: bool = False) -> bool:
        return True

    def _unlock(self, start: int, count: int = 1) -> None:
        pass

    @contextlib.contextmanager
    def _holding(self, byte: int, *, shared: bool = False) -> Iterator[None]:
        with self.lock:
            self.join(byte, shared=shared)
            try:
                yield
            finally:
                self.leave(byte, os.getpid())

    def take(self, envs: NDArray[np.int64], *, probe: bool = False) -> None:
        """Claim these rings, or none if any has a live writer. With `probe`, only check that they are free."""
        with self._holding(_TURN):
            busy, locked = sorted(self._rings.intersection(envs.tolist())), []
            for first, count in [] if busy else _runs(envs):
                if not self._lock(_RINGS + first, count, wait=False):
                    busy = list(range(first, first + count))
                    break
                locked.append((_RINGS + first, count))
            if busy or probe:
                for run in locked:
                    self._unlock(*run)
            if busy:
                which = f"env {busy[0]}" if len(busy) == 1 else f"one of the envs {busy[0]} to {busy[-1]}"
                raise ValueError(
                    f"{which} already has a live writer, and a ring can have only one. Close that writer, or give each "
                    "actor an env of its own with num_envs= and buffer.writer(env)."
                )
            if not probe:
                self._rings.update(envs.tolist())

    def release(self, envs: NDArray[np.int64]) -> None:
        with self.lock:
            self._rings.difference_update(envs.tolist())
            for first, count in _runs(envs):
                self._unlock(_RINGS + first, count)

    @contextlib.contextmanager
    def alone(self, call: str, envs: int) -> Iterator[None]:
        """Refuse `call` if another process writes, and have one that starts to meanwhile wait."""
        with self._holding(_TURN):
            if not self._lock(_RINGS, envs):
                raise ValueError(f"{call} is refused while another process writes. Close its writers first.")
            try:
                with self.editing(shared=False):
                    yield
            finally:
                if len(self._rings) < envs:
                    self.release(np.setdiff1d(np.arange(envs), list(self._rings)))

    def editing(self, *, shared: bool) -> contextlib.AbstractContextManager[None]:
        """Wait for the other processes' edits of held rows, and hold off new ones."""
        return self._holding(EDITS, shared=shared)

    def own(self) -> bool:
        """Become the one owner, unless there is one, or a writer or a reader that outlived the last."""
        with self._holding(_TURN):
            if self._holds[OWNER] or self._rings or self.anyone(READERS) or not self._lock(OWNER):
                return False
            if not self._lock(_RINGS, 0):
                self._unlock(OWNER)
                return False
            self._unlock(_RINGS, 0)
            self._holds[OWNER] = 1
            return True

    def join(self, role: int, *, shared: bool = True) -> None:
        with self.lock:
            if not (shared and self._holds[role]):
                self._lock(role, shared=shared, wait=True)
            self._holds[role] += 1

    def leave(self, role: int, process: int) -> None:
        """Undo a `join` or an `own`, if this is the process that made it."""
        if process == os.getpid():
            with self.lock:
                self._holds[role] -= 1
                if not self._holds[role]:
                    self._unlock(role)

    def anyone(self, role: int) -> bool:
        """Whether any live process, this one included, has joined in that role."""
        with self.lock:
            if self._holds[role] or not self._lock(role):
                return True
            self._unlock(role)
            return False


class FileClaims(Claims):
    def __init__(self, descriptor: int, folder: Path) -> None:
        super().__init__()
        self._descriptor, self._folder = descriptor, folder

    def _lock(self, start: int, count: int = 1, *, shared: bool = False, wait: bool = False) -> bool:
        mode = (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB)
        while True:
            try:
                fcntl.lockf(self._descriptor, mode, count, start)
                return True
            except OSError as error:
                if error.errno in (errno.EACCES, errno.EAGAIN):
                    return False
                if error.errno in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                    raise io.UnsupportedOperation(
                        f"Mapped and Shared need file locks to keep writers apart, but the file system of "
                        f"{self._folder} gives none ({error.strerror}). Use a folder on a local disk, or Heap() and "
                        "save(), which needs no locks."
                    ) from None
                if error.errno != errno.EDEADLK:
                    raise
            time.sleep(1e-3)  # the system takes a process's threads for one, and so sees deadlocks that are none

    def _unlock(self, start: int, count: int = 1) -> None:
        fcntl.lockf(self._descriptor, fcntl.LOCK_UN, count, start)


def open_claims(path: Path, *, create: bool = False) -> FileClaims:
    with _opening:
        with contextlib.suppress(FileNotFoundError):
            found = os.lstat(path)
            key = found.st_dev, found.st_ino
            if (claims := _OPEN.get(key)) is not None:
                return claims
            _close_if_unused(key)  # now, since another thread that is about to would drop the new locks
        descriptor = os.open(path, os.O_RDWR | os.O_NOFOLLOW | (os.O_CREAT if create else 0), 0o666)
        found = os.fstat(descriptor)
        key = found.st_dev, found.st_ino
        claims = _OPEN[key] = FileClaims(descriptor, path.parent)
        _DESCRIPTORS[key] = descriptor
        weakref.finalize(claims, _close_if_unused, key).atexit = False
        return claims


def _close_if_unused(key: tuple[int, int]) -> None:
    with _opening:
        if key not in _OPEN and key in _DESCRIPTORS:
            os.close(_DESCRIPTORS.pop(key))


def _runs(envs: NDArray[np.int64]) -> list[tuple[int, int]]:
    """The first and the length of each run of consecutive numbers."""
    ordered = np.sort(envs)
    runs = np.split(ordered, np.flatnonzero(np.diff(ordered) != 1) + 1)
    return [(int(run[0]), len(run)) for run in runs if len(run)]


def _after_fork() -> None:
    global _opening
    _opening = threading.RLock()
    for claims in list(_ALL_CLAIMS):
        claims.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
