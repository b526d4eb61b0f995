"""Checks of plain arguments, each of which returns the value in its normal form."""

import math
import numbers
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitreplay.memory import require_memory

_SHOWN = 80  # characters
_BRACKETS: dict[type, str] = {list: "[]", tuple: "()", dict: "{}"}
_MOST_AXES = 64
_MANY = 2**21  # items


class CheckpointError(ValueError):
    """A checkpoint, a state dict or a mapped folder is damaged, or is of a format that this version can't read."""


def show(value: object) -> str:
    """A short form of a value, for an error message."""
    if isinstance(value, np.generic):
        value = value if value.dtype.kind in "mM" else value.item()
    text = ""
    for piece in _pieces(value):
        if len(text := text + piece) > _SHOWN:
            return text[: _SHOWN - 3] + "..."
    return text


def _pieces(value: Any) -> Iterator[str]:
    """A `repr` bit by bit, since the whole of a container may be endless."""
    if isinstance(value, int) and value.bit_length() > 256:
        yield f"an integer of {value.bit_length()} bits"
    elif brackets := _BRACKETS.get(type(value)):
        yield brackets[0]
        for position, item in enumerate(value):
            yield ", " if position else ""
            yield from _pieces(item)
            if type(value) is dict:
                yield ": "
                yield from _pieces(value[item])
        yield ",)" if type(value) is tuple and len(value) == 1 else brackets[1]
    else:
        try:
            yield repr(value)
        except Exception:
            yield f"a {type(value).__name__}"


def some(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool | np.timedelta64)


def whole(name: str, value: Any, lowest: int = 1, highest: int = 2**31 - 1) -> int:
    """A whole number in a range. `1e6` is one; `True` and 2.5 are not."""
    if not _is_number(value):
        raise TypeError(f"{name} must be a whole number, not {show(value)}")
    if not lowest <= value <= highest or value != int(value):
        raise ValueError(f"{name} must be a whole number from {lowest:,} to {highest:,}, not {show(value)}")
    return int(value)


def batch_shape(n: Any) -> tuple[int, ...]:
    sizes = n if isinstance(n, tuple | list) else (n,)
    if len(sizes) not in (1, 2):
        raise ValueError(f"sample() takes a batch size n, or (k, n) for k batches, not {show(n)}")
    return tuple(whole("a batch size", size) for size in sizes)


def real(name: str, value: Any, lowest: float = 0.0, highest: float = math.inf) -> float:
    """A finite number in a range. An array or tensor with no axes is one."""
    if getattr(value, "ndim", None) == 0:
        value = to_array(name, value)[()]
        value = value.item() if value.dtype.kind in "iuf" else value
    if not _is_number(value):
        raise TypeError(f"{name} must be a number, not {show(value)}")
    if not max(lowest, -sys.float_info.max) <= value <= min(highest, sys.float_info.max):
        limits = f"at least {lowest:g}" if highest == math.inf else f"from {lowest:g} to {highest:g}"
        raise ValueError(f"{name} must be finite and {limits}, not {show(value)}")
    return float(value)


def exponent(beta: Any) -> float:
    """The `beta` of a sample, which a slip for `sample((k, n))` would otherwise pass for."""
    if type(beta) is int and beta > 1:
        raise ValueError(f"beta={show(beta)} is no exponent for weights. For k batches of n, call sample((k, n)).")
    return real("beta", beta)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, not {show(value)}")
    return bool(value)


def choice(name: str, value: Any, *options: str) -> str:
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}, not {show(value)}")
    return value


def device_name(device: Any) -> str:
    """A device in torch's words, without importing torch. Whether there is one is for torch to say."""
    if device is None:
        return "cpu"
    if isinstance(device, numbers.Integral) and _is_number(device):
        return f"cuda:{whole('a device number', device, 0, 127)}"
    if not (isinstance(device, str) and len(device) <= _SHOWN) and type(device).__name__ != "device":
        raise TypeError(f"device must be a name such as 'cpu' or 'cuda:0', or a torch.device, not {show(device)}")
    return str(device)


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
        if isinstance(value, list | tuple | range):
            count_items(name, value)
        try:
            array = np.asarray(_unwrap(value))
        except (ValueError, TypeError, RuntimeError, OverflowError, MemoryError) as error:
            raise ValueError(f"{name} must be a number or a regular array, but got {show(value)}: {error}") from None
    if array.size > _MANY and 0 in array.strides:  # a broadcast takes no memory until it is copied or compared
        _require_room(name, array.size, array.itemsize)
    if array.dtype.kind == "O" and array.size and all(type(item) in (int, float) for item in array.flat):
        try:
            return array.astype(np.float64) if _beyond_int64(array) else np.array(array.tolist())
        except OverflowError:
            raise ValueError(f"{name} can't hold {show(max(array.flat, key=abs))}") from None
    if array.dtype.hasobject:
        raise TypeError(f"{name} must hold numbers, not objects such as {show(next(iter(array.flat), value))}")
    return array


def check_tensor(name: str, tensor: Any) -> None:
    """Refuse a tensor that `to_array` would, without fetching it from its device."""
    if tensor.is_nested or tensor.is_meta or tensor.is_quantized or str(tensor.layout) != "torch.strided":
        raise TypeError(f"{name} must be a plain, dense tensor, not {show(tensor)}")
    if 0 in tensor.stride():
        _require_room(name, tensor.numel(), tensor.element_size())


def shape_of(name: str, value: Any) -> tuple[int, ...]:
    """The shape of what `to_array` would give, without reading a tensor or an array in a file."""
    shape = None if getattr(value, "is_nested", False) else getattr(value, "shape", None)
    return tuple(shape) if isinstance(shape, tuple) else to_array(name, value).shape


def count_items(name: str, value: Any) -> None:
    """Refuse nested lists that no array could hold. Those that repeat one row can hold more than memory does."""
    count, item = 1, value
    for _ in range(_MOST_AXES + 1):
        if isinstance(item, range):
            return _require_room(name, count * max((item.stop - item.start) // item.step, 0))
        if not isinstance(item, list | tuple) or not item:
            return _require_room(name, count)
        count, item = count * len(item), item[0]
    raise ValueError(f"{name} must be a number or a regular array, but nests over {_MOST_AXES} deep: {show(value)}")


def _require_room(name: str, count: int, itemsize: int = 8) -> None:
    if count > _MANY:
        require_memory(f"{name}, with {count:,} items,", count * itemsize, "Pass fewer at a time.")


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
