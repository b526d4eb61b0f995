"""`record`, which imports Gymnasium only when it is called, and PettingZoo only for one of its envs."""

from collections.abc import Callable
from typing import Any

from jitreplay.fields.agent_spaces import is_parallel_env
from jitreplay.utils.extras import needed_by


def record(env: Any, buffer: Any, transform: Callable[[Any], Any] | None = None) -> Any:
    """Wrap an env so that each true transition is added to a buffer. Make it the outermost wrapper.

    The fields are `obs`, `action`, `reward`, `next_obs` and the two flags, and `step(action, **extra)` adds more. At an
    episode's end `next_obs` is the true final observation in every autoreset mode, and steps that only reset an env
    aren't stored.

    A reset in mid-episode cuts the episode, even for an env outside `reset_mask`, if its observation changed. So does a
    step that the buffer refuses. After Ctrl-C or an env's error, the env may have moved on unseen, so unless it is
    reset, the next step is left out and the episode is cut. An env that isn't a vector env is taken to have stayed
    where it was if it raises `AssertionError`, `LookupError`, `TypeError`, `ValueError` or one of Gymnasium's errors,
    as for a bad action.

    A deep copy of the wrapper adds to a copy of the buffer. To look ahead, copy the env inside it.

    A PettingZoo env's agents are stacked in the order of `possible_agents`. Observations and actions stay dicts by
    agent where their spaces differ, and a name that is no string or integer becomes its `str`. An agent that isn't in
    the env stores zeros, whatever action it is given, and counts as terminated. So does one that leaves `env.agents`
    with no flag. An extra field that is a dict by agent is stacked, with zeros for the agents that it lacks.

    Args:
        env: A Gymnasium env or vector env, or a PettingZoo parallel env.
        buffer: A `ReplayBuffer` or a `RolloutBuffer`, with a vector env's `num_envs`. The flags get the names in its
            `ends`. One that is None there isn't stored, but cuts the episode, and for a termination that warns, since
            returns would bootstrap there.
        transform: Gets each step as a dict, with any axis of envs or agents and the env's info as `step.info`, and
            returns the dict to store. It may edit the dict in place instead. What the env returns is never affected.
            Text comes as `str` and a `Sequence` as an array for each entry of its items, or from a vector env as lists
            of those.
    """
    if is_parallel_env(env):
        from jitreplay.adapters.pettingzoo import ParallelRecorder

        return ParallelRecorder(env, buffer, transform)
    with needed_by("record()", extra="gymnasium"):
        from jitreplay.adapters.gymnasium import wrap
    return wrap(env, buffer, transform)
