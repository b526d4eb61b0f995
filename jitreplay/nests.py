"""Nests: dicts and tuples, to any depth, around leaves. A leaf's path is the keys and positions that lead to it."""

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


def leaves(nest: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if is_container(nest):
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


def label(path: Path) -> str:
    """How messages name a field: `field 'obs'`, `field 'obs.image'`."""
    return f"field {dotted(path)!r}"


def dotted(path: Path) -> str:
    return ".".join(map(str, path))
