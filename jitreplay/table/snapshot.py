"""A reader's view of the rings: which steps are held, and which of them can be served."""

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np

from jitreplay.kernels import ring as kernels
from jitreplay.kernels.ring import ID_LIMIT, Cursors, Ring
from jitreplay.storage import Arrays
from jitreplay.table.ring import id_ranges, id_slices
from jitreplay.utils.arrays import Bytes, Ids, Mask, to_int_array


class Snapshot:
    """The steps that a reader can draw from, as of its last `refresh`.

    A view may hold steps back. It then sets `servable`, a byte per slot, and keeps `decided` at each env's first id
    that it hasn't decided on. It decides each step once, and until then the step's byte is 0.
    """

    def __init__(self, ring: Ring) -> None:
        self.ring = ring
        self.capacity = ring.slots - ring.envs
        oldest, ends, origins, laps = np.zeros((4, ring.envs), np.int64)
        self.cursors = Cursors(
            ring=ring,
            version=np.zeros(1, np.int64),
            oldest=oldest,
            ends=ends,
            origins=origins,
            laps=laps,
            before=np.zeros(ring.envs + 1, np.int64),
            level=np.zeros(1, np.int64),
        )
        self._serve_all()

    def ungated(self) -> "Snapshot":
        """One that shares these cursors, and has nothing that views decided."""
        other = copy.copy(self)
        other._serve_all()
        return other

    def _serve_all(self) -> None:
        self.servable: Bytes = np.zeros(0, np.uint8)
        self.decided: Ids = self.cursors.ends
        self.derived = Arrays()  # the arrays that follow from the rings and the views alone

    def refresh(self) -> None:
        kernels.read_cursors(self.cursors)

    def __len__(self) -> int:
        return int(self.cursors.before[-1])

    @property
    def gated(self) -> bool:
        return len(self.servable) > 0

    def ids(self) -> Ids:
        """The held ids, env by env, oldest first."""
        return id_ranges(self.cursors.oldest, self.cursors.ends)

    def slices(self, most: int = 2**18) -> Iterator[Ids]:
        return id_slices(self.cursors.oldest, self.cursors.ends, most)

    def servable_ids(self) -> Ids:
        ids = self.ids()
        return ids[self.can_serve(ids)] if self.gated else ids

    def holds(self, ids: Ids) -> Mask:
        """For issued ids and -1: whether each is still held."""
        return ids >= self.cursors.oldest[ids % self.ring.envs]

    def can_serve(self, ids: Ids) -> Mask:
        held = self.holds(ids)
        return held & (self.servable[self.ring.slots_of(ids)] != 0) if self.gated else held

    def issued(self, ids: Any) -> Ids:
        """A user's ids as a new int64 array, refusing any that this buffer never gave out, other than -1."""
        array = to_int_array("ids", ids).copy()
        unknown = (array < -1) | (array >= ID_LIMIT) | (array >= self.cursors.ends[array % self.ring.envs])
        if unknown.any():
            raise ValueError(
                f"this buffer never issued the id {array[unknown].flat[0]}. "
                "Ids come from batch.ids and buffer.ids(); they are not positions."
            )
        return array
