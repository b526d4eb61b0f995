"""An HDF5 group as a tree of columns, none of which leads to another file."""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitreplay.datasets.columns import Deferred, unreadable
from jitreplay.datasets.robots.demonstrations import chunked_column
from jitreplay.datasets.tree import Tree
from jitreplay.utils import nests

OUTSIDE = "leads to another file, which is never read"


def member_of(group: Any, name: str | None) -> Any:
    """None if there is none in this file."""
    import h5py

    if name is None or isinstance(group.get(name, getlink=True), h5py.ExternalLink):
        return None
    member = group.get(name)
    return member if member is not None and member.id.fileno == group.id.fileno else None


def hdf5_tree(group: Any, path: nests.Path = ()) -> Tree:
    import h5py

    if len(path) > nests.MAX_DEPTH:
        raise nests.too_deep(path)
    tree: Tree = {}
    for name in group:
        member = member_of(group, name)
        if isinstance(member, h5py.Group):
            tree[name] = hdf5_tree(member, (*path, name))
        elif not isinstance(member, h5py.Dataset) or member.is_virtual or member.external:
            tree[name] = unreadable(OUTSIDE)
        else:
            tree[name] = Deferred(partial(chunked_column, array=member, read=partial(_read, member)))
    return tree


def _read(array: Any, part: slice) -> NDArray[Any]:
    import h5py

    try:
        return np.array(array.asstr("utf-8")[part], str) if h5py.check_string_dtype(array.dtype) else array[part]
    except (OSError, UnicodeError) as error:
        raise ValueError(f"{array.name!r} can't be read in rows {part.start:,} to {part.stop - 1:,}: {error}") from None
