"""Offline datasets, streamed into and out of buffers. Each format's library is imported only when it is used."""

from jitreplay.datasets.arrays import from_arrays, from_d4rl
from jitreplay.datasets.minari_reader import from_minari
from jitreplay.datasets.minari_writer import to_minari
from jitreplay.datasets.robots.lerobot import from_lerobot
from jitreplay.datasets.robots.robomimic import from_robomimic
from jitreplay.datasets.robots.zarr_reader import from_zarr

__all__ = ["from_arrays", "from_d4rl", "from_lerobot", "from_minari", "from_robomimic", "from_zarr", "to_minari"]
