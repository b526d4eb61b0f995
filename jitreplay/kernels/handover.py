"""Two threads on one job, with no Python between them: handing over a job through the GIL takes longer than most jobs.

A job is a task that takes an address and a range of items, as a plan's steps do.
Each thread takes the next piece until none is left, so a helper that comes late, or never, only costs time.
"""

from jitreplay.kernels.compiler.arguments import Int64Array, Struct
from jitreplay.kernels.compiler.decorators import helper, kernel, nogil_kernel
from jitreplay.kernels.compiler.tasks import Task, run, run_at
from jitreplay.kernels.intrinsics.objects import acquire_lock, release_gil, release_lock, take_gil_back, yield_core
from jitreplay.kernels.intrinsics.primitives import fetch_add

_TRIES = 128  # before a wait goes to sleep: about 0.1 ms, which bridges the jobs of one sample

# The words of the present job.
TASK, WHERE, STOP, PIECE, NEXT, RESULT, WORDS = range(7)


class Handover(Struct):
    """Three of Python's plain locks, which any thread may release, and the job that they guard."""

    turn: int  # held by the thread whose job it is
    offered: int  # free from when a job is offered until the helper takes it up
    finished: int  # free from when the helper has left a job until its owner knows
    words: Int64Array


class SharedJob(Struct):
    handover: Handover
    own: int  # a `Task` for this thread, by address
    other: int  # and one for the helper
    piece: int  # the items that a thread takes at a time


@helper
def _wait_for(lock: int) -> None:
    for _ in range(_TRIES):
        if acquire_lock(lock, 0):
            return
        yield_core()  # the other thread may be waiting for this very core
    acquire_lock(lock, 1)


@helper
def _work(words: Int64Array, task: int) -> int:
    result, start = 0, fetch_add(words, NEXT, words[PIECE])
    while start < words[STOP]:
        result += run_at(task, words[WHERE], start, min(start + words[PIECE], words[STOP]))
        start = fetch_add(words, NEXT, words[PIECE])
    return result


@nogil_kernel
def serve(handover: Handover) -> None:
    """The helper's whole life."""
    while len(handover.words) > 0:
        _wait_for(handover.offered)
        handover.words[RESULT] = _work(handover.words, handover.words[TASK])
        release_lock(handover.finished)


@kernel
def share_job(job: SharedJob, where: int, start: int, stop: int) -> int:
    """Returns the sum of the pieces' results."""
    handover, words = job.handover, job.handover.words
    if not acquire_lock(handover.turn, 0):
        return run_at(job.own, where, start, stop)
    words[TASK], words[WHERE], words[STOP], words[PIECE], words[NEXT] = job.other, where, stop, job.piece, start
    release_lock(handover.offered)
    result = _work(words, job.own)
    if not acquire_lock(handover.offered, 0):
        _wait_for(handover.finished)
        result += words[RESULT]
    release_lock(handover.turn)
    return result


@kernel
def run_without_gil(task: Task, where: int, start: int, stop: int) -> int:
    state = release_gil()
    result = run(task, where, start, stop)
    take_gil_back(state)
    return result
