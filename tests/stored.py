"""Buffers whose steps follow from their ids, and a reader of checkpoints that follows docs/format.md alone."""

import json
import zlib

import numpy as np

import jitreplay as jr
from tests.helpers import observe

FRAMES = {"none": None, "plain": jr.Frames(3), "compressed": jr.Frames(3, compress=True)}


def goal_reward(achieved, desired):
    return (achieved == desired) - 1.0


def steps_of(ids, envs=2):
    """An env's episodes are 7 steps long, and each frame shows its number in its first 8 bytes."""
    ids = np.asarray(ids, np.int64)
    frames = np.zeros((*ids.shape, 4, 8), np.int64)
    frames[..., 0] = ids[..., None] + envs * np.arange(4)
    frames, time = frames.view(np.uint8), ids // envs
    return {
        "x": ids,
        "obs": frames[..., :3, :],
        "next_obs": frames[..., 1:, :],
        "reward": np.float32(time % 5),
        "terminated": time % 14 == 6,
        "truncated": time % 14 == 13,
        "desired_goal": ids * 0 - 1,
        "next_achieved_goal": ids + 1,
    }


def feed(buffer, times, **options):
    """Add the next steps to every env."""
    envs = buffer.num_envs
    ids = buffer.stats()["added"] + np.arange(times * envs).reshape(times, envs)
    buffer.extend(steps_of(ids, envs), **options)
    return buffer


def fed(times, capacity=40, frames="plain", **options):
    fields = {"obs": FRAMES[frames]} if FRAMES[frames] else None
    return feed(jr.ReplayBuffer(capacity, fields, **{"num_envs": 2, "output": "numpy", "seed": 0} | options), times)


def assert_steps_follow_from_ids(buffer):
    ids = buffer.ids()
    batch = buffer.get(ids).numpy()
    for name, expected in steps_of(ids, buffer.num_envs).items():
        assert np.array_equal(batch[name], expected), name


def play(buffer, rounds):
    """Sample, update and add, and return all that was sampled."""
    shown = []
    for turn in range(rounds):
        batch = buffer.sample(3).numpy()
        shown.append([array.tobytes() for array in (batch.ids, batch.weights, *batch.values())])
        buffer.update_priorities(batch.ids, batch.ids % 11 / 4)
        feed(buffer, 1 + turn % 3, priority=None if turn % 4 else 2.5)
    return shown


def content(buffer):
    """All that can be seen of a buffer, except the memory that it takes."""
    ids, values, masses, stats, fields = observe(buffer)
    return ids, values, masses, stats | {"nbytes": None}, fields, buffer.episodes().tobytes()


def files_of(folder):
    return {path.name: path.read_bytes() for path in sorted(folder.iterdir())}


def sizes_of(folder):
    return [path.stat().st_size for path in sorted(folder.glob("*.pieces"))]


def read_sealed(path):
    return {name: value for name, value in json.loads(path.read_bytes()).items() if name not in ("format", "checksum")}


def write_sealed(path, document, version=1):
    body = json.dumps(document, separators=(",", ":")).encode()[1:]
    path.write_bytes(b'{"format":%d,"checksum":"%08x",%s' % (version, zlib.crc32(body), body))


def read_arrays(folder):
    manifest = read_sealed(folder / "manifest.json")
    arrays = {name: bytearray(array["bytes"]) for name, array in manifest["arrays"].items()}
    for file in manifest["files"]:
        with open(folder / file["name"], "rb") as opened:
            for name, offset, length, padding, checksum in file["pieces"]:
                data = opened.read(padding + length)
                assert zlib.crc32(data) == checksum
                arrays[name][offset : offset + length] = data[padding:]
    return {name: np.frombuffer(data, manifest["arrays"][name]["dtype"]) for name, data in arrays.items()}


def write_arrays(folder, arrays):
    """Make a checkpoint hold these arrays instead, with valid checksums."""
    manifest, name = read_sealed(folder / "manifest.json"), "000001-00000000.pieces"
    pieces = [[key, 0, array.nbytes, 0, zlib.crc32(array)] for key, array in arrays.items()]
    (folder / name).write_bytes(b"".join(array.tobytes() for array in arrays.values()))
    write_sealed(folder / "manifest.json", manifest | {"files": [{"name": name, "pieces": pieces}]})
