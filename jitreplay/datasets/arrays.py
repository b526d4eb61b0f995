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

    Flags become bool, flags and rewards shaped (N, 1) become (N,), and floats become float32 unless they are declared.
    Without next observations, a terminated step repeats its `obs` as `next_obs`, and any other last step of an episode
    is left out, since it only supplies the final observation of the step before.

    The data is read twice, so that bad data is refused before anything is added. Beside the buffer, that holds a few
    chunks of about 2 MiB and a few bytes a row. Tables, lists and keys that mark episodes are held whole, and an .npz
    member in Fortran order passes through a temporary file. Nothing is unpickled.

    Args:
        source: A mapping of arrays, tensors or lists, which may nest, a DataFrame or an Arrow table. Or the path of an
            .npz, HDF5, Parquet or Arrow file, or of what d3rlpy, imitation, Tianshou, RLlib or TorchRL saved. A table's
            cell may hold a number, a list, an array or a dict of those, and a named index counts as a column.
        capacity: By default, what the data needs. With less, the newest steps stay.
        fields: As for `ReplayBuffer`, but `next_obs` follows `obs`, and None leaves an entry out, as in
            `{"obs": {"mission": None}}`. Text needs a `Text`, rows that vary in length need a `Ragged`, and data with
            no reward needs `{"reward": None}`.
        into: A buffer to add to and return, instead of a new one. Its open episodes are cut first. If the data alone
            overflows it, there is a warning.
        names: The key for a role where it isn't a usual one, as in `{"obs": "pixels"}`, or None if there is none. The
            roles are the six fields, `done`, `not_terminated`, and those that mark episodes: `first`, `episode`,
            `step`, `episode_ends` and `episode_lengths`. For those five, it is read beside the usual keys. Where two
            keys compete, a usual spelling wins over a loose match, as `observations` does over `Observations`. Two
            equal matches are refused.
        extras: Other keys to store. `"infos/qpos"` gives `batch.infos["qpos"]`, and `"infos/*"` all of the group.
        ignore: Keys never to read, even usual ones. Any other unread key is named in a warning, unless it lies in
            `infos`, `info` or `metadata`, or is a library's own bookkeeping. It is refused if it looks like a next
            observation that the data lacks, or like a flag or a boundary that the load would miss.
        max_episode_steps: The env's time limit, for data with no timeouts. `math.inf` says that it had none.
        episode_ends: The row after each episode's last, or the key that lists those. The data is then taken as
            demonstrations, as by `from_zarr`: every row is stored under its own keys, and nothing is made up. That
            takes no `names`, `extras` or `max_episode_steps`.
        options: For the new buffer's constructor. `ends` renames the flags. With `num_envs`, each episode goes to the
            env that has had the fewest steps.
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
    """A buffer of the transitions in an HDF5 file in D4RL's layout, by the rules of `from_arrays`.

    Args:
        source: The file's path, an open file or group, which stays open, or anything that `from_arrays` takes.
        capacity: By default, what the data needs. With less, the newest steps stay.
        fields: As for `ReplayBuffer`, but `next_obs` follows `obs`, and None leaves an entry out.
        into: A buffer to add to and return, instead of a new one. Its open episodes are cut first.
        names: The key for a role where it isn't a usual one, as in `{"obs": "pixels"}`, or None if there is none.
        extras: Other keys to store, such as `"infos/qpos"` or all of `"infos"`.
        ignore: Keys never to read. Other unread keys are named in a warning, or refused if they seem to matter.
        max_episode_steps: The env's time limit, for data with no timeouts: 1000 for D4RL's locomotion tasks, or 999
            after its `qlearning_dataset`, which drops the row that timed out. `math.inf` says that there was none.
        options: For the new buffer's constructor, as in `from_arrays`.
    """
    target = Target(into, capacity, fields, options)
    request = Request(names, extras, ignore, max_episode_steps, target.ends, target.fields)
    with ExitStack() as files:
        return target.fill(_steps(sources.open_source(source, files, sources.open_hdf5), request))


def _steps(source: Any, request: Request) -> Transitions:
    return Transitions(layouts.flatten(source, sources.columns_of(source), request), request)
