"""Files that were written in format 2, which every later version must open. Their `make.py` says what went in."""

import json
import pickle
import shutil

import pytest

import jitreplay as jr
from tests.helpers import ROOT, all_masses, held

FORMAT_2 = ROOT / "tests/fixtures/format-2"

both = pytest.mark.parametrize("mmap", [False, True])


@both
def test_a_queue_with_stale_used_and_excluded_steps(mmap):
    assert json.loads((FORMAT_2 / "gates/manifest.json").read_bytes())["format"] == 2
    buffer = jr.load(FORMAT_2 / "gates", mmap=mmap)
    assert [buffer.stats()[key] for key in ("size", "excluded", "expired", "version")] == [8, 1, 3, 4]
    assert buffer.sample(2).x.tolist() == [5, 7]
    buffer.include(6)
    assert buffer.sample(3).x.tolist() == [6, 8, 9]


@both
def test_the_best_steps_and_a_reservoir(mmap):
    best, reservoir = (jr.load(FORMAT_2 / name, mmap=mmap) for name in ("best", "reservoir"))
    assert sorted(held(best)) == [16, 17, 18, 19]
    best.extend(x=[3, 30], task=[0, 0])
    assert sorted(held(best)) == [17, 18, 19, 30]
    assert reservoir.stats()["added"] == 20
    assert sorted(reservoir.get(reservoir.ids()).task) == [0, 0, 1, 1]
    reservoir.add(x=0, task=2)
    assert sorted(reservoir.get(reservoir.ids()).task) == [0, 1, 1, 2]


@both
def test_offsets_in_the_episodes_of_two_agents(mmap):
    buffer = jr.load(FORMAT_2 / "offsets", mmap=mmap)
    assert buffer.get(buffer.ids(), views=True).x.tolist() == [[0, 0, 2], [0, 1, 2], [1, 2, 2], [3, 3, 4], [3, 4, 4]]
    assert all_masses(buffer) == pytest.approx([1 / 3] * 3 + [1 / 2] * 2)


@pytest.mark.parametrize(
    "opened",
    [
        lambda folder: jr.load(folder / "ragged"),
        lambda folder: jr.load(folder / "ragged", mmap=True),
        lambda folder: pickle.loads((folder / "buffer.pickle").read_bytes()),
        lambda folder: jr.ReplayBuffer(4, storage=jr.Mapped(folder / "mapped", mode="open"), output="numpy"),
    ],
    ids=["checkpoint", "mmap", "pickle", "mapped"],
)
def test_text_and_tokens(opened, tmp_path):
    with opened(shutil.copytree(FORMAT_2, tmp_path / "files")) as buffer:
        buffer.add(text="new", tokens=[[], [1, 2]])
        steps = buffer.get(buffer.ids())
    assert steps.text == ["", "é\0", "é\0é\0", "new"]
    assert steps.tokens.tolist() == [[[3, 3, 3], [-3]], [[], [-4]], [[5], [-5]], [[], [1, 2]]]
