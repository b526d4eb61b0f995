"""Two threads on one job, with no Python between them: handing over a job through the GIL takes longer than most jobs.

A job is a `callback` kernel `(what, where, start, stop) -> int`: a struct, an address and a range of items.
Each thread takes the next piece until none is left, so a helper that comes late, or never, only costs time.
"""

from jitreplay.kernels.compiler.arguments import Int64Array, Struct
from jitreplay.kernels.compiler.decorators import helper, kernel, nogil_kernel
from jitreplay.kernels.intrinsics.objects import acquire_lock, release_lock, yield_core
from jitreplay.kernels.intrinsics.primitives import call_job, fetch_add

_TRIES = 128  # before a wait goes to sleep: about 0.1 ms, which bridges the jobs of one sample

# The words of the present job.
JOB, WHAT, WHERE, COUNT, PIECE, NEXT, RESULT, WORDS = range(8)


class Handover(Struct):
    """Three of Python's plain locks, which any thread may release, and the job that they guard."""

    turn: int  # held by the thread whose job it is
    offered: int  # free from when a job is offered until the helper takes it up
    finished: int  # free from when the helper has left a job until its owner knows
    words: Int64Array


@helper
def _wait_for(lock: int) -> None:
    for _ in range(_TRIES):
        if acquire_lock(lock, 0):
            return
        yield_core()  # the other thread may be waiting for this very core
    acquire_lock(lock, 1)


@helper
def _work(words: Int64Array, what: int) -> int:
    result, start = 0, fetch_add(words, NEXT, words[PIECE])
    while start < words[COUNT]:
        result += call_job(words[JOB], what, words[WHERE], start, min(start + words[PIECE], words[COUNT]))
        start = fetch_add(words, NEXT, words[PIECE])
    return result


@nogil_kernel
def serve(handover: Handover) -> None:
    """The helper's whole life."""
    while len(handover.words) > 0:
        _wait_for(handover.offered)
        handover.words[RESULT] = _work(handover.words, handover.words[WHAT])
        release_lock(handover.finished)


@nogil_kernel
def share_job(handover: Handover, job: int, own: int, other: int, where: int, count: int, piece: int) -> int:
    """Do `count` items, with `own` as this thread's `what` and `other` as the helper's. Returns the results' sum."""
    if not acquire_lock(handover.turn, 0):
        return call_job(job, own, where, 0, count)
    words = handover.words
    words[JOB], words[WHAT], words[WHERE] = job, other, where
    words[COUNT], words[PIECE], words[NEXT] = count, piece, 0
    release_lock(handover.offered)
    result = _work(words, own)
    if not acquire_lock(handover.offered, 0):
        _wait_for(handover.finished)
        result += words[RESULT]
    release_lock(handover.turn)
    return result


class ShortJob(Struct):
    """A job so short that letting go of the GIL for it would cost a good part of its time."""

    job: int
    what: int
    count: int


@kernel
def run_short_job(short: ShortJob, where: int) -> int:
    return call_job(short.job, short.what, where, 0, short.count)
