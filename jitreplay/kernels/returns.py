"""N-step returns over the rings."""

from jitreplay.kernels.compiler.arguments import ByteArray, Float64Array, Int64Array, Struct
from jitreplay.kernels.compiler.decorators import helper, kernel
from jitreplay.kernels.intrinsics.primitives import (
    finish_reads,
    float32s_at,
    float64s_at,
    from_bits,
    from_low_bits,
    load_word,
    prefetch,
    prefetch_once,
)
from jitreplay.kernels.ring import ENDED, TERMINATED, Cursors, env_of, slot_after, slot_of
from jitreplay.kernels.rows import Rows

_AHEAD = 8  # returns between a prefetch and its use
_INFINITY = 0x7FF << 52


class Numbers(Struct):
    """A field of `count` real numbers of any dtype, little-endian, at `offset` in each row."""

    offset: int
    count: int
    size: int  # of one number
    signed: bool
    mantissa: int  # its bits, or 0 for an integer
    scale: float  # 2 ** (1023 - the exponent's bias)


class ReturnsJob(Struct):
    """How to sum one field of rewards, and where in a block the results go."""

    rows: Rows
    cursors: Cursors
    n: int
    gamma: float
    rewards: Numbers
    discounts: Numbers  # a stored discount, if `count` isn't 0
    sums_at: int
    wide_sums: bool  # float64, not float32
    discounts_at: int
    wide_discounts: bool


@helper
def _number(rows: Rows, field: Numbers, slot: int, index: int) -> float:
    bits, top = load_word(rows.data, slot * rows.width + field.offset + index * field.size), 8 * field.size - 1
    if field.mantissa == 23:
        return from_low_bits(bits)
    sign, rest = (bits >> top) & 1, bits & ~(-1 << top)
    if field.mantissa == 0:
        return float(rest + (-sign << top)) if field.signed else rest - float(-sign << top)
    wide = rest << (52 - field.mantissa)  # the same bits in a float64, whose exponent has a larger bias
    is_finite = rest >> field.mantissa != (1 << (top - field.mantissa)) - 1
    return (from_bits(wide) * field.scale if is_finite else from_bits(wide | _INFINITY)) * (1 - 2 * sign)


@helper
def _store(address: int, wide: bool, count: int, index: int, value: float) -> None:
    if wide:
        float64s_at(address, count)[index] = value
    else:
        float32s_at(address, count)[index] = value


@kernel
def sum_returns(
    job: ReturnsJob,
    block: int,
    firsts: Int64Array,
    lasts: Int64Array,
    swapped: ByteArray,
    rewards: Float64Array,
    ends: ByteArray,
) -> None:
    """Find each return, its last step, and the discount for what follows it. An id of -1 gives 0, -1 and 0.

    Where `swapped` is set, n of `rewards` replace the stored ones, and n of `ends`, unless that is empty, `terminated`.
    """
    ring, rows, field, count = job.cursors.ring, job.rows, job.rewards, len(firsts)
    finish_reads()  # as in `gather`
    for i in range(-_AHEAD, count):
        if i + _AHEAD < count:
            slot = slot_of(ring, firsts[i + _AHEAD])
            prefetch(ring.marks, slot)
            for k in range(min(job.n, _AHEAD)):
                prefetch_once(rows.data, (slot + k * ring.envs) * rows.width + field.offset)
        for item in range(field.count if i >= 0 else 0):
            step, total, weight = firsts[i], 0.0, 0.0
            if step >= 0:
                slot, newest, weight = slot_of(ring, step), job.cursors.ends[env_of(ring, step)] - ring.envs, 1.0
                is_swapped = len(swapped) > 0 and swapped[i] != 0
                for link in range(i * job.n, (i + 1) * job.n):
                    mark = ring.marks[slot]
                    if is_swapped:
                        total += weight * rewards[link * field.count + item]
                    else:
                        total += weight * _number(rows, field, slot, item)
                    weight *= job.gamma * _number(rows, job.discounts, slot, 0) if job.discounts.count else job.gamma
                    if ends[link] if is_swapped and len(ends) > 0 else mark & TERMINATED:
                        weight = 0.0
                        break
                    if mark & ENDED or step >= newest or link == (i + 1) * job.n - 1:
                        break
                    step, slot = step + ring.envs, slot_after(ring, slot)
            lasts[i] = step
            _store(block + job.sums_at, job.wide_sums, count * field.count, i * field.count + item, total)
            _store(block + job.discounts_at, job.wide_discounts, count, i, weight)
