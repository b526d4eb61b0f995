"""Ranges of bytes or slots, as an array of starts and one of stops."""

import numpy as np

from jitreplay.utils.arrays import Ids

Ranges = tuple[Ids, Ids]

_GAP = 2**12  # bytes that cost less to write than to describe
_MANY = 2**12  # ranges
_WIDEST_GAP = 2**18  # bytes that may be bridged to keep the ranges few


def size_of_ranges(ranges: Ranges) -> int:
    starts, stops = ranges
    return int((stops - starts).sum())


def merge_ranges(starts: Ids, stops: Ids, gap: int = _GAP) -> Ranges:
    """The same bytes as ordered ranges that lie more than `gap` apart, or further if they would be very many."""
    starts, stops = starts[starts < stops], stops[starts < stops]
    if not len(starts):
        return starts, stops
    order = np.argsort(starts, kind="stable")
    starts, stops = starts[order], np.maximum.accumulate(stops[order])
    gaps = starts[1:] - stops[:-1]
    if gap and len(gaps) > _MANY:
        gap = max(gap, min(int(np.partition(gaps, -_MANY)[-_MANY]), _WIDEST_GAP))
    return starts[np.append(True, gaps > gap)], stops[np.append(gaps > gap, True)]


def intersect_ranges(a: Ranges, b: Ranges) -> Ranges:
    """The bytes that are in both. The ranges of each are in order, and don't overlap."""
    edges = np.unique(np.concatenate([*a, *b]))
    is_in_both = np.ones(max(len(edges) - 1, 0), bool)
    for starts, stops in (a, b):
        is_in_both &= np.searchsorted(starts, edges[:-1], "right") > np.searchsorted(stops, edges[:-1], "right")
    return merge_ranges(edges[:-1][is_in_both], edges[1:][is_in_both], 0)
