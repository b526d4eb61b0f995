"""The learner's side of a buffer: catch up with the rings, draw, gather, deliver, and take priorities back."""

import threading
from collections import deque
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from jitreplay.delivery import BlockPool, BlockPools, Delivery
from jitreplay.delivery.batch import Batch
from jitreplay.delivery.fetching import to_host
from jitreplay.engine.coverage import Coverage
from jitreplay.engine.pacing import Pace
from jitreplay.engine.redrawing import move_to, redraw
from jitreplay.fields.intake import address
from jitreplay.fields.layout import Layout
from jitreplay.kernels.priorities import Update, read_update
from jitreplay.kernels.ring import finished_edits
from jitreplay.samplers import Sampler
from jitreplay.storage import Arrays
from jitreplay.table.episodes import EpisodeIndex, episode_table
from jitreplay.table.plan import Block, Plan
from jitreplay.table.snapshot import Snapshot
from jitreplay.table.table import Table
from jitreplay.utils.arrays import Floats, Ids, to_float_array
from jitreplay.utils.checks import batch_shape, check_int, first_rng_state
from jitreplay.utils.messages import describe
from jitreplay.utils.priorities import check_beta_of_sample, check_errors, to_update_arrays
from jitreplay.utils.stored import check_stored
from jitreplay.views import View, ViewState, check_views


class Reader:
    """Owns a sampler's state and its random stream. It takes `lock`, and after that sometimes the table's.

    Attributes:
        sampler_arrays: The names of the sampler's own arrays, as `coverage_arrays` has those of the coverage.
        queue: The batches that were drawn ahead and not handed out yet, or the error that a draw raised.
    """

    def __init__(
        self,
        table: Table,
        arrays: Arrays,
        sampler: Sampler,
        views: Any,
        delivery: Delivery,
        seed: int | None,
        track_coverage: bool,
        pace: Pace,
    ) -> None:
        self.lock: Any = table.lock if sampler.exclusive else threading.RLock()
        self.table = table
        self.arrays = arrays
        self.sampler = sampler
        self.delivery = delivery
        self.pace = pace
        self.snapshot = Snapshot(table.ring)
        self.largest_priority = sampler.largest_priority(table.capacity)
        self._rng = arrays.new("reader.rng", 1, fill=first_rng_state(seed))
        self._is_seeded = seed is not None
        self._sampled = arrays.new("reader.sampled", 1).data
        self._update = self._new_update(arrays.new("reader.stale", 1), 0)
        with arrays.naming() as self.coverage_arrays:
            self.coverage = Coverage(self.snapshot, arrays) if track_coverage else None
        self._start_views(check_views(views, table, table.layout))
        with arrays.naming() as self.sampler_arrays:
            self.state = sampler.start(self.snapshot, arrays, self._rng)
        self._weighted = sampler.prioritized
        self._version = table.ring.version.data
        self._followed = -1
        self.queue: deque[Batch | BaseException] = deque()
        self.queued_size: int | tuple[int, ...] = 0
        self.queue_is_taken = False
        self._episodes = EpisodeIndex(self.snapshot)
        table.arrays.claims.watchers.add(self)

    def after_fork(self) -> None:
        if self.arrays.outlives_process:
            self.lock = _NotInAFork()
            return
        if not self._is_seeded:  # or all children would draw the same batches
            self._rng[0] = first_rng_state(None)
        if not self.sampler.exclusive:
            self.lock = threading.RLock()

    def restore(self, *, sampler: bool, exact: bool) -> None:
        """Check the arrays that came from a file, which include the sampler's if `sampler` is set."""
        for name in ("reader.sampled", "reader.stale"):
            check_stored(name, self.arrays.kept[name], 0, 2**62)
        if self.coverage is not None:
            self.coverage.restore()
        if sampler:
            self.state.restore(exact)

    @property
    def sampled(self) -> int:
        return self._sampled[0]

    def inherit_priorities(self, old: "Reader") -> None:
        """Take the priorities of the steps that are held from another reader, whose table has the same ids."""
        old.catch_up()
        self.catch_up()
        if old.sampler.prioritized and self.sampler.prioritized:
            for ids in self.snapshot.slices():
                self.state.inherit(old.state, ids, self.largest_priority)

    def inherit(self, old: "Reader") -> None:
        """Go on as the reader of a table of another capacity would have."""
        self._rng[:], self._sampled[0], self._update.stale[:] = old._rng, old.sampled, old._update.stale
        self.inherit_priorities(old)
        if self.coverage is not None:
            self.coverage.inherit(old.coverage)

    def reseed(self, seed: int | None) -> None:
        """Start a new random stream, or with None, hold to the present one."""
        self._is_seeded = True
        if seed is not None:
            self._rng[0] = first_rng_state(seed)

    def drop_loaded_queue(self) -> None:
        """Forget the batches that a checkpoint brought, unless an iterator has taken them over."""
        if not self.queue_is_taken:
            self.queue.clear()

    def accept(self, layout: Layout) -> None:
        self.delivery.accept(layout)
        check_views(self.views, self.table, layout)

    def _start_views(self, views: tuple[View, ...]) -> None:
        self.views = views
        self._pools, self._host_pools = BlockPools(), BlockPools()
        self.snapshot.serve_all()
        self._view_states = [
            view.start(self.snapshot, self._rng) for view in sorted(views, key=lambda view: view.stage)
        ]

    def set_views(self, views: Any) -> None:
        with self.lock, self.table.lock:
            views = check_views(views, self.table, self.table.layout)
            self.catch_up()
            self._start_views(views)
            self._take_snapshot()
            self.state.refresh_gates()
            self.drop_loaded_queue()

    def _take_snapshot(self) -> None:
        with self.table.lock:
            self.snapshot.refresh()
            for view in self._view_states:
                view.catch_up()
            if self.coverage is not None:
                self.coverage.catch_up()

    def catch_up(self) -> None:
        """The version rises just after a step is published, so only calls that must be fast go by it."""
        version = self._version[0]
        self._take_snapshot()
        self.state.catch_up()
        self._followed = version

    def sample(self, n: Any, beta: Any) -> Batch:
        self.pace.before_sample()
        return self.draw(n, beta)

    def draw(self, n: Any, beta: Any) -> Batch:
        """A sample that no rate limit holds back."""
        if beta is not None:
            beta = check_beta_of_sample(beta)
        with self.lock:
            if self._version[0] != self._followed:
                self.catch_up()
            pool = (type(n) is int and self._pools.get(n)) or self._pool_for(n)
            plan, block = pool.plan, pool.take()
            size = plan.shape[-1]
            try:
                count = self.state.draw(block.ids, block.masses, size)
            except ValueError:  # `len` may already count steps that the version doesn't show
                self.catch_up()
                count = self.state.draw(block.ids, block.masses, size)
            if count < size:
                plan, block = move_to(self.host_pool((count,)), block)
                size = count
            if self._weighted:
                self.state.weigh(block.masses, block.weights, size, beta)
            lost, edits = 0, self._version[1]
            for step in plan.steps:
                lost += step(block)
            if lost or self._version[1] != finished_edits(edits):
                plan, block = redraw(self, plan, block, edits)
                self.state.weigh(block.masses, block.weights, size, beta)
            if self.coverage is not None:
                self.coverage.count(block.flat[plan.positions.number])
            self._sampled[0] += count
            self.pace.count_sampled(count)
            return self.delivery.deliver(plan, block, self._weighted)

    def _pool_for(self, n: Any) -> BlockPool:
        shape = batch_shape(n)
        key = shape if len(shape) > 1 else shape[0]
        if key in self._pools:
            return self._pools[key]
        self.state.check_shape(shape)
        if self.table.layout is None:
            raise self.state.too_few(shape[-1])
        self.accept(self.table.layout)  # a second reader had no say in the fields
        return self._pools.keep(key, self.delivery.new_pool(self._plan(shape, self._view_states)))

    def _plan(self, shape: tuple[int, ...], views: list[ViewState]) -> Plan:
        """A plan that is yet to be finished."""
        assert self.table.layout is not None
        horizon = min(max([1, *(view.horizon for view in self.views)]), self.table.capacity // self.table.ring.envs)
        plan = Plan(self.table, self.table.layout, self.snapshot, shape, horizon)
        for view in views:
            view.edit(plan)
        return plan

    def host_pool(self, shape: tuple[int, ...]) -> BlockPool:
        """Blocks that the host fills alone, whatever the delivery."""
        pools = self._host_pools
        return pools.get(shape) or pools.keep(shape, BlockPool(self._plan(shape, self._view_states).finish()))

    def update(self, ids: Any, errors: Any) -> None:
        wide = False
        found = self.delivery.locate(ids, errors)
        if found is None:
            ids, errors = to_update_arrays(*to_host(ids, errors))
            found, wide = (address(ids), address(errors), ids.size), True
        ids_at, errors_at, count = found
        with self.lock:
            if self._version[0] != self._followed:
                self.catch_up()
            update = self._update
            if count > len(update.slots):
                update = self._new_update(update.stale, count)
                if count <= 2**16:
                    self._update = update
            kept = read_update(self.snapshot.cursors, update, ids_at, errors_at, wide, count)
            if kept < 0:
                self.snapshot.issued(ids)
                check_errors(to_float_array("errors", errors), self.largest_priority)
                raise RuntimeError("ids or errors changed while update_priorities was reading them")
            self.state.update(update.slots, update.values, kept)

    def _new_update(self, stale: Ids, count: int) -> Update:
        return Update(slots=np.empty(count, np.int64), values=np.empty(count), stale=stale, limit=self.largest_priority)

    def masses(self, ids: Any) -> Floats:
        with self.lock:
            self.catch_up()
            ids = self.snapshot.issued(ids)
            masses, servable = np.zeros(ids.shape), self.snapshot.can_serve(ids)
            masses[servable] = self.state.masses(ids[servable])
            return masses

    def ids(self, grid: bool) -> Ids:
        with self.lock:
            self.catch_up()
            ids, counts = self.snapshot.ids(), np.diff(self.snapshot.cursors.before)
        if not grid:
            return ids
        if counts.min() != counts.max():
            raise ValueError(
                f"grid=True needs every env to hold as many steps, but they hold {describe(counts.tolist())}"
            )
        return ids.reshape(len(counts), counts[0]).T.copy()

    def sample_counts(self, ids: Any) -> Ids:
        if self.coverage is None:
            raise ValueError("sample_counts() needs a buffer made with track_coverage=True")
        with self.lock:
            self.catch_up()
            return self.coverage.counts(self.snapshot.issued(ids))

    def get(self, ids: Any) -> Batch:
        with self.lock, self.table.arrays.claims.editing(shared=True):
            self.catch_up()
            ids = self.snapshot.issued(ids)
            self._require_held(ids)
            if self.table.layout is None:
                raise self.state.too_few(0)
            plan = self._plan(ids.shape, []).finish()
            block = Block(plan)
            block.ids[:] = ids.ravel()
            if plan.fill(block):
                self.catch_up()
                self._require_held(ids)
            return self.delivery.deliver(plan, block, False)

    def _require_held(self, ids: Ids) -> None:
        missing = ids[~self.snapshot.holds(ids)]
        if len(missing) and missing[0] < 0:
            raise ValueError("the id -1 is no step")
        if len(missing):
            raise ValueError(f"the step with id {missing[0]} has left the buffer")

    def restart_sampler(self) -> None:
        """Drop what is left of a pass."""
        with self.lock:
            self.state.clear()

    def after_clear(self) -> None:
        self._take_snapshot()
        self.state.clear()
        self.drop_loaded_queue()
        self.pace.mark_paid()  # the steps that are gone can't be paid for any more

    def stats(self) -> dict[str, Any]:
        with self.lock:
            self.catch_up()
            stats = {"sampled": self._sampled[0], "stale_updates": int(self._update.stale[0])}
            stats |= {"servable": len(self.snapshot), "unservable_steps": 0}
            for view in self._view_states:
                stats |= view.stats()
            return stats | self.state.stats() | ({} if self.coverage is None else self.coverage.stats())

    def episodes(self) -> NDArray[Any]:
        with self.lock, self.table.arrays.claims.editing(shared=True):
            self.catch_up()
            return episode_table(self.table, self.snapshot)

    def episode(self, index: Any) -> Batch:
        with self.lock, self.table.lock:
            self.catch_up()
            return self.get(self._episodes.ids_of(check_int("an episode's number", index, -(2**62), 2**62)))


class _NotInAFork:
    """Stands in for the lock of a reader whose state lies in files that its parent still uses."""

    def __enter__(self) -> NoReturn:
        raise ValueError("a forked child can't use its parent's Mapped buffer. Give it buffer.reader() instead.")

    def __exit__(self, *_: object) -> None:
        pass
