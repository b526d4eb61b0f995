"""The calls of TorchRL's `TensorDictReplayBuffer`, over a jitreplay buffer."""

import functools
import math
import threading
import warnings
from collections.abc import Iterator, Mapping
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
    steps,
    trajectories,
    transforms,
    views,
)
from jitreplay.adapters.torchrl.keys import MASK, Columns, Key
from jitreplay.buffer import replay as core
from jitreplay.buffer.calls import reader_of
from jitreplay.buffer.cards import Adapter
from jitreplay.buffer.options import ADVICE
from jitreplay.delivery.devices import is_lacking
from jitreplay.engine import editing
from jitreplay.samplers import Sampler
from jitreplay.storage import Heap
from jitreplay.table.keeping import Keep
from jitreplay.utils import nests
from jitreplay.utils.arrays import Ids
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


class ReplayBuffer(indexing.IndexCalls, Adapter, HoldsBuffer, WatchedOptions):
    """Takes TensorDicts of steps from a collector, and gives a loss TensorDicts with the same keys.

    Args:
        capacity: Steps over all envs.
        fields: A `Frames` or a `Field` for some keys, as in `{"pixels": Frames(4)}`, which covers `("next", "pixels")`
            too. The rest keep the shape and dtype that they first come with, but with a storage other than `Heap`,
            float64 and float16 keys must be declared.
        batch_size: The size of a sample that names none.
        loss: The loss that will be fed. It tells `priority_key`, and `td_error` too: `"squared"` for `DQNLoss`,
            `DDPGLoss`, `TD3Loss` and a `SACLoss` with a `value_network`, and `"absolute"` for any other `SACLoss`,
            `DiscreteSACLoss` and `DistributionalDQNLoss`. It is checked against the views and the sampler here and at
            each sample, though not by a pickled or copied buffer.
        td_error: Whether the loss writes its error `"squared"`, so that the root is taken, or `"absolute"`. Priorities
            need this or `loss`.
        priority_key: Where it writes that, if not to `"td_error"`. That key isn't stored.
        transform: A first transform, as for `append_transform`.
        **options: Those of `jitreplay.ReplayBuffer`, except `ends` and `output`.

    Attributes:
        buffer: The `jitreplay.ReplayBuffer` inside, for `stats()`, `episodes()` and `masses(index)`. `("next", "x")` is
            its field `next_x`. The first `extend` may replace it.
        beta: Overrides the sampler's, for annealing.
        sampler: The one that was given.
        storage: What TorchRL's collectors and trainers look up: `device`, `initialized` and `max_size`.
        transform: All of the transforms, as TorchRL's `Compose`.
        shared: Always False.
    """

    shared = False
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
        self.buffer: core.ReplayBuffer = core.ReplayBuffer(capacity, keys.nest_of(self._declared.items()), **options)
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
        """The steps held, over all envs."""
        return len(self.buffer)

    def __repr__(self) -> str:
        return f"<TorchRL adapter of {self.buffer!r}>"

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
        """Add a transform after the others, and return the buffer. Transforms don't see `index` and `priority_weight`.

        One may cut windows shorter. After any other change of the batch size, the sample has no `index`, and a sampler
        with priorities raises.

        Args:
            transform: A TorchRL `Transform` or a function. It runs on samples, after the views, and on `buffer[index]`.
                Its inverse runs on what is added, or assigned by index.
            invert: Swap those two, so that it runs on what is written.
        """
        return self.insert_transform(len(self._chain()), transform, invert=invert)

    def insert_transform(self, index: int, transform: Any, *, invert: bool = False) -> "ReplayBuffer":
        """Add a transform among the others, and return the buffer.

        Args:
            index: Its place among them.
            transform: As for `append_transform`.
            invert: Run it on what is written, and its inverse on what is read.
        """
        transforms.insert(self._chain(), index, transform, invert)
        return self

    def add(self, data: Any) -> Any:
        """Add one step, or one for each env, and return the ids.

        Args:
            data: A TensorDict with no time axis.
        """
        ids = self.extend(keys.check_tensordict(data).unsqueeze(-1))
        return None if ids is None else ids.squeeze(-1)  # a subclass's `extend` may return nothing

    def extend(self, data: Any, *, update_priority: bool | None = None) -> Any:
        """Add steps, and return their ids, shaped like the data and -1 at padding. The data gets no `index`.

        Args:
            data: A TensorDict shaped (T,) or (envs, T), flattened or not, with the keys of the first. Padding that
                `("collector", "mask")` marks is dropped.
            update_priority: Unless it is False, errors in the data become the steps' first priorities.
        """
        import torch

        uses_errors = update_priority is None or check_bool("update_priority", update_priority)
        data = keys.check_tensordict(data)
        if self._transform and (data := self._transform.inv(data)) is None:  # a transform is holding the steps back
            return torch.zeros(0, dtype=torch.int64)
        given = steps.read(keys.check_tensordict(data), self.buffer.num_envs, self._priority_key)
        ids = np.full(math.prod(data.shape), -1, np.int64)
        if len(given.places):
            ids[given.places] = self._add_steps(given, uses_errors)
        return torch.from_numpy(ids).reshape(data.shape)

    def _add_steps(self, given: steps.Steps, uses_errors: bool) -> Ids:
        columns, rows, count = given.columns, given.rows, len(given.places)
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
            priority = None
            if self._weighted and uses_errors and given.errors is not None:
                largest = buffer.sampler.largest_priority(buffer.capacity)
                priority = self._by_time(
                    priorities.of_new_steps(given.errors, self._priority_key, self._squared, largest)
                )
            broken = [not head or head != tail for head, tail in zip(links.heads, self._tails, strict=True)]
            if len(buffer) and any(broken):
                steps.require_fit(buffer.fields, values, count)  # a cut can't be taken back
                buffer.end_episode(broken if buffer.num_envs else None)
            first = indexing.next_id(buffer)
            own = {"_tails": links.tails, "_axes": given.axes, "_time": self._time + count // self._rings}
            if buffer is not self.buffer:
                own |= {"buffer": buffer, "_views": None}

            def follow() -> None:
                if indexing.next_id(buffer) != first:
                    vars(self).update(own)

            self._change(lambda: buffer.extend(nests.map_leaves(self._by_time, values), priority=priority), follow)
            return indexing.next_id(buffer) - count + np.arange(count).reshape(-1, self._rings).T.ravel()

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
        fields = steps.fields_to_declare(columns, self.buffer.fields, self._declared)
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

    def sample(self, batch_size: int | None = None, return_info: bool = False, include_info: bool | None = None) -> Any:
        """A TensorDict of steps, with their ids in `index`, and `priority_weight` if the sampler has priorities.

        Args:
            batch_size: By default, the buffer's.
            return_info: Return a pair: the TensorDict, and a dict of those two.
            include_info: False leaves them out of the TensorDict.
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
        """Samples without end, or under `Epochs` those of one pass.

        A loop finishes a pass that was left unfinished, unless the number of steps has changed.
        """
        if self.batch_size is None:
            raise CannotSampleError(f"Cannot iterate over the replay buffer, since {_NO_SIZE}")
        passes.begin(self.buffer)
        is_last = False
        while not is_last:
            data = self.sample()
            is_last = passes.is_over(self.buffer, self.batch_size)  # asked now, since the loop may add or sample too
            yield data

    def update_tensordict_priority(self, data: Any) -> None:
        """Set priorities from the errors that a loss wrote into a sample. A sampler without any ignores them.

        Args:
            data: A sample that the loss has seen. Windows must keep their time axis.
        """
        if not self._weighted:
            return
        index, errors = keys.check_tensordict(data).get("index", None), data.get(self._priority_key, None)
        if index is None or errors is None:
            missing = keys.label(("index",) if index is None else self._priority_key)
            raise ValueError(f"the data lacks {missing}: pass a sample of this buffer that the loss has seen")
        if self.buffer.views is not self._views:
            self._follow_views()
        if self._windows and (mask := data.get(MASK, None)) is not None:
            index = index.masked_fill(~mask, -1)
        self.update_priority(index, errors)

    def update_priority(self, index: Any, priority: Any) -> None:
        """Set the priorities of steps or windows from a loss's errors.

        Args:
            index: Ids, from a sample's `index` or from `extend`. Windows must keep their time axis.
            priority: The errors, in the form that `td_error` names, or one for all. Of several for a step, the largest
                counts.
        """
        if self.buffer.views is not self._views:
            self._follow_views()
        index, priority = priorities.as_tensors(index, priority)
        sizes = priorities.sizes(index, priority, self._squared)
        self.buffer.update_priorities(*(priorities.of_windows(index, sizes) if self._windows else (index, sizes)))

    def empty(self, empty_write_count: bool = True) -> None:
        """Drop every step.

        Args:
            empty_write_count: Set `write_count` to 0 too.
        """
        empty_write_count = check_bool("empty_write_count", empty_write_count)
        with self._lock:
            own = set_attributes(self, _time=0 if empty_write_count else self._time, _tails=[""] * self._rings)
            editing.clear(reader_of(self.buffer), None, own)

    def share(self, shared: bool = True) -> NoReturn:
        """Raise `TypeError`, since other processes can't write to it. A collector with several processes calls this.

        Args:
            shared: Ignored.
        """
        raise TypeError(
            "other processes can't write to this buffer. Leave replay_buffer= out of the collector, "
            "and call extend() with each batch that it yields."
        )

    def state_dict(self) -> dict[str, Any]:
        """A checkpoint in memory, with the transforms' state, for `torch.save` or TorchRL's `Checkpoint`.

        `torch.load` reads it with its defaults. The buffer also pickles.
        """
        with self._lock:
            self._settle()
            own = {"time": self._time, "tails": list(self._tails), "axes": [[*key, n] for key, n in self._axes.items()]}
            if learned := transforms.state_of(self._transform):
                own["transforms"] = learned
            return {"buffer": self.buffer.state_dict(), **own}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replace the steps, the priorities and the random stream. The buffer keeps its own arguments.

        Args:
            state: What `state_dict()` returned. If it had transforms, append the same ones first.
        """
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
        """Write `state_dict()` to disk, whole or not at all. `save` is the same.

        It takes a copy of the steps in memory, and isn't TorchRL's format.

        Args:
            path: A folder, which is made if need be.
        """
        folders.write(path, self.state_dict())

    def loads(self, path: Any) -> None:
        """Read what `dumps` wrote, as `load_state_dict` does. No code is run from it. `load` is the same.

        Args:
            path: The folder.
        """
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
