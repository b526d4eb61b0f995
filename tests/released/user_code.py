"""A user's classes and functions. The stored pickles name them, so this module never moves and nothing is renamed."""

from dataclasses import dataclass
from typing import NamedTuple

import jitreplay as jr


class Pose(NamedTuple):
    place: object
    angle: object


class Transition(NamedTuple):
    state: object
    action: object
    done: object


class NotedBuffer(jr.ReplayBuffer):
    def note(self):
        return f"{self.task}: {len(self)} steps"


@dataclass(frozen=True)
class Recent(jr.CustomSampler):
    """Newer steps and larger priorities are drawn more often, by the `draw` that it inherits."""

    offset: int = 4
    beta: float = 0.5

    prioritized = True

    def masses(self, steps, ids):
        return (1 + (steps.priorities(ids) > 1)) / (self.offset + steps.ages(ids))


@dataclass(frozen=True)
class Newest(jr.CustomSampler):
    """Even draws among the newest steps, from the generator's raw bits."""

    count: int = 20

    def masses(self, steps, ids):
        return 1.0 * (steps.positions(ids) < self.count)

    def draw(self, steps, n, rng):
        return steps.at((rng.bit_generator.random_raw(n) >> 1).astype("int64") % min(self.count, len(steps)))


def goal_reward(achieved, desired):
    return (achieved == desired) - 1.0


def goal_reached(achieved, desired):
    return achieved == desired
