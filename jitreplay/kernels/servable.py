"""The servable steps as a set, and the draws that need no more: equally likely steps, and the oldest."""

from jitreplay.kernels.bits import (
    Bits,
    count_before,
    count_members,
    is_member,
    nth_around,
    nth_member,
    nth_members,
    recount,
    set_member,
    write_bit,
)
from jitreplay.kernels.compiler.arguments import ByteArray, Float64Array, Int64Array, Struct
from jitreplay.kernels.compiler.decorators import helper, kernel
from jitreplay.kernels.intrinsics.primitives import slice_of, store_release
from jitreplay.kernels.random import below, fraction_after, skip
from jitreplay.kernels.ring import Cursors, id_in, slot_of, slots_to_ids
from jitreplay.kernels.trails import LEFT


class ServableSet(Struct):
    """With one lane, a step's position is its slot. With one for each env, each ring's positions lie together."""

    cursors: Cursors
    servable: ByteArray  # per slot; empty if every held step is
    bits: Bits
    lanes: int
    length: int  # of a lane


class SetDraw(Struct):
    steps: ServableSet
    rng: Int64Array


class Queue(Struct):
    steps: ServableSet  # with a lane for each env
    turn: Int64Array  # one word: the env to ask first


class Fronts(Struct):
    steps: ServableSet
    decided: Int64Array  # per env
    history: int  # the steps before a drawn one that the views show


@helper
def position_of(steps: ServableSet, slot: int) -> int:
    return slot if steps.lanes == 1 else slot % steps.lanes * steps.length + slot // steps.lanes


@helper
def slot_at(steps: ServableSet, position: int) -> int:
    return position if steps.lanes == 1 else position % steps.length * steps.lanes + position // steps.length


@helper
def belongs(steps: ServableSet, slot: int, kind: int) -> bool:
    return kind != LEFT and (len(steps.servable) == 0 or steps.servable[slot] != 0)


@kernel
def follow_servable(steps: ServableSet, slots: Int64Array, kind: int) -> int:
    for i in range(len(slots)):
        write_bit(steps.bits, position_of(steps, slots[i]), belongs(steps, slots[i], kind))
    for i in range(len(slots)):
        recount(steps.bits, position_of(steps, slots[i]))
    return 0


@helper
def _draw_positions(job: SetDraw, positions: Int64Array) -> None:
    state, count = skip(job.rng, len(positions)), count_members(job.steps.bits)
    for i in range(len(positions)):
        positions[i] = int(fraction_after(state, i + 1) * count)
    nth_members(job.steps.bits, positions)


@kernel
def draw_servable(job: SetDraw, ids: Int64Array, masses: Float64Array, size: int) -> int:
    """Draw with replacement, from one lane. Returns False, with nothing drawn, if no step is servable."""
    if count_members(job.steps.bits) == 0:
        return False
    _draw_positions(job, ids)
    slots_to_ids(job.steps.cursors, ids)
    return True


@kernel
def try_for_servable(job: SetDraw, ids: Int64Array, masses: Float64Array, size: int) -> int:
    """As `draw_servable`, but with other draws. Where most slots are servable, trying slots is faster than a search."""
    cursors, bits, written, drawn = job.steps.cursors, job.steps.bits, job.steps.length, 0
    if cursors.ring.envs == 1:
        written = min(cursors.ends[0] + 1, written)
    if 2 * count_members(bits) < written:
        return draw_servable(job, ids, masses, size)
    while drawn < len(ids):
        first, state = drawn, skip(job.rng, len(ids) - drawn)
        for i in range(first, len(ids)):
            ids[i] = int(fraction_after(state, i - first + 1) * written)
        for i in range(first, len(ids)):
            slot = ids[drawn] = ids[i]
            drawn += is_member(bits, slot)
    slots_to_ids(cursors, ids)
    return True


@kernel
def draw_distinct_servable(job: SetDraw, ids: Int64Array, masses: Float64Array, size: int) -> int:
    """Draw runs of `size` distinct steps, as `tree.draw_distinct` would. Returns False if too few are servable."""
    bits = job.steps.bits
    if count_members(bits) < size:
        return False
    for start in range(0, len(ids), size):
        slots, drawn = slice_of(ids, start, size), 0
        while drawn < size:
            _draw_positions(job, slice_of(slots, drawn, size - drawn))
            for i in range(drawn, size):
                if is_member(bits, slots[i]):
                    set_member(bits, slots[i], False)
                    slots[drawn] = slots[i]
                    drawn += 1
        for i in range(size):
            set_member(bits, slots[i], True)
            j = below(job.rng, i + 1)
            slots[i], slots[j] = slots[j], slots[i]
    slots_to_ids(job.steps.cursors, ids)
    return True


@helper
def _count_in(steps: ServableSet, env: int) -> int:
    return count_before(steps.bits, (env + 1) * steps.length) - count_before(steps.bits, env * steps.length)


@helper
def position_of_oldest(steps: ServableSet, env: int) -> int:
    return position_of(steps, slot_of(steps.cursors.ring, steps.cursors.oldest[env]))


@helper
def _first_in(steps: ServableSet, env: int) -> int:
    """The position of an env's oldest servable step. It has one."""
    return nth_around(steps.bits, env * steps.length, (env + 1) * steps.length, position_of_oldest(steps, env), 0)


@kernel
def draw_oldest(job: Queue, ids: Int64Array, masses: Float64Array, size: int) -> int:
    """The envs that have a servable step give their oldest in turn. Returns False if too few are servable."""
    steps, bits, env = job.steps, job.steps.bits, job.turn[0]
    if count_members(bits) < len(ids):
        return False
    for i in range(len(ids)):
        # Most often, this env's turn in the last round took the step just before.
        position = ids[i - steps.lanes] + 1 if i >= steps.lanes else -1
        if not (env * steps.length < position < (env + 1) * steps.length and is_member(bits, position)):
            passed = count_before(bits, env * steps.length)
            env = nth_member(bits, passed if passed < count_members(bits) else 0) // steps.length
            position = _first_in(steps, env)
        set_member(bits, position, False)
        ids[i], env = position, env + 1 if env + 1 < steps.lanes else 0
    for i in range(len(ids)):
        write_bit(bits, ids[i], True)
    for i in range(len(ids)):
        recount(bits, ids[i])
        ids[i] = slot_at(steps, ids[i])
    slots_to_ids(steps.cursors, ids)
    job.turn[0] = env
    return True


@kernel
def publish_fronts(job: Fronts) -> int:
    steps = job.steps
    for env in range(steps.lanes):
        front = job.decided[env]
        if _count_in(steps, env) > 0:
            front = id_in(steps.cursors, env, slot_at(steps, _first_in(steps, env)))
        store_release(steps.cursors.ring.fronts, env, max(front - job.history * steps.lanes, steps.cursors.oldest[env]))
    return 0


@kernel
def count_since(steps: ServableSet, firsts: Int64Array, counts: Int64Array) -> None:
    """For each run of an id for each env: the servable steps from those ids on."""
    cursors = steps.cursors
    for i in range(len(firsts)):
        env = i % steps.lanes
        start = position_of(steps, slot_of(cursors.ring, max(firsts[i], cursors.oldest[env])))
        stop = position_of(steps, slot_of(cursors.ring, cursors.ends[env]))
        wrapped = _count_in(steps, env) if stop < start else 0
        counts[i // steps.lanes] += count_before(steps.bits, stop) - count_before(steps.bits, start) + wrapped
