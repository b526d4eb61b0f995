"""A second thread for large gathers."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

_executor: ThreadPoolExecutor


def _start_afresh() -> None:
    """The thread itself starts at its first job. A forked child has none, and needs an executor that knows it."""
    global _executor
    _executor = ThreadPoolExecutor(1, "jitreplay")


_start_afresh()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh)


def share(work: Callable[[T], None], own: T, other: T) -> None:
    """Call `work(own)` here and `work(other)` beside it. Each must take pieces of one job until none is left."""
    try:
        helper = _executor.submit(work, other)
    except RuntimeError:  # no thread can be started, or the interpreter is exiting
        work(own)
        return
    try:
        work(own)
    finally:
        if not helper.cancel():
            helper.result()
