"""Turn users' values into arrays of exactly their fields' dtypes and shapes, or refuse them."""

import contextlib
import difflib
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitreplay.fields.specs import Field
from jitreplay.utils import nests
from jitreplay.utils.arrays import Mask, to_array
from jitreplay.utils.memory import TooLargeError
from jitreplay.utils.messages import describe
from jitreplay.utils.nests import Path, label

ADVISED_TEXT = "jr.Text(max_length=4096)"

_LOOKED_AT = 2**8  # items of a list, for advice
_FOREIGN = 2  # the `isbuiltin` of a dtype that a library has added to numpy


def match(nest: Any, values: Any, path: Path = (), *, partial: bool = False) -> list[tuple[Path, Any]]:
    """Pair each leaf of a nest of fields with its value. With `partial`, dicts may leave fields out."""
    if not nests.is_container(nest):
        return [(path, values)]
    if isinstance(nest, tuple):
        if not isinstance(values, tuple | list) or len(values) != len(nest):
            raise ValueError(f"{label(path)} is a tuple of {len(nest)}, but the value is {describe(values)}")
        names = getattr(nest, "_fields", None)
        if names and getattr(values, "_fields", names) != names:
            raise ValueError(f"{label(path)} is a named tuple of {names}, but the value is {describe(values)}")
        values = dict(enumerate(values))
    elif not isinstance(values, Mapping):
        raise ValueError(f"{label(path)} is a dict of {list(nest)}, but the value is {describe(values)}")
    elif nest.keys() != values.keys():
        _check_names(nest, values, path, partial)
    found = []
    for key, child in nests.children(nest):
        if key in values:
            found += match(child, values[key], (*path, key), partial=partial)
    return found


def _check_names(nest: dict[Any, Any], values: Mapping[Any, Any], path: Path, partial: bool) -> None:
    for key in values:
        if key not in nest:
            close = difflib.get_close_matches(str(key), [str(name) for name in nest], 1)
            hint = f" Did you mean {close[0]!r}?" if close else ""
            raise ValueError(f"there is no {label((*path, key))}: the names are {list(nest)}.{hint}")
    for key in nest:
        if key not in values and not partial:
            raise ValueError(f"{label((*path, key))} is missing: every step needs {list(nest)}")


def cast(path: Path, field: Field, value: Any, lead: tuple[int, ...], keep: Mask | None = None) -> NDArray[Any]:
    """A value of shape `lead + field.shape` as a contiguous array, which may share its memory.

    With a mask over the leading axes, only the items that it keeps are checked and returned.
    """
    name = label(path)
    array = regular_array(path, value, len(lead))
    if array.shape != lead + field.shape:
        advice = _advise_ragged(path, field, array.shape[len(lead) :]) if array.shape[: len(lead)] == lead else ""
        raise ValueError(_wrong_shape(name, field.shape, lead, array.shape) + advice)
    if array.dtype.kind == "f" and field.dtype.kind in "iu" and not is_typed(value):
        array = _exact_integers(name, value, array, field.dtype)
    if keep is not None:
        array = array[keep]
    if array.dtype != field.dtype:
        try:
            array = _convert(name, array, field.dtype)
        except ValueError as error:
            if field.dtype.kind == "U":
                error.args = (f"{error}{advise_declaring(path, ADVISED_TEXT)}",)
            raise
    return array if array.flags.c_contiguous else array.copy()


def is_typed(value: Any) -> bool:
    """Whether its numbers have a dtype already. Python's own can be rounded as they become an array."""
    return getattr(value, "dtype", object) != object  # noqa: E721


def regular_array(path: Path, value: Any, lead: int) -> NDArray[Any]:
    """`to_array`, with advice for lists whose first `lead` axes hold arrays of several lengths, or groups of those."""
    try:
        return to_array(label(path), value)
    except TooLargeError:
        raise
    except ValueError as error:
        advice = _advise_uneven(path, value, lead, is_group=False) or _advise_uneven(path, value, lead, is_group=True)
        error.args = (f"{error}{advice}",)
        raise


def _advise_uneven(path: Path, value: Any, lead: int, *, is_group: bool) -> str:
    items = [value]
    with contextlib.suppress(TypeError, ValueError, LookupError, RuntimeError):  # as a sparse tensor raises
        for _ in range(lead + is_group):
            count = len(items[0])
            items = [item for each in items[:_LOOKED_AT] for item in each[:_LOOKED_AT]]
        arrays = sorted((to_array("an item", item) for item in items), key=len)
        if len(arrays[0]) < len(longest := arrays[-1]):
            entry = Field(longest.shape, np.float32 if longest.dtype.kind == "f" else longest.dtype)
            return _advise_ragged(path, entry, longest.shape, count if is_group else None)
    return ""


def _wrong_shape(name: str, shape: tuple[int, ...], lead: tuple[int, ...], given: tuple[int, ...]) -> str:
    if lead:
        return (
            f"{name} has shape {shape}, so with its leading axes of steps or envs this call needs shape "
            f"{lead + shape}, but the value has shape {given}."
        )
    message = f"{name} has shape {shape}, but the value has shape {given}."
    if given == (1, *shape):
        return f"{message} Drop its first axis, as with value[0]."
    if given[1:] == shape and given:
        message += f" For {given[0]} envs at once pass num_envs={given[0]}; for {given[0]} steps use extend()."
    return message


def _advise_ragged(path: Path, field: Field, given: tuple[int, ...], count: int | None = None) -> str:
    if not given or not field.shape or given[1:] != field.shape[1:] or 0 in given[1:]:
        return ""
    most = max(1 << max(given[0], field.shape[0]).bit_length(), 1024)
    shape = f", shape={given[1:]}" if given[1:] else ""
    group = f", count={count}" if count else ""
    return advise_declaring(path, f"jr.Ragged({str(field.dtype)!r}, max_length={most}{shape}{group})")


def advise_declaring(path: Path, spec: str) -> str:
    """A sentence for the end of an error, with `spec` nested as `path` is."""
    for key in reversed(path):
        spec = f"{{{key!r}: {spec}}}" if isinstance(key, str) else f"({'..., ' * key}{spec}, ...)"
    return f" If its length varies, declare it: fields={spec}."


def _exact_integers(name: str, value: Any, array: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Python integers such as `[2**63 + 1, 1]` or `-2**63 - 1` were read as floats, which rounded them."""
    wide = array.astype(np.float64)
    if dtype.itemsize < 8 or not (np.abs(wide) >= 2**53).any() or not (wide == np.rint(wide)).all():
        return array
    items = np.array(value, object)
    exact = np.array([item.item() if hasattr(item, "item") else item for item in items.flat], object)
    exact = exact.reshape(items.shape)
    _refuse_any(name, exact, dtype, np.asarray((exact < np.iinfo(dtype).min) | (exact > np.iinfo(dtype).max), bool))
    return exact.astype(dtype)


def _convert(name: str, array: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    if array.dtype.isbuiltin == _FOREIGN and dtype.kind in "biufc":
        array = _in_numpys_dtype(name, array)
    source, target = array.dtype.kind, dtype.kind
    numeric = source in "biufc" and target in "biufc"
    if not numeric and (
        source != target or array.dtype.names != dtype.names or not np.can_cast(array.dtype, dtype, "same_kind")
    ):
        raise TypeError(
            f"{name} holds {dtype}, but the value is {array.dtype}: {describe(array.flat[0] if array.size else array)}"
        )
    if numeric and np.can_cast(array.dtype, dtype):
        return array.astype(dtype)
    if source == "c" and target != "c":
        _refuse_any(name, array, dtype, array.imag != 0)
        array, source = array.real, "f"
    with np.errstate(all="ignore"):
        result = array.astype(dtype)
        if target in "fc":
            lost = np.isinf(result) & np.isfinite(array)
        elif target in "iu":
            lost = _outside(array, np.iinfo(dtype).min, np.iinfo(dtype).max)
        else:
            lost = (result.astype(array.dtype) != array) & ((array == array) | (target == "b"))
    _refuse_any(name, array, dtype, lost)
    return result


def _in_numpys_dtype(name: str, array: NDArray[Any]) -> NDArray[Any]:
    """Numbers of another library's dtype, such as bfloat16, whose kind and character say nothing of what they hold."""
    for dtype in (np.float64, np.complex128):
        if np.can_cast(array.dtype, dtype):
            return array.astype(dtype)
    raise TypeError(f"{name} holds numbers, but the value is {array.dtype}, which numpy can't convert exactly")


def _outside(array: NDArray[Any], lowest: int, highest: int) -> Mask:
    """Where numbers aren't integers from `lowest` to `highest`, with no rounding in the comparison."""
    if array.dtype.kind == "f":
        array = array.astype(np.promote_types(array.dtype, np.float64))
        return ~((array >= float(lowest)) & (array < float(highest + 1)) & (array == np.rint(array)))
    own = np.iinfo(array.dtype)
    return (array < array.dtype.type(max(lowest, own.min))) | (array > array.dtype.type(min(highest, own.max)))


def _refuse_any(name: str, array: NDArray[Any], dtype: np.dtype[Any], lost: Mask) -> None:
    if lost.any():
        raise ValueError(
            f"{name} is {dtype}, which can't hold {describe(array[lost].flat[0])}. "
            "Fix the value, or declare a wider dtype in fields=."
        )
