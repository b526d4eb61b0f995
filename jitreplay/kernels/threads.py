"""Long tasks let other threads run, and the longest get a second thread."""

import functools
import os
import threading

import numpy as np

from jitreplay.kernels import handover
from jitreplay.kernels.compiler.decorators import IS_CHECKED, IS_COMPILED, THREADS, preload
from jitreplay.kernels.compiler.tasks import Task, new_task
from jitreplay.kernels.intrinsics import objects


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


def without_gil(task: Task) -> Task:
    """The same task over a range of items, which lets other threads run, unless an index error could cut it short."""
    return new_task(handover.run_without_gil, task) if IS_COMPILED and not IS_CHECKED else task


def on_two_threads(own: Task, other: Task, piece: int) -> Task:
    """A task that shares its range of items with the helper, `piece` at a time. The helper runs `other` on its own."""
    if (helper := _start_helper()) is None:
        return without_gil(own)
    shared = handover.SharedJob(handover=helper, own=own, other=other, piece=piece)
    return without_gil(new_task(handover.share_job, shared))
