"""A seed draws what it drew in version 0.1.0."""

import json
import re
from pathlib import Path

import pytest

from tests.helpers import exhaustive_unless
from tests.released.scripts import record

RECORDED = json.loads((Path(__file__).parents[1] / "fixtures/format-1-draws/draws.json").read_text())

#: Every sampler, view and option at least once. As plain Python, these take every branch that all the scripts take.
COVERING = [
    r"\w+-plain-three_envs",
    r"uniform-\w+-three_envs",
    r"(epochs_large-plain|prioritized-pad_nstep|uniform_distinct-hindsight)-one_env",
    r"uniform-(nstep|pad)-three_envs-(frames|coverage)",
    r"prioritized-plain-three_envs-(compressed|torch)",
    r"(mix|rollout|scenarios|sum_tree)-.*",
]


@pytest.mark.parametrize("name", exhaustive_unless(re.compile("|".join(COVERING)).fullmatch, RECORDED))
def test_a_seed_draws_the_recorded_batches(name):
    assert record(name) == RECORDED[name]
