"""Save into a folder. Files are only ever added, and the one step that commits them is the manifest's renaming."""

import contextlib
import errno
import functools
import os
import re
import shutil
import sys
import zlib
from collections.abc import Iterator
from io import FileIO
from pathlib import Path

import numpy as np

from jitreplay.checkpoint.changes import Changes, LastSave, frozen
from jitreplay.checkpoint.manifest import FILE_NAME, MANIFEST, MAX_FILES, MAX_PADDING, File, Piece, write_manifest
from jitreplay.engine.parts import Parts
from jitreplay.fields.serializing import require_describable
from jitreplay.storage.disk import DOCUMENT_DRAFT, SEAL, open_plain, sync, sync_folder, write_all, write_document
from jitreplay.utils.arrays import Bytes
from jitreplay.utils.background import BackgroundThread
from jitreplay.utils.progress import Progress

if sys.platform != "win32":
    import fcntl

_STAGE = 2**22  # bytes
_GROWTH = 1.5  # a new base is written once the files would hold this many times what it takes
_MOST_PIECES = 2**15
_MOST_REMEMBERED = 8


def save(parts: Parts, folder: Path, progress: Progress) -> None:
    require_describable(parts.table.nest)
    folder = folder.resolve()
    with frozen(parts):
        if folder in parts.saving:
            # Only a signal's handler gets here. The save that it interrupted may go on, so no file is removed.
            _save(parts, folder, progress, is_alone=False)
            return
        parts.saving.add(folder)
        before = parts.last_saves.get(folder)
        try:
            _save(parts, folder, progress, is_alone=True)
        except FileNotFoundError:
            if parts.last_saves.get(folder) is before:  # otherwise such a handler has finished the job
                raise
        finally:
            parts.saving.discard(folder)


def _save(parts: Parts, folder: Path, progress: Progress, *, is_alone: bool) -> None:
    # A first save is built beside its place, so that a folder at `path` always holds a whole checkpoint.
    place = folder if folder.exists() else folder.with_name(f".{folder.name}.saving")
    if not folder.is_dir() and place is folder:
        raise NotADirectoryError(f"a checkpoint is a folder, but {folder} is a file")
    place.mkdir(parents=True, exist_ok=True)
    with _only_saver(place) if is_alone else contextlib.nullcontext():
        _require_ours(place)
        try:
            if is_alone:
                _tidy(place)
            last_save = _commit(parts, place, parts.last_saves.get(folder), progress)
            if place is not folder:
                place.rename(folder)
                sync_folder(folder.parent)
            parts.last_saves.pop(folder, None)
            parts.last_saves = dict([*parts.last_saves.items(), (folder, last_save)][-_MOST_REMEMBERED:])
        except OSError as error:
            if error.errno and error.filename is None:  # a failed write names no file
                error.filename = str(folder)
            raise
        finally:
            if is_alone:
                _tidy(folder)
                if place is not folder:
                    shutil.rmtree(place, ignore_errors=True)


def _commit(parts: Parts, folder: Path, last_save: LastSave | None, progress: Progress) -> LastSave:
    files = last_save.files if last_save is not None and _is_intact(folder, last_save) else []
    changes = Changes(parts, last_save.mark if last_save and files else None, progress)
    if files and (
        len(files) == MAX_FILES
        or sum(file.size for file in files) + changes.nbytes > _GROWTH * changes.whole_size
        or sum(len(file.pieces) for file in files[1:]) + changes.count > _MOST_PIECES
    ):
        files, changes = [], Changes(parts, None, progress)
    serial = max((int(path.name.split("-")[0]) for path in _data_files(folder)), default=0) % 10**11 + 1
    name = f"{serial:06}-{os.urandom(4).hex()}.pieces"
    progress.expect(changes.nbytes)
    with open_plain(folder / name, "xb") as file:
        files = [*files, File(name, _write_pieces(file, changes, progress))]
    text = write_document(folder / MANIFEST, write_manifest(parts, files, changes.queue))
    return LastSave(changes.mark, text, files)


def _write_pieces(file: FileIO, changes: Changes, progress: Progress) -> list[Piece]:
    pieces, position = [], 0
    with contextlib.closing(_Output(file, changes.nbytes)) as output:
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


@contextlib.contextmanager
def _only_saver(folder: Path) -> Iterator[None]:
    if sys.platform == "win32":
        yield
        return
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:  # any other means that the file system has no such locks
            if error.errno == errno.EWOULDBLOCK:
                raise BlockingIOError(f"another buffer is being saved to {folder} right now") from None
        yield
    finally:
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # a child that was forked meanwhile shares the descriptor
        os.close(descriptor)


def _data_files(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if FILE_NAME.fullmatch(path.name)]


def _manifest_text(folder: Path) -> bytes:
    try:
        with open_plain(folder / MANIFEST) as file:
            return file.readall()
    except FileNotFoundError:
        return b""


def _require_ours(folder: Path) -> None:
    """Refuse a folder of other things. Those that were put beside a checkpoint are left alone."""
    if not _data_files(folder) and not SEAL.match(_manifest_text(folder)):
        for path in folder.iterdir():
            if path.name != DOCUMENT_DRAFT:
                raise FileExistsError(
                    f"{folder} holds {path.name!r} and no checkpoint. Save to a folder of its own, such as "
                    f"{folder / 'buffer'}."
                )


def _is_intact(folder: Path, last_save: LastSave) -> bool:
    sizes = {path.name: path.stat().st_size for path in _data_files(folder)}
    if _manifest_text(folder) != last_save.text:
        return False
    return all(sizes.get(file.name) == file.size for file in last_save.files)


def _tidy(folder: Path) -> None:
    """Remove the files that the manifest doesn't name: those that it replaced, and those of failed saves."""
    with contextlib.suppress(OSError):
        paths = [*_data_files(folder), folder / DOCUMENT_DRAFT]  # first, in case a signal's handler saves meanwhile
        named = set(re.findall(FILE_NAME.pattern.encode(), _manifest_text(folder)))
        for path in paths:
            if path.name.encode() not in named:
                path.unlink(missing_ok=True)
