"""After any number of updates, a tree's total must equal that of a fresh tree with the same leaves, to the last bit."""

import math
from typing import Any

import numpy as np

import jitreplay as jr
from tests.buffer.model.comparing import assert_same

LEAVES, ORDERS = 1_000_003, 30
_LARGEST_CALL = 2**14  # so few of the leaves that no call has a reason to recompute every sum


class _Tree:
    name = "`SumTree`"

    def __init__(self, leaves: int) -> None:
        self._tree = jr.SumTree(leaves)
        self.update = self._tree.update

    def read(self) -> tuple[float, Any]:
        return self._tree.total, self._tree[:]


class _Buffer:
    name = "`Prioritized` buffer"

    def __init__(self, leaves: int) -> None:
        self._buffer = jr.ReplayBuffer(leaves, sampler=jr.Prioritized(alpha=1, eps=0), output="numpy")
        self._buffer.extend(x=np.zeros(leaves, bool), priority=0)
        self._ids = self._buffer.ids()

    def update(self, slots: Any, values: Any) -> None:
        self._buffer.update_priorities(self._ids[slots], values)

    def read(self) -> tuple[float, Any]:
        return self._buffer.stats()["total_mass"], self._buffer.masses(self._ids)


def run(updates: int, seed: int) -> list[list[str]]:
    """A row for each subject and stage: the updates so far, the total, and the fresh tree's."""
    return [row for kind in (_Tree, _Buffer) for row in _wear(kind, updates, np.random.default_rng(seed))]


def _wear(kind: Any, updates: int, rng: np.random.Generator) -> list[list[str]]:
    leaves = np.zeros(min(LEAVES, updates))
    worn, done = kind(len(leaves)), 0
    while done < updates:
        count = min(int(_LARGEST_CALL ** rng.random()), updates - done)
        slots, values = rng.integers(len(leaves), size=count), 10.0 ** rng.uniform(-ORDERS / 2, ORDERS / 2, count)
        worn.update(slots, values)
        leaves[slots] = values
        done += count
    rows = [[f"{kind.name}, after {done:,} updates", *_compare(worn, kind, leaves)]]

    # Whatever the large values had left behind in a sum would now be all of it.
    smallest = 10.0 ** (1 - ORDERS / 2)
    large = rng.permutation(np.flatnonzero(leaves > smallest))
    leaves[large] = smallest * rng.random(len(large))
    for slots in np.array_split(large, len(large) // 256 + 1):
        worn.update(slots, leaves[slots])
    return [*rows, [f"and with every leaf then lowered below {smallest:g}", *_compare(worn, kind, leaves)]]


def _compare(worn: Any, kind: Any, leaves: Any) -> list[str]:
    fresh = kind(len(leaves))
    fresh.update(np.arange(len(leaves)), leaves)
    (total, held), (fresh_total, _), exact = worn.read(), fresh.read(), math.fsum(leaves)
    assert_same(held, leaves, f"the leaves of the {kind.name}")
    assert total == fresh_total, f"the {kind.name} has the total {total!r}, but a fresh one has {fresh_total!r}"
    assert math.isclose(total, exact, rel_tol=1e-13), f"the {kind.name} has the total {total!r}, not {exact!r}"
    return [repr(total), repr(fresh_total)]
