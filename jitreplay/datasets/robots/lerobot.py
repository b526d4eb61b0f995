"""`from_lerobot`, which joins a LeRobot folder's rows with their pictures and tasks."""

from collections.abc import Iterator, Mapping
from contextlib import closing
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitreplay.buffer.replay import ReplayBuffer
from jitreplay.datasets.robots.demonstrations import (
    Demonstrations,
    checked_row_bytes,
    kept_keys,
    leave_out,
    rows_per_block,
    spelled_as,
)
from jitreplay.datasets.robots.images import decode_image
from jitreplay.datasets.robots.lerobot_meta import Episode, Metadata, Record, open_parquet, show_numbers
from jitreplay.datasets.robots.lerobot_rows import read_rows
from jitreplay.datasets.robots.loader import Loader
from jitreplay.datasets.robots.video import Video
from jitreplay.datasets.tables import arrow_array
from jitreplay.datasets.tree import Tree
from jitreplay.fields.specs import Ragged
from jitreplay.storage.disk import as_path
from jitreplay.utils.arrays import Ids, to_int_array
from jitreplay.utils.checks import check_int
from jitreplay.utils.extras import needed_by
from jitreplay.utils.messages import count_of, describe
from jitreplay.utils.progress import Progress

_TOLERANCE = 0.25  # of the time between two steps
_FEWEST_ROWS, _LARGEST_BLOCK = 16, 2**24  # a block of large pictures still has enough rows to be worth its calls


def from_lerobot(
    path: Any,
    *,
    episodes: Any = None,
    resize: tuple[int, int] | None = None,
    capacity: int | float | None = None,
    fields: Mapping[str, Any] | None = None,
    into: ReplayBuffer | None = None,
    **options: Any,
) -> ReplayBuffer:
    """A buffer of a LeRobot dataset's features, with each step's pictures and, as `task`, the text of its task.

    Keys keep their dots, a feature of shape [1] is a scalar, and each episode is cut at its end. Pictures are
    (height, width, 3) uint8. An image feature with one or four channels keeps them, and a depth image its dtype, but a
    video of depths is refused.

    Each step gets the frame at its `timestamp`, to within a quarter of a step. Before any step is added, the load names
    the first missing file, and refuses rows out of order and a video that is short or out of step. Beside the buffer,
    it holds a few blocks of up to 16 MiB.

    Args:
        path: A local folder in format v2.0, v2.1 or v3.0. Nothing is downloaded.
        episodes: The numbers of those to load, in this order. By default, all. Only their files need to be there.
        resize: The height and width that every video frame and image is scaled to. That is bilinear, but takes the
            nearest pixel for depths.
        capacity: By default, what the data needs. With less, the newest steps stay.
        fields: As for `ReplayBuffer`. A key with None is never read or decoded, and its videos may be missing.
        into: A buffer to add to and return, instead of a new one. Its open episodes are cut first, and `fields`
            can then only leave keys out.
        options: For the new buffer's constructor, as in `from_zarr`.
    """
    loader = Loader(into, capacity, fields, options)
    numbers, size = _check_episodes(episodes), _check_resize(resize)
    with needed_by("from_lerobot()", extra="lerobot"):
        import pyarrow.parquet  # noqa: F401
    with closing(_LeRobot(Metadata(as_path(path)), numbers, size, loader.fields)) as source:
        return loader.fill(source)


def _check_episodes(episodes: Any) -> list[int] | None:
    if episodes is None:
        return None
    numbers = to_int_array("episodes", sorted(episodes) if isinstance(episodes, set | frozenset) else episodes)
    if numbers.ndim != 1 or not 0 < len(numbers) == len(np.unique(numbers)):
        raise ValueError(f"episodes must list one or more numbers, each once, as [0, 2] does, not {describe(episodes)}")
    return numbers.tolist()


def _check_resize(resize: Any) -> tuple[int, int] | None:
    if resize is None:
        return None
    if not isinstance(resize, tuple | list) or len(resize) != 2:
        raise TypeError(f"resize must be (height, width), not {describe(resize)}")
    return check_int("the height in resize", resize[0], 1, 2**13), check_int("the width in resize", resize[1], 1, 2**13)


class _Camera:
    """A video feature. Only the file that was needed last is open."""

    def __init__(self, key: str, fps: float, resize: tuple[int, int] | None) -> None:
        self._key, self._tolerance, self._resize = key, _TOLERANCE / fps, resize
        self._video: Video | None = None

    def frame_size(self, episode: Episode) -> tuple[int, int]:
        return self._resize or self._video_of(episode).size

    def read(self, episode: Episode, seconds: NDArray[Any]) -> NDArray[np.uint8]:
        return self._video_of(episode).read(self.stamps(episode, seconds), self.frame_size(episode))

    def stamps(self, episode: Episode, seconds: NDArray[Any]) -> Ids:
        """The frames that are shown so long after the episode's start."""
        video, clip, what = self._video_of(episode), episode.clips[self._key], f"episode {episode.number}"
        if seconds.dtype.kind not in "iuf" or not np.isfinite(seconds).all() or seconds.min() < -self._tolerance:
            raise ValueError(f"the timestamps of {what} must be seconds from its start: {describe(seconds.tolist())}")
        times = clip.start + seconds.astype(np.float64)
        if times.max() > clip.stop - self._tolerance:
            raise ValueError(
                f"{what} needs a frame at {times.max():.3f} s, but its part of {str(clip.path)!r} is too short: "
                f"it ends at {clip.stop:.3f} s"
            )
        return video.stamps_at(times, self._tolerance, what)

    def _video_of(self, episode: Episode) -> Video:
        path = episode.clips[self._key].path
        if self._video is None or self._video.path != path:
            self.close()
            self._video = Video(self._key, path)
        return self._video

    def close(self) -> None:
        if self._video is not None:
            self._video.close()


class _LeRobot(Demonstrations):
    def __init__(
        self, meta: Metadata, numbers: list[int] | None, resize: tuple[int, int] | None, fields: Mapping[str, Any]
    ) -> None:
        self.name, self._meta, self._resize, self._fields = repr(meta.folder.path.name), meta, resize, fields
        videos = [key for key in meta.features if meta.kind(key) == "video" and fields.get(key, ...) is not None]
        self._cameras = {key: _Camera(key, meta.fps, resize) for key in videos}
        self._episodes = meta.episodes(numbers, videos)
        if not self._episodes:
            raise ValueError("the data holds no step")
        _require_files(self._episodes)
        self.lengths = [episode.length for episode in self._episodes]

        keys = _keys_of(meta, self._episodes[0])
        has_tasks = spelled_as("task_index", keys) is not None
        if has_tasks:
            keys.append("task")
        self._keys = list(kept_keys(dict.fromkeys(keys, ...), fields))
        self._tasks = meta.tasks() if has_tasks and "task" in self._keys else None
        self._images = [key for key in self._keys if meta.kind(key) == "image"]
        self._require_decodable()
        self._shapes: dict[str, tuple[int, ...]] = {}  # of a step of each key, as it was first seen

        sizes = [checked_row_bytes(key, meta.shape(key) or (), 1 if self._is_picture(key) else 8) for key in self._keys]
        self._step_bytes = max(sum(sizes) + (3 * resize[0] * resize[1] if resize else 0), 1)

    def _is_picture(self, key: str) -> bool:
        return key in self._cameras or key in self._images

    def _require_decodable(self) -> None:
        with needed_by("from_lerobot()", extra="lerobot"):
            if self._cameras:
                import av  # noqa: F401
            if self._images:
                import PIL.Image  # noqa: F401
        for key in self._cameras:
            feature = self._meta.features[key]
            if Record(f"the info of {key!r}", feature.get("info") or {}).get("video.is_depth_map"):
                raise ValueError(f"key {key!r} is a video of depths, which 8-bit RGB can't hold. {leave_out(key)}")

    def check(self) -> None:
        """Every episode has its rows in order, and each row a frame of its own in every video."""
        keys = ["frame_index"] if "frame_index" in self._keys else []
        if self._cameras:
            keys.append("timestamp")
        with Progress(f"Indexing {self.name}", True) as progress:  # which reads every video's packets
            progress.expect(sum(self.lengths) * self._step_bytes)
            for episode, group in groupby(self._rows(keys, 2**16), itemgetter(0)):
                blocks = [columns for _, columns in group]
                whole = {key: np.concatenate([_array(key, episode, each).ravel() for each in blocks]) for key in keys}
                self._check_episode(episode, whole)
                progress.advance(episode.length * self._step_bytes)

    def _check_episode(self, episode: Episode, columns: dict[str, NDArray[Any]]) -> None:
        if (counts := columns.get("frame_index")) is not None and (counts[1:] < counts[:-1]).any():
            raise ValueError(f"the rows of episode {episode.number} are out of order: sort them by 'frame_index'")
        for key, camera in self._cameras.items():
            stamps = camera.stamps(episode, columns["timestamp"])
            if (stamps[1:] <= stamps[:-1]).any():
                raise ValueError(
                    f"the timestamps of episode {episode.number} must rise, so that each step has its own frame of "
                    f"{key!r}, but don't"
                )
            self._require_shape(key, episode, (*camera.frame_size(episode), 3))

    def blocks(self, *, pictures: bool = True) -> Iterator[Tree]:
        if pictures:
            fewest = min(_FEWEST_ROWS, _LARGEST_BLOCK // self._step_bytes)
            return self._blocks(self._keys, max(rows_per_block(self._step_bytes), fewest))
        keys = [key for key in self._keys if not self._is_picture(key)]
        return self._blocks(keys, 2**12) if keys else iter(())

    def first_row(self) -> Tree:
        return next(self._blocks(self._keys, 1))

    def _blocks(self, keys: list[str], size: int) -> Iterator[Tree]:
        needed = dict.fromkeys(self._column_for(key) for key in keys)
        for episode, columns in self._rows(list(needed), size):
            yield {key: self._values(key, episode, columns) for key in keys}

    def _column_for(self, key: str) -> str:
        if key == "task" and self._tasks is not None:
            return "task_index"
        return "timestamp" if key in self._cameras else key

    def _rows(self, keys: list[str], size: int) -> Iterator[tuple[Episode, dict[str, Any]]]:
        return read_rows(self._episodes, keys, size, shares_files=self._meta.shares_files)

    def _values(self, key: str, episode: Episode, columns: dict[str, Any]) -> Any:
        if key in self._cameras:
            return self._cameras[key].read(episode, _array("timestamp", episode, columns).ravel())
        if key in self._images:
            return self._decoded(key, episode, columns[key].to_pylist())
        if key == "task" and self._tasks is not None:
            indices = _array("task_index", episode, columns).ravel().tolist()
            if unknown := set(indices) - self._tasks.keys():
                raise ValueError(f"episode {episode.number} has task_index {min(unknown)}, which the tasks don't list")
            return np.array([self._tasks[index] for index in indices])
        if isinstance(self._fields.get(key), Ragged):
            return columns[key].to_pylist()
        array = _array(key, episode, columns)
        if array.shape[1:] == (1,) and self._meta.shape(key) == (1,):
            array = array[:, 0]
        self._require_shape(key, episode, array.shape[1:])
        return array

    def _decoded(self, key: str, episode: Episode, cells: list[Any]) -> NDArray[Any]:
        what, declared = f"key {key!r} of episode {episode.number}", self._meta.shape(key) or ()
        images = [decode_image(what, cell, self._meta.folder, declared, self._resize) for cell in cells]
        for image in images:
            self._require_shape(key, episode, image.shape)
        return np.stack(images)

    def _require_shape(self, key: str, episode: Episode, shape: tuple[int, ...]) -> None:
        if shape != (first := self._shapes.setdefault(key, shape)):
            raise ValueError(
                f"a step of key {key!r} has shape {shape} in episode {episode.number}, but {first} before. "
                + ("Pass resize=." if self._is_picture(key) else leave_out(key))
            )

    def close(self) -> None:
        for camera in self._cameras.values():
            camera.close()


def _keys_of(meta: Metadata, episode: Episode) -> list[str]:
    """The features, and then the columns of the episode's file that the metadata doesn't list."""
    with open_parquet(episode.table) as file:
        names = [name for name in file.schema_arrow.names if not name.startswith("__index_level_")]
    return [*meta.features, *(name for name in names if spelled_as(name, meta.features) is None)]


def _array(key: str, episode: Episode, columns: dict[str, Any]) -> NDArray[Any]:
    return arrow_array(f"key {key!r}, in some rows of episode {episode.number},", columns[key])


def _require_files(episodes: list[Episode]) -> None:
    missing: dict[Path, str | None] = {}
    whole = []
    for episode in episodes:
        paths = {episode.table: None} | {clip.path: key for key, clip in episode.clips.items()}
        lacking = {path: key for path, key in paths.items() if not path.is_file()}
        missing |= lacking
        if not lacking:
            whole.append(episode.number)
    if missing:
        path, key = next(iter(missing.items()))
        message = f"{str(path)!r} is missing, as after a download that was cut short"
        message += f", and so are {count_of(len(missing) - 1, 'other file')}." if len(missing) > 2 else "."
        message += f" To load what is whole, pass episodes={show_numbers(whole)}." if whole else ""
        raise FileNotFoundError(message + (f" To do without {key!r}, pass fields={{{key!r}: None}}." if key else ""))
