"""Values that vary in length. Each is one item of an array of objects, so that steps stack as they always do."""

import numpy as np


class Varying:
    """`value` is an array or a str."""

    def __init__(self, value):
        self.value = value

    def __repr__(self):
        return f"{self.value!r:.80}"


def is_varying(leaf):
    return np.asarray(leaf).dtype == object


def map_varying(function, leaf):
    """Like a numpy scalar, one value by itself has no array around it."""
    return np.frompyfunc(lambda item: Varying(function(item.value)), 1, 1)(leaf)


def blank(leaf):
    """What stands at padding: zeros, or values of length 0."""
    return map_varying(lambda value: value[:0], leaf) if is_varying(leaf) else np.zeros_like(leaf)
