"""How much memory there is, and refusing what can't fit in it."""

import contextlib
import ctypes
import os
import sys
from collections.abc import Iterator
from pathlib import Path

_ALWAYS_FITS = 2**24  # smaller requests aren't worth reading the limits for


def show_bytes(count: float) -> str:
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


def control_groups(root: Path) -> Iterator[Path]:
    """The folders of the memory control groups, of either version, that this process is in, and their parents."""
    with contextlib.suppress(OSError, ValueError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers or "memory" in controllers.split(","):
                mount = root / "sys/fs/cgroup" / ("memory" if controllers else "")
                for folder in (Path(group), *Path(group).parents):
                    yield mount / folder.relative_to("/")


def memory_limit(root: Path = Path("/")) -> int | None:
    """The machine's memory or the container's limit, whichever is less. None if neither can be read."""
    limits = [_physical_memory()]
    for folder in control_groups(root):
        for name in ("memory.max", "memory.limit_in_bytes"):
            with contextlib.suppress(OSError, ValueError):
                limits.append(int((folder / name).read_text()))
    return min((limit for limit in limits if limit), default=None)


class TooLargeError(MemoryError, ValueError):
    """A buffer or a batch was asked for that can't fit."""


def require_memory(what: str, nbytes: int, advice: str) -> None:
    limit = memory_limit() if nbytes > _ALWAYS_FITS else None
    if limit is not None and nbytes > limit:
        raise TooLargeError(
            f"{what} needs about {show_bytes(nbytes)} ({nbytes:,} bytes), "
            f"but this machine or container has {show_bytes(limit)} of memory. {advice}"
        )
