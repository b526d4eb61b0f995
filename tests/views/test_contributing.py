"""The views that CONTRIBUTING.md shows work with several envs, and with the package's own."""

import itertools
import re

import numpy as np
import pytest

import jitreplay as jr
from tests.helpers import ROOT

OWN = [
    jr.Sequence(3, edges="pad"),
    jr.Hindsight(lambda achieved, desired: achieved - desired, terminated_fn=None),
    jr.NStep(3, gamma=1),
]
COMBINATIONS = [views for count in range(4) for views in itertools.combinations(OWN, count)]


def shown(name):
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", (ROOT / "CONTRIBUTING.md").read_text(), re.DOTALL)), names)
    return names[name]()


def sample(*views):
    """Each step's action is one more than its id. The last env's episodes end at the times 4 and 9."""
    buffer = jr.ReplayBuffer(30, num_envs=3, views=views, output="numpy", seed=0)
    reward, desired, achieved = np.random.default_rng(0).normal(size=(3, 14, 3))
    ids = np.arange(42).reshape(14, 3)
    flags = {"terminated": np.isin(ids, [14, 29]), "truncated": np.zeros((14, 3), bool)}
    buffer.extend(flags, action=ids + 1, reward=reward, desired_goal=desired, next_achieved_goal=achieved)
    return buffer.sample(128)


@pytest.mark.parametrize("views", COMBINATIONS)
def test_the_view_that_adds_a_field(views):
    batch = sample(shown("PreviousAction"), *views)
    ids = batch.action - 1
    has_none = (ids < 15) | np.isin(ids, [17, 32])  # padding, the oldest steps, and the first of their episodes
    assert batch.previous_action.tolist() == np.where(has_none, 0, batch.action - 3).tolist()


@pytest.mark.parametrize("views", COMBINATIONS)
def test_the_view_that_changes_a_field(views):
    assert sample(shown("RewardSign"), *views).reward.tolist() == np.sign(sample(*views).reward).tolist()
