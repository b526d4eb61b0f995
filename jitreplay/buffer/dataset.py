"""A buffer as a torch `IterableDataset` of whole batches."""

import itertools
import math
import warnings
from collections.abc import Iterator, MutableMapping
from multiprocessing.context import get_spawning_popen
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset, default_convert, get_worker_info
from torch.utils.data._utils.collate import default_collate_fn_map

from jitreplay.buffer.calls import ReadCalls, reader_of
from jitreplay.buffer.handles import BufferReader
from jitreplay.buffer.replay import parts_of
from jitreplay.delivery.batch import Batch, register_pytree_of
from jitreplay.samplers import Epochs
from jitreplay.utils.checks import batch_shape, check_int
from jitreplay.utils.priorities import check_beta


class _LoadedBatch(Batch):
    """A `DataLoader` rebuilds a mapping from its keys, which would lose the ids, unless it can copy and update it."""

    __slots__ = ()

    def __copy__(self) -> "_LoadedBatch":
        return _LoadedBatch(vars(self), self.ids, self.weights)

    def __reduce__(self) -> Any:
        return _LoadedBatch, super().__reduce__()[1]

    @property
    def update(self) -> Any:
        return self._take

    def _take(self, fields: dict[str, Any]) -> None:
        vars(self).update(fields)
        self._ids, self._weights = default_convert([self.ids, self.weights])  # type: ignore[no-untyped-call]


def _refuse_to_stack(*_: object, **__: object) -> None:
    raise ValueError("a buffer's dataset gives whole batches, so its loader needs DataLoader(dataset, batch_size=None)")


default_collate_fn_map[_LoadedBatch] = _refuse_to_stack
MutableMapping.register(_LoadedBatch)
register_pytree_of(_LoadedBatch)


class BufferDataset(IterableDataset[Batch]):
    """Made by `buffer.dataset(...)`. With no workers it is the buffer that samples, and otherwise a reader in each."""

    def __init__(self, buffer: Any, batch_size: Any, count: Any, beta: Any) -> None:
        self._shape = batch_shape(batch_size)
        self._size: Any = self._shape if len(self._shape) > 1 else self._shape[0]
        reader_of(buffer).state.check_shape(self._shape)
        self._buffer = buffer
        self._count = None if count is None else check_int("count", count, 0, 2**62)
        self._beta = check_beta(beta)
        self._own: BufferReader | None = None
        if reader_of(buffer).table.arrays.outlives_process and buffer.fields:
            parts_of(buffer).lend()  # a forked worker can't fix the fields

    def __len__(self) -> int:
        if self._count is None:
            raise TypeError("an endless dataset has no length: pass count=")
        return self._count

    def __getstate__(self) -> dict[str, Any]:
        if get_spawning_popen() is not None and reader_of(self._buffer).table.arrays.outlives_process:
            return vars(self) | {"_buffer": self._buffer.reader(device="cpu", transfer="auto")}
        return vars(self)

    def __iter__(self) -> Iterator[Batch]:
        worker = get_worker_info()
        number, workers = (0, 1) if worker is None else (worker.id, worker.num_workers)
        source: ReadCalls = self._buffer if worker is None else self._reader_for(worker)
        takes_turns = worker is not None and isinstance(source.sampler, Epochs)
        for turn in itertools.count() if self._count is None else range(self._count):
            if turn % workers == number:
                batch = source.sample(self._size, self._beta)
                yield _LoadedBatch(vars(batch), batch.ids, batch.weights)
            elif takes_turns:
                self._skip(source)

    def _reader_for(self, worker: Any) -> ReadCalls:
        """Under `Epochs` all workers follow one order. A persistent worker goes on where it stopped."""
        if self._own is None:
            buffer = self._buffer
            seed = worker.seed - worker.id if isinstance(buffer.sampler, Epochs) else worker.seed
            if isinstance(buffer, BufferReader):
                self._own = buffer
                reader_of(buffer).reseed(seed)
            else:
                self._own = buffer.reader(seed=seed, device="cpu", transfer="auto")
                if not reader_of(buffer).arrays.outlives_process:  # otherwise its state is still the parent's
                    reader_of(self._own).inherit_priorities(reader_of(buffer))
            if buffer.sampler.prioritized and worker.id == 0:
                warnings.warn(
                    "a DataLoader's workers keep priorities of their own, which update_priorities() doesn't reach. "
                    "Use num_workers=0, or buffer.batches(size, prefetch=2).",
                    stacklevel=2,
                )
        return self._own

    def _skip(self, source: ReadCalls) -> None:
        """Pass over another worker's batch, without gathering it."""
        reader, rows = reader_of(source), math.prod(self._shape)
        with reader.lock:
            reader.catch_up()
            reader.state.draw(np.empty(rows, np.int64), np.empty(rows), self._shape[-1])
