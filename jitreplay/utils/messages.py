"""Values and counts as the words of a message."""

import sys
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

_SHOWN = 80  # characters
_BRACKETS: dict[type, str] = {list: "[]", tuple: "()", dict: "{}"}


def describe(value: object) -> str:
    """A short form of a value, for an error message."""
    if isinstance(value, np.generic):
        value = value if value.dtype.kind in "mM" else value.item()
    text = ""
    for piece in _pieces(value):
        text += piece
        if len(text) > _SHOWN:
            return text[: _SHOWN - 3] + "..."
    return text


def _pieces(value: Any) -> Iterator[str]:
    """A `repr` bit by bit, since the whole of a container may be endless."""
    if isinstance(value, int) and value.bit_length() > 256:
        yield f"an integer of {value.bit_length()} bits"
    elif brackets := _BRACKETS.get(type(value)):
        yield brackets[0]
        for position, item in enumerate(value):
            yield ", " if position else ""
            yield from _pieces(item)
            if type(value) is dict:
                yield ": "
                yield from _pieces(value[item])
        yield ",)" if type(value) is tuple and len(value) == 1 else brackets[1]
    else:
        try:
            yield repr(value)
        except Exception:
            yield f"a {type(value).__name__}"


def count_of(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def printable(text: str) -> str:
    """A name from a file may hold a terminal's control codes, which are shown as escapes."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def warn_caller(message: str) -> None:
    """Warn, pointing at the line that called into the package."""
    frame, level = sys._getframe(), 1
    while frame.f_back is not None and frame.f_globals.get("__name__", "").startswith("jitreplay."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
