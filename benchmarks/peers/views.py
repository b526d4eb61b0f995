"""Contenders for n-step returns, windows, advantages and hindsight.

Each function fills a buffer with the given steps, and returns the call to time, which gives torch tensors.
"""

from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import from_numpy

import jitreplay as jr
from benchmarks.harness import Call
from benchmarks.peers.core import filled_sb3, without_copies
from benchmarks.workload import ALPHA, BETA, EPS, Columns, one_step

BATCH, N, GAMMA, LAMBDA = 256, 3, 0.99, 0.95
WINDOWS, LENGTH = 64, 80
PACKAGES = ("stable-baselines3", "torchrl")


def goal_reward(achieved: Any, desired: Any) -> Any:
    """Fetch's sparse reward."""
    return -(np.linalg.norm(achieved - desired, axis=-1) > 0.05).astype(np.float32)


def filled(data: Columns, view: Any, **options: Any) -> jr.ReplayBuffer:
    buffer = jr.ReplayBuffer(len(data["reward"]), views=[view], seed=0, **options)
    buffer.extend(data)
    return buffer


def our_nstep(data: Columns) -> Call:
    buffer = filled(data, jr.NStep(N, GAMMA))
    return lambda: buffer.sample(BATCH)


def sb3_nstep(data: Columns) -> Call:
    from stable_baselines3.common.buffers import NStepReplayBuffer

    buffer = without_copies(filled_sb3(NStepReplayBuffer, data, n_steps=N, gamma=GAMMA))
    buffer.dones[:, 0] = data["terminated"] | data["truncated"]
    buffer.timeouts[:, 0] = data["truncated"]
    return lambda: buffer.sample(BATCH)


def our_windows(data: Columns, prioritized: bool) -> Call:
    sampler = jr.Prioritized(ALPHA, BETA, EPS) if prioritized else jr.Uniform()
    buffer = filled(data, jr.Sequence(LENGTH, edges="skip"), sampler=sampler)
    step, errors = dict(zip(data, (*one_step(), False), strict=True)), torch.randn(WINDOWS)

    def call() -> object:
        buffer.add(**step)
        batch = buffer.sample(WINDOWS)
        if not prioritized:
            return batch
        buffer.update_priorities(batch.ids, errors)
        return batch, batch.weights, batch.ids

    return call


def torchrl_windows(data: Columns, prioritized: bool) -> Call:
    """It finds episodes by one flag, which is its fastest way, marks no edges, and updates one priority a window."""
    import torchrl._torchrl  # noqa: F401 (if this fails, run benchmarks/build_torchrl_tree.py)
    from torchrl.data import LazyTensorStorage, PrioritizedSliceSampler, ReplayBuffer, SliceSampler

    size, errors = len(data["reward"]), torch.randn(WINDOWS)
    tensors = {name: from_numpy(column) for name, column in data.items()}
    tensors["done"] = tensors.pop("truncated") | tensors["terminated"]
    options = {"slice_len": LENGTH, "end_key": "done", "truncated_key": None, "init_key": None}
    sampler = PrioritizedSliceSampler(size, ALPHA, BETA, EPS, **options) if prioritized else SliceSampler(**options)
    buffer = ReplayBuffer(storage=LazyTensorStorage(size), sampler=sampler)
    buffer.extend(tensors)
    step = {name: tensor[0] for name, tensor in tensors.items()}

    def call() -> object:
        buffer.add(step)
        if not prioritized:
            return buffer.sample(WINDOWS * LENGTH)
        batch, info = buffer.sample(WINDOWS * LENGTH, return_info=True)
        buffer.update_priority(info["index"][0][::LENGTH], errors.abs())
        return batch, info["priority_weight"]

    return call


def our_gae(rewards: Any, values: Any, terminated: Any) -> Call:
    """`values` has one row more than the others."""
    arrays = (rewards, values[:-1], values[1:], terminated, np.zeros_like(terminated))
    tensors = [from_numpy(array.copy()) for array in arrays]
    return lambda: jr.gae(*tensors, gamma=GAMMA, lam=LAMBDA)


def sb3_gae(rewards: Any, values: Any, terminated: Any) -> Call:
    from gymnasium.spaces import Box
    from stable_baselines3.common.buffers import RolloutBuffer

    steps, envs = rewards.shape
    buffer = RolloutBuffer(steps, Box(0, 1), Box(0, 1), device="cpu", gae_lambda=LAMBDA, gamma=GAMMA, n_envs=envs)
    buffer.rewards[:], buffer.values[:], buffer.episode_starts[1:] = rewards, values[:-1], terminated[:-1]
    last_values = from_numpy(values[-1])

    def call() -> object:
        buffer.compute_returns_and_advantage(last_values, terminated[-1])
        return from_numpy(buffer.advantages), from_numpy(buffer.returns)

    return call


def our_hindsight(data: Columns) -> Call:
    buffer = filled(data, jr.Hindsight(goal_reward, terminated_fn=None))
    return lambda: buffer.sample(BATCH)


def sb3_hindsight(data: Columns) -> Call:
    """Its defaults are ours: four rows in five get a future goal. Its env is only the reward function, unwrapped."""
    from gymnasium.spaces import Box, Dict
    from stable_baselines3 import HerReplayBuffer

    space = Dict({name: Box(0, 1, column.shape[1:]) for name, column in data["obs"].items()})
    env = SimpleNamespace(env_method=lambda name, achieved, desired, infos, indices: [goal_reward(achieved, desired)])
    buffer = HerReplayBuffer(len(data["reward"]), space, Box(0, 1, data["action"].shape[1:]), env, device="cpu")
    without_copies(buffer)
    for name in space:
        buffer.observations[name][:, 0] = data["obs"][name]
        buffer.next_observations[name][:, 0] = data["next_obs"][name]
    done = data["terminated"] | data["truncated"]
    buffer.actions[:, 0], buffer.rewards[:, 0] = data["action"], data["reward"]
    buffer.dones[:, 0], buffer.timeouts[:, 0] = done, data["truncated"]
    stops = done.nonzero()[0] + 1
    lengths = np.diff(stops, prepend=0)
    buffer.ep_start[: stops[-1], 0] = (stops - lengths).repeat(lengths)
    buffer.ep_length[: stops[-1], 0] = lengths.repeat(lengths)
    buffer.full = True
    return lambda: buffer.sample(BATCH)
