"""Which steps a reader sees, and what a row holds."""

import numpy as np

import jitreplay as jr
from tests.naive import offsets
from tests.naive.nests import map_nests, merged, stack
from tests.naive.varying import blank


class Viewer:
    """`sides` has a pair for each split that led here: the episodes held out, and whether this half got them."""

    def __init__(self, store, views, sides):
        self.store, self.views, self.sides = store, views, sides

    def owns(self, step):
        return all((step.episode in held_out) == is_held_out for held_out, is_held_out in self.sides)

    def held(self):
        """Its steps by id. In rings they go env by env, oldest first."""
        return {id_: step for id_, step in self.store.held().items() if not self.sides or self.owns(step)}

    def envs(self):
        return [[step for step in steps if self.owns(step)] for steps in self.store.envs]

    def episodes(self):
        episodes = {}
        for step in self.held().values():
            episodes.setdefault(step.episode, []).append(step)
        return list(episodes.values())

    def episode_table(self):
        return [
            {
                "env": steps[0].env,
                "length": len(steps),
                "return": sum(np.asarray(step.values["reward"], float) for step in steps).tolist(),
                "end": steps[-1].end,
                "whole": steps[0].in_episode == 0,
                "first_id": steps[0].id,
            }
            for steps in self.episodes()
        ]

    def unservable_steps(self):
        windows = [self.window(step) for step in self.held().values()]
        burn_in = self.view("Sequence").burn_in if self.view("Sequence") else 0
        return len(windows) - len({step for window in windows if window for step in window[burn_in:] if step})

    def view(self, kind):
        return next((view for view in self.views if isinstance(view, getattr(jr, kind))), None)

    def reach(self):
        """The most steps that a window has before its own step, and after it."""
        if view := self.view("Sequence"):
            return view.burn_in, view.length - 1
        return offsets.reach(view, self.view("NStep")) if (view := self.view("Offsets")) else (0, 0)

    def window(self, step):
        """The steps that a row drawn at `step` shows, with None for padding; or None if it can't be served."""
        if view := self.view("Offsets"):
            episode = self.store.episode_of(step)
            is_served = offsets.is_served(view, episode, episode.index(step), self.origins(step, None))
            return [step] if is_served and not self.awaits_return(step) else None
        view = self.view("Sequence")
        if view is None:
            return [step]
        if view.edges == "cross":
            run, position = self.store.envs[step.env], step.in_env
        else:
            run, position = self.store.episode_of(step), step.in_episode
        at = run.index(step)
        may_pad = view.edges == "pad" and run[-1].end != "open"
        if position % view.stride or (at + view.length > len(run) and not may_pad):
            return None
        if not all(map(self.owns, run[at : at + view.length])):
            return None
        first = at
        while first > max(at - view.burn_in, 0) and self.owns(run[first - 1]):
            first -= 1
        return [run[i] if first <= i < len(run) else None for i in range(at - view.burn_in, at + view.length)]

    def awaits_return(self, step):
        """Whether "skip" can't judge the step yet, since offsets look back from the end of a return that may grow."""
        view, nstep, episode = self.view("Offsets"), self.view("NStep"), self.store.episode_of(step)
        looks_back = any(self.is_from_last(path[0]) and min(each) < 0 for path, each in view.fields)
        may_grow = nstep and episode[-1].end == "open" and episode.index(step) + nstep.n > len(episode)
        return view.edges == "skip" and looks_back and may_grow

    def origins(self, step, goal):
        """The place in its episode from which each field that `Offsets` names would be read without it."""
        at, more = self.store.episode_of(step).index(step), len(self.summed(step, goal)) - 1
        return {path: at + more * self.is_from_last(path[0]) for path, _ in self.view("Offsets").fields}

    def goal_choices(self, step):
        """For each episode that the row shows: a position that shows it, and the goals that it may be given."""
        choices = {}
        for position, shown in enumerate(self.window(step)):
            if shown:  # an episode's last position overwrites its earlier ones
                steps = self.store.episode_of(shown)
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
            row = stack([shown[other] if other else map_nests(blank, first) for other in window])
            row |= {name: first[name] for name in view.first_only}
            row["mask"] = np.array([other is not None for other in window])
            row["step_ids"] = np.array([other.id if other else -1 for other in window], np.int64)
            if view.edges == "cross":
                starts = np.array([other is not None and other.in_episode == 0 for other in window])
                row["is_first"] = starts | (row.get("is_first", 0) != 0)
        if view := self.view("Offsets"):
            row = offsets.spread(view, row, self.store.episode_of(step), self.origins(step, goals.get(step.episode)))
        if view := self.view("CustomView"):
            episode = self.store.episode_of(step)
            row = row | view.expected(row, episode, episode.index(step))
        return row | {"relabelled": np.bool_(bool(goals))} if self.view("Hindsight") else row

    def summed(self, step, goal):
        """The values of the steps that its return runs over."""
        view, summed = self.view("NStep"), []
        episode = self.store.episode_of(step) if view and view.n > 1 else [step]
        for later in episode[episode.index(step) :][: view.n if view else 1]:
            summed.append(self.relabel(later.values, goal))
            if np.all(summed[-1][self.store.ends.terminated]):
                break
        return summed

    def is_from_last(self, name):
        return name.startswith("next_") or name in (self.store.ends.terminated, self.store.ends.truncated)

    def transition(self, step, goal):
        view = self.view("NStep")
        first = self.relabel(step.values, goal)
        if view is None:
            return first
        reward, discount = 0.0, 1.0
        for last in self.summed(step, goal):
            terminated = last[self.store.ends.terminated]  # one flag, or one for each agent
            reward = reward + discount * np.asarray(last["reward"], float)
            discount = np.where(terminated, 0, discount * view.gamma * np.asarray(last.get("discount", 1), float))
        from_last = {name: value for name, value in last.items() if self.is_from_last(name)}
        real = np.float64 if step.values["reward"].dtype == np.float64 else np.float32
        return first | from_last | {"reward": np.asarray(reward, real), "discount": np.asarray(discount, real)}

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
        changes["reward"] = np.asarray(view.reward_fn(*goals, **extras)[0], values["reward"].dtype)
        if view.terminated_fn:
            changes[self.store.ends.terminated] = view.terminated_fn(*goals, **extras)[0]
        return merged(values, changes)

    def next_achieved(self, values):
        name = self.view("Hindsight").achieved
        return values[f"next_{name}"] if name in values else values["next_obs"][name]

    def desired(self, values):
        name = self.view("Hindsight").desired
        return values[name] if name in values else values["obs"][name]
