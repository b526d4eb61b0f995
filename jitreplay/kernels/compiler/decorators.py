"""The `kernel` and `helper` decorators: one signature each, compiled at first use, cached on disk."""

import functools
import hashlib
import inspect
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np
from numba import config, njit, types

from jitreplay.kernels.compiler.arguments import check_argument, numba_type

F = TypeVar("F", bound=Callable[..., Any])

# Kernels allocate nothing, so they need no reference counts, and they never divide by zero.
_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True, "no_rewrites": True}

IS_COMPILED = not config.DISABLE_JIT
IS_CHECKED = bool(config.BOUNDSCHECK)
THREADS = int(config.NUMBA_NUM_THREADS)  # by default, the cores that this process may use


def _annotations(function: Callable[..., Any]) -> list[Any]:
    return [parameter.annotation for parameter in inspect.signature(function).parameters.values()]


@functools.cache
def _build_id() -> str:
    """Identify all kernel sources and flags. Numba's cache would miss a change to a helper in another file."""
    digest = hashlib.sha256(f"{config.BOUNDSCHECK} {object.__basicsize__}".encode())
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:12]


class Kernel(functools.partial):  # type: ignore[type-arg]
    """A function that compiles, or loads from the cache, at its first call.

    Later calls go straight to the machine code, past Numba's dispatch on argument types. With bounds checks on,
    the arguments' types are checked too.
    """

    def __new__(cls, function: Callable[..., Any], **options: bool) -> "Kernel":
        self = super().__new__(cls, lambda *args: self.load()(*args))
        functools.update_wrapper(self, function)
        vars(self).update(_function=function, _options=_OPTIONS | options, _lock=threading.Lock(), _loaded=False)
        return self

    _function: Callable[..., Any]
    _options: dict[str, Any]
    _lock: threading.Lock
    _loaded: bool

    def load(self) -> Callable[..., Any]:
        """Compile now, so that no later call has to."""
        with self._lock:
            if not self._loaded:
                call = np.errstate(all="ignore")(self._function) if config.DISABLE_JIT else self._compile()
                if config.BOUNDSCHECK:
                    call = functools.partial(_call_checked, call, _annotations(self._function))
                self.__setstate__((call, (), None, vars(self)))  # type: ignore[attr-defined]
                self._loaded = True
        return self.func

    @functools.cached_property
    def _numba_type_(self) -> Any:
        """Another kernel that calls this one inlines it, like a helper."""
        return types.Dispatcher(self._inlined)

    @functools.cached_property
    def _inlined(self) -> Callable[..., Any]:
        return helper(self._function)

    def _compile(self) -> Any:
        function = self._function
        function.__qualname__ = f"{function.__name__}_{_build_id()}"  # this names the cache's files
        signature = tuple(map(numba_type, _annotations(function)))
        try:
            self.dispatcher = njit(cache=True, **self._options)(function)
            return self.dispatcher.compile(signature)
        except Exception:
            # The cache has no writable folder, is full or is damaged. Any other error comes up again below.
            self.dispatcher = njit(**self._options)(function)
        return self.dispatcher.compile(signature)


def _call_checked(call: Callable[..., Any], annotations: list[Any], *args: object) -> Any:
    for value, annotation in zip(args, annotations, strict=True):
        check_argument(value, annotation)
    return call(*args)


def kernel(function: F) -> F:
    """Make a function that Python calls, with positional arguments. It holds the GIL."""
    return cast(F, Kernel(function))


def nogil_kernel(function: F) -> F:
    """Make a kernel that lets other threads run."""
    return cast(F, Kernel(function, nogil=True))


def callback(function: F) -> F:
    """Make a `nogil_kernel` that C can call too, from any thread. Its arguments are integers and structs."""
    return cast(F, Kernel(function, nogil=True, no_cfunc_wrapper=False))


@functools.cache
def address_of_callback(function: Callable[..., Any]) -> int:
    preload(function)
    (compiled,) = cast(Kernel, function).dispatcher.overloads.values()
    return int(compiled.library.get_pointer_to_function(compiled.fndesc.llvm_cfunc_wrapper_name))


def preload(*kernels: Callable[..., Any]) -> None:
    """Compile kernels whose first call could otherwise come in mid-training."""
    for each in kernels:
        cast(Kernel, each).load()


def helper(function: F) -> F:
    """Make a function that kernels call. It is inlined, and its arguments are cast to their annotations."""
    if config.DISABLE_JIT:
        return function
    dispatcher: Any = njit(no_cpython_wrapper=True, forceinline=True, **_OPTIONS)(function)
    resolve = dispatcher.get_call_template
    # Numba would otherwise compile it again for each constant that it is called with.
    dispatcher.get_call_template = lambda args, kws: resolve(tuple(map(numba_type, _annotations(function))), {})
    return cast(F, dispatcher)
