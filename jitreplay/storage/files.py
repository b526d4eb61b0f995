"""Arrays that are the files of one folder, mapped into every process that uses them."""

import contextlib
import errno
import os
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from jitreplay.storage.arrays import Arrays, Storage
from jitreplay.storage.claims import ALIVE, open_claims
from jitreplay.storage.disk import open_plain
from jitreplay.storage.pages import aligned_zeros, map_shared
from jitreplay.utils.arrays import Bytes
from jitreplay.utils.machine import machine_id
from jitreplay.utils.memory import TooLargeError, format_bytes
from jitreplay.utils.stored import CheckpointError

LOCKS = "locks"
SUFFIX = ".array"
_MARGIN = 2**18  # bytes left free, since frames take whole pages


def require_posix(what: str) -> None:
    if sys.platform == "win32":
        raise ValueError(f"{what} isn't offered on Windows")


class FileArrays(Arrays):
    """Writing to a mapped page that the file system has no room for kills the process, so room is taken up front.

    Args:
        advice: What to do if the folder's file system is too small.
    """

    outlives_process = True

    def __init__(self, folder: Path, advice: str, *, create: bool = False) -> None:
        super().__init__()
        self.folder, self.advice = folder, advice
        self.claims = open_claims(folder / LOCKS, create=create)
        self.expected = not create  # whether the files must exist already

    def _place(self, name: str, nbytes: int, kept: int, *, sparse: bool, huge: bool) -> tuple[Bytes, bool]:
        if nbytes == 0:
            return aligned_zeros(0), True
        if os.getpid() != self.process:
            raise ValueError("only the process that made this buffer can fix its fields. Use buffer.writer(env) there.")
        path = self.folder / (name + SUFFIX)
        # A reopened buffer keeps even the files that it wipes, since the last owner's handles may have them mapped.
        is_new = not self.expected or (self.reopened and not kept and not path.exists())
        if is_new:
            path.unlink(missing_ok=True)
        with open_plain(path, "x+b" if is_new else "r+b") as file:
            least = kept if self.reopened else nbytes
            if not is_new and os.fstat(file.fileno()).st_size < least:
                raise CheckpointError(f"{path} is cut short: it needs {least:,} bytes")
            if is_new or self.reopened:
                self._size(file.fileno(), path, nbytes, sparse)
            memory = map_shared(file, nbytes, huge=huge and self.in_memory)
        if self.reopened and not is_new:
            memory[kept:] = 0
        return memory, is_new

    def _size(self, descriptor: int, path: Path, nbytes: int, sparse: bool) -> None:
        os.ftruncate(descriptor, nbytes)
        if not sparse and hasattr(os, "posix_fallocate"):
            try:
                os.posix_fallocate(descriptor, 0, nbytes)
            except OSError as error:
                if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.ENOMEM):
                    raise self._no_room(f"the array {path.stem!r}", nbytes) from None
                if error.errno not in (errno.EOPNOTSUPP, errno.EINVAL):
                    raise

    def _no_room(self, what: str, nbytes: int) -> TooLargeError:
        return TooLargeError(
            f"{what} needs about {format_bytes(nbytes)} ({nbytes:,} bytes), but {self.folder.parent} has only "
            f"{format_bytes(self._free())} free. {self.advice}"
        )

    def _free(self) -> int:
        return shutil.disk_usage(self.folder if self.folder.exists() else self.folder.parent).free

    def require(self, what: str, steps: int, bookkeeping: int) -> None:
        if not self.expected and steps > self._free():
            raise self._no_room(what, steps)

    def grant(self, what: str, nbytes: int, more: int) -> int:
        nbytes += _MARGIN
        if nbytes > (free := self._free()):
            raise self._no_room(what, nbytes)
        return min(more, (free - nbytes) // 64)  # other processes' writers may be growing too

    def drop(self, name: str) -> None:
        super().drop(name)
        if not self.expected:
            with contextlib.suppress(OSError):
                (self.folder / (name + SUFFIX)).unlink()

    def for_other_processes(self) -> Storage:
        return Guest(self.folder, self.advice, os.lstat(self.folder / LOCKS).st_ino, machine_id())


@dataclass(frozen=True)
class Guest(Storage):
    """The files of a buffer that another process owns."""

    folder: Path
    advice: str
    identity: int
    machine: str | None = None  # which handles from release 0.1.0 lack

    def open(self) -> Arrays:
        if self.machine not in (None, machine_id()):
            raise ValueError(
                f"the buffer behind this handle is on another machine, or this one has restarted. Even where machines "
                f"share {self.folder}, they don't see each other's writes to it in order. Use a ShardedBuffer for that."
            )
        with contextlib.suppress(FileNotFoundError):
            if os.lstat(self.folder / LOCKS).st_ino == self.identity:
                arrays = FileArrays(self.folder, self.advice)
                arrays.claims.join(ALIVE)
                return arrays
        raise ValueError(
            f"the buffer behind this handle is closed, or is on another machine: {self.folder} doesn't hold it"
        )
