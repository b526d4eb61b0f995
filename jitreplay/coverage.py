"""What a reader has shown: a count for each held step, and the figures that follow from the counts."""

import numpy as np
from numpy.typing import NDArray

from jitreplay.checks import check_range
from jitreplay.kernels.coverage import AGES, MOST, SEEN, SHOWN, TOTALS, Tally, count_shown, zero_arrivals
from jitreplay.ring import Held, Ids, check_cursors, steps_added, steps_held
from jitreplay.storage import Arrays

STEP_BYTES = 4


class Coverage:
    def __init__(self, held: Held, arrays: Arrays) -> None:
        self._held = held
        self._missed = arrays.new("coverage.missed", 1)  # steps that had left before the counting began
        self.tally = Tally(
            seen=held.seen,
            counts=arrays.new("coverage.counts", held.ring.slots, np.int32, per_step=True),
            zeroed=arrays.new("coverage.zeroed", held.ring.envs),
            totals=arrays.new("coverage.totals", TOTALS, np.float64),
            slots=np.empty(256, np.int64),
        )

    def begin_late(self) -> None:
        """Leave the steps that are already gone out of the figures."""
        self._missed[0] = steps_added(self._held.ring) - steps_held(self._held.ring)

    def restore(self) -> None:
        check_cursors("coverage.zeroed", self.tally.zeroed, self._held.ring.ends, or_zero=True)
        check_range("coverage.counts", self.tally.counts, 0, MOST)
        check_range("coverage.totals", self.tally.totals, 0, 2.0**128)
        check_range("coverage.missed", self._missed, 0, steps_added(self._held.ring))

    def inherit(self, other: "Coverage") -> None:
        """Go on from the counts of a buffer that holds these steps, and maybe more."""
        self.tally.totals[:], self._missed[:] = other.tally.totals, other._missed
        for ids in self._held.slices():
            self.tally.counts[ids % self._held.ring.slots] = other.counts(ids)

    def catch_up(self) -> None:
        zero_arrivals(self.tally)

    def count(self, ids: Ids) -> None:
        count_shown(self.tally, ids)

    def counts(self, ids: Ids) -> NDArray[np.int64]:
        return np.where(self._held.holds(ids), self.tally.counts[ids % self._held.ring.slots], 0).astype(np.int64)

    def stats(self) -> dict[str, float]:
        held, totals, ring = len(self._held), self.tally.totals.tolist(), self._held.ring
        seen = total = squares = 0.0
        for ids in self._held.slices():
            counts = self.tally.counts[ids % ring.slots].astype(np.float64)
            seen, total, squares = seen + np.count_nonzero(counts), total + counts.sum(), squares + (counts**2).sum()
        added = int((self._held.seen.ends // ring.envs).sum() - self._missed[0])
        return {
            "never_sampled": _share(held - seen, held),
            "evicted_unseen": _share(added - held - (totals[SEEN] - seen), added - held),
            "replay_ratio": _share(totals[SHOWN], added),
            "mean_sample_age": _share(totals[AGES], totals[SHOWN]),
            "effective_sample_size": _share(total**2, squares),
        }


def _share(part: float, whole: float) -> float:
    return float(part / whole) if whole > 0 else 0.0
