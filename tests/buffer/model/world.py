"""Made-up steps, and views that fit them."""

import dataclasses
import itertools
import math

import numpy as np

import jitreplay as jr
from tests.buffer.model import varying
from tests.buffer.model.echo import Echo
from tests.naive.offsets import reach

# A frame's shape, the frames in a stack, and the axis that they are joined along.
STACKS = [((1, 2, 2), 3, 0), ((2, 3, 1), 4, 2), ((3, 2), 2, 0), ((2, 2, 2), 3, 1), ((2, 3), 1, 0), ((1, 12, 12), 4, 0)]


# Rewards and discounts are small multiples of powers of two, so every return is exact in float32. A goal is a serial
# number, which tells whose goal it was, and a place, which other steps reach too.
def reward_fn(achieved, desired, cost=0):
    return (achieved[:, 0] + 3 * desired[:, 0]) % 16 - cost


@dataclasses.dataclass(frozen=True)
class AgentRewards:
    agents: int

    def __call__(self, achieved, desired, cost=0):
        return reward_fn(achieved, desired, cost)[:, None] + np.arange(self.agents)


def terminated_fn(achieved, desired, cost=0):
    return (achieved[:, 1] == desired[:, 1]) & (cost != 3)


class World:
    """Picks a layout of fields, and makes up steps for it."""

    def __init__(self, random, needs_goals):
        pick, self.random = random.choice, random
        self.goals = pick(["nested", "nested", "flat", "flat with next"] + [None] * (0 if needs_goals else 3))
        self.ends = pick([jr.Ends(), jr.Ends(), jr.Ends("done", None), jr.Ends("over", "timeout")])
        self.reward_type = pick([np.float32, np.float64] + [np.int16] * (self.goals is None))
        self.has_discount = random.random() < 0.3
        self.end_chance = pick([0.02, 0.1, 0.1, 0.25])
        self.frame_shape, self.depth, self.axis = pick(STACKS)
        self.pixel_type = pick([np.uint8, np.uint8, np.float32])
        self.noise = pick([0, 0, 0.2, 1])
        self.frames = pick([None, "plain", "compressed"])
        self.serials = itertools.count()
        self.screens = {}
        self.agents, self.shares_discount = 0, False
        self.version = self.version_type = self.first_type = self.speaker = None

    def maybe_add_varying_fields(self, chance=0.25, longest=40):
        if self.random.random() < chance:
            self.speaker = varying.Speaker(self.random, longest)

    @property
    def varying_names(self):
        return varying.NAMES if self.speaker else ()

    def maybe_add_agents(self):
        """Then the flags, the reward and perhaps the discount are each agent's own."""
        if self.random.random() < 0.25:
            self.agents, self.ends = self.random.randint(1, 3), dataclasses.replace(self.ends, per_agent=True)
            self.shares_discount = self.random.random() < 0.5

    def each(self, dtype, make):
        return dtype([make() for _ in range(self.agents)] if self.agents else make())

    def add_fields_to_choose_by(self):
        """A label, the version that a step was born at, and perhaps a stored `is_first`."""
        pick = self.random.choice
        self.version, self.version_type = pick([-4, 0, 1000]), pick([np.int64, np.int16, np.float32])
        self.labels = pick([[0, 1], [0, 0, 0, 0, 1, 2], [-7, 3, 3, 3, 2**40], range(12)])
        self.first_type = pick([None, None, np.bool_, np.uint8, np.float32])

    def fields(self):
        fields = {"reward": jr.Field(self.agents or (), self.reward_type)}
        if self.frames:
            frames = jr.Frames(stack=self.depth, axis=self.axis, compress=self.frames == "compressed")
            fields["obs"] = {"pixels": frames} if self.goals == "nested" else frames
        return fields | (self.speaker.fields if self.speaker else {})

    def unassignable(self):
        return {self.ends.terminated, self.ends.truncated} | ({"obs", "next_obs"} if self.frames else set())

    def frame(self, like=None):
        """Noise, or the frame `like` with a pixel changed, or with none."""
        if like is None:
            pixels = np.frombuffer(self.random.randbytes(math.prod(self.frame_shape)), np.uint8)
            return pixels.reshape(self.frame_shape).astype(self.pixel_type)
        frame = like.copy()
        if self.random.random() < 0.8:
            frame.flat[self.random.randrange(frame.size)] = self.random.randrange(256)
        return frame

    def screen(self, frames):
        if self.random.random() < self.noise:
            return [self.frame() for _ in range(self.depth)]
        if frames:
            return frames
        blank = np.zeros(self.frame_shape, self.pixel_type)
        first = self.frame(self.random.choice([blank, None]))
        return [self.random.choice([blank, first])] * (self.depth - 1) + [first]

    def goal(self):
        return np.array([next(self.serials), self.random.randrange(3)], np.float32)

    def step(self, env):
        random = self.random
        before = self.screen(self.screens.get(env))
        after = self.screens[env] = self.screen([*before[1:], self.frame(before[-1])])
        obs, next_obs = np.concatenate(before, self.axis), np.concatenate(after, self.axis)
        step = {
            "obs": obs,
            "next_obs": next_obs,
            "action": np.int64(next(self.serials)),
            "next_action": np.int64(next(self.serials)),
            "reward": self.each(self.reward_type, lambda: random.randint(-8, 16)),
            "cost": np.float32(random.randrange(4)),
            "state": (self.goal(), {"age": np.uint8(random.randint(1, 255))}),
        }
        for name in filter(None, (self.ends.terminated, self.ends.truncated)):
            needs_all = self.agents and name == self.ends.terminated
            chance = self.end_chance ** (1 / self.agents) if needs_all else self.end_chance
            step[name] = self.each(np.bool_, lambda chance=chance: random.random() < chance)
            if step[name].all() if needs_all else step[name].any():
                self.screens.pop(env, None)
        if self.has_discount:
            discount = self.each(np.float32, lambda: random.choice([0, 0.5, 0.5, 1, 1, 1]))
            step["discount"] = discount[0] if self.shares_discount else discount
        if self.version_type:
            step["born"] = self.version_type(self.version + random.choice([-2, -1, 0, 0, 0, 1, 1, 3]))
            step["label"] = np.int64(random.choice(self.labels))
        if self.first_type:
            step["is_first"] = self.first_type(random.choice([0, 0, 0, 1, 2]))
        if self.goals == "nested":
            for name in ("obs", "next_obs"):
                step[name] = {"pixels": step[name], "achieved_goal": self.goal(), "desired_goal": self.goal()}
        elif self.goals:
            step |= {name: self.goal() for name in ("achieved_goal", "next_achieved_goal", "desired_goal")}
            if self.goals == "flat with next":
                step["next_desired_goal"] = self.goal()
        return step | (self.speaker.step() if self.speaker else {})

    def views(self, kinds, env_capacity):
        random, views = self.random, []
        if "NStep" in kinds:
            views.append(jr.NStep(random.randint(1, 4), gamma=random.choice([0.5, 0.75, 1])))
        if "Hindsight" in kinds and self.goals:
            options = {
                "terminated_fn": None if self.agents else random.choice([None, terminated_fn]),
                "strategy": random.choice(["future", "future", "final", "episode"]),
                "ratio": random.choice([0, 0.5, 0.8, 0.8, 1, 1]),
                "reward_fields": random.choice([(), ("cost",)]),
            }
            rewards = AgentRewards(self.agents) if self.agents else reward_fn
            views.append(jr.Hindsight(rewards, **options))
        if "Sequence" in kinds:
            length = random.randint(1, min(4, env_capacity))
            untouched = ["state", "action", "cost"] + ["tokens", "prompt", "graph"] * bool(self.speaker)
            if "Hindsight" not in kinds or self.goals != "nested":
                untouched += ["obs"] if "NStep" in kinds else ["obs", "next_obs"]
            options = {
                "edges": random.choice(["skip", "pad", "cross"]),
                "stride": random.choice([1, 1, 2, 3, 5]),
                "burn_in": random.randint(0, min(3, env_capacity - length)),
                "first_only": tuple(name for name in untouched if random.random() < 0.25),
            }
            views.append(jr.Sequence(length, **options))
        elif random.random() < 0.4:
            nstep = next((view for view in views if isinstance(view, jr.NStep)), None)
            tries = (self.offsets(views) for _ in range(5))
            views += itertools.islice((view for view in tries if sum(reach(view, nstep)) < env_capacity), 1)
        if random.random() < 0.12:
            reads = ("action", "cost", *["graph"] * bool(self.speaker))
            views.append(Echo(random.choice([0, 1, 3, 100]), random.choice([None, reads, reads[:2]])))
        random.shuffle(views)
        return views

    def offsets(self, others):
        """Of any fields but those that the other views work out."""
        random, kinds = self.random, {type(view) for view in others}
        keys = ["action", "next_action", "state"] + ["reward", self.ends.terminated] * (not kinds)
        for name in ("obs", "next_obs"):
            is_by_path = self.goals == "nested" and (jr.Hindsight in kinds or random.random() < 0.5)
            keys.append((name, "pixels") if is_by_path else name)
        if self.speaker:
            keys += ["tokens", "next_tokens", "prompt", random.choice(["graph", ("graph", "nodes")])]
        if any(getattr(view, "terminated_fn", None) for view in others):
            keys = [key for key in keys if "next_" not in str(key)]
        choices = [[0], [-1, 0], [0, 1], range(-1, 3), [2, -2, 2], [1], [-1], [-3, -1], [0, 4]]
        fields = {key: random.choice(choices) for key in random.sample(keys, random.randint(1, 3))}
        edges, drop_last = random.choice(["repeat", "zero", "skip"]), random.choice([0, 0, 0, 1, 3])
        return jr.Offsets(fields, edges=edges, drop_last=drop_last)
