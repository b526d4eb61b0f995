"""A fast, small and strict experience replay buffer for reinforcement learning."""

from jitreplay import classic
from jitreplay.adapters.recording import record
from jitreplay.advantages import gae
from jitreplay.batch import Batch
from jitreplay.buffer import ReplayBuffer
from jitreplay.fields import Ends, Field, Frames
from jitreplay.rollout import RolloutBuffer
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
    "Frames",
    "Heap",
    "Hindsight",
    "NStep",
    "Prioritized",
    "Ranked",
    "ReplayBuffer",
    "RolloutBuffer",
    "Sequence",
    "SumTree",
    "Uniform",
    "classic",
    "gae",
    "record",
    "sequence_priority",
]
