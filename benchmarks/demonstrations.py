"""For the part `robots`: recorded demonstrations where the environment names them, and otherwise drawn ones."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

import jitreplay as jr
from benchmarks.workload import sized

PUSHT_VARIABLE, LEROBOT_VARIABLE = "BENCHMARKS_PUSHT", "BENCHMARKS_LEROBOT"
IMAGES = jr.Frames(stack=1, compress=True, dtype="uint8")
TABLE, SIDE = 512, 96  # the table's width in the units of a position, and in pixels
GREEN, GREY, BLUE = (144, 238, 144), (143, 163, 184), (65, 105, 225)
EPISODES = sized(206, 3)
FRAMES, FRAME_SIZE, FPS = sized(150, 6), sized((480, 640), (64, 64)), 30


class Pushes(NamedTuple):
    name: str
    steps: dict[str, np.ndarray]  # state, action and img
    ends: np.ndarray


class Recording(NamedTuple):
    """One episode of a LeRobot folder, and one of its cameras."""

    name: str
    folder: Path
    episode: int
    camera: str
    other_cameras: list[str]
    video: Path


def pushes() -> Pushes:
    if not (path := os.environ.get(PUSHT_VARIABLE)):
        return draw_pushes(EPISODES)
    with jr.datasets.from_zarr(path, fields={"img": IMAGES}, output="numpy") as buffer:
        held = buffer.get(buffer.ids())
        steps = {key: held[key].copy() for key in ("state", "action", "img")}
        return Pushes("Diffusion Policy's Push-T", steps, np.cumsum(np.asarray(buffer.episodes()["length"])))


def draw_pushes(episodes: int) -> Pushes:
    """A disc follows a wandering target over a table, and drags a T along when it is near."""
    rng = np.random.default_rng(0)
    lengths = rng.integers(50, 200, episodes)
    states, actions = [], []
    for length in lengths:
        agent, block, angle = rng.uniform(100, 400, 2), rng.uniform(150, 350, 2), rng.uniform(0, 2 * np.pi)
        target, velocity = agent, np.zeros(2)
        for _ in range(length):
            velocity = 0.9 * velocity + 0.01 * (block - target) + rng.normal(0, 2, 2)
            target = (target + velocity).clip(20, TABLE - 20)
            states.append([*agent, *block, angle])
            actions.append(target.round())
            move = (target - agent) / 2
            if np.hypot(*(agent - block)) < 50:
                block, angle = (block + move / 2).clip(130, TABLE - 130), (angle + move[0] / 100) % (2 * np.pi)
            agent = agent + move
    steps = {"state": np.array(states, np.float32), "action": np.array(actions, np.float32)}
    return Pushes("drawn pushes", steps | {"img": _render(steps["state"])}, np.cumsum(lengths))


def _render(states: np.ndarray) -> np.ndarray:
    y, x = (np.indices((SIDE, SIDE), np.float32) + 0.5) * (TABLE / SIDE)

    def outside_t(at_x: float, at_y: float, angle: float) -> np.ndarray:
        cos, sin = np.cos(angle, dtype=np.float32), np.sin(angle, dtype=np.float32)
        across, along = abs((x - at_x) * cos + (y - at_y) * sin), (y - at_y) * cos - (x - at_x) * sin
        return np.minimum(np.maximum(across - 60, abs(along - 15) - 15), np.maximum(across - 15, abs(along - 60) - 60))

    def painted(image: np.ndarray, outside: np.ndarray, colour: tuple[int, int, int]) -> np.ndarray:
        """With soft edges, as the recorded ones have. `outside` is each pixel's distance from the shape."""
        cover, image = 0.5 - outside * (SIDE / TABLE), image.copy()
        covered = np.nonzero(cover > 0)
        image[covered] = image[covered] + np.minimum(cover[covered], 1)[:, None] * np.subtract(colour, image[covered])
        return image

    table = painted(np.full((SIDE, SIDE, 3), 255, np.uint8), outside_t(256, 256, np.pi / 4), GREEN)
    images, pose = np.empty((len(states), SIDE, SIDE, 3), np.uint8), None
    for row, (agent_x, agent_y, *block) in enumerate(states.tolist()):
        if block != pose:
            scene, pose = painted(table, outside_t(*block), GREY), block
        images[row] = painted(scene, np.sqrt((x - agent_x) ** 2 + (y - agent_y) ** 2) - 15, BLUE)
    return images


def recording(scratch: Path) -> Recording:
    """The first episode that has its video. A drawn one is written into `scratch`."""
    given = os.environ.get(LEROBOT_VARIABLE)
    folder = Path(given) if given else scratch
    if not given:
        # Where it may, SVT-AV1 gives its calling thread a real-time priority for good, and children inherit that.
        with ThreadPoolExecutor(1) as thread:
            thread.submit(write_recording, folder).result()
    info = json.loads((folder / "meta/info.json").read_text(encoding="utf-8"))
    cameras = [key for key, feature in info["features"].items() if feature["dtype"] == "video"]
    if cameras and info["codebase_version"].startswith("v2"):
        for episode in range(info["total_episodes"]):
            place = {"episode_chunk": episode // info["chunks_size"], "episode_index": episode}
            if (video := folder / info["video_path"].format(video_key=cameras[0], **place)).is_file():
                name = f"episode {episode} of a LeRobot recording of a {info.get('robot_type') or 'robot'}"
                return Recording(name if given else "a drawn video", folder, episode, cameras[0], cameras[1:], video)
    raise ValueError(f"{LEROBOT_VARIABLE} must name a v2 folder with a video for an episode, but {given!r} has none")


def write_recording(folder: Path) -> None:
    """One episode, in which a noisy camera pans over a texture. It is encoded with LeRobot's default settings."""
    import av
    import pyarrow as pa
    import pyarrow.parquet as pq

    rng, (height, width) = np.random.default_rng(0), FRAME_SIZE
    patches = av.VideoFrame.from_ndarray(rng.integers(40, 200, (height // 16, width // 16, 3), np.uint8), "rgb24")
    texture = patches.reformat(width + FRAMES, height, interpolation="BICUBIC").to_ndarray()
    os.environ.setdefault("SVT_LOG", "1")  # errors only
    with av.open(str(folder / "camera.mp4"), "w") as file:
        stream = file.add_stream("libsvtav1", FPS, options={"g": "2", "crf": "30", "preset": "12"})
        stream.height, stream.width = FRAME_SIZE
        for left in range(FRAMES):
            image = texture[:, left : left + width] + rng.integers(8, size=(height, width, 1), dtype=np.uint8)
            file.mux(stream.encode(av.VideoFrame.from_ndarray(image, "rgb24")))
        file.mux(stream.encode())

    actions = pa.FixedSizeListArray.from_arrays(rng.random(FRAMES * 26, np.float32), 26)
    columns = {"action": actions, "timestamp": np.arange(FRAMES, dtype=np.float32) / FPS}
    pq.write_table(pa.table(columns), folder / "steps.parquet")
    features = {
        "action": {"dtype": "float32", "shape": [26]},
        "timestamp": {"dtype": "float32", "shape": [1]},
        "camera": {"dtype": "video", "shape": [height, width, 3]},
    }
    info = {"codebase_version": "v2.1", "fps": FPS, "total_episodes": 1, "chunks_size": 1000, "features": features}
    info |= {"data_path": "steps.parquet", "video_path": "{video_key}.mp4"}
    (folder / "meta").mkdir()
    (folder / "meta/info.json").write_text(json.dumps(info))
    (folder / "meta/episodes.jsonl").write_text(json.dumps({"episode_index": 0, "length": FRAMES}))
