"""A dataset as nested dicts around its columns, where a key such as `infos/qpos` is a path."""

from collections.abc import Collection, Mapping
from typing import Any

from jitreplay.utils import nests

Tree = dict[Any, Any]

_LISTED = 50


def tree_of(data: Mapping[Any, Any], path: nests.Path = ()) -> Tree:
    """No array is read."""
    if len(path) > nests.MAX_DEPTH:
        raise nests.too_deep(path)
    tree: Tree = {}
    for key, value in data.items():
        place(tree, key, tree_of(value, (*path, key)) if isinstance(value, Mapping) else value)
    return tree


def place(tree: Tree, key: Any, value: Any) -> None:
    if isinstance(key, tuple):  # as in TorchRL, and in a DataFrame with levels of columns, which pads with ""
        key = key_of(tuple(part for part in key if part != ""))
    *groups, last = key.split("/") if isinstance(key, str) else [key]
    node = tree
    for group in groups:
        node = node.setdefault(group, {}) if isinstance(node, dict) else None
    if not isinstance(node, dict) or last in node:
        raise ValueError(f"key {key!r} overlaps another key, as 'a/b' does 'a': give only one of them")
    node[last] = value


def find(tree: Tree, key: str) -> Any:
    node = tree
    for part in key.split("/"):
        if not isinstance(node, dict) or part not in node:
            raise ValueError(f"there is no key {key!r}: the keys are {listing(leaves(tree))}")
        node = node[part]
    return node


def leaves(tree: Tree) -> dict[str, Any]:
    return {key_of(path): leaf for path, leaf in nests.leaves(tree)}


def without(tree: Tree, keys: Collection[str], path: nests.Path = ()) -> Tree:
    return {
        name: without(node, keys, (*path, name)) if isinstance(node, dict) else node
        for name, node in tree.items()
        if key_of((*path, name)) not in keys
    }


def is_under(key: str, groups: Collection[str]) -> bool:
    """Whether a key is one of these, or lies in one."""
    return any(key == group or key.startswith(f"{group}/") for group in groups)


def key_of(path: nests.Path) -> str:
    return "/".join(map(str, path))


def listing(keys: Collection[str]) -> str:
    shown = list(keys)[:_LISTED]
    return f"{shown} and {len(keys) - _LISTED:,} more" if len(keys) > _LISTED else str(shown)
