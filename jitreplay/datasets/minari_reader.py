"""`from_minari`, which reads an episode at a time."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jitreplay.buffer.replay import ReplayBuffer
from jitreplay.datasets import tree
from jitreplay.datasets.request import extra_keys
from jitreplay.datasets.steps import Chunk, StepSource, as_flags, as_rewards, rows
from jitreplay.datasets.target import Target
from jitreplay.utils import nests
from jitreplay.utils.arrays import to_array
from jitreplay.utils.extras import needed_by
from jitreplay.utils.messages import describe

#: A key in a dataset's metadata, which lists the infos whose last row `to_minari` added as padding.
PADDED_INFOS = "padded_infos"


def from_minari(
    source: Any,
    *,
    capacity: int | float | None = None,
    fields: Mapping[str, Any] | None = None,
    into: ReplayBuffer | None = None,
    extras: str | Sequence[str] = (),
    **options: Any,
) -> ReplayBuffer:
    """A buffer of `obs`, `action`, `reward`, `next_obs` and the two flags, from a Minari dataset.

    Minari keeps every final observation, so every step is loaded, an episode at a time. Dict and Tuple spaces nest.
    A dataset that gives fewer or more steps than its `total_steps` is refused: Minari 0.5.4 splits episodes of 32,768
    steps or more in its arrow and parquet formats.

    Args:
        source: A `MinariDataset`, the id of a local one, or the path of its folder. Nothing is downloaded.
        capacity: By default, what the data needs. With less, the newest steps stay.
        fields: As for `ReplayBuffer`, but `next_obs` follows `obs`, and None leaves an entry out.
        into: A buffer to add to and return, instead of a new one. Its open episodes are cut first.
        extras: Infos to store, such as `"infos/qpos"` or all of `"infos"`. Those with a row for each observation are
            split as observations are, into `infos` and `next_infos`.
        options: For the new buffer's constructor, as in `from_arrays`.
    """
    return Target(into, capacity, fields, options).fill(_MinariSource(_open(source), extra_keys(extras)))


def _open(source: Any) -> Any:
    # Minari imports its storage's libraries only when it opens a dataset.
    with needed_by("from_minari()", extra="datasets"):
        import minari

        if isinstance(source, minari.MinariDataset):
            return source
        if not isinstance(source, str | os.PathLike):
            raise TypeError(f"the source must be a MinariDataset, its id or its path, not {describe(source)}")
        folders = [Path(source, "data"), Path(source)]
        if isinstance(source, str) and not os.path.isabs(source):
            folders.insert(0, minari.storage.get_dataset_path(source) / "data")
        for folder in folders:
            if (folder / "metadata.json").is_file():
                return minari.MinariDataset(folder)
    raise FileNotFoundError(
        f"there is no Minari dataset {os.fspath(source)!r} in {str(folders[0].parent)!r}. "
        "Nothing is downloaded: fetch it first with minari.download_dataset()."
    )


class _MinariSource(StepSource):
    def __init__(self, dataset: Any, extras: list[str]) -> None:
        self._dataset, self._extras = dataset, extras
        self._padded = dataset.storage.metadata.get(PADDED_INFOS, [])

    def chunks(self) -> Iterator[Chunk]:
        total = 0
        for episode in self._dataset.iterate_episodes():
            if steps := len(episode.rewards):
                total += steps
                yield Chunk(self._columns(episode, steps), np.arange(steps) == steps - 1)
        if total != self._dataset.total_steps:
            raise ValueError(
                f"Minari gave {total:,} steps, but the dataset's total_steps is {self._dataset.total_steps:,}. Minari "
                "0.5.4 misreads an episode of 32,768 steps or more as arrow or parquet: upgrade it to 0.6. With that "
                "version, the dataset is damaged."
            )

    def _columns(self, episode: Any, steps: int) -> dict[str, Any]:
        def read(key: str, nest: Any, *lengths: int) -> Any:
            arrays = []
            for path, value in nests.leaves(nest, (key,)):
                name = f"key {tree.key_of(path)!r} of episode {episode.id}"
                array = to_array(name, value)
                if not array.shape or len(array) not in lengths:
                    wanted = " or ".join(map(str, lengths))
                    raise ValueError(f"{name} has shape {array.shape}, but {steps} steps need {wanted} rows")
                arrays.append(array)
            return nests.fill(nest, iter(arrays))

        obs = read("observations", episode.observations, steps + 1)
        columns = {
            "obs": rows(obs, slice(steps)),
            "action": read("actions", episode.actions, steps),
            "reward": as_rewards(read("rewards", episode.rewards, steps)),
            "next_obs": rows(obs, slice(1, None)),
        }
        for name, key in (("terminated", "terminations"), ("truncated", "truncations")):
            columns[name] = as_flags(f"key {key!r} of episode {episode.id}", read(key, getattr(episode, key), steps))
        for key in self._extras:
            infos = read(key, tree.find({"infos": episode.infos} if episode.infos else {}, key), steps, steps + 1)
            for path, array in nests.leaves(infos, (key,)):
                tree.place(columns, tree.key_of(path), array[:steps])
                if len(array) > steps and tree.key_of(path) not in self._padded:
                    tree.place(columns, f"next_{tree.key_of(path)}", array[1:])
        return columns
