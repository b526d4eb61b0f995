"""A replay buffer for Stable-Baselines3's off-policy algorithms, and prioritized forms of DQN, SAC and TD3."""

from jitreplay.utils.extras import needed_by

with needed_by(__name__, extra="sb3"):
    import stable_baselines3  # noqa: F401

from jitreplay.adapters.sb3.algorithms import PrioritizedDQN, PrioritizedSAC, PrioritizedTD3
from jitreplay.adapters.sb3.buffer import ReplayBuffer

__all__ = ["PrioritizedDQN", "PrioritizedSAC", "PrioritizedTD3", "ReplayBuffer"]
