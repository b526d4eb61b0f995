"""Warn of an assignment that looks as if it changed an option, but can't. The value is kept all the same."""

import functools
from collections.abc import Mapping
from typing import Any, ClassVar

from jitreplay.utils.messages import warn_caller

#: Stands for the value of an option that has none, or whose value wasn't kept.
NO_VALUE: Any = object()

_SHORT, _LONG = 4, 7  # letters; the longer a name is, the less likely a similar one is a word of its own


class WatchedOptions:
    """The base of a public class. Private names, and those that a class defines, are assigned with no check.

    Attributes:
        _assignable: The options that are plain attributes, and are read at each use.
        _advice: What to do instead, by option.
    """

    __slots__ = ()

    _assignable: ClassVar[tuple[str, ...]] = ()
    _advice: ClassVar[Mapping[str, str]] = {}

    def _options_in_force(self) -> Mapping[str, Any]:
        """Each option's value, or the range of those that work. It may raise while the object is built, or closed."""
        raise NotImplementedError

    def __setattr__(self, name: str, value: Any) -> None:
        is_free = name[:1] == "_" or name in self._assignable or _is_defined(type(self), name)
        warning = None if is_free else _warning_for(self, name, value)
        super().__setattr__(name, value)
        if warning is not None:
            warn_caller(warning)


def _is_defined(kind: type, name: str) -> bool:
    """Whether a class has a say in the name. A cached property has none: an assignment just hides it."""
    found = getattr(kind, name, NO_VALUE)
    return found is not NO_VALUE and not isinstance(found, functools.cached_property)


def _warning_for(owner: WatchedOptions, name: str, value: Any) -> str | None:
    """It doesn't show the value, so that Python shows it once for a loop."""
    try:
        options = owner._options_in_force()
    except (AttributeError, ValueError):
        return None
    option = _option_meant(name, tuple(options))
    if option is None or _is_same(value, options[option]):
        return None
    kind = type(owner)
    if option in owner._assignable or getattr(getattr(kind, option, None), "fset", None):
        advice = f"Did you mean `{option}`?"
    else:
        advice = owner._advice.get(option, f"`{option}` is fixed once it is made.")
    return f"assigning `{name}` has no effect on a {kind.__name__}. {advice}"


@functools.lru_cache(1024)
def _option_meant(name: str, options: tuple[str, ...]) -> str | None:
    if name in options:
        return name
    return next((option for option in options if _is_near(_letters(name), _letters(option))), None)


def _letters(name: str) -> str:
    return name.lower().replace("_", "")


def _is_near(name: str, option: str) -> bool:
    """Whether a name is a slip for an option's. `meta`, `speed` and `samples` are names of their own."""
    if name == option or len(option) < _SHORT or name[:1] != option[0]:
        return name == option
    if name.removesuffix("s") == option.removesuffix("s"):
        return True
    slips = set()
    for i in range(1, len(option)):
        before, letter, after = option[:i], option[i], option[i + 1 :]
        slips |= {before + letter * 2 + after, before + after[:1] + letter + after[1:]}  # doubled, or swapped
        if len(option) > _SHORT and after:
            slips.add(before + after)  # left out
        if len(option) >= _LONG and after:  # mistyped, or another letter put before it
            slips |= {before + name[i : i + 1] + after, before + name[i : i + 1] + letter + after}
    return name in slips


def _is_same(value: Any, in_force: Any) -> bool:
    if type(value).__name__ == "device" or type(in_force).__name__ == "device":
        value, in_force = str(value), str(in_force)
    if isinstance(in_force, tuple):
        value = tuple(value) if isinstance(value, list | tuple) else (value,)
    try:
        if isinstance(in_force, range):
            return value in in_force
        return value is in_force or bool(value == in_force)
    except Exception:  # a user's own value may compare in any way
        return False
