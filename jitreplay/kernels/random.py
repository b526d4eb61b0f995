"""SplitMix64 random numbers. The whole state is one word in an array, so it saves and shares like any other."""

from jitreplay.kernels.compiler.arguments import Int64Array
from jitreplay.kernels.compiler.decorators import helper
from jitreplay.kernels.intrinsics.primitives import shift_right, wrapping_product

STRIDE = 0x9E3779B97F4A7C15 - 2**64
_FIRST_MIXER = 0xBF58476D1CE4E5B9 - 2**64
_SECOND_MIXER = 0x94D049BB133111EB - 2**64
_UNIT = 2.0**-53


@helper
def scramble(bits: int) -> int:
    """A one-to-one mapping of words, under which each bit depends on all."""
    bits = wrapping_product(bits ^ shift_right(bits, 30), _FIRST_MIXER)
    bits = wrapping_product(bits ^ shift_right(bits, 27), _SECOND_MIXER)
    return bits ^ shift_right(bits, 31)


@helper
def fraction_after(state: int, strides: int) -> float:
    """What `fraction` gives at its call of this number, from 1. A loop over it vectorises."""
    return shift_right(scramble(state + wrapping_product(strides, STRIDE)), 11) * _UNIT


@helper
def skip(rng: Int64Array, count: int) -> int:
    """Move on as `count` calls of `fraction` would. Returns the state before them."""
    state = rng[0]
    rng[0] += wrapping_product(count, STRIDE)
    return state


@helper
def fraction(rng: Int64Array) -> float:
    """A number in [0, 1), with 53 random bits."""
    rng[0] += STRIDE
    return shift_right(scramble(rng[0]), 11) * _UNIT


@helper
def below(rng: Int64Array, bound: int) -> int:
    """An integer in [0, bound). The product never rounds up to `bound`."""
    return int(fraction(rng) * bound)


@helper
def shuffle(rng: Int64Array, values: Int64Array) -> None:
    for i in range(1, len(values)):
        j = below(rng, i + 1)
        values[i], values[j] = values[j], values[i]
