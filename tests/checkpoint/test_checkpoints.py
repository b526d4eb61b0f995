import collections
import contextlib
import copy
import errno
import gc
import io
import os
import pickle
import resource
from dataclasses import dataclass

import numpy as np
import pytest
import torch

import jitreplay as jr
from jitreplay.samplers import Sampler, SamplerState
from tests.helpers import SAMPLERS, all_masses, counting, held, plain, refused, run_python
from tests.stored import (
    FRAMES,
    assert_steps_follow_from_ids,
    content,
    fed,
    feed,
    files_of,
    goal_reward,
    play,
    sizes_of,
)

HINDSIGHT = jr.Hindsight(goal_reward, terminated_fn=None)
VIEWS = {
    "no views": [],
    "nstep": [jr.NStep(3, gamma=0.5)],
    "skip": [jr.Sequence(3, edges="skip", stride=2)],
    "cross": [jr.Sequence(2, edges="cross", burn_in=2, stride=3)],
    "all": [HINDSIGHT, jr.Sequence(3, edges="pad", first_only=["x"]), jr.NStep(2, gamma=0.5)],
}
Pose = collections.namedtuple("Pose", "place angle")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "buffer"


def reloaded(buffer, path, **options):
    buffer.save(path)
    return jr.load(path, **{"open_episodes": "continue"} | options)


def test_a_loaded_buffer_goes_on_as_an_unbroken_one(path):
    buffer = counting(6, 4, sampler=plain())
    buffer.update_priorities([2, 3, 4, 5], [1, 2, 3, 4])
    buffer.sample(2)
    for each in (loaded := reloaded(buffer, path), buffer):
        each.add(x=6)
        assert (held(each), all_masses(each)) == ([3, 4, 5, 6], [2, 3, 4, 4])
    ours, theirs = loaded.sample(50), buffer.sample(50)
    assert (ours.x.tolist(), ours.weights.tolist()) == (theirs.x.tolist(), theirs.weights.tolist())


@pytest.mark.parametrize("views", VIEWS)
@pytest.mark.parametrize("sampler", [*SAMPLERS, jr.Ranked(refresh_every=9), jr.Epochs()], ids=repr)
def test_every_sampler_view_and_kind_of_frames_continues_bit_for_bit(path, sampler, views):
    for frames in FRAMES:
        saved, unbroken = (fed(12, 40, frames, sampler=sampler, views=VIEWS[views], track_coverage=True) for _ in "ab")
        for rounds, mmap in ((2, False), (7, True)):
            assert play(saved, rounds) == play(unbroken, rounds)
            saved = reloaded(saved, path, mmap=mmap, **{"views": VIEWS[views]} if views == "all" else {})
        assert play(saved, 12) == play(unbroken, 12)
        assert content(saved) == content(unbroken)


@pytest.mark.parametrize("fields", [None, {"x": jr.Field((), "int8"), "obs": jr.Frames(2)}])
def test_a_buffer_saves_before_its_first_step(path, fields):
    loaded = reloaded(jr.ReplayBuffer(10_000, fields, output="numpy"), path)
    assert (len(loaded), loaded.fields) == (0, fields or {})
    assert jr.load(path, capacity=7).capacity == 7
    loaded.extend(x=[1, 2], obs=[[1, 2], [2, 3]])
    assert held(reloaded(loaded, path), "obs") == [[1, 2], [2, 3]]


@pytest.mark.parametrize(
    ("mode", "start", "lengths"),
    [("auto", 50, [2, 3]), ("auto", 2, [5]), ("cut", 2, [2, 3]), ("continue", 50, [5])],
)
@pytest.mark.parametrize("fields", [None, {"obs": jr.Frames(1)}])
def test_an_open_episode_goes_on_only_if_its_env_does(path, fields, mode, start, lengths):
    buffer = jr.ReplayBuffer(10, fields, output="numpy")
    buffer.extend(obs=[[0], [1]], next_obs=[[1], [2]])
    loaded = reloaded(buffer, path, open_episodes=mode)
    for obs in range(start, start + 3):
        loaded.add(obs=[obs], next_obs=[obs + 1])
    assert loaded.episodes()["length"].tolist() == lengths


def test_each_env_is_judged_at_its_own_next_step_even_after_another_save(path):
    buffer = jr.ReplayBuffer(30, num_envs=3, output="numpy")
    buffer.add(obs=[0, 10, 20], next_obs=[1, 11, 21])
    loaded = reloaded(buffer, path, open_episodes="auto")
    loaded.add(obs=[1, 99], next_obs=[2, 100], envs=[0, 1])
    loaded = reloaded(loaded, path)
    loaded.add(obs=[2, 100, 77], next_obs=[3, 101, 78])
    assert loaded.episodes()[["env", "length"]].tolist() == [(0, 3), (1, 1), (1, 2), (2, 1), (2, 1)]


def test_with_no_observations_to_compare_an_open_episode_is_cut(path):
    loaded = reloaded(counting(2, 10), path, open_episodes="auto")
    loaded.add(x=2)
    assert loaded.episodes()["length"].tolist() == [2, 1]


@pytest.mark.parametrize("room", [100, 5_000_000], ids=["at once", "in the background"])
@pytest.mark.parametrize("is_first", [True, False])
def test_a_full_disk_leaves_the_previous_checkpoint(path, room, is_first):
    buffer = counting(5, 2_000_000)
    if not is_first:
        buffer.save(path)
    before = sorted(path.parent.rglob("*"))
    buffer.extend(x=np.arange(1_000_000))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        with pytest.raises(OSError, match=path.name) as caught:
            buffer.save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert caught.value.errno == errno.EFBIG
    assert sorted(path.parent.rglob("*")) == before
    assert is_first or held(jr.load(path)) == [0, 1, 2, 3, 4]
    assert reloaded(buffer, path).get([4, 1_000_004]).x.tolist() == [4, 999_999]


@pytest.mark.slow
@pytest.mark.skipif(os.environ.get("JITREPLAY_LARGE") != "1", reason="takes 5 GB of memory and disk: JITREPLAY_LARGE=1")
def test_a_field_of_more_than_4_gib_saves_and_loads_with_no_second_copy(path):
    code = """
        import resource, shutil, sys, numpy as np, jitreplay as jr
        def peak():
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        small = jr.ReplayBuffer(1, output="numpy")
        small.add(x=1), small.save(sys.argv[1]), jr.load(sys.argv[1]).get(0)
        buffer, start = jr.ReplayBuffer(4200, output="numpy"), peak()
        for step in range(4200):
            buffer.add(x=np.full(2**18, step, "int32"))
        buffer.save(sys.argv[1]), buffer.close()
        for mmap in (False, True):
            with jr.load(sys.argv[1], mmap=mmap) as buffer:
                assert all((buffer.get(step).x == step).all() for step in [*range(0, 4200, 7), 4095, 4096, 4199])
        shutil.rmtree(sys.argv[1])
        print(peak() - start - 4200 * 2**20)
    """
    assert int(run_python(code, path)) < 100e6


def test_a_folder_of_other_things_is_refused_but_things_beside_a_checkpoint_are_left(tmp_path, path):
    buffer = counting(3)
    (tmp_path / "manifest.json").write_text("{}")
    with refused(buffer, FileExistsError, "holds 'manifest.json' and no checkpoint"):
        buffer.save(tmp_path)
    for call in (buffer.save, jr.load):
        with pytest.raises(NotADirectoryError, match="is a file"):
            call(tmp_path / "manifest.json")
        with pytest.raises(TypeError, match="path of a folder"):
            call(io.BytesIO())
    with pytest.raises(FileNotFoundError, match="no checkpoint at"):
        jr.load(path)
    buffer.save(path / "deep" / "er")
    (path / "deep/er/weights.pieces").write_text("mine")
    assert held(reloaded(counting(2), path / "deep/er")) == [0, 1]
    assert (path / "deep/er/weights.pieces").read_text() == "mine"


def test_two_saves_to_one_folder_cannot_overlap(path):
    def save_another(done, total):
        with pytest.raises(BlockingIOError, match="being saved"):
            counting(9).save(path)

    counting(3).save(path, progress=save_another)
    assert held(jr.load(path)) == [0, 1, 2]


# Saving again


@pytest.mark.parametrize("frames", FRAMES)
@pytest.mark.parametrize("sampler", [jr.Uniform(), jr.Prioritized(), jr.Epochs()], ids=repr)
def test_saving_again_adds_a_small_file_and_rewrites_nothing(path, sampler, frames):
    buffer = fed(12_000, 20_000, frames, sampler=sampler, track_coverage=True)
    play(buffer, 1)
    for mmap in (None, False, True):  # the buffer that saved goes on, and so does one that was loaded
        buffer.save(path)
        buffer = buffer if mmap is None else jr.load(path, mmap=mmap, open_episodes="continue")
        before = files_of(path)
        play(feed(buffer, 50), 1)
        assert content(reloaded(buffer, path)) == content(buffer)
        after = files_of(path)
        assert [name for name in before if before[name] != after[name]] == ["manifest.json"]
        assert sizes_of(path)[-1] < sizes_of(path)[0] * (0.15 if mmap else 0.04)


@pytest.mark.parametrize("case", ["given priorities", "idle envs"])
def test_a_base_that_is_larger_than_its_steps_is_kept_too(path, case):
    options = {"sampler": plain()} if case == "given priorities" else {"num_envs": 8}
    buffer = jr.ReplayBuffer(800_000, output="numpy", **options)
    for count in (50_000, 10):
        buffer.extend(x=np.ones(count, "uint8"), priority=2, envs=0 if case == "idle envs" else None)
        buffer.stats()
        buffer.save(path)
    base, delta = sizes_of(path)
    assert delta < base / 20


def test_a_new_base_replaces_files_that_have_grown_large(path):
    buffer, counts = counting(10_000), []
    for turn in range(7):
        assert held(reloaded(buffer, path)) == held(buffer)
        assert sum(sizes_of(path)) < 1.5 * 90_100
        counts.append(len(sizes_of(path)))
        buffer.extend(x=np.full(2000, turn))
    assert counts == [1, 2, 3, 1, 2, 3, 1]


def test_a_new_base_replaces_files_that_have_grown_many(path):
    buffer, counts = counting(10_000), []
    for turn in range(66):
        buffer.add(x=-turn)
        buffer.save(path)
        counts.append(len(sizes_of(path)))
    assert counts == [*range(1, 65), 1, 2]
    assert held(jr.load(path)) == held(buffer)


CHANGES = {
    "nothing": lambda buffer: None,
    "assign": lambda buffer: buffer.assign(buffer.ids()[[0, 2500, -1]], reward=[7, 8, 9]),
    "a cut": lambda buffer: buffer.end_episode(1),
    "a cut, then steps": lambda buffer: (buffer.end_episode(), feed(buffer, 3)),
    "priorities": lambda buffer: buffer.update_priorities(buffer.ids()[::1500], [0, 5, 0, 7]),
    "no mass in a whole block": lambda buffer: buffer.update_priorities(buffer.ids(), np.zeros(6000)),
    "given priorities": lambda buffer: feed(buffer, 5, priority=9),
    "one env": lambda buffer: buffer.add(buffer.get([buffer.ids()[-1]]), envs=[1]),
    "views": lambda buffer: setattr(buffer, "views", VIEWS["skip"]),
    "clear": lambda buffer: (buffer.clear(), feed(buffer, 20)),
    "a whole lap": lambda buffer: feed(buffer, 3001),
}


@pytest.mark.parametrize("change", CHANGES)
def test_saving_again_catches_every_kind_of_change(path, change):
    buffer = fed(3100, 6000, "compressed", sampler=plain(), track_coverage=True)
    buffer.sample(5)
    buffer.save(path)
    CHANGES[change](buffer)
    loaded = reloaded(buffer, path)
    assert len(sizes_of(path)) == (1 if change == "a whole lap" else 2) or change == "clear"
    assert (content(loaded), loaded.views) == (content(buffer), buffer.views)
    assert play(feed(loaded, 9), 3) == play(feed(buffer, 9), 3)


def test_two_folders_in_turn_each_get_what_they_lack(tmp_path):
    buffer = counting(20_000, sampler=plain())
    for turn in range(6):
        buffer.add(x=-turn, priority=turn)
        buffer.assign(3000 * turn + 50, x=-99)
        buffer.update_priorities(3000 * turn + 50, 7)
        assert content(reloaded(buffer, tmp_path / "ab"[turn % 2])) == content(buffer)
    assert len(sizes_of(tmp_path / "a")) == len(sizes_of(tmp_path / "b")) == 3


@pytest.mark.parametrize("meddle", ["another buffer", "its own copy", "a lost file", "a short file"])
def test_a_folder_that_changed_since_the_last_save_gets_a_new_base(path, meddle):
    buffer = counting(10_000)
    loaded = reloaded(buffer, path)
    if meddle == "a lost file":
        next(path.glob("*.pieces")).unlink()
    elif meddle == "a short file":
        os.truncate(next(path.glob("*.pieces")), 5)
    else:
        other = loaded if meddle == "its own copy" else counting(10_000)
        other.assign(5000, x=-1)
        other.save(path)
    buffer.add(x=10_000)
    assert held(reloaded(buffer, path)) == list(range(1, 10_001))
    assert len(sizes_of(path)) == 1


# Overrides


@pytest.mark.parametrize(("capacity", "kept"), [(2, [4, 5]), (9, [2, 3, 4, 5])])
def test_another_capacity_keeps_the_newest_steps_with_their_ids_and_masses(path, capacity, kept):
    loaded = reloaded(counting(6, 4, np.arange(6), sampler=plain()), path, capacity=capacity)
    assert loaded.capacity == capacity
    assert loaded.ids().tolist() == held(loaded) == all_masses(loaded) == kept
    loaded.add(x=6)
    assert (loaded.ids()[-1], all_masses(loaded)[-1], len(loaded)) == (6, 5, min(capacity, 5))


@pytest.mark.parametrize("frames", FRAMES)
@pytest.mark.parametrize("sampler", SAMPLERS, ids=repr)
def test_another_capacity_keeps_frames_episodes_and_cuts(path, sampler, frames):
    buffer = fed(24, 40, frames, sampler=sampler, views=VIEWS["skip"])
    buffer.end_episode(0)
    loaded = reloaded(feed(buffer, 2), path, capacity=16)
    assert loaded.episodes()[["env", "length", "end", "whole"]].tolist() == [
        *[(0, 3, "terminated", False), (0, 3, "cut", True), (0, 2, "open", True)],
        *[(1, 3, "terminated", False), (1, 5, "open", True)],
    ]
    assert set(loaded.ids()[loaded.masses(loaded.ids()) > 0]) == {36, 37, 42, 43, 47}  # strides keep their places
    assert_steps_follow_from_ids(reloaded(feed(loaded, 5), path, capacity=100))


@pytest.mark.parametrize("options", [{}, {"mmap": True}, {"capacity": 8}], ids=str)
@pytest.mark.parametrize(
    ("old", "new", "masses"),
    [
        (plain(), plain(beta=1, replace=False), [4, 16, 9]),
        (plain(), plain(alpha=0.5), [2, 4, 3]),
        (plain(alpha=0.5, eps=1), plain(), [4, 16, 9]),
        (plain(), jr.Ranked(alpha=1), [1 / 3, 1, 1 / 2]),
        (jr.Ranked(alpha=1), jr.Ranked(alpha=2), [1 / 9, 1, 1 / 4]),
        (jr.Ranked(), plain(), [4, 16, 9]),
        (plain(), jr.Epochs(), [1, 1, 1]),
        (jr.Epochs(), plain(), [1, 1, 1]),
    ],
)
def test_another_sampler_takes_over_the_priorities(path, old, new, masses, options):
    buffer = counting(3, 4, [4, 1, 9], sampler=old)
    buffer.update_priorities([1], [16])
    buffer.sample(2)
    loaded = reloaded(buffer, path, sampler=new, **options)
    assert loaded.sampler == new
    assert all_masses(loaded) == all_masses(reloaded(loaded, path)) == pytest.approx(masses)


@pytest.mark.parametrize("options", [{}, {"capacity": 20}, {"capacity": 3, "sampler": plain(beta=1)}], ids=str)
def test_a_further_reader_starts_from_the_priorities_that_the_steps_were_added_with(path, options):
    buffer = counting(3, 10, [100, 50, 30], sampler=plain())
    buffer.update_priorities([1], [7])
    loaded = reloaded(buffer, path, **options)
    for each in (loaded, reloaded(loaded, path)):
        assert (all_masses(each), all_masses(each.reader())) == ([100, 7, 30], [100, 50, 30])


@dataclass(frozen=True)
class Evenly(jr.CustomSampler):
    prioritized = True

    def masses(self, steps, ids):
        return np.ones(len(ids))


@pytest.mark.parametrize("options", [{}, {"mmap": True}, {"capacity": 8}], ids=str)
@pytest.mark.parametrize("old", [jr.Ranked(), Evenly()], ids=repr)
@pytest.mark.parametrize(
    ("priorities", "new", "masses"),
    [
        ([100, 50], plain(), [100, 50, 100]),
        ([0.5, 0.25], plain(), [0.5, 0.25, 0.5]),
        ([0, 0], plain(), [0, 0, 1]),
        ([0, 0], plain(floor=5), [5, 5, 5]),
        ([1, 2], jr.Ranked(alpha=1), [1 / 3, 1 / 2, 1]),
    ],
)
def test_a_step_that_never_had_a_priority_comes_first_under_another_sampler(
    path, old, priorities, new, masses, options
):
    buffer = counting(3, 4, sampler=old)
    buffer.update_priorities([0, 1], priorities)
    assert all_masses(reloaded(buffer, path, sampler=new, **options)) == pytest.approx(masses)


def test_priorities_do_not_come_back_as_zeros_after_a_sampler_that_has_none(path):
    uniform = reloaded(counting(3, 4, [4, 1, 9], sampler=plain()), path, sampler=jr.Uniform())
    assert all_masses(reloaded(uniform, path, sampler=plain())) == [1, 1, 1]


@pytest.mark.parametrize("sampler", SAMPLERS, ids=repr)
@pytest.mark.parametrize(("old", "new"), [("no views", "skip"), ("skip", "no views"), ("skip", "cross")])
def test_other_views_serve_what_they_would_on_the_live_buffer(path, sampler, old, new):
    buffer = fed(30, sampler=sampler, views=VIEWS[old])
    play(buffer, 3)
    loaded = reloaded(buffer, path, views=VIEWS[new])
    buffer.views = VIEWS[new]
    assert content(loaded) == content(buffer)
    assert play(loaded, 5) == play(buffer, 5)


def test_a_seed_starts_a_new_random_stream(path):
    def draw(buffer):
        return buffer.sample(20).ids.tolist()

    assert draw(reloaded(counting(100), path, seed=5)) == draw(counting(100, seed=5)) != draw(jr.load(path))


@pytest.mark.parametrize("capacity", [40, 60])
@pytest.mark.parametrize("kind", ["Mapped", "Shared"])
def test_a_checkpoint_loads_into_any_storage_and_saves_from_it(tmp_path, path, kind, capacity):
    storage = jr.Mapped(tmp_path / "mapped") if kind == "Mapped" else jr.Shared(tmp_path)
    with reloaded(fed(30, sampler=plain()), path, storage=storage, capacity=capacity) as loaded:
        assert list(tmp_path.glob("*/rows.array"))
        twin = jr.load(path, capacity=capacity, open_episodes="continue")
        assert play(loaded, 5) == play(twin, 5)
        assert content(reloaded(loaded, path)) == content(twin)


def test_the_device_and_the_output_are_kept_unless_they_are_given(path):
    assert reloaded(counting(3, output="torch", device="meta"), path).sample(2).x.device.type == "meta"
    assert jr.load(path, device="cpu").get([2]).x.equal(torch.tensor([2]))
    assert type(jr.load(path, output="numpy").sample(2).x) is np.ndarray
    assert reloaded(counting(3), path, output="torch", device="meta").sample(2).x.device.type == "meta"


def test_a_rate_limit_is_kept_unless_it_is_given(path):
    buffer = counting(3, 10, rate_limit=jr.RateLimit(1, 5, 10, timeout=0))
    with pytest.raises(jr.RateLimitError):
        reloaded(buffer, path).sample(1)
    assert jr.load(path, rate_limit=None).sample(1).batch_size == 1


@pytest.mark.parametrize(
    ("options", "error", "match"),
    [
        ({"samplr": None}, TypeError, "no argument 'samplr'"),
        ({"num_envs": 2}, ValueError, "saved with num_envs=None"),
        ({"ends": jr.Ends("done", None)}, ValueError, "saved with ends="),
        ({"fields": {"x": jr.Field()}}, ValueError, "field 'x' is stored as Field"),
        ({"fields": {"y": jr.Field()}}, ValueError, r"fields is stored as .*, so it can't have \['y'\]"),
        ({"capacity": 0}, ValueError, "capacity must be"),
        ({"seed": -1}, ValueError, "seed must be"),
        ({"sampler": "ranked"}, TypeError, "sampler must be"),
        ({"views": [jr.NStep(2, gamma=1)]}, ValueError, "NStep must know where episodes end"),
        ({"open_episodes": "resume"}, ValueError, "'auto', 'continue', 'cut'"),
        ({"mmap": "r"}, TypeError, "mmap must be True or False"),
        ({"mmap": True, "capacity": 9}, ValueError, "no other capacity or storage"),
        ({"progress": "yes"}, TypeError, "progress must be"),
    ],
)
def test_a_bad_override_is_refused_and_not_blamed_on_the_file(path, options, error, match):
    with pytest.raises(error, match=match) as caught:
        reloaded(counting(3), path, **options)
    assert not isinstance(caught.value, jr.CheckpointError)


# Mapping


def mapped_bytes(folder):
    """How much of each of a folder's files this process has mapped."""
    found = collections.Counter()
    with open("/proc/self/maps") as maps:
        for span, *_, name in (line.split(maxsplit=5) for line in maps if str(folder) in line):
            found[name] += int(span.split("-")[1], 16) - int(span.split("-")[0], 16)
    return [found[name] for name in sorted(found)]


@pytest.mark.skipif(not os.path.exists("/proc/self/maps"), reason="reads Linux's list of mappings")
@pytest.mark.parametrize("frames", FRAMES)
def test_a_mapped_load_maps_the_base_and_the_deltas_and_never_changes_them(path, frames):
    buffer = fed(15_000, 30_000, frames)
    for _ in range(2):
        buffer.save(path)
        feed(buffer, 2000).assign(buffer.ids()[7000], reward=-1)
    loaded = reloaded(buffer, path, mmap=True)
    files = files_of(path)
    assert len(mapped_bytes(path)) == 3
    assert sum(mapped_bytes(path)) > 0.7 * sizes_of(path)[0]
    assert content(loaded) == content(buffer)

    for each in (loaded, buffer):
        feed(each, 3000).assign(each.ids()[::1000], reward=np.arange(30))
    assert content(loaded) == content(buffer)
    assert files_of(path) == files

    counting(3).save(path)  # which removes the files that it maps
    assert content(loaded) == content(reloaded(loaded, path)) == content(buffer)
    loaded.close()
    gc.collect()
    assert mapped_bytes(path) == []


def test_a_mapped_load_opens_steps_that_would_not_fit_in_memory(path, monkeypatch):
    counting(4_000_000).save(path)
    monkeypatch.setattr("jitreplay.utils.memory.memory_limit", lambda: 20_000_000)
    with pytest.raises(MemoryError, match="36 MB"):
        jr.load(path)
    assert jr.load(path, mmap=True).get([0, 3_999_999]).x.tolist() == [0, 3_999_999]


# In memory


def through_torch(buffer, **options):
    file = io.BytesIO()
    torch.save({"buffer": buffer.state_dict()}, file)
    fresh = jr.ReplayBuffer(buffer.capacity, num_envs=buffer.num_envs, **options)
    fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue()))["buffer"])
    return fresh


@pytest.mark.parametrize("output", ["torch", "numpy"])
@pytest.mark.parametrize("way", ["pickle", "deepcopy", "copy", "state_dict"])
def test_a_copy_continues_by_itself(way, output):
    options = {"sampler": jr.Prioritized(), "views": VIEWS["all"], "output": output, "track_coverage": True}
    buffer = fed(30, 40, "compressed", **options)
    play(buffer, 3)
    if way == "state_dict":
        twin = through_torch(buffer, **options)
    else:
        twin = pickle.loads(pickle.dumps(buffer)) if way == "pickle" else getattr(copy, way)(buffer)
    assert type(twin.get(twin.ids()).x) is (torch.Tensor if output == "torch" else np.ndarray)
    assert play(twin, 9) == play(buffer, 9)
    assert content(twin) == content(buffer)


def test_a_state_dict_is_a_snapshot_and_the_buffer_keeps_its_own_arguments():
    buffer, other = counting(4, 4, [1, 4, 9, 16], sampler=plain()), counting(7, 3, sampler=plain(alpha=0.5))
    state = buffer.state_dict()
    buffer.add(x=99)
    other.load_state_dict(state)
    assert (held(other), all_masses(other)) == ([1, 2, 3], [2, 3, 4])


def test_a_state_dict_that_does_not_fit_changes_nothing():
    buffer, state = counting(3), counting(5).state_dict()
    with refused(buffer, TypeError, "state_dict"):
        buffer.load_state_dict({"x": 1})
    with refused(buffer, ValueError, "num_envs=2"):
        buffer.load_state_dict(fed(2).state_dict())
    with refused(buffer, jr.CheckpointError, "state dict is damaged: it needs a list"):
        buffer.load_state_dict(state | {"pieces": state["pieces"][1:]})
    for piece, cause in ((bytes(40), "checksum"), (bytes(39), "needs 40 bytes")):
        with refused(buffer, jr.CheckpointError, f"state dict is damaged: .*{cause}"):
            buffer.load_state_dict(state | {"pieces": [piece, *state["pieces"][1:]]})


class Labelled(jr.ReplayBuffer):
    label = None


def test_a_subclass_pickles_with_its_attributes():
    buffer = Labelled(3)
    buffer.label = "expert"
    twin = pickle.loads(pickle.dumps(buffer))
    assert (type(twin), twin.label) == (Labelled, "expert")


# Fields, progress and code


def test_nests_keep_their_kinds_keys_and_order(path):
    buffer = jr.ReplayBuffer(2, output="numpy")
    buffer.add({"z é": {1: 1, "1": (2, {}, ())}, "pose": Pose([3, 4], {0: 5})})
    batch = reloaded(buffer, path).get(0)
    assert (list(batch), batch["z é"]) == (["z é", "pose"], {1: 1, "1": (2, {}, ())})
    assert (type(batch.pose).__name__, batch.pose.place.tolist(), batch.pose.angle) == ("Pose", [3, 4], {0: 5})
    for each in (pickle.loads(pickle.dumps(buffer)), jr.load(path, fields=buffer.fields)):
        assert type(each.get(0).pose) is Pose
    loaded = pickle.loads(pickle.dumps(jr.load(path)))
    loaded.add({"z é": {1: 1, "1": (2, {}, ())}, "pose": Pose([6, 7], {0: 8})})
    assert loaded.get([0, 1]).pose.place.tolist() == [[3, 4], [6, 7]]


@pytest.mark.parametrize("shape", [(), (2, 0), (3, 1)], ids=str)
@pytest.mark.parametrize(
    "dtype",
    [
        *"? i1 u8 f2 >f4 longdouble c16 S3 U2 V5 M8[ns] m8[25us]".split(),
        np.dtype([("a", "u1"), ("b", "f8", (2,)), ("c", [("d", "S2"), ("e", [])])], align=True),
    ],
    ids=lambda dtype: dtype if isinstance(dtype, str) else "records",
)
def test_odd_dtypes_come_back_as_they_were(path, dtype, shape):
    field = jr.Field(shape, dtype)
    buffer = jr.ReplayBuffer(4, {"x": field}, output="numpy")
    values = np.zeros((3, *shape), field.dtype)
    values.reshape(-1).view("u1")[:: field.dtype.itemsize] = 1
    buffer.extend(x=values)
    for loaded in (reloaded(buffer, path), jr.load(path, capacity=3)):
        assert loaded.fields == {"x": field}
        assert np.array_equal(loaded.get([0, 1, 2]).x, values)


def test_fields_that_would_come_back_changed_are_refused_at_the_save(path):
    buffer = jr.ReplayBuffer(4, {"x": jr.Field((), [(("a title", "a"), "u1")])}, output="numpy")
    with pytest.raises(ValueError, match="a checkpoint can't describe field 'x'"):
        buffer.save(path)
    assert list(path.parent.iterdir()) == []


@pytest.mark.parametrize("options", [None, {}, {"capacity": 5}, {"mmap": True}], ids=str)
def test_a_function_follows_the_progress_to_the_end(path, options):
    calls, buffer = [], counting(1_000_000)
    buffer.save(path, progress=(lambda *call: calls.append(call)) if options is None else False)
    if options is not None:
        jr.load(path, progress=lambda *call: calls.append(call), **options)
    done, totals = zip(*calls)
    assert list(done) == sorted(set(done))
    assert set(totals) == {done[-1]}
    assert done[-1] // 10**6 == (1 if options == {"mmap": True} else 18 if options else 9)


def test_only_a_long_job_shows_its_progress(path, capsys, monkeypatch):
    monkeypatch.setattr("jitreplay.utils.progress.QUIET_SECONDS", 3600)
    reloaded(counting(1000), path)
    monkeypatch.setattr("jitreplay.utils.progress.QUIET_SECONDS", 0)
    jr.load(path, progress=False)
    assert capsys.readouterr() == ("", "")
    reloaded(counting(1000), path)
    shown = capsys.readouterr().err
    assert f"Saving {path}: 8 kB of 9 kB (88%)" in shown
    assert f"Loading {path}: 9 kB in " in shown


def test_an_interrupted_save_leaves_the_previous_checkpoint_and_loses_no_change(path):
    def interrupt(done, total):
        raise KeyboardInterrupt

    buffer = counting(10_000)
    buffer.save(path)
    before = files_of(path)
    buffer.assign(5000, x=-1)
    with pytest.raises(KeyboardInterrupt):
        buffer.save(path, progress=interrupt)
    assert files_of(path) == before
    assert reloaded(buffer, path).get(5000).x == -1


@dataclass(frozen=True)
class InTurn(Sampler):
    def start(self, held, arrays, rng):
        return InTurnState(held, arrays, rng)


class InTurnState(SamplerState):
    def __init__(self, held, arrays, rng):
        super().__init__(held, arrays, rng)
        self.turn = arrays.new("in_turn.next", 1)

    def draw(self, ids, masses, size):
        ids[:] = self.snapshot.ids().take(self.turn[0] + np.arange(len(ids)), mode="wrap")
        self.turn += len(ids)
        return len(ids)


def test_a_custom_sampler_is_passed_again_and_continues(path):
    buffer = counting(5, sampler=InTurn())
    buffer.sample(3)
    with pytest.raises(ValueError, match=r"pass sampler=InTurn\(...\)"):
        reloaded(buffer, path)
    for each in (jr.load(path, sampler=InTurn()), pickle.loads(pickle.dumps(buffer))):
        assert each.sample(3).x.tolist() == [3, 4, 0]
    assert held(jr.load(path, sampler=jr.Ranked(), capacity=2)) == [3, 4]


def test_hindsight_is_passed_again_or_dropped(path):
    with pytest.raises(ValueError, match=r"views=\[Hindsight\(...\), NStep\(n=3"):
        reloaded(fed(9, views=[HINDSIGHT, *VIEWS["nstep"]]), path)
    assert "relabelled" in jr.load(path, views=[HINDSIGHT]).sample(2)
    assert "relabelled" not in jr.load(path, views=[]).sample(2)


@pytest.mark.parametrize("earlier_saves", [0, 1])
@pytest.mark.parametrize("exits", [False, True])
def test_a_signals_handler_can_save_in_the_middle_of_a_save(earlier_saves, exits, tmp_path):
    buffer, path, calls = counting(3, capacity=9), tmp_path / "buffer", []
    for _ in range(earlier_saves):
        buffer.save(path)
    buffer.add(x=3)

    def handler(*_):
        if not calls:
            calls.append(buffer.save(path))
            if exits:
                raise SystemExit

    with contextlib.suppress(SystemExit):
        buffer.save(path, progress=handler)
    assert held(jr.load(path)) == [0, 1, 2, 3]
    buffer.add(x=4)
    buffer.save(path)
    assert held(jr.load(path)) == [0, 1, 2, 3, 4]
    assert list(tmp_path.iterdir()) == [path]


def test_a_folder_with_another_programs_manifest_is_refused(tmp_path):
    (tmp_path / "manifest.json").write_text('{"format":"parquet"}')
    (tmp_path / "100000-20261225.bin").touch()
    with pytest.raises(FileExistsError, match="no checkpoint"):
        counting(3).save(tmp_path)
    assert len(list(tmp_path.iterdir())) == 2


def test_a_save_follows_a_link_to_a_folder_that_is_yet_to_be_made(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "real")
    counting(3).save(tmp_path / "link")
    assert held(jr.load(tmp_path / "real")) == [0, 1, 2]
