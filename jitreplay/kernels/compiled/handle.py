"""The Python side of a handle: its routes, its end, and the calls that compiled code leaves to Python."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, Generic, NoReturn, TypeVar

import numpy as np
from numpy.typing import NDArray

from jitreplay.kernels.compiled import entry
from jitreplay.kernels.compiler.arguments import Struct
from jitreplay.kernels.compiler.decorators import IS_COMPILED
from jitreplay.kernels.compiler.tasks import new_task
from jitreplay.kernels.intrinsics.numbers import DTYPES
from jitreplay.kernels.intrinsics.primitives import int64s_at

_H = TypeVar("_H", bound="Handle[Any]")
_Owner = TypeVar("_Owner")

_FAILURES = threading.local()


class CallFailed(Exception):
    """Compiled code can raise only a class that it knows. Making this one raises what the call really failed with."""

    def __init__(self) -> None:
        if (error := vars(_FAILURES).pop("error", None)) is not None:
            raise error
        super().__init__("a call of a handle failed")


class Handle(ABC, Generic[_Owner]):
    """Compiled code holds a reference to it, so it is there for as long as any can call it."""

    def __init__(self, owner: _Owner, methods: int) -> None:
        self._owner: _Owner | None = owner
        self._routes: list[Any] = [None] * methods
        if IS_COMPILED:
            link = entry.Link(
                routes=self._routes, none=None, ask_python=self._answer, failures=_FAILURES, attribute="error"
            )
            self._entry = new_task(entry.enter, link)

    @abstractmethod
    def _serve(self, method: int, arguments: list[Any]) -> Sequence[Any]:
        """Do a call of compiled code, and set its route for next time. Returns the values for its last arguments."""

    def _answer(self, call: int) -> None:
        method, count = int64s_at(call, entry.HEADER).tolist()
        records = int64s_at(call + 8 * entry.HEADER, entry.RECORD * count).reshape(count, entry.RECORD).tolist()
        results = self._serve(method, [_copy_of(record) for record in records])
        for record, result in zip(records[count - len(results) :], results, strict=True):
            _view_of(record)[...] = result

    def _open_owner(self) -> _Owner:
        if (owner := self._owner) is None:
            raise ValueError("this handle's `with` block has ended. Call compiled() again for a new handle.")
        return owner

    def _set_route(self, method: int, kernel: Callable[..., int], job: Struct, lock: Any) -> None:
        if IS_COMPILED:
            self._routes[method] = new_task(kernel, job), lock.acquire, lock.release
        if self._owner is None:  # another thread has just ended the block
            self._drop_routes()

    def _drop_routes(self) -> None:
        self._routes[:] = [None] * len(self._routes)

    def __enter__(self: _H) -> _H:
        self._open_owner()
        return self

    def __exit__(self, *_: object) -> None:
        self._owner = None
        self._drop_routes()
        vars(_FAILURES).clear()  # an error that compiled code caught, whose traceback holds the owner's memory

    def __reduce__(self) -> NoReturn:
        raise TypeError("a handle can't be copied or pickled. Call compiled() where it is needed.")


def _view_of(record: list[int]) -> NDArray[Any]:
    rank, dtype = record[entry.RANK], DTYPES[record[entry.CODE] - 1]
    axes = tuple(int64s_at(record[entry.AXES], 2 * rank).tolist()) if rank else ()
    if 0 in axes[:rank]:
        return np.empty(axes[:rank], dtype)
    layout = {"data": (record[entry.DATA], False), "shape": axes[:rank], "strides": axes[rank:], "typestr": dtype.str}
    return np.asarray(SimpleNamespace(__array_interface__=layout | {"version": 3}))


def _copy_of(record: list[int]) -> Any:
    """A traceback may keep an argument for longer than its memory lasts. What is broadcast stays so, and small."""
    if record[entry.CODE] == 0:
        return None
    view = _view_of(record)
    if view.ndim == 0:
        return view.item()
    copy = view[tuple(slice(None if stride or not view.size else 1) for stride in view.strides)].copy()
    return copy if copy.shape == view.shape else np.broadcast_to(copy, view.shape)
