"""Users' numbers, lists and tensors as numpy arrays."""

import sys
from collections import UserList, deque
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitreplay.utils.memory import require_memory
from jitreplay.utils.messages import describe

Ids = NDArray[np.int64]
Floats = NDArray[np.float64]
Bytes = NDArray[np.uint8]
Mask = NDArray[np.bool_]

_MOST_AXES = 64
_MANY = 2**21  # items
_LISTS = (list, tuple, deque, UserList)
_SCALARS = (int, float, np.generic)
_SIGNED = {"torch.uint16": "int16", "torch.uint32": "int32", "torch.uint64": "int64"}


def to_array(name: str, value: Any) -> NDArray[Any]:
    """A number, list, array or tensor on any device as a numpy array, which may share its memory."""
    if type(value) is np.ndarray:
        array = value
    else:
        if isinstance(value, (*_LISTS, range)):
            check_item_count(name, value)
        try:
            array = np.asarray(_unwrap(value))
        except (ValueError, TypeError, RuntimeError, OverflowError, MemoryError) as error:
            raise ValueError(
                f"{name} must be a number or a regular array, but got {describe(value)}: {error}"
            ) from None
    if array.size > _MANY and 0 in array.strides:  # a broadcast takes no memory until it is copied or compared
        _require_room(name, array.size, array.itemsize)
    if array.dtype.kind == "O" and array.size and all(type(item) in (int, float) for item in array.flat):
        try:
            return array.astype(np.float64) if _beyond_int64(array) else np.array(array.tolist())
        except OverflowError:
            raise ValueError(f"{name} can't hold {describe(max(array.flat, key=abs))}") from None
    if array.dtype.hasobject:
        raise TypeError(f"{name} must hold numbers, not objects such as {_first_object(array, value)}")
    return array


def _first_object(array: NDArray[Any], value: Any) -> str:
    """The first item that isn't a number, and where it is."""
    for position, item in enumerate(array.flat):
        if not isinstance(item, int | float | complex | np.number | np.bool_):
            return describe(item) + (f", in row {position // (array.size // len(array)):,}" if array.ndim else "")
    return describe(next(iter(array.flat), value))


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")  # never imported here
    return torch is not None and isinstance(value, torch.Tensor)


def select_rows(value: Any, key: Any) -> Any:
    """`value[key]`. CUDA can't index the unsigned integers wider than a byte, so they pass as signed ones."""
    if is_tensor(value) and (name := _SIGNED.get(str(value.dtype))) is not None:
        return value.view(getattr(sys.modules["torch"], name))[key].view(value.dtype)
    return value[key]


def check_tensor(name: str, tensor: Any) -> None:
    """Refuse a tensor that `to_array` would, without fetching it from its device."""
    if tensor.is_nested or tensor.is_meta or tensor.is_quantized or str(tensor.layout) != "torch.strided":
        raise TypeError(f"{name} must be a plain, dense tensor, not {describe(tensor)}")
    if 0 in tensor.stride():
        _require_room(name, tensor.numel(), tensor.element_size())


def shape_of(name: str, value: Any) -> tuple[int, ...]:
    """The shape of what `to_array` would give, without reading a tensor or an array in a file."""
    shape = None if getattr(value, "is_nested", False) else getattr(value, "shape", None)
    return tuple(shape) if isinstance(shape, tuple) else to_array(name, value).shape


def check_item_count(name: str, value: Any) -> None:
    """Refuse nested lists that no array could hold. Those that repeat one row can hold more than memory does."""
    count, item = 1, value
    for _ in range(_MOST_AXES + 1):
        if isinstance(item, range):
            return _require_room(name, count * max((item.stop - item.start) // item.step, 0))
        if not isinstance(item, _LISTS) or not item:
            return _require_room(name, count)
        count, item = count * len(item), item[0]
    raise ValueError(f"{name} must be a number or a regular array, but nests over {_MOST_AXES} deep: {describe(value)}")


def _require_room(name: str, count: int, itemsize: int = 8) -> None:
    if count > _MANY:
        require_memory(f"{name}, with {count:,} items,", count * itemsize, "Pass fewer at a time.")


def _beyond_int64(array: NDArray[Any]) -> bool:
    return any(type(item) is int and not -(2**63) <= item < 2**64 for item in array.flat)


def _unwrap(value: Any) -> Any:
    if is_tensor(value):
        torch = sys.modules["torch"]
        if value.is_floating_point() and value.dtype not in (torch.float32, torch.float64, torch.float16):
            value = value.float()  # exact for bfloat16 and the 8-bit floats, which numpy lacks
        return value.numpy(force=True)
    if isinstance(value, _LISTS):
        if not value or not isinstance(value[0], _SCALARS):
            return [_unwrap(item) for item in value]
        if all(issubclass(kind, _SCALARS) for kind in set(map(type, value))):
            return value
        return [item if isinstance(item, _LISTS) else _unwrap(item) for item in value]  # numpy refuses such a list
    masked = sys.modules.get("numpy.ma")
    if masked is not None and masked.is_masked(value):
        raise ValueError("it has masked entries")
    return value


def to_int_array(name: str, value: Any) -> NDArray[np.int64]:
    """Integers of any shape as a contiguous int64 array, which may share their memory."""
    array = to_array(name, value)
    if array.dtype.kind not in "iu" and array.size:
        raise TypeError(f"{name} must be integers, not {array.dtype} values such as {describe(array.flat[0])}")
    if array.dtype == np.uint64 and array.size and array.max() >= 2**63:
        raise ValueError(f"{name} holds {array.max()}, which is out of range")
    return np.require(array, np.int64, ["C", "A"]) if array.size else np.zeros(array.shape, np.int64)


def to_float_array(name: str, value: Any) -> NDArray[np.float64]:
    """Real numbers of any shape as a new float64 array."""
    array = to_array(name, value)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} must be real numbers, not {array.dtype} values")
    with np.errstate(over="ignore"):
        return np.array(array, np.float64, order="C")
