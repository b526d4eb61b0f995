"""Tensors over a block's arrays through DLPack's C exchange API, in half the time that `torch.from_numpy` takes."""

from jitreplay.kernels.compiler.arguments import ByteArray, Int64Array, Struct
from jitreplay.kernels.compiler.decorators import callback, kernel
from jitreplay.kernels.intrinsics.objects import (
    add_reference,
    address_of,
    clear_error,
    drop_reference,
    drop_reference_from_any_thread,
    set_dict_item,
    tuple_item,
)
from jitreplay.kernels.intrinsics.primitives import call_maker, fetch_add, int64s_at, start_of

# The words of a `DLManagedTensorVersioned`.
VERSION, USAGE, DELETER, FLAGS, DATA, DEVICE, KIND, SHAPE, STRIDES, OFFSET, RECORD_WORDS = range(11)
# The words of a tally: how many of an outlet's tensors exist, and the outlet's Python object.
ALIVE, OWNER, USAGE_WORDS = range(3)


class TensorSource(Struct):
    """What a block's tensors are made from. Together they hold one reference to it, and so to everything here."""

    maker: int  # the address of `managed_tensor_to_py_object_no_sync`
    records: Int64Array
    axes: Int64Array  # the shapes and strides that the records point to
    memory: ByteArray
    made: Int64Array  # one word of scratch
    usage: Int64Array


@callback
def delete_tensor(record: int) -> None:
    """The records' deleter. torch calls it without the GIL, which only the last tensor has to take."""
    usage = int64s_at(int64s_at(record, RECORD_WORDS)[USAGE], USAGE_WORDS)
    if fetch_add(usage, ALIVE, -1) == 1:
        drop_reference_from_any_thread(usage[OWNER])


@kernel
def make_tensors(source: TensorSource, keys: object, count: int, tensors: object) -> bool:
    """Put a tensor for each of the first `count` records into a dict, under the keys of a tuple.

    Returns False if memory ran out.
    """
    for i in range(count):
        if fetch_add(source.usage, ALIVE, 1) == 0:
            add_reference(source.usage[OWNER])
        failed = call_maker(source.maker, start_of(source.records) + 8 * RECORD_WORDS * i, start_of(source.made))
        if not failed:
            failed = set_dict_item(address_of(tensors), tuple_item(address_of(keys), i), source.made[0])
            drop_reference(source.made[0])
        if failed:
            clear_error()
            return False
    return True
