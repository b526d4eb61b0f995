"""Large arrays of which little may ever be written, so that they take their room only as their owner asks for it."""

import mmap
import os
import weakref
from io import FileIO
from pathlib import Path

import numpy as np

from jitreplay.storage.pages import huge_page_for, map_at, release_pages, unmap
from jitreplay.utils.arrays import Bytes, Mask
from jitreplay.utils.finalizers import when_collected
from jitreplay.utils.memory import TooLargeError, address_space_left, format_bytes

SMALL_RESERVATION = 2**24  # bytes of address space that aren't worth saving
_USUAL_GRANULE = 2**23  # bytes
_MOST_GRANULES = 2**18
_GRANULES_IN_A_RUN = 2**10

_ALIVE: "weakref.WeakSet[SparseMapping]" = weakref.WeakSet()


class SparseMapping:
    """A range of addresses that is only chosen at first, and so counts against no limit. It is mapped in granules.

    Touching a granule that isn't mapped kills the process. Both ends are always there, so its array can be printed.

    Args:
        run: The bytes from one place where the array starts to fill to the next.
        file: What to map for all processes to write to. Without one, the bytes are the process's own zeros.
    """

    def __init__(self, nbytes: int, run: int, *, huge: bool, file: FileIO | None = None) -> None:
        page = huge_page_for(run) if huge else mmap.PAGESIZE
        least = max(min(run // _GRANULES_IN_A_RUN, _USUAL_GRANULE), nbytes // _MOST_GRANULES, page)
        self._granule = 1 << (least - 1).bit_length()
        count = -(-nbytes // self._granule)
        self._is_huge, self._file = page > mmap.PAGESIZE, file
        self._is_mapped, self._tries = np.zeros(count, bool), np.zeros(count, np.int32)
        self.start = _unused_addresses(count * self._granule, self._granule)
        self.stop = self.start + count * self._granule
        self.__array_interface__ = {"data": (self.start, False), "shape": (nbytes,), "typestr": "|u1", "version": 3}
        _ALIVE.add(self)
        when_collected(self, _unmap_granules, self.start, self._granule, self._is_mapped).atexit = False
        self.map(0, 1)
        self.map(max(nbytes - mmap.PAGESIZE, 0), nbytes)

    def map(self, start: int, stop: int) -> None:
        """Any thread may call it, with no lock."""
        first = start // self._granule
        for number in (first + np.flatnonzero(~self._is_mapped[first : -(-stop // self._granule)])).tolist():
            self._map_granule(number)

    def _map_granule(self, number: int) -> None:
        offset = number * self._granule
        self._tries[number] += 1
        try:
            map_at(self.start + offset, self._granule, self._file, offset, huge=self._is_huge)
        except OSError as error:
            # What lies there is this granule if another thread, or a call that was interrupted, has tried it too.
            if not (isinstance(error, FileExistsError) and self._tries[number] > 1):
                self._tries[number] -= 1
                raise
        self._is_mapped[number] = True


def _unmap_granules(start: int, granule: int, is_mapped: Mask) -> None:
    for number in np.flatnonzero(is_mapped).tolist():
        unmap(start + number * granule, granule)


def _unused_addresses(nbytes: int, unit: int) -> int:
    """Somewhere in the middle of the widest gap. The system fills a gap from one of its ends."""
    lines = Path("/proc/self/maps").read_bytes().splitlines()
    taken = [(0, 0), *((each.start, each.stop) for each in list(_ALIVE))]
    for line in lines:
        start, stop = (int(edge, 16) for edge in line.split()[0].split(b"-"))
        if start < 2**63:  # the rest is the system's
            taken.append((start, stop))
    width = low = reached = 0
    for start, stop in sorted(taken):
        width, low = max((width, low), (start - reached, reached))
        reached = max(reached, stop)
    spare = width - nbytes - 2 * unit
    if spare <= 0:
        raise OverflowError("no range of addresses is that long")
    address = low + unit + spare // 4 + int.from_bytes(os.urandom(8), "little") % (spare // 2 + 1)
    return address - address % unit


class Reservation:
    """Zero bytes in the process's own memory.

    Attributes:
        needs_mapping: Whether a byte may be read only after `map`.
        needs_securing: Whether a byte may be written only after `secure`.
    """

    def __init__(self, memory: Bytes | SparseMapping) -> None:
        self.data: Bytes = np.asarray(memory)
        self._mapping = memory if isinstance(memory, SparseMapping) else None
        self.needs_mapping = self.needs_securing = self._mapping is not None

    def require(self, what: str, nbytes: int) -> None:
        """Refuse at once if so many more bytes can't be secured, so that the try doesn't take all that is left."""
        if self.needs_mapping and (left := address_space_left()) is not None and nbytes > left:
            raise _no_addresses(what, nbytes, f"`ulimit -v` leaves only {format_bytes(left)}")

    def map(self, what: str, start: int, stop: int) -> None:
        """Make these bytes readable in this process, or refuse."""
        try:
            if self._mapping is not None:
                self._mapping.map(start, stop)
        except OSError as error:
            raise _no_addresses(what, stop - start, f"the system refuses it ({error.strerror})") from None

    def secure(self, what: str, start: int, stop: int) -> None:
        """Make sure that these bytes can be written from now on, or refuse."""
        self.map(what, start, stop)

    def release(self, start: int, stop: int) -> None:
        """Give back the memory of bytes that nothing needs, where the system can. They must be secured again."""
        release_pages(self.data, start, stop, is_shared=self.needs_securing)


def _no_addresses(what: str, nbytes: int, reason: str) -> TooLargeError:
    return TooLargeError(
        f"{what} needs {format_bytes(nbytes)} more of address space, but {reason}. "
        "Raise that limit, or use a smaller capacity."
    )
