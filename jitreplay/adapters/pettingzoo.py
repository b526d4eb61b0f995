"""The wrapper behind `record` for a PettingZoo parallel env."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from pettingzoo.utils.wrappers import BaseParallelWrapper

from jitreplay.adapters.gymnasium import CLASH, REFUSALS, Recording, check_recording
from jitreplay.adapters.transitions import Transform, adder, check_extra, transition
from jitreplay.fields.agent_spaces import agent_values, possible_agents, stack_by_agent
from jitreplay.utils.messages import describe


class ParallelRecorder(BaseParallelWrapper, Recording):  # type: ignore[misc]
    """An agent that isn't in the env, because it has left or has yet to join, stores zeros and counts as terminated."""

    _refusals = REFUSALS

    def __init__(self, env: Any, buffer: Any, transform: Transform) -> None:
        check_recording(buffer, transform, None)
        if not buffer.ends.per_agent:
            raise ValueError(
                f"a PettingZoo env has flags for each agent, but the buffer has {buffer.ends}. "
                "Make it with from_env(), or with ends=jr.Ends(per_agent=True)."
            )
        super().__init__(env)
        self._buffer, self._add = buffer, adder(buffer, transform)
        self._possible = possible_agents(env)
        self._observations, self._actions = agent_values(env)
        self._live: list[Any] = []  # the agents that act next
        self._obs: Any = None

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        return self._moving_env(self._reset, seed, options)

    def _reset(self, seed: int | None, options: dict[str, Any] | None) -> Any:
        obs, info = self.env.reset(seed=seed, options=options)
        self._live = []
        self._buffer.end_episode()
        self._follow(list(self.env.agents), obs)
        self._is_behind = False
        return obs, info

    def _follow(self, live: list[Any], obs: Any) -> None:
        """Note which agents act next, and what they see."""
        if unknown := [agent for agent in live if agent not in self._possible]:
            raise ValueError(
                f"agent {unknown[0]!r} has joined, but a step has places only for {describe(self._possible)}. "
                "List every agent in possible_agents before the buffer is made."
            )
        self._obs, self._live = self._observations.join(_pick("observation", obs, live)), live

    def step(self, actions: Any, **extra: Any) -> Any:
        if not self._live:
            raise RuntimeError("call reset() on the recording env before step(), and again once no agent is left")
        check_extra(extra, self._buffer.ends, CLASH)
        taken = None if self._is_behind else self._actions.join(_pick("action", actions, self._live))
        extra = {name: self._stacked_if_by_agent(name, value) for name, value in extra.items()}
        return self._moving_env(self._step, actions, taken, extra)

    def _stacked_if_by_agent(self, name: str, value: Any) -> Any:
        if not isinstance(value, Mapping) or not value or not all(key in self._possible for key in value):
            return value
        return stack_by_agent(name, value, self._possible)

    def _step(self, actions: Any, taken: Any, extra: dict[str, Any]) -> Any:
        result = next_obs, rewards, terminations, truncations, infos = self.env.step(actions)
        obs, acted, was_behind = self._obs, self._live, self._is_behind
        self._is_behind = True  # until it is known where the env is
        live = [agent for agent in self.env.agents if not (terminations.get(agent) or truncations.get(agent))]
        self._follow(live, next_obs)
        if was_behind:
            self._catch_up()
            return result
        self._is_behind, self._is_adding = False, True
        goes_on = False
        try:
            cut_short = [agent for agent in acted if truncations.get(agent)]
            bootstrapped = [agent for agent in acted if not terminations.get(agent) and agent in (*live, *cut_short)]
            after = self._next_obs(next_obs, acted, bootstrapped)
            step = transition(obs, taken, self._reward(rewards, acted), after, extra)
            terminated = np.array([agent not in bootstrapped for agent in self._possible])
            truncated = np.array([agent in cut_short for agent in self._possible])
            self._add(step, terminated, truncated, infos)
            goes_on = bool(bootstrapped) and not cut_short
        finally:
            if not goes_on:  # the flags may not be kept, and a lost step is a gap
                self._buffer.end_episode()
        return result

    def _next_obs(self, seen: Any, acted: list[Any], bootstrapped: list[Any]) -> Any:
        """The next step's `obs`, and the final observations of those that left. A terminated one's may be missing."""
        left = [agent for agent in acted if agent not in self._live and (agent in bootstrapped or agent in seen)]
        return self._observations.join(_pick("observation", seen, self._live + left)) if left else self._obs

    def _reward(self, rewards: Any, acted: list[Any]) -> Any:
        """That of each agent that acted, or has just joined."""
        earned = {agent: rewards[agent] for agent in acted + self._live if agent in rewards}
        return stack_by_agent("reward", earned, self._possible) if earned else np.zeros(len(self._possible))


def _pick(what: str, values: Any, agents: list[Any]) -> dict[Any, Any]:
    if not isinstance(values, Mapping):
        raise TypeError(f"the {what}s must be a dict by agent, not {describe(values)}")
    if missing := [agent for agent in agents if agent not in values]:
        raise ValueError(f"agent {missing[0]!r} is in the env, so it needs an {what}, but only {list(values)} have one")
    return {agent: values[agent] for agent in agents}
