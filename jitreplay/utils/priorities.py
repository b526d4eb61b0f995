"""Checks of priorities, masses and errors, and of the exponent of the weights."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitreplay.utils.arrays import Floats
from jitreplay.utils.checks import check_float
from jitreplay.utils.messages import describe


def check_beta(beta: Any) -> float:
    """The `beta` of a sample, which a slip for `sample((k, n))` would otherwise pass for."""
    if type(beta) is int and beta > 1:
        raise ValueError(f"beta={describe(beta)} is no exponent for weights. For k batches of n, call sample((k, n)).")
    return check_float("beta", beta)


def check_priorities(name: str, values: Floats, highest: float) -> None:
    """Refuse masses or priorities that are negative, not finite, or so large that their sum could overflow."""
    if values.size and not (values.min() >= 0 and values.max() <= highest):
        value = values[~((values >= 0) & (values <= highest))].flat[0]
        if highest < value < math.inf:
            raise ValueError(f"{name} holds {value}, but a sum could overflow with values above {highest:.3g}")
        raise ValueError(f"{name} must be finite and not negative, but holds {value}")


def check_one_error_each(ids: NDArray[Any], errors: NDArray[Any]) -> None:
    if errors.shape != ids.shape and errors.shape != (*ids.shape, 1):
        raise ValueError(f"errors has shape {errors.shape}, but ids has shape {ids.shape}: give one error for each id")


def check_errors(errors: Floats, highest: float) -> None:
    """Refuse errors that aren't finite, or whose size is above the largest priority."""
    if not np.abs(errors).max(initial=0) <= highest:
        for value in errors[~np.isfinite(errors)][:1]:
            raise ValueError(f"errors must be finite, but holds {value}")
        check_priorities("errors", np.abs(errors), highest)
