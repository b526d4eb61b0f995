"""What a buffer must know about the loss that it feeds."""

import math
from typing import Any

from jitreplay.adapters.torchrl.keys import STEPS
from jitreplay.utils.messages import describe
from jitreplay.views import NStep, Sequence, View

# What each loss writes as its error. A subclass may write anything, so names must match exactly.
_TD_ERRORS = {
    "DQNLoss": "squared",
    "DDPGLoss": "squared",
    "TD3Loss": "squared",
    "DistributionalDQNLoss": "absolute",
    "DiscreteSACLoss": "absolute",
}
# Those that raise gamma to `steps_to_next_obs`. Others, such as IQL and REDQ, drop that key.
_TAKE_RETURNS = (*_TD_ERRORS, "SACLoss", "CQLLoss", "DiscreteCQLLoss", "CrossQLoss", "TD3BCLoss")


def check(loss: Any) -> None:
    if not hasattr(loss, "tensor_keys"):
        raise TypeError(f"loss must be a TorchRL loss, such as a DQNLoss, not {describe(loss)}")


def _name(part: Any) -> str:
    return type(part).__name__ if type(part).__module__.startswith("torchrl.") else ""


def td_error_of(loss: Any) -> str | None:
    """`"squared"` or `"absolute"`, or None for an unknown loss."""
    if _name(loss) == "SACLoss":  # only its first version, which has a network for state values, squares its error
        return "absolute" if getattr(loss, "value_network", None) is None else "squared"
    return _TD_ERRORS.get(_name(loss))


class LossCheck:
    """Refuses a loss that would misread the samples. Losses and views can be changed, so it is asked at each one."""

    def __init__(self, loss: Any, weighted: bool) -> None:
        self._loss, self._weighted = loss, weighted
        self._estimates = getattr(loss, "default_value_estimator", None) is not None
        self._passed: tuple[Any, ...] = ()

    def require(self, views: tuple[View, ...]) -> None:
        loss = self._loss
        estimator = loss.value_estimator if views and self._estimates else None
        estimator = loss if estimator is None else estimator  # a distributional loss has its own gamma
        gamma: Any = getattr(estimator, "gamma", None) if views else None
        # Reading gamma's value would wait for a GPU. It is kept last, so that its id can't be reused.
        version = gamma._version if hasattr(gamma, "is_inference") and not gamma.is_inference() else None
        names = *vars(loss.tensor_keys).values(), *vars(estimator.tensor_keys).values()
        if (state := (views, estimator, names, id(gamma), version, gamma)) == self._passed:
            return
        one_step = estimator is loss or _name(estimator) == "TD0Estimator"
        if self._weighted:
            _require_keys("the sampler's weights", [loss], "priority_weight")
        for view in views:
            if isinstance(view, Sequence) and not one_step:
                _require_keys("the breaks in a Sequence", [loss, estimator], "done")
            if isinstance(view, NStep) and view.n > 1:
                _require_returns(loss, estimator, one_step, view.gamma)
        self._passed = state


def _require_keys(purpose: str, parts: list[Any], *names: str) -> None:
    for part in parts:
        for name in names:
            if (key := getattr(part.tensor_keys, name, name)) not in (name, (name,)):
                raise ValueError(
                    f"the loss reads {name} from {key!r}, but for {purpose} it must read {name!r}. "
                    f"Leave {name}= out of set_keys(), and use that name in the data."
                )


def _require_returns(loss: Any, estimator: Any, one_step: bool, gamma: float) -> None:
    """The buffer discounts the rewards within a return, and the loss what follows it."""
    if _name(loss) not in _TAKE_RETURNS:
        raise ValueError(
            f"NStep needs a loss that raises gamma to {STEPS!r}, but {type(loss).__name__} isn't known to. Use one of "
            f"{', '.join(_TAKE_RETURNS)}, or drop the view. For a loss of your own that does, leave loss= out."
        )
    if not one_step:
        raise ValueError(
            f"NStep sums the rewards, and the loss's {type(estimator).__name__} would sum them again. "
            "Use ValueEstimators.TD0, or drop the view."
        )
    _require_keys("NStep's returns", [loss, estimator], "reward", "done", "terminated", STEPS)
    if not math.isclose(own := float(estimator.gamma), gamma, rel_tol=1e-6):
        raise ValueError(
            f"NStep has gamma={gamma}, but the loss has {own:.7g}. Change the view, "
            f"or call loss.make_value_estimator(gamma={gamma}) first."
        )
