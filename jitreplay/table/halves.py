"""One side of a split: some episodes, and a reader's view of their steps alone."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from jitreplay.kernels.halves import Membership, follow_membership
from jitreplay.kernels.ring import Ring
from jitreplay.table.episodes import episode_bounds
from jitreplay.table.snapshot import Snapshot
from jitreplay.table.trails import follower_of, new_trail
from jitreplay.utils.arrays import Ids, Mask
from jitreplay.utils.checks import check_float, first_rng_state
from jitreplay.utils.messages import count_of


@dataclass(frozen=True, eq=False)
class Half:
    """The episodes that began with the ids in `listed`, which ascend, or else all others."""

    listed: Ids
    owns_listed: bool


EVERYTHING = Half(np.zeros(0, np.int64), owns_listed=False)


class HalfSnapshot(Snapshot):
    """The other half's steps count as not held."""

    def __init__(self, ring: Ring, half: Half) -> None:
        super().__init__(ring)
        self.own = np.zeros(ring.slots, np.uint8)
        self._membership = Membership(
            cursors=self.cursors,
            listed=half.listed,
            owns_listed=half.owns_listed,
            owns_newest=np.zeros(ring.envs, np.uint8),
            own=self.own,
            count=np.zeros(1, np.int64),
        )
        self.followers = (follower_of(new_trail(self.cursors, follow_membership, self._membership)),)

    def __len__(self) -> int:
        return int(self._membership.count[0])

    def _among(self, ids: Ids) -> Ids:
        return ids[self.own[self.ring.slots_of(ids)] != 0]

    def ids(self) -> Ids:
        return self._among(super().ids())

    def slices(self, most: int = 2**18) -> Iterator[Ids]:
        return filter(len, map(self._among, super().slices(most)))

    def newest(self, most: int, env: int) -> Ids:
        span = most
        while len(own := self._among(ids := super().newest(span, env))) < most and len(ids) == span:
            span *= 2
        return own[max(len(own) - most, 0) :]

    def holds(self, ids: Ids) -> Mask:
        return super().holds(ids) & (self.own[self.ring.slots_of(ids)] != 0)


def split_episodes(snapshot: Snapshot, whole: Half, fraction: float, seed: int | None) -> tuple[Half, Half]:
    """Part the episodes of a snapshot, which are those of `whole` that are held."""
    fraction = check_float("fraction", fraction, 0, 1)
    if not 0 < fraction < 1:
        raise ValueError(f"fraction must lie between 0 and 1, and be neither, not {fraction}")
    rng, cursors = np.random.default_rng(first_rng_state(seed) % 2**64), snapshot.cursors
    firsts, _ = episode_bounds(snapshot)
    if len(firsts) < 2:
        raise ValueError(
            f"split() needs at least 2 episodes, but the buffer holds {count_of(len(firsts), 'episode')}. "
            "An episode ends at a flag that ends= names, or at end_episode()."
        )
    envs = firsts % snapshot.ring.envs
    firsts = np.where(firsts == cursors.oldest[envs], cursors.origins[envs], firsts)
    count = min(max(round(fraction * len(firsts)), 1), len(firsts) - 1)
    chosen = np.sort(rng.choice(firsts, count, replace=False))
    return Half(np.setxor1d(whole.listed, chosen), whole.owns_listed), Half(chosen, owns_listed=True)
