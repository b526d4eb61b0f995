"""Draw an episode first, among those that have a servable step, and then one of those steps."""

from jitreplay.kernels.bits import Bits, count_before, count_members, is_member, nth_around, nth_member, set_member
from jitreplay.kernels.compiler.arguments import Float64Array, Int32Array, Int64Array, Struct
from jitreplay.kernels.compiler.decorators import helper, kernel
from jitreplay.kernels.random import below
from jitreplay.kernels.ring import begins_episode, env_of, id_in, slot_of, slots_to_ids
from jitreplay.kernels.servable import ServableSet, belongs, position_of, position_of_oldest, slot_at
from jitreplay.kernels.trails import ARRIVED


class Episodes(Struct):
    """An env's episodes take the positions of its lane in turn, as its steps do. No more can be held than it has."""

    steps: ServableSet  # with a lane for each env
    eligible: Bits  # the episodes that have a servable step
    episode_of: Int32Array  # per slot: its episode's place in the lane
    sizes: Int32Array  # per episode: its servable steps
    firsts: Int32Array  # per episode: its first step's place in the lane
    newest: Int64Array  # per env: its newest episode's place
    rng: Int64Array
    is_distinct: bool


@kernel
def _set_servable(job: Episodes, slot: int, value: bool) -> None:
    steps, position = job.steps, position_of(job.steps, slot)
    if is_member(steps.bits, position) != value:
        episode = env_of(steps.cursors.ring, slot) * steps.length + job.episode_of[slot]
        set_member(steps.bits, position, value)
        job.sizes[episode] += 1 if value else -1
        set_member(job.eligible, episode, job.sizes[episode] > 0)


@kernel
def follow_episodes(job: Episodes, slots: Int64Array, kind: int) -> int:
    steps, cursors = job.steps, job.steps.cursors
    for i in range(len(slots)):
        slot = slots[i]
        if kind == ARRIVED:
            _set_servable(job, slot, False)
            env = env_of(cursors.ring, slot)
            step = id_in(cursors, env, slot)
            if step == cursors.oldest[env] or begins_episode(cursors, env, step):
                job.newest[env] = (job.newest[env] + 1) % steps.length
                job.firsts[env * steps.length + job.newest[env]] = slot // steps.lanes
            job.episode_of[slot] = job.newest[env]
        _set_servable(job, slot, belongs(steps, slot, kind))
    return 0


@helper
def _draw_slot(job: Episodes) -> int:
    steps, cursors = job.steps, job.steps.cursors
    number = below(job.rng, count_members(job.eligible))
    env = nth_member(job.eligible, number) // steps.length if steps.lanes > 1 else 0
    first, stop = env * steps.length, (env + 1) * steps.length
    # Counting from the oldest episode gives the same draws after a load, which gives the episodes other places.
    oldest = first + job.episode_of[slot_of(cursors.ring, cursors.oldest[env])]
    episode = nth_around(job.eligible, first, stop, oldest, number - (count_before(job.eligible, first) if env else 0))
    start = position_of_oldest(steps, env) if episode == oldest else first + job.firsts[episode]
    return slot_at(steps, nth_around(steps.bits, first, stop, start, below(job.rng, job.sizes[episode])))


@kernel
def draw_by_episode(job: Episodes, ids: Int64Array, masses: Float64Array, size: int) -> int:
    """Returns False, with nothing drawn, if too few steps are servable."""
    if count_members(job.steps.bits) < (size if job.is_distinct else 1):
        return False
    for start in range(0, len(ids), size):
        for i in range(start, start + size):
            ids[i] = _draw_slot(job)
            if job.is_distinct:
                _set_servable(job, ids[i], False)
        for i in range(start, start + size if job.is_distinct else start):
            _set_servable(job, ids[i], True)
            j = start + below(job.rng, i - start + 1)
            ids[i], ids[j] = ids[j], ids[i]
    slots_to_ids(job.steps.cursors, ids)
    return True
