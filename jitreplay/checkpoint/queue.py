"""The batches that an iterator has drawn ahead. They are saved whole, since their steps may have left the buffer."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jitreplay.delivery.batch import Batch
from jitreplay.delivery.varying import encode, is_text, is_varying, map_arrays
from jitreplay.engine.prefetching import MAX_PREFETCH
from jitreplay.engine.reader import Reader
from jitreplay.fields.declaring import declare
from jitreplay.fields.layout import MAX_LEAVES, Layout
from jitreplay.fields.ragged import RaggedArray, decode
from jitreplay.fields.serializing import read_nest, write_nest
from jitreplay.fields.specs import Field
from jitreplay.samplers.base import TooFewError
from jitreplay.utils import nests
from jitreplay.utils.arrays import Bytes
from jitreplay.utils.checks import batch_shape, check_bool, check_int
from jitreplay.utils.stored import as_checkpoint_error, check_list

QUEUE = "queue"  # the array's name


def pack_queue(reader: Reader) -> tuple[dict[str, Any] | None, Bytes]:
    """What the manifest says of a reader's queue, if it holds anything, and the bytes."""
    described, data = [], [np.zeros(0, np.uint8)]
    if reader.queue:
        reader.delivery.finish()
    for batch in reader.queue.copy():
        if isinstance(batch, TooFewError):
            continue
        if not isinstance(batch, Batch):  # the error that a draw raised
            break
        description, arrays = _pack_batch(batch.numpy())
        described.append(description)
        data += [array.ravel().view(np.uint8) for array in arrays]
    queue = {"size": reader.queued_size, "batches": described} if described else None
    return queue, np.concatenate(data)


def _pack_batch(batch: Batch) -> tuple[dict[str, Any], list[Any]]:
    """A leaf that varies in length has its lengths among the fields, and its values after the weights."""
    dense, values, ragged = [], [], []
    for number, (_, leaf) in enumerate(nests.leaves(vars(batch))):
        if is_varying(leaf):
            array = encode(leaf) if is_text(leaf) else leaf
            ragged.append({"leaf": number, "text": is_text(leaf), "values": write_nest(_field_of(array.values))})
            values.append(array.values)
            leaf = array.lengths
        dense.append(leaf)
    description = {"shape": batch.ids.shape, "fields": write_nest(nests.fill(vars(batch), map(_field_of, dense)))}
    return description | ({"ragged": ragged} if ragged else {}), [*dense, batch.ids, batch.weights, *values]


def _field_of(array: Any) -> Field:
    return Field(array.shape, array.dtype)


class _Values(NamedTuple):
    leaf: int  # its position among the batch's leaves
    is_text: bool
    field: Field


class _QueuedBatch(NamedTuple):
    dense: tuple[dict[str, Any], Field, Field]  # its fields, ids and weights
    ragged: list[_Values]

    @property
    def arrays(self) -> list[Field]:
        return [field for _, field in nests.leaves(self.dense)] + [values.field for values in self.ragged]

    @property
    def nbytes(self) -> int:
        return sum(field.nbytes for field in self.arrays)

    def unpack(self, data: Bytes, reader: Reader) -> Batch:
        """The batch whose bytes lie at the start of `data`, as this reader delivers it."""
        leaves: list[Any] = []
        for field in self.arrays:
            leaves.append(data[: field.nbytes].copy().view(field.dtype).reshape(field.shape))
            data = data[field.nbytes :]
        entries = self.arrays
        for values in reversed(self.ragged):  # each takes the place of its lengths
            with as_checkpoint_error("a queued batch"):
                array = RaggedArray(leaves.pop(), leaves[values.leaf])
                leaves[values.leaf] = decode(array).tolist() if values.is_text else array
            entries[values.leaf] = values.field
        reader.delivery.accept(Layout(nests.fill(self.dense[0], iter(entries))))
        return Batch(*nests.fill(self.dense, (map_arrays(reader.delivery.convert, leaf) for leaf in leaves)))


@dataclass(frozen=True)
class Queue:
    size: int | tuple[int, ...]
    batches: list[_QueuedBatch]

    def unpack(self, data: Bytes, reader: Reader) -> None:
        reader.queued_size = self.size
        for batch in self.batches:
            reader.queue.append(batch.unpack(data, reader))
            data = data[batch.nbytes :]


def read_queue(stored: Any, nbytes: int) -> Queue:
    shape, batches = batch_shape(stored["size"]), []
    for batch in check_list(stored["batches"], MAX_PREFETCH + 1):
        ids = Field(batch_shape(batch["shape"]), np.int64)
        fields = declare(read_nest(batch["fields"], 0))
        leaves = [field for _, field in nests.leaves(fields)]
        if not all(isinstance(field, Field) and field.shape[: len(shape)] == ids.shape for field in [*leaves, ids]):
            raise ValueError("a queued batch's fields don't have its shape")
        ragged = _read_values(batch.get("ragged", []), leaves)
        batches.append(_QueuedBatch((fields, ids, Field(ids.shape, np.float32)), ragged))
    if sum(batch.nbytes for batch in batches) != nbytes:
        raise ValueError(f"the queued batches don't take the {nbytes:,} bytes that were saved for them")
    return Queue(shape if len(shape) > 1 else shape[0], batches)


def _read_values(stored: Any, leaves: list[Field]) -> list[_Values]:
    found: list[_Values] = []
    for each in check_list(stored, MAX_LEAVES):
        leaf = check_int(
            "a queued batch's ragged leaf", each["leaf"], found[-1].leaf + 1 if found else 0, len(leaves) - 1
        )
        is_text, field = check_bool("text", each["text"]), read_nest(each["values"], 0)
        if leaves[leaf].dtype != np.int64 or not isinstance(field, Field) or not field.shape or 0 in field.shape[1:]:
            raise ValueError("a queued batch's ragged field needs int64 lengths, and an array of entries")
        if is_text and field != Field(field.shape[0], np.uint8):
            raise ValueError(f"a queued batch's text must be bytes, not {field}")
        found.append(_Values(leaf, is_text, field))
    return found
