"""Nests as compiled code has them, where a named tuple stands for each dict."""

import collections
import functools
import keyword
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jitreplay.kernels.extension.buffer import Nest, Numbers
from jitreplay.kernels.intrinsics.numbers import code_of
from jitreplay.utils import nests
from jitreplay.utils.nests import Path, label

_PREFIX = "Arrays of "


@functools.cache
def _tuple_class(names: tuple[str, ...]) -> Any:
    kind: Any = collections.namedtuple("Arrays", names, module=__name__)  # type: ignore[misc]
    kind.__qualname__ = _PREFIX + " ".join(names)
    return kind


def __getattr__(name: str) -> Any:
    """Pickle finds the classes here, and so Numba knows a cached function's batch again in another process."""
    if not name.startswith(_PREFIX):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _tuple_class(tuple(name.removeprefix(_PREFIX).split()))


def as_tuples(nest: Any, function: Callable[[Any], Any]) -> Any:
    """The nest around what the function makes of each leaf."""
    if not nests.is_container(nest):
        return function(nest)
    items = [as_tuples(child, function) for _, child in nests.children(nest)]
    return nests.like(nest, items) if isinstance(nest, tuple) else _tuple_class(tuple(nest))(*items)


def as_dicts(nest: Any, values: Any) -> Any:
    """The values, with a dict for each named tuple where the nest has a dict. Whatever doesn't fit stays as it is."""
    if isinstance(nest, tuple) and isinstance(values, tuple) and len(nest) == len(values):
        return nests.like(values, [as_dicts(*pair) for pair in zip(nest, values, strict=True)])
    if isinstance(nest, Mapping) and isinstance(values, tuple) and hasattr(values, "_fields"):
        values = dict(zip(values._fields, values, strict=True))
    if isinstance(nest, Mapping) and isinstance(values, Mapping):
        return {name: as_dicts(nest.get(name), value) for name, value in values.items()}
    return values


def form_of(nest: Any, lead: int = 0, path: Path = ()) -> Any:
    """What compiled code must know of a nest of things with a shape and a dtype, but for their first `lead` axes."""
    if not nests.is_container(nest):
        if not code_of(nest.dtype) or nest.dtype == np.float16:
            raise ValueError(f"compiled() can't serve {label(path)}, since compiled code has no {nest.dtype} numbers")
        return Numbers(nest.dtype.name, len(nest.shape) - lead)
    names = getattr(nest, "_fields", None) if isinstance(nest, tuple) else tuple(nest)
    for name in () if isinstance(nest, tuple) else nest:
        if not isinstance(name, str) or not name.isidentifier() or keyword.iskeyword(name) or name.startswith("_"):
            raise ValueError(f"compiled() can't serve {label((*path, name))}, since no named tuple can have that name")
    return Nest(names, tuple(form_of(child, lead, (*path, key)) for key, child in nests.children(nest)))
