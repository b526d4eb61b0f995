"""Turn users' values of any length into one `RaggedArray` of exactly their field's dtype, or refuse them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitreplay.fields import casting
from jitreplay.fields.layout import Layout, Leaf
from jitreplay.fields.ragged import RaggedArray, decode, new_ragged, select_values
from jitreplay.fields.specs import Field, Ragged, Text, entry_of
from jitreplay.kernels.intrinsics.primitives import bytes_at
from jitreplay.utils.arrays import Ids, Mask, to_array
from jitreplay.utils.memory import require_memory
from jitreplay.utils.messages import describe
from jitreplay.utils.nests import Path, label


def cast_leaf(leaf: Leaf, value: Any, lead: tuple[int, ...], keep: Mask | None = None) -> Any:
    if leaf.ragged is None:
        return casting.cast(leaf.path, leaf.field, value, lead, keep)
    return _cast_ragged(leaf.path, leaf.ragged, leaf.entry, value, lead, keep)


def as_added(leaf: Leaf, stored: Any) -> Any:
    """What `cast_leaf` gave, in a form that it takes."""
    return decode(stored) if isinstance(leaf.ragged, Text) else stored


def sources_of(layout: Layout, values: list[Any]) -> list[NDArray[Any]]:
    """The arrays of an append, from what `cast_leaf` gave for each leaf."""
    arrays, further = [], []
    for leaf, value in zip(layout.leaves.values(), values, strict=True):
        arrays.append(value.lengths if leaf.ragged else value)
        if leaf.ragged:
            further += [value.values, _first_entries(value, leaf.ragged.count or 1)]
    return arrays + further


def _first_entries(array: RaggedArray, count: int) -> Ids:
    """Where each step's `count` values start, and then the end."""
    if array.lengths.size == count:
        return np.array([0, len(array.values)], np.int64)
    firsts = np.zeros(array.lengths.size // count + 1, np.int64)
    firsts[1:] = array.lengths.cumsum()[count - 1 :: count]
    return firsts


def appended_values(layout: Layout, leaf: Leaf, addresses: Ids, items: int) -> RaggedArray:
    """The first items of a ragged leaf, from the addresses of those arrays."""
    address, entry = addresses[list(layout.leaves).index(leaf.path)], leaf.entry
    lengths = bytes_at(address, items * leaf.size).view(np.int64).reshape(items, *leaf.field.shape)
    entries = bytes_at(addresses[layout.source_of_entries(leaf)], lengths.sum() * entry.nbytes)
    return new_ragged(entries.view(entry.dtype).reshape(-1, *entry.shape), lengths)


def _cast_ragged(
    path: Path, spec: Ragged | Text, entry: Field, value: Any, lead: tuple[int, ...], keep: Mask | None
) -> RaggedArray:
    """As `casting.cast`. Its members are contiguous numpy arrays, and a `Text` has its UTF-8 bytes."""
    group = () if spec.count is None else (spec.count,)
    if isinstance(value, RaggedArray) and isinstance(spec, Ragged):
        return _cast_whole(path, spec, value, lead + group, keep)
    if not lead + group and keep is None and isinstance(spec, Ragged) and _is_typed(value):  # the usual add
        entries = _entries(path, spec, value)
        if len(entries) <= spec.max_length:
            return new_ragged(_cast_entries(path, entry, entries), np.array(len(entries), np.int64))
    steps = _items(path, [value], lead, "its steps or envs")
    if keep is not None:
        steps, lead = [step for step, is_kept in zip(steps, keep.flat, strict=True) if is_kept], (int(keep.sum()),)
    items = _items(path, steps, group, f"count={spec.count}")
    arrays = [_encode(path, spec, item) if isinstance(spec, Text) else _entries(path, spec, item) for item in items]
    lengths = [len(array) for array in arrays]
    _check_length(path, spec, max(lengths, default=0))
    require_memory(label(path), sum(lengths) * entry.nbytes, "Pass fewer at a time.")
    return new_ragged(_joined(path, entry, items, arrays), np.array(lengths, np.int64).reshape(lead + group))


def _is_typed(value: Any) -> bool:
    return isinstance(value, RaggedArray) or casting.is_typed(value)


def count_items(value: Any) -> int | None:
    """The length of a list of values, or None if this is none."""
    if isinstance(value, RaggedArray):
        return len(value) if value.lengths.ndim else None
    if getattr(value, "is_nested", False):
        return int(value.size(0))
    is_list = isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray)
    return len(value) if is_list or getattr(value, "ndim", 0) > 0 else None


def _items(path: Path, values: list[Any], sizes: tuple[int, ...], reason: str) -> list[Any]:
    """One flat list of the items of `values`, each of which must be nested lists of these sizes."""
    for size in sizes:
        for value in values:
            if (count := count_items(value)) != size:
                given = describe(value) if count is None else f"{count:,}"
                raise ValueError(f"{label(path)} needs a list of {size:,} values here, for {reason}, but got {given}")
        require_memory(label(path), 128 * size * len(values), "Pass fewer at a time.")
        values = [item for value in values for item in (value.unbind() if hasattr(value, "unbind") else value)]
    return values


def _encode(path: Path, spec: Text, text: Any) -> NDArray[Any]:
    if not isinstance(text, str):
        advice = " Decode it first." if isinstance(text, bytes | bytearray) else ""
        raise TypeError(f"{label(path)} is Text, so it takes a str, not {describe(text)}.{advice}")
    try:
        return np.frombuffer(text.encode(), np.uint8)
    except UnicodeEncodeError as error:
        raise ValueError(
            f"{label(path)} has a lone surrogate at position {error.start}, which UTF-8 can't hold"
        ) from None


def _entries(path: Path, spec: Ragged, value: Any) -> NDArray[Any]:
    """One value as an array of shape `(length, *spec.shape)`, in its own dtype."""
    if isinstance(value, RaggedArray) and not value.lengths.ndim:
        value = value.values
    if not hasattr(value, "dtype") and isinstance(value, Sequence) and not isinstance(value, str | bytes):
        _check_length(path, spec, len(value))  # before a long list is read
    array = to_array(label(path), value) if spec.count else casting.regular_array(path, value, 0)
    if array.shape == (0,):
        return np.zeros((0, *spec.shape), spec.dtype)
    if not array.ndim or array.shape[1:] != spec.shape:
        wanted = str(("length", *spec.shape)).replace("'", "")
        raise ValueError(
            f"{label(path)} is Ragged, so each value needs shape {wanted}, but one has shape {array.shape}"
        )
    return array


def _cast_entries(path: Path, entry: Field, entries: NDArray[Any]) -> NDArray[Any]:
    """What `_entries` gave, contiguous and in the field's dtype."""
    if entries.dtype == entry.dtype and entries.flags.c_contiguous:
        return entries
    return casting.cast(path, entry, entries, entries.shape[:1])


def _check_length(path: Path, spec: Ragged | Text, longest: int) -> None:
    if longest > spec.max_length:
        unit = "bytes in UTF-8" if isinstance(spec, Text) else "entries"
        raise ValueError(
            f"{label(path)} has max_length={spec.max_length:,}, but a value has {longest:,} {unit}. "
            "Shorten it yourself, or declare a larger max_length, which costs no memory."
        )


def _joined(path: Path, entry: Field, items: list[Any], arrays: list[NDArray[Any]]) -> NDArray[Any]:
    """The `arrays` that were made of the user's `items`, end to end and in the field's dtype."""
    dtypes = {array.dtype for array in arrays if len(array)}
    if len(dtypes) > 1 or any(dtype.kind == "f" and entry.dtype.kind in "iu" for dtype in dtypes):
        # Joining them first could round. So could reading a list of large integers, which `cast` reads again.
        sources = [array if _is_typed(item) else item for item, array in zip(items, arrays, strict=True)]
        arrays = [casting.cast(path, entry, source, (len(source),)) for source in sources if len(source)]
    filled = [array for array in arrays if len(array)] or [np.zeros((0, *entry.shape), entry.dtype)]
    return _cast_entries(path, entry, filled[0] if len(filled) == 1 else np.concatenate(filled))


def _cast_whole(path: Path, spec: Ragged, given: RaggedArray, shape: tuple[int, ...], keep: Mask | None) -> RaggedArray:
    """A user's own `RaggedArray`, which holds the values of all the call's steps."""
    array = RaggedArray(to_array(label(path), given.values), to_array(label(path), given.lengths).copy())
    if array.lengths.shape != shape:
        raise ValueError(f"{label(path)} needs lengths of shape {shape} in this call, not {array.lengths.shape}")
    array = array if keep is None else select_values(array, keep)
    _check_length(path, spec, int(array.lengths.max(initial=0)))
    return new_ragged(_cast_entries(path, entry_of(spec), _entries(path, spec, array.values)), array.lengths)
