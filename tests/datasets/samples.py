"""A small dataset, and what a load of it holds."""

import numpy as np

import jitreplay as jr


def d4rl(*without, **changes):
    """Three episodes: one terminates, one times out, and the file ends in the third."""
    data = {
        "observations": [10, 11, 20, 21, 22, 30, 31],
        "actions": [0, 1, 2, 3, 4, 5, 6],
        "rewards": [1, 2, 3, 4, 5, 6, 7],
        "next_observations": [11, 12, 21, 22, 23, 31, 32],
        "terminals": [0, 1, 0, 0, 0, 0, 0],
        "timeouts": [0, 0, 0, 0, 1, 0, 0],
    } | changes
    return {key: np.array(value, np.float64) for key, value in data.items() if key not in without}


def ends(buffer):
    return buffer.episodes()[["length", "end"]].tolist()


def contents(buffer):
    steps = jr.utils.nests.leaves(dict(buffer.get(buffer.ids()).numpy()))
    return {path: (array.dtype, array.shape, array.tobytes()) for path, array in steps}


def online(capacity=100, **options):
    buffer = jr.ReplayBuffer(capacity, **options)
    buffer.add(obs=1.0, action=0.0, reward=0, next_obs=2.0, terminated=False, truncated=False)
    return buffer


ENDS = [(2, "terminated"), (3, "truncated"), (2, "cut")]
SHORTER = [(2, "terminated"), (2, "truncated"), (1, "cut")]
