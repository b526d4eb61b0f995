"""The count, mean, spread and range of a field over the held steps, in one pass and in small memory."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitreplay.engine.reader import Reader
from jitreplay.engine.redrawing import MAX_REDRAWS
from jitreplay.fields.layout import Leaf
from jitreplay.kernels.intrinsics.numbers import code_of
from jitreplay.kernels.moments import Sums, sum_rows
from jitreplay.table.plan import Block, Plan
from jitreplay.utils import nests
from jitreplay.utils.arrays import Bytes, Floats, Ids, Mask
from jitreplay.utils.messages import describe
from jitreplay.utils.nests import Path, label

_SLICE = 2**14  # steps that are summed around one value, and then merged with the rest
_MOST_COPIED = 2**22  # bytes at a time


@dataclass(frozen=True, eq=False)
class Moments:
    """What `moments(field)` gives. NaN and infinity spread as they do in numpy.

    All but `count` are float64 numpy arrays of the field's shape, whatever the buffer's `output`.

    Attributes:
        count: The number of steps.
        mean: The mean over them.
        std: The population's standard deviation, as numpy's is by default.
        min: The smallest value of each entry.
        max: The largest.
    """

    count: int
    mean: Floats
    std: Floats
    min: Floats
    max: Floats


def moments_of(reader: Reader, field: Any) -> Any:
    path = (field,) if isinstance(field, str) else field
    if not isinstance(path, tuple) or not path or not all(isinstance(key, str | Integral) for key in path):
        raise TypeError(f"moments() takes a field's name, or a path such as ('obs', 'position'), not {describe(field)}")
    return reader.unedited(partial(_moments_of, reader, path))


def _moments_of(reader: Reader, path: Path) -> Any:
    for _ in range(MAX_REDRAWS):
        reader.catch_up()
        layout = reader.table.layout
        if layout is None or not len(reader.snapshot):
            raise ValueError("moments() needs at least one step, but the buffer is empty")
        nest = _nest_at(layout.nest, path)
        totals = [_Total(layout.leaves[each]) for each, _ in nests.leaves(nest, path)]
        counted, lost = _Pass(reader, totals).run()
        if counted:
            return nests.fill(nest, (total.moments() for total in totals))
        if not lost and reader.snapshot.cursors.version[0] == reader.table.ring.version[0]:
            raise ValueError("moments() needs at least one step, but every step held is excluded")
    raise RuntimeError(f"writers overwrote every step {MAX_REDRAWS} times in a row. Use a larger capacity.")


def _nest_at(nest: Any, path: Path) -> Any:
    for depth, key in enumerate(path):
        children = dict(nests.children(nest)) if nests.is_container(nest) else {}
        if key not in children:
            there = f"the names are {list(children)}" if children else f"{label(path[:depth])} has no parts"
            raise ValueError(f"there is no {label(path[: depth + 1])}: {there}")
        nest = children[key]
    return nest


class _Total:
    """The moments of one leaf so far. `sum` takes a block of steps, which counts only once it is merged."""

    def __init__(self, leaf: Leaf) -> None:
        if leaf.ragged is not None:
            raise TypeError(f"moments() needs a field of one shape, but {label(leaf.path)} is {leaf.ragged}")
        if not np.can_cast(leaf.field.dtype, np.float64, "same_kind"):
            raise TypeError(f"moments() needs real numbers, but {label(leaf.path)} holds {leaf.field.dtype}")
        self.leaf, numbers = leaf, math.prod(leaf.field.shape)
        shifts, sums, squares, lowest, highest = np.zeros((5, numbers))
        self._block = Sums(shifts=shifts, sums=sums, squares=squares, lowest=lowest, highest=highest)
        self._count = 0
        # The mean is kept as its distance from one of the values, and the squares are of distances from the mean.
        self._origin, self._mean, self._squares = np.zeros((3, numbers))
        self._lowest, self._highest = np.full(numbers, np.inf), np.full(numbers, -np.inf)

    def sum(self, data: Bytes, starts: Ids, dtype: np.dtype[Any]) -> None:
        if len(self._mean):
            sum_rows(self._block, data, starts, code_of(dtype), dtype.itemsize)

    def sum_copies(self, values: NDArray[Any], rows: Ids) -> None:
        values = values if code_of(values.dtype) else values.astype(np.float64)
        self.sum(values.reshape(-1).view(np.uint8), rows * values[:1].nbytes, values.dtype)

    def merge(self, count: int) -> None:
        """By the rule of Chan, Golub and LeVeque."""
        block, share = self._block, count / (self._count + count)
        if not self._count:
            self._origin[:] = block.shifts
        with np.errstate(all="ignore"):  # values may be NaN or infinite
            distance = block.sums / count
            mean = block.shifts - self._origin + distance
            gap = mean - self._mean
            self._squares += np.maximum(block.squares - block.sums * distance, 0) + self._count * share * gap * gap
            self._mean += np.where(np.isfinite(gap), share * gap, mean)
            has_nan = np.isnan(block.squares)
            np.minimum(self._lowest, np.where(has_nan, np.nan, block.lowest), out=self._lowest)
            np.maximum(self._highest, np.where(has_nan, np.nan, block.highest), out=self._highest)
        self._count += count

    def moments(self) -> Moments:
        found = self._origin + self._mean, np.sqrt(self._squares / self._count), self._lowest, self._highest
        return Moments(self._count, *(each.reshape(self.leaf.field.shape) for each in found))


class _Pass:
    """Takes a snapshot's steps into some totals, but for those that another process overwrites meanwhile."""

    def __init__(self, reader: Reader, totals: list[_Total]) -> None:
        self._table, self._snapshot, self._state, self._totals = reader.table, reader.snapshot, reader.state, totals
        self._now = reader.table.new_snapshot()  # since refreshing the other would move its slices
        self._count = 0

    def run(self) -> tuple[int, int]:
        """Returns the number of steps that it took, and of those that were overwritten."""
        lie_in_rows = all(not total.leaf.frames and code_of(total.leaf.field.dtype) for total in self._totals)
        offered = 0
        for ids in self._slices():
            offered += len(ids)
            if not (lie_in_rows and self._take_in_place(ids)):
                self._take_copies(ids)
        return self._count, offered - self._count

    def _slices(self) -> Iterator[Ids]:
        """The ids to count. No slice is empty."""
        return filter(len, map(self._state.without_excluded, self._snapshot.slices(_SLICE)))

    def _still_held(self, ids: Ids) -> Mask:
        """A step that is held now was whole when it was read."""
        self._now.refresh()
        return self._now.holds(ids)

    def _take_in_place(self, ids: Ids) -> bool:
        """False, with none taken, if any of them was overwritten."""
        rows = self._table.rows
        starts = rows.ring.slots_of(ids) * rows.width
        for total in self._totals:
            total.sum(rows.data, starts + total.leaf.offset, total.leaf.field.dtype)
        if not self._still_held(ids).all():
            return False
        self._merge(len(ids))
        return True

    def _take_copies(self, ids: Ids) -> None:
        table, leaves = self._table, [total.leaf for total in self._totals]
        assert table.layout is not None
        most = min(_MOST_COPIED // (sum(leaf.field.nbytes for leaf in leaves) + 1) + 1, len(ids))
        plan = Plan(table, table.layout, self._snapshot, (most,), 1)
        parts = plan.read(leaves, plan.ids)
        block = Block(plan)
        for first in range(0, len(ids), most):
            some = ids[first : first + most]
            block.ids[: len(some)], block.ids[len(some) :] = some, -1
            plan.fill(block)
            if len(kept := np.flatnonzero(self._still_held(some))):
                for total, part in zip(self._totals, parts, strict=True):
                    total.sum_copies(block[part], kept)
                self._merge(len(kept))

    def _merge(self, count: int) -> None:
        for total in self._totals:
            total.merge(count)
        self._count += count
