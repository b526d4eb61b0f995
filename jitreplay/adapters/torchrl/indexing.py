"""Reading and overwriting steps by index, and which steps an index names."""

import threading
from typing import Any, TypeVar

import numpy as np

from jitreplay.adapters.torchrl import batches, keys, transforms
from jitreplay.adapters.torchrl.keys import FLAGS, TRAJECTORY, Columns, Key
from jitreplay.buffer.calls import reader_of
from jitreplay.buffer.replay import ReplayBuffer
from jitreplay.utils import nests
from jitreplay.utils.arrays import Ids, is_tensor, to_array, to_int_array
from jitreplay.utils.checks import check_int
from jitreplay.utils.messages import describe

_Self = TypeVar("_Self", bound="IndexCalls")


class IndexCalls:
    """The adapter's calls that take an index."""

    buffer: ReplayBuffer
    _lock: threading.RLock
    _make: Any  # builds a TensorDict unchecked
    _axes: dict[Key, int]
    _transform: Any = None  # TorchRL's `Compose`, once it is needed
    _time: int  # the steps that each ring was given
    _rings: int

    @property
    def write_count(self) -> int:
        """The steps added since the buffer was last empty."""
        return self._time * self._rings

    def __getitem__(self, index: Any) -> Any:
        """Copies of steps, without views: by position, by a tensor of ids, or one key of them all.

        A number, slice, list or mask counts positions as TorchRL's ring does: once it is full, the newest step takes
        the oldest one's place. With `num_envs`, the envs take turns. A tensor or array of integers holds ids, which
        equal positions until the ring wraps or is emptied. An id that has left raises `IndexError`.
        """
        if is_key(index):
            data = self[:]
            if (value := data.get(index, None)) is None:
                raise KeyError(f"the steps have no key {describe(index)}, only {list(data.keys(True, True))}")
            return value
        with self._lock:
            batch = self.buffer.get(ids_of(self.buffer, index, self.write_count))
        data = batches.to_tensordict(self._make, batch, self._axes, weighted=False, returns=False, windows=False)
        return transforms.forward(self._transform, data) if self._transform else data

    def __setitem__(self, index: Any, data: Any) -> None:
        """Overwrite the keys that `data` has, in the steps that `buffer[index]` reads.

        No write can add a key, touch `Frames`, or change the trajectory ids or the flags under `"next"`.
        """
        if is_key(index):
            self.set_(index, data)
            return
        data = self._transform.inv(keys.check_tensordict(data)) if self._transform else data
        self._assign(index, keys.read(keys.check_tensordict(data))[0])

    def _assign(self: _Self, index: Any, columns: Columns) -> _Self:
        with self._lock:
            assign(self.buffer, ids_of(self.buffer, index, self.write_count), columns)
        return self

    def set_at_(self: _Self, key: Any, value: Any, index: Any) -> _Self:
        """Overwrite one key in some steps, and return the buffer. No transform runs.

        Args:
            key: A string, or a tuple of them.
            value: One for each step.
            index: As in `buffer[index]`.
        """
        return self._assign(index, {keys.as_key(key): to_array("value", value)})

    def set_(self: _Self, key: Any, value: Any) -> _Self:
        """Overwrite one key in every step, and return the buffer. No transform runs.

        Args:
            key: A string, or a tuple of them.
            value: One for each step.
        """
        return self.set_at_(key, value, slice(None))

    def update_(self: _Self, data: Any) -> _Self:
        """Overwrite some keys in every step, and return the buffer. No transform runs.

        Args:
            data: A TensorDict of those keys, with a row for each step.
        """
        return self._assign(slice(None), keys.read(keys.check_tensordict(data))[0])

    def read_all_in_order(self, end: int | None = None) -> Any:
        """Read `buffer[:end]`.

        Args:
            end: The position to stop before. By default, all steps are read.
        """
        return self[first(end)]

    def write_all(self, data: Any, end: int | None = None) -> None:
        """Assign `buffer[:end] = data`.

        Args:
            data: A TensorDict of the keys to overwrite.
            end: The position to stop before. By default, as far as the data goes.
        """
        self[first(len(keys.check_tensordict(data)) if end is None else end)] = data


def next_id(buffer: ReplayBuffer) -> int:
    """The adapter adds to all rings at once, so the ids that are held are the `len(buffer)` just below this one."""
    return int(reader_of(buffer).table.ring.ends[0])


def is_key(index: Any) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    return bool(parts) and all(isinstance(part, str) for part in parts)


def ids_of(buffer: ReplayBuffer, index: Any, written: int) -> Ids:
    """Tensors and arrays of integers are ids. All else counts positions, as a ring does after `written` steps."""
    size = len(buffer)
    oldest = next_id(buffer) - size
    if isinstance(index, tuple):
        if len(index) != 1 or isinstance(index[0], tuple):
            raise IndexError(f"the steps lie along one axis, so they take one index, not {describe(index)}")
        index = index[0]
    if isinstance(index, slice):
        positions = _sliced(index, size)
    elif index is Ellipsis:
        positions = np.arange(size)
    elif (array := to_array("an index", index)).dtype == bool:
        if array.shape != (size,):
            raise IndexError(f"a mask needs a flag for each of the {size:,} steps, but has shape {array.shape}")
        positions = np.flatnonzero(array)
    elif is_tensor(index) or isinstance(index, np.ndarray):
        ids = to_int_array("an index", array)
        if len(missing := ids[(ids < oldest) | (ids >= oldest + size)]):
            raise IndexError(
                f"a tensor or an array holds ids, but no step that is held has the id {missing[0]}. "
                "To count positions, pass index.tolist()."
            )
        return ids
    else:
        positions = to_int_array("an index", array)
        if len(missing := positions[(positions < -size) | (positions >= size)]):
            raise IndexError(f"position {missing[0]} is out of range, since the buffer holds {size:,} steps")
    turn = written if size == buffer.capacity else 0
    return np.asarray(oldest + (positions - turn) % max(size, 1))


def _sliced(index: slice, size: int) -> Ids:
    try:
        return np.arange(*index.indices(size))
    except (TypeError, ValueError):
        raise TypeError(f"a slice needs whole numbers, and a step other than 0, not {describe(index)}") from None


def first(end: Any) -> slice:
    return slice(None if end is None else check_int("end", end, -(2**62), 2**62))


def assign(buffer: ReplayBuffer, ids: Ids, columns: Columns) -> None:
    """Overwrite these keys. Where trajectories end was settled when the steps were added."""
    columns = {key: array for key, array in columns.items() if key not in keys.LABELS}
    stored = keys.keys_of(buffer.fields)
    for key in columns:
        if key not in stored:
            raise ValueError(f"{keys.label(key)} isn't stored, and no key can be added later. Give it to extend().")
    if fixed := columns.keys() & {TRAJECTORY, *(("next", name) for name in FLAGS)}:
        held = dict(nests.leaves(vars(buffer.get(ids))))
        for key in fixed:
            if not np.array_equal(to_array("a field", held[keys.path_of(key)]), columns.pop(key)):
                raise ValueError(f"{keys.label(key)} tells where trajectories end, so it can't be changed")
    buffer.assign(ids, keys.nest_of(columns.items()))
