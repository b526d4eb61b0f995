import sys
from collections import Counter

import numpy as np
import pytest

import jitreplay as jr
from examples import bit_flipping, blind_cliffwalk


def run(monkeypatch, example, *arguments):
    """The status or message that the example exits with."""
    monkeypatch.setattr(sys, "argv", ["example", *map(str, arguments)])
    try:
        example.main()
    except SystemExit as stop:
        return stop.code
    return 0


def test_the_cliffs_true_values_shrink_by_gamma_from_the_reward():
    assert blind_cliffwalk.true_values(4).tolist() == [[27 / 64, 0], [0, 9 / 16], [3 / 4, 0], [0, 1]]


def test_the_cliff_holds_every_action_sequence_and_one_reward():
    steps = blind_cliffwalk.transitions(3, np.random.default_rng(0))
    assert list(steps) == ["obs", "action", "reward", "next_obs", "terminated"]
    assert Counter(zip(*steps.values())) == {
        (0, 0, 0, 1, False): 4,
        (0, 1, 0, 0, True): 4,
        (1, 1, 0, 2, False): 2,
        (1, 0, 0, 0, True): 2,
        (2, 0, 1, 0, True): 1,
        (2, 1, 0, 0, True): 1,
    }
    assert len(blind_cliffwalk.transitions(10, np.random.default_rng(0))["obs"]) == 2**11 - 2


@pytest.mark.parametrize("name", blind_cliffwalk.SAMPLERS)
def test_the_cliffs_learner_stops_just_inside_the_tolerance(name):
    _, q = blind_cliffwalk.learn(4, blind_cliffwalk.SAMPLERS[name], seed=0)
    assert 0.0005 < ((q - blind_cliffwalk.true_values(4)) ** 2).mean() < 0.001


def test_a_learner_that_never_converges_gives_up(monkeypatch):
    monkeypatch.setattr(blind_cliffwalk, "STEP_SIZE", 0)
    assert "didn't converge" in run(monkeypatch, blind_cliffwalk, "--states", 2, "--seeds", 1)


def test_priorities_beat_uniform_replay_on_the_cliff(monkeypatch, capsys, tmp_path):
    assert run(monkeypatch, blind_cliffwalk, "--states", 6, "--seeds", 3, "--plot", tmp_path / "plot.svg") == 0
    n, uniform, proportional, ranked = map(int, capsys.readouterr().out.replace(",", "").split()[-4:])
    assert n == 6
    assert uniform > 3 * max(proportional, ranked)
    assert "proportional" in (tmp_path / "plot.svg").read_text()


def test_ranked_replay_can_stop_at_a_shorter_cliff(monkeypatch, capsys, tmp_path):
    arguments = "--states", 6, "--ranked-states", 5, "--seeds", 3, "--plot", tmp_path / "plot.svg"
    assert run(monkeypatch, blind_cliffwalk, *arguments) == 0
    assert [len(line.split()) for line in capsys.readouterr().out.splitlines()[-2:]] == [4, 3]


def test_the_cliff_fails_if_priorities_do_not_help(monkeypatch):
    monkeypatch.setitem(blind_cliffwalk.SAMPLERS, "proportional", jr.Prioritized(alpha=0))
    assert "didn't cut the updates" in run(monkeypatch, blind_cliffwalk, "--states", 4, "--seeds", 3)


def test_a_bit_flipping_episode_ends_at_its_goal_or_after_n_steps():
    envs = bit_flipping.BitFlipping(2, 2, np.random.default_rng(0))
    envs.bits[:], envs.goals[:] = -1, 1
    first, second = envs.step(np.array([0, 0])), envs.step(np.array([1, 0]))
    assert first["reward"].tolist() == [-1, -1]
    assert not (first["terminated"] | first["truncated"]).any()
    assert second["obs"]["achieved_goal"].tolist() == [[1, -1], [1, -1]]
    assert second["next_obs"]["achieved_goal"].tolist() == [[1, 1], [-1, -1]]
    assert [second[name].tolist() for name in ("reward", "terminated", "truncated")] == [[0, -1], [1, 0], [0, 1]]
    assert envs.ages.tolist() == [0, 0]


def test_no_bit_flipping_episode_starts_at_its_goal():
    envs = bit_flipping.BitFlipping(1, 100, np.random.default_rng(0))
    assert (envs.bits == -envs.goals).all()


@pytest.mark.slow
def test_only_hindsight_learns_to_flip_bits(monkeypatch, tmp_path):
    assert run(monkeypatch, bit_flipping, "--bits", 12, "--steps", 750, "--plot", tmp_path / "plot.svg") == 0
    assert "DQN with Hindsight" in (tmp_path / "plot.svg").read_text()


@pytest.mark.parametrize(("bits", "message"), [(20, "With Hindsight"), (1, "Without Hindsight")])
def test_bit_flipping_fails_if_either_agent_misses_its_goal(monkeypatch, bits, message):
    assert message in run(monkeypatch, bit_flipping, "--bits", bits, "--steps", 1)


@pytest.mark.parametrize("example", [blind_cliffwalk, bit_flipping])
@pytest.mark.parametrize("arguments", [("--seed", -1), ("--seeds", 0), ("--plot", "no/such/folder.svg")])
def test_bad_arguments_are_refused_before_any_training(monkeypatch, capsys, example, arguments):
    assert run(monkeypatch, example, *arguments) == 2
    assert arguments[0] in capsys.readouterr().err.splitlines()[-1]
