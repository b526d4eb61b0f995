"""Windows of consecutive steps: which can be served, and which steps they show."""

from jitreplay.kernels.arguments import Bytes, Ints, Struct
from jitreplay.kernels.compiler import kernel
from jitreplay.kernels.primitives import load_acquire, part
from jitreplay.kernels.ring import Snapshot, begins_episode, ends_episode, env_of, is_evicted, slot_of


class Windows(Struct):
    seen: Snapshot
    length: int
    stride: int
    burn_in: int
    pad: bool
    cross: bool
    servable: Bytes  # per slot
    # Per env.
    arrived: Ints  # the first id whose byte in `servable` is left over from an older step
    settled: Ints  # the first id that is undecided
    unbroken: Ints  # no episode ends from `settled` up to this id, exclusive
    starts: Ints  # where strides are counted from, for the last step decided


@kernel
def settle_windows(windows: Windows) -> None:
    """Decide, once for each step, whether a window starts there. That waits for its last step or its episode's end."""
    seen, ring = windows.seen, windows.seen.ring
    for env in range(ring.envs):
        oldest, end = seen.oldest[env], seen.ends[env]
        for step in range(max(windows.arrived[env], oldest), end, ring.envs):
            windows.servable[slot_of(ring, step)] = 0
        step, unbroken, start = max(windows.settled[env], oldest), windows.unbroken[env], windows.starts[env]
        while step < end:
            last = step + (windows.length - 1) * ring.envs
            unbroken = last if windows.cross else max(unbroken, step)
            while unbroken < min(last, end) and not ends_episode(ring, unbroken):
                unbroken += ring.envs
            if unbroken >= end:
                break
            if windows.cross:
                start = ring.floors[env]
            elif windows.stride > 1:
                start = seen.origins[env] if step == oldest else step if begins_episode(seen, env, step) else start
                if is_evicted(ring, env, step - ring.envs):  # so a mark that said where it starts may have been missed
                    start = load_acquire(ring.origins, env)
            on_stride = windows.stride == 1 or (step - start) % (windows.stride * ring.envs) == 0
            windows.servable[slot_of(ring, step)] = on_stride and (unbroken == last or windows.pad)
            step += ring.envs
        windows.arrived[env], windows.settled[env], windows.starts[env] = end, step, start
        windows.unbroken[env] = min(unbroken, end - ring.envs)  # the newest step may yet be cut


@kernel
def expand(windows: Windows, ids: Ints, steps: Ints, mask: Bytes, firsts: Ints, is_first: Bytes) -> None:
    """Fill in each window's steps, with -1 at padding, and its first real step. `is_first` may be empty."""
    seen, ring = windows.seen, windows.seen.ring
    envs, span = ring.envs, windows.burn_in + windows.length
    for i in range(len(ids)):
        env, row = env_of(ring, ids[i]), part(steps, i * span, span)
        first, last = ids[i], ids[i] + (windows.length - 1) * envs
        limit = max(seen.oldest[env], ids[i] - windows.burn_in * envs)
        while first > limit and (windows.cross or not ends_episode(ring, first - envs)):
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
        if len(is_first) > 0:
            for t in range(span):
                is_first[i * span + t] = row[t] >= 0 and begins_episode(seen, env, row[t])
