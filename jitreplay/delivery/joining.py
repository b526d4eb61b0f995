"""Join the rows of several batches into one, in a given order, as arrays or as tensors on any device."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jitreplay.delivery.batch import Batch, converter_of
from jitreplay.delivery.varying import is_varying, join_varying
from jitreplay.utils import nests
from jitreplay.utils.arrays import Ids, select_rows
from jitreplay.utils.nests import Path

WEIGHTS: Path = ("weights",)  # no field may take this name

_LARGE = 2**16  # from this many bytes, one scatter beats the two plain copies of joining and shuffling


class SourceRows(NamedTuple):
    """One draw from one source, with its ids tagged and its rows along one axis."""

    source: int
    batch: Batch
    leaves: dict[Path, Any]
    ids: Ids


def device_of(leaf: Any) -> Any:
    """A tensor's device, or None for an array."""
    return None if isinstance(leaf, np.ndarray) else leaf.device


def join(parts: list[SourceRows], order: Ids) -> Batch:
    """The batch whose rows are those at `order` in the parts, laid end to end."""
    first = parts[0]
    device = device_of(first.leaves[WEIGHTS])
    convert = _converter(first.batch, device)
    joined, order_on_device = [], None
    for path in first.leaves:
        pieces = [part.leaves[path] for part in parts]
        if not hasattr(pieces[0], "dtype") and is_varying(pieces[0]):
            joined.append(join_varying(pieces, order))
        elif device is None:
            joined.append(_join_arrays(pieces, order))
        elif (arrays := _host_arrays(pieces)) is not None:
            joined.append(convert(_join_arrays(arrays, order)))
        else:
            if order_on_device is None:
                order_on_device = convert(order)
            joined.append(_join_tensors(pieces, order_on_device))
    values = iter(joined)
    fields = {
        key: next(values) if (key,) in first.leaves else nests.fill(nest, values)
        for key, nest in vars(first.batch).items()
    }
    ids = np.concatenate([part.ids for part in parts]).take(order)
    sources = np.array([part.source for part in parts], np.int64).repeat([len(part.ids) for part in parts])
    fields["source"] = convert(sources.take(order))
    return Batch(fields, convert(ids), next(values))


def _converter(batch: Batch, device: Any) -> Callable[[Any], Any]:
    """What makes an array the same kind of thing as the batch's fields. A buffer's batch carries a quick one."""
    if device is None:
        return np.asarray
    return converter_of(batch) or (lambda array: Batch({}, array, array[:0]).to(device).ids)


def _host_arrays(tensors: list[Any]) -> list[NDArray[Any]] | None:
    try:
        return [tensor.numpy() for tensor in tensors] if tensors[0].is_cpu else None
    except (TypeError, RuntimeError):  # a dtype that numpy lacks, or a gradient
        return None


def _join_arrays(arrays: list[NDArray[Any]], order: Ids) -> NDArray[Any]:
    first = arrays[0]
    if not len(first) or first.nbytes // len(first) * order.size < _LARGE:
        return np.concatenate(arrays, dtype=first.dtype).take(order, axis=0)
    places = np.empty(order.size, np.int64)
    places[order.ravel()] = np.arange(order.size)
    return scatter(arrays, places, order.shape)


def scatter(arrays: Sequence[NDArray[Any]], places: Ids, shape: tuple[int, ...]) -> NDArray[Any]:
    """The arrays' rows, laid end to end, each moved to its place among rows of that leading shape."""
    joined, start = np.empty((len(places), *arrays[0].shape[1:]), arrays[0].dtype), 0
    for array in arrays:
        joined[places[start : start + len(array)]] = array
        start += len(array)
    return joined.reshape(*shape, *joined.shape[1:])


def _join_tensors(tensors: list[Any], order: Any) -> Any:
    joined, start = tensors[0].new_empty((order.numel(), *tensors[0].shape[1:])), 0
    for tensor in tensors:
        joined[start : start + len(tensor)] = tensor
        start += len(tensor)
    return select_rows(joined, order)
