"""Steps that follow from their env and time by plain arithmetic, and ways to compare batches."""

import hashlib
from collections.abc import Mapping

import numpy as np


def steps_at(time, env=0):
    """Episodes are 11 steps long and end both ways by turns. Each `obs` is the last one, moved on by a frame."""
    time, env = np.broadcast_arrays(np.asarray(time, np.int64), np.asarray(env, np.int64))
    frames = np.zeros((*time.shape, 4, 8), np.uint8)
    frames[..., 0] = (time[..., None] + np.arange(4)) % 251
    frames[..., 1] = env[..., None]
    phase = (time + 3 * env) % 22
    return {
        "obs": frames[..., :3, :],
        "action": time * 10 + env,
        "reward": np.asarray((time * 7 + env) % 9 / 4 - 1, np.float32),
        "next_obs": frames[..., 1:, :],
        "terminated": phase == 10,
        "truncated": phase == 21,
        "desired_goal": np.full(time.shape, -1, np.int64),
        "next_achieved_goal": time + 1,
    }


def priorities_of(numbers):
    """Eighths from 0.125 to 12.125, with ties."""
    return (np.asarray(numbers) * 37 % 97 + 1) / 8


def arrays_of(nest, path=""):
    """Each leaf with its path, in order. A batch's ids and weights come first."""
    if hasattr(nest, "unpack"):
        nest = {"ids": nest.ids, "weights": nest.weights, **nest}
    elif hasattr(nest, "to_dict"):  # a TensorDict, whose keys have no set order
        nest = {key: nest[key] for key in sorted(nest.keys())}
    elif hasattr(nest, "_asdict"):
        nest = {name: child for name, child in nest._asdict().items() if child is not None}
    elif isinstance(nest, tuple | list):
        nest = dict(enumerate(nest))
    if isinstance(nest, Mapping):
        for key, child in nest.items():
            yield from arrays_of(child, f"{path}/{key}")
    else:
        yield path, nest.numpy() if hasattr(nest, "numpy") else np.asarray(nest)


def digest(nest):
    """It covers each leaf's name, place, dtype, shape and bytes."""
    sha = hashlib.sha256()
    for path, array in arrays_of(nest):
        assert not array.dtype.hasobject, path
        sha.update(f"{path} {array.dtype.str} {array.shape}".encode())
        sha.update(array.tobytes())
    return sha.hexdigest()[:24]
