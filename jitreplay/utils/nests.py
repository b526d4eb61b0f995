"""Nests: dicts and tuples, to any depth, around leaves. A leaf's path is the keys and positions that lead to it."""

import collections
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

Path = tuple[str | int, ...]

MAX_DEPTH = 16


def is_container(node: object) -> bool:
    return isinstance(node, dict | tuple | Mapping)


def children(node: Any) -> Iterator[tuple[Any, Any]]:
    return enumerate(node) if isinstance(node, tuple) else iter(node.items())


def like(container: Any, items: list[Any]) -> Any:
    """A container of the same kind and keys around new items. Any mapping becomes a dict."""
    if not isinstance(container, tuple):
        return dict(zip(container, items, strict=True))
    return type(container)(*items) if hasattr(container, "_fields") else tuple(items)


def too_deep(path: Path) -> ValueError:
    return ValueError(f"{label(path[:3])} nests more than {MAX_DEPTH} deep, or holds itself")


def leaves(nest: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if is_container(nest):
        if len(path) > 2 * MAX_DEPTH:  # a step's own limit is checked with its fields
            raise too_deep(path)
        for key, child in children(nest):
            yield from leaves(child, (*path, key))
    else:
        yield path, nest


def map_leaves(function: Callable[[Any], Any], nest: Any) -> Any:
    if not is_container(nest):
        return function(nest)
    return like(nest, [map_leaves(function, child) for _, child in children(nest)])


def fill(nest: Any, values: Iterator[Any]) -> Any:
    """The same nest around other leaves, given in order."""
    return map_leaves(lambda _: next(values), nest)


def at(nest: Any, path: Path) -> Any:
    for key in path:
        nest = nest[key]
    return nest


def put(nest: Any, path: Path, leaf: Any) -> Any:
    """A nest with another leaf. Dicts change in place, and tuples are replaced."""
    child = put(nest[path[0]], path[1:], leaf) if path[1:] else leaf
    if isinstance(nest, tuple):
        return like(nest, [child if key == path[0] else item for key, item in enumerate(nest)])
    nest[path[0]] = child
    return nest


def label(path: Path) -> str:
    """How messages name a field: `field 'obs'`, `field 'obs.image'`."""
    return f"field {dotted(path)!r}"


def dotted(path: Path) -> str:
    return ".".join(map(str, path))


@functools.cache
def named_tuple(name: str, keys: tuple[str, ...]) -> Any:
    """A class for a named tuple whose own class is unknown here. Its instances pickle."""
    base: Any = collections.namedtuple(name, keys, rename=True)  # type: ignore[misc]
    members = {"__slots__": (), "__reduce__": lambda self: (_new_named_tuple, (name, keys, tuple(self)))}
    return type(base.__name__, (base,), members)


def _new_named_tuple(name: str, keys: tuple[str, ...], items: tuple[Any, ...]) -> Any:
    return named_tuple(name, keys)(*items)
