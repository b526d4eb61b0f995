"""`transfer="direct"`: the GPU gathers from the host's rows in place, which takes none of its memory."""

import contextlib
import functools
import mmap
import os
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from jitreplay.delivery.devices import require_host_pointers
from jitreplay.delivery.forking import withhold_from_children
from jitreplay.delivery.gathering import GatheringDelivery
from jitreplay.fields.layout import Layout
from jitreplay.table.frames import FramePool
from jitreplay.table.snapshot import Snapshot
from jitreplay.table.table import Table
from jitreplay.utils.arrays import Bytes, Ids
from jitreplay.utils.checks import device_name
from jitreplay.utils.finalizers import when_collected
from jitreplay.utils.nests import label

_MAPPED = 2  # cudaHostRegisterMapped
_LARGEST_GRANULE = 2**25  # bytes

# A page can be locked only once, so a table's readers share the locks, and so the device.
_LOCKED: "weakref.WeakKeyDictionary[Table, tuple[torch.device, dict[str, LockedPages]]]" = weakref.WeakKeyDictionary()


class LockedPages:
    """An array whose pages are locked for a device to read, a granule at a time, as they come into use.

    It starts on a page, and shares none with anything else. `scale` is about the size of each range that it will use.
    """

    def __init__(self, array: Bytes, scale: int, device: torch.device) -> None:
        self._array, self.device = array, device
        self._granule = min(max(1 << (scale // 64).bit_length(), mmap.PAGESIZE), _LARGEST_GRANULE)
        self._locked = np.zeros(-(-len(array) // self._granule), bool)
        self._covered: Ids | None = None
        self.ranges: list[tuple[int, int]] = []
        if device.type == "cuda":
            when_collected(self, _unlock, array, self.ranges, device, os.getpid()).atexit = False

    def cover(self, starts: Ids, stops: Ids) -> None:
        """Lock these ranges of bytes. Each call gives the same starts, and stops that are no smaller."""
        if self._covered is None:
            self._covered = starts.copy()
        firsts, lasts = self._covered // self._granule, (stops - 1) // self._granule
        for i in np.flatnonzero(stops > self._covered):
            free = np.flatnonzero(~self._locked[firsts[i] : lasts[i] + 1]) + firsts[i]
            for run in np.split(free, np.flatnonzero(np.diff(free) > 1) + 1) if len(free) else ():
                self._lock(int(run[0]) * self._granule, min(int(run[-1] + 1) * self._granule, len(self._array)))
                self._locked[run] = True
            self._covered[i] = (lasts[i] + 1) * self._granule

    def _lock(self, start: int, stop: int) -> None:
        if self.device.type == "cuda":
            with torch.cuda.device(self.device):
                error = int(_runtime().cudaHostRegister(self._array.ctypes.data + start, stop - start, _MAPPED))
            if error:
                with contextlib.suppress(RuntimeError):  # or the next launch, whoever's it is, would raise it too
                    torch.ones(1, device=self.device)
                raise RuntimeError(
                    f"transfer='direct' couldn't lock {stop - start:,} more bytes of the buffer for the GPU "
                    f"(CUDA error {error}). Use transfer='copy'."
                )
        self.ranges.append((start, stop))

    @functools.cached_property
    def tensor(self) -> Tensor:
        """The whole array, of which the device may read only what is covered. That must include its start."""
        with torch.inference_mode(False):
            if self.device.type != "cuda":
                return torch.from_numpy(self._array)
            with torch.cuda.device(self.device):
                return torch.as_tensor(_AsIfOnTheGpu(self._array), device=self.device)


class _AsIfOnTheGpu:
    def __init__(self, array: Bytes) -> None:
        self.__cuda_array_interface__ = {
            "shape": array.shape,
            "typestr": "|u1",
            "data": (array.ctypes.data, False),
            "version": 2,
        }


def _runtime() -> Any:
    return torch.cuda.cudart()  # type: ignore[no-untyped-call]


def _unlock(array: Bytes, ranges: list[tuple[int, int]], device: torch.device, process: int) -> None:
    """It holds the array, so that the memory is freed only after this."""
    if os.getpid() == process:
        torch.cuda.synchronize(device)
        for start, _ in ranges:
            _runtime().cudaHostUnregister(array.ctypes.data + start)


class DirectDelivery(GatheringDelivery):
    """The device reads the table's own pages, so a write must not overtake a gather that is still queued."""

    locks_table = True

    def __init__(self, table: Table, device: Any) -> None:
        if device_name(device).startswith("cuda"):
            require_host_pointers()
        super().__init__(table, device)
        if self.device.type not in ("cuda", "cpu"):
            raise ValueError(f"transfer='direct' needs a CUDA device, not {self.device}. Use 'copy' or 'mirror'.")
        if not table.arrays.in_memory:
            raise ValueError("transfer='direct' can't lock a mapped file's pages. Use 'copy' or 'mirror'.")
        first, self._pages = _LOCKED.setdefault(table, (self.device, {}))
        if first != self.device:
            raise ValueError(
                f"this process reads the buffer in place from {first}, so {self.device} needs transfer='copy'"
            )
        self._followed = b""  # the snapshot's ends

    def accept(self, layout: Layout) -> None:
        super().accept(layout)
        for leaf in layout.leaves.values():
            if leaf.frames and leaf.frames.compress:
                raise ValueError(
                    f"{label(leaf.path)} is compressed, so a GPU can't read it in place: transfer='direct' needs "
                    "Frames(compress=False). Or use transfer='copy'."
                )

    def pages(self, name: str) -> LockedPages:
        if name not in self._pages:
            table, array = self.table, self.table.arrays.named[name]
            sizes = {f"{pool.name}.data": table.capacity // table.ring.envs * pool.memory.size for pool in table.pools}
            self._pages[name] = LockedPages(array, sizes.get(name, len(array)), self.device)
        return self._pages[name]

    def catch_up(self, snapshot: Snapshot) -> None:
        if self._followed == (ends := snapshot.cursors.ends.tobytes()):
            return
        table, slots, width = self.table, self.table.ring.slots, self.table.rows.width
        with table.lock:
            if self.is_cuda:
                withhold_from_children(table)
            written = min(int(snapshot.cursors.ends.max()), slots)
            self.pages("rows").cover(np.array([0, slots]) * width, np.array([written, slots + 1]) * width)
            for frames in table.pools:
                pool = frames.memory
                firsts = np.arange(table.ring.envs) * pool.chunks
                self.pages(f"{frames.name}.data").cover(firsts * pool.size, (firsts + pool.used + 1) * pool.size)
        self._followed = ends

    def rows(self) -> Tensor:
        return self.pages("rows").tensor

    def frames(self, pool: FramePool) -> Tensor:
        return self.pages(f"{pool.name}.data").tensor

    def guarded(self, launch: Callable[[], None], count_lost: Callable[[], int]) -> int:
        """This process's writers wait for the read. Other processes' can't, so then this waits, and checks after."""
        table = self.table
        with table.lock:
            launch()
            if self.is_cuda and table.arrays.outlives_process:
                self.stream().synchronize()
            elif self.is_cuda:
                table.reads[id(self)] = self.stream().record_event()
            return count_lost()
