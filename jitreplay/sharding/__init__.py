"""One buffer over the machines of a Ray cluster. Ray is imported at the first use, and never started."""

from jitreplay.sharding.buffer import ShardedBuffer
from jitreplay.sharding.writer import ShardedWriter

__all__ = ["ShardedBuffer", "ShardedWriter"]
