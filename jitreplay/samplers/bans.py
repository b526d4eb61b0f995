"""The part of a reader's gates that is saved: why each step may not be drawn, its uses, and the version."""

from dataclasses import dataclass

import numpy as np

from jitreplay.kernels.gates import DEQUEUED, EXCLUDED, EXPIRED, STALE, USED_UP
from jitreplay.samplers.expiry import Expire, Version, check_version
from jitreplay.storage import Arrays
from jitreplay.table.ring import check_cursors
from jitreplay.table.snapshot import Snapshot
from jitreplay.table.table import Table
from jitreplay.utils.arrays import Bytes, Ids
from jitreplay.utils.commits import Change, commit, set_items
from jitreplay.utils.stored import check_stored

_NO_VERSION, _INTEGER, _FLOAT = range(3)
_SLICE = 2**18  # slots


@dataclass(frozen=True, eq=False)
class Handover:
    """What a new reader starts from."""

    excluded: Ids
    stale: Ids
    version: Version | None
    expire: Expire | None


class Bans:
    """Why each of a reader's steps may not be drawn. Unlike its `GatedState`, this outlasts a change of views.

    Attributes:
        bits: For each slot, the bits of `kernels/gates.py`.
        uses: For each slot, how often its step was drawn. It is empty without `Expire(uses=...)`.
        taken: For each env, its end when `bits` and `uses` were last cleared for its new steps.
    """

    def __init__(self, table: Table, arrays: Arrays, expire: Expire | None, *, is_queue: bool) -> None:
        self.table, self.expire, self.is_queue = table, expire, is_queue
        self.most_uses = 0 if expire is None or expire.uses is None else expire.uses
        ring = table.ring
        with arrays.naming() as self._names:
            self.bits = arrays.new("gates.bans", ring.slots, np.uint8, per_step=True)
            self.uses = arrays.new("gates.uses", ring.slots if self.most_uses else 0, np.int32, per_step=True)
            self.taken = arrays.new("gates.taken", ring.envs)
            self._version = arrays.new("gates.version", 2)

    @property
    def limits_draws(self) -> bool:
        return self.is_queue or self.most_uses > 0

    @property
    def field(self) -> str | None:
        return None if self.expire is None else self.expire.field

    @property
    def version(self) -> Version | None:
        kind = self._version[0]
        return None if kind == _NO_VERSION else self._version.view(np.int64 if kind == _INTEGER else np.float64).item(1)

    def setting_version(self, version: Version | None) -> Change:
        if isinstance(version, float):
            return set_items(self._version, ..., (_FLOAT, np.float64(version).view(np.int64)))
        return set_items(self._version, ..., (_NO_VERSION, 0) if version is None else (_INTEGER, version))

    def names_to_start_afresh(self, stored: Expire | None, *, is_gated: bool) -> set[str]:
        """The arrays that a buffer which was stored under other options has nothing for."""
        fresh = set() if is_gated else set(self._names)
        if stored is None or stored.uses is None:
            fresh.add("gates.uses")
        if stored is None or stored.field != self.field:
            fresh.add("gates.version")
        return fresh

    def count(self, bits: int, own: Bytes) -> int:
        """The held steps that have any of these bits, once the reader has caught up. `own` is `Snapshot.own`."""
        written = min(int(self.taken.max()), len(self.bits))
        pieces = (slice(start, start + _SLICE) for start in range(0, written, _SLICE))
        if not len(own):
            return sum(int(np.count_nonzero(self.bits[piece] & bits)) for piece in pieces)
        return sum(int(np.count_nonzero((self.bits[piece] & bits) * own[piece])) for piece in pieces)

    def hand_over(self) -> Handover:
        """It changes nothing, and needs no catching up, so a forked child can ask it of its parent's files."""
        snapshot, found = self.table.new_snapshot(), {bit: [np.zeros(0, np.int64)] for bit in (EXCLUDED, STALE)}
        snapshot.refresh()
        for ids in snapshot.slices():
            ids = ids[snapshot.came_before(ids, self.taken)]
            for bit, lists in found.items():
                lists.append(ids[self.bits[snapshot.ring.slots_of(ids)] & bit != 0])
        return Handover(np.concatenate(found[EXCLUDED]), np.concatenate(found[STALE]), self.version, self.expire)

    def inherit(self, other: "Bans", snapshot: Snapshot) -> None:
        """Go on from those of a buffer of another capacity, which has caught up. These have seen no step yet."""
        for ids in snapshot.slices():
            ours, theirs = snapshot.ring.slots_of(ids), other.table.ring.slots_of(ids)
            self.bits[ours] = other.bits[theirs]
            if self.most_uses and other.most_uses:
                self.uses[ours] = other.uses[theirs]
        self.taken[:] = snapshot.cursors.ends
        commit(self.setting_version(other.version if other.field == self.field else None))
        self._follow_options()

    def restore(self) -> None:
        check_cursors("gates.taken", self.taken, self.table.ring.ends, or_zero=True)
        check_stored("gates.bans", self.bits, 0, EXCLUDED | EXPIRED | DEQUEUED)
        check_stored("gates.uses", self.uses, 0, 2**31 - 1)
        check_stored("gates.version", self._version[:1], _NO_VERSION, _FLOAT)
        if self.version is not None:
            check_version("the stored version", self.version)
        self._follow_options()

    def _follow_options(self) -> None:
        """Make the bans fit this reader: its steps may have been drawn under another sampler, or a higher limit."""
        for start in range(0, min(int(self.taken.max()), len(self.bits)), _SLICE):
            bits = self.bits[start : start + _SLICE]
            if not self.is_queue:
                bits[bits & DEQUEUED != 0] ^= DEQUEUED
            if self.most_uses:
                bits[(self.uses[start : start + _SLICE] >= self.most_uses) & (bits & USED_UP == 0)] |= USED_UP
