"""Prioritized buffers that a forked actor adds to with `add()`, while their maker calls `step(n, errors)`."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import from_numpy

import jitreplay as jr
from benchmarks.workload import ALPHA, BETA, EPS, Columns, one_step

obs, action, reward, next_obs, terminated = one_step()


class Jitreplay:
    def __init__(self, data: Columns, num_envs: int | None = None) -> None:
        size, sampler = data["reward"].size, jr.Prioritized(ALPHA, BETA, EPS)
        self.buffer = jr.ReplayBuffer(size, num_envs=num_envs, sampler=sampler, storage=jr.Shared(), seed=0)
        self.buffer.extend(data)
        self.writer = self.buffer.writer(0)

    def add(self) -> None:
        self.writer.add(obs=obs, action=action, reward=reward, next_obs=next_obs, terminated=terminated)

    def step(self, n: int, errors: torch.Tensor) -> Any:
        batch = self.buffer.sample(n)
        self.buffer.update_priorities(batch.ids, errors)
        return batch, batch.weights


class Cpprb:
    def __init__(self, data: Columns) -> None:
        import cpprb

        fields = {name: {"shape": column.shape[1:] or 1, "dtype": column.dtype} for name, column in data.items()}
        self.buffer = cpprb.MPPrioritizedReplayBuffer(len(data["obs"]), fields, alpha=ALPHA, eps=EPS)
        self.buffer.add(**data)

    def add(self) -> None:
        self.buffer.add(obs=obs, action=action, reward=reward, next_obs=next_obs, terminated=terminated)

    def step(self, n: int, errors: torch.Tensor) -> Any:
        batch = self.buffer.sample(n, beta=BETA)
        self.buffer.update_priorities(batch.pop("indexes"), np.abs(errors.numpy()))
        return [from_numpy(column) for column in batch.values()]


class TorchRL:
    """With `sync=False` the steps are shared, and the learner's own tree catches up with them."""

    def __init__(self, data: Columns) -> None:
        import torchrl._torchrl  # noqa: F401 (if this fails, run benchmarks/build_torchrl_tree.py)
        from torchrl.data import PrioritizedReplayBuffer, TensorStorage

        tensors = {name: from_numpy(column) for name, column in data.items()}
        storage = TensorStorage({name: torch.zeros_like(tensor).share_memory_() for name, tensor in tensors.items()})
        self.buffer = PrioritizedReplayBuffer(alpha=ALPHA, beta=BETA, eps=EPS, storage=storage, sync=False).share()
        self.buffer.extend(tensors)
        self.values = {name: tensor[0] for name, tensor in tensors.items()}

    def add(self) -> None:
        self.buffer.add(self.values)

    def step(self, n: int, errors: torch.Tensor) -> Any:
        batch, info = self.buffer.sample(n, return_info=True)
        self.buffer.update_priority(info["index"], errors.abs())
        return batch, info["priority_weight"]


CONTENDERS: dict[str, Callable[[Columns], Any]] = {"jitreplay": Jitreplay, "cpprb": Cpprb, "TorchRL": TorchRL}
PACKAGES = ("cpprb", "torchrl")
