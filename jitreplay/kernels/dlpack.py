"""Tensors over a block's arrays through DLPack's C exchange API, in half the time that `torch.from_numpy` takes."""

from jitreplay.kernels.arguments import Bytes, Ints, Struct
from jitreplay.kernels.compiler import callback, kernel
from jitreplay.kernels.objects import (
    address_of,
    clear_error,
    drop,
    drop_from_any_thread,
    hold,
    set_dict_item,
    tuple_item,
)
from jitreplay.kernels.primitives import call_maker, fetch_add, ints_at, start_of

# The words of a `DLManagedTensorVersioned`.
VERSION, TALLY, DELETER, FLAGS, DATA, DEVICE, KIND, SHAPE, STRIDES, OFFSET, RECORD_WORDS = range(11)
# The words of a tally: how many of an outlet's tensors exist, and the outlet's Python object.
ALIVE, OWNER, TALLY_WORDS = range(3)


class Outlet(Struct):
    """What a block's tensors are made from. Together they hold one reference to it, and so to everything here."""

    maker: int  # the address of `managed_tensor_to_py_object_no_sync`
    records: Ints
    axes: Ints  # the shapes and strides that the records point to
    memory: Bytes
    made: Ints  # one word of scratch
    tally: Ints


@callback
def let_go(record: int) -> None:
    """The records' deleter. torch calls it without the GIL, which only the last tensor has to take."""
    tally = ints_at(ints_at(record, RECORD_WORDS)[TALLY], TALLY_WORDS)
    if fetch_add(tally, ALIVE, -1) == 1:
        drop_from_any_thread(tally[OWNER])


@kernel
def make_tensors(outlet: Outlet, keys: object, count: int, tensors: object) -> bool:
    """Put a tensor for each of the first `count` records into a dict, under the keys of a tuple.

    Returns False if memory ran out.
    """
    for i in range(count):
        if fetch_add(outlet.tally, ALIVE, 1) == 0:
            hold(outlet.tally[OWNER])
        failed = call_maker(outlet.maker, start_of(outlet.records) + 8 * RECORD_WORDS * i, start_of(outlet.made))
        if not failed:
            failed = set_dict_item(address_of(tensors), tuple_item(address_of(keys), i), outlet.made[0])
            drop(outlet.made[0])
        if failed:
            clear_error()
            return False
    return True
