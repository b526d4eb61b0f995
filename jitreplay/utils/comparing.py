"""Whether two columns hold the same steps, as `obs` and the `next_obs` before it should."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitreplay.utils.arrays import Mask


def differ(a: NDArray[Any], b: NDArray[Any]) -> Mask:
    """Which steps differ. NaN is the same as NaN, and floats are compared at the lower of their precisions."""
    if a.dtype.names != b.dtype.names:
        raise TypeError(f"obs and next_obs must be of one kind, not {b.dtype} and {a.dtype}")
    if a.dtype.names:
        return np.logical_or.reduce([differ(a[name], b[name]) for name in a.dtype.names])
    if a.dtype != b.dtype and a.dtype.kind == b.dtype.kind and a.dtype.kind in "fc":
        narrow = min(a.dtype, b.dtype, key=lambda dtype: dtype.itemsize)
        with np.errstate(all="ignore"):
            a, b = a.astype(narrow, copy=False), b.astype(narrow, copy=False)
    unequal = a != b
    if a.dtype.kind in "fcmM" and unequal.any():
        unequal &= (a == a) | (b == b)
    return any_in_step(unequal)


def any_in_step(mask: Mask) -> Mask:
    return np.asarray(mask.any(axis=tuple(range(1, mask.ndim))))
