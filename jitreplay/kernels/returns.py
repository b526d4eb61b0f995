"""N-step returns over the rings."""

from jitreplay.kernels.compiler.arguments import Float64Array, Struct
from jitreplay.kernels.compiler.decorators import helper, kernel
from jitreplay.kernels.intrinsics.primitives import (
    bytes_at,
    finish_reads,
    float32s_at,
    float64s_at,
    int64s_at,
    prefetch,
    prefetch_row,
)
from jitreplay.kernels.numbers import Numbers, number_in
from jitreplay.kernels.ring import ENDED, TERMINATED, Cursors, env_of, slot_after, slot_of
from jitreplay.kernels.rows import Rows

_AHEAD = 8  # returns between a prefetch and its use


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
def _store(address: int, wide: bool, count: int, index: int, value: float) -> None:
    if wide:
        float64s_at(address, count)[index] = value
    else:
        float32s_at(address, count)[index] = value


@helper
def _prefetch_return(job: ReturnsJob, first: int, n: int) -> None:
    ring, rows = job.cursors.ring, job.rows
    slot = slot_of(ring, first)
    prefetch(ring.marks, slot)
    for k in range(min(n, _AHEAD)):
        prefetch_row(rows.data, (slot + k * ring.envs) * rows.width + job.rewards.offset)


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
            _prefetch_return(job, firsts[i + _AHEAD], n)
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
                        total += weight * number_in(rows, field, slot, item)
                    weight *= gamma * number_in(rows, job.discounts, slot, 0) if job.discounts.count else gamma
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


class AgentReturnsJob(Struct):
    """The rewards' first axis is the agents'. A stored discount is one number, or one each. No ends are swapped."""

    returns: ReturnsJob
    agents: int
    terminations: Numbers  # each agent's flag, if its `count` isn't 0


@helper
def _count_links(cursors: Cursors, first: int, n: int) -> int:
    """How many of the n steps from `first` on lie in its episode, and are written."""
    if first < 0:
        return 0
    ring, links = cursors.ring, 1
    slot, end = slot_of(ring, first), cursors.ends[env_of(ring, first)]
    while links < n and first + links * ring.envs < end and not ring.marks[slot] & ENDED:
        links, slot = links + 1, slot_after(ring, slot)
    return links


@kernel
def sum_agent_returns(each: AgentReturnsJob, block: int, start: int, stop: int) -> int:
    """As `sum_returns`, but each agent's sum stops at its own termination. They all share the last step."""
    job, agents, terminations = each.returns, each.agents, each.terminations
    ring, rows, field, count = job.cursors.ring, job.rows, job.rewards, job.count
    n, gamma, width = int(job.terms[0]), job.terms[1], field.count // agents
    firsts, lasts = int64s_at(block + job.firsts_at, count), int64s_at(block + job.lasts_at, count)
    swapped = bytes_at(block + job.swapped_at, count if job.swapped_at else 0)
    rewards = float64s_at(block + job.new_rewards_at, len(swapped) * n * field.count)
    finish_reads()
    for i in range(start, stop):
        if i + _AHEAD < stop:
            _prefetch_return(job, firsts[i + _AHEAD], n)
        first = firsts[i]
        links, is_swapped = _count_links(job.cursors, first, n), len(swapped) > 0 and swapped[i] != 0
        for item in range(field.count):
            agent, slot, total, weight = item // width, slot_of(ring, max(first, 0)), 0.0, 1.0 if links else 0.0
            for link in range(i * n, i * n + links):
                if is_swapped:
                    total += weight * rewards[link * field.count + item]
                else:
                    total += weight * number_in(rows, field, slot, item)
                if terminations.count and number_in(rows, terminations, slot, agent) != 0:
                    weight = 0.0
                    break
                if job.discounts.count:
                    weight *= number_in(rows, job.discounts, slot, min(agent, job.discounts.count - 1))
                weight, slot = weight * gamma, slot_after(ring, slot)
            _store(block + job.sums_at, job.wide_sums, count * field.count, i * field.count + item, total)
            _store(block + job.discounts_at, job.wide_discounts, count * agents, i * agents + agent, weight)
        lasts[i] = first + max(links - 1, 0) * ring.envs
    return 0
