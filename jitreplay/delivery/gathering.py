"""What `"direct"` and `"mirror"` share: the host picks the rows and runs the views, and the device gathers."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from jitreplay.delivery.pool import BlockPool
from jitreplay.delivery.staging import CopyDelivery, StagingPool, cut_at, cut_up, torch_dtype
from jitreplay.fields.layout import Leaf
from jitreplay.kernels.rows import find_rows
from jitreplay.storage import CACHE_LINE
from jitreplay.table.frames import FramePool
from jitreplay.table.plan import Block, Part, Plan
from jitreplay.table.snapshot import Snapshot
from jitreplay.utils.arrays import Ids
from jitreplay.utils.nests import Path

_WORDS = {8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.uint8}
_WIDE = 512  # bytes from which a field gets a gather of its own
_MOST_JOINED = 2**23  # words; the index of a joint gather takes 12 bytes for each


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

    All narrow fields, whichever ids they are read at, come from one gather that writes them field by field.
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
        narrow = [(leaf, at) for leaf, at in reads if leaf.size < _WIDE]
        self._word = _word_size(self._width, *(size for leaf, _ in narrow for size in (leaf.offset, leaf.size)))
        if sum(math.prod(at.shape) * leaf.size for leaf, at in narrow) > _MOST_JOINED * self._word:
            narrow = []
        self._wide = [read for read in reads if read not in narrow]
        self._join(narrow)
        parts = [self._rows, *(references for *_, references in self._frames)]
        self._cuts = delivery.cuts_of(plan) | {
            p.number: cut_at(p.offset, (math.prod(p.shape),), p.dtype) for p in parts
        }
        self._host_steps, self._checks = plan.steps, plan.checks()

    def _join(self, reads: list[tuple[Leaf, Part]]) -> None:
        """For each word of the output, find which of the batch's rows it comes from, and which word of that."""
        self._joined, items, words, size = {}, [], [], 0
        for leaf, at in reads:
            self._joined[leaf.path] = cut_at(size, at.shape + leaf.field.shape, leaf.field.dtype)
            span, first, each = self._spans[at], leaf.offset // self._word, leaf.size // self._word
            nbytes = (span.stop - span.start) * leaf.size
            padding = np.zeros(-nbytes % CACHE_LINE // self._word, np.int64)
            items += [np.arange(span.start, span.stop).repeat(each), padding]
            words += [np.tile(np.arange(first, first + each), span.stop - span.start), padding]
            size += nbytes + -nbytes % CACHE_LINE
        if reads:
            self._items = self._delivery.convert(np.concatenate(items).astype(np.int32))
            self._words = self._delivery.convert(np.concatenate(words))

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
            delivery.renumber(pool, chunks)
        return delivery.guarded(lambda: self._launch(block), lambda: sum([check(block) for check in self._checks]))

    def _launch(self, block: Block) -> None:
        delivery, count = self._delivery, self._ring.slots + 1
        arrived: dict[Path | Any, Tensor] = cut_up(block.extra.send(), self._cuts)
        rows = arrived[self._rows.number]
        if self._joined:
            table = _as_table(delivery.rows(), count, self._width, self._word)
            arrived |= cut_up(table[rows.index_select(0, self._items), self._words].view(torch.uint8), self._joined)
        for leaf, at in self._wide:
            word = _word_size(self._width, leaf.offset, leaf.size)
            column = _as_table(delivery.rows(), count, self._width, word).narrow(
                1, leaf.offset // word, leaf.size // word
            )
            arrived[leaf.path] = _as_field(column.index_select(0, rows[self._spans[at]]), leaf, at)
        for leaf, at, frames, references in self._frames:
            pool, data = frames.memory, delivery.frames(frames)
            table = _as_table(data, len(data) // pool.size, pool.size, _word_size(pool.size))
            stacks = table.index_select(0, arrived[references.number])
            if pool.runs > 1:
                stacks = (
                    stacks.view(torch.uint8).view(-1, pool.stack, pool.runs, pool.piece).transpose(1, 2).contiguous()
                )
            arrived[leaf.path] = _as_field(stacks, leaf, at)
        block.extra.arrived = arrived


def _as_field(words: Tensor, leaf: Leaf, at: Part) -> Tensor:
    return words.view(-1).view(torch_dtype(leaf.field.dtype)).view(at.shape + leaf.field.shape)
