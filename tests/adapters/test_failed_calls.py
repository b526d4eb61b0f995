"""After an ordinary error, from an env or from a signal's handler, an adapter stores no false step."""

import gymnasium as gym
import numpy as np
import pytest

import jitreplay as jr
from jitreplay.adapters import sb3


class Clock(gym.Env):
    """It refuses the action 1, and times out on the action 2 once it has moved."""

    observation_space = gym.spaces.Box(0, 100)
    action_space = gym.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.float32([0]), {}

    def step(self, action):
        if action == 1:
            raise ValueError("not now")
        self.time += 1
        if action == 2:
            raise TimeoutError
        return np.float32([self.time]), 0.0, False, False, {}


def around_a_failure(env, good, bad, error):
    """Each episode's pairs of `obs` and `next_obs`."""
    buffer = jr.ReplayBuffer.from_env(env, 16, output="numpy")
    env = jr.record(env, buffer)
    env.reset()
    env.step(good)
    with pytest.raises(error):
        env.step(bad)
    env.step(good)
    env.step(good)
    episodes = map(buffer.episode, range(len(buffer.episodes())))
    return sorted(np.hstack([each.obs, each.next_obs]).tolist() for each in episodes)


def test_an_env_that_fails_after_it_has_moved_leaves_a_cut():
    assert around_a_failure(Clock(), 0, 2, TimeoutError) == [[[0, 1]], [[3, 4]]]


def test_an_action_that_an_env_refuses_loses_nothing():
    assert around_a_failure(Clock(), 0, 1, ValueError) == [[[0, 1], [1, 2], [2, 3]]]


def test_the_envs_before_one_that_refuses_its_action_have_moved():
    envs = gym.vector.SyncVectorEnv([Clock] * 2)
    assert around_a_failure(envs, [0, 0], [0, 1], ValueError) == [[[0, 1]], [[0, 1]], [[2, 3]], [[3, 4]]]


def test_an_error_once_sb3s_step_is_in_stops_the_returns_there(monkeypatch):
    adapter = sb3.ReplayBuffer(8, Clock.observation_space, Clock.action_space, "cpu", n_steps=3, gamma=0.5, seed=0)
    obs, add_inside = np.zeros((1, 1), np.float32), jr.ReplayBuffer.add

    def add(reward):
        adapter.add(obs, obs, np.zeros(1, int), np.array([reward]), np.zeros(1, bool), [{}])

    def interrupted(buffer, step):
        add_inside(buffer, step)
        raise TimeoutError

    add(1.0)
    with monkeypatch.context() as patch:
        patch.setattr(jr.ReplayBuffer, "add", interrupted)
        with pytest.raises(TimeoutError):
            add(10.0)
    add(100.0)
    batch = adapter.sample(64)
    pairs = zip(batch.rewards.flatten().tolist(), batch.discounts.flatten().tolist(), strict=True)
    assert set(pairs) == {(6, 0.25), (10, 0.5), (100, 0.5)}
