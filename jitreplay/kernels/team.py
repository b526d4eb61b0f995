"""Two threads on one job, with no Python between them: handing over a job through the GIL takes longer than most jobs.

A job is a `callback` kernel `(what, where, start, stop) -> int`: a struct, an address and a range of items.
Each thread takes the next piece until none is left, so a helper that comes late, or never, only costs time.
"""

from jitreplay.kernels.arguments import Ints, Struct
from jitreplay.kernels.compiler import helper, kernel, nogil_kernel
from jitreplay.kernels.objects import release, take, yield_core
from jitreplay.kernels.primitives import call_job, fetch_add

_TRIES = 128  # before a wait goes to sleep: about 0.1 ms, which bridges the jobs of one sample

# The words of the present job.
JOB, WHAT, WHERE, COUNT, PIECE, NEXT, RESULT, WORDS = range(8)


class Team(Struct):
    """Three of Python's plain locks, which any thread may release, and the job that they guard."""

    turn: int  # held by the thread whose job it is
    offered: int  # free from when a job is offered until the helper takes it up
    finished: int  # free from when the helper has left a job until its owner knows
    words: Ints


@helper
def _wait_for(lock: int) -> None:
    for _ in range(_TRIES):
        if take(lock, 0):
            return
        yield_core()  # the other thread may be waiting for this very core
    take(lock, 1)


@helper
def _work(words: Ints, what: int) -> int:
    result, start = 0, fetch_add(words, NEXT, words[PIECE])
    while start < words[COUNT]:
        result += call_job(words[JOB], what, words[WHERE], start, min(start + words[PIECE], words[COUNT]))
        start = fetch_add(words, NEXT, words[PIECE])
    return result


@nogil_kernel
def serve(team: Team) -> None:
    """The helper's whole life."""
    while len(team.words) > 0:
        _wait_for(team.offered)
        team.words[RESULT] = _work(team.words, team.words[WHAT])
        release(team.finished)


@nogil_kernel
def share(team: Team, job: int, own: int, other: int, where: int, count: int, piece: int) -> int:
    """Do `count` items, with `own` as this thread's `what` and `other` as the helper's. Returns the results' sum."""
    if not take(team.turn, 0):
        return call_job(job, own, where, 0, count)
    words = team.words
    words[JOB], words[WHAT], words[WHERE] = job, other, where
    words[COUNT], words[PIECE], words[NEXT] = count, piece, 0
    release(team.offered)
    result = _work(words, own)
    if not take(team.offered, 0):
        _wait_for(team.finished)
        result += words[RESULT]
    release(team.turn)
    return result


class Errand(Struct):
    """A job so short that letting go of the GIL for it would cost a good part of its time."""

    job: int
    what: int
    count: int


@kernel
def run(errand: Errand, where: int) -> int:
    return call_job(errand.job, errand.what, where, 0, errand.count)
