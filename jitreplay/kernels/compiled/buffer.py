"""The routes of a buffer's handle. Each runs what the buffer's own call runs, or declines and changes nothing.

The ranks of their arguments, the kinds of number, and the dtypes and layout of a batch were checked at compilation.
"""

import math

from jitreplay.kernels.compiled.entry import (
    CODE,
    DATA,
    RANK,
    argument_of,
    count_arguments,
    count_items,
    has_shape,
    read_argument,
    shape_of,
)
from jitreplay.kernels.compiler.arguments import ByteArray, Int64Array, Struct
from jitreplay.kernels.compiler.decorators import helper, kernel
from jitreplay.kernels.compiler.tasks import run
from jitreplay.kernels.intake import has_nan_flag
from jitreplay.kernels.intrinsics.copies import move_bytes
from jitreplay.kernels.intrinsics.numbers import BOOL, FLOAT32, FLOAT64, INT64, load_number
from jitreplay.kernels.intrinsics.objects import address_of, length_of
from jitreplay.kernels.intrinsics.primitives import int64s_at, slice_of, start_of
from jitreplay.kernels.reading import SampleJob, UpdateJob, apply_update, draw_into
from jitreplay.kernels.ring import Ring, count_held, cut_episodes
from jitreplay.kernels.writing import AddJob

# The methods, and their arguments.
ADD = 0  # the env or None, and each leaf of the step
END_EPISODE = 1  # the env or None
SAMPLE = 2  # beta or None, and each array of the batch
UPDATE = 3  # the ids and the errors
LENGTH = 4  # the result
METHODS = 5


class Filling(Struct):
    """For one shape of batch: a block to draw into, and where the batch's arrays lie in it."""

    job: SampleJob  # with one draw
    block: ByteArray
    rows: int
    size: int  # of each independent batch
    axes: Int64Array  # the arrays' shapes, end to end
    axis_starts: Int64Array  # and one more
    offsets: Int64Array
    sizes: Int64Array  # in bytes


class Fillings(Struct):
    each: tuple[Filling, ...]


@helper
def _ready_lanes(job: AddJob, env: Int64Array) -> Int64Array:
    """The env that an argument names, or all of them. None, if Python must look first."""
    lanes, nothing = job.intake.envs, slice_of(job.intake.envs, 0, 0)
    if env[CODE]:
        number = load_number(env[DATA], env[CODE])
        if not (job.intake.is_batched and 0 <= number < len(lanes)):
            return nothing
        lanes = slice_of(lanes, int(number), 1)
    for i in range(len(lanes)):
        if not job.is_ready[lanes[i]]:
            return nothing
    return nothing if length_of(address_of(job.device_reads)) else lanes


@kernel
def add_step(job: AddJob, call: int) -> int:
    forms, env = job.intake.forms, argument_of(call, 0)
    lanes = _ready_lanes(job, env)
    if (len(lanes) == 0) | (job.intake.is_batched & (env[CODE] == 0)):
        return False
    room = forms.staging
    for leaf in range(len(forms.codes)):
        value, first = argument_of(call, leaf + 1), forms.axis_starts[leaf]
        if not has_shape(value, slice_of(forms.axes, first, forms.axis_starts[leaf + 1] - first)):
            return False
        source = forms.sources[leaf] = read_argument(forms.python, value, forms.codes[leaf], room)
        if source == 0:
            return False
        if source == start_of(room):
            room = slice_of(room, forms.sizes[leaf], len(room) - forms.sizes[leaf])
    if len(job.intake.float_flags) > 0 and has_nan_flag(job.intake, 1):
        return False
    for i in range(len(job.doubts)):
        if run(job.doubts[i], 1, lanes):
            return False
    return run(job.append, forms.sources, 1, lanes, slice_of(job.intake.priorities, 0, 0))


@kernel
def end_episode(job: AddJob, call: int) -> int:
    lanes = _ready_lanes(job, argument_of(call, 0))
    if len(lanes) > 0:
        cut_episodes(job.ring, lanes)
    return len(lanes) > 0


@helper
def _fits(filling: Filling, call: int) -> bool:
    for i in range(count_arguments(call) - 1):
        first = filling.axis_starts[i]
        if not has_shape(argument_of(call, i + 1), slice_of(filling.axes, first, filling.axis_starts[i + 1] - first)):
            return False
    return True


@kernel
def fill_batch(fillings: Fillings, call: int) -> int:
    """The user's arrays are only ever copied to, so nothing that happens to them can mislead a gather."""
    given, beta = argument_of(call, 0), math.nan
    if given[CODE]:
        beta = load_number(given[DATA], given[CODE])
        if not 0 <= beta < math.inf or (given[CODE] < BOOL) & (beta > 1):
            return False
    for f in range(len(fillings.each)):
        filling = fillings.each[f]
        if _fits(filling, call):
            block = start_of(filling.block)
            if not draw_into(filling.job, filling.job.draws[0], block, filling.rows, filling.size, beta):
                return False
            for i in range(len(filling.sizes)):
                move_bytes(argument_of(call, i + 1)[DATA], block + filling.offsets[i], filling.sizes[i])
            return True
    return False


@kernel
def update_steps(job: UpdateJob, call: int) -> int:
    ids, errors = argument_of(call, 0), argument_of(call, 1)
    count, half = count_items(ids), len(job.staging) >> 1
    is_alike = has_shape(ids, slice_of(shape_of(errors), 0, ids[RANK])) & (count_items(errors) == count)
    if not is_alike or count > len(job.update.slots):
        return False
    wanted = FLOAT32 if errors[CODE] == FLOAT32 else FLOAT64
    ids_at = read_argument(job.python, ids, INT64, slice_of(job.staging, 0, half))
    errors_at = read_argument(job.python, errors, wanted, slice_of(job.staging, half, half))
    return (ids_at != 0) & (errors_at != 0) and apply_update(job, ids_at, errors_at, wanted == FLOAT64, count)


@kernel
def count_steps(ring: Ring, call: int) -> int:
    int64s_at(argument_of(call, 0)[DATA], 1)[0] = count_held(ring)
    return True
