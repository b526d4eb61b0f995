"""Delivery as numpy arrays, which the other deliveries refine."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jitreplay.delivery.batch import Batch, new_batch
from jitreplay.delivery.forms import array_maker, batch_form
from jitreplay.delivery.pool import BlockPool
from jitreplay.fields import casting
from jitreplay.fields.layout import Layout
from jitreplay.fields.ragged import decode, new_ragged
from jitreplay.fields.specs import Text
from jitreplay.kernels.batches import BatchForm, make_batch
from jitreplay.kernels.compiler.tasks import Task
from jitreplay.kernels.interpreter import AVAILABLE
from jitreplay.table.plan import Block, Plan
from jitreplay.utils import nests
from jitreplay.utils.arrays import Bytes


class Delivery:
    """Hands out a block's arrays without copying. Each batch gets new array objects, which it may alter at will."""

    device: Any = "cpu"
    #: Whether a batch is made over its block, which a kernel can then do.
    fills_in_place = AVAILABLE
    #: Whether filling a block takes the table's lock.
    locks_table = False
    convert: Callable[[Any], Any] = staticmethod(np.ndarray.view)

    def accept(self, layout: Layout) -> None:
        """Refuse fields that can't be delivered."""

    def new_pool(self, plan: Plan) -> BlockPool:
        """Finish a plan for samples, and make the pool of its blocks."""
        plan.finish()
        if self.fills_in_place:
            plan.extra = batch_form(plan.nest, [*plan.shown, plan.ids, plan.weights], self._maker(), self.convert)
        return BlockPool(plan)

    def _maker(self) -> Task:
        return array_maker()

    def deliver(self, plan: Plan, block: Block, weighted: bool) -> Batch:
        """A batch from a filled block, which is from `new_pool`, or is a plain one that the host filled alone."""
        if not weighted:
            block.weights.fill(1)
        batch = self._dense_batch(plan, block)
        return self.completed(batch, plan, block) if plan.ragged or plan.has_columns else batch

    def completed(self, batch: Batch, plan: Plan, block: Block) -> Batch:
        """Put the values of ragged fields in the place of their lengths, and add the columns of custom views."""
        fields = vars(batch)
        for leaf in plan.layout.ragged:
            if leaf.path[0] in fields:
                part = plan.outputs[leaf.path]
                if isinstance(leaf.ragged, Text):
                    value = decode(block.ragged(part)).tolist()
                else:
                    value = new_ragged(self.convert(block.values[part.number]), nests.at(fields, leaf.path))
                nests.put(fields, leaf.path, value)
        block.values.clear()
        for name, column in block.columns.items():
            fields[name] = nests.map_leaves(
                lambda array: self.convert(array.reshape(plan.shape + array.shape[1:])), column
            )
        if plan.has_columns and plan.names is not None and block.ids.size:
            casting.match(dict.fromkeys(fields), dict.fromkeys(plan.names), partial=True)
            batch.__dict__ = {name: fields[name] for name in plan.names}
        return batch

    def _dense_batch(self, plan: Plan, block: Block) -> Batch:
        if isinstance(plan.extra, BatchForm):
            batch = make_batch(plan.extra, id(block.owner), plan.shape[0])
            if isinstance(batch, Batch):
                return batch
        *values, ids, weights = (self.convert(block.show(part)) for part in [*plan.shown, plan.ids, plan.weights])
        return new_batch(nests.fill(plan.nest, iter(values)), ids, weights, ids, self.convert)

    def stream(self) -> Any:
        """What a thread that delivers on this one's behalf must know."""

    def follow(self, stream: Any) -> None:
        """Have this thread deliver as the one that called `stream` would."""

    def take_over(self, batch: Batch, stream: Any) -> None:
        """Make a batch that was delivered on `stream` safe to use here and now."""

    def finish(self) -> None:
        """Wait until every batch has arrived, on whichever stream."""

    def free_device_memory(self) -> None:
        """Free the memory on a device that can be filled again from the host."""

    def wrap_bytes(self, data: Bytes) -> Any:
        """New bytes in a form that `torch.load` accepts by default."""
        return data.tobytes()
