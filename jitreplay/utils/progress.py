"""A line on standard error that follows a long save or load."""

import contextlib
import sys
import time
from collections.abc import Callable
from typing import Any

from jitreplay.utils.memory import format_bytes
from jitreplay.utils.messages import describe

QUIET_SECONDS = 2.0  # nothing is shown for a job that is shorter
_REDRAW, _NEW_LINE = 0.2, 10.0  # seconds between updates: in place, and in a log


class Progress:
    """`choice` is True for the line, False for nothing, or a function of the bytes done and the bytes in all."""

    def __init__(self, what: str = "", choice: bool | Callable[[int, int], Any] = False) -> None:
        if not isinstance(choice, bool) and not callable(choice):
            raise TypeError(f"progress must be True, False or a function of (done, total), not {describe(choice)}")
        self._what, self._choice = what, choice
        self._done = self._total = 0
        self._began = time.monotonic()
        self._due = self._began + QUIET_SECONDS
        self._shown = False

    def expect(self, nbytes: int) -> None:
        self._total += nbytes

    def advance(self, nbytes: int) -> None:
        if not nbytes:
            return
        self._done += nbytes
        if callable(self._choice):
            self._choice(self._done, self._total)
        elif self._choice and time.monotonic() >= self._due:
            self._show(f"{format_bytes(self._done)} of {format_bytes(self._total)} ({self._done / self._total:.0%})")

    def _show(self, state: str, end: str = "") -> None:
        with contextlib.suppress(AttributeError, OSError, ValueError):  # there may be no stream, or a closed one
            in_place = sys.stderr.isatty() or "ipykernel" in sys.modules
            self._due, self._shown = time.monotonic() + (_REDRAW if in_place else _NEW_LINE), True
            line = f"{self._what}: {state}"
            sys.stderr.write(f"\r{line:{len(self._what) + 32}}{end}" if in_place else f"{line}\n")
            sys.stderr.flush()

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, error: object, *_: object) -> None:
        if self._shown:
            seconds = time.monotonic() - self._began
            self._show("failed" if error else f"{format_bytes(self._done)} in {seconds:.1f} s", end="\n")
