"""`record`, which imports Gymnasium only when it is called, and PettingZoo only for one of its envs."""

from collections.abc import Callable
from typing import Any

from jitreplay.fields.agent_spaces import is_parallel_env
from jitreplay.utils.extras import needed_by


def record(env: Any, buffer: Any, transform: Callable[[Any], Any] | None = None) -> Any:
    """Wrap a Gymnasium env or vector env, or a PettingZoo parallel env, so that each true transition is added.

    The fields are `obs`, `action`, `reward`, `next_obs` and the two flags, and `step(action, **extra)` adds more. At
    an episode's end `next_obs` is the true final observation in every autoreset mode, steps that only reset an env
    aren't stored, and a reset in mid-episode cuts the episode.

    A PettingZoo env's agents are stacked in the order of `possible_agents`. Observations and actions stay dicts by
    agent where their spaces differ. An agent that isn't in the env stores zeros, and counts as terminated.

    Args:
        buffer: A `ReplayBuffer` or a `RolloutBuffer`.
        transform: Gets each step as a dict, with an env axis for a vector env and the env's info as `step.info`, and
            returns the dict to store. It may edit the dict in place instead. The env's own arrays are never affected.
    """
    if is_parallel_env(env):
        from jitreplay.adapters.pettingzoo import ParallelRecorder

        return ParallelRecorder(env, buffer, transform)
    with needed_by("record()", extra="gymnasium"):
        from jitreplay.adapters.gymnasium import wrap
    return wrap(env, buffer, transform)
