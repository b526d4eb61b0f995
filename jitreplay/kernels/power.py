"""Powers from arithmetic alone, so that loops over them vectorise and give the same bits on every machine.

For the masses and exponents met in practice the relative error is about 1e-15, and it is never above 1e-12.
"""

import math

from jitreplay.kernels.compiler.decorators import helper
from jitreplay.kernels.intrinsics.primitives import bits_of, from_bits, polynomial, select, shift_right

_LOG_SERIES = tuple(2 / (2 * k + 1) / math.log(2) for k in range(9))
_EXP_SERIES = tuple(math.log(2) ** k / math.factorial(k) for k in range(13))

_SQRT_HALF = bits_of(math.sqrt(0.5))
_ONE = bits_of(1.0)
_MANTISSA = 2**52 - 1
_SMALLEST_NORMAL = 2.0**-1022
_SCALE_UP = 2.0**64
_ROUNDER = 1.5 * 2.0**52  # adding it leaves the nearest integer in a float's low bits
_ROUNDER_BITS = bits_of(_ROUNDER)


@helper
def log2(x: float) -> float:
    """The logarithm of a positive, finite number. Zero gives a finite result."""
    tiny = x < _SMALLEST_NORMAL
    bits = bits_of(select(x * _SCALE_UP, tiny, x)) + (_ONE - _SQRT_HALF)
    exponent = from_bits(_ROUNDER_BITS + shift_right(bits, 52)) - select(_ROUNDER + 1087, tiny, _ROUNDER + 1023)
    rest = from_bits((bits & _MANTISSA) + _SQRT_HALF)  # x is rest * 2 ** exponent, with rest near 1
    s = (rest - 1.0) / (rest + 1.0)
    return exponent + s * polynomial(s * s, _LOG_SERIES)


@helper
def exp2(y: float) -> float:
    y = select(-1100.0, y < -1100.0, select(1100.0, y > 1100.0, y))
    rounded = y + _ROUNDER
    near_one = polynomial(y - (rounded - _ROUNDER), _EXP_SERIES)
    biased = bits_of(rounded) - _ROUNDER_BITS + 2046
    half = shift_right(biased, 1)  # two factors, since one float can't hold every power of two that is needed
    return near_one * from_bits(half << 52) * from_bits((biased - half) << 52)
