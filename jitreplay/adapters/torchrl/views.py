"""Which views TorchRL's losses can read, and what those need of the data."""

from collections.abc import Collection, Iterable

from jitreplay.adapters.torchrl.keys import REWARD, STEPS, TRAJECTORY, Key, carried, label
from jitreplay.utils.messages import describe
from jitreplay.views import NStep, Sequence, View


def check(views: Iterable[View]) -> None:
    for view in views:
        if not (isinstance(view, NStep) or (isinstance(view, Sequence) and not view.first_only)):
            raise ValueError(f"this buffer takes NStep, and Sequence without first_only, not {describe(view)}")


def check_keys(views: Collection[View], keys: Collection[Key], timed: bool) -> None:
    """`timed` says that the steps' order is known without trajectory ids."""
    if not views:
        return
    returns = any(isinstance(view, NStep) for view in views)
    needed: list[Key] = [("next", "done"), ("next", "terminated")]
    for key in [*needed, REWARD] if returns else needed:
        if key not in keys:
            raise ValueError(f"the views need {label(key)}, which the data lacks")
    if not carried(keys):
        raise ValueError("the views need an observation that is also under 'next', but the data has none")
    if TRAJECTORY not in keys and not timed:
        raise ValueError(
            f"the views must tell trajectories apart, but the data has neither {label(TRAJECTORY)} nor a batch axis "
            "named 'time'. Keep that key, or add rollouts without flattening them."
        )
    if not returns:
        return
    for key in keys:
        if key == (STEPS,):
            raise ValueError(f"the data has {STEPS!r}, so it holds returns already. Drop MultiStep or NStep.")
        if key[0] == "next" and key[2:] and key[-1] in ("reward", "done"):
            raise ValueError(f"NStep reads only the reward and flags right under 'next', not {label(key)}")
