"""Generalised advantage estimates over arrays."""

from collections.abc import Callable
from typing import Any

from jitreplay.kernels.compiler.arguments import ByteArray, Float32Array, Float64Array
from jitreplay.kernels.compiler.decorators import kernel


def _advantages(name: str, reals: Any) -> Callable[..., None]:
    def advantages(
        rewards: reals,
        values: reals,
        next_values: reals,
        terminated: ByteArray,
        truncated: ByteArray,
        width: int,
        gamma: float,
        lam: float,
        out: reals,
    ) -> None:
        """Generalised advantage estimates over flattened (T, width) arrays."""
        for i in range(len(out) - 1, -1, -1):
            ahead = 0.0 if terminated[i] else next_values[i]
            later = 0.0 if terminated[i] or truncated[i] or i + width >= len(out) else out[i + width]
            out[i] = rewards[i] + gamma * (ahead + lam * later) - values[i]

    advantages.__name__ = name  # each signature gets cache files of its own
    return kernel(advantages)


float32_advantages = _advantages("single_advantages", Float32Array)
float64_advantages = _advantages("double_advantages", Float64Array)
