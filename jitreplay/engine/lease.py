"""A writer's hold on its rings, and whether its first step in each goes on with the episode that is open there."""

import os
from collections.abc import Callable
from typing import Any

import numpy as np

from jitreplay.fields.ragged import RaggedArray, select_values
from jitreplay.fields.ragged_casting import appended_values
from jitreplay.kernels.compiler.decorators import bind
from jitreplay.kernels.intrinsics.primitives import bytes_at
from jitreplay.kernels.ring import atomic_add, cut_episodes
from jitreplay.storage.claims import WRITERS
from jitreplay.table.plan import read_steps
from jitreplay.table.ring import oldest_ids
from jitreplay.table.table import HANDLES, Table
from jitreplay.utils.arrays import Ids, Mask
from jitreplay.utils.commits import Change, commit, finish, set_attributes, set_items, with_cleanup
from jitreplay.utils.comparing import differ


class RingLease:
    """A ring is claimed at the first write to it, and until the lease is released or collected, or its process dies.

    Args:
        is_own: Whether it is the buffer's own, which claims only the rings that it writes to, and goes on with
            their episodes unless another writer has added to them. A handle claims all of its rings, and cuts.

    Attributes:
        is_ready: Whether nothing is left to do before a write.
        ready_envs: The same, for a write to each of the table's envs.
    """

    def __init__(self, table: Table, envs: Ids, *, is_own: bool) -> None:
        self.table, self.envs, self.is_own = table, envs, is_own
        self.is_ready = False
        self.ready_envs = np.zeros(table.ring.envs, np.uint8)
        self._claims = table.arrays.claims
        self._held = np.zeros(table.ring.envs, bool)
        self._left = table.ring.ends.copy() if is_own else np.full_like(table.ring.ends, -1)
        self._knows_frames = is_own and not table.arrays.outlives_process
        self._is_registered = False
        self._claims.watchers.add(self)

    def write(self, lanes: Ids, sources: Ids | None, changes: Callable[[], list[Change]]) -> list[Any]:
        """Claim the rings of these lanes, of which -1 is none. Then ask for changes to them, and commit those.

        If they add steps, the values for each field lie at the addresses `sources`, lane by lane.
        """
        wanted = lanes[lanes >= 0] if self.is_own else self.envs
        new = wanted[~self._held[wanted]]

        def release_unused() -> None:
            if not self._held[new].all():
                self._claims.release(new, self)

        return with_cleanup(lambda: commit(*self._prepare(lanes, new, sources), *changes()), release_unused)

    def _prepare(self, lanes: Ids, new: Ids, sources: Ids | None) -> list[Change]:
        table, held, unverified = self.table, self._held.copy(), self.table.unverified.copy()
        cuts = settled = self._claim(new) if len(new) else new
        held[new], unverified[settled] = True, 0
        if sources is not None and len(asked := np.flatnonzero((lanes >= 0) & (unverified[lanes] != 0))):
            cuts = np.append(cuts, lanes[asked[~_continue_episodes(table, lanes, asked, sources)]])
            settled = np.append(settled, lanes[asked])
            unverified[settled] = 0
        ready = held & (unverified == 0)
        return [
            *([bind(cut_episodes, table.ring, cuts)] if len(settled) else []),
            set_items(table.unverified, settled, 0),
            set_attributes(self, _held=held),
            set_items(self.ready_envs, ..., ready),
            set_attributes(self, is_ready=bool(ready[self.envs].all())),
        ]

    def _claim(self, new: Ids) -> Ids:
        """Returns those of these rings that another writer has added to."""
        table = self.table
        if not (self.is_own or table.arrays.outlives_process or table.arrays.process == os.getpid()):
            raise ValueError(
                "this process has only a copy of the buffer, so its steps would be lost. Use storage=Shared()."
            )
        self.register_alive()
        self._take(new, self)
        foreign = new[table.ring.ends[new] != self._left[new]]
        if len(foreign):  # their writer may have died between evicting a step and saying so, and `recount` wipes it
            atomic_add(table.ring.version, 0, 1)
        for each in table.outside if table.restored or not self._knows_frames else ():
            each.recount(new)
        return foreign

    def _take(self, rings: Ids, writer: object) -> None:
        try:
            self._claims.take(rings, writer)
        except ValueError:
            if self.table.keep.keeps_order:
                raise
            raise ValueError(
                f"this buffer already has a live writer, and under keep={self.table.keep} it can have only one. "
                "Close that writer, or have one writer add every env's steps."
            ) from None

    def make_way(self, envs: Ids) -> None:
        """Give up its rings for a handle that will write to these envs, and refuse if another writer has theirs."""
        self.release()
        self._take(envs % self.table.ring.envs, None)

    def register_alive(self) -> None:
        """Count as a live writer, for readers that a rate limit holds back."""
        with self.table.lock:
            if not self._is_registered:
                self._claims.join(WRITERS, self)
                if not self.is_own:
                    self.table.pace[HANDLES] = 1
                self._is_registered = True

    def resume(self) -> None:
        """Go on with the episodes that are open now."""
        self._left[:] = self.table.ring.ends
        self.ready_envs[:] = 0
        self.is_ready = False

    def take_place_of(self, other: "RingLease") -> None:
        """Cut the episodes that a released lease of a table with the same ids would have."""
        self._left[:] = other._left

    def release(self) -> None:
        with self.table.lock:
            finish(self._release)

    def _release(self) -> None:
        if self.is_own:
            self._left[self._held] = self.table.ring.ends[self._held]
        self._forget()
        self._claims.leave(WRITERS, self)

    def _forget(self) -> None:
        self.ready_envs[:] = self._held[:] = 0
        self.is_ready = self._is_registered = self._knows_frames = False

    def after_fork(self) -> None:
        if self.table.arrays.outlives_process or not self.is_own:
            self._left[:] = -1
            self._forget()


def _continue_episodes(table: Table, lanes: Ids, asked: Ids, sources: Ids) -> Mask:
    """For the lanes at positions `asked`: whether the new `obs` is the `next_obs` of that env's newest step."""
    assert table.layout is not None
    leaves, ring, envs = table.layout.leaves, table.ring, lanes[asked]
    ours = {path[1:]: (leaf, int(sources[i])) for i, (path, leaf) in enumerate(leaves.items()) if path[0] == "obs"}
    theirs = {path[1:]: leaf for path, leaf in leaves.items() if path[0] == "next_obs"}
    if not ours or ours.keys() != theirs.keys():
        return np.zeros(len(asked), bool)
    same = ring.ends[envs] > oldest_ids(ring)[envs]
    newest = np.where(same, ring.ends[envs] - ring.envs, -1)
    for key, stored in zip(theirs, read_steps(table, list(theirs.values()), newest), strict=True):
        field, address = ours[key][0].field, ours[key][1]
        if ours[key][0].ragged != theirs[key].ragged:
            return np.zeros(len(asked), bool)
        if ours[key][0].ragged is not None:
            values = select_values(appended_values(table.layout, ours[key][0], sources, len(lanes)), asked)
            same &= [_are_equal(select_values(values, i), select_values(stored, i)) for i in range(len(asked))]
            continue
        if field.shape != stored.shape[1:] or not np.can_cast(field.dtype, stored.dtype, "same_kind"):
            return np.zeros(len(asked), bool)
        if field.nbytes:
            given = bytes_at(address, len(lanes) * field.nbytes).view(field.dtype).reshape(-1, *field.shape)[asked]
            with np.errstate(all="ignore"):
                same &= ~differ(given.astype(stored.dtype), stored)
    return same


def _are_equal(a: RaggedArray, b: RaggedArray) -> bool:
    return np.array_equal(a.lengths, b.lengths) and a.values.tobytes() == b.values.tobytes()
