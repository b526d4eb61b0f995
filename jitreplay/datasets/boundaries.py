"""The episodes' ends that a column marks, in each of the roles that it could have."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitreplay.datasets.columns import Column
from jitreplay.datasets.spellings import FLAG_ROLES
from jitreplay.utils import nests
from jitreplay.utils.arrays import Mask


def marked_ends(role: str, data: Any, length: int) -> Mask | None:
    """For each row but the last, whether an episode ends after it. None if the values don't fit the role."""
    if nests.is_container(data) or not length:
        return None
    try:
        column = Column("", data)
        if column.shape[1:] not in ((), (1,)) or not column.shape[0]:
            return None
        values = column[:].ravel()
    except (TypeError, ValueError):
        return None
    if values.dtype.kind not in ("biufSU" if role == "episode" else "biuf"):
        return None
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        return None
    if role in FLAG_ROLES:
        return values[:-1] == (role != "not_terminated") if _are_flags(values, length) else None
    return _READERS[role](values, length)


def _are_flags(values: NDArray[Any], length: int) -> bool:
    return len(values) == length and bool(((values == 0) | (values == 1)).all())


def _before_rows(starts: NDArray[Any], length: int) -> Mask | None:
    if (starts % 1 != 0).any() or (starts[1:] < starts[:-1]).any() or starts[0] < 0 or starts[-1] > length:
        return None
    is_start = np.zeros(length + 1, bool)
    is_start[starts.astype(np.int64)] = True
    return is_start[1:-1]


def _from_first(values: NDArray[Any], length: int) -> Mask | None:
    if _are_flags(values, length):
        return values[1:] != 0
    return _before_rows(values, length) if values[0] == 0 and _rises(values) else None


def _from_episode(values: NDArray[Any], length: int) -> Mask | None:
    if len(values) != length or (values.dtype.kind == "f" and (values % 1 != 0).any()):
        return None
    return values[1:] != values[:-1]


def _from_step(values: NDArray[Any], length: int) -> Mask | None:
    before, after = values[:-1], values[1:]
    if len(values) != length or not (after > before).any():
        return None
    return (after < before) | ((after == before) & (after == values.min()) & ~_repeats(values))


def _repeats(values: NDArray[Any]) -> np.bool_:
    """Whether a count ever stands still past its start, as a coarse clock does."""
    return ((values[1:] == values[:-1]) & (values[1:] != values.min())).any()


def _from_episode_ends(values: NDArray[Any], length: int) -> Mask | None:
    return _before_rows(values, length) if values[-1] == length and _rises(values) else None


def _from_episode_lengths(values: NDArray[Any], length: int) -> Mask | None:
    return _before_rows(np.cumsum(values, dtype=np.float64), length) if values.sum(dtype=np.float64) == length else None


def _rises(values: NDArray[Any]) -> bool:
    return bool((values[1:] > values[:-1]).all())


_READERS: dict[str, Callable[[NDArray[Any], int], Mask | None]] = {
    "first": _from_first,
    "episode": _from_episode,
    "step": _from_step,
    "episode_ends": _from_episode_ends,
    "episode_lengths": _from_episode_lengths,
}
