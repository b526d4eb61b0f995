"""Digests that tell which blocks of an array have changed. They are never stored."""

from jitreplay.kernels.arguments import Bytes, Ints
from jitreplay.kernels.compiler import nogil_kernel
from jitreplay.kernels.primitives import load_word, pick, wrapping_product
from jitreplay.kernels.random import STRIDE, scramble


@nogil_kernel
def digest_blocks(data: Bytes, block: int, out: Ints) -> None:
    """Give each `block` bytes, a multiple of 8, a 64-bit digest, which is 0 if they are all zero."""
    words = len(data) - len(data) % 8
    for i in range(len(out)):
        total = 0
        for at in range(i * block, min((i + 1) * block, words), 8):
            word = load_word(data, at)
            total ^= pick(scramble(word ^ wrapping_product(at, STRIDE)), word != 0, 0)
        for at in range(max(i * block, words), min((i + 1) * block, len(data))):
            total ^= pick(scramble(data[at] ^ wrapping_product(at, STRIDE)), data[at] != 0, 0)
        out[i] = total
