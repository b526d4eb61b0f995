import collections
import itertools
import math
import types

import numpy as np
import pytest
import torch

import jitreplay as jr
from tests.helpers import counting, held, refused

NUMERIC = ["?", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8", "c8", "c16"]


def one_field(shape=(), dtype="float32", **options):
    """A full buffer, so that the next add would evict a step."""
    buffer = jr.ReplayBuffer(1, {"x": jr.Field(shape, dtype)}, output="numpy", **options)
    buffer.add(x=np.ones(shape if "num_envs" not in options else (options["num_envs"], *shape), dtype))
    return buffer


def test_extend_keeps_the_newest():
    assert held(counting(10, 4)) == [6, 7, 8, 9]
    buffer = counting(3, 4)
    buffer.extend({"x": [3, 4, 5]})
    assert held(buffer) == [2, 3, 4, 5]


def test_a_first_reward_of_zero_does_not_make_rewards_integers():
    buffer = jr.ReplayBuffer(4)
    buffer.add(reward=0)
    buffer.add(reward=0.5)
    assert held(buffer, "reward") == [0, 0.5]


def test_the_first_add_infers_what_is_not_declared():
    buffer = jr.ReplayBuffer(4, {"exact": jr.Field(dtype=torch.float64), "obs": {"a": jr.Field(2, "float16")}})
    buffer.add(exact=0.1, obs={"a": (1, 2), "b": np.zeros(3)}, n=3, flag=True, image=torch.zeros(2, 2).byte())
    assert buffer.fields == {
        "exact": jr.Field((), "float64"),
        "obs": {"a": jr.Field((2,), "float16"), "b": jr.Field((3,))},
        "n": jr.Field((), "int64"),
        "flag": jr.Field((), bool),
        "image": jr.Field((2, 2), "uint8"),
    }
    assert held(buffer, "exact") == [0.1]


def test_a_refused_first_add_fixes_nothing():
    buffer = jr.ReplayBuffer(4, {"x": jr.Field(dtype="uint8")})
    with refused(buffer, ValueError, "300"):
        buffer.add(x=300, y=np.zeros(5))
    buffer.add(x=3, z=1)
    assert list(buffer.fields) == ["x", "z"]


@pytest.mark.parametrize(
    ("shape", "dtype", "value", "match"),
    [
        ((), "uint8", 300, "'x' is uint8, which can't hold 300"),
        ((), "uint8", -1, "-1"),
        ((), "uint8", 0.5, "0.5"),
        ((), "int64", math.nan, "nan"),
        ((), "int64", 2**63, "9223372036854775808"),
        ((), "int64", -(2**63) - 1, "can't hold"),
        ((), "uint64", 2**64, "can't hold"),
        ((), "float64", 10**400, "can't hold"),
        ((), "bool", 2, "2"),
        ((), "float32", 1e39, r"1e\+39"),
        ((2,), "float32", np.array([0, -1e39]), r"1e\+39"),
        ((), "float16", 70000, "70000"),
        ((), "float32", 1j, "1j"),
        ((3,), "float32", 1.0, r"shape \(3,\), but the value has shape \(\)"),
        ((), "float32", np.ones(1, "f4"), r"shape \(1,\)"),
        ((3,), "float32", np.ones((8, 3), "f4"), "num_envs=8; for 8 steps use extend"),
        ((2, 3), "float32", np.ones((3, 2), "f4"), "shape"),
        ((2,), "float32", [1, [2, 3]], "regular"),
        ((2,), "float32", np.ma.array([1, 2], "f4", mask=[0, 1]), "masked"),
        ((), "float32", None, "None"),
        ((), "float32", "1.5", "1.5"),
        ((), "float32", object(), "object"),
        ((), "float32", {"a": 1}, "object"),
        ((), "U2", "abc", "abc"),
        ((), [("a", "f4"), ("b", "f4")], np.zeros((), [("b", "f4"), ("a", "f4")]), "but the value is"),
    ],
)
def test_a_value_that_does_not_fit_is_refused_and_evicts_nothing(shape, dtype, value, match):
    buffer = one_field(shape, dtype)
    with refused(buffer, (ValueError, TypeError), match):
        buffer.add(x=value)


def test_wrong_names_are_refused():
    buffer = jr.ReplayBuffer(1)
    buffer.add(obs={"a": 1, "b": (1, 2)}, reward=1)
    for values, match in [
        ({"obs": {"a": 2, "b": (1, 2)}, "rewrd": 1}, "no field 'rewrd'.*Did you mean 'reward'"),
        ({"obs": {"a": 2, "b": (1, 2)}, "reward": 1, "more": 1}, "no field 'more'"),
        ({"obs": {"a": 2, "b": (1, 2)}}, "'reward' is missing"),
        ({"obs": {"a": 2}, "reward": 1}, "'obs.b' is missing"),
        ({"obs": {"a": 2, "b": (1, 2, 3)}, "reward": 1}, "'obs.b' is a tuple of 2"),
        ({"obs": 5, "reward": 1}, "'obs' is a dict"),
    ]:
        with refused(buffer, ValueError, match):
            buffer.add(values)
    with refused(buffer, TypeError, "'reward' twice"):
        buffer.add({"reward": 1}, reward=2)
    with refused(buffer, TypeError, "by name"):
        buffer.add((1, 2))


@pytest.mark.parametrize("name", ["priority", "envs", "where", "ids", "weights", "values", "keys", "to", "_x"])
def test_reserved_names_are_refused(name):
    with pytest.raises(ValueError, match="can't be named"):
        jr.ReplayBuffer(4, {name: jr.Field()})
    with pytest.raises(ValueError, match="can't be named"):
        jr.ReplayBuffer(4).add({name: 1})


def test_every_attribute_of_a_batch_is_a_reserved_name():
    assert {name for name in dir(jr.Batch) if name[0] != "_"} <= jr.fields.declaring.RESERVED_NAMES


def test_a_bad_last_row_refuses_the_whole_extend():
    buffer = one_field((), "uint8")
    with refused(buffer, ValueError, "256"):
        buffer.extend(x=np.arange(257))
    with refused(buffer, ValueError, "time axis"):
        buffer.extend(x=1)
    buffer = jr.ReplayBuffer(9)
    with refused(buffer, ValueError, r"needs shape \(2,\)"):
        buffer.extend(a=[1, 2], b=[1, 2, 3])


def test_the_buffer_keeps_its_own_copy():
    buffer, source = one_field((2,)), np.array([1, 2], "f4")
    buffer.add(x=source)
    source[:] = 9
    assert held(buffer) == [[1, 2]]


def layouts():
    array = np.arange(6, dtype="f4").reshape(2, 3)
    frozen = array.copy()
    frozen.flags.writeable = False
    yield from (array, frozen, array.tolist(), list(array), np.asfortranarray(array), array[::-1].copy()[::-1])
    yield from (array.astype(dtype) for dtype in (">f4", ">f8", ">i8", "f8", "f2", "u1", "i4", "i8", "O", "c8"))
    yield np.frombuffer(b"\0" + array.astype("f8").tobytes(), "f8", offset=1).reshape(2, 3)
    yield from (torch.tensor(array, requires_grad=True), torch.tensor(array.T.copy()).T, torch.tensor(array).bfloat16())
    yield list(torch.tensor(array, requires_grad=True))


@pytest.mark.parametrize("value", list(layouts()))
def test_values_come_in_any_layout(value):
    buffer = one_field((2, 3))
    buffer.add(x=value)
    assert held(buffer) == [[[0, 1, 2], [3, 4, 5]]]


def edge_values():
    integers = [0, 1, -1, 2, 127, 128, 255, 256, 2**24 + 1, 2**31, 2**53 + 1, 2**63 - 1, -(2**63), 2**63, 2**64 - 1]
    floats = [0.0, -0.0, 1.0, 0.1, 1e-50, 2.0**63, 65520.0, 3.4028235e38, 2.0**128 - 2.0**103, math.inf, math.nan]
    yield from (True, False, *integers, *floats)
    with np.errstate(all="ignore"):
        for dtype in NUMERIC:
            yield from np.array(floats if dtype[0] in "fc" else integers[:-2]).astype(dtype)


@pytest.mark.parametrize("dtype", NUMERIC)
def test_add_and_extend_hold_exactly_what_the_dtype_can(dtype):
    """`add` checks values in a kernel and `extend` in numpy. Both must agree with exact Python arithmetic."""
    buffer, dtype = one_field((), dtype), np.dtype(dtype)
    for value in edge_values():
        number = value.item() if isinstance(value, np.generic) else value
        number = number.real if isinstance(number, complex) else number
        with np.errstate(all="ignore"):
            if dtype.kind in "fc":
                expected = np.array(value if dtype.kind == "c" else value.real).astype(dtype)
                fits = not np.isinf(expected) or math.isinf(number)
            else:
                low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
                fits = low <= number <= high and number == int(number)
                expected = np.array(int(number), dtype) if fits else None
        for call, given in ((buffer.add, value), (buffer.add, np.array(value)), (buffer.extend, [value])):
            if fits:
                call(x=given)
                assert buffer.get(buffer.ids()).x.tobytes() == expected.tobytes(), (value, type(value))
            else:
                with pytest.raises(ValueError, match="can't hold"):
                    call(x=given)


def test_a_list_of_large_integers_is_not_rounded():
    buffer = one_field((2,), "uint64")
    buffer.add(x=[2**63 + 1, 1])
    assert held(buffer) == [[2**63 + 1, 1]]


@pytest.mark.parametrize("dtype", [*NUMERIC, "S3", "U2", "M8[s]", "i2,f8"])
def test_any_dtype_comes_back_bit_for_bit(dtype):
    raw = np.random.default_rng(0).integers(2 if dtype in ("?", "U2") else 256, size=15 * np.dtype(dtype).itemsize)
    values = raw.astype("u1").view(dtype).reshape(5, 3) if dtype != "U2" else np.full((5, 3), "hé")
    output = "torch" if dtype in NUMERIC else "numpy"
    buffer = jr.ReplayBuffer(5, {"odd": jr.Field((), bool), "x": jr.Field(3, dtype)}, output=output)
    for value in values:
        buffer.add(odd=True, x=value)
    assert buffer.get(buffer.ids()).numpy().x.tobytes() == values.tobytes()


def test_every_size_of_field_is_copied_whole():
    sizes, rng = [*range(135), 255, 256, 1000], np.random.default_rng(0)
    columns = {f"f{size}": rng.integers(256, size=(3, size), dtype="u1") for size in sizes}
    buffer = jr.ReplayBuffer(3, output="numpy")
    buffer.extend(columns)
    batch = buffer.get(buffer.ids())
    assert all(np.array_equal(batch[name], column) for name, column in columns.items())


def test_torch_output_refuses_dtypes_that_torch_lacks():
    with pytest.raises(TypeError, match="output='numpy'"):
        jr.ReplayBuffer(4).add(note="hello")


def test_nests_come_back_in_their_shape_whatever_the_key_order():
    Pair = collections.namedtuple("Pair", "left right")
    buffer = jr.ReplayBuffer(8, output="numpy")
    kinds = (dict, collections.OrderedDict, types.MappingProxyType)
    for kind, order in itertools.product(kinds, (1, -1)):
        buffer.add(obs=kind(dict([("a", 1.0), ("b", Pair([2, 3], {0: 4.0})), ("c", 5.0)][::order])), empty={})
    batch = buffer.get(buffer.ids())
    assert type(batch.obs["b"]) is Pair
    assert batch.empty == {}
    columns = [batch.obs["a"], *batch.obs["b"].left.T, batch.obs["b"].right[0], batch.obs["c"]]
    assert np.transpose(columns).tolist() == [[1, 2, 3, 4, 5]] * 6


@pytest.mark.parametrize("arguments", [((-1,),), ((2.5,),), ((), object), ((), "bfloat17"), ((), None), ("float32",)])
def test_a_bad_field_is_refused(arguments):
    with pytest.raises((ValueError, TypeError), match="field's"):
        jr.Field(*arguments)
