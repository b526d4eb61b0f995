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

    Every row is stored under the store's own keys, and each episode is cut at its end. Text becomes a `Text`, and
    floats become float32 unless they are declared. The three names match in any case. The rest of `meta` isn't loaded,
    and arrays elsewhere are named in a warning.

    Versions 2 and 3 of the zarr package both work, and format 3 needs version 3. Register another package's codec, such
    as imagecodecs' JPEG 2000, before the load. Beside the buffer, a load holds a few blocks of about 2 MiB, and each
    key's current rows of chunks, up to 128 MiB.

    Args:
        source: The path of a folder or of a zip, which may hold the store inside folders. Or an open group, which
            stays open.
        capacity: By default, what the data needs. With less, the newest steps stay.
        fields: As for `ReplayBuffer`. A key with None is never read, and `"obs/depth"` names a key in a group. A
            declared integer dtype must hold each value exactly.
        into: A buffer to add to and return, instead of a new one. Its open episodes are cut first, and `fields`
            can then only leave keys out.
        options: For the new buffer's constructor. `ends` is `Ends(None, None)`, unless you name the data's own flags.
            With `num_envs`, each episode goes to the env that has had the fewest steps.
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
