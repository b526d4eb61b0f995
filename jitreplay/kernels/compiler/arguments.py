"""What a kernel can take: numbers, flat arrays, Python objects, and structs of those and of other structs.

Numba's own array type carries strides, a reference count and wrap-around for negative indices. Kernels need
none of them, and would pay for them in every call, loop and compilation. So a kernel sees a flat, contiguous
numpy array as a pointer and a length, which supports `a[i]`, `a[i] = x` and `len(a)` and honours
`NUMBA_BOUNDSCHECK`.
"""

import operator
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, TypeVar, get_args, get_origin

import numpy as np
from llvmlite import ir
from numba import from_dtype, types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, AttributeTemplate, infer_getattr, infer_global
from numba.extending import NativeValue, box, lower_builtin, lower_getattr_generic, models, register_model, unbox
from numpy.typing import NDArray

if TYPE_CHECKING:
    from typing_extensions import dataclass_transform
else:

    def dataclass_transform(**_: object) -> Any:
        return lambda cls: cls


WORD = ir.IntType(64)
OBJECT_BODY = object.__basicsize__ // 8  # the word of a Python object at which its own members start

ByteArray = Annotated[NDArray[np.uint8], np.uint8]
Int64Array = Annotated[NDArray[np.int64], np.int64]
Int32Array = Annotated[NDArray[np.int32], np.int32]
Float64Array = Annotated[NDArray[np.float64], np.float64]
Float32Array = Annotated[NDArray[np.float32], np.float32]

_S = TypeVar("_S", bound="Struct")


@dataclass_transform(kw_only_default=True, frozen_default=True)
class Struct(int):
    """A fixed bundle of numbers, arrays and other structs, which costs a kernel call no more than one integer.

    Members are declared as annotations, and may be tuples of one kind of struct too. The instance's integer value is
    the address of their packed form, and it keeps them alive. The members can't be replaced; the arrays' contents can
    change. No two kinds of struct have the same name.
    """

    members: ClassVar[dict[str, Any]] = {}
    packed: ClassVar[tuple[NDArray[np.int64], ...]]  # each instance has its own

    def __init_subclass__(cls) -> None:
        cls.members = dict(cls.__annotations__)

    def __new__(cls: type[_S], **values: Any) -> _S:
        words, tables = np.zeros((len(cls.members), 2), np.int64), []
        for word, (name, annotation) in zip(words, cls.members.items(), strict=True):
            value = values[name]
            check_argument(value, annotation)
            if annotation is object:
                word[0] = id(value)
            elif isinstance(value, tuple):
                tables.append(np.array(value, np.int64))
                word[:] = tables[-1].ctypes.data, len(value)
            elif isinstance(value, np.ndarray):
                word[:] = value.ctypes.data, len(value)
            else:
                word.view(np.float64 if annotation is float else np.int64)[0] = value
        self = int.__new__(cls, words.ctypes.data)
        vars(self).update(values, packed=(words, *tables))
        return self

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"the members of a {type(self).__name__} are fixed")

    def __reduce__(self) -> Any:
        raise TypeError(f"a {type(self).__name__} holds addresses in this process, so it can't be copied")


def check_argument(value: object, annotation: Any) -> None:
    """Raise unless a kernel may take `value` as an argument with this annotation."""
    if get_origin(annotation) is Annotated:
        fits = (
            isinstance(value, np.ndarray)
            and value.dtype == get_args(annotation)[1]
            and value.ndim == 1
            and value.flags.c_contiguous
            and value.flags.aligned
        )
    elif get_origin(annotation) is tuple:
        fits = isinstance(value, tuple) and all(isinstance(item, get_args(annotation)[0]) for item in value)
    else:
        fits = isinstance(value, {int: (int, np.integer), float: (int, float)}.get(annotation, annotation))
    if not fits:
        raise TypeError(f"a kernel expected {annotation}, but was given {value!r}")


def numba_type(annotation: Any) -> Any:
    """The Numba type for an annotation of a kernel's argument or result, or of a struct's member."""
    if annotation is None:
        return types.none
    if get_origin(annotation) is tuple:
        return FlatType(numba_type(get_args(annotation)[0]))
    if get_origin(annotation) is Annotated:
        return FlatType(from_dtype(np.dtype(get_args(annotation)[1])))
    if issubclass(annotation, Struct):
        members = {name: numba_type(member) for name, member in annotation.members.items()}
        return StructType(annotation.__name__, members)
    return {int: types.int64, float: types.float64, bool: types.boolean, object: ObjectType()}[annotation]


class FlatType(types.Type):
    def __init__(self, item: Any) -> None:
        self.item = item
        super().__init__(f"flat[{item}]")


class StructType(types.Type):
    def __init__(self, name: str, members: dict[str, Any]) -> None:
        self.members = members
        super().__init__(f"jitreplay.{name}")


class ObjectType(types.Type):
    def __init__(self) -> None:
        super().__init__("jitreplay.object")


@register_model(FlatType)
class _FlatModel(models.PrimitiveModel):
    def __init__(self, manager: Any, flat: FlatType) -> None:
        item = manager.lookup(flat.item).get_data_type()
        super().__init__(manager, flat, ir.LiteralStructType([item.as_pointer(), WORD]))


@register_model(StructType)
@register_model(ObjectType)
class _AddressModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, WORD)


def make_flat(context: Any, builder: Any, flat: FlatType, data: Any, length: Any) -> Any:
    """Emit a flat array from a pointer or an address, and a length."""
    layout = context.get_value_type(flat)
    convert = builder.inttoptr if data.type == WORD else builder.bitcast
    value = builder.insert_value(layout(ir.Undefined), convert(data, layout.elements[0]), 0)
    return builder.insert_value(value, length, 1)


def item_pointer(context: Any, builder: Any, array: Any, index: Any, count: Any = None) -> Any:
    """Emit the address of `array[index]`. With bounds checks on, `count` items from there must exist."""
    if context.enable_boundscheck:
        length = builder.extract_value(array, 1)
        if count is None:
            cgutils.do_boundscheck(context, builder, index, length)
        else:
            for edge in (index, count, builder.add(index, count)):
                cgutils.do_boundscheck(context, builder, edge, builder.add(length, WORD(1)))
    return builder.gep(builder.extract_value(array, 0), [index], inbounds=True)


@unbox(FlatType)
def _unbox_flat(flat: FlatType, obj: Any, c: Any) -> Any:
    """The items' address and that of the shape lie where numpy's C API has always had them."""
    words = c.builder.bitcast(obj, WORD.as_pointer())
    data, shape = (c.builder.load(c.builder.gep(words, [WORD(OBJECT_BODY + i)])) for i in (0, 2))
    length = c.builder.load(c.builder.inttoptr(shape, WORD.as_pointer()))
    return NativeValue(make_flat(c.context, c.builder, flat, data, length))


@unbox(StructType)
def _unbox_struct(struct: StructType, obj: Any, c: Any) -> Any:
    """`PyLong_AsLongLong` goes byte by byte for a number as large as an address."""
    convert = cgutils.get_or_insert_function(c.builder.module, ir.FunctionType(WORD, [obj.type]), "PyLong_AsSize_t")
    return NativeValue(c.builder.call(convert, [obj]))


@unbox(ObjectType)
def _unbox_object(kind: ObjectType, obj: Any, c: Any) -> Any:
    return NativeValue(c.builder.ptrtoint(obj, WORD))


@box(ObjectType)
def _box_object(kind: ObjectType, address: Any, c: Any) -> Any:
    """A kernel's result is a new reference, or 0 for None."""
    result = cgutils.alloca_once_value(c.builder, c.builder.inttoptr(address, c.pyapi.pyobj))
    with c.builder.if_then(cgutils.is_null(c.builder, address)):
        c.builder.store(c.pyapi.make_none(), result)
    return c.builder.load(result)


@infer_global(operator.getitem)
class _GetItem(AbstractTemplate):
    def generic(self, args: Any, kws: Any) -> Any:
        if isinstance(args[0], FlatType) and isinstance(args[1], types.Integer):
            return args[0].item(args[0], types.int64)


@infer_global(operator.setitem)
class _SetItem(AbstractTemplate):
    def generic(self, args: Any, kws: Any) -> Any:
        if isinstance(args[0], FlatType) and isinstance(args[1], types.Integer):
            return types.none(args[0], types.int64, args[0].item)


@infer_global(len)
class _Length(AbstractTemplate):
    def generic(self, args: Any, kws: Any) -> Any:
        if isinstance(args[0], FlatType):
            return types.int64(args[0])


@infer_getattr
class _MemberTyping(AttributeTemplate):
    key = StructType

    def generic_resolve(self, struct: StructType, name: str) -> Any:
        return struct.members.get(name)


@lower_builtin(operator.getitem, FlatType, types.Integer)
def _get_item(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.load(item_pointer(context, builder, *args))


@lower_builtin(operator.setitem, FlatType, types.Integer, types.Any)
def _set_item(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    builder.store(args[2], item_pointer(context, builder, *args[:2]))
    return context.get_dummy_value()


@lower_builtin(len, FlatType)
def _length(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.extract_value(args[0], 1)


@lower_getattr_generic(StructType)
def _member(context: Any, builder: Any, struct: StructType, address: Any, name: str) -> Any:
    def word(offset: int) -> Any:
        position = WORD(2 * list(struct.members).index(name) + offset)
        value = builder.load(builder.gep(builder.inttoptr(address, WORD.as_pointer()), [position]))
        value.set_metadata("invariant.load", builder.module.add_metadata([]))  # so that it leaves loops
        return value

    member = struct.members[name]
    if isinstance(member, FlatType):
        return make_flat(context, builder, member, word(0), word(1))
    if member == types.boolean:
        return builder.trunc(word(0), ir.IntType(1))
    return builder.bitcast(word(0), context.get_value_type(member))
