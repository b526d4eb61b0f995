"""Fields from an env's spaces. They are read by their attributes, so Gymnasium itself isn't imported."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from jitreplay.fields.casting import advise_declaring
from jitreplay.fields.specs import MAX_RAGGED_BYTES, Ends, Field, Frames, Text, complete_frames
from jitreplay.utils import nests
from jitreplay.utils.messages import describe
from jitreplay.utils.nests import Path

_ARRAYS = {"Box", "Discrete", "MultiDiscrete", "MultiBinary"}


@dataclass
class _Unstorable:
    kind: str
    declaration: str | None = None  # that would store it


def _kinds(space: Any) -> set[str]:
    return {kind.__name__ for kind in type(space).__mro__}


def is_nest(space: Any) -> bool:
    return bool(_kinds(space) & {"Dict", "Tuple"}) and hasattr(space, "spaces")


def is_array(space: Any) -> bool:
    return bool(_kinds(space) & _ARRAYS)


def is_ragged(space: Any) -> bool:
    """Whether it is a `Sequence` of arrays, or of nests of them."""
    if "Sequence" not in _kinds(space) or not hasattr(space, "feature_space"):
        return False
    return all(found for _, found in nests.leaves(map_spaces(is_array, space.feature_space)))


def map_spaces(function: Callable[[Any], Any], space: Any) -> Any:
    """A `Dict` or `Tuple` space as a nest, with `function` of each other space as a leaf."""
    if is_nest(space):
        return nests.like(space.spaces, [map_spaces(function, child) for _, child in nests.children(space.spaces)])
    return function(space)


def field_of(space: Any, narrow: bool = True) -> Field | _Unstorable:
    """With `narrow`, wider floats become float32."""
    if not is_array(space):
        return _Unstorable(type(space).__name__)
    field = Field(space.shape, space.dtype)  # scripts set a space's dtype to a type or a name, too
    is_wide = field.dtype.kind == "f" and field.dtype.itemsize > 4
    return Field(field.shape, np.float32) if narrow and is_wide else field


class _RaggedAdvice:
    """Shows as the declaration for a sequence of this space's values."""

    def __init__(self, space: Any) -> None:
        self._field: Any = field_of(space)

    def __repr__(self) -> str:
        shape = f", shape={self._field.shape}" if self._field.shape else ""
        return f"jr.Ragged({str(self._field.dtype)!r}, max_length=1024{shape})"


def _spec_of(space: Any) -> Field | Text | _Unstorable:
    if "Text" in _kinds(space):  # its limit counts characters, each of which takes up to 4 bytes
        return Text(max_length=min(4 * int(space.max_length), MAX_RAGGED_BYTES))
    if is_ragged(space):
        return _Unstorable(type(space).__name__, repr(map_spaces(_RaggedAdvice, space.feature_space)))
    return field_of(space)


def spaces_of(env: Any) -> tuple[Any, Any]:
    """The observation space and the action space, of one env if it is a vector env. A missing one is None."""
    prefix = "" if env_count(env) is None else "single_"
    return getattr(env, f"{prefix}observation_space", None), getattr(env, f"{prefix}action_space", None)


def transition_fields(obs: Any, action: Any, ends: Ends) -> dict[str, Any]:
    flags = {name: Field((), bool) for name in (ends.terminated, ends.truncated) if name is not None}
    return {"obs": obs, "action": action, "reward": Field(), "next_obs": obs} | flags


def _overlay(base: Any, given: Any, path: Path = ()) -> Any:
    if isinstance(given, Frames) and isinstance(base, Field):
        return complete_frames(given, base)
    if isinstance(given, Frames) and given.field is None and nests.is_container(base):
        raise TypeError(
            f"{nests.label(path)} holds several arrays, so name one, as in {{'obs': {{'pixels': Frames()}}}}"
        )
    if isinstance(given, Mapping) and isinstance(base, dict):
        merged = base | {key: _overlay(base.get(key), child, (*path, key)) for key, child in given.items()}
        return {key: child for key, child in merged.items() if child is not None}
    if isinstance(given, tuple) and isinstance(base, tuple) and len(given) == len(base):
        return nests.like(given, [_overlay(base[i], child, (*path, i)) for i, child in enumerate(given)])
    return given


def env_count(env: Any) -> int | None:
    """The number of envs in a vector env, or None for a single one."""
    return env.num_envs if hasattr(env, "single_observation_space") else None


def fields_of(env: Any, given: Any, ends: Ends) -> dict[str, Any]:
    """The fields of an env's transitions, with `given` laid over them. `next_obs` follows `obs` unless it is given."""
    spaces = spaces_of(env)
    if any(space is None for space in spaces):
        raise TypeError(f"from_env needs a Gymnasium env or vector env, or a PettingZoo env, not {describe(env)}")
    obs, action = (map_spaces(_spec_of, space) for space in spaces)
    return with_overrides(transition_fields(obs, action, ends), given)


def with_overrides(fields: dict[str, Any], given: Any) -> dict[str, Any]:
    given = {} if given is None else given
    if not isinstance(given, Mapping):
        raise TypeError(f"fields must be a dict, not {describe(given)}")
    if given.get("obs") is not None:
        fields["next_obs"] = _overlay(fields["obs"], given["obs"], ("obs",))
    fields = _overlay(fields, given)
    for path, leaf in nests.leaves(fields):
        if isinstance(leaf, _Unstorable) and leaf.declaration is not None:
            raise TypeError(
                f"{nests.label(path)} is a {leaf.kind} space, which has no fixed shape and no limit to its length."
                + advise_declaring(path, leaf.declaration)
            )
        if isinstance(leaf, _Unstorable):
            raise TypeError(
                f"{nests.label(path)} is a {leaf.kind} space, which has no fixed shape. Only Box, Discrete, "
                "MultiDiscrete, MultiBinary, Text, Dict and Tuple spaces can be stored. Override it in fields=, or "
                "drop it there with None."
            )
    return fields
