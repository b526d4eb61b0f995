"""Batches that hold fixed shares of several buffers."""

import math
import sys
import threading
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import numpy as np

from jitreplay.buffer.looping import LoopCalls
from jitreplay.buffer.shares import apportion
from jitreplay.buffer.sources import (
    Draw,
    check_source,
    checked_draw,
    is_plain_buffer,
    optional_call,
    rehearse,
    require_alike,
    rows_of,
    uses_steps_up,
    waits_for_steps,
)
from jitreplay.delivery.batch import Batch
from jitreplay.delivery.joiner import MOST_ROWS, Joiner, can_join_like
from jitreplay.delivery.joining import SourceRows, join
from jitreplay.delivery.tags import SOURCE
from jitreplay.kernels.uniform import permute
from jitreplay.samplers import Sampler
from jitreplay.utils.arrays import Floats, Ids, to_int_array
from jitreplay.utils.assignments import NO_VALUE, WatchedOptions
from jitreplay.utils.checks import batch_shape, check_float, check_int, check_names, first_rng_state
from jitreplay.utils.commits import commit, set_attributes
from jitreplay.utils.memory import require_memory
from jitreplay.utils.messages import describe
from jitreplay.utils.priorities import check_beta_of_sample, check_errors, to_update_arrays

MAX_SOURCES = SOURCE.limit


class Mix(LoopCalls, WatchedOptions):
    """Draws from several sources as from one buffer. `mix` makes one. Any call is safe from any thread.

    Add steps to the buffers themselves, and close those. A pickle of a mix includes its sources.

    Args:
        sources: For each of up to 16 names, a source and its share. The shares add up to 1.
        seed: Repeats the shuffle. Which steps a source draws is up to its own seed.
    """

    _uses_steps_up = False  # whether a source does, so that none may draw unless all can; old pickles lack it
    _advice = dict.fromkeys(("beta", "views"), "Assign it to the sources.")

    def __init__(self, sources: Mapping[str, tuple[Any, float]], *, seed: int | None = None) -> None:
        if not isinstance(sources, Mapping):
            raise TypeError(f"sources must be a dict such as {{'a': (a, 0.5), 'b': (b, 0.5)}}, not {describe(sources)}")
        if not 1 <= len(sources) <= MAX_SOURCES:
            raise ValueError(f"a mix takes from 1 to {MAX_SOURCES} sources, not {len(sources):,}")
        self._names = tuple(sources)
        self._sources = tuple(_checked_source(name, entry) for name, entry in sources.items())
        self._uses_steps_up = any(map(uses_steps_up, self._sources))
        self._shares = self._checked_shares({name: entry[1] for name, entry in sources.items()})
        self._owed = [0.0] * len(sources)  # the rows that each source's shares came to, less those it was given
        self._rng = first_rng_state(seed)
        self._lock = threading.RLock()
        self._joiners: dict[int, Joiner] = {}  # by their rows; they hold for the sources that have a share

    def _options_in_force(self) -> dict[str, Any]:
        theirs = dict.fromkeys(("alpha", "beta", "gamma", "sampler", "views", "device", "seed"), NO_VALUE)
        return theirs | {"sources": self.sources, "shares": self.shares}

    @property
    def names(self) -> tuple[str, ...]:
        """The sources' names. `batch.source` holds positions in this."""
        return self._names

    @property
    def sources(self) -> Mapping[str, Any]:
        """Each source, under its name."""
        return MappingProxyType(dict(zip(self._names, self._sources, strict=True)))

    @property
    def shares(self) -> Mapping[str, float]:
        """Each source's share of a batch. Assign a dict of all of them to change them."""
        return MappingProxyType(dict(zip(self._names, self._shares, strict=True)))

    @shares.setter
    def shares(self, shares: Mapping[str, float]) -> None:
        with self._lock:
            values = self._checked_shares(shares)
            if any(new and not old for old, new in zip(self._shares, values, strict=True)):
                self._joiners.clear()
            self._shares = values

    def _checked_shares(self, shares: Any) -> list[float]:
        if not isinstance(shares, Mapping):
            raise TypeError(f"shares must be a dict of a share for each of {list(self._names)}, not {describe(shares)}")
        if set(shares) != set(self._names):
            raise ValueError(f"shares must name each of {list(self._names)}, but names {describe(list(shares))}")
        values = [check_float(f"the share of {name!r}", shares[name], 0, 1) for name in self._names]
        if abs(sum(values) - 1) > 1e-6:
            raise ValueError(f"the shares must add up to 1, but {describe(values)} add up to {sum(values):.7g}")
        return values

    def sample(self, n: int | tuple[int, int], beta: float | None = None) -> Batch:
        """Draw a shuffled batch with one more key, `source`, which holds each row's int64 position in `names`.

        A source gives `n * share` rows. If that isn't whole it is rounded down or up, and the spare rows go to the
        sources that are furthest behind. Under `Epochs`, a pass's short last batch is filled up from the next pass, so
        it may hold a step twice.

        A source that can't draw, or whose batch differs, raises with its name. The mix is then as it was, but the
        draws that other sources had made are spent. No step of a queue, and no use under `Expire`, is spent unless
        each buffer, asked by itself, can give its rows.

        Args:
            n: The number of rows, or `(k, n)` for k batches that each hold the shares.
            beta: Is passed on to every source. Each row keeps the weight that its source gave it.
        """
        shape = batch_shape(n)
        require_memory("a batch of this size", 16 * math.prod(shape), "Draw fewer rows at a time.")
        with self._lock:
            for name, source, share in zip(self._names, self._sources, self._shares, strict=True):
                if share > 0 and _is_empty(name, source) and not waits_for_steps(source):
                    raise ValueError(f"source {name!r} is empty: add steps to it, or set its share to 0 until then")
            counts, owed = apportion(self._shares, self._owed, math.prod(shape[:-1]), shape[-1])
            if self._uses_steps_up:
                self._rehearse(counts, beta)
            rng = np.array([self._rng], np.int64)
            batch = self._draw_one(counts[0], beta, rng) if len(shape) == 1 else self._draw_many(counts, beta, rng)
            vars(self).update(_rng=rng.item(), _owed=owed)  # past `__setattr__`
            return batch

    def _rehearse(self, counts: list[list[int]], beta: Any) -> None:
        check_beta_of_sample(beta)
        for name, source in zip(self._names, self._sources, strict=True):
            places = [i for i, each in enumerate(self._sources) if each is source]  # it may be given twice
            try:
                rehearse(source, [batch[i] for batch in counts for i in places])
            except ValueError as error:
                raise _from_source(name, error) from error

    def _draw_one(self, counts: list[int], beta: Any, rng: Ids) -> Batch:
        draws = []
        for source, count in enumerate(counts):
            while count:  # a pass's last batch may be short, and the next pass fills it up
                draws.append(self._draw(source, (count,), beta))
                count -= draws[-1].rows
        rows = 1 << (sum(counts) - 1).bit_length()
        batch = self._joiners[rows].join([draw.batch for draw in draws], counts, rng) if rows in self._joiners else None
        if batch is None:
            rng[0] = self._rng
            batch = self._join(draws, np.arange(sum(counts), dtype=np.int64), rng)
            drawn_from = [source for source, share in zip(self._sources, self._shares, strict=True) if share]
            if rows <= MOST_ROWS and all(map(is_plain_buffer, drawn_from)) and can_join_like(batch):
                self._joiners[rows] = Joiner(batch, rows)
        return batch

    def _draw_many(self, counts: list[list[int]], beta: Any, rng: Ids) -> Batch:
        """A source has at most two counts among the batches, so two draws."""
        draws, owners = [], []
        for source, column in enumerate(zip(*counts, strict=True)):
            for count in sorted(set(column) - {0}):
                batches = [batch for batch, wanted in enumerate(column) if wanted == count]
                draws.append(self._draw(source, (len(batches), count), beta))
                owners.append(np.repeat(batches, count))
        order = np.concatenate(owners).argsort(kind="stable").astype(np.int64, copy=False)
        return self._join(draws, order.reshape(len(counts), -1), rng)

    def _draw(self, position: int, shape: tuple[int, ...], beta: Any) -> Draw:
        name, source = self._names[position], self._sources[position]
        n = shape if len(shape) > 1 else shape[0]
        try:
            batch = source.sample(n) if beta is None else source.sample(n, beta=beta)
        except ValueError as error:
            raise _from_source(name, error) from error
        return checked_draw(name, position, batch, shape)

    def _join(self, draws: list[Draw], order: Ids, rng: Ids) -> Batch:
        """`order` says where each batch's rows lie in the draws, and is shuffled."""
        parts = self._alike_rows(draws)
        for places in order.reshape(-1, order.shape[-1]):
            permute(rng, places)
        return join(parts, order)

    def _alike_rows(self, draws: list[Draw]) -> list[SourceRows]:
        parts = [rows_of(self._names[draw.position], self._sources[draw.position], draw) for draw in draws]
        for part in parts[1:]:
            require_alike(self._names, parts[0], part)
        return parts

    def get(self, ids: Any) -> Batch:
        """The steps with these ids, without views and with `source`. Only the sources that they come from are asked.

        Args:
            ids: From the mix's own batches, of any shape.
        """
        ids = self._checked_ids(ids)
        if (ids == -1).any():
            raise ValueError("the id -1 is no step")
        positions, own = SOURCE.read(ids.ravel()), SOURCE.strip(ids.ravel())
        asked = np.unique(positions).tolist() or [self._typical_source()]
        parts = self._alike_rows([self._get_from(position, own[positions == position]) for position in asked])
        order = np.empty(ids.size, np.int64)
        order[positions.argsort(kind="stable")] = np.arange(ids.size)
        if ids.ndim == 0:
            return join(parts, order)[0]
        return join(parts, order.reshape(ids.shape))

    def _typical_source(self) -> int:
        """The source that says what the fields are: of those that hold steps, the one with the largest share."""
        by_share = sorted(range(len(self._names)), key=self._shares.__getitem__, reverse=True)
        for position in by_share:
            if not _is_empty(self._names[position], self._sources[position]):
                return position
        return by_share[0]

    def _get_from(self, position: int, ids: Ids) -> Draw:
        name, source = self._names[position], self._sources[position]
        draw = checked_draw(name, position, _ask(name, source, "get", ids), ids.shape)
        if draw.rows < len(ids):
            raise ValueError(f"source {name!r} was asked for {len(ids):,} steps, but gave {draw.rows:,}")
        return draw

    def stats(self) -> dict[str, Any]:
        """Each source's `stats()`, under its name."""
        return {name: _ask(name, source, "stats") for name, source in self.sources.items()}

    def __len__(self) -> int:
        """The sum over its sources, whatever their shares."""
        return sum(_ask(name, source, "__len__") for name, source in self.sources.items())

    def __bool__(self) -> bool:
        """True even when it is empty, and when a source has no length."""
        return True

    def update_priorities(self, ids: Any, errors: Any) -> None:
        """Hand each error to the source that its id came from. A refused call changes no buffer.

        Ids are checked beforehand through a source's `masses`. A source that lacks it is updated first, so with two
        such sources, the second's refusal comes after the first has changed.

        Args:
            ids: From the mix's own batches. -1 is skipped.
            errors: As for `ReplayBuffer.update_priorities`.
        """
        ids, errors = to_update_arrays(self._checked_ids(ids), errors)
        check_errors(errors, sys.float_info.max)
        positions, own = SOURCE.read(ids), SOURCE.strip(ids)
        updates = []
        for position, (name, source) in enumerate(zip(self._names, self._sources, strict=True)):
            rows = (positions == position).nonzero()[0]
            if len(rows):
                updates.append((name, source, own[rows], errors[rows]))
        # The first update is its own check, so that place goes to a source that can't be asked beforehand.
        updates.sort(key=lambda update: hasattr(update[1], "masses"))
        for name, source, its_ids, its_errors in updates[1:]:
            try:
                _check_update(source, its_ids, its_errors)
            except ValueError as error:
                raise _from_source(name, error) from error
        for name, source, its_ids, its_errors in updates:
            try:
                source.update_priorities(its_ids, its_errors)
            except ValueError as error:
                raise _from_source(name, error) from error

    def split(self, ids: Any) -> dict[str, Ids]:
        """For each name, a numpy array of the ids as that source knows them, with -1 in the other sources' places.

        Args:
            ids: From the mix's own batches, of any shape.
        """
        ids = self._checked_ids(ids)
        positions, own = SOURCE.read(ids), SOURCE.strip(ids)
        return {name: np.where(positions == i, own, -1) for i, name in enumerate(self._names)}

    def _checked_ids(self, ids: Any) -> Ids:
        array = to_int_array("ids", ids)
        if array.size:
            for value in (int(array.min()), int(array.max())):
                if value < -1 or SOURCE.read(value) >= len(self._names):
                    raise ValueError(f"this mix never issued the id {value}. Ids come from its batches.")
        return array

    def state_dict(self) -> dict[str, Any]:
        """The shares, the rounding and the shuffle, as plain values. The sources are saved by themselves."""
        with self._lock:
            return {"names": list(self._names), "shares": self._shares[:], "owed": self._owed[:], "rng": self._rng}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue as another mix would have.

        Args:
            state: The `state_dict` of a mix with the same names in the same order.
        """
        if not isinstance(state, Mapping) or set(state) != {"names", "shares", "owed", "rng"}:
            raise ValueError(f"the state must come from a mix's state_dict(), but is {describe(state)}")
        for key in ("names", "shares", "owed"):
            if not isinstance(state[key], list | tuple) or len(state[key]) != len(self._names):
                raise ValueError(f"the state's {key} must list {len(self._names)} sources, not {describe(state[key])}")
        if check_names("the state's names", state["names"]) != self._names:
            raise ValueError(f"the state is of the sources {describe(state['names'])}, not {list(self._names)}")
        shares = self._checked_shares(dict(zip(self._names, state["shares"], strict=True)))
        owed = [check_float("each of the state's owed", rows, -MAX_SOURCES, MAX_SOURCES) for rows in state["owed"]]
        rng = check_int("the state's rng", state["rng"], -(2**63), 2**63 - 1)
        with self._lock:
            commit(set_attributes(self, _joiners={}, _shares=shares, _owed=owed, _rng=rng))

    def __getstate__(self) -> dict[str, Any]:
        with self._lock:
            return {key: value for key, value in vars(self).items() if key not in ("_lock", "_joiners")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.RLock(), _joiners={})

    def __repr__(self) -> str:
        return f"<Mix of {', '.join(f'{name} {100 * share:g}%' for name, share in self.shares.items())}>"


def mix(sources: Mapping[str, tuple[Any, float]], *, seed: int | None = None) -> Mix:
    """Sample from several buffers at once: `mix({"offline": (a, 0.5), "online": (b, 0.5)})`.

    A source need not be a buffer. It needs `sample(n)`, which returns a `Batch` with ids below 2**59, and
    `update_priorities(ids, errors)`, which gets flat numpy arrays. `beta=` and `(k, n)` are passed on only when they
    are used. The mix's `len`, `stats` and `get` need the source's own, and raise a `TypeError` if it has none.

    Args:
        sources: For each of up to 16 names, a source and its share. The shares add up to 1.
        seed: Repeats the shuffle. Which steps a source draws is up to its own seed.
    """
    return Mix(sources, seed=seed)


def _checked_source(name: Any, entry: Any) -> Any:
    if not isinstance(name, str):
        raise TypeError(f"a source's name must be a string, not {describe(name)}")
    if not isinstance(entry, tuple | list) or len(entry) != 2:
        raise TypeError(f"source {name!r} must be a pair such as (buffer, 0.5), not {describe(entry)}")
    source = entry[0]
    if isinstance(source, Mix):
        raise TypeError(f"source {name!r} is a mix, and mixes don't nest. List its sources in this one.")
    check_source(name, source)
    return source


def _check_update(source: Any, ids: Ids, errors: Floats) -> None:
    """Raise what the source's `update_priorities` would, as far as it can be asked."""
    if hasattr(source, "masses"):
        source.masses(ids)
    sampler = getattr(source, "sampler", None)
    if isinstance(sampler, Sampler):
        check_errors(errors, sampler.largest_priority(source.capacity))


def _is_empty(name: str, source: Any) -> bool:
    """A source with no length is taken to hold steps."""
    try:
        return hasattr(source, "__len__") and not len(source)
    except ValueError as error:
        raise _from_source(name, error) from error


def _ask(name: str, source: Any, call: str, *arguments: Any) -> Any:
    """Make a call that a source may lack, and name the source in its refusal."""
    try:
        return optional_call(name, source, call)(*arguments)
    except ValueError as error:
        raise _from_source(name, error) from error


def _from_source(name: str, error: ValueError) -> ValueError:
    return ValueError(f"source {name!r}: {error}")
