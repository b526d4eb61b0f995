"""Make a `Batch` over a filled block, with no Python.

Each block has an owner: an array over its memory, to which all of a batch's arrays refer. Tensors come from DLPack's
C exchange API, in half the time that `torch.from_numpy` takes, and together hold one reference to it.
"""

from jitreplay.kernels.compiler.arguments import Int64Array, Struct
from jitreplay.kernels.compiler.decorators import callback, helper, kernel
from jitreplay.kernels.compiler.tasks import Task, run
from jitreplay.kernels.interpreter import ARRAY_DATA, DLPACK_MAJOR
from jitreplay.kernels.intrinsics.objects import (
    add_reference,
    address_of,
    as_result,
    call_for_status,
    call_for_word,
    call_object,
    clear_error,
    copy_dict,
    drop_reference,
    drop_reference_from_any_thread,
    new_instance,
    new_tuple,
    set_dict_item,
    set_instance_dict,
    set_tuple_item,
)
from jitreplay.kernels.intrinsics.primitives import fetch_add, int64s_at, local_ints, start_of, word_at
from jitreplay.kernels.nests import DICT, LEAF, Nodes

# A block starts with a `DLManagedTensorVersioned`, which each of its tensors is made from, and the number that exist.
VERSION, OWNER, DELETER, FLAGS, DATA, DEVICE, KIND, SHAPE, STRIDES, OFFSET, ALIVE, HEADER_WORDS = range(12)

_CPU = 1
_WRITABLE_C_ARRAY = 0x501


class Output(Struct):
    """One of a batch's arrays."""

    offset: int  # in a block
    shape: Int64Array
    strides: Int64Array  # in items
    dtype: object
    kind: int  # its rank and dtype, as DLPack packs them


class TensorMaker(Struct):
    make: int  # the address of `managed_tensor_to_py_object_no_sync`
    deleter: int


class ArrayMaker(Struct):
    make: int  # the address of `PyArray_NewFromDescr`
    set_base: int  # that of `PyArray_SetBaseObject`
    array_class: object
    converts: bool
    convert: object  # what each array is then passed to, if so


class BatchForm(Struct):
    nodes: Nodes
    outputs: tuple[Output, ...]  # the leaves, then the ids and the weights
    maker: Task
    new_tuple: object  # `tuple.__new__`
    batch_class: object
    convert: object
    slots: Int64Array  # the words of a batch that hold its ids, its weights, its ids on the host, and `convert`


@callback
def delete_tensor(record: int) -> None:
    """The record's deleter. torch calls it without the GIL, which only the last tensor has to take."""
    header = int64s_at(record, HEADER_WORDS)
    if fetch_add(header, ALIVE, -1) == 1:
        drop_reference_from_any_thread(header[OWNER])


@kernel
def make_tensor(maker: TensorMaker, output: Output, owner: int, shape: Int64Array) -> int:
    """A new reference, or 0, as `make_array` gives."""
    block, made = word_at(owner, ARRAY_DATA), local_ints()
    header = int64s_at(block, HEADER_WORDS)
    header[VERSION], header[OWNER], header[DELETER], header[DEVICE] = DLPACK_MAJOR, owner, maker.deleter, _CPU
    header[DATA], header[KIND] = block + output.offset, output.kind
    header[SHAPE], header[STRIDES] = start_of(shape), start_of(output.strides)
    if fetch_add(header, ALIVE, 1) == 0:
        add_reference(owner)
    return 0 if call_for_status(maker.make, block, start_of(made)) else made[0]


@kernel
def make_array(maker: ArrayMaker, output: Output, owner: int, shape: Int64Array) -> int:
    dtype, data, rank = address_of(output.dtype), word_at(owner, ARRAY_DATA) + output.offset, len(output.shape)
    add_reference(dtype)
    array = call_for_word(
        maker.make, address_of(maker.array_class), dtype, rank, start_of(shape), 0, data, _WRITABLE_C_ARRAY, 0
    )
    if array == 0:
        return 0
    add_reference(owner)
    call_for_status(maker.set_base, array, owner)  # it fails only for an array that has a base
    if not maker.converts:
        return array
    arguments, converted = new_tuple(1), 0
    if arguments:
        set_tuple_item(arguments, 0, array)
        converted = call_object(address_of(maker.convert), arguments)
    drop_reference(arguments or array)
    return converted


@helper
def _make_output(form: BatchForm, index: int, owner: int, first_axis: int) -> int:
    output, shape = form.outputs[index], local_ints()
    for axis in range(len(output.shape)):
        shape[axis] = output.shape[axis] if axis else first_axis
    return run(form.maker, output, owner, shape)


@helper
def _fill_fields(form: BatchForm, fields: int, owner: int, first_axis: int) -> bool:
    nodes, parents, leaf = form.nodes, local_ints(), 0
    parents[0] = fields
    for node in range(len(nodes.keys)):
        depth, key = nodes.depths[node], nodes.keys[node]
        if nodes.kinds[node] == LEAF:
            obj = _make_output(form, leaf, owner, first_axis)
            leaf += 1
        elif nodes.kinds[node] == DICT:
            obj = copy_dict(nodes.blanks[node])
        else:
            obj = call_object(address_of(form.new_tuple), nodes.blanks[node])
        if obj == 0:
            return False
        parents[depth + 1] = obj
        if key < 0:
            set_tuple_item(parents[depth], ~key, obj)
        else:
            set_dict_item(parents[depth], key, obj)  # the key is there already, so this needs no memory
            drop_reference(obj)
    return True


@kernel
def make_batch(form: BatchForm, owner: int, first_axis: int) -> object:
    """A batch whose arrays have a first axis of this length, if they have one. None if memory ran out."""
    batch, fields = new_instance(address_of(form.batch_class), 0), copy_dict(address_of(form.nodes.root))
    is_made = (batch != 0) & (fields != 0) and _fill_fields(form, fields, owner, first_axis)
    is_made = is_made and set_instance_dict(batch, fields, 0) == 0
    for slot in range(len(form.slots)):
        if is_made:
            if slot < 2:
                obj = _make_output(form, len(form.outputs) - 2 + slot, owner, first_axis)
            else:
                obj = word_at(batch, form.slots[0]) if slot == 2 else address_of(form.convert)
                add_reference(obj)
            int64s_at(batch + 8 * form.slots[slot], 1)[0] = obj
            is_made = obj != 0
    drop_reference(fields)
    if not is_made:
        clear_error()
        drop_reference(batch)
    return as_result(batch if is_made else 0)
