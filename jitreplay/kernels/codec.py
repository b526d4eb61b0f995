"""A lossless byte codec in the manner of LZ4, with one more kind of match: the same bytes of a key frame.

Most of a frame equals the key frame, so the decoder starts from a copy of that and only patches it. The stream is a
run of operations, each of which is:

    a count of literals (times 2, plus 1 if a back-reference follows), as a varint
    the literals
    a length, as a varint
    for a back-reference, a distance as two bytes: the next `length` bytes repeat those that far back
    otherwise nothing: the next `length` bytes are the key frame's

Short runs are moved at a fixed width, which spares a branch, so every array needs `SLACK` bytes after its end.
"""

from jitreplay.kernels.compiler.arguments import ByteArray, Int32Array
from jitreplay.kernels.compiler.decorators import helper, kernel
from jitreplay.kernels.intrinsics.copies import copy_bytes
from jitreplay.kernels.intrinsics.primitives import load_word, shift_right, trailing_zeros, wrapping_product

SLACK = 64
HASH_BITS = 12
_HASH = 0x9E3779B185EBCA87 - 2**64
_MOVE = 16
_SHORTEST_KEY_MATCH = 3
_SHORTEST_REPEAT = 6
_FARTHEST = 2**16 - 1


@helper
def _common(a: ByteArray, i: int, b: ByteArray, j: int, most: int) -> int:
    """How many bytes agree, up to `most`."""
    count = 0
    while count < most:
        different = load_word(a, i + count) ^ load_word(b, j + count)
        if different:
            return min(count + (trailing_zeros(different) >> 3), most)
        count += 8
    return most


@helper
def _put_varint(out: ByteArray, at: int, value: int) -> int:
    while value >= 128:
        out[at] = value & 127 | 128
        at, value = at + 1, value >> 7
    out[at] = value
    return at + 1


@kernel
def encode(frame: ByteArray, key: ByteArray, size: int, out: ByteArray, table: Int32Array) -> int:
    """Encode `size` bytes against a key frame, and return the length, or `size` if that would be no shorter.

    `table` is scratch of `2 ** HASH_BITS` entries.
    """
    for i in range(len(table)):
        table[i] = 0
    at = start = used = misses = 0
    while start < size:
        same = repeated = distance = 0
        while at < size:
            same = _common(frame, at, key, at, size - at)
            repeated = 0
            if same < 32 and at + _SHORTEST_REPEAT <= size:
                entry = shift_right(wrapping_product(load_word(frame, at) << 24, _HASH), 64 - HASH_BITS)
                distance, table[entry] = at - table[entry], at
                if 0 < distance <= _FARTHEST:
                    repeated = _common(frame, at, frame, at - distance, size - at)
            if repeated < max(_SHORTEST_REPEAT, same + 4):
                repeated = 0
            if repeated or same >= _SHORTEST_KEY_MATCH:
                break
            misses += 1
            at += 1 + (misses >> 6)  # hurry through noise
        if at >= size:
            at, same, repeated = size, 0, 0
        if used + at - start >= size:
            return size
        used = _put_varint(out, used, 2 * (at - start) + (repeated > 0))
        copy_bytes(out, used, frame, start, at - start)
        used = _put_varint(out, used + at - start, repeated or same)
        if repeated:
            out[used], out[used + 1] = distance & 255, distance >> 8
            used += 2
        at += repeated or same
        start, misses = at, 0
    return min(used, size)


@helper
def _varint(data: ByteArray, at: int) -> int:
    """A varint of up to five bytes, times 8, plus its length."""
    value, word = 0, load_word(data, at)
    for i in range(5):
        value |= (word & 127) << (7 * i)
        if not word & 128:
            return value * 8 + i + 1
        word >>= 8
    return value * 8 + 5


@kernel
def decode(data: ByteArray, length: int, key: ByteArray, size: int, out: ByteArray) -> bool:
    """Decode `length` bytes into a frame of `size`. Any input is safe: False means that it was no such stream."""
    copy_bytes(out, 0, key, 0, size)
    read = at = 0
    while read < length:
        head = _varint(data, read)
        read, literals = read + (head & 7), head >> 4
        if literals > min(length - read, size - at):
            return False
        if literals <= _MOVE:
            copy_bytes(out, at, data, read, _MOVE)
        else:
            copy_bytes(out, at, data, read, literals)
        tail = _varint(data, read + literals)
        read, at, count = read + literals + (tail & 7), at + literals, tail >> 3
        if count > size - at:
            return False
        if head & 8:
            distance = load_word(data, read) & _FARTHEST
            if not 0 < distance <= at:
                return False
            read, start, end = read + 2, at - distance, at + count
            if count <= SLACK <= distance:
                copy_bytes(out, at, out, start, SLACK)
                at = end
            while at < end:  # a pattern that overlaps its repeats doubles with each copy
                copy_bytes(out, at, out, start, min(at - start, end - at))
                at += min(at - start, end - at)
        else:
            copy_bytes(out, at, key, at, SLACK)  # put back what the last move overran
            at += count
    return at == size and read == length
