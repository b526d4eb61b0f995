"""Read a checkpoint's folder, or map its steps copy-on-write."""

import contextlib
import mmap
import os
from collections.abc import Container, Iterator
from io import FileIO
from pathlib import Path

from jitreplay.checkpoint.changes import LastSave, save_point_of
from jitreplay.checkpoint.manifest import MANIFEST, CheckpointSource, Piece, read_manifest
from jitreplay.checkpoint.reading import read_checked, read_into
from jitreplay.engine.parts import Parts
from jitreplay.storage.disk import open_plain, read_document
from jitreplay.storage.mapped import NOTE
from jitreplay.storage.pages import LARGE_ARRAY, lay_over
from jitreplay.utils.arrays import Bytes
from jitreplay.utils.finalizers import when_collected
from jitreplay.utils.progress import Progress
from jitreplay.utils.stored import CheckpointError

_MOST_MAPS = 2**13  # a process may have about 65,000 in all, and each of these can make two
_ATTEMPTS = 8


class Folder(CheckpointSource):
    def __init__(self, path: Path, stack: contextlib.ExitStack) -> None:
        self.path, self.name, self._stack = path, str(path / MANIFEST), stack
        for _ in range(_ATTEMPTS):  # a save may replace the files between the manifest's reading and their opening
            content, self._text = read_document(path / MANIFEST)
            self.manifest, self.format = read_manifest(content, self.name), content["format"]
            try:
                self._files = [stack.enter_context(open_plain(path / file.name)) for file in self.manifest.files]
                break
            except FileNotFoundError as error:
                missing = error.filename
        else:
            raise CheckpointError(f"{missing} is missing")
        for opened, file in zip(self._files, self.manifest.files, strict=True):
            size = os.fstat(opened.fileno()).st_size
            if size != file.size:
                fault = "cut short" if size < file.size else "too long"
                raise CheckpointError(f"{path / file.name} is {fault}: it has {size:,} bytes instead of {file.size:,}")

    def fill(self, arrays: dict[str, Bytes], progress: Progress, *, mapped: bool, check: Container[str]) -> None:
        pieces = [piece for file in self.manifest.files for piece in file.pieces]
        too_short = _too_short_to_map(pieces)
        progress.expect(sum(piece.length for piece in pieces if piece.array in check))
        for opened, file in zip(self._files, self.manifest.files, strict=True):
            for piece, position in file.placed():
                target = None
                if piece.array in arrays:
                    array = arrays[piece.array]
                    target = array[piece.offset : piece.offset + piece.length]
                    if mapped and len(array) >= LARGE_ARRAY and piece.length > too_short:
                        _map(opened, position, target)
                        target = None
                if piece.array in check:
                    read_checked(opened, piece, position, target, progress)
                elif target is not None:
                    read_into(opened, position, target)

    def defer_checks(self, parts: Parts) -> None:
        when_collected(parts, self._stack.pop_all().close)  # the files stay open, since a save may remove them
        parts.check_source = lambda progress: self.fill({}, progress, mapped=False, check=self.manifest.arrays)

    def remember(self, parts: Parts, *, digest: bool) -> None:
        mark = save_point_of(parts, parts.table.ring.ends.copy(), digest=digest)
        parts.last_saves[self.path.resolve()] = LastSave(mark, self._text, self.manifest.files)


@contextlib.contextmanager
def open_folder(path: Path) -> Iterator[Folder]:
    if not (path / MANIFEST).exists():
        if (path / NOTE).exists():
            raise ValueError(f"{path} holds Mapped storage, not a checkpoint. Open it with Mapped(path, mode='open').")
        if path.is_file():
            raise NotADirectoryError(f"a checkpoint is a folder, but {path} is a file")
        raise FileNotFoundError(f"there is no checkpoint at {path}: it has no {MANIFEST}")
    with contextlib.ExitStack() as stack:
        yield Folder(path, stack)


def _too_short_to_map(pieces: list[Piece]) -> int:
    """The length up to which pieces are copied, so that the maps stay few."""
    lengths = sorted((piece.length for piece in pieces), reverse=True)
    longest_left_out = lengths[_MOST_MAPS] if len(lengths) > _MOST_MAPS else 0
    return max(longest_left_out, 2 * mmap.PAGESIZE)


def _map(file: FileIO, position: int, target: Bytes) -> None:
    """Lay the file's whole pages over `target`, which lies in an anonymous mapping, and read the ragged ends."""
    head = -target.ctypes.data % mmap.PAGESIZE
    is_aligned = (position + head) % mmap.PAGESIZE == 0
    size = (len(target) - head) // mmap.PAGESIZE * mmap.PAGESIZE if is_aligned else 0
    if size:
        lay_over(target[head : head + size], file, position + head)
    read_into(file, position, target[:head])
    read_into(file, position + head + size, target[head + size :])
