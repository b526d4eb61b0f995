"""The batches that an iterator has drawn ahead. They are saved whole, since their steps may have left the buffer."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from jitreplay.delivery.batch import Batch
from jitreplay.engine.prefetching import MAX_PREFETCH
from jitreplay.engine.reader import Reader
from jitreplay.fields.declaring import declare
from jitreplay.fields.layout import Layout
from jitreplay.fields.serializing import read_nest, write_nest
from jitreplay.fields.specs import Field
from jitreplay.samplers.base import TooFewError
from jitreplay.utils import nests
from jitreplay.utils.arrays import Bytes
from jitreplay.utils.checks import batch_shape
from jitreplay.utils.stored import check_list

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
        host = batch.numpy()
        fields = nests.map_leaves(lambda array: Field(array.shape, array.dtype), vars(host))
        described.append({"shape": host.ids.shape, "fields": write_nest(fields)})
        data += [array.ravel().view(np.uint8) for _, array in nests.leaves((vars(host), host.ids, host.weights))]
    queue = {"size": reader.queued_size, "batches": described} if described else None
    return queue, np.concatenate(data)


@dataclass(frozen=True)
class Queue:
    size: int | tuple[int, ...]
    batches: list[tuple[dict[str, Any], Field, Field]]  # each one's fields, ids and weights

    def unpack(self, data: Bytes, reader: Reader) -> None:
        reader.queued_size = self.size
        for batch in self.batches:
            reader.delivery.accept(Layout(batch[0]))
            values = []
            for _, field in nests.leaves(batch):
                array = data[: field.nbytes].copy().view(field.dtype).reshape(field.shape)
                data = data[field.nbytes :]
                values.append(reader.delivery.convert(array))
            reader.queue.append(Batch(*nests.fill(batch, iter(values))))


def read_queue(stored: Any, nbytes: int) -> Queue:
    shape, batches = batch_shape(stored["size"]), []
    for batch in check_list(stored["batches"], MAX_PREFETCH + 1):
        ids = Field(batch_shape(batch["shape"]), np.int64)
        batches.append((declare(read_nest(batch["fields"], 0)), ids, Field(ids.shape, np.float32)))
        if any(field.shape[: len(shape)] != ids.shape for _, field in nests.leaves(batches[-1])):
            raise ValueError("a queued batch's fields don't have its shape")
    if sum(field.nbytes for _, field in nests.leaves(tuple(batches))) != nbytes:
        raise ValueError(f"the queued batches don't take the {nbytes:,} bytes that were saved for them")
    return Queue(shape if len(shape) > 1 else shape[0], batches)
