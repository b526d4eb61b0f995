"""Limits on how often, and until when, a step is drawn."""

import math
import numbers
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from jitreplay.kernels.columns import HIGHEST, LOWEST
from jitreplay.table.columns import check_field_name
from jitreplay.utils.arrays import to_array
from jitreplay.utils.checks import check_float, check_int, set_frozen

Version = int | float


@dataclass(frozen=True)
class Expire:
    """Limits how often, or until when, a step is drawn: pass it as a buffer's `expire=`.

    An expired step stays stored until it is overwritten, and is never drawn again. Nothing revives it.

    Args:
        uses: A step is drawn at most this many times, within one batch too, so a batch is no longer stratified. If the
            uses can't fill a sample, it raises and none is spent. A use counts for the drawn id, not for its window.
        field: A field of one number a step, never NaN, such as the version of the policy that made the step. After
            `advance(version)`, a step whose number is below `version - lag` expires, also if it arrives later, or is
            assigned such a number. The bound is rounded as the field's values are, so declare float64 for times.
        lag: How far a step's number may lie below the version. It needs `field`.
    """

    uses: int | None = None
    field: str | None = None
    lag: int | float = 0

    def __post_init__(self) -> None:
        set_frozen(self, lag=check_version("lag", self.lag, 0))
        if self.uses is not None:
            set_frozen(self, uses=check_int("uses", self.uses))
        if self.field is not None:
            check_field_name("field", self.field)
        elif self.uses is None or self.lag:
            raise ValueError(
                "Expire needs uses= or field=, and lag= needs field=, as in Expire(uses=2, field='version', lag=4)"
            )


def step_bytes_of(expire: Expire | None) -> int:
    """The most memory that it takes per step, for the check that a buffer fits."""
    return 0 if expire is None else 3 + 8 * (expire.uses is not None) + 10 * (expire.field is not None)


def lowest_fresh_key(version: Version | None, lag: Version, dtype: np.dtype[Any]) -> int:
    """The bound, as `key_at` would give it for a field of this dtype. A float is rounded as the field's are."""
    if version is None:
        return LOWEST
    bound = Fraction(version) - Fraction(lag)
    if dtype.kind in "iu" and dtype.itemsize == 8:
        return min(max(math.ceil(bound) + (LOWEST if dtype.kind == "u" else 0), LOWEST), HIGHEST)
    with np.errstate(over="ignore"):
        value = np.float64(float(version) - lag).astype(dtype if dtype.kind == "f" else np.float64)
    size = int(np.float64(abs(value)).view(np.int64))
    return size if value >= 0 else -size


def check_version(name: str, value: Any, lowest: int = LOWEST) -> Version:
    """A finite number, which stays exact if it is an integer."""
    if getattr(value, "ndim", None) == 0:
        value = to_array(name, value)[()]
    if isinstance(value, numbers.Integral):
        return check_int(name, value, lowest, HIGHEST)
    return check_float(name, value, lowest, HIGHEST)
