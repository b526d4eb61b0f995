"""Whatever can be sampled, as a torch `IterableDataset` of whole batches."""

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
from jitreplay.buffer.mixing import Mix
from jitreplay.buffer.replay import ReplayBuffer, parts_of
from jitreplay.buffer.sources import uses_steps_up
from jitreplay.delivery.batch import Batch, register_pytree_of
from jitreplay.fields.ragged import RaggedArray, map_ragged
from jitreplay.samplers import Epochs
from jitreplay.utils import nests
from jitreplay.utils.assignments import WatchedOptions
from jitreplay.utils.checks import batch_shape, check_int
from jitreplay.utils.messages import describe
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
        vars(self).update(nests.map_leaves(_with_tensors, fields))
        self.ids, self.weights = default_convert([self.ids, self.weights])  # type: ignore[no-untyped-call]


def _with_tensors(leaf: Any) -> Any:
    """The loader has converted all other leaves."""
    return map_ragged(default_convert, leaf) if isinstance(leaf, RaggedArray) else leaf


def _refuse_to_stack(*_: object, **__: object) -> None:
    raise ValueError("a buffer's dataset gives whole batches, so its loader needs DataLoader(dataset, batch_size=None)")


default_collate_fn_map[_LoadedBatch] = _refuse_to_stack
MutableMapping.register(_LoadedBatch)
register_pytree_of(_LoadedBatch)


class BufferDataset(IterableDataset[Batch], WatchedOptions):
    """Made by `dataset(...)`. With no workers it is its owner that samples, and otherwise readers in each worker."""

    def __init__(self, buffer: Any, batch_size: Any, count: Any, beta: Any) -> None:
        self._shape = batch_shape(batch_size)
        self._size: Any = self._shape if len(self._shape) > 1 else self._shape[0]
        if isinstance(buffer, ReadCalls):
            reader_of(buffer).state.check_shape(self._shape)
        self._buffer = buffer
        self._count = None if count is None else check_int("count", count, 0, 2**62)
        self._beta = check_beta(beta)
        self._own: BufferReader | Mix | None = None  # a persistent worker goes on where it stopped
        for source in _sources_of(buffer):
            if _is_shared(source) and source.fields:
                parts_of(source).lend()  # a forked worker can't fix the fields

    def _options_in_force(self) -> dict[str, Any]:
        return {"buffer": self._buffer, "batch_size": self._size, "count": self._count, "beta": self._beta}

    def __len__(self) -> int:
        if self._count is None:
            raise TypeError("an endless dataset has no length: pass count=")
        return self._count

    def __getstate__(self) -> dict[str, Any]:
        if get_spawning_popen() is None:
            return vars(self)
        for source in _sources_of(self._buffer):
            _refuse_using_up(source)
        sources = [
            source.reader(device="cpu", transfer="auto") if _is_shared(source) else source
            for source in _sources_of(self._buffer)
        ]
        return vars(self) | {"_buffer": _with_sources(self._buffer, sources, None)}

    def __iter__(self) -> Iterator[Batch]:
        worker = get_worker_info()
        number, workers, source = 0, 1, self._buffer
        if worker is not None:
            if self._own is None:
                self._own = _for_worker(self._buffer, worker)
            number, workers, source = worker.id, worker.num_workers, self._own
        shares_passes = _shares_passes(source)
        for turn in itertools.count() if self._count is None else range(self._count):
            if turn % workers == number:
                batch = source.sample(self._size, self._beta)
                yield _LoadedBatch(vars(batch), batch.ids, batch.weights)
            elif shares_passes:
                self._skip(source)

    def _skip(self, source: ReadCalls) -> None:
        """Pass over another worker's batch, without gathering it."""
        reader, rows = reader_of(source), math.prod(self._shape)
        with reader.lock:
            reader.catch_up()
            reader.state.draw(np.empty(rows, np.int64), np.empty(rows), self._shape[-1])


def _sources_of(owner: Any) -> list[Any]:
    return list(owner.sources.values()) if isinstance(owner, Mix) else [owner]


def _with_sources(owner: Any, sources: list[Any], seed: int | None) -> Any:
    """What stands for `owner` once these stand for its `_sources_of`."""
    if not isinstance(owner, Mix):
        return sources[0]
    shares = owner.shares
    return Mix({name: (source, shares[name]) for name, source in zip(shares, sources, strict=True)}, seed=seed)


def _is_shared(source: Any) -> bool:
    return isinstance(source, ReplayBuffer) and reader_of(source).table.arrays.outlives_process


def _refuse_using_up(source: Any) -> None:
    if uses_steps_up(source):
        raise ValueError(
            "each of a DataLoader's workers would count draws for itself, so Fifo and Expire(uses=) refuse them. "
            "Use num_workers=0, or buffer.batches(size, prefetch=2)."
        )


def _shares_passes(owner: Any) -> bool:
    """Whether all workers follow one order, and take turns in it."""
    return isinstance(owner, ReadCalls) and isinstance(owner.sampler, Epochs)


def _for_worker(owner: Any, worker: Any) -> Any:
    sources = _sources_of(owner)
    if isinstance(owner, Mix):
        seeds = np.random.default_rng(worker.seed).integers(2**63, size=len(sources)).tolist()
    else:
        seeds = [worker.seed - worker.id if _shares_passes(owner) else worker.seed]
    readers = [_reader_for_worker(source, seed) for source, seed in zip(sources, seeds, strict=True)]
    if worker.id == 0 and any(reader.sampler.prioritized for reader in readers):
        warnings.warn(
            "a DataLoader's workers keep priorities of their own, which update_priorities() doesn't reach. "
            "Use num_workers=0, or buffer.batches(size, prefetch=2).",
            stacklevel=2,
        )
    return _with_sources(owner, readers, worker.seed)


def _reader_for_worker(source: Any, seed: int) -> BufferReader:
    _refuse_using_up(source)
    if isinstance(source, ReplayBuffer):
        reader = source.reader(seed=seed, device="cpu", transfer="auto")
        if not reader_of(source).arrays.outlives_process:  # otherwise its state is still the parent's
            reader_of(reader).inherit_priorities(reader_of(source))
        return reader
    if not isinstance(source, BufferReader):
        raise TypeError(
            f"a DataLoader's workers can read only buffers and their readers, not {describe(source)}. "
            "Use num_workers=0."
        )
    device = str(reader_of(source).delivery.device)
    if device != "cpu":
        raise ValueError(f"a DataLoader's workers draw on the CPU, not on {device}. Use reader(device='cpu').")
    reader_of(source).reseed(seed)
    return source
