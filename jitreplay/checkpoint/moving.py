"""Carry steps and priorities over to a buffer of another capacity or another sampler. Ids stay as they were."""

import numpy as np

from jitreplay.engine.parts import Parts
from jitreplay.kernels.ring import ENDED
from jitreplay.table.plan import read_steps
from jitreplay.table.ring import restore_ring
from jitreplay.table.snapshot import Snapshot
from jitreplay.utils import nests
from jitreplay.utils.arrays import Ids
from jitreplay.utils.progress import Progress

_CHUNK = 2**24  # bytes of steps that move at a time


def move_steps(old: Parts, new: Parts, progress: Progress, work: int) -> None:
    """Fill empty parts with each env's newest steps, as many as fit. To `progress`, that is `work` bytes."""
    old.reader.catch_up()
    snapshot, ring, layout = old.reader.snapshot, new.table.ring, old.table.layout
    ends = snapshot.cursors.ends
    firsts = np.maximum(snapshot.cursors.oldest, ends - new.table.capacity)
    ring.ends[:] = ring.floors[:] = firsts
    ring.origins[:] = [_origin(snapshot, env, int(first)) for env, first in enumerate(firsts)]
    new.writer.lease.resume()
    leaves = [] if layout is None else list(layout.leaves.values())
    each = sum(leaf.field.nbytes for leaf in leaves)
    span = (_CHUNK // (each + 64) + 1) * ring.envs
    left = int((ends - firsts).sum()) // ring.envs
    for env in range(ring.envs):
        for start in range(firsts[env], ends[env], span):
            ids = np.arange(start, min(start + span, ends[env]), ring.envs)
            columns = nests.fill(new.table.nest, iter(read_steps(old.table, leaves, ids)))
            new.writer.extend_now(columns, None if new.config.num_envs is None else env, None)
            ring.marks[ring.slots_of(ids)] = snapshot.ring.marks_of(ids) & ENDED
            progress.advance(done := work * len(ids) // left)
            work, left = work - done, left - len(ids)
    progress.advance(work)
    new.writer.lease.release()
    np.copyto(ring.floors, snapshot.ring.floors, where=firsts == ends - new.table.capacity)  # strides count from there
    restore_ring(ring)
    new.table.unverified[:] = old.table.unverified
    new.reader.inherit(old.reader)


def _origin(snapshot: Snapshot, env: int, step: int) -> int:
    """The id that began a held step's episode."""
    ring = snapshot.ring
    before: Ids = np.arange(snapshot.cursors.oldest[env], step, ring.envs)
    lasts = before[ring.are_last(before)]
    return int(lasts[-1] + ring.envs if len(lasts) else snapshot.cursors.origins[env])
