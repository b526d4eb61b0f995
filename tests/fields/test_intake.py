"""The kernel that reads values in place agrees with the general path, on whatever either accepts or refuses."""

import itertools

import numpy as np
import pytest
import torch

import jitreplay as jr
from tests.helpers import exhaustive_unless

DTYPES = "? i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8 c8".split()
NUMBERS = [0, 1, -1, 2, 127, 128, 255, 256, -129, 2**31, 2**53 + 1, 2**63 - 1, 2**63, 2**64, True]
NUMBERS += [0.5, -0.0, 3.0, 65520.0, 1e-50, 3.4028235e38, 3.4028236e38, 1e300, float("inf"), float("nan")]


def forms(number):
    """A number twice, in every kind of container that can hold it."""
    yield [number, number]
    for dtype in [*DTYPES, ">i4", ">f8"]:
        with np.errstate(all="ignore"):
            array = np.array([number] * 4, object if abs(number) == 2**64 else None)
            if array.dtype == object:
                return
            array = array.astype(dtype)
        yield from (array[:2], array[::-2], [array[0], array[1]], [array[:1].reshape(()), 1])
        if array.dtype.isnative:
            yield torch.from_numpy(array)[::2]
    yield torch.tensor([number] * 2, dtype=torch.float64).bfloat16()
    yield torch.tensor([1j * number] * 2).conj().imag


def outcome(buffer, value):
    try:
        buffer.add(x=value)
    except (TypeError, ValueError) as error:
        return str(error)
    return buffer.get(buffer.ids()).x.tobytes()


@pytest.mark.parametrize("dtype", exhaustive_unless(lambda dtype: dtype in ("?", "i1", "u8", "f4"), DTYPES))
def test_both_paths_store_the_same_bytes_or_give_the_same_refusal(dtype, monkeypatch):
    def new_buffer():
        buffer = jr.ReplayBuffer(1, {"x": jr.Field(2, dtype)}, output="numpy")
        buffer.add(x=np.zeros(2, dtype))
        return buffer

    quick = new_buffer()
    monkeypatch.setattr("jitreplay.engine.writer.AVAILABLE", False)
    general = new_buffer()
    for value in itertools.chain.from_iterable(map(forms, NUMBERS)):
        assert outcome(quick, value) == outcome(general, value), value


@pytest.mark.bulky
def test_arrays_of_any_strides_are_read_in_order():
    rng, whole = np.random.default_rng(0), np.arange(6**4).reshape(6, 6, 6, 6)
    for _ in range(60):
        steps = rng.choice([1, 1, 1, 2, -1, 6], 4)
        value = whole.transpose(rng.permutation(4) if rng.random() < 0.5 else None)[tuple(np.s_[::k] for k in steps)]
        buffer = jr.ReplayBuffer(8, {"x": jr.Field(value.shape, rng.choice(["i8", "f4"]))}, output="numpy")
        given = [value, value, list(value), value.tolist(), np.broadcast_to(value[0], value.shape)]
        for each in given:
            buffer.add(x=each)
        assert buffer.get(buffer.ids()).x.tolist() == np.array(given).tolist()
