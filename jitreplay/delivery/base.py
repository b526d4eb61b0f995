"""Delivery as numpy arrays, which the other deliveries refine."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jitreplay.delivery.batch import Batch, lazy_batch
from jitreplay.delivery.pool import BlockPool
from jitreplay.fields.layout import Layout
from jitreplay.table.plan import Block, Plan
from jitreplay.utils import nests
from jitreplay.utils.arrays import Bytes


class Delivery:
    """Hands out a block's arrays without copying. Each batch gets new array objects, which it may alter at will."""

    device: Any = "cpu"
    convert: Callable[[Any], Any] = staticmethod(np.ndarray.view)

    def accept(self, layout: Layout) -> None:
        """Refuse fields that can't be delivered."""

    def new_pool(self, plan: Plan) -> BlockPool:
        """Finish a plan for samples, and make the pool of its blocks."""
        return BlockPool(plan.finish())

    def deliver(self, plan: Plan, block: Block, weighted: bool) -> Batch:
        """A batch from a filled block, which is from `new_pool`, or is a plain one that the host filled alone."""
        convert = self.convert
        if plan.names is None:
            fields = nests.fill(plan.nest, map(convert, block.shown))
        else:
            fields = dict(zip(plan.names, map(convert, block.shown)))  # noqa: B905 (the keyword costs more than the zip)
        return lazy_batch(fields, block.shown_ids, block.shown_weights if weighted else None, convert)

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

    def locate(self, ids: Any, errors: Any) -> tuple[int, int, int] | None:
        """The addresses and length of int64 ids and float32 errors, if they can be read where they lie."""
        return None
