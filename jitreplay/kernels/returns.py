"""Discounted sums: n-step returns over the rings, and generalised advantage estimates over arrays."""

from collections.abc import Callable
from typing import Any

from jitreplay.kernels.arguments import Bytes, Floats, Ints, Singles, Struct
from jitreplay.kernels.compiler import helper, kernel
from jitreplay.kernels.primitives import floats_at, from_bits, prefetch, singles_at, wrapping_product
from jitreplay.kernels.ring import ENDED, TERMINATED, Snapshot, env_of, slot_of
from jitreplay.kernels.rows import Rows

_INFINITY = 0x7FF << 52


class Numbers(Struct):
    """A field of `count` real numbers of any dtype, little-endian, at `offset` in each row."""

    offset: int
    count: int
    size: int  # of one number
    signed: bool
    mantissa: int  # its bits, or 0 for an integer
    scale: float  # 2 ** (1023 - the exponent's bias)


class Horizon(Struct):
    rows: Rows
    seen: Snapshot
    n: int
    gamma: float
    discounts: Numbers  # a stored discount, if `count` isn't 0


@helper
def _number(rows: Rows, field: Numbers, slot: int, index: int) -> float:
    at, bits, top = slot * rows.width + field.offset + index * field.size, 0, 8 * field.size - 1
    for byte in range(field.size):
        bits |= wrapping_product(rows.data[at + byte], 1 << (8 * byte))
    sign, rest = (bits >> top) & 1, bits & ~(-1 << top)
    if field.mantissa == 0:
        return float(rest + (-sign << top)) if field.signed else rest - float(-sign << top)
    wide = rest << (52 - field.mantissa)  # the same bits in a float64, whose exponent has a larger bias
    is_finite = rest >> field.mantissa != (1 << (top - field.mantissa)) - 1
    return (from_bits(wide) * field.scale if is_finite else from_bits(wide | _INFINITY)) * (1 - 2 * sign)


@helper
def _factor(horizon: Horizon, slot: int) -> float:
    if horizon.discounts.count == 0:
        return horizon.gamma
    return horizon.gamma * _number(horizon.rows, horizon.discounts, slot, 0)


@helper
def _store(address: int, wide: bool, count: int, index: int, value: float) -> None:
    if wide:
        floats_at(address, count)[index] = value
    else:
        singles_at(address, count)[index] = value


@kernel
def reach(
    horizon: Horizon, firsts: Ints, lasts: Ints, discounts_at: int, wide: bool, swapped: Bytes, ends: Bytes
) -> None:
    """Find the last step of each return, and the discount for what follows it. An id of -1 gives -1 and 0.

    `swapped` may be empty. Where it is set, `ends` has n flags for that return, which replace the stored `terminated`.
    """
    ring = horizon.seen.ring
    for i in range(len(firsts)):
        prefetch(ring.marks, slot_of(ring, firsts[i]))
    for i in range(len(firsts)):
        step, discount = firsts[i], 0.0
        if step >= 0:
            newest, discount = horizon.seen.ends[env_of(ring, step)] - ring.envs, 1.0
            for k in range(horizon.n):
                slot = slot_of(ring, step)
                mark = ring.marks[slot]
                terminated = ends[i * horizon.n + k] if len(swapped) > 0 and swapped[i] else mark & TERMINATED
                discount = 0.0 if terminated else discount * _factor(horizon, slot)
                if terminated or mark & ENDED or step >= newest or k == horizon.n - 1:
                    break
                step += ring.envs
        lasts[i] = step
        _store(discounts_at, wide, len(firsts), i, discount)


@kernel
def sum_rewards(
    horizon: Horizon, field: Numbers, firsts: Ints, lasts: Ints, out_at: int, wide: bool, swapped: Bytes, new: Floats
) -> None:
    """Sum the discounted rewards from each first step to its last. Where `swapped` is set, they come from `new`."""
    ring, rows = horizon.seen.ring, horizon.rows
    for i in range(len(firsts)):
        if i + 8 < len(firsts):
            for step in range(firsts[i + 8], lasts[i + 8] + 1, ring.envs):
                prefetch(rows.data, slot_of(ring, step) * rows.width + field.offset)
        for item in range(field.count):
            total, weight, at = 0.0, 1.0, i * horizon.n * field.count + item
            for step in range(max(firsts[i], 0), lasts[i] + 1, ring.envs):
                slot = slot_of(ring, step)
                total += weight * (new[at] if len(swapped) > 0 and swapped[i] else _number(rows, field, slot, item))
                weight *= _factor(horizon, slot)
                at += field.count
            _store(out_at, wide, len(firsts) * field.count, i * field.count + item, total)


def _advantages(name: str, reals: Any) -> Callable[..., None]:
    def advantages(
        rewards: reals,
        values: reals,
        next_values: reals,
        terminated: Bytes,
        truncated: Bytes,
        width: int,
        gamma: float,
        lam: float,
        out: reals,
    ) -> None:
        """Generalised advantage estimates over flattened (T, width) arrays."""
        for i in range(len(out) - 1, -1, -1):
            ahead = 0.0 if terminated[i] else next_values[i]
            later = 0.0 if terminated[i] or truncated[i] or i + width >= len(out) else out[i + width]
            out[i] = rewards[i] + gamma * (ahead + lam * later) - values[i]

    advantages.__name__ = name  # each signature gets cache files of its own
    return kernel(advantages)


single_advantages = _advantages("single_advantages", Singles)
double_advantages = _advantages("double_advantages", Floats)
