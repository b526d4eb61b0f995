"""What kernels must know of this process to read users' values where they lie, as a C extension would.

Each assumption about an object's layout is tried first. Where one fails, Python reads those values instead.
"""

import ctypes
import functools
import sys
from collections import OrderedDict
from typing import Any

import numpy as np

from jitreplay.kernels.compiler.arguments import OBJECT_BODY, Float64Array, Int64Array, Struct
from jitreplay.kernels.intrinsics.numbers import BFLOAT16, BOOL, DTYPES, FLOAT64, code_of
from jitreplay.kernels.intrinsics.primitives import bytes_at, float64s_at, int64s_at, word_at

# Words of a Python object, and of numpy's array and dtype.
REFERENCES, TYPE = 0, OBJECT_BODY - 1
ARRAY_DATA, ARRAY_RANK, ARRAY_SHAPE, ARRAY_STRIDES, ARRAY_DTYPE = (OBJECT_BODY + i for i in (0, 1, 2, 3, 5))
DTYPE_LETTERS = OBJECT_BODY + 1  # its kind, character and byte order, and in the high half its number
LOW_HALF = 0xFFFFFFFF
DTYPE_NUMBERS = 24  # those of dtypes that other packages define are higher

# The words of `Interpreter.torch`: the tensor's class, DLPack's function that describes one, the word of a tensor that
# points to its C++ object, the word of that which holds its dispatch keys, and those keys for the two plain kinds.
TENSOR, DESCRIBE, CPP_WORD, KEYS_WORD, PLAIN_KEYS, INFERENCE_KEYS, TORCH_WORDS = range(7)

DLPACK_MAJOR = 1  # the layouts of its table and its records hold while this stays
DLPACK_KINDS = {"i": 0, "u": 1, "f": 2, "V": 4, "c": 5, "b": 6}
MAKE_TENSOR, DESCRIBE_TENSOR = 4, 5  # words of `DLPackExchangeAPI`

EXACT = 2.0**53  # a float64 holds every integer below it


class Interpreter(Struct):
    """Addresses of types and constants, and tables of dtypes."""

    array: int
    integer: int
    boolean: int
    none: int
    list: int
    tuple: int
    dict: int
    ordered_dict: int
    scalars: Int64Array  # types that hold their value right after the header
    scalar_codes: Int64Array
    numpy_codes: Int64Array  # a dtype's code, by its number
    dlpack_codes: Int64Array  # the same, by 32 times DLPack's kind plus the size
    torch: Int64Array  # zeros until `learn_torch`
    # By code.
    sizes: Int64Array
    lowest: Float64Array  # the integers that it holds, as far as they are exact
    highest: Float64Array


def _describe_interpreter() -> Interpreter:
    scalars = {float: FLOAT64} | {dtype.type: code_of(dtype) for dtype in DTYPES if code_of(dtype)}
    numpy_codes, dlpack_codes = np.zeros(DTYPE_NUMBERS, np.int64), np.zeros(256, np.int64)
    for char in "?" + np.typecodes["AllInteger"] + np.typecodes["AllFloat"]:
        numpy_codes[np.dtype(char).num] = code_of(np.dtype(char))
    for dtype in DTYPES:
        dlpack_codes[32 * DLPACK_KINDS[dtype.kind] + dtype.itemsize] = code_of(dtype) or BFLOAT16
    ranges = [(0, 0), *((np.iinfo(dtype).min, np.iinfo(dtype).max) for dtype in DTYPES[: BOOL - 1]), (0, 1)]
    lowest, highest = np.clip(np.array(ranges, np.float64), -EXACT, EXACT).T.copy()
    return Interpreter(
        array=id(np.ndarray),
        integer=id(int),
        boolean=id(bool),
        none=id(None),
        list=id(list),
        tuple=id(tuple),
        dict=id(dict),
        ordered_dict=id(OrderedDict),
        scalars=np.array([id(kind) for kind in scalars], np.int64),
        scalar_codes=np.array(list(scalars.values()), np.int64),
        numpy_codes=numpy_codes,
        dlpack_codes=dlpack_codes,
        torch=np.zeros(TORCH_WORDS, np.int64),
        sizes=np.array([0, *(dtype.itemsize for dtype in DTYPES)], np.int64),
        lowest=lowest,
        highest=highest,
    )


def _layout_is_known() -> bool:
    """Whether this interpreter and this numpy lay their objects out as the constants above say."""
    if sys.implementation.name != "cpython" or sys.byteorder != "little" or sys.maxsize != 2**63 - 1:
        return False
    array, number, scalar = np.zeros((2, 3), np.float32), 1.5, np.float64(1.5)
    words, letters = int64s_at(id(array), ARRAY_DTYPE + 1), id(array.dtype) + 8 * DTYPE_LETTERS
    found = [words[TYPE], words[ARRAY_DATA], words[ARRAY_RANK] & LOW_HALF, words[ARRAY_DTYPE]]
    return (
        found == [id(np.ndarray), array.ctypes.data, 2, id(array.dtype)]
        and bytes(bytes_at(letters, 3)) == b"ff="
        and word_at(letters, 0) >> 32 == array.dtype.num
        and all(float64s_at(id(each) + 8 * OBJECT_BODY, 1)[0] == number for each in (number, scalar))
    )


INTERPRETER = _describe_interpreter()
AVAILABLE = _layout_is_known()


def table_in(capsule: Any, name: bytes | None) -> int:
    """The address of the table of C functions that a capsule holds."""
    prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    return int(prototype(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name))


def dlpack_function(tensor_class: type, word: int) -> int:
    """The address of a function of DLPack's C exchange API, or 0 if this torch doesn't offer it."""
    capsule = getattr(tensor_class, "__dlpack_c_exchange_api__", None)
    if type(capsule).__name__ != "PyCapsule":
        return 0
    table = table_in(capsule, b"dlpack_exchange_api")
    return word_at(table, word) if word_at(table, 0) & LOW_HALF == DLPACK_MAJOR else 0


@functools.cache
def learn_torch(torch: Any) -> None:
    """Let kernels read plain CPU tensors from now on.

    DLPack describes a negated view, a tensor of implicit zeros or a transform's wrapper as if its memory held its
    values. Their dispatch keys tell them from the plain ones.
    """
    describe = dlpack_function(torch.Tensor, DESCRIBE_TENSOR)
    if not describe or not AVAILABLE:
        return
    with torch.inference_mode(False):
        plain = torch.from_numpy(np.zeros(1))
    with torch.inference_mode():
        inferred = torch.from_numpy(np.zeros(1))
    keys = [torch._C._dispatch_keys(tensor).raw_repr() for tensor in (plain, inferred)]
    in_python, in_cpp = int64s_at(id(plain), OBJECT_BODY + 2).tolist(), int64s_at(plain._cdata, 22).tolist()
    if type(plain) is torch.Tensor and plain._cdata in in_python and in_cpp.count(keys[0]) == 1:
        words = in_python.index(plain._cdata), in_cpp.index(keys[0])
        INTERPRETER.torch[:] = id(torch.Tensor), describe, *words, *keys
