"""Fields from an env's spaces. They are read by their attributes, so Gymnasium itself isn't imported."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from jitreplay import nests
from jitreplay.checks import show
from jitreplay.fields import Ends, Field, Frames
from jitreplay.nests import Path

_ARRAYS = {"Box", "Discrete", "MultiDiscrete", "MultiBinary"}


def _field_of(space: Any, path: Path) -> Any:
    kinds = {kind.__name__ for kind in type(space).__mro__}
    if kinds & _ARRAYS:
        return Field(space.shape, np.float32 if space.dtype.kind == "f" and space.dtype.itemsize > 4 else space.dtype)
    if kinds & {"Dict", "Tuple"} and hasattr(space, "spaces"):
        return nests.like(space.spaces, [_field_of(child, (*path, key)) for key, child in nests.children(space.spaces)])
    raise TypeError(
        f"{nests.label(path)} is a {type(space).__name__} space, which has no fixed shape. "
        "Only Box, Discrete, MultiDiscrete, MultiBinary, Dict and Tuple spaces can be stored."
    )


def _overlay(base: Any, given: Any) -> Any:
    if isinstance(given, Frames) and isinstance(base, Field):
        shape, dtype = base.shape if given.shape is None else given.shape, given.dtype or base.dtype
        return replace(given, shape=shape, dtype=dtype)
    if isinstance(given, Mapping) and isinstance(base, dict):
        return base | {key: _overlay(base.get(key), child) for key, child in given.items()}
    if isinstance(given, tuple) and isinstance(base, tuple) and len(given) == len(base):
        return nests.like(given, [_overlay(*pair) for pair in zip(base, given, strict=True)])
    return given


def env_count(env: Any) -> int | None:
    """The number of envs in a vector env, or None for a single one."""
    return env.num_envs if hasattr(env, "single_observation_space") else None


def fields_of(env: Any, given: Any, ends: Ends) -> dict[str, Any]:
    """The fields of an env's transitions, with `given` laid over them. `next_obs` follows `obs` unless it is given."""
    prefix = "" if env_count(env) is None else "single_"
    if not all(hasattr(env, f"{prefix}{name}_space") for name in ("observation", "action")):
        raise TypeError(f"from_env needs a Gymnasium env or vector env, not {show(env)}")
    if not isinstance(given := {} if given is None else given, Mapping):
        raise TypeError(f"fields must be a dict, not {show(given)}")
    spaces = {"obs": getattr(env, f"{prefix}observation_space"), "action": getattr(env, f"{prefix}action_space")}
    fields = {name: _field_of(space, (name,)) for name, space in spaces.items()}
    fields = _overlay(fields | {"reward": Field()}, {name: given[name] for name in given.keys() & spaces})
    fields["next_obs"] = fields["obs"]
    fields |= {name: Field((), bool) for name in (ends.terminated, ends.truncated) if name is not None}
    return _overlay(fields, given)
