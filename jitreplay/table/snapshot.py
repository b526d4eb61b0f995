"""A reader's view of the rings: which steps are held, and which of them can be served."""

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np

from jitreplay.kernels import ring as kernels
from jitreplay.kernels.compiler.tasks import Task
from jitreplay.kernels.ring import ID_LIMIT, Cursors, Ring
from jitreplay.storage import Arrays
from jitreplay.table.ring import id_ranges, id_slices
from jitreplay.utils.arrays import Bytes, Ids, Mask, to_int_array


class Snapshot:
    """The steps that a reader can draw from, as of its last `refresh`.

    A view may hold steps back. It then sets `servable`, a byte per slot, and keeps `decided` at each env's first id
    that it hasn't decided on. It decides each step once, and until then the step's byte is 0.

    Attributes:
        has_bans: Whether a reader's gates have set `servable`. A byte may then change, and is 0 for an empty slot.
        has_first_draws: Whether the first release could serve these steps, so that a seed must draw as it did there.
        history: How many steps before a drawn one the views show.
        narrowing: For how many of each ring's oldest steps a byte may go back to 0, as the steps before them leave.
        own: For a half, a byte per slot that says whether its step is the half's.
        followers: The tasks that `refresh` runs after it has read the cursors.
    """

    own: Bytes = np.zeros(0, np.uint8)
    followers: tuple[Task, ...] = ()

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
            spare=np.zeros(1, np.int64),
        )
        self._serve_all()

    def ungated(self) -> "Snapshot":
        """One that shares these cursors, and has nothing that views decided."""
        other = copy.copy(self)
        other._serve_all()
        return other

    def with_bans(self) -> "Snapshot":
        """One that shares what the views decided, with new bytes for a reader's gates to set."""
        other = copy.copy(self)
        other.servable, other.has_bans = self.derived.scratch("gates", self.ring.slots, np.uint8, per_step=True), True
        other.has_first_draws = False
        return other

    def _serve_all(self) -> None:
        self.has_bans = self.has_first_draws = False
        self.history = self.narrowing = 0
        self.servable: Bytes = np.zeros(0, np.uint8)
        self.decided: Ids = self.cursors.ends
        self.derived = Arrays()  # the arrays that follow from the rings and the views alone

    def refresh(self) -> None:
        kernels.read_cursors(self.cursors)
        for follower in self.followers:
            follower()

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

    def newest(self, most: int, env: int) -> Ids:
        """Up to so many of an env's last ids, oldest first."""
        oldest, end, envs = self.cursors.oldest.item(env), self.cursors.ends.item(env), self.ring.envs
        return np.arange(max(end - most * envs, oldest), end, envs, dtype=np.int64)

    def slices_since(self, ends: Ids, most: int) -> Iterator[Ids]:
        """The held ids that came after the rings had these ends, a half's or not."""
        return id_slices(np.maximum(ends, self.cursors.oldest), self.cursors.ends, most)

    def came_before(self, ids: Ids, ends: Ids) -> Mask:
        """For held ids: whether each had come when the rings had these ends."""
        return ids < ends[ids % self.ring.envs]

    def ages(self, ids: Ids) -> Ids:
        """For each held step, how many its env has added since."""
        return (self.cursors.ends[ids % self.ring.envs] - ids) // self.ring.envs - 1

    def count_servable(self) -> int:
        if self.has_bans:
            return int(np.count_nonzero(self.servable))
        return sum(int(np.count_nonzero(self.can_serve(ids))) for ids in self.slices()) if self.gated else len(self)

    def servable_ids(self) -> Ids:
        ids = self.ids()
        return ids[self.can_serve(ids)] if self.gated else ids

    def holds(self, ids: Ids) -> Mask:
        """For issued ids and -1: whether each is still held."""
        return ids >= self.cursors.oldest[ids % self.ring.envs]

    def can_serve(self, ids: Ids) -> Mask:
        held = self.holds(ids)
        return held & (self.servable[self.ring.slots_of(ids)] != 0) if self.gated else held

    def were_issued(self, ids: Ids) -> Mask:
        """For ids from -1 to the limit."""
        return ids < self.cursors.ends[ids % self.ring.envs]

    def issued(self, ids: Any) -> Ids:
        """A user's ids as a new int64 array, refusing any that this buffer never gave out, other than -1."""
        array = to_int_array("ids", ids).copy()
        unknown = (array < -1) | (array >= ID_LIMIT) | ~self.were_issued(array)
        if unknown.any():
            raise ValueError(
                f"this buffer never issued the id {array[unknown].flat[0]}. "
                "Ids come from batch.ids and buffer.ids(); they are not positions."
            )
        return array
