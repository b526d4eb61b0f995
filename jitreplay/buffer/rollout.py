"""A buffer for one on-policy rollout at a time."""

import math
import threading
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from jitreplay.buffer.advantages import gae
from jitreplay.buffer.calls import CLOSED
from jitreplay.buffer.cards import HasCard, buffer_card, closed_card
from jitreplay.buffer.replay import ReplayBuffer, parts_of
from jitreplay.checkpoint import StateDictSource
from jitreplay.delivery.batch import Batch
from jitreplay.engine import editing
from jitreplay.engine.parts import Parts
from jitreplay.engine.writer import merge_values
from jitreplay.fields.declaring import infer
from jitreplay.fields.layout import Layout
from jitreplay.fields.specs import Ends
from jitreplay.kernels.ring import CUT, ENDED, TERMINATED
from jitreplay.samplers import Epochs
from jitreplay.table.table import Table
from jitreplay.utils.arrays import Floats, Ids, to_array, to_float_array
from jitreplay.utils.assignments import NO_VALUE, WatchedOptions
from jitreplay.utils.checks import check_bool, check_int, check_names
from jitreplay.utils.commits import HoldsBuffer, set_attributes
from jitreplay.utils.messages import describe
from jitreplay.views import Sequence
from jitreplay.views.base import check_flags, require_real

_R = TypeVar("_R", bound="RolloutBuffer")
_COMPUTED = ("advantages", "returns")


class RolloutBuffer(HasCard, HoldsBuffer, WatchedOptions):
    """One on-policy rollout at a time. Add until it is `full`, `finish` it, take `minibatches`, and add again.

    Each step needs a `reward`, which is one array and no dict, a `value` of its shape, and the flags that `ends` names.
    A critic's last axis of 1 is dropped, unless `fields` declares it. Any other field comes along, but a `discount` is
    refused.

    Args:
        steps: The most steps of each env. The attribute may be lowered afterwards.
        num_envs: The length of each value's env axis, or None for one env whose values have none.
        fields: Declared fields, as for `ReplayBuffer`. The first add infers the rest.
        ends: The names of the fields that end an episode.
        device: Where batches arrive.
        output: `"torch"` for tensors, or `"numpy"`.
        seed: Repeats the order of the minibatches.
    """

    _advice = dict.fromkeys(("gamma", "lam", "gae_lambda"), "Pass gamma= and lam= to finish().")

    def __init__(
        self,
        steps: int,
        num_envs: int | None,
        fields: Mapping[str, Any] | None = None,
        *,
        ends: Ends = Ends(),
        device: Any = "cpu",
        output: str = "torch",
        seed: int | None = None,
    ) -> None:
        self.steps = check_int("steps", steps)
        capacity = self.steps * (1 if num_envs is None else check_int("num_envs", num_envs))
        options = {"ends": ends, "device": device, "output": output, "seed": seed}
        self._buffer = ReplayBuffer(capacity, fields, num_envs=num_envs, sampler=Epochs(), **options)
        self._lock = threading.RLock()
        self._finished = False
        self._in_step = True  # whether every add so far was for all envs
        self._pass = 0  # it rises when a loop over minibatches can't go on

    def _options_in_force(self) -> dict[str, Any]:
        config = self._parts.config
        options = {name: getattr(config, name) for name in ("num_envs", "ends", "device", "output", "seed")}
        return options | {"steps": range(1, self._room + 1)} | dict.fromkeys(self._advice, NO_VALUE)

    @property
    def _room(self) -> int:
        """The most steps of one env. Assigning `steps` can only lower the limit."""
        return self._buffer.capacity // (self.num_envs or 1)

    @property
    def _parts(self) -> Parts:
        """For what the buffer's calls don't offer: cursors, marks and single columns. A load replaces them."""
        return parts_of(self._buffer)

    @property
    def _table(self) -> Table:
        return self._parts.table

    @property
    def num_envs(self) -> int | None:
        """The length of each added value's env axis, or None if there is no such axis."""
        return self._buffer.num_envs

    @property
    def ends(self) -> Ends:
        """The names of the fields that end an episode."""
        return self._buffer.ends

    @property
    def fields(self) -> dict[str, Any]:
        """A copy of the nest of fields: those declared, and after the first add, all of them."""
        return self._buffer.fields

    def __len__(self) -> int:
        """The number of steps held, over all envs."""
        return len(self._buffer)

    def __repr__(self) -> str:
        if self._parts is CLOSED:
            return f"<RolloutBuffer of {self._buffer.capacity:,} steps, closed>"
        state = "finished" if self._finished else "collecting"
        return f"<RolloutBuffer: {len(self):,} of {self._buffer.capacity:,} steps, {state}>"

    def _repr_html_(self) -> str:
        if self._parts is CLOSED:
            return closed_card(type(self).__name__, self._buffer.capacity)
        return buffer_card(type(self).__name__, self._buffer, self._parts.reader, self._parts.config)

    def _counts(self) -> NDArray[np.int64]:
        ring = self._table.ring
        return (ring.ends - ring.floors) // ring.envs

    @property
    def full(self) -> bool:
        """Whether an env holds `steps` steps and the rollout isn't finished yet."""
        return bool(self._counts().max() >= min(self.steps, self._room)) and not self._finished

    def add(
        self, values: Mapping[str, Any] | None = None, /, *, where: Any = None, envs: Any = None, **named: Any
    ) -> None:
        """Add one step for each env, or for some. After `finish`, this starts the next rollout.

        Envs may hold different numbers of steps, but none more than `steps`.

        Args:
            values: The fields as a mapping, instead of keywords or beside them.
            where: A mask over the envs. The values are full length, and those of the other envs are ignored.
            envs: The numbers of the envs that the values belong to.
            **named: Each field's value.
        """
        step = named if values is None else merge_values("add", values, named)
        with self._lock:
            lanes, lead = self._parts.writer.choose(envs, where)
            steps = min(self.steps, self._room)
            if not self._finished and (self._counts()[lanes[lanes >= 0]] >= steps).any():
                raise ValueError(
                    f"an env already holds the rollout's {steps:,} steps: call finish() when .full is true"
                )
            for name in _COMPUTED:
                if name in step:
                    raise ValueError(f"finish() fills in {name!r}, so no field can have that name")
            step = self._completed(step, lead)
            ends_before, was_finished = self._table.ring.ends.copy(), self._finished
            in_step = (was_finished or self._in_step) and bool((lanes >= 0).sum() == (self.num_envs or 1))
            returned: list[bool] = []

            def follow() -> None:
                if not returned and (self._table.ring.ends == ends_before).all():
                    return  # a refused add loses nothing
                if was_finished:
                    self._restart(ends_before, in_step)
                self._in_step = in_step

            def add() -> None:
                self._buffer.add(step, where=where, envs=envs)
                returned.append(True)

            self._change(add, follow)

    def _completed(self, step: dict[str, Any], lead: tuple[int, ...]) -> dict[str, Any]:
        """The step as it is stored: with zeros for what `finish` fills in, and its value shaped like its reward."""
        table = self._table
        table.is_viewed[0] = True  # `finish` reads the flags as a view does
        shape = self._check_fields(step, len(lead)) if table.layout is None else self._reward_shape()
        step = step | dict.fromkeys(_COMPUTED, np.zeros(lead + shape, np.float32))
        # A critic's (N, 1) would broadcast against returns of (N,), so only a declared field keeps that axis.
        if "value" in step and getattr(table.nest.get("value"), "shape", shape) == shape:
            value = to_array("field 'value'", step["value"])
            if value.shape == (*lead, *shape, 1):
                step["value"] = value[..., 0]
        return step

    def clear(self) -> None:
        """Drop the rollout, finished or not."""
        with self._lock:
            self._restart(None, True)

    def _restart(self, floors: Ids | None, in_step: bool) -> None:
        flags = set_attributes(self, _finished=False, _in_step=in_step, _pass=self._pass + 1)
        editing.clear(self._parts.reader, floors, flags)

    def _reward_shape(self) -> tuple[int, ...]:
        return self._table.nest["reward"].shape

    def _check_fields(self, step: dict[str, Any], lead: int) -> tuple[int, ...]:
        declared = {name: field for name, field in self._buffer.fields.items() if name not in _COMPUTED}
        layout = Layout(infer(declared, step, lead))
        check_flags("RolloutBuffer", layout, self.ends)
        reward, value = (require_real("RolloutBuffer", name, layout.nest.get(name)) for name in ("reward", "value"))
        if value.shape not in (reward.shape, (*reward.shape, 1)):
            raise ValueError(f"field 'value' has shape {value.shape}, but 'reward' has shape {reward.shape}")
        if value.dtype.kind != "f":
            raise ValueError(f"field 'value' must hold floats, not {value.dtype}")
        if "discount" in layout.nest:
            raise ValueError("RolloutBuffer would ignore a field 'discount': store `terminated=discount == 0` instead")
        return reward.shape

    def end_episode(self, envs: Any = None) -> None:
        """Say that some envs were reset with no flag set. `finish` bootstraps there.

        Args:
            envs: Their numbers, or a mask. By default, all.
        """
        with self._lock:
            self._buffer.end_episode(envs)

    def finish(self, next_values: Any = None, *, gamma: float, lam: float) -> None:
        """Fill in the float32 fields `advantages` and `returns`, as `gae` gives them. They aren't normalised.

        Args:
            next_values: The values after each env's last step, and after each truncation or cut. It may be a function
                from a batch of `next_obs` to values, which is called once, for those steps alone. Or the values after
                every step, shaped (T, num_envs), if no add skipped an env. Or those after the last step, shaped
                (num_envs,), if nothing was truncated or cut. Or None, to use a stored `next_value` field.
            gamma: The discount, from 0 to 1.
            lam: Lambda, from 0 for one-step errors to 1 for whole returns.
        """
        with self._lock:
            buffer, counts = self._buffer, self._counts()
            ids, table = buffer.ids(), self._table
            if table.layout is None or not len(ids):
                raise ValueError("the rollout is empty: add steps before finish()")
            slots, shape = table.ring.slots_of(ids), self._reward_shape()
            rewards, values = (table.column(table.layout.leaves[(name,)])[slots] for name in ("reward", "value"))
            values = values.astype(np.float64).reshape(rewards.shape)
            marks, lasts = table.ring.marks[slots], np.cumsum(counts)[counts > 0] - 1
            terminated, broken = marks & TERMINATED != 0, marks & ENDED != 0
            broken[lasts] = True
            needed = np.flatnonzero(broken & ~terminated)
            following = np.roll(values, -1, axis=0)
            if next_values is None or callable(next_values):
                following[needed] = self._bootstraps_from_fields(next_values, ids[needed], shape)
            else:
                following[needed] = self._bootstraps_from_array(next_values, ids[needed], shape)
            if self.ends.per_agent and self.ends.terminated is not None:
                terminated = table.column(table.layout.leaves[self.ends.terminated,])[slots] != 0
            # The envs lie one after another, and each ends with a break, so they are one sequence to `gae`.
            flags = [flag.reshape(*flag.shape, *[1] * (rewards.ndim - flag.ndim)) for flag in (terminated, broken)]
            flags = [np.broadcast_to(flag, rewards.shape) for flag in flags]
            advantages, returns = gae(rewards, values, following, *flags, gamma=gamma, lam=lam)
            edits = int(table.ring.version[1])

            def mark_finished() -> None:
                if table.ring.version[1] != edits:
                    buffer.end_episode()  # so that padded windows reach the last steps
                    self._finished = True

            self._change(lambda: buffer.assign(ids, advantages=advantages, returns=returns), mark_finished)

    def _bootstraps_from_fields(self, value_of: Any, ids: Ids, shape: tuple[int, ...]) -> Floats:
        """The values after these steps: a function's of their `next_obs`, or with None, their `next_value`."""
        name, given = ("next_value", "nothing") if value_of is None else ("next_obs", "a function")
        if name not in self._buffer.fields:
            raise ValueError(f"finish() was given {given}, so it needs a field {name!r}")
        if not len(ids):
            return np.zeros((0, *shape))
        stored = self._buffer.get(ids)[name]
        found = to_float_array("next_values", stored if value_of is None else value_of(stored))
        if found.shape not in ((len(ids), *shape), (len(ids), *shape, 1)):
            raise ValueError(f"{len(ids)} values of shape {shape} are needed, but got shape {found.shape}")
        return found.reshape(-1, *shape)

    def _bootstraps_from_array(self, next_values: Any, ids: Ids, shape: tuple[int, ...]) -> Floats:
        """The values after these steps, out of those after each env's last step, or after every step."""
        given = to_float_array("next_values", next_values)
        ring, longest = self._table.ring, int(self._counts().max())
        envs, env = ring.envs, ids % ring.envs
        lead = () if self.num_envs is None else (envs,)
        if given.shape in ((*lead, *shape), (*lead, *shape, 1)) and given.shape != (longest, *lead, *shape):
            ended = ring.marks_of(ids) & ENDED
            cut_by_finish = self._finished & (ids + envs == ring.ends[env]) & (ended == CUT)
            truncated = env[(ended != 0) & ~cut_by_finish]
            if len(truncated):
                raise ValueError(
                    f"env {truncated[0]} was truncated or reset during the rollout, so the values of the latest "
                    "observations aren't enough. Store next_obs, and pass finish() the value function."
                )
            return given.reshape(envs, *shape)[env]
        if given.shape not in ((longest, *lead, *shape), (longest, *lead, *shape, 1)):
            raise ValueError(
                f"next_values has shape {given.shape}, but needs {(*lead, *shape)} or {(longest, *lead, *shape)}"
            )
        if not self._in_step:
            raise ValueError(
                "some adds skipped an env, as record() does at a next-step autoreset, so rows of next_values can't be "
                "matched to steps. Pass finish() the value function, or store a next_value field."
            )
        return given.reshape(longest, envs, *shape)[(ids - ring.floors[env]) // envs, env]

    def minibatches(
        self, size: int, epochs: int = 1, *, length: int | None = None, burn_in: int = 0, first_only: Any = ()
    ) -> Iterator[Batch]:
        """Batches that cover the finished rollout once per epoch, in a new order each time.

        Args:
            size: The rows of each. An epoch's last may have fewer.
            epochs: How often to cover it.
            length: Make the rows windows of so many steps, which don't overlap. They are padded at each episode's end,
                and come with `batch.mask`, as `Sequence` gives them.
            burn_in: With `length`, the steps of history before each window.
            first_only: With `length`, the fields that are read for a window's first step alone.
        """
        size, epochs = check_int("size", size), check_int("epochs", epochs)
        views = []
        if length is not None:
            views.append(Sequence(length, edges="pad", stride=length, burn_in=burn_in, first_only=first_only))
        elif check_int("burn_in", burn_in, 0) or check_names("first_only", first_only):
            raise ValueError("burn_in and first_only need length=")
        with self._lock:
            reader = self._parts.reader
            if not self._finished:
                raise ValueError("call finish() before minibatches()")
            self._pass += 1
            self._buffer.views = views
            reader.restart_sampler()
            per_epoch = math.ceil(self._buffer.stats()["servable"] / size)
            return self._draw(size, epochs * per_epoch, self._pass)

    def _draw(self, size: int, count: int, this_pass: int) -> Iterator[Batch]:
        for _ in range(count):
            with self._lock:
                if this_pass != self._pass:
                    raise RuntimeError(
                        "the rollout was added to, cleared or loaded, or minibatches() called again, during this loop"
                    )
                batch = self._buffer.sample(size)
            yield batch

    def batch(self) -> Batch:
        """The whole rollout, env by env and in order. It has `advantages` and `returns` once it is finished."""
        with self._lock:
            batch = self._buffer.get(self._buffer.ids())
            shown = {name: batch[name] for name in batch if self._finished or name not in _COMPUTED}
            return Batch(shown, batch.ids, batch.weights)

    def state_dict(self) -> dict[str, Any]:
        """The rollout, finished or not, and the random stream. `torch.load` reads it with its defaults."""
        with self._lock:
            self._settle()
            return {
                "buffer": self._buffer.state_dict(),
                "steps": int(min(self.steps, self._room)),
                "finished": self._finished,
                "in_step": self._in_step,
            }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue as another rollout buffer would have, with its `steps` if that was lowered.

        Open episodes continue, so call `end_episode()` next if the envs were reset. A loop over `minibatches` isn't
        saved, and this ends one that is running.

        Args:
            state: The `state_dict` of one that was made with the same `steps`, `num_envs`, `ends` and fields.
                `device` and `output` may differ.
        """
        if not isinstance(state, Mapping) or set(state) != {"buffer", "steps", "finished", "in_step"}:
            raise ValueError(f"the state must come from a RolloutBuffer's state_dict(), but is {describe(state)}")
        finished, in_step = (check_bool(f"the state's {key}", state[key]) for key in ("finished", "in_step"))
        stored = StateDictSource(state["buffer"]).manifest.description
        if stored.complete and not stored.config.fields.keys() >= {"reward", "value", *_COMPUTED}:
            raise ValueError(f"the state holds no rollout: its fields are {describe(list(stored.config.fields))}")
        room, num_envs = stored.config.capacity // stored.config.envs, stored.config.num_envs
        if (room, num_envs) != (self._room, self.num_envs):
            raise ValueError(
                f"the state is of a RolloutBuffer({room}, {num_envs}), "
                f"but this is a RolloutBuffer({self._room}, {self.num_envs}). Load it into one of its own size."
            )
        steps = check_int("the state's steps", state["steps"], 1, room)
        with self._lock:
            old = self._parts

            def take_flags() -> None:
                if self._parts is not old:
                    vars(self).update(steps=steps, _finished=finished, _in_step=in_step, _pass=self._pass + 1)

            self._change(lambda: self._buffer.load_state_dict(state["buffer"]), take_flags)

    def __getstate__(self) -> dict[str, Any]:
        with self._lock:  # the steps are copied here, so that they agree with the flags
            state = self._settle() | {"_buffer": self._buffer.__getstate__()}
        return {name: value for name, value in state.items() if name != "_lock"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        buffer = ReplayBuffer.__new__(ReplayBuffer)
        buffer.__setstate__(state["_buffer"])
        vars(self).update(state, _buffer=buffer, _lock=threading.RLock())

    def close(self) -> None:
        """Free the memory. Batches stay valid, closing again does nothing, and any other use raises."""
        with self._lock:
            self._buffer.close()

    def __enter__(self: _R) -> _R:
        """Itself, to be closed at the block's end."""
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
