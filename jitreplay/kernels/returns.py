"""N-step returns over the rings."""

from jitreplay.kernels.compiler.arguments import Float64Array, Struct
from jitreplay.kernels.compiler.decorators import helper, kernel
from jitreplay.kernels.intrinsics.numbers import FLOAT32, load_number
from jitreplay.kernels.intrinsics.primitives import (
    bytes_at,
    finish_reads,
    float32s_at,
    float64s_at,
    int64s_at,
    prefetch,
    prefetch_row,
    slice_of,
    start_of,
)
from jitreplay.kernels.ring import ENDED, TERMINATED, Cursors, env_of, slot_after, slot_of
from jitreplay.kernels.rows import Rows

_AHEAD = 8  # returns between a prefetch and its use


class Numbers(Struct):
    """A field of `count` real numbers at `offset` in each row."""

    offset: int
    count: int
    size: int  # of one number
    code: int  # of its dtype


class ReturnsJob(Struct):
    """How to sum one field of rewards for `count` positions. Each `_at` is an offset in a block, or 0 for none."""

    rows: Rows
    cursors: Cursors
    terms: Float64Array  # n and gamma, which may change between samples
    rewards: Numbers
    discounts: Numbers  # a stored discount, if its `count` isn't 0
    count: int
    firsts_at: int
    lasts_at: int
    sums_at: int
    wide_sums: bool  # float64, not float32
    discounts_at: int
    wide_discounts: bool
    # Where `swapped` is set, n of these rewards replace the stored ones, and n of these ends, if any, `terminated`.
    swapped_at: int
    new_rewards_at: int
    new_ends_at: int


@helper
def _number(rows: Rows, field: Numbers, slot: int, index: int) -> float:
    address = start_of(slice_of(rows.data, slot * rows.width + field.offset + index * field.size, field.size))
    return load_number(address, FLOAT32) if field.code == FLOAT32 else load_number(address, field.code)


@helper
def _store(address: int, wide: bool, count: int, index: int, value: float) -> None:
    if wide:
        float64s_at(address, count)[index] = value
    else:
        float32s_at(address, count)[index] = value


@kernel
def sum_returns(job: ReturnsJob, block: int, start: int, stop: int) -> int:
    """Find each return, its last step, and the discount for what follows it. An id of -1 gives 0, -1 and 0."""
    ring, rows, field, count = job.cursors.ring, job.rows, job.rewards, job.count
    n, gamma = int(job.terms[0]), job.terms[1]
    firsts, lasts = int64s_at(block + job.firsts_at, count), int64s_at(block + job.lasts_at, count)
    swapped = bytes_at(block + job.swapped_at, count if job.swapped_at else 0)
    rewards = float64s_at(block + job.new_rewards_at, len(swapped) * n * field.count)
    ends = bytes_at(block + job.new_ends_at, count * n if job.new_ends_at else 0)
    finish_reads()  # as in `gather`
    for i in range(start - _AHEAD, stop):
        if i + _AHEAD < stop:
            slot = slot_of(ring, firsts[i + _AHEAD])
            prefetch(ring.marks, slot)
            for k in range(min(n, _AHEAD)):
                prefetch_row(rows.data, (slot + k * ring.envs) * rows.width + field.offset)
        for item in range(field.count if i >= start else 0):
            step, total, weight = firsts[i], 0.0, 0.0
            if step >= 0:
                slot, newest, weight = slot_of(ring, step), job.cursors.ends[env_of(ring, step)] - ring.envs, 1.0
                is_swapped = len(swapped) > 0 and swapped[i] != 0
                for link in range(i * n, (i + 1) * n):
                    mark = ring.marks[slot]
                    if is_swapped:
                        total += weight * rewards[link * field.count + item]
                    else:
                        total += weight * _number(rows, field, slot, item)
                    weight *= gamma * _number(rows, job.discounts, slot, 0) if job.discounts.count else gamma
                    if ends[link] if is_swapped and len(ends) > 0 else mark & TERMINATED:
                        weight = 0.0
                        break
                    if mark & ENDED or step >= newest or link == (i + 1) * n - 1:
                        break
                    step, slot = step + ring.envs, slot_after(ring, slot)
            lasts[i] = step
            _store(block + job.sums_at, job.wide_sums, count * field.count, i * field.count + item, total)
            _store(block + job.discounts_at, job.wide_discounts, count, i, weight)
    return 0
