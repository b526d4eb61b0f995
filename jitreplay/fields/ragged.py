"""`RaggedArray`, which holds values of any length end to end, and `pack`."""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitreplay.fields import casting
from jitreplay.fields.specs import Field
from jitreplay.kernels import ragged as kernels
from jitreplay.utils.arrays import (
    Bytes,
    Ids,
    check_item_count,
    check_tensor,
    is_tensor,
    select_rows,
    to_array,
    to_int_array,
)
from jitreplay.utils.checks import check_choice, check_int
from jitreplay.utils.memory import require_memory
from jitreplay.utils.messages import describe
from jitreplay.utils.recycling import recycled_bytes

_FILLER = 2**12  # numbers that padding is copied from at a time
_ZEROS = np.zeros(0, np.uint8)  # the filler that stands for them


class RaggedArray:
    """Values of any length, as a batch gives a `Ragged` field. Both members are tensors, or both are numpy arrays.

    Indexing selects among the values as it would among `lengths`. One value by itself is a plain array or tensor.

    Args:
        values: Every value end to end, with shape `(entries, *shape)`.
        lengths: Each value's number of entries, which is kept as int64. In a batch it has the batch's shape, and
            `count` as a last axis.
    """

    __slots__ = ("lengths", "values")

    def __init__(self, values: Any, lengths: Any) -> None:
        counts = to_int_array("lengths", lengths)
        if is_tensor(values):
            check_tensor("values", values)
            self.values, self.lengths = values, sys.modules["torch"].tensor(counts, device=values.device)
        else:
            self.values, self.lengths = to_array("values", values), counts
        self._check(counts)

    def _check(self, lengths: Ids) -> int:
        """Returns the longest length. Kernels rely on this, since both members can be changed in place."""
        shape = self.values.shape
        if not shape or (longest := kernels.longest_of(lengths.reshape(-1), shape[0])) < 0:
            raise ValueError(
                f"lengths must be 0 or more, and add up to the first axis of values, whose shape is "
                f"{tuple(self.values.shape)}, but they are {describe(lengths.tolist())}"
            )
        return longest

    def _host_lengths(self) -> tuple[Ids, int]:
        """A copy of them, and the longest."""
        given = self.lengths
        lengths = (given if type(given) is np.ndarray else given.numpy(force=True)).astype(np.int64, "C", "safe")
        return lengths, self._check(lengths)

    def _like_lengths(self, array: NDArray[Any]) -> Any:
        if type(self.lengths) is np.ndarray:
            return array
        tensor = sys.modules["torch"].from_numpy(array)
        return tensor if self.lengths.is_cpu else tensor.to(self.lengths.device)

    def _host_values(self) -> NDArray[Any] | None:
        """None for a tensor that only torch can work on."""
        values = self.values
        if isinstance(values, np.ndarray):
            return np.ascontiguousarray(values)
        try:
            return np.ascontiguousarray(values.numpy()) if values.is_cpu else None
        except (TypeError, RuntimeError):  # a dtype that numpy lacks, or a gradient
            return None

    @property
    def offsets(self) -> Any:
        """Where each value starts, and then the end: flat int64. As int32, attention kernels call it `cu_seqlens`."""
        flat = self.lengths.reshape(-1)
        offsets = flat.new_zeros(len(flat) + 1) if is_tensor(flat) else np.zeros(len(flat) + 1, np.int64)
        offsets[1:] = flat.cumsum(0)
        return offsets

    def padded(self, fill: Any = 0, *, side: str = "right", length: int | None = None) -> Any:
        """One dense array, with an axis after those of `lengths` that is as long as the longest value, or `length`.

        Args:
            fill: The number to pad with, which the dtype must be able to hold.
            side: Where the padding goes: `"right"` or `"left"`.
            length: The size of that axis. It raises if a value is longer.
        """
        lengths, width, on_left = self._layout(side, length)
        shape, values = (*lengths.shape, width, *self.values.shape[1:]), self._host_values()
        if values is None:
            out = self.values.new_full(shape, _as_fill(fill, _numpy_dtype(self.values)).item())
            out[self.mask(side=side, length=width)] = self.values
            return out
        filler = _ZEROS if type(fill) is int and fill == 0 else _bytes(np.full(_FILLER, _as_fill(fill, values.dtype)))
        out = recycled_bytes("a padded array", math.prod(shape) * values.itemsize)
        kernels.pad_rows(_bytes(values), lengths.reshape(-1), _entry(values), width, on_left, filler, out)
        return self._like_lengths(np.ndarray(shape, values.dtype, out))

    def mask(self, *, side: str = "right", length: int | None = None) -> Any:
        """True at the real entries of what `padded` gives with the same arguments.

        Args:
            side: Where the padding goes: `"right"` or `"left"`.
            length: The size of the last axis, by default the longest value's. It raises if a value is longer.
        """
        lengths, width, on_left = self._layout(side, length)
        require_memory("a mask", (lengths.size + 8) * width, "Pad fewer rows at a time.")
        places = self._like_lengths(np.arange(width - 1, -1, -1) if on_left else np.arange(width))
        return places < self.lengths[..., None]

    def _layout(self, side: Any, length: Any) -> tuple[Ids, int, bool]:
        """The lengths on the host, the padded width, and whether the padding goes on the left."""
        on_left = check_choice("side", side, "right", "left") == "left"
        lengths, longest = self._host_lengths()
        width = longest if length is None else check_int("length", length, 0)
        if width < longest:
            raise ValueError(f"length={width:,} would cut a value of {longest:,} entries")
        return lengths, width, on_left

    def flatten(self) -> "RaggedArray":
        """The same values along one axis, as `pack` and `offsets` count them."""
        return new_ragged(self.values, self.lengths.reshape(-1))

    def tolist(self) -> Any:
        """The values as nested lists of Python numbers, with no padding."""
        entries = self.values.tolist()
        return split_up(self._host_lengths()[0], lambda start, stop: entries[start:stop]).tolist()

    def to_nested(self) -> Any:
        """torch's jagged tensor, with a row for each value of `flatten()`. It shares the memory of `values`.

        It needs torch 2.4 or later.
        """
        import torch

        self._host_lengths()
        return torch.nested.nested_tensor_from_jagged(torch.as_tensor(self.values), torch.as_tensor(self.offsets))

    def __len__(self) -> int:
        """The number of rows: the first axis of `lengths`."""
        return len(self.lengths)

    def __iter__(self) -> Iterator[Any]:
        """The rows in turn. Along the last axis of `lengths`, each is a plain array or tensor."""
        if not self.lengths.ndim:
            raise TypeError("this RaggedArray is one value, so it has no rows to iterate over. Use its `values`.")
        lengths, _ = self._host_lengths()
        stops = lengths.sum(tuple(range(1, lengths.ndim))).cumsum().tolist()
        values = (self.values[start:stop] for start, stop in zip([0, *stops], stops, strict=False))
        return values if lengths.ndim == 1 else map(new_ragged, values, self.lengths)

    def __getitem__(self, index: Any) -> Any:
        """The values that `lengths[index]` selects, as a copy. One by itself is a plain array or tensor."""
        selected = select_values(self, index)
        return selected if selected.lengths.ndim else selected.values

    def __reduce__(self) -> Any:
        own = map_ragged(lambda member: member.clone() if is_tensor(member) else member, self)  # not a batch's block
        return RaggedArray, (own.values, own.lengths)

    def __repr__(self) -> str:
        return f"RaggedArray({describe_ragged(self)}, {len(self.values):,} entries)"


def new_ragged(values: Any, lengths: Any) -> RaggedArray:
    """Of members that are known to agree."""
    array = object.__new__(RaggedArray)
    array.values, array.lengths = values, np.asarray(lengths) if isinstance(lengths, np.generic) else lengths
    return array


def map_ragged(function: Callable[[Any], Any], array: RaggedArray) -> RaggedArray:
    return new_ragged(function(array.values), function(array.lengths))


def describe_ragged(array: RaggedArray) -> str:
    axes = [*map(str, array.lengths.shape), "ragged", *map(str, array.values.shape[1:])]
    return f"{str(array.values.dtype).removeprefix('torch.')}[{', '.join(axes)}]"


def host_index(index: Any) -> Any:
    """An index with numpy arrays in place of its tensors."""
    return tuple(map(_host_part, index)) if isinstance(index, tuple) else _host_part(index)


def _host_part(part: Any) -> Any:
    check_item_count("an index", part)
    return to_array("an index", part) if is_tensor(part) or isinstance(part, np.ndarray) else part


def select_values(array: RaggedArray, index: Any) -> RaggedArray:
    """`array[index]`, even if that is one value."""
    lengths, _ = array._host_lengths()
    starts, key = (lengths.cumsum() - lengths.ravel()).reshape(lengths.shape), host_index(index)
    try:
        starts, lengths = np.array(starts[key], order="C").reshape(-1), np.array(lengths[key], order="C")
    except (IndexError, TypeError, ValueError, OverflowError, MemoryError) as error:
        raise IndexError(f"{describe(index)} selects no values of {array}: {error}") from None
    values, total = array._host_values(), int(lengths.sum())
    if values is None:
        flat = lengths.reshape(-1)
        entries = np.repeat(starts - flat.cumsum() + flat, flat) + np.arange(total)
        return new_ragged(select_rows(array.values, array._like_lengths(entries)), array._like_lengths(lengths))
    require_memory("these values", total * _entry(values), "Select fewer at a time.")
    out = np.empty((total, *values.shape[1:]), values.dtype)
    kernels.copy_runs(_bytes(values), starts, lengths.reshape(-1), _entry(values), _bytes(out))
    return new_ragged(array._like_lengths(out), array._like_lengths(lengths))


def concatenate(arrays: Sequence[RaggedArray]) -> RaggedArray:
    """Along the first axis of their lengths."""
    join = sys.modules["torch"].cat if is_tensor(arrays[0].values) else np.concatenate
    return new_ragged(join([array.values for array in arrays]), join([array.lengths for array in arrays]))


def split_up(lengths: Ids, cut: Callable[[int, int], Any]) -> NDArray[Any]:
    """An array of objects, shaped like `lengths`: what `cut` makes of each value's first entry and its end."""
    stops = lengths.cumsum().tolist()
    return np.fromiter(map(cut, [0, *stops], stops), object, lengths.size).reshape(lengths.shape)


def decode(array: RaggedArray, errors: str = "strict") -> NDArray[Any]:
    """The bytes of a `Text` on the host, as an array of `str` objects."""
    data = array.values.tobytes()
    return split_up(array.lengths, lambda start, stop: data[start:stop].decode("utf-8", errors))


def _bytes(array: NDArray[Any]) -> Bytes:
    return array.reshape(-1).view(np.uint8)


def _entry(values: NDArray[Any]) -> int:
    return math.prod(values.shape[1:]) * values.itemsize


def _numpy_dtype(tensor: Any) -> np.dtype[Any]:
    return to_array("values", tensor.new_empty(0, device="cpu")).dtype


def _as_fill(fill: Any, dtype: np.dtype[Any]) -> NDArray[Any]:
    return casting.cast(("fill",), Field((), dtype), fill, ())


def pack(lengths: Any, budget: int) -> list[Ids]:
    """Part values into groups of at most `budget` entries each, as few as first-fit-decreasing needs.

    Args:
        lengths: Integers of any shape, such as a `RaggedArray`'s `lengths`.
        budget: The most entries in one group. A length over it raises.

    Returns:
        For each group, an array of positions in the flattened `lengths`, longest value first. Each position is in one.
    """
    if isinstance(lengths, RaggedArray):
        raise TypeError(f"pack() takes lengths, not {lengths}. Pass its `lengths`.")
    sizes, budget = to_int_array("lengths", lengths).reshape(-1), check_int("budget", budget, 1, 2**62)
    order = np.argsort(-sizes, kind="stable")
    sizes = sizes[order]
    if not len(sizes):
        return []
    if sizes.min() < 0 or sizes.max() > budget:
        wrong = sizes.min() if sizes.min() < 0 else sizes.max()
        raise ValueError(f"each length must be from 0 to the budget of {budget:,}, but one is {wrong:,}")
    most = min(len(sizes), int(2 * sizes.sum(dtype=np.float64) / budget) + 2)  # no two groups are half empty
    groups = np.empty(len(sizes), np.int64)
    kernels.first_fit(sizes, np.full(2 << most.bit_length(), budget, np.int64), groups)
    positions, stops = order[np.argsort(groups, kind="stable")], np.bincount(groups).cumsum().tolist()
    return [positions[start:stop] for start, stop in zip([0, *stops], stops, strict=False)]
