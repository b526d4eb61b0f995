"""Blocks that become tensors through DLPack's C exchange API, where torch offers it."""

import ctypes
import math
from typing import Any

import numpy as np

from jitreplay.delivery.pool import BlockPool
from jitreplay.kernels import dlpack
from jitreplay.kernels.compiler.decorators import IS_COMPILED, address_of_callback
from jitreplay.kernels.dlpack import TensorSource
from jitreplay.table.plan import Block, Plan

_MAJOR = 1  # of DLPack: the layouts of the table and the records hold while it stays
_MAKER = 4  # a word of `DLPackExchangeAPI`
_CPU = 1
_CODES = {"i": 0, "u": 1, "f": 2, "c": 5, "b": 6}


def find_maker(tensor_class: type) -> int:
    """The address of the function that makes a tensor from a record, or 0 if there is none that kernels can call."""
    capsule = getattr(tensor_class, "__dlpack_c_exchange_api__", None)
    if not IS_COMPILED or type(capsule).__name__ != "PyCapsule":
        return 0
    prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    table = prototype(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dlpack_exchange_api")
    if ctypes.c_uint32.from_address(table).value != _MAJOR:
        return 0
    return ctypes.c_int64.from_address(table + 8 * _MAKER).value


class ExchangePool(BlockPool):
    """Each block's `extra` is its outlet, for the fields, then the ids and the weights. The plan's is their keys."""

    def __init__(self, plan: Plan, maker: int) -> None:
        super().__init__(plan)
        self._maker = maker
        plan.extra = (*(plan.paths if plan.names is None else plan.names), "ids", "weights")

    def _handles(self, block: Block) -> tuple[Any, ...]:
        parts = [*self.plan.shown, self.plan.ids, self.plan.weights]
        records = np.zeros((len(parts), dlpack.RECORD_WORDS), np.int64)
        axes = np.zeros((len(parts), 2, max(len(part.shape) for part in parts)), np.int64)
        for record, (shape, strides), part in zip(records, axes, parts, strict=True):
            count = len(part.shape)
            shape[:count] = part.shape
            strides[:count] = [math.prod(max(n, 1) for n in part.shape[axis + 1 :]) for axis in range(count)]
            record[dlpack.DATA] = block.address + part.offset
            record[dlpack.KIND] = count | _CODES[part.dtype.kind] << 32 | 8 * part.dtype.itemsize << 40 | 1 << 48
            record[dlpack.SHAPE], record[dlpack.STRIDES] = shape.ctypes.data, strides.ctypes.data
        source = block.extra = TensorSource(
            maker=self._maker,
            records=records.ravel(),
            axes=axes.ravel(),
            memory=block.memory,
            made=np.zeros(1, np.int64),
            usage=np.zeros(dlpack.USAGE_WORDS, np.int64),
        )
        source.usage[dlpack.OWNER] = id(source)
        records[:, dlpack.VERSION], records[:, dlpack.DEVICE] = _MAJOR, _CPU
        records[:, dlpack.USAGE] = source.usage.ctypes.data
        records[:, dlpack.DELETER] = address_of_callback(dlpack.delete_tensor)
        return source, block.shown_ids
