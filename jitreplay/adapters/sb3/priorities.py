"""What the prioritized algorithms share: their buffer, the schedule of beta, and the weighted loss."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from stable_baselines3.common import buffers
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from torch import Tensor

from jitreplay.adapters.sb3.buffer import ReplayBuffer
from jitreplay.buffer.replay import ReplayBuffer as Buffer
from jitreplay.samplers import Prioritized, Ranked
from jitreplay.utils.assignments import WatchedOptions
from jitreplay.utils.checks import check_float
from jitreplay.utils.messages import describe

_DEFAULTS = (None, buffers.ReplayBuffer, buffers.DictReplayBuffer, buffers.NStepReplayBuffer)


class PrioritizedAlgorithm(OffPolicyAlgorithm, WatchedOptions):
    """It comes before one of the library's algorithms among the bases, and takes all of that one's arguments."""

    replay_buffer: ReplayBuffer
    replay_buffer_class: Any
    replay_buffer_kwargs: dict[str, Any]
    n_steps: int
    _assignable = ("beta", "final_beta")

    def __init__(
        self, *args: Any, alpha: float | None = None, beta: float | None = None, final_beta: float = 1.0, **kwargs: Any
    ) -> None:
        self.alpha, self.beta, self.final_beta = alpha, beta, final_beta
        super().__init__(*args, **kwargs)

    def _options_in_force(self) -> dict[str, Any]:
        alpha = getattr(self.replay_buffer.buffer.sampler, "alpha", None)
        return {"alpha": alpha, "beta": self.beta, "final_beta": self.final_beta}

    @property
    def current_beta(self) -> float:
        """The weights' exponent at this point of `learn()`. It is logged as `train/beta`.

        Each `learn(reset_num_timesteps=False)` has a new end, so beta falls back and rises again, as the library's
        schedules do. Pass `final_beta=beta` to keep it level.
        """
        first, left = self._sampler().beta, min(max(self._current_progress_remaining, 0.0), 1.0)
        return left * first + (1 - left) * self.final_beta

    def _sampler(self) -> Prioritized | Ranked:
        sampler = self.replay_buffer_kwargs.get("sampler", Prioritized())
        if not isinstance(sampler, Prioritized | Ranked):
            raise TypeError(
                f"{type(self).__name__} needs the sampler Prioritized() or Ranked(), not {describe(sampler)}"
            )
        given: dict[str, Any] = {"alpha": self.alpha, "beta": self.beta}
        return replace(sampler, **{name: value for name, value in given.items() if value is not None})

    def _setup_model(self) -> None:
        self.final_beta = check_float("final_beta", self.final_beta)
        if self.replay_buffer_class in _DEFAULTS:  # a plain model's file names the class that the library chose
            self.replay_buffer_class = ReplayBuffer
        if not issubclass(self.replay_buffer_class, ReplayBuffer):
            raise TypeError(
                f"{type(self).__name__} needs jitreplay's ReplayBuffer or a subclass, not {self.replay_buffer_class}. "
                "Leave replay_buffer_class out."
            )
        given, n_steps = self.replay_buffer_kwargs, self.n_steps
        own = {"gamma": self.gamma} | ({} if n_steps == 1 else {"n_steps": n_steps})
        for name, value in own.items():
            if given.get(name, value) != value:
                raise ValueError(f"{name} is {value}, but {given[name]} in replay_buffer_kwargs. Leave it out there.")
        options = given | own | {"sampler": self._sampler()}
        if options.get("n_steps", 1) == 1:
            del options["gamma"]
        # The library would warn that n_steps is ignored. What the user gave is put back, since that is what is saved.
        self.replay_buffer_kwargs, self.n_steps = options, 1
        try:
            super()._setup_model()
        finally:
            self.replay_buffer_kwargs, self.n_steps = given, n_steps

    def _setup_learn(
        self, total_timesteps: int, callback: Any = None, reset_num_timesteps: bool = True, *args: Any, **kwargs: Any
    ) -> Any:
        self._check_returns()
        if reset_num_timesteps or self._last_obs is None:
            self.replay_buffer.end_episode()
        return super()._setup_learn(total_timesteps, callback, reset_num_timesteps, *args, **kwargs)

    def _check_returns(self) -> None:
        buffer = self.replay_buffer
        n_steps = self.replay_buffer_kwargs.get("n_steps", 1) if self.n_steps == 1 else self.n_steps
        if buffer.n_steps != n_steps or (n_steps > 1 and buffer.gamma != self.gamma):
            raise ValueError(
                f"the model has n_steps={n_steps} and gamma={self.gamma}, but its buffer was made for "
                f"{buffer.buffer.views or 'one-step returns'}. Give both to the constructor or to load()."
            )

    def load_replay_buffer(self, path: Any, truncate_last_traj: bool = True) -> None:
        """Load a buffer that this adapter saved. It keeps its priorities, and takes on this model's sampler.

        Args:
            path: What `save_replay_buffer` wrote, from a model with the same `n_steps`, `gamma` and number of envs.
            truncate_last_traj: Ignored, as the library ignores it for any buffer but `HerReplayBuffer`.
        """
        own = self.replay_buffer
        try:
            super().load_replay_buffer(path, truncate_last_traj)
            loaded = self.replay_buffer
        finally:
            self.replay_buffer = own
        if not isinstance(loaded, ReplayBuffer):
            raise TypeError(f"{type(self).__name__} needs a buffer saved by jitreplay's adapter, not {type(loaded)}")
        if loaded.n_envs != own.n_envs:
            raise ValueError(f"the saved buffer has n_envs={loaded.n_envs}, but the model has {own.n_envs}. Match it.")
        old, sampler = loaded.buffer, self._sampler()
        if old.views != own.buffer.views:
            saved, wanted = (each.views or "one-step returns" for each in (old, own.buffer))
            raise ValueError(f"the saved buffer has {saved}, but the model has {wanted}. Match its n_steps and gamma.")
        if old.sampler != sampler:
            options: dict[str, Any] = {"num_envs": old.num_envs, "views": old.views, "output": "numpy"}
            options["track_coverage"] = self.replay_buffer_kwargs.get("track_coverage", False)
            loaded.buffer = Buffer(old.capacity, old.fields, sampler=sampler, **options)
            loaded.buffer.load_state_dict(old.state_dict())
        self.replay_buffer = loaded

    def _begin_training(self, *optimizers: Any) -> float:
        self._check_returns()  # a callback may have changed gamma
        self.policy.set_training_mode(True)
        self._update_learning_rate([each for each in optimizers if each is not None])
        beta = self.current_beta
        self.logger.record("train/beta", beta)
        return beta

    def _sample_weighted(self, batch_size: int, beta: float) -> tuple[Any, Tensor, Tensor]:
        return self.replay_buffer.sample_weighted(batch_size, self._vec_normalize_env, beta)

    def _td_loss(
        self, steps: Any, weights: Tensor, ids: Tensor, values: Sequence[Tensor], next_value: Tensor, loss: Any
    ) -> Tensor:
        """The sum of each critic's weighted loss. A step's largest error among them becomes its priority."""
        estimates = torch.cat(list(values), 1)
        discount = self.gamma if steps.discounts is None else steps.discounts
        goal = (steps.rewards + (1 - steps.dones) * discount * next_value).expand_as(estimates)
        self.replay_buffer.update_priorities(ids, (estimates.detach() - goal).abs().amax(1))
        return (weights * loss(estimates, goal, reduction="none")).mean(0).sum()

    def _end_training(self, history: dict[str, list[float]]) -> None:
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        for name, values in history.items():
            self.logger.record(f"train/{name}", sum(values) / len(values))
