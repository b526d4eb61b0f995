"""A slow replay buffer that is plainly right: a list of steps for each env, and loops over those lists.

It follows the documented contract and shares no code with the package, whose samplers and views it reads only as
records of options. It draws nothing. It says what may be drawn, and what a row must hold once it is.
"""

import math
from dataclasses import dataclass

import numpy as np

import jitreplay as jr


def map_nests(function, *nests):
    """Apply `function` across the matching leaves of nested dicts and tuples."""
    if isinstance(nests[0], dict):
        return {name: map_nests(function, *(nest[name] for nest in nests)) for name in nests[0]}
    if isinstance(nests[0], tuple):
        return tuple(map_nests(function, *parts) for parts in zip(*nests))
    return function(*nests)


def stack(nests):
    return map_nests(lambda *leaves: np.array(leaves), *nests)


def merged(nest, changes):
    """A copy of `nest` with some leaves replaced."""
    if isinstance(changes, dict):
        return nest | {name: merged(nest[name], change) for name, change in changes.items()}
    return changes


def step_id(env, time, num_envs):
    return time * num_envs + env


@dataclass(eq=False)
class Step:
    id: int
    env: int
    values: dict
    episode: int  # the id of its episode's first step
    in_episode: int  # the steps before it in its episode, held or not
    in_env: int  # the steps before it in its env since the last clear, held or not
    end: str  # "terminated", "truncated", "cut" or "open"
    priority: float | None  # None until it is given one
    first_mass: float  # its mass under Prioritized until then


@dataclass(frozen=True)
class Pass:
    """One way that a pass of `Epochs` may stand, since its order is hidden."""

    number: int = 0
    due: frozenset = frozenset()  # ids whose turn is still to come
    doubtful: frozenset = frozenset()  # ids that were unservable at a sample, and may have lost their turn in it


class Buffer:
    def __init__(self, capacity, num_envs, sampler, views, ends):
        self.envs = [[] for _ in range(num_envs or 1)]
        self.written = [0] * len(self.envs)
        self.env_capacity = math.ceil(capacity / len(self.envs))
        self.sampler, self.views, self.ends = sampler, views, ends
        self.new_mass = 1.0
        self.passes = {Pass()}
        self.sampled = self.stale_updates = 0

    # Writing

    def add(self, env, values, priority=None):
        end = "open"
        if self.ends.truncated and values[self.ends.truncated]:
            end = "truncated"
        if values[self.ends.terminated]:
            end = "terminated"
        new_id = step_id(env, self.written[env], len(self.envs))
        step = Step(new_id, env, values, new_id, 0, 0, end, priority, self.new_mass)
        if self.envs[env]:
            last = self.envs[env][-1]
            step.in_env = last.in_env + 1
            if last.end == "open":
                step.episode, step.in_episode = last.episode, last.in_episode + 1
        self.envs[env] = [*self.envs[env], step][-self.env_capacity :]
        self.written[env] += 1

    def end_episode(self, env):
        if self.envs[env] and self.envs[env][-1].end == "open":
            self.envs[env][-1].end = "cut"

    def assign(self, id_, changes):
        if step := self.held().get(id_):
            step.values = merged(step.values, changes)

    def update_priorities(self, ids, errors):
        held = self.held()
        for id_, error in zip(ids, errors):
            if id_ in held:
                held[id_].priority = abs(error)
            elif id_ != -1:
                self.stale_updates += 1
        self.note_largest_mass()

    def clear(self):
        self.envs = [[] for _ in self.envs]
        self.new_mass = 1.0

    # What is held

    def held(self):
        """The steps by id, env by env and oldest first."""
        return {step.id: step for steps in self.envs for step in steps}

    def issued(self):
        return [step_id(env, time, len(self.envs)) for env, count in enumerate(self.written) for time in range(count)]

    def episode_of(self, step):
        return [other for other in self.envs[step.env] if other.episode == step.episode]

    def episodes(self):
        return [self.episode_of(step) for step in self.held().values() if self.episode_of(step)[0] is step]

    def episode_table(self):
        return [
            {
                "env": steps[0].env,
                "length": len(steps),
                "return": sum(float(step.values["reward"]) for step in steps),
                "end": steps[-1].end,
                "whole": steps[0].in_episode == 0,
                "first_id": steps[0].id,
            }
            for steps in self.episodes()
        ]

    def stats(self):
        windows = [self.window(step) for step in self.held().values()]
        burn_in = self.view("Sequence").burn_in if self.view("Sequence") else 0
        shown = {step for window in windows if window for step in window[burn_in:] if step}
        return {
            "size": len(self.held()),
            "capacity": self.env_capacity * len(self.envs),
            "added": sum(self.written),
            "sampled": self.sampled,
            "stale_updates": self.stale_updates,
            "servable": len(self.masses()),
            "unservable_steps": len(self.held()) - len(shown),
        }

    # What may be drawn

    def masses(self):
        """The mass of each servable step, by id."""
        steps = [step for step in self.held().values() if self.window(step)]
        if isinstance(self.sampler, jr.Prioritized):
            return {step.id: self.prioritized_mass(step) for step in steps}
        if isinstance(self.sampler, jr.Ranked):
            steps.sort(key=lambda step: (math.inf if step.priority is None else step.priority, step.id), reverse=True)
            return {step.id: rank**-self.sampler.alpha for rank, step in enumerate(steps, 1)}
        return {step.id: 1.0 for step in steps}

    def prioritized_mass(self, step):
        if step.priority is None:
            return step.first_mass
        base = max(step.priority + self.sampler.eps, self.sampler.floor)
        return base**self.sampler.alpha if base else 0.0

    def note_largest_mass(self):
        self.new_mass = max(self.masses().values(), default=0) or 1.0

    def drawable(self):
        return {id_ for id_, mass in self.masses().items() if mass > 0}

    def can_sample(self, size):
        *batches, n = size if isinstance(size, tuple) else (size,)
        if isinstance(self.sampler, jr.Epochs):
            if batches and not self.sampler.drop_last:
                return False
            distinct = self.sampler.drop_last
        else:
            distinct = not getattr(self.sampler, "replace", True)
        return len(self.drawable()) >= (n if distinct else 1)

    def accept_draw(self, ids, n):
        """Check that `ids` may be the answer to `sample(n)`, and take note of it."""
        masses = self.masses()
        assert set(ids) <= self.drawable()
        if isinstance(self.sampler, jr.Epochs):
            self.accept_turns(ids, n)
        else:
            assert len(ids) == n
            if not getattr(self.sampler, "replace", True):
                assert len(set(ids)) == n
            elif isinstance(self.sampler, jr.Uniform) or getattr(self.sampler, "stratified", None) is False:
                # A step that is expected 30 times is missed once in 10**13 batches.
                assert {id_ for id_, mass in masses.items() if n * mass / sum(masses.values()) > 30} <= set(ids)
            else:
                # A step's share of the total covers whole slices, and a part of at most two more.
                for id_, mass in masses.items():
                    assert abs(ids.count(id_) - n * mass / sum(masses.values())) <= 2
        self.sampled += len(ids)
        self.note_largest_mass()

    def accept_turns(self, ids, n):
        servable, drawn = frozenset(self.drawable()), frozenset(ids)
        least = n if self.sampler.drop_last else 1
        assert least <= len(drawn) == len(ids) <= n
        before = set(self.passes)
        before |= {Pass(old.number + 1, servable) for old in self.passes if len(old.due & servable) < least}
        self.passes = set()
        for old in before:
            left, due = old.due | old.doubtful, (old.due & servable) - drawn
            if drawn <= left and len(ids) == n:
                self.passes.add(Pass(old.number, due, left - due - drawn))
            elif drawn <= left and not due:  # a short batch uses up the pass
                self.passes.add(Pass(old.number))
        assert self.passes, f"{ids} fits none of {before}"

    def weights(self, ids, beta):
        if not isinstance(self.sampler, jr.Prioritized | jr.Ranked):
            return [1.0] * len(ids)
        masses = self.masses()
        beta = self.sampler.beta if beta is None else beta
        raw = {id_: (len(masses) * masses[id_] / sum(masses.values())) ** -beta for id_ in self.drawable()}
        among = raw if getattr(self.sampler, "normalize", "batch") == "buffer" else ids
        largest = max(raw[id_] for id_ in among)
        return [raw[id_] / largest for id_ in ids]

    # What a row holds

    def view(self, kind):
        return next((view for view in self.views if type(view).__name__ == kind), None)

    def window(self, step):
        """The steps that a row drawn at `step` shows, with None for padding; or None if it can't be served."""
        view = self.view("Sequence")
        if view is None:
            return [step]
        if view.edges == "cross":
            run, position = self.envs[step.env], step.in_env
        else:
            run, position = self.episode_of(step), step.in_episode
        at = run.index(step)
        may_pad = view.edges == "pad" and run[-1].end != "open"
        if position % view.stride or (at + view.length > len(run) and not may_pad):
            return None
        return [run[i] if 0 <= i < len(run) else None for i in range(at - view.burn_in, at + view.length)]

    def goal_choices(self, step):
        """For each episode that the row shows: a position that shows it, and the goals that it may be given."""
        choices = {}
        for position, shown in enumerate(self.window(step)):
            if shown:  # an episode's last position overwrites its earlier ones
                steps = self.episode_of(shown)
                sources = {"future": steps[steps.index(shown) :], "final": steps[-1:], "episode": steps}
                goals = [self.next_achieved(source.values) for source in sources[self.view("Hindsight").strategy]]
                choices[shown.episode] = position, goals
        return choices

    def row(self, step, goals):
        """The row drawn at `step`. `goals` holds each episode's new goal, and is empty unless the row is relabelled."""
        window, view = self.window(step), self.view("Sequence")
        shown = {other: self.transition(other, goals.get(other.episode)) for other in window if other}
        row = first = next(iter(shown.values()))
        if view:
            row = stack([shown[other] if other else map_nests(np.zeros_like, first) for other in window])
            row |= {name: first[name] for name in view.first_only}
            row["mask"] = np.array([other is not None for other in window])
            row["step_ids"] = np.array([other.id if other else -1 for other in window], np.int64)
            if view.edges == "cross":
                row["is_first"] = np.array([other is not None and other.in_episode == 0 for other in window])
        return row | {"relabelled": np.bool_(bool(goals))} if self.view("Hindsight") else row

    def transition(self, step, goal):
        view = self.view("NStep")
        first = self.relabel(step.values, goal)
        if view is None:
            return first
        episode = self.episode_of(step)
        reward, discount = 0.0, 1.0
        for later in episode[episode.index(step) :][: view.n]:
            last = self.relabel(later.values, goal)
            reward += discount * float(last["reward"])
            discount *= view.gamma * float(last.get("discount", 1))
            if last[self.ends.terminated]:
                discount = 0.0
                break
        flags = self.ends.terminated, self.ends.truncated
        from_last = {name: value for name, value in last.items() if name.startswith("next_") or name in flags}
        real = np.float64 if step.values["reward"].dtype == np.float64 else np.float32
        return first | from_last | {"reward": real(reward), "discount": real(discount)}

    def relabel(self, values, goal):
        if goal is None:
            return values
        view = self.view("Hindsight")
        if view.desired in values:
            changes = {name: goal for name in (view.desired, f"next_{view.desired}") if name in values}
        else:
            changes = {"obs": {view.desired: goal}, "next_obs": {view.desired: goal}}
        goals = self.next_achieved(values)[None], goal[None]
        extras = {name: values[name][None] for name in view.reward_fields}
        changes["reward"] = values["reward"].dtype.type(view.reward_fn(*goals, **extras)[0])
        if view.terminated_fn:
            changes[self.ends.terminated] = view.terminated_fn(*goals, **extras)[0]
        return merged(values, changes)

    def next_achieved(self, values):
        name = self.view("Hindsight").achieved
        return values[f"next_{name}"] if name in values else values["next_obs"][name]

    def desired(self, values):
        name = self.view("Hindsight").desired
        return values[name] if name in values else values["obs"][name]
