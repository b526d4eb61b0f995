"""The whole of `assign` as one kernel, for a table that no other process can reach."""

from jitreplay.kernels.compiler.arguments import ByteArray, Int64Array, Struct
from jitreplay.kernels.compiler.decorators import kernel
from jitreplay.kernels.intake import FieldForms, read_leaves
from jitreplay.kernels.intrinsics.copies import move_bytes
from jitreplay.kernels.intrinsics.numbers import INT64
from jitreplay.kernels.intrinsics.objects import address_of, length_of
from jitreplay.kernels.intrinsics.primitives import fetch_add, local_ints, slice_of, start_of, word_at
from jitreplay.kernels.nests import find_leaves
from jitreplay.kernels.reading import Followers, catch_up
from jitreplay.kernels.ring import is_held, is_issued, slot_of
from jitreplay.kernels.rows import Rows
from jitreplay.kernels.values import INTEGERS, read_shape, read_value


class AssignJob(Struct):
    forms: FieldForms
    followers: Followers
    rows: Rows
    offsets: Int64Array  # of each leaf in a row, or -1 if it can't be assigned
    is_watched: ByteArray  # `Table.is_watched`: Python announces edits of those leaves
    stamps: Int64Array  # as `Table.editing` keeps them, one for each `group` slots
    group: int
    device_reads: object  # `Table.reads`, which an edit must wait for
    staged_ids: ByteArray


@kernel
def assign(job: AssignJob, ids: object, values: object, named: object) -> bool:
    """Returns False, with nothing changed, to leave the call to Python."""
    forms, python, cursors, shape = job.forms, job.forms.python, job.followers.cursors, local_ints()
    if find_leaves(python, forms.nodes, address_of(values), address_of(named), forms.sources) < 1:
        return False
    shape[0] = shape[1] = 1
    rank = read_shape(python, address_of(ids), slice_of(shape, 0, 2))
    if (rank < 0) | (rank > 2) | (length_of(address_of(job.device_reads)) > 0):
        return False
    count = shape[0] * shape[1]
    ids_at = read_value(python, address_of(ids), slice_of(shape, 0, rank), INT64, INTEGERS, job.staged_ids)
    if ids_at == 0 or not read_leaves(forms, shape, rank):
        return False
    for leaf in range(len(job.offsets)):
        if (forms.sources[leaf] != 0) & ((job.offsets[leaf] < 0) | (job.is_watched[leaf] != 0)):
            return False
    catch_up(job.followers)
    for i in range(count):
        if not is_issued(cursors, word_at(ids_at, i)):
            return False
    version = cursors.ring.version
    fetch_add(version, 1, 1 + (version[1] & 1))
    for i in range(count):
        step = word_at(ids_at, i)
        if is_held(cursors, step):
            slot = slot_of(cursors.ring, step)
            job.stamps[slot // job.group] = version[1]
            for leaf in range(len(job.offsets)):
                if forms.sources[leaf]:
                    target = start_of(job.rows.data) + slot * job.rows.width + job.offsets[leaf]
                    move_bytes(target, forms.sources[leaf] + i * forms.sizes[leaf], forms.sizes[leaf])
    fetch_add(version, 1, 1)
    return True
