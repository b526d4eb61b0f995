"""What has been written: one ring per env."""

from collections.abc import Container, Iterator
from typing import Any

import numpy as np

from jitreplay.kernels.ring import ENDED, HAS_PRIORITY, ID_LIMIT, Cursors, Ring
from jitreplay.storage import Arrays
from jitreplay.utils.arrays import Ids
from jitreplay.utils.ranges import Ranges, merge_ranges
from jitreplay.utils.stored import CheckpointError, check_stored

MARKS, PRIORITIES = "ring.marks", "ring.priorities"  # the names of arrays

MAX_ENVS = 2**20
MAX_CAPACITY = 2**31 - 1


def new_ring(
    arrays: Arrays, capacity: int, envs: int, *, priorities: bool, blocks: bool = False, **of_a_bag: Any
) -> Ring:
    """Empty rings that hold `capacity` steps in all, a multiple of `envs`."""
    slots, none = capacity + envs, np.zeros(0, np.int64)
    return Ring(
        envs=envs,
        slots=slots,
        per_env=1 / envs,
        per_slot=1 / slots,
        version=arrays.new("ring.version", 2, kept=0),
        ends=arrays.new("ring.ends", envs, fill=np.arange(envs)),
        floors=arrays.new("ring.floors", envs, fill=np.arange(envs)),
        lost=arrays.new("ring.lost", envs, recent=True),
        origins=arrays.new("ring.origins", envs, fill=np.arange(envs)),
        marks=arrays.new(MARKS, slots, np.uint8, per_step=True),
        priorities=arrays.new(PRIORITIES, slots if priorities else 0, np.float64, per_step=True, optional=True),
        fronts=arrays.new("ring.fronts", envs, kept=0) if blocks else none,
        **(of_a_bag or {"arrivals": none, "writes": none.view(np.int32), "spares": none}),
    )


def log_length(slots: int) -> int:
    """The entries of a log of changed slots. A follower that falls further behind looks at every slot instead."""
    return slots // 32 + 8


def check_cursors(name: str, cursors: Ids, highest: Any, *, or_zero: bool = False) -> None:
    """Refuse a stored array unless it holds, for each env, one of that env's ids up to `highest`."""
    check_stored(name, cursors, 0, highest)
    wrong = cursors % len(cursors) != np.arange(len(cursors))
    if or_zero:
        wrong &= cursors != 0
    if wrong.any():
        env = wrong.argmax()
        raise CheckpointError(f"the array {name!r} holds {cursors[env]}, which is no id of env {env}")


def restore_ring(ring: Ring) -> None:
    """Check cursors that came from a file, and complete what follows from them."""
    check_cursors("ring.ends", ring.ends, ID_LIMIT - 1)
    check_cursors("ring.floors", ring.floors, ring.ends)
    check_cursors("ring.origins", ring.origins, ring.ends)
    check_stored("ring.lost", ring.lost, 0, ring.floors // ring.envs)
    floors = np.where(ring.origins > oldest_ids(ring), ring.origins, ring.floors)
    ring.floors[:], ring.lost[:] = floors, _lost_below(ring, floors)
    ring.version[:] = ring.ends.max() // ring.envs + 1, 0


def _lost_below(ring: Ring, floors: Ids) -> Ids:
    """`ring.lost` for when the floors have risen to these with no clear, so that strides go on as they were."""
    return ring.lost + np.maximum(floors - ring.floors, 0) // ring.envs


def slot_ranges(ring: Ring, firsts: Ids, ends: Ids) -> Ranges:
    """Ranges that hold the slots of each env's ids from its first to its end."""
    has_steps = firsts < ends
    starts = ring.slots_of(firsts[has_steps])
    stops = starts + (ends - firsts)[has_steps] - ring.envs + 1
    wrapped = stops - ring.slots
    return merge_ranges(np.append(starts, np.zeros_like(starts)), np.append(np.minimum(stops, ring.slots), wrapped), 0)


def ring_ranges(cursors: Cursors, firsts: Ids) -> dict[str, Ranges]:
    """The rings' share of `Table.ranges_to_save`."""
    ring = cursors.ring
    # The newest step at the last save may have been cut since.
    ranges = {MARKS: slot_ranges(ring, np.maximum(firsts - ring.envs, cursors.oldest), cursors.ends)}
    if len(ring.priorities):
        starts, stops = slot_ranges(ring, firsts, cursors.ends)
        given = np.array([ring.marks[a:b].max() >= HAS_PRIORITY for a, b in zip(starts, stops, strict=True)], bool)
        ranges[PRIORITIES] = merge_ranges(8 * starts[given], 8 * stops[given])
    return ranges


def cursors_to_save(now: Cursors, ends: Ids) -> dict[str, Ids]:
    ring = now.ring
    floors = np.where(now.oldest > oldest_ids(ring, ends), np.minimum(now.oldest, ends), ring.floors)
    origins = np.where(floors == ends, ends, np.minimum(now.origins, ends))
    return {"ring.ends": ends, "ring.floors": floors, "ring.lost": _lost_below(ring, floors), "ring.origins": origins}


def drop_unkept_priorities(ring: Ring, saved: Container[str]) -> None:
    """Clear the marks that speak of priorities, if the saved arrays had some and these rings keep none."""
    if PRIORITIES in saved and not len(ring.priorities):
        ring.marks[: ring.ends.max()] &= ENDED


def oldest_ids(ring: Ring, ends: Ids | None = None) -> Ids:
    """Each env's oldest id, right now or when it had these ends."""
    return np.maximum(ring.floors, (ring.ends if ends is None else ends) - (ring.slots - ring.envs))


def steps_added(ring: Ring) -> int:
    return int((ring.ends // ring.envs).sum())


def filled_share(ring: Ring) -> float:
    """The share of slots that have ever been written, counting each ring's spare row."""
    return float(np.minimum(ring.ends // ring.envs + 1, ring.slots // ring.envs).sum() / ring.slots)


def id_ranges(starts: Ids, stops: Ids) -> Ids:
    """Every id from each env's start to its stop, env by env."""
    envs = len(starts)
    if envs == 1:
        return np.arange(starts[0], stops[0], dtype=np.int64)
    counts = np.maximum(stops - starts, 0) // envs
    return np.repeat(starts - (np.cumsum(counts) - counts) * envs, counts) + np.arange(counts.sum()) * envs


def id_slices(starts: Ids, stops: Ids, most: int, step: int | None = None) -> Iterator[Ids]:
    """The same ids, at most `most` at a time. With `step`, the ranges are of any numbers that lie so far apart."""
    envs = step or len(starts)
    before = np.concatenate([[0], np.cumsum(np.maximum(stops - starts, 0) // envs)])
    for first in range(0, int(before[-1]), most):
        positions = np.arange(first, min(first + most, before[-1]))
        env = np.searchsorted(before, positions, "right") - 1
        yield starts[env] + (positions - before[env]) * envs
