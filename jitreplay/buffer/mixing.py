"""Batches that hold fixed shares of several buffers."""

import math
import sys
import threading
from collections.abc import Mapping, Sized
from types import MappingProxyType
from typing import Any

import numpy as np

from jitreplay.delivery.batch import Batch, host_ids
from jitreplay.delivery.joining import WEIGHTS, SourceRows, device_of, join
from jitreplay.kernels.uniform import permute
from jitreplay.samplers import Sampler
from jitreplay.utils import nests
from jitreplay.utils.arrays import Ids, to_int_array
from jitreplay.utils.checks import batch_shape, check_float, check_int, check_names, first_rng_state
from jitreplay.utils.memory import require_memory
from jitreplay.utils.messages import describe
from jitreplay.utils.nests import Path, label
from jitreplay.utils.priorities import check_errors, to_update_arrays

MAX_SOURCES = 16

_SHIFT = 59  # a mixed id is its source's position, in bits 59 to 62, above the source's own id
_OWN_BITS = 2**_SHIFT - 1
_STEP_IDS: Path = ("step_ids",)
_ALIKE = "The sources of a mix need the same fields and views."


class Mix:
    """Draws from several sources as from one buffer. Make one with `mix`. Any call is safe from any thread."""

    def __init__(self, sources: Mapping[str, tuple[Any, float]], *, seed: int | None = None) -> None:
        if not isinstance(sources, Mapping):
            raise TypeError(f"sources must be a dict such as {{'a': (a, 0.5), 'b': (b, 0.5)}}, not {describe(sources)}")
        if not 1 <= len(sources) <= MAX_SOURCES:
            raise ValueError(f"a mix takes from 1 to {MAX_SOURCES} sources, not {len(sources):,}")
        self._names = tuple(sources)
        self._sources = tuple(_checked_source(name, entry) for name, entry in sources.items())
        self._shares = self._checked_shares({name: entry[1] for name, entry in sources.items()})
        self._owed = [0.0] * len(sources)  # the rows that each source's shares came to, less those it was given
        self._rng = first_rng_state(seed)
        self._lock = threading.RLock()

    @property
    def names(self) -> tuple[str, ...]:
        """The sources' names. `batch.source` holds positions in this."""
        return self._names

    @property
    def sources(self) -> Mapping[str, Any]:
        return MappingProxyType(dict(zip(self._names, self._sources, strict=True)))

    @property
    def shares(self) -> Mapping[str, float]:
        """Each source's share of a batch. Assign a dict of all of them to change them."""
        return MappingProxyType(dict(zip(self._names, self._shares, strict=True)))

    @shares.setter
    def shares(self, shares: Mapping[str, float]) -> None:
        with self._lock:
            self._shares = self._checked_shares(shares)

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
        """Draw `n` shuffled rows, or with `(k, n)`, k such batches. `batch.source` says where each row came from.

        A source gives `n * share` rows. If that isn't whole it is rounded down or up, and later batches make up the
        difference. Each row keeps the weight that its source gave it, and `beta` is passed on to them all.
        """
        shape = batch_shape(n)
        require_memory("a batch of this size", 16 * math.prod(shape), "Draw fewer rows at a time.")
        with self._lock:
            for name, source, share in zip(self._names, self._sources, self._shares, strict=True):
                if share and isinstance(source, Sized) and not len(source):
                    raise ValueError(f"source {name!r} is empty: add steps to it, or set its share to 0 until then")
            counts, owed = _apportion(self._shares, self._owed, math.prod(shape[:-1]), shape[-1])
            parts, order = self._draw_one(counts[0], beta) if len(shape) == 1 else self._draw_many(counts, beta)
            for part in parts[1:]:
                self._compare(parts[0], part)
            rng = np.array([self._rng], np.int64)
            for start in range(0, len(order), shape[-1]):
                permute(rng, order[start : start + shape[-1]])
            batch = join(parts, order.reshape(shape))
            self._rng, self._owed = int(rng[0]), owed
            return batch

    def _draw_one(self, counts: list[int], beta: Any) -> tuple[list[SourceRows], Ids]:
        parts = []
        for source, count in enumerate(counts):
            while count:  # a pass's last batch may be short, and the next pass fills it up
                parts.append(self._draw(source, (count,), beta))
                count -= len(parts[-1].ids)
        return parts, np.arange(sum(counts), dtype=np.int64)

    def _draw_many(self, counts: list[list[int]], beta: Any) -> tuple[list[SourceRows], Ids]:
        """The parts, and where each batch's rows lie in them. A source has at most two counts, so two draws."""
        parts, owners = [], []
        for source, column in enumerate(zip(*counts, strict=True)):
            for count in sorted(set(column) - {0}):
                batches = [batch for batch, wanted in enumerate(column) if wanted == count]
                parts.append(self._draw(source, (len(batches), count), beta))
                owners.append(np.repeat(batches, count))
        return parts, np.concatenate(owners).argsort(kind="stable").astype(np.int64, copy=False)

    def _draw(self, position: int, shape: tuple[int, ...], beta: Any) -> SourceRows:
        name, source, n = self._names[position], self._sources[position], shape if len(shape) > 1 else shape[0]
        try:
            batch = source.sample(n) if beta is None else source.sample(n, beta=beta)
        except ValueError as error:
            raise ValueError(f"source {name!r}: {error}") from error
        if not isinstance(batch, Batch):
            raise TypeError(f"source {name!r} must give a jitreplay.Batch, not {describe(batch)}")
        _refuse_source_field(name, vars(batch))
        ids = to_int_array("ids", host_ids(batch))  # `batch.ids` would go to the device and back
        if ids.shape != shape and not (ids.ndim == len(shape) == 1 and 0 < len(ids) < shape[0]):
            raise ValueError(f"source {name!r} was asked for a batch of {n}, but gave one of {batch.batch_size}")
        if (ids + 1).view(np.uint64).max() > 2**_SHIFT:
            raise ValueError(f"source {name!r} must give ids from -1 to 2**{_SHIFT} - 1, not {describe(ids.tolist())}")
        leaves: dict[Path, Any] = {}
        for key, value in vars(batch).items():
            if hasattr(value, "dtype"):  # far quicker than finding that it is no container
                leaves[key,] = value
            else:
                leaves.update(nests.leaves(value, (key,)))
        leaves[WEIGHTS] = batch.weights
        # -1 has every bit set, so a tag leaves it as it is. A stored field named `step_ids` is the user's own data.
        tag = position << _SHIFT
        if tag and _STEP_IDS in leaves and "step_ids" not in getattr(source, "fields", ()):
            leaves[_STEP_IDS] = leaves[_STEP_IDS] | tag
        if len(shape) > 1:
            leaves = {path: leaf.reshape(ids.size, *leaf.shape[2:]) for path, leaf in leaves.items()}
        return SourceRows(position, batch, leaves, ids.ravel() | tag)

    def _compare(self, first: SourceRows, other: SourceRows) -> None:
        """Refuse parts that could only be joined by casting or broadcasting."""
        a, b = self._names[first.source], self._names[other.source]
        if (here := device_of(first.leaves[WEIGHTS])) != (there := device_of(other.leaves[WEIGHTS])):
            here, there = ("numpy arrays" if place is None else f"tensors on {place}" for place in (here, there))
            raise ValueError(f"source {a!r} gives {here}, but {b!r} gives {there}. Give them one output and device.")
        if first.leaves.keys() != other.leaves.keys():
            path = min(first.leaves.keys() ^ other.leaves.keys(), key=str)
            has, lacks = (a, b) if path in first.leaves else (b, a)
            raise ValueError(f"source {has!r} gives {label(path)}, but {lacks!r} doesn't. {_ALIKE}")
        for path, x in first.leaves.items():
            y = other.leaves[path]
            if x.dtype != y.dtype or x.shape[1:] != y.shape[1:]:
                here, there = (f"{str(v.dtype).removeprefix('torch.')}{list(v.shape[1:])}" for v in (x, y))
                raise ValueError(f"{label(path)} is {here} in source {a!r}, but {there} in {b!r}. {_ALIKE}")

    def update_priorities(self, ids: Any, errors: Any) -> None:
        """Hand each error to the source that its id came from. A refused call changes no buffer."""
        ids, errors = to_update_arrays(self._checked_ids(ids), errors)
        check_errors(errors, sys.float_info.max)
        positions, own = ids >> _SHIFT, ids & _OWN_BITS
        updates = [
            (name, source, own[rows], errors[rows])
            for position, (name, source) in enumerate(zip(self._names, self._sources, strict=True))
            if len(rows := (positions == position).nonzero()[0])
        ]
        # The first update is its own check, so that place goes to a source that can't be asked beforehand.
        updates.sort(key=lambda update: hasattr(update[1], "masses"))
        try:
            for name, source, its_ids, its_errors in updates[1:]:  # noqa: B007 (the handler reads `name`)
                if hasattr(source, "masses"):
                    source.masses(its_ids)
                if isinstance(sampler := getattr(source, "sampler", None), Sampler):
                    check_errors(its_errors, sampler.largest_priority(source.capacity))
            for name, source, its_ids, its_errors in updates:  # noqa: B007
                source.update_priorities(its_ids, its_errors)
        except ValueError as error:
            raise ValueError(f"source {name!r}: {error}") from error

    def split(self, ids: Any) -> dict[str, Ids]:
        """For each source, a mixed batch's ids as that source knows them, with -1 in the other sources' places."""
        ids = self._checked_ids(ids)
        return {name: np.where(ids >> _SHIFT == i, ids & _OWN_BITS, -1) for i, name in enumerate(self._names)}

    def _checked_ids(self, ids: Any) -> Ids:
        array = to_int_array("ids", ids)
        if array.size:
            for value in (int(array.min()), int(array.max())):
                if value < -1 or value >> _SHIFT >= len(self._names):
                    raise ValueError(f"this mix never issued the id {value}. Ids come from its batches.")
        return array

    def state_dict(self) -> dict[str, Any]:
        """The shares, the rounding and the shuffle, as plain values. The sources are saved by themselves."""
        with self._lock:
            return {"names": list(self._names), "shares": self._shares[:], "owed": self._owed[:], "rng": self._rng}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from the `state_dict` of a mix with the same names in the same order."""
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
            self._shares, self._owed, self._rng = shares, owed, rng

    def __getstate__(self) -> dict[str, Any]:
        with self._lock:
            return {key: value for key, value in vars(self).items() if key != "_lock"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.RLock())

    def __repr__(self) -> str:
        return f"<Mix of {', '.join(f'{name} {100 * share:g}%' for name, share in self.shares.items())}>"


def mix(sources: Mapping[str, tuple[Any, float]], *, seed: int | None = None) -> Mix:
    """Sample from several buffers at once: `mix({"offline": (a, 0.5), "online": (b, 0.5)})`.

    Args:
        sources: For each name, anything with `sample` and `update_priorities`, and its share. Shares add up to 1.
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
    if not all(callable(getattr(source, method, None)) for method in ("sample", "update_priorities")):
        raise TypeError(f"source {name!r} must have sample() and update_priorities(), but is {describe(source)}")
    _refuse_source_field(name, getattr(source, "fields", ()))
    return source


def _refuse_source_field(name: str, fields: Any) -> None:
    if "source" in fields:
        raise ValueError(f"source {name!r} has a field named 'source', which a mix's batches use. Rename the field.")


def _apportion(shares: list[float], owed: list[float], k: int, n: int) -> tuple[list[list[int]], list[float]]:
    """Each source's rows in each of k batches of n, and what it is owed after them.

    All get the whole part of `n * share`. The spare rows go to those owed most, among the ones with a fraction left.
    """
    total = math.fsum(shares)
    quotas = [n * share / total for share in shares]
    quotas = [round(q) if abs(q - round(q)) < n * 1e-15 else q for q in quotas]  # 100 * 0.29 is just under 29
    floors = [int(quota) for quota in quotas]
    uneven = [i for i, quota in enumerate(quotas) if quota != floors[i]]
    counts, owed = [floors[:] for _ in range(k)], owed[:]
    for batch in counts:
        for i in uneven:
            owed[i] += quotas[i] - floors[i]
        for i in sorted(uneven, key=owed.__getitem__, reverse=True)[: n - sum(floors)]:
            batch[i] += 1
            owed[i] -= 1
    return counts, owed
