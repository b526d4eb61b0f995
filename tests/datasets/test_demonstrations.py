import json
import pickle
import shutil
import sys
import threading
import tracemalloc
from functools import partial

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import zarr

import jitreplay as jr
from jitreplay.datasets import from_arrays, from_lerobot, from_robomimic, from_zarr
from jitreplay.utils import progress
from tests.datasets.robots import IS_OLD_ZARR, LENGTHS, held, rows_of, steps, write_robomimic, write_zarr
from tests.soak.points import Run

ENDS = [5, 8, 16]
NO_FLAGS = jr.Ends(None, None)
SMALL_FRAMES = jr.Frames(1, compress=True, dtype="uint8")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return write_zarr(tmp_path_factory.mktemp("zarr") / "set.zarr")


@pytest.fixture
def store(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "set.zarr")


@pytest.fixture
def file(tmp_path):
    return write_robomimic(tmp_path / "demo.hdf5")


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def assert_is_the_data(buffer):
    assert buffer.episodes()[["length", "end"]].tolist() == [(length, "cut") for length in LENGTHS]
    np.testing.assert_equal(dict(held(buffer)), steps())


@pytest.mark.parametrize("form", ["folder", "format 3", "zip", "zipped folder", "group"])
def test_a_zarr_store_loads_every_row_under_its_own_keys(saved, tmp_path, form):
    source = {
        "folder": lambda: str(saved),
        "format 3": lambda: write_zarr(tmp_path / "new.zarr", version=3),
        "zip": lambda: shutil.make_archive(tmp_path / "set", "zip", saved),
        "zipped folder": lambda: shutil.make_archive(tmp_path / "set", "zip", saved.parent),
        "group": lambda: zarr.open_group(str(saved), mode="r"),
    }[form]()
    buffer = from_zarr(source)
    assert (buffer.capacity, buffer.ends) == (16, NO_FLAGS)
    assert_is_the_data(buffer)


def test_the_layouts_own_names_match_in_any_case_and_stray_arrays_are_named(tmp_path):
    arrays = {"Data/obs/Pos": np.arange(4), "Meta/EpisodeEnds": [[1.0], [1.0], [4.0]], "Meta/seed": [1], "cost": [0]}
    with pytest.warns(UserWarning, match=r"\['cost'\] lie outside 'Data'"):
        buffer = from_zarr(write_zarr(tmp_path / "set.zarr", arrays))
    assert held(buffer).obs["Pos"].tolist() == [0, 1, 2, 3]
    assert buffer.episodes()["length"].tolist() == [1, 3]


def test_float_images_with_whole_values_become_uint8_frames_and_others_are_refused(saved):
    images = held(from_zarr(saved, fields={"img": SMALL_FRAMES})).img
    assert images.dtype == np.uint8
    np.testing.assert_equal(images, steps()["img"])
    for value in (0.5, 256, -1, np.nan):
        data = steps()
        data["img"][9, 0, 0, 0] = value
        with pytest.raises(ValueError, match="is uint8, which can't hold"):
            from_arrays(data, episode_ends=ENDS, fields={"img": SMALL_FRAMES})
    with pytest.raises(ValueError, match=r"For single images, declare Frames\(stack=1\)"):
        from_zarr(saved, fields={"action": jr.Frames()})


def test_a_key_that_is_left_out_is_never_read(store):
    (store / "data/img/2.0.0.0").write_bytes(b"damaged")
    assert list(from_zarr(store, fields={"img": None}).fields) == ["action"]
    with pytest.raises(ValueError, match="key 'img' is damaged in rows"):
        from_zarr(store)
    with pytest.raises(ValueError, match="the fields name 'imgs'.*Did you mean 'img'"):
        from_zarr(store, fields={"imgs": None})


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


@pytest.mark.parametrize(
    "changes",
    [
        {"dtype": "|O", "filters": [{"id": "pickle"}], "compressor": None},
        {"compressor": {"id": "pickle"}},
        {"dtype": [["a", "|O"]], "filters": [{"id": "json2"}]},
    ],
)
def test_a_pickle_in_a_zarr_store_is_never_decoded(store, tmp_path, changes):
    edit(store / "data/action/.zarray", **changes)
    (store / "data/action/0.0").write_bytes(pickle.dumps(Trap(tmp_path / "ran")))
    with pytest.raises(TypeError, match="never decoded. To leave it out, pass fields={'action': None}"):
        from_zarr(store)
    assert len(from_zarr(store, fields={"action": None})) == 16
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["data/img/1.0.0.0", "data/img", "meta"])
def test_a_link_out_of_a_zarr_folder_is_refused(store, tmp_path, name):
    (store / name).rename(tmp_path / "outside")
    (store / name).symlink_to(tmp_path / "outside")
    with pytest.raises(ValueError, match="leads outside the dataset's folder"):
        from_zarr(store)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [({"shape": [16, 2**20, 2**20, 3]}, "one step of key 'img'"), ({"chunks": [2**40, 8, 8, 3]}, "one chunk of key")],
)
def test_a_declared_size_that_cannot_fit_is_refused(store, changes, cause):
    edit(store / "data/img/.zarray", **changes)
    with pytest.raises(MemoryError, match=cause):
        from_zarr(store)


def test_more_steps_than_can_fit_are_refused_before_they_are_read(tmp_path):
    write_zarr(tmp_path / "set.zarr", {"data/img": np.zeros((1, 512, 512), np.float32), "meta/episode_ends": [2**24]})
    edit(tmp_path / "set.zarr/data/img/.zarray", shape=[2**24, 512, 512])
    with pytest.raises(MemoryError, match="a buffer of 16,777,216 steps"):
        from_zarr(tmp_path / "set.zarr")


@pytest.mark.bulky
def test_a_load_streams_and_shows_its_progress(tmp_path, capsys, monkeypatch):
    images = np.broadcast_to(np.arange(48, dtype=np.float32)[:, None, None], (48, 512, 512))  # 50 MB
    write_zarr(tmp_path / "set.zarr", {"data/img": images, "meta/episode_ends": [20, 48]})
    load = partial(from_zarr, tmp_path / "set.zarr", fields={"img": SMALL_FRAMES}, output="numpy")
    assert load().get([0, 19, 47]).img.mean((1, 2)).tolist() == [0, 19, 47]
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    tracemalloc.start()
    try:
        load()
        assert tracemalloc.get_traced_memory()[1] < 25e6
    finally:
        tracemalloc.stop()
    assert "Loading the Zarr store: 13 MB in" in capsys.readouterr().err


def test_what_is_no_store_of_this_layout_is_named(store, tmp_path):
    (tmp_path / "cut.zip").write_bytes(b"PK\x03\x04")
    for source, kind, cause in [
        (tmp_path, FileNotFoundError, "is no Zarr group.*Did you mean .*set.zarr"),
        (tmp_path / "absent", FileNotFoundError, "there is no file or folder"),
        (tmp_path / "cut.zip", ValueError, "nor a whole zip file"),
        (store / "data", ValueError, r"arrays are \['action', 'img'\]"),
        (steps(), TypeError, "use from_arrays"),
    ]:
        with pytest.raises(kind, match=cause):
            from_zarr(source)


@pytest.mark.parametrize(
    ("load", "library", "extra"),
    [(from_zarr, "zarr", "zarr"), (from_robomimic, "h5py", "datasets"), (from_lerobot, "pyarrow.parquet", "lerobot")],
)
def test_a_missing_library_names_its_extra(monkeypatch, load, library, extra):
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(ImportError, match=f'with its "{extra}" extra'):
        load("data")


def test_episodes_go_whole_to_the_emptiest_env(saved):
    buffer = from_zarr(saved, num_envs=2)
    assert buffer.capacity == 22
    assert buffer.episodes()[["env", "length"]].tolist() == [(0, 5), (1, 3), (1, 8)]
    assert buffer.episode(2).action[:, 0].tolist() == list(range(8, 16))


def test_a_smaller_capacity_keeps_the_newest_steps(saved):
    assert held(from_zarr(saved, capacity=3)).action[:, 0].tolist() == [13, 14, 15]
    with pytest.warns(UserWarning, match="needs a capacity of 16 steps"):
        from_zarr(saved, into=jr.ReplayBuffer(3, ends=NO_FLAGS))


def test_demonstrations_go_into_a_buffer_or_beside_one_in_a_mix(saved):
    online = jr.ReplayBuffer(100, ends=NO_FLAGS)
    online.add(action=[99.0, 99.0])
    batch = jr.mix({"demos": (from_zarr(saved, fields={"img": None}), 0.75), "online": (online, 0.25)}).sample(8)
    assert (batch.action[:, 0] == 99).sum() == 2
    with pytest.raises(ValueError, match="Leave them out: fields={'img': None}"):
        from_zarr(saved, into=online)
    with pytest.raises(TypeError, match="can only leave keys out"):
        from_zarr(saved, into=online, fields={"img": SMALL_FRAMES})
    assert from_zarr(saved, into=online, fields={"img": None}) is online
    assert online.episodes()["length"].tolist() == [1, *LENGTHS]


def test_a_failed_load_leaves_a_buffer_unchanged_and_a_mapped_folder_free(saved, store, tmp_path, monkeypatch):
    monkeypatch.setattr("jitreplay.datasets.robots.demonstrations.CHUNK_BYTES", 1600)  # two rows at a time
    (store / "data/img/4.0.0.0").write_bytes(b"damaged")
    buffer = jr.ReplayBuffer(100, ends=NO_FLAGS)
    buffer.extend(steps())
    for options in ({"into": buffer}, {"storage": jr.Mapped(tmp_path / "mapped")}):
        with pytest.raises(ValueError, match="damaged in rows 12 to 14"):
            from_zarr(store, **options)
    assert buffer.episodes()[["length", "end"]].tolist() == [(16, "open")]
    from_zarr(saved, storage=jr.Mapped(tmp_path / "mapped")).close()
    with jr.ReplayBuffer(16, ends=NO_FLAGS, storage=jr.Mapped(tmp_path / "mapped", "open")) as reopened:
        assert_is_the_data(reopened)


@pytest.mark.skipif(IS_OLD_ZARR, reason="format 3")
def test_text_in_a_zarr_store_becomes_a_text_field(tmp_path):
    group = zarr.open_group(write_zarr(tmp_path / "set.zarr", {"meta/episode_ends": [2]}, version=3))
    group.create_array("data/goal", shape=(2,), dtype=str)[:] = ["left", "über"]
    assert held(from_zarr(group)).goal == ["left", "über"]


@pytest.mark.parametrize("form", ["mapping", "lists", "frame", "table", "npz"])
def test_arrays_with_episode_ends_are_stored_as_they_are(form, tmp_path):
    lists = {key: value.tolist() for key, value in steps().items()}
    np.savez(tmp_path / "set.npz", Stops=ENDS, **steps())
    source, ends = {
        "mapping": (steps() | {"episode_ends": ENDS}, np.array(ENDS)),
        "lists": (lists, (0, *ENDS)),
        "frame": (pd.DataFrame(lists), pd.Series(ENDS)),
        "table": (pa.table(lists), ENDS),
        "npz": (tmp_path / "set.npz", "Stops"),
    }[form]
    assert_is_the_data(from_arrays(source, episode_ends=ends))


@pytest.mark.parametrize("table", [dict, pd.DataFrame, pa.table])
def test_text_and_declared_ragged_columns_keep_their_lengths(table):
    data = table({"say": ["go", "stop now", ""], "points": [[1, 2], [], [3]], "note": [None, 1, 2]})
    batch = held(
        from_arrays(data, episode_ends=[3], fields={"points": jr.Ragged("int32", max_length=4)}, ignore="note")
    )
    assert (batch.say, batch.points.tolist()) == (["go", "stop now", ""], [[1, 2], [], [3]])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"episode_ends": [4, 7, 15]}, "last rows, add 1 to each"),
        ({"episode_ends": LENGTHS}, "lengths, use their cumulative sum"),
        ({"episode_ends": [8, 5, 16]}, "rising to the 16 rows"),
        ({"episode_ends": [5.5, 16]}, "whole numbers"),
        ({"episode_ends": np.arange(16) == 15}, "np.flatnonzero"),
        ({"episode_ends": []}, r"has shape \(0,\)"),
        ({"episode_ends": 16}, "must be a list"),
        ({"episode_ends": "stops"}, "there is no key 'stops'"),
        ({"episode_ends": ENDS, "names": {"obs": "img"}}, "names= can't be given"),
        ({"episode_ends": ENDS, "fields": {"img": None, "action": None}}, "nothing to load"),
    ],
)
def test_wrong_episode_ends_are_refused_with_advice(options, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        from_arrays(steps(), **options)


@pytest.mark.parametrize("value", [np.zeros(3), 7])
def test_a_key_with_no_row_for_each_step_must_be_left_out(value):
    with pytest.raises(ValueError, match="To leave it out, pass fields={'seed': None}"):
        from_arrays(steps() | {"seed": value}, episode_ends=ENDS)
    assert_is_the_data(from_arrays(steps() | {"seed": value}, episode_ends=ENDS, fields={"seed": None}))


def test_text_may_lie_in_a_group():
    assert held(from_arrays({"arms": {0: ["up", "down"]}}, episode_ends=[2])).arms == {0: ["up", "down"]}


def test_only_the_key_that_lists_the_ends_passes_unread():
    flags = np.isin(np.arange(1, 17), ENDS)
    assert held(from_arrays({"episode_ends": flags}, episode_ends=ENDS)).episode_ends.tolist() == flags.tolist()
    assert_is_the_data(from_arrays(steps() | {"episode_ends": ENDS}, episode_ends=ENDS, fields={"episode_ends": None}))


def test_robomimic_demos_load_in_the_order_of_their_numbers(file):
    buffer = from_robomimic(file)
    batch = held(buffer)
    assert set(batch) == {"actions", "rewards", "dones", "obs", "next_obs"}
    assert buffer.episodes()[["length", "end"]].tolist() == [(length, "cut") for length in LENGTHS]
    np.testing.assert_equal((batch.actions, batch.obs["image"]), tuple(steps().values()))
    with h5py.File(file) as opened:
        train = from_robomimic(opened, mask="Train", ends=jr.Ends("dones", None))
        assert opened
    assert held(train).actions[:, 0].tolist() == rows_of([0, 2]).tolist()
    assert train.episodes()["end"].tolist() == ["terminated"] * 2
    with pytest.raises(ValueError, match=r"no mask 'valid': its masks are \['train'\]"):
        from_robomimic(file, mask="valid")


def test_next_obs_follows_obs_in_robomimics_fields(file):
    batch = held(from_robomimic(file, fields={"obs": {"image": SMALL_FRAMES}, "obs/pos": None}))
    assert list(batch.obs) == list(batch.next_obs) == ["image"]
    np.testing.assert_equal(batch.next_obs["image"], steps()["img"] + 10)
    assert "next_obs" not in from_robomimic(file, fields={"obs/image": SMALL_FRAMES, "next_obs": None}).fields


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (None, "'/data/demo_0' has key 'rewards', but '/data/demo_2' doesn't"),
        (np.zeros(4), "has 4 rows, but others 3"),
        (np.zeros((3, 2)), r"has shape \(2,\) in '/data/demo_2'"),
        ("link", "leads to another file"),
        ("external", "leads to another file"),
    ],
)
def test_a_demo_that_differs_or_leads_elsewhere_is_named(file, tmp_path, value, cause):
    with h5py.File(file, "a") as opened:
        demo = opened["data/demo_2"]
        del demo["rewards"]
        if isinstance(value, np.ndarray):
            demo["rewards"] = value
        elif value == "link":
            demo["rewards"] = h5py.ExternalLink(str(write_robomimic(tmp_path / "other.h5")), "data/demo_2/rewards")
        elif value == "external":
            demo.create_dataset("rewards", data=np.zeros(3), external=[(str(tmp_path / "other"), 0, 24)])
    with pytest.raises((TypeError, ValueError), match=f"{cause}.*fields={{'rewards': None}}"):
        from_robomimic(file)
    assert len(from_robomimic(file, fields={"rewards": None})) == 16


SHORT = jr.Ragged("int32", max_length=4)


@pytest.mark.parametrize("table", [dict, pd.DataFrame, pa.table])
def test_transitions_may_vary_in_length_and_end_where_the_observations_jump(table):
    obs, next_obs, action = [[1], [2, 2], [], [4]], [[2, 2], [0], [4], [5, 5]], [[], [1], [2, 3], []]
    data = {"obs": obs, "next_obs": next_obs, "action": action, "reward": [0] * 4, "terminated": [0] * 4}
    with pytest.raises(ValueError, match=r"declare a jr\.Ragged"):
        from_arrays(table(data))
    buffer = from_arrays(
        table(data | {"seen": obs}), extras="seen", fields=dict.fromkeys(["obs", "action", "seen"], SHORT)
    )
    batch = held(buffer)
    assert [batch[name].tolist() for name in ("obs", "next_obs", "action", "seen")] == [obs, next_obs, action, obs]
    assert buffer.episodes()["length"].tolist() == [2, 2]


def test_ragged_values_load_from_each_form_that_holds_them(tmp_path):
    rows = [[1], [2, 3], []]
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("data/demo_0/x", (3,), h5py.vlen_dtype("int32"))
        for row in range(2):
            file["data/demo_0/x"][row] = rows[row]
    assert held(from_robomimic(tmp_path / "a.h5", fields={"x": SHORT})).x.tolist() == rows
    data = {"x": jr.RaggedArray([1, 2, 3], [1, 2, 0]), "pair": np.array([["a", "b"]] * 3)}
    batch = held(from_arrays(data, episode_ends=[3], fields={"x": SHORT, "pair": jr.Text(max_length=1, count=2)}))
    assert (batch.x.tolist(), batch.pair) == (rows, [["a", "b"]] * 3)
    frame = pa.table({"x": [[[1, 2]], [[3, 4], [5, 6]]]}).to_pandas()
    pairs = from_arrays(frame, episode_ends=[2], fields={"x": jr.Ragged("int32", max_length=2, shape=2)})
    assert held(pairs).x.tolist() == [[[1, 2]], [[3, 4], [5, 6]]]


def test_a_gap_in_text_is_not_spelled_out():
    with pytest.raises(TypeError, match="'say' holds text, but row 1 is nan"):
        from_arrays(pd.DataFrame({"say": ["go", np.nan]}), episode_ends=[2])


def test_arrays_in_a_file_lead_to_no_other_file(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.update(say=["go", "stop"], Episode_Ends=[2])
        file["x"] = h5py.ExternalLink(str(write_robomimic(tmp_path / "b.h5")), "mask/train")
    with pytest.raises(TypeError, match="'x' leads to another file"):
        from_arrays(tmp_path / "a.h5", episode_ends=[2])
    assert dict(held(from_arrays(tmp_path / "a.h5", episode_ends="episode_ends", ignore="x"))) == {
        "say": ["go", "stop"]
    }
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder/meta.json").symlink_to(tmp_path / "a.h5")
    with pytest.raises(ValueError, match="leads outside"):
        from_arrays(tmp_path / "folder", episode_ends=[2])


def test_demos_go_by_their_numbers_and_other_keys_are_named(tmp_path):
    with h5py.File(write_robomimic(tmp_path / "a.h5"), "a") as file:
        file.move("data/demo_2", "data/Demo-2")
        file["more/demo_0/actions"] = [1]
        with pytest.warns(UserWarning, match=r"\['more'\] are no demos"):
            assert from_robomimic(file).episodes()["length"].tolist() == LENGTHS


@pytest.mark.parametrize("is_zipped", [False, True])
def test_a_zarr_key_that_lost_its_metadata_is_refused(tmp_path, is_zipped):
    path = write_zarr(tmp_path / "set.zarr")
    (path / "data/img/.zarray").unlink()
    (path / "data/act").write_text("a stray file")
    source = shutil.make_archive(str(path), "zip", path) if is_zipped else path
    with pytest.raises(TypeError, match=r"'img' has no \.zarray"):
        from_zarr(source)
    assert list(from_zarr(source, fields={"img": None}).fields) == ["action"]


TRANSITIONS = {"action": [0, 1, 2], "reward": [0] * 3, "terminated": [0, 0, 1], "truncated": [0] * 3}


@pytest.mark.parametrize("dtype", [h5py.string_dtype(), "S8"])
def test_transitions_keep_the_text_of_an_hdf5_file(tmp_path, dtype):
    fields = {"obs": jr.Text(max_length=8), "pair": jr.Text(max_length=1, count=2)}
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.update(TRANSITIONS, obs=np.array([b"go", "über".encode(), b""], dtype))
        file["pair"] = np.array([[b"a", b"b"]] * 3, dtype)
        batch = held(from_arrays(file, fields=fields, extras="pair"))
        assert (batch.obs, batch.next_obs, batch.pair) == (["go", "über", ""], ["über", "", ""], [["a", "b"]] * 3)
        file["obs"][2] = b"\xff"
        with pytest.raises(ValueError, match="'obs' must hold UTF-8 text, but row 2"):
            from_arrays(file, fields=fields, extras="pair")


@pytest.mark.parametrize("table", [dict, pd.DataFrame, pa.table])
def test_a_gap_among_values_that_vary_in_length_is_refused_by_its_row(table):
    for spec, obs in [(jr.Text(max_length=1), ["a", None, "b"]), (SHORT, [[1], None, []])]:
        with pytest.raises(ValueError, match="'obs' lacks a value in row 1"):
            from_arrays(table(TRANSITIONS | {"obs": obs, "next_obs": obs}), fields={"obs": spec})
    with pytest.raises((TypeError, ValueError), match="'say' .* row 1"):
        from_arrays(table({"say": ["go", None]}), episode_ends=[2])


def test_undeclared_values_that_vary_in_length_are_refused_with_advice(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", (2,), h5py.vlen_dtype("int32"))[1] = [2, 3]
    for source in (tmp_path / "a.h5", {"x": jr.RaggedArray([1, 2, 3], [1, 2])}):
        with pytest.raises(ValueError, match=r"'x' must have one shape.*declare a jr\.Ragged"):
            from_arrays(source, episode_ends=[2])


def test_a_long_load_of_demos_shows_each_of_its_stages(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    from_robomimic(write_robomimic(tmp_path / "a.h5"), into=jr.ReplayBuffer(16, ends=NO_FLAGS))
    lines = [line.partition(":")[0] for line in capsys.readouterr().err.splitlines() if " in " in line]
    assert lines == [f"{stage} the robomimic file" for stage in ("Indexing", "Checking", "Loading")]


def test_what_a_handler_raises_while_zarr_works_is_not_taken_for_damage(tmp_path):
    class PreemptedError(Exception):
        pass

    def preempt():
        raise PreemptedError

    load = partial(from_zarr, write_zarr(tmp_path / "store"), output="numpy")
    load()
    places = Run(load).places
    assert not [code for code, *_ in places if code.co_filename == threading.__file__ and code.co_name == "wait"]
    waits = [point for point, (code, *_) in enumerate(places) if code.co_name == "beyond_interrupts"]
    assert {type(Run(load, preempt, point.__eq__).error) for point in waits[::9]} == {PreemptedError}
