"""Nested dicts and tuples of arrays."""

import numpy as np

from tests.naive.varying import is_varying


def map_nests(function, *nests):
    """Apply `function` across the matching leaves of nested dicts and tuples."""
    if isinstance(nests[0], dict):
        return {name: map_nests(function, *(nest[name] for nest in nests)) for name in nests[0]}
    if isinstance(nests[0], tuple):
        return tuple(map_nests(function, *parts) for parts in zip(*nests))
    return function(*nests)


def stack(nests):
    return map_nests(lambda *leaves: np.stack(leaves) if is_varying(leaves[0]) else np.array(leaves), *nests)


def merged(nest, changes):
    """A copy of `nest` with some leaves replaced."""
    if isinstance(changes, dict):
        return nest | {name: merged(nest[name], change) for name, change in changes.items()}
    return changes


def nest_at(nest, path):
    return nest_at(nest[path[0]], path[1:]) if path else nest


def with_nest_at(nest, path, new):
    """A copy of `nest` with `new` at that path of keys, which need not be there yet."""
    return nest | {path[0]: with_nest_at(nest.get(path[0], {}), path[1:], new)} if path else new
