"""Check the arguments of `add` and `extend` where they lie. Whatever isn't recognised is left to Python, untouched."""

from jitreplay.kernels.compiler.arguments import ByteArray, Float64Array, Int64Array, Struct
from jitreplay.kernels.compiler.decorators import helper, kernel
from jitreplay.kernels.interpreter import Interpreter
from jitreplay.kernels.intrinsics.numbers import BOOL, FLOAT32, FLOAT64, INT64, load_number
from jitreplay.kernels.intrinsics.objects import address_of
from jitreplay.kernels.intrinsics.primitives import bytes_at, float64s_at, local_ints, slice_of, start_of, word_at
from jitreplay.kernels.nests import Nodes, find_leaves
from jitreplay.kernels.values import ANY_DTYPE, BOOLS, INTEGERS, REALS, read_shape, read_value

# The words of `Intake.counts`: how many lanes and priorities were taken, and a number that rises with each call.
LANES, PRIORITIES, CALL, COUNTS = range(4)


class FieldForms(Struct):
    """What each leaf of a nest of fields must hold, and room for values that have to be converted."""

    python: Interpreter
    nodes: Nodes
    codes: Int64Array
    axes: Int64Array  # the leaves' shapes, end to end
    axis_starts: Int64Array  # and one more
    sizes: Int64Array  # in bytes
    staging: ByteArray
    sources: Int64Array  # each leaf's object, and once it is read, the address of its bytes


class Intake(Struct):
    forms: FieldForms
    envs: Int64Array  # the writer's
    is_batched: bool  # whether values have an axis for envs
    largest_priority: float
    keeps_priorities: bool
    float_flags: Int64Array  # the leaves of floats that Python must look at if one is NaN
    named_in: Int64Array  # per env of the writer: the last call that named it
    # The results, beside the sources.
    lanes: Int64Array
    priorities: Float64Array
    counts: Int64Array


@helper
def read_leaves(forms: FieldForms, shape: Int64Array, lead: int) -> bool:
    """Read the leaves that `find_leaves` found, with the first `lead` axes of `shape` before their own.

    Their bytes last as long as the values are unchanged. The rest of `shape` is overwritten.
    """
    room, items = forms.staging, 1
    for axis in range(lead):
        items *= shape[axis]
    for leaf in range(len(forms.codes)):
        if forms.sources[leaf] == 0:
            continue
        first, rank = forms.axis_starts[leaf], forms.axis_starts[leaf + 1] - forms.axis_starts[leaf]
        for axis in range(rank):
            shape[lead + axis] = forms.axes[first + axis]
        whole = slice_of(shape, 0, lead + rank)
        source = read_value(forms.python, forms.sources[leaf], whole, forms.codes[leaf], ANY_DTYPE, room)
        if source == 0:
            return False
        if source == start_of(room):
            room = slice_of(room, items * forms.sizes[leaf], len(room) - items * forms.sizes[leaf])
        forms.sources[leaf] = source
    return True


@helper
def _choose_lanes(intake: Intake, where: int, envs: int, shape: Int64Array) -> int:
    """Fill the lanes, and write their axis, if the values have one, into `shape`. Returns 1 if so, 0 if not, or -1."""
    python, every, staging = intake.forms.python, intake.envs, intake.forms.staging
    rank, shape[0], source = int(intake.is_batched), len(every), 0
    if (where != python.none) | (envs != python.none):
        if not intake.is_batched or (where != python.none) & (envs != python.none):
            return -1
        if envs != python.none:
            shape[0] = 1
            rank = read_shape(python, envs, slice_of(shape, 0, 1))
            if (rank < 0) | (rank > 1) | (shape[0] > len(every)):
                return -1
            source = read_value(python, envs, slice_of(shape, 0, rank), INT64, INTEGERS, staging)
        else:
            source = read_value(python, where, slice_of(shape, 0, 1), BOOL, BOOLS, staging)
        if source == 0:
            return -1
    intake.counts[CALL] += 1
    intake.counts[LANES] = shape[0]
    for lane in range(shape[0]):
        position = lane
        if envs != python.none:
            position = word_at(source, lane)
            if (position < 0) | (position >= len(every)) or intake.named_in[position] == intake.counts[CALL]:
                return -1
            intake.named_in[position] = intake.counts[CALL]
        is_masked = where != python.none and bytes_at(source, shape[0])[lane] == 0
        intake.lanes[lane] = -1 if is_masked else every[position]
    return rank


@helper
def _take_priorities(intake: Intake, priority: int, shape: Int64Array, lead: int, count: int) -> bool:
    """One number, or one for each of the `count` items of the leading axes, with or without a last axis of 1."""
    python, rank = intake.forms.python, read_shape(intake.forms.python, priority, slice_of(shape, 0, 0))
    shape[lead] = 1
    if (count > len(intake.priorities)) | (rank < 0):
        return False
    source = 0
    for axes in range(0 if rank == 0 else lead, 1 if rank == 0 else lead + 2):
        source = source or read_value(python, priority, slice_of(shape, 0, axes), FLOAT64, REALS, intake.forms.staging)
    if source == 0:
        return False
    for i in range(count):
        value = intake.priorities[i] = float64s_at(source, count)[i if rank else 0]
        if not 0 <= value <= intake.largest_priority:
            return False
    intake.counts[PRIORITIES] = count * intake.keeps_priorities
    return True


@kernel
def has_nan_flag(intake: Intake, count: int) -> bool:
    """Whether a flag is NaN among the `count` items of the leaves that were read."""
    forms = intake.forms
    for i in range(len(intake.float_flags)):
        leaf = intake.float_flags[i]
        code = forms.codes[leaf]
        size = 8 if code == FLOAT64 else 4 if code == FLOAT32 else 2
        for offset in range(0, count * forms.sizes[leaf], size):
            flag = load_number(forms.sources[leaf] + offset, code)
            if flag != flag:
                return True
    return False


@kernel
def take_steps(
    intake: Intake, has_time: bool, values: object, named: object, where: object, envs: object, priority: object
) -> int:
    """Check a call's arguments, and fill in the results. Returns the number of steps, or 0 to leave it to Python."""
    forms, python, shape = intake.forms, intake.forms.python, local_ints()
    if find_leaves(python, forms.nodes, address_of(values), address_of(named), forms.sources) != len(forms.codes):
        return 0
    steps, lead = 1, int(has_time)
    if has_time:
        if read_shape(python, forms.sources[0], slice_of(shape, 0, 1)) < 1:
            return 0
        steps = shape[0]
    env_axes = _choose_lanes(intake, address_of(where), address_of(envs), slice_of(shape, lead, 1))
    if (env_axes < 0) | (intake.counts[LANES] == 0):
        return 0
    lead += env_axes
    intake.counts[PRIORITIES] = 0
    if address_of(priority) != python.none and not _take_priorities(
        intake, address_of(priority), shape, lead, steps * intake.counts[LANES]
    ):
        return 0
    if not read_leaves(forms, shape, lead):
        return 0
    return 0 if len(intake.float_flags) > 0 and has_nan_flag(intake, steps * intake.counts[LANES]) else steps
