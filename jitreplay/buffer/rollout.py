"""A buffer for one on-policy rollout at a time."""

import threading
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitreplay.buffer.advantages import gae
from jitreplay.buffer.cards import HasCard, buffer_card
from jitreplay.buffer.replay import ReplayBuffer, parts_of
from jitreplay.delivery.batch import Batch
from jitreplay.engine import editing
from jitreplay.engine.writer import merge_values
from jitreplay.fields.declaring import infer
from jitreplay.fields.layout import Layout
from jitreplay.fields.specs import Ends
from jitreplay.kernels.ring import CUT, ENDED, TERMINATED
from jitreplay.samplers import Epochs
from jitreplay.utils.arrays import Floats, Ids, to_array, to_float_array
from jitreplay.utils.checks import check_int, check_names
from jitreplay.views import Sequence
from jitreplay.views.base import check_flags, require_real

_COMPUTED = ("advantages", "returns")


class RolloutBuffer(HasCard):
    """Up to `steps` steps of each of `num_envs` envs. Add, `finish`, take `minibatches`, and add again.

    Each step needs a `reward`, a `value` and the flags that `ends` names. Envs may hold different numbers of steps.
    `num_envs=None` is one env whose values have no env axis. The other arguments are `ReplayBuffer`'s.
    """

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
        self._parts = parts_of(self._buffer)  # for what its calls don't offer: cursors, marks and single columns
        self._table, self._ring = self._parts.table, self._parts.table.ring
        self._lock = threading.RLock()
        self._finished = False
        self._in_step = True  # whether every add so far was for all envs
        self._pass = 0

    @property
    def num_envs(self) -> int | None:
        return self._buffer.num_envs

    @property
    def ends(self) -> Ends:
        return self._buffer.ends

    @property
    def fields(self) -> dict[str, Any]:
        return self._buffer.fields

    def __len__(self) -> int:
        return len(self._buffer)

    def __repr__(self) -> str:
        state = "finished" if self._finished else "collecting"
        return f"<RolloutBuffer: {len(self):,} of {self._buffer.capacity:,} steps, {state}>"

    def _repr_html_(self) -> str:
        return buffer_card(type(self).__name__, self._buffer, self._parts.reader, self._parts.config)

    def _counts(self) -> NDArray[np.int64]:
        return (self._ring.ends - self._ring.floors) // self._ring.envs

    @property
    def full(self) -> bool:
        """Whether an env holds `steps` steps and the rollout isn't finished yet."""
        return not self._finished and bool(self._counts().max() >= self.steps)

    def add(
        self, values: Mapping[str, Any] | None = None, /, *, where: Any = None, envs: Any = None, **named: Any
    ) -> None:
        """Add one step for each env, as `ReplayBuffer.add` does. After `finish`, this starts the next rollout."""
        step = named if values is None else merge_values("add", values, named)
        with self._lock:
            lanes, lead = self._parts.writer.choose(envs, where)
            if not self._finished and (self._counts()[lanes[lanes >= 0]] >= self.steps).any():
                raise ValueError(
                    f"an env already holds the rollout's {self.steps:,} steps: call finish() when .full is true"
                )
            for name in step.keys() & _COMPUTED:
                raise ValueError(f"finish() fills in {name!r}, so no field can have that name")
            shape = self._check_fields(step, len(lead)) if self._table.layout is None else self._reward_shape()
            step = {**step, **dict.fromkeys(_COMPUTED, np.zeros(lead + shape, np.float32))}
            if "value" in step and getattr(self._table.nest.get("value"), "shape", shape) == shape:
                # A critic's (N, 1) would broadcast against returns of (N,), so only a declared field keeps that axis.
                value = to_array("field 'value'", step["value"])
                step["value"] = value[..., 0] if value.shape == (*lead, *shape, 1) else step["value"]
            ends_before = self._ring.ends.copy() if self._finished else None
            self._buffer.add(step, where=where, envs=envs)
            if ends_before is not None:  # only now, so that a refused add loses nothing
                self._restart(ends_before)
            self._in_step &= bool((lanes >= 0).sum() == (self.num_envs or 1))

    def clear(self) -> None:
        """Drop the rollout, finished or not."""
        with self._lock:
            self._restart(None)

    def _restart(self, floors: Ids | None) -> None:
        editing.clear(self._parts.reader, floors)
        self._finished, self._in_step = False, True
        self._pass += 1

    def _reward_shape(self) -> tuple[int, ...]:
        return self._table.nest["reward"].shape

    def _check_fields(self, step: dict[str, Any], lead: int) -> tuple[int, ...]:
        layout = Layout(infer(self._buffer.fields, step, lead))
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
        """Say that these envs, or all, were reset with no flag set. `finish` bootstraps there."""
        with self._lock:
            self._buffer.end_episode(envs)

    def finish(self, next_values: Any = None, *, gamma: float, lam: float) -> None:
        """Fill in `advantages` and `returns`. A value is needed after each env's last step, and after each truncation.

        Args:
            next_values: A function from a batch of `next_obs` to values, which is called once, for those steps alone.
                Or the values after every step, shaped (T, num_envs), if no add skipped an env. Or those after the last
                step, shaped (num_envs,), if nothing was truncated or cut. Or None, to use a stored `next_value` field.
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
            following[needed] = self._bootstraps(next_values, ids, needed, shape)
            # The envs lie one after another, and each ends with a break, so they are one sequence to `gae`.
            flags = (
                np.broadcast_to(flag.reshape(-1, *[1] * len(shape)), rewards.shape) for flag in (terminated, broken)
            )
            buffer.assign(
                ids, dict(zip(_COMPUTED, gae(rewards, values, following, *flags, gamma=gamma, lam=lam), strict=True))
            )
            buffer.end_episode()  # so that padded windows reach the last steps
            self._finished = True

    def _bootstraps(self, source: Any, ids: Ids, needed: Ids, shape: tuple[int, ...]) -> Floats:
        """The values after the steps at positions `needed`."""
        buffer, envs = self._buffer, self.num_envs or 1
        if source is None or callable(source):
            name = "next_value" if source is None else "next_obs"
            if name not in buffer.fields:
                raise ValueError(
                    f"finish() was given {'nothing' if source is None else 'a function'}, so it needs a field {name!r}"
                )
            if not len(needed):
                return np.zeros((0, *shape))
            stored = buffer.get(ids[needed])[name]
            found = to_float_array("next_values", stored if source is None else source(stored))
            if found.shape not in ((len(needed), *shape), (len(needed), *shape, 1)):
                raise ValueError(f"{len(needed)} values of shape {shape} are needed, but got shape {found.shape}")
            return found.reshape(-1, *shape)
        given, env = to_float_array("next_values", source), ids[needed] % envs
        lead, longest = () if self.num_envs is None else (envs,), int(self._counts().max())
        if given.shape in ((*lead, *shape), (*lead, *shape, 1)) and given.shape != (longest, *lead, *shape):
            ring = self._ring
            ended = ring.marks_of(ids[needed]) & ENDED
            cut_by_finish = self._finished & (ids[needed] + envs == ring.ends[env]) & (ended == CUT)
            for truncated in env[(ended != 0) & ~cut_by_finish][:1]:
                raise ValueError(
                    f"env {truncated} was truncated or reset during the rollout, so the values of the latest "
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
        return given.reshape(longest, envs, *shape)[(ids[needed] - self._ring.floors[env]) // envs, env]

    def minibatches(
        self, size: int, epochs: int = 1, *, length: int | None = None, burn_in: int = 0, first_only: Any = ()
    ) -> Iterator[Batch]:
        """Batches of `size` rows that cover the finished rollout once per epoch. An epoch's last may be short.

        With `length`, the rows are windows that don't overlap, padded at each episode's end, as `Sequence` gives them.
        """
        size, epochs = check_int("size", size), check_int("epochs", epochs)
        if length is None and (check_int("burn_in", burn_in, 0) or check_names("first_only", first_only)):
            raise ValueError("burn_in and first_only need length=")
        views = (
            []
            if length is None
            else [Sequence(length, edges="pad", stride=length, burn_in=burn_in, first_only=first_only)]
        )
        with self._lock:
            if not self._finished:
                raise ValueError("call finish() before minibatches()")
            self._buffer.views = views
            self._parts.reader.restart_sampler()
            self._pass += 1
            return self._draw(size, epochs * -(-self._buffer.stats()["servable"] // size), self._pass)

    def _draw(self, size: int, count: int, this_pass: int) -> Iterator[Batch]:
        for _ in range(count):
            with self._lock:
                if this_pass != self._pass:
                    raise RuntimeError("the rollout was added to, or minibatches() was called again, during this loop")
                batch = self._buffer.sample(size)
            yield batch

    def batch(self) -> Batch:
        """The whole rollout, env by env and in order. It has `advantages` and `returns` once it is finished."""
        with self._lock:
            batch = self._buffer.get(self._buffer.ids())
            shown = {name: batch[name] for name in batch if self._finished or name not in _COMPUTED}
            return Batch(shown, batch.ids, batch.weights)
