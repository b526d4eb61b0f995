"""A writer that is killed between its last two stores has evicted an episode's last step for one that never came."""

import numpy as np
import pytest

import jitreplay as jr

SAMPLERS = [jr.Uniform(), jr.Prioritized(), jr.Ranked(), jr.Epochs()]


def kill_the_next_write(buffer):
    buffer._table.ring.origins[0] = 3


def full_buffer(sampler=None):
    buffer = jr.ReplayBuffer(4, sampler=sampler or jr.Uniform(), output="numpy", seed=0)
    buffer.extend(x=np.arange(6), terminated=np.arange(6) == 2)
    return buffer


def test_every_count_leaves_the_evicted_step_out(tmp_path):
    buffer = full_buffer()
    kill_the_next_write(buffer)
    buffer.save(tmp_path / "saved")
    for each in (buffer, jr.load(tmp_path / "saved")):
        assert len(each) == each.episodes()["length"].sum() == 3
        assert each.ids().tolist() == [3, 4, 5]
        assert each.episodes()["whole"].tolist() == [True]


def test_episodes_are_numbered_anew():
    buffer = full_buffer()
    assert buffer.episode(0).x.tolist() == [2]
    kill_the_next_write(buffer)
    assert buffer.episode(0).x.tolist() == [3, 4, 5]


@pytest.mark.parametrize("sampler", SAMPLERS, ids=lambda sampler: type(sampler).__name__)
def test_samples_hold_the_other_steps_and_then_the_next_one(sampler):
    buffer = full_buffer(sampler)
    kill_the_next_write(buffer)
    for held in ({3, 4, 5}, {3, 4, 5, 6}):
        batches = [buffer.sample(1) for _ in range(200)]
        assert {(batch.ids.item(), batch.x.item()) for batch in batches} == {(step, step) for step in held}
        assert len(buffer) == len(held)
        buffer.add(x=6, terminated=False)


@pytest.mark.parametrize("sampler", [*SAMPLERS, jr.Fifo()], ids=lambda sampler: type(sampler).__name__)
def test_a_buffer_that_sampled_before_the_kill_draws_as_its_save_does(tmp_path, sampler):
    buffer = full_buffer(sampler)
    buffer.sample(1)
    kill_the_next_write(buffer)
    buffer.save(tmp_path / "saved")
    loaded = jr.load(tmp_path / "saved")
    for _ in range(3 if sampler == jr.Fifo() else 50):
        assert buffer.sample(1).ids.item() == loaded.sample(1).ids.item() != 2
    with pytest.raises(ValueError, match="id 2 has left"):
        buffer.get([2])
