"""Storage in memory that other processes can map."""

import contextlib
import os
import shutil
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from jitreplay.storage.arrays import Arrays, Storage
from jitreplay.storage.claims import ALIVE, open_claims
from jitreplay.storage.disk import as_path
from jitreplay.storage.files import LOCKS, FileArrays, require_posix
from jitreplay.utils.checks import set_frozen
from jitreplay.utils.finalizers import finalize_now, when_collected
from jitreplay.utils.memory import require_memory

_PREFIX = "jitreplay-shared-"
_MOUNT = Path("/dev/shm")
_SETUP_SECONDS = 60  # how long a new folder may go without its lock
_ADVICE = (
    "Use a smaller capacity, enlarge that shared-memory mount (in Docker, with --shm-size), "
    "or name another with Shared(folder)."
)


@dataclass(frozen=True)
class Shared(Storage):
    """Memory that the buffer's writers and readers map too, in the same user's processes on this machine.

    Its files are removed when the buffer is closed or collected, or its process exits. If that process is killed, the
    first `Shared` buffer made in the same `folder` after all its actors have ended removes them.

    Room is taken as soon as the fields are known, so a mount that is too small gives an error with both sizes, and not
    a crash at some later write. `Frames` take their room as they arrive, and an add that might not find it raises and
    changes nothing. It isn't offered on Windows, or on a mount that has no file locks.

    Args:
        folder: A mount in memory. By default it is /dev/shm, or the temporary folder where there is none.
    """

    folder: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        if self.folder is not None:
            set_frozen(self, folder=os.fspath(as_path(self.folder)))

    def open(self) -> Arrays:
        require_posix("Shared storage")
        mount = Path(self.folder or (_MOUNT if _MOUNT.is_dir() else tempfile.gettempdir()))
        if not mount.is_dir():
            raise NotADirectoryError(f"Shared needs a folder that exists, such as /dev/shm, but {mount} is none")
        _reclaim(mount)
        folder = mount.absolute() / f"{_PREFIX}{os.urandom(8).hex()}"
        try:
            folder.mkdir(0o700)
            return _SharedArrays(folder)
        except BaseException:
            _remove(folder, os.getpid())
            raise


def _reclaim(mount: Path) -> None:
    """Remove this user's folders that no live process has open."""
    for folder in mount.glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError):
            found = folder.lstat()
            if found.st_uid != os.geteuid():
                continue
            if (folder / LOCKS).exists():
                is_dead = not open_claims(folder / LOCKS).anyone(ALIVE)
            else:
                is_dead = time.time() - found.st_mtime > _SETUP_SECONDS
            if is_dead:
                shutil.rmtree(folder)


def _remove(folder: Path, process: int) -> None:
    if os.getpid() == process:
        shutil.rmtree(folder, ignore_errors=True)


class _SharedArrays(FileArrays):
    def __init__(self, folder: Path) -> None:
        self._remove = when_collected(self, _remove, folder, os.getpid())
        claims = open_claims(folder / "draft", create=True)
        claims.join(ALIVE)
        (folder / "draft").rename(folder / LOCKS)  # so that nobody finds it unlocked
        super().__init__(folder, _ADVICE, create=True)

    def require(self, what: str, steps: int, bookkeeping: int) -> None:
        super().require(what, steps, bookkeeping)
        require_memory(what, steps + bookkeeping, "Use a smaller capacity or smaller dtypes.")

    def grant(self, what: str, nbytes: int, more: int) -> int:
        return Arrays.grant(self, what, nbytes, more)

    def close(self) -> None:
        finalize_now(self._remove)
