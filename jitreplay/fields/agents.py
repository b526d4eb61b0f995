"""The axis of agents that flags and rewards share under `Ends(per_agent=True)`."""

from typing import Any

from jitreplay.fields.specs import Ends, Field, is_flag
from jitreplay.utils import nests
from jitreplay.utils.messages import count_of, describe


def _flags_in(nest: dict[str, Any], ends: Ends) -> list[str]:
    """The names of the flags per agent that are known so far."""
    names = (ends.terminated, ends.truncated) if ends.per_agent else ()
    return [name for name in names if name is not None and name in nest]


def count_agents(nest: dict[str, Any], ends: Ends) -> int | None:
    """For fields that have been checked. It is None unless they have a flag per agent."""
    return next((nest[name].shape[0] for name in _flags_in(nest, ends)), None)


def check_agent_fields(nest: dict[str, Any], ends: Ends) -> None:
    """Refuse flags and rewards that disagree on the number of agents."""
    if not (names := _flags_in(nest, ends)):
        return
    for name in names:
        if not is_flag(nest[name], per_agent=True):
            raise ValueError(
                f"ends has per_agent=True, so field {name!r} must be real numbers of shape (agents,), not "
                f"{describe(nest[name])}. Stack the agents' flags, and repeat one that they share."
            )
    shape = nest[names[0]].shape
    source = f"field {names[0]!r} has flags for {count_of(shape[0], 'agent')}"
    if nest[names[-1]].shape != shape:
        raise ValueError(f"{source}, but field {names[-1]!r} has {nest[names[-1]].shape[0]}. Give both one per agent.")
    for path, spec in nests.leaves(nest.get("reward", {}), ("reward",)):
        if not isinstance(spec, Field) or spec.shape[:1] != shape:
            raise ValueError(
                f"{source}, so {nests.label(path)} needs a first axis of {shape[0]}, but it is {spec}. "
                "Stack the agents' rewards in the flags' order, and repeat one that they share."
            )
