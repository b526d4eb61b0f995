"""`ShardedWriter`, which checks and copies steps as a buffer does, and leaves the rest to its sender."""

from typing import Any

from jitreplay.buffer.calls import CLOSED, WriteCalls
from jitreplay.engine.writer import Writer
from jitreplay.sharding.cluster import Address
from jitreplay.sharding.sender import Sender
from jitreplay.sharding.spec import Spec
from jitreplay.utils import nests
from jitreplay.utils.arrays import Ids
from jitreplay.utils.finalizers import when_collected


class ShardedWriter(WriteCalls):
    """Adds to some rings of a `ShardedBuffer`, from any process on a node of its cluster. `writer(...)` makes one.

    It checks and copies values at the call, and sends them in blocks. A frame that repeats within a block travels once,
    compressed if its `Frames` is. With two blocks in flight to a shard, it waits.

    At its first step it connects its process to the cluster, and claims its rings, which cuts the episodes that are
    open there. If another live writer has one, that step is refused after about two seconds. A pickled copy starts
    afresh.
    """

    def __init__(self, spec: Spec, address: Address, envs: Ids) -> None:
        self._address, self._envs = address, envs
        self._config: Any = spec
        self._sender = sender = Sender(spec, address, envs)
        self._writer = Writer(
            sender.lease,
            sender,
            sender,
            sender.lease.envs.reshape(envs.shape),
            spec.largest_priority,
            lambda layout: None,
            lambda layout: None,
        )
        when_collected(self, self._sender.stopping.set).atexit = False

    @property
    def envs(self) -> tuple[int, ...]:
        """The buffer's envs that it writes to."""
        return tuple(self._envs.ravel().tolist())

    @property
    def num_envs(self) -> int | None:
        """The length of its values' env axis, if they have one."""
        return len(self.envs) if self._envs.ndim else None

    @property
    def fields(self) -> dict[str, Any]:
        """Each field's declaration, by name."""
        return dict(nests.map_leaves(lambda field: field, self._config.fields))

    @property
    def lost_steps(self) -> int:
        """The steps that it couldn't deliver, since their shard was lost."""
        return self._sender.lost_steps

    def __len__(self) -> int:
        """Raises `TypeError`, since only the buffer knows how many steps the shards hold."""
        raise TypeError("a writer doesn't know how many steps the shards hold: use len(buffer)")

    def __bool__(self) -> bool:
        """Always true."""
        return True

    def flush(self) -> None:
        """Send the steps that are waiting, and return once their shards hold them."""
        if self._writer is CLOSED:
            raise ValueError("the buffer is closed")
        self._sender.flush()

    def close(self) -> None:
        """Flush, and free its rings for another writer.

        It raises if the last steps were lost, because the buffer is gone or another writer has the rings.
        """
        self._writer = CLOSED
        self._sender.close()
        fault, self._sender.last_fault = self._sender.last_fault, None
        if fault is not None:
            raise fault

    def __reduce__(self) -> Any:
        return ShardedWriter, (self._config, self._address, self._envs)

    def __repr__(self) -> str:
        envs = f"{len(self.envs):,} envs" if self.num_envs else f"env {self.envs[0]}"
        return f"<ShardedWriter of {envs}>"


def sender_of(writer: ShardedWriter) -> Sender:
    """The door for a collector, whose thread flushes a worker's writer."""
    return writer._sender
