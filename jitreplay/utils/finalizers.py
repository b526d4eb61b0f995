"""Cleanups that run when their owner is collected."""

import contextvars
import weakref
from collections.abc import Callable
from typing import Any, TypeAlias

Finalizer: TypeAlias = "weakref.finalize[..., Any]"  # noqa: TID251


def when_collected(owner: object, cleanup: Callable[..., object], *arguments: Any) -> Finalizer:
    """`weakref.finalize`, with the cleanup in a context of its own.

    Up to Python 3.11, a collection can start in the middle of `ContextVar.reset`, as at the end of any `np.errstate`
    block. A cleanup that reads the variable then, as every ufunc does, leaves its cache pointing at freed memory.
    """
    return weakref.finalize(owner, _in_new_context, cleanup, *arguments)  # noqa: TID251


def _in_new_context(cleanup: Callable[..., object], *arguments: Any) -> None:
    contextvars.Context().run(cleanup, *arguments)


def finalize_now(finalizer: Finalizer) -> None:
    """Call a finalizer in such a way that it is still due if that is interrupted."""
    if (due := finalizer.peek()) is not None:
        _, function, args, named = due
        function(*args, **named)
        finalizer.detach()
