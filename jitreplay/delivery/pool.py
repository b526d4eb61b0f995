"""Reuse a batch's memory once nothing refers to it. Fresh pages would cost more than the gather itself."""

import functools
from sys import getrefcount

import numpy as np

from jitreplay.kernels.interpreter import AVAILABLE, REFERENCES
from jitreplay.kernels.intrinsics.primitives import word_at
from jitreplay.kernels.reading import IDLE
from jitreplay.table.plan import Block, Plan
from jitreplay.utils.arrays import Bytes

_MOST_BYTES = 2**28  # kept for reuse, over all shapes, besides those of batches that are drawn ahead
_MOST_SHAPES = 16
_MOST_BLOCKS = 4  # of one shape


@functools.cache
def counts_are_exact() -> bool:
    """Whether this interpreter and numpy count references as the pools assume. If not, each batch gets fresh memory."""
    if not AVAILABLE:
        return False
    owners = [np.frombuffer(np.zeros(2).data, np.uint8)] * IDLE

    def counts() -> tuple[int, int]:
        return word_at(id(owners[0]), REFERENCES), getrefcount(owners[0]) - 1

    found = [counts()]
    view = np.ndarray(4, np.uint8, owners[0])[1:]
    found.append(counts())
    del view
    return [*found, counts()] == [(count, count) for count in (IDLE, IDLE + 1, IDLE)]


class BlockPool:
    """The blocks of one plan. A block is free exactly when only itself and the pool refer to its owner.

    A debugger or a profiler that holds a reference only makes a block look taken.

    Attributes:
        owners: Those of its blocks, among which a kernel can look for a free one too.
    """

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.most = min(_MOST_BLOCKS, _MOST_BYTES // plan.nbytes)
        self.owners: list[Bytes] = []
        self._blocks: list[Block] = []

    @property
    def nbytes(self) -> int:
        return min(len(self._blocks), self.most) * self.plan.nbytes

    def take(self, queued: int = 0) -> Block:
        """A free block. The pool keeps one more for each batch that is `queued`, which would take its memory anyway."""
        for block in self._blocks:
            if getrefcount(block.owner) == IDLE + 1:
                return block
        block = Block(self.plan)
        if counts_are_exact():
            self._keep([block, *self._blocks][: self.most + queued])
        return block

    def _keep(self, blocks: list[Block]) -> None:
        self.owners.clear()  # first, so that an interrupt leaves no owner listed without its block
        self._blocks = blocks
        self.owners.extend([block.owner for block in blocks])


class BlockPools(dict[tuple[int, ...], BlockPool]):
    """A pool for each recent shape of batch."""

    def serving(self, shape: tuple[int, ...]) -> BlockPool | None:
        """The one that a kernel chooses for this shape: the first whose first axis is up to twice as long."""
        for have, pool in self.items():
            if have[1:] == shape[1:] and shape[0] <= have[0] <= 2 * shape[0]:
                return pool
        return None

    def take(self, pool: BlockPool, queued: int = 0) -> Block:
        """A block of a pool, which is kept from now on. Older pools make room for it."""
        block = pool.take(queued)
        self[pool.plan.shape] = pool
        while len(self) > _MOST_SHAPES or (len(self) > 1 and sum(each.nbytes for each in self.values()) > _MOST_BYTES):
            del self[next(shape for shape in self if shape != pool.plan.shape)]
        return block


def rounded_up(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The shape with a power of two as its first axis."""
    return (1 << (shape[0] - 1).bit_length(), *shape[1:])
