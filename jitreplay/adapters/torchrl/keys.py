"""Between a TensorDict's keys and a buffer's fields. Each side follows from the other, so no table is kept."""

import functools
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from jitreplay.fields.declaring import RESERVED_NAMES
from jitreplay.fields.specs import Ragged, Text
from jitreplay.utils import nests
from jitreplay.utils.arrays import to_array
from jitreplay.utils.messages import describe

Key = tuple[str, ...]
Columns = dict[Key, Any]

REWARD, MASK, TRAJECTORY = ("next", "reward"), ("collector", "mask"), ("collector", "traj_ids")
LABELS = ("index",), ("priority_weight",)  # a sample's own, which aren't stored
STEPS = "steps_to_next_obs"
FLAGS = ("done", "terminated", "truncated")

# The fields that the adapter or a view makes. `next_ring_time - ring_time` is the number of steps in a return.
_OWN = frozenset("terminated truncated ring_time next_ring_time discount mask step_ids is_first".split())


def as_key(key: Any) -> Key:
    parts = (key,) if isinstance(key, str) else key
    if not (isinstance(parts, tuple) and parts and all(isinstance(part, str) for part in parts)):
        raise TypeError(f"a key is a string or a tuple of strings, not {describe(key)}")
    return parts


def _as_written(key: Key) -> Key | str:
    return key if len(key) > 1 else key[0]


def label(key: Key) -> str:
    return f"key {_as_written(key)!r}"


def path_of(key: Key) -> Key:
    """`("next", "x")` is the field `next_x`. A name that would mean something else to the buffer gets `root_`."""
    if key[:2] == REWARD:
        return key[1:]
    prefix, (name, *rest) = ("next_", key[1:]) if key[0] == "next" and key[1:] else ("", key)
    taken = not prefix and (name in _OWN or name in RESERVED_NAMES or name == "reward")
    if taken or name.startswith(("_", "next_", "root_", "ring_")):
        name = f"root_{name}"
    return (prefix + name, *rest)


@functools.cache
def key_of(name: str) -> tuple[bool, str | None]:
    """Whether a field belongs under "next", and its key there, or None if it is not the user's."""
    if name in _OWN:
        return False, None
    return name == "reward" or name.startswith("next_"), name.removeprefix("next_").removeprefix("root_")


def keys_of(fields: Mapping[str, Any]) -> list[Key]:
    keys = []
    for (field, *rest), _ in nests.leaves(fields):
        is_next, name = key_of(str(field))
        if name is not None:
            key = (name, *map(str, rest))
            keys.append(("next", *key) if is_next else key)
    return keys


def carried(keys: Collection[Key]) -> list[Key]:
    """The keys that a step takes over from the "next" of the one before it."""
    return sorted(key for key in keys if ("next", *key) in keys and key[-1] not in (*FLAGS, "reward"))


def require_same(given: Collection[Key], stored: Collection[Key]) -> None:
    extra = [_as_written(key) for key in given if key not in stored]
    missing = [_as_written(key) for key in stored if key not in given]
    if found := [f"{verb} {keys}" for verb, keys in (("has the new keys", extra), ("lacks", missing)) if keys]:
        raise ValueError(
            f"every step needs the keys of the first, but the data {' and '.join(found)}. Drop keys with "
            "data.exclude(). A rollout and a collector write different ones, so prefill with the same collector."
        )


def nest_of(values: Iterable[tuple[Key, Any]]) -> dict[str, Any]:
    nest: dict[str, Any] = {}
    for key, value in values:
        *parents, name = path_of(key)
        node = nest
        for parent in parents:
            node = node.setdefault(parent, {})
        node[name] = value
    return nest


def declared(fields: Any) -> dict[Key, Any]:
    """A user's `fields`, which may nest or have tuples for keys."""
    if not isinstance(fields, Mapping):
        raise TypeError(f"fields must be a dict, not {describe(fields)}. For example: fields={{'pixels': Frames(4)}}")
    specs = {tuple(part for key in path for part in as_key(key)): spec for path, spec in nests.leaves(fields)}
    for key, spec in specs.items():
        if isinstance(spec, Ragged | Text):
            raise TypeError(
                f"this buffer stores tensors of one shape, so {label(key)} can't be {spec}. "
                "Use a jitreplay.ReplayBuffer, and its batches' to_tensordict()."
            )
    return specs


def check_tensordict(data: Any) -> Any:
    from tensordict import TensorDictBase

    if not isinstance(data, TensorDictBase):
        raise TypeError(f"this buffer takes a TensorDict, not {describe(data)}")
    return data


def read(data: Any, prefix: Key = ()) -> tuple[Columns, dict[Key, int]]:
    """A TensorDict's tensors as arrays, and the number of batch axes of each TensorDict in it."""
    from tensordict import TensorDictBase

    columns: Columns = {}
    axes: dict[Key, int] = {}
    for name, value in data.items():
        key = (*prefix, name)
        if isinstance(value, TensorDictBase) and not hasattr(value, "from_nontensordata"):
            inner, inner_axes = read(value, key)
            columns |= inner
            axes |= {key: value.ndim, **inner_axes}
        elif hasattr(value, "untyped_storage") and not hasattr(value, "batch_size"):
            columns[key] = to_array(label(key), value)
        else:
            raise TypeError(
                f"{label(key)} holds a {type(value).__name__}, but only tensors are stored. Pass data.exclude({key!r})."
            )
    return columns, axes
