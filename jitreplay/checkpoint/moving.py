"""Carry steps and priorities over to a buffer of another capacity or another sampler. Ids stay as they were."""

from collections.abc import Iterator

import numpy as np

from jitreplay.engine.parts import Parts
from jitreplay.engine.reader import Reader
from jitreplay.fields.ragged_casting import as_added
from jitreplay.kernels.ring import ENDED, HAS_PRIORITY, Ring
from jitreplay.samplers import Prioritized
from jitreplay.table.plan import read_steps
from jitreplay.table.ring import id_slices, restore_ring
from jitreplay.table.snapshot import Snapshot
from jitreplay.utils import nests
from jitreplay.utils.arrays import Floats, Ids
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
    step_bytes += sum(log.nbytes for log in old.table.logs.values()) // max(len(snapshot), 1)
    left = int((ends - firsts).sum()) // ring.envs
    for envs, grid in _grids(firsts, ends, most=_CHUNK // (step_bytes + 64) + 1):
        ids = grid.ravel()
        has_envs = new.config.num_envs is not None
        columns = map(as_added, leaves, read_steps(old.table, leaves, grid if has_envs else ids))
        new.writer.extend_now(nests.fill(new.table.nest, columns), envs if has_envs else None, None)
        _copy_marks(snapshot.ring, ring, ids)
        done = work * len(ids) // left
        progress.advance(done)
        work, left = work - done, left - len(ids)
    progress.advance(work)
    new.writer.lease.release()
    full = firsts == ends - new.table.capacity
    ring.floors[full], ring.lost[full] = snapshot.ring.floors[full], snapshot.ring.lost[full]  # which keeps strides
    restore_ring(ring)
    new.table.unverified[:] = old.table.unverified
    new.reader.inherit(old.reader)
    _put_unprioritized_first(old.reader, new.reader)


def move_priorities(old: Reader, new: Reader) -> None:
    """Give a reader of the same steps the priorities that another sampler kept."""
    new.inherit_priorities(old)
    _put_unprioritized_first(old, new)


def _put_unprioritized_first(old: Reader, new: Reader) -> None:
    """Under `Prioritized`, a step that never had a priority gets the largest, as if it were added now."""
    sampler, snapshot = new.sampler, new.snapshot
    if not (old.sampler.prioritized and isinstance(sampler, Prioritized)):
        return

    def priorities(ids: Ids) -> Floats:
        kept = old.state.priorities(ids)
        return np.where(np.isnan(kept), snapshot.ring.given_priorities(ids), kept)

    largest = np.fmax.reduce([np.nan, *(np.fmax.reduce(priorities(ids)) for ids in snapshot.slices())])
    if np.isnan(largest) or largest == sampler.eps == sampler.floor == 0:
        return  # no step has a mass to go by, so they keep that of 1
    for ids in snapshot.slices():
        slots = snapshot.ring.slots_of(ids[np.isnan(priorities(ids))])
        if len(slots):
            new.state.update(slots, np.full(len(slots), min(largest, new.largest_priority)), len(slots))


def _copy_marks(old: Ring, new: Ring, ids: Ids) -> None:
    """Copy how these steps ended, and the priorities that they were added with, from which further readers start."""
    slots, marks = new.slots_of(ids), old.marks_of(ids) & ENDED
    if len(new.priorities):
        priorities = old.given_priorities(ids)
        is_given = ~np.isnan(priorities)
        marks[is_given] |= HAS_PRIORITY
        new.priorities[slots[is_given]] = priorities[is_given]
    new.marks[slots] = marks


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
