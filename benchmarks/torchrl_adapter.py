"""A prioritized step through the TorchRL adapter, beside TorchRL's own buffer with its C++ tree."""

from functools import partial
from typing import Any

import torch
import torchrl._torchrl  # noqa: F401 (if this fails, run benchmarks/build_torchrl_tree.py)
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, TensorDictPrioritizedReplayBuffer

import jitreplay as jr
from benchmarks import workload
from benchmarks.harness import floor_of, race
from benchmarks.peers import core
from benchmarks.report import FLOOR, US, Cell, reporting
from benchmarks.workload import ALPHA, BETA, EPS, SIZES, STEPS
from jitreplay.adapters.torchrl import ReplayBuffer

THEIRS, PLAIN = "TensorDictPrioritizedReplayBuffer", "PrioritizedReplayBuffer, plain dicts"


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
    columns = workload.columns(STEPS)
    sampler = jr.Prioritized(ALPHA, BETA, EPS, normalize="buffer")  # the same weights as TorchRL's
    buffers = {
        US: ReplayBuffer(STEPS, sampler=sampler, td_error="squared"),
        THEIRS: TensorDictPrioritizedReplayBuffer(alpha=ALPHA, beta=BETA, eps=EPS, storage=LazyTensorStorage(STEPS)),
    }
    for buffer in buffers.values():
        buffer.extend(as_tensordict(columns))
    steps = {name: partial(step, buffer) for name, buffer in buffers.items()}
    steps[PLAIN] = partial(core.step, core.TorchRL(columns))
    with reporting("torchrl", "tensordict") as report:
        cells = []
        for n in SIZES:
            calls = {name: partial(call, n, torch.randn(n) ** 2) for name, call in steps.items()}
            cells.append(Cell(f"TorchRL {n}", race({FLOOR: floor_of(calls[US]()), **calls})))
        report.races("µs per call", cells, {cell.label: 3 for cell in cells})


if __name__ == "__main__":
    main()
