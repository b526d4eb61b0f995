"""A sum tree's handle for users' own compiled loops."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitreplay.kernels.compiled import tree as routes
from jitreplay.kernels.compiled.handle import Handle
from jitreplay.kernels.extension.tree import TreeType
from jitreplay.kernels.interpreter import INTERPRETER
from jitreplay.kernels.tree import Tree
from jitreplay.utils.arrays import Ids
from jitreplay.utils.messages import describe

_MOST_STAGED = 2**16  # slots of one call. Beside more, Python's share of the time is small.
_KERNELS = {
    routes.UPDATE: routes.update_slots,
    routes.GET: routes.get_masses,
    routes.FIND: routes.find_slots,
    routes.SAMPLE: routes.sample_slots,
    routes.TOTAL: routes.read_total,
    routes.LARGEST: routes.read_largest,
    routes.LENGTH: routes.count_slots,
}


class CompiledTree(Handle[Any]):
    """What `SumTree.compiled()` gives: the tree's calls, for `@njit` functions and for Python.

    Args:
        owner: The `SumTree`, whose parts the rest are.
        limit: The largest mass allowed.
    """

    def __init__(self, owner: Any, tree: Tree, rng: Ids, lock: Any, limit: float) -> None:
        super().__init__(owner, routes.METHODS)
        self._numba_type_ = TreeType()
        self._parts: dict[str, Any] = {"python": INTERPRETER, "tree": tree, "rng": rng, "limit": limit}
        self._lock = lock

    @property
    def capacity(self) -> int:
        """The number of slots."""
        return self._open_owner().capacity

    def __len__(self) -> int:
        return self.capacity

    @property
    def total(self) -> float:
        """The sum of all masses."""
        return self._open_owner().total

    @property
    def max(self) -> float:
        """The largest mass now held."""
        return self._open_owner().max

    def __getitem__(self, slots: Any) -> Any:
        return self._open_owner()[slots]

    def update(self, slots: Any, values: Any) -> None:
        """Set the masses of `slots` to `values`, as `SumTree.update` does."""
        self._open_owner().update(slots, values)

    def find(self, masses: Any) -> Any:
        """The slot whose interval holds each of `masses`, as `SumTree.find` gives it."""
        return self._open_owner().find(masses)

    def sample(self, n: int | NDArray[np.int64], stratified: bool = True) -> NDArray[np.int64]:
        """Draw `n` slots, as `SumTree.sample` does. An int64 array in place of `n` is filled, and returned."""
        tree = self._open_owner()
        if not isinstance(n, np.ndarray) or n.ndim == 0:
            return tree.sample(n, stratified=stratified)
        if n.dtype != np.int64 or n.ndim != 1 or not n.flags.writeable:
            raise TypeError(f"an array to fill with slots must be writable int64 with 1 axis, not {describe(n)}")
        n[:] = tree.sample(len(n), stratified=stratified)
        return n

    def _serve(self, method: int, arguments: list[Any]) -> Sequence[Any]:
        parts, results = self._parts, self._results(method, arguments)
        room = 1 << (max(map(np.size, arguments)) - 1).bit_length()
        if parts and room <= _MOST_STAGED:
            slots, masses, staging = np.empty(room, np.int64), np.empty(room), np.empty(8 * room, np.uint8)
            job = routes.TreeJob(**parts, slots=slots, masses=masses, staging=staging)
            self._set_route(method, _KERNELS[method], job, self._lock)
        return results

    def _results(self, method: int, arguments: list[Any]) -> list[Any]:
        if method == routes.UPDATE:
            self.update(*arguments)
            return []
        if method == routes.GET:
            return [self[arguments[0]]]
        if method == routes.FIND:
            return [self.find(arguments[0])]
        if method == routes.SAMPLE:
            return [self.sample(arguments[0], arguments[1])]
        return [self.total if method == routes.TOTAL else self.max if method == routes.LARGEST else self.capacity]

    def __exit__(self, *_: object) -> None:
        super().__exit__()
        self._parts = {}
