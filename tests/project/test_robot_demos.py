"""The Push-T example and the benchmark of demonstrations, on small files that are written here."""

import re

import matplotlib.image
import numpy as np
import pytest
import torch

from benchmarks import demonstrations, robots
from benchmarks.peers import robots as peers
from benchmarks.report import Report
from examples import pusht_chunks
from tests.datasets.robots import write_lerobot, write_zarr
from tests.project.test_reproductions import run


@pytest.fixture(autouse=True)
def _keep_torchs_threads():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """Three episodes of 20 steps. The agent moves right by 4 a step, and each action is its next position."""
    state = np.zeros((60, 5), np.float32)
    state[:, 0], state[:, 1] = 100 + 4 * np.tile(np.arange(20), 3), np.repeat([100, 200, 150], 20)
    arrays = {"data/state": state, "data/action": state[:, :2] + np.float32([4, 0]), "meta/episode_ends": [20, 40, 60]}
    return write_zarr(tmp_path_factory.mktemp("pusht"), arrays | {"data/img": np.full((60, 96, 96, 3), 255, "float32")})


@pytest.mark.slow
def test_the_policy_beats_standing_still_on_an_episode_that_it_never_saw(store, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(pusht_chunks, "BATCH", 4)
    assert run(monkeypatch, pusht_chunks, store, "--steps", 60, "--plot", tmp_path / "chunks.png") == 0
    output = capsys.readouterr().out
    assert "40 to train on, 20 held out" in output
    learned, still = map(float, re.search(r"error: ([\d.]+) for the policy, and ([\d.]+) for", output).groups())
    assert still == pytest.approx(np.mean([4 * (k + 1) for t in range(20) for k in range(min(16, 20 - t))]), abs=0.05)
    assert learned < still / 2
    assert matplotlib.image.imread(tmp_path / "chunks.png").shape[:2] == (280, 960)


def test_the_example_fails_if_the_policy_only_stands_still(store, monkeypatch):
    monkeypatch.setattr(pusht_chunks, "fit", lambda *_: pusht_chunks.stand_still)
    monkeypatch.setattr(pusht_chunks, "plot", lambda *_: None)
    assert "no better" in run(monkeypatch, pusht_chunks, store)


@pytest.mark.parametrize("arguments", [("absent",), (".", "--steps", 0), (".", "--plot", "absent/chunks.png")])
def test_the_example_refuses_bad_arguments_before_it_loads(monkeypatch, arguments):
    assert run(monkeypatch, pusht_chunks, *arguments) == 2


@pytest.fixture
def untimed(monkeypatch):
    """Each contender is called once, and takes as long as the others."""

    def race(calls):
        return {name: 1.0 for name, call in calls.items() if call() is not None}

    monkeypatch.setattr(robots, "race", race)
    monkeypatch.setattr(robots, "race_bursts", lambda bursts, _: race({k: v.call for k, v in bursts.items()}))
    for name, value in {"EPISODES": 2, "FRAMES": 4, "FRAME_SIZE": (64, 64)}.items():
        monkeypatch.setattr(demonstrations, name, value)
    for variable in (demonstrations.PUSHT_VARIABLE, demonstrations.LEROBOT_VARIABLE, "BENCHMARKS_RESULT"):
        monkeypatch.delenv(variable, raising=False)


@pytest.mark.bulky
@pytest.mark.usefixtures("untimed")
def test_the_part_draws_its_own_data_and_shows_each_of_its_targets(capsys):
    robots.main()
    output = capsys.readouterr().out
    assert "From drawn pushes: 2 episodes" in output
    assert "From a drawn video: 4 frames of 64 by 64." in output
    assert re.findall(r"\(([≥≤] [\d.]+)", output) == ["≥ 2", "≥ 50", "≤ 1.3", "≤ 1.3"]
    assert "(≥ 2× or ≤ 1.15 floors" in output  # the floor misses 2 too


@pytest.mark.usefixtures("untimed")
def test_the_part_takes_recorded_data_and_shows_no_path(store, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv(demonstrations.PUSHT_VARIABLE, str(store))
    monkeypatch.setenv(demonstrations.LEROBOT_VARIABLE, str(write_lerobot(tmp_path, "v2.1")))
    robots.windows(Report(), demonstrations.pushes())
    robots.video(Report(), demonstrations.recording(tmp_path))
    output = capsys.readouterr().out
    assert "Push-T: 3 episodes, 60 steps and 39 windows." in output
    assert "From episode 0 of a LeRobot recording of a robot: 5 frames of 16 by 32." in output
    assert str(tmp_path.parent) not in output


def test_the_part_stops_at_a_peer_that_gives_other_masks():
    steps = {"state": np.ones((20, 5), "float32"), "action": np.ones((20, 2), "float32"), "img": np.zeros(20)}
    data = demonstrations.Pushes("ones", steps, np.array([20]))
    peer = peers.IndexTable(data)
    peer.valid[0, 0] = True
    with pytest.raises(AssertionError, match="IndexTable gives other values"):
        robots.require_same_windows(peers.Ours(data), [peer])
