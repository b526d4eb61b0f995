import collections

import numpy as np
import pytest

import jitreplay as jr
from tests.helpers import SAMPLERS, counting, plain, refused
from tests.stored import fed, feed, goal_reward

FIGURES = ("never_sampled", "evicted_unseen", "replay_ratio", "mean_sample_age", "effective_sample_size")


def tracked(count, capacity=None, **options):
    return counting(count, capacity, sampler=plain(), track_coverage=True, **options)


def show(buffer, step, times):
    """Sample one step alone."""
    buffer.update_priorities(buffer.ids(), buffer.ids() == step)
    return buffer.sample(times)


def counts(buffer):
    return buffer.sample_counts(buffer.ids()).tolist()


def figures(buffer):
    return tuple(map(buffer.stats().get, FIGURES))


def test_the_figures_follow_from_the_counts():
    buffer = tracked(4)
    assert figures(buffer) == (1, 0, 0, 0, 0)
    show(buffer, 0, 1), show(buffer, 2, 3)
    assert counts(buffer) == [1, 0, 3, 0]
    assert figures(buffer) == (2 / 4, 0, 4 / 4, (3 + 1 + 1 + 1) / 4, 4**2 / (1 + 9))


def test_a_step_takes_its_count_with_it_when_it_leaves():
    buffer = tracked(4)
    show(buffer, 0, 1), show(buffer, 3, 3)
    buffer.extend(x=[4, 5, 6])
    assert buffer.sample_counts([[0, 3], [5, -1]]).tolist() == [[0, 3], [0, 0]]
    assert figures(buffer) == (3 / 4, 2 / 3, 4 / 7, 3 / 4, 1)
    buffer.extend(x=np.arange(13))  # several laps, in which nobody looks
    assert (counts(buffer), figures(buffer)) == ([0, 0, 0, 0], (1, 14 / 16, 4 / 20, 3 / 4, 0))


def test_cleared_steps_count_as_evicted():
    buffer = tracked(4)
    show(buffer, 3, 2)
    buffer.clear()
    assert figures(buffer) == (0, 3 / 4, 2 / 4, 0, 0)


def test_an_empty_buffer_has_figures_of_zero():
    assert figures(jr.ReplayBuffer(4, track_coverage=True)) == (0, 0, 0, 0, 0)


def test_an_age_counts_the_later_steps_of_the_same_env():
    buffer = jr.ReplayBuffer(30, num_envs=3, sampler=jr.Epochs(), output="numpy", track_coverage=True)
    buffer.extend(x=[0, 1, 2, 3], envs=0)
    buffer.extend(x=[0, 1], envs=2)
    buffer.sample(6)
    assert (counts(buffer), figures(buffer)) == ([1] * 6, (0, 0, 1, (3 + 2 + 1 + 0 + 1 + 0) / 6, 6))


@pytest.mark.parametrize(
    ("view", "expected"),
    [
        (jr.Sequence(4, edges="pad", burn_in=1), [0, 0, 0, 2, 2, 2, 2, 0, 0]),  # the episode ends at step 6
        (jr.Sequence(4, edges="cross"), [0, 0, 0, 0, 2, 2, 2, 2, 0]),
        (jr.NStep(3, gamma=0.5), [0, 0, 0, 0, 2, 0, 0, 0, 0]),
        (jr.Hindsight(goal_reward, terminated_fn=None, ratio=1, strategy="final"), [0, 0, 0, 0, 2, 0, 0, 0, 0]),
    ],
)
def test_every_real_step_of_a_window_counts_but_not_those_that_a_view_only_reads(view, expected):
    buffer = fed(9, num_envs=1, sampler=plain(), views=[view], track_coverage=True)
    show(buffer, 4, 2)
    assert (counts(buffer), buffer.stats()["replay_ratio"]) == (expected, sum(expected) / 9)


@pytest.mark.parametrize("views", [[], [jr.Sequence(3, edges="pad", burn_in=1)]], ids=["steps", "windows"])
@pytest.mark.parametrize("sampler", SAMPLERS, ids=repr)
def test_counts_match_the_batches_over_many_envs_and_change_no_draw(sampler, views):
    buffer, twin = (fed(5, 500, num_envs=50, sampler=sampler, views=views, track_coverage=on) for on in (True, False))
    shown = collections.Counter()
    for turn in range(12):
        batch = feed(buffer, turn % 4).sample((2, 40))
        assert np.array_equal(batch.ids, feed(twin, turn % 4).sample((2, 40)).ids)
        shown.update((batch.step_ids[batch.mask] if views else batch.ids.ravel()).tolist())
    assert counts(buffer) == [shown[step] for step in buffer.ids().tolist()]
    assert buffer.stats()["evicted_unseen"] == sum(step not in shown for step in range(650)) / 650
    assert buffer.stats()["replay_ratio"] == shown.total() / 1150


def test_only_samples_count():
    buffer = tracked(3)
    buffer.get([0, 1]), buffer.episode(0), buffer.masses([2]), jr.audit(buffer)
    with refused(buffer, ValueError, "never issued the id 3"):
        buffer.sample_counts([3])
    assert counts(buffer) == [0, 0, 0]


def test_without_tracking_there_are_no_counts():
    assert figures(counting(3)) == (None,) * 5
    with pytest.raises(ValueError, match="track_coverage=True"):
        counting(3).sample_counts([0])


def test_counts_are_saved_and_follow_their_steps_to_another_capacity_or_sampler(tmp_path):
    buffer = tracked(6, 4)
    show(buffer, 2, 1), show(buffer, 5, 3)
    buffer.add(x=6)
    buffer.save(tmp_path)
    for options in ({}, {"mmap": True}, {"capacity": 9}, {"sampler": jr.Epochs()}):
        loaded = jr.load(tmp_path, **options)
        assert (counts(loaded), figures(loaded)) == ([0, 0, 3, 0], (3 / 4, 2 / 3, 4 / 7, 3 / 4, 1))
    smaller = jr.load(tmp_path, capacity=2)
    assert (counts(smaller), figures(smaller)) == ([3, 0], (1 / 2, 4 / 5, 4 / 7, 3 / 4, 1))
    assert figures(jr.load(tmp_path, track_coverage=False)) == (None,) * 5


@pytest.mark.parametrize("capacity", [4, 9])
def test_tracking_that_starts_at_a_load_leaves_out_the_steps_that_had_gone(tmp_path, capacity):
    counting(100, 4, sampler=plain()).save(tmp_path)
    buffer = jr.load(tmp_path, track_coverage=True, capacity=capacity)
    show(buffer, 99, 2)
    buffer.save(tmp_path)
    assert figures(buffer) == figures(jr.load(tmp_path)) == (3 / 4, 0, 2 / 4, 0, 1)
