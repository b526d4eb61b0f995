"""Python's C API for kernels that hold the GIL. Objects are passed by address, and references are borrowed."""

import ctypes
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from jitreplay.kernels.arguments import WORD
from jitreplay.kernels.primitives import Emitter, emits


def _call(name: str, *words: int) -> int:
    prototype = ctypes.PYFUNCTYPE(*[ctypes.c_int64] * (len(words) + 1))
    return int(prototype((name, ctypes.pythonapi))(*map(int, words)))


def _emit_call(name: str) -> Emitter:
    def emit(context: Any, builder: Any, *words: Any) -> Any:
        function = cgutils.get_or_insert_function(builder.module, ir.FunctionType(WORD, [WORD] * len(words)), name)
        return builder.call(function, words)

    return emit


def address_of(obj: object) -> int:
    return id(obj)


def dict_item(mapping: int, key: int) -> int:
    """A dict's value, or 0 if it lacks the key."""
    return _call("PyDict_GetItem", mapping, key)


def tuple_item(items: int, index: int) -> int:
    return _call("PyTuple_GetItem", items, index)


def length_of(container: int) -> int:
    return _call("PyObject_Size", container)


def as_int64(integer: int, overflow: int) -> int:
    """A Python integer's value. The C int at the address `overflow` is set to whether it didn't fit."""
    return _call("PyLong_AsLongLongAndOverflow", integer, overflow)


emits(address_of)(lambda context, builder, obj: obj)
emits(dict_item)(_emit_call("PyDict_GetItem"))
emits(tuple_item)(_emit_call("PyTuple_GetItem"))
emits(length_of)(_emit_call("PyObject_Size"))
emits(as_int64)(_emit_call("PyLong_AsLongLongAndOverflow"))
