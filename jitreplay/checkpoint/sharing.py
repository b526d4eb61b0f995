"""Keep saves to one folder apart, on whichever machines they run.

A lock refuses a second save at once. Where locks do nothing, `sole_draft` still keeps the checkpoint whole: the later
save takes the earlier one's draft away, so that the earlier one is refused when it commits.
"""

import contextlib
import errno
import os
import re
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from jitreplay.checkpoint.manifest import FILE_NAME, MANIFEST
from jitreplay.storage.disk import DRAFT_NAME, drafts_in, open_plain
from jitreplay.utils.commits import commit

if sys.platform != "win32":
    import fcntl

LOCK = ".jitreplay-lock"


def is_temporary(path: Path) -> bool:
    """Whether a save that is under way, or was killed, may have left it. NFS renames a removed file that is open."""
    return path.name == LOCK or path.name.startswith(".nfs") or DRAFT_NAME.fullmatch(path.name) is not None


class SaverLock:
    """Refuses other saves to a folder, which may be renamed meanwhile.

    The lock is on a file that is open for writing, since NFS tells the server of no other.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._open: list[int] = []  # the folder, and then the file
        self._is_held = False

    def acquire(self) -> None:
        if sys.platform == "win32":
            return
        try:
            self._open.append(os.open(self._folder, os.O_RDONLY))
            self._open.append(os.open(LOCK, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666, dir_fd=self._open[0]))
        except OSError:  # such as another user's lock file. If the folder can't be written to, the save says so.
            return
        _lock(self._open[1], self._folder)
        self._is_held = True

    def release(self) -> None:
        """It is right however far `acquire` or an earlier `release` has come."""
        if self._is_held:
            self._is_held = False
            with contextlib.suppress(OSError):
                os.unlink(LOCK, dir_fd=self._open[0])
        if len(self._open) == 2:
            with contextlib.suppress(OSError):
                fcntl.flock(self._open[1], fcntl.LOCK_UN)  # a child that was forked meanwhile shares the descriptor
        while self._open:
            commit(partial(self._open.pop), partial(os.close, self._open[-1]))


@contextlib.contextmanager
def only_saver(folder: Path) -> Iterator[None]:
    lock = SaverLock(folder)
    try:
        lock.acquire()
        yield
    finally:
        lock.release()


def _lock(descriptor: int, folder: Path) -> None:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:  # any other means that the file system has no locks
        if error.errno in (errno.EWOULDBLOCK, errno.EACCES):
            raise BlockingIOError(f"another buffer is being saved to {folder} right now") from None


def data_files(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if FILE_NAME.fullmatch(path.name)]


def manifest_text(folder: Path) -> bytes:
    try:
        with open_plain(folder / MANIFEST) as file:
            return file.readall()
    except FileNotFoundError:
        return b""


def tidy(folder: Path, own_draft: Path | None = None) -> None:
    """Remove the files that the manifest doesn't name: those that it replaced, and those of failed saves.

    The order of the three looks matters. A save makes its draft before its file. So if no draft is found after the
    files were listed, each of their saves has committed or never will, and the manifest tells which.
    """
    with contextlib.suppress(OSError):
        paths = data_files(folder)
        if any(draft != own_draft for draft in drafts_in(folder)):
            return  # that save tidies when it ends
        named = set(re.findall(FILE_NAME.pattern.encode(), manifest_text(folder)))
        for path in paths:
            if path.name.encode() not in named:
                path.unlink(missing_ok=True)
