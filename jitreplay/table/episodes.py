"""The table of held episodes. It is read off the rings on request, so keeping it costs nothing."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitreplay.kernels.ring import CUT, ENDED, TERMINATED, TRUNCATED
from jitreplay.table.snapshot import Snapshot
from jitreplay.table.table import Table
from jitreplay.utils.arrays import Bytes, Ids

_SLICE = 2**14  # steps, or numbers in their rewards, that are read at a time


class EpisodeIndex:
    """Each held episode's first and last id, which are found again only once the rings have changed."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._found_at = (-1, -1)
        self._firsts = self._lasts = np.zeros(0, np.int64)

    def ids_of(self, number: int) -> Ids:
        cursors = self._snapshot.cursors
        now = (cursors.version[0], cursors.ends.sum() + cursors.oldest.sum())  # a killed writer leaves the version
        if self._found_at != now:
            self._firsts, self._lasts = episode_bounds(self._snapshot)
            self._found_at = now
        if not -len(self._lasts) <= number < len(self._lasts):
            raise IndexError(f"there is no episode {number}: the buffer holds {len(self._lasts):,}")
        return np.arange(self._firsts[number], self._lasts[number] + 1, self._snapshot.ring.envs)


def episode_bounds(snapshot: Snapshot) -> tuple[Ids, Ids]:
    """Each held episode's first and last held id, env by env and oldest first."""
    ring, cursors = snapshot.ring, snapshot.cursors
    firsts, lasts, follows_last = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)], True
    for ids in snapshot.slices(_SLICE):
        is_last = (ids + ring.envs == cursors.ends[ids % ring.envs]) | ring.are_last(ids)
        firsts.append(ids[np.append(follows_last, is_last[:-1])])
        lasts.append(ids[is_last])
        follows_last = is_last[-1]
    return np.concatenate(firsts), np.concatenate(lasts)


def episode_table(table: Table, snapshot: Snapshot) -> NDArray[Any]:
    """A row for each held episode. The steps are read a slice at a time, so only the rows take much memory."""
    ring, column = snapshot.ring, _reward_column(table)
    reward_shape = column.shape[1:]
    rows = _new_rows(0, reward_shape)
    now = Snapshot(ring)
    # Other processes may overwrite steps before they are read. An env's rows then start anew, after the gap.
    valid_from = snapshot.cursors.oldest.copy()
    for ids in snapshot.slices(_SLICE // max(math.prod(reward_shape), 1) + 1):
        slots = ring.slots_of(ids)
        marks, rewards = ring.marks[slots], column[slots]
        now.refresh()
        kept = now.holds(ids)
        overtaken = ids[~kept] % ring.envs
        valid_from[overtaken] = now.cursors.oldest[overtaken]
        if kept.any():
            _append_rows(rows, _summarize(now, ids[kept], marks[kept], rewards[kept]), ring.envs)
    is_valid = rows["first_id"] >= valid_from[rows["env"]]
    return rows if is_valid.all() else rows[is_valid]


def _reward_column(table: Table) -> NDArray[Any]:
    """Each slot's reward, or NaN if there is no such field of real numbers."""
    reward = table.layout.leaves.get(("reward",)) if table.layout else None
    if reward is None or not reward.is_in_row or reward.field.dtype.kind not in "biuf":
        return np.broadcast_to(np.nan, table.ring.slots)
    return table.column(reward)


def _new_rows(count: int, reward_shape: tuple[int, ...]) -> NDArray[Any]:
    returns = ("return", np.float64, reward_shape)
    columns: list[Any] = [("env", "i8"), ("length", "i8"), returns, ("end", "U10"), ("whole", "?"), ("first_id", "i8")]
    return np.zeros(count, columns)


def _summarize(now: Snapshot, ids: Ids, marks: Bytes, rewards: NDArray[Any]) -> NDArray[Any]:
    """The rows of one slice of steps. An episode that goes on in the next slice counts as open."""
    step_envs = ids % now.ring.envs
    is_last = (marks & ENDED != 0) | (np.diff(step_envs, append=-1) != 0)
    stops = np.flatnonzero(is_last) + 1
    lengths = np.diff(stops, prepend=0)
    starts = stops - lengths
    firsts, envs = ids[starts], step_envs[starts]
    rows = _new_rows(len(starts), rewards.shape[1:])
    rows["env"], rows["length"], rows["first_id"] = envs, lengths, firsts
    rows["whole"] = (firsts > now.cursors.oldest[envs]) | (firsts == now.cursors.origins[envs])
    kinds = [marks[stops - 1] & bit != 0 for bit in (TERMINATED, TRUNCATED, CUT)]
    rows["end"] = np.select(kinds, ["terminated", "truncated", "cut"], "open")
    with np.errstate(all="ignore"):  # rewards may be NaN or infinite
        rows["return"] = np.add.reduceat(rewards.astype(np.float64), starts)
    return rows


def _append_rows(rows: NDArray[Any], more: NDArray[Any], envs: int) -> None:
    """Grow `rows`, of which there are no views, in place. The first of `more` may be the rest of its last episode."""
    if len(rows) and rows["end"][-1] == "open":
        following = rows["first_id"][-1] + rows["length"][-1] * envs
        if more["first_id"][0] == following:
            rows["length"][-1] += more["length"][0]
            rows["end"][-1] = more["end"][0]
            with np.errstate(all="ignore"):
                rows["return"][-1] += more["return"][0]
            more = more[1:]
    count = len(rows)
    rows.resize(count + len(more), refcheck=False)
    rows[count:] = more
