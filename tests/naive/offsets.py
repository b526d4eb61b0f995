"""`Offsets`, on a list of the held steps of one episode. `at` is the drawn step's place in it."""

import numpy as np

from tests.naive.nests import map_nests, nest_at, stack, with_nest_at
from tests.naive.varying import blank


def reach(view, nstep):
    """The most steps before a drawn one, and after it, that it may read or wait for."""
    named = [0, *(offset for _, each in view.fields for offset in each)]
    return -min(named), max(max(named) + (nstep.n - 1 if nstep else 0), view.drop_last)


def is_served(view, episode, at, origins):
    """`origins` has the place that each path's offsets count from."""
    places = [origins[path] + offset for path, offsets in view.fields for offset in offsets]
    if at + view.drop_last >= len(episode):
        return False
    if max(places) >= len(episode) and episode[-1].end == "open":
        return False
    return view.edges != "skip" or 0 <= min(places) <= max(places) < len(episode)


def spread(view, row, episode, origins):
    """The row, with each named field read at its offsets."""
    valid = {}
    for path, offsets in view.fields:
        places = [origins[path] + offset for offset in offsets]
        inside = [0 <= place < len(episode) for place in places]
        values = [nest_at(episode[min(max(place, 0), len(episode) - 1)].values, path) for place in places]
        if view.edges == "zero":
            values = [value if is_in else map_nests(blank, value) for value, is_in in zip(values, inside)]
        row = with_nest_at(row, path, stack(values))
        valid = with_nest_at(valid, path, map_nests(lambda _, inside=inside: np.array(inside), values[0]))
    return row | {"valid": valid}
