"""Handles on a buffer's steps, for other threads and processes: writers of some rings, and further readers."""

import gc
import weakref
from dataclasses import replace
from typing import Any

import numpy as np

from jitreplay.buffer.calls import CLOSED, CommonCalls, ReadCalls, WriteCalls
from jitreplay.delivery.devices import unpickled_overrides
from jitreplay.engine import gating
from jitreplay.engine.config import Config
from jitreplay.engine.parts import Parts, new_reader, new_table, new_writer, reader_bytes
from jitreplay.engine.reader import Reader
from jitreplay.engine.writer import env_numbers
from jitreplay.fields.layout import Layout
from jitreplay.samplers.bans import Handover
from jitreplay.samplers.fifo import blocks
from jitreplay.storage import Arrays
from jitreplay.storage.claims import READERS
from jitreplay.table.flags import admitting_views
from jitreplay.table.halves import Half
from jitreplay.table.table import Table
from jitreplay.utils.arrays import Ids
from jitreplay.utils.checks import check_choice
from jitreplay.utils.commits import commit, finish
from jitreplay.utils.memory import require_memory

_READER_OPTIONS = ("sampler", "views", "device", "transfer", "output", "track_coverage", "seed", "expire")

_HANDLES: "weakref.WeakKeyDictionary[Table, weakref.WeakSet[CommonCalls]]" = weakref.WeakKeyDictionary()
_PICKLED: "weakref.WeakSet[Table]" = weakref.WeakSet()  # those of which a handle was


class BufferWriter(WriteCalls):
    """Adds to some rings of a buffer, as the buffer itself would. `buffer.writer(...)` makes one.

    It claims its rings at its first write, which cuts the episodes that are open there, and holds them until it is
    closed or its process ends. `where=` and `envs=` choose among its own envs, by position.
    """

    def __init__(self, config: Config, table: Table, envs: Ids, own_reader: Reader | None = None) -> None:
        self._config, self._table, self._envs = config, table, envs
        needs_reader = table.layout is None or blocks(config.sampler)
        self._writer = new_writer(config, table, envs, own_reader if needs_reader else None, is_own=False)
        _note_handle(self)

    @property
    def envs(self) -> tuple[int, ...]:
        """The buffer's envs that it writes to."""
        return tuple(self._envs.ravel().tolist())

    @property
    def num_envs(self) -> int | None:
        """The length of its values' env axis, if they have one."""
        return len(self._envs) if self._envs.ndim else None

    def close(self) -> None:
        """Free its rings for another writer."""
        finish(self._close)

    def _close(self) -> None:
        if self._writer is not CLOSED:
            self._writer.pace.close()
            self._writer.lease.release()
        self._table = self._writer = CLOSED

    def __reduce__(self) -> Any:
        return _reopen_writer, (_for_other_processes(self._config, self._table), self._envs)

    def __repr__(self) -> str:
        return f"<BufferWriter of {f'{len(self._envs):,} envs' if self._envs.ndim else f'env {self._envs}'}>"


class BufferReader(ReadCalls):
    """Samples a buffer's steps, with priorities and a random stream of its own. `buffer.reader(...)` makes one.

    Its state is in no checkpoint. Over `Shared` or `Mapped` storage it can be pickled, and the copy starts afresh, from
    the same seed, and from its exclusions and version.
    """

    def __init__(
        self,
        config: Config,
        table: Table,
        owner: Config,
        beta: float | None = None,
        handover: Handover | None = None,
        half: Half | None = None,
    ) -> None:
        self._config, self._table, self._owner = config, table, owner
        if blocks(config.sampler):
            raise ValueError(
                "writers wait for the buffer's own reader alone, so no other can have Fifo(block=True). "
                "Pass another sampler, as in reader(sampler=Fifo())."
            )
        require_memory("a reader", table.ring.slots * reader_bytes(config), "Use sampler=Uniform().")
        self._reader = new_reader(config, table, Arrays(), half)
        self._reader.assign_beta(beta)
        try:
            table.arrays.claims.join(READERS, self._reader)
            if self._reader.views:
                with table.lock:
                    commit(admitting_views(table))
            if handover is not None:
                gating.start_from(self._reader, handover)
            _note_handle(self)
        except BaseException:
            self._reader.close()
            raise

    def __len__(self) -> int:
        """The number of steps held, or for a half, the number of its own."""
        reader = self._reader
        if reader.half is None:
            return super().__len__()
        with reader.lock:
            reader.catch_up()
            return len(reader.snapshot)

    def split(self, fraction: float, *, seed: int | None = None) -> tuple["BufferReader", "BufferReader"]:
        """Two readers that share none of its episodes, as `ReplayBuffer.split` gives them. A half can be split again.

        Args:
            fraction: The second's share of the episodes.
            seed: Fixes the split, and the samples of both.
        """
        config = replace(self._config, views=self.views)
        return self._reader.with_table(lambda: _halves_of(self._reader, config, self._owner, fraction, seed))

    def close(self) -> None:
        """Stop reading. The buffer and its steps stay, and so do the batches that were drawn."""
        finish(self._close)

    def _close(self) -> None:
        if self._reader is not CLOSED:
            self._reader.close()
        self._table = self._reader = CLOSED

    def __reduce__(self) -> Any:
        options = {name: getattr(self._config, name) for name in _READER_OPTIONS} | {"views": self.views}
        owner, reader = _for_other_processes(self._owner, self._table), self._reader
        return _reopen_reader, (owner, options, reader.assigned_beta, gating.handover_of(reader), reader.half)

    def __repr__(self) -> str:
        half = "" if self._reader is CLOSED or self._reader.half is None else "a half of "
        return f"<BufferReader of {half}{self.capacity:,} steps, with {self.sampler}>"


def lend_writer(parts: Parts, envs: Any) -> BufferWriter:
    chosen = parts.config.every_env if envs is None else env_numbers(envs, parts.config.envs)
    if not chosen.size:
        raise ValueError("a writer needs at least one env")
    parts.writer.lease.make_way(chosen.ravel())
    return BufferWriter(parts.lend(), parts.table, chosen, parts.reader)


def lend_reader(parts: Parts, options: dict[str, Any]) -> BufferReader:
    if unknown := options.keys() - set(_READER_OPTIONS):
        raise TypeError(f"reader() has no argument {min(unknown)!r}. It takes {', '.join(_READER_OPTIONS)}.")
    if "output" in options and check_choice("output", options["output"], "torch", "numpy") == "numpy":
        options = {"device": "cpu", "transfer": "auto"} | options
    owner = parts.lend()
    beta = None if "sampler" in options else parts.reader.assigned_beta
    return BufferReader(replace(owner, **options), parts.table, owner, beta, gating.handover_of(parts.reader))


def lend_halves(parts: Parts, fraction: Any, seed: Any) -> tuple[BufferReader, BufferReader]:
    config = replace(parts.config, fields=parts.table.nest, views=parts.reader.views)
    halves = _halves_of(parts.reader, config, config, fraction, seed)
    parts.lend()
    return halves


def _halves_of(
    reader: Reader, config: Config, owner: Config, fraction: Any, seed: Any
) -> tuple[BufferReader, BufferReader]:
    """Their random streams follow from the split's seed."""
    halves, handover = gating.split(reader, fraction, seed), gating.handover_of(reader)
    seeds = [None, None] if seed is None else np.random.SeedSequence(int(seed)).generate_state(2).tolist()
    first, second = (
        BufferReader(replace(config, seed=its_seed), reader.table, owner, reader.assigned_beta, handover, half)
        for half, its_seed in zip(halves, seeds, strict=True)
    )
    return first, second


def _note_handle(handle: CommonCalls) -> None:
    with handle._table.lock:
        _HANDLES.setdefault(handle._table, weakref.WeakSet()).add(handle)


def _count_open_handles(table: Table) -> int:
    return sum(handle._table is table for handle in _HANDLES.get(table, ()))


def require_no_handles(call: str, table: Table) -> None:
    """Refuse a call that replaces the table, whose lock is held."""
    if table in _PICKLED:
        raise ValueError(
            f"{call} is refused once a writer or a reader has been pickled, since its copies would be left behind. "
            "Save the buffer, and load it with capacity=."
        )
    if _count_open_handles(table):
        gc.collect()  # only a cycle may be keeping them
    if count := _count_open_handles(table):
        raise ValueError(
            f"{call} would leave this buffer's writers and readers behind. Close them first: {count} open."
        )


def _for_other_processes(config: Config, table: Table) -> Config:
    """What another process needs to reach the table. The buffer's views stay behind, since they may not pickle."""
    if (storage := table.arrays.for_other_processes()) is None:
        raise TypeError("a buffer on the heap can't be reached from another process: make it with storage=Shared()")
    _PICKLED.add(table)
    return replace(config, storage=storage, views=(), device="cpu")


def _visit(config: Config) -> Table:
    table = new_table(config, config.storage.open())
    table.allocate(Layout(config.fields))
    return table


def _reopen_writer(config: Config, envs: Ids) -> BufferWriter:
    return BufferWriter(config, _visit(config), envs)


def _reopen_reader(owner: Config, options: dict[str, Any], *state: Any) -> BufferReader:
    options = options | unpickled_overrides(options["device"])
    return BufferReader(replace(owner, **options), _visit(owner), owner, *state)
