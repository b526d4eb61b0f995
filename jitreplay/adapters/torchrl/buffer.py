"""The calls of TorchRL's `TensorDictReplayBuffer`, over a jitreplay buffer."""

import functools
import math
import threading
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, NoReturn

import numpy as np

from jitreplay.adapters.torchrl import (
    batches,
    folders,
    indexing,
    keys,
    losses,
    passes,
    priorities,
    trajectories,
    transforms,
    views,
)
from jitreplay.adapters.torchrl.keys import MASK, REWARD, Columns, Key
from jitreplay.buffer import replay as core
from jitreplay.buffer.calls import reader_of
from jitreplay.buffer.cards import Adapter
from jitreplay.buffer.options import ADVICE
from jitreplay.delivery.devices import is_lacking
from jitreplay.engine import editing
from jitreplay.fields import casting
from jitreplay.fields.specs import Field, Frames, plain_field
from jitreplay.samplers import Sampler
from jitreplay.storage import Heap
from jitreplay.table.keeping import Keep
from jitreplay.utils import nests
from jitreplay.utils.arrays import Ids, to_array
from jitreplay.utils.assignments import NO_VALUE, WatchedOptions
from jitreplay.utils.checks import batch_shape, check_bool, check_choice, check_int, check_names
from jitreplay.utils.commits import HoldsBuffer, set_attributes
from jitreplay.utils.extras import needed_by
from jitreplay.utils.messages import describe
from jitreplay.views import NStep, Sequence
from jitreplay.views.nstep import excuse_reward_shape

_NO_SIZE = "no batch size is known: pass batch_size= to the buffer"


class CannotSampleError(ValueError, RuntimeError):
    """TorchRL's scripts catch a `RuntimeError`, and know it by the words that its message starts with."""


class ReplayBuffer(Adapter, HoldsBuffer, WatchedOptions):
    """Takes TensorDicts of steps from a collector, and gives a loss TensorDicts with the same keys.

    Args:
        capacity: Steps over all envs.
        fields: A `Frames` or a `Field` for some keys. The rest keep the shape and dtype that they first come with.
        batch_size: The size of a sample that names none.
        loss: The loss that will be fed. It tells `td_error` and `priority_key`, and must suit the views.
        td_error: Whether the loss writes its error `"squared"` or `"absolute"`. Priorities need this or `loss`.
        priority_key: Where it writes that, if not to `"td_error"`.
        transform: A first transform, as for `append_transform`.
        options: Those of `jitreplay.ReplayBuffer`, except `ends` and `output`.

    Attributes:
        buffer: The `jitreplay.ReplayBuffer` inside, to look at. The first steps may replace it.
        beta: Overrides the sampler's, for annealing.
    """

    shared = False
    _transform: Any = None  # TorchRL's `Compose`, once it is needed
    _assignable = ("batch_size", "beta")
    _advice = ADVICE | {"transform": "Use append_transform().", "views": "Assign .buffer.views."}

    def __init__(
        self,
        capacity: int | float,
        fields: Mapping[Any, Any] | None = None,
        *,
        batch_size: int | None = None,
        loss: Any = None,
        td_error: str | None = None,
        priority_key: str | tuple[str, ...] | None = None,
        transform: Any = None,
        **options: Any,
    ) -> None:
        with needed_by("the TorchRL adapter", extra="torchrl"):
            from tensordict import TensorDict
        if refused := options.keys() & {"ends", "output"}:
            raise TypeError(f"this buffer takes no {min(refused)}=: it reads TorchRL's flags, and gives TensorDicts")
        if isinstance(options.get("keep"), Keep):
            options["keep"].require_order("indexing as TorchRL does")
        if batch_size is not None:
            batch_shape(batch_size)
        if td_error is not None:
            check_choice("td_error", td_error, "squared", "absolute")
        if loss is not None:
            losses.check(loss)
            td_error = td_error or losses.td_error_of(loss)
            priority_key = getattr(loss.tensor_keys, "priority", None) if priority_key is None else priority_key
        self._priority_key = keys.as_key("td_error" if priority_key is None else priority_key)
        self._declared, self._options = keys.declared({} if fields is None else fields), options
        self._weighted = getattr(options.get("sampler"), "prioritized", False) is True
        if self._weighted and td_error is None:
            raise ValueError(
                "priorities need to know what the loss writes: pass loss= for a DQN, SAC, DDPG or TD3 loss, "
                "or say td_error='squared' or td_error='absolute'"
            )
        given = options.get("views")
        given = tuple(given) if isinstance(given, list | tuple) else ()
        views.check(given)
        self._fit = None if loss is None else losses.LossCheck(loss, self._weighted)
        if self._fit is not None:
            self._fit.require(given)
        self.buffer = core.ReplayBuffer(capacity, keys.nest_of(self._declared.items()), **options)
        self._views: object = None  # those that were last checked against the stored keys
        self.batch_size, self._squared = batch_size, td_error == "squared"
        self.beta: float | None = None
        # TorchRL's collectors and trainers look here.
        device = options.get("device", "cpu")
        self.storage = self._storage = SimpleNamespace(device=device, initialized=True, max_size=self.buffer.capacity)
        self._make, self._lock = TensorDict._new_unsafe, threading.RLock()
        self._rings = self.buffer.num_envs or 1
        self._time, self._tails = 0, [""] * self._rings
        self._axes: dict[Key, int] = {}
        if transform is not None:
            self.append_transform(transform)

    def _options_in_force(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("storage", *self._assignable)}
        own |= {"transform": self._transform, "priority_key": self._priority_key, "loss": NO_VALUE}
        return self.buffer._options_in_force() | own | {"td_error": "squared" if self._squared else "absolute"}

    def __len__(self) -> int:
        return len(self.buffer)

    def __repr__(self) -> str:
        return f"<TorchRL adapter of {self.buffer!r}>"

    @property
    def write_count(self) -> int:
        """The steps added since the buffer was last empty."""
        return self._time * self._rings

    @functools.cached_property
    def sampler(self) -> Sampler:
        """The sampler of the buffer inside. TorchRL's trainers take `Epochs` for a `SamplerWithoutReplacement`."""
        passes.introduce_epochs()
        return self.buffer.sampler

    @functools.cached_property
    def transform(self) -> Any:
        """The transforms, as TorchRL's `Compose`."""
        return self._chain()

    def _chain(self) -> Any:
        if self._transform is None:
            self._transform = transforms.new_chain()
        return self._transform

    def append_transform(self, transform: Any, *, invert: bool = False) -> "ReplayBuffer":
        """Run a TorchRL `Transform` or a function on what is read, or with `invert` on what is written."""
        return self.insert_transform(len(self._chain()), transform, invert=invert)

    def insert_transform(self, index: int, transform: Any, *, invert: bool = False) -> "ReplayBuffer":
        """The same, at this place among the transforms."""
        transforms.insert(self._chain(), index, transform, invert)
        return self

    def add(self, data: Any) -> Any:
        """Add one step, or one for each env, and return the ids."""
        ids = self.extend(_tensordict(data).unsqueeze(-1))
        return None if ids is None else ids.squeeze(-1)  # a subclass's `extend` may return nothing

    def extend(self, data: Any, *, update_priority: bool | None = None) -> Any:
        """Add steps shaped (T,) or (envs, T), flattened or not, without the padding that a collector's mask marks.

        Returns their ids, shaped like the data and -1 at padding. Errors in the data become the steps' priorities,
        unless `update_priority` is False.
        """
        import torch

        uses_errors = update_priority is None or check_bool("update_priority", update_priority)
        data = _tensordict(data)
        if self._transform and (data := self._transform.inv(data)) is None:  # a transform is holding the steps back
            return torch.zeros(0, dtype=torch.int64)
        columns, rows, axes, places = self._steps_of(_tensordict(data))
        errors = columns.pop(self._priority_key, None)
        ids = np.full(math.prod(data.shape), -1, np.int64)
        if len(places):
            ids[places] = self._add_steps(columns, rows, axes, errors if uses_errors else None)
        return torch.from_numpy(ids).reshape(data.shape)

    def _add_steps(self, columns: Columns, rows: Any, axes: dict[Key, int], errors: Any) -> Ids:
        count = len(next(iter(columns.values())))
        views.check_keys(self.buffer.views, columns, timed=rows is not None)
        links = trajectories.link(columns, rows, self._rings)
        if links.mismatched_key and self.buffer.views:
            warnings.warn(
                f"in most steps, {keys.label(links.mismatched_key)} differs from its value under 'next' in the step "
                "before, so returns and windows stop there. Add steps in order, and let the policy write to another "
                "key.",
                stacklevel=3,
            )
        with self._lock:
            if "ring_time" in (stored := self.buffer.fields):
                keys.require_same(columns, keys.keys_of(stored))
            buffer = self.buffer if len(self.buffer) else self._buffer_for(columns)
            times = np.tile(self._time + np.arange(count // self._rings), self._rings)
            values = keys.nest_of(columns.items())
            values |= {"terminated": links.terminated.ravel(), "truncated": links.truncated.ravel()}
            values |= {"ring_time": times.astype(np.int32), "next_ring_time": (times + 1).astype(np.int32)}
            priority = self._by_time(self._priorities_of(errors)) if self._weighted and errors is not None else None
            broken = [not head or head != tail for head, tail in zip(links.heads, self._tails, strict=True)]
            if len(buffer) and any(broken):
                _require_fit(buffer, values, count)  # a cut can't be taken back
                buffer.end_episode(broken if buffer.num_envs else None)
            first = indexing.next_id(buffer)
            own = {"_tails": links.tails, "_axes": axes, "_time": self._time + count // self._rings}
            if buffer is not self.buffer:
                own |= {"buffer": buffer, "_views": None}

            def follow() -> None:
                if indexing.next_id(buffer) != first:
                    vars(self).update(own)

            self._change(lambda: buffer.extend(nests.map_leaves(self._by_time, values), priority=priority), follow)
            return indexing.next_id(buffer) - count + np.arange(count).reshape(-1, self._rings).T.ravel()

    def _steps_of(self, data: Any) -> tuple[Columns, Any, dict[Key, int], Ids]:
        """The steps of a batch, env by env.

        Returns their columns; each one's row in `data`, if that has a time axis; the further batch axes of nested
        TensorDicts; and each one's place in the flattened `data`.
        """
        if not data.ndim:
            raise ValueError("extend() needs a time axis, but the data has batch size []. For one step use add().")
        columns, axes = keys.read(data)
        timed, lead = "time" in data.names, tuple(data.shape)
        time, count = data.names.index("time") if timed else data.ndim - 1, math.prod(lead)
        columns = {
            key: np.moveaxis(array, time, data.ndim - 1).reshape(count, *array.shape[data.ndim :])
            for key, array in columns.items()
            if key not in keys.LABELS
        }
        if not columns.keys() - {self._priority_key}:
            raise ValueError(f"a step needs at least one tensor, but the data has the keys {list(data.keys())}")
        rows = np.arange(count) // max(lead[time], 1)
        places = np.moveaxis(np.arange(count).reshape(lead), time, -1).ravel()
        if MASK in columns:
            if columns[MASK].size != count:
                raise ValueError(f"{keys.label(MASK)} must be one flag a step, but has shape {tuple(data[MASK].shape)}")
            real = columns[MASK].ravel() != 0
            columns, rows = {key: array[real] for key, array in columns.items()}, rows[real]
            places = places[real]
        elif self.buffer.num_envs and data.ndim > 1 and count != self._rings * lead[time]:
            raise ValueError(
                f"the data has batch size {list(lead)}, but num_envs={self._rings} needs [{self._rings}, T]"
            )
        if len(rows) % self._rings:
            raise ValueError(
                f"{len(rows):,} steps can't be shared among num_envs={self._rings}. "
                "Leave num_envs out for batches whose envs took different numbers of steps."
            )
        further = {key: n - data.ndim for key, n in axes.items() if n > data.ndim}
        return columns, rows if timed else None, further, places

    def _follow_views(self) -> None:
        """Views can be set on the buffer inside, and a checkpoint can bring steps that were added under others."""
        now = self.buffer.views
        views.check(now)
        if len(self.buffer):
            views.check_keys(now, keys.keys_of(self.buffer.fields), timed=True)
        self._returns, self._windows = (any(isinstance(view, kind) for view in now) for kind in (NStep, Sequence))
        excuse_reward_shape(reader_of(self.buffer).table)  # TorchRL's losses want it, and get no `discount`
        self._views = now

    def _buffer_for(self, columns: Columns) -> core.ReplayBuffer:
        """The buffer, or a new one where it would infer float32 for another dtype, which TorchRL keeps."""
        fields: dict[Key, Field | Frames] = {}
        known = dict(nests.leaves(self.buffer.fields))
        for key, array in columns.items():
            spec = known.get(keys.path_of(key))
            if spec is None and key[0] == "next" and isinstance(self._declared.get(key[1:]), Frames):
                continue
            if array.dtype != np.float32 and (array.dtype.kind == "f" or key[:2] == REWARD):
                if spec is None:
                    fields[key] = Field(array.shape[1:], array.dtype)
                elif isinstance(spec, Frames) and spec.dtype is None:
                    fields[key] = replace(spec, dtype=array.dtype)
        if not fields or "ring_time" in self.buffer.fields:
            return self.buffer
        if not isinstance(self._options.get("storage", Heap()), Heap):
            raise ValueError(f"with this storage, declare what isn't float32: fields={self._declared | fields}")
        nest = keys.nest_of((self._declared | fields).items())
        options: dict[str, Any] = self._options | {"views": self.buffer.views}
        return core.ReplayBuffer(self.buffer.capacity, nest, **options)

    def _by_time(self, array: Any) -> Any:
        if not self.buffer.num_envs:
            return array
        return array.reshape(self._rings, len(array) // self._rings, *array.shape[1:]).swapaxes(0, 1)

    def _priorities_of(self, errors: Any) -> Any:
        largest = self.buffer.sampler.largest_priority(self.buffer.capacity)
        with np.errstate(invalid="ignore"):
            sizes = (np.sqrt if self._squared else np.abs)(errors.astype(np.float64)).reshape(len(errors), -1).max(1)
        invalid = errors[~(sizes <= largest)]
        if len(invalid):
            raise ValueError(f"{keys.label(self._priority_key)} holds {invalid[0]}, which gives no priority")
        return sizes

    def sample(self, batch_size: int | None = None, return_info: bool = False, include_info: bool | None = None) -> Any:
        """A TensorDict of steps, with their ids in `index`, and `priority_weight` if the sampler has priorities.

        `return_info` gives those two in a dict as well, and `include_info=False` leaves them out of the TensorDict.
        """
        include_info = include_info is None or check_bool("include_info", include_info)
        return_info = check_bool("return_info", return_info)
        if (size := self.batch_size if batch_size is None else batch_size) is None:
            raise CannotSampleError(f"batch_size not specified, so {_NO_SIZE} or to sample()")
        if self.buffer.views is not self._views:
            self._follow_views()
        if self._fit is not None:
            self._fit.require(self.buffer.views)
        try:
            batch = self.buffer.sample(size, self.beta)
        except ValueError as error:
            if "buffer is empty" in str(error):
                raise CannotSampleError(f"Cannot sample from an empty storage: {error}") from None
            raise
        data = batches.to_tensordict(
            self._make, batch, self._axes, weighted=self._weighted, returns=self._returns, windows=self._windows
        )
        info = dict(data.select(*keys.LABELS, strict=False)) if return_info else None
        if self._transform:
            data = transforms.forward(self._transform, data)
        if not include_info:
            data = data.exclude(*keys.LABELS)
        return (data, info) if return_info else data

    def __iter__(self) -> Iterator[Any]:
        """Samples without end, or under `Epochs` those of one pass."""
        if self.batch_size is None:
            raise CannotSampleError(f"Cannot iterate over the replay buffer, since {_NO_SIZE}")
        passes.begin(self.buffer)
        is_last = False
        while not is_last:
            data = self.sample()
            is_last = passes.is_over(self.buffer, self.batch_size)  # asked now, since the loop may add or sample too
            yield data

    def __getitem__(self, index: Any) -> Any:
        """Steps without views: by position, by a tensor of ids, or one key of them all."""
        if indexing.is_key(index):
            data = self[:]
            if (value := data.get(index, None)) is None:
                raise KeyError(f"the steps have no key {describe(index)}, only {list(data.keys(True, True))}")
            return value
        with self._lock:
            batch = self.buffer.get(indexing.ids_of(self.buffer, index, self.write_count))
        data = batches.to_tensordict(self._make, batch, self._axes, weighted=False, returns=False, windows=False)
        return transforms.forward(self._transform, data) if self._transform else data

    def __setitem__(self, index: Any, data: Any) -> None:
        """Overwrite the keys that `data` has, in the steps that `buffer[index]` reads."""
        if indexing.is_key(index):
            self.set_(index, data)
            return
        data = self._transform.inv(_tensordict(data)) if self._transform else data
        self._assign(index, keys.read(_tensordict(data))[0])

    def _assign(self, index: Any, columns: Columns) -> "ReplayBuffer":
        with self._lock:
            indexing.assign(self.buffer, indexing.ids_of(self.buffer, index, self.write_count), columns)
        return self

    def set_at_(self, key: Any, value: Any, index: Any) -> "ReplayBuffer":
        """Overwrite one key in some steps. No transform runs."""
        return self._assign(index, {keys.as_key(key): to_array("value", value)})

    def set_(self, key: Any, value: Any) -> "ReplayBuffer":
        """Overwrite one key in every step. No transform runs."""
        return self.set_at_(key, value, slice(None))

    def update_(self, data: Any) -> "ReplayBuffer":
        """Overwrite the keys that `data` has in every step. No transform runs."""
        return self._assign(slice(None), keys.read(_tensordict(data))[0])

    def read_all_in_order(self, end: int | None = None) -> Any:
        """`buffer[:end]`."""
        return self[indexing.first(end)]

    def write_all(self, data: Any, end: int | None = None) -> None:
        """`buffer[:end] = data`, by default as far as the data goes."""
        self[indexing.first(len(_tensordict(data)) if end is None else end)] = data

    def update_tensordict_priority(self, data: Any) -> None:
        """Set priorities from the errors that a loss wrote into a sample. A sampler without any ignores them."""
        if not self._weighted:
            return
        index, errors = _tensordict(data).get("index", None), data.get(self._priority_key, None)
        if index is None or errors is None:
            missing = keys.label(("index",) if index is None else self._priority_key)
            raise ValueError(f"the data lacks {missing}: pass a sample of this buffer that the loss has seen")
        if self.buffer.views is not self._views:
            self._follow_views()
        if self._windows and (mask := data.get(MASK, None)) is not None:
            index = index.masked_fill(~mask, -1)
        self.update_priority(index, errors)

    def update_priority(self, index: Any, priority: Any) -> None:
        """The same for ids, from a sample or from `extend`, and errors. Of several for a step, the largest counts."""
        if self.buffer.views is not self._views:
            self._follow_views()
        index, priority = priorities.as_tensors(index, priority)
        sizes = priorities.sizes(index, priority, self._squared)
        self.buffer.update_priorities(*(priorities.of_windows(index, sizes) if self._windows else (index, sizes)))

    def empty(self, empty_write_count: bool = True) -> None:
        """Drop every step."""
        empty_write_count = check_bool("empty_write_count", empty_write_count)
        with self._lock:
            own = set_attributes(self, _time=0 if empty_write_count else self._time, _tails=[""] * self._rings)
            editing.clear(reader_of(self.buffer), None, own)

    def share(self, shared: bool = True) -> NoReturn:
        """Not offered. A collector with several processes calls it."""
        raise TypeError(
            "other processes can't write to this buffer. Leave replay_buffer= out of the collector, "
            "and call extend() with each batch that it yields."
        )

    def state_dict(self) -> dict[str, Any]:
        """A checkpoint in memory, which `torch.save` can write and `torch.load` reads with its defaults."""
        with self._lock:
            self._settle()
            own = {"time": self._time, "tails": list(self._tails), "axes": [[*key, n] for key, n in self._axes.items()]}
            if learned := transforms.state_of(self._transform):
                own["transforms"] = learned
            return {"buffer": self.buffer.state_dict(), **own}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replace the steps, the priorities and the random stream. The buffer keeps its own arguments."""
        if not isinstance(state, Mapping) or state.keys() - {"transforms"} != {"buffer", "time", "tails", "axes"}:
            raise TypeError(f"the result of this adapter's state_dict() is needed, not {describe(state)}")
        tails, axes = list(check_names("the state's tails", state["tails"])), state["axes"]
        if len(tails) != self._rings:
            raise ValueError(f"the state was saved with num_envs={len(tails)}, but this buffer has {self._rings}")
        if not isinstance(axes, list) or not all(isinstance(each, list) and each for each in axes):
            raise TypeError(f"the state's axes must be a list of lists, not {describe(axes)}")
        axes = {keys.as_key(tuple(key)): check_int("a count of axes", n) for *key, n in axes}
        time = check_int("the state's time", state["time"], 0, 2**62)
        with self._lock:
            learned, old = transforms.state_of(self._transform), core.parts_of(self.buffer)

            def load() -> None:
                transforms.load(self._transform, state.get("transforms"))
                self.buffer.load_state_dict(state["buffer"])

            def follow() -> None:
                is_loaded = core.parts_of(self.buffer) is not old
                transforms.load(self._transform, state.get("transforms") if is_loaded else learned)
                if is_loaded:
                    vars(self).update(_time=time, _tails=tails, _axes=axes, _views=None)

            self._change(load, follow)

    def dumps(self, path: Any) -> None:
        """Write `state_dict()` into the folder `path`, whole or not at all."""
        folders.write(path, self.state_dict())

    def loads(self, path: Any) -> None:
        """Read what `dumps` wrote, as `load_state_dict` does. No code is run from it."""
        self.load_state_dict(folders.read(path))

    # With `dump` too, TorchRL's `Checkpoint` would stop using state dicts, and refuse the checkpoints that hold them.
    save, load = dumps, loads

    def __getstate__(self) -> dict[str, Any]:
        return self._settle() | {"_lock": None, "_fit": None}  # a copy of the loss would not be the one that trains

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.RLock(), _views=None)
        self._storage.max_size = self.buffer.capacity
        if is_lacking(self._storage.device):  # the buffer inside has moved, and warned
            self._storage.device, self._options = "cpu", self._options | {"device": "cpu", "transfer": "auto"}
        if "sampler" in state:
            passes.introduce_epochs()


def _tensordict(data: Any) -> Any:
    from tensordict import TensorDictBase

    if not isinstance(data, TensorDictBase):
        raise TypeError(f"this buffer takes a TensorDict, not {describe(data)}")
    return data


def _require_fit(buffer: core.ReplayBuffer, values: dict[str, Any], count: int) -> None:
    specs = dict(nests.leaves(buffer.fields))
    for path, value in casting.match(buffer.fields, values):
        casting.cast(path, plain_field(specs[path]), value, (count,))
