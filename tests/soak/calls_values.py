"""The wrong values. Each is made afresh, from the good value that it replaces.

No text here is an absolute path, leads out of the working folder, or is an address.
"""

import itertools
from collections.abc import Callable
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
import torch

import jitreplay as jr


class _Class(jr.Prioritized):
    """A class where its instance belongs. It takes any arguments, since it may be called as a function."""

    def __init__(self, *_: Any, **__: Any) -> None:
        pass


def _holding_itself(container: Any, key: Any) -> Any:
    container[key] = container
    return container


def _nested(wrap: Callable[[Any], Any]) -> Any:
    value: Any = 0
    for _ in range(2000):
        value = wrap(value)
    return value


def _array(good: Any) -> Any:
    """The good value if it is numbers, and otherwise a few."""
    is_numbers = isinstance(good, np.ndarray | np.generic | torch.Tensor | int | float)
    return np.array(good.numpy() if isinstance(good, torch.Tensor) else good) if is_numbers else np.ones(2)


def _full(good: Any, value: Any) -> Any:
    return np.full(_array(good).shape, value)


def _tensor(good: Any) -> Any:
    return torch.from_numpy(_array(good))


def _closed() -> Any:
    buffer = jr.ReplayBuffer(1, output="numpy")
    buffer.close()
    return buffer


WRONG: dict[str, Callable[[Any], Any]] = {
    "None": lambda _: None,
    "True": lambda _: True,
    "-1": lambda _: -1,
    "0": lambda _: 0,
    "2.5": lambda _: 2.5,
    "2**31-1": lambda _: 2**31 - 1,
    "2**63": lambda _: 2**63,
    "10**5000": lambda _: 10**5000,
    "1e308": lambda _: 1e308,
    "nan": lambda _: float("nan"),
    "inf": lambda _: float("inf"),
    "complex": lambda _: 1j,
    "fraction": lambda _: Fraction(1, 3),
    "text": lambda _: "text",
    "empty text": lambda _: "",
    "long text": lambda _: "x" * 100_000,
    "text with NUL": lambda _: "a\0b",
    "bytes": lambda _: b"bytes",
    "path": lambda _: Path("missing"),
    "object": lambda _: object(),
    "class": lambda _: _Class,
    "function": lambda _: lambda *_, **__: 0,
    "closed buffer": lambda _: _closed(),
    "endless generator": lambda _: (i for i in itertools.count()),
    "huge range": lambda _: range(10**12),
    "slice": lambda _: slice("a", None, 0),
    "set": lambda _: {0, 1},
    "empty list": lambda _: [],
    "list of None": lambda _: [None, None],
    "list of text": lambda _: ["a", "b"],
    "list of 10**5000": lambda _: [10**5000, 1],
    "ragged list": lambda _: [[1, 2], [3]],
    "list in itself": lambda _: _holding_itself([0], 0),
    "deep list": lambda _: _nested(lambda value: [value]),
    "huge list": lambda _: [[[0] * 3000] * 3000] * 3000,
    "huge pair": lambda _: (2**31 - 1, 2**31 - 1),
    "empty dict": lambda _: {},
    "dict": lambda _: {"a": 1},
    "dict with odd keys": lambda _: {None: 1, 2: 3},
    "dict in itself": lambda _: _holding_itself({}, "obs"),
    "deep tuple": lambda _: _nested(lambda value: (value,)),
    "empty array": lambda _: np.zeros((0, 3)),
    "one more axis": lambda good: np.stack([_array(good)] * 3),
    "one item fewer": lambda good: _array(good).ravel()[1:],
    "32 axes": lambda _: np.zeros((1,) * 32, np.int64),
    "huge broadcast": lambda good: np.broadcast_to(_array(good).flat[0], (2**40, *_array(good).shape[1:])),
    "all nan": lambda good: _full(good, np.nan),
    "all halves": lambda good: _full(good, 0.5),
    "all -2": lambda good: _full(good, -2),
    "stale ids": lambda good: _full(good, 0),
    "unissued ids": lambda good: _full(good, 2**47),
    "all 2**64-1": lambda good: _full(good, np.uint64(2**64 - 1)),
    "all complex": lambda good: _full(good, 1j),
    "all text": lambda good: _full(good, "a"),
    "all objects": lambda good: _full(good, object()),
    "all dates": lambda good: _full(good, np.datetime64(1, "ns")),
    "all durations": lambda good: _full(good, np.timedelta64(1, "ns"))[()],
    "all records": lambda good: np.zeros(_array(good).shape, "i4,f4"),
    "all masked": lambda good: np.ma.masked_array(_array(good), True),
    "big-endian": lambda good: _array(good).astype(_array(good).dtype.newbyteorder()),
    "meta tensor": lambda good: _tensor(good).to("meta"),
    "sparse tensor": lambda good: _tensor(good).to_sparse(),
    "complex tensor": lambda good: (_tensor(good) + 1j).conj(),
    "bool tensor": lambda good: _tensor(good) != 0,
    "bfloat16 with a gradient": lambda good: _tensor(good).bfloat16().requires_grad_(),
    "nested tensor": lambda _: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]),
    "huge expanded tensor": lambda good: _tensor(good).ravel()[0].expand(2**40, *_array(good).shape[1:]),
}
