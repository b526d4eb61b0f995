"""Values of any length, laid end to end: read from a log, written back, selected, padded and packed."""

from jitreplay.kernels.compiler.arguments import ByteArray, Int64Array
from jitreplay.kernels.compiler.decorators import helper, kernel, nogil_kernel
from jitreplay.kernels.intrinsics.copies import move_bytes, zero_bytes
from jitreplay.kernels.intrinsics.primitives import (
    LOCAL,
    bytes_at,
    finish_reads,
    load_acquire,
    local_ints,
    prefetch,
    prefetch_row,
    slice_of,
    start_of,
)
from jitreplay.kernels.logs import (
    ASSIGN,
    POSITION,
    READ,
    SEGMENT,
    SEGMENT_BITS,
    SKIP,
    Log,
    address_of_position,
    header_of,
    is_reachable,
    walk,
)
from jitreplay.kernels.ring import Cursors, env_of, is_bag, may_be_torn, slot_of

_AHEAD = 16  # steps between a prefetch and its use
_PREFETCHED = 256  # bytes of a record
_ATTEMPTS = 64


@kernel
def count_entries(log: Log, ids: Int64Array, lengths: Int64Array) -> int:
    """The sum of gathered lengths. Those that a writer has torn into impossible ones become 0."""
    total = 0
    for i in range(len(ids)):
        prefetch(log.refs, slot_of(log.rows.ring, ids[i]))
    for i in range(len(lengths)):
        if (lengths[i] < 0) | (lengths[i] > log.max_length):
            lengths[i] = 0
        total += lengths[i]
    return total


@helper
def _step_bytes(log: Log, lengths: Int64Array, row: int) -> int:
    entries = 0
    for i in range(row * log.count, (row + 1) * log.count):
        entries += lengths[i]
    return entries * log.entry


@helper
def _copy_record(log: Log, slot: int, address: int, nbytes: int, mode: int) -> bool:
    env, header = env_of(log.rows.ring, slot), header_of(log)
    for _ in range(_ATTEMPTS):  # a bag may move it meanwhile
        ref = load_acquire(log.refs, slot)
        position = walk(log, env, ref & POSITION, 0, header, SKIP) if header else ref & POSITION
        is_whole = walk(log, env, position, address, nbytes, mode) >= 0
        finish_reads()
        if load_acquire(log.refs, slot) == ref:
            return is_whole
    return False


@helper
def _locate(log: Log, step: int, nbytes: int) -> int:
    """Start to fetch a record. Returns its address if it lies in one piece and can't move, and otherwise 0."""
    slot = slot_of(log.rows.ring, step)
    position = log.refs[slot] & POSITION
    if not is_reachable(log, position >> SEGMENT_BITS):
        return 0
    address, room = address_of_position(log, env_of(log.rows.ring, slot), position), SEGMENT - position % SEGMENT
    for at in range(0, _PREFETCHED, 64):
        prefetch_row(bytes_at(address, 0), min(at, min(nbytes, room - 1)))
    return address if (nbytes <= room) & (header_of(log) == 0) else 0


@helper
def _has_left(log: Log, cursors: Cursors, step: int) -> bool:
    """A bag frees a step's record as soon as the step leaves, which is an add before its row is replaced."""
    ring = log.rows.ring
    is_freed = is_bag(ring) and load_acquire(log.refs, slot_of(ring, step)) == 0
    return (is_freed and load_acquire(ring.version, 0) != cursors.version[0]) or may_be_torn(cursors, step)


@nogil_kernel
def read_values(log: Log, cursors: Cursors, ids: Int64Array, lengths: Int64Array, out: ByteArray) -> int:
    """`out` has room for these lengths.

    Returns how many steps had no record, having left since `cursors` were read, or -1 if a held one was out of reach.
    """
    addresses, done, lost = local_ints(), 0, 0
    for i in range(-_AHEAD, len(ids)):
        if i + _AHEAD < len(ids):
            ahead = i + _AHEAD
            addresses[ahead & (LOCAL - 1)] = _locate(log, max(ids[ahead], 0), _step_bytes(log, lengths, ahead))
        nbytes = _step_bytes(log, lengths, i) if i >= 0 else 0
        if nbytes > 0:
            target = start_of(slice_of(out, done, nbytes))
            if addresses[i & (LOCAL - 1)]:
                move_bytes(target, addresses[i & (LOCAL - 1)], nbytes)
            elif not _copy_record(log, slot_of(log.rows.ring, max(ids[i], 0)), target, nbytes, READ):
                if not _has_left(log, cursors, max(ids[i], 0)):
                    return -1
                lost += 1
            done += nbytes
    return lost


@kernel
def assign_values(log: Log, slots: Int64Array, lengths: Int64Array, values: ByteArray) -> None:
    """Overwrite the records of held steps that have these lengths."""
    done = 0
    for i in range(len(slots)):
        nbytes = _step_bytes(log, lengths, i)
        _copy_record(log, slots[i], start_of(slice_of(values, done, nbytes)), nbytes, ASSIGN)
        done += nbytes


@kernel
def longest_of(lengths: Int64Array, total: int) -> int:
    """-1 unless none is negative, and they add up to `total`."""
    longest = 0
    for i in range(len(lengths)):
        if (lengths[i] < 0) | (lengths[i] > total):
            return -1
        longest, total = max(longest, lengths[i]), total - lengths[i]
    return longest if total == 0 else -1


@nogil_kernel
def copy_runs(source: ByteArray, starts: Int64Array, lengths: Int64Array, entry: int, out: ByteArray) -> None:
    done = 0
    for i in range(len(starts)):
        nbytes = lengths[i] * entry
        move_bytes(start_of(slice_of(out, done, nbytes)), start_of(slice_of(source, starts[i] * entry, nbytes)), nbytes)
        done += nbytes


@helper
def _fill(out: ByteArray, filler: ByteArray) -> None:
    if len(filler) == 0:
        zero_bytes(start_of(out), len(out))
    else:
        for done in range(0, len(out), len(filler)):
            move_bytes(start_of(out) + done, start_of(filler), min(len(filler), len(out) - done))


@nogil_kernel
def pad_rows(
    source: ByteArray, lengths: Int64Array, entry: int, width: int, on_left: bool, filler: ByteArray, out: ByteArray
) -> None:
    """Rows of `width` entries, which no length passes. `filler` repeats one number, or is empty for 0."""
    done = 0
    for i in range(len(lengths)):
        row, nbytes = slice_of(out, i * width * entry, width * entry), lengths[i] * entry
        value = slice_of(row, len(row) - nbytes if on_left else 0, nbytes)
        move_bytes(start_of(value), start_of(slice_of(source, done, nbytes)), nbytes)
        _fill(slice_of(row, 0 if on_left else nbytes, len(row) - nbytes), filler)
        done += nbytes


@kernel
def first_fit(lengths: Int64Array, rooms: Int64Array, bins: Int64Array) -> None:
    """Put each length into the first bin that has room, as one does.

    `rooms` is a binary tree in heap order, from 1, of the most room in any bin beneath each node.
    """
    leaves = len(rooms) // 2
    for i in range(len(lengths)):
        node = 1
        while node < leaves:
            node = 2 * node + (rooms[2 * node] < lengths[i])
        bins[i] = node - leaves
        rooms[node] -= lengths[i]
        while node > 1:
            node >>= 1
            rooms[node] = max(rooms[2 * node], rooms[2 * node + 1])
