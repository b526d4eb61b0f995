"""Each field at its own steps around the drawn one."""

import pickle

import numpy as np
import pytest

import jitreplay as jr
from tests.helpers import SAMPLERS


def episodes(lengths, view, capacity=100, other_views=(), **options):
    """`x` counts the steps from 1. The last episode is open."""
    buffer = jr.ReplayBuffer(capacity, views=[view, *other_views], output="numpy", seed=0, **options)
    x = np.arange(1, sum(lengths) + 1)
    ends = np.isin(x, np.cumsum(lengths[:-1]))
    buffer.extend(x=x, next_x=x + 100, other=x, reward=np.ones(len(x)), terminated=ends, truncated=ends & False)
    return buffer


def servable(buffer):
    ids = buffer.ids()
    return ids[buffer.masses(ids) > 0].tolist()


@pytest.mark.parametrize(
    ("edges", "expected"),
    [("repeat", [[1, 1, 3], [1, 2, 3], [2, 3, 3]]), ("zero", [[0, 1, 3], [1, 2, 0], [2, 3, 0]])],
)
def test_outside_the_episode_a_step_is_repeated_or_zero(edges, expected):
    buffer = episodes([3, 2], jr.Offsets({"x": [-1, 0, 2]}, edges=edges))
    batch = buffer.get(servable(buffer), views=True)
    assert (batch.x.tolist(), batch.other.tolist()) == (expected, [1, 2, 3])
    assert batch.valid["x"].tolist() == [[False, True, True], [True, True, False], [True, True, False]]


def test_a_step_of_an_open_episode_waits_and_the_last_ones_are_dropped():
    buffer = episodes([4, 5], jr.Offsets({"x": [3]}, edges="repeat", drop_last=1))
    assert servable(buffer) == [0, 1, 2, 4, 5]
    buffer.end_episode()
    assert servable(buffer) == [0, 1, 2, 4, 5, 6, 7]
    assert (buffer.stats()["servable"], buffer.stats()["unservable_steps"]) == (7, 2)


@pytest.mark.parametrize("is_gated", [False, True])
@pytest.mark.parametrize("sampler", [*SAMPLERS, jr.Uniform(over="episodes")], ids=str)
def test_skip_stops_serving_a_step_once_those_before_it_have_left(sampler, is_gated):
    view = jr.Offsets({"x": [-2, 1]}, edges="skip")
    buffer = episodes([6], view, 6, sampler=sampler, expire=jr.Expire(uses=999) if is_gated else None)
    for x in range(7, 16):
        assert servable(buffer) == [x - 5, x - 4, x - 3]
        batch = buffer.sample(3)
        assert batch.valid["x"].all()
        assert batch.x.tolist() == [[id_ - 1, id_ + 2] for id_ in batch.ids]
        buffer.add(x=x, next_x=0, other=0, reward=0, terminated=False, truncated=False)


@pytest.mark.parametrize("width", [1, 100])
def test_skip_draws_again_when_a_writer_ends_an_episode_over_the_steps_before(width):
    writes = [np.arange(8, 11)]

    class WritesMeanwhile(jr.CustomSampler):
        def masses(self, steps, ids):
            return np.ones(len(ids))

        def draw(self, steps, n, rng):
            ids = steps.at(np.arange(n) % len(steps))
            if writes:
                buffer.extend(x=np.tile(writes.pop()[:, None], width), done=[False, False, True])
            return ids

    views = [jr.Offsets({"x": [-4]}, edges="skip")]
    buffer = jr.ReplayBuffer(8, sampler=WritesMeanwhile(), views=views, ends=jr.Ends("done", None), output="numpy")
    buffer.extend(x=np.tile(np.arange(8)[:, None], width), done=np.zeros(8, bool))
    batch = buffer.sample(8)
    assert batch.valid["x"].all()
    assert batch.x[:, 0, 0].tolist() == (batch.ids - 4).tolist()


def test_under_nstep_the_next_observations_follow_the_returns_end():
    view = jr.Offsets({"x": [-1, 0], "next_x": [-1, 0, 1]}, edges="repeat")
    buffer = episodes([5, 4], view, other_views=[jr.NStep(3, 0.5)])
    assert servable(buffer) == [0, 1, 2, 3, 4, 5]
    batch = buffer.get([1, 3], views=True)
    assert (batch.x.tolist(), batch.next_x.tolist()) == ([[1, 2], [3, 4]], [[103, 104, 105], [104, 105, 105]])
    assert batch.reward.tolist() == [1.75, 1.5]
    buffer.views = [view, jr.NStep(2, 0.5)]
    assert servable(buffer) == [0, 1, 2, 3, 4, 5, 6]


def test_a_step_that_may_be_skipped_for_what_lies_before_its_returns_end_waits_for_that_end():
    buffer = episodes([5], jr.Offsets({"next_x": [-3, -1]}, edges="skip"), other_views=[jr.NStep(3, 0.5)])
    assert servable(buffer) == [1, 2]
    buffer.end_episode()
    assert servable(buffer) == [1, 2, 3, 4]


def with_goals(fields, terminated_fn=None):
    hindsight = jr.Hindsight(np.subtract, terminated_fn=terminated_fn, strategy="final", ratio=1)
    views = [hindsight, jr.NStep(2, 1), jr.Offsets(fields, edges="repeat")]
    buffer, x = jr.ReplayBuffer(9, views=views, ends=jr.Ends("done", None)), np.arange(4.0)
    obs, next_obs = ({"image": 10 * at, "achieved_goal": at, "desired_goal": 0 * at} for at in (x, x + 1))
    buffer.extend(obs=obs, next_obs=next_obs, reward=0 * x, done=x == 3)
    return buffer


def test_beside_hindsight_the_other_entries_of_an_observation_have_a_history():
    batch = with_goals({("obs", "image"): [-1, 0], ("next_obs", "image"): [-1, 0]}).get([0, 2], views=True)
    assert (batch.obs["image"].tolist(), batch.next_obs["image"].tolist()) == ([[0, 0], [10, 20]], [[10, 20], [30, 40]])
    assert (batch.next_obs["desired_goal"].tolist(), batch.reward.tolist()) == ([4, 4], [-5, -1])
    with pytest.raises(ValueError, match="works out field 'obs.desired_goal'.*other entries by their paths"):
        with_goals({"obs": [0]})
    with pytest.raises(ValueError, match="'next_obs.image' is read where a return ends"):
        with_goals({("next_obs", "image"): [0]}, np.equal)


def test_valid_is_nested_as_the_named_fields_are():
    view = jr.Offsets({"obs": [-1, 0], ("info", "goal"): [0]}, edges="zero")
    fields = {"obs": {"image": jr.Frames(1, compress=True), "words": jr.Text(max_length=5)}}
    buffer = jr.ReplayBuffer(9, fields, num_envs=2, views=view, ends=jr.Ends(None, None))
    for t in (1, 2):
        obs = {"image": np.full((2, 4, 4), t, np.uint8), "words": [f"a{t}", f"b{t}"]}
        buffer.add(obs=obs, info={"goal": [t, t], "cost": [t, t]})
    batch = pickle.loads(pickle.dumps(buffer)).get([1, 2], views=True)
    assert batch.obs["image"][..., 0, 0].tolist() == [[0, 1], [1, 2]]
    assert batch.obs["words"] == [["", "b1"], ["a1", "a2"]]
    assert (batch.info["goal"].shape, batch.info["cost"].shape) == ((2, 1), (2,))
    assert jr.utils.nests.map_leaves(lambda valid: valid.tolist(), batch.valid) == {
        "obs": {name: [[False, True], [True, True]] for name in ("image", "words")},
        "info": {"goal": [[True], [True]]},
    }


def test_a_checkpoint_holds_the_view(tmp_path):
    view = jr.Offsets({"x": range(-1, 15), ("other",): np.array([0])}, edges="repeat", drop_last=7)
    buffer = episodes([20, 30], view)
    buffer.save(tmp_path)
    loaded = jr.load(tmp_path)
    assert repr(loaded.views) == "(Offsets({'x': range(-1, 15), 'other': [0]}, edges='repeat', drop_last=7),)"
    assert loaded.sample(9).x.tolist() == buffer.sample(9).x.tolist()


@pytest.mark.parametrize(
    ("fields", "others", "words"),
    [
        ({}, [], "at least one field"),
        (["x"], [], "must be a dict of offsets"),
        ({"x": []}, [], "list of 1 to"),
        ({"x": 3}, [], "list of 1 to"),
        ({"x": [0.5]}, [], "must be integers"),
        ({"x": [0], ("x", 0): [0]}, [], "twice"),
        ({"y": [0]}, [], "names field 'y', but the fields are"),
        ({"x.y": [0]}, [], r"A path is a tuple, such as \('x', 'y'\)"),
        ({"x": [-50, 50]}, [], "needs 101 steps"),
        ({"x": [0]}, [jr.Sequence(2, edges="pad")], "both make windows"),
        ({"reward": [0]}, [jr.NStep(2, 0.9)], "NStep works out field 'reward'"),
    ],
)
def test_bad_offsets_are_refused(fields, others, words):
    with pytest.raises((TypeError, ValueError), match=words):
        episodes([3], jr.Offsets(fields, edges="skip"), other_views=others)
