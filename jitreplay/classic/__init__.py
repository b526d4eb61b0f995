"""Drop-in versions of classes that are often pasted into scripts, each a thin layer on the core."""

from jitreplay.classic.memories import DQNBuffer, ReplayMemory
from jitreplay.classic.prioritized import PrioritizedReplayBuffer
from jitreplay.classic.sumtree import SumTree
from jitreplay.classic.transitions import TransitionMemory

__all__ = ["DQNBuffer", "PrioritizedReplayBuffer", "ReplayMemory", "SumTree", "TransitionMemory"]
