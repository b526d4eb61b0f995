"""What a mix requires of its sources, and of the batches that they give."""

from typing import Any, NamedTuple

import numpy as np

from jitreplay.buffer.calls import ReadCalls, config_of, reader_of
from jitreplay.delivery.batch import Batch, host_ids
from jitreplay.delivery.joining import WEIGHTS, SourceRows, device_of
from jitreplay.delivery.tags import SOURCE, tag_step_ids
from jitreplay.delivery.varying import reshape_rows, shape_and_dtype
from jitreplay.engine import gating
from jitreplay.samplers.fifo import blocks
from jitreplay.utils import nests
from jitreplay.utils.arrays import shape_of, to_int_array
from jitreplay.utils.messages import describe
from jitreplay.utils.nests import Path, label

_ALIKE = "The sources of a mix need the same fields and views."


def check_source(name: str, source: Any) -> None:
    if not all(callable(getattr(source, method, None)) for method in ("sample", "update_priorities")):
        raise TypeError(f"source {name!r} must have sample() and update_priorities(), but is {describe(source)}")
    _refuse_source_field(name, getattr(source, "fields", ()))


def optional_call(name: str, source: Any, call: str) -> Any:
    """A method that a source needs only once the mix's own is called."""
    method = getattr(source, call, None)
    if not callable(method):
        raise TypeError(f"a mix's {call}() needs that of source {name!r}, but {type(source).__name__} has none")
    return method


def _refuse_source_field(name: str, fields: Any) -> None:
    if "source" in fields:
        raise ValueError(f"source {name!r} has a field named 'source', which a mix's batches use. Rename the field.")


def is_plain_buffer(source: Any) -> bool:
    """Whether its batches are known to have ids in range, no gradients, and no `step_ids` but a view's."""
    sample = source.sample
    return getattr(sample, "__func__", None) is ReadCalls.sample and "step_ids" not in sample.__self__.fields


def uses_steps_up(source: Any) -> bool:
    return isinstance(source, ReadCalls) and gating.uses_steps_up(source.sampler, config_of(source).expire)


def waits_for_steps(source: Any) -> bool:
    return isinstance(source, ReadCalls) and blocks(source.sampler)


def rehearse(source: Any, counts: list[int]) -> None:
    """Raise what batches of these sizes would, as far as the source can be asked."""
    if isinstance(source, ReadCalls) and any(counts):
        gating.rehearse(reader_of(source), counts)


class Draw(NamedTuple):
    position: int
    batch: Batch
    rows: int  # along its first axis


def checked_draw(name: str, position: int, batch: Any, shape: tuple[int, ...]) -> Draw:
    """What a source gave when asked for this shape. A flat batch may be short."""
    if not isinstance(batch, Batch):
        raise TypeError(f"source {name!r} must give a jitreplay.Batch, not {describe(batch)}")
    given = shape_of("ids", host_ids(batch))
    if given != shape and not (len(given) == len(shape) == 1 and 0 < given[0] < shape[0]):
        size = shape if len(shape) > 1 else shape[0]
        raise ValueError(f"source {name!r} was asked for a batch of {size}, but gave one of {batch.batch_size}")
    return Draw(position, batch, given[0])


def rows_of(name: str, source: Any, draw: Draw) -> SourceRows:
    """Check a draw's ids and tag them."""
    position, batch, _ = draw
    _refuse_source_field(name, vars(batch))
    ids = to_int_array("ids", host_ids(batch))  # `batch.ids` would go to the device and back
    if ids.size and (ids + 1).view(np.uint64).max() > 2**SOURCE.shift:  # one pass for both bounds
        raise ValueError(
            f"source {name!r} must give ids from -1 to 2**{SOURCE.shift} - 1, not {describe(ids.tolist())}"
        )
    leaves: dict[Path, Any] = {}
    for key, value in vars(batch).items():
        if hasattr(value, "dtype"):  # far quicker than finding that it is no container
            leaves[key,] = value
        else:
            leaves.update(nests.leaves(value, (key,)))
    leaves[WEIGHTS] = batch.weights
    bits = SOURCE.bits_for(position)
    if "step_ids" in batch:  # a buffer's `fields` is a copy, which takes time
        tag_step_ids(leaves, bits, getattr(source, "fields", ()))
    if ids.ndim > 1:
        leaves = {path: reshape_rows(leaf, 2, (ids.size,)) for path, leaf in leaves.items()}
    return SourceRows(position, batch, leaves, ids.ravel() | bits)


def require_alike(names: tuple[str, ...], first: SourceRows, other: SourceRows) -> None:
    """Refuse rows that could only be joined by casting or broadcasting."""
    a, b = names[first.source], names[other.source]
    here, there = device_of(first.leaves[WEIGHTS]), device_of(other.leaves[WEIGHTS])
    if here != there:
        raise ValueError(
            f"source {a!r} gives {_output(here)}, but {b!r} gives {_output(there)}. Give them one output and device."
        )
    if first.leaves.keys() != other.leaves.keys():
        path = min(first.leaves.keys() ^ other.leaves.keys(), key=str)
        has, lacks = (a, b) if path in first.leaves else (b, a)
        raise ValueError(f"source {has!r} gives {label(path)}, but {lacks!r} doesn't. {_ALIKE}")
    for path, x in first.leaves.items():
        y = other.leaves[path]
        are_dense = hasattr(x, "dtype") and hasattr(y, "dtype")
        if (x.dtype != y.dtype or x.shape[1:] != y.shape[1:]) if are_dense else _row(x) != _row(y):
            raise ValueError(f"{label(path)} is {_row(x)} in source {a!r}, but {_row(y)} in {b!r}. {_ALIKE}")


def _output(device: Any) -> str:
    return "numpy arrays" if device is None else f"tensors on {device}"


def _row(leaf: Any) -> str:
    shape, dtype = shape_and_dtype(leaf)
    return f"{dtype}[{', '.join(map(str, shape[1:]))}]"
