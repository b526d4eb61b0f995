"""`newest`, `get` with fields or views, and an `assign` of one value."""

import numpy as np
import pytest

import jitreplay as jr
from tests.actors import Actor, new_buffer, write
from tests.helpers import counting, held, refused


def episodes(**options):
    """Ten steps, in episodes of four, whose reward and `obs["x"]` are their number."""
    buffer, t = jr.ReplayBuffer(16, **{"output": "numpy", "seed": 0} | options), np.arange(10)
    flags = {"terminated": t % 4 == 3, "truncated": t < 0}
    buffer.extend(obs={"x": t, "pair": np.stack([t, -t], 1)}, reward=t, next_x=t + 1, **flags)
    return buffer


def test_newest_gives_the_last_steps_oldest_first():
    buffer = counting(7, capacity=5)
    assert buffer.get(buffer.newest()).x.tolist() == [6]
    assert buffer.get(buffer.reader().newest(5)).x.tolist() == [2, 3, 4, 5, 6]
    assert (buffer.newest(0).shape, buffer.newest(0).dtype) == ((0,), np.int64)
    with pytest.raises(ValueError, match="asked for 6 steps, but the buffer holds 5"):
        buffer.newest(6)
    buffer.clear()
    with pytest.raises(ValueError, match="holds 0"):
        buffer.newest()


def test_newest_needs_an_env_only_among_several():
    one, two = new_buffer(jr.Heap(), num_envs=1), new_buffer(jr.Heap())
    write(one, [1], [2])
    write(two, [1, 10], [2, 20])
    write(two, 30, envs=1)
    assert one.get(one.newest()).x.tolist() == [2]
    assert [two.get(two.newest(2, env)).x.tolist() for env in (0, 1)] == [[1, 2], [20, 30]]
    for arguments, message in [((1,), "env=0"), ((3, 0), "env 0 holds 2"), ((1, 2), "env must"), ((-1, 0), "k must")]:
        with pytest.raises(ValueError, match=message):
            two.newest(*arguments)


@pytest.mark.parametrize("sampler", [jr.Uniform(), jr.Ranked()])
def test_get_gives_only_the_fields_named(sampler):
    buffer = episodes(sampler=sampler)
    batches = [buffer.get([i, 9], ["reward", "obs"]) for i in range(8)]
    assert [list(batch) for batch in batches] == [["reward", "obs"]] * 8
    assert [batch.obs["pair"].tolist() for batch in batches] == [[[i, -i], [9, -9]] for i in range(8)]
    assert dict(buffer.get(3, "next_x")) == {"next_x": 4}
    assert buffer.get([], "reward").reward.shape == (0,)
    assert (list(none := buffer.get([1], [])), none.ids.tolist()) == ([], [1])
    assert len(buffer.get([1, 9])) == 5


def test_get_refuses_unknown_fields_and_stale_ids():
    buffer = episodes(views=[jr.NStep(2, 0.5)])
    with pytest.raises(ValueError, match=r"no field 'discount': the names are \['obs', 'reward'"):
        buffer.get([0], "discount")
    with pytest.raises(TypeError, match="list of field names"):
        buffer.get([0], [("obs", "x")])
    with pytest.raises(TypeError, match="views must be True or False"):
        buffer.get([0], views=[jr.NStep(2, 0.5)])
    buffer.get([0], "reward")
    buffer.clear()
    for views in (False, True):
        with pytest.raises(ValueError, match="has left"):
            buffer.get([0], "reward", views)


@pytest.mark.parametrize("transfer", ["auto", "copy", "mirror", "direct"])
def test_get_with_views_shows_the_rows_of_a_sample(transfer):
    views = [jr.Sequence(2, edges="pad", burn_in=1), jr.NStep(2, 0.5)]
    buffer = episodes(views=views, output="torch", transfer=transfer)
    drawn = buffer.sample((2, 3))
    for _ in range(2):
        np.testing.assert_equal(dict(buffer.get(drawn.ids, views=True).numpy()), dict(drawn.numpy()))
        assert buffer.get([2], "reward").reward.tolist() == [2]
        some = buffer.get(4, ["mask", "reward"], views=True)
        assert {name: value.tolist() for name, value in some.items()} == {"mask": [0, 1, 1], "reward": [0, 6.5, 8]}
    for shape in [(0,), (2, 0), (1, 2, 1)]:
        assert buffer.get(np.ones(shape, int), views=True).obs["pair"].shape == (*shape, 3, 2)


def test_get_follows_a_change_of_views_and_refuses_what_they_cannot_serve():
    buffer = episodes()
    for views, reward in [([], 1), ([jr.NStep(2, 0.5)], 2), ([jr.NStep(3, 1.0)], 6)]:
        buffer.views = views
        assert buffer.get([1], "reward", views=True).reward.tolist() == [reward]
    buffer.views = [jr.Sequence(3, edges="skip")]
    assert buffer.get([1], views=True).reward.tolist() == [[1, 2, 3]]
    for step in (2, 9):
        with pytest.raises(ValueError, match=f"id {step} can't be served under Sequence"):
            buffer.get([1, step], views=True)


def test_get_relabels_but_counts_nothing_and_leaves_the_random_stream():
    def make():
        goals = jr.Hindsight(lambda achieved, desired: achieved == desired, terminated_fn=None, ratio=1)
        buffer, t = jr.ReplayBuffer(8, views=[goals], output="numpy", seed=0, track_coverage=True), np.arange(8)
        buffer.extend(next_achieved_goal=t, desired_goal=0 * t - 1, reward=0 * t, terminated=t == 7, truncated=t < 0)
        return buffer

    buffer, twin = make(), make()
    assert dict(buffer.get(7, "reward", views=True)) == {"reward": 1}
    assert (buffer.get(np.arange(8), views=True).desired_goal >= np.arange(8)).all()
    assert buffer.get([], views=True).relabelled.shape == (0,)
    assert buffer.stats() == twin.stats()
    np.testing.assert_equal(dict(buffer.sample(16)), dict(twin.sample(16)))


def add_wide_steps(writer, start, stop):
    for t in range(start, stop):
        writer.add(x=np.full(4096, t), terminated=False, truncated=False)


@pytest.mark.slow
def test_get_with_views_shows_no_torn_step_beside_another_process(tmp_path):
    fields = {"x": jr.Field(4096, "int64"), "terminated": jr.Field((), bool), "truncated": jr.Field((), bool)}
    views = [jr.Sequence(1, edges="cross", burn_in=47)]
    buffer = new_buffer(jr.Shared(tmp_path), 48, num_envs=None, fields=fields, views=views)
    with buffer, Actor(buffer.writer()) as actor:
        actor(add_wide_steps, 0, 1)
        actor.begin(add_wide_steps, 1, 10_000)
        seen = 0
        while not (seen and actor.is_done()):
            try:
                batch = buffer.get(buffer.newest(), views=True)
            except (ValueError, RuntimeError) as error:
                assert "has left" in str(error) or "overwrote" in str(error)  # noqa: PT017
            else:
                assert (batch.x == batch.step_ids.clip(0)[..., None]).all()
                seen += 1
        actor.result()


def test_one_value_is_assigned_to_every_id():
    buffer = episodes()
    for _ in range(2):
        buffer.assign([[1, -1], [2, 1]], reward=0.5, obs={"pair": [7, 8], "x": [[10, 0], [20, 30]]})
    batch = buffer.get([0, 1, 2])
    assert (batch.reward.tolist(), batch.obs["x"].tolist()) == ([0, 0.5, 0.5], [0, 30, 20])
    assert batch.obs["pair"].tolist() == [[0, 0], [7, 8], [7, 8]]
    buffer.assign([4, 5], obs={"pair": [1, 2]})
    buffer.assign([], reward=9)
    assert buffer.get([4, 5]).obs["pair"].tolist() == [[1, 2], [1, 2]]


def test_one_value_skips_stale_ids_and_is_checked_like_any_other():
    buffer = counting(5, capacity=3)
    buffer.assign([0, 3], x=9)
    assert held(buffer) == [2, 9, 4]
    with refused(buffer, ValueError, "can't hold 0.5"):
        buffer.assign([2, 3], x=0.5)
    with refused(buffer, ValueError, r"needs shape \(2,\) with a value for each id, or \(\) with one for all"):
        buffer.assign([2, 3], x=[1])
