"""Keep the pages that a GPU reads in place out of forked children.

A private page that is locked for a device can't be shared with a child until one of them writes it. The system either
copies it for each child, or gives the parent a new one at its next write, while the device goes on reading the old.
"""

import ctypes
import mmap
import os
import weakref

from jitreplay.table.table import Table
from jitreplay.utils.arrays import Bytes
from jitreplay.utils.finalizers import when_collected

_WIPE_ON_FORK, _KEEP_ON_FORK = 18, 19  # Linux's, from 4.14

WITHHELD = (
    "a forked child has none of the steps that a GPU reads in place under transfer='direct'. "
    "Make the buffer with storage=Shared(), or with transfer='copy'."
)

_OWNERS: "weakref.WeakKeyDictionary[Table, int]" = weakref.WeakKeyDictionary()


def withhold_from_children(table: Table) -> None:
    """Have a child find zeros in place of the table's rows and frames, if those are private, and know that it does."""
    if table.arrays.outlives_process or table in _OWNERS:
        return
    arrays = [table.arrays.named[name] for name in table.arrays.bulk if name in table.arrays.named]
    _OWNERS[table] = os.getpid()
    when_collected(table, _advise, arrays, _KEEP_ON_FORK).atexit = False  # malloc may hand the pages out again
    if error := _advise(arrays, _WIPE_ON_FORK):
        _advise(arrays, _KEEP_ON_FORK)
        del _OWNERS[table]
        raise RuntimeError(
            f"transfer='direct' can't keep the buffer's pages out of forked children here ({os.strerror(error)}). "
            "Use storage=Shared(), or transfer='copy'."
        )


def is_withheld(table: Table) -> bool:
    """Whether this process is a child that was forked without the table's steps."""
    return _OWNERS.get(table, os.getpid()) != os.getpid()


def _advise(arrays: list[Bytes], advice: int) -> int:
    """The first error's number, or 0. Each array starts on a page, and shares none with anything else."""
    madvise = ctypes.CDLL(None, use_errno=True).madvise
    madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    for array in arrays:
        if madvise(array.ctypes.data, array.nbytes + -array.nbytes % mmap.PAGESIZE, advice):
            return ctypes.get_errno()
    return 0
