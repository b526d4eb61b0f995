"""Digests that tell which blocks of an array have changed. They are never stored."""

from jitreplay.kernels.compiler.arguments import ByteArray, Int64Array
from jitreplay.kernels.compiler.decorators import nogil_kernel
from jitreplay.kernels.intrinsics.primitives import load_word, select, wrapping_product
from jitreplay.kernels.random import STRIDE, scramble


@nogil_kernel
def digest_blocks(data: ByteArray, block: int, out: Int64Array) -> None:
    """Give each `block` bytes, a multiple of 8, a 64-bit digest, which is 0 if they are all zero."""
    words = len(data) - len(data) % 8
    for i in range(len(out)):
        total = 0
        for at in range(i * block, min((i + 1) * block, words), 8):
            word = load_word(data, at)
            total ^= select(scramble(word ^ wrapping_product(at, STRIDE)), word != 0, 0)
        for at in range(max(i * block, words), min((i + 1) * block, len(data))):
            total ^= select(scramble(data[at] ^ wrapping_product(at, STRIDE)), data[at] != 0, 0)
        out[i] = total
