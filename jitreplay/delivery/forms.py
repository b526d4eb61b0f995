"""Describe a batch to the kernel that makes it."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from jitreplay.delivery.batch import Batch, slot_words
from jitreplay.fields.intake import int64s, nodes_of
from jitreplay.kernels import batches
from jitreplay.kernels.batches import ArrayMaker, BatchForm, Output, TensorMaker
from jitreplay.kernels.compiler.decorators import IS_COMPILED, address_of_callback, preload
from jitreplay.kernels.compiler.tasks import Task, new_task
from jitreplay.kernels.interpreter import DLPACK_KINDS, MAKE_TENSOR, dlpack_function, table_in
from jitreplay.kernels.intrinsics.primitives import word_at
from jitreplay.table.plan import Part

_NEW_FROM_DESCR, _SET_BASE_OBJECT = 94, 282  # places in numpy's C API, which never change


def array_maker(convert: Callable[[Any], Any] | None = None) -> Task:
    table = table_in(np.empty.__self__._ARRAY_API, None)  # type: ignore[attr-defined]
    maker = ArrayMaker(
        make=word_at(table, _NEW_FROM_DESCR),
        set_base=word_at(table, _SET_BASE_OBJECT),
        array_class=np.ndarray,
        converts=convert is not None,
        convert=convert,
    )
    return new_task(batches.make_array, maker)


def tensor_maker(torch: Any) -> Task:
    make = dlpack_function(torch.Tensor, MAKE_TENSOR)
    if not make or not IS_COMPILED:
        return array_maker(torch.from_numpy)
    return new_task(batches.make_tensor, TensorMaker(make=make, deleter=address_of_callback(batches.delete_tensor)))


def _output(part: Part) -> Output:
    rank, dtype = len(part.shape), part.dtype
    return Output(
        offset=part.offset,
        shape=int64s(part.shape),
        strides=int64s(math.prod(max(size, 1) for size in part.shape[axis + 1 :]) for axis in range(rank)),
        dtype=dtype,
        kind=rank | DLPACK_KINDS.get(dtype.kind, 0) << 32 | 8 * dtype.itemsize % 256 << 40 | 1 << 48,
    )


def batch_form(nest: dict[str, Any], parts: list[Part], maker: Task, convert: Callable[[Any], Any]) -> BatchForm:
    """`parts` has those of the nest's leaves, and then of the ids and the weights."""
    preload(batches.make_batch)
    return BatchForm(
        nodes=nodes_of(nest),
        outputs=tuple(map(_output, parts)),
        maker=maker,
        new_tuple=tuple.__new__,
        batch_class=Batch,
        convert=convert,
        slots=slot_words(),
    )
