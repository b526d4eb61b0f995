"""The library's spaces as fields, and its steps as values for them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitreplay.fields import casting
from jitreplay.fields.spaces import field_of, map_spaces, transition_fields
from jitreplay.fields.specs import Ends, Field, Frames, complete_frames, plain_field
from jitreplay.utils import nests
from jitreplay.utils.arrays import Mask, to_array
from jitreplay.utils.messages import describe

StepValues = dict[str, Any]

_TIMEOUT = "TimeLimit.truncated"
_LISTS = (list, tuple, np.ndarray)
_DICTS = (dict, Mapping)  # the first is the quicker to check


def fields_of(observation_space: Any, action_space: Any, given: Any, shared: bool) -> dict[str, Any]:
    """The usual fields of a transition, with the library's dtypes: it narrows float64 actions, but not observations.

    With `shared`, a `next_obs` that is the following `obs` is kept once.
    """
    given = {} if given is None else given
    if not isinstance(given, Mapping) or given.keys() - {"obs"}:
        raise ValueError(
            f"fields can only say which observations are frames, as in {{'obs': Frames(4)}}: {describe(given)}"
        )
    obs = map_spaces(lambda space: field_of(space, narrow=False), observation_space)
    obs = _with_frames(obs, given.get("obs"), ("obs",))
    action = field_of(action_space, narrow=np.dtype(action_space.dtype) == np.float64)
    return transition_fields(nests.map_leaves(_one_frame, obs) if shared else obs, action, Ends())


def _one_frame(spec: Any) -> Any:
    is_array = isinstance(spec, Field) and spec.shape and spec.nbytes
    return complete_frames(Frames(1), spec) if is_array else spec


def _with_frames(nest: Any, given: Any, path: nests.Path) -> Any:
    if given is None:
        return nest
    if isinstance(nest, dict):
        if not isinstance(given, Mapping) or given.keys() - nest.keys():
            raise ValueError(f"{nests.label(path)} needs a dict with some of {list(nest)}, not {describe(given)}")
        return {key: _with_frames(child, given.get(key), (*path, key)) for key, child in nest.items()}
    if not isinstance(given, Frames):
        raise TypeError(f"{nests.label(path)} follows its space, so it can only be Frames(...), not {describe(given)}")
    if given.shape not in (None, nest.shape) or (given.dtype or nest.dtype) != nest.dtype:
        raise ValueError(f"{nests.label(path)} is {nest.dtype}{list(nest.shape)}, so it can't be {given}")
    return complete_frames(given, nest)


def cast_step(fields: dict[str, Any], step: StepValues, envs: int) -> StepValues:
    """A step as checked arrays of its fields' shapes. Axes of length 1 may be missing or extra, and actions flat."""
    arrays, step = [], {name: step[name] for name in fields}
    for (path, value), (_, spec) in zip(casting.match(fields, step), nests.leaves(fields), strict=True):
        arrays.append(_cast(path, plain_field(spec), value, envs))
    return nests.fill(fields, iter(arrays))


def _cast(path: nests.Path, field: Field, value: Any, envs: int) -> NDArray[Any]:
    array, shape = to_array(nests.label(path), value), (envs, *field.shape)
    if array.shape != shape:
        allowed = [shape, (envs, int(np.prod(field.shape)))] if path == ("action",) else [shape]
        if array.squeeze().shape in [tuple(size for size in each if size != 1) for each in allowed]:
            array = array.reshape(shape)
    return casting.cast(path, field, array, (envs,))


class Images:
    """Lays out contiguously the images that `VecTransposeImage` hands over as views, with the channels last in memory.

    That copy is most of an add. An `obs` is usually the previous `next_obs`, so each image's latest copy is kept.
    """

    def __init__(self) -> None:
        self._latest: dict[Any, tuple[Any, NDArray[Any]]] = {}

    def contiguous(self, value: Any, key: Any = None) -> Any:
        if isinstance(value, dict) and key is None:
            return {name: self.contiguous(child, name) for name, child in value.items()}
        if type(value) is not np.ndarray or value.ndim != 4 or value.flags.c_contiguous:
            return value
        content = value.shape, value.dtype, value.transpose(0, 2, 3, 1).tobytes()
        if key not in self._latest or self._latest[key][0] != content:
            self._latest[key] = content, value.copy()
        return self._latest[key][1]


def any_timeout(infos: Any) -> bool:
    if isinstance(infos, _LISTS):
        for info in infos:
            if isinstance(info, _DICTS) and info.get(_TIMEOUT):
                return True
    return False


def flags_of(done: Any, infos: Any, envs: int, timeouts: bool) -> tuple[Mask, Mask]:
    """`terminated` and `truncated`. `infos` tells of a timeout, which counts whether or not `done` is set."""
    if not (type(done) is np.ndarray and done.dtype == bool and done.shape == (envs,)):
        done = _cast(("done",), Field((), bool), done, envs)
    truncated = np.zeros(envs, bool)
    if timeouts:
        if not isinstance(infos, _LISTS) or len(infos) != envs:
            raise ValueError(f"infos must be a list with a dict for each of {envs} envs, not {describe(infos)}")
        for env, info in enumerate(infos):
            if isinstance(info, _DICTS):
                truncated[env] = info.get(_TIMEOUT, False)
            elif done[env]:
                raise TypeError(f"infos must hold a dict for each env, not {describe(info)}")
    return done & ~truncated, truncated
