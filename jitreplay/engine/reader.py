"""The learner's side of a buffer: catch up with the rings, draw, gather and deliver.

Its other calls are functions of a reader, in `updating.py`, `lookups.py`, `editing.py`, `gating.py` and `moments.py`.
"""

import math
import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from jitreplay.delivery import BlockPool, Delivery
from jitreplay.delivery.batch import Batch
from jitreplay.delivery.forking import WITHHELD, is_withheld
from jitreplay.engine.coverage import Coverage
from jitreplay.engine.locking import ReaderLocks, RefusingLock
from jitreplay.engine.pacing import UNLIMITED, Pace, RateLimitError
from jitreplay.engine.planning import Planner, Shape
from jitreplay.engine.redrawing import move_to_host, redraw
from jitreplay.engine.shortcuts import Binder, Shortcut, decline
from jitreplay.fields.layout import Layout
from jitreplay.kernels.compiler.tasks import Task
from jitreplay.kernels.interpreter import AVAILABLE
from jitreplay.kernels.priorities import Update
from jitreplay.kernels.reading import Followers, SampleJob
from jitreplay.kernels.ring import finished_edits
from jitreplay.samplers import Fifo, Sampler, SamplerState
from jitreplay.samplers.bans import Bans
from jitreplay.samplers.base import TooFewError
from jitreplay.samplers.expiry import Expire
from jitreplay.samplers.gates import GatedState
from jitreplay.storage import Arrays
from jitreplay.storage.claims import READERS
from jitreplay.table.columns import require_number
from jitreplay.table.episodes import EpisodeIndex
from jitreplay.table.flags import admitting_views
from jitreplay.table.halves import Half, HalfSnapshot
from jitreplay.table.snapshot import Snapshot
from jitreplay.table.table import Table
from jitreplay.utils.checks import batch_shape, first_rng_state
from jitreplay.utils.commits import Change, T, commit, set_attributes, set_items, with_cleanup
from jitreplay.utils.priorities import check_beta_of_sample
from jitreplay.utils.stored import check_stored
from jitreplay.views import View, check_views
from jitreplay.views.base import as_views

_MAPPED = "a forked child can't use its parent's Mapped buffer. Give it buffer.reader() instead."


class Reader(ReaderLocks):
    """Owns a sampler's state and its random stream.

    Attributes:
        sampler_arrays: The names of the sampler's own arrays, as `coverage_arrays` has those of the coverage.
        sample_at_once: With `get_at_once`, `update_at_once` and `assign_at_once`, the shortcuts of the public calls.
        getters: What `engine/lookups.py` keeps for each kind of `get`, for as long as the shortcuts hold.
        successor: The reader that a resize has put in its place. It has the same locks, and takes the calls that
            change something.
        bans: What its gates save. They are made before the gates, which an interrupt may leave unmade.
        announce_gates: Is called just before it gets gates.
        dependents: What is called, once, when the jobs that it has given out no longer hold.
        followed: The rings' `version` when it last caught up, or -1.
        stale: Counts the ids that updates named after they had left.
        update_room: What `engine/updating.py` reads an update into, once there has been one.
        queue: The batches that were drawn ahead and not handed out yet, or the error that a draw raised.
        prefetcher: A weak reference to the last one that took `queue` over, if any has.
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
        *,
        expire: Expire | None = None,
        half: Half | None = None,
        is_gated: bool = False,
    ) -> None:
        super().__init__(table, is_exclusive=sampler.exclusive)
        self.successor: Reader | None = None
        self.arrays = arrays
        self.sampler = sampler
        self.delivery = delivery
        self.pace = pace
        self.expire, self.half = expire, half
        self.snapshot = table.new_snapshot() if half is None else HalfSnapshot(table.ring, half)
        self._check_expiry(table.nest, is_complete=table.layout is not None)
        self.largest_priority = sampler.largest_priority(table.capacity)
        self._rng = arrays.new("reader.rng", 1, fill=first_rng_state(seed))
        self._is_seeded = seed is not None
        self._sampled = arrays.new("reader.sampled", 1)
        self.stale = arrays.new("reader.stale", 1)
        self.update_room: Update | None = None
        with arrays.naming() as self.coverage_arrays:
            self.coverage = Coverage(self.snapshot.ungated(), arrays) if track_coverage else None
        self.planner = Planner(table, self.snapshot, delivery, check_views(views, table, table.layout), self._rng, {})
        self.bans: Bans | None = None
        if is_gated or expire is not None or half is not None or isinstance(sampler, Fifo):
            self.state: SamplerState = GatedState(self.snapshot, self._make_bans(), self._start_sampler)
        else:
            self.state = self._start_sampler(self.snapshot)
        self._weighted = sampler.prioritized
        self.version = table.ring.version.data
        self.followed = np.full(1, -1, np.int64)
        self.announce_gates: Callable[[], None] = lambda: None
        self.dependents: set[Callable[[], None]] = set()
        self._drop_shortcuts()
        self.queue: deque[Batch | BaseException] = deque()
        self.queued_size: int | tuple[int, ...] = 0
        self.prefetcher: Callable[[], Any] | None = None
        self.episode_index = EpisodeIndex(self.snapshot.ungated())
        table.arrays.claims.watchers.add(self)

    def _start_sampler(self, snapshot: Snapshot) -> SamplerState:
        with self.arrays.naming() as self.sampler_arrays:
            return self.sampler.start(snapshot, self.arrays, self._rng)

    def _make_bans(self) -> Bans:
        if self.bans is None:
            self.bans = Bans(self.table, self.arrays, self.expire, is_queue=isinstance(self.sampler, Fifo))
        return self.bans

    @property
    def is_gated(self) -> bool:
        return isinstance(self.state, GatedState)

    def gating(self) -> tuple[GatedState, list[Change]]:
        """Its state, or if that has no gates, one that has and what puts it in place. It has caught up."""
        if isinstance(self.state, GatedState):
            return self.state, []
        state = GatedState(self.snapshot, self._make_bans(), self.state.copy_for)
        self.announce_gates()
        self._drop_shortcuts()
        return state, [*state.taking_over(), set_attributes(self, state=state)]

    def recall_jobs(self) -> None:
        for drop in list(self.dependents):
            drop()
            self.dependents.discard(drop)

    def close(self) -> None:
        self.recall_jobs()
        self.pace.close()
        self.table.arrays.claims.leave(READERS, self)

    def latest(self) -> "Reader":
        """Itself, or whichever has taken its place while a call waited for `lock`."""
        return self if self.successor is None else self.successor.latest()

    def giving_way(self, new: "Reader") -> list[Change]:
        """What makes a reader that nobody uses yet its successor. Both locks are held."""
        self._drop_shortcuts()
        kept = {name: getattr(self, name) for name in ("lock", "queue", "queued_size", "prefetcher", "_is_seeded")}
        return [set_attributes(new, **kept), set_attributes(self, successor=new)]

    def _drop_shortcuts(self) -> None:
        self.recall_jobs()
        self._binder: Binder | None = None
        self.getters: dict[Any, Any] = {}
        self._draw_at_once: Shortcut = decline
        self.sample_at_once = self.get_at_once = self.update_at_once = self.assign_at_once = self._draw_at_once

    def binder(self) -> Binder | None:
        if self._binder is None:
            self._binder = self.new_binder()
        return self._binder

    def new_binder(self) -> Binder | None:
        """None if the sampler needs Python. It must have caught up."""
        if not AVAILABLE or (tasks := self.state.tasks()) is None:
            return None
        followers = (*self.snapshot.followers, *self._view_followers(), *tasks.catch_up)
        following = Followers(cursors=self.snapshot.cursors, version=self.followed, tasks=followers)
        return Binder(following, tasks, self.coverage)

    def sample_job(self, pool: BlockPool) -> SampleJob | None:
        """What a kernel needs to draw into a block of this pool, if one can. `lock` is held."""
        self.catch_up()
        binder = self.binder()
        if binder is None or pool.plan.fills() is None:
            return None
        return binder.sample_job((binder.draw_job(pool),), self._sampled)

    def _view_followers(self) -> tuple[Task, ...]:
        return self.planner.followers + (() if self.coverage is None else self.coverage.followers)

    def after_fork(self) -> None:
        self.awaits_table = False
        self._drop_shortcuts()
        self.planner.pools.clear()  # their tasks may count on the parent's second thread
        if self.arrays.outlives_process:
            self.lock = RefusingLock(_MAPPED)
            return
        if is_withheld(self.table):
            self.lock = RefusingLock(WITHHELD)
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
        if self.bans is not None:
            self.bans.restore()
        self._drop_shortcuts()
        if sampler:
            self.state.restore(exact)

    @property
    def sampled(self) -> int:
        return int(self._sampled[0])

    @property
    def assigned_beta(self) -> float | None:
        beta = self.state.assigned_beta.item()
        return None if math.isnan(beta) else beta

    @property
    def beta(self) -> float:
        """The exponent of a sample that is given none."""
        return getattr(self.sampler, "beta", 0.0) if self.assigned_beta is None else self.assigned_beta

    def assign_beta(self, beta: float | None, *also: Change) -> None:
        with self.lock:  # a draw that was asked for keeps the old one
            commit(set_items(self.latest().state.assigned_beta, 0, math.nan if beta is None else beta), *also)

    def inherit_priorities(self, old: "Reader") -> None:
        """Take the priorities of the steps that are held from another reader, whose table has the same ids."""
        old.catch_up()
        self.catch_up()
        if old.sampler.prioritized and self.sampler.prioritized:
            for ids in self.snapshot.slices():
                self.state.inherit(old.state.inner, ids, self.largest_priority)

    def inherit(self, old: "Reader") -> None:
        """Go on as the reader of a table of another capacity would have."""
        self._rng[:], self._sampled[0], self.stale[:] = old._rng, old.sampled, old.stale
        if self.bans is not None and old.bans is not None:
            snapshot = self.table.new_snapshot()
            snapshot.refresh()
            self.bans.inherit(old.bans, snapshot)
        self.inherit_priorities(old)
        self.state.inner.take_place_of(old.state.inner)
        if self.coverage is not None:
            self.coverage.inherit(old.coverage)

    def reseed(self, seed: int | None) -> None:
        """Start a new random stream, or with None, hold to the present one."""
        self._is_seeded = True
        if seed is not None:
            self._rng[0] = first_rng_state(seed)

    def keeping_the_stream(self, work: Callable[[], T]) -> T:
        """Do work that may draw random numbers, and leave the stream as it was."""
        put_back = set_items(self._rng, ..., self._rng.copy())

        def noted() -> tuple[T, list[Change]]:
            self.state.journal.note(self._rng)
            return with_cleanup(work, put_back), []

        return self.state.journal.run(noted)

    def _dropping_loaded_queue(self) -> list[Change]:
        """What forgets the batches that a checkpoint brought, unless an iterator has taken them over."""
        return [] if self.prefetcher is not None or not self.queue else [partial(self.queue.clear)]

    def accept(self, layout: Layout) -> None:
        self.delivery.accept(layout)
        check_views(self.views, self.table, layout)
        self._check_expiry(layout.nest, is_complete=True)

    def _check_expiry(self, nest: dict[str, Any], *, is_complete: bool) -> None:
        if self.expire is not None and self.expire.field is not None:
            require_number(self.expire, self.expire.field, nest, is_complete=is_complete)

    @property
    def views(self) -> tuple[View, ...]:
        return self.planner.views

    def set_views(self, views: Any) -> None:
        views = as_views(views)
        with self.lock:
            if self.successor is not None:
                self.successor.set_views(views)
            elif (changes := self.planner.retuning(views)) is None:
                self._lock_table(partial(self._replan, views))
            else:
                commit(*changes, *self._dropping_loaded_queue())

    def _replan(self, views: tuple[View, ...]) -> None:
        check_views(views, self.table, self.table.layout)
        self.catch_up()
        self._drop_shortcuts()
        kept = self.planner.states_for(views)
        snapshot = self.snapshot.ungated() if kept is None else self.snapshot
        planner = Planner(self.table, snapshot, self.delivery, views, self._rng, kept or {})
        changes = [set_attributes(self, planner=planner), *self._dropping_loaded_queue()]
        if kept is None:
            for follower in planner.followers:
                follower()
            state = self.state.copy_for(snapshot)
            changes += [*state.taking_over(), set_attributes(self, state=state)]
        if views:
            changes.append(admitting_views(self.table))
        commit(*changes, set_attributes(self, snapshot=snapshot))

    def _take_snapshot(self) -> None:
        self.snapshot.refresh()
        for follower in self._view_followers():
            follower()

    def catch_up(self) -> None:
        """The version rises just after a step is published, so only calls that must be fast go by it."""
        version, self.followed[0] = self.version[0], -1
        self._lock_table(self._take_snapshot)
        self.state.catch_up()
        self.followed[0] = version

    def sample(self, n: Any, beta: Any) -> Batch:
        if self.pace is UNLIMITED:
            return self.draw(n, beta)
        check_beta_of_sample(beta)
        while True:
            self.latest().wait_to_sample(n)
            try:
                return self.draw(n, beta)
            except TooFewError:  # another thread may have taken the rows that it waited for
                if not self.pace.waits_for_rows:
                    raise

    def wait_to_sample(self, n: Any) -> None:
        try:
            self.pace.before_sample(partial(self.has_rows, n))
        except RateLimitError:
            if self.successor is None:
                raise
            self.successor.wait_to_sample(n)

    def has_rows(self, n: Any) -> bool:
        """Whether a queue could give a sample of this size now."""
        if (rows := math.prod(batch_shape(n))) > self.table.capacity:
            raise ValueError(f"a queue of {self.table.capacity:,} steps can never give {rows:,} rows at once")
        with self.lock:
            reader = self.latest()
            reader.catch_up()
            return reader.state.count_servable() >= rows

    def draw(self, n: Any, beta: Any) -> Batch:
        """A sample that no rate limit holds back."""
        with self.lock:
            if self.successor is not None:
                return self.successor.draw(n, beta)
            if not self.pace.needs_python:
                return self._draw(n, beta)
            counted = self._sampled.copy()

            def count() -> None:
                commit(*self.pace.counting(self.sampled - int(counted[0])), set_items(counted, ..., self._sampled))

            return with_cleanup(partial(self._draw, n, beta), count)

    def _draw(self, n: Any, beta: Any) -> Batch:
        batch: Batch | None = self._draw_at_once(n, beta)
        if batch is None:
            beta, shape = check_beta_of_sample(beta), batch_shape(n)
            if self.version[0] != self.followed[0]:
                self.catch_up()
            batch = self._bind_and_draw(shape, beta)
            if batch is None:
                beta = self.assigned_beta if beta is None else beta
                draw = partial(self.state.journal.run, partial(self._draw_in_steps, shape, beta))
                return self._lock_table(draw) if self.delivery.locks_table else draw()
        return batch

    def _check_shape(self, shape: Shape) -> None:
        if shape not in self.planner.pools:
            self.state.check_shape(shape)
            if self.table.layout is None:
                raise self.state.too_few(shape[-1])
            self.accept(self.table.layout)  # a second reader had no say in the fields

    def _bind_and_draw(self, shape: Shape, beta: float | None) -> Batch | None:
        """Give the shortcut a plan and a free block for this shape, if nothing needs Python, and try it again."""
        self._check_shape(shape)
        pools = self.planner.pools
        if self.planner.needs_python or not self.delivery.fills_in_place or (binder := self.binder()) is None:
            return None
        pools.take(self.planner.roomy_pool(shape), len(self.queue))
        if self.planner.needs_python:
            return None
        if not binder.has_bound(pools) or self._draw_at_once is decline:
            self._draw_at_once = self.sample_at_once = decline  # in case what follows is interrupted
            self._draw_at_once = binder.bind_sample(pools, self._sampled)
            self.sample_at_once = decline if self.pace.needs_python else self._draw_at_once
        return self._draw_at_once(shape if len(shape) > 1 else shape[0], beta)

    def _draw_in_steps(self, shape: Shape, beta: float | None) -> tuple[Batch, list[Change]]:
        """A batch, and what counts it."""
        self.state.journal.note(self._rng)
        pool, size = self.planner.pool(shape), shape[-1]
        plan, block = pool.plan, self.planner.pools.take(pool, len(self.queue))
        try:
            count = self.state.draw(block.ids, block.masses, size)
        except ValueError:  # `len` may already count steps that the version doesn't show
            self.catch_up()
            count = self.state.draw(block.ids, block.masses, size)
        if count < size:
            plan, block = move_to_host(self.planner, (count,), block)
            size = count
        if self._weighted:
            self.state.weigh(block.masses, block.weights, size, beta)
        edits = self.version[1]
        if plan.fill(block) or self.version[1] != finished_edits(edits):
            plan, block = self.unedited(partial(redraw, self, plan, block, edits))
            self.state.weigh(block.masses, block.weights, size, beta)
        changes = [set_items(self._sampled, 0, self.sampled + count), *self.state.counting(block.ids)]
        if self.coverage is not None:
            changes.append(self.coverage.counting(plan, block))
        return self.delivery.deliver(plan, block, self._weighted), changes

    def restart_sampler(self) -> None:
        """Drop what is left of a pass."""
        with self.lock:
            commit(*self.state.clearing())

    def clearing(self) -> list[Change]:
        """Its part in emptying the buffer. The steps that go can't be paid for any more."""
        return [*self.state.clearing(), *self._dropping_loaded_queue(), *self.pace.paying()]

    def stats(self) -> dict[str, Any]:
        return self.locked(self._stats)

    def _stats(self) -> dict[str, Any]:
        self.catch_up()
        stats = {"sampled": self.sampled, "stale_updates": int(self.stale[0])}
        stats |= {"servable": len(self.snapshot), "unservable_steps": 0, "excluded": 0, "expired": 0}
        for view in self.planner.states.values():
            stats |= view.stats()
        return stats | self.state.stats() | ({} if self.coverage is None else self.coverage.stats())
