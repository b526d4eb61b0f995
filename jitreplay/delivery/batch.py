"""A batch of steps, as the user receives it."""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from jitreplay.delivery.varying import (
    as_objects,
    describe_varying,
    is_text,
    is_varying,
    map_arrays,
    select_varying,
    shape_and_dtype,
)
from jitreplay.fields.ragged import RaggedArray, new_ragged
from jitreplay.fields.specs import Ragged, Text
from jitreplay.kernels.intrinsics.primitives import int64s_at
from jitreplay.utils import nests
from jitreplay.utils.arrays import Ids, check_item_count, check_tensor, select_rows, to_array
from jitreplay.utils.checks import check_bool, device_name
from jitreplay.utils.extras import needed_by
from jitreplay.utils.markup import batch_card
from jitreplay.utils.messages import describe

_is_a_pytree = False
_registering = threading.RLock()


class Batch(Mapping[str, Any]):
    """A mapping from field names to tensors or arrays, which are attributes too.

    `len` and iteration are over the names. `batch[i]`, slices, index arrays and masks select rows. The buffer never
    touches a batch's memory while anything refers to it.

    Args:
        fields: The tensors or arrays by name, which may be nested.
        ids: Each row's id, for `update_priorities`, `get` and `assign`.
        weights: Each row's float32 importance weight: all ones unless the sampler has priorities.
    """

    # The fields are the instance's `__dict__`, so reading one costs a plain attribute look-up.
    __slots__ = {
        "__dict__": None,
        "__weakref__": None,
        "_convert": None,
        "_host_ids": None,
        "ids": "Each row's id, for `update_priorities`, `get` and `assign`.",
        "weights": "Each row's float32 importance weight: all ones unless the sampler has priorities.",
    }

    def __init__(self, fields: Mapping[str, Any], ids: Any, weights: Any) -> None:
        if not isinstance(fields, dict | Mapping):
            raise TypeError(f"a batch's fields must be a dict of arrays or tensors, not {describe(fields)}")
        self.__dict__ = dict(fields)
        self.ids = self._host_ids = ids
        self.weights = weights
        if not _is_a_pytree and "torch" in sys.modules:
            register_pytree()

    _convert: Callable[[Any], Any]

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    @property
    def batch_size(self) -> int | tuple[int, ...]:
        """The number of rows, or their shape where they don't lie along exactly one axis."""
        shape = tuple(self._host_ids.shape)
        return shape[0] if len(shape) == 1 else shape

    def __getitem__(self, key: Any) -> Any:
        """The field of a name, or a `Batch` of the rows that an integer, a slice, an index array or a mask selects."""
        if isinstance(key, str):
            try:
                return self.__dict__[key]
            except KeyError:
                hint = f"; it is the attribute batch.{key}" if key in ("ids", "weights", "batch_size") else ""
                raise KeyError(f"{key!r} is not among the batch's fields {list(self)}{hint}") from None
        if key is None or key is Ellipsis or (isinstance(key, tuple) and any(part is Ellipsis for part in key)):
            raise TypeError(f"a batch takes a field's name or an index of rows, not {describe(key)}")
        if isinstance(self.ids, np.ndarray) and hasattr(key, "numpy"):
            key = to_array("an index", key)
        for part in key if isinstance(key, tuple) else (key,):
            if not isinstance(part, slice):  # torch.compile can't look for a slice's attributes
                (check_tensor if hasattr(part, "is_meta") else check_item_count)("an index", part)
        try:
            self.ids[key]  # an index with more axes than the rows would cut into the fields
        except (IndexError, TypeError, ValueError, RuntimeError, OverflowError, MemoryError) as error:
            raise IndexError(f"{describe(key)} selects no rows of a batch of {self.batch_size}: {error}") from None

        def select(value: Any) -> Any:
            return select_varying(value, key) if is_varying(value) else select_rows(value, key)

        return Batch(nests.map_leaves(select, self.__dict__), select(self.ids), select(self.weights))

    def __iter__(self) -> Iterator[str]:
        """The fields' names, without `ids` and `weights`."""
        return iter(self.__dict__)

    def __len__(self) -> int:
        """The number of fields. `batch_size` is the number of rows."""
        return len(self.__dict__)

    def __contains__(self, name: object) -> bool:
        """Whether there is a field of this name."""
        return isinstance(name, str) and name in self.__dict__

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __reduce__(self) -> Any:
        own = self._map(_with_own_memory)
        return Batch, (own.__dict__, own.ids, own.weights)

    def __repr__(self) -> str:
        return f"Batch({', '.join([f'batch_size={self.batch_size}', *describe_leaves(self.__dict__)])})"

    def _repr_html_(self) -> str:
        return batch_card(self, _cells)

    def _ipython_key_completions_(self) -> list[str]:
        return list(self)

    def unpack(self, *names: str) -> tuple[Any, ...]:
        """Fields as a tuple, as in `obs, action = batch.unpack("obs", "action")`.

        Args:
            *names: The fields, in the order wanted, by default all. `"ids"` and `"weights"` may be among them.
        """
        fields, values = self.__dict__, []
        for name in names or fields:
            if not isinstance(name, str):
                raise TypeError(f"unpack() takes names, as in unpack('obs', 'action'), not {describe(name)}")
            if name in ("ids", "weights"):
                values.append(getattr(self, name))
            else:
                values.append(fields[name] if name in fields else self[name])
        return tuple(values)

    def numpy(self) -> "Batch":
        """The same batch as numpy arrays, which share the memory of tensors on the CPU."""
        return self._map(lambda value: to_array("a batch's field", value))

    def to(self, device: Any, *, non_blocking: bool = False) -> "Batch":
        """The same batch as tensors on a device. Dtypes never change.

        Args:
            device: A name such as `"cuda:0"`, or a `torch.device`.
            non_blocking: As for `Tensor.to`.
        """
        import torch

        device, non_blocking = usable_device(device), check_bool("non_blocking", non_blocking)
        return self._map(lambda value: torch.as_tensor(value).to(device, non_blocking=non_blocking))

    def to_tensordict(self) -> Any:
        """The same batch as a `TensorDict`, with `ids` and `weights` among its keys. A tuple becomes a dict.

        A `RaggedArray` becomes its `"padded"` and its `"mask"`, and a `Text` a stack of non-tensor data.
        """
        with needed_by("to_tensordict()", extra="torchrl"):
            from tensordict import TensorDict
        batch = self.to("cpu") if isinstance(self.ids, np.ndarray) else self
        content = _with_text_keys({**batch, "ids": batch.ids, "weights": batch.weights}, batch.ids.shape)
        return TensorDict(content, batch_size=batch.ids.shape, device=batch.ids.device)

    def _map(self, function: Callable[[Any], Any]) -> "Batch":
        fields = nests.map_leaves(lambda leaf: map_arrays(function, leaf), self.__dict__)
        return Batch(fields, function(self.ids), function(self.weights))


def usable_device(device: Any) -> Any:
    """A user's device as a `torch.device`, if this machine has it."""
    import torch

    name = device_name(device)
    try:
        return torch.empty(0, device=device if isinstance(device, int) else name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(f"device={describe(device)} can't be used here: {str(error).splitlines()[0]}") from None


def _cells(leaf: Any) -> tuple[str, str]:
    """Its shape and dtype, for a notebook's card."""
    if not (is_varying(leaf) or (hasattr(leaf, "shape") and hasattr(leaf, "dtype"))):
        return "", describe(leaf)
    shape, dtype = shape_and_dtype(leaf)
    if is_text(leaf) and 0 not in shape:
        dtype += f", such as {describe(as_objects(leaf).flat[0])}"
    return str(shape).replace("'", ""), dtype


def _tensordict_entry(leaf: Any, rows: tuple[int, ...]) -> Any:
    from tensordict import NonTensorData, NonTensorStack

    if isinstance(leaf, RaggedArray):
        return {"padded": leaf.padded(), "mask": leaf.mask()}
    if not is_text(leaf):
        return leaf
    if not rows or 0 in rows:
        return NonTensorData(data=leaf, batch_size=rows)
    return NonTensorStack(*(_tensordict_entry(row, rows[1:]) for row in leaf))


def _with_text_keys(nest: Any, rows: tuple[int, ...]) -> Any:
    if not nests.is_container(nest):
        return _tensordict_entry(nest, rows)
    keys = getattr(nest, "_fields", None) or [str(key) for key, _ in nests.children(nest)]
    if len(set(keys)) < len(keys):
        raise ValueError(f"a TensorDict's keys are strings, so it can't tell {describe(list(nest))} apart")
    return {key: _with_text_keys(child, rows) for key, (_, child) in zip(keys, nests.children(nest), strict=True)}


def _with_own_memory(value: Any) -> Any:
    """A tensor is pickled with all of its storage, of which a slice of a batch has only a part."""
    is_part = hasattr(value, "untyped_storage") and value.untyped_storage().nbytes() > value.nbytes
    return value.clone() if is_part else value


def register_pytree() -> None:
    """Tell torch how to take a batch apart, once it has been imported."""
    global _is_a_pytree
    with _registering:
        if not _is_a_pytree and "torch" in sys.modules:
            with contextlib.suppress(ValueError):  # a call that was interrupted, or its handler, has done it
                register_pytree_of(Batch)
            with contextlib.suppress(ValueError):
                _register_ragged_array()
            _is_a_pytree = True


def _register_ragged_array() -> None:
    from torch.utils import _pytree

    _pytree.register_pytree_node(
        RaggedArray,
        lambda array: ([array.values, array.lengths], None),
        lambda members, _: new_ragged(*members),
        serialized_type_name="jitreplay.RaggedArray",
        flatten_with_keys_fn=lambda array: (
            [(_pytree.GetAttrKey(name), getattr(array, name)) for name in ("values", "lengths")],
            None,
        ),
    )


def register_pytree_of(kind: type[Batch]) -> None:
    from torch.utils import _pytree

    def flatten(batch: Batch) -> tuple[list[Any], list[str]]:
        return [*vars(batch).values(), batch.ids, batch.weights], list(batch)

    def flatten_with_keys(batch: Batch) -> tuple[list[tuple[Any, Any]], list[str]]:
        values, names = flatten(batch)
        return list(zip(map(_pytree.GetAttrKey, [*names, "ids", "weights"]), values, strict=True)), names

    def unflatten(values: Iterable[Any], names: list[str]) -> Batch:
        *fields, ids, weights = values
        return Batch(dict(zip(names, fields, strict=True)), ids, weights)

    name = f"jitreplay.{kind.__name__}"
    _pytree.register_pytree_node(
        kind, flatten, unflatten, serialized_type_name=name, flatten_with_keys_fn=flatten_with_keys
    )


def describe_leaves(nest: Any) -> list[str]:
    """`name: dtype[shape]` for each leaf of a nest of fields, arrays or tensors."""
    return [f"{nests.dotted(path)}: {describe_leaf(leaf)}" for path, leaf in nests.leaves(nest)]


def describe_leaf(leaf: Any) -> str:
    if is_varying(leaf):
        return describe_varying(leaf)
    if isinstance(leaf, Ragged | Text):
        return repr(leaf)
    if getattr(leaf, "dtype", None) is not None and leaf.shape is not None:
        return f"{str(leaf.dtype).removeprefix('torch.')}{list(leaf.shape)}"
    return describe(leaf)


def host_ids(batch: Batch) -> Any:
    """A batch's ids, without the trip to a device and back that `batch.ids` may take."""
    return batch._host_ids


def converter_of(batch: Batch) -> Callable[[Any], Any] | None:
    """What made a buffer's batch from arrays."""
    return getattr(batch, "_convert", None)


def new_batch(fields: dict[str, Any], ids: Any, weights: Any, on_host: Any, convert: Callable[[Any], Any]) -> Batch:
    """A buffer's batch, which owns `fields`. `on_host` is its ids again."""
    batch = object.__new__(Batch)
    batch.__dict__ = fields
    batch.ids, batch.weights, batch._host_ids, batch._convert = ids, weights, on_host, convert
    return batch


@functools.cache
def slot_words() -> Ids:
    """The words of a batch that hold what `new_batch` takes after the fields, for a kernel that does the same."""
    marks: list[Any] = [object() for _ in range(4)]
    batch = new_batch({}, *marks)
    words = int64s_at(id(batch), Batch.__basicsize__ // 8).tolist()
    return np.array([words.index(id(mark)) for mark in marks], np.int64)
