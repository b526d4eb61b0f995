"""Our frame codec beside the `lz4` and `zstandard` packages, on one thread: bytes, and the time to store and decode.

The frames are the first 1,000 of each Atari game, Push-T's first 2,000 and a video's first 64. The last two come from
the recordings that `benchmarks.robots` takes, and are otherwise drawn. A frame that repeats the one before is left out,
since `Frames` would keep it once whatever the codec.

Each peer compresses a frame alone, as its difference from a key frame, and with that key frame as its dictionary. The
key frames are those that ours chose, and everyone keeps them compressed. zstd runs at level 1 and at its default, 3.
Peers are called from Python once a frame, which a binding in C would spare them, and decode into reused memory. Ours
goes through `add` and `get`. Everyone decodes the same batches of 32 random frames, and is first checked to be exact.
"""

import itertools
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numba
import numpy as np

from benchmarks import atari, demonstrations
from benchmarks.harness import Burst, race_bursts
from benchmarks.peers.codec import PACKAGES, PEERS, Images, Ours
from benchmarks.peers.robots import decode
from benchmarks.report import US, Report, figure, reporting
from benchmarks.workload import sized

BATCH, ROUNDS = 32, sized(4, 1)
GAME_FRAMES, PUSHES, VIDEO_FRAMES = 1000, 2000, 64
BURST_BYTES = sized(3e7, 1)  # that a turn decodes

Figures = dict[str, dict[str, float]]  # for one frame: by measure, then by contender


def video_frames() -> tuple[str, Images]:
    with tempfile.TemporaryDirectory() as scratch:
        recording = demonstrations.recording(Path(scratch))
        return recording.name, np.stack(decode(recording.video, "AUTO")[:VIDEO_FRAMES])


def sources(report: Report) -> Iterator[tuple[str, str, Images]]:
    """Each run of frames, after its label and where it is from."""
    if plays := atari.recordings(report):
        yield "Atari", "random play", np.concatenate([play.frames[:GAME_FRAMES] for play in plays.values()])
    pushes = demonstrations.pushes()
    yield "rendered", pushes.name, pushes.steps["img"][:PUSHES]
    for name, frames in report.build({"a camera's frames": video_frames}).values():
        yield "camera", name, frames


def without_repeats(frames: Images) -> Images:
    return frames[[True, *(not np.array_equal(*pair) for pair in itertools.pairwise(frames))]]


def measure(report: Report, frames: Images) -> Figures:
    ours = Ours(frames)
    contenders = {US: ours} | report.build({name: partial(PEERS[name], frames, ours.keys, BATCH) for name in PEERS})
    repeats = max(1, round(BURST_BYTES / BATCH / frames[0].nbytes))
    batches = np.random.default_rng(0).integers(len(frames), size=(repeats, BATCH))
    for name, each in contenders.items():
        assert np.array_equal(each.read(batches[0]), frames[batches[0]]), f"{name} gives other frames"

    def reading(contender: Any) -> Burst:
        upcoming = itertools.cycle(batches)
        return Burst(lambda: contender.read(next(upcoming)), repeats)

    decodes = race_bursts({name: reading(each) for name, each in contenders.items()}, 2 * ROUNDS)
    stores = race_bursts({name: Burst(each.store, 1) for name, each in contenders.items()}, ROUNDS)
    return {
        "bytes": {name: each.nbytes / len(frames) for name, each in contenders.items()},
        "storing": {name: time / len(frames) for name, time in stores.items()},
        "decoding": {name: time / BATCH for name, time in decodes.items()},
    }


def column(report: Report, label: str, figures: Figures) -> dict[str, str]:
    """Each contender's cell. Our figures are bold where a peer's is less."""
    cells: dict[str, list[str]] = {name: [] for name in figures["bytes"]}
    for what, values in figures.items():
        for name, value in values.items():
            cells[name].append(report.compare(f"{label}: {what}", value, values) if name == US else figure(value))
    return {name: " / ".join(each) for name, each in cells.items()}


def main() -> None:
    with reporting(*PACKAGES) as report:
        columns, origins = {}, []
        for label, origin, frames in sources(report):
            origins.append(f"{label} frames of {'×'.join(map(str, frames.shape[1:]))} from {origin}")
            columns[label] = column(report, label, measure(report, without_repeats(frames)))
        report.say(f"{'; '.join(origins)}.")
        rows = ([name, *(cells[name] for cells in columns.values())] for name in columns["rendered"])
        report.table(["a frame's bytes / µs storing / µs decoding", *columns], rows)


if __name__ == "__main__":
    if numba.config.NUMBA_NUM_THREADS == 1:
        main()
    else:  # it is read at import, and keeps our helper thread from starting
        subprocess.run([sys.executable, "-m", __spec__.name], env=os.environ | {"NUMBA_NUM_THREADS": "1"}, check=True)
