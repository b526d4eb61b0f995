"""The prioritized buffer of CleanRL's Rainbow, with its n-step returns."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jitreplay.buffer.calls import reader_of
from jitreplay.buffer.replay import ReplayBuffer
from jitreplay.fields import casting
from jitreplay.fields.specs import Field, Frames, complete_frames
from jitreplay.kernels.ring import count_added
from jitreplay.samplers import Prioritized
from jitreplay.utils.arrays import to_array
from jitreplay.utils.assignments import WatchedOptions
from jitreplay.utils.checks import check_float, check_int

_STORED = ("obs", "action", "reward", "last_obs", "done")


class PrioritizedBatch(NamedTuple):
    observations: Any
    actions: Any
    rewards: Any
    next_observations: Any
    dones: Any
    indices: Any
    weights: Any


class _Step(NamedTuple):
    obs: NDArray[Any]
    action: NDArray[Any]
    reward: NDArray[Any]
    next_obs: NDArray[Any]
    done: NDArray[Any]


def _copied(name: str, field: Field, value: Any) -> NDArray[Any]:
    """A value of this field, without the leading axis that a vector of one env gives it."""
    array = to_array(name, value)
    if array.shape == (1, *field.shape):
        array = array.reshape(field.shape)
    return casting.cast((name,), field, array, ()).copy()


class PrioritizedReplayBuffer(WatchedOptions):
    """The latest `capacity` n-step transitions of one env, with uint8 observations and whole numbers as actions.

    Its scripts discount every bootstrap by `gamma ** n_step`, so a step is stored only once its return has that many
    rewards or its episode has terminated.

    Args:
        capacity: The most transitions held.
        obs_shape: The shape of one observation. One with three axes is kept as `Frames` along the first, which takes
            two frames a step.
        device: Where samples arrive.
        n_step: The most rewards in a return.
        gamma: The discount for one step, from 0 to 1.
        alpha: Steps are drawn in proportion to `(priority + eps) ** alpha`.
        beta: The exponent of the weights. Assign to the attribute for annealing.
        eps: Added to each priority, so that no step becomes unreachable.
        seed: Fixes what `sample` draws.
    """

    _assignable = ("beta",)
    # In case an add is interrupted: the steps that wait if the buffer has taken so many in all.
    _waiting_after: tuple[int, list[_Step]] | None = None

    def __init__(
        self,
        capacity: int,
        obs_shape: tuple[int, ...],
        device: Any,
        n_step: int,
        gamma: float,
        alpha: float = 0.6,
        beta: float = 0.4,
        eps: float = 1e-6,
        *,
        seed: int | None = None,
    ) -> None:
        self._n_step, self._gamma = check_int("n_step", n_step), check_float("gamma", gamma, 0, 1)
        image = Field(obs_shape, np.uint8)
        self._step_fields = image, Field((), np.int64), Field(), image, Field((), bool)
        stack = complete_frames(Frames(image.shape[0]), image) if len(image.shape) == 3 else image
        fields = {"obs": stack, "action": Field((), np.int64), "reward": Field(), "done": Field((), bool)}
        fields["last_obs"] = stack  # as `next_obs` it would be expected to overlap `obs`
        sampler = Prioritized(alpha=alpha, beta=beta, eps=eps)
        self._buffer = ReplayBuffer(capacity, fields, sampler=sampler, device=device, seed=seed)
        self._waiting: list[_Step] = []
        self.beta = beta

    def _options_in_force(self) -> dict[str, Any]:
        inner = self._buffer._options_in_force()
        own = {"obs_shape": self._step_fields[0].shape, "n_step": self._n_step, "gamma": self._gamma, "beta": self.beta}
        return own | {name: inner[name] for name in ("capacity", "device", "alpha", "eps", "seed")}

    @property
    def capacity(self) -> int:
        """The most transitions held."""
        return self._buffer.capacity

    def __len__(self) -> int:
        """The number of transitions held, without the steps that still wait for their rewards."""
        return len(self._buffer)

    def add(self, obs: Any, action: Any, reward: Any, next_obs: Any, done: Any) -> None:
        """Add one step. Each value may have the leading axis of 1 that a vector of one env gives it.

        Args:
            obs: The observation. Where it isn't the last `next_obs`, the steps that wait for more rewards are dropped.
            action: A whole number.
            reward: This step's own reward.
            next_obs: The observation after the step.
            done: Whether the episode has terminated, which stores all the steps that wait.
        """
        step = _Step(*map(_copied, _Step._fields, self._step_fields, (obs, action, reward, next_obs, done)))
        if self._waiting_after is not None and self._waiting_after[0] == self._count_added():
            self._waiting = self._waiting_after[1]
        follows = bool(self._waiting) and np.array_equal(step.obs, self._waiting[-1].next_obs)
        waiting, rows = [*self._waiting, step] if follows else [step], []
        while waiting and (step.done or len(waiting) >= self._n_step):
            total = sum(self._gamma**delay * float(each.reward) for delay, each in enumerate(waiting))
            first = waiting.pop(0)
            rows.append((first.obs, first.action, total, step.next_obs, step.done))
        if rows:
            self._waiting_after = self._count_added() + len(rows), waiting
            self._buffer.extend(dict(zip(_STORED, map(np.array, zip(*rows, strict=True)), strict=True)))
        self._waiting, self._waiting_after = waiting, None

    def _count_added(self) -> int:
        return count_added(reader_of(self._buffer).table.ring)

    def sample(self, batch_size: int) -> PrioritizedBatch:
        """A named tuple of tensors, where `actions`, `rewards`, `dones` and `weights` are shaped (B, 1).

        It also has `observations` and `next_observations`, as uint8, and the `indices` for `update_priorities`.

        Args:
            batch_size: How many transitions, drawn with replacement.
        """
        batch = self._buffer.sample(check_int("batch_size", batch_size), self.beta)
        return PrioritizedBatch(
            observations=batch.obs,
            actions=batch.action[:, None],
            rewards=batch.reward[:, None],
            next_observations=batch.last_obs,
            dones=batch.done[:, None],
            indices=batch.ids,
            weights=batch.weights[:, None],
        )

    def update_priorities(self, indices: Any, priorities: Any) -> None:
        """Set the priorities of sampled steps.

        Args:
            indices: A sample's `indices`. Steps that have left since are skipped.
            priorities: One number for each, such as its loss. Its size is the priority.
        """
        self._buffer.update_priorities(indices, priorities)
