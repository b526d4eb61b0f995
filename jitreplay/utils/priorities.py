"""Checks of priorities, masses and errors, and of the exponent of the weights."""

import math
from typing import Any

import numpy as np

from jitreplay.utils.arrays import Floats, Ids, to_float_array, to_int_array
from jitreplay.utils.checks import check_float
from jitreplay.utils.messages import describe


def check_beta(beta: Any) -> float | None:
    """The exponent for a batch's weights. None leaves it to the sampler."""
    return None if beta is None else check_float("beta", beta)


def check_beta_of_sample(beta: Any) -> float | None:
    """The same as the second argument of `sample`, where `sample(k, n)` is a likely slip for `sample((k, n))`."""
    if type(beta) is int and beta > 1:
        raise ValueError(f"beta={describe(beta)} is no exponent for weights. For k batches of n, call sample((k, n)).")
    return check_beta(beta)


def check_priorities(name: str, values: Floats, highest: float) -> None:
    """Refuse masses or priorities that are negative, not finite, or so large that their sum could overflow."""
    if values.size and not (values.min() >= 0 and values.max() <= highest):
        value = values[~((values >= 0) & (values <= highest))].flat[0]
        if highest < value < math.inf:
            raise ValueError(f"{name} holds {value}, but a sum could overflow with values above {highest:.3g}")
        raise ValueError(f"{name} must be finite and not negative, but holds {value}")


def to_update_arrays(ids: Any, errors: Any) -> tuple[Ids, Floats]:
    """The arguments of `update_priorities` as new, flat arrays of one length."""
    ids, errors = to_int_array("ids", ids), to_float_array("errors", errors)
    if errors.shape != ids.shape and errors.shape != (*ids.shape, 1):
        raise ValueError(f"errors has shape {errors.shape}, but ids has shape {ids.shape}: give one error for each id")
    return ids.flatten(), errors.ravel()


def check_errors(errors: Floats, highest: float) -> None:
    """Refuse errors that aren't finite, or whose size is above the largest priority."""
    is_finite = np.isfinite(errors)
    if not is_finite.all():
        raise ValueError(f"errors must be finite, but holds {errors[~is_finite][0]}")
    check_priorities("errors", np.abs(errors), highest)
