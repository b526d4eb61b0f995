"""A fast, small and strict experience replay buffer for reinforcement learning."""

from jitreplay import classic, datasets, plots
from jitreplay.adapters.recording import record
from jitreplay.advantages import gae
from jitreplay.auditing import audit
from jitreplay.batch import Batch
from jitreplay.buffer import ReplayBuffer, load
from jitreplay.checks import CheckpointError
from jitreplay.collecting import Collector, Worker, WorkerError, current_worker
from jitreplay.fields import Ends, Field, Frames
from jitreplay.findings import Audit, Finding
from jitreplay.handles import BufferReader, BufferWriter
from jitreplay.mixing import Mix, mix
from jitreplay.pacing import RateLimit, RateLimitError
from jitreplay.prefetching import Batches
from jitreplay.rollout import RolloutBuffer
from jitreplay.samplers import Candidates, CustomSampler, Epochs, Prioritized, Ranked, Uniform
from jitreplay.scenarios import Scenarios
from jitreplay.sharding import ShardedBuffer, ShardedWriter
from jitreplay.storage import Heap, Mapped, Shared
from jitreplay.sumtree import SumTree
from jitreplay.views import Hindsight, NStep, Sequence, sequence_priority

__version__ = "0.1.0"

__all__ = [
    "Audit",
    "Batch",
    "Batches",
    "BufferReader",
    "BufferWriter",
    "Candidates",
    "CheckpointError",
    "Collector",
    "CustomSampler",
    "Ends",
    "Epochs",
    "Field",
    "Finding",
    "Frames",
    "Heap",
    "Hindsight",
    "Mapped",
    "Mix",
    "NStep",
    "Prioritized",
    "Ranked",
    "RateLimit",
    "RateLimitError",
    "ReplayBuffer",
    "RolloutBuffer",
    "Scenarios",
    "Sequence",
    "ShardedBuffer",
    "ShardedWriter",
    "Shared",
    "SumTree",
    "Uniform",
    "Worker",
    "WorkerError",
    "audit",
    "classic",
    "current_worker",
    "datasets",
    "gae",
    "load",
    "mix",
    "plots",
    "record",
    "sequence_priority",
]
