"""`transfer="copy"`: the host fills one pinned block, which is sent to the device once."""

import functools
import math
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from jitreplay.delivery.batch import Batch, new_batch, register_pytree, usable_device
from jitreplay.delivery.pool import BlockPool
from jitreplay.delivery.tensors import TensorDelivery
from jitreplay.delivery.varying import map_arrays
from jitreplay.fields.layout import Layout
from jitreplay.storage import aligned_zeros
from jitreplay.table.plan import Block, Part, Plan
from jitreplay.table.table import Table
from jitreplay.utils import nests
from jitreplay.utils.arrays import Bytes
from jitreplay.utils.nests import Path, label


class Cut(NamedTuple):
    """Where a field lies among the bytes on a device, counted in its own items."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


def torch_dtype(dtype: np.dtype[Any]) -> torch.dtype:
    return getattr(torch, dtype.name)


def cut_at(offset: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Cut:
    strides = tuple(max(math.prod(shape[axis + 1 :]), 1) for axis in range(len(shape)))
    return Cut(torch_dtype(dtype), shape, strides, offset // dtype.itemsize)


def cut_up(data: Tensor, cuts: dict[Any, Cut]) -> dict[Any, Tensor]:
    """Views of `data`."""
    typed = {dtype: data.view(dtype) for dtype in {cut.dtype for cut in cuts.values()}}
    return {key: typed[cut.dtype].as_strided(cut.shape, cut.strides, cut.offset) for key, cut in cuts.items()}


def copy_out(data: Tensor, cuts: dict[Any, Cut]) -> dict[Any, Tensor]:
    """Fields with memory of their own: `torch.compile` can't change one of several dtypes that share a storage."""
    return {key: view.clone() for key, view in cut_up(data, cuts).items()}


class Stage:
    """Host memory to send from, which may be filled again only once its last copy has ended.

    Attributes:
        arrived: What the device holds of the batch that was last filled in here, if it is already on its way.
    """

    def __init__(self, nbytes: int, device: torch.device) -> None:
        self._device = device
        self._event: Any = None
        self.tensor = torch.from_numpy(aligned_zeros(nbytes))
        if device.type == "cuda":
            with suppress(RuntimeError):  # if no more pages can be locked, the copy blocks instead
                self.tensor, self._event = self.tensor.pin_memory(), torch.cuda.Event()  # type: ignore[no-untyped-call]
        self.memory: Bytes = self.tensor.numpy()
        self.arrived: dict[Any, Tensor] | None = None

    def is_free(self) -> bool:
        return self._event is None or self._event.query()

    def wait(self) -> None:
        if self._event is not None:
            self._event.synchronize()

    def send(self, nbytes: int | None = None) -> Tensor:
        source = self.tensor if nbytes is None else self.tensor[:nbytes]
        sent = source.to(self._device, non_blocking=self._event is not None, copy=True)
        if self._event is not None:
            self._event.record(torch.cuda.current_stream(self._device))
        return sent


class StagingPool(BlockPool):
    """No batch refers to these blocks, so each is free as soon as it has been sent."""

    def __init__(self, plan: Plan, device: torch.device) -> None:
        super().__init__(plan)
        self._device = device
        self._staged: list[Block] = []

    @property
    def nbytes(self) -> int:
        return len(self._staged) * self.plan.nbytes

    def take(self, queued: int = 0) -> Block:
        staged = self._staged
        if staged and (staged[0].extra.is_free() or len(staged) >= self.most):
            block = staged.pop(0)
            block.extra.wait()
        else:
            stage = Stage(self.plan.nbytes, self._device)
            block = Block(self.plan, stage.memory)
            block.extra = stage
            block.weights.fill(1)
        block.extra.arrived = None
        staged.append(block)
        return block


class CopyDelivery(TensorDelivery):
    """Everything is queued on the device's current stream. It works with the CPU as the device too."""

    fills_in_place = False

    def __init__(self, table: Table, device: Any) -> None:
        register_pytree()
        self.table = table
        self.device = usable_device(device)
        self.is_cuda = self.device.type == "cuda"
        self.convert = functools.partial(_send, self.device)

    def accept(self, layout: Layout) -> None:
        super().accept(layout)
        for leaf in layout.leaves.values():
            if self.device.type == "mps" and leaf.entry.dtype in (np.float64, np.complex128):
                raise TypeError(
                    f"{label(leaf.path)} is {leaf.entry.dtype}, which MPS can't hold. "
                    "Declare it in single precision, or pass device='cpu'."
                )

    def new_pool(self, plan: Plan) -> BlockPool:
        return StagingPool(plan.finish(), self.device)

    def cuts_of(self, plan: Plan) -> dict[Path | str, Cut]:
        if plan.extra is None:
            parts: dict[Any, Part] = {"ids": plan.ids, "weights": plan.weights}
            parts.update(plan.outputs)
            plan.extra = {key: cut_at(part.offset, part.shape, part.dtype) for key, part in parts.items()}
        return plan.extra

    def deliver(self, plan: Plan, block: Block, weighted: bool) -> Batch:
        stage = block.extra
        if stage is None and not weighted:
            block.weights.fill(1)
        if stage is not None and stage.arrived is not None:
            arrived, stage.arrived = stage.arrived, None
        else:
            arrived = copy_out(self.convert(block.memory) if stage is None else stage.send(), self.cuts_of(plan))
        fields = nests.fill(plan.nest, map(arrived.__getitem__, plan.paths))
        batch = new_batch(fields, arrived["ids"], arrived["weights"], block[plan.ids].copy(), self.convert)
        return self.completed(batch, plan, block) if plan.ragged or plan.has_columns else batch

    def stream(self) -> Any:
        return torch.cuda.current_stream(self.device) if self.is_cuda else None

    def follow(self, stream: Any) -> None:
        if stream is not None:
            torch.cuda.set_device(self.device)  # a new thread starts on the first GPU, and would make a context there
            torch.cuda.set_stream(stream)

    def finish(self) -> None:
        if self.is_cuda:
            torch.cuda.synchronize(self.device)

    def take_over(self, batch: Batch, stream: Any) -> None:
        if stream is not None and (current := self.stream()) != stream:
            current.wait_stream(stream)
            for _, leaf in nests.leaves((vars(batch), batch.ids, batch.weights)):
                map_arrays(lambda tensor: tensor.record_stream(current), leaf)


def _send(device: torch.device, array: Any) -> Tensor:
    return torch.from_numpy(array).to(device, copy=True)
