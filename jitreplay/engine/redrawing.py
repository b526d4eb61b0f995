"""Replace the rows of a batch that a writer overwrote, or an edit changed, while they were being gathered."""

from typing import Protocol

import numpy as np

from jitreplay.engine.planning import Planner
from jitreplay.kernels.ring import finished_edits
from jitreplay.samplers import Fifo, Sampler, SamplerState
from jitreplay.table.plan import Block, Plan
from jitreplay.utils.arrays import Floats, Ids

MAX_REDRAWS = 64


class Drawer(Protocol):
    sampler: Sampler
    state: SamplerState
    planner: Planner

    def catch_up(self) -> None: ...


def _take_host_block(planner: Planner, shape: tuple[int, ...]) -> tuple[Plan, Block]:
    pool = planner.host_pool(shape)
    return pool.plan, planner.host_pools.take(pool)


def move_to_host(planner: Planner, shape: tuple[int, ...], drawn: Block) -> tuple[Plan, Block]:
    """A block that the host fills alone, with as many of the drawn ids as it takes."""
    plan, block = _take_host_block(planner, shape)
    block.ids[:], block.masses[:] = drawn.ids[: len(block.ids)], drawn.masses[: len(block.ids)]
    return plan, block


def redraw(reader: Drawer, plan: Plan, block: Block, edits: int) -> tuple[Plan, Block]:
    """A whole batch, which the host has filled. Edits and this process's writers must wait meanwhile.

    `edits` is the count of edits from before the gather.
    """
    if plan.deferred or plan.table.ring.version[1] != finished_edits(edits):
        plan, block = move_to_host(reader.planner, plan.shape, block)
        plan.fill(block)
    in_use = block.owner  # noqa: F841 (so that no pool hands out this block as a patch)
    reader.catch_up()
    rows = np.flatnonzero(plan.overwritten(block))
    turns = np.arange(len(block.ids))  # in which the rows were drawn
    for _ in range(MAX_REDRAWS * (len(block.ids) // plan.shape[-1])):
        if not len(rows):
            break
        turns[rows] = turns.max() + 1 + np.arange(len(rows))
        rows = _patch(reader, block, rows, plan.shape[-1])
    if len(rows):
        raise RuntimeError(f"writers overwrote the drawn steps {MAX_REDRAWS} times in a row. Use a larger capacity.")
    if isinstance(reader.sampler, Fifo):
        block.replace_rows(np.arange(len(turns)), block, turns.argsort())
    return plan, block


def _patch(reader: Drawer, block: Block, rows: Ids, batch_size: int) -> Ids:
    """Draw some or all of these rows again. Returns those that are still to do."""
    size = min(4 ** -(-(len(rows) - 1).bit_length() // 2), len(block.ids))  # few sizes, so few plans
    plan, patch = _take_host_block(reader.planner, (size,))
    reader.catch_up()
    ids, masses = _replacements(reader, block.ids, rows, batch_size)
    count = len(ids)
    patch.ids[:count], patch.ids[count:], patch.masses[:count] = ids, ids[0], masses
    again = np.zeros(count, bool)
    if plan.fill(patch):
        reader.catch_up()
        again = plan.overwritten(patch)[:count]
    block.replace_rows(rows[:count], patch, np.arange(count))
    return np.concatenate([rows[:count][again], rows[count:]])


def _replacements(reader: Drawer, drawn: Ids, rows: Ids, size: int) -> tuple[Ids, Floats]:
    """New ids and their masses for the first of `rows`, or for all of them."""
    kept = np.delete(drawn, rows)
    if not reader.sampler.distinct:
        count = min(len(rows), size) if reader.sampler.exclusive else len(rows)
        ids, masses = np.empty(count, np.int64), np.empty(count)
        count = reader.state.draw_beside(kept, ids, masses, count)
        return ids[:count], masses[:count]
    # One batch at a time. Of `count` distinct steps, enough are new to it.
    start = rows[0] // size * size
    here = rows[rows < start + size] - start
    others = np.delete(drawn[start : start + size], here)
    count = len(here) + int(np.count_nonzero(reader.state.could_repeat(others, kept)))
    ids, masses = np.empty(count, np.int64), np.empty(count)
    reader.state.draw_beside(kept, ids, masses, count)
    found = np.flatnonzero(~np.isin(ids, others))[: len(here)]
    return ids[found], masses[found]
