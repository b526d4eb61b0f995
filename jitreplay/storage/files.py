"""Arrays that are the files of one folder, mapped into every process that uses them."""

import contextlib
import errno
import os
import shutil
import sys
from dataclasses import dataclass
from io import FileIO
from pathlib import Path

from jitreplay.storage.arrays import Arrays, Storage
from jitreplay.storage.claims import ALIVE, open_claims
from jitreplay.storage.disk import open_plain
from jitreplay.storage.pages import aligned_zeros, allocate_whole_pages, map_shared
from jitreplay.storage.reservations import SMALL_RESERVATION, Reservation, SparseMapping
from jitreplay.utils.arrays import Bytes
from jitreplay.utils.finalizers import when_collected
from jitreplay.utils.machine import machine_id
from jitreplay.utils.memory import TooLargeError, address_space_left, format_bytes
from jitreplay.utils.stored import CheckpointError

LOCKS = "locks"
SUFFIX = ".array"
_MARGIN = 2**18  # bytes left free, since frames take whole pages


def require_posix(what: str) -> None:
    if sys.platform == "win32":
        raise ValueError(f"{what} isn't offered on Windows")


class _Disk:
    """The room on a folder's file system, and what to do if there is too little."""

    def __init__(self, folder: Path, advice: str, *, in_memory: bool) -> None:
        self._folder, self._advice, self._in_memory = folder, advice, in_memory

    def require(self, what: str, nbytes: int) -> None:
        if nbytes > self._free():
            raise self._no_room(what, nbytes)

    def take(self, what: str, file: FileIO, start: int, stop: int) -> None:
        """Have the file system set aside these bytes of a file, if it can do that. What they hold stays."""
        try:
            if not self._in_memory:
                allocate_whole_pages(file, start, stop)
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(file.fileno(), start, stop - start)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.ENOMEM):
                raise self._no_room(what, stop - start, is_quota=error.errno == errno.EDQUOT) from None
            if error.errno not in (errno.EOPNOTSUPP, errno.EINVAL):
                raise

    def _no_room(self, what: str, nbytes: int, *, is_quota: bool = False) -> TooLargeError:
        lack = "is at its quota" if is_quota else f"has only {format_bytes(self._free())} free"
        return TooLargeError(
            f"{what} needs about {format_bytes(nbytes)} ({nbytes:,} bytes), but {self._folder.parent} {lack}. "
            f"{self._advice}"
        )

    def _free(self) -> int:
        return shutil.disk_usage(self._folder if self._folder.exists() else self._folder.parent).free


class _FileReservation(Reservation):
    """A sparse file. It stays open, since its owner may remove it while others go on writing."""

    def __init__(self, memory: Bytes | SparseMapping, file: FileIO, disk: _Disk) -> None:
        super().__init__(memory)
        self.needs_securing = True
        self._file, self._disk = file, disk
        when_collected(self, file.close)

    def require(self, what: str, nbytes: int) -> None:
        super().require(what, nbytes)
        self._disk.require(what, nbytes + _MARGIN)

    def secure(self, what: str, start: int, stop: int) -> None:
        super().secure(what, start, stop)
        self._disk.take(what, self._file, start, stop)


class _FileRegion(Reservation):
    """A sparse file, which is open only while room is taken in it."""

    def __init__(self, memory: Bytes, path: Path, disk: _Disk) -> None:
        super().__init__(memory)
        self.needs_securing = True
        self._path, self._disk = path, disk

    def require(self, what: str, nbytes: int) -> None:
        self._disk.require(what, nbytes + _MARGIN)

    def secure(self, what: str, start: int, stop: int) -> None:
        with _open_region(self._path, "r+b") as file:
            self._disk.take(what, file, start, stop)


def _open_region(path: Path, mode: str) -> FileIO:
    try:
        return open_plain(path, mode)
    except FileNotFoundError:
        raise ValueError(f"the buffer behind this handle is closed: {path.parent} doesn't hold it") from None


class FileArrays(Arrays):
    """Writing to a mapped page that the file system has no room for kills the process, so room is taken beforehand.

    Args:
        advice: What to do if the folder's file system is too small.
    """

    outlives_process = True

    def __init__(self, folder: Path, advice: str, *, create: bool = False) -> None:
        super().__init__()
        self.folder, self.advice, self._disk = folder, advice, _Disk(folder, advice, in_memory=self.in_memory)
        self.claims = open_claims(folder / LOCKS, create=create)
        self.expected = not create  # whether the files must exist already

    def _place(self, name: str, nbytes: int, kept: int) -> tuple[Bytes, bool]:
        if nbytes == 0:
            return aligned_zeros(0), True
        path = self.folder / (name + SUFFIX)
        if name in self.recent and not (path.exists() and path.stat().st_size):  # empty after a kill as it was made
            kept = 0
        file, is_new = self._open(name, nbytes, kept)
        with file:
            if is_new or self.reopened:
                os.ftruncate(file.fileno(), nbytes)
                self._disk.take(f"the array {name!r}", file, 0, nbytes)
            memory = map_shared(file, nbytes, huge=self.in_memory)
        if self.reopened and not is_new:
            memory[kept:] = 0
        return memory, is_new

    def _reserve(self, name: str, nbytes: int, run: int, huge: bool) -> Reservation:
        file, is_new = self._open(name, nbytes, nbytes)
        huge = huge and self.in_memory
        try:
            if is_new:
                os.ftruncate(file.fileno(), nbytes)
            if nbytes > SMALL_RESERVATION and address_space_left() is not None:
                return _FileReservation(SparseMapping(nbytes, run, huge=huge, file=file), file, self._disk)
            return _FileReservation(map_shared(file, nbytes, huge=huge), file, self._disk)
        except BaseException:
            file.close()
            raise

    def _region(self, name: str, nbytes: int, huge: bool) -> Reservation:
        path = self.folder / (name + SUFFIX)
        with _open_region(path, "a+b") as file:
            if 0 < os.fstat(file.fileno()).st_size < nbytes:
                raise CheckpointError(f"{path} is cut short: it needs {nbytes:,} bytes")
            os.ftruncate(file.fileno(), nbytes)
            return _FileRegion(map_shared(file, nbytes, huge=False), path, self._disk)

    def has(self, name: str) -> bool:
        return (self.folder / (name + SUFFIX)).exists()

    def _open(self, name: str, nbytes: int, kept: int) -> tuple[FileIO, bool]:
        """An array's file, and whether it is new."""
        if os.getpid() != self.process:
            raise ValueError("only the process that made this buffer can fix its fields. Use buffer.writer(env) there.")
        path = self.folder / (name + SUFFIX)
        # A reopened buffer keeps even the files that it wipes, since the last owner's handles may have them mapped.
        is_new = not self.expected or (self.reopened and not kept and not path.exists())
        if is_new:
            path.unlink(missing_ok=True)
        file, least = open_plain(path, "x+b" if is_new else "r+b"), kept if self.reopened else nbytes
        if not is_new and os.fstat(file.fileno()).st_size < least:
            file.close()
            raise CheckpointError(f"{path} is cut short: it needs {least:,} bytes")
        return file, is_new

    def require(self, what: str, steps: int, bookkeeping: int) -> None:
        if not self.expected:
            self._disk.require(what, steps)

    def grant(self, what: str, nbytes: int, more: int) -> int:
        return more  # the pages go to the disk as memory runs short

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
