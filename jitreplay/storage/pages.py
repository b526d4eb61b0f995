"""Memory straight from the system: pages of zeros, and the pages of files."""

import contextlib
import ctypes
import functools
import mmap
import os
import sys
import weakref
from io import FileIO
from typing import Any

import numpy as np

from jitreplay.utils.arrays import Bytes
from jitreplay.utils.memory import USUAL_HUGE_PAGE, huge_page_size

CACHE_LINE = 64
LARGE_ARRAY = 2**21  # bytes; from here, an array is a mapping of its own
MANY_PAGES = 64  # of so many huge pages, one that is half used is under 2%
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)  # named from Python 3.13
_FIXED = 0x10
_FAILED = ctypes.c_void_p(-1).value


def aligned_zeros(nbytes: int, *, huge: bool = True, unit: int = CACHE_LINE) -> Bytes:
    """Zeros that share no `unit`, up to a page, with anything else. Large ones take memory as they are written."""
    if nbytes < LARGE_ARRAY:
        spare = np.zeros(nbytes + 2 * unit, np.uint8)
        start = -spare.ctypes.data % unit
        return spare[start : start + nbytes]
    if sys.platform == "win32":
        return np.frombuffer(mmap.mmap(-1, nbytes), np.uint8)[:]  # a view, as elsewhere: pools count on that
    # Huge pages spare most TLB misses of a random read. They need an aligned start, and the ragged end keeps
    # small pages, so that it wastes nothing.
    huge = huge and _suits_huge_pages(nbytes)
    page = huge_page_size() if huge else mmap.PAGESIZE
    pages = mmap.mmap(-1, nbytes + page, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE)
    spare = np.frombuffer(pages, np.uint8)
    start = -spare.ctypes.data % page
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):
            if huge:
                pages.madvise(mmap.MADV_HUGEPAGE, start, nbytes - nbytes % page)
            else:
                pages.madvise(mmap.MADV_NOHUGEPAGE)
    return spare[start : start + nbytes]


def _suits_huge_pages(nbytes: int) -> bool:
    """The first write to a huge page takes all of it, which is 512 MiB where small pages have 64 KiB."""
    page = huge_page_size()
    return page <= USUAL_HUGE_PAGE or nbytes >= MANY_PAGES * page


@functools.cache
def _system() -> Any:
    """Python's `mmap` can't map at a given address, and before 3.13 it keeps a descriptor open for each file."""
    system = ctypes.CDLL(None, use_errno=True)
    span = [ctypes.c_void_p, ctypes.c_size_t]
    system.mmap.argtypes = [*span, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64]
    system.mmap.restype = ctypes.c_void_p
    system.munmap.argtypes = span
    system.madvise.argtypes = [*span, ctypes.c_int]
    return system


def _map(address: int | None, nbytes: int, flags: int, file: FileIO, position: int) -> int:
    placed_at: int = _system().mmap(address, nbytes, mmap.PROT_READ | mmap.PROT_WRITE, flags, file.fileno(), position)
    if placed_at == _FAILED:
        code = ctypes.get_errno()
        raise OSError(code, f"{file.name} can't be mapped: {os.strerror(code)}")
    return placed_at


class _FilePages:
    """A mapping, which lasts as long as any array that numpy makes of this object."""

    def __init__(self, file: FileIO, nbytes: int) -> None:
        address = _map(None, nbytes, mmap.MAP_SHARED, file, 0)
        weakref.finalize(self, _system().munmap, address, nbytes).atexit = False
        self.__array_interface__ = {"data": (address, False), "shape": (nbytes,), "typestr": "|u1", "version": 3}


def map_shared(file: FileIO, nbytes: int, *, huge: bool) -> Bytes:
    """The start of a file, which must be that long, for all processes to write to. The file may then be closed."""
    memory = np.asarray(_FilePages(file, nbytes))
    if huge and _suits_huge_pages(nbytes) and hasattr(mmap, "MADV_HUGEPAGE"):
        _system().madvise(memory.ctypes.data, nbytes, mmap.MADV_HUGEPAGE)
    return memory


def lay_over(target: Bytes, file: FileIO, position: int) -> None:
    """Map a file copy-on-write in the place of `target`, which is whole pages of a large array of `aligned_zeros`."""
    _map(target.ctypes.data, len(target), mmap.MAP_PRIVATE | _FIXED | _NO_RESERVE, file, position)
