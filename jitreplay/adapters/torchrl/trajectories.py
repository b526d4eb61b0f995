"""Which steps follow each other. A batch's shape proves nothing, since users flatten, join and shuffle batches."""

import hashlib
import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from jitreplay.adapters.torchrl.keys import FLAGS, TRAJECTORY, Columns, Key, carried
from jitreplay.utils.arrays import Bytes, Mask


@dataclass(frozen=True)
class Links:
    """How the rows of a batch, cut into one equal piece for each ring, hang together.

    Attributes:
        terminated: (rings, T) flags for the buffer.
        truncated: Likewise. It is also set where the next row isn't the next step.
        heads: A digest of where each piece starts, or "" if that is unknown.
        tails: Likewise, of where it ends. A piece continues its ring if its head is that ring's last tail.
        mismatched_key: A key that broke most links which the trajectory ids allowed.
    """

    terminated: Mask
    truncated: Mask
    heads: list[str]
    tails: list[str]
    mismatched_key: Key | None


def link(columns: Columns, rows: NDArray[np.int64] | None, rings: int) -> Links:
    """A step follows another if that isn't done, both have one trajectory id, and its values are that one's "next".

    `rows` numbers each step's row in a batch with a time axis. It stands in for missing ids, within this batch only.
    Values are compared as bytes, so that a link within a batch follows the rule of the digests between batches.
    """
    shape = (rings, len(next(iter(columns.values()))) // rings)

    def pieces(array: NDArray[np.generic]) -> NDArray[np.generic]:
        return np.ascontiguousarray(array).reshape(*shape, math.prod(array.shape[1:]))

    flags = {name: pieces(columns["next", name]) != 0 for name in FLAGS if ("next", name) in columns}
    ended, terminated = np.zeros((2, *shape), bool)
    for flag in flags.values():
        ended |= flag.any(-1)
    if (final := flags.get("terminated", flags.get("done"))) is not None:
        terminated |= final.all(-1)

    ids, keys = columns.get(TRAJECTORY, rows), carried(columns)
    follows = np.zeros((rings, shape[1] - 1), bool)
    heads, tails, mismatched_key = [""] * rings, [""] * rings, None
    if ids is not None and keys:
        ids = pieces(ids).view(np.uint8)
        starts, stops = [ids[:, 0]], [ids[:, -1]]
        follows = allowed = (ids[:, 1:] == ids[:, :-1]).all(-1) & ~ended[:, :-1]
        for key in keys:
            now, after = pieces(columns[key]).view(np.uint8), pieces(columns[("next", *key)]).view(np.uint8)
            equal = (now[:, 1:] == after[:, :-1]).all(-1) if now.shape == after.shape else np.zeros_like(allowed)
            if (allowed & ~equal).sum() > max(allowed.sum() / 2, 4):
                mismatched_key = key
            follows = follows & equal
            starts.append(now[:, 0])
            stops.append(after[:, -1])
        if TRAJECTORY in columns:
            heads, tails = _digests(starts), _digests(stops)
    ended[:, :-1] |= ~follows
    return Links(terminated, ended & ~terminated, heads, tails, mismatched_key)


def _digests(parts: list[Bytes]) -> list[str]:
    return [hashlib.blake2b(row.tobytes(), digest_size=16).hexdigest() for row in np.concatenate(parts, axis=1)]
