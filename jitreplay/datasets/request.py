"""What the caller says about a dataset's keys."""

import math
from collections.abc import Mapping
from typing import Any

from jitreplay.datasets import spellings
from jitreplay.datasets.tree import is_under
from jitreplay.fields.specs import Ends
from jitreplay.utils import checks
from jitreplay.utils.messages import describe

NO_LIMIT = 2**62


class Request:
    """The arguments of `from_arrays` that concern its keys and episodes, checked."""

    def __init__(
        self, names: Any, extras: Any, ignore: Any, max_episode_steps: Any, ends: Ends, fields: Mapping[str, Any]
    ) -> None:
        self.ends, self.fields = ends, fields
        self.limit_is_known = max_episode_steps is not None
        if max_episode_steps is None or (isinstance(max_episode_steps, float) and max_episode_steps == math.inf):
            self.limit = NO_LIMIT
        else:
            self.limit = checks.check_int("max_episode_steps", max_episode_steps, 1, NO_LIMIT)
        self.names = _check_names({} if names is None else names)
        self.extras = extra_keys(extras)
        self.ignore = [key.removesuffix("/*") for key in checks.check_names("ignore", ignore)]
        for key in [*self.names.values(), *self.extras]:
            if key is not None and is_under(key, self.ignore):
                raise ValueError(f"key {key!r} is asked for in names= or extras=, so ignore= can't list it")

    def leaves_out(self, name: str) -> bool:
        return self.fields.get(name, ...) is None


def _check_names(names: Any) -> dict[str, str | None]:
    if not isinstance(names, Mapping) or not all(key is None or isinstance(key, str) for key in names.values()):
        raise TypeError(f"names must map fields to keys, as in {{'obs': 'pixels'}}, not {describe(names)}")
    for role in names:
        checks.check_choice("each field in names", role, *spellings.ROLES)
    if names.get("terminated") and names.get("not_terminated"):
        raise ValueError("names has both 'terminated' and 'not_terminated': give only one of them")
    return dict(names)


def extra_keys(extras: Any) -> list[str]:
    """The keys in an `extras` argument. `infos/*` is the whole of `infos`."""
    found = [key.removesuffix("/*") for key in checks.check_names("extras", extras)]
    for key in found:
        if (name := key.split("/")[0]) in spellings.STEP_ROLES:
            raise ValueError(f"extras names {key!r}, but {name!r} is kept for one of the standard fields")
    return found
