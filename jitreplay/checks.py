"""Checks of plain arguments, each of which returns the value in its normal form."""

import math
import numbers
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray


class CheckpointError(ValueError):
    """A checkpoint, a state dict or a mapped folder is damaged, or is of a format that this version can't read."""


def show(value: object) -> str:
    """A short form of a value, for an error message."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, int) and value.bit_length() > 256:
        return f"an integer of {value.bit_length()} bits"
    text = repr(value)
    return text if len(text) <= 80 else text[:77] + "..."


def some(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def whole(name: str, value: Any, lowest: int = 1, highest: int = 2**31 - 1) -> int:
    """A whole number in a range. `1e6` is one; `True` and 2.5 are not."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a whole number, not {show(value)}")
    if not lowest <= value <= highest or value != int(value):  # type: ignore[operator, call-overload]
        raise ValueError(f"{name} must be a whole number from {lowest:,} to {highest:,}, not {show(value)}")
    return int(value)  # type: ignore[call-overload]


def batch_shape(n: Any) -> tuple[int, ...]:
    sizes = n if isinstance(n, tuple | list) else (n,)
    if len(sizes) not in (1, 2):
        raise ValueError(f"sample() takes a batch size n, or (k, n) for k batches, not {show(n)}")
    return tuple(whole("a batch size", size) for size in sizes)


def real(name: str, value: Any, lowest: float = 0.0, highest: float = math.inf) -> float:
    """A finite number in a range. An array or tensor with no axes is one."""
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {show(value)}")
    if not max(lowest, -sys.float_info.max) <= value <= min(highest, sys.float_info.max):  # type: ignore[operator]
        limits = f"at least {lowest:g}" if highest == math.inf else f"from {lowest:g} to {highest:g}"
        raise ValueError(f"{name} must be finite and {limits}, not {show(value)}")
    return float(value)


def exponent(beta: Any) -> float:
    """The `beta` of a sample, which a slip for `sample((k, n))` would otherwise pass for."""
    if type(beta) is int and beta > 1:
        raise ValueError(f"beta={beta} is no exponent for weights. For k batches of n, call sample((k, n)).")
    return real("beta", beta)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, not {show(value)}")
    return bool(value)


def choice(name: str, value: Any, *options: str) -> str:
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}, not {show(value)}")
    return value


def require(name: str, value: object, kind: type, example: str) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be an instance such as {example}, not {show(value)}")


def settle(config: object, **values: object) -> None:
    """Store the normal forms of a frozen dataclass's arguments."""
    vars(config).update(values)


def seed_word(seed: Any) -> int:
    """The first state of a random stream, as an int64. With no seed it comes from the operating system."""
    if seed is not None:
        seed = whole("seed", seed, 0, 2**128)
    return int(np.random.SeedSequence(seed).generate_state(1, np.uint64).view(np.int64)[0])


def to_array(name: str, value: Any) -> NDArray[Any]:
    """A number, list, array or tensor on any device as a numpy array, which may share its memory."""
    if type(value) is np.ndarray:
        array = value
    else:
        try:
            array = np.asarray(_unwrap(value))
        except (ValueError, TypeError, RuntimeError) as error:
            raise ValueError(f"{name} must be a number or a regular array, but got {show(value)}: {error}") from None
    if array.dtype.kind == "O" and array.size and all(type(item) in (int, float) for item in array.flat):
        try:
            return array.astype(np.float64) if _beyond_int64(array) else np.array(array.tolist())
        except OverflowError:
            raise ValueError(f"{name} can't hold {show(max(array.flat, key=abs))}") from None
    if array.dtype.hasobject:
        raise TypeError(f"{name} must hold numbers, not objects such as {show(next(iter(array.flat), value))}")
    return array


def _beyond_int64(array: NDArray[Any]) -> bool:
    return any(type(item) is int and not -(2**63) <= item < 2**64 for item in array.flat)


def _unwrap(value: Any) -> Any:
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        if value.is_floating_point() and value.dtype not in (torch.float32, torch.float64, torch.float16):
            value = value.float()  # exact for bfloat16 and the 8-bit floats, which numpy lacks
        return value.numpy(force=True)
    if isinstance(value, list | tuple) and value and not isinstance(value[0], int | float | np.generic):
        return [_unwrap(item) for item in value]
    masked = sys.modules.get("numpy.ma")
    if masked is not None and masked.is_masked(value):
        raise ValueError("it has masked entries")
    return value


def integers(name: str, value: Any) -> NDArray[np.int64]:
    """Integers of any shape as a contiguous int64 array, which may share their memory."""
    array = to_array(name, value)
    if array.dtype.kind not in "iu" and array.size:
        raise TypeError(f"{name} must be integers, not {array.dtype} values such as {show(array.flat[0])}")
    if array.dtype == np.uint64 and array.size and array.max() >= 2**63:
        raise ValueError(f"{name} holds {array.max()}, which is out of range")
    return np.require(array, np.int64, ["C", "A"]) if array.size else np.zeros(array.shape, np.int64)


def floats(name: str, value: Any) -> NDArray[np.float64]:
    """Real numbers of any shape as a new float64 array."""
    array = to_array(name, value)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} must be real numbers, not {array.dtype} values")
    with np.errstate(over="ignore"):
        return np.array(array, np.float64, order="C")


def within(name: str, values: NDArray[np.float64], highest: float) -> None:
    """Refuse masses or priorities that are negative, not finite, or so large that their sum could overflow."""
    if values.size and not (values.min() >= 0 and values.max() <= highest):
        value = values[~((values >= 0) & (values <= highest))].flat[0]
        if highest < value < math.inf:
            raise ValueError(f"{name} holds {value}, but a sum could overflow with values above {highest:.3g}")
        raise ValueError(f"{name} must be finite and not negative, but holds {value}")


def one_error_each(ids: NDArray[Any], errors: NDArray[Any]) -> None:
    if errors.shape != ids.shape and errors.shape != (*ids.shape, 1):
        raise ValueError(f"errors has shape {errors.shape}, but ids has shape {ids.shape}: give one error for each id")


def errors_within(errors: NDArray[np.float64], highest: float) -> None:
    """Refuse errors that aren't finite, or whose size is above the largest priority."""
    if not np.abs(errors).max(initial=0) <= highest:
        for value in errors[~np.isfinite(errors)][:1]:
            raise ValueError(f"errors must be finite, but holds {value}")
        within("errors", np.abs(errors), highest)


def names(name: str, value: Any) -> tuple[str, ...]:
    """One field's name, or a list of them."""
    value = (value,) if isinstance(value, str) else value
    if not isinstance(value, tuple | list) or not all(isinstance(item, str) for item in value):
        raise TypeError(f"{name} must be a list of field names, not {show(value)}")
    return tuple(value)


def check_range(name: str, array: NDArray[Any], lowest: Any, highest: Any) -> None:
    """Refuse a stored array unless it lies within the bounds, each of which is a number or an array. NaN never does."""
    if np.ndim(lowest) or np.ndim(highest) or (array.size and not lowest <= array.min() <= array.max() <= highest):
        for value in array[~((array >= lowest) & (array <= highest))][:1]:
            raise CheckpointError(f"the array {name!r} holds {show(value)}, which is out of range")
