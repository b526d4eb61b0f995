"""A sum tree that follows the rings: the state shared by every sampler that draws in proportion to masses."""

import numpy as np

from jitreplay.fields.intake import address
from jitreplay.kernels import priorities, tree
from jitreplay.kernels.priorities import MassTree
from jitreplay.kernels.ring import slots_to_ids
from jitreplay.kernels.threads import run_on_two_threads
from jitreplay.samplers.base import SamplerState
from jitreplay.samplers.sumtree import largest_mass, new_tree, tree_size
from jitreplay.storage import Arrays
from jitreplay.table.ring import check_cursors
from jitreplay.table.snapshot import Snapshot
from jitreplay.utils.arrays import Floats, Ids
from jitreplay.utils.stored import check_stored

_LARGE_SEARCH = 2048  # below this, waking a second thread costs more than it saves


def _draw_together(state: MassTree, rng: Ids, points: Floats, strata: int, ids: Ids, masses: Floats) -> bool:
    """`priorities.draw_steps`, with its search on two threads."""
    if not tree.scatter_points(state.tree, rng, points, strata):
        return False
    addresses = np.array([address(points), address(ids), address(masses)], np.int64)
    run_on_two_threads(tree.find_some, state.tree, state.tree, address(addresses), len(points), tree.GROUP)
    slots_to_ids(state.cursors, ids)
    return True


class MassState(SamplerState):
    """As it stands, this gives each servable step a mass of 1.

    The masses are the tree's own leaves where every step can be served. Otherwise the tree has a copy of some.
    """

    def __init__(
        self, snapshot: Snapshot, arrays: Arrays, rng: Ids, *, replace: bool, stratified: bool, lows: bool = False
    ) -> None:
        super().__init__(snapshot, arrays, rng)
        self._replace, self._stratified, self._lows = replace, stratified, lows
        slots = snapshot.ring.slots
        self._nodes = arrays.new("masses.values", tree_size(slots), np.float64, per_step=True, kept=slots)
        self._taken = arrays.new("masses.taken", snapshot.ring.envs)
        self._touched = np.empty(slots // 32 + 1, np.int64)  # past this, recomputing every sum is as fast
        # The mass for new steps, if it follows the tree. A sample or an update zeroes it, for "not read off yet".
        self._first_mass = arrays.new("masses.first", 1, np.float64).data
        self._points = np.empty(0)
        self._is_built = True  # whether the tree follows from the masses
        self._bind()

    def _bind(self) -> None:
        snapshot, ring = self.snapshot, self.snapshot.ring
        self.arrays.drop("tree.nodes")
        # A draw without replacement zeroes leaves for a while, which a kill must not leave in the masses.
        is_copy = snapshot.gated or (self.arrays.outlives_process and not self._replace)
        self.tree = new_tree(self.arrays, ring.slots, None if is_copy else self._nodes, lows=self._lows)
        self.state = MassTree(
            cursors=snapshot.cursors,
            tree=self.tree,
            kept=self._nodes[: ring.slots],
            servable=snapshot.servable,
            decided=snapshot.decided,
            taken=self._taken,
            opened=np.zeros(ring.envs, np.int64),
            dropped=np.arange(ring.envs, dtype=np.int64),
            touched=self._touched,
        )

    def _rebuild_tree(self) -> None:
        priorities.rebuild_tree(self.state)
        self._is_built = True

    def catch_up(self) -> None:
        if not self._is_built:
            self._rebuild_tree()
        priorities.follow_rings(self.state, 1.0, 0.0, 1.0, 0.0, 0.0)

    def refresh_gates(self) -> None:
        self._bind()
        self._is_built = False
        self.catch_up()

    def clear(self) -> None:
        self.catch_up()

    def restore(self, exact: bool) -> None:
        largest = largest_mass(self.snapshot.capacity)
        check_cursors("masses.taken", self._taken, self.snapshot.ring.ends, or_zero=True)
        check_stored("masses.values", self.state.kept, 0, largest)
        check_stored("masses.first", np.asarray(self._first_mass), 0, largest)
        self._is_built = False

    def draw(self, ids: Ids, masses: Floats, size: int) -> int:
        points = self._points
        if len(points) != len(ids):
            points = self._points = np.empty(len(ids))
        draw = priorities.draw_steps if len(ids) < _LARGE_SEARCH else _draw_together
        if not self._replace:
            self._draw_distinct(ids, masses, size)
        elif not draw(self.state, self.rng, points, size if self._stratified else 1, ids, masses):
            raise self.too_few(size, 0)
        self._first_mass[0] = 0
        return len(ids)

    def _draw_distinct(self, slots: Ids, masses: Floats, size: int) -> None:
        before, scratch = self.rng[0], np.empty(size, np.int64)
        for start in range(0, len(slots), size):
            run = slice(start, start + size)
            if not tree.draw_distinct(self.tree, self.rng, self._points, slots[run], masses[run], scratch):
                self.rng[0] = before
                raise self.too_few(size, int(np.count_nonzero(self.tree.leaves)))
        slots_to_ids(self.snapshot.cursors, slots)

    def masses(self, ids: Ids) -> Floats:
        return self.tree.leaves[self.snapshot.ring.slots_of(ids)]
