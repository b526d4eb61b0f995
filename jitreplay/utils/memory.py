"""How much memory there is, and refusing what can't fit in it."""

import contextlib
import ctypes
import functools
import os
import sys
from collections.abc import Iterator
from pathlib import Path

# For each version of control groups: the files of the limit and of the use, and the prefix of `memory.stat`'s keys.
_GROUP_FILES = (("memory.max", "memory.current", ""), ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"))
USUAL_HUGE_PAGE = 2**21
_ALWAYS_FITS = 2**24  # smaller requests aren't worth reading the limits for


def format_bytes(count: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB", "TB", "PB", "EB"):
        if count < 999.5 or unit == "EB":
            break
        count /= 1000
    return f"{count:.1f} {unit}" if count < 5 and unit != "bytes" else f"{count:,.0f} {unit}"


def _physical_memory() -> int | None:
    if sys.platform == "win32":
        kilobytes = ctypes.c_ulonglong()
        known = ctypes.windll.kernel32.GetPhysicallyInstalledSystemMemory(ctypes.byref(kilobytes))
        return kilobytes.value * 1024 if known else None
    try:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    except (ValueError, OSError):
        return None


@functools.cache
def huge_page_size(root: Path = Path("/")) -> int:
    try:
        return int((root / "sys/kernel/mm/transparent_hugepage/hpage_pmd_size").read_text())
    except (OSError, ValueError):
        return USUAL_HUGE_PAGE


def control_groups(root: Path) -> Iterator[Path]:
    """The folders of the memory control groups, of either version, that this process is in, and their parents."""
    with contextlib.suppress(OSError, ValueError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers or "memory" in controllers.split(","):
                mount = root / "sys/fs/cgroup" / ("memory" if controllers else "")
                for folder in (Path(group), *Path(group).parents):
                    yield mount / folder.relative_to("/")


def address_space_left(root: Path = Path("/")) -> int | None:
    """What `ulimit -v` leaves this process, as on many clusters."""
    if sys.platform != "linux":
        return None
    import resource

    if (limit := resource.getrlimit(resource.RLIMIT_AS)[0]) == resource.RLIM_INFINITY:
        return None
    with contextlib.suppress(OSError, ValueError):
        limit -= int((root / "proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    return max(limit, 1)


def is_overcommit_strict(root: Path = Path("/")) -> bool:
    """Whether the system counts every private page that is mapped as taken, written or not."""
    try:
        return (root / "proc/sys/vm/overcommit_memory").read_text().strip() == "2"
    except OSError:
        return False


def memory_limit(root: Path = Path("/")) -> int | None:
    """The least of the machine's memory, the container's limit and the process's. None if none can be read."""
    limits = [_physical_memory(), address_space_left(root)]
    for folder in control_groups(root):
        for name, _, _ in _GROUP_FILES:
            with contextlib.suppress(OSError, ValueError):
                limits.append(int((folder / name).read_text()))
    return min((limit for limit in limits if limit), default=None)


def free_memory(root: Path = Path("/")) -> int | None:
    """What the machine and the container can still give, counting caches that they can drop. None if unknown."""
    free = []
    with contextlib.suppress(OSError, ValueError, KeyError):
        free.append(1024 * _read_counters(root / "proc/meminfo")["MemAvailable:"])
    for folder in control_groups(root):
        for limit, used, cache in _GROUP_FILES:
            with contextlib.suppress(OSError, ValueError, KeyError):
                room = int((folder / limit).read_text()) - int((folder / used).read_text())
                counters = _read_counters(folder / "memory.stat")
                free.append(room + counters[f"{cache}inactive_file"] + counters[f"{cache}active_file"])
    return min(free, default=None)


def _read_counters(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, path.read_text().splitlines())}


class TooLargeError(MemoryError, ValueError):
    """A buffer or a batch was asked for that can't fit."""


def require_memory(what: str, nbytes: int, advice: str) -> None:
    limit = memory_limit() if nbytes > _ALWAYS_FITS else None
    if limit is not None and nbytes > limit:
        raise TooLargeError(
            f"{what} needs about {format_bytes(nbytes)} ({nbytes:,} bytes), "
            f"but this machine or container has {format_bytes(limit)} of memory. {advice}"
        )


def claim_memory(what: str, nbytes: int, more: int) -> int:
    """Refuse unless `nbytes` are free now. Returns how much beyond that, up to `more`, can be taken unasked."""
    free = free_memory()
    if free is not None and nbytes > free:
        raise TooLargeError(
            f"{what} may need {format_bytes(nbytes)} more, but only {format_bytes(max(free, 0))} of memory is free"
        )
    return more if free is None else min(more, (free - nbytes) // 4)
