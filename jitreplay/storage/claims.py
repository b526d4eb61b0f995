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
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitreplay.utils.commits import T, finish, with_cleanup
from jitreplay.utils.finalizers import when_collected

if sys.platform != "win32":
    import fcntl

# The locked bytes. Ring e has byte `_RINGS + e`, which is tried only by the holder of `_TURN`: so a ring that is
# found locked has a writer, and not just someone who is checking for one.
OWNER, ALIVE, EDITS, READERS, LEARNERS, WRITERS, _TURN, _RINGS = range(0, 16, 2)

_NO_LOCKS = errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP

_ALL_CLAIMS: "weakref.WeakSet[Claims]" = weakref.WeakSet()
_OPEN: "weakref.WeakValueDictionary[tuple[int, int], FileClaims]" = weakref.WeakValueDictionary()
_DESCRIPTORS: dict[tuple[int, int], int] = {}
_opening = threading.RLock()


class Claims:
    """The claims within one process. A forked child starts with none.

    Each is noted under its holder before it is locked. So giving it up is right at any moment, and more than once.

    Attributes:
        lock: This process's one lock on the buffer's rows and cursors.
        watchers: Objects whose `after_fork()` is called in a forked child.
    """

    def __init__(self) -> None:
        self.lock: Any = threading.RLock()
        self.watchers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._forget()
        _ALL_CLAIMS.add(self)

    def _forget(self) -> None:
        self._rings: dict[int, int] = {}  # the `id` of each one's holder
        self._holders: list[dict[int, Any]] = [{} for _ in range(_RINGS)]  # for each byte, their finalizers by `id`
        self._is_alone = False

    def after_fork(self) -> None:
        self.lock._at_fork_reinit()
        self._forget()
        for watcher in list(self.watchers):
            watcher.after_fork()

    def _lock(self, start: int, count: int = 1, *, shared: bool = False, wait: bool = False) -> bool:
        return True

    def _unlock(self, start: int, count: int = 1) -> None:
        pass

    def _holding(self, byte: int, work: Callable[[], T], *, shared: bool = False) -> T:
        holder = object()

        def hold() -> T:
            self._holders[byte][id(holder)] = None
            self._lock(byte, shared=shared, wait=True)
            return work()

        with self.lock:
            return with_cleanup(hold, lambda: self._drop(byte, id(holder)))

    def take(self, envs: NDArray[np.int64], writer: object) -> None:
        """Claim these rings for one of the `WRITERS`, or none if any has a live writer. None only checks for that."""

        def claim() -> None:
            busy = sorted(self._rings.keys() & envs.tolist())
            for first, count in [] if busy else _runs(envs):
                if not self._lock(_RINGS + first, count, wait=False):
                    busy = list(range(first, first + count))
                    break
            if busy:
                which = f"env {busy[0]}" if len(busy) == 1 else f"one of the envs {busy[0]} to {busy[-1]}"
                raise ValueError(
                    f"{which} already has a live writer, and a ring can have only one. Close that writer, or give each "
                    "actor an env of its own with num_envs= and buffer.writer(env)."
                )
            if writer is not None:
                self._rings.update(dict.fromkeys(envs.tolist(), id(writer)))

        self._holding(_TURN, lambda: with_cleanup(claim, lambda: self._unlock_unclaimed(envs.tolist())))

    def release(self, envs: NDArray[np.int64], writer: object) -> None:
        """Give up those of these rings that this writer has."""
        with self.lock:
            self._release(envs.tolist(), id(writer))

    def _release(self, envs: list[int], holder: int) -> None:
        for env in envs:
            if env in self._rings and self._rings[env] == holder:
                del self._rings[env]
        self._unlock_unclaimed(envs)

    def _unlock_unclaimed(self, envs: Iterable[int]) -> None:
        if unclaimed := set(envs) - self._rings.keys():
            for first, count in _runs(np.array(list(unclaimed))):
                self._unlock(_RINGS + first, count)

    def alone(self, call: str, envs: int, work: Callable[[], T]) -> T:
        """Edit held rows. It refuses `call` if another process writes, and has one that starts to meanwhile wait."""

        def edit() -> T:
            if not self._lock(_RINGS, envs):
                raise ValueError(f"{call} is refused while another process writes. Close its writers first.")
            self._is_alone = True
            return self._holding(EDITS, work)

        def leave() -> None:
            self._is_alone = was_alone
            if len(self._rings) < envs and not was_alone:
                self._unlock_unclaimed(range(envs))

        with self.lock:
            was_alone = self._is_alone
            return self._holding(_TURN, lambda: with_cleanup(edit, leave))

    def unedited(self, work: Callable[[], T]) -> T:
        """Read held rows. It waits for the other processes' edits, and holds off new ones."""
        with self.lock:
            return self._holding(EDITS, work, shared=not self._is_alone)

    def own(self, owner: object) -> bool:
        """Become the one owner, unless there is one, or a writer or a reader that outlived the last."""

        def try_to() -> bool:
            if self._holders[OWNER] or self._rings or self.anyone(READERS):
                return False
            self._note(OWNER, owner)
            if self._lock(OWNER) and with_cleanup(lambda: self._lock(_RINGS, 0), lambda: self._unlock(_RINGS, 0)):
                return True
            self.leave(OWNER, owner)
            return False

        return self._holding(_TURN, try_to)

    def disown(self) -> None:
        """Give up the claims of an owner that never came into use, with those of its reader and its writer."""
        with self.lock:
            for role in (WRITERS, READERS, OWNER):
                for holder in list(self._holders[role]):
                    self._drop(role, holder)

    def join(self, role: int, holder: object = None) -> None:
        """Take a role until the holder leaves it or is collected. With none, it lasts as long as these claims."""
        with self.lock:
            self._note(role, holder)
            self._lock(role, shared=True, wait=True)

    def _note(self, role: int, holder: object) -> None:
        if (key := id(holder)) not in self._holders[role]:
            self._holders[role][key] = None if holder is None else when_collected(holder, self._drop, role, key)

    def leave(self, role: int, holder: object) -> None:
        """Undo a `join` or an `own`, if this process made one. A writer's rings are given up too."""
        self._drop(role, id(holder))

    def _drop(self, role: int, holder: int) -> None:
        with self.lock:
            if role == WRITERS:
                envs = [env for env, its_holder in self._rings.items() if its_holder == holder]
                finish(lambda: self._release(envs, holder))
            if (finalizer := self._holders[role].pop(holder, None)) is not None:
                finalizer.detach()
            self._unlock_unheld(role)

    def _unlock_unheld(self, role: int) -> None:
        if not self._holders[role]:
            self._unlock(role)

    def anyone(self, role: int) -> bool:
        """Whether any live process, this one included, has joined in that role."""
        with self.lock:
            if self._holders[role]:
                return True
            return not with_cleanup(lambda: self._lock(role), lambda: self._unlock_unheld(role))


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
                if error.errno in _NO_LOCKS:
                    raise io.UnsupportedOperation(
                        f"Mapped and Shared need file locks to keep writers apart, but the file system of "
                        f"{self._folder} gives none ({error.strerror}). Use a folder on a local disk, or Heap() and "
                        "save(), which needs no locks."
                    ) from None
                if error.errno != errno.EDEADLK:
                    raise
            time.sleep(1e-3)  # the system takes a process's threads for one, and so sees deadlocks that are none

    def _unlock(self, start: int, count: int = 1) -> None:
        try:
            fcntl.lockf(self._descriptor, fcntl.LOCK_UN, count, start)
        except OSError as error:
            if error.errno not in _NO_LOCKS:  # where `_lock` has already said so
                raise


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
        when_collected(claims, _close_if_unused, key).atexit = False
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
