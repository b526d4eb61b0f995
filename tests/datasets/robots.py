"""Small files of demonstrations, written with each format's own library."""

import io
import json

import av
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import zarr
from PIL import Image

LENGTHS = [5, 3, 8]
STARTS = [0, 5, 8]
FPS = 10
TASKS = ["Pick the cube", "Öffne die Tür"]
TOP, WRIST, STILL = "observation.images.top", "observation.images.wrist", "observation.images.still"
IS_OLD_ZARR = zarr.__version__.startswith("2.")


def held(buffer):
    return buffer.get(buffer.ids()).numpy()


def steps():
    """Each value tells its row."""
    row = np.arange(sum(LENGTHS), dtype=np.float32)
    return {"action": np.stack([row, -row], 1), "img": np.tile(10 * row[:, None, None, None], (1, 8, 8, 3))}


def write_zarr(path, arrays=None, *, version=2):
    arrays = arrays or {f"data/{key}": value for key, value in steps().items()} | {"meta/episode_ends": [5, 8, 16]}
    group = zarr.open_group(str(path), mode="w", **({} if IS_OLD_ZARR else {"zarr_format": version}))
    for key, value in arrays.items():
        value = np.asarray(value)
        create = group.create_dataset if IS_OLD_ZARR else group.create_array
        create(key, shape=value.shape, dtype=value.dtype, chunks=(3, *value.shape[1:]))[:] = value
    return path


def write_robomimic(path, numbers=(0, 2, 10)):
    with h5py.File(path, "w") as file:
        for number, start, length in zip(numbers, STARTS, LENGTHS):
            action, image = (value[start : start + length] for value in steps().values())
            demo = file.create_group(f"data/demo_{number}")
            demo.update(actions=action, rewards=np.zeros(length), dones=np.arange(length) == length - 1)
            demo.create_dataset("obs/image", data=image.astype(np.uint8), chunks=(2, 8, 8, 3), compression="gzip")
            demo.update({"next_obs/image": image.astype(np.uint8) + 10})
            demo.update({"obs/pos": action, "next_obs/pos": action + 1})
        file["mask/train"] = np.array([f"demo_{numbers[2]}", f"demo_{numbers[0]}"], "S")
    return path


def write_video(path, greys, *, rate=FPS, size=(16, 32)):
    """MPEG-4, with frames stored out of order. Each is one grey."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as file:
        stream = file.add_stream("mpeg4", rate, options={"g": "3", "bf": "1", "qmax": "2"})
        stream.height, stream.width = size
        for grey in greys:
            file.mux(stream.encode(av.VideoFrame.from_ndarray(np.full((*size, 3), grey, np.uint8), "rgb24")))
        file.mux(stream.encode())


def png(array):
    Image.fromarray(array).save(file := io.BytesIO(), "PNG")
    return {"bytes": file.getvalue(), "path": "frame.png"}


def rows_of(episodes):
    return np.concatenate([STARTS[episode] + np.arange(LENGTHS[episode]) for episode in episodes])


def _table(episodes):
    rows = rows_of(episodes)
    numbers = np.repeat(episodes, [LENGTHS[episode] for episode in episodes])
    frames = rows - np.take(STARTS, numbers)
    columns = {
        "action": pa.FixedSizeListArray.from_arrays(steps()["action"][rows].ravel(), 2),
        "next.done": frames == np.take(LENGTHS, numbers) - 1,
        STILL: [png(np.full((4, 6, 3), row, np.uint8)) for row in rows],
        "timestamp": (frames / FPS).astype(np.float32),
    }
    return pa.table(columns | {"episode_index": numbers, "index": rows, "task_index": numbers % 2})


def write_lerobot(root, version):
    """Row r has the grey 10 r on top, 250 - 10 r at the wrist, and r in the still image."""
    features = {
        "action": ("float32", [2]),
        "next.done": ("bool", [1]),
        TOP: ("video", [16, 32, 3]),
        WRIST: ("video", [3, 16, 32]),
        STILL: ("image", [4, 6, 3]),
        "timestamp": ("float32", [1]),
    } | dict.fromkeys(["episode_index", "index", "task_index"], ("int64", [1]))
    info = {"codebase_version": version, "fps": FPS, "total_episodes": 3, "chunks_size": 2}
    info["features"] = {key: {"dtype": dtype, "shape": shape} for key, (dtype, shape) in features.items()}
    (root / "meta").mkdir(parents=True)
    info |= _write_shared_files(root) if version == "v3.0" else _write_own_files(root)
    (root / "meta/info.json").write_text(json.dumps(info))
    return root


def _save(table, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path, **options)


def _greys(key, episodes):
    return 10 * rows_of(episodes) if key == TOP else 250 - 10 * rows_of(episodes)


def _write_own_files(root):
    data = "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet"
    video = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"
    for episode in range(3):
        names = {"episode_chunk": episode // 2, "episode_index": episode}
        _save(_table([episode]), root / data.format(**names))
        for key in (TOP, WRIST):
            write_video(root / video.format(video_key=key, **names), _greys(key, [episode]))
    lines = {
        "episodes": [{"episode_index": episode, "length": length} for episode, length in enumerate(LENGTHS)],
        "tasks": [{"task_index": index, "task": task} for index, task in enumerate(TASKS)],
    }
    for name, records in lines.items():
        (root / f"meta/{name}.jsonl").write_text("\n".join(map(json.dumps, records)))
    return {"data_path": data, "video_path": video}


def _write_shared_files(root):
    data = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
    video = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
    records = [{"episode_index": episode, "length": length} for episode, length in enumerate(LENGTHS)]
    for key, files in {None: [[0], [1, 2]], TOP: [[0, 1, 2]], WRIST: [[0, 1], [2]]}.items():
        for index, episodes in enumerate(files):
            group, names = f"videos/{key}" if key else "data", {"chunk_index": 0, "file_index": index}
            if key:
                write_video(root / video.format(video_key=key, **names), _greys(key, episodes))
            else:
                _save(_table(episodes), root / data.format(**names), row_group_size=4)
            for episode in episodes:
                start = (STARTS[episode] - STARTS[episodes[0]]) / FPS
                times = {"from_timestamp": start, "to_timestamp": start + LENGTHS[episode] / FPS} if key else {}
                records[episode] |= {f"{group}/{name}": value for name, value in (names | times).items()}
    _save(pa.Table.from_pylist(records), root / "meta/episodes/chunk-000/file-000.parquet")
    _save(pa.table({"task_index": [0, 1], "__index_level_0__": TASKS}), root / "meta/tasks.parquet")
    return {"data_path": data, "video_path": video}
