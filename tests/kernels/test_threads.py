"""Batches that are large enough for the helper thread."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import jitreplay as jr
from tests.helpers import plain, run_python
from tests.kernels.overwriting import Overwriting

LARGE = 5003


def numbered(count=3000, **options):
    buffer = jr.ReplayBuffer(count, output="numpy", ends=jr.Ends(None, None), seed=0, **options)
    x = np.arange(count)
    buffer.extend(x=x, wide=x[:, None] + np.arange(20), priority=x % 3)
    return buffer


def is_whole(batch):
    return np.array_equal(batch.x, batch.ids) and np.array_equal(batch.wide, batch.x[:, None] + np.arange(20))


def test_a_large_prioritized_batch_has_one_step_from_each_slice():
    batch = numbered(sampler=plain(beta=1)).sample(6000)
    assert is_whole(batch)
    assert np.array_equal(np.bincount(batch.x), np.arange(3000) % 3 * 2)
    assert np.allclose(batch.weights, 1 / (batch.x % 3))


@pytest.mark.bulky
def test_threads_that_want_the_helper_at_once_each_get_their_own_batches():
    def learn(buffer):
        return all(is_whole(buffer.sample(LARGE)) for _ in range(100))

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(learn, [numbered(sampler=plain()) for _ in range(4)]))


@pytest.mark.parametrize("in_python", [False, True])
def test_a_step_overwritten_during_a_large_gather_is_drawn_again(in_python):
    buffer = numbered()
    view = Overwriting(buffer, in_python)
    buffer.views = [view]
    for end in range(3000, 3100, 2):
        view.arm(x=end + np.arange(2), wide=end + np.arange(2)[:, None] + np.arange(20))
        assert is_whole(buffer.sample(LARGE))
    assert buffer.stats()["added"] == 3100


@pytest.mark.slow
def test_one_thread_draws_the_same_as_two_and_the_helper_lets_the_process_end():
    code = """
        import threading, zlib
        from tests.kernels.test_threads import LARGE, numbered, plain
        batch = numbered(sampler=plain()).sample(LARGE)
        print(zlib.crc32(batch.wide), zlib.crc32(batch.weights), threading.active_count())
    """
    alone, together = (run_python(code, NUMBA_NUM_THREADS=count).split() for count in "12")
    assert alone[:2] == together[:2]
    assert (alone[2], together[2]) == ("1", "1" if os.environ.get("NUMBA_BOUNDSCHECK") == "1" else "2")
