"""A fast, small and strict experience replay buffer for reinforcement learning."""

from jitreplay import classic
from jitreplay.batch import Batch
from jitreplay.buffer import ReplayBuffer
from jitreplay.fields import Ends, Field
from jitreplay.samplers import Epochs, Prioritized, Ranked, Uniform
from jitreplay.storage import Heap
from jitreplay.sumtree import SumTree
from jitreplay.views import Hindsight, NStep, Sequence, sequence_priority

__version__ = "0.1.0"

__all__ = [
    "Batch",
    "Ends",
    "Epochs",
    "Field",
    "Heap",
    "Prioritized",
    "Ranked",
    "ReplayBuffer",
    "SumTree",
    "Uniform",
    "classic",
    "Hindsight", "NStep", "Sequence", "sequence_priority",
]
