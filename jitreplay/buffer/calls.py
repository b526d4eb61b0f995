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
        """The number of steps held over all envs, whether or not they can be drawn."""
        return count_held(self._table.ring)

    @property
    def capacity(self) -> int:
        """The most steps that the buffer holds, over all envs."""
        return self._config.capacity

    @property
    def num_envs(self) -> int | None:
        """The length of each added value's env axis, or None if there is no such axis."""
        return self._config.num_envs

    @property
    def ends(self) -> Ends:
        """The names of the fields that end an episode."""
        return self._config.ends

    @property
    def fields(self) -> dict[str, Any]:
        """A copy of the nest of fields: those declared, and after the first add, all of them."""
        return dict(nests.map_leaves(lambda field: field, self._table.nest))

    def close(self) -> None:
        self._table = CLOSED

    def __enter__(self: _S) -> _S:
        """Itself, to be closed at the block's end."""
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
            envs: The numbers of the envs that the values belong to. For one env's number they have no env axis.
            priority: The step's priority, before alpha and at least 0: one number, or one for each env.
            **named: Each field's value: a number, a list, a numpy array of any layout, or a tensor on any device.
                The dtypes of `ml_dtypes` are converted for a field that has one of numpy's.
        """
        writer = self._writer
        with writer.lock:
            if writer.add_at_once(values, named, where, envs, priority):
                return
        writer.add(named if values is None else merge_values("add", values, named), where, envs, priority)

    def extend(
        self, columns: Mapping[str, Any] | None = None, /, *, envs: Any = None, priority: Any = None, **named: Any
    ) -> None:
        """Add many steps. Each value has a leading time axis, before the env axis, which may exceed the capacity.

        Args:
            columns: The fields as a mapping, instead of keywords or beside them.
            envs: The numbers of the envs that the values belong to. For one env's number they have no env axis.
            priority: One number, or one for each step, before alpha.
            **named: Each field's values. A tuple nests fields unless its `Field` was declared, so turn the columns of
                `zip(*steps)` into lists.
        """
        writer = self._writer
        with writer.lock:
            if writer.extend_at_once(columns, named, None, envs, priority):
                return
        writer.extend(named if columns is None else merge_values("extend", columns, named), envs, priority)

    def end_episode(self, envs: Any = None) -> None:
        """Say that some envs were reset with no flag set. Views stop there as at a truncation, and no field changes.

        Args:
            envs: Their numbers, or a mask. By default, all.
        """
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
        if self._table is CLOSED:
            return closed_card(type(self).__name__, self.capacity)
        return buffer_card(type(self).__name__, self, self._reader, self._config)

    def sample(self, n: int | tuple[int, int], beta: float | None = None) -> Batch:
        """Draw a batch, with its rows in random order. It raises `ValueError` if too few steps can be drawn.

        Args:
            n: The number of rows, or `(k, n)` for k independent batches along a leading axis.
            beta: The exponent of the weights, in place of the attribute of that name.
        """
        reader = self._reader
        with reader.lock:
            batch: Batch | None = reader.sample_at_once(n, beta)
        return reader.sample(n, beta) if batch is None else batch

    def batches(
        self, size: int | tuple[int, int], *, count: int | None = None, prefetch: int = 0, beta: float | None = None
    ) -> Batches:
        """An iterator over samples, which can draw them ahead in a thread.

        Args:
            size: The rows of each, or `(k, n)`, as for `sample`.
            count: How many to give. By default it never ends.
            prefetch: How many to keep drawn ahead, up to 64. Batch `i + prefetch` is drawn from the buffer as it is
                when batch `i` is handed out, so a seed repeats a run. A buffer has one iterator that draws ahead at a
                time: a new one ends the last.
            beta: The exponent of the weights. It is an attribute of the iterator, and may be annealed.
        """
        return Batches(lambda: self._reader, size, count, prefetch, beta)

    def update_priorities(self, ids: Any, errors: Any) -> None:
        """Set each step's priority to `abs(error)`. A sampler without priorities checks the arguments and ignores them.

        Args:
            ids: The steps, usually `batch.ids`. Among equal ids the last wins. -1 is skipped, and so are ids that have
                left the buffer, which `stats()["stale_updates"]` counts. An id that was never issued raises.
            errors: Shaped like `ids`, or with one more axis of 1, and maybe a tensor with a gradient. NaN and infinity
                are refused, and so is a mass so large that a full buffer of them would overflow.
        """
        reader = self._reader
        with reader.lock:
            if reader.update_at_once(ids, errors):
                return
        updating.update(reader, ids, errors)

    def masses(self, ids: Any) -> NDArray[np.float64]:
        """What each step is drawn in proportion to, after eps, floor and alpha, as a numpy array.

        Args:
            ids: Of any shape. A step that has left gives 0. So does one that can't be drawn at present, which keeps
                its priority for when it can.
        """
        return lookups.masses(self._reader, ids)

    def ids(self, grid: bool = False) -> NDArray[np.int64]:
        """The ids of the held steps as a numpy array, env by env and oldest first.

        Args:
            grid: Shape them (T, num_envs), which needs every env to hold T steps.
        """
        return lookups.held_ids(self._reader, check_bool("grid", grid))

    def newest(self, k: int = 1, env: int | None = None) -> NDArray[np.int64]:
        """The ids of the steps that an env added last, oldest first.

        Args:
            k: How many. More than the env holds raises.
            env: Whose, which must be given if there are several.
        """
        return lookups.newest(self._reader, k, env)

    def get(self, ids: Any, fields: str | Sequence[str] | None = None, views: bool = False) -> Batch:
        """The steps with these ids, as they were added, with weights of 1.

        It counts as no sample and leaves the random stream as it was, so under `Hindsight` it picks the same goals
        until the buffer is next sampled or added to.

        Args:
            ids: Of any shape. -1 raises, and so does an id that has left the buffer.
            fields: A top-level name, or a list of them in the order wanted. Without views, no other field is read.
            views: Show the rows as a sample would, and let `fields` name the keys that views add. An id that the views
                can't serve raises, such as one where no whole window starts.
        """
        reader = self._reader
        if fields is None and views is False:
            with reader.lock:
                batch: Batch | None = reader.get_at_once(ids)
            if batch is not None:
                return batch
        return lookups.get(reader, ids, fields, views)

    def moments(self, field: str | tuple[str | int, ...]) -> Any:
        """The `Moments` of a field's stored values, without views, over the steps that are held and not excluded.

        It is one pass that takes a few megabytes, and stays accurate for a mean of 1e9 with a spread of 1. This
        process's adds wait for it, and steps that another process overwrites meanwhile are left out. An empty buffer
        raises.

        Args:
            field: A top-level name, or a path such as `("obs", "position")`, of bools, integers, floats or `Frames`.
                A dict or a tuple of fields gives the same nest of results.
        """
        return moments_of(self._reader, field)

    def exclude(self, ids: Any) -> None:
        """Never draw these steps, until they are included. The first call looks at every held step once.

        They stay stored and keep their priorities. `moments` and `audit` leave them out, but a view may still read
        them around another step.

        Args:
            ids: Of any shape. -1 is skipped, and so are ids that have left the buffer.
        """
        gating.exclude(self._reader, ids)

    def include(self, ids: Any) -> None:
        """Undo `exclude` for these steps, which have kept their priorities. An expired step stays expired.

        Args:
            ids: Of any shape. -1 is skipped, and so are ids that have left the buffer.
        """
        gating.include(self._reader, ids)

    def advance(self, version: int | float) -> None:
        """Under `Expire(field=, lag=)`, expire the steps whose field is below `version - lag`, now or later.

        Another reader judges a step by the number that it finds at its next call, so it misses one that was assigned
        over meanwhile.

        Args:
            version: A number within ±2**63 that is no lower than the last. `clear()` keeps the present one.
        """
        gating.advance(self._reader, version)

    def episodes(self) -> NDArray[Any]:
        """A numpy structured array with a row for each held episode, env by env and oldest first. It scans the buffer.

        Its columns are `env`, `length` and `return` (of the held steps), `end` (`"terminated"`, `"truncated"`,
        `"cut"` or `"open"`), `whole` (whether its first step is still held) and `first_id`. `return` is NaN unless
        `reward` is one array a step. `pandas.DataFrame` takes it as it is.
        """
        return lookups.episodes(self._reader)

    def episode(self, i: int) -> Batch:
        """The held steps of one episode, in order and without views. It scans the buffer, as `episodes()` does.

        Args:
            i: Its row in `episodes()`.
        """
        return lookups.episode(self._reader, i)

    def sample_counts(self, ids: Any) -> NDArray[np.int64]:
        """How often samples have shown each step, up to 2**31 - 1. It needs `track_coverage=True`.

        Args:
            ids: Of any shape. -1 gives 0, and so does a step that has left.
        """
        return lookups.sample_counts(self._reader, ids)

    def stats(self) -> dict[str, Any]:
        """A new dict of figures.

        - `size`, `capacity` and `nbytes`, and the steps `added` and rows `sampled` so far.
        - `servable` counts the steps that can be drawn, which leaves out the `excluded` and the `expired`.
          `unservable_steps` counts those that lie in no window of a `Sequence`, or that `Offsets` can't serve.
        - `stale_updates` counts the ids that `update_priorities` was given after they had left.
        - `Prioritized` adds `total_mass` and `max_mass`, `Epochs` adds `passes`, and `Expire(field=)` adds `version`.
        - `track_coverage=True` adds `never_sampled`, `evicted_unseen`, `replay_ratio`, `mean_sample_age` and
          `effective_sample_size`.
        """
        drawing = self._reader.stats()  # first, since catching up may take memory that `nbytes` counts
        added = steps_added(self._table.ring)
        return {"size": len(self), "capacity": self.capacity, "added": added, "nbytes": self.nbytes} | drawing

    @property
    def sampler(self) -> Sampler:
        """Which steps are drawn. It is fixed once the buffer is made."""
        return self._config.sampler

    @property
    def views(self) -> tuple[View, ...]:
        """What is read around each drawn step. Assign a list to change them, at any time."""
        return self._reader.views

    @views.setter
    def views(self, views: Sequence[View]) -> None:
        self._reader.set_views(views)

    @property
    def nbytes(self) -> int:
        """The memory that the steps written so far take, with the sampler's and the views' share."""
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
