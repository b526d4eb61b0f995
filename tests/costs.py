"""Measures of a call's cost that don't depend on the clock."""

import sys
import tracemalloc

import pytest
import torch

needs_tensors_in_kernels = pytest.mark.skipif(
    not hasattr(torch.Tensor, "__dlpack_c_exchange_api__"), reason="this torch has no C API for reading a tensor"
)


def peak_bytes(call):
    """The most memory that Python and numpy held for the call at one time."""
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def functions_entered(call):
    """How many functions, of Python or C, were entered from Python."""
    count = 0

    def note(frame, event, argument):
        nonlocal count
        count += event in ("call", "c_call")

    sys.setprofile(note)
    try:
        call()
    finally:
        sys.setprofile(None)
    return count


def python_functions(call):
    """The names of the Python functions that a call enters, but for itself."""
    names = []
    sys.setprofile(lambda frame, event, argument: event == "call" and names.append(frame.f_code.co_name))
    try:
        call()
    finally:
        sys.setprofile(None)
    return names[1:]
