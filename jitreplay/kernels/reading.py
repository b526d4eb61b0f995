"""The whole of `sample`, `get` and `update_priorities`, each as one kernel that is given the user's own arguments.

Each declines whatever is out of the ordinary, by returning None or False. Python then prepares what was missing, or
does the call itself, or raises. A call that was declined has changed nothing that a user could see, but for the
random stream when a writer got in the way.
"""

import math

from jitreplay.kernels.batches import BatchForm, make_batch
from jitreplay.kernels.compiler.arguments import ByteArray, Int64Array, Struct
from jitreplay.kernels.compiler.decorators import helper, kernel
from jitreplay.kernels.compiler.tasks import Task, run
from jitreplay.kernels.interpreter import ARRAY_DATA, EXACT, REFERENCES, TENSOR, TYPE, Interpreter
from jitreplay.kernels.intrinsics.numbers import BOOL, FLOAT32, FLOAT64, INT64, load_number
from jitreplay.kernels.intrinsics.objects import (
    add_reference,
    address_of,
    as_result,
    drop_reference,
    length_of,
    list_item,
    tuple_item,
)
from jitreplay.kernels.intrinsics.primitives import (
    bytes_at,
    finish_reads,
    float32s_at,
    float64s_at,
    int64s_at,
    load_acquire,
    local_ints,
    slice_of,
    start_of,
    word_at,
)
from jitreplay.kernels.priorities import Update, read_update
from jitreplay.kernels.ring import Cursors, is_held, read_cursors
from jitreplay.kernels.rows import Fill
from jitreplay.kernels.values import DATA, INTEGERS, REALS, find_array, read_shape, read_value
from jitreplay.kernels.warming import warm

IDLE = 2  # references to a block's owner when no batch has any: the block's, and that of its pool's list


class Followers(Struct):
    """What follows the rings for one reader."""

    cursors: Cursors
    version: Int64Array  # one word: the rings' version that all of them have reached
    tasks: tuple[Task, ...]  # the views', the coverage's, and then the sampler's


class BatchJob(Struct):
    """A plan and its pool. It serves its own shape, and those whose first axis is down to half as long."""

    first_axis: int
    second_axis: int  # 0 if there is none
    owners: object  # a list of those of its blocks
    ids_at: int  # in a block
    masses_at: int
    weights_at: int
    fills: tuple[Fill, ...]
    form: BatchForm


class DrawJob(Struct):
    batch: BatchJob
    draw: Task  # (ids, masses, size): whether it could
    counts: tuple[Fill, ...]  # what takes note of a batch once it is whole


class SampleJob(Struct):
    lines: Int64Array
    python: Interpreter
    followers: Followers
    draws: tuple[DrawJob, ...]
    weigh: tuple[Task, ...]  # (masses, weights, size, beta or NaN); none if all weights are 1
    sampled: Int64Array  # one word


class GetJob(Struct):
    python: Interpreter
    followers: Followers
    batches: tuple[BatchJob, ...]


class UpdateJob(Struct):
    lines: Int64Array
    python: Interpreter
    followers: Followers
    update: Update
    staging: ByteArray  # for as many ids, and as many errors
    apply: tuple[Task, ...]  # (slots, priorities, count); none if the sampler has no priorities


@kernel
def catch_up(followers: Followers) -> None:
    version = load_acquire(followers.cursors.ring.version, 0)
    if version != followers.version[0]:
        read_cursors(followers.cursors)
        for i in range(len(followers.tasks)):
            run(followers.tasks[i])
        followers.version[0] = version


@helper
def serves(job: BatchJob, first_axis: int, second_axis: int) -> bool:
    is_long_enough = (first_axis <= job.first_axis) & (first_axis >= (job.first_axis + 1) >> 1)
    return is_long_enough & (second_axis == job.second_axis)


@helper
def take_block(owners: int) -> int:
    """A new reference to the owner of a block that no batch refers to, or 0."""
    for i in range(length_of(owners)):
        owner = list_item(owners, i)
        if word_at(owner, REFERENCES) == IDLE:
            add_reference(owner)
            return owner
    return 0


@helper
def fill_block(job: BatchJob, cursors: Cursors, block: int, rows: int) -> bool:
    """Read the steps of a block's ids. Returns whether no write or edit came in between."""
    edits, lost = load_acquire(cursors.ring.version, 1), 0
    for i in range(len(job.fills)):
        lost += run(job.fills[i].task, block, 0, rows * job.fills[i].items)
    finish_reads()
    return (lost == 0) & (edits & 1 == 0) & (load_acquire(cursors.ring.version, 1) == edits)


@helper
def _weigh_alike(job: BatchJob, block: int, rows: int) -> None:
    for i in range(rows):
        float32s_at(block + job.weights_at, rows)[i] = 1.0


@helper
def draw_into(job: SampleJob, draw: DrawJob, block: int, rows: int, size: int, beta: float) -> bool:
    """Fill a block with `rows` rows, in independent batches of `size`. False if that can't be done at once."""
    batch = draw.batch
    catch_up(job.followers)
    masses = float64s_at(block + batch.masses_at, rows)
    if not run(draw.draw, int64s_at(block + batch.ids_at, rows), masses, size):
        return False
    if len(job.weigh) > 0:
        run(job.weigh[0], masses, float32s_at(block + batch.weights_at, rows), size, beta)
    else:
        _weigh_alike(batch, block, rows)
    if not fill_block(batch, job.followers.cursors, block, rows):
        return False
    for i in range(len(draw.counts)):
        run(draw.counts[i].task, block, 0, rows * draw.counts[i].items)
    job.sampled[0] += rows
    return True


@helper
def read_beta(python: Interpreter, beta: int) -> float:
    """A sample's exponent: NaN if none is given, and -1 to leave it to Python."""
    if beta == python.none:
        return math.nan
    words = local_ints()
    code = find_array(python, beta, words)
    source = read_value(python, beta, slice_of(words, 0, 0), FLOAT64, REALS, bytes_at(start_of(words), 8))
    if (source == 0) | (code == BOOL):
        return -1.0
    value = float64s_at(source, 1)[0]
    return value if (value < math.inf) & ((code > BOOL) | (value <= 1)) else -1.0  # `sample(k, n)` is a likely slip


@helper
def read_size(python: Interpreter, size: int) -> int:
    """The value of one of Python's or numpy's integers, or 0."""
    found, kind = local_ints(), word_at(size, TYPE)
    if (kind == python.array) | (kind == python.torch[TENSOR]):
        return 0
    code = find_array(python, size, found)
    if (code == 0) | (code >= BOOL):
        return 0
    value = load_number(found[DATA], code)
    return int(value) if 0 < value < EXACT else 0


@kernel
def sample(job: SampleJob, n: object, beta: object) -> object:
    warm(job.lines)
    python, shape = job.python, address_of(n)
    if word_at(shape, TYPE) == python.tuple and length_of(shape) == 2:
        first_axis = read_size(python, tuple_item(shape, 0))
        size = second_axis = read_size(python, tuple_item(shape, 1))
    else:
        first_axis = size = read_size(python, shape)
        second_axis = 0
    exponent = read_beta(python, address_of(beta))
    if (size == 0) | (exponent < 0):
        return as_result(0)
    for i in range(len(job.draws)):
        draw = job.draws[i]
        if serves(draw.batch, first_axis, second_axis):
            owner, batch = take_block(address_of(draw.batch.owners)), as_result(0)
            rows = first_axis * size if second_axis else size
            if owner and draw_into(job, draw, word_at(owner, ARRAY_DATA), rows, size, exponent):
                batch = make_batch(draw.batch.form, owner, first_axis)
            drop_reference(owner)
            return batch
    return as_result(0)


@helper
def _get_into(job: GetJob, batch: BatchJob, block: int, ids: int, shape: Int64Array) -> bool:
    rows = shape[0] * shape[1] if len(shape) > 1 else shape[0]
    source = read_value(job.python, ids, shape, INT64, INTEGERS, bytes_at(block + batch.ids_at, 8 * rows))
    if source == 0:
        return False
    catch_up(job.followers)
    for i in range(rows):
        step = int64s_at(block + batch.ids_at, rows)[i] = word_at(source, i)
        if not is_held(job.followers.cursors, step):
            return False
    _weigh_alike(batch, block, rows)
    return fill_block(batch, job.followers.cursors, block, rows)


@kernel
def get(job: GetJob, ids: object) -> object:
    axes = local_ints()
    axes[1] = 0
    rank = read_shape(job.python, address_of(ids), slice_of(axes, 0, 2))
    if (rank < 1) | (rank > 2) or axes[rank - 1] == 0:
        return as_result(0)
    for i in range(len(job.batches)):
        plan = job.batches[i]
        if serves(plan, axes[0], axes[1]):
            owner, batch = take_block(address_of(plan.owners)), as_result(0)
            if owner and _get_into(job, plan, word_at(owner, ARRAY_DATA), address_of(ids), slice_of(axes, 0, rank)):
                batch = make_batch(plan.form, owner, axes[0])
            drop_reference(owner)
            return batch
    return as_result(0)


@helper
def apply_update(job: UpdateJob, ids_at: int, errors_at: int, is_wide: bool, count: int) -> bool:
    """Set the priorities of int64 ids, which `job.update` has room for. False, with none set, if any item is bad."""
    catch_up(job.followers)
    kept = read_update(job.followers.cursors, job.update, ids_at, errors_at, is_wide, count)
    if (kept >= 0) & (len(job.apply) > 0):
        run(job.apply[0], job.update.slots, job.update.values, kept)
    return kept >= 0


@kernel
def update_priorities(job: UpdateJob, ids: object, errors: object) -> bool:
    warm(job.lines)
    python, axes = job.python, local_ints()
    axes[0] = axes[1] = axes[2] = axes[3] = 1
    rank = read_shape(python, address_of(ids), slice_of(axes, 0, 3))
    if (rank < 0) | (rank > 3):
        return False
    room = slice_of(job.staging, 0, len(job.staging) >> 1)
    ids_at = read_value(python, address_of(ids), slice_of(axes, 0, rank), INT64, INTEGERS, room)
    count = axes[0] * axes[1] * axes[2]
    if (ids_at == 0) | (count > len(job.update.slots)):
        return False
    room = slice_of(job.staging, len(room), len(room))
    wanted = FLOAT32 if find_array(python, address_of(errors), local_ints()) == FLOAT32 else FLOAT64
    for last in range(rank, rank + 2):  # errors may have one more axis, of 1
        errors_at = read_value(python, address_of(errors), slice_of(axes, 0, last), wanted, REALS, room)
        if errors_at:
            return apply_update(job, ids_at, errors_at, wanted == FLOAT64, count)
    return False
