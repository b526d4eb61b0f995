"""What the library's n-step returns need beyond `NStep`."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitreplay.adapters.sb3.steps import StepValues, cast_step
from jitreplay.buffer.replay import ReplayBuffer
from jitreplay.delivery.batch import Batch
from jitreplay.fields.specs import Field
from jitreplay.utils import nests
from jitreplay.utils.arrays import Mask
from jitreplay.views import NStep


class Returns:
    """Stops returns at resets that set no flag, and recovers each return's length and single rewards.

    The library's discount is `gamma ** k` even after a termination, and `VecNormalize` clips each reward before the
    sum. So a step stores its `phase`, which counts steps modulo n, and its env's last n rewards, each at its own phase.
    `NStep` reads the `next_` fields from a return's last step, which therefore tells of all the steps before it.
    """

    def __init__(self, view: NStep, fields: dict[str, Any], envs: int) -> None:
        phase = Field((), np.int16 if view.n < 2**15 else np.int32)
        self.fields = {"phase": phase, "next_phase": phase, "next_rewards": Field((view.n,))}
        self._given, self._envs, self._n = fields, envs, view.n
        self._dtypes = {key: spec.dtype for (*_, key), spec in nests.leaves(fields["obs"], ("obs",))}
        self._dtype = getattr(fields["obs"], "dtype", None)
        self._powers = (view.gamma ** np.arange(view.n)).astype(np.float32)
        self._discounts = np.array([view.gamma**view.n, *self._powers[1:]], np.float32)  # by length modulo n
        self._phases = list(np.arange(view.n, dtype=phase.dtype)[:, None].repeat(envs, 1))
        self._phase = 0
        self._rewards = np.zeros((envs, view.n))  # wide, so that only the buffer refuses a value
        self._latest: list[bytes] = []  # each leaf of the newest steps' `next_obs`

    def add(self, buffer: ReplayBuffer, step: StepValues) -> None:
        phase = self._phase
        try:
            obs, latest = self._bytes(step["obs"]), self._bytes(step["next_obs"])
            self._rewards[:, phase] = step["reward"]
        except (AttributeError, LookupError, TypeError, ValueError):
            obs = None
        if obs != self._latest:
            step = cast_step(self._given, step, self._envs)  # refuses a bad step before any episode is ended
            obs, latest = self._bytes(step["obs"]), self._bytes(step["next_obs"])
            self._rewards[:, phase] = step["reward"]
            buffer.end_episode(self._changed(obs))
        following = (phase + 1) % self._n
        step["phase"], step["next_phase"] = self._phases[phase], self._phases[following]
        step["next_rewards"] = self._rewards
        try:
            buffer.add(step)
            self._phase, self._latest = following, latest
        except (MemoryError, TypeError, ValueError):  # a refusal changes nothing
            raise
        except BaseException:  # the step may be in, and no return may hold its phase twice
            buffer.end_episode()
            raise

    def _bytes(self, obs: Any) -> list[bytes]:
        """It raises unless each leaf is an array of its field's dtype."""
        if self._dtype is not None:
            return [(obs if obs.dtype is self._dtype else obs.astype(self._dtype, casting="no")).tobytes()]
        return [obs[key].astype(dtype, casting="no", copy=False).tobytes() for key, dtype in self._dtypes.items()]

    def _changed(self, obs: list[bytes]) -> Mask:
        changed = np.zeros(self._envs, bool)
        for new, old in zip(obs, self._latest, strict=False):
            changed |= (np.frombuffer(new, np.uint8) != np.frombuffer(old, np.uint8)).reshape(self._envs, -1).any(1)
        return changed

    def discounts(self, batch: Batch) -> NDArray[np.float32]:
        return self._discounts.take(batch.next_phase - batch.phase)  # a negative index wraps, as phases do

    def normalized(self, batch: Batch, env: Any) -> NDArray[np.float32]:
        delays = (np.arange(self._n) - batch.phase[:, None]) % self._n
        inside = delays <= (batch.next_phase - batch.phase - 1)[:, None] % self._n
        return (np.where(inside, env.normalize_reward(batch.next_rewards), 0) * self._powers[delays]).sum(1)
