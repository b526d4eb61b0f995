"""A LeRobot folder's `meta`: its features, its tasks, and where each episode's rows and frames lie."""

import json
import re
import string
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from jitreplay.datasets.robots.folder import DatasetFolder
from jitreplay.datasets.sources import in_order
from jitreplay.datasets.spellings import fold
from jitreplay.utils.checks import check_float, check_int
from jitreplay.utils.messages import describe

_LARGEST = 2**48


class Clip(NamedTuple):
    """An episode's part of a video, in seconds."""

    path: Path
    start: float
    stop: float


class Episode(NamedTuple):
    number: int
    length: int
    table: Path
    clips: dict[str, Clip]


class Record:
    """An object of the metadata, whose keys match whatever their case and separators."""

    def __init__(self, where: str, values: Any) -> None:
        if not isinstance(values, Mapping):
            raise ValueError(f"{where} must be an object with keys, not {describe(values)}")
        self._where, self._values = where, values

    def get(self, key: str, default: Any = None) -> Any:
        if key in self._values:
            return self._values[key]
        return next((value for name, value in self._values.items() if fold(name) == fold(key)), default)

    def need(self, key: str, kind: Any = object) -> Any:
        if (value := self.get(key)) is None:
            raise ValueError(f"{self._where} lacks {key!r}")
        if not isinstance(value, kind):
            raise ValueError(f"{key!r} in {self._where} must be a {kind.__name__}, not {describe(value)}")
        return value

    def count(self, key: str) -> int:
        return check_int(f"{key!r} in {self._where}", self.need(key), 0, _LARGEST)

    def number(self, key: str, lowest: float = 0.0) -> float:
        return check_float(f"{key!r} in {self._where}", self.need(key), lowest)


class Metadata:
    """What `meta/info.json` says, and the way to the rest.

    Attributes:
        shares_files: Whether a file holds many episodes, as in v3.0.
    """

    def __init__(self, path: Path) -> None:
        self.folder = DatasetFolder(path)
        if not self.folder.find("meta/info.json").is_file():
            inner = sorted([*path.glob("*/meta/info.json"), *path.glob("snapshots/*/meta/info.json")])
            advice = f"Did you mean {str(inner[0].parent.parent)!r}?" if inner else "Nothing is downloaded."
            raise FileNotFoundError(f"{str(path)!r} is no LeRobot folder: it has no meta/info.json. {advice}")
        self._info = _parse("meta/info.json", self._file("meta/info.json").read_bytes())
        version = str(self._info.need("codebase_version"))
        if not (match := re.fullmatch(r"[vV]?([23])(\.\d+)*", version.strip())):
            raise ValueError(f"the dataset is in LeRobot's format {describe(version)}, but only v2 and v3 can be read")
        self.shares_files = match[1] == "3"
        self.fps = self._info.number("fps", 1e-6)
        self.features = {
            key: Record(f"feature {key!r} of meta/info.json", feature)
            for key, feature in self._info.need("features", dict).items()
        }

    def kind(self, key: str) -> str:
        return fold(str(self.features[key].need("dtype"))) if key in self.features else ""

    def shape(self, key: str) -> tuple[int, ...] | None:
        shape = self.features[key].get("shape") if key in self.features else None
        if shape is None:
            return None
        sizes = shape if isinstance(shape, list) else [shape]
        return tuple(check_int(f"each size of feature {key!r}", size, 0, _LARGEST) for size in sizes)

    def tasks(self) -> dict[int, str]:
        records = self._task_table() if self.shares_files else self._lines("meta/tasks.jsonl")
        tasks: dict[int, str] = {}
        for record in records:
            index, text = record.count("task_index"), record.need("task", str)
            if tasks.setdefault(index, text) != text:
                raise ValueError(f"the metadata has task {index} as both {describe(tasks[index])} and {describe(text)}")
        return tasks

    def episodes(self, numbers: list[int] | None, cameras: list[str]) -> list[Episode]:
        """These episodes, or all, with the clips of these cameras."""
        records: dict[int, Record] = {}
        for record in self._episode_tables() if self.shares_files else self._lines("meta/episodes.jsonl"):
            if records.setdefault(number := record.count("episode_index"), record) is not record:
                raise ValueError(f"the metadata lists episode {number} twice")
        if numbers is None:
            numbers = sorted(records)
            if not numbers:
                raise ValueError("the metadata lists no episode")
            if self._info.get("total_episodes") is not None and len(numbers) < self._info.count("total_episodes"):
                raise ValueError(
                    f"meta/info.json counts {self._info.count('total_episodes'):,} episodes, but the metadata lists "
                    f"{len(numbers):,}, as after a download that was cut short. To load those, pass "
                    f"episodes={show_numbers(numbers)}."
                )
        for number in numbers:
            if number not in records:
                raise ValueError(f"there is no episode {number}: the episodes are {show_numbers(sorted(records))}")
        episodes = [self._episode(number, records[number], cameras) for number in numbers]
        return [episode for episode in episodes if episode.length]

    def _episode(self, number: int, record: Record, cameras: list[str]) -> Episode:
        def names(group: str) -> dict[str, Any]:
            if self.shares_files:
                return {name: record.count(f"{group}/{name}") for name in ("chunk_index", "file_index")}
            return {"episode_index": number, "episode_chunk": number // max(self._info.count("chunks_size"), 1)}

        clips = {}
        for key in cameras:
            path = self._path("video_path", names(f"videos/{key}") | {"video_key": key})
            times = (record.number(f"videos/{key}/{name}_timestamp") for name in ("from", "to"))
            clips[key] = Clip(path, *times) if self.shares_files else Clip(path, 0.0, float("inf"))
        return Episode(number, record.count("length"), self._path("data_path", names("data")), clips)

    def _path(self, key: str, names: dict[str, Any]) -> Path:
        """A template may only put in these names, so that it can't reach an attribute or fill the memory."""
        template = self._info.need(key, str)
        try:
            parts = [(name, spec) for _, name, spec, _ in string.Formatter().parse(template) if name is not None]
            is_plain = all(name in names and re.fullmatch(r"\d{0,3}[ds]?", spec or "") for name, spec in parts)
            path = template.format(**names) if is_plain else None
        except ValueError:
            path = None
        if path is None:
            raise ValueError(f"{key!r} in meta/info.json must be a template of {list(names)}, not {describe(template)}")
        return self.folder.find(path.replace("\\", "/"))

    def _file(self, name: str) -> Path:
        if not (path := self.folder.find(name)).is_file():
            raise FileNotFoundError(f"{str(path)!r} is missing, as after a download that was cut short")
        return path

    def _lines(self, name: str) -> Iterator[Record]:
        for number, line in enumerate(self._file(name).read_bytes().splitlines(), 1):
            if line.strip():
                yield _parse(f"line {number} of {name}", line)

    def _episode_tables(self) -> Iterator[Record]:
        paths = in_order(self.folder.find("meta/episodes").rglob("[!.]*.parquet"))
        names = [path.relative_to(self.folder.path).as_posix() for path in paths]
        for name in names or ["meta/episodes/chunk-000/file-000.parquet"]:
            with open_parquet(self._file(name)) as file:
                table = file.read([key for key in file.schema_arrow.names if not key.startswith("stats/")])
            for number, row in enumerate(table.to_pylist()):
                yield Record(f"row {number} of {name}", row)

    def _task_table(self) -> Iterator[Record]:
        with open_parquet(self._file("meta/tasks.parquet")) as file:
            table = file.read()
        for number, row in enumerate(table.to_pylist()):  # the text is pandas' index, which may have no name
            named = {"task" if key == "__index_level_0__" and "task" not in row else key: row[key] for key in row}
            yield Record(f"row {number} of meta/tasks.parquet", named)


def _parse(where: str, text: bytes) -> Record:
    try:
        values = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{where} isn't valid JSON: {error}") from None
    return Record(where, values)


@contextmanager
def open_parquet(path: Path) -> Iterator[Any]:
    """The file, read as a stream. Arrow's errors get its name."""
    import pyarrow as pa
    import pyarrow.parquet

    with pa.OSFile(str(path)) as file:
        try:
            yield pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        except (pa.ArrowException, OSError) as error:
            raise ValueError(f"{str(path)!r} isn't a whole Parquet file: {error}") from None


def show_numbers(numbers: list[int]) -> str:
    """As the argument that would select them."""
    if len(numbers) > 3 and numbers == list(range(numbers[0], numbers[0] + len(numbers))):
        return f"range({numbers[0]}, {numbers[-1] + 1})"
    return describe(numbers)
