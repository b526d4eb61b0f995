"""Values that vary in length. Each ring appends a field's values, step by step, to a log of its own.

A log is a circle of linked segments. From its tail to its head they hold records, and the rest are spare. So the oldest
steps free their room by moving the tail, and the circle grows and shrinks just after the head. In a bag, where steps
leave in any order, each record says whose it is, and those that are still held move from the tail to the head.

A position is `segment * SEGMENT + offset`. Segments count from 1, and lie in regions that double in size.
"""

from jitreplay.kernels.compiler.arguments import ByteArray, Int64Array, Struct
from jitreplay.kernels.compiler.decorators import helper, kernel
from jitreplay.kernels.intrinsics.copies import move_bytes
from jitreplay.kernels.intrinsics.primitives import (
    LOCAL,
    bits_of,
    finish_writes,
    int64s_at,
    load_word,
    local_ints,
    slice_of,
    start_of,
    store_release,
    word_at,
)
from jitreplay.kernels.ring import Cursors, env_of, is_bag, is_in_bag, oldest_before, read_cursors, slot_of
from jitreplay.kernels.rows import Rows

SEGMENT_BITS = 12
SEGMENT = 1 << SEGMENT_BITS  # bytes
FIRST_REGION = 16  # segments of each ring. Each later region has as many as all before it.
REGIONS = 29

# A segment's notes, which lie after its region's segments: the next segment, the ring's end once the last step that
# wrote to it was added, or 0 if it has no memory, and the count of edits when it was last assigned to.
LINK, WRITTEN, ASSIGNED, NOTE_WORDS = range(4)
TAIL, HEAD, BOUND_WORDS = range(3)
# A ring's counts: its spare segments, those from the tail to the head, and one more than the highest that it has had.
# For a bag, the bytes of the records that slots refer to, and those that it may still move.
SPARE, LOGGED, REACHED, LIVE, ALLOWANCE, COUNT_WORDS = range(6)

READ, WRITE, ASSIGN, SKIP = range(4)

POSITION = 2**48 - 1  # the bits of a reference. The others count its moves, so that a reader notices one.
_MOVES_PER_BYTE = 16  # that a bag may make for each byte that comes or goes


class Log(Struct):
    rows: Rows
    cursors: Cursors  # its own
    offset: int  # of the lengths, in a row
    count: int  # of values in a step
    entry: int  # the bytes of one entry of a value
    max_length: int
    source: int  # which of an append's sources has the entries. The next has each item's first, and one more.
    refs: Int64Array  # per slot: where its record starts
    bounds: Int64Array  # per env
    counts: Int64Array
    regions: Int64Array  # their addresses in this process
    mapped: Int64Array  # one word: the segments of each ring that lie in those


@helper
def bounds_of(log: Log, env: int) -> Int64Array:
    return slice_of(log.bounds, env * BOUND_WORDS, BOUND_WORDS)


@helper
def counts_of(log: Log, env: int) -> Int64Array:
    return slice_of(log.counts, env * COUNT_WORDS, COUNT_WORDS)


@helper
def _region_of(segment: int) -> int:
    return 0 if segment < FIRST_REGION else (bits_of(float(segment // FIRST_REGION)) >> 52) - 1022


@helper
def _index_in(region: int, env: int, segment: int) -> int:
    size = FIRST_REGION << max(region - 1, 0)
    return env * size + (segment & (size - 1))


@helper
def address_of_position(log: Log, env: int, position: int) -> int:
    region = _region_of(position >> SEGMENT_BITS)
    return log.regions[region] + _index_in(region, env, position >> SEGMENT_BITS) * SEGMENT + (position & (SEGMENT - 1))


@helper
def _notes_of(log: Log, env: int, segment: int) -> Int64Array:
    region = _region_of(segment)
    notes = log.regions[region] + log.rows.ring.envs * (FIRST_REGION << max(region - 1, 0)) * SEGMENT
    return int64s_at(notes + 8 * NOTE_WORDS * _index_in(region, env, segment), NOTE_WORDS)


@helper
def is_reachable(log: Log, segment: int) -> bool:
    return (segment > 0) & (segment < log.mapped[0])


@helper
def header_of(log: Log) -> int:
    """The bytes before a record's entries: in a bag, a word with its slot and its size."""
    return 8 if is_bag(log.rows.ring) else 0


@helper
def _record_size(log: Log, entries: int) -> int:
    return (header_of(log) + entries * log.entry + 7) & ~7


@kernel
def walk(log: Log, env: int, position: int, address: int, nbytes: int, mode: int) -> int:
    """Copy bytes between a log and an address. Returns the position after them, or -1 if a link leads nowhere."""
    ring, segment, offset = log.rows.ring, position >> SEGMENT_BITS, position & (SEGMENT - 1)
    while is_reachable(log, segment):
        count, place = min(nbytes, SEGMENT - offset), address_of_position(log, env, segment * SEGMENT + offset)
        if mode == READ:
            move_bytes(address, place, count)
        elif mode != SKIP:
            move_bytes(place, address, count)
            if mode == WRITE:
                _notes_of(log, env, segment)[WRITTEN] = ring.ends[env] + ring.envs
            else:
                _notes_of(log, env, segment)[ASSIGNED] = ring.version[1]
        if offset + count < SEGMENT:
            return segment * SEGMENT + offset + count
        segment, offset, address, nbytes = _notes_of(log, env, segment)[LINK], 0, address + count, nbytes - count
    return -1


@helper
def _crossings(position: int, nbytes: int) -> int:
    return ((position & (SEGMENT - 1)) + nbytes) >> SEGMENT_BITS


@helper
def _move_head(log: Log, env: int, position: int, size: int) -> None:
    """To the end of a record of this size, which has been written there."""
    counts, crossings = counts_of(log, env), _crossings(bounds_of(log, env)[HEAD], size)
    counts[SPARE] -= crossings
    counts[LOGGED] += crossings
    store_release(bounds_of(log, env), HEAD, position)


@helper
def _header_at(log: Log, position: int) -> int:
    return word_at(address_of_position(log, 0, position), 0)


@kernel
def store_values(log: Log, sources: Int64Array, item: int, slot: int) -> int:
    """Append one item's record, for a spare slot. `count_missing` has said that there is room."""
    env, words, firsts = env_of(log.rows.ring, slot), local_ints(), sources[log.source + 1]
    entries, start = word_at(firsts, item + 1) - word_at(firsts, item), bounds_of(log, env)[HEAD]
    size, nbytes = _record_size(log, entries), entries * log.entry
    words[0], words[1] = slot << 32 | size, 0
    position = walk(log, env, start, start_of(words), header_of(log), WRITE)
    position = walk(log, env, position, sources[log.source] + word_at(firsts, item) * log.entry, nbytes, WRITE)
    _move_head(log, env, walk(log, env, position, start_of(words) + 8, size - header_of(log) - nbytes, WRITE), size)
    if is_bag(log.rows.ring):
        replaced = _header_at(log, log.refs[slot] & POSITION) & 0xFFFFFFFF if log.refs[slot] else 0
        counts_of(log, 0)[LIVE] += size - replaced
        counts_of(log, 0)[ALLOWANCE] += _MOVES_PER_BYTE * (size + replaced)
    log.refs[slot] = start
    return 0


@kernel
def count_missing(log: Log, sources: Int64Array, steps: int, envs: Int64Array, missing: Int64Array) -> bool:
    """Whether a ring of an append lacks segments. If so, `missing` has their number for each of those rings."""
    firsts, is_short = sources[log.source + 1], False
    for lane in range(len(envs)):
        if envs[lane] >= 0:
            missing[envs[lane]] = 0
    for item in range(steps * len(envs)):
        if envs[item % len(envs)] >= 0:
            missing[envs[item % len(envs)]] += _record_size(log, word_at(firsts, item + 1) - word_at(firsts, item))
    for lane in range(1 if is_bag(log.rows.ring) and len(envs) > 0 else len(envs)):
        env = envs[lane]
        if env >= 0:
            counts = counts_of(log, env)
            missing[env] = _crossings(bounds_of(log, env)[HEAD], missing[env]) - counts[SPARE] + (counts[LOGGED] == 0)
            is_short |= missing[env] > 0
    return is_short


@kernel
def add_segments(log: Log, env: int, segments: Int64Array) -> None:
    bounds, counts = bounds_of(log, env), counts_of(log, env)
    for i in range(len(segments)):
        counts[REACHED] = max(counts[REACHED], segments[i] + 1)
    first = int(counts[LOGGED] == 0)
    if first:
        _notes_of(log, env, segments[0])[LINK], counts[LOGGED] = segments[0], 1
        bounds[TAIL] = bounds[HEAD] = segments[0] * SEGMENT
    head = _notes_of(log, env, bounds[HEAD] >> SEGMENT_BITS)
    for i in range(len(segments) - 1, first - 1, -1):
        _notes_of(log, env, segments[i])[LINK], head[LINK] = head[LINK], segments[i]
        counts[SPARE] += 1


@kernel
def list_spare(log: Log, env: int, segments: Int64Array) -> None:
    """The first spare segments."""
    segment = bounds_of(log, env)[HEAD] >> SEGMENT_BITS
    for i in range(len(segments)):
        segment = segments[i] = _notes_of(log, env, segment)[LINK]


@kernel
def remove_segments(log: Log, env: int, segments: Int64Array) -> None:
    """They are what `list_spare` gave."""
    head = _notes_of(log, env, bounds_of(log, env)[HEAD] >> SEGMENT_BITS)
    for i in range(len(segments)):
        notes = _notes_of(log, env, segments[i])
        head[LINK], notes[WRITTEN] = notes[LINK], 0
    counts_of(log, env)[SPARE] -= len(segments)


@kernel
def _move_tail(log: Log, env: int, position: int) -> None:
    counts, segment = counts_of(log, env), bounds_of(log, env)[TAIL] >> SEGMENT_BITS
    while segment != position >> SEGMENT_BITS:
        segment = _notes_of(log, env, segment)[LINK]
        counts[SPARE] += 1
        counts[LOGGED] -= 1
    store_release(bounds_of(log, env), TAIL, position)


@helper
def _copy_to_head(log: Log, position: int, size: int) -> None:
    words, end = local_ints(), bounds_of(log, 0)[HEAD]
    for done in range(0, size, 8 * LOCAL):
        position = walk(log, 0, position, start_of(words), min(8 * LOCAL, size - done), READ)
        end = walk(log, 0, end, start_of(words), min(8 * LOCAL, size - done), WRITE)
    _move_head(log, 0, end, size)


@helper
def _tidy_bag(log: Log) -> int:
    bounds, counts = bounds_of(log, 0), counts_of(log, 0)
    read_cursors(log.cursors)
    while bounds[TAIL] != bounds[HEAD]:
        tail, head = bounds[TAIL], bounds[HEAD]
        slot, size = _header_at(log, tail) >> 32, _header_at(log, tail) & 0xFFFFFFFF
        if log.refs[slot] & POSITION == tail and not is_in_bag(log.cursors, slot):
            log.refs[slot] = 0
            counts[LIVE] -= size
        elif log.refs[slot] & POSITION == tail:
            if (counts[LOGGED] - 2) * SEGMENT <= counts[LIVE] + counts[LIVE] // 8:
                counts[ALLOWANCE] = 0
            if counts[ALLOWANCE] < size:
                return 0
            if _crossings(head, size) > counts[SPARE]:
                return _crossings(head, size) - counts[SPARE]
            _copy_to_head(log, tail, size)
            store_release(log.refs, slot, (((log.refs[slot] >> 48) + 1) & 0x7FFF) << 48 | head)
            finish_writes()
            counts[ALLOWANCE] -= size
        _move_tail(log, 0, walk(log, 0, tail, 0, size, SKIP))
    return 0


@kernel
def tidy(log: Log, envs: Int64Array) -> int:
    """Free the room of the steps that have left these rings. Returns the segments that a bag lacks to go on."""
    ring = log.rows.ring
    if is_bag(ring):
        return _tidy_bag(log) if len(envs) > 0 else 0  # an add to no env hasn't claimed it
    for lane in range(len(envs)):
        env = envs[lane]
        if env >= 0:
            oldest = oldest_before(ring, env, ring.ends[env])
            _move_tail(
                log, env, log.refs[slot_of(ring, oldest)] if oldest < ring.ends[env] else bounds_of(log, env)[HEAD]
            )
    return 0


@kernel
def find_excess(log: Log, envs: Int64Array, first: int, least: int, share: int) -> int:
    """The first lane from `first` on whose ring has twice the spare segments that it may keep, or else -1."""
    for lane in range(first, len(envs)):
        if envs[lane] >= 0:
            counts = counts_of(log, envs[lane])
            if counts[SPARE] > 2 * (least + counts[LOGGED] // share):
                return lane
    return -1


@helper
def _size_in_row(log: Log, slot: int) -> int:
    """That of a slot's record, or -1 if its lengths are impossible."""
    entries = 0
    for i in range(log.count):
        length = load_word(log.rows.data, slot * log.rows.width + log.offset + 8 * i)
        if (length < 0) | (length > log.max_length):
            return -1
        entries += length
    return _record_size(log, entries)


@kernel
def _mark_record(log: Log, env: int, position: int, size: int, is_taken: ByteArray) -> int:
    """Mark the segments that a record runs on into. Returns its end, or -1 if one is out of reach or met twice."""
    segment = position >> SEGMENT_BITS
    for _ in range(_crossings(position, size)):
        segment = _notes_of(log, env, segment)[LINK]
        if not is_reachable(log, segment) or is_taken[segment]:
            return -1
        is_taken[segment] = 1
        counts_of(log, env)[LOGGED] += 1
        counts_of(log, env)[REACHED] = max(counts_of(log, env)[REACHED], segment + 1)
    return segment * SEGMENT + ((position + size) & (SEGMENT - 1))


@helper
def _retrace_ring(log: Log, env: int, position: int, is_taken: ByteArray) -> int:
    cursors, ring = log.cursors, log.rows.ring
    for step in range(cursors.oldest[env], cursors.ends[env], ring.envs):
        size = _size_in_row(log, slot_of(ring, step))
        if (position < 0) | (size < 0) | (log.refs[slot_of(ring, step)] != position):
            return -1
        position = _mark_record(log, env, position, size, is_taken)
    return position


@helper
def _retrace_bag(log: Log, position: int, is_taken: ByteArray) -> int:
    found = 0
    while (position >= 0) & (position != bounds_of(log, 0)[HEAD]):
        slot, size = _header_at(log, position) >> 32, _header_at(log, position) & 0xFFFFFFFF
        if (slot < 0) | (slot >= log.rows.ring.slots) | (size < 8) | (size & 7 != 0):
            return -1
        if log.refs[slot] & POSITION == position:
            if size != _size_in_row(log, slot):
                return -1
            counts_of(log, 0)[LIVE] += size
            found += 1
        position = _mark_record(log, 0, position, size, is_taken)
    return position if found == log.cursors.before[1] else -1


@helper
def _drop_stale_references(log: Log) -> int:
    """Those of a bag's slots that hold no step. Returns how many are left."""
    kept = 0
    for slot in range(log.rows.ring.slots):
        if log.refs[slot] != 0:
            if is_in_bag(log.cursors, slot):
                kept += 1
            else:
                log.refs[slot] = 0
    return kept


@kernel
def retrace(log: Log, env: int, is_taken: ByteArray) -> bool:
    """Find a ring's log from its held steps, whoever wrote them, and mark its segments. False if it is damaged.

    `log.cursors` are up to date, and `is_taken` has a zero for each segment that is mapped.
    """
    cursors, ring, bounds, counts = log.cursors, log.rows.ring, bounds_of(log, env), counts_of(log, env)
    counts[SPARE] = counts[LOGGED] = counts[LIVE] = counts[ALLOWANCE] = 0
    if is_bag(ring) and _drop_stale_references(log) != cursors.before[1]:
        return False
    if cursors.before[env + 1] == cursors.before[env]:
        bounds[TAIL] = bounds[HEAD] = 0
        return True
    tail = bounds[TAIL] if is_bag(ring) else log.refs[slot_of(ring, cursors.oldest[env])]
    if not is_reachable(log, tail >> SEGMENT_BITS) or tail & 7 != 0:
        return False
    is_taken[tail >> SEGMENT_BITS] = counts[LOGGED] = 1
    counts[REACHED] = max(counts[REACHED], (tail >> SEGMENT_BITS) + 1)
    head = _retrace_bag(log, tail, is_taken) if is_bag(ring) else _retrace_ring(log, env, tail, is_taken)
    if head < 0:
        return False
    bounds[TAIL], bounds[HEAD] = tail, head
    _notes_of(log, env, head >> SEGMENT_BITS)[LINK] = tail >> SEGMENT_BITS
    return True
