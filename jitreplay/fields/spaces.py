"""Fields from an env's spaces. They are read by their attributes, so Gymnasium itself isn't imported."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from jitreplay.fields.specs import Ends, Field, Frames, complete_frames
from jitreplay.utils import nests
from jitreplay.utils.messages import describe
from jitreplay.utils.nests import Path

_ARRAYS = {"Box", "Discrete", "MultiDiscrete", "MultiBinary"}


@dataclass
class _Unstorable:
    kind: str


def _kinds(space: Any) -> set[str]:
    return {kind.__name__ for kind in type(space).__mro__}


def map_spaces(function: Callable[[Any], Any], space: Any) -> Any:
    """A `Dict` or `Tuple` space as a nest, with `function` of each other space as a leaf."""
    if _kinds(space) & {"Dict", "Tuple"} and hasattr(space, "spaces"):
        return nests.like(space.spaces, [map_spaces(function, child) for _, child in nests.children(space.spaces)])
    return function(space)


def field_of(space: Any, narrow: bool = True) -> Field | _Unstorable:
    """With `narrow`, wider floats become float32."""
    if not _kinds(space) & _ARRAYS:
        return _Unstorable(type(space).__name__)
    field = Field(space.shape, space.dtype)  # scripts set a space's dtype to a type or a name, too
    is_wide = field.dtype.kind == "f" and field.dtype.itemsize > 4
    return Field(field.shape, np.float32) if narrow and is_wide else field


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
    prefix = "" if env_count(env) is None else "single_"
    if not all(hasattr(env, f"{prefix}{name}_space") for name in ("observation", "action")):
        raise TypeError(f"from_env needs a Gymnasium env or vector env, not {describe(env)}")
    given = {} if given is None else given
    if not isinstance(given, Mapping):
        raise TypeError(f"fields must be a dict, not {describe(given)}")
    obs = map_spaces(field_of, getattr(env, f"{prefix}observation_space"))
    fields = transition_fields(obs, map_spaces(field_of, getattr(env, f"{prefix}action_space")), ends)
    if given.get("obs") is not None:
        fields["next_obs"] = _overlay(obs, given["obs"], ("obs",))
    fields = _overlay(fields, given)
    for path, leaf in nests.leaves(fields):
        if isinstance(leaf, _Unstorable):
            raise TypeError(
                f"{nests.label(path)} is a {leaf.kind} space, which has no fixed shape. Only Box, Discrete, "
                "MultiDiscrete, MultiBinary, Dict and Tuple spaces can be stored. Override it in fields=, or drop it "
                "there with None."
            )
    return fields
