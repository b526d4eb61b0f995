"""What a reader has shown: a count for each held step, and the figures that follow from the counts."""

import numpy as np
from numpy.typing import NDArray

from jitreplay.kernels.compiler.decorators import bind
from jitreplay.kernels.compiler.tasks import new_task
from jitreplay.kernels.coverage import (
    AGES,
    MOST,
    SEEN,
    SHOWN,
    TOTALS,
    CountJob,
    CoverageCounts,
    count_shown,
    count_shown_in_bag,
    zero_arrivals,
    zero_slots,
)
from jitreplay.kernels.ring import count_held
from jitreplay.kernels.rows import Fill
from jitreplay.storage import Arrays
from jitreplay.table.plan import Block, Plan
from jitreplay.table.ring import check_cursors, steps_added
from jitreplay.table.snapshot import Snapshot
from jitreplay.table.trails import follower_of, new_trail
from jitreplay.utils.arrays import Ids
from jitreplay.utils.commits import Change
from jitreplay.utils.stored import check_stored

STEP_BYTES = 4


class Coverage:
    def __init__(self, snapshot: Snapshot, arrays: Arrays) -> None:
        self._snapshot = snapshot
        self._missed = arrays.new("coverage.missed", 1)  # steps that had left before the counting began
        self.state = CoverageCounts(
            cursors=snapshot.cursors,
            counts=arrays.new("coverage.counts", snapshot.ring.slots, np.int32, per_step=True),
            zeroed=arrays.new("coverage.zeroed", snapshot.ring.envs),
            totals=arrays.new("coverage.totals", TOTALS, np.float64),
            slots=np.empty(256, np.int64),
        )
        if snapshot.ring.is_bag:
            follower = follower_of(new_trail(snapshot.cursors, zero_slots, self.state, taken=self.state.zeroed))
        else:
            follower = new_task(zero_arrivals, self.state)
        self.followers = (follower,)
        self._count = count_shown_in_bag if snapshot.ring.is_bag else count_shown
        self._whole = CountJob(state=self.state, ids_at=0)

    def begin_late(self) -> None:
        """Leave the steps that are already gone out of the figures."""
        self._missed[0] = steps_added(self._snapshot.ring) - count_held(self._snapshot.ring)

    def restore(self) -> None:
        check_cursors("coverage.zeroed", self.state.zeroed, self._snapshot.ring.ends, or_zero=True)
        check_stored("coverage.counts", self.state.counts, 0, MOST)
        check_stored("coverage.totals", self.state.totals, 0, 2.0**128)
        check_stored("coverage.missed", self._missed, 0, steps_added(self._snapshot.ring))

    def inherit(self, other: "Coverage | None") -> None:
        """Go on from the counts of a buffer that holds these steps, and maybe more, if it kept any."""
        if other is None:
            self.begin_late()
            return
        self.state.totals[:], self._missed[:] = other.state.totals, other._missed
        for ids in self._snapshot.slices():
            self.state.counts[self._snapshot.ring.slots_of(ids)] = other.counts(ids)

    def counting(self, plan: Plan, block: Block) -> Change:
        shown = len(block.flat[plan.positions.number])
        return bind(self._count, self._whole, block.address + plan.positions.offset, 0, shown)

    def counter(self, plan: Plan) -> Fill:
        """`counting`, for a kernel."""
        job = CountJob(state=self.state, ids_at=plan.positions.offset)
        return plan.fill_of(new_task(self._count, job), plan.positions)

    def counts(self, ids: Ids) -> NDArray[np.int64]:
        counts = self.state.counts[self._snapshot.ring.slots_of(ids)]
        return np.where(self._snapshot.holds(ids), counts, 0).astype(np.int64)

    def stats(self) -> dict[str, float]:
        held, totals, ring = len(self._snapshot), self.state.totals.tolist(), self._snapshot.ring
        seen = total = squares = 0.0
        for ids in self._snapshot.slices():
            counts = self.state.counts[ring.slots_of(ids)].astype(np.float64)
            seen, total, squares = seen + np.count_nonzero(counts), total + counts.sum(), squares + (counts**2).sum()
        added = int((self._snapshot.cursors.ends // ring.envs).sum() - self._missed[0])
        gone = added - int(self._snapshot.cursors.before[-1])
        return {
            "never_sampled": _share(held - seen, held),
            "evicted_unseen": _share(gone - (totals[SEEN] - seen), gone),
            "replay_ratio": _share(totals[SHOWN], added),
            "mean_sample_age": _share(totals[AGES], totals[SHOWN]),
            "effective_sample_size": _share(total**2, squares),
        }


def _share(part: float, whole: float) -> float:
    return float(part / whole) if whole > 0 else 0.0
