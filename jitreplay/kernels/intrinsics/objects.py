"""Python's C API for kernels. Objects are passed by address, and references are borrowed unless they are called new.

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
_C_TYPES = {WORD: ctypes.c_int64, INT32: ctypes.c_int, _VOID: None}


def _call(function: Any, result: Any, words: tuple[int, ...]) -> int:
    prototype = ctypes.PYFUNCTYPE(_C_TYPES[result], *[ctypes.c_int64] * len(words))
    return prototype(function)(*map(int, words)) or 0


def _emit(builder: Any, function: Any, result: Any, *words: Any) -> Any:
    """Emit a call of a name or an address. Numba's wrappers declare some names with other types, hence the cast."""
    signature = ir.FunctionType(result, [word.type for word in words])
    if isinstance(function, str):
        known = builder.module.globals.get(function)
        function = builder.ptrtoint(known or cgutils.get_or_insert_function(builder.module, signature, function), WORD)
    value = builder.call(builder.inttoptr(function, signature.as_pointer()), words)
    return WORD(0) if result == _VOID else builder.sext(value, WORD)


def _c_api(name: str, result: Any = WORD) -> Callable[..., int]:
    def twin(*words: int) -> int:
        return _call((name, ctypes.pythonapi), result, words)

    emits(twin)(lambda context, builder, *words: _emit(builder, name, result, *words))
    return twin


def _c_pointer(result: Any) -> Callable[..., int]:
    def twin(address: int, *words: int) -> int:
        return _call(int(address), result, words)

    emits(twin)(lambda context, builder, address, *words: _emit(builder, address, result, *words))
    return twin


call_for_word = _c_pointer(WORD)  # the C function at an address, with further words as its arguments
call_for_status = _c_pointer(INT32)  # the same, for one that returns a C int

add_reference = _c_api("Py_IncRef", _VOID)
drop_reference = _c_api("Py_DecRef", _VOID)  # it ignores 0
clear_error = _c_api("PyErr_Clear", _VOID)

length_of = _c_api("PyObject_Size")
dict_item = _c_api("PyDict_GetItem")  # (dict, key): 0 if it lacks the key
tuple_item = _c_api("PyTuple_GetItem")
list_item = _c_api("PyList_GetItem")
as_int64 = _c_api("PyLong_AsLongLongAndOverflow")  # (int, the address of a C int that is set if it doesn't fit)

# These give a new reference, or 0 with an error set.
copy_dict = _c_api("PyDict_Copy")
new_tuple = _c_api("PyTuple_New")
new_instance = _c_api("PyType_GenericAlloc")  # (type, items): all zeros, with no `__new__` or `__init__` run
call_object = _c_api("PyObject_CallObject")  # (function, tuple of arguments)

# These return 0 unless they fail.
set_dict_item = _c_api("PyDict_SetItem", INT32)
set_tuple_item = _c_api("PyTuple_SetItem", INT32)  # (new tuple, index, item): it takes over the item's reference
set_instance_dict = _c_api("PyObject_GenericSetDict", INT32)  # (object, dict, 0)

release_gil = _c_api("PyEval_SaveThread")  # returns what `take_gil_back` needs; only for compiled code
take_gil_back = _c_api("PyEval_RestoreThread", _VOID)

new_lock = _c_api("PyThread_allocate_lock")  # one of the plain locks beneath `threading`, or 0; it is never freed
acquire_lock = _c_api("PyThread_acquire_lock", INT32)  # (lock, whether to wait): whether it was taken
release_lock = _c_api("PyThread_release_lock", _VOID)


def address_of(obj: object) -> int:
    return id(obj)


def as_result(address: int) -> object:
    """A new reference as a kernel's result, or None for 0."""
    result = ctypes.cast(int(address), ctypes.py_object).value if address else None
    drop_reference(address)
    return result


emits(address_of)(lambda context, builder, obj: obj)
emits(as_result)(lambda context, builder, address: address)


def drop_reference_from_any_thread(obj: int) -> None:
    """Take the GIL, if there still is one, and drop a reference."""
    drop_reference(obj)


@emits(drop_reference_from_any_thread)
def _drop_from_any_thread(context: Any, builder: Any, obj: Any) -> None:
    with builder.if_then(builder.icmp_signed("!=", _emit(builder, "Py_IsInitialized", INT32), WORD(0))):
        state = builder.trunc(_emit(builder, "PyGILState_Ensure", INT32), INT32)
        _emit(builder, "Py_DecRef", _VOID, obj)
        _emit(builder, "PyGILState_Release", _VOID, state)


def yield_core() -> None:
    """Let a thread that is waiting for this core have it."""


@emits(yield_core)
def _yield_core(context: Any, builder: Any) -> None:
    if "windows" not in binding.get_process_triple():
        _emit(builder, "sched_yield", INT32)
