"""Fields from a PettingZoo env's spaces. They are read by their attributes, so PettingZoo itself isn't imported."""

from collections.abc import Mapping
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitreplay.fields.spaces import field_of, fields_of, map_spaces, with_overrides
from jitreplay.fields.specs import Ends, Field
from jitreplay.utils import nests
from jitreplay.utils.arrays import to_array
from jitreplay.utils.messages import describe


def is_parallel_env(env: Any) -> bool:
    """Whether it is PettingZoo's. One whose agents take turns is refused, and so is an env's class."""
    if isinstance(env, type):
        raise TypeError(f"this needs an env, but {env.__name__} is a class. Call it to make one.")
    kinds = {kind.__name__ for kind in type(env).__mro__ if kind.__module__.startswith("pettingzoo.")}
    if "AECEnv" in kinds:
        raise TypeError(
            "a step holds all agents at once, but this is an AEC env, whose agents take turns. Use its module's "
            "parallel_env(), or pettingzoo.utils.aec_to_parallel(env). For a game of turns, add each turn yourself."
        )
    return "ParallelEnv" in kinds


def possible_agents(env: Any) -> list[Any]:
    agents = list(getattr(env, "possible_agents", ()))
    if not agents:
        raise ValueError("a step has a place for each of the env's possible_agents, but it lists none: set them")
    if len(set(map(_key_of, agents))) < len(agents):
        raise ValueError(f"possible_agents must have distinct names, not {describe(agents)}")
    return agents


def _key_of(agent: Any) -> str | int:
    return int(agent) if isinstance(agent, Integral) else str(agent)


class AgentValues:
    """How all agents' observations, or actions, lie in a step: stacked, or if their spaces differ, in a dict."""

    def __init__(self, name: str, spaces: dict[Any, Any]) -> None:
        self._name, first = name, next(iter(spaces.values()))
        self._is_stacked = all(space == first for space in spaces.values())
        self._fields = {agent: map_spaces(field_of, space) for agent, space in spaces.items()}
        for agent, nest in self._fields.items():
            for path, field in nests.leaves(nest, (name,)):
                if not isinstance(field, Field):
                    raise TypeError(
                        f"{nests.label(path)} of agent {agent!r} is a {field.kind} space, which has no fixed shape. "
                        "Wrap the env so that it has only Box, Discrete, MultiDiscrete, MultiBinary, Dict and Tuple."
                    )

    @property
    def fields(self) -> Any:
        if not self._is_stacked:
            return {_key_of(agent): nest for agent, nest in self._fields.items()}
        count, first = len(self._fields), next(iter(self._fields.values()))
        return nests.map_leaves(lambda field: Field((count, *field.shape), field.dtype), first)

    def join(self, values: Mapping[Any, Any]) -> Any:
        """A copy of these agents' values, with zeros for the others. The buffer checks and casts the numbers."""
        each = {
            agent: self._copy(agent, nest, values[agent], (self._name,)) if agent in values else _zeros(nest)
            for agent, nest in self._fields.items()
        }
        if self._is_stacked:
            return _stack(list(each.values()))
        return {_key_of(agent): nest for agent, nest in each.items()}

    def _copy(self, agent: Any, field: Any, value: Any, path: nests.Path) -> Any:
        what = f"{nests.label(path)} of agent {agent!r}"
        if isinstance(field, Field):
            array = _numbers(what, value)
            if array.shape != field.shape:
                raise ValueError(f"{what} has shape {array.shape}, but its space has shape {field.shape}")
            return array.copy()
        nest = tuple(value) if isinstance(field, tuple) and isinstance(value, list | np.ndarray) else value
        parts = dict(nests.children(field))
        given = dict(nests.children(nest)) if nests.is_container(nest) else {}
        if given.keys() != parts.keys():
            raise ValueError(f"{what} must hold {list(parts)}, as its space does, but it is {describe(value)}")
        return nests.like(field, [self._copy(agent, part, given[key], (*path, key)) for key, part in parts.items()])


def _zeros(nest: Any) -> Any:
    return nests.map_leaves(lambda field: np.zeros(field.shape, field.dtype), nest)


def _stack(each: list[Any]) -> Any:
    first = each[0]
    if not nests.is_container(first):
        return np.stack(each)
    return nests.like(first, [_stack([nest[key] for nest in each]) for key, _ in nests.children(first)])


def _numbers(what: str, value: Any) -> NDArray[Any]:
    array = to_array(what, value)
    if array.dtype.kind not in "biufc":
        raise TypeError(f"{what} must hold numbers, not {describe(value)}")
    return array


def stack_by_agent(name: str, values: Mapping[Any, Any], agents: list[Any]) -> Any:
    """Some agents' values of a field that has no space, stacked, with zeros for the others."""
    each = {
        agent: {
            path: _numbers(f"{nests.label(path)} of agent {agent!r}", leaf)
            for path, leaf in nests.leaves(value, (name,))
        }
        for agent, value in values.items()
    }
    shapes = [{path: array.shape for path, array in leaves.items()} for leaves in each.values()]
    if other := [shape for shape in shapes if shape != shapes[0]]:
        raise ValueError(
            f"field {name!r} is a dict by agent, so it is stacked, but its values have the shapes "
            f"{describe(list(shapes[0].values()))} and {describe(list(other[0].values()))}. Give them one form."
        )
    stacks = (
        np.stack([each[agent][path] if agent in each else np.zeros_like(array) for agent in agents])
        for path, array in next(iter(each.values())).items()
    )
    return nests.fill(next(iter(values.values())), stacks)


def agent_values(env: Any) -> tuple[AgentValues, AgentValues]:
    """Those of the observations, and those of the actions."""
    agents = possible_agents(env)
    return (
        AgentValues("obs", {agent: env.observation_space(agent) for agent in agents}),
        AgentValues("action", {agent: env.action_space(agent) for agent in agents}),
    )


def fields_and_ends(env: Any, given: Any, ends: Ends) -> tuple[dict[str, Any], Ends]:
    """What `from_env` makes of any env. A PettingZoo env's ends are per agent."""
    if not is_parallel_env(env):
        return fields_of(env, given, ends), ends
    (obs, action), count = agent_values(env), len(possible_agents(env))
    fields = {"obs": obs.fields, "action": action.fields, "reward": Field(count), "next_obs": obs.fields}
    flags = {name: Field(count, bool) for name in (ends.terminated, ends.truncated) if name is not None}
    return with_overrides(fields | flags, given), replace(ends, per_agent=True)
