"""What is kept: each env's newest steps, or one pool that `Reservoir` or `Best` fills."""

import math
from collections import Counter
from dataclasses import dataclass

import jitreplay as jr
from tests.naive.nests import merged


def step_id(env, time, num_envs):
    return time * num_envs + env


@dataclass(eq=False)
class Step:
    id: int
    values: dict
    priority: float | None  # the one that came with it
    env: int = 0
    episode: int = 0  # the id of its episode's first step
    in_episode: int = 0  # the steps before it in its episode, held or not
    in_env: int = 0  # the steps before it in its env since the last clear or growth, held or not
    end: str = "open"  # or "terminated", "truncated" or "cut"


class Store:
    """It tells its readers of each step that comes, changes or goes. The first of them is the buffer's own."""

    def __init__(self, capacity, num_envs, ends):
        self.capacity, self.num_envs, self.ends = capacity, num_envs or 1, ends
        self.env_capacity = math.ceil(capacity / self.num_envs)
        self.added, self.readers = 0, []

    def came(self, step):
        for reader in self.readers:
            reader.admit(step)

    def went(self, steps):
        for reader in self.readers:
            reader.forget(steps)

    def assign(self, ids, changes):
        held = self.held()
        for id_, change in zip(ids, changes):
            if id_ in held:
                held[id_].values = merged(held[id_].values, change)
        for reader in self.readers:
            reader.expire_steps()


class Rings(Store):
    def __init__(self, capacity, num_envs, ends):
        super().__init__(capacity, num_envs, ends)
        self.envs = [[] for _ in range(self.num_envs)]
        self.written = [0] * self.num_envs
        self.counted = [0] * self.num_envs  # the next step's `in_env`
        self.resize(capacity)

    def add(self, env, values, priority=None):
        new_id = step_id(env, self.written[env], self.num_envs)
        step = Step(new_id, values, priority, env, episode=new_id, in_env=self.counted[env])
        if self.ends.truncated and values[self.ends.truncated].any():
            step.end = "truncated"
        if values[self.ends.terminated].all():
            step.end = "terminated"
        if self.envs[env]:
            last = self.envs[env][-1]
            if last.end == "open":
                step.episode, step.in_episode = last.episode, last.in_episode + 1
        self.envs[env].append(step)
        self.written[env] += 1
        self.counted[env] += 1
        self.added += 1
        self.came(step)
        self.drop(env, self.overwritten(env, 0))

    def overwritten(self, env, count):
        """The steps that would leave if that many came."""
        return self.envs[env][: max(len(self.envs[env]) + count - self.env_capacity, 0)]

    def drop(self, env, oldest):
        self.envs[env] = self.envs[env][len(oldest) :]
        self.went(oldest)

    def end_episode(self, env):
        if self.envs[env] and self.envs[env][-1].end == "open":
            self.envs[env][-1].end = "cut"

    def resize(self, capacity):
        self.env_capacity = math.ceil(capacity / self.num_envs)
        self.capacity = self.env_capacity * self.num_envs
        for env in range(self.num_envs):
            self.drop(env, self.overwritten(env, 0))
            if len(self.envs[env]) < self.env_capacity:  # strides then count from the oldest step
                for count, step in enumerate(self.envs[env]):
                    step.in_env = count
                self.counted[env] = len(self.envs[env])

    def clear(self):
        for env, steps in enumerate(self.envs):
            self.drop(env, steps)
        self.counted = [0] * self.num_envs

    def held(self):
        return {step.id: step for steps in self.envs for step in steps}

    def issued(self):
        """The ids of the last two laps, and older ones at doubling distances, back to the first."""
        recent = 2 * self.env_capacity
        ages = [*range(1, recent + 1), *(recent << shift for shift in range(1, max(self.written).bit_length() + 1))]
        return [
            step_id(env, time, self.num_envs)
            for env, count in enumerate(self.written)
            for time in sorted({max(count - age, 0) for age in ages if count})
        ]

    def unissued(self):
        return step_id(0, self.written[0], self.num_envs)

    def has_wrapped(self):
        return any(steps and steps[0].in_env > 3 for steps in self.envs)

    def age(self, step):
        return self.envs[step.env][-1].in_env - step.in_env

    def episode_of(self, step):
        return [other for other in self.envs[step.env] if other.episode == step.episode]


class Pool(Store):
    """Its ids are opaque and a reservoir is random, so it is told what a write left, and checks that."""

    def __init__(self, capacity, num_envs, ends, keep):
        super().__init__(capacity, num_envs, ends)
        self.keep = keep
        self.steps = []  # oldest first
        self.seen = {}  # every id so far, as keys
        self.offered = 0  # since the last clear
        self.surplus = self.variance = 0.0  # of the count of new steps kept, over what is expected

    def accept_write(self, offers, actions):
        """`offers` are pairs of a step's values and its priority. `actions` has the action of each id now held."""
        held = self.held()
        new_ids = {action: id_ for id_, action in actions.items() if id_ not in held}
        assert not self.seen.keys() & new_ids.values(), "an id was issued again"
        new = [Step(new_ids.get(int(values["action"]), -1), values, priority) for values, priority in offers]
        kept = [step for step in self.steps + new if step.id in actions]
        assert len(kept) == len(actions) == min(len(self.steps) + len(new), self.capacity)
        self.added += len(new)
        self.offered += len(new)
        if isinstance(self.keep, jr.Best):
            assert kept == self.best(new)
        elif self.keep.per:
            assert Counter(map(self.label, kept)) == self.shares(new)
        elif new:
            self.accept_luck(len(new), len(new_ids))
        self.went([step for step in self.steps if step.id not in actions])
        self.steps = kept
        for step in kept:
            if step.id not in held:
                self.seen[step.id] = None
                self.came(step)

    def best(self, new):
        steps = list(self.steps)
        for step in new:
            steps.append(step)
            if len(steps) > self.capacity:
                steps.remove(min(steps, key=lambda each: each.values[self.keep.field]))
        return steps

    def label(self, step):
        return int(step.values[self.keep.per])

    def shares(self, new):
        """How many steps each label must hold after these."""
        counts = Counter(map(self.label, self.steps))
        for label in map(self.label, new):
            if counts.total() < self.capacity:
                counts[label] += 1
                continue
            largest = max(sorted(counts), key=counts.get)
            if counts[label] <= counts[largest] - 2:
                counts[label] += 1
                counts[largest] -= 1
        return counts

    def accept_luck(self, offered, kept):
        chance = min(self.capacity / self.offered, 1)
        self.surplus += kept - offered * chance
        self.variance += offered * chance * (1 - chance)
        assert abs(self.surplus) <= 7 * math.sqrt(self.variance) + 7, "new steps are kept too often or too rarely"

    def end_episode(self, env):
        pass

    def clear(self):
        self.went(self.steps)
        self.steps, self.offered = [], 0

    def held(self):
        return {step.id: step for step in self.steps}

    def issued(self):
        """The first ids, the latest, and those held."""
        ids = list(self.seen)
        return sorted({*ids[:4], *ids[-3 * self.capacity :], *self.held()})

    def unissued(self):
        return 2**47

    def has_wrapped(self):
        return self.offered > self.capacity + 3
