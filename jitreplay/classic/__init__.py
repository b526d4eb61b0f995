"""Drop-in versions of three classes that are often pasted into scripts, each a thin layer on the core."""

from jitreplay.classic.memories import DQNBuffer, ReplayMemory
from jitreplay.classic.sumtree import SumTree

__all__ = ["DQNBuffer", "ReplayMemory", "SumTree"]
