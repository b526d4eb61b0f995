"""Checks of plain arguments, each of which returns the value in its normal form."""

import math
import numbers
import sys
from typing import Any

import numpy as np

from jitreplay.utils.arrays import to_array
from jitreplay.utils.messages import describe


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool | np.timedelta64)


def check_int(name: str, value: Any, lowest: int = 1, highest: int = 2**31 - 1) -> int:
    """A whole number in a range. `1e6` is one; `True` and 2.5 are not."""
    if not _is_number(value):
        raise TypeError(f"{name} must be a whole number, not {describe(value)}")
    if not lowest <= value <= highest or value != int(value):
        raise ValueError(f"{name} must be a whole number from {lowest:,} to {highest:,}, not {describe(value)}")
    return int(value)


def batch_shape(n: Any) -> tuple[int, ...]:
    if type(n) is int and 0 < n < 2**31:
        return (n,)
    sizes = n if isinstance(n, tuple | list) else (n,)
    if len(sizes) not in (1, 2):
        raise ValueError(f"sample() takes a batch size n, or (k, n) for k batches, not {describe(n)}")
    return tuple(check_int("a batch size", size) for size in sizes)


def check_float(name: str, value: Any, lowest: float = 0.0, highest: float = math.inf) -> float:
    """A finite number in a range. An array or tensor with no axes is one."""
    if getattr(value, "ndim", None) == 0:
        value = to_array(name, value)[()]
        value = value.item() if value.dtype.kind in "iuf" else value
    if not _is_number(value):
        raise TypeError(f"{name} must be a number, not {describe(value)}")
    if not max(lowest, -sys.float_info.max) <= value <= min(highest, sys.float_info.max):
        limits = f"at least {lowest:g}" if highest == math.inf else f"from {lowest:g} to {highest:g}"
        raise ValueError(f"{name} must be finite and {limits}, not {describe(value)}")
    return float(value)


def check_bool(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, not {describe(value)}")
    return bool(value)


def check_choice(name: str, value: Any, *options: str) -> str:
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}, not {describe(value)}")
    return value


def device_name(device: Any) -> str:
    """A device in torch's words, without importing torch. Whether there is one is for torch to say."""
    if device is None:
        return "cpu"
    if isinstance(device, numbers.Integral) and _is_number(device):
        return f"cuda:{check_int('a device number', device, 0, 127)}"
    if not (isinstance(device, str) and len(device) <= 80) and type(device).__name__ != "device":
        raise TypeError(f"device must be a name such as 'cpu' or 'cuda:0', or a torch.device, not {describe(device)}")
    return str(device)


def check_instance(name: str, value: object, kind: type, example: str) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be an instance such as {example}, not {describe(value)}")


def check_function(name: str, value: object) -> None:
    if not callable(value):
        raise TypeError(f"{name} must be a function, not {describe(value)}")


def set_frozen(config: object, **values: object) -> None:
    """Store the normal forms of a frozen dataclass's arguments."""
    vars(config).update(values)


def first_rng_state(seed: Any) -> int:
    """The first state of a random stream, as an int64. With no seed it comes from the operating system."""
    if seed is not None:
        seed = check_int("seed", seed, 0, 2**128)
    return int(np.random.SeedSequence(seed).generate_state(1, np.uint64).view(np.int64)[0])


def check_names(name: str, value: Any) -> tuple[str, ...]:
    """One field's name, or a list of them."""
    value = (value,) if isinstance(value, str) else value
    if not isinstance(value, tuple | list) or not all(isinstance(item, str) for item in value):
        raise TypeError(f"{name} must be a list of field names, not {describe(value)}")
    return tuple(value)
