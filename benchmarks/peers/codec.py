"""Contenders that keep a run of frames compressed.

`store()` takes in every frame, one call each, and `read(rows)` decodes those frames into one array.
"""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

import jitreplay as jr

Images = NDArray[np.uint8]
Rows = NDArray[np.int64]


class Ours:
    """A whole buffer, so its bytes include references and the unused ends of chunks, and its calls check their input.

    Attributes:
        keys: The row of each frame's key frame.
    """

    def __init__(self, frames: Images) -> None:
        self.frames = frames
        field = jr.Frames(1, compress=True, shape=frames.shape[1:], dtype=frames.dtype)
        self.buffer = jr.ReplayBuffer(len(frames), {"image": field}, output="numpy")
        self.keys: list[int] = []
        for row, frame in enumerate(frames):
            before = self.buffer.nbytes
            self.buffer.add(image=frame)
            is_key = self.buffer.nbytes - before > frame.nbytes  # a key frame starts a new chunk
            self.keys.append(row if is_key else self.keys[-1])
        self.nbytes, self.first = self.buffer.nbytes, 0

    def store(self) -> None:
        for frame in self.frames:
            self.buffer.add(image=frame)
        self.first += len(self.frames)

    def read(self, rows: Rows) -> Images:
        return self.buffer.get(self.first + rows).image


class Lz4:
    """Bare blocks, with no header but their size."""

    def __init__(self) -> None:
        from lz4 import block

        self.compress, self.decompress = block.compress, block.decompress

    def compressor_after(self, key: Images) -> Callable[[Images], bytes]:
        return partial(self.compress, dict=key)

    def decompress_after(self, key: bytes, packed: bytes) -> bytes:
        return self.decompress(packed, dict=self.decompress(key))


class Zstd:
    """It keeps one context to decompress, and one to compress for each dictionary."""

    def __init__(self, level: int) -> None:
        import zstandard

        self.new_compressor = partial(zstandard.ZstdCompressor, level, write_dict_id=False)
        self.new_dictionary = partial(zstandard.ZstdCompressionDict, dict_type=zstandard.DICT_TYPE_RAWCONTENT)
        self.decompressor = zstandard.ZstdDecompressor()
        self.compress, self.decompress = self.new_compressor().compress, self.decompressor.decompress

    def compressor_after(self, key: Images) -> Callable[[Images], bytes]:
        return self.new_compressor(dict_data=self.new_dictionary(key.tobytes())).compress

    def decompress_after(self, key: bytes, packed: bytes) -> bytes:
        return self.decompressor.decompress_content_dict_chain([key, packed])


class Alone:
    """Each frame by itself. Only the compressed bytes count, not the list or its objects."""

    def __init__(self, codec: Callable[[], Any], frames: Images, keys: list[int], batch: int) -> None:
        self.codec, self.frames, self.keys = codec(), list(frames.reshape(len(frames), -1)), keys
        self.out = np.zeros((batch, *frames.shape[1:]), np.uint8)
        self.places = [memoryview(place) for place in self.out.reshape(batch, -1)]
        self.store()
        self.nbytes = sum(map(len, self.packed))

    def store(self) -> None:
        self.packed = [*map(self.codec.compress, self.frames)]

    def read(self, rows: Rows) -> Images:
        decompress, packed = self.codec.decompress, self.packed
        for place, row in zip(self.places, rows.tolist(), strict=True):
            place[:] = decompress(packed[row])
        return self.out


class Difference(Alone):
    """Each frame less its key frame, modulo 256."""

    def store(self) -> None:
        compress, frames, scratch = self.codec.compress, self.frames, np.empty_like(self.frames[0])
        self.packed = [
            compress(frames[row] if row == key else np.subtract(frames[row], frames[key], scratch))
            for row, key in enumerate(self.keys)
        ]

    def read(self, rows: Rows) -> Images:
        decompress, packed = self.codec.decompress, self.packed
        for place, row in zip(self.out.reshape(len(rows), -1), rows.tolist(), strict=True):
            values, key = np.frombuffer(decompress(packed[row]), np.uint8), self.keys[row]
            if row == key:
                place[:] = values
            else:
                np.add(values, np.frombuffer(decompress(packed[key]), np.uint8), place)
        return self.out


class Dictionary(Alone):
    """Each frame with its key frame as the dictionary."""

    def store(self) -> None:
        self.packed = []
        for row, frame in enumerate(self.frames):
            if row == self.keys[row]:
                self.packed.append(self.codec.compress(frame))
                compress = self.codec.compressor_after(frame)
            else:
                self.packed.append(compress(frame))

    def read(self, rows: Rows) -> Images:
        decompress, after, packed = self.codec.decompress, self.codec.decompress_after, self.packed
        for place, row in zip(self.places, rows.tolist(), strict=True):
            key = self.keys[row]
            place[:] = decompress(packed[row]) if row == key else after(packed[key], packed[row])
        return self.out


CODECS = {"lz4": Lz4, "zstd 1": partial(Zstd, 1), "zstd 3": partial(Zstd, 3)}
FORMS = {"": Alone, ", difference": Difference, ", dictionary": Dictionary}
PEERS = {codec + form: partial(FORMS[form], CODECS[codec]) for codec, form in product(CODECS, FORMS)}
PACKAGES = ("lz4", "zstandard")
