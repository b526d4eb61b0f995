"""jitreplay's buffer behind the interface of the library's."""

import copy
import warnings
from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common import buffers
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples

from jitreplay.adapters.sb3.returns import Returns
from jitreplay.adapters.sb3.steps import Images, any_timeout, cast_step, fields_of, flags_of
from jitreplay.buffer.cards import Adapter
from jitreplay.buffer.options import ADVICE
from jitreplay.buffer.replay import ReplayBuffer as Buffer
from jitreplay.delivery.batch import Batch, usable_device
from jitreplay.delivery.devices import unpickled_overrides
from jitreplay.samplers import Sampler, Uniform
from jitreplay.storage import Heap, Storage
from jitreplay.utils.assignments import WatchedOptions
from jitreplay.utils.checks import check_bool, check_float, check_instance, check_int, device_name
from jitreplay.utils.messages import describe
from jitreplay.utils.nests import leaves
from jitreplay.views import NStep

_CPU = torch.device("cpu")
_assign_quietly = object.__setattr__


def _global_seed() -> int:
    """The next number of numpy's global generator, which the library's own buffers draw from. It isn't advanced."""
    return int(copy.deepcopy(np.random.get_bit_generator()).random_raw())  # type: ignore[attr-defined, unused-ignore]


def _check_env(env: Any) -> None:
    if env is not None and not hasattr(env, "normalize_obs"):
        raise TypeError(f"env must be a VecNormalize or None, not {describe(env)}")


def _no_array(_: object) -> NoReturn:
    """Not kept as an array. Read the steps with `.buffer.get(.buffer.ids())`."""
    raise AttributeError("the steps aren't kept in arrays by field. Read them with .buffer.get(.buffer.ids()).")


class _LastDone:
    """Under `optimize_memory_usage`, a second `learn()` tells of its reset by setting the newest step's `dones`."""

    def __init__(self, adapter: "ReplayBuffer") -> None:
        self._adapter = adapter

    def __getitem__(self, _: object) -> NoReturn:
        _no_array(self)

    def __setitem__(self, position: object, done: object) -> None:
        newest = (self._adapter.pos - 1) % self._adapter.buffer_size
        if done is not True or type(position) is not int or position != newest:
            _no_array(self)
        self._adapter.end_episode()


class ReplayBuffer(buffers.ReplayBuffer, Adapter, WatchedOptions):
    """A `replay_buffer_class` for DQN, SAC and TD3, whose keyword-only arguments go in `replay_buffer_kwargs`.

    Args:
        buffer_size: Steps over all envs, rounded down to a multiple of `n_envs`.
        observation_space: One env's. It may be a `Dict`.
        action_space: One env's.
        device: Where samples arrive. They reach a GPU as the library's do, with one copy for each field.
        n_envs: The envs that each `add` has a step of.
        optimize_memory_usage: Keep each observation once, as `Frames(1)`, where `fields` says nothing else. It works
            with time limits, dict observations and n-step returns.
        handle_timeout_termination: Bootstrap where `infos` has `"TimeLimit.truncated"`. A return stops there even if
            `done` isn't set.
        n_steps: The most rewards in a return. More than 1 needs `gamma`, and adds the fields `phase`, `next_phase` and
            `next_rewards` (4n + 4 bytes a step), from which `VecNormalize` can clip each reward before the sum.
        gamma: The model's. One-step returns leave the discount to the model.
        fields: Which observations are `Frames`, as in `{"obs": Frames(4)}` or `{"obs": {"pixels": Frames(4)}}`. The
            library puts an image's channels first, so keep `axis=0`.
        sampler: Which steps are drawn.
        storage: Where the bytes live.
        seed: By default it follows from numpy's global generator, which is read and not advanced. So the model's `seed`
            repeats a run.
        track_coverage: Count how often each step is sampled.

    Attributes:
        buffer: The `jitreplay.ReplayBuffer` that holds the steps, with numpy output and the fields `obs`, `action`,
            `reward`, `next_obs`, `terminated` and `truncated`.
    """

    observations = next_observations = actions = rewards = timeouts = property(_no_array)

    device: torch.device
    _assignable = ("device", "handle_timeout_termination")
    _advice = ADVICE | dict.fromkeys(("pos", "full"), "To drop the steps, call reset().")
    _advice["beta"] = "Assign .buffer.beta, or pass beta= to sample_weighted()."

    def __init__(
        self,
        buffer_size: int,
        observation_space: Any,
        action_space: Any,
        device: Any = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        *,
        n_steps: int = 1,
        gamma: float | None = None,
        fields: Mapping[str, Any] | None = None,
        sampler: Sampler = Uniform(),
        storage: Storage = Heap(),
        seed: int | None = None,
        track_coverage: bool = False,
    ) -> None:
        check_instance("observation_space", observation_space, spaces.Space, "env.observation_space")
        check_instance("action_space", action_space, spaces.Space, "env.action_space")
        if (name := device_name(device)) != "auto" and not name.startswith("cuda"):  # those fall back to the CPU
            name = usable_device(device)
        gamma = None if gamma is None else check_float("gamma", gamma, 0, 1)
        if check_int("n_steps", n_steps) > 1 and gamma is None:
            raise ValueError(
                f"n_steps={n_steps} needs the model's gamma, which the library doesn't pass on. "
                f"Write replay_buffer_kwargs={{'n_steps': {n_steps}, 'gamma': 0.99}}."
            )
        rows = max(check_int("buffer_size", buffer_size, 1, 2**62) // check_int("n_envs", n_envs), 1)
        # The direct parent's constructor would allocate its arrays.
        buffers.BaseBuffer.__init__(self, rows, observation_space, action_space, name, n_envs)
        self.optimize_memory_usage = check_bool("optimize_memory_usage", optimize_memory_usage)
        self.handle_timeout_termination = check_bool("handle_timeout_termination", handle_timeout_termination)
        self.n_steps, self.gamma = n_steps, gamma
        views = [] if gamma is None or n_steps == 1 else [NStep(n_steps, gamma)]
        self._fields = fields_of(observation_space, action_space, fields, self.optimize_memory_usage)
        self._returns = Returns(views[0], self._fields, n_envs) if views else None
        self.buffer = Buffer(
            rows * n_envs,
            self._fields | (self._returns.fields if self._returns else {}),
            num_envs=n_envs,
            sampler=sampler,
            views=views,
            storage=storage,
            output="numpy",
            seed=_global_seed() if seed is None else seed,
            track_coverage=track_coverage,
        )
        self._move_to(len(self.buffer) // n_envs % rows, full=len(self.buffer) == rows * n_envs)
        self._is_dict = isinstance(observation_space, spaces.Dict)
        self._images = Images() if any(len(each.shape) == 3 for _, each in leaves(self._fields["obs"])) else None
        self._no_flags = np.zeros(n_envs, bool)
        self._no_dones = self._no_flags.tobytes()

    def _options_in_force(self) -> dict[str, Any]:
        own = ("buffer_size", "n_envs", "optimize_memory_usage", "pos", "full", *self._assignable)
        options = self.buffer._options_in_force() | {name: getattr(self, name) for name in own}
        if self._returns is None:
            options["n_steps"] = 1
            del options["gamma"]  # the model discounts one-step returns itself
        return options

    @property
    def dones(self) -> Any:
        """Not kept as an array. Read the steps with `.buffer.get(.buffer.ids())`."""
        return _LastDone(self) if self.optimize_memory_usage else _no_array(self)

    def add(self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: Any) -> None:
        """Add one step for each env. A step that is refused changes nothing.

        Args:
            obs: What each env showed, with a leading axis of envs, as the next four have.
            next_obs: What it showed after the action, which at an episode's end is the final observation.
            action: What it was given.
            reward: What it paid.
            done: Whether its episode ended, in either way.
            infos: A dict for each env, whose `"TimeLimit.truncated"` tells a time limit from a termination.
        """
        none_done = type(done) is np.ndarray and done.size == self.n_envs and done.tobytes() == self._no_dones
        if none_done and not (self.handle_timeout_termination and any_timeout(infos)):
            terminated = truncated = self._no_flags
        elif type(done) is np.ndarray and done.ndim == 1 and len(done) != self.n_envs:
            raise ValueError(
                f"the buffer was made with n_envs={self.n_envs}, but 'done' has shape {done.shape}. "
                "A loaded buffer needs a model with as many envs as the one that saved it."
            )
        else:
            terminated, truncated = flags_of(done, infos, self.n_envs, self.handle_timeout_termination)
        if self._images is not None:
            obs, next_obs = self._images.contiguous(obs), self._images.contiguous(next_obs)
        step = {
            "obs": obs,
            "action": action,
            "reward": reward,
            "next_obs": next_obs,
            "terminated": terminated,
            "truncated": truncated,
        }
        try:
            if self._returns is None:
                self.buffer.add(step)
            else:
                self._returns.add(self.buffer, step)
        except ValueError:
            self._add_reshaped(step)
        _assign_quietly(self, "pos", self.pos + 1)
        if self.pos == self.buffer_size:
            self._move_to(0, full=True)

    def _move_to(self, pos: int, *, full: bool) -> None:
        _assign_quietly(self, "pos", pos)
        _assign_quietly(self, "full", full)

    def _add_reshaped(self, step: dict[str, Any]) -> None:
        try:
            step = cast_step(self._fields, step, self.n_envs)
        except ValueError as error:
            raise error from None
        if self._returns is None:
            self.buffer.add(step)
        else:
            self._returns.add(self.buffer, step)

    def sample(self, batch_size: int, env: Any = None) -> Any:
        """The library's named tuple of tensors. Under a sampler with priorities it warns, since it has no weights.

        Args:
            batch_size: How many steps to draw.
            env: A `VecNormalize`, which then normalises the observations and rewards.
        """
        _check_env(env)
        if self.buffer.sampler.prioritized:
            warnings.warn(
                "sample() drops the weights of a prioritized buffer, and no priority is updated. Use PrioritizedDQN, "
                "PrioritizedSAC or PrioritizedTD3, or call sample_weighted() and update_priorities().",
                stacklevel=2,
            )
        return self._samples_of(self.buffer.sample(batch_size), env)

    def sample_weighted(
        self, batch_size: int, env: Any = None, beta: float | None = None
    ) -> tuple[Any, torch.Tensor, torch.Tensor]:
        """What `sample` gives, its importance weights shaped (B, 1), and its ids for `update_priorities`.

        Args:
            batch_size: How many steps to draw.
            env: A `VecNormalize`, which then normalises the observations and rewards.
            beta: The weights' exponent. By default, the sampler's.
        """
        _check_env(env)
        batch = self.buffer.sample(batch_size, beta)
        return self._samples_of(batch, env), self._on_device(batch.weights[:, None]), torch.from_numpy(batch.ids)

    def update_priorities(self, ids: Any, errors: Any) -> None:
        """Set each step's priority to `abs(error)`.

        Args:
            ids: From `sample_weighted`.
            errors: Finite numbers shaped (B,) or (B, 1), on any device.
        """
        self.buffer.update_priorities(ids, errors)

    def end_episode(self, envs: Any = None) -> None:
        """Say that envs were reset with no `done`, so that n-step returns stop there.

        Returns also stop by themselves wherever an `obs` isn't that env's previous `next_obs`, at the last step of a
        loaded or copied buffer, and at each reset by a prioritized model's `learn()`.

        Args:
            envs: An env's number, a list of them or a mask. By default, all.
        """
        self.buffer.end_episode(envs)

    def reset(self) -> None:
        """Drop every step."""
        self.buffer.clear()
        self._move_to(0, full=False)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__ = state
        if unpickled_overrides(self.device):
            self.device = _CPU
        self.end_episode()  # the envs weren't saved with it

    def __repr__(self) -> str:
        return f"<Stable-Baselines3 adapter of {self.buffer!r}>"

    def _on_device(self, array: Any) -> torch.Tensor:
        return torch.from_numpy(array).to(self.device)

    def _samples_of(self, batch: Batch, env: Any) -> Any:
        tensor = torch.from_numpy if self.device == _CPU else self._on_device
        obs, next_obs, rewards, returns = batch.obs, batch.next_obs, batch.reward, self._returns
        if env is not None:
            obs, next_obs = env.normalize_obs(obs), env.normalize_obs(next_obs)
            rewards = env.normalize_reward(rewards) if returns is None else returns.normalized(batch, env)
        if self._is_dict:
            obs = {key: tensor(obs[key].reshape(-1, *shape)) for key, shape in self.obs_shape.items()}
            next_obs = {key: tensor(next_obs[key].reshape(-1, *shape)) for key, shape in self.obs_shape.items()}
        elif obs.ndim == 1:
            obs, next_obs = tensor(obs[:, None]), tensor(next_obs[:, None])
        else:
            obs, next_obs = tensor(obs), tensor(next_obs)
        return (DictReplayBufferSamples if self._is_dict else ReplayBufferSamples)(
            obs,
            tensor(batch.action.reshape(-1, self.action_dim)),
            next_obs,
            tensor(batch.terminated.astype(np.float32)[:, None]),
            tensor(rewards[:, None]),
            None if returns is None else tensor(returns.discounts(batch)[:, None]),
        )
