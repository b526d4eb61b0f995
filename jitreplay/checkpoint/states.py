"""A checkpoint in memory, for `state_dict` and pickle: the same manifest, and a flat array for each piece."""

import zlib
from collections.abc import Callable, Container, Mapping
from typing import Any

import numpy as np

from jitreplay.checkpoint.changes import Changes, while_frozen
from jitreplay.checkpoint.manifest import CheckpointSource, File, Piece, read_manifest, require_checksum, write_manifest
from jitreplay.engine.parts import Parts
from jitreplay.fields.serializing import require_describable
from jitreplay.storage.disk import seal, unseal
from jitreplay.utils.arrays import Bytes, to_array
from jitreplay.utils.messages import describe
from jitreplay.utils.progress import Progress
from jitreplay.utils.stored import CheckpointError

_PIECE = 2**26  # bytes


def capture(parts: Parts, wrap: Callable[[Bytes], Any]) -> dict[str, Any]:
    """`wrap` turns a new array of bytes into what the state holds."""
    require_describable(parts.table.nest)

    def copy_all() -> dict[str, Any]:
        pieces, data = [], []
        changes = Changes(parts, None, Progress())
        for name, offset, run in changes:
            for start in range(0, len(run), _PIECE):
                copy = run[start : start + _PIECE].copy()
                pieces.append(Piece(name, offset + start, len(copy), 0, zlib.crc32(copy.data)))
                data.append(wrap(copy))
        manifest = write_manifest(parts, [File("000001-00000000.pieces", pieces)], changes.queue)
        return {"manifest": seal(manifest).decode(), "pieces": data}

    return while_frozen(parts, copy_all)


class StateDictSource(CheckpointSource):
    name = "the state dict"

    def __init__(self, state: Any) -> None:
        if not isinstance(state, Mapping) or not isinstance(state.get("manifest"), str) or "pieces" not in state:
            raise TypeError(f"the result of a buffer's state_dict() is needed, not {describe(state)}")
        self.manifest = read_manifest(unseal(state["manifest"].encode(errors="replace"), self.name), self.name)
        self._pieces = [piece for file in self.manifest.files for piece in file.pieces]
        self._data = state["pieces"]
        if not isinstance(self._data, list | tuple) or len(self._data) != len(self._pieces):
            raise CheckpointError(f"{self.name} is damaged: it needs a list of {len(self._pieces):,} pieces")

    def fill(self, arrays: dict[str, Bytes], progress: Progress, *, mapped: bool, check: Container[str]) -> None:
        for piece, given in zip(self._pieces, self._data, strict=True):
            data = np.frombuffer(given, np.uint8) if isinstance(given, bytes) else to_array("a piece", given)
            if data.dtype != np.uint8 or data.shape != (piece.length,):
                raise CheckpointError(
                    f"{self.name} is damaged: a piece of {piece.array!r} needs {piece.length:,} bytes"
                )
            require_checksum(piece, zlib.crc32(np.ascontiguousarray(data).data), self.name)
            if piece.array in arrays:
                arrays[piece.array][piece.offset : piece.offset + piece.length] = data
