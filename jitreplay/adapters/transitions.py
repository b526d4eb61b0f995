"""An env's transition as a buffer's step, for `record` and for the collector. Gymnasium isn't imported here."""

import contextlib
import copy
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from jitreplay.fields.ragged import RaggedArray
from jitreplay.fields.spaces import env_count, is_array, is_nest, is_ragged, map_spaces, spaces_of
from jitreplay.fields.specs import Ends
from jitreplay.utils import nests
from jitreplay.utils.arrays import to_array
from jitreplay.utils.messages import describe, warn_caller

Transform = Callable[[Any], Any] | None


class Step(dict[str, Any]):
    """The fields of one step, as `transform` gets them."""

    __slots__ = ("info",)  # so that `step.reward = 1` raises, and isn't lost
    info: dict[str, Any]


def copied(nest: Any) -> Any:
    """Envs may write their next observation over the last, and users may edit what they are handed."""
    return nests.map_leaves(_copied_leaf, nest)


class _PerEnv(list[Any]):
    """Each env's value of a space that has no fixed shape. It stays a list, even if they happen to be alike."""


def _copied_leaf(value: Any) -> Any:
    if type(value) is np.ndarray and not value.dtype.hasobject:
        return value.copy()
    if isinstance(value, str):
        return value
    if isinstance(value, RaggedArray):
        return copy.deepcopy(value)
    if isinstance(value, _PerEnv):
        return _PerEnv(map(copied, value))
    if not isinstance(value, list):
        return to_array("an env's value", value).copy()
    with contextlib.suppress(ValueError):  # its items differ in length
        if (array := to_array("an env's value", value)).dtype.kind != "U":  # which would drop a last NUL
            return array.copy()
    return copy.deepcopy(value)


def copiers(env: Any) -> tuple[Callable[[Any], Any], Callable[[Any], Any]]:
    """What copies an env's observations, and its actions, into the form in which a buffer takes them."""
    (obs, action), is_batched = spaces_of(env), env_count(env) is not None
    return (
        copied if is_dense(obs) else partial(as_stored, obs, is_batched=is_batched),
        partial(copied_action, getattr(env, "action_space", None))
        if is_dense(action)
        else partial(as_stored, action, is_batched=is_batched),
    )


def is_dense(space: Any) -> bool:
    return space is None or all(found for _, found in nests.leaves(map_spaces(is_array, space)))


def as_stored(space: Any, value: Any, *, is_batched: bool = False) -> Any:
    """A copy of a value of one env's space, or of a vector env's batch of them.

    A `Sequence` becomes an array for each leaf of its items, and a batch of values with no fixed shape becomes a list.
    """
    if is_nest(space):
        if isinstance(space.spaces, tuple) and isinstance(value, list):
            value = tuple(value)
        if not nests.is_container(value):
            return copied(value)
        parts = dict(nests.children(space.spaces))
        return nests.like(
            value, [as_stored(parts.get(key), child, is_batched=is_batched) for key, child in nests.children(value)]
        )
    if isinstance(value, np.ndarray) and value.dtype == object and value.ndim:
        value = list(value)
    if is_dense(space) or not isinstance(value, tuple | list):
        return copied(value)
    if is_batched:
        items = [as_stored(space, item) for item in value]
        return (
            _by_leaf(space.feature_space, items, lambda _, each: _PerEnv(each)) if is_ragged(space) else _PerEnv(items)
        )
    if is_ragged(space) and not getattr(space, "stack", False):
        return _by_leaf(space.feature_space, value, _stacked)
    return copied(value)


def _by_leaf(space: Any, items: Sequence[Any], join: Callable[[Any, list[Any]], Any]) -> Any:
    """Values of a space as one nest, with `join` of each leaf's space and its values."""
    if not is_nest(space):
        return join(space, list(items))
    parts = nests.children(space.spaces)
    return nests.like(space.spaces, [_by_leaf(part, [item[key] for item in items], join) for key, part in parts])


def _stacked(space: Any, items: list[Any]) -> Any:
    return to_array("an env's sequence", items) if items else np.zeros((0, *space.shape), space.dtype)


def adder(buffer: Any, transform: Transform) -> Callable[..., None]:
    """A function that gives a step its flags, under the buffer's names for them, transforms it, and adds it.

    It is no closure, since a deep copy of a recording env would then go on adding to the original's buffer.
    """
    return partial(_add, buffer, buffer.ends, transform)


def _add(
    buffer: Any,
    ends: Ends,
    transform: Transform,
    values: dict[str, Any],
    terminated: Any,
    truncated: Any,
    info: dict[str, Any],
    where: Any = None,
) -> None:
    for name, flag in ((ends.terminated, terminated), (ends.truncated, truncated)):
        if name is not None:
            values[name] = flag
    if transform is not None:
        step = Step(copied(values))
        step.info = info
        result = transform(step)
        if result is not None and not isinstance(result, Mapping):
            raise TypeError(f"transform must return the step's dict, not {describe(result)}")
        values = dict(step if result is None else result)
    if ends.terminated is None and "discount" not in values and to_array("terminated", terminated).any():
        warn_caller("the env terminated, but the buffer's ends has terminated=None, so returns will bootstrap there")
    buffer.add(values, where=where, **({"priority": values.pop("priority")} if "priority" in values else {}))


def copied_action(space: Any, action: Any) -> Any:
    """A `Tuple`, the one space that is a sequence, takes a list or an array too, but its fields nest in a tuple."""
    return copied(tuple(action) if isinstance(action, list | np.ndarray) and isinstance(space, Sequence) else action)


def check_extra(extra: dict[str, Any], ends: Ends, refusal: str) -> None:
    """Refuse an extra field that a transition has already. `refusal` is formatted with its name."""
    if taken := extra.keys() & {"obs", "action", "reward", "next_obs", ends.terminated, ends.truncated}:
        raise TypeError(f"{refusal.format(min(taken))}. To change it, use transform=.")


def transition(obs: Any, action: Any, reward: Any, next_obs: Any, extra: dict[str, Any]) -> dict[str, Any]:
    return {"obs": obs, "action": action, "reward": reward, "next_obs": next_obs, **extra}
