"""What an audit asks of one field's steps, whether they are dense, ragged or text."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from jitreplay.delivery.varying import as_objects, is_text, shape_and_dtype
from jitreplay.fields.ragged import RaggedArray, concatenate, new_ragged
from jitreplay.utils import comparing, nests
from jitreplay.utils.arrays import Mask
from jitreplay.utils.messages import describe
from jitreplay.utils.nests import Path

#: An array, a `RaggedArray`, or for a `Text`, an array of `str` objects. Its first axis is the steps.
Column: TypeAlias = Any


def columns_of(batch: Any) -> dict[Path, Column]:
    """Each leaf that can hold anything, with each member of a structured dtype as a column of its own."""
    columns, waiting = {}, list(nests.leaves(dict(batch.numpy())))
    while waiting:
        path, leaf = waiting.pop(0)
        column = as_objects(leaf) if is_text(leaf) else leaf
        if names := entries_of(column).dtype.names:
            waiting[:0] = [((*path, name), _member(column, name)) for name in names]
        elif 0 not in form_of(column)[0]:
            columns[path] = column
    return columns


def _member(column: Column, name: str) -> Column:
    return new_ragged(column.values[name], column.lengths) if isinstance(column, RaggedArray) else column[name]


def entries_of(column: Column) -> NDArray[Any]:
    return column.values if isinstance(column, RaggedArray) else column


def form_of(column: Column) -> tuple[tuple[int | str, ...], np.dtype[Any]]:
    return shape_and_dtype(column)[0], entries_of(column).dtype


def steps_with(column: Column, found: Mask) -> Mask:
    """Which steps have any of the entries that were found. The mask's first axis is that of `entries_of`."""
    found = comparing.any_in_step(found)
    if not isinstance(column, RaggedArray):
        return found
    sizes = column.lengths.sum(axis=tuple(range(1, column.lengths.ndim)))
    return np.bincount(np.arange(len(sizes)).repeat(sizes)[found], minlength=len(sizes)) > 0


def are_comparable(a: Column, b: Column) -> bool:
    (shape, dtype), (other_shape, other) = form_of(a), form_of(b)
    kinds = {dtype.kind, other.kind}
    return shape == other_shape and (dtype == other or kinds <= set("biufc") or kinds in ({"U"}, {"S"}))


def differ(a: Column, b: Column) -> Mask:
    """Which steps differ. `b` may be one step, for all of them."""
    if not isinstance(a, RaggedArray):
        return comparing.differ(a, b)
    unequal = comparing.any_in_step(a.lengths != b.lengths)
    as_long = np.flatnonzero(~unequal)
    ours, theirs = a[as_long], b[as_long if len(b) == len(a) else np.zeros_like(as_long)]
    unequal[as_long] = steps_with(ours, comparing.differ(ours.values, theirs.values))
    return unequal


def join(columns: list[Column]) -> Column:
    return concatenate(columns) if isinstance(columns[0], RaggedArray) else np.concatenate(columns)


def show(value: Any) -> str:
    return describe(value) if type(value) is str else str(value)
