"""Fetch all that a call will read at once, rather than link by link.

Between two calls, a network's step pushes a job's structs out of the caches. Each leads to the next, so a kernel that
only followed them would wait for memory a hundred times in a row.
"""

from collections.abc import Iterator

import numpy as np

from jitreplay.kernels.compiler.arguments import Int64Array, Struct
from jitreplay.kernels.compiler.decorators import helper
from jitreplay.kernels.compiler.tasks import Task
from jitreplay.kernels.intrinsics.primitives import bytes_at, prefetch

_LINE = 64
_SMALL = 320  # bytes of an array that is fetched whole; no other is
_MOST_LINES = 256
_CODE = 1024  # bytes at the start of a task's kernel


def lines_of(*members: object) -> Int64Array:
    """The addresses of the cache lines that hold these members of a job, and those that they lead to."""
    lines = [line for at, size in _spans(members, set()) for line in range(at - at % _LINE, at + size, _LINE)]
    return np.array(list(dict.fromkeys(lines))[:_MOST_LINES], np.int64)


def _spans(value: object, seen: set[Struct]) -> Iterator[tuple[int, int]]:
    if isinstance(value, np.ndarray) and value.nbytes <= _SMALL:
        yield value.ctypes.data, value.nbytes
    elif isinstance(value, tuple):
        for item in value:
            yield from _spans(item, seen)
    elif isinstance(value, Struct) and value not in seen:  # most structs lead to the same rings
        seen.add(value)
        yield from _spans(value.packed, seen)
        if isinstance(value, Task):
            yield value.code, _CODE
        for name, kind in value.members.items():
            if kind is not object:
                yield from _spans(getattr(value, name), seen)


@helper
def warm(lines: Int64Array) -> None:
    for i in range(len(lines)):
        prefetch(bytes_at(lines[i], 1), 0)
