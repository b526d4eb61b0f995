"""Frames kept once. A row holds a reference for each frame of its stacks: the frame's offset in a pool, or 0 for none.

The pool is cut into chunks, each ring has its own range of them, and a chunk is free again once no row refers to it.
Plain frames take a chunk each. A compressed chunk is a run of records (a 32-bit length, then that many bytes): the
first is a key frame, encoded against zeros, and the rest are encoded against it. A record as long as a frame is raw.
"""

from collections.abc import Callable

from jitreplay.kernels.codec import SLACK, decode, encode
from jitreplay.kernels.compiler.arguments import ByteArray, Int32Array, Int64Array, Struct
from jitreplay.kernels.compiler.decorators import helper, kernel
from jitreplay.kernels.intrinsics.copies import copy_bytes, finish_streams, stream_16, stream_64
from jitreplay.kernels.intrinsics.primitives import (
    bytes_at,
    equal_bytes,
    load_word,
    prefetch,
    slice_of,
    start_of,
)
from jitreplay.kernels.ring import oldest_before, slot_of
from jitreplay.kernels.rows import Rows

HEADER = 4
_LENGTH = 2**32 - 1

# The words of a ring's state.
FREE, CURSOR, STATE_WORDS = 0, 1, 2
# The pool's running totals.
TOUCHED, FOLLOWING, UNSHARED = range(3)
# The words of `StoreJob.limits`.
GRANTED, HAS_WARNED = range(2)


class PoolMemory(Struct):
    """The frames of one field and its `next_` twin. A stack is `runs` times `stack` pieces, one from each frame."""

    rows: Rows
    offsets: Int64Array  # of each stack's references in a row
    stack: int
    runs: int
    piece: int  # bytes
    size: int  # of a frame
    chunk: int  # bytes
    chunks: int  # per ring; the first of each is never used
    data: ByteArray
    used: Int64Array  # per ring: the chunks ever used
    mapped: Int64Array  # per ring: the chunks that this process can read
    secured: Int64Array  # per ring: the chunks that it can write to
    # The rest is the writing process's own, and `recount` rebuilds it from the rows.
    users: Int64Array  # per chunk: the references to it
    free: Int64Array  # per ring: a stack of chunks
    state: Int64Array  # per ring: the number of free chunks, and where the next record goes
    previous: Int64Array  # per ring: the references of the last step written
    recent: ByteArray  # per ring, if compressed: that step's frames, then the current key frame
    zeros: ByteArray  # a frame's worth
    totals: Int64Array  # bytes of new chunks taken; steps that followed another; those that brought several new frames


class Scratch(Struct):
    """Room for a writer or a reader."""

    refs: Int64Array  # two steps' worth
    frames: ByteArray  # frames, each with `SLACK` after it
    labels: Int64Array  # the reference of the frame that each of those holds
    table: Int32Array


@helper
def _frame(pool: PoolMemory, frames: ByteArray, index: int) -> ByteArray:
    return slice_of(frames, index * (pool.size + SLACK), pool.size + SLACK)


@helper
def _as_bytes(words: Int64Array) -> ByteArray:
    return bytes_at(start_of(words), 8 * len(words))


@helper
def _split(pool: PoolMemory, stack_at: int, frames: ByteArray, first: int) -> None:
    whole = bytes_at(stack_at, pool.stack * pool.size)
    for k in range(pool.stack):
        frame = _frame(pool, frames, first + k)
        if pool.piece == 1 and pool.stack == 4:  # channels last; with a constant stride the loop vectorises
            for run in range(pool.runs):
                frame[run] = whole[4 * run + k]
        else:
            for run in range(pool.runs):
                copy_bytes(frame, run * pool.piece, whole, (run * pool.stack + k) * pool.piece, pool.piece)


@helper
def _take_chunk(pool: PoolMemory, env: int) -> int:
    state = slice_of(pool.state, STATE_WORDS * env, STATE_WORDS)
    if state[FREE] > 0:
        state[FREE] -= 1
        return pool.free[env * pool.chunks + state[FREE]]
    pool.used[env] += 1
    pool.totals[TOUCHED] += pool.chunk
    return env * pool.chunks + pool.used[env]


@helper
def _release(pool: PoolMemory, env: int, ref: int) -> None:
    state, chunk = slice_of(pool.state, STATE_WORDS * env, STATE_WORDS), ref // pool.chunk
    pool.users[chunk] -= 1
    if pool.users[chunk] == 0:
        pool.free[env * pool.chunks + state[FREE]] = chunk
        state[FREE] += 1
        if (state[CURSOR] - 1) // pool.chunk == chunk:
            state[CURSOR] = 0


@helper
def _keep_compressed(pool: PoolMemory, scratch: Scratch, env: int, frame: ByteArray) -> int:
    count = len(pool.offsets) * pool.stack
    key, record = _frame(pool, pool.recent, env * (count + 1) + count), _frame(pool, scratch.frames, count)
    ref, length = pool.state[STATE_WORDS * env + CURSOR], 0
    for attempt in range(int(ref == 0), 2):
        if attempt == 1:
            ref = _take_chunk(pool, env) * pool.chunk
            copy_bytes(key, 0, frame, 0, pool.size)
        length = encode(frame, pool.zeros if attempt == 1 else key, pool.size, record, scratch.table)
        if HEADER + length <= -ref % pool.chunk:
            break
    for byte in range(HEADER):
        pool.data[ref + byte] = (length >> (8 * byte)) & 255
    copy_bytes(pool.data, ref + HEADER, frame if length == pool.size else record, 0, length)
    pool.state[STATE_WORDS * env + CURSOR] = ref + HEADER + length
    return ref


class StoreJob(Struct):
    pool: PoolMemory
    scratch: Scratch
    leaves: Int64Array  # the numbers of the field and its twin
    limits: Int64Array  # the bytes that `TOUCHED` may reach, and whether the user knows that frames don't overlap


@kernel
def bytes_after(job: StoreJob, values: int) -> int:
    """The most that `TOUCHED` can be once so many more values are stored."""
    pool = job.pool
    return pool.totals[TOUCHED] + values * len(pool.offsets) * pool.stack * (pool.size + HEADER) + pool.chunk


@kernel
def needs_warning(job: StoreJob, values: int) -> bool:
    """Whether frames would have failed to overlap too often if those of so many more values did too."""
    unshared, following = job.pool.totals[UNSHARED] + values, job.pool.totals[FOLLOWING] + values
    return (job.limits[HAS_WARNED] == 0) & (unshared >= 8) & (unshared > 0.6 * following)


@kernel
def chunks_after(pool: PoolMemory, env: int, frames: int) -> int:
    """The most chunks that a ring can have used once it keeps so many more frames. A compressed chunk holds two."""
    return min(pool.used[env] + (frames if pool.chunk == pool.size else (frames + 1) // 2), pool.chunks - 1)


@kernel
def count_new_frames(job: StoreJob, frames: ByteArray, sources: Int64Array, steps: int, lane: int, lanes: int) -> int:
    """The frames of a lane's steps that repeat none of their own step or the one before. `frames` has room for both."""
    pool, new = job.pool, 0
    count = len(pool.offsets) * pool.stack
    for step in range(steps):
        first = step % 2 * count
        for s in range(len(pool.offsets)):
            stack_at = sources[job.leaves[s]] + (step * lanes + lane) * pool.stack * pool.size
            _split(pool, stack_at, frames, first + s * pool.stack)
        for j in range(count):
            new += 1
            for back in range(1, j + 1 + (count if step else 0)):
                earlier = _frame(pool, frames, (first + j - back) % (2 * count))
                if equal_bytes(earlier, _frame(pool, frames, first + j), pool.size):
                    new -= 1
                    break
    return new


@kernel
def lacks_chunks(pool: PoolMemory, steps: int, envs: Int64Array) -> bool:
    """Whether so many steps might take any of these rings, of which -1 is none, past the chunks that are secured."""
    for lane in range(len(envs)):
        env = envs[lane]
        if env >= 0 and chunks_after(pool, env, steps * len(pool.offsets) * pool.stack) > pool.secured[env]:
            return True
    return False


@kernel
def doubts_store(job: StoreJob, steps: int, envs: Int64Array) -> int:
    values = steps * len(envs)
    lacks_memory = bytes_after(job, values) > job.limits[GRANTED]
    return lacks_memory | lacks_chunks(job.pool, steps, envs) | needs_warning(job, values)


def _storer(name: str, compressed: bool) -> Callable[..., int]:
    def store(job: StoreJob, sources: Int64Array, step: int, envs: Int64Array) -> int:
        """Keep one step's frames for each env that isn't -1, and refer to them from its spare row."""
        pool, scratch = job.pool, job.scratch
        ring, size, count = pool.rows.ring, pool.size, len(pool.offsets) * pool.stack
        refs, old, places = slice_of(scratch.refs, 0, count), slice_of(scratch.refs, count, count), scratch.labels
        for lane in range(len(envs)):
            env = envs[lane]
            if env < 0:
                continue
            previous, kept = slice_of(pool.previous, env * count, count), 0
            for j in range(count):
                stack_at = sources[job.leaves[j // pool.stack]] + (step * len(envs) + lane) * pool.stack * size
                places[j] = stack_at + j % pool.stack * size
                if compressed or pool.runs > 1:
                    if j % pool.stack == 0:
                        _split(pool, stack_at, scratch.frames, j)
                    places[j] = start_of(_frame(pool, scratch.frames, j))
                # Look where a sliding stack would have this frame first, then through the rest of both steps.
                likely = (
                    j + count - pool.stack + (count == pool.stack) if j < pool.stack else count + j - pool.stack + 1
                )
                refs[j] = 0
                for attempt in range(count + j):
                    other = (likely + attempt) % (count + j)
                    ref = previous[other] if other < count else refs[other - count]
                    if other >= count:
                        place = places[other - count]
                    elif compressed:
                        place = start_of(_frame(pool, pool.recent, env * (count + 1) + other))
                    else:
                        place = start_of(pool.data) + ref
                    if ref and equal_bytes(bytes_at(place, size), bytes_at(places[j], size), size):
                        refs[j] = ref
                        break
                if refs[j] == 0:
                    kept += 1
                    if compressed:
                        refs[j] = _keep_compressed(pool, scratch, env, _frame(pool, scratch.frames, j))
                    else:
                        refs[j] = _take_chunk(pool, env) * pool.chunk
                        copy_bytes(pool.data, refs[j], bytes_at(places[j], size), 0, size)
                pool.users[refs[j] // pool.chunk] += 1
            pool.totals[FOLLOWING] += previous[0] != 0
            pool.totals[UNSHARED] += previous[0] != 0 and kept > 1
            row, span = slot_of(ring, ring.ends[env]) * pool.rows.width, 8 * pool.stack
            for s in range(len(pool.offsets)):
                copy_bytes(_as_bytes(old), s * span, pool.rows.data, row + pool.offsets[s], span)
                copy_bytes(pool.rows.data, row + pool.offsets[s], _as_bytes(refs), s * span, span)
            for j in range(count):
                previous[j] = refs[j]
                if old[j]:
                    _release(pool, env, old[j])
                if compressed:
                    copy_bytes(_frame(pool, pool.recent, env * (count + 1) + j), 0, bytes_at(places[j], size), 0, size)
        return 0

    store.__name__ = name  # each variant gets cache files of its own
    return kernel(store)


store_plain = _storer("store_plain", False)
store_compressed = _storer("store_compressed", True)


@kernel
def recount(pool: PoolMemory, env: int) -> bool:
    """Rebuild a ring's free list from its held rows, and wipe the references of its other rows.

    Returns False if a held row refers to anything but a chunk that the ring has used.
    """
    rows, ring, first = pool.rows, pool.rows.ring, env * pool.chunks
    state, count = slice_of(pool.state, STATE_WORDS * env, STATE_WORDS), len(pool.offsets) * pool.stack
    for chunk in range(first, first + pool.used[env] + 1):
        pool.users[chunk] = 0
    end = ring.ends[env]
    oldest = oldest_before(ring, env, end)
    for step in range(oldest, oldest + ring.slots, ring.envs):
        for j in range(count):
            at = slot_of(ring, step) * rows.width + pool.offsets[j // pool.stack] + 8 * (j % pool.stack)
            ref = load_word(rows.data, at)
            if step < end:
                if not first < ref // pool.chunk <= first + pool.used[env] or (
                    pool.chunk == pool.size and ref % pool.size
                ):
                    return False
                pool.users[ref // pool.chunk] += 1
            elif ref:
                copy_bytes(rows.data, at, pool.zeros, 0, 8)
    state[FREE] = state[CURSOR] = 0
    for chunk in range(first + pool.used[env], first, -1):
        if pool.users[chunk] == 0:
            pool.free[first + state[FREE]] = chunk
            state[FREE] += 1
    for j in range(count):
        pool.previous[env * count + j] = 0
    return True


@helper
def _decode_record(pool: PoolMemory, ref: int, key: ByteArray, out: ByteArray) -> None:
    """A record that a writer is reusing decodes to nonsense, and its row is then drawn again."""
    length = min(load_word(pool.data, ref) & _LENGTH, pool.size)
    for at in range(64, min(length, 2048), 64):
        prefetch(pool.data, ref + at)
    if length == pool.size:
        copy_bytes(out, 0, pool.data, ref + HEADER, length)
    else:
        decode(slice_of(pool.data, ref + HEADER, length + SLACK), length, key, pool.size, out)


@helper
def _prefetch_record(pool: PoolMemory, ref: int) -> None:
    """The start of a record, and of its key frame's."""
    key_ref = ref - ref % pool.chunk
    for at in range(0, 256, 64):
        prefetch(pool.data, ref + at)
        prefetch(pool.data, key_ref + at)


@helper
def _decoded(pool: PoolMemory, scratch: Scratch, ref: int) -> int:
    """The address of a frame, which stays valid for as many further calls as a stack has frames.

    Place 0 of the scratch holds a key frame, and the rest are used in turn. `refs[0]` is the last one used.
    """
    places = len(scratch.labels)
    for age in range(places - 1 - pool.stack):
        place = (scratch.refs[0] - 1 - age) % (places - 1) + 1
        if scratch.labels[place] == ref:
            return start_of(_frame(pool, scratch.frames, place))
    place = scratch.refs[0] = scratch.refs[0] % (places - 1) + 1
    scratch.labels[place] = ref
    key, out, key_ref = _frame(pool, scratch.frames, 0), _frame(pool, scratch.frames, place), ref - ref % pool.chunk
    for step in range(int(scratch.labels[0] == key_ref), 1 + (ref != key_ref)):
        _decode_record(pool, ref if step else key_ref, key if step else pool.zeros, out if step else key)
    scratch.labels[0] = key_ref
    if ref == key_ref:
        copy_bytes(out, 0, key, 0, pool.size)
    return start_of(out)


@helper
def _stream(out: ByteArray, frame: ByteArray, upcoming: ByteArray) -> None:
    """Copy without first reading the lines that are overwritten, which halves the traffic to memory.

    Meanwhile a frame that is needed later is fetched, so that reads and writes are under way together.
    """
    at = 0
    while at < len(out):
        to, left = start_of(out) + at, len(out) - at
        if to % 64 == 0 and left >= 64:
            for _ in range(left >> 6):
                prefetch(upcoming, at)
                stream_64(out, frame, at)
                at += 64
        elif to % 16 == 0 and left >= 16:
            stream_16(out, frame, at)
            at += 16
        else:
            out[at] = frame[at]
            at += 1


@helper
def _join(pool: PoolMemory, places: Int64Array, upcoming: Int64Array, out: ByteArray, streaming: bool) -> None:
    if pool.piece == 1 and pool.stack == 4:
        a, b = bytes_at(places[0], pool.size), bytes_at(places[1], pool.size)
        c, d = bytes_at(places[2], pool.size), bytes_at(places[3], pool.size)
        for run in range(pool.runs):
            out[4 * run], out[4 * run + 1], out[4 * run + 2], out[4 * run + 3] = a[run], b[run], c[run], d[run]
        return
    for k in range(pool.stack):
        frame = bytes_at(places[k], pool.size)
        if streaming and pool.runs == 1:
            _stream(slice_of(out, k * pool.size, pool.size), frame, bytes_at(upcoming[k], pool.size))
            continue
        for run in range(pool.runs):
            copy_bytes(out, (run * pool.stack + k) * pool.piece, frame, run * pool.piece, pool.piece)


class Stacks(Struct):
    """Stacks to gather: for each, the offset of its references in a row, and those of its ids and output in a block."""

    pool: PoolMemory
    scratch: Scratch  # a thread's own
    offsets: Int64Array
    ids: Int64Array
    outs: Int64Array
    count: int  # of ids, in each
    nbytes: int  # of a block
    streaming: bool  # whether the output is too large to stay in the caches


@helper
def _references_at(stacks: Stacks, block: ByteArray, stack: int, item: int) -> int:
    """Where an item's references lie among the rows. Items past the last stand for the last."""
    rows, step = stacks.pool.rows, load_word(block, stacks.ids[stack] + 8 * min(item, stacks.count - 1))
    return (slot_of(rows.ring, step) if step >= 0 else rows.ring.slots) * rows.width + stacks.offsets[stack]


@helper
def _reference(pool: PoolMemory, at: int) -> int:
    """The reference at a place among the rows, or 0 if it is torn."""
    ref = load_word(pool.rows.data, at)
    return ref if 0 < ref <= len(pool.data) - pool.size - HEADER - SLACK else 0


@helper
def _is_readable(pool: PoolMemory, ref: int) -> bool:
    """Whether a `_reference` leads to a chunk in use. Elsewhere there may be no page, and no room for one."""
    env = ref // (pool.chunks * pool.chunk)
    if env >= len(pool.used):
        return False
    within = ref - env * pool.chunks * pool.chunk
    return pool.chunk <= within < (min(pool.used[env], pool.mapped[env]) + 1) * pool.chunk


def _gatherer(name: str, compressed: bool) -> Callable[[Stacks, int, int, int], int]:
    def gather(stacks: Stacks, address: int, start: int, stop: int) -> int:
        """Put together stacks item by item, so that shared frames are read once."""
        pool, scratch, block = stacks.pool, stacks.scratch, bytes_at(address, stacks.nbytes)
        places, upcoming = slice_of(scratch.refs, 1, pool.stack), slice_of(scratch.refs, 1 + pool.stack, pool.stack)
        whole = pool.stack * pool.size
        for i in range(len(scratch.labels)):
            scratch.labels[i] = 0  # a chunk may have been reused since the last call
        for i in range(start, stop):
            for s in range(len(stacks.offsets)):
                prefetch(pool.rows.data, _references_at(stacks, block, s, i + 2))
                here, there = (
                    _references_at(stacks, block, s, i),
                    _references_at(stacks, block, s, min(i + 1, stop - 1)),
                )
                for k in range(pool.stack):
                    ref = _reference(pool, here + 8 * k)
                    if not _is_readable(pool, ref):
                        places[k] = start_of(pool.zeros)
                    else:
                        places[k] = _decoded(pool, scratch, ref) if compressed else start_of(pool.data) + ref
                    later = _reference(pool, there + 8 * k)
                    upcoming[k] = places[k] if compressed else start_of(pool.data) + later
                    if compressed:
                        _prefetch_record(pool, later)
                _join(pool, places, upcoming, slice_of(block, stacks.outs[s] + i * whole, whole), stacks.streaming)
        finish_streams()
        return 0

    gather.__name__ = name
    return kernel(gather)


gather_plain = _gatherer("gather_plain", False)
gather_compressed = _gatherer("gather_compressed", True)
