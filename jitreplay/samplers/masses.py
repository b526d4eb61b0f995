"""A sum tree that follows the rings: the state shared by every sampler that draws in proportion to masses."""

import numpy as np

from jitreplay.kernels import priorities, tree
from jitreplay.kernels.priorities import Masses
from jitreplay.kernels.ring import slots_to_ids
from jitreplay.ring import Held, Ids
from jitreplay.samplers.base import Floats, SamplerState
from jitreplay.storage import Arrays
from jitreplay.sumtree import new_tree


class MassState(SamplerState):
    """As it stands, this gives each servable step a mass of 1."""

    def __init__(
        self, held: Held, arrays: Arrays, rng: Ids, *, replace: bool, stratified: bool, lows: bool = False
    ) -> None:
        super().__init__(held, arrays, rng)
        self._replace = replace
        self._stratified = stratified
        self.tree = new_tree(arrays, held.ring.slots, lows=lows)
        self._taken = arrays.new("masses.taken", held.ring.envs)
        self._opened = arrays.new("masses.opened", held.ring.envs)
        self._touched = np.empty(held.ring.slots // 32 + 1, np.int64)  # past this, recomputing every sum is as fast
        # The mass for new steps, if it follows the tree. A sample or an update zeroes it, for "not read off yet".
        self._first_mass = arrays.new("masses.first", 1, np.float64).data
        self._points = np.empty(0)
        self._bind(self._new_kept() if held.gated else self.tree.leaves)

    def _new_kept(self) -> Floats:
        return self.arrays.new("masses.kept", self.held.ring.slots, np.float64, per_step=True)

    def _bind(self, kept: Floats) -> None:
        held = self.held
        self.state = Masses(
            seen=held.seen,
            tree=self.tree,
            kept=kept,
            servable=held.servable,
            settled=held.settled,
            taken=self._taken,
            opened=self._opened,
            touched=self._touched,
        )

    def catch_up(self) -> None:
        priorities.follow(self.state, 1.0, 0.0, 1.0, 0.0)

    def regate(self) -> None:
        slots = self.held.ids() % self.held.ring.slots
        masses = self.state.kept[slots]
        self.arrays.drop("masses.kept")
        self._bind(self._new_kept() if self.held.gated else self.tree.leaves)
        self._opened[:] = self.held.settled
        self.tree.leaves[slots] = 0
        priorities.set_masses(self.state, slots, masses, len(slots))

    def clear(self) -> None:
        written = self.tree.leaves[: self.held.seen.ends.max()]
        slots = np.flatnonzero(written)
        tree.set_leaves(self.tree, slots, np.zeros(len(slots)))

    def draw(self, ids: Ids, masses: Floats, size: int) -> int:
        points = self._points
        if len(points) != len(ids):
            points = self._points = np.empty(len(ids))
        if not self._replace:
            self._draw_distinct(ids, masses, size)
        elif tree.scatter_points(self.tree, self.rng, points, size if self._stratified else 1):
            tree.find(self.tree, points, ids, masses)
        else:
            raise self.too_few(size, 0)
        slots_to_ids(self.held.seen, ids)
        self._first_mass[0] = 0
        return len(ids)

    def _draw_distinct(self, slots: Ids, masses: Floats, size: int) -> None:
        before, scratch = self.rng[0], np.empty(size, np.int64)
        for start in range(0, len(slots), size):
            run = slice(start, start + size)
            if not tree.draw_distinct(self.tree, self.rng, self._points, slots[run], masses[run], scratch):
                self.rng[0] = before
                raise self.too_few(size, int(np.count_nonzero(self.tree.leaves)))

    def masses(self, ids: Ids) -> Floats:
        return self.tree.leaves[ids % self.held.ring.slots]
