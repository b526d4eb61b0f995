"""`from_arrays` and `from_d4rl`, which read columns from a mapping, a table or a file."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from jitreplay.buffer.replay import ReplayBuffer
from jitreplay.datasets import layouts, sources
from jitreplay.datasets.request import Request
from jitreplay.datasets.robots import flat
from jitreplay.datasets.robots.loader import Loader
from jitreplay.datasets.target import Target
from jitreplay.datasets.transitions import Transitions


def from_arrays(
    source: Any,
    *,
    capacity: int | float | None = None,
    fields: Mapping[str, Any] | None = None,
    into: ReplayBuffer | None = None,
    names: Mapping[str, str | None] | None = None,
    extras: str | Sequence[str] = (),
    ignore: str | Sequence[str] = (),
    max_episode_steps: int | float | None = None,
    episode_ends: Any = None,
    **options: Any,
) -> ReplayBuffer:
    """A buffer of `obs`, `action`, `reward`, `next_obs` and the two flags, from arrays with a row for each step.

    Without next observations, a terminated step repeats its `obs` as `next_obs`, and any other last step of an episode
    is left out, since it only supplies the final observation of the step before.

    Args:
        source: A mapping, which may nest, a DataFrame or an Arrow table. Or the path of an .npz, HDF5, Parquet or
            Arrow file, or of what d3rlpy, imitation, Tianshou, RLlib or TorchRL saved.
        capacity: By default, what the data needs. With less, the newest steps stay.
        fields: As for `ReplayBuffer`, but `next_obs` follows `obs`, and None leaves an entry out.
        into: A buffer to add to and return, instead of a new one.
        names: The key for a field, as in `{"obs": "pixels"}`, where it isn't a usual one. None says that there is none.
        extras: Other keys to store, such as `"infos/qpos"` or all of `"infos"`.
        ignore: Keys to leave unread. Other unread keys are named in a warning, or refused if they seem to matter.
        max_episode_steps: The env's time limit, for data with no timeouts. `math.inf` says that it had none.
        episode_ends: The row after each episode's last, or the key that lists those. The data is then taken as
            demonstrations: every row is stored under its own keys, and no reward, flag or observation is made up.
        options: For the new buffer's constructor.
    """
    if episode_ends is not None:
        for name, value in {"names": names, "extras": extras, "max_episode_steps": max_episode_steps}.items():
            if value is not None and not (isinstance(value, tuple | list) and not value):
                raise TypeError(f"with episode_ends=, every key is stored as it is, so {name}= can't be given")
        loader = Loader(into, capacity, fields, options)
        with ExitStack() as files:
            return loader.fill(flat.from_tree(flat.open_tree(source, files), episode_ends, ignore, loader.fields))
    target = Target(into, capacity, fields, options)
    request = Request(names, extras, ignore, max_episode_steps, target.ends, target.fields)
    with ExitStack() as files:
        return target.fill(_steps(sources.open_source(source, files, sources.open_npz), request))


def from_d4rl(
    source: Any,
    *,
    capacity: int | float | None = None,
    fields: Mapping[str, Any] | None = None,
    into: ReplayBuffer | None = None,
    names: Mapping[str, str | None] | None = None,
    extras: str | Sequence[str] = (),
    ignore: str | Sequence[str] = (),
    max_episode_steps: int | float | None = None,
    **options: Any,
) -> ReplayBuffer:
    """`from_arrays` for the path of an HDF5 file in D4RL's layout, or for an open file or group, which stays open."""
    target = Target(into, capacity, fields, options)
    request = Request(names, extras, ignore, max_episode_steps, target.ends, target.fields)
    with ExitStack() as files:
        return target.fill(_steps(sources.open_source(source, files, sources.open_hdf5), request))


def _steps(source: Any, request: Request) -> Transitions:
    return Transitions(layouts.flatten(source, sources.columns_of(source), request), request)
