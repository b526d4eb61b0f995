"""What the process holds over time, and whether that is flat. It reads Linux's /proc."""

import ctypes
import gc
import os
import statistics
import sys
from array import array
from pathlib import Path

MIB = 2**20
LEAST_READINGS = 24

# By how much each may rise.
ALLOWANCES = {
    "Resident memory, MiB": 16,
    "Python's allocated blocks": 5000,
    "Memory mappings": 32,
    "Open files": 0,
    "Threads": 0,
    "Shared memory, MiB": 4,  # ragged values swing by that much, as their lengths rise and fall
    "Disk, MiB": 2,
}


def _mib_under(folder: Path) -> float:
    return sum(path.lstat().st_blocks for path in folder.rglob("*")) * 512 / MIB


class Gauges:
    """Readings are kept as raw numbers, so that they don't add to the blocks that they count."""

    def __init__(self, disk: Path, memory: Path) -> None:
        self._disk, self._memory = disk, memory
        self._trim = getattr(ctypes.CDLL(None), "malloc_trim", lambda _: None)
        self.readings = {name: array("d") for name in ALLOWANCES}

    def read(self) -> None:
        gc.collect()
        self._trim(0)
        values = [
            int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / MIB,
            sys.getallocatedblocks(),
            Path("/proc/self/maps").read_text().count("\n"),
            len(os.listdir("/proc/self/fd")),
            len(os.listdir("/proc/self/task")),
            _mib_under(self._memory),
            _mib_under(self._disk),
        ]
        for series, value in zip(self.readings.values(), values, strict=True):
            series.append(value)

    def __len__(self) -> int:
        return len(self.readings["Threads"])

    def quarters(self, name: str) -> list[float]:
        """The median of each quarter of the readings, if there are enough of them to judge by."""
        if len(self) < LEAST_READINGS:
            return []
        series, count = self.readings[name], len(self)
        return [statistics.median_low(series[i * count // 4 : (i + 1) * count // 4]) for i in range(4)]

    def rising(self) -> list[str]:
        """The first quarter is the warm-up. The last may exceed the second by the allowance."""
        return [
            f"{name} rose from {medians[1]:,.1f} to {medians[3]:,.1f}, by more than {allowance:,}"
            for name, allowance in ALLOWANCES.items()
            if (medians := self.quarters(name)) and medians[3] - medians[1] > allowance
        ]
