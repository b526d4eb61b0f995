"""Fields of a batch that are no dense array: a `RaggedArray`, or the `str` or nested lists of a `Text`."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitreplay.fields.ragged import (
    RaggedArray,
    concatenate,
    describe_ragged,
    host_index,
    map_ragged,
    new_ragged,
    select_values,
)
from jitreplay.utils.arrays import Ids


def is_text(leaf: object) -> bool:
    while isinstance(leaf, list) and leaf:
        leaf = leaf[0]
    return isinstance(leaf, str | list)


def is_varying(leaf: object) -> bool:
    return isinstance(leaf, RaggedArray) or is_text(leaf)


def as_objects(text: Any) -> NDArray[Any]:
    return np.array(text, object)


def map_arrays(function: Callable[[Any], Any], leaf: Any) -> Any:
    """Apply a function to the arrays or tensors of any leaf. Text has none."""
    if isinstance(leaf, RaggedArray):
        return map_ragged(function, leaf)
    return leaf if is_text(leaf) else function(leaf)


def select_varying(leaf: Any, index: Any) -> Any:
    if isinstance(leaf, RaggedArray):
        return select_values(leaf, index)
    return as_objects(as_objects(leaf)[host_index(index)]).tolist()


def reshape_rows(leaf: Any, axes: int, shape: tuple[int, ...]) -> Any:
    """Any leaf with `shape` in place of its first axes."""
    if isinstance(leaf, RaggedArray):
        return new_ragged(leaf.values, reshape_rows(leaf.lengths, axes, shape))
    if is_text(leaf):
        return reshape_rows(as_objects(leaf), axes, shape).tolist()
    return leaf.reshape((*shape, *leaf.shape[axes:]))


def join_varying(leaves: Sequence[Any], order: Ids) -> Any:
    """The rows at `order`, of leaves that are laid end to end."""
    if isinstance(leaves[0], RaggedArray):
        return select_values(concatenate(leaves), order)
    return select_varying([row for leaf in leaves for row in leaf], order)


def describe_varying(leaf: Any) -> str:
    return describe_ragged(leaf) if isinstance(leaf, RaggedArray) else f"str{list(as_objects(leaf).shape)}"


def shape_and_dtype(leaf: Any) -> tuple[tuple[int | str, ...], str]:
    """Of any leaf. The axis along which a `RaggedArray`'s values differ is "ragged"."""
    if isinstance(leaf, RaggedArray):
        shape, dtype = shape_and_dtype(leaf.values)
        return (*leaf.lengths.shape, "ragged", *shape[1:]), dtype
    if is_text(leaf):
        return as_objects(leaf).shape, "str"
    return tuple(leaf.shape), str(leaf.dtype).removeprefix("torch.")


def encode(text: Any) -> RaggedArray:
    """The UTF-8 bytes of a `Text`."""
    objects = as_objects(text)
    pieces = [each.encode() for each in objects.flat]
    lengths = np.array([len(piece) for piece in pieces], np.int64).reshape(objects.shape)
    return new_ragged(np.frombuffer(b"".join(pieces), np.uint8), lengths)


def nbytes_of(leaf: Any) -> int:
    """Of any leaf."""
    leaf = encode(leaf) if is_text(leaf) else leaf
    return int(leaf.values.nbytes + leaf.lengths.nbytes if isinstance(leaf, RaggedArray) else leaf.nbytes)
