"""The `kernel` and `helper` decorators: one signature each, compiled at first use, cached on disk."""

import functools
import hashlib
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np
from llvmlite import binding
from numba import config, njit, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.core.typing.templates import make_concrete_template
from numba.extending import lower_builtin, overload

from jitreplay.kernels.compiler.arguments import check_argument, numba_type
from jitreplay.kernels.compiler.pipeline import OPTIONS, ShortPipeline, compile_for_inlining, without_collections

F = TypeVar("F", bound=Callable[..., Any])

IS_COMPILED = not config.DISABLE_JIT
IS_CHECKED = bool(config.BOUNDSCHECK)
THREADS = int(config.NUMBA_NUM_THREADS)  # by default, the cores that this process may use


@functools.cache
def build_id() -> str:
    """Identify all kernel sources, the flags and the processor.

    Numba's cache would miss a change to a helper in another file. And where different processors share a folder, two
    that write one index at the same time could each be given the other's code.
    """
    processor = binding.get_host_cpu_name(), config.CPU_NAME, config.CPU_FEATURES, get_host_cpu_features()
    digest = hashlib.sha256(f"{config.BOUNDSCHECK} {object.__basicsize__} {processor}".encode())
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:12]


def _signature(function: Callable[..., Any]) -> Any:
    *parameters, result = map(numba_type, function.__annotations__.values())
    return result(*parameters)


def emit_call(context: Any, builder: Any, callee: Any, signature: Any, args: Any) -> Any:
    """Call compiled code by Numba's convention. Only a bounds check can raise there."""
    status, result = context.call_conv.call_function(builder, callee, signature.return_type, signature.args, args)
    if context.enable_boundscheck:
        with cgutils.if_unlikely(builder, status.is_error):
            context.call_conv.return_status_propagate(builder, status)
    return result


def _callable_type(name: str, signature: Any, find_symbol: Callable[[Any], str]) -> Any:
    """The type under which compiled code calls a function. Its arguments are cast to the signature's."""
    key = object()  # Numba keeps it on a class, where Python 3.13 warns of a `Kernel` and 3.14 binds one

    @lower_builtin(key, types.VarArg(types.Any))
    def lower(context: Any, builder: Any, _: Any, args: Any) -> Any:
        kind = context.call_conv.get_function_type(signature.return_type, signature.args)
        callee = cgutils.get_or_insert_function(builder.module, kind, find_symbol(context))
        return emit_call(context, builder, callee, signature, args)

    return types.Function(make_concrete_template(name, key, [signature]))


class Helper:
    """A function that is inlined into the kernels that call it."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    @functools.cached_property
    def _numba_type_(self) -> Any:
        signature = _signature(self.function)
        compiled = compile_for_inlining(self.function, signature)

        def link(context: Any) -> str:
            context.add_linking_libs([compiled.library])
            return str(compiled.fndesc.llvm_func_name)

        return _callable_type(self.function.__name__, signature, link)


class Kernel(functools.partial):  # type: ignore[type-arg]
    """A function that compiles, or loads from the cache, at its first call.

    Later calls go straight to the machine code, past Numba's dispatch on argument types. With bounds checks on,
    the arguments' types are checked too. Other kernels call that same code, so it is compiled once.

    Attributes:
        address: That of the machine code, once it is loaded, or 0 if nothing is compiled.
    """

    def __new__(cls, function: Callable[..., Any], **options: bool) -> "Kernel":
        self = super().__new__(cls, lambda *args: self.load()(*args))
        functools.update_wrapper(self, function)
        vars(self).update(function=function, _options=OPTIONS | options, _lock=threading.RLock(), _loaded=False)
        return self

    function: Callable[..., Any]
    address = 0
    _options: dict[str, Any]
    _lock: Any
    _loaded: bool

    def load(self) -> Callable[..., Any]:
        """Compile now, so that no later call has to. Returns what Python calls."""
        with self._lock:
            if not self._loaded:
                call = np.errstate(all="ignore")(self.function) if config.DISABLE_JIT else self._link()
                if config.BOUNDSCHECK:
                    call = functools.partial(_call_checked, call, list(self.function.__annotations__.values())[:-1])
                self.__setstate__((call, (), None, vars(self)))  # type: ignore[attr-defined]
                self._loaded = True
        return self.func

    @property
    def _symbol(self) -> str:
        return f"{self.function.__module__}.{self.function.__name__}"

    @functools.cached_property
    def _numba_type_(self) -> Any:
        return _callable_type(self._symbol, _signature(self.function), lambda context: self._symbol)

    def _link(self) -> Any:
        for callee in _kernels_called_by(self.function):
            callee.load()
        with without_collections():
            call = self._compile()
        (self.compiled,) = self._dispatcher.overloads.values()
        self.address = self.compiled.library.get_pointer_to_function(self.compiled.fndesc.llvm_func_name)
        binding.add_symbol(self._symbol, self.address)
        return call

    def _compile(self) -> Any:
        function, options = self.function, self._options | {"pipeline_class": ShortPipeline}
        function.__qualname__ = f"{function.__name__}_{build_id()}"  # this names the cache's files
        try:
            self._dispatcher = njit(cache=True, **options)(function)
            return self._dispatcher.compile(_signature(function))
        except Exception:
            # The cache has no writable folder, is full or is damaged. Any other error comes up again below.
            self._dispatcher = njit(**options)(function)
        return self._dispatcher.compile(_signature(function))


def _kernels_called_by(function: Callable[..., Any]) -> Iterator[Kernel]:
    for name in function.__code__.co_names:
        callee = function.__globals__.get(name)
        if isinstance(callee, Kernel):
            yield callee
        elif isinstance(callee, Helper):
            yield from _kernels_called_by(callee.function)


def _call_checked(call: Callable[..., Any], annotations: list[Any], *args: object) -> Any:
    for value, annotation in zip(args, annotations, strict=True):
        check_argument(value, annotation)
    return call(*args)


def kernel(function: F) -> F:
    """Make a function that Python calls, with positional arguments, and that kernels call by its plain name."""
    return cast(F, Kernel(function))


def nogil_kernel(function: F) -> F:
    """Make a kernel that lets other threads run when Python calls it."""
    return cast(F, Kernel(function, nogil=True))


def callback(function: F) -> F:
    """Make a `nogil_kernel` that C can call too, from any thread. Its arguments are integers."""
    return cast(F, Kernel(function, nogil=True, no_cfunc_wrapper=False))


def helper(function: F) -> F:
    """Make a function that only kernels call. It is inlined, and its arguments are cast to their annotations."""
    return function if config.DISABLE_JIT else cast(F, Helper(function))


def overload_later(function: Callable[..., Any], load: Callable[[], Callable[..., Any]]) -> None:
    """Let users' compiled code call a function, by the overload that `load` gives once some does."""
    options = {"fastmath": False}  # or a caller's option would be inherited
    overload(function, jit_options=options, strict=False)(lambda *args, **named: load()(*args, **named))


def preload(*kernels: Callable[..., Any]) -> None:
    """Compile kernels whose first call could otherwise come in mid-training."""
    for each in kernels:
        cast(Kernel, each).load()


def bind(function: Callable[..., Any], *args: object) -> Callable[..., Any]:
    """A kernel with its first arguments given. A call of the result enters no Python function."""
    return functools.partial(cast(Kernel, function).load(), *args)


def address_of_kernel(function: Callable[..., Any]) -> int:
    preload(function)
    return cast(Kernel, function).address


def address_of_callback(function: Callable[..., Any]) -> int:
    preload(function)
    compiled = cast(Kernel, function).compiled
    return int(compiled.library.get_pointer_to_function(compiled.fndesc.llvm_cfunc_wrapper_name))
