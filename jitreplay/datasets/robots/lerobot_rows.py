"""Episodes' rows from LeRobot's Parquet files, a few at a time, however large a file or a row group is."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

import numpy as np

from jitreplay.datasets.robots.demonstrations import leave_out, spelled_as
from jitreplay.datasets.robots.lerobot_meta import Episode, open_parquet
from jitreplay.datasets.tables import arrow_array
from jitreplay.datasets.tree import listing

_LARGEST_BATCH = 2**22  # bytes


def read_rows(
    episodes: list[Episode], keys: list[str], size: int, *, shares_files: bool
) -> Iterator[tuple[Episode, dict[str, Any]]]:
    """These keys as Arrow arrays of up to `size` rows of one episode."""
    for path, group in groupby(episodes, lambda episode: episode.table):
        with open_parquet(path) as file:
            names = {key: _column_name(file, str(path), key) for key in keys}
            spans = _spans(file, str(path)) if shares_files else None
            cursor = _Cursor(file, list(names.values()), size)
            for episode in group:
                start, stop = (0, file.metadata.num_rows) if spans is None else spans.get(episode.number, (0, 0))
                if stop - start != episode.length:
                    raise ValueError(
                        f"the metadata gives episode {episode.number} a length of {episode.length:,}, but "
                        f"{str(path)!r} has {stop - start:,} rows of it"
                    )
                while start < stop:
                    if (batch := cursor.read(start, min(size, stop - start))) is None:
                        raise ValueError(f"{str(path)!r} ends after {start:,} of the {stop:,} rows that it declares")
                    start += len(batch)
                    yield episode, {key: batch.column(name) for key, name in names.items()}


def _column_name(file: Any, where: str, key: str) -> str:
    names = file.schema_arrow.names
    if (name := spelled_as(key, names)) is None:
        advice = "" if key in ("episode_index", "task_index", "timestamp") else f" {leave_out(key)}"
        raise ValueError(f"{where!r} has no column {key!r}: its columns are {listing(names)}.{advice}")
    return name


def _spans(file: Any, where: str) -> dict[int, tuple[int, int]]:
    """Each episode's first row, and the row after its last."""
    name = _column_name(file, where, "episode_index")
    spans: dict[int, tuple[int, int]] = {}
    row = 0
    for batch in file.iter_batches(columns=[name]):
        numbers = arrow_array(f"column {name!r} of {where!r}", batch.column(0)).ravel()
        for run in np.split(numbers, np.flatnonzero(numbers[1:] != numbers[:-1]) + 1) if len(numbers) else ():
            start, stop = spans.get(number := run[0].item(), (row, row))
            if stop != row:
                raise ValueError(f"the rows of episode {number} must follow one another in {where!r}, but don't")
            row += len(run)
            spans[number] = start, row
    return spans


class _Cursor:
    """Goes on where the last read ended, or else from the start of the row group that it needs."""

    def __init__(self, file: Any, names: list[str], size: int) -> None:
        self._file, self._names, self._size = file, names, size
        self._groups = [file.metadata.row_group(index) for index in range(file.num_row_groups)]
        self._starts = np.cumsum([0, *(group.num_rows for group in self._groups)])
        self._group, self._first = -1, 0
        self._batch: Any = ()
        self._batches: Iterator[Any] = iter(())

    def read(self, start: int, most: int) -> Any:
        """One row or more, or None if the file ends early."""
        index = int(np.searchsorted(self._starts, start, "right")) - 1
        if index >= len(self._groups):
            return None
        if index != self._group or start < self._first:
            group = self._groups[index]
            size = min(max(_LARGEST_BATCH * group.num_rows // max(group.total_byte_size, 1), 1), self._size)
            self._batches = self._file.iter_batches(size, [index], self._names, use_threads=False)
            self._group, self._first, self._batch = index, int(self._starts[index]), ()
        while start >= self._first + len(self._batch):
            self._first += len(self._batch)
            self._batch = next(self._batches, None)
            if self._batch is None:
                return None
        return self._batch.slice(start - self._first, most)
