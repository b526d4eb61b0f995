"""The wrappers behind `record`."""

from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper

from jitreplay.adapters.transitions import (
    Transform,
    adder,
    as_stored,
    check_extra,
    copied,
    copiers,
    is_dense,
    transition,
)
from jitreplay.fields.spaces import spaces_of
from jitreplay.utils import nests
from jitreplay.utils.arrays import to_array
from jitreplay.utils.assignments import NO_VALUE, WatchedOptions
from jitreplay.utils.checks import check_function
from jitreplay.utils.messages import describe

CLASH = "step() can't take {}=, which comes from the env"
#: What an env raises for a bad action, before it moves.
REFUSALS = AssertionError, LookupError, TypeError, ValueError, gymnasium.error.Error


class Recording(WatchedOptions):
    """What every recording env does about a call that fails: no episode may run across a step that wasn't stored."""

    _buffer: Any
    _copy_action: Callable[[Any], Any]
    _is_behind = False  # whether the env may have moved on unseen, so that the next step's `obs` isn't known
    _is_adding = False  # whether this call has come to its add, whose failure cuts the episode itself
    _refusals: tuple[type[Exception], ...] = ()  # the errors that are taken to leave the env where it was

    def _options_in_force(self) -> dict[str, Any]:
        return {"buffer": self._buffer, "transform": NO_VALUE}

    def _checked_action(self, action: Any, extra: dict[str, Any]) -> Any:
        """Check a step's arguments before the env moves, and return a copy of the action."""
        check_extra(extra, self._buffer.ends, CLASH)
        return self._copy_action(action)

    def _moving_env(self, call: Callable[..., Any], *args: Any) -> Any:
        vars(self)["_is_adding"] = False
        try:
            return call(*args)
        except BaseException as error:
            if not isinstance(error, Exception if self._is_adding else self._refusals):
                vars(self)["_is_behind"] = True
            raise

    def _catch_up(self) -> None:
        """Leave a step out, once it has shown where the env is."""
        self._buffer.end_episode()
        self._is_behind = False


class Recorder(gymnasium.Wrapper[Any, Any, Any, Any], Recording):
    _refusals = REFUSALS

    def __init__(self, env: gymnasium.Env[Any, Any], buffer: Any, transform: Transform) -> None:
        super().__init__(env)
        self._buffer, self._add = buffer, adder(buffer, transform)
        self._copy_obs, self._copy_action = copiers(env)
        self._obs: Any = None
        self._ended = False
        inner: Any = env
        while isinstance(inner, gymnasium.Wrapper) and not isinstance(inner, gymnasium.wrappers.Autoreset):
            inner = inner.env
        self.resets_itself = isinstance(inner, gymnasium.wrappers.Autoreset)

    def reset(self, **options: Any) -> Any:
        return self._moving_env(self._reset, options)

    def _reset(self, options: dict[str, Any]) -> Any:
        obs, info = self.env.reset(**options)
        self._buffer.end_episode()
        self._obs, self._ended, self._is_behind = self._copy_obs(obs), False, False
        return obs, info

    def step(self, action: Any, **extra: Any) -> Any:
        if self._obs is None or (self._ended and not self.resets_itself):
            raise RuntimeError("call reset() on the recording env before step(), and again after each episode's end")
        return self._moving_env(self._step, action, self._checked_action(action, extra), extra)

    def _step(self, action: Any, taken: Any, extra: dict[str, Any]) -> Any:
        result = next_obs, reward, terminated, truncated, info = self.env.step(action)
        obs, was_reset = self._obs, self._ended
        self._obs, self._ended = self._copy_obs(next_obs), bool(terminated or truncated)
        if self._is_behind:
            self._catch_up()
        elif not was_reset:
            stored = False
            try:
                vars(self)["_is_adding"] = True
                self._add(transition(obs, taken, reward, self._obs, extra), terminated, truncated, info)
                stored = True
            finally:
                if self._ended or not stored:  # the flags may not be kept, and a lost step is a gap
                    self._buffer.end_episode()
        return result


class VectorRecorder(VectorWrapper, Recording):
    def __init__(self, env: VectorEnv[Any, Any, Any], buffer: Any, transform: Transform) -> None:
        super().__init__(env)
        self._buffer, self._add = buffer, adder(buffer, transform)
        self._copy_obs, self._copy_action = copiers(env)
        self._mode = _autoreset_mode(env)
        self.resets_itself = self._mode != AutoresetMode.DISABLED
        self._obs: Any = None
        self._ended = np.zeros(env.num_envs, bool)  # and not reset yet
        self._game_starts = np.zeros(env.num_envs, np.int64) if hasattr(env.unwrapped, "ale") else None
        if self._game_starts is not None and getattr(env.unwrapped, "batch_size", env.num_envs) != env.num_envs:
            raise ValueError("record() needs every env to step at once, so leave out ALE's batch_size")

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        return self._moving_env(self._reset, seed, options)

    def _reset(self, seed: Any, options: dict[str, Any] | None) -> Any:
        mask = np.array((options or {}).get("reset_mask", np.ones(self.num_envs, bool)), bool)  # the env may pop it
        obs, info = self.env.reset(seed=seed, options=options)
        before, self._obs = dict(nests.leaves(self._obs)), self._copy_obs(obs)
        if not mask.all():
            for path, now in nests.leaves(self._obs):  # some envs ignore the mask, and reset them all
                was = before.get(path)
                mask |= [was is None or _content(was[env]) != _content(now[env]) for env in range(self.num_envs)]
        self._buffer.end_episode(np.flatnonzero(mask))
        self._ended = self._ended & ~mask
        self._really_reset(mask, info)
        self._is_behind = self._is_behind and not mask.all()
        return obs, info

    def step(self, actions: Any, **extra: Any) -> Any:
        if self._obs is None or (not self.resets_itself and self._ended.any()):
            raise RuntimeError("call reset() on the recording env before step(), and for each env whose episode ended")
        return self._moving_env(self._step, actions, self._checked_action(actions, extra), extra)

    def _step(self, actions: Any, taken: Any, extra: dict[str, Any]) -> Any:
        result = next_obs, reward, terminated, truncated, info = self.env.step(actions)
        obs, self._obs, where = self._obs, self._copy_obs(next_obs), None
        next_obs = self._obs
        ended = (to_array("terminated", terminated) != 0) | (to_array("truncated", truncated) != 0)
        stored = False
        try:
            if self._mode != AutoresetMode.SAME_STEP:
                reset, self._ended = self._really_reset(self._ended, info), ended
                where = ~reset if reset.any() else None
            elif (reset := self._really_reset(ended, info)).any():
                next_obs = _with_final_observations(spaces_of(self)[0], next_obs, info, np.flatnonzero(reset))
            if self._is_behind:
                self._catch_up()
            elif where is None or where.any():
                vars(self)["_is_adding"] = True
                self._add(transition(obs, taken, reward, next_obs, extra), terminated, truncated, info, where)
            stored = True
        finally:
            if ended.any() or not stored:  # the flags may not be kept, and a lost step is a gap
                self._buffer.end_episode(np.flatnonzero(ended) if stored else None)
        return result

    def _really_reset(self, due: Any, info: dict[str, Any]) -> Any:
        """Which of the envs that were due to reset did so.

        With `life_loss_info`, ALE signals an end, plays on, and leaves rubbish in `final_obs`. Only its frame counters
        tell that from a reset.
        """
        if self._game_starts is None:
            return due
        if "episode_frame_number" not in info:
            raise RuntimeError("record() needs ALE's frame numbers in info, but a wrapper has removed them")
        before, self._game_starts = self._game_starts, info["frame_number"] - info["episode_frame_number"]
        return due & (before != self._game_starts)


def _content(value: Any) -> list[Any]:
    """One env's value in a form that can be compared."""
    return [leaf.tobytes() if isinstance(leaf, np.ndarray | np.generic) else leaf for _, leaf in nests.leaves(value)]


def _copy_env_item(target: Any, source: Any, env: int, batched: bool) -> None:
    """Copy one env's item into a batched nest. The source's keys may be in another order."""
    if nests.is_container(target):
        for key, child in nests.children(target):
            _copy_env_item(child, source[key], env, batched)
    elif isinstance(target, list):
        target[env] = source[env] if batched else source
    else:
        target[env] = to_array("a final observation", source[env] if batched else source)


def _with_final_observations(space: Any, obs: Any, info: Any, envs: Any) -> Any:
    if isinstance(info, list):  # from DictInfoToList
        info = {"final_obs": [each.get("final_obs") for each in info]}
    if "final_obs" not in info:
        raise RuntimeError(
            "the env resets in the same step, but its info has no 'final_obs', so the step can't be stored"
        )
    obs, final = copied(obs), info["final_obs"]
    batched = nests.is_container(final)  # otherwise it is an array or a list, with an item for each env
    for env in envs:
        source = final if batched else final[env]
        _copy_env_item(obs, source if is_dense(space) else as_stored(space, source, is_batched=batched), env, batched)
    return obs


def _autoreset_mode(env: Any) -> AutoresetMode:
    mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
    if mode is None:
        raise ValueError("the vector env doesn't say how it resets: set its metadata['autoreset_mode']")
    return AutoresetMode(mode)


def is_env(value: object) -> bool:
    return isinstance(value, gymnasium.Env | VectorEnv)


def check_recording(buffer: Any, transform: Transform, count: int | None) -> None:
    if not hasattr(buffer, "end_episode"):
        raise TypeError(f"record() needs a ReplayBuffer or a RolloutBuffer, not {describe(buffer)}")
    if transform is not None:
        check_function("transform", transform)
    if buffer.num_envs != count:
        raise ValueError(f"this env needs a buffer with num_envs={count}, not num_envs={buffer.num_envs}")


def wrap(env: Any, buffer: Any, transform: Transform) -> Any:
    if not is_env(env):
        raise TypeError(f"record() needs a Gymnasium env or vector env, or a PettingZoo env, not {describe(env)}")
    check_recording(buffer, transform, env.num_envs if isinstance(env, VectorEnv) else None)
    return VectorRecorder(env, buffer, transform) if isinstance(env, VectorEnv) else Recorder(env, buffer, transform)
