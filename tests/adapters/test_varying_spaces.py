"""Gymnasium's Text and Sequence spaces."""

import functools

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import jitreplay as jr

NUMBERS = jr.Ragged("int64", max_length=9)
POINTS = jr.Ragged("float32", max_length=9, shape=(2,))
FIELDS = {"obs": {"items": {"kind": NUMBERS}, "points": POINTS}, "action": (jr.Text(max_length=12), NUMBERS)}


def text_at(t):
    return "🙂\0" * t


class Talk(gym.Env):
    """At time t, each part of the observation has t items."""

    def __init__(self, length=3):
        self.length = length
        self.observation_space = spaces.Dict(
            t=spaces.Discrete(9),
            text=spaces.Text(8, min_length=0, charset="🙂\0"),
            items=spaces.Sequence(spaces.Dict(kind=spaces.Discrete(9))),
            points=spaces.Sequence(spaces.Box(0, 9, (2,)), stack=True),
        )
        self.action_space = spaces.Tuple([spaces.Text(3), spaces.Sequence(spaces.Discrete(9))])

    def observe(self):
        t = self.t
        items = tuple({"kind": np.int64(i)} for i in range(t))
        return {"t": t, "text": text_at(t), "items": items, "points": np.full((t, 2), t, "float32")}

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self.observe(), {}

    def step(self, action):
        self.t += 1
        return self.observe(), float(len(action[1])), self.t == self.length, False, {}


def act(obs):
    if np.ndim(obs["t"]):
        return [str(t) + "\0" for t in obs["t"]], [[7] * t for t in obs["t"]]
    return str(obs["t"]) + "\0", (7,) * obs["t"]


def talks(mode):
    return SyncVectorEnv([functools.partial(Talk, 2), Talk], autoreset_mode=mode)


def assert_true_steps(buffer):
    batch = buffer.get(buffer.ids())
    times = batch.obs["t"].tolist()
    assert set(times) == {0, 1, 2}
    for obs, its_times in ((batch.obs, times), (batch.next_obs, [t + 1 for t in times])):
        assert obs["text"] == [text_at(t) for t in its_times]
        assert obs["items"]["kind"].tolist() == [list(range(t)) for t in its_times]
        assert obs["points"].tolist() == [[[t, t]] * t for t in its_times]
    assert batch.action[0] == [f"{t}\0" for t in times]
    assert batch.action[1].tolist() == [[7] * t for t in times]
    assert jr.audit(buffer).ok


def test_text_gets_room_for_its_bytes_and_a_sequence_must_be_declared():
    assert jr.ReplayBuffer.from_env(Talk(), 8, FIELDS).fields["next_obs"]["text"] == jr.Text(max_length=32)
    for fields, declaration in [
        ({}, "{'obs': {'items': {'kind': jr.Ragged('int64', max_length=1024)}}}"),
        ({"obs": {"items": None}}, "{'obs': {'points': jr.Ragged('float32', max_length=1024, shape=(2,))}}"),
    ]:
        with pytest.raises(TypeError, match="is a Sequence space") as caught:
            jr.ReplayBuffer.from_env(Talk(), 8, fields)
        assert f"fields={declaration}" in str(caught.value)


@pytest.mark.parametrize("transform", [None, lambda step: step])
def test_a_single_env_is_recorded(transform):
    buffer = jr.ReplayBuffer.from_env(Talk(), 16, FIELDS)
    env = jr.record(gym.wrappers.Autoreset(Talk()), buffer, transform)
    obs, _ = env.reset()
    for _ in range(7):
        obs, *_ = env.step(act(obs))
    assert len(buffer) == 6
    assert_true_steps(buffer)


@pytest.mark.parametrize("transform", [None, lambda step: step])
@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_vector_env_is_recorded(mode, transform):
    buffer = jr.ReplayBuffer.from_env(talks(mode), 32, FIELDS | {"note": jr.Text(max_length=2), "extra": NUMBERS})
    envs = jr.record(talks(mode), buffer, transform)
    obs, _ = envs.reset()
    for _ in range(6):
        obs, _, ended, *_ = envs.step(act(obs), note=["a\0"] * 2, extra=[[], [1]])
        if mode == AutoresetMode.DISABLED and ended.any():
            obs, _ = envs.reset(options={"reset_mask": ended})
    assert len(buffer) == (9 if mode == AutoresetMode.NEXT_STEP else 12)
    assert "cut" not in buffer.episodes()["end"]
    assert set(buffer.get(buffer.ids()).note) == {"a\0"}
    assert_true_steps(buffer)


def test_spaces_that_are_nothing_but_text_or_a_sequence():
    def make():
        env = gym.wrappers.TransformObservation(Talk(), lambda obs: obs["text"], Talk().observation_space["text"])
        return gym.wrappers.TransformAction(env, lambda action: ("", action), spaces.Sequence(spaces.Discrete(9)))

    envs = SyncVectorEnv([make] * 2, autoreset_mode=AutoresetMode.SAME_STEP)
    buffer = jr.ReplayBuffer.from_env(envs, 8, {"action": NUMBERS})
    envs = jr.record(envs, buffer)
    envs.reset()
    for _ in range(3):
        envs.step(((1, 2), ()))
    batch = buffer.get(buffer.ids())
    assert batch.next_obs == [text_at(1), text_at(2), text_at(3)] * 2
    assert batch.action.tolist() == [[1, 2]] * 3 + [[]] * 3


@pytest.mark.parametrize(
    ("make_env", "workers"),
    [
        (Talk, 0),
        *((functools.partial(talks, mode), 0) for mode in AutoresetMode),
        pytest.param(Talk, 1, marks=pytest.mark.slow),
    ],
)
def test_a_collector_stores_them(make_env, workers):
    options = {"storage": jr.Shared(), "num_envs": 1} if workers else {}
    with jr.ReplayBuffer.from_env(make_env(), 32, FIELDS, **options) as buffer:
        jr.Collector(make_env, act, buffer, num_workers=workers, steps=12, start_method="fork").run()
        assert len(buffer) == 12
        assert_true_steps(buffer)


def test_a_module_gets_text_as_it_is_and_may_act_with_a_sequence_of_two_dicts():
    class Policy(torch.nn.Module):
        def forward(self, obs):
            return {"kind": len(obs["text"])}, {"kind": len(obs["points"])}

    def make_env():
        space = Talk().observation_space["items"]
        return gym.wrappers.TransformAction(Talk(), lambda action: ("", action), space)

    buffer = jr.ReplayBuffer.from_env(make_env(), 8, FIELDS | {"action": {"kind": NUMBERS}})
    jr.Collector(make_env, Policy(), buffer, num_workers=0, steps=3).run()
    assert buffer.get(buffer.ids()).action["kind"].tolist() == [[0, 0], [2, 1], [4, 2]]


def test_other_libraries_buffers_refuse_them():
    from jitreplay.adapters import sb3, torchrl

    with pytest.raises(TypeError, match="stores tensors of one shape, so .*tokens.* can't be Ragged"):
        torchrl.ReplayBuffer(8, {("next", "tokens"): NUMBERS})
    with pytest.raises(TypeError, match="can only be Frames"):
        sb3.ReplayBuffer(8, spaces.Box(0, 1, (2,)), spaces.Discrete(2), fields={"obs": NUMBERS})
    with pytest.raises(NotImplementedError, match="Text.* not supported"):
        sb3.ReplayBuffer(8, spaces.Text(4), spaces.Discrete(2))
