"""Which steps an index names, and writing to them."""

from typing import Any

import numpy as np

from jitreplay.adapters.torchrl import keys
from jitreplay.adapters.torchrl.keys import FLAGS, TRAJECTORY, Columns
from jitreplay.buffer.calls import reader_of
from jitreplay.buffer.replay import ReplayBuffer
from jitreplay.utils import nests
from jitreplay.utils.arrays import Ids, is_tensor, to_array, to_int_array
from jitreplay.utils.checks import check_int
from jitreplay.utils.messages import describe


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
