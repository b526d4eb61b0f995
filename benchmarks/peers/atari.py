"""Contenders on Atari stacks, each filled with the same steps through its own `add`.

`add(step)` takes what an env hands over, and `sample(n)` returns torch tensors: obs, action, reward, next_obs and the
terminated flag.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import from_numpy

import jitreplay as jr
from benchmarks.peers.core import Outputs, row_drawer, without_copies
from benchmarks.report import COMPRESSED, US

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
        batch = self.buffer.sample(n)
        return batch.obs, batch.action, batch.reward, batch.next_obs, batch.terminated


class Numpy:
    """Single frames in a ring, which has room for episodes of 16 steps on average. It checks nothing."""

    def __init__(self, play: Play) -> None:
        self.size, self.slots = len(play), len(play) + len(play) // 4
        self.frames = np.zeros((self.slots, *FRAME), np.uint8)
        self.start, self.action, self.reward, self.terminated = (
            np.zeros_like(column) for column in (play.start, play.action, play.reward, play.terminated)
        )
        self.cursor, self.written, self.fresh = 0, 0, True
        self.rows, self.offsets = row_drawer(self.size), np.arange(STACK + 1)
        self.outputs = Outputs([self.frames[:STACK]] * 2)
        for step in play:
            self.add(step)

    def add(self, step: Step) -> None:
        obs, action, reward, next_obs, terminated, truncated = step
        if self.fresh:
            self.frames[(self.written + self.offsets[:-1]) % self.slots] = obs
            self.written += STACK
        i, slot = self.cursor, self.written % self.slots
        self.frames[slot] = next_obs[-1]
        self.start[i] = slot - STACK
        self.action[i] = action
        self.reward[i] = reward
        self.terminated[i] = terminated
        self.cursor, self.written, self.fresh = (i + 1) % self.size, self.written + 1, terminated or truncated

    def stacks(self, slots: Any) -> Any:
        return self.frames.take(slots[:, :-1], 0, None, "wrap"), self.frames.take(slots[:, 1:], 0, None, "wrap")

    def sample(self, n: int) -> Any:
        rows = self.rows(n)
        obs, next_obs = self.stacks(self.start.take(rows)[:, None] + self.offsets)
        batch = obs, self.action.take(rows), self.reward.take(rows), next_obs, self.terminated.take(rows)
        return [*map(from_numpy, batch)]


class NumpyReusing(Numpy):
    def stacks(self, slots: Any) -> Any:
        obs, next_obs = next(self.outputs[len(slots)])
        return self.frames.take(slots[:, :-1], 0, obs, "wrap"), self.frames.take(slots[:, 1:], 0, next_obs, "wrap")


class NumpyOverlapping(Numpy):
    """Its obs and next_obs are strided views of one gather of five frames, so a change to one changes the other."""

    def __init__(self, play: Play) -> None:
        super().__init__(play)
        self.outputs = Outputs([self.frames[: STACK + 1]])

    def stacks(self, slots: Any) -> Any:
        both = self.frames.take(slots, 0, next(self.outputs[len(slots)])[0], "wrap")
        return both[:, :-1], both[:, 1:]


class Torch(Numpy):
    """`index_select` into reused memory, on as many threads as torch has."""

    def __init__(self, play: Play) -> None:
        super().__init__(play)
        self.tensor = from_numpy(self.frames.reshape(self.slots, -1))

    def stacks(self, slots: Any) -> Any:
        slots %= self.slots
        outputs = next(self.outputs[len(slots)])
        for part, out in zip((slots[:, :-1], slots[:, 1:]), outputs, strict=True):
            torch.index_select(self.tensor, 0, from_numpy(part.ravel()), out=from_numpy(out.reshape(part.size, -1)))
        return outputs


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
        without_copies(self.buffer)
        self.actions = list(np.arange(ACTIONS)[:, None])
        for step in play:
            self.add(step)

    def add(self, step: Step) -> None:
        self.buffer.add(step.obs, step.next_obs, self.actions[step.action], step.reward, step.terminated, [])

    def sample(self, n: int) -> Any:
        batch = self.buffer.sample(n)
        return batch.observations, batch.actions, batch.rewards, batch.next_observations, batch.dones


OVERLAPPING = "numpy frames, overlapping views"
OURS: dict[str, Callable[[Play], Any]] = {
    US: partial(Jitreplay, compress=False),
    COMPRESSED: partial(Jitreplay, compress=True),
}
PEERS: dict[str, Callable[[Play], Any]] = {
    "numpy frames": Numpy,
    "numpy frames / reused memory": NumpyReusing,
    OVERLAPPING: NumpyOverlapping,
    "torch frames": Torch,
    "cpprb": Cpprb,
    "Tianshou": Tianshou,
    "Stable-Baselines3": partial(StableBaselines, optimize=False),
    "Stable-Baselines3 / optimize_memory_usage": partial(StableBaselines, optimize=True),
}
PACKAGES = ("ale-py", "cpprb", "tianshou", "stable-baselines3")
