"""DataFrames, Arrow tables and lists of dicts as trees of columns. A cell may hold a number, an array or a dict."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitreplay.datasets.columns import DECLARE_RAGGED, Deferred, stack_cells, unreadable
from jitreplay.datasets.tree import Tree, place
from jitreplay.utils import nests


def frame_columns(frame: Any) -> Tree:
    """A DataFrame's columns, and the levels of its index that have names."""
    tree: Tree = {}
    for key, series in frame.items():
        place(tree, key, series)
    for name in frame.index.names:
        if name is not None and name not in tree:
            place(tree, name, frame.index.get_level_values(name).to_series())
    return tree


def expand_cells(data: Any, depth: int = 0) -> Any:
    """A Series as an array, and a column with a dict in each cell as a dict of columns. Others stay as they are."""
    if hasattr(data, "iloc"):
        # pandas' own dtypes would turn a missing value into NaN.
        data = data.to_numpy() if data.ndim > 1 or isinstance(data.dtype, np.dtype) else data.to_numpy(object)
    if not isinstance(data, list) and not (isinstance(data, np.ndarray) and data.dtype == object and data.ndim == 1):
        return data
    if depth < nests.MAX_DEPTH and len(data) and all(isinstance(cell, Mapping) for cell in data):
        names = dict.fromkeys(name for cell in data for name in cell)
        return {name: expand_cells([cell.get(name) for cell in data], depth + 1) for name in names}
    return Deferred(lambda key: stack_cells(f"key {key!r}", data), lambda: list(data))


def join(parts: list[Any]) -> Any:
    """Arrow tables end to end. A column that only some have is null in the others, so it is refused if it is read."""
    import pyarrow as pa

    return pa.concat_tables(parts, promote_options="default")


def arrow_columns(table: Any) -> Tree:
    tree: Tree = {}
    for field, column in zip(table.schema, table.columns, strict=True):
        place(tree, field.name, _arrow_nest(field, column))
    return tree


def _arrow_nest(field: Any, column: Any) -> Any:
    import pyarrow as pa

    metadata = field.metadata or {}
    shape = getattr(field.type, "shape", None)  # a tensor is stored flat
    extension = getattr(field.type, "extension_name", metadata.get(b"ARROW:extension:name", b"").decode())
    if "pickle" in extension:
        return unreadable("holds pickles, which are never unpickled. Save it as an array of numbers.")
    order = getattr(field.type, "permutation", None) or []
    if "variable_shape" in extension or order != sorted(order):
        return unreadable("holds tensors of varying shape or with permuted axes. Save them as lists of one shape.")
    if pa.types.is_struct(field.type):
        return {child.name: _arrow_nest(child, part) for child, part in zip(field.type, column.flatten(), strict=True)}

    def convert(key: str) -> NDArray[Any]:
        array = arrow_array(f"key {key!r}", column)
        if shape is not None:
            return array.reshape(len(array), *shape)
        if extension.startswith("ray.data.arrow_tensor"):  # which pyarrow knows only once Ray is imported
            return array.reshape(len(array), *_ray_shape(key, metadata[b"ARROW:extension:metadata"]))
        return array

    return Deferred(convert, None if extension else column.to_pylist)


def _ray_shape(key: str, text: bytes) -> list[int]:
    try:
        return json.loads(text)
    except ValueError:
        raise ValueError(
            f"key {key!r} is a tensor whose shape Ray has pickled, and nothing is unpickled. If you trust the file, "
            "read it with Ray, and pass it as a DataFrame."
        ) from None


def arrow_array(name: str, column: Any) -> NDArray[Any]:
    """A column of numbers or text, or of lists of them to any depth, as one array."""
    import pyarrow as pa
    import pyarrow.compute as pc

    if isinstance(column.type, pa.BaseExtensionType):
        column = column.cast(column.type.storage_type)
    shape = [len(column)]

    def row_of(is_wrong: NDArray[Any]) -> int:
        return int(np.unravel_index(is_wrong.argmax(), shape)[0])

    while True:
        if column.null_count:
            raise ValueError(f"{name} lacks a value in row {row_of(np.asarray(column.is_null())):,}")
        if not isinstance(column.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
            break
        lengths = np.asarray(pc.list_value_length(column))
        width = int(lengths[0]) if len(lengths) else 0
        if (lengths != width).any():
            row = row_of(lengths != width)
            raise ValueError(f"{name} must have one shape in every row, but row {row:,} differs. {DECLARE_RAGGED}")
        shape.append(width)
        column = pc.list_flatten(column)
    values = np.asarray(column)
    return (stack_cells(name, values) if values.dtype == object else values).reshape(shape)
