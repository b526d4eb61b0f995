"""Columns: whatever holds a row for each step, behind a `shape` and slices of rows."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jitreplay.datasets.npz import NpzArray
from jitreplay.fields.ragged import RaggedArray
from jitreplay.fields.specs import Ragged, Text
from jitreplay.utils import nests
from jitreplay.utils.arrays import check_item_count, check_tensor, to_array
from jitreplay.utils.messages import describe

_LARGEST_SLAB = 2**27  # bytes
DECLARE_RAGGED = "If only a value's first axis varies, declare a jr.Ragged in fields=."


class Deferred:
    """A column that is made from its key only if it is read, so that a fault in an unread one stops nothing.

    Attributes:
        cells: If known, gives each row's value by itself, for a field whose values vary in length.
    """

    def __init__(self, make: Callable[[str], Any], cells: Callable[[], Sequence[Any]] | None = None) -> None:
        self._make, self.cells = make, cells
        self._made: Any = None

    def get(self, key: str) -> Any:
        if self._made is None:
            self._made = self._make(key)
        return self._made


def unreadable(reason: str) -> Deferred:
    def refuse(key: str) -> None:
        raise TypeError(f"key {key!r} {reason}")

    return Deferred(refuse)


class Column:
    """An array, a tensor, a list or an array in a file, of which only the rows asked for are read."""

    def __init__(self, key: str, data: Any) -> None:
        self.name = f"key {key!r}"
        self._data = _sliceable(key, data)
        if not self._data.shape:
            raise ValueError(f"{self.name} must have a row for each step, but it is a scalar")
        self.shape = tuple(self._data.shape)

    @property
    def itemsize(self) -> int:
        """As it is declared, or else that of the widest usual number."""
        return getattr(getattr(self._data, "dtype", self._data), "itemsize", 8)

    def __getitem__(self, part: slice) -> NDArray[Any]:
        values = self._data[part]
        try:
            return to_array(self.name, values)
        except (TypeError, ValueError):
            if _holds_objects(values) and any(isinstance(cell, np.ndarray) for cell in values.flat):
                raise ValueError(f"{self.name} must have one shape in every row. {DECLARE_RAGGED}") from None
            raise


class Cells(Column):
    """A column whose values may vary in length. Its slices have one object for each row."""

    def __init__(self, key: str, data: Any, *, is_text: bool) -> None:
        if isinstance(data, Deferred) and data.cells is not None:
            data = np.fromiter(data.cells(), object)
        if isinstance(data, RaggedArray) or (_holds_objects(data) and data.shape and not isinstance(data, NpzArray)):
            self.name, self._data = f"key {key!r}", data
            self.shape, self._row_bytes = (len(data),) if isinstance(data, RaggedArray) else data.shape[:1], 8
        else:
            super().__init__(key, data)
            self.shape, self._row_bytes = self.shape[:1], math.prod(self.shape[1:]) * super().itemsize
        self._is_text = is_text

    @property
    def itemsize(self) -> int:
        return self._row_bytes

    def __getitem__(self, part: slice) -> NDArray[Any]:
        cells = self._data[part]
        cells = cells.tolist() if isinstance(cells, RaggedArray) else cells
        first = part.indices(self.shape[0])[0]
        return np.fromiter((self._value(row, cell) for row, cell in enumerate(cells, first)), object, len(cells))

    def _value(self, row: int, cell: Any) -> Any:
        if cell is None or (isinstance(cell, float) and math.isnan(cell)):  # the second is pandas' mark of a gap
            raise ValueError(f"{self.name} lacks a value in row {row:,}")
        cell = _as_lists(cell, 0)
        try:
            return _decoded(cell) if self._is_text else cell
        except UnicodeDecodeError:
            raise ValueError(f"{self.name} must hold UTF-8 text, but row {row:,} is {describe(cell)}") from None


def _decoded(cell: Any) -> Any:
    """HDF5 gives its strings as bytes."""
    if isinstance(cell, list) or (isinstance(cell, np.ndarray) and cell.ndim and cell.dtype.kind == "S"):
        return [each.decode() if isinstance(each, bytes) else each for each in cell]
    return cell.decode() if isinstance(cell, bytes) else cell


def open_column(key: str, data: Any, spec: Any) -> Column:
    """`spec` is what `fields` declares for the key, if anything."""
    return Cells(key, data, is_text=isinstance(spec, Text)) if isinstance(spec, Ragged | Text) else Column(key, data)


def _holds_objects(data: Any) -> bool:
    return getattr(getattr(data, "dtype", None), "hasobject", False)


def _sliceable(key: str, data: Any) -> Any:
    name = f"key {key!r}"
    if isinstance(data, Deferred):
        data = data.get(key)
    if hasattr(data, "is_nested"):
        check_tensor(name, data)
    if isinstance(data, NpzArray):
        if _holds_objects(data):
            raise TypeError(
                f"{name} holds Python objects, which are never unpickled. Save it as an array of numbers, "
                f"or a dict's entries as '{key}/<name>'."
            )
        data = data.reopened()
    elif isinstance(data, list | RaggedArray) or (_holds_objects(data) and data.shape):
        data = stack_cells(name, data[:])
    elif not hasattr(data, "shape"):
        data = to_array(name, data)
    return data


def stack_cells(name: str, cells: Any) -> NDArray[Any]:
    """One array from a number, a list or an array for each row."""
    cells = _as_lists(cells, 0)
    check_item_count(name, cells)
    try:
        array = to_array(name, cells)
    except TypeError:
        if any(isinstance(cell, str) for cell in cells):
            _require_text(name, cells)
        raise
    except ValueError:
        first = to_array(f"row 0 of {name}", cells[0]).shape
        for row, cell in enumerate(cells):
            if (shape := to_array(f"row {row:,} of {name}", cell).shape) != first:
                raise ValueError(
                    f"{name} must have one shape in every row, but row 0 has {first} and row {row:,} has {shape}: "
                    f"{describe(cell)}. {DECLARE_RAGGED}"
                ) from None
        raise
    if array.dtype.kind == "U":
        _require_text(name, cells)
    return array


def _require_text(name: str, cells: Sequence[Any]) -> None:
    """Beside text, numpy spells out a number, and the NaN by which pandas marks a gap."""
    for row, cell in enumerate(cells):
        if not isinstance(cell, str) and not all(isinstance(each, str) for each in np.array(cell, object).flat):
            raise TypeError(f"{name} holds text, but row {row:,} is {describe(cell)}")


def _as_lists(cells: Any, depth: int) -> Any:
    """pandas keeps a cell of several axes as arrays of objects, one inside the other, which numpy doesn't stack."""
    if isinstance(cells, np.ndarray) and cells.dtype == object and cells.ndim and depth < nests.MAX_DEPTH:
        return [_as_lists(cell, depth + 1) for cell in cells]
    return cells


def count_rows(nest: Any) -> int | None:
    """The rows of a nest's first column, or None if it isn't one that can be read."""
    for _, data in nests.leaves(nest):
        try:
            return Column("", data).shape[0]
        except (TypeError, ValueError):
            break
    return None


def is_faulty(data: Any) -> bool:
    """Whether it is meant as a column, being no scalar, but can't be read."""
    is_scalar = data is None or np.isscalar(data) or getattr(data, "shape", None) == ()
    return not is_scalar and not nests.is_container(data) and count_rows(data) is None


def read_whole(key: str, data: Any) -> NDArray[Any]:
    return Column(key, data)[:]


class Piece(NamedTuple):
    column: Column
    start: int
    stop: int


class Joined:
    """Runs of rows from one or more columns, end to end."""

    def __init__(self, pieces: Sequence[Piece]) -> None:
        self._pieces = pieces
        self._starts = np.cumsum([0, *(piece.stop - piece.start for piece in pieces)])
        first = pieces[0].column
        for column, _, stop in pieces:
            if column.shape[1:] != first.shape[1:]:
                raise ValueError(f"{column.name} has shape {column.shape}, but {first.name} has {first.shape}")
            if stop > column.shape[0]:
                raise ValueError(f"{column.name} has {column.shape[0]:,} rows, but needs {stop:,}")
        self.shape = (int(self._starts[-1]), *first.shape[1:])

    def __getitem__(self, part: slice) -> NDArray[Any]:
        start, stop, _ = part.indices(self.shape[0])
        arrays = []
        for index in range(np.searchsorted(self._starts, start, "right") - 1, np.searchsorted(self._starts, stop)):
            piece = self._pieces[index]
            shift = piece.start - int(self._starts[index])
            arrays.append(piece.column[max(start + shift, piece.start) : min(stop + shift, piece.stop)])
        return np.concatenate(arrays) if arrays else self._pieces[0].column[:0]


def select_rows(data: Any, runs: Sequence[tuple[int, int]]) -> Deferred:
    """The rows of each run, from its start and up to its stop."""

    def join(key: str) -> Joined:
        column = Column(key, data)
        return Joined([Piece(column, start, stop) for start, stop in runs])

    return Deferred(join)


class Slabs:
    """An array in compressed chunks of `depth` rows, read so that going through it in order unpacks each chunk once."""

    def __init__(self, read: Callable[[slice], Any], shape: tuple[int, ...], dtype: Any, depth: int) -> None:
        self._read, self.shape, self.itemsize = read, shape, dtype.itemsize
        self._depth = max(min(depth, _LARGEST_SLAB // max(math.prod(shape[1:]) * self.itemsize, 1)), 1)
        self._start, self._held = 0, np.zeros(0)

    def __getitem__(self, part: slice) -> NDArray[Any]:
        start, stop, _ = part.indices(self.shape[0])
        if start >= stop:
            return self._read(slice(0, 0))
        if self._start <= start and stop <= self._start + len(self._held):
            return self._held[start - self._start : stop - self._start]
        kept = self._held[start - self._start :].copy() if self._start <= start else self._held[:0].copy()
        self._start, self._held = start + len(kept), np.zeros(0)
        self._held = self._read(slice(self._start, min(-(-stop // self._depth) * self._depth, self.shape[0])))
        fresh = self._held[: stop - self._start]
        return np.concatenate([kept, fresh]) if len(kept) else fresh


class Flattened:
    """A column whose leading axes, such as envs and time, are read as one."""

    def __init__(self, column: Column, lead: tuple[int, ...]) -> None:
        if column.shape[: len(lead)] != lead:
            raise ValueError(f"{column.name} has shape {column.shape}, but the steps have shape {lead}")
        self._column, self._inner = column, math.prod(lead[1:])
        self.shape = (math.prod(lead), *column.shape[len(lead) :])
        self._held = slice(0)

    def __getitem__(self, part: slice) -> NDArray[Any]:
        start, stop, _ = part.indices(self.shape[0])
        outer = slice(start // self._inner, -(-stop // self._inner))
        if outer != self._held:
            self._rows, self._held = self._column[outer].reshape(-1, *self.shape[1:]), outer
        skipped = outer.start * self._inner
        return self._rows[start - skipped : stop - skipped]
