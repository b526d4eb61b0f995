"""Memory straight from the system: pages of zeros, and the pages of files."""

import contextlib
import ctypes
import errno
import functools
import mmap
import os
import sys
from io import FileIO
from typing import Any

import numpy as np

from jitreplay.utils.arrays import Bytes
from jitreplay.utils.finalizers import when_collected
from jitreplay.utils.memory import USUAL_HUGE_PAGE, TooLargeError, format_bytes, huge_page_size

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
    page = huge_page_for(nbytes) if huge else mmap.PAGESIZE
    try:
        pages = mmap.mmap(-1, nbytes + page, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE)
    except OSError as error:
        raise no_address_space(nbytes, error) from None
    spare = np.frombuffer(pages, np.uint8)
    start = -spare.ctypes.data % page
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):
            if page > mmap.PAGESIZE:
                pages.madvise(mmap.MADV_HUGEPAGE, start, nbytes - nbytes % page)
            else:
                pages.madvise(mmap.MADV_NOHUGEPAGE)
    return spare[start : start + nbytes]


def no_address_space(nbytes: int, error: Exception) -> TooLargeError:
    return TooLargeError(f"{format_bytes(nbytes)} of address space can't be reserved here: {error}")


def huge_page_for(nbytes: int) -> int:
    """The size of page that suits an array. A first write takes all of one, and a huge one may have 512 MiB."""
    page = huge_page_size()
    return page if page <= USUAL_HUGE_PAGE or nbytes >= MANY_PAGES * page else mmap.PAGESIZE


@functools.cache
def _system() -> Any:
    """Python's `mmap` can't map at a given address, and before 3.13 it keeps a descriptor open for each file."""
    system = ctypes.CDLL(None, use_errno=True)
    span: list[Any] = [ctypes.c_void_p, ctypes.c_size_t]
    system.mmap.argtypes = [*span, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64]
    system.mmap.restype = ctypes.c_void_p
    system.munmap.argtypes = span
    system.madvise.argtypes = [*span, ctypes.c_int]
    return system


def _map(address: int | None, nbytes: int, flags: int, file: FileIO | None, position: int) -> int:
    source = (-1, 0) if file is None else (file.fileno(), position)
    placed_at: int = _system().mmap(address, nbytes, mmap.PROT_READ | mmap.PROT_WRITE, flags, *source)
    if placed_at == _FAILED:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code), None if file is None else file.name)
    return placed_at


def unmap(address: int, nbytes: int) -> None:
    _system().munmap(address, nbytes)


def map_at(address: int, nbytes: int, file: FileIO | None, position: int, *, huge: bool) -> None:
    """Map a part of a file for all processes to write to, or else private zeros. Nothing there is replaced."""
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE if file is None else mmap.MAP_SHARED
    if (placed_at := _map(address, nbytes, flags, file, position)) != address:
        unmap(placed_at, nbytes)
        raise FileExistsError(errno.EEXIST, "something else has taken the addresses")
    if huge or file is None:
        _advise(address, nbytes, "MADV_HUGEPAGE" if huge else "MADV_NOHUGEPAGE")


def _advise(address: int, nbytes: int, advice: str) -> None:
    if hasattr(mmap, advice):
        _system().madvise(address, nbytes, getattr(mmap, advice))


def release_pages(memory: Bytes, start: int, stop: int, *, is_shared: bool) -> None:
    """Free the whole pages among some bytes, which may then hold anything. Those of a shared file become a hole."""
    address = memory.ctypes.data
    if len(memory) >= LARGE_ARRAY and not is_shared:  # or the system would fill the gaps to make huge pages again
        _advise(address, len(memory), "MADV_NOHUGEPAGE")
    start, stop = address + start, address + stop
    start, stop = start + -start % mmap.PAGESIZE, stop - stop % mmap.PAGESIZE
    if start < stop:
        _advise(start, stop - start, "MADV_REMOVE" if is_shared else "MADV_DONTNEED")


class _FilePages:
    """A mapping, which lasts as long as any array that numpy makes of this object."""

    def __init__(self, file: FileIO, nbytes: int) -> None:
        address = _map(None, nbytes, mmap.MAP_SHARED, file, 0)
        when_collected(self, unmap, address, nbytes).atexit = False
        self.__array_interface__ = {"data": (address, False), "shape": (nbytes,), "typestr": "|u1", "version": 3}


def map_shared(file: FileIO, nbytes: int, *, huge: bool) -> Bytes:
    """The start of a file, which must be that long, for all processes to write to. The file may then be closed."""
    memory = np.asarray(_FilePages(file, nbytes))
    if huge and huge_page_for(nbytes) > mmap.PAGESIZE:
        _advise(memory.ctypes.data, nbytes, "MADV_HUGEPAGE")
    return memory


def allocate_whole_pages(file: FileIO, start: int, stop: int) -> None:
    """Have a disk set aside all that a write between these bytes may dirty: Linux caches in runs of up to a huge page.

    That can reach bytes that others are writing. So this isn't `posix_fallocate`, which may write zeros over them.
    """
    if sys.platform == "linux":
        start -= start % USUAL_HUGE_PAGE
        stop = min(stop + -stop % USUAL_HUGE_PAGE, os.fstat(file.fileno()).st_size)
        if _system().fallocate(file.fileno(), 0, ctypes.c_int64(start), ctypes.c_int64(stop - start)):
            code = ctypes.get_errno()
            if code not in (errno.EOPNOTSUPP, errno.ENOSYS):
                raise OSError(code, os.strerror(code), file.name)


def lay_over(target: Bytes, file: FileIO, position: int) -> None:
    """Map a file copy-on-write in the place of `target`, which is whole pages of a mapping of private zeros."""
    _map(target.ctypes.data, len(target), mmap.MAP_PRIVATE | _FIXED | _NO_RESERVE, file, position)
