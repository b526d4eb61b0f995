import itertools
import math

import numpy as np
import pytest
import torch
from scipy.stats import chisquare

import jitreplay as jr
from jitreplay.engine.redrawing import MAX_REDRAWS
from tests.helpers import SAMPLERS, plain, refused


def episodes(*rewards, views, end="truncated", capacity=20, **options):
    """Episodes whose x and reward are these numbers, and whose next_x is half a unit more."""
    buffer = jr.ReplayBuffer(capacity, views=views, **{"output": "numpy", "seed": 0} | options)
    for episode in rewards:
        for x in episode:
            flags = {name: x == episode[-1] and end in (name, "both") for name in ("terminated", "truncated")}
            buffer.add(x=x, next_x=x + 0.5, reward=x, **flags)
        if end == "cut":
            buffer.end_episode()
    return buffer


def distinct(batch, *names):
    return sorted(set(zip(*(batch[name].tolist() for name in names))))


@pytest.mark.parametrize("end", ["truncated", "cut", "terminated", "both"])
def test_returns_stop_at_an_episodes_end_and_bootstrap_unless_it_terminated(end):
    batch = episodes([1, 10, 100], [1000], end=end, views=[jr.NStep(3, 0.5)]).sample(100)
    discounts = [0.125, 0.25, 0.5] if end in ("truncated", "cut") else [0, 0, 0]
    expected = list(zip([1, 10, 100], [31, 60, 100], [100.5] * 3, discounts))
    assert distinct(batch, "x", "reward", "next_x", "discount")[:3] == expected
    assert set(batch.terminated) == {end in ("terminated", "both")}


def test_returns_stop_at_the_newest_step_of_a_wrapped_ring():
    batch = episodes(range(1, 7), end=None, capacity=4, views=[jr.NStep(3, 0.5)]).sample(100)
    assert distinct(batch, "x", "reward", "discount") == [(3, 6.25, 0.125), (4, 8, 0.125), (5, 8, 0.25), (6, 6, 0.5)]


def test_a_stored_discount_multiplies_gamma_step_by_step():
    buffer = jr.ReplayBuffer(9, views=[jr.NStep(10**9, 0.5)], ends=jr.Ends(None, None), output="numpy", seed=0)
    buffer.extend(reward=[1, 8, 64], discount=[0.5, 1, 0.25])
    assert distinct(buffer.sample(50), "reward", "discount") == [(11, 1 / 64), (40, 1 / 16), (64, 1 / 8)]


@pytest.mark.parametrize("dtype", ["?", "u1", "i1", "i2", "u4", "i4", "i8", "u8", "f2", "f4", "f8"])
def test_rewards_of_any_dtype_and_shape_are_summed(dtype):
    if dtype[0] == "f":
        info = np.finfo(dtype)
        values = [0, -1.5, info.max, info.smallest_subnormal, -math.inf, math.nan]
    else:
        values = [0, 1] if dtype == "?" else [0, 3, np.iinfo(dtype).min, np.iinfo(dtype).max]
    values = np.array(values, dtype)
    fields = {"reward": {"a": jr.Field(len(values), dtype), "b": jr.Field()}}
    buffer = jr.ReplayBuffer(2, fields, views=[jr.NStep(2, 0.5)], ends=jr.Ends(None, None), output="numpy", seed=0)
    buffer.extend(reward={"a": np.stack([values, np.ones_like(values)]), "b": [1, 2]})
    batch = buffer.sample(20)
    first = batch[batch.discount == 0.25][0].reward
    np.testing.assert_array_equal(first["a"], (values.astype("f8") + 0.5).astype("f8" if dtype == "f8" else "f4"))
    assert first["b"] == 2


@pytest.mark.parametrize("flags", [[-0.0, 1.0], np.array([0, 256]), np.array([[False], [True]])], ids=str)
def test_flags_of_any_dtype_end_episodes(flags):
    buffer = jr.ReplayBuffer(4, ends=jr.Ends("done", None))
    buffer.extend(done=flags)
    assert buffer.episodes()[["length", "end"]].tolist() == [(2, "terminated")]


@pytest.mark.parametrize("flag", ["done", "terminated"])
def test_a_view_never_guesses_a_flag(flag):
    line = rf'Ends\(terminated="{flag}", truncated=None\)'
    buffer = jr.ReplayBuffer(4, views=[jr.NStep(3, 0.5)])
    with refused(buffer, ValueError, line):
        buffer.add({"reward": 1, flag: False})
    buffer.views = []
    buffer.add({"reward": 1, flag: False})
    with refused(buffer, ValueError, line):
        buffer.views = [jr.NStep(3, 0.5)]
    assert buffer.views == ()


EPISODES = [0, 1, 2, 3], [10, 11], [20, 21, 22]


@pytest.mark.parametrize("sampler", [jr.Uniform(), plain(stratified=False), jr.Ranked(alpha=0)], ids=str)
@pytest.mark.parametrize(
    ("view", "windows", "unservable"),
    [
        (jr.Sequence(3, edges="skip"), [[0, 1, 2], [1, 2, 3], [20, 21, 22]], 2),
        (jr.Sequence(3, edges="pad", stride=3), [[0, 1, 2], [3, -1, -1], [10, 11, -1], [20, 21, 22]], 0),
        (jr.Sequence(2, edges="cross", stride=3, burn_in=1), [[-1, 0, 1], [2, 3, 10], [11, 20, 21]], 3),
    ],
)
def test_windows_are_drawn_equally_often(view, windows, unservable, sampler):
    buffer = episodes(*EPISODES, views=[view], sampler=sampler)
    batch = buffer.sample(3000)
    found, counts = np.unique(np.where(batch.mask, batch.x, -1), axis=0, return_counts=True)
    assert found.tolist() == windows
    assert chisquare(counts).pvalue > 0.001
    assert not batch.next_x[~batch.mask].any()
    assert ((batch.step_ids == -1) == ~batch.mask).all()
    assert buffer.stats()["unservable_steps"] == unservable
    assert view.edges != "cross" or (batch.is_first == batch.mask & (batch.x % 10 == 0)).all()


def test_first_only_fields_come_from_the_first_real_step():
    view = jr.Sequence(1, edges="skip", burn_in=2, first_only="x")
    batch = episodes(*EPISODES[:2], views=[view]).sample(200)
    assert sorted(set(zip(batch.reward[:, -1], batch.x))) == [(0, 0), (1, 0), (2, 0), (3, 1), (10, 10), (11, 10)]


def test_a_step_keeps_its_priority_until_it_can_be_served():
    buffer = episodes([5], end=None, views=[jr.Sequence(2, edges="pad")], sampler=plain())
    buffer.update_priorities(buffer.ids(), [7])
    with refused(buffer, ValueError, "starts a window"):
        buffer.sample(1)
    assert buffer.masses(buffer.ids()) == 0
    buffer.end_episode()
    assert buffer.masses(buffer.ids()) == 7


def test_a_cut_that_opens_windows_changes_the_ranks():
    buffer = episodes(range(4), end=None, views=[jr.Sequence(3, edges="pad")], sampler=jr.Ranked(alpha=1))
    buffer.sample(1)
    buffer.end_episode()
    assert buffer.masses(buffer.ids()).tolist() == [1 / 4, 1 / 3, 1 / 2, 1]


def reached(achieved, desired):
    return achieved >= desired


def hindsight(**options):
    return jr.Hindsight(lambda a, d: reached(a, d) - 1.0, **{"terminated_fn": None, "ratio": 1} | options)


def goal_buffer(*views, **options):
    """Achieved goals go 0, 1, 2, 3 while 9 is desired."""
    buffer = jr.ReplayBuffer(3, views=views, output="numpy", seed=0, **options)
    obs, next_obs = ({"achieved_goal": np.arange(3) + k, "desired_goal": [9] * 3} for k in (0, 1))
    buffer.extend(obs=obs, next_obs=next_obs, reward=[-1] * 3, terminated=[False] * 3, truncated=[False, False, True])
    return buffer


@pytest.mark.parametrize(
    ("strategy", "outcomes"),
    [("final", [(3, -1)]), ("future", [(2, 0), (3, -1)]), ("episode", [(1, 0), (2, 0), (3, -1)])],
)
def test_hindsight_goals_for_the_step_from_one_to_two(strategy, outcomes):
    batch = goal_buffer(hindsight(strategy=strategy, ratio=0.8)).sample(6000)
    assert chisquare(np.bincount(batch.relabelled), [1200, 4800]).pvalue > 0.001
    assert (batch.obs["desired_goal"] == batch.next_obs["desired_goal"]).all()
    assert ((batch.obs["desired_goal"] == 9) == ~batch.relabelled).all()
    rows = batch[batch.relabelled & (batch.obs["achieved_goal"] == 1)]
    assert sorted(set(zip(rows.obs["desired_goal"], rows.reward))) == outcomes
    assert strategy == "final" or chisquare(np.unique(rows.obs["desired_goal"], return_counts=True)[1]).pvalue > 0.001


@pytest.mark.parametrize("order", [1, -1])
def test_a_relabelled_return_stops_at_its_new_goal(order):
    batch = goal_buffer(*[hindsight(terminated_fn=reached), jr.NStep(2, 0.5)][::order]).sample(300)
    rows = batch[batch.obs["achieved_goal"] == 0]
    found = set(
        zip(rows.obs["desired_goal"], rows.next_obs["achieved_goal"], rows.reward, rows.discount, rows.terminated)
    )
    assert found == {(1, 1, 0, 0, True), (2, 2, -1, 0, True), (3, 2, -1.5, 0.25, False)}


def test_goals_can_be_fields_with_other_names_and_the_function_runs_once():
    calls = []

    def reward(achieved, desired, info):
        calls.append(len(achieved))
        return (desired - achieved)[:, :1] + info["cost"][:, None]

    view = jr.Hindsight(
        reward, terminated_fn=None, strategy="final", ratio=1, achieved="at", desired="goal", reward_fields="info"
    )
    buffer = jr.ReplayBuffer(2, {"reward": jr.Field((), "int16")}, views=[view], ends=jr.Ends(None, None), seed=0)
    buffer.extend(next_at=[[1, 1], [5, 5]], goal=[[0, 0]] * 2, reward=[0, 0], info={"cost": [100, 200]})
    batch = buffer.sample((4, 8))
    assert (set(batch.reward.ravel().tolist()), batch.goal.unique().tolist(), calls) == ({104, 200}, [5], [32])


@pytest.mark.parametrize(
    ("result", "match"), [(lambda a, d: 0.0, r"must return shape \(4,\)"), (lambda a, d: None, "None")]
)
def test_a_reward_function_must_give_a_reward_for_each_goal(result, match):
    with pytest.raises((ValueError, TypeError), match=match):
        goal_buffer(jr.Hindsight(result, terminated_fn=None, ratio=1)).sample(4)


@pytest.mark.parametrize(
    ("views", "match"),
    [
        ([jr.Sequence(3, edges="pad", burn_in=1)], "longer than a ring"),
        ([jr.NStep(1, 1), jr.NStep(2, 1)], "one of each"),
        ([jr.NStep], "must be a list"),
        ([jr.Sequence(1, edges="pad", first_only=["state"])], "first_only names 'state'"),
        ([jr.Sequence(1, edges="pad", first_only=["next_obs"]), jr.NStep(1, 1)], "NStep rewrites"),
        ([hindsight(achieved="place")], "Hindsight needs"),
        ([hindsight(reward_fields=["info"])], "reward_fields names 'info'"),
    ],
)
def test_views_that_have_no_meaning_are_refused(views, match):
    buffer = goal_buffer(jr.NStep(2, 0.5))
    with refused(buffer, (ValueError, TypeError), match):
        buffer.views = views
    assert buffer.views == (jr.NStep(2, 0.5),)


def test_a_field_cannot_take_a_name_that_a_view_sets():
    with pytest.raises(ValueError, match="batch.mask"):
        jr.ReplayBuffer(4, {"mask": jr.Field()}, views=[jr.Sequence(2, edges="pad")])
    with pytest.raises(ValueError, match="'is_first' to be one real number"):
        jr.ReplayBuffer(4, views=[jr.Sequence(2, edges="cross")], ends=jr.Ends(None, None)).add(is_first=[0, 1])


def test_a_stored_is_first_is_joined_with_the_views():
    buffer = jr.ReplayBuffer(4, views=[jr.Sequence(4, edges="cross")], ends=jr.Ends("done", None), output="numpy")
    buffer.extend(is_first=[0.0, 1.0, 0.0, 0.0], done=[False, False, True, False])
    assert buffer.sample(1).is_first.tolist() == [[True, True, False, True]]


def overwriting(times, sampler):
    """A buffer of 16 whose reward function adds 8 steps in the middle of a sample, as a writer might."""
    counter, calls = itertools.count(), itertools.count()

    def add(count):
        x = np.array([next(counter) for _ in range(count)])
        buffer.extend(next_achieved_goal=x, desired_goal=x, x=x, reward=x, truncated=x >= 0)

    def reward(achieved, desired):
        if next(calls) < times:
            add(8 if times < MAX_REDRAWS else 16)
        return achieved

    view = jr.Hindsight(reward, terminated_fn=None, ratio=1)
    buffer = jr.ReplayBuffer(16, sampler=sampler, views=[view], ends=jr.Ends(None), output="numpy", seed=0)
    add(16)
    return buffer


@pytest.mark.parametrize("sampler", SAMPLERS, ids=str)
def test_rows_overwritten_during_a_sample_are_drawn_again(sampler):
    batch = overwriting(1, sampler).sample((2, 12))
    assert batch.x.min() >= 8
    assert batch.x.tolist() == batch.ids.tolist() == batch.reward.tolist() == batch.desired_goal.tolist()
    assert batch.weights.max(1).tolist() == [1, 1]
    assert not sampler.distinct or [len(set(row)) for row in batch.x] == [12, 12]


def test_redraws_have_a_bound():
    with pytest.raises(RuntimeError, match="64 times"):
        overwriting(10**6, jr.Uniform()).sample(4)


def test_the_table_of_episodes():
    buffer = jr.ReplayBuffer(12, num_envs=3, output="numpy")
    assert len(buffer.episodes()) == 0
    buffer.extend(reward=[1, 2, 4, 8, 16], terminated=[0, 0, 1, 0, 0], truncated=[0, 0, 1, 0, 0], envs=0)
    buffer.extend(reward=[3, 5], terminated=[0, 0], truncated=[1, 0], envs=2)
    buffer.end_episode([1, 2])
    assert buffer.episodes()[["env", "length", "return", "end", "whole"]].tolist() == [
        (0, 2, 6, "terminated", False),
        (0, 2, 24, "open", True),
        (2, 1, 3, "truncated", True),
        (2, 1, 5, "cut", True),
    ]
    assert (buffer.episode(1).reward.tolist(), buffer.episode(-1).reward.tolist()) == ([8, 16], [5])
    with pytest.raises(IndexError, match="holds 4"):
        buffer.episode(4)


@pytest.mark.parametrize("wrap", [np.array, torch.tensor])
def test_sequence_priority_mixes_max_and_mean_of_real_steps(wrap):
    errors, mask = wrap([[1, -3, math.nan], [9.0, 9, 9]]), [[True, True, False], [False] * 3]
    for given in (mask, wrap(mask)):
        assert jr.sequence_priority(errors, given, eta=0.5).tolist() == [2.5, 0]
    assert jr.sequence_priority(errors[:1, :2]).tolist() == pytest.approx([2.9])
    assert type(jr.sequence_priority(errors)) is type(errors)
    with pytest.raises(ValueError, match="mask has shape"):
        jr.sequence_priority(errors, mask[0])


@pytest.mark.parametrize("errors", [torch.full((80,), 1000.0).half(), np.full(80, 1000, "float16")])
def test_sequence_priority_does_not_overflow_in_float16(errors):
    assert float(jr.sequence_priority(errors)) == pytest.approx(1000)
