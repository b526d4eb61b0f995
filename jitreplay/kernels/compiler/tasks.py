"""A kernel and its first argument as one value, which another kernel can run without knowing either.

That is how one call of `sample` runs whichever sampler and views a buffer has, and compiles no others.
"""

from collections.abc import Callable
from typing import Any

from numba import types
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin

from jitreplay.kernels.compiler.arguments import WORD, Struct
from jitreplay.kernels.compiler.decorators import address_of_kernel, bind, emit_call


class Task(Struct):
    """Whoever runs it gives the kernel's other arguments, in exactly their annotated types. It returns an `int`."""

    code: int
    job: Struct
    kernel: object

    def __call__(self, *args: Any) -> int:
        return self.kernel(self.job, *args)  # type: ignore[operator]

    def bound(self, *args: Any) -> Callable[[], int]:
        """A call that enters no Python function."""
        return bind(self.kernel, self.job, *args)  # type: ignore[arg-type]


def new_task(kernel: Callable[..., int], job: Struct) -> Task:
    return Task(code=address_of_kernel(kernel), job=job, kernel=kernel)


def run(task: Task, *args: Any) -> int:
    return task(*args)


def run_at(address: int, *args: Any) -> int:
    """Run the task that lies at an address. Only compiled code can."""
    raise NotImplementedError


def emit_run(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    words = builder.inttoptr(args[0], WORD.as_pointer())
    code, job = builder.load(words), builder.load(builder.gep(words, [WORD(2)]))  # a member takes two words
    kind = context.call_conv.get_function_type(signature.return_type, signature.args)
    return emit_call(context, builder, builder.inttoptr(code, kind.as_pointer()), signature, [job, *args[1:]])


def _register(function: Callable[..., int]) -> None:
    @infer_global(function)
    class Typing(AbstractTemplate):
        def generic(self, args: Any, kws: Any) -> Any:
            return types.int64(*map(types.unliteral, args))

    lower_builtin(function, types.VarArg(types.Any))(emit_run)


_register(run)
_register(run_at)
