"""Rings of steps, one per env, and a reader's snapshot of them.

The t-th step of env e has the id `t * envs + e` and lives in slot `id % slots`. So an env's next step is
`id + envs`, and steps that were added together lie together. Each ring has one row more than it holds: the
writer fills that spare row, and publishes it by moving the ring's end.

A bag is one ring whose steps leave in any order. Its end counts the steps that were offered to it, and its spare row
is wherever the last step left. The g-th step to be written to a slot has the id `g * slots + slot`.
"""

import numpy as np
from numpy.typing import NDArray

from jitreplay.kernels.compiler.arguments import ByteArray, Float64Array, Int32Array, Int64Array, Struct
from jitreplay.kernels.compiler.decorators import helper, kernel
from jitreplay.kernels.intrinsics.primitives import (
    fetch_add,
    finish_reads,
    finish_writes,
    load_acquire,
    select,
    store_release,
)

ID_LIMIT = 2**48  # the bits above are free for a mix's source, a shard and its restarts

# The bits of a step's mark.
TERMINATED = 1
TRUNCATED = 2
CUT = 4
HAS_PRIORITY = 8
ENDED = TERMINATED | TRUNCATED | CUT

_ATTEMPTS = 8


class Ring(Struct):
    envs: int
    slots: int
    per_env: float  # 1 / envs
    per_slot: float  # 1 / slots
    version: Int64Array  # a word that rises after every change, and one that is odd while held rows are being edited
    ends: Int64Array  # per env: the id that its next step will get
    floors: Int64Array  # per env: its first id since the last clear, unless steps were lost
    lost: Int64Array  # per env: by how many steps its floor has risen since then, past those that a save or a kill lost
    origins: Int64Array  # per env: the id that began its oldest step's episode, held or not
    marks: ByteArray  # per slot
    priorities: Float64Array  # per slot, where the mark says so; empty if the sampler has no use for them
    fronts: Int64Array  # per env of a blocking queue: the first id that writers must leave in its ring
    # These are empty unless it is a bag.
    arrivals: Int64Array  # per slot: the end that its step brought about
    writes: Int32Array  # per slot: the steps that were ever written there
    spares: Int64Array  # the spare slot at each of the latest ends, which wrap around

    @property
    def is_bag(self) -> bool:
        return len(self.spares) > 0

    def slots_of(self, ids: Int64Array) -> Int64Array:
        """`slot_of` for numpy, as the other methods are."""
        return ids % self.slots

    def marks_of(self, ids: Int64Array) -> ByteArray:
        return self.marks[self.slots_of(ids)]

    def are_last(self, ids: Int64Array) -> NDArray[np.bool_]:
        """Whether each step is the last of its episode."""
        return self.marks_of(ids) & ENDED != 0

    def given_priorities(self, ids: Int64Array) -> Float64Array:
        """The priority that each step was added with, or NaN."""
        if not len(self.priorities):
            return np.full(len(ids), np.nan)
        return np.where(self.marks_of(ids) & HAS_PRIORITY, self.priorities[self.slots_of(ids)], np.nan)


class Cursors(Struct):
    """The rings as the reader last saw them. Env e held `range(oldest[e], ends[e], envs)`.

    A bag held the steps that arrived after `origins[0]`, up to `ends[0]`, but for that in the spare slot.
    """

    ring: Ring
    version: Int64Array
    oldest: Int64Array
    ends: Int64Array
    origins: Int64Array
    laps: Int64Array  # per env: the multiple of `slots` at or before its oldest id
    before: Int64Array  # per env, and one more: the steps held by the envs before it
    level: Int64Array  # one word: whether all envs hold the same times, so that the held ids are one range
    spare: Int64Array  # one word: a bag's spare slot


def finished_edits(word: int) -> int:
    """The second word of `Ring.version` as it was before any edit that is under way."""
    return word - word % 2


@helper
def _remainder(value: int, divisor: int, inverse: float) -> int:
    """`value % divisor` for an id, without the cost of a division."""
    rest = value - int(value * inverse) * divisor
    rest += select(divisor, rest < 0, 0)
    return rest - select(divisor, rest >= divisor, 0)


@helper
def is_bag(ring: Ring) -> bool:
    return len(ring.spares) > 0


@helper
def slot_of(ring: Ring, step: int) -> int:
    return _remainder(step, ring.slots, ring.per_slot)


@helper
def slot_after(ring: Ring, slot: int) -> int:
    """The slot of the same env's next step."""
    return slot + ring.envs - select(ring.slots, slot + ring.envs >= ring.slots, 0)


@helper
def env_of(ring: Ring, step_or_slot: int) -> int:
    return 0 if ring.envs == 1 else _remainder(step_or_slot, ring.envs, ring.per_env)


@helper
def ends_episode(ring: Ring, step: int) -> bool:
    return ring.marks[slot_of(ring, step)] & ENDED != 0


@helper
def oldest_before(ring: Ring, env: int, end: int) -> int:
    """The oldest id that an env holds when `end` is its end."""
    return max(ring.floors[env], end - ring.slots + ring.envs)


@helper
def is_evicted(ring: Ring, env: int, step: int) -> bool:
    """Whether a step has left by now. If not, whatever was read of it before `finish_reads` is whole."""
    return step < max(oldest_before(ring, env, load_acquire(ring.ends, env)), load_acquire(ring.origins, env))


@helper
def publish(ring: Ring, env: int, slot: int) -> None:
    """Make the spare row, which is at `slot`, the env's newest step. Raise the version afterwards."""
    end = ring.ends[env] + ring.envs
    if end - ring.slots >= ring.floors[env] and ring.marks[slot_after(ring, slot)] & ENDED:
        store_release(ring.origins, env, end - ring.slots + ring.envs)
    store_release(ring.ends, env, end)


@kernel
def cut_episodes(ring: Ring, envs: Int64Array) -> None:
    """End the open episode of each of these envs at its newest step."""
    for i in range(len(envs)):
        newest = ring.ends[envs[i]] - ring.envs
        if newest >= ring.floors[envs[i]] and not is_bag(ring) and not ends_episode(ring, newest):
            ring.marks[slot_of(ring, newest)] |= CUT
    fetch_add(ring.version, 0, 1)


@kernel
def lacks_room(ring: Ring, steps: int, envs: Int64Array) -> int:
    """Whether so many steps for these envs of a blocking queue would overwrite one that its reader still needs."""
    for lane in range(len(envs)):
        env = envs[lane]
        if env >= 0:
            oldest = ring.ends[env] + (steps + 1) * ring.envs - ring.slots
            if oldest > max(load_acquire(ring.fronts, env), ring.floors[env]):
                return True
    return False


@kernel
def atomic_add(words: Int64Array, index: int, amount: int) -> None:
    """Add to a word that other processes read, after all earlier writes and before all later ones."""
    fetch_add(words, index, amount)
    finish_writes()


@kernel
def count_added(ring: Ring) -> int:
    total = 0
    for env in range(ring.envs):
        total += int((load_acquire(ring.ends, env) - env) * ring.per_env + 0.5)
    return total


@kernel
def count_held(ring: Ring) -> int:
    total = 0
    for env in range(ring.envs):
        origin = load_acquire(ring.origins, env)  # past the oldest step, if a writer was killed inside `publish`
        end = load_acquire(ring.ends, env)
        total += int(max(end - max(oldest_before(ring, env, end), origin), 0) * ring.per_env + 0.5)
    return total


@kernel
def read_cursors(cursors: Cursors) -> None:
    """Bring a snapshot up to date."""
    ring = cursors.ring
    finish_reads()
    cursors.version[0] = load_acquire(ring.version, 0)
    level = True
    for env in range(ring.envs):
        end = origin = oldest = 0
        for _ in range(_ATTEMPTS):
            end = load_acquire(ring.ends, env)
            origin, oldest = load_acquire(ring.origins, env), oldest_before(ring, env, end)
            if origin <= oldest + ring.envs:
                break
        oldest = min(max(oldest, origin), end)  # an origin moves just before the steps behind it are evicted
        cursors.ends[env], cursors.oldest[env], cursors.origins[env] = end, oldest, origin
        cursors.laps[env] = oldest - slot_of(ring, oldest)
        cursors.before[env + 1] = cursors.before[env] + int((end - oldest) * ring.per_env + 0.5)
        level &= (end == cursors.ends[0] + env) & (oldest == cursors.oldest[0] + env)
    cursors.level[0] = level & (not is_bag(ring))
    if is_bag(ring):
        cursors.spare[0] = ring.spares[cursors.ends[0] % len(ring.spares)]


@helper
def is_in_bag(cursors: Cursors, slot: int) -> bool:
    """Whether a bag's slot held a step at the snapshot, and no writer has begun to replace it."""
    arrival = load_acquire(cursors.ring.arrivals, slot)
    return (cursors.origins[0] < arrival) & (arrival <= cursors.ends[0]) & (slot != cursors.spare[0])


@helper
def _last_written(ring: Ring, slot: int) -> int:
    """The id of the last step that a bag's slot was given."""
    step = (ring.writes[slot] - 1) * ring.slots + slot
    finish_reads()
    return step


@helper
def was_issued(cursors: Cursors, step: int) -> bool:
    """Whether an integer from 0 to the limit has been given out."""
    ring = cursors.ring
    if is_bag(ring):
        return step <= _last_written(ring, slot_of(ring, step))
    return step < cursors.ends[env_of(ring, step)]


@helper
def is_still_held(cursors: Cursors, step: int) -> bool:
    """Whether a step that has been given out is held."""
    ring = cursors.ring
    if is_bag(ring):
        slot = slot_of(ring, step)
        return step == _last_written(ring, slot) and is_in_bag(cursors, slot)
    return step >= cursors.oldest[env_of(ring, step)]


@helper
def may_be_torn(cursors: Cursors, step: int) -> bool:
    """Whether a writer may have reached a step's row since the snapshot."""
    ring = cursors.ring
    return not is_still_held(cursors, step) if is_bag(ring) else is_evicted(ring, env_of(ring, step), step)


@helper
def is_issued(cursors: Cursors, step: int) -> bool:
    """Whether any integer is -1 or an id that has been given out."""
    return step == -1 or (0 <= step < ID_LIMIT and was_issued(cursors, step))


@helper
def is_held(cursors: Cursors, step: int) -> bool:
    """Whether any integer is the id of a held step."""
    return 0 <= step < ID_LIMIT and was_issued(cursors, step) and is_still_held(cursors, step)


@helper
def id_in(cursors: Cursors, env: int, slot: int) -> int:
    """The id of the step that a slot holds, or will hold next."""
    step = cursors.laps[env] + slot
    return step + select(cursors.ring.slots, step < cursors.oldest[env], 0)


@helper
def id_in_bag(cursors: Cursors, slot: int) -> int:
    """The id of the step that a slot held at the snapshot, or if it has been replaced since, of one that has left."""
    step = _last_written(cursors.ring, slot)
    return select(step, is_in_bag(cursors, slot), slot)


@helper
def is_slot_held(cursors: Cursors, slot: int) -> bool:
    if is_bag(cursors.ring):
        return is_in_bag(cursors, slot)
    env = env_of(cursors.ring, slot)
    return id_in(cursors, env, slot) < cursors.ends[env]


@kernel
def slots_to_ids(cursors: Cursors, steps: Int64Array) -> None:
    """Replace held slots by their ids."""
    if is_bag(cursors.ring):
        for i in range(len(steps)):
            steps[i] = id_in_bag(cursors, steps[i])
    else:
        for i in range(len(steps)):
            steps[i] = id_in(cursors, env_of(cursors.ring, steps[i]), steps[i])


@helper
def begins_episode(cursors: Cursors, env: int, step: int) -> bool:
    """Whether a held step is the first of its episode."""
    if step <= cursors.oldest[env]:
        return step == cursors.origins[env]
    begins = ends_episode(cursors.ring, step - cursors.ring.envs)
    finish_reads()
    return (
        step == load_acquire(cursors.ring.origins, env)
        if is_evicted(cursors.ring, env, step - cursors.ring.envs)
        else begins
    )
