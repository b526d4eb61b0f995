"""Generalised advantage estimation over arrays or tensors."""

import sys
from typing import Any

import numpy as np

from jitreplay.kernels.advantages import float32_advantages, float64_advantages
from jitreplay.kernels.compiler.decorators import overload_later
from jitreplay.utils.arrays import Bytes, to_array
from jitreplay.utils.checks import check_float


def gae(
    rewards: Any, values: Any, next_values: Any, terminated: Any, truncated: Any, *, gamma: float, lam: float
) -> tuple[Any, Any]:
    """Generalised advantage estimates (Schulman et al. 2016), and the returns `advantages + values`.

    No advantage flows back across a termination or a truncation. `@njit` functions can call it too, with arrays.

    Args:
        rewards: Shaped (T, envs), or in any other way that starts with time, as with a further axis for agents.
        values: The value of each step's observation, shaped like `rewards`.
        next_values: The value of each step's true next observation. It is bootstrapped at a truncation and at the last
            step, and ignored where the step terminated.
        terminated: Bools, or 0 and 1, shaped like `rewards`. The axes after the envs' may be left out.
        truncated: Likewise.
        gamma: The discount, from 0 to 1.
        lam: Lambda, from 0 for one-step errors to 1 for whole returns.

    Returns:
        `(advantages, returns)`, in float32, or float64 if `values` is. If `values` is a tensor, they are tensors on its
            device, with no gradient.
    """
    gamma, lam = check_float("gamma", gamma, 0, 1), check_float("lam", lam, 0, 1)
    given = {"rewards": rewards, "values": values, "next_values": next_values}
    arrays = {name: to_array(name, value) for name, value in given.items()}
    shape = arrays["rewards"].shape
    dtype = np.float64 if arrays["values"].dtype == np.float64 else np.float32
    for name, array in arrays.items():
        if array.shape != shape or not shape:
            raise ValueError(f"{name} has shape {array.shape}, but all need one shape (T, envs), like rewards' {shape}")
        if array.dtype.kind not in "biuf":
            raise TypeError(f"{name} must be real numbers, not {array.dtype} values")
    r, v, following = (np.require(array, dtype, ["C", "A"]).ravel() for array in arrays.values())
    flags = _flags("terminated", terminated, shape), _flags("truncated", truncated, shape)
    out = np.empty(r.size, dtype)
    estimate = float32_advantages if dtype is np.float32 else float64_advantages
    estimate(r, v, following, *flags, r.size // max(shape[0], 1), gamma, lam, out)
    results = out.reshape(shape), (out + v).reshape(shape)
    torch = sys.modules.get("torch")
    tensor = next((value for value in (values, rewards) if torch and isinstance(value, torch.Tensor)), None)
    if torch is None or tensor is None:
        return results
    return torch.from_numpy(results[0]).to(tensor.device), torch.from_numpy(results[1]).to(tensor.device)


def _load_overload() -> Any:
    from jitreplay.kernels.extension.advantages import gae_overload

    return gae_overload


overload_later(gae, _load_overload)


def _flags(name: str, value: Any, shape: tuple[int, ...]) -> Bytes:
    array = to_array(name, value)
    if array.shape != shape[: max(array.ndim, min(2, len(shape)))]:
        raise ValueError(f"{name} has shape {array.shape}, but rewards has shape {shape}")
    if array.dtype != bool:
        if array.dtype.kind not in "iuf" or not ((array == 0) | (array == 1)).all():
            raise ValueError(f"{name} must hold bools, or 0 and 1")
        array = array != 0
    if array.shape != shape:
        array = np.broadcast_to(array.reshape(array.shape + (1,) * (len(shape) - array.ndim)), shape)
    return np.ascontiguousarray(array).view(np.uint8).ravel()
