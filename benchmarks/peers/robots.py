"""Contenders for Diffusion Policy's windows: two states and sixteen actions, repeated at an episode's edges.

`sample` draws a batch, and `read` gives the windows of these numbers. Both give tensors: the states, the actions, the
mask of each, and then any images.
"""

import itertools
from pathlib import Path

import numpy as np
import torch
from torch import from_numpy
from torch.utils.data import default_collate

import jitreplay as jr
from benchmarks.demonstrations import IMAGES, Pushes

BATCH, SEEN, HORIZON, DROP_LAST = 256, 2, 16, 7
OFFSETS = np.arange(-1, HORIZON - 1)
PACKAGES = ("av",)

Tensors = tuple[torch.Tensor, ...]


def windows_of(ends: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each window's present step, and the first and last steps of its episode."""
    lengths = np.diff(ends, prepend=0)
    steps, firsts, lasts = np.arange(ends[-1]), np.repeat(ends - lengths, lengths), np.repeat(ends - 1, lengths)
    is_drawn = steps <= lasts - DROP_LAST
    return steps[is_drawn], firsts[is_drawn], lasts[is_drawn]


def index_table(ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each window's sixteen steps, and which of them aren't padding."""
    steps, firsts, lasts = (each[:, None] for each in windows_of(ends))
    rows = (steps + OFFSETS).clip(firsts, lasts)
    return rows, rows == steps + OFFSETS


class Ours:
    def __init__(self, data: Pushes, images: bool = False) -> None:
        offsets = {"state": OFFSETS[:SEEN], "action": OFFSETS} | ({"img": OFFSETS[:SEEN]} if images else {})
        self.buffer = jr.datasets.from_arrays(
            data.steps,
            episode_ends=data.ends,
            fields={"img": IMAGES if images else None},
            views=[jr.Offsets(offsets, edges="repeat", drop_last=DROP_LAST)],
            seed=0,
        )
        ids = self.buffer.ids()
        self.ids, self.images = ids[self.buffer.masses(ids) > 0], images

    @property
    def nbytes(self) -> int:
        return self.buffer.nbytes

    def _tensors(self, batch: jr.Batch) -> Tensors:
        valid = batch.valid
        if self.images:
            return batch.state, batch.action, valid["state"], valid["action"], batch.img
        return batch.state, batch.action, valid["state"], valid["action"]

    def sample(self) -> Tensors:
        return self._tensors(self.buffer.sample(BATCH))

    def read(self, windows: np.ndarray) -> Tensors:
        return self._tensors(self.buffer.get(self.ids[windows], views=True))


class Peer:
    def __init__(self, data: Pushes) -> None:
        self.count, self.rng = len(windows_of(data.ends)[0]), np.random.default_rng(0)

    @property
    def nbytes(self) -> int:
        """Of the memory that its arrays lie in."""
        arrays = [each for each in vars(self).values() if isinstance(each, np.ndarray)]
        return sum((each.base if isinstance(each.base, np.ndarray) else each).nbytes for each in arrays)

    def sample(self) -> Tensors:
        return self.read((self.rng.random(BATCH) * self.count).astype(np.intp))

    def read(self, windows: np.ndarray) -> Tensors:
        raise NotImplementedError


class Clipped(Peer):
    """It works out each batch's steps, and clips them to their episodes."""

    def __init__(self, data: Pushes) -> None:
        super().__init__(data)
        self.states, self.actions = data.steps["state"], data.steps["action"]
        self.bounds = np.stack(windows_of(data.ends), 1)

    def read(self, windows: np.ndarray) -> Tensors:
        bounds = self.bounds.take(windows, 0, mode="clip")
        wanted = bounds[:, :1] + OFFSETS
        rows = np.minimum(np.maximum(wanted, bounds[:, 1:2]), bounds[:, 2:])
        states, actions = self.states.take(rows[:, :SEEN], 0, mode="clip"), self.actions.take(rows, 0, mode="clip")
        valid = rows == wanted
        return from_numpy(states), from_numpy(actions), from_numpy(valid[:, :SEEN]), from_numpy(valid)


class IndexTable(Peer):
    """It looks each window's steps and mask up in tables."""

    def __init__(self, data: Pushes) -> None:
        super().__init__(data)
        self.states, self.actions = data.steps["state"], data.steps["action"]
        self.rows, self.valid = index_table(data.ends)

    def read(self, windows: np.ndarray) -> Tensors:
        rows, valid = self.rows.take(windows, 0, mode="clip"), self.valid.take(windows, 0, mode="clip")
        states, actions = self.states.take(rows[:, :SEEN], 0, mode="clip"), self.actions.take(rows, 0, mode="clip")
        return from_numpy(states), from_numpy(actions), from_numpy(valid[:, :SEEN]), from_numpy(valid)


class IndexTableWithoutMasks(IndexTable):
    def __init__(self, data: Pushes) -> None:
        super().__init__(data)
        del self.valid

    def read(self, windows: np.ndarray) -> Tensors:
        rows = self.rows.take(windows, 0, mode="clip")
        states, actions = self.states.take(rows[:, :SEEN], 0, mode="clip"), self.actions.take(rows, 0, mode="clip")
        return from_numpy(states), from_numpy(actions)


class PaddedEpisodes(Peer):
    """It stores each episode with its padding, so that a window is one run of bytes in a sliding view."""

    def __init__(self, data: Pushes) -> None:
        super().__init__(data)
        rows, valid, starts, at = [], [], [], 0
        for first, end in itertools.pairwise([0, *data.ends]):
            wanted = np.arange(first + OFFSETS[0], end - DROP_LAST + OFFSETS[-1])
            rows.append(wanted.clip(first, end - 1))
            valid.append(rows[-1] == wanted)
            starts.append(at + np.arange(end - first - DROP_LAST))
            at += len(wanted)
        self.starts, rows = np.concatenate(starts), np.concatenate(rows)
        self.states = self._sliding(data.steps["state"][rows], SEEN)
        self.actions = self._sliding(data.steps["action"][rows], HORIZON)
        self.valid = self._sliding(np.concatenate(valid), HORIZON)

    @staticmethod
    def _sliding(array: np.ndarray, length: int) -> np.ndarray:
        shape, strides = (len(array) - length + 1, length, *array.shape[1:]), (array.strides[0], *array.strides)
        return np.ndarray(shape, array.dtype, array, 0, strides)

    def read(self, windows: np.ndarray) -> Tensors:
        starts = self.starts[windows]
        states, actions, valid = self.states[starts], self.actions[starts], self.valid[starts]
        return from_numpy(states), from_numpy(actions), from_numpy(valid[:, :SEEN]), from_numpy(valid)


class StoredWindows(Peer):
    """It copies out every window beforehand, so it holds each action sixteen times."""

    def __init__(self, data: Pushes) -> None:
        super().__init__(data)
        rows, self.valid = index_table(data.ends)
        self.states, self.actions = data.steps["state"][rows[:, :SEEN]], data.steps["action"][rows]

    def read(self, windows: np.ndarray) -> Tensors:
        states, actions = self.states.take(windows, 0, mode="clip"), self.actions.take(windows, 0, mode="clip")
        valid = self.valid.take(windows, 0, mode="clip")
        return from_numpy(states), from_numpy(actions), from_numpy(valid[:, :SEEN]), from_numpy(valid)


class PerItem(Peer):
    """What a `DataLoader` worker runs: it slices one window at a time, and pads only those that need it."""

    def __init__(self, data: Pushes) -> None:
        super().__init__(data)
        self.states, self.actions = data.steps["state"], data.steps["action"]
        self.bounds, self.whole = np.stack(windows_of(data.ends), 1), torch.ones(HORIZON, dtype=torch.bool)
        self.whole_seen = self.whole[:SEEN]

    def __getitem__(self, window: int) -> Tensors:
        step, first, last = self.bounds[window].tolist()
        start, stop = step - 1, step - 1 + HORIZON
        if first <= start and stop <= last + 1:
            states, actions = self.states[start : start + SEEN], self.actions[start:stop]
            return from_numpy(states), from_numpy(actions), self.whole_seen, self.whole
        wanted = step + OFFSETS
        rows = np.minimum(np.maximum(wanted, first), last)
        states, actions, valid = self.states.take(rows[:SEEN], 0), self.actions.take(rows, 0), rows == wanted
        return from_numpy(states), from_numpy(actions), from_numpy(valid[:SEEN]), from_numpy(valid)

    def read(self, windows: np.ndarray) -> Tensors:
        return tuple(default_collate([self[window] for window in windows.tolist()]))


class TakenImages(StoredWindows):
    """It adds a `take` from uncompressed images, into new memory or by turns into two arrays."""

    def __init__(self, data: Pushes, reuse: bool) -> None:
        super().__init__(data)
        self.images, self.rows = data.steps["img"], index_table(data.ends)[0][:, :SEEN].copy()
        shape = (BATCH, SEEN, *self.images.shape[1:])
        self.outputs = itertools.cycle([np.ones(shape, np.uint8) if reuse else None for _ in range(2)])

    def read(self, windows: np.ndarray) -> Tensors:
        images = self.images.take(self.rows.take(windows, 0, mode="clip"), 0, next(self.outputs), "clip")
        return *super().read(windows), from_numpy(images)


def decode(video: Path, threads: str, keep: bool = True) -> list[np.ndarray]:
    """A video's frames in RGB, through one reformatter, and left in the memory that PyAV gave them."""
    import av.video.reformatter

    reformatter, images = av.video.reformatter.VideoReformatter(), []
    with av.open(str(video)) as file:
        stream = file.streams.video[0]
        stream.thread_type = threads
        for frame in file.decode(stream):
            image = reformatter.reformat(frame, format="rgb24").to_ndarray()
            if keep:
                images.append(image)
    return images
