"""Uniform replay in the two shapes that DQN scripts expect."""

from typing import Any

import numpy as np

from jitreplay.classic.tuples import Tuples
from jitreplay.delivery.batch import usable_device
from jitreplay.delivery.devices import is_lacking
from jitreplay.samplers import Uniform
from jitreplay.utils import nests
from jitreplay.utils.arrays import to_array
from jitreplay.utils.assignments import WatchedOptions
from jitreplay.utils.checks import device_name
from jitreplay.utils.nests import Path

_FLOAT32 = np.dtype(np.float32)
_DISTINCT = Uniform(replace=False)


def _as_array(item: Any) -> Any:
    """A state such as `(x, y)` is one array to these classes, as it is to `torch.tensor`."""
    return list(item) if isinstance(item, tuple) else item


def _float32_or_pixels(path: Path, length: int, value: Any) -> np.dtype[Any]:
    """Bytes are kept as they are, in a quarter of the memory, and become float32 when they are sampled."""
    return np.dtype(np.uint8) if to_array("an item", value).dtype == np.uint8 else _FLOAT32


def _floats(item: Any) -> Any:
    if isinstance(item, dict):
        return nests.map_leaves(_floats, item)
    return item.float() if item.itemsize == 1 else item


class DQNBuffer(WatchedOptions):
    """The latest `maxlen` transitions `(s, a, r, s_, a_, d)`, sampled as float32. uint8 frames are kept as bytes.

    Args:
        maxlen: The most transitions held.
        device: Where samples arrive, by default the CPU.
        seed: Fixes what `sample` draws.
    """

    def __init__(self, maxlen: int = 100000, device: Any = None, *, seed: int | None = None) -> None:
        self.device = device
        names = ("s", "a", "r", "s_", "a_", "d")
        self._tuples = Tuples(maxlen, _float32_or_pixels, names, sampler=_DISTINCT, device=device, seed=seed)

    def _options_in_force(self) -> dict[str, Any]:
        return self._tuples.options() | {"maxlen": self.maxlen}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, device="cpu" if is_lacking(state["device"]) else state["device"])

    @property
    def maxlen(self) -> int:
        """The most transitions held."""
        return self._tuples.buffer.capacity

    def store(self, s: Any, a: Any, r: Any, s_: Any, a_: Any, d: Any) -> None:
        """Store a copy of one transition. Each item is a number, an array or a tensor, and keeps its first shape.

        Args:
            s: The state.
            a: The action.
            r: The reward.
            s_: The next state.
            a_: The next action.
            d: Whether the episode is done.
        """
        self._tuples.add(tuple(map(_as_array, (s, a, r, s_, a_, d))))

    def sample(self, batch_size: int) -> list[Any]:
        """A list of six float32 tensors in the order of `store`, from distinct transitions.

        Args:
            batch_size: How many transitions. More than are held raises `ValueError`.
        """
        return list(map(_floats, vars(self._tuples.buffer.sample(batch_size)).values()))

    def __len__(self) -> int:
        """The number of transitions held."""
        return len(self._tuples.buffer)


def _float32_but_the_last(path: Path, length: int, value: Any) -> np.dtype[Any]:
    if path[0] < length - 1:  # type: ignore[operator]
        return _float32_or_pixels(path, length, value)
    dtype = to_array("the last item", value).dtype
    return _FLOAT32 if dtype.kind == "f" and not hasattr(value, "dtype") else dtype


class ReplayMemory(WatchedOptions):
    """The latest `capacity` tuples, usually `(state, action, next_state, reward, done)`.

    uint8 frames are kept as bytes, and converted when they are sampled.

    Args:
        capacity: The most transitions held.
        seed: Fixes what `sample` draws.
    """

    def __init__(self, capacity: int, *, seed: int | None = None) -> None:
        self._tuples = Tuples(capacity, _float32_but_the_last, sampler=_DISTINCT, seed=seed)

    def _options_in_force(self) -> dict[str, Any]:
        return self._tuples.options()

    @property
    def capacity(self) -> int:
        """The most transitions held."""
        return self._tuples.buffer.capacity

    def store(self, transition: tuple[Any, ...]) -> None:
        """Store a copy of one transition.

        Args:
            transition: A tuple of numbers, arrays or tensors, with the length and the shapes of the first.
        """
        self._tuples.add(tuple(map(_as_array, transition)) if isinstance(transition, tuple | list) else transition)

    def push(self, *transition: Any) -> None:
        """`store`, with the items as separate arguments.

        Args:
            *transition: Numbers, arrays or tensors.
        """
        self.store(transition)

    def sample(self, batchsize: int, device: Any = None) -> tuple[Any, ...]:
        """A tuple of tensors in the stored order, from distinct transitions: float32, but the last keeps its type.

        Args:
            batchsize: How many transitions. More than are held raises `ValueError`.
            device: Where they arrive, by default the CPU.
        """
        device = None if device_name(device) == "cpu" else usable_device(device)
        items = tuple(vars(self._tuples.buffer.sample(batchsize)).values())
        if device is not None:
            items = nests.map_leaves(lambda tensor: tensor.to(device), items)
        return (*map(_floats, items[:-1]), items[-1])

    def __len__(self) -> int:
        """The number of transitions held."""
        return len(self._tuples.buffer)
