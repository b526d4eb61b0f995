"""An env's transition as a buffer's step, for `record` and for the collector. Gymnasium isn't imported here."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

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
    return nests.map_leaves(lambda value: to_array("an env's value", value).copy(), nest)


def adder(buffer: Any, transform: Transform) -> Callable[..., None]:
    """A function that gives a step its flags, under the buffer's names for them, transforms it, and adds it."""
    ends = buffer.ends

    def add(values: dict[str, Any], terminated: Any, truncated: Any, info: dict[str, Any], where: Any = None) -> None:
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
            warn_caller(
                "the env terminated, but the buffer's ends has terminated=None, so returns will bootstrap there"
            )
        buffer.add(values, where=where, **({"priority": values.pop("priority")} if "priority" in values else {}))

    return add


def copied_action(space: Any, action: Any) -> Any:
    """A `Tuple`, the one space that is a sequence, takes a list or an array too, but its fields nest in a tuple."""
    return copied(tuple(action) if isinstance(action, list | np.ndarray) and isinstance(space, Sequence) else action)


def check_extra(extra: dict[str, Any], ends: Ends, refusal: str) -> None:
    """Refuse an extra field that a transition has already. `refusal` is formatted with its name."""
    if taken := extra.keys() & {"obs", "action", "reward", "next_obs", ends.terminated, ends.truncated}:
        raise TypeError(f"{refusal.format(min(taken))}. To change it, use transform=.")


def transition(obs: Any, action: Any, reward: Any, next_obs: Any, extra: dict[str, Any]) -> dict[str, Any]:
    return {"obs": obs, "action": action, "reward": reward, "next_obs": next_obs, **extra}
