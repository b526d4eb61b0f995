"""A fast, small and strict experience replay buffer for reinforcement learning."""

from typing import TYPE_CHECKING

from jitreplay import classic, datasets, plots, released_paths
from jitreplay.adapters.recording import record
from jitreplay.buffer.advantages import gae
from jitreplay.buffer.handles import BufferReader, BufferWriter
from jitreplay.buffer.mixing import Mix, mix
from jitreplay.buffer.protocols import Readable, Writable
from jitreplay.buffer.replay import ReplayBuffer, load
from jitreplay.buffer.rollout import RolloutBuffer
from jitreplay.collecting import Collector, Worker, WorkerError, current_worker
from jitreplay.collecting.scenarios import Scenarios
from jitreplay.delivery.batch import Batch
from jitreplay.diagnostics.auditing import audit
from jitreplay.diagnostics.findings import Audit, Finding
from jitreplay.engine.moments import Moments
from jitreplay.engine.pacing import RateLimit, RateLimitError
from jitreplay.engine.prefetching import Batches
from jitreplay.fields.ragged import RaggedArray, pack
from jitreplay.fields.specs import Ends, Field, Frames, Ragged, Text
from jitreplay.samplers import Candidates, CustomSampler, Epochs, Fifo, Prioritized, Ranked, Uniform
from jitreplay.samplers.expiry import Expire
from jitreplay.samplers.sumtree import SumTree
from jitreplay.sharding import ShardedBuffer, ShardedWriter
from jitreplay.storage import Heap, Mapped, Shared
from jitreplay.table.keeping import Best, Newest, Reservoir
from jitreplay.utils.stored import CheckpointError
from jitreplay.views import CustomView, DrawnSteps, Hindsight, NStep, Offsets, Sequence, sequence_priority

if not TYPE_CHECKING:  # which would take any misspelt name for a module
    __getattr__ = released_paths.moved_module

__version__ = "0.1.0"

__all__ = [
    "Audit",
    "Batch",
    "Batches",
    "Best",
    "BufferReader",
    "BufferWriter",
    "Candidates",
    "CheckpointError",
    "Collector",
    "CustomSampler",
    "CustomView",
    "DrawnSteps",
    "Ends",
    "Epochs",
    "Expire",
    "Field",
    "Fifo",
    "Finding",
    "Frames",
    "Heap",
    "Hindsight",
    "Mapped",
    "Mix",
    "Moments",
    "NStep",
    "Newest",
    "Offsets",
    "Prioritized",
    "Ragged",
    "RaggedArray",
    "Ranked",
    "RateLimit",
    "RateLimitError",
    "Readable",
    "ReplayBuffer",
    "Reservoir",
    "RolloutBuffer",
    "Scenarios",
    "Sequence",
    "ShardedBuffer",
    "ShardedWriter",
    "Shared",
    "SumTree",
    "Text",
    "Uniform",
    "Worker",
    "WorkerError",
    "Writable",
    "audit",
    "classic",
    "current_worker",
    "datasets",
    "gae",
    "load",
    "mix",
    "pack",
    "plots",
    "record",
    "sequence_priority",
]
