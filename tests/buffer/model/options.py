"""The samplers, views and ways of keeping steps that runs choose from."""

import itertools
from dataclasses import dataclass

import numpy as np

import jitreplay as jr


@dataclass(frozen=True)
class Uneven(jr.CustomSampler):
    """Its masses depend on all that a sampler can ask about a step."""

    prioritized = True
    beta: float = 0.5

    @staticmethod
    def mass(priority, age, median_age):
        return priority * (1 + age % 2 + 2 * (age < median_age))

    def masses(self, steps, ids):
        ages, median_age = steps.ages(steps.at(steps.positions(ids))), steps.ages(steps.at([len(steps) // 2]))
        return self.mass(np.nan_to_num(steps.priorities(ids), nan=1), ages, median_age)


SAMPLERS = {
    "uniform": [jr.Uniform()],
    "uniform_distinct": [jr.Uniform(replace=False)],
    "prioritized": [
        jr.Prioritized(),
        jr.Prioritized(alpha=1, beta=1, normalize="buffer", stratified=False),
        jr.Prioritized(alpha=0.5, beta=0, floor=1),
    ],
    "prioritized_zeros": [
        jr.Prioritized(alpha=1, eps=0),
        jr.Prioritized(alpha=0.5, eps=0, normalize="buffer"),
        jr.Prioritized(alpha=0, eps=0),
    ],
    "prioritized_distinct": [
        jr.Prioritized(replace=False, eps=0),
        jr.Prioritized(replace=False, floor=1, normalize="buffer"),
    ],
    "ranked": [jr.Ranked(), jr.Ranked(alpha=2, beta=1)],
    "epochs": [jr.Epochs()],
    "epochs_drop_last": [jr.Epochs(drop_last=True)],
}
ALL_SAMPLERS = SAMPLERS | {
    "episodes": [jr.Uniform(over="episodes"), jr.Uniform(over="episodes", replace=False)],
    "fifo": [jr.Fifo()],
    "fifo_blocking": [jr.Fifo(block=True, timeout=0)],
    "custom": [Uneven()],
}
POOL_SAMPLERS = {name: samplers for name, samplers in SAMPLERS.items() if name != "ranked"}
POOLS = {
    "reservoir": [jr.Reservoir()],
    "reservoir_per_label": [jr.Reservoir(per="label")],
    "best": [jr.Best("cost"), jr.Best("reward"), jr.Best("born")],
}
VIEWS = ("NStep", "Sequence", "Hindsight")
VIEW_SETS = [kinds for count in range(4) for kinds in itertools.combinations(VIEWS, count)]


def some_expire(random, has_uses, has_field):
    options = {"uses": random.choice([1, 2, 2, 3, 7, 300])} if has_uses else {}
    options |= {"field": "born", "lag": random.choice([0, 0, 1, 2])} if has_field else {}
    return jr.Expire(**options) if options else None
