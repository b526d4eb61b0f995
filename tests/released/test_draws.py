"""A seed draws what it drew in version 0.1.0."""

import json
from pathlib import Path

import pytest

from tests.released.scripts import record

RECORDED = json.loads((Path(__file__).parents[1] / "fixtures/format-1-draws/draws.json").read_text())


@pytest.mark.parametrize("name", RECORDED)
def test_a_seed_draws_the_recorded_batches(name):
    assert record(name) == RECORDED[name]
