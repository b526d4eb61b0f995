"""A sum tree that follows the rings: the state shared by every sampler that draws in proportion to masses."""

import numpy as np

from jitreplay.checks import check_range
from jitreplay.intake import address
from jitreplay.kernels import priorities, tree
from jitreplay.kernels.priorities import Masses
from jitreplay.kernels.ring import slots_to_ids
from jitreplay.ring import Held, Ids, check_cursors
from jitreplay.samplers.base import Floats, SamplerState
from jitreplay.storage import Arrays
from jitreplay.sumtree import largest_mass, new_tree, tree_size
from jitreplay.threads import share

_LARGE_SEARCH = 2048  # below this, waking a second thread costs more than it saves


def _draw_together(state: Masses, rng: Ids, points: Floats, strata: int, ids: Ids, masses: Floats) -> bool:
    """`priorities.draw_steps`, with its search on two threads."""
    if not tree.scatter_points(state.tree, rng, points, strata):
        return False
    addresses = np.array([address(points), address(ids), address(masses)], np.int64)
    share(tree.find_some, state.tree, state.tree, address(addresses), len(points), tree.GROUP)
    slots_to_ids(state.seen, ids)
    return True


class MassState(SamplerState):
    """As it stands, this gives each servable step a mass of 1.

    The masses are the tree's own leaves where every step can be served. Otherwise the tree has a copy of some.
    """

    def __init__(
        self, held: Held, arrays: Arrays, rng: Ids, *, replace: bool, stratified: bool, lows: bool = False
    ) -> None:
        super().__init__(held, arrays, rng)
        self._replace, self._stratified, self._lows = replace, stratified, lows
        slots = held.ring.slots
        self._nodes = arrays.new("masses.values", tree_size(slots), np.float64, per_step=True, kept=slots)
        self._taken = arrays.new("masses.taken", held.ring.envs)
        self._touched = np.empty(slots // 32 + 1, np.int64)  # past this, recomputing every sum is as fast
        # The mass for new steps, if it follows the tree. A sample or an update zeroes it, for "not read off yet".
        self._first_mass = arrays.new("masses.first", 1, np.float64).data
        self._points = np.empty(0)
        self._planted = True  # whether the tree follows from the masses
        self._bind()

    def _bind(self) -> None:
        held, ring = self.held, self.held.ring
        self.arrays.drop("tree.nodes")
        # A draw without replacement zeroes leaves for a while, which a kill must not leave in the masses.
        is_copy = held.gated or (self.arrays.lasting and not self._replace)
        self.tree = new_tree(self.arrays, ring.slots, None if is_copy else self._nodes, lows=self._lows)
        self.state = Masses(
            seen=held.seen,
            tree=self.tree,
            kept=self._nodes[: ring.slots],
            servable=held.servable,
            settled=held.settled,
            taken=self._taken,
            opened=np.zeros(ring.envs, np.int64),
            dropped=np.arange(ring.envs, dtype=np.int64),
            touched=self._touched,
        )

    def _replant(self) -> None:
        priorities.replant(self.state)
        self._planted = True

    def catch_up(self) -> None:
        if not self._planted:
            self._replant()
        priorities.follow(self.state, 1.0, 0.0, 1.0, 0.0, 0.0)

    def regate(self) -> None:
        self._bind()
        self._planted = False
        self.catch_up()

    def clear(self) -> None:
        self.catch_up()

    def restore(self, exact: bool) -> None:
        largest = largest_mass(self.held.capacity)
        check_cursors("masses.taken", self._taken, self.held.ring.ends, or_zero=True)
        check_range("masses.values", self.state.kept, 0, largest)
        check_range("masses.first", np.asarray(self._first_mass), 0, largest)
        self._planted = False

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
        slots_to_ids(self.held.seen, slots)

    def masses(self, ids: Ids) -> Floats:
        return self.tree.leaves[ids % self.held.ring.slots]
