"""Carry steps and priorities over to a buffer of another capacity or another sampler. Ids stay as they were."""

from collections.abc import Iterator

import numpy as np

from jitreplay.engine.parts import Parts
from jitreplay.kernels.ring import ENDED
from jitreplay.table.plan import read_steps
from jitreplay.table.ring import id_slices, restore_ring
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
    ring.origins[:] = _origins(snapshot, firsts)
    new.writer.lease.resume()
    leaves = [] if layout is None else list(layout.leaves.values())
    step_bytes = sum(leaf.field.nbytes for leaf in leaves)
    left = int((ends - firsts).sum()) // ring.envs
    for envs, grid in _grids(firsts, ends, most=_CHUNK // (step_bytes + 64) + 1):
        ids = grid.ravel()
        columns = read_steps(old.table, leaves, ids)
        if new.config.num_envs is None:
            new.writer.extend_now(nests.fill(new.table.nest, iter(columns)), None, None)
        else:
            by_env = (column.reshape(grid.shape + column.shape[1:]) for column in columns)
            new.writer.extend_now(nests.fill(new.table.nest, by_env), envs, None)
        ring.marks[ring.slots_of(ids)] = snapshot.ring.marks_of(ids) & ENDED
        done = work * len(ids) // left
        progress.advance(done)
        work, left = work - done, left - len(ids)
    progress.advance(work)
    new.writer.lease.release()
    np.copyto(ring.floors, snapshot.ring.floors, where=firsts == ends - new.table.capacity)  # strides count from there
    restore_ring(ring)
    new.table.unverified[:] = old.table.unverified
    new.reader.inherit(old.reader)


def _grids(firsts: Ids, ends: Ids, most: int) -> Iterator[tuple[Ids, Ids]]:
    """Each env's ids from its first to its end, in order: some envs, and up to `most` ids with a column for each."""
    stride = len(firsts)
    counts = (ends - firsts) // stride
    for first_env in range(0, stride, most):
        envs = np.arange(first_env, min(first_env + most, stride))
        moved = 0
        while moved < counts[envs].max():
            envs = envs[counts[envs] > moved]
            stop = min(moved + most // len(envs), counts[envs].min())
            yield envs, firsts[envs] + stride * np.arange(moved, stop)[:, None]
            moved = stop


def _origins(snapshot: Snapshot, steps: Ids) -> Ids:
    """For one held step of each env, the id that began its episode."""
    ring, origins = snapshot.ring, snapshot.cursors.origins.copy()
    for ids in id_slices(snapshot.cursors.oldest, steps, _CHUNK // 64):
        lasts = ids[ring.are_last(ids)]
        np.maximum.at(origins, lasts % ring.envs, lasts + ring.envs)
    return origins
