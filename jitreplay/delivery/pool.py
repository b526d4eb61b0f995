"""Reuse a batch's memory once nothing refers to it. Fresh pages would cost more than the gather itself."""

from sys import getrefcount
from typing import Any

from jitreplay.plan import Block, Plan

_MOST_BYTES = 2**28  # kept for reuse, over all shapes
_MOST_SHAPES = 16
_MOST_BLOCKS = 4  # of one shape


class Pool:
    """The blocks of one plan.

    A tensor keeps a reference to the array that it was made from, and a numpy view keeps one to the array that
    owns the memory. So a block is free exactly when all of those are back at their first reference counts.
    """

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.most = min(_MOST_BLOCKS, _MOST_BYTES // plan.nbytes)
        self._blocks: list[tuple[Block, tuple[Any, ...], int]] = []

    def take(self) -> Block:
        for block, watched, idle in self._blocks:
            if sum(map(getrefcount, watched)) == idle:
                return block
        block = Block(self.plan)
        watched = self._watch(block)
        self._blocks = [(block, watched, sum(map(getrefcount, watched))), *self._blocks][: self.most]
        return block

    def _watch(self, block: Block) -> tuple[Any, ...]:
        """Everything of a new block that a batch may refer to."""
        return block.memory, block.memory.base, block.shown_ids, block.shown_weights, *block.shown


class Pools(dict[Any, Pool]):
    """A pool for each recent shape of batch."""

    def keep(self, key: Any, pool: Pool) -> Pool:
        self[key] = pool
        while len(self) > _MOST_SHAPES or sum(p.most * p.plan.nbytes for p in self.values()) > _MOST_BYTES:
            del self[next(iter(self))]
        return pool
