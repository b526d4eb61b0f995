"""`Fifo`, and episodes that are drawn first."""

import multiprocessing
import threading

import numpy as np
import pytest

import jitreplay as jr
from tests.helpers import assert_frequencies

NO_FLAGS = {"ends": jr.Ends(None, None), "output": "numpy", "seed": 0}


def test_a_queue_gives_each_step_once_and_in_order():
    buffer = jr.ReplayBuffer(5, sampler=jr.Fifo(), **NO_FLAGS)
    buffer.extend(x=np.arange(7))
    buffer.exclude(3)
    assert buffer.sample(2).x.tolist() == [2, 4]
    with pytest.raises(ValueError, match="3 rows were asked for, but the queue has only 2 left"):
        buffer.sample(3)
    buffer.include([2, 3])
    assert buffer.stats()["servable"] == 3
    assert buffer.sample((3, 1)).x.tolist() == [[3], [5], [6]]


def test_envs_take_turns_across_samples_and_a_load():
    buffer = jr.ReplayBuffer(30, num_envs=3, sampler=jr.Fifo(), **NO_FLAGS)
    for env, count in enumerate((4, 1, 3)):
        buffer.extend(x=10 * env + np.arange(count), envs=env)
    assert buffer.sample(4).x.tolist() == [0, 10, 20, 1]
    buffer.load_state_dict(buffer.state_dict())
    buffer.resize(60)
    assert buffer.sample(4).x.tolist() == [21, 2, 22, 3]


def test_a_blocking_queue_times_out_with_nothing_changed():
    buffer = jr.ReplayBuffer(3, sampler=jr.Fifo(block=True, timeout=0), **NO_FLAGS)
    buffer.extend(x=[0, 1])
    for call in (lambda: buffer.extend(x=[2, 3]), lambda: buffer.sample(3)):
        with pytest.raises(jr.RateLimitError, match="waited 0 s"):
            call()
    for call in (lambda: buffer.extend(x=[0] * 4), lambda: buffer.sample(4), buffer.reader):
        with pytest.raises(ValueError, match=r"queue|block=True"):
            call()
    buffer.exclude(0)
    buffer.extend(x=[2, 3])
    assert buffer.sample(3).x.tolist() == [1, 2, 3]


def test_a_blocking_queue_keeps_the_burn_in_of_its_next_window():
    windows = jr.Sequence(2, edges="cross", stride=2, burn_in=1)
    buffer = jr.ReplayBuffer(4, sampler=jr.Fifo(block=True, timeout=0), views=[windows], **NO_FLAGS)
    buffer.extend(x=[1, 2, 3, 4])
    buffer.sample(1)
    buffer.add(x=5)
    with pytest.raises(jr.RateLimitError):
        buffer.add(x=6)
    assert buffer.sample(1).x.tolist() == [[2, 3, 4]]


def write_all(writer, count):
    with writer:
        for i in range(count):
            writer.add(x=i)


@pytest.mark.parametrize("prefetch", [0, 2])
@pytest.mark.parametrize(
    "start", [threading.Thread, pytest.param(multiprocessing.get_context("fork").Process, marks=pytest.mark.slow)]
)
def test_a_blocking_queue_loses_nothing_and_ends_with_its_writer(start, prefetch):
    with jr.ReplayBuffer(8, {"x": jr.Field((), int)}, sampler=jr.Fifo(True), storage=jr.Shared(), **NO_FLAGS) as buffer:
        actor, drawn = start(target=write_all, args=(buffer.writer(), 300)), []
        actor.start()
        with pytest.raises(jr.RateLimitError, match="every writer has closed"):
            drawn.extend(x for batch in buffer.batches(5, prefetch=prefetch) for x in batch.x.tolist())
        actor.join()
        assert drawn == list(range(300))


@pytest.mark.parametrize("num_envs", [None, 2])
def test_each_episode_is_equally_likely_and_then_each_of_its_windows(num_envs):
    views = [jr.Sequence(2, edges="skip")]
    buffer = jr.ReplayBuffer(
        20 * (num_envs or 1), num_envs=num_envs, sampler=jr.Uniform(over="episodes"), views=views, **NO_FLAGS
    )
    for length in (9, 3, 1, 11, 2):  # the first has lost six of its steps
        buffer.extend(x=np.zeros((length, num_envs) if num_envs else length))
        buffer.end_episode()
    envs = num_envs or 1
    buffer.exclude(np.arange(15 * envs, 20 * envs))
    episodes = [[6, 7], [9, 10], [13, 14, 20, 21, 22], [24]]
    masses = {t * envs + env: 1 / len(times) for times in episodes for t in times for env in range(envs)}
    assert buffer.masses(list(masses)).tolist() == list(masses.values())
    assert_frequencies(buffer.sample(40_000).ids, masses)
