"""Compare a batch with the naive model's rows."""

import numpy as np

import jitreplay as jr
from tests.buffer.model.varying import as_lists
from tests.naive import map_nests, stack
from tests.naive.varying import is_varying


class WrongValues(AssertionError):
    def __init__(self, message, count):
        super().__init__(message)
        self.count = count


def assert_same(got, expected, name="batch"):
    if isinstance(expected, dict):
        assert sorted(got) == sorted(expected), name
        for key in expected:
            assert_same(got[key], expected[key], f"{name}.{key}")
    elif isinstance(expected, tuple):
        assert (type(got), len(got)) == (tuple, len(expected)), name
        for i, part in enumerate(expected):
            assert_same(got[i], part, f"{name}[{i}]")
    elif is_varying(expected):
        assert_same_varying(got, np.asarray(expected), name)
    else:
        got = np.asarray(got)
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape), name
        if count := np.count_nonzero(wrong := got != expected):
            at = np.unravel_index(np.argmax(wrong), got.shape)
            first = f"{name}{list(map(int, at))} is {got[at]}, not {expected[at]}"
            raise WrongValues(f"{first}; {count:,} of its {got.size:,} values differ", count)


def assert_same_varying(got, expected, name):
    values = [item.value for item in expected.flat]
    if not isinstance(values[0], str):
        lengths = np.int64([len(value) for value in values])
        assert isinstance(got, jr.RaggedArray), name
        assert_same(got.lengths, lengths.reshape(expected.shape), f"{name}.lengths")
        assert_same(got.offsets, np.append(0, lengths.cumsum()), f"{name}.offsets")
        assert_same(got.values, np.concatenate(values), f"{name}.values")
    elif got != (texts := as_lists(expected)):
        raise WrongValues(f"{name} is {got!r:.300}, not {texts!r:.300}", 1)


def arrange(rows, shape, order=slice(None)):
    """The columns of these rows, with `shape` as their leading axes."""
    return map_nests(lambda column: column[order].reshape(shape + column.shape[1:]), stack(rows))
