"""`gae` in compiled code. The loop is the kernels' own, compiled into its caller."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import njit, types
from numba.core.errors import TypingError

from jitreplay.kernels.advantages import float64_advantages


def _flatten(array, dtype):
    flat = np.empty(array.size, dtype)
    for i, value in enumerate(array.flat):
        flat[i] = value
    return flat


def _spread_flags(array, size):
    """A flag for each of `size` values, where the array may lack their last axes."""
    flags, repeats = np.empty(size, np.uint8), size // max(array.size, 1)
    for i, value in enumerate(array.flat):
        if value != 0 and value != 1:
            raise ValueError("terminated and truncated must hold bools, or 0 and 1")
        for at in range(i * repeats, (i + 1) * repeats):
            flags[at] = value != 0
    return flags


@functools.cache
def _compiled(function: Callable[..., Any]) -> Any:
    return njit(fastmath=False)(function)  # or a caller's option would be inherited


def _require_reals(name: str, kind: Any, ranks: range) -> None:
    if not isinstance(kind, types.Array) or not isinstance(kind.dtype, types.Boolean | types.Integer | types.Float):
        raise TypingError(f"{name} must be an array of real numbers, not {kind}")
    if kind.ndim not in ranks:
        raise TypingError(f"{name} has rank {kind.ndim}, but all need one shape (T, envs), like that of rewards")


def gae_overload(rewards, values, next_values, terminated, truncated, gamma, lam):
    rank = max(getattr(rewards, "ndim", 1), 1)
    for name, kind in {"rewards": rewards, "values": values, "next_values": next_values}.items():
        _require_reals(name, kind, range(rank, rank + 1))
    for name, kind in {"terminated": terminated, "truncated": truncated}.items():
        _require_reals(name, kind, range(min(2, rank), rank + 1))
    for name, kind in {"gamma": gamma, "lam": lam}.items():
        if not isinstance(kind, types.Integer | types.Float):
            raise TypingError(f"{name} must be a number, not {kind}")
    dtype = np.float64 if values.dtype == types.float64 else np.float32
    flatten, spread_flags, estimate = map(_compiled, (_flatten, _spread_flags, vars(float64_advantages)["function"]))

    def gae(rewards, values, next_values, terminated, truncated, gamma, lam):
        shape, size = rewards.shape, rewards.size
        if not (0 <= gamma <= 1 and 0 <= lam <= 1):
            raise ValueError("gamma and lam must be from 0 to 1")
        if values.shape != shape or next_values.shape != shape:
            raise ValueError("values and next_values must have the shape of rewards")
        for axis in range(len(shape)):
            if (axis < terminated.ndim and terminated.shape[axis] != shape[axis]) or (
                axis < truncated.ndim and truncated.shape[axis] != shape[axis]
            ):
                raise ValueError("terminated and truncated must have the shape of rewards, or its first axes")
        advantages, returns = np.empty(size, dtype), flatten(values, dtype)
        estimate(
            flatten(rewards, dtype),
            returns,
            flatten(next_values, dtype),
            spread_flags(terminated, size),
            spread_flags(truncated, size),
            size // max(shape[0], 1),
            np.float64(gamma),
            np.float64(lam),
            advantages,
        )
        for i in range(size):
            returns[i] += advantages[i]
        return advantages.reshape(shape), returns.reshape(shape)

    return gae
