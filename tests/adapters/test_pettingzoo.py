import copy
import pickle

import numpy as np
import pytest
from gymnasium import spaces
from pettingzoo import ParallelEnv
from pettingzoo.test import parallel_api_test
from pettingzoo.test.example_envs import generated_agents_parallel_v0
from pettingzoo.utils.conversions import aec_to_parallel_wrapper, parallel_to_aec

import jitreplay as jr
from tests.helpers import run_python

BOX = spaces.Box(0, 100, (1,))


class Relay(ParallelEnv):
    """Each agent is there from one time until another, sees 10 * its number + the time, and earns that too."""

    metadata = {"name": "relay", "render_modes": [], "is_parallelizable": True}  # noqa: RUF012
    render_mode = None

    def __init__(self, stays, limits=(), sees=None, does=None):
        self.stays, self.limits, self.possible_agents = stays, dict(limits), list(stays)
        self.sees = sees or dict.fromkeys(stays, BOX)
        self.does = does or dict.fromkeys(stays, spaces.Discrete(9))

    def observation_space(self, agent):
        return self.sees[agent]

    def action_space(self, agent):
        return self.does[agent]

    def number(self, agent):
        return 10 * (list(self.stays).index(agent) + 1) + self.time

    def look(self, agent, space=None):
        space = self.sees[agent] if space is None else space
        if isinstance(space, spaces.Dict):
            return {key: self.look(agent, space[key]) for key in reversed(list(space))}
        return np.full(space.shape, self.number(agent), space.dtype)

    def reset(self, seed=None, options=None):
        self.time, self.agents = 0, [agent for agent in reversed(self.stays) if self.stays[agent][0] == 0]
        return {agent: self.look(agent) for agent in self.agents}, {agent: {} for agent in self.agents}

    def step(self, actions):
        self.time += 1
        shown = self.agents + [agent for agent, (start, _) in self.stays.items() if start == self.time]
        terminated = {agent: self.stays[agent][1] == self.time for agent in shown}
        truncated = {agent: self.limits.get(agent) == self.time for agent in shown}
        self.agents = [agent for agent in shown if not (terminated[agent] or truncated[agent])]
        obs, rewards = {agent: self.look(agent) for agent in shown}, {agent: self.number(agent) for agent in shown}
        return obs, rewards, terminated, truncated, {agent: {} for agent in shown}


def recording(env, transform=None, **options):
    buffer = jr.ReplayBuffer.from_env(env, 64, output="numpy", **options)
    return jr.record(env, buffer, transform), buffer


def play(env, transform=None, **options):
    env, buffer = recording(env, transform, **options)
    env.reset()
    while env.agents:
        env.step(dict.fromkeys(env.agents, 7))
    return buffer, buffer.get(buffer.ids())


def two(**options):
    return Relay({"b": (0, 1), "a": (0, 3)}, **options)


@pytest.mark.parametrize("by_turns", [False, True])
def test_an_agent_that_has_left_stores_zeros_and_counts_as_terminated(by_turns):
    env = aec_to_parallel_wrapper(parallel_to_aec(two())) if by_turns else two()
    buffer, steps = play(env, views=[jr.NStep(2, gamma=0.5)])
    assert buffer.ends == jr.Ends(per_agent=True)
    assert steps.obs[..., 0].tolist() == [[10, 20], [0, 21], [0, 22]]
    assert steps.next_obs[..., 0].tolist() == steps.reward.tolist() == [[11, 21], [0, 22], [0, 23]]
    assert steps.action.tolist() == [[7, 7], [0, 7], [0, 7]]
    assert steps.terminated.tolist() == [[1, 0], [1, 0], [1, 1]]
    assert buffer.episodes()[["length", "end"]].tolist() == [(3, "terminated")]
    first = buffer.get([0], views=True)
    assert (first.reward.tolist(), first.discount.tolist()) == ([[11, 32]], [[0, 0.25]])
    assert not [finding for finding in jr.audit(buffer).findings if finding.fault]


def test_an_agent_that_joins_late_counts_as_terminated_until_it_acts():
    buffer, steps = play(Relay({"early": (0, 4), "late": (2, 3)}))
    assert steps.obs[:, 1, 0].tolist() == [0, 0, 22, 0]
    assert steps.next_obs[:, 1, 0].tolist() == [0, 22, 23, 0]
    assert steps.action[:, 1].tolist() == [0, 0, 7, 0]
    assert buffer.episodes()["length"].tolist() == [4]
    assert play(Relay({"early": (0, 4), "late": (1, 3)}))[1].terminated[:, 1].tolist() == [1, 0, 1, 1]


def test_one_agents_truncation_ends_the_episode_for_all():
    buffer, steps = play(Relay({"a": (0, 9), "b": (0, 3)}, limits={"a": 2}), views=[jr.NStep(3, gamma=0.5)])
    assert buffer.episodes()[["length", "end"]].tolist() == [(2, "truncated"), (1, "terminated")]
    assert steps.truncated.tolist() == [[0, 0], [1, 0], [0, 0]]
    first = buffer.get([0], views=True)
    assert (first.next_obs.tolist(), first.discount.tolist()) == ([[[12], [22]]], [[0.25, 0.25]])


def test_spaces_that_differ_stay_dicts_by_agent():
    _, steps = play(two(sees={"a": BOX, "b": spaces.Box(0, 99, (2,))}))
    assert (steps.obs["b"].tolist(), steps.obs["a"].tolist()) == ([[10, 10], [0, 0], [0, 0]], [[20], [21], [22]])
    assert steps.action.shape == (3, 2)
    does = {0: spaces.Discrete(8), ("red", 1): spaces.Discrete(9)}
    _, steps = play(Relay({0: (0, 1), ("red", 1): (0, 2)}, does=does))
    assert {key: value.tolist() for key, value in steps.action.items()} == {0: [7, 0], "('red', 1)": [7, 7]}


def test_a_dict_space_is_stacked_entry_by_entry():
    space = spaces.Dict(place=BOX, view=spaces.Box(0, 99, (2, 2), np.uint8))
    _, steps = play(two(sees=dict.fromkeys("ab", space)), fields={"obs": {"place": jr.Field((2, 1), "float64")}})
    assert steps.obs["view"][:, :, 0, 0].tolist() == [[10, 20], [0, 21], [0, 22]]
    assert (steps.obs["view"].dtype, steps.next_obs["place"].dtype) == (np.uint8, np.float64)


def test_extras_by_agent_are_stacked_and_a_transform_sees_the_whole_step():
    env, buffer = recording(two(), lambda step: step | {"reward": -step["reward"], "seen": len(step.info)})
    env.reset()
    for _ in range(2):
        env.step(dict.fromkeys("ab", 1), log_prob=dict.fromkeys(env.agents, -0.5), state={"time": 3})
    steps = buffer.get(buffer.ids())
    assert (steps.log_prob.tolist(), steps.action.tolist()) == ([[-0.5, -0.5], [0, -0.5]], [[1, 1], [0, 1]])
    assert (steps.reward[0].tolist(), steps.seen.tolist(), steps.state["time"].tolist()) == ([-11, -21], [2, 1], [3, 3])


@pytest.mark.parametrize(("value", "message"), [("high", "must hold numbers"), ([1, 2], r"shapes \[\(\)\] and")])
def test_extras_that_cannot_be_stacked_are_refused_before_the_env_moves(value, message):
    env, _ = recording(two())
    env.reset()
    with pytest.raises((TypeError, ValueError), match=message):
        env.step({"a": 1, "b": 1}, value={"a": 0, "b": value})
    assert env.time == 0


def test_flags_take_the_buffers_names_and_one_that_is_not_stored_cuts():
    buffer, steps = play(two(limits={"a": 2}), ends=jr.Ends("done", None))
    assert steps.done.tolist() == [[1, 0], [1, 0]]
    assert buffer.episodes()["end"].tolist() == ["cut"]


@pytest.mark.parametrize(
    ("actions", "error", "message"),
    [
        ({"a": 1}, ValueError, "agent 'b' is in the env, so it needs an action"),
        ([1, 1], TypeError, "a dict by agent"),
        ({"a": [1, 2], "b": 1}, ValueError, r"of agent 'a' has shape \(2,\)"),
    ],
)
def test_bad_actions_are_refused_before_the_env_moves(actions, error, message):
    env, buffer = recording(two())
    with pytest.raises(RuntimeError, match="reset"):
        env.step(actions)
    env.reset()
    with pytest.raises(error, match=message):
        env.step(actions)
    assert (env.time, len(buffer)) == (0, 0)


def test_a_reset_a_refused_step_and_an_interrupt_each_cut_the_episode(monkeypatch):
    env, buffer = recording(inner := Relay({"a": (0, 9)}))

    def interrupted(actions):
        Relay.step(inner, actions)
        raise KeyboardInterrupt

    for _ in range(2):
        env.reset()
        env.step({"a": 1})
    with pytest.raises(ValueError, match="action"):
        env.step({"a": 0.5})
    env.step({"a": 1})
    monkeypatch.setattr(inner, "step", interrupted)
    with pytest.raises(KeyboardInterrupt):
        env.step({"a": 1})
    monkeypatch.undo()
    for _ in range(2):
        env.step({"a": 1})
    assert buffer.get(buffer.ids()).obs.ravel().tolist() == [10, 10, 12, 15]
    assert buffer.episodes()["end"].tolist() == ["cut", "cut", "cut", "open"]


def test_an_agent_outside_possible_agents_is_refused():
    inner = Relay({"a": (0, 9), "stranger": (2, 9)})
    inner.possible_agents = ["a"]
    with pytest.raises(ValueError, match="'stranger' has joined"):
        play(inner)
    with pytest.raises(ValueError, match="possible_agents, but it lists none"):
        recording(generated_agents_parallel_v0.parallel_env())


def test_envs_and_buffers_that_do_not_fit_get_advice():
    buffer = jr.ReplayBuffer(8)
    with pytest.raises(ValueError, match=r"Ends\(per_agent=True\)"):
        jr.record(two(), buffer)
    with pytest.raises(TypeError, match="aec_to_parallel"):
        jr.record(parallel_to_aec(two()), buffer)
    with pytest.raises(TypeError, match="aec_to_parallel"):
        recording(parallel_to_aec(two()))
    with pytest.raises(TypeError, match="agent 'b' is a Text space"):
        recording(two(sees=dict.fromkeys("ab", spaces.Text(4))))


def test_the_recorder_passes_pettingzoos_own_test():
    env, buffer = recording(Relay({"a": (0, 2), "b": (0, 9), "c": (1, 3)}, limits={"b": 5}))
    assert isinstance(env, ParallelEnv)
    parallel_api_test(env)
    assert buffer.episodes()[["length", "end"]].tolist() == [(5, "truncated")] * 2


def test_a_rollout_records_agents():
    rollout = jr.RolloutBuffer(3, None, ends=jr.Ends(per_agent=True), output="numpy")
    env = jr.record(two(), rollout)
    env.reset()
    while env.agents:
        env.step(dict.fromkeys(env.agents, 1), value=dict.fromkeys(env.agents, 1.0))
    rollout.finish(np.zeros(2), gamma=1, lam=1)
    assert sorted(next(iter(rollout.minibatches(3))).returns.tolist()) == [[0, 23], [0, 45], [11, 66]]


@pytest.mark.slow
def test_a_gymnasium_env_imports_no_pettingzoo():
    run_python("""
        import sys, gymnasium, jitreplay as jr
        env = gymnasium.make("CartPole-v1")
        jr.record(env, jr.ReplayBuffer.from_env(env, 8, output="numpy"))
        assert "pettingzoo" not in sys.modules
    """)


def test_a_copy_of_a_recording_env_leaves_the_originals_buffer_alone():
    env, buffer = recording(two())
    env.reset()
    for twin in copy.deepcopy(env), pickle.loads(pickle.dumps(env)):
        assert twin.step({"a": 1, "b": 1})[1] == {"a": 21, "b": 11}
    assert len(buffer) == 0


def test_an_envs_class_is_refused_as_one():
    with pytest.raises(TypeError, match="Relay is a class"):
        jr.ReplayBuffer.from_env(Relay, 8)
