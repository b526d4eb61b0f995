"""Contenders on Atari stacks, each filled with the same steps through its own `add`.

`add(step)` takes what an env hands over, and `sample(n)` returns torch tensors: obs, action, reward, next_obs and the
terminated flag.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import from_numpy

import jitreplay as jr

STACK, FRAME, ACTIONS = 4, (84, 84), 18


class Step(NamedTuple):
    obs: NDArray[np.uint8]
    action: int
    reward: float
    next_obs: NDArray[np.uint8]
    terminated: bool
    truncated: bool


@dataclass(frozen=True)
class Play:
    """Consecutive steps. Step i's obs is the stack at `frames[start[i]]`, and its next_obs begins one frame later."""

    frames: NDArray[np.uint8]
    start: NDArray[np.int64]
    action: NDArray[np.int64]
    reward: NDArray[np.float32]
    terminated: NDArray[np.bool_]
    truncated: NDArray[np.bool_]

    def __len__(self) -> int:
        return len(self.start)

    def __iter__(self) -> Iterator[Step]:
        columns = (self.start, self.action, self.reward, self.terminated, self.truncated)
        for i, action, reward, *flags in zip(*(column.tolist() for column in columns), strict=True):
            yield Step(self.frames[i : i + STACK], action, reward, self.frames[i + 1 : i + 1 + STACK], *flags)


class Jitreplay:
    def __init__(self, play: Play, compress: bool) -> None:
        self.buffer = jr.ReplayBuffer(len(play), {"obs": jr.Frames(STACK, compress=compress)}, seed=0)
        for step in play:
            self.add(step)

    def add(self, step: Step) -> None:
        obs, action, reward, next_obs, terminated, truncated = step
        self.buffer.add(
            obs=obs, action=action, reward=reward, next_obs=next_obs, terminated=terminated, truncated=truncated
        )

    def sample(self, n: int) -> Any:
        return self.buffer.sample(n).unpack("obs", "action", "reward", "next_obs", "terminated")


class Numpy:
    """Single frames in one array. With `overlap`, obs and next_obs are strided views of one gather of five frames."""

    def __init__(self, play: Play, overlap: bool) -> None:
        self.play, self.frames, self.overlap = play, play.frames.copy(), overlap
        self.offsets = np.arange(STACK + 1)
        self.rng = np.random.default_rng(0)

    def sample(self, n: int) -> Any:
        play = self.play
        rows = self.rng.integers(0, len(play), n)
        slots = play.start.take(rows)[:, None] + self.offsets
        if self.overlap:
            both = self.frames.take(slots, axis=0)
            obs, next_obs = both[:, :-1], both[:, 1:]
        else:
            obs, next_obs = self.frames.take(slots[:, :-1], axis=0), self.frames.take(slots[:, 1:], axis=0)
        batch = obs, play.action.take(rows), play.reward.take(rows), next_obs, play.terminated.take(rows)
        return [from_numpy(column) for column in batch]


class Cpprb:
    """It stacks along the last axis, so stacks go in and come out as transposed views, which copy nothing."""

    def __init__(self, play: Play) -> None:
        import cpprb

        fields = {
            "obs": {"shape": (*FRAME, STACK), "dtype": np.uint8},
            "action": {"dtype": np.int64},
            "reward": {},
            "terminated": {"dtype": np.bool_},
        }
        self.buffer = cpprb.ReplayBuffer(len(play), fields, next_of="obs", stack_compress="obs")
        for step in play:
            self.add(step)

    def add(self, step: Step) -> None:
        obs, next_obs = step.obs.transpose(1, 2, 0), step.next_obs.transpose(1, 2, 0)
        self.buffer.add(obs=obs, action=step.action, reward=step.reward, next_obs=next_obs, terminated=step.terminated)
        if step.terminated or step.truncated:
            self.buffer.on_episode_end()

    def sample(self, n: int) -> Any:
        batch = self.buffer.sample(n)
        for name in ("obs", "next_obs"):
            batch[name] = batch[name].transpose(0, 3, 1, 2)
        return [from_numpy(batch[name]) for name in ("obs", "action", "reward", "next_obs", "terminated")]


class Tianshou:
    """It keeps only each obs's newest frame, so it guesses an episode's first stacks and its last next_obs."""

    def __init__(self, play: Play) -> None:
        from tianshou.data import Batch, ReplayBuffer

        self.Batch = Batch
        self.buffer = ReplayBuffer(len(play), stack_num=STACK, ignore_obs_next=True, save_only_last_obs=True)
        for step in play:
            self.add(step)

    def add(self, step: Step) -> None:
        obs, action, reward, _, terminated, truncated = step
        self.buffer.add(self.Batch(obs=obs, act=action, rew=reward, terminated=terminated, truncated=truncated))

    def sample(self, n: int) -> Any:
        batch, _ = self.buffer.sample(n)
        return [from_numpy(batch[name]) for name in ("obs", "act", "rew", "obs_next", "terminated")]


class StableBaselines:
    def __init__(self, play: Play, optimize: bool) -> None:
        from gymnasium.spaces import Box, Discrete
        from stable_baselines3.common.buffers import ReplayBuffer

        spaces = Box(0, 255, (STACK, *FRAME), np.uint8), Discrete(ACTIONS)
        self.buffer = ReplayBuffer(
            len(play), *spaces, device="cpu", optimize_memory_usage=optimize, handle_timeout_termination=False
        )
        self.actions = list(np.arange(ACTIONS)[:, None])
        for step in play:
            self.add(step)

    def add(self, step: Step) -> None:
        self.buffer.add(step.obs, step.next_obs, self.actions[step.action], step.reward, step.terminated, [])

    def sample(self, n: int) -> Any:
        batch = self.buffer.sample(n)
        return batch.observations, batch.actions, batch.rewards, batch.next_observations, batch.dones


PLAIN, COMPRESSED = "jitreplay", "jitreplay, compressed"
OURS: dict[str, Callable[[Play], Any]] = {
    PLAIN: partial(Jitreplay, compress=False),
    COMPRESSED: partial(Jitreplay, compress=True),
}
PEERS: dict[str, Callable[[Play], Any]] = {
    "numpy frames": partial(Numpy, overlap=False),
    "numpy frames, overlapping views": partial(Numpy, overlap=True),
    "cpprb": Cpprb,
    "Tianshou": Tianshou,
    "Stable-Baselines3": partial(StableBaselines, optimize=False),
    "Stable-Baselines3, optimize_memory_usage": partial(StableBaselines, optimize=True),
}
PACKAGES = ("ale-py", "cpprb", "tianshou", "stable-baselines3")
