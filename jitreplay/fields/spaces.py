"""Fields from an env's spaces. They are read by their attributes, so Gymnasium itself isn't imported."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jitreplay.fields.specs import Ends, Field, Frames
from jitreplay.utils import nests
from jitreplay.utils.messages import describe
from jitreplay.utils.nests import Path

_ARRAYS = {"Box", "Discrete", "MultiDiscrete", "MultiBinary"}


@dataclass
class _Unstorable:
    kind: str


def _nest_of(space: Any) -> Any:
    """A space as a nest, whose leaves are fields or spaces that can't be stored."""
    kinds = {kind.__name__ for kind in type(space).__mro__}
    if kinds & _ARRAYS:
        return Field(space.shape, np.float32 if space.dtype.kind == "f" and space.dtype.itemsize > 4 else space.dtype)
    if kinds & {"Dict", "Tuple"} and hasattr(space, "spaces"):
        return nests.like(space.spaces, [_nest_of(child) for _, child in nests.children(space.spaces)])
    return _Unstorable(type(space).__name__)


def _overlay(base: Any, given: Any, path: Path = ()) -> Any:
    if isinstance(given, Frames) and isinstance(base, Field):
        return replace(given, shape=given.shape or base.shape, dtype=given.dtype or base.dtype)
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
    if not isinstance(given := {} if given is None else given, Mapping):
        raise TypeError(f"fields must be a dict, not {describe(given)}")
    spaces = {"obs": getattr(env, f"{prefix}observation_space"), "action": getattr(env, f"{prefix}action_space")}
    fields = {name: _nest_of(space) for name, space in spaces.items()}
    obs = fields["obs"] if given.get("obs") is None else _overlay(fields["obs"], given["obs"], ("obs",))
    fields |= {"reward": Field(), "next_obs": obs}
    fields |= {name: Field((), bool) for name in (ends.terminated, ends.truncated) if name is not None}
    fields = _overlay(fields, given)
    for path, leaf in nests.leaves(fields):
        if isinstance(leaf, _Unstorable):
            raise TypeError(
                f"{nests.label(path)} is a {leaf.kind} space, which has no fixed shape. Only Box, Discrete, "
                "MultiDiscrete, MultiBinary, Dict and Tuple spaces can be stored. Override it in fields=, or drop it "
                "there with None."
            )
    return fields
