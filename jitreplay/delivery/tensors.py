"""Delivery as torch tensors on the CPU. torch isn't imported before the first batch."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from jitreplay.delivery.base import Delivery
from jitreplay.delivery.batch import Batch, ready_batch, register_pytree
from jitreplay.delivery.exchange import ExchangePool, find_maker
from jitreplay.delivery.pool import BlockPool
from jitreplay.fields.layout import Layout
from jitreplay.kernels.dlpack import make_tensors
from jitreplay.table.plan import Block, Plan
from jitreplay.utils import nests
from jitreplay.utils.nests import label

_TORCH_DTYPES = [np.dtype(name) for name in "? u1 u2 u4 u8 i1 i2 i4 i8 f2 f4 f8 c8 c16".split()]


class TensorDelivery(Delivery):
    _tensor: Any = None

    def accept(self, layout: Layout) -> None:
        for leaf in layout.leaves.values():
            if leaf.field.dtype not in _TORCH_DTYPES:
                raise TypeError(
                    f"{label(leaf.path)} is {leaf.field.dtype}, which torch can't hold. "
                    "Store numbers, or pass output='numpy'."
                )

    @functools.cached_property
    def convert(self) -> Callable[[Any], Any]:  # type: ignore[override]
        import torch

        register_pytree()
        self._int64, self._float32, self._tensor = torch.int64, torch.float32, torch.Tensor
        return torch.from_numpy

    def new_pool(self, plan: Plan) -> BlockPool:
        import torch

        maker = find_maker(torch.Tensor)
        return ExchangePool(plan.finish(), maker) if maker else super().new_pool(plan)

    def deliver(self, plan: Plan, block: Block, weighted: bool) -> Batch:
        keys = plan.extra
        if keys is None:
            return super().deliver(plan, block, weighted)
        made: dict[Any, Any] = {}
        if not make_tensors(block.extra, keys, len(keys) if weighted else len(keys) - 2, made):
            raise MemoryError("torch couldn't make a batch's tensors")
        ids, weights = made.pop("ids", None), made.pop("weights", None)
        fields = nests.fill(plan.nest, iter(made.values())) if plan.names is None else made
        return ready_batch(fields, ids, weights, block.shown_ids, self.convert)

    def wrap_bytes(self, data: Any) -> Any:
        import torch

        return torch.from_numpy(data)

    def locate(self, ids: Any, errors: Any) -> tuple[int, int, int] | None:
        if not type(ids) is type(errors) is self._tensor or ids.dtype is not self._int64:
            return None
        try:
            shape = ids.shape
            if (
                errors.dtype is self._float32
                and (errors.shape == shape or errors.shape == (*shape, 1))
                and ids.is_cpu
                and errors.is_cpu
                and ids.is_contiguous()
                and errors.is_contiguous()
            ):
                found = ids.data_ptr(), errors.data_ptr(), shape.numel()
                return found if found[0] and found[1] else None
        except RuntimeError:  # a sparse or nested tensor, or a transform's wrapper, has no memory of its own
            pass
        return None
