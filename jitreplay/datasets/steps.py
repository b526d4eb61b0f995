"""Steps in bulk, as every format hands them to a buffer: nests of arrays with a leading time axis."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jitreplay.utils import nests
from jitreplay.utils.arrays import Mask, to_array
from jitreplay.utils.comparing import differ
from jitreplay.utils.messages import describe

CHUNK_BYTES = 2**21


class Chunk(NamedTuple):
    """One or more steps under the standard names, and those after which an episode ends, whatever its flags say."""

    columns: dict[str, Any]
    cuts: Mask


class StepSource:
    """A dataset that can be read from its start any number of times."""

    lacks_final_obs = False  # if so, a terminated step's `next_obs` is only a filler

    def chunks(self) -> Iterator[Chunk]:
        raise NotImplementedError

    def warnings(self) -> list[str]:
        """What the user should be warned of, once it has been read through."""
        return []


def rows(nest: Any, index: Any) -> Any:
    return nests.map_leaves(lambda array: array[index], nest)


def length_of(nest: Any) -> int:
    return len(next(nests.leaves(nest))[1])


def prune(nest: Any, fields: Any) -> Any:
    """A nest without the entries that are None in `fields`."""
    if isinstance(nest, tuple) and isinstance(fields, tuple) and len(nest) == len(fields):
        return nests.like(nest, list(map(prune, nest, fields)))
    if not isinstance(nest, Mapping) or not isinstance(fields, Mapping):
        return nest
    return {key: prune(child, fields.get(key)) for key, child in nest.items() if fields.get(key, ...) is not None}


def as_flags(name: str, array: NDArray[Any], first: int = 0) -> Mask:
    """Zeros and ones of any dtype, shaped (N,) or (N, 1), as a new mask. `first` is the number of their first row."""
    if array.shape[1:] not in ((), (1,)) or array.dtype.kind not in "biuf":
        raise ValueError(f"{name} must hold one 0 or 1 a step, but each step is {array.dtype}{list(array.shape[1:])}")
    array = array.ravel()
    bad = np.flatnonzero((array != 0) & (array != 1))
    if len(bad):
        raise ValueError(f"{name} must hold only 0 and 1, but row {first + bad[0]:,} is {describe(array[bad[0]])}")
    return array != 0


def as_rewards(nest: Any) -> Any:
    return nests.map_leaves(lambda array: array[:, 0] if array.shape[1:] == (1,) else array, nest)


def jumps(obs: Any, next_obs: Any) -> Mask:
    """For each step but the last, whether its `next_obs` differs from the following step's `obs`."""
    following = dict(nests.leaves(obs))
    return np.logical_or.reduce([_differ(array[:-1], following[path][1:]) for path, array in nests.leaves(next_obs)])


def _differ(a: NDArray[Any], b: NDArray[Any]) -> Mask:
    return np.fromiter(map(_cells_differ, a, b), bool) if a.dtype == object else differ(a, b)


def _cells_differ(a: Any, b: Any) -> bool:
    if isinstance(a, list | tuple) and a and isinstance(a[0], list | tuple | np.ndarray):  # which may be uneven
        return not hasattr(b, "__len__") or len(a) != len(b) or any(map(_cells_differ, a, b))
    a, b = to_array("an observation", a), to_array("an observation", b)
    return a.size != b.size or bool(a.size and differ(a.reshape(1, -1), b.reshape(1, -1))[0])


def shapes(nest: Any) -> dict[nests.Path, tuple[int, ...]]:
    """The shape of one step of each array."""
    return {path: tuple(array.shape[1:]) for path, array in nests.leaves(nest)}
