"""Contenders that choose which steps to keep. Each is full of the same steps, and `add` takes the next of `offers`."""

import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import from_numpy

import jitreplay as jr
from benchmarks.harness import read_every_page
from benchmarks.workload import Columns, one_step

obs, action, _, next_obs, terminated = one_step()

Offers = Iterator[tuple[float, int]]  # each new step's reward and label


def read_rows(buffer: jr.ReplayBuffer) -> None:
    """Read every page through `get`, which uses no step up and reaches those that can't be drawn."""
    ids, rng = buffer.ids(), np.random.default_rng(0)
    read_every_page(lambda n: buffer.get(rng.choice(ids, n)))


class Jitreplay:
    offers: Offers

    def __init__(self, data: Columns, keep: Any) -> None:
        self.buffer = jr.ReplayBuffer(len(data["obs"]), keep=keep, seed=0)
        self.buffer.extend(data)
        read_rows(self.buffer)

    def add(self) -> None:
        reward, label = next(self.offers)
        self.buffer.add(obs=obs, action=action, reward=reward, next_obs=next_obs, terminated=terminated, label=label)

    def sample(self, n: int) -> Any:
        batch = self.buffer.sample(n)
        return batch.obs, batch.action, batch.reward, batch.next_obs, batch.terminated, batch.label


class ListReservoir:
    """A full list of tuples, as in OpenSpiel's NFSP, but with a scaled float where that calls numpy for an integer."""

    offers: Offers

    def __init__(self, data: Columns) -> None:
        rows = (column.tolist() if column.ndim == 1 else column for column in data.values())
        self.steps = list(zip(*rows, strict=True))
        self.offered = len(self.steps)
        self.dtypes = [column.dtype for column in data.values()]

    def add(self) -> None:
        reward, label = next(self.offers)
        self.offered += 1
        place = int(random.random() * self.offered)
        if place < len(self.steps):
            self.steps[place] = obs, action, reward, next_obs, terminated, label

    def sample(self, n: int) -> Any:
        return [*map(from_numpy, map(np.array, zip(*random.sample(self.steps, n), strict=True), self.dtypes))]


class MaxValueWriter:
    """TorchRL's writer in its plain buffer. Every add reuses one TensorDict, whose reward is set through numpy."""

    offers: Offers

    def __init__(self, data: Columns) -> None:
        from tensordict import TensorDict
        from torchrl.data import LazyTensorStorage, ReplayBuffer, TensorDictMaxValueWriter

        size = len(data["obs"])
        tensors = {name: from_numpy(column) for name, column in data.items()}
        steps = TensorDict(tensors | {"index": torch.arange(size)}, [size])  # the writer's add stores an index
        self.buffer = ReplayBuffer(storage=LazyTensorStorage(size), writer=TensorDictMaxValueWriter(rank_key="reward"))
        self.buffer.extend(steps)
        read_every_page(self.buffer.sample)
        self.step = steps[0].clone()
        self.reward = self.step["reward"].numpy()

    def add(self) -> None:
        self.reward[()], _ = next(self.offers)
        self.buffer.add(self.step)


PACKAGES = ("torchrl",)
