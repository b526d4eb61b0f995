"""Contenders that save the standard workload, each filled with the same steps.

`save(folder)` writes into a folder that doesn't exist yet, and returns once the bytes are on the disk. `load(folder)`
returns a new buffer, and the number of steps in it.
"""

import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import from_numpy

import jitreplay as jr
from benchmarks.peers.core import filled_sb3
from benchmarks.workload import ALPHA, BETA, EPS, Columns


def sync(folder: Path) -> None:
    """Make the files and their names last, which no peer does by itself."""
    for path in (*folder.rglob("*"), folder, folder.parent):
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


class Raw:
    """The bytes of a checkpoint, in one plain file."""

    def __init__(self, checkpoint: Path) -> None:
        self.data = b"".join(path.read_bytes() for path in checkpoint.iterdir())

    def save(self, folder: Path) -> None:
        folder.mkdir()
        (folder / "bytes").write_bytes(self.data)
        sync(folder)


class Jitreplay:
    def __init__(self, data: Columns) -> None:
        self.buffer = jr.ReplayBuffer(len(data["obs"]), sampler=jr.Prioritized(ALPHA, BETA, EPS), seed=0)
        self.buffer.extend(data)
        self.buffer.update_priorities(self.buffer.ids(), data["reward"])

    def save(self, folder: Path) -> None:
        self.buffer.save(folder, progress=False)

    def load(self, folder: Path) -> tuple[Any, int]:
        buffer = jr.load(folder, progress=False)
        return buffer, len(buffer)


class Cpprb:
    """It always compresses, and it leaves the priorities out."""

    def __init__(self, data: Columns) -> None:
        import cpprb

        size = len(data["obs"])
        fields = {name: {"shape": column.shape[1:] or 1, "dtype": column.dtype} for name, column in data.items()}
        self.new = lambda: cpprb.PrioritizedReplayBuffer(size, fields, alpha=ALPHA, eps=EPS)
        self.buffer = self.new()
        self.buffer.add(**data)

    def save(self, folder: Path) -> None:
        folder.mkdir()
        self.buffer.save_transitions(str(folder / "steps.npz"))
        sync(folder)

    def load(self, folder: Path) -> tuple[Any, int]:
        buffer = self.new()
        buffer.load_transitions(str(folder / "steps.npz"))
        return buffer, buffer.get_stored_size()


class TorchRL:
    """Its prioritized buffer over a TensorDict. It writes and reads its trees leaf by leaf."""

    def __init__(self, data: Columns) -> None:
        import torchrl._torchrl  # noqa: F401 (if this fails, run benchmarks/build_torchrl_tree.py)
        from tensordict import TensorDict
        from torchrl.data import LazyTensorStorage, PrioritizedReplayBuffer

        logging.getLogger("torchrl").setLevel(logging.WARNING)
        size = len(data["obs"])
        self.new = lambda: PrioritizedReplayBuffer(alpha=ALPHA, beta=BETA, eps=EPS, storage=LazyTensorStorage(size))
        self.buffer = self.new()
        self.buffer.extend(TensorDict({name: from_numpy(column) for name, column in data.items()}, [size]))

    def save(self, folder: Path) -> None:
        self.buffer.dumps(folder)
        sync(folder)

    def load(self, folder: Path) -> tuple[Any, int]:
        buffer = self.new()
        buffer.loads(folder)
        return buffer, len(buffer)


class StableBaselines:
    """The calls behind `save_replay_buffer` and `load_replay_buffer`. It has no priorities."""

    def __init__(self, data: Columns) -> None:
        from stable_baselines3.common import buffers, save_util

        self.buffer, self.pickles = filled_sb3(buffers.ReplayBuffer, data), save_util

    def save(self, folder: Path) -> None:
        folder.mkdir()
        self.pickles.save_to_pkl(folder / "buffer.pkl", self.buffer)
        sync(folder)

    def load(self, folder: Path) -> tuple[Any, int]:
        buffer = self.pickles.load_from_pkl(folder / "buffer.pkl")
        return buffer, buffer.size()


PEERS: dict[str, Callable[[Columns], Any]] = {"cpprb": Cpprb, "TorchRL": TorchRL, "Stable-Baselines3": StableBaselines}
PACKAGES = ("cpprb", "torchrl", "stable-baselines3")
