"""Windows of consecutive steps: which can be served, and which steps they show."""

from jitreplay.kernels.columns import NumberColumn, place_of
from jitreplay.kernels.compiler.arguments import ByteArray, Int64Array, Struct
from jitreplay.kernels.compiler.decorators import helper, kernel
from jitreplay.kernels.intrinsics.numbers import load_number
from jitreplay.kernels.intrinsics.primitives import bytes_at, int64s_at, load_acquire, slice_of
from jitreplay.kernels.ring import Cursors, begins_episode, ends_episode, env_of, is_evicted, slot_of


class Windows(Struct):
    cursors: Cursors
    length: int
    stride: int
    burn_in: int
    pad: bool
    cross: bool
    servable: ByteArray  # per slot
    own: ByteArray  # per slot, for a half: whether its step is the half's
    # Per env.
    arrived: Int64Array  # the first id whose byte in `servable` is left over from an older step
    decided: Int64Array  # the first id that is undecided
    unbroken: Int64Array  # no window breaks from `decided` up to this id, exclusive
    starts: Int64Array  # where strides are counted from, for the last step decided


@helper
def _breaks_after(windows: Windows, step: int) -> bool:
    """Whether no window runs from a held step on to the next. One that crosses episodes needs that to be held too."""
    ring = windows.cursors.ring
    if not windows.cross:
        return ends_episode(ring, step)
    return len(windows.own) > 0 and windows.own[slot_of(ring, step)] != windows.own[slot_of(ring, step + ring.envs)]


@kernel
def decide_windows(windows: Windows) -> int:
    """Decide, once for each step, whether a window starts there. That waits for its last step or its episode's end."""
    cursors, ring = windows.cursors, windows.cursors.ring
    for env in range(ring.envs):
        oldest, end = cursors.oldest[env], cursors.ends[env]
        for step in range(max(windows.arrived[env], oldest), end, ring.envs):
            windows.servable[slot_of(ring, step)] = 0
        step, unbroken, start = max(windows.decided[env], oldest), windows.unbroken[env], windows.starts[env]
        while step < end:
            last = step + (windows.length - 1) * ring.envs
            if windows.cross and last >= end:
                break
            unbroken = last if windows.cross and len(windows.own) == 0 else max(unbroken, step)
            while unbroken < min(last, end) and not _breaks_after(windows, unbroken):
                unbroken += ring.envs
            if unbroken >= end:
                break
            if windows.cross:
                start = ring.floors[env] - ring.lost[env] * ring.envs
            elif windows.stride > 1:
                start = (
                    cursors.origins[env] if step == oldest else step if begins_episode(cursors, env, step) else start
                )
                if is_evicted(ring, env, step - ring.envs):  # so a mark that said where it starts may have been missed
                    start = load_acquire(ring.origins, env)
            on_stride = windows.stride == 1 or (step - start) % (windows.stride * ring.envs) == 0
            windows.servable[slot_of(ring, step)] = on_stride and (unbroken == last or windows.pad)
            step += ring.envs
        windows.arrived[env], windows.decided[env], windows.starts[env] = end, step, start
        windows.unbroken[env] = min(unbroken, end - ring.envs)  # the newest step may yet be cut
    return 0


class ExpandJob(Struct):
    """Where in a block the windows of `count` ids go."""

    windows: Windows
    count: int
    ids_at: int
    steps_at: int
    mask_at: int
    firsts_at: int
    is_first_at: int  # only if windows cross episodes
    stored_firsts: tuple[NumberColumn, ...]  # a field `is_first`, if there is one


@helper
def _says_first(job: ExpandJob, step: int) -> bool:
    if len(job.stored_firsts) == 0:
        return False
    column = job.stored_firsts[0]
    return load_number(place_of(column, slot_of(column.rows.ring, step)), column.code) != 0


@kernel
def expand(job: ExpandJob, block: int, start: int, stop: int) -> int:
    """Fill in each window's steps, with -1 at padding, and its first real step."""
    windows, cursors, ring = job.windows, job.windows.cursors, job.windows.cursors.ring
    envs, span = ring.envs, windows.burn_in + windows.length
    ids, firsts = int64s_at(block + job.ids_at, job.count), int64s_at(block + job.firsts_at, job.count)
    steps, mask = int64s_at(block + job.steps_at, job.count * span), bytes_at(block + job.mask_at, job.count * span)
    for i in range(start, stop):
        env, row = env_of(ring, ids[i]), slice_of(steps, i * span, span)
        first, last = ids[i], ids[i] + (windows.length - 1) * envs
        limit = max(cursors.oldest[env], ids[i] - windows.burn_in * envs)
        while first > limit and not _breaks_after(windows, first - envs):
            first -= envs
        if windows.pad:
            for step in range(ids[i], last, envs):
                if ends_episode(ring, step):
                    last = step
                    break
        firsts[i] = first
        for t in range(span):
            step = ids[i] + (t - windows.burn_in) * envs
            real = (first <= step) & (step <= last)
            row[t], mask[i * span + t] = step if real else -1, real
        if windows.cross:
            is_first = bytes_at(block + job.is_first_at, job.count * span)
            for t in range(span):
                is_first[i * span + t] = row[t] >= 0 and (
                    begins_episode(cursors, env, row[t]) or _says_first(job, row[t])
                )
    return 0
