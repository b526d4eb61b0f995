"""The sum tree: the public class, and the layout that the samplers share with it."""

import sys
import threading
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from jitreplay.kernels import tree as kernels
from jitreplay.kernels.compiler.decorators import bind
from jitreplay.kernels.tree import BLOCK, FAN, NOTHING, Tree
from jitreplay.storage import Arrays
from jitreplay.utils.arrays import to_float_array, to_int_array
from jitreplay.utils.assignments import NO_VALUE, WatchedOptions
from jitreplay.utils.checks import check_bool, check_int, first_rng_state
from jitreplay.utils.commits import Change, commit
from jitreplay.utils.memory import require_memory
from jitreplay.utils.messages import describe
from jitreplay.utils.priorities import check_priorities

if TYPE_CHECKING:
    from jitreplay.samplers.compiled import CompiledTree

TREE_BYTES = 10  # per leaf, rounded up


def largest_mass(count: int) -> float:
    """The largest mass of which `count` can be summed, in any order, without overflow."""
    return sys.float_info.max / count * (1 - 2**-40)


def _levels(capacity: int) -> tuple[list[int], list[int]]:
    """From the root down: each level's real nodes, and the room that it takes."""
    counts = [capacity]
    while counts[0] > 1 or len(counts) == 1:
        counts.insert(0, -(-counts[0] // FAN))
    return counts, [FAN, *(FAN * (parents + 1) for parents in counts[:-1])]


def tree_size(capacity: int) -> int:
    return sum(_levels(capacity)[1])


def new_tree(arrays: Arrays, capacity: int, nodes: NDArray[np.float64] | None = None, *, lows: bool = False) -> Tree:
    """A tree in `nodes` or new ones, which can find its smallest mass too if `lows` is set. Its bounds are empty."""
    counts, sizes = _levels(capacity)
    if nodes is None:
        nodes = arrays.scratch("tree.nodes", sum(sizes), np.float64, per_step=True)
    starts = sum(sizes) - np.cumsum(sizes, dtype=np.int64)
    heap = 2 << ((capacity - 1) // BLOCK).bit_length()
    tree = Tree(
        nodes=nodes,
        starts=starts,
        counts=np.array(counts, np.int64),
        leaves=nodes[:capacity],
        total=nodes[starts[0] :][:1],
        highs=arrays.scratch("tree.highs", heap, np.float64),
        lows=arrays.scratch("tree.lows", heap if lows else 0, np.float64),
    )
    tree.highs[:] = tree.lows[:] = NOTHING
    return tree


class SumTree(WatchedOptions):
    """`capacity` slots with float64 masses, all 0 at first, and draws in proportion to them.

    Slot i owns the half-open interval that starts at the sum of the masses before it. Sums are recomputed from their
    children, never adjusted by a difference, so they can't drift. Any call is safe from any thread.

    Args:
        capacity: The number of slots, which are numbered from 0.
        seed: Fixes what `sample` draws.
    """

    _advice = MappingProxyType({"stratified": "Pass it to sample()."})

    def __init__(self, capacity: int, *, seed: int | None = None) -> None:
        self._capacity = check_int("capacity", capacity)
        self._rng = np.array([first_rng_state(seed)], np.int64)
        require_memory(f"a SumTree of {self._capacity:,}", TREE_BYTES * self._capacity, "Use a smaller capacity.")
        self._tree = new_tree(Arrays(), self._capacity)
        self._lock = threading.RLock()

    def _options_in_force(self) -> dict[str, Any]:
        return {"capacity": self._capacity, "seed": NO_VALUE, "stratified": NO_VALUE}

    @property
    def capacity(self) -> int:
        """The number of slots."""
        return self._capacity

    def __len__(self) -> int:
        """The number of slots, with mass or without."""
        return self._capacity

    @property
    def total(self) -> float:
        """The sum of all masses."""
        return float(self._tree.total[0])

    @property
    def max(self) -> float:
        """The largest mass now held. It never scans the leaves."""
        with self._lock:
            return float(kernels.extreme_mass(self._tree, self._tree.highs, 1.0))

    def __getitem__(self, slots: Any) -> Any:
        """The masses of one slot, an array of slots or a slice, as a copy."""
        if isinstance(slots, slice):
            try:
                slots.indices(self._capacity)
            except (TypeError, ValueError):
                raise TypeError(
                    f"a slice of slots needs integers, and a step other than 0: {describe(slots)}"
                ) from None
        return self._tree.leaves[slots if isinstance(slots, slice) else self._slots(slots)].copy()

    def update(self, slots: Any, values: Any) -> None:
        """Set masses.

        Args:
            slots: One slot, or an array of them. Among equal slots the last wins.
            values: Their masses, finite and not negative: shaped like `slots`, or one number for all.
        """
        slots, values = self._slots(slots), to_float_array("values", values)
        if values.ndim and values.shape != slots.shape:
            raise ValueError(f"values has shape {values.shape}, but slots has shape {slots.shape}")
        check_priorities("values", values, largest_mass(self._capacity))
        values = values.ravel() if values.ndim else np.full(slots.size, values)
        with self._lock:
            kernels.set_leaves(self._tree, slots.ravel(), values)

    def _set_leaves(self, slots: NDArray[np.int64], values: NDArray[np.float64], *also: Change) -> None:
        """An update that is already checked, in one step with other changes."""
        with self._lock:
            commit(bind(kernels.set_leaves, self._tree, slots, values), *also)

    def find(self, masses: Any) -> Any:
        """The slot whose interval of the running sum holds each of `masses`.

        Args:
            masses: One number from 0, or an array of them. One at or past the total gives the last slot with mass.
        """
        points = to_float_array("masses", masses)
        if not (points >= 0).all():
            raise ValueError(f"masses must not be negative or NaN, but holds {points[~(points >= 0)].flat[0]}")
        with self._lock:
            return self._find(points)

    def sample(self, n: int, *, stratified: bool = True) -> NDArray[np.int64]:
        """Draw slots in proportion to their masses, with replacement, as an int64 array in random order.

        Args:
            n: How many.
            stratified: Draw once from each of `n` equal slices of the total. With False, the draws are independent.
        """
        n, stratified = check_int("n", n), check_bool("stratified", stratified)
        require_memory(f"a sample of {n:,}", 24 * n, "Draw fewer at a time.")
        points = np.empty(n)
        with self._lock:
            kernels.scatter_points(self._tree, self._rng, points, n if stratified else 1)
            return self._find(points)

    def compiled(self) -> "CompiledTree":
        """A handle with the tree's calls for `@njit` functions, until its `with` block ends."""
        from jitreplay.samplers.compiled import CompiledTree

        return CompiledTree(self, self._tree, self._rng, self._lock, largest_mass(self._capacity))

    def _find(self, points: NDArray[np.float64]) -> Any:
        if self.total == 0:
            raise ValueError("no slot has any mass, so none can be found or drawn")
        slots = np.empty(points.size, np.int64)
        kernels.find(self._tree, points.ravel(), slots, np.empty(points.size))
        return slots.reshape(points.shape) if points.ndim else int(slots[0])

    def _slots(self, slots: Any) -> NDArray[np.int64]:
        """A checked copy."""
        array = to_int_array("slots", slots).copy()
        if array.size and not 0 <= array.min() <= array.max() < self._capacity:
            bad = array[(array < 0) | (array >= self._capacity)].flat[0]
            raise SlotError(f"slot {bad} is out of range: the slots are 0 to {self._capacity - 1}")
        return array

    def __reduce__(self) -> Any:
        with self._lock:
            return type(self), (self._capacity,), (self[:], int(self._rng[0]))

    def __setstate__(self, state: tuple[NDArray[np.float64], int]) -> None:
        masses, self._rng[0] = state
        self.update(np.arange(self._capacity), masses)

    def __repr__(self) -> str:
        return f"SumTree(capacity={self._capacity}, total={self.total:g})"


class SlotError(IndexError, ValueError):
    """A slot is out of range."""
