"""`ReplayBuffer`, which wires a table, its writer and its reader together."""

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn, TypeVar

import numpy as np
from numpy.typing import NDArray

from jitreplay import nests
from jitreplay.batch import Batch, describe
from jitreplay.checks import flag, show, whole
from jitreplay.delivery import new_delivery
from jitreplay.fields import Ends, Layout, declare
from jitreplay.memory import show_bytes
from jitreplay.reader import Reader
from jitreplay.ring import MAX_CAPACITY, MAX_ENVS, filled_share, oldest_ids
from jitreplay.samplers import Sampler, Uniform
from jitreplay.spaces import env_count, fields_of
from jitreplay.storage import Heap, Storage
from jitreplay.table import Table, step_bytes
from jitreplay.views import View
from jitreplay.writer import Writer, merge

_B = TypeVar("_B", bound="ReplayBuffer")


class ReplayBuffer:
    """A store of the latest `capacity` steps. Any call is safe from any thread, and a refused call changes nothing.

    Args:
        capacity: Steps over all envs, rounded up to a multiple of `num_envs`.
        fields: A `Field` for each name, in dicts and tuples that may nest. The first add infers the rest.
        num_envs: If given, each added value has a leading axis of envs, and each env has a ring of its own.
        sampler: Which steps are drawn.
        views: What is read around them. They can be changed at any time, and their order doesn't matter.
        ends: The names of the fields that end an episode.
        storage: Where the bytes live.
        device: Where batches arrive.
        transfer: How they get to a GPU.
        output: `"torch"` for tensors, or `"numpy"`, which never imports torch.
        seed: Repeats a run, given the same calls in the same order.
    """

    def __init__(
        self,
        capacity: int | float,
        fields: Mapping[str, Any] | None = None,
        *,
        num_envs: int | None = None,
        sampler: Sampler = Uniform(),
        views: Sequence[View] = (),
        ends: Ends = Ends(),
        storage: Storage = Heap(),
        device: Any = "cpu",
        transfer: str = "auto",
        output: str = "torch",
        seed: int | None = None,
    ) -> None:
        _require("sampler", sampler, Sampler, "Prioritized()")
        _require("ends", ends, Ends, "Ends(terminated='done', truncated=None)")
        _require("storage", storage, Storage, "Heap()")
        self._num_envs = None if num_envs is None else whole("num_envs", num_envs, 1, MAX_ENVS)
        envs = self._num_envs or 1
        self._capacity = -(-whole("capacity", capacity, 1, 2**62) // envs) * envs
        self._sampler, self._storage, self._output = sampler, storage, output
        declared = Layout(declare({} if fields is None else fields))
        delivery = new_delivery(output, device, transfer)
        delivery.accept(declared)

        arrays = storage.open()
        each = step_bytes(declared) + 1 + sampler.step_bytes
        arrays.require(f"a buffer of {self._capacity:,} steps", (self._capacity + envs) * each)
        whole("capacity", self._capacity, 1, MAX_CAPACITY)
        self._table = Table(arrays, self._capacity, envs, declared.nest, ends, priorities=sampler.prioritized)
        self._reader = Reader(self._table, sampler, views, delivery, seed)
        self._writer = Writer(self._table, num_envs is not None, self._reader.largest_priority, self._reader.accept)

    @classmethod
    def from_env(
        cls: type[_B], env: Any, capacity: int | float, fields: Mapping[str, Any] | None = None, **options: Any
    ) -> _B:
        """A buffer for a Gymnasium env's `obs`, `action`, `reward`, `next_obs` and flags. A vector env sets `num_envs`.

        `fields` overrides those or adds more, as in `{"obs": Frames()}`. As when inferring, float64 becomes float32.
        """
        _require("ends", ends := options.get("ends", Ends()), Ends, "Ends()")
        options.setdefault("num_envs", env_count(env))
        return cls(capacity, fields_of(env, fields, ends), **options)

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
        self._writer.add(named if values is None else merge("add", values, named), where, envs, priority)

    def extend(
        self, columns: Mapping[str, Any] | None = None, /, *, envs: Any = None, priority: Any = None, **named: Any
    ) -> None:
        """Add many steps. Each value has a leading time axis, before the env axis, which may exceed the capacity."""
        self._writer.extend(named if columns is None else merge("extend", columns, named), envs, priority)

    def end_episode(self, envs: Any = None) -> None:
        """Say that these envs (numbers or a mask; by default all) were reset with no flag set, as at a truncation."""
        self._writer.end_episode(envs)

    def sample(self, n: int | tuple[int, int], beta: float | None = None) -> Batch:
        """Draw a batch of `n` rows in random order, or with `(k, n)`, k independent batches along a leading axis.

        `beta` overrides the sampler's exponent for the weights.
        """
        return self._reader.sample(n, beta)

    def update_priorities(self, ids: Any, errors: Any) -> None:
        """Set each step's priority to `abs(error)`. `errors` is shaped like `ids`, or has one more axis of 1.

        Among equal ids the last wins. -1 is skipped, and so are ids that have left the buffer, which `stats()`
        counts. A sampler without priorities checks the arguments and ignores them.
        """
        self._reader.update(ids, errors)

    def masses(self, ids: Any) -> NDArray[np.float64]:
        """What each step is drawn in proportion to, after eps, floor and alpha. It is 0 if the step can't be drawn."""
        return self._reader.masses(ids)

    def ids(self, grid: bool = False) -> NDArray[np.int64]:
        """The held ids, env by env and oldest first; or with `grid`, shaped (T, num_envs), if all envs hold T."""
        return self._reader.ids(flag("grid", grid))

    def get(self, ids: Any) -> Batch:
        """The steps with these ids, of any shape, as they were added. All must still be held."""
        return self._reader.get(ids)

    def assign(self, ids: Any, values: Mapping[str, Any] | None = None, /, **named: Any) -> None:
        """Overwrite fields of these steps, skipping -1 and ids that have left. Among equal ids the last wins."""
        self._reader.assign(ids, named if values is None else merge("assign", values, named))

    def episodes(self) -> NDArray[Any]:
        """A structured array with a row for each held episode, env by env and oldest first.

        Its columns are `env`, `length` and `return` (of the held steps), `end` (`"terminated"`, `"truncated"`,
        `"cut"` or `"open"`), `whole` (whether its first step is still held) and `first_id`.
        """
        return self._reader.episodes()

    def episode(self, i: int) -> Batch:
        """The held steps of row `i` of `episodes()`, in order and without views."""
        return self._reader.episode(i)

    def clear(self) -> None:
        """Drop every step. The fields stay, and no id is ever issued again."""
        self._reader.clear()

    def stats(self) -> dict[str, Any]:
        """Counts of steps held, added and sampled, of updates to stale ids, and the sampler's own figures."""
        ring = self._table.ring
        added = int((ring.ends // ring.envs).sum())
        return {
            "size": len(self),
            "capacity": self.capacity,
            "added": added,
            "nbytes": self.nbytes,
        } | self._reader.stats()

    def close(self) -> None:
        """Free the memory. Batches stay valid, closing again does nothing, and any other use raises."""
        self._table = self._reader = self._writer = _CLOSED

    def __enter__(self: _B) -> _B:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __len__(self) -> int:
        table = self._table
        with table.lock:
            return int((table.ring.ends - oldest_ids(table.ring)).sum()) // table.ring.envs

    @property
    def capacity(self) -> int:
        return self._capacity

    @property
    def num_envs(self) -> int | None:
        return self._num_envs

    @property
    def sampler(self) -> Sampler:
        return self._sampler

    @property
    def ends(self) -> Ends:
        return self._table.ends

    @property
    def views(self) -> tuple[View, ...]:
        return self._reader.views

    @views.setter
    def views(self, views: Sequence[View]) -> None:
        self._reader.set_views(views)

    @property
    def fields(self) -> dict[str, Any]:
        """A copy of the nest of fields: those declared, and after the first add, all of them."""
        table = self._table
        return dict(nests.map_leaves(lambda field: field, table.layout.nest if table.layout else table.declared))

    @property
    def nbytes(self) -> int:
        """The memory that the steps written so far take, with the sampler's share."""
        filled = filled_share(self._table.ring)
        return self._table.nbytes(filled) + self._reader.held.derived.nbytes(filled)

    def __repr__(self) -> str:
        if self._table is _CLOSED:
            return f"<ReplayBuffer of {self.capacity:,} steps, closed>"
        envs = "" if self.num_envs is None else f" in {self.num_envs:,} envs"
        lines = [f"<ReplayBuffer: {len(self):,} of {self.capacity:,} steps{envs}, {show_bytes(self.nbytes)}"]
        lines += [f"sampler: {self.sampler}", *(f"view: {view}" for view in self.views)]
        lines += [f"fields: {', '.join(describe(self.fields)) or 'set by the first add'}"]
        return "\n  ".join(lines) + ">"

    def append(self, *_: object, **__: object) -> NoReturn:
        """Not offered: use `add`."""
        raise TypeError(
            "a ReplayBuffer takes values by name: use add(obs=obs, action=action, ...). "
            "For a buffer of plain tuples, see jitreplay.classic."
        )

    push = store = append


class _Closed:
    def __getattr__(self, name: str) -> NoReturn:
        raise ValueError("the buffer is closed")


_CLOSED: Any = _Closed()


def _require(name: str, value: object, kind: type, example: str) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be an instance such as {example}, not {show(value)}")
