import os
import pickle

import numpy as np
import pytest

import jitreplay as jr
from tests.helpers import SAMPLERS, all_masses, counting, held, plain, refused
from tests.stored import FRAMES, assert_steps_follow_from_ids, content, fed, feed, files_of, play


def reopen(path, capacity, **options):
    return jr.ReplayBuffer(capacity, storage=jr.Mapped(path, mode="open"), **{"output": "numpy"} | options)


def test_a_reopened_buffer_has_its_steps_and_priorities_and_starts_a_new_episode(tmp_path):
    with counting(6, 4, np.arange(6), sampler=plain(), storage=jr.Mapped(tmp_path)) as buffer:
        buffer.update_priorities([3], [9])
    buffer = reopen(tmp_path, 4, sampler=plain())
    assert (held(buffer), all_masses(buffer)) == ([2, 3, 4, 5], [2, 9, 4, 5])
    buffer.add(x=6)
    assert (buffer.ids().tolist(), all_masses(buffer)) == ([3, 4, 5, 6], [9, 4, 5, 9])
    assert buffer.episodes()[["length", "end"]].tolist() == [(3, "cut"), (1, "open")]


@pytest.mark.parametrize("frames", FRAMES)
@pytest.mark.parametrize("sampler", SAMPLERS, ids=repr)
def test_it_draws_what_a_buffer_in_memory_does_before_and_after_reopening(tmp_path, sampler, frames):
    views = [jr.Sequence(3, edges="pad")] if frames == "plain" else []
    options = {"sampler": sampler, "views": views, "track_coverage": True}
    mapped, twin = fed(15, 40, frames, storage=jr.Mapped(tmp_path), **options), fed(15, 40, frames, **options)
    assert play(mapped, 6) == play(twin, 6)
    mapped.close()
    mapped = reopen(tmp_path, 40, num_envs=2, **options)
    twin.end_episode()
    assert play(mapped, 15) == play(twin, 15)
    assert content(mapped) == content(twin)


def test_it_holds_more_than_fits_in_memory(tmp_path, monkeypatch):
    monkeypatch.setattr("jitreplay.utils.memory.memory_limit", lambda: 20_000_000)
    with pytest.raises(MemoryError, match="storage=Mapped"):
        counting(3, 4_000_000)
    assert held(counting(3, 4_000_000, storage=jr.Mapped(tmp_path))) == [0, 1, 2]


def test_more_than_fits_on_the_disk_is_refused_and_the_folder_stays_usable(tmp_path):
    with pytest.raises(MemoryError, match=r"needs about 7 EB .* has only .* free"):
        jr.ReplayBuffer(1e9, {"x": jr.Field((84, 84, 10**6), "uint8")}, storage=jr.Mapped(tmp_path))
    assert held(counting(3, storage=jr.Mapped(tmp_path))) == [0, 1, 2]


def test_creating_refuses_a_folder_that_holds_anything(tmp_path):
    counting(3, storage=jr.Mapped(tmp_path / "mapped")).close()
    counting(3).save(tmp_path / "saved")
    for name, match in (("mapped", "use mode='open'"), ("saved", "needs an empty folder")):
        before = files_of(tmp_path / name)
        with pytest.raises(FileExistsError, match=match):
            counting(3, storage=jr.Mapped(tmp_path / name))
        assert files_of(tmp_path / name) == before


def test_a_mapped_folder_and_a_checkpoint_are_not_mistaken_for_each_other(tmp_path):
    buffer = counting(3, storage=jr.Mapped(tmp_path / "mapped"))
    buffer.save(tmp_path / "saved")
    with refused(buffer, FileExistsError, "no checkpoint"):
        buffer.save(tmp_path / "mapped")
    with pytest.raises(ValueError, match="holds Mapped storage, not a checkpoint"):
        jr.load(tmp_path / "mapped")
    with pytest.raises(FileNotFoundError, match="holds no mapped buffer"):
        reopen(tmp_path / "saved", 3)
    with pytest.raises(ValueError, match="needs mode='create'"):
        jr.load(tmp_path / "saved", storage=jr.Mapped(tmp_path / "mapped", mode="open"))


def test_it_has_one_owner_at_a_time(tmp_path):
    buffer = counting(3, storage=jr.Mapped(tmp_path))
    with refused(buffer, ValueError, "in use by another buffer"):
        reopen(tmp_path, 3)
    batch = buffer.get([1, 2])
    buffer.close()
    reopen(tmp_path, 3).assign([1, 2], x=[7, 8])  # which is collected at once
    assert (held(reopen(tmp_path, 3)), batch.x.tolist()) == ([0, 7, 8], [1, 2])


@pytest.mark.parametrize(
    ("options", "match"),
    [
        ({"capacity": 2}, "capacity=4"),
        ({"num_envs": 2}, "num_envs=None"),
        ({"sampler": plain(alpha=0.5)}, "sampler=Prioritized"),
        ({"ends": jr.Ends("done", None)}, "ends=Ends"),
        ({"track_coverage": True}, "track_coverage=False"),
        ({"fields": {"x": jr.Field()}}, "field 'x' is stored as"),
        ({"views": [jr.NStep(2, gamma=1)]}, "NStep must know"),
    ],
)
def test_reopening_with_other_arguments_is_refused_and_harms_nothing(tmp_path, options, match):
    counting(3, 4, [1, 2, 3], sampler=plain(), storage=jr.Mapped(tmp_path)).close()
    with pytest.raises(ValueError, match=match):
        reopen(tmp_path, **{"capacity": 4, "sampler": plain()} | options)
    buffer = reopen(tmp_path, 4, sampler=plain(beta=1))
    assert (held(buffer), all_masses(buffer)) == ([0, 1, 2], [1, 2, 3])


@pytest.mark.parametrize(
    ("name", "size", "cause"),
    [("rows.array", 23, "cut short"), ("ring.ends.array", None, "missing"), ("mapped.json", 50, "cut short")],
)
def test_a_file_that_is_cut_short_or_missing_is_named(tmp_path, name, size, cause):
    counting(3, storage=jr.Mapped(tmp_path)).close()
    os.remove(tmp_path / name) if size is None else os.truncate(tmp_path / name, size)
    with pytest.raises(jr.CheckpointError, match=f"{name} is .*{cause}"):
        reopen(tmp_path, 3)


def test_a_folder_that_never_got_a_step_takes_its_fields_later(tmp_path):
    jr.ReplayBuffer(40, num_envs=2, storage=jr.Mapped(tmp_path)).close()
    feed(reopen(tmp_path, 40, num_envs=2, fields={"obs": FRAMES["plain"]}), 30).close()
    buffer = reopen(tmp_path, 40, num_envs=2)
    assert (len(buffer), type(buffer.fields["next_obs"])) == (40, jr.Frames)
    assert_steps_follow_from_ids(buffer)


def test_a_clear_lasts(tmp_path):
    with counting(3, storage=jr.Mapped(tmp_path)) as buffer:
        buffer.clear()
    buffer = reopen(tmp_path, 3)
    buffer.add(x=7)
    assert (buffer.ids().tolist(), held(buffer)) == ([3], [7])


def test_a_state_dict_replaces_what_the_folder_holds_and_a_pickle_is_a_copy_in_memory(tmp_path):
    with counting(2, 4, storage=jr.Mapped(tmp_path)) as buffer:
        with refused(buffer, ValueError, "num_envs"):
            buffer.load_state_dict(fed(3).state_dict())
        buffer.load_state_dict(counting(9).state_dict())
        pickle.loads(pickle.dumps(buffer)).add(x=-1)
    assert held(reopen(tmp_path, 4)) == [5, 6, 7, 8]


def test_a_checkpoint_that_is_damaged_leaves_nothing_in_the_folder_it_was_loaded_into(tmp_path):
    counting(3).save(tmp_path / "saved")
    with open(next(tmp_path.glob("saved/*.pieces")), "r+b") as file:
        file.write(b"!")
    with pytest.raises(jr.CheckpointError, match="checksum"):
        jr.load(tmp_path / "saved", storage=jr.Mapped(tmp_path / "mapped"))
    assert files_of(tmp_path / "mapped") == {"locks": b""}


def test_bad_arguments_are_refused():
    with pytest.raises(ValueError, match="'create', 'open'"):
        jr.Mapped("folder", mode="r+")
    with pytest.raises(TypeError, match="path of a folder"):
        jr.Mapped(None)


def test_a_state_dict_loads_into_a_folder_that_holds_other_things_too(tmp_path):
    with jr.ReplayBuffer(4, storage=jr.Mapped(tmp_path), output="numpy") as buffer:
        buffer.add(x=1)
        buffer.save(tmp_path / "saved")
        state = buffer.state_dict()
        buffer.add(x=2)
        buffer.load_state_dict(state)
    assert held(jr.ReplayBuffer(4, storage=jr.Mapped(tmp_path, "open"))) == held(jr.load(tmp_path / "saved")) == [1]


def test_declared_fields_outlive_a_close_before_the_first_add(tmp_path):
    jr.ReplayBuffer(4, {"x": jr.Field((), "float64")}, storage=jr.Mapped(tmp_path)).close()
    buffer = jr.ReplayBuffer(4, storage=jr.Mapped(tmp_path, "open"), output="numpy")
    buffer.add(x=0.1)
    assert held(buffer) == [0.1]
