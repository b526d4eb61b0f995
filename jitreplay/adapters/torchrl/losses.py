"""What a buffer must know about the loss that it feeds."""

import math
from typing import Any

from jitreplay.checks import show

# Whether each loss writes the square of its error. A subclass may write anything, so names must match exactly.
_SQUARED = {
    "DQNLoss": True,
    "DDPGLoss": True,
    "TD3Loss": True,
    "DistributionalDQNLoss": False,
    "DiscreteSACLoss": False,
}


def check(loss: Any) -> None:
    if not hasattr(loss, "tensor_keys"):
        raise TypeError(f"loss must be a TorchRL loss, such as a DQNLoss, not {show(loss)}")


def td_error_of(loss: Any) -> str | None:
    """`"squared"` or `"absolute"`, or None for an unknown loss."""
    name = type(loss).__name__ if type(loss).__module__.startswith("torchrl.") else ""
    # SAC's first version, which has a network for state values, squares its error, and the second doesn't.
    squared = getattr(loss, "value_network", None) is not None if name == "SACLoss" else _SQUARED.get(name)
    return None if squared is None else "squared" if squared else "absolute"


def require_gamma(loss: Any, gamma: float) -> None:
    """The buffer discounts the rewards within a return, and the loss what follows it."""
    own = float(loss.gamma if type(loss).__name__ == "DistributionalDQNLoss" else loss.value_estimator.gamma)
    if not math.isclose(own, gamma, rel_tol=1e-6):
        raise ValueError(
            f"NStep has gamma={gamma}, but the loss has {own:.7g}. Change the view, "
            f"or call loss.make_value_estimator(gamma={gamma}) before making the buffer."
        )
