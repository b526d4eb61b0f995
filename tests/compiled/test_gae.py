import numba
import numpy as np
import pytest
from numba.core.errors import TypingError

import jitreplay as jr


@numba.njit(fastmath=True)
def gae(rewards, values, next_values, terminated, truncated, gamma=0.9, lam=0.8):
    return jr.gae(rewards, values, next_values, terminated, truncated, gamma=gamma, lam=lam)


def rollout(shape, dtype=np.float32, flags=bool):
    rng = np.random.default_rng(0)
    names = "rewards values next_values terminated truncated".split()
    arrays = [rng.normal(size=shape), *rng.normal(size=(2, *shape)).astype(dtype), *(rng.random((2, *shape[:2])) < 0.2)]
    return dict(zip(names, [*arrays[:3], *(each.astype(flags) for each in arrays[3:])]))


@pytest.mark.parametrize(
    "arrays",
    [
        rollout((20, 3)),
        rollout((0, 3)),
        rollout((20,), np.float64, np.int64),
        {name: np.asfortranarray(array) for name, array in rollout((9, 2, 3)).items()},
    ],
)
def test_compiled_code_gets_the_same_bits(arrays):
    for ours, theirs in zip(gae(**arrays), jr.gae(**arrays, gamma=0.9, lam=0.8), strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"values": np.ones((4, 2), "f4")}, ValueError, "shape of rewards"),
        ({"truncated": np.ones((3, 4))}, ValueError, "shape of rewards"),
        ({"terminated": np.full((4, 3), 0.5)}, ValueError, "bools, or 0 and 1"),
        ({"gamma": 1.5}, ValueError, "from 0 to 1"),
        ({"gamma": np.nan}, ValueError, "from 0 to 1"),
        ({"values": np.ones(4)}, TypingError, "values has rank 1"),
        ({"rewards": np.ones((4, 3), complex)}, TypingError, "rewards must be an array of real numbers"),
    ],
)
def test_bad_arguments_are_refused(change, error, message):
    with pytest.raises(error, match=message):
        gae(**rollout((4, 3), flags=float) | {"gamma": 0.9} | change)
