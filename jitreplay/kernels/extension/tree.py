"""The methods of a sum tree's handle in compiled code. Each gives a number for a number, and an array for an array."""

import operator
from typing import Any

import numpy as np
from numba import from_dtype, types
from numba.extending import overload, overload_attribute, overload_method

from jitreplay.kernels.compiled.tree import FIND, GET, LARGEST, LENGTH, SAMPLE, TOTAL, UPDATE
from jitreplay.kernels.extension.handles import (
    INLINED,
    HandleType,
    caller,
    in_order,
    rank_of,
    register_handle_type,
    require_numbers,
    require_output,
)


class TreeType(HandleType):
    def __init__(self) -> None:
        super().__init__("tree")


register_handle_type(TreeType)


def _for_each(method: int, given: Any, dtype: Any) -> Any:
    """A method that gives a number of this dtype for each one that it is given."""
    if not rank_of(given):
        call_for_one = caller(method, in_order(1), from_dtype(np.dtype(dtype)))
        return lambda handle, masses: call_for_one(handle, (masses,))
    call = caller(method, in_order(2))

    def for_array(handle, masses):
        result = np.empty(masses.shape, dtype)
        call(handle, (masses, result))
        return result

    return for_array


def _figure(method: int, result: Any) -> Any:
    call = caller(method, [], result)
    return lambda handle: call(handle, ())


@overload_method(TreeType, "update", jit_options=INLINED)
def _update(handle, slots, values):
    require_numbers("slots", slots, "iu")
    require_numbers("values", values, "biuf", [rank_of(slots), 0])
    call = caller(UPDATE, in_order(2))
    return lambda handle, slots, values: call(handle, (slots, values))


@overload_method(TreeType, "find", jit_options=INLINED)
def _find(handle, masses):
    require_numbers("masses", masses, "biuf")
    return _for_each(FIND, masses, np.int64)


@overload(operator.getitem, jit_options=INLINED, strict=False)
def _get(handle, slots):
    if isinstance(handle, TreeType):
        require_numbers("slots", slots, "iu")
        return _for_each(GET, slots, np.float64)


@overload_method(TreeType, "sample", jit_options=INLINED)
def _sample(handle, n, stratified=True):
    if isinstance(stratified, types.Type) and not isinstance(stratified, types.Omitted):
        require_numbers("stratified", stratified, "b", [0])
    call = caller(SAMPLE, in_order(3))

    def into_array(handle, n, stratified=True):
        call(handle, (len(n), bool(stratified), n))
        return n

    def into_new_array(handle, n, stratified=True):
        slots = np.empty(max(int(np.int64(n)), 0), np.int64)
        call(handle, (n, bool(stratified), slots))
        return slots

    if rank_of(n):
        require_output("an array to fill with slots", n, np.dtype(np.int64), 1)
        return into_array
    require_numbers("n", n, "iu")
    return into_new_array


@overload_attribute(TreeType, "total")
def _total(handle):
    return _figure(TOTAL, types.float64)


@overload_attribute(TreeType, "max")
def _largest(handle):
    return _figure(LARGEST, types.float64)


@overload_attribute(TreeType, "capacity")
def _capacity(handle):
    return _figure(LENGTH, types.int64)


@overload(len, jit_options=INLINED)
def _length(handle):
    if isinstance(handle, TreeType):
        return _figure(LENGTH, types.int64)
