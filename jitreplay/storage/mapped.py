"""Storage in files, for buffers that are larger than memory or must outlive a kill."""

import os
from dataclasses import dataclass
from io import FileIO
from pathlib import Path
from typing import Any

from jitreplay.storage.arrays import Arrays, Storage
from jitreplay.storage.claims import OWNER
from jitreplay.storage.disk import as_path, read_document, write_document
from jitreplay.storage.files import LOCKS, SUFFIX, FileArrays, require_posix
from jitreplay.utils.checks import check_choice, set_frozen
from jitreplay.utils.stored import CheckpointError

NOTE = "mapped.json"
_ADVICE = "Use a smaller capacity, or a folder on a larger disk."


@dataclass(frozen=True)
class Mapped(Storage):
    """Files in the folder `path`, which the system pages in and out as memory allows. It has one owner at a time.

    After a kill, every add that had returned is there, and a half-written step is not. An `extend`, `assign` or
    `update_priorities` that was under way may have been applied in part. The files have no checksums and are never
    synced, so only `save` protects against a power loss.

    It isn't offered on Windows, or on a mount that has no file locks. On a network mount, its handles still work on one
    machine only. A mount that keeps locks to each client, such as NFS with `nolock`, can't refuse an owner on another
    machine.

    Args:
        path: The folder, which is made if it doesn't exist.
        mode: `"create"` refuses a folder that holds anything, and a buffer that the disk has no room for. `"open"`
            goes on with the buffer that is there, and cuts its open episodes. It needs the same `capacity`, `num_envs`,
            `ends`, `expire`, `keep` and `track_coverage`, and the same kind of sampler, with the same alpha, eps and
            floor under `Prioritized`. The fields and the random stream come from the folder, so `seed` has no effect.
            It is refused while the last owner, one of its readers or a writer that holds a ring is still open.
    """

    path: str | os.PathLike[str]
    mode: str = "create"

    def __post_init__(self) -> None:
        check_choice("mode", self.mode, "create", "open")
        set_frozen(self, path=os.fspath(as_path(self.path)))

    def open(self) -> Arrays:
        require_posix("Mapped storage")
        folder = Path(self.path)
        if self.mode == "create":
            folder.mkdir(parents=True, exist_ok=True)
            _require_empty(folder)
        elif not (folder / NOTE).exists():
            raise FileNotFoundError(f"{folder} holds no mapped buffer. To make one, use mode='create'.")
        arrays = _MappedArrays(folder, reopened=self.mode == "open")
        try:
            if not arrays.claims.own(arrays):
                raise ValueError(f"{folder} is in use by another buffer or its writers. Close those first.")
            if self.mode == "create":
                _require_empty(folder)  # again, now that nobody else can fill it
        except BaseException:
            arrays.close()
            raise
        return arrays


def _require_empty(folder: Path) -> None:
    """A folder that has been a mapped buffer's and has no note holds no step, whatever else is in it."""
    if (folder / NOTE).exists():
        raise FileExistsError(f"{folder} already holds a mapped buffer. To go on with it, use mode='open'.")
    if not (folder / LOCKS).is_file() and (path := next(folder.iterdir(), None)):
        raise FileExistsError(f"Mapped needs an empty folder, but {folder} holds {path.name!r}")


class _MappedArrays(FileArrays):
    in_memory = False

    def __init__(self, folder: Path, *, reopened: bool) -> None:
        super().__init__(folder, _ADVICE, create=True)
        self.reopened = self.expected = reopened

    def _open(self, name: str, nbytes: int, kept: int) -> tuple[FileIO, bool]:
        if self.reopened and kept and not (path := self.folder / (name + SUFFIX)).exists():
            raise CheckpointError(f"{path} is missing")
        return super()._open(name, nbytes, kept)

    def for_reader(self) -> Arrays:
        return _MappedArrays(self.folder, reopened=self.reopened)

    def recall(self) -> Any:
        return read_document(self.folder / NOTE)[0]

    def finish_reopening(self) -> None:
        self.reopened = self.expected = False

    def note(self, description: Any) -> None:
        write_document(self.folder / NOTE, description)

    def close(self) -> None:
        self.claims.leave(OWNER, self)

    def erase(self) -> None:
        for path in (self.folder / NOTE, *self.folder.glob(f"*{SUFFIX}")):
            path.unlink(missing_ok=True)

    def abandon(self) -> None:
        if not (self.folder / NOTE).exists():
            self.erase()
        self.claims.disown()
