"""A replay buffer that TorchRL's collectors fill and its losses train from. It needs the `torchrl` extra."""

from jitreplay.adapters.torchrl.buffer import ReplayBuffer

__all__ = ["ReplayBuffer"]
