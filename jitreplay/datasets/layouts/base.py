"""What a library's module returns from `recognise(source, tree, request)`, where the data is that library's."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jitreplay.datasets.tree import Tree
from jitreplay.utils.arrays import Mask


class Layout(NamedTuple):
    tree: Tree  # columns with a row for each step, oldest first
    stops: Sequence[int] = ()  # rows that don't follow from the row before, whatever the flags say
    bookkeeping: Sequence[str] = ()  # keys of the library's own, which say nothing more about the steps
    warnings: Sequence[str] = ()


def at_last_steps(flags: Any, lengths: Any) -> Mask:
    """A flag for each episode, as one for each step."""
    lengths = np.asarray(lengths)
    found = np.zeros(lengths.sum(), bool)
    found[np.cumsum(lengths)[np.asarray(flags, bool) & (lengths > 0)] - 1] = True
    return found


def ring_runs(start: int, size: int, oldest: int) -> list[tuple[int, int]]:
    """The rows of a ring in order of age. `oldest` counts from `start`."""
    return [(start + oldest, start + size), (start, start + oldest)]
