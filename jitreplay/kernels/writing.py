"""Circular writes, and the whole of `add` and `extend` as one kernel."""

from jitreplay.kernels.compiler.arguments import ByteArray, Float64Array, Int64Array, Struct
from jitreplay.kernels.compiler.decorators import helper, kernel
from jitreplay.kernels.compiler.tasks import Task, run
from jitreplay.kernels.intake import LANES, PRIORITIES, Intake, take_steps
from jitreplay.kernels.intrinsics.copies import copy_bytes
from jitreplay.kernels.intrinsics.objects import address_of, length_of
from jitreplay.kernels.intrinsics.primitives import bytes_at, fetch_add, finish_writes, slice_of
from jitreplay.kernels.numbers import Numbers, are_all_set
from jitreplay.kernels.ring import HAS_PRIORITY, ID_LIMIT, TERMINATED, Ring, publish, slot_of
from jitreplay.kernels.rows import Rows
from jitreplay.kernels.warming import warm


class Flags(Struct):
    """A step's mark gets `marks[i]` if the byte at `offsets[i]` in its row has any of `masks[i]` set."""

    offsets: Int64Array
    masks: Int64Array
    marks: Int64Array
    terminations: Numbers  # each agent's flag, if its `count` isn't 0: it takes all of them to terminate a step


class AppendJob(Struct):
    rows: Rows
    offsets: Int64Array  # of each leaf, in a row
    sizes: Int64Array  # 0 for a leaf that one of the `stores` sees to
    flags: Flags
    stores: tuple[Task, ...]  # each puts a step's part into the spare rows, given the sources, its number and the envs
    spills: tuple[Task, ...]  # each keeps an item's values outside its row, given the sources, the item and the slot


@helper
def write_row(job: AppendJob, slot: int, sources: Int64Array, item: int, priorities: Float64Array) -> None:
    """Fill a spare slot from one item of the arrays at `sources`."""
    rows, ring, flags = job.rows, job.rows.ring, job.flags
    for i in range(len(job.spills)):
        run(job.spills[i], sources, item, slot)
    row = slot * rows.width
    for leaf in range(len(job.sizes)):
        size = job.sizes[leaf]
        copy_bytes(rows.data, row + job.offsets[leaf], bytes_at(sources[leaf] + item * size, size), 0, size)
    mark = 0
    for f in range(len(flags.marks)):
        if rows.data[row + flags.offsets[f]] & flags.masks[f]:
            mark |= flags.marks[f]
    if flags.terminations.count > 0 and are_all_set(rows, flags.terminations, slot):
        mark |= TERMINATED
    if len(priorities) > 0:
        ring.priorities[slot] = priorities[item]
        mark |= HAS_PRIORITY
    ring.marks[slot] = mark


@kernel
def append(job: AppendJob, sources: Int64Array, steps: int, envs: Int64Array, priorities: Float64Array) -> int:
    """Write and publish steps from the arrays at `sources`, shaped (steps, len(envs), ...), skipping envs of -1.

    `priorities` has the same leading shape, or is empty. Returns False, with nothing written, if ids would run out.
    """
    ring = job.rows.ring
    if (ring.version[0] + steps + 1) * ring.envs > ID_LIMIT:
        return False
    for step in range(steps):
        finish_writes()  # a reader that sees any of a row's new bytes must also see that its old step has left
        for i in range(len(job.stores)):
            run(job.stores[i], sources, step, envs)
        for lane in range(len(envs)):
            if envs[lane] >= 0:
                slot = slot_of(ring, ring.ends[envs[lane]])
                write_row(job, slot, sources, step * len(envs) + lane, priorities)
                publish(ring, envs[lane], slot)
        fetch_add(ring.version, 0, 1)
    return True


class AddJob(Struct):
    lines: Int64Array
    intake: Intake
    ring: Ring
    append: Task  # `append`, or a bag's
    is_ready: ByteArray  # per env: whether the writer has nothing left to do before a write
    device_reads: object  # `Table.reads`, which a write must wait for
    doubts: tuple[Task, ...]  # each says whether Python must look at a write of so many steps to these envs first


@kernel
def add_steps(
    job: AddJob, has_time: bool, values: object, named: object, where: object, envs: object, priority: object
) -> bool:
    """Returns False, with nothing changed, to leave the call to Python."""
    warm(job.lines)
    intake = job.intake
    steps = take_steps(intake, has_time, values, named, where, envs, priority)
    if (steps == 0) | (length_of(address_of(job.device_reads)) > 0):
        return False
    lanes = slice_of(intake.lanes, 0, intake.counts[LANES])
    for i in range(len(lanes)):
        if lanes[i] >= 0 and not job.is_ready[lanes[i]]:
            return False
    for i in range(len(job.doubts)):
        if run(job.doubts[i], steps, lanes):
            return False
    priorities = slice_of(intake.priorities, 0, intake.counts[PRIORITIES])
    return run(job.append, intake.forms.sources, steps, lanes, priorities) != 0
