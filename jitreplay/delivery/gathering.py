"""What `"direct"` and `"mirror"` share: the host picks the rows and runs the views, and the device gathers."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from jitreplay.delivery.pool import BlockPool
from jitreplay.delivery.staging import CopyDelivery, StagingPool, copy_out, cut_at, cut_up, torch_dtype
from jitreplay.fields.layout import Layout, Leaf
from jitreplay.kernels.rows import find_rows
from jitreplay.table.frames import FramePool
from jitreplay.table.plan import Block, Part, Plan
from jitreplay.table.snapshot import Snapshot
from jitreplay.utils.arrays import Ids
from jitreplay.utils.nests import Path, label

_WORDS = {8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.uint8}
_WIDE = 512  # bytes from which a field gets a gather of its own
_MOST_JOINED = 2**21  # bytes of a joint gather, which last until its fields are copied out

_Read = tuple[Leaf, Part]  # a field, and the ids that it is read at


class _Gather(NamedTuple):
    """Some of a batch's rows, and the bytes of each that hold these fields."""

    rows: slice
    columns: slice
    reads: list[_Read]

    @property
    def nbytes(self) -> int:
        return (self.rows.stop - self.rows.start) * (self.columns.stop - self.columns.start)


def _word_size(*sizes: int) -> int:
    return math.gcd(8, *sizes)


def _as_table(data: Tensor, count: int, width: int, word: int) -> Tensor:
    """The first `count` rows of `width` bytes, as words."""
    return data[: count * width].view(_WORDS[word]).view(count, width // word)


class GatheringDelivery(CopyDelivery, ABC):
    _last_stream: Any = None

    @abstractmethod
    def catch_up(self, snapshot: Snapshot) -> None:
        """Make every step of the snapshot readable by the device.

        It must go by the snapshot's ends: a writer raises the version only after its steps can be seen.
        """

    @abstractmethod
    def rows(self) -> Tensor:
        """The bytes of the rows, with the row of zeros, as the device sees them."""

    @abstractmethod
    def frames(self, pool: FramePool) -> Tensor:
        """The bytes of a pool's frames, as the device sees them. The first frame is zeros."""

    def renumber(self, pool: FramePool, chunks: Ids) -> None:
        """Turn the numbers of a pool's chunks into those of `frames(pool)`."""

    def guarded(self, launch: Callable[[], None], count_lost: Callable[[], int]) -> int:
        """Launch a gather of steps that were held a moment ago. Returns how many of them it may find overwritten."""
        launch()
        return 0

    def accept(self, layout: Layout) -> None:
        super().accept(layout)
        if layout.ragged:
            raise ValueError(
                f"{label(layout.ragged[0].path)} varies in length, so only the host can gather it. Use transfer='copy'."
            )

    def new_pool(self, plan: Plan) -> BlockPool:
        plan.finish(lambda leaf: leaf.field.nbytes > 0 and not (leaf.frames and leaf.frames.compress))
        if plan.deferred:
            with torch.inference_mode(False):
                plan.steps = [_DeviceGather(self, plan)]
        return StagingPool(plan, self.device)

    def follow_stream(self) -> None:
        """Order what comes next after all earlier work of this delivery, if the caller has changed streams."""
        last, self._last_stream = self._last_stream, self.stream()
        if last is not None and last != self._last_stream:  # a torch stream is never unequal to None
            last.synchronize()


class _DeviceGather:
    """The one step of a plan with deferred fields. It sends the block, and leaves the batch in the block's stage.

    Narrow fields that lie side by side come from one gather, whichever ids they are read at. Each is then copied out,
    so that it has memory of its own.
    """

    def __init__(self, delivery: GatheringDelivery, plan: Plan) -> None:
        self._delivery, self._snapshot, self._ring = delivery, plan.snapshot, plan.table.ring
        leaves, self._width = plan.layout.leaves, plan.layout.width
        reads = [(leaves[path], at) for path, at in plan.deferred.items()]
        self._frames = [
            (leaf, at, pool, plan.read_references(leaf, at))
            for leaf, at in reads
            for pool in plan.table.pools
            if leaf in pool.leaves
        ]
        reads = [(leaf, at) for leaf, at in reads if not leaf.frames]
        self._spans: dict[Part, slice] = {}
        count = 0
        for at in dict.fromkeys(at for _, at in reads):
            self._spans[at] = slice(count, count := count + math.prod(at.shape))
        self._rows = plan.part((count,), np.int64)
        self._gathers = self._plan_gathers(reads)
        self._cuts = delivery.cuts_of(plan)
        self._indices = {
            part: cut_at(part.offset, (math.prod(part.shape),), part.dtype)
            for part in (self._rows, *(references for *_, references in self._frames))
        }
        self._host_steps, self._checks = plan.steps, plan.checks()

    def _plan_gathers(self, reads: list[_Read]) -> list[_Gather]:
        gathers = []
        in_order = sorted(reads, key=lambda read: read[0].offset)
        for is_narrow, run in itertools.groupby(in_order, lambda read: read[0].size < _WIDE):
            joint = self._gather_of(list(run))
            if is_narrow and joint.nbytes <= _MOST_JOINED:
                gathers.append(joint)
            else:
                gathers += [self._gather_of([read]) for read in joint.reads]
        return gathers

    def _gather_of(self, reads: list[_Read]) -> _Gather:
        spans, first, last = [self._spans[at] for _, at in reads], reads[0][0], reads[-1][0]
        rows = slice(min(span.start for span in spans), max(span.stop for span in spans))
        return _Gather(rows, slice(first.offset, last.offset + last.size), reads)

    def __call__(self, block: Block) -> int:
        delivery = self._delivery
        delivery.follow_stream()
        delivery.catch_up(self._snapshot)  # first, so that the checks among the host's steps cover what this reads
        if lost := sum([step(block) for step in self._host_steps]):
            return lost
        for at, span in self._spans.items():
            find_rows(self._ring, block.flat[at.number], block.flat[self._rows.number][span])
        for _, _, pool, references in self._frames:
            chunks = block.flat[references.number]
            np.clip(chunks // pool.memory.size, 0, len(pool.memory.users) - 1, out=chunks)
            pool.zero_unmapped(chunks)
            delivery.renumber(pool, chunks)
        return delivery.guarded(lambda: self._launch(block), lambda: sum([check(block) for check in self._checks]))

    def _launch(self, block: Block) -> None:
        delivery, sent = self._delivery, block.extra.send()
        arrived, indices = copy_out(sent, self._cuts), cut_up(sent, self._indices)
        for gather in self._gathers:
            arrived |= self._read(gather, indices[self._rows])
        for leaf, at, frames, references in self._frames:
            pool, data = frames.memory, delivery.frames(frames)
            table = _as_table(data, len(data) // pool.size, pool.size, _word_size(pool.size))
            stacks = table.index_select(0, indices[references])
            if pool.runs > 1:
                stacks = (
                    stacks.view(torch.uint8).view(-1, pool.stack, pool.runs, pool.piece).transpose(1, 2).contiguous()
                )
            arrived[leaf.path] = _as_field(stacks, leaf, at)
        block.extra.arrived = arrived

    def _read(self, gather: _Gather, rows: Tensor) -> dict[Path, Tensor]:
        start, stop = gather.columns.start, gather.columns.stop
        word = _word_size(self._width, start, stop)
        table = _as_table(self._delivery.rows(), self._ring.slots + 1, self._width, word)
        columns, rows = table[:, start // word : stop // word], rows[gather.rows]
        if len(gather.reads) == 1:
            leaf, at = gather.reads[0]
            return {leaf.path: _as_field(columns.index_select(0, rows), leaf, at)}
        joint, fields = columns[rows].view(-1).view(torch.uint8), {}
        for leaf, at in gather.reads:
            span, width = self._spans[at], stop - start
            offset = (span.start - gather.rows.start) * width + leaf.offset - start
            own = joint.as_strided((span.stop - span.start, leaf.size), (width, 1), offset)
            fields[leaf.path] = _as_field(own.clone(memory_format=torch.contiguous_format), leaf, at)
        return fields


def _as_field(words: Tensor, leaf: Leaf, at: Part) -> Tensor:
    return words.view(-1).view(torch_dtype(leaf.field.dtype)).view(at.shape + leaf.field.shape)
