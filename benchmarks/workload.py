"""The standard workload: MuJoCo-sized steps of 165 bytes."""

import os
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")

QUICK_VARIABLE = "BENCHMARKS_QUICK"
QUICK = QUICK_VARIABLE in os.environ


def sized(full: T, quick: T) -> T:
    """A size or a count, and the tiny one that only shows that the code runs."""
    return quick if QUICK else full


STEPS = sized(1_000_000, 20_000)
SIZES = (32, 256, 4096)
OBS, ACTION = 17, 6
STEP_BYTES = 4 * (2 * OBS + ACTION + 1) + 1
ALPHA, BETA, EPS = 0.6, 0.4, 1e-6

Columns = dict[str, Any]


def columns(*lead: int) -> Columns:
    rng = np.random.default_rng(0)
    return {
        "obs": rng.random((*lead, OBS), np.float32),
        "action": rng.random((*lead, ACTION), np.float32),
        "reward": rng.random(lead, np.float32),
        "next_obs": rng.random((*lead, OBS), np.float32),
        "terminated": rng.random(lead) < 0.002,
    }


def one_step() -> tuple[Any, ...]:
    """What an env hands over: arrays, a Python float and a Python bool."""
    step = columns(1)
    return step["obs"][0], step["action"][0], 0.5, step["next_obs"][0], False
