"""A handle as a value in compiled code, and the instructions of a call of one."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.errors import TypingError
from numba.core.imputils import lower_constant
from numba.extending import NativeValue, box, intrinsic, models, register_model, unbox
from numba.np.numpy_support import as_dtype

from jitreplay.kernels.compiled.entry import AXES, CODE, COUNT, DATA, HEADER, METHOD, RANK, RECORD
from jitreplay.kernels.compiled.handle import CallFailed
from jitreplay.kernels.compiler.arguments import WORD
from jitreplay.kernels.compiler.decorators import build_id
from jitreplay.kernels.compiler.tasks import emit_run
from jitreplay.kernels.intrinsics.numbers import code_of

Place = tuple[int, ...]  # the positions that lead to a value in nested tuples

#: For the overloads of methods, whose arguments then cost no reference counts.
INLINED = {"forceinline": True}

_KINDS = {"b": "bools", "iu": "integers", "biu": "integers or bools", "iuf": "real numbers", "biuf": "real numbers"}
_CONSTANTS: list[object] = []  # the handles that are part of compiled code, which is never freed


class HandleType(types.Type):
    """Its name holds the kernels' version, so a user's cached function is never run against other kernels."""

    def __init__(self, name: str) -> None:
        super().__init__(f"jitreplay.{name}[{build_id()}]")


class _HandleModel(models.StructModel):
    def __init__(self, manager: Any, kind: HandleType) -> None:
        members = [("meminfo", types.MemInfoPointer(types.voidptr)), ("handle", types.pyobject), ("entry", types.int64)]
        super().__init__(manager, kind, members)


def register_handle_type(kind: type[HandleType]) -> None:
    register_model(kind)(_HandleModel)
    unbox(kind)(_unbox_handle)
    box(kind)(_box_handle)
    lower_constant(kind)(_constant_handle)


def _unbox_handle(kind: HandleType, obj: Any, c: Any) -> Any:
    value, task = cgutils.create_struct_proxy(kind)(c.context, c.builder), c.pyapi.object_getattr_string(obj, "_entry")
    with c.builder.if_then(cgutils.is_not_null(c.builder, task)):
        value.entry, value.handle = c.pyapi.long_as_longlong(task), obj
        value.meminfo = c.pyapi.nrt_meminfo_new_from_pyobject(cgutils.get_null_value(cgutils.voidptr_t), obj)
        c.pyapi.decref(task)
    return NativeValue(value._getvalue(), is_error=cgutils.is_null(c.builder, task))


def _box_handle(kind: HandleType, value: Any, c: Any) -> Any:
    handle = cgutils.create_struct_proxy(kind)(c.context, c.builder, value).handle
    c.pyapi.incref(handle)
    c.context.nrt.decref(c.builder, kind, value)
    return handle


def _constant_handle(context: Any, builder: Any, kind: HandleType, handle: Any) -> Any:
    """A global or a closure's variable. Numba doesn't cache a function that holds such an address."""
    _CONSTANTS.append(handle)
    value = cgutils.create_struct_proxy(kind)(context, builder)
    value.handle = builder.bitcast(context.add_dynamic_addr(builder, id(handle), "a handle"), value.handle.type)
    value.entry = WORD(int(handle._entry))
    return value._getvalue()


def is_none(kind: Any) -> bool:
    return kind is None or isinstance(kind, types.NoneType | types.Omitted)


def dtype_of(kind: Any) -> np.dtype[Any] | None:
    """That of a number or an array of numbers."""
    item = types.unliteral(kind.dtype if isinstance(kind, types.Array) else kind)
    return as_dtype(item) if isinstance(item, types.Number | types.Boolean) else None


def rank_of(kind: Any) -> int:
    return kind.ndim if isinstance(kind, types.Array) else 0


def axes(rank: int) -> str:
    return "no axes" if rank == 0 else "1 axis" if rank == 1 else f"{rank} axes"


def require_numbers(name: str, kind: Any, kinds: str, ranks: Sequence[int] | None = None) -> None:
    """Refuse all but a number or an array whose dtype is of one of these kinds, in numpy's letters."""
    dtype = dtype_of(kind)
    if dtype is None or not code_of(dtype):
        raise TypingError(f"{name} must be a number or an array of numbers, not {kind}")
    if dtype.kind not in kinds:
        raise TypingError(f"{name} takes {_KINDS[kinds]}, but the value is {dtype}")
    if ranks is not None and rank_of(kind) not in ranks:
        raise TypingError(f"{name} needs {axes(ranks[0])}, but the value has {axes(rank_of(kind))}")


def require_output(name: str, kind: Any, dtype: np.dtype[Any], rank: int) -> None:
    """Refuse all but an array that bytes can be copied into."""
    if not isinstance(kind, types.Array) or dtype_of(kind) is None or (dtype_of(kind), kind.ndim) != (dtype, rank):
        raise TypingError(f"{name} must be an array of {dtype} with {axes(rank)}, not {kind}")
    if kind.layout != "C" or not kind.mutable or not kind.aligned:
        raise TypingError(f"{name} must be writable and contiguous, not {kind}. Numba makes global arrays read-only.")


def _emit_record(context: Any, builder: Any, kind: Any, value: Any) -> dict[int, Any]:
    if is_none(kind):
        return dict.fromkeys(range(RECORD), WORD(0))
    if isinstance(kind, types.Array):
        array = context.make_array(kind)(context, builder, value)
        lengths = [*cgutils.unpack_tuple(builder, array.shape), *cgutils.unpack_tuple(builder, array.strides)]
        data, shape = array.data, _emit_words(builder, lengths)
    else:
        data = cgutils.alloca_once_value(builder, context.get_value_as_data(builder, kind, value))
        shape = WORD(0)
    code = code_of(as_dtype(types.unliteral(getattr(kind, "dtype", kind))))
    return {DATA: builder.ptrtoint(data, WORD), CODE: WORD(code), RANK: WORD(rank_of(kind)), AXES: shape}


def _emit_words(builder: Any, words: list[Any]) -> Any:
    """Put words on the stack, and give their address."""
    memory = cgutils.alloca_once(builder, ir.ArrayType(WORD, len(words)))
    for i, word in enumerate(words):
        builder.store(word, cgutils.gep_inbounds(builder, memory, 0, i))
    return builder.ptrtoint(memory, WORD)


def caller(method: int, places: Sequence[Place], result: Any = None) -> Any:
    """A function of a handle and a tuple, which calls a method with the values at these places in that tuple.

    It returns a number of the type `result`, if there is one.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        records = []
        for place in places:
            kind, value = signature.args[1], args[1]
            for position in place:
                kind, value = kind[position], builder.extract_value(value, position)
            records.append(_emit_record(context, builder, kind, value))
        if result is not None:
            records.append(_emit_record(context, builder, result, context.get_constant(result, 0)))
        header = {METHOD: WORD(method), COUNT: WORD(len(records))}
        words = [header[i] for i in range(HEADER)] + [record[i] for record in records for i in range(RECORD)]
        entry = cgutils.create_struct_proxy(signature.args[0])(context, builder, args[0]).entry
        is_done = emit_run(
            context, builder, types.int64(types.int64, types.int64), [entry, _emit_words(builder, words)]
        )
        with cgutils.if_unlikely(builder, cgutils.is_null(builder, is_done)):
            context.call_conv.return_user_exc(builder, CallFailed, ())
        if result is None:
            return context.get_dummy_value()
        return builder.load(builder.inttoptr(records[-1][DATA], context.get_value_type(result).as_pointer()))

    @intrinsic
    def call(typing: Any, handle: Any, arguments: Any) -> Any:
        return (types.none if result is None else result)(handle, arguments), emit

    return call


def in_order(count: int) -> list[Place]:
    return [(position,) for position in range(count)]
