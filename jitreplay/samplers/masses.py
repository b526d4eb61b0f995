"""A sum tree that follows the rings: the state shared by every sampler that draws in proportion to masses."""

import math

import numpy as np

from jitreplay.kernels import priorities, tree
from jitreplay.kernels.compiler.tasks import Task, new_task
from jitreplay.kernels.priorities import DistinctDraw, MassDraw, MassTree
from jitreplay.kernels.threads import on_two_threads
from jitreplay.samplers.base import SamplerState
from jitreplay.samplers.sumtree import largest_mass, new_tree, tree_size
from jitreplay.storage import Arrays
from jitreplay.table.ring import check_cursors
from jitreplay.table.snapshot import Snapshot
from jitreplay.utils.arrays import Floats, Ids
from jitreplay.utils.stored import check_stored

_LARGE_SEARCH = 2048  # below this, waking a second thread costs more than it saves


class MassState(SamplerState):
    """As it stands, this gives each new step a mass of 1.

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
        self._first_mass = arrays.new("masses.first", 1, np.float64)
        self.changed_by_draws = self._first_mass.view(np.int64)
        self._is_built = True  # whether the tree follows from the masses
        self._bind()

    def _bind(self) -> None:
        snapshot, ring = self.snapshot, self.snapshot.ring
        # A draw without replacement zeroes leaves for a while, which a kill must not leave in the masses.
        is_copy = snapshot.gated or (self.arrays.outlives_process and not self._replace)
        self.tree = new_tree(snapshot.derived, ring.slots, None if is_copy else self._nodes, lows=self._lows)
        self.state = MassTree(
            cursors=snapshot.cursors,
            tree=self.tree,
            kept=self._nodes[: ring.slots],
            servable=snapshot.servable,
            decided=snapshot.decided,
            narrowing=snapshot.narrowing,
            taken=self._taken,
            opened=np.zeros(ring.envs, np.int64),
            dropped=np.arange(ring.envs, dtype=np.int64),
            touched=self._touched,
            first=self._first_mass,
        )
        self.regate = (new_task(priorities.refresh_leaves, self.state),) if snapshot.has_bans else ()
        self._draw: tuple[tuple[int, int], Task] | None = None

    def _rebuild_tree(self) -> None:
        priorities.rebuild_tree(self.state)
        self._is_built = True

    def catch_up(self) -> None:
        if not self._is_built:
            self._rebuild_tree()
        self._follow_rings()

    def _follow_rings(self) -> None:
        priorities.follow_flat(self.state)

    def refresh_gates(self) -> None:
        self._bind()
        self._is_built = False
        self.catch_up()

    def restore(self, exact: bool) -> None:
        largest = largest_mass(self.snapshot.capacity)
        check_cursors("masses.taken", self._taken, self.snapshot.ring.ends, or_zero=True)
        check_stored("masses.values", self.state.kept, 0, largest)
        check_stored("masses.first", self._first_mass, 0, largest)
        self._is_built = False

    def new_draw(self, shape: tuple[int, ...]) -> Task:
        if not self._replace:
            points, slots = np.empty(shape[-1]), np.empty(shape[-1], np.int64)
            job = DistinctDraw(masses=self.state, rng=self.rng, points=points, slots=slots)
            return new_task(priorities.draw_distinct_steps, job)
        search = new_task(tree.find_some, self.tree)
        if math.prod(shape) >= _LARGE_SEARCH:
            search = on_two_threads(search, search, tree.GROUP)
        draw = MassDraw(masses=self.state, rng=self.rng, is_stratified=self._stratified, search=search)
        return new_task(priorities.draw_steps, draw)

    def draw(self, ids: Ids, masses: Floats, size: int) -> int:
        shape = len(ids) // size, size
        if self._draw is None or self._draw[0] != shape:
            self._draw = shape, self.new_draw(shape)
        self.journal.note(self._first_mass)
        if not self._draw[1](ids, masses, size):
            raise self.too_few(size, int(np.count_nonzero(self.tree.leaves)))
        return len(ids)

    def masses(self, ids: Ids) -> Floats:
        return self.tree.leaves[self.snapshot.ring.slots_of(ids)]
