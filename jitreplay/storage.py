"""Where a buffer's bytes live. All of its state is named, flat arrays from one `Arrays`."""

import contextlib
import mmap
import sys
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from jitreplay.memory import TooLargeError, require_memory, show_bytes

CACHE_LINE = 64
_HUGE_PAGE = 2**21
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)  # named from Python 3.13


def aligned_zeros(nbytes: int, *, huge: bool = True) -> NDArray[np.uint8]:
    """Zeros that start on a cache line. Large ones cost no memory until they are written."""
    if nbytes < _HUGE_PAGE:
        spare = np.zeros(nbytes + CACHE_LINE, np.uint8)
        start = -spare.ctypes.data % CACHE_LINE
        return spare[start : start + nbytes]
    if sys.platform == "win32":
        return np.frombuffer(mmap.mmap(-1, nbytes), np.uint8)
    # Huge pages spare most TLB misses of a random read. They need an aligned start, and the ragged end keeps
    # small pages, so that it wastes nothing.
    pages = mmap.mmap(-1, nbytes + _HUGE_PAGE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE)
    spare = np.frombuffer(pages, np.uint8)
    start = -spare.ctypes.data % _HUGE_PAGE
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):
            pages.madvise(mmap.MADV_HUGEPAGE if huge else mmap.MADV_NOHUGEPAGE, start, nbytes - nbytes % _HUGE_PAGE)
    return spare[start : start + nbytes]


class Arrays:
    """The named arrays of one buffer, in the process's own memory."""

    def __init__(self) -> None:
        self.named: dict[str, NDArray[Any]] = {}
        self._per_step: set[str] = set()
        self._reserved: set[str] = set()

    def new(self, name: str, length: int, dtype: DTypeLike = np.int64, *, per_step: bool = False) -> NDArray[Any]:
        """Make an array of zeros. One that is `per_step` takes its memory as the buffer fills."""
        self.named[name] = aligned_zeros(length * np.dtype(dtype).itemsize).view(dtype)
        if per_step:
            self._per_step.add(name)
        return self.named[name]

    def reserve(self, name: str, length: int, dtype: DTypeLike, *, huge: bool = False) -> NDArray[Any]:
        """Make an array of zeros of which little may ever be written. Its owner accounts for that part."""
        nbytes = length * np.dtype(dtype).itemsize
        try:
            self.named[name] = aligned_zeros(nbytes, huge=huge).view(dtype)
        except (OSError, OverflowError) as error:
            raise TooLargeError(f"{show_bytes(nbytes)} of address space can't be reserved here: {error}") from None
        self._reserved.add(name)
        return self.named[name]

    def drop(self, name: str) -> None:
        self.named.pop(name, None)

    def require(self, what: str, nbytes: int) -> None:
        """Refuse to go on if `nbytes` more can't fit."""
        require_memory(what, self.nbytes(1.0) + nbytes, "Use a smaller capacity or smaller dtypes.")

    def nbytes(self, filled: float) -> int:
        """The memory taken when this share of the slots has been written."""
        arrays = ((name, array) for name, array in self.named.items() if name not in self._reserved)
        return round(sum(array.nbytes * (filled if name in self._per_step else 1) for name, array in arrays))


class Storage(ABC):
    """A choice of where the arrays live. It holds no state, so one can serve many buffers."""

    @abstractmethod
    def open(self) -> Arrays: ...


@dataclass(frozen=True)
class Heap(Storage):
    """The process's own memory. A page is only taken when it is first written."""

    def open(self) -> Arrays:
        return Arrays()
