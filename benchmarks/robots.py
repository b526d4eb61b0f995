"""Robot demonstrations: Push-T's windows beside numpy and a per-item sampler, and a video's load beside bare decoding.

BENCHMARKS_PUSHT may name Diffusion Policy's Push-T store, and BENCHMARKS_LEROBOT a LeRobot v2 folder. Without them, the
part draws data of the same shapes.

The windows are Diffusion Policy's: two states and sixteen actions, repeated at an episode's edges, with a padding mask
for each. The numpy peers trade memory for speed, and the target is against the fastest that gives the masks. They
return no ids or weights. The per-item sampler runs in this process, with no workers to hand its batches over.

The images are two of 96 by 96 in RGB a row, beside those windows. Ours are compressed `Frames`, which the helper thread
shares in decoding. numpy takes them into new or reused memory, whichever is faster.

The video is the first episode's that the folder holds, from one camera; a drawn one is AV1. `from_lerobot` also reads
the episode's table, checks the timestamps and fills a new buffer. PyAV decodes to a list of RGB arrays, with the better
of its default threads and `thread_type="AUTO"`. These take turns for four rounds.

Two causes lie behind the misses. A window's sixteen actions lie in as many rows, and take about half of a sample to
copy one by one, where numpy's stored windows are one copy each. And a load copies each frame twice, into a block and
into the buffer, whose pages are new, while PyAV's list reuses those of its last round.

Before each race, every peer's values are checked against ours: 256 windows from the first to the last, or all the
frames.
"""

import tempfile
from collections.abc import Iterable
from functools import partial
from pathlib import Path

import numba
import numpy as np
import torch

import jitreplay as jr
from benchmarks import demonstrations
from benchmarks.demonstrations import Pushes, Recording
from benchmarks.harness import WAY, Burst, best_ways, floor_of, race, race_bursts
from benchmarks.peers import robots as peers
from benchmarks.peers.robots import BATCH, PACKAGES, Ours, Peer
from benchmarks.report import FLOOR, US, Cell, Report, precise, reporting
from benchmarks.workload import sized

NO_MASKS, PER_ITEM = "numpy, an index table, without masks", "a per-item sampler with `default_collate`"
PEERS = {
    "numpy, every window stored": peers.StoredWindows,
    "numpy, padded episodes": peers.PaddedEpisodes,
    "numpy, an index table": peers.IndexTable,
    "numpy, clipped indices": peers.Clipped,
    NO_MASKS: peers.IndexTableWithoutMasks,
    PER_ITEM: peers.PerItem,
}
TAKE, PYAV, DROPPED = "numpy's `take` from uint8", "PyAV", "PyAV, dropping each frame"
MB = 1e6


def require_same_windows(ours: Ours, others: Iterable[Peer]) -> None:
    """Over a batch that has the first and the last window, and so padding on both sides."""
    windows = np.linspace(0, len(ours.ids) - 1, BATCH).round().astype(np.intp)
    expected = ours.read(windows)
    for peer in others:
        assert peer.count == len(ours.ids)
        found = peer.read(windows)
        wanted = expected[:2] if isinstance(peer, peers.IndexTableWithoutMasks) else expected
        for theirs, own in zip(found, wanted, strict=True):
            assert theirs.dtype == own.dtype
            assert torch.equal(theirs, own), f"{type(peer).__name__} gives other values"


def windows(report: Report, data: Pushes) -> None:
    ours, others = Ours(data), {name: make(data) for name, make in PEERS.items()}
    require_same_windows(ours, others.values())
    report.say(f"From {data.name}: {len(data.ends)} episodes, {data.ends[-1]:,} steps and {len(ours.ids):,} windows.")

    times = race({US: ours.sample, FLOOR: floor_of(ours.sample())} | {name: others[name].sample for name in others})
    cell = Cell(f"{BATCH} windows", times, [NO_MASKS, PER_ITEM])
    ratios = {name: f"{precise(times[name] / times[US])}×" for name in others} | {
        cell.fastest(): report.judge(cell, 2),
        PER_ITEM: report.at_least(f"{cell.label}, against {PER_ITEM}", times[PER_ITEM] / times[US], 50),
    }
    rows = [[US, times[US], ours.nbytes / MB, None], [FLOOR, times[FLOOR], None, None]]
    rows += [[name, times[name], peer.nbytes / MB, ratios[name]] for name, peer in others.items()]
    report.table([f"{BATCH} windows without images", "µs", "MB held", "our speed-up"], rows)


def images(report: Report, data: Pushes) -> None:
    ours = Ours(data, images=True)
    ways = {TAKE: peers.TakenImages(data, reuse=False), f"{TAKE}{WAY}reused": peers.TakenImages(data, reuse=True)}
    require_same_windows(ours, ways.values())

    times = best_ways(race({US: ours.sample} | {name: way.sample for name, way in ways.items()}))
    cell = Cell(f"{BATCH} windows with two images each", times)
    report.judge(cell)
    ratio = report.at_most(f"{cell.label}, over {TAKE}", times[US] / times[TAKE], 1.3)
    rows = [
        [f"{US}, compressed", times[US], str(min(2, numba.config.NUMBA_NUM_THREADS)), ours.nbytes / MB, ratio],
        [TAKE, times[TAKE], "1", ways[TAKE].nbytes / MB, None],
    ]
    report.table([cell.label, "µs", "threads", "MB held", "time over numpy's"], rows)


def load(recording: Recording) -> jr.ReplayBuffer:
    left_out = dict.fromkeys(recording.other_cameras)
    return jr.datasets.from_lerobot(recording.folder, episodes=[recording.episode], fields=left_out, output="numpy")


def require_same_frames(recording: Recording) -> tuple[int, ...]:
    """Returns their shape."""
    frames = peers.decode(recording.video, "AUTO")
    with load(recording) as buffer:
        for step, frame in zip(buffer.ids(), frames, strict=True):
            assert np.array_equal(buffer.get([step])[recording.camera][0], frame), f"frame {step} differs"
    return len(frames), *frames[0].shape


def video(report: Report, recording: Recording) -> None:
    count, height, width, _ = require_same_frames(recording)
    report.say(f"From {recording.name}: {count} frames of {height} by {width}.")

    decode = partial(peers.decode, recording.video)
    calls = {
        US: partial(load, recording),
        PYAV: partial(decode, "SLICE"),
        f"{PYAV}{WAY}frame threads": partial(decode, "AUTO"),
        DROPPED: partial(decode, "AUTO", keep=False),
    }
    times = best_ways(race_bursts({name: Burst(call, 1) for name, call in calls.items()}, sized(4, 1)))
    cell = Cell("a video's load", times, [DROPPED])
    report.judge(cell)
    rows = [
        ["`from_lerobot`", times[US] / 1e3, None],
        [PYAV, times[PYAV] / 1e3, report.at_most(f"{cell.label}, over PyAV's decoding", times[US] / times[PYAV], 1.3)],
        [DROPPED, times[DROPPED] / 1e3, f"{precise(times[US] / times[DROPPED])}×"],
    ]
    report.table([cell.label, "ms", "our time over it"], rows)


def main() -> None:
    with reporting(*PACKAGES) as report, tempfile.TemporaryDirectory() as scratch:
        recordings = report.build({"a video's load": partial(demonstrations.recording, Path(scratch))})
        data = demonstrations.pushes()
        windows(report, data)
        images(report, data)
        del data
        for recording in recordings.values():
            video(report, recording)


if __name__ == "__main__":
    main()
