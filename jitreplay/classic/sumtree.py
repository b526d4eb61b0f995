"""The sum tree that holds its own experiences, as prioritized replay scripts expect."""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitreplay.classic.tuples import Tuples, own_dtype
from jitreplay.kernels.compiler.decorators import bind
from jitreplay.kernels.tree import set_heap_leaf
from jitreplay.samplers import sumtree
from jitreplay.utils import nests
from jitreplay.utils.arrays import is_tensor, to_float_array
from jitreplay.utils.assignments import NO_VALUE, WatchedOptions
from jitreplay.utils.checks import check_int
from jitreplay.utils.commits import HoldsBuffer, set_attributes
from jitreplay.utils.priorities import check_priorities


def _one_number(name: str, value: Any) -> NDArray[np.float64]:
    array = to_float_array(name, value)
    if array.size != 1:
        raise ValueError(f"{name} must be one number, but has shape {array.shape}")
    return array.reshape(())


def _restorer(example: Any) -> Any:
    """What turns a stored array back into the kind of value that `example` is."""
    if type(example) in (bool, int, float, complex):
        return np.ndarray.item
    if is_tensor(example):
        return sys.modules["torch"].from_numpy
    return (lambda array: array[()]) if isinstance(example, np.generic) else np.asarray


class SumTree(HoldsBuffer, WatchedOptions):
    """A ring of `capacity` experiences with priorities. A `tree_idx` is a slot plus `capacity - 1`.

    An experience is a tuple or named tuple of arrays and numbers, nested too. It is kept in typed arrays, and comes
    back as the same kind of tuple, with the same dtypes. If a later item has a wider type, such as a reward of 0.5
    after 0, all are widened to it.

    Args:
        capacity: The most experiences held.
        seed: Fixes what `sample` draws.
    """

    def __init__(self, capacity: int, *, seed: int | None = None) -> None:
        self._tree = sumtree.SumTree(capacity, seed=seed)
        self._tuples = Tuples(capacity, own_dtype, output="numpy")
        self._added = 0
        self._max: float | None = 0.0
        self._heap: NDArray[np.float64] | None = None
        self._restorers: Any = None

    def _options_in_force(self) -> dict[str, Any]:
        return {"capacity": self.capacity, "seed": NO_VALUE}

    @property
    def capacity(self) -> int:
        """The most experiences held."""
        return self._tree.capacity

    @property
    def volume(self) -> int:
        """The number of experiences held."""
        return min(self._added, self.capacity)

    def __len__(self) -> int:
        """The number of experiences held."""
        return self.volume

    @property
    def total_p(self) -> float:
        """The sum of all priorities."""
        return self._tree.total

    @property
    def max_p(self) -> float:
        """The largest priority held, or 0. It takes constant time on average."""
        if self._max is None:
            self._max = self._tree.max
        return self._max

    @property
    def tree(self) -> NDArray[np.float64]:
        """A read-only, live array of the `2 * capacity - 1` nodes in heap order.

        The leaves are `tree[-capacity:]`. It costs memory only once it has been read.
        """
        if self._heap is None:
            heap = np.concatenate([np.zeros(self.capacity - 1), self._tree[:]])
            stop = self.capacity - 1
            while stop > 0:
                start = stop // 2  # the first node whose children are both done
                heap[start:stop] = heap[2 * start + 1 : 2 * stop : 2] + heap[2 * start + 2 : 2 * stop + 1 : 2]
                stop = start
            self._heap = heap
        return np.frombuffer(self._heap.data.toreadonly(), np.float64)

    def add(self, p: float, experience: tuple[Any, ...]) -> None:
        """Store a copy of an experience, over the oldest if the tree is full.

        Args:
            p: Its priority, finite and not negative. Draws are in proportion to it as it stands.
            experience: A tuple or named tuple of arrays and numbers, with the length and the shapes of the first.
        """
        priority, added, before = self._checked(p), self._added, self._tuples.position()

        def count() -> None:
            if self._tuples.position() == before:
                return
            if self._restorers is None:
                items = experience if isinstance(experience, tuple) else tuple(experience)
                self._restorers = nests.map_leaves(_restorer, items)
            self._set(added % self.capacity, priority)
            vars(self)["_added"] = added + 1

        self._change(lambda: self._tuples.add(experience), count)

    def update(self, tree_idx: int, p: float) -> None:
        """Set one experience's priority.

        Args:
            tree_idx: As `get_leaf` or `sample` gave it.
            p: The new priority, finite and not negative.
        """
        if not self.volume:
            raise ValueError("the tree is empty: there is nothing to update")
        first = self.capacity - 1
        index = check_int("tree_idx", _one_number("tree_idx", tree_idx).item(), first, first + self.volume - 1)
        self._set(index - first, self._checked(p))

    def get_leaf(self, value: float) -> tuple[int, float, Any]:
        """`(tree_idx, p, experience)` for the slot whose interval of the running sum holds `value`.

        Args:
            value: A number from 0 to `total_p`. The intervals lie in the order of slots.
        """
        return self._leaf(self._tree.find(_one_number("value", value)))

    def sample(self, batch_size: int) -> list[tuple[int, float, Any]]:
        """What `get_leaf` gives for a random value in each of `batch_size` equal slices of the total.

        Args:
            batch_size: How many. More than are held raises `ValueError`.
        """
        if check_int("batch_size", batch_size) > self.volume:
            raise ValueError(f"a batch of {batch_size:,} was asked for, but only {self.volume:,} are held")
        return [self._leaf(slot) for slot in self._tree.sample(batch_size).tolist()]

    def _leaf(self, slot: int) -> tuple[int, float, Any]:
        items = self._tuples.recent((self._added - 1 - slot) % self.capacity)
        pairs = zip(nests.leaves(self._restorers), nests.leaves(items), strict=True)
        experience = nests.fill(self._restorers, (restore(array) for (_, restore), (_, array) in pairs))
        return slot + self.capacity - 1, float(self._tree[slot]), experience

    def _checked(self, p: Any) -> float:
        priority = _one_number("p", p)
        check_priorities("p", priority, sumtree.largest_mass(self.capacity))
        return float(priority)

    def _set(self, slot: int, priority: float) -> None:
        changes = [set_attributes(self, _max=None)]
        if self._heap is not None:
            changes.append(bind(set_heap_leaf, self._heap, slot + self.capacity - 1, priority))
        self._tree._set_leaves(np.array([slot], np.int64), np.array([priority]), *changes)

    def __getstate__(self) -> dict[str, Any]:
        return self._settle()
