"""Numba's compiler, less the work that kernels don't need. This about halves the wait at a first use."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from numba.core import codegen, compiler, registry, untyped_passes
from numba.core.compiler_lock import global_compiler_lock

# Kernels allocate nothing, so they need no reference counts, and they never divide by zero.
OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True, "no_rewrites": True}

# No kernel has a closure, a `with`, a `raise` or a loop over mixed types.
_NEEDLESS = (
    untyped_passes.WithLifting,
    untyped_passes.InlineClosureLikes,
    untyped_passes.RewriteDynamicRaises,
    untyped_passes.MakeFunctionToJitFunction,
    untyped_passes.InlineInlinables,
    untyped_passes.FindLiterallyCalls,
    untyped_passes.LiteralUnroll,
    untyped_passes.LiteralPropagationSubPipelinePass,
)


class ShortPipeline(compiler.CompilerBase):
    def define_pipelines(self) -> list[Any]:
        manager = compiler.DefaultPassBuilder.define_nopython_pipeline(self.state)
        manager.passes = [each for each in manager.passes if each[0] not in _NEEDLESS]
        manager.finalize()
        return [manager]


class _InlinedLibrary(codegen.JITCodeLibrary):
    """Code that is only ever linked into its callers, so only they are optimised and turned into machine code."""

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


@global_compiler_lock
def compile_for_inlining(function: Callable[..., Any], signature: Any) -> Any:
    target, flags = registry.cpu_target, compiler.Flags()
    inlined = {"nopython": True, "forceinline": True, "no_cpython_wrapper": True}
    target.options.parse_as_flags(flags, OPTIONS | inlined)
    flags.no_compile = True
    library = _InlinedLibrary(target.target_context.codegen(), function.__name__)
    contexts = target.typing_context, target.target_context
    return compiler.compile_extra(
        *contexts, function, signature.args, signature.return_type, flags, {}, library, ShortPipeline
    )


@contextmanager
def without_collections() -> Iterator[None]:
    """A compilation makes so many objects that looking for garbage among them takes a good part of its time."""
    was_enabled = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()
