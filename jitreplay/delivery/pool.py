"""Reuse a batch's memory once nothing refers to it. Fresh pages would cost more than the gather itself."""

import functools
from sys import getrefcount
from typing import Any

import numpy as np

from jitreplay.table.plan import Block, Plan

_MOST_BYTES = 2**28  # kept for reuse, over all shapes
_MOST_SHAPES = 16
_MOST_BLOCKS = 4  # of one shape
_ALONE = sum(map(getrefcount, (object(),)))  # what is counted for an object that only a tuple holds


@functools.cache
def counts_are_exact() -> bool:
    """Whether this interpreter counts references as the pools assume. If not, each batch gets fresh memory."""
    watched = (np.zeros(2),)
    counts = [sum(map(getrefcount, watched))]
    view = watched[0][1:]
    counts.append(sum(map(getrefcount, watched)))
    del view
    counts.append(sum(map(getrefcount, watched)))
    return counts == [_ALONE, _ALONE + 1, _ALONE]


class BlockPool:
    """The blocks of one plan.

    A tensor keeps a reference to the array that it was made from, and a numpy view keeps one to the array that
    owns the memory. So a block is free exactly when only the block itself refers to those. That count is worked out
    and not measured, since a debugger or a profiler may be holding a reference at the time.
    """

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.most = min(_MOST_BLOCKS, _MOST_BYTES // plan.nbytes) if counts_are_exact() else 0
        self._blocks: list[tuple[Block, tuple[Any, ...], int]] = []

    def take(self) -> Block:
        for block, watched, idle in self._blocks:
            if sum(map(getrefcount, watched)) == idle:
                return block
        block = Block(self.plan)
        handles, owner = self._handles(block), block.shown_ids.base
        views = [block.memory, *block.flat, *block.shown, block.shown_ids, block.shown_weights]
        idle = len(handles) * (_ALONE + 1) + _ALONE + sum(view.base is owner for view in views)
        self._blocks = [(block, (*handles, owner), idle), *self._blocks][: self.most]
        return block

    def _handles(self, block: Block) -> tuple[Any, ...]:
        """What a batch of a new block may refer to, besides the memory's owner. The block refers to each once."""
        return block.shown_ids, block.shown_weights, *block.shown


class BlockPools(dict[Any, BlockPool]):
    """A pool for each recent shape of batch."""

    def keep(self, key: Any, pool: BlockPool) -> BlockPool:
        self[key] = pool
        while len(self) > _MOST_SHAPES or sum(p.most * p.plan.nbytes for p in self.values()) > _MOST_BYTES:
            del self[next(iter(self))]
        return pool
