import re

import numpy as np
import pytest

from examples import continual_reservoir as continual
from tests.project.test_reproductions import run


def test_a_walk_stops_at_the_walls_and_arrives_only_at_its_own_goal():
    cells, arrived = continual.move(np.array([[0, 1], [0, 1], [6, 7]]), np.array([0, 1, 0]), task=0)
    assert (cells.tolist(), arrived.tolist()) == ([[1, 1], [0, 1], [7, 7]], [True, False, False])


@pytest.mark.slow
def test_only_the_reservoir_keeps_the_first_task(monkeypatch, capsys):
    run(monkeypatch, continual, "--steps", 250, "--capacity", 1200)  # too few steps to be sure of every goal
    output = capsys.readouterr().out
    kept, forgotten = map(int, re.search(r"(\d+)% with Reservoir, and (\d+)% with the default", output).groups())
    assert kept > 80
    assert forgotten < 50
    held = re.findall(r"After task 6: .* holds \[(.*)\]", output)
    reservoir, default = (list(map(int, counts.split(","))) for counts in held)
    assert reservoir == pytest.approx([200] * 6, abs=50)
    assert default == [0, 0, 0, 0, 0, 1200]


@pytest.mark.parametrize(
    ("reservoir", "default", "message"),
    [([1, 1], [0.5, 0], "never learned"), ([1, 0.8], [1, 0], "With Reservoir"), ([1, 1], [1, 0.6], "With the default")],
)
def test_it_fails_if_either_agent_misses_its_goal(monkeypatch, reservoir, default, message):
    scores = iter([reservoir, default])
    monkeypatch.setattr(continual, "train", lambda *_: next(scores))
    assert message in run(monkeypatch, continual)


@pytest.mark.parametrize("arguments", [("--seed", -1), ("--steps", 0), ("--capacity", 0), ("--capacity", 100)])
def test_bad_arguments_are_refused_before_any_training(monkeypatch, arguments):
    assert run(monkeypatch, continual, *arguments) == 2
