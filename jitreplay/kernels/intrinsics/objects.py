"""Python's C API for kernels. Objects are passed by address, and references are borrowed.

All of it needs the GIL, except the locks and `drop_reference_from_any_thread`.
"""

import ctypes
from collections.abc import Callable
from typing import Any

from llvmlite import binding, ir
from numba.core import cgutils

from jitreplay.kernels.compiler.arguments import WORD
from jitreplay.kernels.intrinsics.primitives import INT32, emits

_VOID = ir.VoidType()


def _call(name: str, *words: int, result: Any = ctypes.c_int64) -> Any:
    return ctypes.PYFUNCTYPE(result, *[ctypes.c_int64] * len(words))((name, ctypes.pythonapi))(*map(int, words))


def _emit(builder: Any, name: str, result: Any, *words: Any) -> Any:
    """Emit a call by address, since Numba's wrappers declare some of these names with other types."""
    signature = ir.FunctionType(result, [word.type for word in words])
    function = builder.module.globals.get(name) or cgutils.get_or_insert_function(builder.module, signature, name)
    return builder.call(builder.bitcast(function, signature.as_pointer()), words)


def _stands_for(twin: Callable[..., Any], name: str, result: Any = WORD) -> None:
    def emit(context: Any, builder: Any, *words: Any) -> Any:
        value = _emit(builder, name, result, *words)
        return builder.sext(value, WORD) if result == INT32 else value

    emits(twin)(emit)


def address_of(obj: object) -> int:
    return id(obj)


def dict_item(mapping: int, key: int) -> int:
    """A dict's value, or 0 if it lacks the key."""
    return _call("PyDict_GetItem", mapping, key)


def set_dict_item(mapping: int, key: int, value: int) -> int:
    """Returns 0 unless it fails."""
    return _call("PyDict_SetItem", mapping, key, value, result=ctypes.c_int)


def tuple_item(items: int, index: int) -> int:
    return _call("PyTuple_GetItem", items, index)


def length_of(container: int) -> int:
    return _call("PyObject_Size", container)


def as_int64(integer: int, overflow: int) -> int:
    """A Python integer's value. The C int at the address `overflow` is set to whether it didn't fit."""
    return _call("PyLong_AsLongLongAndOverflow", integer, overflow)


def clear_error() -> None:
    _call("PyErr_Clear", result=None)


def add_reference(obj: int) -> None:
    _call("Py_IncRef", obj, result=None)


def drop_reference(obj: int) -> None:
    _call("Py_DecRef", obj, result=None)


def drop_reference_from_any_thread(obj: int) -> None:
    """Take the GIL, if there still is one, and drop a reference."""
    drop_reference(obj)


def new_lock() -> int:
    """One of the plain locks beneath `threading`, or 0. It is never freed."""
    return _call("PyThread_allocate_lock")


def acquire_lock(lock: int, wait: int) -> int:
    """Returns whether the lock was taken."""
    return _call("PyThread_acquire_lock", lock, wait, result=ctypes.c_int)


def release_lock(lock: int) -> None:
    _call("PyThread_release_lock", lock, result=None)


def yield_core() -> None:
    """Let a thread that is waiting for this core have it."""


emits(address_of)(lambda context, builder, obj: obj)
_stands_for(dict_item, "PyDict_GetItem")
_stands_for(set_dict_item, "PyDict_SetItem", INT32)
_stands_for(tuple_item, "PyTuple_GetItem")
_stands_for(length_of, "PyObject_Size")
_stands_for(as_int64, "PyLong_AsLongLongAndOverflow")
_stands_for(clear_error, "PyErr_Clear", _VOID)
_stands_for(add_reference, "Py_IncRef", _VOID)
_stands_for(drop_reference, "Py_DecRef", _VOID)
_stands_for(acquire_lock, "PyThread_acquire_lock", INT32)
_stands_for(release_lock, "PyThread_release_lock", _VOID)


@emits(drop_reference_from_any_thread)
def _drop_from_any_thread(context: Any, builder: Any, obj: Any) -> None:
    with builder.if_then(builder.icmp_signed("!=", _emit(builder, "Py_IsInitialized", INT32), INT32(0))):
        state = _emit(builder, "PyGILState_Ensure", INT32)
        _emit(builder, "Py_DecRef", _VOID, obj)
        _emit(builder, "PyGILState_Release", _VOID, state)


@emits(yield_core)
def _yield_core(context: Any, builder: Any) -> None:
    if "windows" not in binding.get_process_triple():
        _emit(builder, "sched_yield", INT32)
