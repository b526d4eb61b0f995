"""Which steps belong to one half of a split."""

from jitreplay.kernels.compiler.arguments import ByteArray, Int64Array, Struct
from jitreplay.kernels.compiler.decorators import helper, kernel
from jitreplay.kernels.ring import Cursors, begins_episode, env_of, id_in
from jitreplay.kernels.trails import ARRIVED


class Membership(Struct):
    cursors: Cursors
    listed: Int64Array  # the ids that began some episodes, in ascending order
    owns_listed: bool  # whether it has those episodes, or all others
    owns_newest: ByteArray  # per env: whether it has the newest episode
    own: ByteArray  # per slot; 0 where no step is held
    count: Int64Array  # one word


@helper
def _is_listed(job: Membership, first: int) -> bool:
    low, high = 0, len(job.listed)
    while low < high:
        middle = (low + high) >> 1
        if job.listed[middle] < first:
            low = middle + 1
        else:
            high = middle
    return low < len(job.listed) and job.listed[low] == first


@kernel
def follow_membership(job: Membership, slots: Int64Array, kind: int) -> int:
    cursors = job.cursors
    for i in range(len(slots)):
        slot, env = slots[i], env_of(cursors.ring, slots[i])
        step = id_in(cursors, env, slot)
        if kind == ARRIVED and (step == cursors.oldest[env] or begins_episode(cursors, env, step)):
            first = cursors.origins[env] if step == cursors.oldest[env] else step
            job.owns_newest[env] = _is_listed(job, first) == job.owns_listed
        is_own = kind == ARRIVED and job.owns_newest[env] != 0
        job.count[0] += int(is_own) - int(job.own[slot])
        job.own[slot] = is_own
    return 0
