"""Put a buffer's parts together: a table, and the readers and writers around it."""

import functools
import os
from collections.abc import Callable, Container
from dataclasses import replace
from typing import Any

import numpy as np

from jitreplay.delivery import new_delivery
from jitreplay.engine import coverage
from jitreplay.engine.appending import Appender
from jitreplay.engine.config import Config
from jitreplay.engine.description import Description, read_description, write_description
from jitreplay.engine.lease import RingLease
from jitreplay.engine.pacing import UNLIMITED, LimitedPace, Pace, QueuePace
from jitreplay.engine.reader import Reader
from jitreplay.engine.writer import Writer
from jitreplay.fields.declaring import complete
from jitreplay.fields.layout import Layout
from jitreplay.kernels.ring import cut_episodes
from jitreplay.samplers.expiry import step_bytes_of
from jitreplay.samplers.fifo import Fifo, blocks
from jitreplay.storage import Arrays
from jitreplay.storage.claims import READERS
from jitreplay.table.bags import BagTable
from jitreplay.table.halves import Half
from jitreplay.table.ring import MAX_CAPACITY
from jitreplay.table.table import Table, step_bytes
from jitreplay.utils.arrays import Ids
from jitreplay.utils.checks import check_int, first_rng_state
from jitreplay.utils.commits import commit
from jitreplay.utils.progress import Progress
from jitreplay.utils.stored import as_checkpoint_error


def new_table(config: Config, arrays: Arrays) -> Table:
    slots, expire = config.capacity + config.rings, config.expire
    bookkeeping = 1 + config.keep.step_bytes + reader_bytes(config) + coverage.STEP_BYTES * config.track_coverage
    what = f"a buffer of {config.capacity:,} steps"
    arrays.require(what, slots * step_bytes(Layout(config.fields)), slots * bookkeeping)
    check_int("capacity", config.capacity, 1, MAX_CAPACITY)
    return (Table if config.keep.keeps_order else BagTable)(
        arrays,
        config.capacity,
        config.rings,
        config.fields,
        config.ends,
        priorities=config.sampler.prioritized,
        bookkeeping=bookkeeping,
        keep=config.keep,
        watched=None if expire is None or expire.field is None else {expire.field: expire},
        blocks=blocks(config.sampler),
    )


def reader_bytes(config: Config) -> int:
    """The most that a reader takes for each step."""
    return config.sampler.step_bytes + step_bytes_of(config.expire)


def new_reader(
    config: Config, table: Table, arrays: Arrays, half: Half | None = None, *, is_gated: bool = False
) -> Reader:
    delivery = new_delivery(table, config.output, config.device, config.transfer)
    delivery.accept(table.layout or Layout(table.declared))
    pace = _new_pace(config, table)
    return Reader(
        table,
        arrays,
        config.sampler,
        config.views,
        delivery,
        config.seed,
        config.track_coverage,
        pace,
        expire=config.expire,
        half=half,
        is_gated=is_gated,
    )


def new_writer(config: Config, table: Table, envs: Ids, reader: Reader | None, *, is_own: bool) -> Writer:
    """`envs` has no axis if values have none. `reader` is the buffer's own, if it has a say in the fields or pace."""
    rings = envs if config.keep.keeps_order else np.zeros_like(envs)
    lease = RingLease(table, np.unique(rings), is_own=is_own)
    accept = (lambda layout: None) if reader is None else reader.accept

    def announce(layout: Layout | None) -> None:
        _note_description(config, table, layout, is_gated=reader is not None and reader.is_gated)

    largest = config.sampler.largest_priority(config.capacity)
    sink = Appender(lease)
    add_job = sink.add_job if config.rate_limit is None else None
    return Writer(lease, sink, _new_pace(config, table, lease, reader), rings, largest, accept, announce, add_job)


def _new_pace(config: Config, table: Table, lease: RingLease | None = None, reader: Reader | None = None) -> Pace:
    if isinstance(config.sampler, Fifo) and config.sampler.block:
        return QueuePace(table, config.sampler, lease, functools.partial(_catch_up, reader))
    return UNLIMITED if config.rate_limit is None else LimitedPace(table, config.rate_limit, lease)


def _catch_up(reader: Reader | None) -> None:
    if reader is not None and reader.arrays.process == os.getpid():
        with reader.lock:
            reader.catch_up()


def _note_description(config: Config, table: Table, layout: Layout | None, *, is_gated: bool) -> None:
    table.arrays.note(write_description(config, table, layout, (), is_gated))


class Parts:
    """An empty buffer's parts, or those of a reopened one before it is checked.

    Attributes:
        last_saves: What the latest saves wrote, by folder.
        saving: The folders that it is being saved to.
        check_source: Checks the files of a mapped load, if that hasn't been done.
        lent: Whether a handle has been made.
    """

    def __init__(self, config: Config, arrays: Arrays, *, is_complete: bool, is_gated: bool = False) -> None:
        self.config = config
        self.table = table = new_table(config, arrays)
        if is_complete:
            table.allocate(Layout(config.fields))
        self.reader = new_reader(config, table, arrays.for_reader(), is_gated=is_gated)
        self.reader.announce_gates = lambda: _note_description(config, table, table.layout, is_gated=True)
        self.writer = new_writer(config, table, config.every_env, self.reader, is_own=True)
        if isinstance(table, BagTable) and not arrays.reopened:
            table.seed[0] = ~first_rng_state(config.seed)  # a stream apart from the reader's
        self.last_saves: dict[Any, Any] = {}
        self.saving: set[Any] = set()
        self.check_source: Callable[[Progress], None] | None = None
        self.lent = self.closed = False
        arrays.claims.join(READERS, self.reader)

    @property
    def kept(self) -> dict[str, Any]:
        return self.table.kept | self.reader.arrays.kept

    def arrays_to_fill(self, stored: Description, saved: Container[str]) -> dict[str, Any]:
        """The kept arrays, but for those of parts that the stored buffer lacked. `saved` names its arrays."""
        fresh = {name for name in self.table.arrays.recent if name not in saved}
        if not stored.config.track_coverage:
            fresh |= self.reader.coverage_arrays
        if (bans := self.reader.bans) is not None:
            fresh |= bans.names_to_start_afresh(stored.config.expire, is_gated=stored.is_gated)
        if not stored.is_continued_by(self.reader.sampler):
            fresh |= self.reader.sampler_arrays
            fresh |= {name for name in self.table.arrays.optional if name not in saved}
        return {name: array for name, array in self.kept.items() if name not in fresh}

    def begin(self, open_episodes: str = "continue") -> "Parts":
        """Start work on the steps that are held now."""
        table = self.table
        if open_episodes == "cut":
            cut_episodes(table.ring, self.writer.lease.envs)
            table.unverified[:] = 0
        elif open_episodes == "auto" and table.keep.keeps_order:
            table.unverified[:] = table.ring.ends > table.ring.floors
        table.is_viewed[0] = bool(self.reader.views)  # only now, so that what was stored opens as it is
        self.writer.lease.resume()
        commit(*self.reader.pace.paying())
        if self.reader.pace.waits_for_rows:
            self.reader.catch_up()  # which tells the writers how far they may go
        _note_description(self.config, table, table.layout, is_gated=self.reader.is_gated)
        return self

    def fix_declared_fields(self) -> None:
        """Take them for all the fields that there are, unless an add has settled that. The table's lock is held."""
        if self.table.layout is None:
            self.reader.accept(layout := Layout(complete(self.table.declared)))
            self.writer.allocate(layout)

    def lend(self) -> Config:
        """Prepare for a handle. Returns what it needs to know."""
        table = self.table
        with table.lock:
            if table.layout is None and table.arrays.outlives_process:
                if not table.declared:
                    raise ValueError(
                        "other processes need to know the fields: declare all of them with fields= or from_env(), "
                        "or add a first step"
                    )
                self.fix_declared_fields()
            self.lent = True
            return replace(self.config, fields=table.nest, views=self.reader.views)

    def close(self) -> None:
        self.closed = True
        self.reader.close()
        self.writer.pace.close()
        self.writer.lease.release()
        self.table.arrays.close()


def build_parts(config: Config, build: Callable[[Arrays], Parts]) -> Parts:
    """Parts in a storage's arrays, of which nothing new is left if that fails."""
    arrays = config.storage.open()
    try:
        return build(arrays)
    except BaseException:
        arrays.abandon()
        raise


def open_parts(config: Config) -> Parts:
    """The parts of a new buffer, or of the one that the storage holds."""
    return build_parts(config, functools.partial(_open_parts, config))


def _open_parts(config: Config, arrays: Arrays) -> Parts:
    if not arrays.reopened:
        return Parts(config, arrays, is_complete=False).begin()
    where = getattr(config.storage, "path", config.storage)
    with as_checkpoint_error(where):
        stored = read_description(arrays.recall())
    _require_the_same(stored, config, where)
    fields = stored.fields_under(config.fields) if stored.complete else stored.config.fields | config.fields
    parts = Parts(replace(config, fields=fields), arrays, is_complete=stored.complete, is_gated=stored.is_gated)
    with as_checkpoint_error(where):
        parts.table.restore()
        parts.reader.restore(sampler=True, exact=False)
    for each in (arrays, parts.reader.arrays):
        each.finish_reopening()
    return parts.begin("cut")


def _require_the_same(stored: Description, config: Config, where: object) -> None:
    for name in ("sampler", "capacity", "num_envs", "ends", "track_coverage", "expire", "keep"):
        saved, given = getattr(stored.config, name), getattr(config, name)
        is_same = stored.is_continued_by(given) if name == "sampler" else saved == given
        if not is_same:
            raise ValueError(
                f"{where} holds a buffer with {name}={saved!r}, so it can't be opened with {given!r}. "
                "To change that, open it as it is, save it, and load it with overrides."
            )
