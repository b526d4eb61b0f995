"""Changes that are whole or not at all, wherever a signal's handler runs or raises.

CPython runs a handler at a function's entry, after a call and at a loop's back edge, and never inside C or a kernel.
So `with` is safe on the locks of `threading`, and not on a context manager that is written in Python.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar, cast

from numpy.typing import NDArray

T = TypeVar("T")

#: A call that is yet to be made, and enters no Python function: a bound kernel, or a `partial` of a function in C.
Change = Callable[[], Any]


def set_items(target: Any, index: Any, value: Any) -> Change:
    return partial(operator.setitem, target, index, value)


def set_attributes(target: object, **values: Any) -> Change:
    """It goes past a `__setattr__`, and keeps the old values alive, since their finalizers may be in Python too."""
    change: Any = partial(list, map(partial(object.__setattr__, target), values, values.values()))
    change.old = [getattr(target, name, None) for name in values]
    return cast(Change, change)


def commit(*changes: Change) -> list[Any]:
    """Make the changes in order, with no point between them where a handler could run. Returns their results."""
    return list(map(partial.__call__, changes))  # type: ignore[arg-type]


def with_cleanup(work: Callable[[], T], cleanup: Callable[[], object]) -> T:
    """`try` and `finally`, where an interrupted cleanup starts again.

    So `cleanup` must be right however far `work` has come, and however far it has come itself.
    """
    try:
        return work()
    finally:
        try:
            cleanup()
        except BaseException:
            cleanup()
            raise


def finish(work: Callable[[], object]) -> None:
    """Do work that may be done twice. Once it has begun, an interrupt is raised only after it has ended."""
    try:
        work()
    except BaseException:
        work()
        raise


class TakenBackError(ValueError):
    """A refusal for which a `Journal` takes everything back."""


class Journal:
    """Takes back what an interrupted call has changed in place, where that can't be built aside."""

    def __init__(self) -> None:
        self._notes: list[tuple[NDArray[Any], NDArray[Any]]] | None = None

    def note(self, array: NDArray[Any]) -> None:
        """Say that an array is about to change. Outside `run`, this does nothing."""
        if self._notes is not None:
            self._notes.append((array, array.copy()))

    def run(self, work: Callable[[], tuple[T, list[Change]]]) -> T:
        """Do some work, and commit the changes that it returns with its result.

        An ordinary error takes nothing back, so that a draw that a user's function fails on doesn't come up for ever.
        """
        outer = self._notes
        try:
            self._notes = []
            result, changes = work()
            commit(*changes, partial(self._notes.clear))
            return result
        except BaseException as error:
            if isinstance(error, TakenBackError) or not isinstance(error, Exception):
                self.take_back()
            raise
        finally:
            self._notes = outer

    def take_back(self) -> None:
        commit(*(set_items(array, ..., old) for array, old in reversed(self._notes or ())))

    def as_before(self, look: Callable[[], T]) -> T:
        """Let a signal's handler see the arrays as they were before the call that it has interrupted."""
        if not self._notes:
            return look()
        again = [set_items(array, ..., array.copy()) for array, _ in self._notes]

        def look_back() -> T:
            self.take_back()
            return look()

        return with_cleanup(look_back, lambda: commit(*again))


class HoldsBuffer:
    """The base of a class whose own attributes must change together with a buffer inside it.

    It calls `_settle` before it gives its state away.
    """

    _rest: Callable[[], None] | None = None

    def _change(self, work: Callable[[], object], rest: Callable[[], None]) -> None:
        """Change the buffer, and then do the `rest`, which looks whether it has changed, and may be done twice."""
        attributes = vars(self)
        try:
            attributes["_rest"] = rest
            with_cleanup(work, rest)
        finally:
            attributes["_rest"] = None

    def _settle(self) -> dict[str, Any]:
        """In a signal's handler, do the rest of the call that it has interrupted. Returns the attributes to keep."""
        if self._rest is not None:
            self._rest()
        return {name: value for name, value in vars(self).items() if name != "_rest"}
