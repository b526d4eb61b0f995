"""The table of held episodes. It is read off the rings on request, so keeping it costs nothing."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitreplay.kernels.ring import CUT, ENDED, TERMINATED, TRUNCATED
from jitreplay.table.snapshot import Snapshot
from jitreplay.table.table import Table
from jitreplay.utils.arrays import Ids


class EpisodeIndex:
    """Each held episode's first and last id, which are found again only once the rings have changed."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot, self._found_at = snapshot, (-1, -1)

    def ids_of(self, number: int) -> Ids:
        snapshot, ring, cursors = self._snapshot, self._snapshot.ring, self._snapshot.cursors
        if self._found_at != (now := (cursors.version[0], cursors.ends.sum())):
            found = [np.zeros(0, np.int64)]
            for ids in snapshot.slices():
                is_newest = ids + ring.envs == cursors.ends[ids % ring.envs]
                found.append(ids[is_newest | ring.are_last(ids)])
            self._lasts = lasts = np.concatenate(found)
            begins_env = np.diff(lasts % ring.envs, prepend=-1) != 0
            self._firsts = np.where(begins_env, cursors.oldest[lasts % ring.envs], np.roll(lasts, 1) + ring.envs)
            self._found_at = now
        if not -len(self._lasts) <= number < len(self._lasts):
            raise IndexError(f"there is no episode {number}: the buffer holds {len(self._lasts):,}")
        return np.arange(self._firsts[number], self._lasts[number] + 1, ring.envs)


def episode_table(table: Table, snapshot: Snapshot) -> NDArray[Any]:
    ring, ids = snapshot.ring, snapshot.ids()
    reward = table.layout.leaves.get(("reward",)) if table.layout else None
    if reward is not None and (reward.frames or reward.field.dtype.kind not in "biuf"):
        reward = None
    marks = ring.marks_of(ids)
    rewards = table.column(reward)[ring.slots_of(ids)] if reward else np.full(len(ids), np.nan)
    now = Snapshot(ring)  # other processes may have overwritten the oldest steps meanwhile
    now.refresh()
    kept = now.holds(ids)
    ids, marks, rewards = ids[kept], marks[kept], rewards[kept]

    stops = np.flatnonzero((marks & ENDED != 0) | (np.diff(ids % ring.envs, append=-1) != 0)) + 1
    starts = stops - np.diff(stops, prepend=0)
    returns = ("return", np.float64, reward.field.shape if reward else ())
    columns: list[Any] = [("env", "i8"), ("length", "i8"), returns, ("end", "U10"), ("whole", "?"), ("first_id", "i8")]
    rows = np.zeros(len(starts), columns)
    first = rows["first_id"] = ids[starts]
    envs = rows["env"] = first % ring.envs
    rows["length"] = stops - starts
    rows["whole"] = (first > now.cursors.oldest[envs]) | (first == now.cursors.origins[envs])
    kinds = [marks[stops - 1] & bit != 0 for bit in (TERMINATED, TRUNCATED, CUT)]
    rows["end"] = np.select(kinds, ["terminated", "truncated", "cut"], "open")
    if len(rows):
        with np.errstate(all="ignore"):  # rewards may be NaN or infinite
            rows["return"] = np.add.reduceat(rewards.astype(np.float64), starts)
    return rows
