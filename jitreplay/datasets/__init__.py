"""Offline datasets, streamed into and out of buffers. h5py and Minari are imported only when they are used."""

from jitreplay.datasets.arrays import from_arrays, from_d4rl
from jitreplay.datasets.minari_reader import from_minari
from jitreplay.datasets.minari_writer import to_minari

__all__ = ["from_arrays", "from_d4rl", "from_minari", "to_minari"]
