"""A second thread for large batches."""

import functools
import os
import threading
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from jitreplay.kernels import handover
from jitreplay.kernels.compiler.decorators import IS_CHECKED, IS_COMPILED, THREADS, address_of_callback, preload
from jitreplay.kernels.intrinsics import objects

T = TypeVar("T", bound=int)


@functools.cache
def _start_helper() -> handover.Handover | None:
    """Start the helper, if there can be one. An index error in it would go unseen, so checked kernels have none."""
    locks = turn, offered, finished = [objects.new_lock() for _ in range(3)]
    if THREADS < 2 or IS_CHECKED or not IS_COMPILED or not all(locks):
        return None
    objects.acquire_lock(offered, 0)
    objects.acquire_lock(finished, 0)
    made = handover.Handover(turn=turn, offered=offered, finished=finished, words=np.zeros(handover.WORDS, np.int64))
    preload(handover.serve)
    try:
        threading.Thread(target=_serve, args=(made, threading.get_native_id()), name="jitreplay", daemon=True).start()
    except RuntimeError:  # no thread can be started, or the interpreter is exiting
        return None
    return made


def _serve(made: handover.Handover, starter: int) -> None:
    if threading.get_native_id() != starter:  # under gevent it is the same thread, which must not wait for ever
        handover.serve(made)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_helper.cache_clear)


def run_on_two_threads(
    job: Callable[[T, int, int, int], int], own: T, other: T, where: int, count: int, piece: int
) -> int:
    """Sum `job(own, where, start, stop)` over pieces of `count` items. The helper does some of them, with `other`."""
    if (helpers := _start_helper()) is None:
        return sum(job(own, where, start, min(start + piece, count)) for start in range(0, count, piece))
    return handover.share_job(helpers, address_of_callback(job), own, other, where, count, piece)


def short_job(job: Callable[[T, int, int, int], int], what: T, count: int) -> handover.ShortJob | None:
    """None if kernels are checked or not compiled: C would hide their errors."""
    if IS_CHECKED or not IS_COMPILED:
        return None
    return handover.ShortJob(job=address_of_callback(job), what=what, count=count)
