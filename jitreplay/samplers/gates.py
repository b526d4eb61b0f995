"""Keep any sampler from the steps that are excluded, expired, dequeued or the other half's."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jitreplay.kernels import gates, staleness
from jitreplay.kernels.compiler.decorators import bind
from jitreplay.kernels.compiler.tasks import Task, new_task
from jitreplay.kernels.gates import DEQUEUED, EXCLUDED, EXPIRED, STALE, USED_UP
from jitreplay.samplers.bans import Bans
from jitreplay.samplers.base import SamplerState, SamplerTasks, TooFewError
from jitreplay.samplers.expiry import Version, lowest_fresh_key
from jitreplay.table.columns import column_of, new_tournament, require_number
from jitreplay.table.snapshot import Snapshot
from jitreplay.table.trails import follower_of, new_trail
from jitreplay.utils.arrays import Floats, Ids, Mask
from jitreplay.utils.commits import Change, set_items, with_cleanup

_NO_IDS = np.zeros(0, np.int64)
_REASONS = {EXCLUDED: "excluded", USED_UP: "used up", STALE: "expired, being too old", DEQUEUED: "already drawn"}


class _Staleness(NamedTuple):
    """What expires steps by `Expire.field`. It is made once the fields are known."""

    job: staleness.Staleness
    follower: Task


class GatedState(SamplerState):
    """Wraps a sampler's state, whose snapshot has only the open gates as servable.

    A draw only claims uses, and gives them up at its end. They count once the batch is whole.

    Args:
        viewed: The snapshot as the views left it.
        start: Makes the sampler's state for a snapshot.
    """

    def __init__(self, viewed: Snapshot, bans: Bans, start: Callable[[Snapshot], SamplerState]) -> None:
        self.bans, self._viewed = bans, viewed
        self.snapshot = snapshot = viewed.with_bans()
        claims = snapshot.ring.slots if bans.limits_draws else 0
        self._gates = gates.Gates(
            cursors=snapshot.cursors,
            bans=bans.bits,
            uses=bans.uses,
            most_uses=bans.most_uses,
            is_queue=bans.is_queue,
            claims=snapshot.derived.scratch("gates.claims", claims, np.int32, per_step=True),
            viewed=viewed.servable,
            own=viewed.own,
            servable=snapshot.servable,
        )
        self._forget = follower_of(new_trail(snapshot.cursors, gates.forget_bans, self._gates, taken=bans.taken))
        self._follow = follower_of(new_trail(snapshot.cursors, gates.follow_gates, self._gates, decisions=viewed))
        self._forget()
        self._follow()
        self._inner = inner = start(snapshot)
        self.arrays, self.rng, self.journal = inner.arrays, inner.rng, inner.journal
        self.assigned_beta = inner.assigned_beta
        self._regating = gates.Regating(gates=self._gates, tell=inner.regate)
        self._staleness: _Staleness | None = None

    @property
    def inner(self) -> SamplerState:
        return self._inner

    def copy_for(self, snapshot: Snapshot) -> SamplerState:
        return GatedState(snapshot, self.bans, self._inner.copy_for)

    def _followers(self) -> tuple[Task, ...]:
        if self._staleness is None and self.bans.field is not None and self.bans.table.layout is not None:
            self._staleness = self._new_staleness(self.bans.field)
        if self._staleness is None:
            return self._forget, self._follow
        return self._forget, self._staleness.follower, self._follow

    def _new_staleness(self, name: str) -> _Staleness:
        table, snapshot = self.bans.table, self.snapshot
        assert table.layout is not None
        require_number(self.bans.expire, name, table.layout.nest, is_complete=True)
        job = staleness.Staleness(
            regating=self._regating,
            column=column_of(table.rows, table.layout, name),
            fresh=new_tournament(snapshot.derived, "fresh", snapshot.ring.slots, _NO_IDS),
            bound=np.array([self._lowest_fresh_key(self.bans.version)], np.int64),
        )
        table.is_watched[job.column.leaf] = True
        trail = new_trail(snapshot.cursors, staleness.follow_staleness, job, edits=table.edits)
        return _Staleness(job, follower_of(trail))

    def _lowest_fresh_key(self, version: Version | None) -> int:
        expire = self.bans.expire
        assert expire is not None
        return lowest_fresh_key(version, expire.lag, self.bans.table.nest[str(expire.field)].dtype)

    def catch_up(self) -> None:
        for follower in self._followers():
            follower()
        self._inner.catch_up()

    def tasks(self) -> SamplerTasks | None:
        tasks = self._inner.tasks()
        if tasks is None or self.bans.table.layout is None:  # the fields may bring a follower
            return None
        tasks = tasks._replace(catch_up=(*self._followers(), *tasks.catch_up))
        if not self.bans.limits_draws:
            return tasks
        return tasks._replace(new_draw=partial(self._new_draw, tasks.new_draw), new_counts=self._new_counts)

    def _new_draw(self, new_draw: Callable[[tuple[int, ...]], Task], shape: tuple[int, ...]) -> Task:
        if self.bans.is_queue:  # whose rows are all distinct
            return new_draw(shape)
        changed = self._inner.changed_by_draws
        job = gates.LimitedDraw(regating=self._regating, draw=new_draw(shape), rng=self.rng, changed=changed)
        return new_task(gates.draw_within_uses, job)

    def _new_counts(self, ids_at: int) -> tuple[Task, ...]:
        job = gates.UseJob(regating=self._regating, ids_at=ids_at, then=self._inner.after_regating)
        return (new_task(gates.count_uses, job),)

    def counting(self, ids: Ids) -> list[Change]:
        if not self.bans.limits_draws:
            return []
        return [self._new_counts(0)[0].bound(ids.ctypes.data, 0, len(ids))]

    def draw(self, ids: Ids, masses: Floats, size: int) -> int:
        return self.draw_beside(_NO_IDS, ids, masses, size)

    def draw_beside(self, kept: Ids, ids: Ids, masses: Floats, size: int) -> int:
        ids[:] = -1
        try:
            if self.bans.limits_draws:
                return self._draw_within_uses(kept, ids, masses, size)
            return self._inner.draw(ids, masses, size)
        except TooFewError as error:
            self.journal.take_back()
            drawn = int(np.count_nonzero(ids >= 0)) if self.bans.limits_draws else 0
            raise self._explained(error, len(ids), drawn) from None

    def _draw_within_uses(self, kept: Ids, ids: Ids, masses: Floats, size: int) -> int:
        """As the kernel of that name, with the same draws."""

        def draw() -> int:
            gates.claim(self._gates, kept.copy(), np.empty(len(kept)))
            gates.hold_back(self._regating, kept, False)
            return self._draw_in_rounds(ids, masses, size)

        def give_up_claims() -> None:
            gates.hold_back(self._regating, np.append(kept, ids), True)

        return with_cleanup(draw, give_up_claims)

    def could_repeat(self, ids: Ids, kept: Ids) -> Mask:
        is_servable = self.snapshot.can_serve(ids)
        if self.bans.is_queue:
            return np.zeros_like(is_servable)
        if not self.bans.most_uses:
            return is_servable
        kept = np.sort(kept)
        claims = np.searchsorted(kept, ids, "right") - np.searchsorted(kept, ids)
        return is_servable & (self.bans.uses[self.snapshot.ring.slots_of(ids)] + claims < self.bans.most_uses)

    def _draw_in_rounds(self, ids: Ids, masses: Floats, size: int) -> int:
        """Draw, keep the rows whose steps have a use left, and draw again for the rest."""
        drawn = 0
        while drawn < len(ids):
            count = len(ids) if self.bans.is_queue else size - drawn % size
            round_ids, round_masses = np.empty(count, np.int64), masses[drawn : drawn + count]
            found = self._inner.draw(round_ids, round_masses, count)
            ids[drawn : drawn + found] = round_ids[:found]
            kept = gates.claim(self._gates, ids[drawn : drawn + found], round_masses)
            gates.hold_back(self._regating, ids[drawn : drawn + kept], False)
            ids[drawn + kept : drawn + found] = -1
            drawn += kept
            if found < count:  # a pass's last batch
                break
        return drawn

    def _explained(self, error: TooFewError, rows: int, drawn: int) -> TooFewError:
        """The sampler's error, with how many steps are banned and why."""
        held, servable, own = len(self.snapshot), self._inner.count_servable(), self.snapshot.own
        counts = {words: self.bans.count(bit, own) for bit, words in _REASONS.items()}
        reasons = ", ".join(f"{count:,} {words}" for words, count in counts.items() if count)
        if drawn:
            text = f"{rows:,} rows were asked for, but the steps' uses ran out after {drawn:,}"
        elif self.bans.is_queue and servable:
            text = f"{rows:,} rows were asked for, but the queue has only {servable:,} left"
        else:
            text = str(error) if servable or not reasons else "no step can be drawn"
        return TooFewError(f"{text}. Of the {held:,} steps held: {reasons}." if reasons else text)

    def banning(self, slots: Ids, added: int, removed: int = 0) -> list[Change]:
        """What changes these bits of the bans of held steps."""
        reopening = self._inner.reopening() if removed else []
        return [bind(gates.set_bans, self._regating, slots, added, removed), *reopening, *self._after_regating()]

    def advancing(self, version: Version) -> list[Change]:
        """What sets the version, and expires the steps that it leaves too old."""
        changes = [self.bans.setting_version(version)]
        if self._staleness is not None:
            job = self._staleness.job
            changes += [set_items(job.bound, 0, self._lowest_fresh_key(version)), bind(staleness.expire_stale, job)]
        return changes + self._after_regating()

    def _after_regating(self) -> list[Change]:
        return [task.bound() for task in self._inner.after_regating]

    def is_excluded(self, ids: Ids) -> Mask:
        return self.bans.bits[self.snapshot.ring.slots_of(ids)] & EXCLUDED != 0

    def without_excluded(self, ids: Ids) -> Ids:
        return ids[~self.is_excluded(ids)]

    def restore(self, exact: bool) -> None:
        self._inner.restore(exact)

    def stats(self) -> dict[str, Any]:
        own = self.snapshot.own
        stats: dict[str, Any] = {"excluded": self.bans.count(EXCLUDED, own), "expired": self.bans.count(EXPIRED, own)}
        if self.bans.field is not None:
            stats["version"] = self.bans.version
        return stats | {"servable": self.count_servable()} | self._inner.stats()

    # The rest is the sampler's own.

    def check_shape(self, shape: tuple[int, ...]) -> None:
        self._inner.check_shape(shape)

    def taking_over(self) -> list[Change]:
        return self._inner.taking_over()

    def clearing(self) -> list[Change]:
        return self._inner.clearing()

    def before_save(self) -> None:
        self._inner.before_save()

    def priorities(self, ids: Ids) -> Floats:
        return self._inner.priorities(ids)

    def inherit(self, other: SamplerState, ids: Ids, limit: float) -> None:
        self._inner.inherit(other, ids, limit)

    def weigh(self, masses: Floats, weights: NDArray[np.float32], size: int, beta: float | None) -> None:
        self._inner.weigh(masses, weights, size, beta)

    def updating(self, slots: Ids, priorities: Floats, count: int) -> list[Change]:
        return self._inner.updating(slots, priorities, count)

    def masses(self, ids: Ids) -> Floats:
        return self._inner.masses(ids)

    def count_servable(self) -> int:
        return self._inner.count_servable()
