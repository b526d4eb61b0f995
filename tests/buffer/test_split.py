"""Two readers that share no episode."""

import pickle

import numpy as np
import pytest
import torch

import jitreplay as jr
from tests.helpers import assert_frequencies


def episodes_of(lengths, capacity=100, **options):
    """`x` is the number of a step's episode. The last is open."""
    buffer = jr.ReplayBuffer(capacity, ends=jr.Ends(None, None), output="numpy", **options)
    for number, length in enumerate(lengths):
        buffer.end_episode()
        buffer.extend(x=[number] * length)
    return buffer


def numbers(half):
    return set(half.get(half.ids()).x.tolist())


@pytest.mark.parametrize(("fraction", "count"), [(0.01, 1), (0.25, 2), (0.3, 3), (0.99, 9)])
def test_the_second_half_gets_its_share_of_the_episodes(fraction, count):
    train, held_out = episodes_of([3] * 10).split(fraction, seed=0)
    assert (len(held_out), len(train)) == (3 * count, 30 - 3 * count)
    assert numbers(train) | numbers(held_out) == set(range(10))


def test_every_call_sees_only_the_halfs_steps_also_once_it_is_pickled():
    with episodes_of([1, 2, 3, 4, 5], storage=jr.Shared(), sampler=jr.Prioritized()) as buffer:
        train, held_out = buffer.split(0.4, seed=1)
        own = sorted(numbers(held_out))
        steps = [number for number in own for _ in range(number + 1)]
        for half in (held_out, pickle.loads(pickle.dumps(held_out))):
            assert len(half) == half.stats()["size"] == half.stats()["servable"] == len(steps)
            assert set(half.sample(500).x) == set(own)
            assert half.episodes()["length"].tolist() == [number + 1 for number in own]
            assert half.episode(1).x.tolist() == [own[1]] * (own[1] + 1)
            assert half.moments("x").mean == pytest.approx(np.mean(steps))
            assert half.newest(len(steps)).tolist() == half.ids().tolist()
            assert not half.masses(train.ids()).any()
            with pytest.raises(ValueError, match="the other half"):
                half.get(train.ids())


def test_an_open_episode_stays_in_its_half_and_later_ones_go_to_the_first():
    buffer = episodes_of([2, 2], capacity=6)
    train, held_out = next(pair for seed in range(20) if numbers((pair := buffer.split(0.5, seed=seed))[1]) == {1})
    buffer.extend(x=[1] * 20)
    buffer.end_episode()
    buffer.extend(x=[2, 2])
    assert (len(held_out), numbers(held_out), numbers(train)) == (4, {1}, {2})


def test_a_window_that_crosses_episodes_never_shows_the_other_half():
    buffer = episodes_of([3] * 12, views=[jr.Sequence(2, edges="cross", burn_in=2)])
    for half in buffer.split(0.5, seed=0):
        batch = half.sample(500)
        assert set(batch.step_ids[batch.mask].tolist()) == set(half.ids().tolist())


def test_each_episode_is_as_likely_to_be_held_out_and_a_load_splits_alike():
    buffer = episodes_of([9, 1, 2, 3], capacity=10)
    chosen = [numbers(buffer.split(0.25, seed=seed)[1]).pop() for seed in range(120)]
    assert_frequencies(chosen, dict.fromkeys(range(4), 1))
    copy = pickle.loads(pickle.dumps(buffer))
    assert [numbers(copy.split(0.25, seed=seed)[1]).pop() for seed in range(10)] == chosen[:10]


def test_a_half_splits_again():
    rest, test = episodes_of([1] * 10).split(0.2, seed=0)
    parts = [*rest.split(0.25, seed=0), *test.split(0.5, seed=0)]
    assert [len(part) for part in parts] == [6, 2, 1, 1]
    assert set().union(*map(numbers, parts)) == set(range(10))


@pytest.mark.parametrize(("lengths", "fraction"), [([3], 0.5), ([], 0.5), ([1, 1], 0), ([1, 1], 1), ([1, 1], np.nan)])
def test_a_split_that_cannot_give_both_halves_an_episode_is_refused(lengths, fraction):
    with pytest.raises(ValueError, match=r"at least 2 episodes|fraction"):
        episodes_of(lengths).split(fraction)


def test_a_fraction_may_be_a_tensor():
    buffer = jr.ReplayBuffer(4)
    buffer.extend(terminated=[True] * 4, truncated=[False] * 4)
    assert [len(half) for half in buffer.split(torch.tensor(0.25))] == [3, 1]
