"""Save into a folder. Files are only ever added, and the one step that commits them is the manifest's renaming.

While it holds the folder's lock, a save:

1. makes an empty draft and deletes every other, whose saves can then never commit;
2. writes and syncs one new file of pieces;
3. writes the manifest into its draft, without creating that again, and renames it over the old manifest;
4. deletes the files that the manifest doesn't name, unless another save has a draft by then.
"""

import contextlib
import errno
import functools
import os
import shutil
import zlib
from io import FileIO
from pathlib import Path

import numpy as np

from jitreplay.checkpoint.changes import Changes, LastSave, while_frozen
from jitreplay.checkpoint.manifest import FILE_NAME, MANIFEST, MAX_FILES, MAX_PADDING, File, Piece, write_manifest
from jitreplay.checkpoint.sharing import SaverLock, data_files, is_temporary, manifest_text, tidy
from jitreplay.engine.parts import Parts
from jitreplay.fields.serializing import require_describable
from jitreplay.storage.disk import SEAL, commit_draft, open_plain, seal, sole_draft, sync, sync_folder, write_all
from jitreplay.utils.arrays import Bytes
from jitreplay.utils.background import BackgroundThread
from jitreplay.utils.commits import with_cleanup
from jitreplay.utils.progress import Progress

_STAGE = 2**22  # bytes
_GROWTH = 1.5  # a new base is written once the files would hold this many times what it takes
_MOST_PIECES = 2**15
_MOST_REMEMBERED = 8
# How a save finds that another has removed its files, or has put a first checkpoint in place.
_OVERTAKEN = (errno.ENOENT, errno.ESTALE, errno.ENOTEMPTY, errno.EEXIST)


def save(parts: Parts, folder: Path, progress: Progress) -> None:
    require_describable(parts.table.nest)
    while_frozen(parts, functools.partial(_save_or_yield, parts, folder.resolve(), progress))


def _save_or_yield(parts: Parts, folder: Path, progress: Progress) -> None:
    others, before = parts.saving, parts.last_saves.get(folder)
    is_nested = folder in others  # as in a signal's handler, whose save takes over from the one under way
    try:
        parts.saving = others | {folder}
        _save(parts, folder, progress, is_locked=is_nested)
    except _OvertakenError:
        if parts.last_saves.get(folder) is before:  # otherwise such a handler has finished the job
            raise BlockingIOError(
                f"another buffer was being saved to {folder} at the same time, or the folder was removed"
            ) from None
    finally:
        parts.saving = others


class _OvertakenError(Exception):
    """Another save has taken this one's place."""


def _save(parts: Parts, folder: Path, progress: Progress, *, is_locked: bool) -> None:
    # A first save is built beside its place, so that a folder at `path` always holds a whole checkpoint.
    place = folder if folder.exists() else folder.with_name(f".{folder.name}.saving")
    if not folder.is_dir() and place is folder:
        raise NotADirectoryError(f"a checkpoint is a folder, but {folder} is a file")
    if place is not folder:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError):  # `exist_ok` would look again, when another save may have renamed it
            place.mkdir()
    lock = SaverLock(place)

    def write() -> None:
        if not is_locked:
            lock.acquire()
        try:
            with sole_draft(place) as draft:
                tidy(place, draft)
                last_save = _commit(parts, draft, parts.last_saves.get(folder), progress)
        finally:
            tidy(place)
        if place is not folder:
            place.rename(folder)
            sync_folder(folder.parent)
        parts.last_saves.pop(folder, None)
        parts.last_saves = dict([*parts.last_saves.items(), (folder, last_save)][-_MOST_REMEMBERED:])

    try:
        _require_ours(place)
        with_cleanup(write, lock.release)
    except OSError as error:
        if error.errno and error.filename is None:  # a failed write names no file
            error.filename = str(folder)
        if error.errno in _OVERTAKEN and str(error.filename).startswith((str(place), str(folder))):
            raise _OvertakenError from error
        raise
    finally:
        if place is not folder:
            _remove_unused(place, folder)


def _remove_unused(place: Path, folder: Path) -> None:
    """Remove the place where a first save is built, unless another save may yet rename it."""
    with contextlib.suppress(OSError):
        if (folder / MANIFEST).exists():
            shutil.rmtree(place)
        else:
            place.rmdir()


def _commit(parts: Parts, draft: Path, last_save: LastSave | None, progress: Progress) -> LastSave:
    folder = draft.parent
    files = last_save.files if last_save is not None and _is_intact(folder, last_save) else []
    changes = Changes(parts, last_save.mark if last_save and files else None, progress)
    if files and (
        len(files) == MAX_FILES
        or sum(file.size for file in files) + changes.nbytes > _GROWTH * changes.whole_size
        or sum(len(file.pieces) for file in files[1:]) + changes.count > _MOST_PIECES
    ):
        files, changes = [], Changes(parts, None, progress)
    serial = max((int(path.name.split("-")[0]) for path in data_files(folder)), default=0) % 10**11 + 1
    name = f"{serial:06}-{os.urandom(4).hex()}.pieces"
    progress.expect(changes.nbytes)
    with open_plain(folder / name, "xb") as file:
        files = [*files, File(name, _write_pieces(file, changes, progress))]
    text = seal(write_manifest(parts, files, changes.queue))
    commit_draft(draft, folder / MANIFEST, text)
    return LastSave(changes.mark, text, files)


def _write_pieces(file: FileIO, changes: Changes, progress: Progress) -> list[Piece]:
    output = _Output(file, changes.nbytes)

    def write() -> list[Piece]:
        pieces, position = [], 0
        for name, offset, data in changes:
            # A piece can be mapped where it has the same place in a page as in its array.
            padding = (offset - position) % min(MAX_PADDING, 1 << (len(data) // 32).bit_length())
            checksum = output.put(np.zeros(padding, np.uint8), 0)
            for start in range(0, len(data), _STAGE):
                checksum = output.put(data[start : start + _STAGE], checksum)
                progress.advance(min(_STAGE, len(data) - start))
            pieces.append(Piece(name, offset, len(data), padding, checksum))
            position += padding + len(data)
        output.finish()
        return pieces

    return with_cleanup(write, output.close)


class _Output:
    """Bytes are copied before their checksum is taken, since other processes may be changing them.

    One stage is filled while the other is written.
    """

    def __init__(self, file: FileIO, expected: int) -> None:
        self._file = file
        self._stage, self._other = np.empty((2, min(_STAGE, 2 * expected + 1)), np.uint8)
        self._used = self._position = 0
        self._background = BackgroundThread()

    def put(self, data: Bytes, checksum: int) -> int:
        while len(data):
            room = self._stage[self._used :][: len(data)]
            room[:] = data[: len(room)]
            data = data[len(room) :]
            checksum = zlib.crc32(room.data, checksum)
            self._used += len(room)
            if self._used == len(self._stage):
                self._background.start(functools.partial(self._write, self._stage))
                self._stage, self._other, self._used = self._other, self._stage, 0
        return checksum

    def _write(self, data: Bytes) -> None:
        write_all(self._file, data)
        if hasattr(os, "posix_fadvise"):  # this sends them on their way, which leaves less for the sync
            with contextlib.suppress(OSError):
                os.posix_fadvise(self._file.fileno(), self._position, len(data), os.POSIX_FADV_DONTNEED)
        self._position += len(data)

    def finish(self) -> None:
        self._background.wait()
        write_all(self._file, self._stage[: self._used])
        sync(self._file.fileno())

    def close(self) -> None:
        self._background.close()


def _require_ours(folder: Path) -> None:
    """Refuse a folder of other things. Those that were put beside a checkpoint are left alone."""
    paths = [path for path in folder.iterdir() if not is_temporary(path)]
    if paths and not any(FILE_NAME.fullmatch(path.name) for path in paths) and not SEAL.match(manifest_text(folder)):
        raise FileExistsError(
            f"{folder} holds {paths[0].name!r} and no checkpoint. Save to a folder of its own, such as "
            f"{folder / 'buffer'}."
        )


def _is_intact(folder: Path, last_save: LastSave) -> bool:
    sizes = {path.name: path.stat().st_size for path in data_files(folder)}
    if manifest_text(folder) != last_save.text:
        return False
    return all(sizes.get(file.name) == file.size for file in last_save.files)
