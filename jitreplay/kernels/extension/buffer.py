"""The methods of a buffer's handle in compiled code, and what is checked of their arguments as it compiles."""

import difflib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.core.errors import TypingError
from numba.extending import overload, overload_method

from jitreplay.kernels.compiled.buffer import ADD, END_EPISODE, LENGTH, SAMPLE, UPDATE
from jitreplay.kernels.extension.handles import (
    INLINED,
    HandleType,
    Place,
    caller,
    in_order,
    is_none,
    rank_of,
    register_handle_type,
    require_numbers,
    require_output,
)

_ACCEPTED = {"b": "biu", "i": "biu", "u": "biu", "f": "biuf", "c": "biufc"}  # kinds of number, by a field's kind


class Numbers(NamedTuple):
    dtype: str
    rank: int  # of one step's value, or of one row of a batch

    def __repr__(self) -> str:
        return f"{self.dtype} {self.rank}d" if self.rank else self.dtype


class Nest(NamedTuple):
    names: tuple[str, ...] | None  # None for a plain tuple
    items: tuple[Any, ...]  # each is a `Nest` or `Numbers`

    def __repr__(self) -> str:
        labels = [""] * len(self.items) if self.names is None else [f"{name}: " for name in self.names]
        return f"({', '.join(f'{label}{item!r}' for label, item in zip(labels, self.items, strict=True))})"


class BufferType(HandleType):
    def __init__(self, step: Nest, batch: Nest) -> None:
        self.step, self.batch = step, batch
        super().__init__(f"buffer{step!r} -> {batch!r}")


register_handle_type(BufferType)


def _match(form: Any, kind: Any, name: str, place: Place) -> Iterator[tuple[str, Numbers, Any, Place]]:
    """Each leaf of a form, in order: its name, its form, and the type and the place of its value."""
    if isinstance(form, Numbers):
        yield name, form, kind, place
        return
    if form.names is None:
        if not isinstance(kind, types.BaseTuple) or len(kind) != len(form.items):
            raise TypingError(f"{name} must be a tuple of {len(form.items)}, not {kind}")
        keys = given = tuple(map(str, range(len(kind))))
    elif isinstance(kind, types.BaseNamedTuple):
        keys, given = form.names, tuple(kind.fields)
        _check_names(name, keys, given)
    else:
        raise TypingError(f"{name} must be a named tuple of {list(form.names)}, not {kind}")
    for key, item in zip(keys, form.items, strict=True):
        yield from _match(item, kind[given.index(key)], f"{name}.{key}", (*place, given.index(key)))


def _check_names(name: str, wanted: tuple[str, ...], given: tuple[str, ...]) -> None:
    if unknown := [key for key in given if key not in wanted]:
        hint = "".join(f" Did you mean {close!r}?" for close in difflib.get_close_matches(unknown[0], wanted, 1))
        raise TypingError(f"{name} has {unknown[0]!r}, which is no field: the names are {list(wanted)}.{hint}")
    if missing := [key for key in wanted if key not in given]:
        raise TypingError(f"{name} is missing the field {missing[0]!r}: the names are {list(wanted)}")


def _check_env(env: Any) -> None:
    """Whether one is needed is checked as it runs, so that one function can have a branch for each kind of buffer."""
    if not is_none(env):
        require_numbers("env", env, "iu", [0])


@overload_method(BufferType, "add", jit_options=INLINED)
def _add(handle, step, env=None):
    _check_env(env)
    leaves = list(_match(handle.step, step, "step", (1,)))
    for name, form, kind, _ in leaves:
        require_numbers(name, kind, _ACCEPTED[np.dtype(form.dtype).kind], [form.rank])
    call = caller(ADD, [(0,), *(place for *_, place in leaves)])
    return lambda handle, step, env=None: call(handle, (env, step))


@overload_method(BufferType, "end_episode", jit_options=INLINED)
def _end_episode(handle, env=None):
    _check_env(env)
    call = caller(END_EPISODE, in_order(1))
    return lambda handle, env=None: call(handle, (env,))


@overload_method(BufferType, "sample", jit_options=INLINED)
def _sample(handle, batch, beta=None):
    if not is_none(beta):
        require_numbers("beta", beta, "iuf", [0])
    if not isinstance(batch, types.BaseNamedTuple):
        raise TypingError(f"sample() fills a batch, which handle.new_batch(n) makes, but was given {batch}")
    leaves = list(_match(handle.batch, batch, "batch", (1,)))
    lead = 2 if rank_of(batch[batch.fields.index("ids")]) == 2 else 1
    for name, form, kind, _ in leaves:
        require_output(name, kind, np.dtype(form.dtype), lead + form.rank)
    call = caller(SAMPLE, [(0,), *(place for *_, place in leaves)])
    return lambda handle, batch, beta=None: call(handle, (beta, batch))


@overload_method(BufferType, "update_priorities", jit_options=INLINED)
def _update_priorities(handle, ids, errors):
    require_numbers("ids", ids, "iu")
    require_numbers("errors", errors, "biuf", [rank_of(ids), rank_of(ids) + 1])
    call = caller(UPDATE, in_order(2))
    return lambda handle, ids, errors: call(handle, (ids, errors))


@overload_method(BufferType, "new_batch")
def _new_batch(handle, n):
    raise TypingError("call handle.new_batch(n) from Python, and pass the batch to the compiled function")


@overload(len, jit_options=INLINED)
def _length(handle):
    if isinstance(handle, BufferType):
        call = caller(LENGTH, [], types.int64)
        return lambda handle: call(handle, ())
