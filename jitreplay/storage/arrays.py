"""Named, flat arrays, which hold all of a buffer's state, and the plainest home for them: the process's own memory."""

import contextlib
import mmap
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from jitreplay.storage.claims import Claims
from jitreplay.storage.pages import CACHE_LINE, aligned_zeros, no_address_space
from jitreplay.storage.reservations import SMALL_RESERVATION, Reservation, SparseMapping
from jitreplay.utils.memory import (
    address_space_left,
    claim_memory,
    is_overcommit_strict,
    require_memory,
)


class Arrays:
    """The named arrays of a table or a reader, in the process's own memory.

    Attributes:
        kept: The part of each array that a checkpoint holds. Everything else can be rebuilt from these.
        per_step: The names of those that take their memory as the buffer fills.
        bulk: The names of those that hold the steps' own values, which a load may leave in their files unread.
        optional: The names of those that a checkpoint made under another sampler may lack.
        recent: The names of those that an earlier release didn't store, and that are zeros if they are missing.
        claims: Which rings have a live writer.
        outlives_process: Whether they outlive their process, and so can't be a forked child's own.
        in_memory: Whether their pages stay in memory, rather than in a file on a disk.
        reopened: Whether the arrays come with what an earlier owner left in them.
    """

    outlives_process = reopened = False
    in_memory = True

    def __init__(self) -> None:
        self.named: dict[str, NDArray[Any]] = {}
        self.kept: dict[str, NDArray[Any]] = {}
        self.per_step: set[str] = set()
        self.bulk: set[str] = set()
        self.optional: set[str] = set()
        self.recent: set[str] = set()
        self.reservations: dict[str, Reservation] = {}
        self.claims = Claims()
        self.process = os.getpid()
        self._reserved: set[str] = set()

    def new(
        self,
        name: str,
        length: int,
        dtype: DTypeLike = np.int64,
        *,
        per_step: bool = False,
        kept: int | None = None,
        fill: Any = None,
        bulk: bool = False,
        optional: bool = False,
        recent: bool = False,
    ) -> NDArray[Any]:
        """Make an array of zeros or `fill`, whose first `kept` items, by default all, outlive the process.

        One that is `per_step` takes its memory as the buffer fills, from its start on.
        """
        if bulk:
            self.bulk.add(name)
        if optional:
            self.optional.add(name)
        if recent:
            self.recent.add(name)
        kept, size = length if kept is None else kept, np.dtype(dtype).itemsize
        memory, is_new = self._place(name, length * size, kept * size)
        array = self._register(name, memory.view(dtype), kept, per_step)
        if is_new and fill is not None:
            array[:] = fill
        return array

    def reserve(self, name: str, nbytes: int, *, run: int, huge: bool) -> Reservation:
        """Make zero bytes of which few may ever be written, from the start of each `run` of bytes on.

        Their owner accounts for those. It asks `grant` for their memory, and the reservation for their place.
        """
        self._reserved.add(name)
        self.bulk.add(name)
        try:
            reservation = self.reservations[name] = self._reserve(name, nbytes, run, huge)
        except (OSError, OverflowError) as error:
            raise no_address_space(nbytes, error) from None
        self._register(name, reservation.data, nbytes, False)
        return reservation

    def _reserve(self, name: str, nbytes: int, run: int, huge: bool) -> Reservation:
        if nbytes > SMALL_RESERVATION and (address_space_left() is not None or is_overcommit_strict()):
            return Reservation(SparseMapping(nbytes, run, huge=huge))
        return Reservation(aligned_zeros(nbytes, huge=huge, unit=mmap.PAGESIZE))

    def region(self, name: str, nbytes: int, *, huge: bool) -> Reservation:
        """As `reserve`, but all of it can be read at once, and any process may be the first to ask for it."""
        try:
            found = self._region(name, nbytes, huge)
        except (OSError, OverflowError) as error:
            raise no_address_space(nbytes, error) from None
        self._reserved.add(name)
        self.bulk.add(name)
        reservation = self.reservations.setdefault(name, found)
        self._register(name, reservation.data, nbytes, False)
        return reservation

    def _region(self, name: str, nbytes: int, huge: bool) -> Reservation:
        return Reservation(aligned_zeros(nbytes, huge=huge, unit=mmap.PAGESIZE))

    def has(self, name: str) -> bool:
        """Whether this process or another has made an array of this name."""
        return name in self.named

    def scratch(
        self, name: str, length: int, dtype: DTypeLike = np.int64, *, per_step: bool = False, sparse: bool = False
    ) -> NDArray[Any]:
        """Make an array of zeros that is this process's alone, and is never saved. A `sparse` one isn't counted."""
        if sparse:
            self._reserved.add(name)
        memory = aligned_zeros(length * np.dtype(dtype).itemsize, huge=not sparse)
        return self._register(name, memory.view(dtype), 0, per_step)

    def _place(self, name: str, nbytes: int, kept: int) -> tuple[NDArray[np.uint8], bool]:
        """An array's memory, and whether it is new."""
        return aligned_zeros(nbytes, unit=mmap.PAGESIZE if name in self.bulk else CACHE_LINE), True

    def _register(self, name: str, array: NDArray[Any], kept: int, per_step: bool) -> NDArray[Any]:
        self.named[name] = array
        if kept:
            self.kept[name] = array[:kept]
        if per_step:
            self.per_step.add(name)
        return array

    @contextlib.contextmanager
    def naming(self) -> Iterator[set[str]]:
        """Gives a set, which gets the names of the arrays that are made within the block, even if that fails."""
        before, made = set(self.named), set[str]()
        try:
            yield made
        finally:
            made.update(self.named.keys() - before)

    def drop(self, name: str) -> None:
        self.kept.pop(name, None)
        self.reservations.pop(name, None)
        self.named.pop(name, None)

    def for_reader(self) -> "Arrays":
        """Where the state of the buffer's own reader lives."""
        return Arrays()

    def require(self, what: str, steps: int, bookkeeping: int) -> None:
        """Refuse to go on unless these bytes of steps and of bookkeeping fit."""
        require_memory(what, steps + bookkeeping, "Use a smaller capacity, smaller dtypes or storage=Mapped(path).")

    def grant(self, what: str, nbytes: int, more: int) -> int:
        """Refuse unless there is memory for `nbytes` of a reservation. Returns for how many of `more` there is too."""
        return claim_memory(what, nbytes, more)

    def nbytes(self, filled: float) -> int:
        """The memory taken when this share of the slots has been written."""
        arrays = ((name, array) for name, array in self.named.items() if name not in self._reserved)
        return round(sum(array.nbytes * (filled if name in self.per_step else 1) for name, array in arrays))

    def recall(self) -> Any:
        """What the last owner had noted, if the arrays are `reopened`."""

    def finish_reopening(self) -> None:
        """Make any further arrays anew."""

    def note(self, description: Any) -> None:
        """Leave a description of the buffer for its next owner, if it can have one."""

    def for_other_processes(self) -> "Storage | None":
        """The storage through which another process reaches these arrays, if it can."""
        return None

    def close(self) -> None:
        """Give up whatever isn't freed with the last reference."""

    def erase(self) -> None:
        """Leave nothing for a next owner."""

    def abandon(self) -> None:
        """Close arrays that never came into use, and remove those that are new."""
        self.close()


class Storage(ABC):
    """A choice of where the arrays live. It holds no state."""

    @abstractmethod
    def open(self) -> Arrays: ...


@dataclass(frozen=True)
class Heap(Storage):
    """The process's own memory, which only its threads share. A page is taken when it is first written."""

    def open(self) -> Arrays:
        return Arrays()
