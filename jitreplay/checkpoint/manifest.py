"""What a manifest holds, and the checks on all of it that need no other file."""

import re
from abc import ABC, abstractmethod
from collections.abc import Container, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from numpy.typing import NDArray

from jitreplay.checkpoint.queue import QUEUE, Queue, read_queue
from jitreplay.engine.description import Description, read_description, write_description
from jitreplay.engine.parts import Parts
from jitreplay.fields.layout import Layout
from jitreplay.table.table import required_sizes
from jitreplay.utils.arrays import Bytes
from jitreplay.utils.messages import describe
from jitreplay.utils.progress import Progress
from jitreplay.utils.stored import CheckpointError, as_checkpoint_error, check_list, check_short_name

MANIFEST = "manifest.json"
FILE_NAME = re.compile(r"[0-9]{6,12}-[0-9a-f]{8}\.pieces")
MAX_FILES = 64
MAX_PADDING = 2**16


class Piece(NamedTuple):
    """`padding` zeros and then `length` bytes of a file, which belong at `offset` in an array."""

    array: str
    offset: int
    length: int
    padding: int
    checksum: int  # the CRC-32 of both


class File(NamedTuple):
    """Its pieces lie end to end, and replace what earlier files said of the same bytes."""

    name: str
    pieces: list[Piece]

    @property
    def size(self) -> int:
        return sum(piece.padding + piece.length for piece in self.pieces)

    def placed(self) -> Iterator[tuple[Piece, int]]:
        """Each piece, and where its bytes start."""
        position = 0
        for piece in self.pieces:
            yield piece, position + piece.padding
            position += piece.padding + piece.length


@dataclass(frozen=True)
class Manifest:
    description: Description
    arrays: dict[str, tuple[str, int]]  # each one's dtype and size in bytes
    files: list[File]
    queue: Queue | None


def shapes_of(arrays: dict[str, NDArray[Any]]) -> dict[str, tuple[str, int]]:
    return {name: (array.dtype.str, array.nbytes) for name, array in arrays.items()}


def write_manifest(parts: Parts, files: list[File], queue: Any) -> dict[str, Any]:
    shapes = shapes_of(parts.kept)
    queued = [piece.offset + piece.length for file in files for piece in file.pieces if piece.array == QUEUE]
    if queued:
        shapes[QUEUE] = "|u1", max(queued)
    content: dict[str, Any] = {
        "buffer": write_description(
            parts.config, parts.table, parts.table.layout, parts.reader.views, parts.reader.is_gated
        ),
        "arrays": {name: {"dtype": dtype, "bytes": size} for name, (dtype, size) in shapes.items()},
        "files": [{"name": file.name, "pieces": file.pieces} for file in files],
    }
    content["format"] = content["buffer"].pop("format", 1)
    if parts.reader.assigned_beta is not None:
        content["buffer"]["beta"] = parts.reader.assigned_beta
    if queue is not None:
        content["queue"] = queue
    return content


def read_manifest(content: dict[str, Any], name: object) -> Manifest:
    with as_checkpoint_error(name):
        arrays = {
            check_short_name(key): (check_short_name(each["dtype"]), _count(each["bytes"]))
            for key, each in content["arrays"].items()
        }
        files = [_read_file(file, arrays) for file in check_list(content["files"], MAX_FILES)]
        if not files or len({file.name for file in files}) < len(files):
            raise ValueError("it must list at least one file, and none twice")
        description = read_description(content["buffer"])
        _require_sizes(description, arrays)
        queued = sum(piece.length for piece in files[-1].pieces if piece.array == QUEUE)
        if QUEUE in arrays and arrays[QUEUE][1] > sum(file.size for file in files):
            raise ValueError(f"the array {QUEUE!r} is larger than the files")
        queue = read_queue(content["queue"], min(queued, arrays[QUEUE][1])) if "queue" in content else None
        return Manifest(description, arrays, files, queue)


def _require_sizes(stored: Description, arrays: dict[str, tuple[str, int]]) -> None:
    """Check the capacity and the fields against the arrays, before any memory is asked for on their word."""
    slots = stored.config.capacity + stored.config.rings
    for name, size in required_sizes(slots, Layout(stored.config.fields) if stored.complete else None).items():
        if size and arrays[name][1] != size:
            raise ValueError(f"the array {name!r} must have {size:,} bytes, not {arrays[name][1]:,}")


def _count(value: Any, highest: int = 2**62) -> int:
    if type(value) is not int or not 0 <= value <= highest:
        raise ValueError(f"a whole number from 0 to {highest:,} is needed, not {describe(value)}")
    return value


def _read_file(stored: Any, arrays: dict[str, tuple[str, int]]) -> File:
    if not FILE_NAME.fullmatch(stored["name"]):
        raise ValueError(f"{describe(stored['name'])} isn't the name of one of its files")
    pieces = [Piece(*check_list(piece, 5)) for piece in check_list(stored["pieces"], 2**23)]
    for piece in pieces:
        _count(piece.padding, MAX_PADDING)
        _count(piece.checksum, 2**32 - 1)
        if _count(piece.offset) + _count(piece.length) > arrays[piece.array][1]:
            raise ValueError(f"a piece of {stored['name']} ends outside the array {piece.array!r}")
    return File(stored["name"], pieces)


class CheckpointSource(ABC):
    """A manifest, and a way to the bytes of its pieces.

    Attributes:
        name: What errors call it.
    """

    name: str
    manifest: Manifest

    @abstractmethod
    def fill(self, arrays: dict[str, Bytes], progress: Progress, *, mapped: bool, check: Container[str]) -> None:
        """Put the pieces in these arrays, or with `mapped` maybe map them. Check those of the arrays in `check`."""

    def defer_checks(self, parts: Parts) -> None:  # noqa: B027
        """Let parts that have mapped the steps unchecked check them before they give them new checksums."""

    def remember(self, parts: Parts, *, digest: bool) -> None:  # noqa: B027
        """Let parts that were just filled save only their changes here."""


def require_checksum(piece: Piece, found: int, name: object) -> None:
    if found != piece.checksum:
        raise CheckpointError(
            f"{name} is damaged: the checksum of bytes {piece.offset:,} to {piece.offset + piece.length:,} of the "
            f"array {piece.array!r} doesn't match"
        )
