"""The calls that a buffer has in common with its handles."""

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn, TypeVar

import numpy as np
from numpy.typing import NDArray

from jitreplay.buffer.cards import HasCard, buffer_card, closed_card
from jitreplay.buffer.looping import LoopCalls
from jitreplay.buffer.options import ADVICE, HasBeta, options_of
from jitreplay.delivery.batch import Batch
from jitreplay.engine import gating, lookups, updating
from jitreplay.engine.config import Config
from jitreplay.engine.moments import moments_of
from jitreplay.engine.prefetching import Batches
from jitreplay.engine.reader import Reader
from jitreplay.engine.writer import Writer, merge_values
from jitreplay.fields.specs import Ends
from jitreplay.kernels.ring import count_held
from jitreplay.samplers import Sampler
from jitreplay.table.ring import filled_share, steps_added
from jitreplay.table.table import Table
from jitreplay.utils import nests
from jitreplay.utils.assignments import NO_VALUE, WatchedOptions
from jitreplay.utils.checks import check_bool
from jitreplay.views import View

_S = TypeVar("_S", bound="CommonCalls")


class _Closed:
    def __getattr__(self, name: str) -> NoReturn:
        raise ValueError("the buffer is closed")


CLOSED: Any = _Closed()


class CommonCalls(WatchedOptions):
    _config: Config
    _table: Table
    _advice = ADVICE

    def _options_in_force(self) -> dict[str, Any]:
        config = self._config
        return options_of(config.sampler, (), config.rate_limit, config) | {"views": NO_VALUE}

    def __len__(self) -> int:
        return count_held(self._table.ring)

    @property
    def capacity(self) -> int:
        return self._config.capacity

    @property
    def num_envs(self) -> int | None:
        return self._config.num_envs

    @property
    def ends(self) -> Ends:
        return self._config.ends

    @property
    def fields(self) -> dict[str, Any]:
        """A copy of the nest of fields: those declared, and after the first add, all of them."""
        return dict(nests.map_leaves(lambda field: field, self._table.nest))

    def close(self) -> None:
        self._table = CLOSED

    def __enter__(self: _S) -> _S:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class WriteCalls(CommonCalls):
    _writer: Writer

    def add(
        self,
        values: Mapping[str, Any] | None = None,
        /,
        *,
        where: Any = None,
        envs: Any = None,
        priority: Any = None,
        **named: Any,
    ) -> None:
        """Add one step, or with `num_envs` one for each env. The values are copied.

        Args:
            values: The fields as a mapping, instead of keywords or beside them.
            where: A mask over the envs. The values are full length, and those of the other envs are ignored.
            envs: The numbers of the envs that the values belong to.
            priority: The step's priority, before alpha: one number, or one for each env.
        """
        writer = self._writer
        with writer.lock:
            if writer.add_at_once(values, named, where, envs, priority):
                return
        writer.add(named if values is None else merge_values("add", values, named), where, envs, priority)

    def extend(
        self, columns: Mapping[str, Any] | None = None, /, *, envs: Any = None, priority: Any = None, **named: Any
    ) -> None:
        """Add many steps. Each value has a leading time axis, before the env axis, which may exceed the capacity."""
        writer = self._writer
        with writer.lock:
            if writer.extend_at_once(columns, named, None, envs, priority):
                return
        writer.extend(named if columns is None else merge_values("extend", columns, named), envs, priority)

    def end_episode(self, envs: Any = None) -> None:
        """Say that these envs (numbers or a mask; by default all) were reset with no flag set, as at a truncation."""
        self._writer.end_episode(envs)

    def append(self, *_: object, **__: object) -> NoReturn:
        """Not offered: use `add`."""
        raise TypeError(
            "a ReplayBuffer takes values by name: use add(obs=obs, action=action, ...). "
            "For a buffer of plain tuples, see jitreplay.classic."
        )

    push = store = append


class ReadCalls(CommonCalls, LoopCalls, HasCard, HasBeta):
    _reader: Reader

    def _options_in_force(self) -> dict[str, Any]:
        config, reader = self._config, self._reader
        options = options_of(config.sampler, reader.views, config.rate_limit, config)
        return options | {"views": reader.views, "beta": reader.beta}

    def _repr_html_(self) -> str:
        title = type(self).__name__
        return (
            closed_card(title, self.capacity)
            if self._table is CLOSED
            else buffer_card(title, self, self._reader, self._config)
        )

    def sample(self, n: int | tuple[int, int], beta: float | None = None) -> Batch:
        """Draw a batch of `n` rows in random order, or with `(k, n)`, k independent batches along a leading axis.

        `beta` overrides the attribute of that name, which is the exponent of the weights.
        """
        reader = self._reader
        with reader.lock:
            batch: Batch | None = reader.sample_at_once(n, beta)
        return reader.sample(n, beta) if batch is None else batch

    def batches(
        self, size: int | tuple[int, int], *, count: int | None = None, prefetch: int = 0, beta: float | None = None
    ) -> Batches:
        """An iterator over `count` samples, or endless ones. With `prefetch`, a thread keeps that many drawn ahead.

        Batch `i + prefetch` is drawn from the state at the moment batch `i` is handed out, so a seed repeats a run.
        """
        return Batches(lambda: self._reader, size, count, prefetch, beta)

    def update_priorities(self, ids: Any, errors: Any) -> None:
        """Set each step's priority to `abs(error)`. `errors` is shaped like `ids`, or has one more axis of 1.

        Among equal ids the last wins. -1 is skipped, and so are ids that have left the buffer, which `stats()`
        counts. A sampler without priorities checks the arguments and ignores them.
        """
        reader = self._reader
        with reader.lock:
            if reader.update_at_once(ids, errors):
                return
        updating.update(reader, ids, errors)

    def masses(self, ids: Any) -> NDArray[np.float64]:
        """What each step is drawn in proportion to, after eps, floor and alpha. It is 0 if the step can't be drawn."""
        return lookups.masses(self._reader, ids)

    def ids(self, grid: bool = False) -> NDArray[np.int64]:
        """The held ids, env by env and oldest first; or with `grid`, shaped (T, num_envs), if all envs hold T."""
        return lookups.held_ids(self._reader, check_bool("grid", grid))

    def newest(self, k: int = 1, env: int | None = None) -> NDArray[np.int64]:
        """The ids of the `k` steps that an env added last, oldest first. With several envs, `env` says which."""
        return lookups.newest(self._reader, k, env)

    def get(self, ids: Any, fields: str | Sequence[str] | None = None, views: bool = False) -> Batch:
        """The steps with these ids, of any shape, as they were added. All must still be held.

        Args:
            fields: The top-level names to return, by default all.
            views: Show the rows as a sample would. The views must be able to serve each id.
        """
        reader = self._reader
        if fields is None and views is False:
            with reader.lock:
                batch: Batch | None = reader.get_at_once(ids)
            if batch is not None:
                return batch
        return lookups.get(reader, ids, fields, views)

    def moments(self, field: str | tuple[str | int, ...]) -> Any:
        """The `Moments` of a field over the steps that are held and not excluded, or a nest of them for a nest.

        `field` is a top-level name, or a path such as `("obs", "position")`.
        """
        return moments_of(self._reader, field)

    def exclude(self, ids: Any) -> None:
        """Never draw these steps, until they are included. They stay stored, and views may read them around others.

        -1 is skipped, and so are ids that have left the buffer.
        """
        gating.exclude(self._reader, ids)

    def include(self, ids: Any) -> None:
        """Undo `exclude` for these steps, which have kept their priorities. An expired step stays expired."""
        gating.include(self._reader, ids)

    def advance(self, version: int | float) -> None:
        """Under `Expire(field=, lag=)`, expire the steps whose field is below `version - lag`. Versions only rise."""
        gating.advance(self._reader, version)

    def episodes(self) -> NDArray[Any]:
        """A structured array with a row for each held episode, env by env and oldest first.

        Its columns are `env`, `length` and `return` (of the held steps), `end` (`"terminated"`, `"truncated"`,
        `"cut"` or `"open"`), `whole` (whether its first step is still held) and `first_id`.
        """
        return lookups.episodes(self._reader)

    def episode(self, i: int) -> Batch:
        """The held steps of row `i` of `episodes()`, in order and without views."""
        return lookups.episode(self._reader, i)

    def sample_counts(self, ids: Any) -> NDArray[np.int64]:
        """How often samples have shown each step, or 0 if it has left. It needs `track_coverage=True`."""
        return lookups.sample_counts(self._reader, ids)

    def stats(self) -> dict[str, Any]:
        """Counts of steps held, added and sampled, of updates to stale ids, and the figures of the other parts."""
        added = steps_added(self._table.ring)
        return {
            "size": len(self),
            "capacity": self.capacity,
            "added": added,
            "nbytes": self.nbytes,
        } | self._reader.stats()

    @property
    def sampler(self) -> Sampler:
        return self._config.sampler

    @property
    def views(self) -> tuple[View, ...]:
        return self._reader.views

    @views.setter
    def views(self, views: Sequence[View]) -> None:
        self._reader.set_views(views)

    @property
    def nbytes(self) -> int:
        """The memory that the steps written so far take, with the sampler's share."""
        reader, filled = self._reader, filled_share(self._table.ring)
        return (
            self._table.nbytes(filled)
            + reader.arrays.nbytes(filled)
            + reader.snapshot.derived.nbytes(filled)
            + len(reader.snapshot.own)
        )


def config_of(buffer: CommonCalls) -> Config:
    return buffer._config


def reader_of(buffer: ReadCalls) -> Reader:
    """The door for the rest of the package to what lies beneath a buffer or a handle. The reader leads to the table."""
    return buffer._reader
