"""Flags for each agent: `Ends(per_agent=True)`."""

import collections
import json
import pickle

import numba
import numpy as np
import pytest

import jitreplay as jr
from jitreplay.kernels.compiler.decorators import IS_CHECKED, IS_COMPILED
from tests.costs import python_functions
from tests.helpers import refused

AGENTS = jr.Ends(per_agent=True)
# Agent 0 terminates at step 1, and agent 1 at step 3. The next episode is truncated at once, and the last is open.
STEPS = {
    "obs": np.arange(6.0),
    "next_obs": np.arange(6.0) + 1,
    "reward": np.array([[1, 2], [10, 20], [0, 200], [0, 2000], [5, 6], [7, 8]]),
    "terminated": np.array([[0, 0], [1, 0], [1, 0], [1, 1], [0, 0], [0, 0]], bool),
    "truncated": np.array([[0, 0], [0, 0], [0, 0], [0, 0], [0, 1], [0, 0]], bool),
}
RETURNS = [[6, 62], [10, 620], [0, 1200], [0, 2000], [5, 6], [7, 8]]
DISCOUNTS = [[0, 0.125], [0, 0], [0, 0], [0, 0], [0.5, 0.5], [0.5, 0.5]]
THREE = jr.NStep(3, gamma=0.5)


def filled(changes=(), **options):
    buffer = jr.ReplayBuffer(16, **{"ends": AGENTS, "views": [THREE], "output": "numpy", "seed": 0} | options)
    buffer.extend({name: value for name, value in (STEPS | dict(changes)).items() if value is not None})
    return buffer


def rows(buffer):
    return buffer.get(buffer.ids(), views=True)


def step(number):
    return {name: column[number] for name, column in STEPS.items()}


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int64, np.float16, np.float32])
def test_each_agents_return_stops_at_its_own_termination(dtype):
    flags = {name: np.where(STEPS[name], 1, -0.0).astype(dtype) for name in ("terminated", "truncated")}
    buffer = filled(flags, fields={name: jr.Field(2, dtype) for name in flags})
    batch = rows(buffer)
    assert (batch.reward.tolist(), batch.discount.tolist()) == (RETURNS, DISCOUNTS)
    assert batch.next_obs.tolist() == [3, 4, 4, 4, 5, 6]
    episodes = buffer.episodes()
    assert episodes[["length", "end"]].tolist() == [(4, "terminated"), (1, "truncated"), (1, "open")]
    assert episodes["return"].tolist() == [[11, 2222], [5, 6], [7, 8]]


def test_rewards_may_have_more_axes_and_come_in_a_dict():
    batch = rows(filled({"reward": {"task": STEPS["reward"], "parts": STEPS["reward"][..., None] * [1, 2, 4]}}))
    assert (batch.reward["task"].tolist(), batch.discount.tolist()) == (RETURNS, DISCOUNTS)
    assert (batch.reward["parts"] == np.array(RETURNS)[..., None] * [1, 2, 4]).all()


def test_a_stored_discount_is_shared_or_each_agents_own():
    shared, own = rows(filled({"discount": np.full(6, 0.5)})), rows(filled({"discount": [[1, 0.5]] * 6}))
    assert (shared.reward[0].tolist(), shared.discount[0].tolist()) == ([3.5, 19.5], [0, 1 / 64])
    assert (own.reward[0].tolist(), own.discount[4].tolist()) == ([6, 19.5], [0.5, 0.25])
    with pytest.raises(ValueError, match="one for each of the 2 agents"):
        filled({"discount": np.ones((6, 3))})


def test_either_flag_may_be_missing():
    batch = rows(filled({"terminated": None}, ends=jr.Ends(None, per_agent=True)))
    assert batch.discount[:, 0].tolist() == [0.125, 0.125, 0.125, 0.25, 0.5, 0.5]
    batch = rows(filled({"truncated": None}, ends=jr.Ends(truncated=None, per_agent=True)))
    assert batch.reward[3:5].tolist() == [[0, 2000], [8.5, 10]]
    with pytest.raises(ValueError, match="at least one"):
        jr.Ends(None, None, per_agent=True)


def test_one_agent_keeps_its_axis_and_gets_no_warning():
    batch = rows(filled({name: STEPS[name][:, 1:] for name in ("reward", "terminated", "truncated")}))
    assert batch.discount.tolist() == [row[1:] for row in DISCOUNTS]


def test_a_window_gives_each_position_its_returns_and_pads_with_zeros():
    batch = filled(views=[THREE, jr.Sequence(3, edges="pad")]).get([2], views=True)
    assert batch.reward.tolist() == [[*RETURNS[2:4], [0, 0]]]
    assert batch.discount.shape == (1, 3, 2)
    assert not batch.discount.any()


def test_offsets_follow_the_last_step_that_the_agents_share():
    batch = filled(views=[THREE, jr.Offsets({"next_obs": [-1, 0, 2]}, edges="repeat")]).get([0], views=True)
    assert (batch.next_obs.tolist(), batch.reward.tolist()) == ([[2, 3, 4]], RETURNS[:1])


def test_hindsight_relabels_each_agents_reward_but_not_its_flag():
    goals = {"desired_goal": np.full((6, 1), 9.0), "next_achieved_goal": STEPS["next_obs"][:, None]}

    def reward_fn(achieved, desired):
        return (achieved - desired) * [1, 2]

    view = jr.Hindsight(reward_fn, terminated_fn=None, strategy="final", ratio=1)
    assert rows(filled(goals, views=[THREE, view])).reward[0].tolist() == [-4, -8.5]
    with pytest.raises(ValueError, match="pass terminated_fn=None"):
        filled(goals, views=[jr.Hindsight(reward_fn, terminated_fn=np.equal)])


def test_a_reservoir_serves_one_step_returns():
    batch = filled(keep=jr.Reservoir(), views=[jr.NStep(1, gamma=0.5)]).sample(32)
    assert (batch.discount == 0.5 * ~STEPS["terminated"][batch.obs.astype(int)]).all()


def test_envs_keep_their_own_returns_as_the_rings_wrap():
    buffer = jr.ReplayBuffer(14, num_envs=2, ends=AGENTS, views=[THREE], output="numpy")
    for number in [0, 3, *range(6)]:
        buffer.add({name: np.stack([value, value]) for name, value in step(number).items()})
    assert rows(buffer).reward.tolist() == [[0, 2000], *RETURNS] * 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"truncated": False}, r"'truncated' must be real numbers of shape \(agents,\)"),
        ({"terminated": {"a": False, "b": False}}, "Stack the agents' flags"),
        ({"terminated": np.zeros(0, bool)}, "shape"),
        ({"truncated": [False] * 3}, "flags for 2 agents, but field 'truncated' has 3"),
        ({"reward": [1, 2, 3]}, "'reward' needs a first axis of 2"),
        ({"reward": 1}, "'reward' needs a first axis of 2"),
        ({"reward": {"a": 1, "b": 2}}, "'reward.a' needs a first axis of 2"),
    ],
)
def test_flags_and_rewards_must_agree_on_the_agents(changes, message):
    buffer = jr.ReplayBuffer(4, ends=AGENTS, output="numpy")
    with pytest.raises(ValueError, match=message):
        buffer.add(step(0) | changes)
    buffer.add(step(0))
    assert len(buffer) == 1


def test_a_view_points_to_per_agent():
    with pytest.raises(ValueError, match=r"Ends\(per_agent=True\)"):
        filled(ends=jr.Ends())


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_nan_is_refused_in_any_agents_flag(dtype):
    buffer = filled(fields={"terminated": jr.Field(2, dtype)}, views=[])
    flags = STEPS["terminated"].astype(dtype)
    flags[5, 1] = np.nan
    with refused(buffer, ValueError, "not NaN"):
        buffer.add(step(5) | {"terminated": flags[5]})
    with refused(buffer, ValueError, "not NaN"):
        buffer.extend(STEPS | {"terminated": flags})


@pytest.mark.skipif(IS_CHECKED or not IS_COMPILED, reason="Python stands around each kernel, or is it")
def test_add_and_sample_enter_one_function():
    buffer, values = filled(), step(0)
    buffer.sample(8)
    assert len(python_functions(lambda: buffer.add(values))) == 1
    assert len(python_functions(lambda: buffer.sample(8))) == 1


def test_plain_ends_show_and_pickle_as_they_always_did():
    assert repr(jr.Ends()) == "Ends(terminated='terminated', truncated='truncated')"
    assert b"per_agent" not in pickle.dumps(jr.Ends())
    assert pickle.loads(pickle.dumps(jr.Ends())) == jr.Ends() != AGENTS == pickle.loads(pickle.dumps(AGENTS))
    assert repr(jr.Ends("done", None, per_agent=True)) == "Ends(terminated='done', truncated=None, per_agent=True)"
    with pytest.raises(TypeError, match="per_agent"):
        jr.Ends(per_agent="yes")


def test_only_a_buffer_with_agents_is_saved_as_format_2(tmp_path):
    filled().save(tmp_path / "agents")
    filled(ends=jr.Ends(), views=[]).save(tmp_path / "plain")
    agents, plain = ((tmp_path / name / "manifest.json").read_text() for name in ("agents", "plain"))
    assert (json.loads(agents)["format"], json.loads(plain)["format"]) == (2, 1)
    assert "per_agent" not in plain
    loaded = jr.load(tmp_path / "agents")
    assert loaded.ends == AGENTS
    assert rows(loaded).discount.tolist() == DISCOUNTS
    with pytest.raises(ValueError, match="can't be changed"):
        jr.load(tmp_path / "agents", ends=jr.Ends())


def test_an_audit_and_a_card_read_the_agents_flags():
    buffer = filled()
    assert not jr.audit(buffer).findings
    assert "1 terminated, 1 truncated, 1 open" in buffer._repr_html_()
    (finding,) = jr.audit(filled({"next_obs": [1.0, 9, 9, 4, 5, 6]})).findings
    assert (finding.kind, finding.ids) == ("mismatch", (2,))  # at step 1 an agent leaves, so its part may differ


Step = collections.namedtuple("Step", list(STEPS))


def test_a_compiled_loop_adds_and_samples_agents():
    @numba.njit
    def play(handle, batch, last):
        handle.add(last)
        handle.sample(batch)

    buffer = filled({name: column[:3] for name, column in STEPS.items()})
    with buffer.compiled() as handle:
        play(handle, batch := handle.new_batch(16), Step(**step(3)))
    assert (batch.discount == np.array(DISCOUNTS)[batch.ids]).all()
    assert buffer.episodes()["end"].tolist() == ["terminated"]


def test_a_rollout_stops_each_agents_advantage_at_its_own_termination():
    rollout = jr.RolloutBuffer(6, None, ends=AGENTS, output="numpy")
    for number in range(6):
        rollout.add(step(number), value=np.full(2, 4.0))
    rollout.finish(lambda next_obs: np.full((len(next_obs), 2), 4.0), gamma=0.5, lam=1)
    (batch,) = rollout.minibatches(6)
    returns = batch.returns[np.argsort(batch.obs)]
    assert returns.tolist() == [[6, 312], [10, 620], [0, 1200], [0, 2000], [7, 8], [9, 10]]


def test_datasets_refuse_agents():
    with pytest.raises(ValueError, match="one flag a step"):
        jr.datasets.from_arrays(STEPS, ends=AGENTS)
    with pytest.raises(ValueError, match="one flag a step"):
        jr.datasets.to_minari(filled(), "agents/test-v0")
