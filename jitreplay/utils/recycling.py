"""Arrays whose size differs each time, in memory that is reused once nothing refers to it.

Fresh pages would cost more than filling them does. A debugger that holds a reference only makes memory look taken.
"""

from sys import getrefcount
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitreplay.utils.memory import require_memory

_LEAST = 2**17  # bytes; the allocator reuses smaller ones by itself
_MOST_BYTES = 2**28  # that are kept, in all
_MOST_OWNERS = 16

_owners: list[NDArray[np.uint8]] = []


def _references(owner: NDArray[np.uint8]) -> int:
    return getrefcount(owner)


def _count_when_idle() -> int:
    for owner in [np.empty(1, np.uint8)]:
        count = _references(owner)
    return count


_IDLE = _count_when_idle()


def recycled_bytes(what: str, nbytes: int) -> NDArray[np.uint8]:
    """Bytes that may hold anything."""
    global _owners
    if nbytes < _LEAST:
        return np.empty(nbytes, np.uint8)
    for owner in _owners:
        if nbytes <= len(owner) <= 3 * nbytes and _references(owner) == _IDLE:
            return owner[:nbytes]
    require_memory(what, nbytes, "Ask for fewer at a time.")
    if 2 * nbytes > _MOST_BYTES:
        return np.empty(nbytes, np.uint8)
    kept: list[NDArray[Any]] = [np.empty(nbytes + nbytes // 2, np.uint8), *_owners[: _MOST_OWNERS - 1]]
    while sum(map(len, kept)) > _MOST_BYTES:
        kept.pop()
    fresh = kept[0][:nbytes]
    _owners = kept
    return fresh
