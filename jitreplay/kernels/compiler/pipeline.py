"""Numba's compiler, less the work that kernels don't need. This about halves the wait at a first use."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import binding
from numba.core import codegen, compiler, config, registry, typed_passes, untyped_passes
from numba.core.compiler_lock import global_compiler_lock

from jitreplay.kernels.compiler.passes import ChooseBetweenIntegers, RefuseWidening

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
    typed_passes.InlineOverloads,
    # A variable keeps one type, and holds no reference to drop.
    untyped_passes.ReconstructSSA,
    typed_passes.PreLowerStripPhis,
    typed_passes.IRLegalization,
)


class _Library(codegen.JITCodeLibrary):
    def _optimize_functions(self, module: Any) -> None:
        """The passes over the whole module do all of this again."""
        module.data_layout = str(self.codegen.target_data)

    def _optimize_final_module(self) -> None:
        """Numba's has a first round that only serves to prune reference counts."""
        options = binding.create_pipeline_tuning_options(speed_level=int(config.OPT))
        options.loop_vectorization, options.slp_vectorization = bool(config.LOOP_VECTORIZE), bool(config.SLP_VECTORIZE)
        builder = binding.create_pass_builder(self.codegen._tm, options)
        builder.getModulePassManager().run(self._final_module, builder)


class _InlinedLibrary(_Library):
    """Code that is only ever linked into its callers, so only they are optimised and turned into machine code."""

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class ShortPipeline(compiler.CompilerBase):
    def define_pipelines(self) -> list[Any]:
        state = self.state
        if state.library is None:
            state.library = _Library(state.targetctx.codegen(), state.func_id.func_qualname)
            state.library.enable_object_caching()
        manager = compiler.DefaultPassBuilder.define_nopython_pipeline(state)
        manager.passes = [each for each in manager.passes if each[0] not in _NEEDLESS]
        manager.add_pass_after(ChooseBetweenIntegers, untyped_passes.IRProcessing)
        manager.add_pass_after(RefuseWidening, typed_passes.NopythonTypeInference)
        manager.finalize()
        return [manager]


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
