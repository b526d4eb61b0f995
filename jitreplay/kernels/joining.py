"""Shuffle the rows of several buffers' batches into one batch, with no Python."""

from jitreplay.kernels.batches import HEADER_WORDS, BatchForm, make_batch
from jitreplay.kernels.compiler.arguments import Int64Array, Struct
from jitreplay.kernels.compiler.decorators import helper, kernel
from jitreplay.kernels.interpreter import ARRAY_DATA, TYPE, Interpreter
from jitreplay.kernels.intrinsics.copies import copy_bytes
from jitreplay.kernels.intrinsics.objects import address_of, as_result, length_of, list_item
from jitreplay.kernels.intrinsics.primitives import bytes_at, int64s_at, slice_of, word_at
from jitreplay.kernels.nests import Nodes, find_leaves
from jitreplay.kernels.random import shuffle
from jitreplay.kernels.values import read_value


class Column(Struct):
    """One array of each source's batch, and its place in the joined one."""

    code: int
    shape: Int64Array  # its first axis is scratch
    row_bytes: int
    offset: int  # in a block
    holds_ids: bool


class JoinJob(Struct):
    python: Interpreter
    nodes: Nodes  # of a source's fields, with `ids` and `weights` among them
    columns: tuple[Column, ...]
    leaf_class: int
    sources_at: int  # in a block
    tag_shift: int
    form: BatchForm
    leaves: Int64Array  # scratch, for each column
    order: Int64Array  # scratch, for each row
    places: Int64Array


@helper
def _scatter(job: JoinJob, column: Column, leaf: int, block: int, places: Int64Array, position: int) -> bool:
    column.shape[0], size = len(places), column.row_bytes
    if word_at(leaf, TYPE) != job.leaf_class:
        return False
    source = read_value(job.python, leaf, column.shape, column.code, 1 << column.code, bytes_at(0, 0))
    if source == 0:
        return False
    rows, joined = bytes_at(source, len(places) * size), bytes_at(block + column.offset, len(job.places) * size)
    for i in range(len(places)):
        copy_bytes(joined, places[i] * size, rows, i * size, size)
    if column.holds_ids:
        for i in range(len(places)):
            ids = int64s_at(block + column.offset + places[i] * size, size >> 3)
            for j in range(len(ids)):
                ids[j] |= position << job.tag_shift
    return True


@kernel
def join(job: JoinJob, batches: object, counts: Int64Array, rng: Int64Array, owner: object) -> object:
    """Join a list of dicts, one for each source whose count isn't 0. None unless each has just the job's columns.

    The counts add up to no more rows than the job has room for, and `owner` is a new array for its block.
    """
    block, total = word_at(address_of(owner), ARRAY_DATA), 0
    for position in range(len(counts)):
        total += counts[position]
    for i in range(total):
        job.order[i] = i
    shuffle(rng, slice_of(job.order, 0, total))
    for i in range(total):
        job.places[job.order[i]] = i
    start, taken = 0, 0
    for position in range(len(counts)):
        if counts[position] == 0:
            continue
        if taken == length_of(address_of(batches)):
            return as_result(0)
        values, places = list_item(address_of(batches), taken), slice_of(job.places, start, counts[position])
        if find_leaves(job.python, job.nodes, job.python.none, values, job.leaves) != len(job.columns):
            return as_result(0)
        for c in range(len(job.columns)):
            if not _scatter(job, job.columns[c], job.leaves[c], block, places, position):
                return as_result(0)
        for i in range(len(places)):
            int64s_at(block + job.sources_at, total)[places[i]] = position
        start, taken = start + len(places), taken + 1
    for word in range(HEADER_WORDS):
        int64s_at(block, HEADER_WORDS)[word] = 0
    return make_batch(job.form, address_of(owner), total)
