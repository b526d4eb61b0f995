import json
import shutil
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jitreplay as jr
from jitreplay.datasets import from_lerobot
from tests.datasets.robots import (
    LENGTHS,
    STILL,
    TASKS,
    TOP,
    WRIST,
    held,
    png,
    rows_of,
    steps,
    write_lerobot,
    write_video,
)

VIDEO = f"videos/chunk-001/{TOP}/episode_000002.mp4"
TABLE = "data/chunk-001/episode_000002.parquet"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return {version: write_lerobot(tmp_path_factory.mktemp("lerobot"), version) for version in ("v2.0", "v2.1", "v3.0")}


@pytest.fixture
def root(saved, tmp_path):
    return shutil.copytree(saved["v2.1"], tmp_path / "set")


def edit_info(root, **changes):
    path = root / "meta/info.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_column(path, name, values):
    table = pq.read_table(path)
    pq.write_table(table.set_column(table.column_names.index(name), name, pa.array(values)), path)


def assert_holds(buffer, episodes):
    batch, rows = held(buffer), rows_of(episodes)
    assert buffer.episodes()[["length", "end"]].tolist() == [(LENGTHS[episode], "cut") for episode in episodes]
    np.testing.assert_equal((batch.index, batch.action), (rows, steps()["action"][rows]))
    assert batch.task == [TASKS[episode % 2] for episode in episodes for _ in range(LENGTHS[episode])]
    for key, greys in {TOP: 10 * rows, WRIST: 250 - 10 * rows, STILL: rows}.items():
        np.testing.assert_allclose(batch[key].mean((1, 2, 3)), greys, atol=0 if key == STILL else 4)


@pytest.mark.parametrize("version", ["v2.0", "v2.1", "v3.0"])
@pytest.mark.parametrize("episodes", [None, [2], [2, 0, 1]])
def test_each_step_has_its_own_row_pictures_and_task(saved, version, episodes):
    buffer = from_lerobot(saved[version], episodes=episodes)
    assert_holds(buffer, episodes or [0, 1, 2])
    assert buffer.fields[TOP] == buffer.fields[WRIST] == jr.Field((16, 32, 3), "uint8")
    assert (buffer.fields["next.done"], buffer.ends) == (jr.Field((), bool), jr.Ends(None, None))


def test_resize_scales_videos_and_images_which_may_be_frames_in_mapped_storage(root, tmp_path):
    write_video(root / VIDEO, 10 * rows_of([2]), size=(32, 32))
    with pytest.raises(ValueError, match=r"\(32, 32, 3\) in episode 2, but \(16, 32, 3\) before. Pass resize="):
        from_lerobot(root)
    fields = {TOP: jr.Frames(1, compress=True)}
    with from_lerobot(root, resize=(8, 12), fields=fields, storage=jr.Mapped(tmp_path / "mapped")) as buffer:
        assert_holds(buffer, [0, 1, 2])
        assert {held(buffer)[key].shape for key in (TOP, WRIST, STILL)} == {(16, 8, 12, 3)}


def hide_codec(path):
    path.write_bytes(path.read_bytes().replace(b"mp4v", b"none").replace(b"esds", b"free"))


def test_a_videos_tags_need_not_be_utf8(root):
    video = (root / VIDEO).read_bytes()
    assert b"VideoHandler" in video
    (root / VIDEO).write_bytes(video.replace(b"VideoHandler", "VidéoHandler".encode("latin-1")))
    assert_holds(from_lerobot(root, episodes=[2]), [2])


def test_frames_are_found_by_their_timestamps(root):
    write_video(root / VIDEO, [grey for row in rows_of([2]) for grey in (10 * row, 10 * row + 40)], rate=20)
    assert_holds(from_lerobot(root, episodes=[2]), [2])


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda root: write_video(root / VIDEO, range(7)), "at 0.700 s, but .* is too short: its last is at 0.600 s"),
        (lambda root: write_video(root / VIDEO, range(8), rate=7), "is out of step"),
        (lambda root: (root / VIDEO).write_bytes((root / VIDEO).read_bytes()[:200]), "episode_000002.mp4' is damaged"),
        (lambda root: (root / VIDEO).write_text("ffconcat version 1.0\nfile other.mp4\n"), "or no MP4"),
        (lambda root: hide_codec(root / VIDEO), "has a codec that"),
        (lambda root: (root / TABLE).write_bytes(b"PAR1"), "isn't a whole Parquet file"),
        (lambda root: pq.write_table(pq.read_table(root / TABLE)[:7], root / TABLE), "length of 8, but .* has 7 rows"),
        (lambda root: edit_column(root / TABLE, "timestamp", np.zeros(8)), "timestamps of episode 2 must rise"),
        (lambda root: edit_column(root / TABLE, "task_index", [5] * 8), "task_index 5"),
        (lambda root: edit_column(root / TABLE, "action", [[0.0]] * 8), r"has shape \(1,\) in episode 2"),
        (lambda root: edit_info(root, codebase_version="v1.6"), "format 'v1.6'"),
        (lambda root: edit_info(root, total_episodes=9), r"lists 3.*episodes=\[0, 1, 2\]"),
        (lambda root: edit_info(root, data_path="{episode_index.real}"), "must be a template"),
        (lambda root: edit_info(root, data_path="{episode_index:9999999999d}"), "must be a template"),
        (lambda root: edit_info(root, data_path="../{episode_index}.parquet"), "leads outside"),
        (lambda root: edit_info(root, video_path=f"{root.parent}/a.mp4"), "leads outside"),
        (lambda root: edit_info(root, features={TOP: {"dtype": "video", "shape": [2**30] * 2}}), "one step of key"),
        (lambda root: (root / "meta/episodes.jsonl").write_text("{"), "line 1 of meta/episodes.jsonl"),
    ],
)
def test_a_faulty_dataset_is_refused_before_anything_is_added(root, damage, cause):
    buffer = from_lerobot(root, episodes=[0], capacity=100)
    shutil.copy(root / VIDEO, (root / VIDEO).with_name("other.mp4"))
    damage(root)
    with pytest.raises(ValueError, match=cause):
        from_lerobot(root, into=None if "key" in cause else buffer)
    assert_holds(buffer, [0])


def test_an_episode_never_takes_the_next_ones_frames(saved, tmp_path):
    root = shutil.copytree(saved["v3.0"], tmp_path / "set")
    edit_column(root / "meta/episodes/chunk-000/file-000.parquet", f"videos/{TOP}/to_timestamp", [0.4, 0.8, 1.6])
    with pytest.raises(ValueError, match="episode 0 needs a frame at 0.400 s, but its part of .* is too short"):
        from_lerobot(root)


def test_a_picture_that_fails_late_says_what_the_buffer_keeps(root):
    buffer = from_lerobot(root, episodes=[1], capacity=100)
    edit_column(root / TABLE, STILL, [{"bytes": b"damaged", "path": ""}] * 8)
    with pytest.raises(ValueError, match="of episode 2 can't be decoded.*keeps .* the data's first 1 episode\\."):
        from_lerobot(root, episodes=[0, 2], into=buffer)
    assert_holds(buffer, [1, 0])


def test_the_first_missing_file_is_named_with_advice_that_works(root, monkeypatch):
    (root / VIDEO).unlink()
    with pytest.raises(
        FileNotFoundError, match=rf"000002.mp4' is missing.*episodes=\[0, 1\].*fields={{'{TOP}': None}}"
    ):
        from_lerobot(root)
    assert_holds(from_lerobot(root, episodes=[0, 1]), [0, 1])
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(ImportError, match='"lerobot" extra'):
        from_lerobot(root, fields={TOP: None})
    (root / "meta/tasks.jsonl").unlink()
    edit_column(root / TABLE, STILL, [b"damaged"] * 8)
    buffer = from_lerobot(root, fields=dict.fromkeys([TOP, WRIST, STILL, "task"]))
    assert list(buffer.fields) == ["action", "next.done", "timestamp", "episode_index", "index", "task_index"]


def test_links_may_lead_into_the_hubs_blobs_and_nowhere_else(root, tmp_path):
    cache = tmp_path / "datasets--lab--set"
    snapshot = shutil.copytree(root, cache / "snapshots/0a1b")
    (cache / "blobs").mkdir()
    for number, path in enumerate([path for path in snapshot.rglob("*") if path.is_file()]):
        path.symlink_to(path.rename(cache / f"blobs/{number}"))
    assert_holds(from_lerobot(snapshot), [0, 1, 2])
    (snapshot / VIDEO).unlink()
    (snapshot / VIDEO).symlink_to(root / VIDEO)
    with pytest.raises(ValueError, match="leads outside the dataset's folder"):
        from_lerobot(snapshot)


def test_images_may_be_depths_or_files_in_the_folder(root):
    edit_column(root / TABLE, STILL, [png(np.full((4, 6), 1000, np.uint16))] * 8)
    depths = held(from_lerobot(root, episodes=[2], output="numpy"))[STILL]
    assert (depths.shape, depths.dtype, depths.min()) == ((8, 4, 6, 1), np.uint16, 1000)
    (root / "frame.png").write_bytes(png(np.full((4, 6, 3), 7, np.uint8))["bytes"])
    edit_column(root / TABLE, STILL, [{"bytes": None, "path": "frame.png"}] * 8)
    assert (held(from_lerobot(root, episodes=[2]))[STILL] == 7).all()
    edit_column(root / TABLE, STILL, [{"bytes": None, "path": "../frame.png"}] * 8)
    with pytest.raises(ValueError, match="leads outside"):
        from_lerobot(root, episodes=[2])


def test_files_as_other_tools_save_them_load_the_same(root):
    info = json.loads((root / "meta/info.json").read_text())
    info["data_path"] = info["data_path"].replace("/", "\\")
    info = {key.upper(): value for key, value in info.items()} | {"note": "new"}
    (root / "meta/info.json").write_text(json.dumps(info, indent=2), "utf-8-sig")
    lines = (root / "meta/episodes.jsonl").read_text().splitlines()
    (root / "meta/episodes.jsonl").write_text("\r\n\r\n".join(lines[::-1]), "utf-8-sig")
    edit_column(root / TABLE, "action", steps()["action"][8:].tolist())
    edit_column(root / TABLE, "index", rows_of([2])[:, None].tolist())
    assert_holds(from_lerobot(root), [0, 1, 2])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"episodes": [3]}, r"there is no episode 3: the episodes are \[0, 1, 2\]"),
        ({"episodes": [1, 1]}, "each once"),
        ({"episodes": 2}, "must list"),
        ({"episodes": [0.5]}, "must be integers"),
        ({"resize": 64}, r"must be \(height, width\)"),
        ({"resize": (0, 64)}, "the height in resize"),
        ({"fields": {"observation.images.tops": None}}, f"Did you mean '{TOP}'"),
        ({"into": jr.ReplayBuffer(100)}, "has no Text of that name"),
    ],
)
def test_bad_arguments_are_refused(saved, options, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        from_lerobot(saved["v3.0"], **options)


def test_rows_out_of_order_and_a_task_with_two_texts_are_refused(tmp_path):
    root, no_videos = write_lerobot(tmp_path, "v2.1"), {TOP: None, WRIST: None}
    path = root / "data/chunk-000/episode_000001.parquet"
    pq.write_table(pq.read_table(path).append_column("frame_index", [[0, 2, 1]]), path)
    with pytest.raises(ValueError, match="rows of episode 1 are out of order"):
        from_lerobot(root, episodes=[1], fields=no_videos)
    with (root / "meta/tasks.jsonl").open("a") as file:
        file.write('\n{"task_index": 0, "task": "Wait"}')
    with pytest.raises(ValueError, match="task 0 as both 'Pick the cube' and 'Wait'"):
        from_lerobot(root, episodes=[0], fields=no_videos)


def test_a_long_load_shows_its_progress_while_it_indexes_the_videos_too(root, capsys, monkeypatch):
    monkeypatch.setattr("jitreplay.utils.progress.QUIET_SECONDS", 0)
    from_lerobot(root)
    lines = [line.partition(":")[0] for line in capsys.readouterr().err.splitlines() if " in " in line]
    assert lines == ["Indexing 'set'", "Loading 'set'"]
