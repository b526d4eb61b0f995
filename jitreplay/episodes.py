"""The table of held episodes. It is read off the rings on request, so keeping it costs nothing."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitreplay.kernels.ring import CUT, ENDED, TERMINATED, TRUNCATED
from jitreplay.ring import Held, Ids
from jitreplay.table import Table


def _bounds(ids: Ids, marks: NDArray[np.uint8], envs: int) -> tuple[Ids, Ids]:
    stops = np.flatnonzero((marks & ENDED != 0) | (np.diff(ids % envs, append=-1) != 0)) + 1
    return stops - np.diff(stops, prepend=0), stops


def episode_bounds(held: Held) -> tuple[Ids, Ids, Ids]:
    """The held ids, env by env, and where in them each episode starts and stops."""
    ids = held.ids()
    return ids, *_bounds(ids, held.ring.marks[ids % held.ring.slots], held.ring.envs)


def episode_table(table: Table, held: Held) -> NDArray[Any]:
    ring, ids = held.ring, held.ids()
    reward = table.layout.leaves.get(("reward",)) if table.layout else None
    if reward is not None and (reward.frames or reward.field.dtype.kind not in "biuf"):
        reward = None
    marks = ring.marks[ids % ring.slots]
    rewards = table.column(reward)[ids % ring.slots] if reward else np.full(len(ids), np.nan)
    now = Held(ring)  # other processes may have overwritten the oldest steps meanwhile
    now.look()
    kept = now.holds(ids)
    ids, marks, rewards = ids[kept], marks[kept], rewards[kept]

    starts, stops = _bounds(ids, marks, ring.envs)
    returns = ("return", np.float64, reward.field.shape if reward else ())
    columns: list[Any] = [("env", "i8"), ("length", "i8"), returns, ("end", "U10"), ("whole", "?"), ("first_id", "i8")]
    rows = np.zeros(len(starts), columns)
    first = rows["first_id"] = ids[starts]
    envs = rows["env"] = first % ring.envs
    rows["length"] = stops - starts
    rows["whole"] = (first > now.seen.oldest[envs]) | (first == now.seen.origins[envs])
    kinds = [marks[stops - 1] & bit != 0 for bit in (TERMINATED, TRUNCATED, CUT)]
    rows["end"] = np.select(kinds, ["terminated", "truncated", "cut"], "open")
    if len(rows):
        with np.errstate(all="ignore"):  # rewards may be NaN or infinite
            rows["return"] = np.add.reduceat(rewards.astype(np.float64), starts)
    return rows
