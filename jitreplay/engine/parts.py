"""Put a buffer's parts together: a table, and the readers and writers around it."""

import functools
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
from jitreplay.engine.pacing import UNLIMITED, LimitedPace, Pace
from jitreplay.engine.reader import Reader
from jitreplay.engine.writer import Writer
from jitreplay.fields.declaring import complete
from jitreplay.fields.layout import Layout
from jitreplay.kernels.ring import cut_episodes
from jitreplay.storage import Arrays
from jitreplay.storage.claims import READERS
from jitreplay.table.ring import MAX_CAPACITY
from jitreplay.table.table import Table, step_bytes
from jitreplay.utils.arrays import Ids
from jitreplay.utils.checks import check_int
from jitreplay.utils.commits import commit
from jitreplay.utils.progress import Progress
from jitreplay.utils.stored import as_checkpoint_error


def new_table(config: Config, arrays: Arrays) -> Table:
    slots = config.capacity + config.envs
    bookkeeping = 1 + config.sampler.step_bytes + coverage.STEP_BYTES * config.track_coverage
    what = f"a buffer of {config.capacity:,} steps"
    arrays.require(what, slots * step_bytes(Layout(config.fields)), slots * bookkeeping)
    check_int("capacity", config.capacity, 1, MAX_CAPACITY)
    priorities = config.sampler.prioritized
    return Table(
        arrays, config.capacity, config.envs, config.fields, config.ends, priorities=priorities, bookkeeping=bookkeeping
    )


def new_reader(config: Config, table: Table, arrays: Arrays) -> Reader:
    delivery = new_delivery(table, config.output, config.device, config.transfer)
    delivery.accept(table.layout or Layout(table.declared))
    pace = _new_pace(config, table)
    return Reader(table, arrays, config.sampler, config.views, delivery, config.seed, config.track_coverage, pace)


def new_writer(config: Config, lease: RingLease, batched: bool, reader: Reader | None) -> Writer:
    """`reader` is the buffer's own, which has a say in the fields, if they may still be open."""
    table = lease.table
    accept = (lambda layout: None) if reader is None else reader.accept
    announce = functools.partial(_note_description, config, table)
    largest = config.sampler.largest_priority(config.capacity)
    sink = Appender(lease)
    add_job = sink.add_job if config.rate_limit is None else None
    return Writer(lease, sink, _new_pace(config, table, lease), batched, largest, accept, announce, add_job)


def _new_pace(config: Config, table: Table, lease: RingLease | None = None) -> Pace:
    return UNLIMITED if config.rate_limit is None else LimitedPace(table, config.rate_limit, lease)


def _note_description(config: Config, table: Table, layout: Layout | None) -> None:
    table.arrays.note(write_description(config, table, layout, ()))


class Parts:
    """An empty buffer's parts, or those of a reopened one before it is checked.

    Attributes:
        last_saves: What the latest saves wrote, by folder.
        saving: The folders that it is being saved to.
        check_source: Checks the files of a mapped load, if that hasn't been done.
        lent: Whether a handle has been made.
    """

    def __init__(self, config: Config, arrays: Arrays, *, is_complete: bool) -> None:
        self.config = config
        self.table = table = new_table(config, arrays)
        if is_complete:
            table.allocate(Layout(config.fields))
        self.reader = new_reader(config, table, arrays.for_reader())
        lease = RingLease(table, np.arange(config.envs, dtype=np.int64), is_own=True)
        self.writer = new_writer(config, lease, config.num_envs is not None, self.reader)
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
        fresh: set[str] = set()
        if not stored.config.track_coverage:
            fresh |= self.reader.coverage_arrays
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
        elif open_episodes == "auto":
            table.unverified[:] = table.ring.ends > table.ring.floors
        table.is_viewed[0] = bool(self.reader.views)  # only now, so that what was stored opens as it is
        self.writer.lease.resume()
        commit(*self.reader.pace.paying())
        _note_description(self.config, table, table.layout)
        return self

    def fix_declared_fields(self) -> None:
        """Take them for all the fields that there are, unless an add has settled that. The table's lock is held."""
        if self.table.layout is None:
            self.reader.accept(layout := Layout(complete(self.table.declared)))
            self.writer.allocate(layout)

    def lend(self, envs: Ids | None = None) -> Config:
        """Prepare for a handle, which writes to these envs or reads. Returns what it needs to know."""
        table = self.table
        with table.lock:
            if table.layout is None and table.arrays.outlives_process:
                if not table.declared:
                    raise ValueError(
                        "other processes need to know the fields: declare all of them with fields= or from_env(), "
                        "or add a first step"
                    )
                self.fix_declared_fields()
            if envs is not None:
                self.writer.lease.release()
                table.arrays.claims.take(envs, None)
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
    parts = Parts(replace(config, fields=fields), arrays, is_complete=stored.complete)
    with as_checkpoint_error(where):
        parts.table.restore()
        parts.reader.restore(sampler=True, exact=False)
    for each in (arrays, parts.reader.arrays):
        each.finish_reopening()
    return parts.begin("cut")


def _require_the_same(stored: Description, config: Config, where: object) -> None:
    for name in ("sampler", "capacity", "num_envs", "ends", "track_coverage"):
        saved, given = getattr(stored.config, name), getattr(config, name)
        is_same = stored.is_continued_by(given) if name == "sampler" else saved == given
        if not is_same:
            raise ValueError(
                f"{where} holds a buffer with {name}={saved!r}, so it can't be opened with {given!r}. "
                "To change that, open it as it is, save it, and load it with overrides."
            )
