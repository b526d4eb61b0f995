import dataclasses
import tracemalloc

import numpy as np
import pytest

import jitreplay as jr
from tests.actors import Actor
from tests.helpers import counting


def holding(values, spec=None):
    buffer = jr.ReplayBuffer(len(values), {"x": spec or jr.Field(values.shape[1:], values.dtype)}, output="numpy")
    buffer.extend(x=values)
    return buffer


def assert_like_numpy(found, values, rtol=1e-10):
    wide = values.astype(np.float64)
    assert found.count == len(values)
    for name in ("mean", "std", "min", "max"):
        with np.errstate(invalid="ignore"):
            expected = getattr(wide, name)(0)
        array = getattr(found, name)
        assert (type(array), array.dtype, array.shape) == (np.ndarray, np.float64, values.shape[1:])
        np.testing.assert_allclose(array, expected, rtol)


def test_moments_cover_the_held_steps_of_every_env():
    buffer = jr.ReplayBuffer(6, num_envs=2)
    buffer.extend(x=[100, 1, 1, 5], envs=0)
    buffer.add(x=5, envs=1)
    for source in (buffer, buffer.reader()):
        found = source.moments("x")
        assert (found.count, found.mean, found.std, found.min, found.max) == (4, 3, 2, 1, 5)
    with pytest.raises(dataclasses.FrozenInstanceError):
        found.mean = 0


@pytest.mark.parametrize("dtype", ["?", "u1", "i1", "i2", "u4", "i8", "u8", "f2", "f4", "f8", "g"])
def test_moments_are_numpys_for_every_real_dtype(dtype):
    values = (np.random.default_rng(0).random((300, 3, 7)) * 100 // (50 if dtype == "?" else 1)).astype(dtype)
    assert_like_numpy(holding(values).moments("x"), values)


@pytest.mark.parametrize(("dtype", "mean"), [("float64", 10**9), ("int64", 10**9), ("int64", 10**15)])
def test_a_large_mean_costs_the_spread_no_precision(dtype, mean):
    values = (np.random.default_rng(0).normal(size=50_000) + mean).astype(dtype)
    found, small = holding(values).moments("x"), values - mean
    assert found.std == pytest.approx(small.std(), rel=1e-10)
    assert found.mean == pytest.approx(mean + small.mean(), rel=1e-15)


@pytest.mark.parametrize("at", [0, 5, 20_000, -1])
def test_nan_and_infinity_spread_as_in_numpy(at):
    values = np.random.default_rng(0).random((40_000, 5))
    values[at, :4], values[30_000, 3] = [np.nan, np.inf, -np.inf, np.inf], -np.inf
    assert_like_numpy(holding(values).moments("x"), values)


@pytest.mark.parametrize("compress", [False, True])
def test_frames_have_moments_too(compress):
    frames = np.random.default_rng(0).integers(0, 256, (302, 80, 80), np.uint8)
    stacks = np.stack([frames[:-2], frames[1:-1], frames[2:]], 1)
    assert_like_numpy(holding(stacks, jr.Frames(stack=3, compress=compress)).moments("x"), stacks)


def test_a_nest_of_fields_gives_a_nest_of_moments():
    buffer = jr.ReplayBuffer(4)
    buffer.extend(obs={"a": [1, 3], "b": ([2.0, 6.0], np.zeros((2, 0)))})
    found = buffer.moments("obs")
    assert (found["a"].mean, found["b"][0].std, found["b"][1].max.shape) == (2, 2, (0,))
    assert buffer.moments(("obs", "b", 0)).max == 6


def test_moments_refuse_what_has_none():
    buffer = jr.ReplayBuffer(4, output="numpy")
    with pytest.raises(ValueError, match="empty"):
        buffer.moments("x")
    buffer.add(x=1, name="a", z=1j, day=np.timedelta64(1, "D"))
    for name in ("name", "z", "day"):
        with pytest.raises(TypeError, match=f"needs real numbers, but field '{name}'"):
            buffer.moments(name)
    for field, message in [("y", r"no field 'y': the names are \['x'"), (("x", 0), "'x' has no parts")]:
        with pytest.raises(ValueError, match=message):
            buffer.moments(field)
    for field in (["x"], (), None):
        with pytest.raises(TypeError, match="a field's name, or a path"):
            buffer.moments(field)
    buffer.clear()
    with pytest.raises(ValueError, match="empty"):
        buffer.moments("x")


def test_moments_take_little_memory():
    buffer = counting(10**6)
    buffer.moments("x")
    tracemalloc.start()
    try:
        assert buffer.moments("x").mean == pytest.approx(499_999.5)
        assert tracemalloc.get_traced_memory()[1] < 2**21
    finally:
        tracemalloc.stop()


def add_level_rows(writer, start, stop):
    for t in range(start, stop):
        writer.add(x=np.full(4096, float(t)))


@pytest.mark.slow
def test_moments_count_no_row_that_another_process_tears(tmp_path):
    buffer = jr.ReplayBuffer(512, {"x": jr.Field(4096)}, storage=jr.Shared(tmp_path), output="numpy")
    with buffer, Actor(buffer.writer()) as actor:
        actor(add_level_rows, 0, 512)
        actor.begin(add_level_rows, 512, 30_000)
        while not actor.is_done():
            found = buffer.moments("x")
            assert np.ptp([found.mean, found.std, found.min, found.max], axis=1).tolist() == [0, 0, 0, 0]
            assert found.max[0] - found.min[0] < 512
        actor.result()
