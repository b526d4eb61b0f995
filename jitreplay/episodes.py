"""The table of held episodes. It is read off the rings on request, so keeping it costs nothing."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitreplay.kernels.ring import CUT, ENDED, TERMINATED, TRUNCATED
from jitreplay.ring import Held, Ids
from jitreplay.table import Table


def episode_bounds(held: Held) -> tuple[Ids, Ids, Ids]:
    """The held ids, env by env, and where in them each episode starts and stops."""
    ids = held.ids()
    is_last = held.ring.marks[ids % held.ring.slots] & ENDED != 0
    is_last[held.seen.before[1:][np.diff(held.seen.before) > 0] - 1] = True
    stops = np.flatnonzero(is_last) + 1
    return ids, stops - np.diff(stops, prepend=0), stops


def episode_table(table: Table, held: Held) -> NDArray[Any]:
    ids, starts, stops = episode_bounds(held)
    ring, seen = held.ring, held.seen
    reward = table.layout.leaves.get(("reward",)) if table.layout else None
    if reward is not None and (reward.frames or reward.field.dtype.kind not in "biuf"):
        reward = None
    returns = ("return", np.float64, reward.field.shape if reward else ())
    columns: list[Any] = [("env", "i8"), ("length", "i8"), returns, ("end", "U10"), ("whole", "?"), ("first_id", "i8")]
    rows = np.zeros(len(starts), columns)
    first = rows["first_id"] = ids[starts]
    envs = rows["env"] = first % ring.envs
    rows["length"] = stops - starts
    rows["whole"] = (first > seen.oldest[envs]) | (first == seen.origins[envs])
    marks = ring.marks[ids[stops - 1] % ring.slots]
    kinds = [marks & bit != 0 for bit in (TERMINATED, TRUNCATED, CUT)]
    rows["end"] = np.select(kinds, ["terminated", "truncated", "cut"], "open")
    rows["return"] = np.nan
    if reward is not None and len(rows):
        rows["return"] = np.add.reduceat(table.column(reward)[ids % ring.slots].astype(np.float64), starts)
    return rows
