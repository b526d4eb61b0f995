"""The routes of a sum tree's handle. Each does what the tree's own call does, or declines and changes nothing."""

from jitreplay.kernels.compiled.entry import DATA, RANK, argument_of, count_items, has_shape, read_argument, shape_of
from jitreplay.kernels.compiler.arguments import ByteArray, Float64Array, Int64Array, Struct
from jitreplay.kernels.compiler.decorators import helper, kernel
from jitreplay.kernels.interpreter import Interpreter
from jitreplay.kernels.intrinsics.numbers import FLOAT64, INT64
from jitreplay.kernels.intrinsics.primitives import bytes_at, float64s_at, int64s_at, slice_of, word_at
from jitreplay.kernels.tree import Tree, extreme_mass, find, scatter_points, set_leaves

# The methods, and their arguments.
UPDATE = 0  # the slots and the values
GET = 1  # the slots and the result
FIND = 2  # the masses and the result
SAMPLE = 3  # their number, whether they are stratified, and the result
TOTAL = 4  # the result, as for the next two
LARGEST = 5
LENGTH = 6
METHODS = 7


class TreeJob(Struct):
    """Arguments are copied before they are checked, since another thread may be changing them."""

    python: Interpreter
    tree: Tree
    rng: Int64Array
    limit: float  # the largest mass allowed
    slots: Int64Array
    masses: Float64Array  # as many
    staging: ByteArray  # for as many


@helper
def _take_slots(job: TreeJob, slots: Int64Array, count: int) -> bool:
    source = read_argument(job.python, slots, INT64, job.staging) if count <= len(job.slots) else 0
    if source == 0:
        return False
    for i in range(count):
        slot = job.slots[i] = word_at(source, i)
        if not 0 <= slot < len(job.tree.leaves):
            return False
    return True


@helper
def _take_masses(job: TreeJob, masses: Int64Array, count: int, has_limit: bool) -> bool:
    """One number stands for all."""
    source = read_argument(job.python, masses, FLOAT64, job.staging) if count <= len(job.masses) else 0
    if source == 0:
        return False
    for i in range(count):
        mass = job.masses[i] = float64s_at(source, count)[i if masses[RANK] else 0]
        if not mass >= 0 or has_limit & (mass > job.limit):
            return False
    return True


@helper
def _find_into(job: TreeJob, result: Int64Array, count: int) -> None:
    points = slice_of(job.masses, 0, count)
    find(job.tree, points, slice_of(job.slots, 0, count), points)
    for i in range(count):
        int64s_at(result[DATA], count)[i] = job.slots[i]


@kernel
def update_slots(job: TreeJob, call: int) -> int:
    slots, values = argument_of(call, 0), argument_of(call, 1)
    count = count_items(slots)
    if (count == 0) | ((values[RANK] > 0) & (not has_shape(values, shape_of(slots)))):
        return False
    if not (_take_slots(job, slots, count) and _take_masses(job, values, count, True)):
        return False
    set_leaves(job.tree, slice_of(job.slots, 0, count), slice_of(job.masses, 0, count))
    return True


@kernel
def get_masses(job: TreeJob, call: int) -> int:
    count = count_items(argument_of(call, 0))
    if not _take_slots(job, argument_of(call, 0), count):
        return False
    for i in range(count):
        float64s_at(argument_of(call, 1)[DATA], count)[i] = job.tree.leaves[job.slots[i]]
    return True


@kernel
def find_slots(job: TreeJob, call: int) -> int:
    count = count_items(argument_of(call, 0))
    if job.tree.total[0] == 0 or not _take_masses(job, argument_of(call, 0), count, False):
        return False
    _find_into(job, argument_of(call, 1), count)
    return True


@kernel
def sample_slots(job: TreeJob, call: int) -> int:
    result = argument_of(call, 2)
    count, is_stratified = count_items(result), bytes_at(argument_of(call, 1)[DATA], 1)[0] != 0
    if not 0 < count <= len(job.slots):
        return False
    if not scatter_points(job.tree, job.rng, slice_of(job.masses, 0, count), count if is_stratified else 1):
        return False
    _find_into(job, result, count)
    return True


@kernel
def read_total(job: TreeJob, call: int) -> int:
    float64s_at(argument_of(call, 0)[DATA], 1)[0] = job.tree.total[0]
    return True


@kernel
def read_largest(job: TreeJob, call: int) -> int:
    float64s_at(argument_of(call, 0)[DATA], 1)[0] = extreme_mass(job.tree, job.tree.highs, 1.0)
    return True


@kernel
def count_slots(job: TreeJob, call: int) -> int:
    int64s_at(argument_of(call, 0)[DATA], 1)[0] = len(job.tree.leaves)
    return True
