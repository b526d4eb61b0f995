"""`record`, which imports Gymnasium only when it is called."""

from collections.abc import Callable
from typing import Any

from jitreplay.utils.extras import needed_by


def record(env: Any, buffer: Any, transform: Callable[[Any], Any] | None = None) -> Any:
    """Wrap a Gymnasium env or vector env, so that each true transition is added to a buffer.

    The fields are `obs`, `action`, `reward`, `next_obs` and the two flags, and `step(action, **extra)` adds more. At
    an episode's end `next_obs` is the true final observation in every autoreset mode, steps that only reset an env
    aren't stored, and a reset in mid-episode cuts the episode.

    Args:
        buffer: A `ReplayBuffer` or a `RolloutBuffer`.
        transform: Gets each step as a dict, with an env axis for a vector env and the env's info as `step.info`, and
            returns the dict to store. It may edit the dict in place instead. The env's own arrays are never affected.
    """
    with needed_by("record()", extra="gymnasium"):
        from jitreplay.adapters.gymnasium import wrap
    return wrap(env, buffer, transform)
