"""Values that look like plain numbers, and aren't."""

import collections
import pickle
import warnings

import ml_dtypes
import numpy as np
import pytest
import torch

import jitreplay as jr
from tests.helpers import held, refused

NAN = float("nan")
STEP = {"reward": 1.0, "terminated": 0.0, "truncated": 0.0}
VIEWS = [jr.NStep(2, 0.5)]


def stepped(*steps, **options):
    """Its later adds go through the kernel first."""
    buffer = jr.ReplayBuffer(8, output="numpy", **options)
    for step in steps or (STEP, STEP):
        buffer.add(step)
    return buffer


@pytest.mark.parametrize("flag", ["terminated", "truncated"])
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("options", [{}, {"rate_limit": jr.RateLimit(1, 1, 99)}], ids=str)
def test_a_flag_that_is_nan_is_refused_under_a_view(flag, dtype, options):
    buffer = stepped(fields={flag: jr.Field((), dtype)}, views=VIEWS, **options)
    for value in (NAN, -NAN, np.array(NAN, dtype), torch.tensor(NAN)):
        with refused(buffer, ValueError, f"'{flag}' is an episode flag.*not NaN"):
            buffer.add(STEP | {flag: value})
    with refused(buffer, ValueError, "not NaN"):
        buffer.extend({name: [0.0, 0.0, 0.0] for name in STEP} | {flag: [0, 0, NAN]})
    buffer.add(STEP | {flag: 1.0, "reward": NAN})
    assert buffer.episodes()["length"].tolist() == [3]


def test_a_first_flag_that_is_nan_is_refused():
    buffer = jr.ReplayBuffer(8, views=[jr.Sequence(2, edges="pad")])
    with refused(buffer, ValueError, "not NaN"):
        buffer.add(STEP | {"terminated": NAN})


def test_the_flag_of_an_env_that_is_left_out_may_be_nan():
    step = {name: [0.0, 0.0] for name in STEP}
    buffer = stepped(step, step, num_envs=2, views=VIEWS)
    buffer.add(step | {"terminated": [0, NAN]}, where=[True, False])
    with refused(buffer, ValueError, "not NaN"):
        buffer.add(step | {"terminated": [0, NAN]}, where=[False, True])
    assert len(buffer) == 5


def test_without_views_a_nan_flag_is_kept_and_then_views_are_refused():
    buffer = stepped(STEP, STEP, STEP | {"terminated": NAN})
    with refused(buffer, ValueError, "NaN in the step with id 2"):
        buffer.views = VIEWS
    with refused(buffer, ValueError, "NaN in the step with id 2"):
        buffer.reader(views=VIEWS)
    buffer.add(STEP | {"terminated": NAN})
    assert buffer.views == ()
    assert np.isnan(held(buffer, "terminated")).tolist() == [False, False, True, True]


def test_any_readers_views_make_every_writer_refuse():
    with stepped(storage=jr.Shared()) as buffer, pickle.loads(pickle.dumps(buffer.writer())) as writer:
        writer.add(STEP)
        buffer.reader(views=VIEWS)
        with refused(buffer, ValueError, "not NaN"):
            writer.add(STEP | {"terminated": NAN})


@pytest.mark.parametrize("capacity", [8, 4])
def test_a_stored_nan_flag_opens_as_it_is(capacity, tmp_path):
    stepped(STEP, STEP | {"terminated": NAN}).save(tmp_path)
    buffer = jr.load(tmp_path, views=VIEWS, capacity=capacity)
    assert np.isnan(held(buffer, "terminated")).tolist() == [False, True]
    with pytest.raises(ValueError, match="not NaN"):
        buffer.add(STEP | {"terminated": NAN})


def test_a_rollout_refuses_a_nan_flag():
    rollout = jr.RolloutBuffer(4, None)
    with pytest.raises(ValueError, match="not NaN"):
        rollout.add(STEP | {"value": 0.0, "terminated": NAN})
    assert len(rollout) == 0


@pytest.mark.parametrize(
    "value",
    [
        [1.0, np.ma.masked],
        (np.float32(1), np.ma.masked),
        [np.ma.masked, 1],
        [1, np.ma.array(2, mask=True)],
        collections.deque([1.0, np.ma.masked]),
    ],
    ids=repr,
)
def test_a_masked_item_in_a_list_is_refused(value):
    step = {"x": [0, 0], "y": [[0, 0]]}
    buffer = stepped(step, step, fields={"x": jr.Field(2), "y": jr.Field((1, 2))}, sampler=jr.Prioritized())
    for call in (
        lambda: buffer.add(step | {"x": value}),
        lambda: buffer.add(step | {"y": [value]}),
        lambda: buffer.assign(0, x=value),
        lambda: buffer.update_priorities([0, 1], value),
        lambda: jr.ReplayBuffer(2).add(x=list(value)),
    ):
        with refused(buffer, ValueError, "masked entries"):
            call()
    buffer.add(step | {"x": [1, np.ma.array(2, mask=False)]})
    assert held(buffer)[-1] == [1, 2]


FOREIGN = "bfloat16 float8_e4m3b11fnuz float8_e4m3fn float8_e4m3fnuz float8_e5m2 float4_e2m1fn int4 uint4".split()


@pytest.mark.parametrize("foreign", FOREIGN)
@pytest.mark.parametrize("dtype", ["uint8", "uint64", "int64", "float16", "float32", "complex64"])
def test_another_librarys_numbers_are_converted_exactly(foreign, dtype):
    values = np.array([0, 1, 2, 3, 4, 6, 1, 2]).astype(getattr(ml_dtypes, foreign))
    buffer = stepped(
        {"x": values}, {"x": np.zeros(8)}, {"x": values}, {"x": list(values)}, fields={"x": jr.Field(8, dtype)}
    )
    assert held(buffer)[::2] == [held(buffer)[3]] * 2 == [[0, 1, 2, 3, 4, 6, 1, 2]] * 2


def test_another_librarys_numbers_are_refused_where_they_do_not_fit():
    buffer = stepped({"x": 0}, {"x": 0}, fields={"x": jr.Field((), "uint64")})
    for value in (np.array(0.5, ml_dtypes.float8_e4m3b11fnuz), np.array(-1, ml_dtypes.int4)):
        with refused(buffer, ValueError, "can't hold"):
            buffer.add(x=value)


@pytest.mark.skipif(not hasattr(ml_dtypes, "complex32"), reason="needs a newer ml_dtypes")
def test_another_librarys_complex_number_keeps_its_imaginary_part():
    buffer = stepped({"x": 0.0})
    with refused(buffer, ValueError, "can't hold"):
        buffer.add(x=np.array(1 + 2j, ml_dtypes.complex32))


@pytest.mark.parametrize("name", ["reward", "discount"])
def test_a_view_refuses_a_field_of_another_librarys_floats(name):
    buffer = jr.ReplayBuffer(4, {name: jr.Field((), ml_dtypes.float8_e5m2)}, views=VIEWS, output="numpy")
    with refused(buffer, ValueError, f"needs a field '{name}' of real numbers"):
        buffer.add(STEP | {"discount": 1.0})


def warnings_of_sampling(buffer):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for size in (2, 2, 50):
            buffer.sample(size)
            buffer.views = [jr.NStep(size, 0.5), jr.Sequence(size // 25 + 1, edges="cross")]
    return caught


@pytest.mark.parametrize("extra", [{"reward": [1.0]}, {"reward": {"a": [1.0]}}, {"discount": [1.0]}], ids=str)
def test_a_reward_that_would_broadcast_against_its_discount_warns_once(extra):
    buffer = stepped(*[STEP | extra] * 4, views=VIEWS)
    (warning,) = warnings_of_sampling(buffer)
    assert "(B, B)" in str(warning.message)
    assert "batch.discount.reshape(batch.reward.shape)" in str(warning.message)
    assert warning.filename == __file__
    (finding,) = [each for each in jr.audit(buffer).notes if each.kind == "broadcasts"]
    assert finding.field.startswith("reward")


def test_such_a_reward_keeps_its_shape():
    buffer = stepped(STEP | {"reward": [1.0]}, views=VIEWS)
    with pytest.warns(UserWarning, match=r"'reward' has shape \(1,\) and NStep's discount \(\)"):
        batch = buffer.sample(3)
    assert (batch.reward.shape, batch.discount.shape) == ((3, 1), (3,))


@pytest.mark.parametrize("extra", [{}, {"reward": [1.0, 2.0]}, {"reward": [1.0], "discount": [1.0]}], ids=str)
def test_other_rewards_do_not_warn(extra):
    buffer = stepped(*[STEP | extra] * 4, views=VIEWS)
    assert not warnings_of_sampling(buffer)
    assert "broadcasts" not in [finding.kind for finding in jr.audit(buffer).findings]
