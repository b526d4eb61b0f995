"""`from_zarr`, which reads Diffusion Policy's layout."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from jitreplay.buffer.replay import ReplayBuffer
from jitreplay.datasets.robots.demonstrations import spelled_as
from jitreplay.datasets.robots.flat import FlatDemonstrations
from jitreplay.datasets.robots.loader import Loader
from jitreplay.datasets.robots.zarr_store import open_store
from jitreplay.datasets.tree import is_under, leaves, listing
from jitreplay.utils.messages import warn_caller


def from_zarr(
    source: Any,
    *,
    capacity: int | float | None = None,
    fields: Mapping[str, Any] | None = None,
    into: ReplayBuffer | None = None,
    **options: Any,
) -> ReplayBuffer:
    """A buffer of the arrays in a Zarr store's `data`, with the episodes that `meta/episode_ends` gives.

    Args:
        source: The path of a folder or a zip, or an open group, which stays open.
        capacity: By default, what the data needs. With less, the newest steps stay.
        fields: As for `ReplayBuffer`. A key with None is never read.
        into: A buffer to add to and return, instead of a new one.
        options: For the new buffer's constructor. `ends` is `Ends(None, None)` by default.
    """
    loader = Loader(into, capacity, fields, options)
    with ExitStack() as files:
        tree = open_store(source, files)
        arrays = leaves(tree)
        data, ends = spelled_as("data", tree), spelled_as("meta/episode_ends", arrays)
        ends = ends or spelled_as("episode_ends", arrays)
        if data is None or ends is None or not isinstance(tree[data], dict):
            raise ValueError(
                "Diffusion Policy's layout has a group 'data' and an array 'meta/episode_ends', but the store's arrays "
                f"are {listing(arrays)}. For another layout, use from_arrays(mapping, episode_ends=)."
            )
        steps = FlatDemonstrations("the Zarr store", tree[data], f"key {ends!r}", arrays[ends], loader.fields)
        if unread := [key for key in arrays if not is_under(key, [data, ends, spelled_as("meta", tree) or ends])]:
            warn_caller(f"the arrays {listing(unread)} lie outside {data!r}, so they aren't loaded")
        return loader.fill(steps)
