"""The arrays of an .npz, read a few rows at a time. `np.load` would read each one whole."""

import math
import shutil
import tempfile
from contextlib import ExitStack
from functools import cached_property
from typing import IO, Any
from zipfile import ZipFile

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray


def members(archive: ZipFile, files: ExitStack) -> dict[str, "NpzArray"]:
    """Each array by its key. None is opened until it is used, and `files` closes those that were."""
    return {name[:-4]: NpzArray(archive, name, files) for name in archive.namelist() if name.endswith(".npy")}


class NpzArray:
    """One array. A compressed stream can't go back, so a slice that starts before the last one opens it again."""

    def __init__(self, archive: ZipFile, name: str, files: ExitStack) -> None:
        self._archive, self._name, self._files = archive, name, files
        self._start: int | None = None

    def reopened(self) -> "NpzArray":
        """The same array, with a place of its own in the stream."""
        return NpzArray(self._archive, self._name, self._files)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._header[0]

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._header[2]

    def __getitem__(self, rows: slice) -> NDArray[Any]:
        start, stop, _ = rows.indices(self.shape[0])
        if self._header[1]:
            # A row in Fortran order is spread over the whole member. Mapping it anew lets go of the pages read before.
            return np.array(np.memmap(self._unpacked, self.dtype, "r", shape=self.shape, order="F")[rows], order="C")
        if self._start is None or start < self._start:
            self._stream, self._last, self._start = self._open()[0], np.empty((0, *self.shape[1:]), self.dtype), 0
        kept = self._last[start - self._start :]
        if (skipped := start - self._start - len(self._last)) > 0:
            self._stream.read(skipped * math.prod(self.shape[1:]) * self.dtype.itemsize)
        shape = (max(stop - start - len(kept), 0), *self.shape[1:])
        fresh = np.frombuffer(self._stream.read(math.prod(shape) * self.dtype.itemsize), self.dtype)
        if fresh.size != math.prod(shape):
            raise ValueError(f"key {self._name[:-4]!r} has shape {self.shape}, but its data ends early")
        self._last, self._start = np.concatenate([kept, fresh.reshape(shape)]), start
        return self._last[: stop - start]

    @cached_property
    def _header(self) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
        return self._open()[1]

    @cached_property
    def _unpacked(self) -> IO[bytes]:
        file = self._files.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        shutil.copyfileobj(self._open()[0], file)
        file.flush()
        return file

    def _open(self) -> tuple[IO[bytes], Any]:
        """A stream at the first byte of the data, and the header before it."""
        stream = self._files.enter_context(self._archive.open(self._name))
        read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
        return stream, read_header(stream)
