"""Contenders on the standard workload, each filled with the same steps.

`add()` adds one step, `sample(n)` returns torch tensors, and `step(n, errors)` samples with weights and then sets
priorities from a tensor. A contender has only the methods that its library offers.
"""

import itertools
import random
import warnings
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import from_numpy

import jitreplay as jr
from benchmarks.workload import ACTION, ALPHA, BETA, EPS, OBS, Columns, one_step

obs, action, reward, next_obs, terminated = one_step()


class Jitreplay:
    def __init__(self, data: Columns) -> None:
        self.uniform = jr.ReplayBuffer(len(data["obs"]), seed=0)
        self.prioritized = jr.ReplayBuffer(len(data["obs"]), sampler=jr.Prioritized(ALPHA, BETA, EPS), seed=0)
        self.uniform.extend(data)
        self.prioritized.extend(data)

    def add(self) -> None:
        self.uniform.add(obs=obs, action=action, reward=reward, next_obs=next_obs, terminated=terminated)

    def sample(self, n: int) -> Any:
        return self.uniform.sample(n)

    def step(self, n: int, errors: torch.Tensor) -> Any:
        batch = self.prioritized.sample(n)
        self.prioritized.update_priorities(batch.ids, errors)
        return batch, batch.weights


class Classic:
    """`DQNBuffer` holds a next action too, so it moves more bytes than the deque that it is set against."""

    def __init__(self, data: Columns) -> None:
        self.buffer = jr.classic.DQNBuffer(len(data["obs"]), seed=0)
        for s, a, r, s_, d in zip(*data.values(), strict=True):
            self.buffer.store(s, a, r, s_, a, d)

    def add(self) -> None:
        self.buffer.store(obs, action, reward, next_obs, action, terminated)

    def sample(self, n: int) -> Any:
        return self.buffer.sample(n)


class Deque:
    def __init__(self, data: Columns) -> None:
        rows = (column.tolist() if column.ndim == 1 else column for column in data.values())
        self.steps = deque(zip(*rows, strict=True), maxlen=len(data["obs"]))
        warnings.filterwarnings("ignore", "Creating a tensor from a list of numpy")

    def add(self) -> None:
        self.steps.append((obs, action, reward, next_obs, terminated))

    def sample(self, n: int) -> Any:
        return [torch.as_tensor(column) for column in zip(*random.sample(self.steps, n), strict=True)]


class Numpy:
    def __init__(self, data: Columns) -> None:
        self.columns = [column.copy() for column in data.values()]
        self.obs, self.action, self.reward, self.next_obs, self.terminated = self.columns
        self.size, self.cursor = len(self.obs), 0
        self.rng = np.random.default_rng(0)

    def add(self) -> None:
        i = self.cursor
        self.obs[i] = obs
        self.action[i] = action
        self.reward[i] = reward
        self.next_obs[i] = next_obs
        self.terminated[i] = terminated
        self.cursor = (i + 1) % self.size

    def sample(self, n: int) -> Any:
        rows = self.rng.integers(0, self.size, n)
        return [from_numpy(column.take(rows, axis=0)) for column in self.columns]


class RustSumTree:
    def __init__(self, data: Columns) -> None:
        from sumtree import SumTree

        self.columns = [column.copy() for column in data.values()]
        self.tree = SumTree(len(data["obs"]))
        for _ in range(len(data["obs"])):
            self.tree.add(1.0)

    def step(self, n: int, errors: torch.Tensor) -> Any:
        slots, masses = self.tree.sample_batched(n)
        rows, weights = np.array(slots), np.array(masses, np.float32) ** -BETA
        batch = [from_numpy(column.take(rows, axis=0)) for column in self.columns]
        self.tree.update_batched(slots, ((np.abs(errors.numpy()) + EPS) ** ALPHA).tolist())
        return batch, from_numpy(weights / weights.max())


class Rlox:
    NAMES = ("obs", "actions", "rewards", "next_obs", "terminated")

    def __init__(self, data: Columns) -> None:
        import rlox

        self.uniform = rlox.ReplayBuffer(len(data["obs"]), OBS, ACTION)
        self.prioritized = rlox.PrioritizedReplayBuffer(len(data["obs"]), OBS, ACTION, ALPHA, BETA)
        for s, a, r, s_, d in zip(*data.values(), strict=True):
            self.uniform.push(s, a, float(r), bool(d), False, s_)
            self.prioritized.push(s, a, float(r), bool(d), False, s_)
        self.seeds = itertools.count()

    def add(self) -> None:
        self.uniform.push(obs, action, reward, terminated, False, next_obs)

    def sample(self, n: int) -> Any:
        batch = self.uniform.sample(n, next(self.seeds))
        return [from_numpy(batch[name]) for name in self.NAMES]

    def step(self, n: int, errors: torch.Tensor) -> Any:
        batch = self.prioritized.sample(n, next(self.seeds))
        self.prioritized.update_priorities(batch["indices"], np.abs(errors.numpy(), dtype=np.float64) + EPS)
        return [from_numpy(batch[name]) for name in (*self.NAMES, "weights")]


class Cpprb:
    def __init__(self, data: Columns) -> None:
        import cpprb

        fields = {name: {"shape": column.shape[1:] or 1, "dtype": column.dtype} for name, column in data.items()}
        self.uniform = cpprb.ReplayBuffer(len(data["obs"]), fields)
        self.prioritized = cpprb.PrioritizedReplayBuffer(len(data["obs"]), fields, alpha=ALPHA, eps=EPS)
        self.uniform.add(**data)
        self.prioritized.add(**data)

    def add(self) -> None:
        self.uniform.add(obs=obs, action=action, reward=reward, next_obs=next_obs, terminated=terminated)

    def sample(self, n: int) -> Any:
        return [from_numpy(column) for column in self.uniform.sample(n).values()]

    def step(self, n: int, errors: torch.Tensor) -> Any:
        batch = self.prioritized.sample(n, beta=BETA)
        self.prioritized.update_priorities(batch.pop("indexes"), np.abs(errors.numpy()))
        return [from_numpy(column) for column in batch.values()]


class Tianshou:
    NAMES = ("obs", "act", "rew", "obs_next", "terminated")

    def __init__(self, data: Columns) -> None:
        from tianshou.data import Batch, PrioritizedReplayBuffer, ReplayBuffer

        size, flags = len(data["obs"]), data["terminated"]
        self.Batch = Batch
        self.uniform, self.prioritized = ReplayBuffer(size), PrioritizedReplayBuffer(size, ALPHA, BETA)
        for buffer in (self.uniform, self.prioritized):
            named = dict(zip(self.NAMES, data.values(), strict=True))
            buffer.set_batch(Batch(**named, truncated=np.zeros_like(flags), done=flags, copy=True))
            buffer._size = size  # as its own `from_data` does
        self.prioritized.init_weight(np.arange(size))

    def add(self) -> None:
        self.uniform.add(
            self.Batch(obs=obs, act=action, rew=reward, obs_next=next_obs, terminated=terminated, truncated=False)
        )

    def sample(self, n: int) -> Any:
        batch, _ = self.uniform.sample(n)
        return [from_numpy(batch[name]) for name in self.NAMES]

    def step(self, n: int, errors: torch.Tensor) -> Any:
        batch, rows = self.prioritized.sample(n)
        self.prioritized.update_weight(rows, errors)
        return [from_numpy(batch[name]) for name in (*self.NAMES, "weight")]


def filled_sb3(kind: Any, data: Columns, **options: Any) -> Any:
    from gymnasium.spaces import Box

    buffer = kind(len(data["obs"]), Box(0, 1, (OBS,)), Box(0, 1, (ACTION,)), device="cpu", **options)
    targets = (buffer.observations, buffer.actions, buffer.rewards, buffer.next_observations, buffer.dones)
    for target, column in zip(targets, data.values(), strict=False):
        target[:, 0] = column
    buffer.full = True
    return buffer


class StableBaselines:
    def __init__(self, data: Columns) -> None:
        from stable_baselines3.common.buffers import ReplayBuffer

        self.buffer = filled_sb3(ReplayBuffer, data)
        self.values = (obs[None], next_obs[None], action[None], np.array([reward]), np.array([terminated]), [{}])

    def add(self) -> None:
        self.buffer.add(*self.values)

    def sample(self, n: int) -> Any:
        return self.buffer.sample(n)


class TorchRL:
    """Its plain buffers over a dict of tensors, which are faster than its TensorDict ones."""

    def __init__(self, data: Columns) -> None:
        import torchrl._torchrl  # noqa: F401 (if this fails, run benchmarks/build_torchrl_tree.py)
        from torchrl.data import LazyTensorStorage, PrioritizedReplayBuffer, ReplayBuffer

        size, tensors = len(data["obs"]), {name: from_numpy(column) for name, column in data.items()}
        self.uniform = ReplayBuffer(storage=LazyTensorStorage(size))
        self.prioritized = PrioritizedReplayBuffer(alpha=ALPHA, beta=BETA, eps=EPS, storage=LazyTensorStorage(size))
        self.uniform.extend(tensors)
        self.prioritized.extend(tensors)
        self.values = {name: tensor[0] for name, tensor in tensors.items()}

    def add(self) -> None:
        self.uniform.add(self.values)

    def sample(self, n: int) -> Any:
        return self.uniform.sample(n)

    def step(self, n: int, errors: torch.Tensor) -> Any:
        batch, info = self.prioritized.sample(n, return_info=True)
        self.prioritized.update_priority(info["index"], errors.abs())
        return batch, info["priority_weight"]


class Flashbax:
    """Every call is jitted, and donates the state that it replaces."""

    def __init__(self, data: Columns) -> None:
        import flashbax
        import jax

        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        size = len(data["obs"])
        self.values = {name: column[:1] for name, column in data.items()}
        example = {name: jax.numpy.asarray(column[0]) for name, column in data.items()}

        def uniform(n: int) -> Any:
            return flashbax.make_item_buffer(size, 1, n, add_sequences=True)

        def prioritized(n: int) -> Any:
            return flashbax.make_prioritised_item_buffer(size, 1, n, add_sequences=True, priority_exponent=ALPHA)

        def sample(state: Any, key: Any, n: int) -> Any:
            key, used = jax.random.split(key)
            return key, uniform(n).sample(state, used).experience

        def draw(state: Any, key: Any, n: int) -> Any:
            key, used = jax.random.split(key)
            batch = prioritized(n).sample(state, used)
            weights = batch.probabilities**-BETA
            return key, batch.indices, {**batch.experience, "weights": weights / weights.max()}

        def update(state: Any, rows: Any, errors: Any) -> Any:
            return prioritized(1).set_priorities(state, rows, abs(errors) + EPS)

        self.key = jax.random.PRNGKey(0)
        self.uniform, self.prioritized = (kind(1).add(kind(1).init(example), data) for kind in (uniform, prioritized))
        self._add, self._update = (jax.jit(call, donate_argnums=0) for call in (uniform(1).add, update))
        self._sample, self._draw = (jax.jit(call, static_argnums=2) for call in (sample, draw))

    def add(self) -> None:
        self.uniform = self._add(self.uniform, self.values)

    def sample(self, n: int) -> Any:
        self.key, batch = self._sample(self.uniform, self.key, n)
        return [from_numpy(np.asarray(column)) for column in batch.values()]

    def step(self, n: int, errors: torch.Tensor) -> Any:
        self.key, rows, batch = self._draw(self.prioritized, self.key, n)
        tensors = [from_numpy(np.asarray(column)) for column in batch.values()]
        self.prioritized = self._update(self.prioritized, rows, errors.numpy())
        return tensors


OURS: dict[str, Callable[[Columns], Any]] = {"jitreplay": Jitreplay, "jitreplay.classic.DQNBuffer": Classic}
PEERS: dict[str, Callable[[Columns], Any]] = {
    "deque": Deque,
    "numpy arrays": Numpy,
    "numpy arrays and the Rust sumtree": RustSumTree,
    "rlox": Rlox,
    "cpprb": Cpprb,
    "Tianshou": Tianshou,
    "Stable-Baselines3": StableBaselines,
    "TorchRL": TorchRL,
    "Flashbax": Flashbax,
}
PACKAGES = ("sumtree", "rlox", "cpprb", "tianshou", "stable-baselines3", "torchrl", "flashbax", "jax")
