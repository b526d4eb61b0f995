"""Strides that cross episodes count from an env's first step, however many steps a save or a kill has lost since."""

import os
import pickle

import numpy as np
import pytest

import jitreplay as jr

VIEWS = [jr.Sequence(2, edges="cross", stride=3)]


def new_buffer(storage):
    return jr.ReplayBuffer(16, num_envs=2, views=VIEWS, storage=storage, output="numpy", seed=0)


def write(target, first, stop):
    times = np.arange(first, stop)[:, None].repeat(2, 1)
    target.extend(t=times, terminated=times == 4, truncated=times < 0)


def starts(buffer):
    return sorted(set(buffer.sample(300).t[:, 0].tolist()))


def killed(storage):
    """Times 4 to 11, of which a write to env 1 has evicted the first."""
    buffer = new_buffer(storage)
    write(buffer, 0, 12)
    buffer._table.ring.origins[1] = 2 * 5 + 1
    return buffer


def after_a_kill(folder):
    killed(jr.Heap()).save(folder)
    return jr.load(folder)


def pickled_after_a_kill(folder):
    return pickle.loads(pickle.dumps(killed(jr.Heap())))


def reopened_after_a_kill(folder):
    killed(jr.Mapped(folder)).close()
    return new_buffer(jr.Mapped(folder, mode="open"))


def overtaken(folder):
    with new_buffer(jr.Shared(folder.parent)) as buffer:
        write(buffer, 0, 12)
        with buffer.writer() as writer:
            late = iter([12])
            buffer.save(folder, progress=lambda *_: [write(writer, t, t + 1) for t in late])
    return jr.load(folder)


@pytest.fixture(params=[after_a_kill, pickled_after_a_kill, reopened_after_a_kill, overtaken])
def buffer(request, tmp_path):
    with request.param(tmp_path / "first") as buffer:
        assert len(buffer) < 16
        yield buffer


def test_they_go_on_through_new_steps_and_a_second_save(buffer, tmp_path):
    assert starts(buffer) == [6, 9]
    write(buffer, 12, 30)
    buffer.save(tmp_path / "second")
    assert starts(buffer) == starts(jr.load(tmp_path / "second")) == [24, 27]


def test_they_go_on_in_a_smaller_buffer(buffer, tmp_path):
    buffer.save(tmp_path / "second")
    assert starts(jr.load(tmp_path / "second", capacity=10)) == [9]


def test_they_start_anew_after_a_clear(buffer):
    buffer.clear()
    write(buffer, 100, 105)
    assert starts(buffer) == [100, 103]


def test_a_mapped_folder_is_refused_if_their_count_is_cut_short(tmp_path):
    reopened_after_a_kill(tmp_path).close()
    os.truncate(tmp_path / "ring.lost.array", 3)
    with pytest.raises(jr.CheckpointError, match=r"ring\.lost\.array is cut short"):
        new_buffer(jr.Mapped(tmp_path, mode="open"))
