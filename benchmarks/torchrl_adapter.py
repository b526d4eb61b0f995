"""A prioritized step through the TorchRL adapter, beside TorchRL's own buffer with its C++ tree."""

from functools import partial
from typing import Any

import torch
import torchrl._torchrl  # noqa: F401 (if this fails, run benchmarks/build_torchrl_tree.py)
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, TensorDictPrioritizedReplayBuffer

import jitreplay as jr
from benchmarks import workload
from benchmarks.harness import Targets, describe_machine, race, table
from benchmarks.peers.core import TorchRL
from benchmarks.workload import ALPHA, BETA, EPS, STEPS
from jitreplay.adapters.torchrl import ReplayBuffer

SIZES = (32, 256, 4096)
OURS, THEIRS, PLAIN = "jitreplay's adapter", "TensorDictPrioritizedReplayBuffer", "PrioritizedReplayBuffer, plain dicts"


def as_tensordict(columns: workload.Columns) -> Any:
    data = {name: torch.from_numpy(column) for name, column in columns.items()}
    ended = data["terminated"][:, None]
    after = {"observation": data["next_obs"], "reward": data["reward"][:, None], "done": ended, "terminated": ended}
    return TensorDict({"observation": data["obs"], "action": data["action"], "next": after}, len(ended))


def step(buffer: Any, n: int, errors: torch.Tensor) -> Any:
    sample = buffer.sample(n)
    sample.set("td_error", errors)
    buffer.update_tensordict_priority(sample)
    return sample


def main() -> None:
    describe_machine("torchrl", "tensordict")
    columns = workload.columns(STEPS)
    sampler = jr.Prioritized(ALPHA, BETA, EPS, normalize="buffer")  # the same weights as TorchRL's
    buffers = {
        OURS: ReplayBuffer(STEPS, sampler=sampler, td_error="squared"),
        THEIRS: TensorDictPrioritizedReplayBuffer(alpha=ALPHA, beta=BETA, eps=EPS, storage=LazyTensorStorage(STEPS)),
    }
    for buffer in buffers.values():
        buffer.extend(as_tensordict(columns))
    steps = {name: partial(step, buffer) for name, buffer in buffers.items()} | {PLAIN: TorchRL(columns).step}
    times = [race({name: partial(call, n, torch.randn(n) ** 2) for name, call in steps.items()}) for n in SIZES]
    table(["µs per prioritized step", *map(str, SIZES)], ([name, *(cell[name] for cell in times)] for name in steps))
    targets = Targets()
    for n, cell in zip(SIZES, times, strict=True):
        best = min(THEIRS, PLAIN, key=cell.__getitem__)
        targets.at_least(f"prioritized step of {n}, against {best}", cell[best] / cell[OURS], 3)
    targets.report()


if __name__ == "__main__":
    main()
