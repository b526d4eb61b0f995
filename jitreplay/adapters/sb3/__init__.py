"""A replay buffer for Stable-Baselines3's off-policy algorithms, and prioritized forms of DQN, SAC and TD3."""

try:
    import stable_baselines3  # noqa: F401
except ImportError as error:
    raise ImportError(f'{__name__} lacks a library: install jitreplay with its "sb3" extra ({error})') from error

from jitreplay.adapters.sb3.algorithms import PrioritizedDQN, PrioritizedSAC, PrioritizedTD3
from jitreplay.adapters.sb3.buffer import ReplayBuffer

__all__ = ["PrioritizedDQN", "PrioritizedSAC", "PrioritizedTD3", "ReplayBuffer"]
