"""Read a piece of a file and check it. A large one is shared among threads, whose checksums are then joined."""

import contextlib
import functools
import os
import zlib
from collections import deque
from io import FileIO

import numpy as np

from jitreplay.checkpoint.manifest import Piece, require_checksum
from jitreplay.kernels.compiler.decorators import THREADS
from jitreplay.utils.arrays import Bytes
from jitreplay.utils.background import BackgroundThread
from jitreplay.utils.progress import Progress
from jitreplay.utils.stored import CheckpointError

_SLICE = 2**19  # bytes that are checked while they are still in the caches
_SPAN = 2**23  # bytes that a thread takes at a time
_MOST_THREADS = 4
_POLYNOMIAL = 0xEDB88320  # CRC-32's. As in a checksum, the highest bit stands for 1, the next for x, and so on.
_ONE = 1 << 31


def read_into(file: FileIO, position: int, target: Bytes) -> None:
    while len(target):
        if hasattr(os, "preadv"):  # threads and forked children share the file's own position
            count = os.preadv(file.fileno(), [target[: 2**30].data], position)
        else:
            file.seek(position)
            count = file.readinto(target.data)
        if not count:
            raise CheckpointError(f"{file.name} was cut short while it was being read")
        target, position = target[count:], position + count


def read_checked(file: FileIO, piece: Piece, position: int, target: Bytes | None, progress: Progress) -> None:
    """Refuse the piece whose bytes start at `position` unless its checksum matches. They go to `target`, if any."""
    checksum = _read_span(file, position - piece.padding, piece.padding, None, 0)
    if piece.length <= _SPAN:
        checksum = _read_span(file, position, piece.length, target, checksum)
        progress.advance(piece.length)
    else:
        for length, following in _SharedRead(file, position, piece.length, target).run(progress):
            checksum = _multiply(checksum, _shift_by(length)) ^ following
    require_checksum(piece, checksum, file.name)


def _read_span(file: FileIO, position: int, length: int, target: Bytes | None, checksum: int) -> int:
    """Read `length` bytes, and return the checksum that goes on from the given one."""
    scratch = np.empty(min(length, _SLICE) if target is None else 0, np.uint8)
    for start in range(0, length, _SLICE):
        size = min(_SLICE, length - start)
        part = scratch[:size] if target is None else target[start : start + size]
        read_into(file, position + start, part)
        checksum = zlib.crc32(part.data, checksum)
    return checksum


class _SharedRead:
    """Threads take spans in the file's order, so that the disk sees one sequential read."""

    def __init__(self, file: FileIO, position: int, length: int, target: Bytes | None) -> None:
        self._file, self._position, self._length, self._target = file, position, length, target
        self._waiting = deque(range(0, length, _SPAN))
        self._done: dict[int, tuple[int, int]] = {}

    def run(self, progress: Progress) -> list[tuple[int, int]]:
        """Each span's length and own checksum, in order. Only the calling thread reports progress."""
        threads = min(THREADS, _MOST_THREADS, len(self._waiting)) if hasattr(os, "preadv") else 1
        helpers = [BackgroundThread() for _ in range(threads - 1)]
        reported = 0
        with contextlib.ExitStack() as stack:
            for helper in helpers:
                stack.callback(helper.close)
            stack.callback(self._waiting.clear)  # after an error, helpers stop at the end of their span
            for helper in helpers:
                helper.start(self._read_all)
            while self._read_next():
                done = min(len(self._done) * _SPAN, self._length)
                progress.advance(done - reported)
                reported = done
            for helper in helpers:
                helper.wait()
        progress.advance(self._length - reported)
        return [self._done[start] for start in range(0, self._length, _SPAN)]

    def _read_all(self) -> None:
        while self._read_next():
            pass

    def _read_next(self) -> bool:
        """Returns False if no span is left."""
        try:
            start = self._waiting.popleft()
        except IndexError:
            return False
        length = min(_SPAN, self._length - start)
        target = None if self._target is None else self._target[start : start + length]
        self._done[start] = length, _read_span(self._file, self._position + start, length, target, 0)
        return True


def _multiply(a: int, b: int) -> int:
    """The product of two polynomials, modulo CRC-32's."""
    product = 0
    for power in range(32):
        if a & (_ONE >> power):
            product ^= b
        b = (b >> 1) ^ _POLYNOMIAL if b & 1 else b >> 1  # times x
    return product


@functools.lru_cache(64)
def _shift_by(nbytes: int) -> int:
    """`x ** (8 * nbytes)`. The checksum of two runs of bytes is the first's times this, plus the second's."""
    result, square = _ONE, _ONE >> 8
    while nbytes:
        if nbytes & 1:
            result = _multiply(result, square)
        square = _multiply(square, square)
        nbytes >>= 1
    return result
