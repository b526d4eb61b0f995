"""The ways in which other libraries arrange their steps, each turned into flat columns with a row for each step."""

from typing import Any

from jitreplay.datasets.layouts import d3rlpy, imitation, rllib, tianshou, torchrl
from jitreplay.datasets.layouts.base import Layout
from jitreplay.datasets.request import Request
from jitreplay.datasets.tree import Tree, without

__all__ = ["Layout", "flatten"]


def flatten(source: Any, tree: Tree, request: Request) -> Layout:
    """`tree` holds the columns of `source`. Data of no known library is taken to be flat already."""
    tree = without(tree, request.ignore)
    for library in (tianshou, d3rlpy, imitation, torchrl, rllib):
        if (layout := library.recognise(source, tree, request)) is not None:
            return layout._replace(tree=without(layout.tree, request.ignore))
    return Layout(tree)
