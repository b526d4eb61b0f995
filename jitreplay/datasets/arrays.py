"""`from_arrays` and `from_d4rl`, which read flat columns from a mapping, an .npz or an HDF5 file."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any
from zipfile import BadZipFile, ZipFile

from numpy.lib.npyio import NpzFile

from jitreplay.buffer.replay import ReplayBuffer
from jitreplay.datasets import npz
from jitreplay.datasets.target import Target
from jitreplay.datasets.transitions import Transitions
from jitreplay.storage.disk import as_path
from jitreplay.utils.extras import needed_by
from jitreplay.utils.messages import describe


def from_arrays(
    source: Mapping[str, Any] | str | os.PathLike[str],
    *,
    capacity: int | float | None = None,
    fields: Mapping[str, Any] | None = None,
    into: ReplayBuffer | None = None,
    names: Mapping[str, str | None] | None = None,
    extras: str | Sequence[str] = (),
    max_episode_steps: int | float | None = None,
    **options: Any,
) -> ReplayBuffer:
    """A buffer of `obs`, `action`, `reward`, `next_obs` and the two flags, from arrays with a row for each step.

    Without next observations, a terminated step repeats its `obs` as `next_obs`, and any other last step of an episode
    is left out, since it only supplies the final observation of the step before.

    Args:
        source: A mapping, which may nest, or the path of an .npz.
        capacity: By default, what the data needs. With less, the newest steps stay.
        fields: As for `ReplayBuffer`, but `next_obs` follows `obs`, and None leaves an entry out.
        into: A buffer to add to and return, instead of a new one.
        names: The key for a field, as in `{"obs": "pixels"}`, where it isn't a usual one. None says that there is none.
        extras: Other keys to store, such as `"infos/qpos"` or all of `"infos"`.
        max_episode_steps: The env's time limit, for data with no timeouts. `math.inf` says that it had none.
        options: For the new buffer's constructor.
    """
    target = Target(into, capacity, fields, options)
    with ExitStack() as files:
        return target.fill(Transitions(_arrays_of(source, files), target.ends, names, extras, max_episode_steps))


def from_d4rl(
    source: Mapping[str, Any] | str | os.PathLike[str],
    *,
    capacity: int | float | None = None,
    fields: Mapping[str, Any] | None = None,
    into: ReplayBuffer | None = None,
    names: Mapping[str, str | None] | None = None,
    extras: str | Sequence[str] = (),
    max_episode_steps: int | float | None = None,
    **options: Any,
) -> ReplayBuffer:
    """`from_arrays` for the path of an HDF5 file in D4RL's layout, or for an open file or group, which stays open."""
    target = Target(into, capacity, fields, options)
    with ExitStack() as files:
        if isinstance(source, str | os.PathLike):
            with needed_by("from_d4rl()", extra="datasets"):
                import h5py
            try:
                source = files.enter_context(h5py.File(as_path(source), "r"))
            except OSError as error:
                raise type(error)(f"{describe(str(source))} can't be opened as an HDF5 file: {error}") from None
        return target.fill(Transitions(_arrays_of(source, files), target.ends, names, extras, max_episode_steps))


def _arrays_of(source: Any, files: ExitStack) -> Mapping[str, Any]:
    if isinstance(source, NpzFile):
        if source.zip is None:
            raise ValueError("the .npz has been closed: pass its path")
        return npz.members(source.zip, files)
    if isinstance(source, Mapping):
        return source
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"the source must be a mapping of arrays or the path of a file, not {describe(source)}")
    try:
        return npz.members(files.enter_context(ZipFile(as_path(source))), files)
    except BadZipFile:
        raise ValueError(f"{os.fspath(source)!r} isn't a whole .npz file. For HDF5, use from_d4rl().") from None
