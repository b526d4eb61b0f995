"""Where ragged values lie: their memory, and their way through saves and other processes."""

import itertools
import pickle
import sys

import numpy as np
import pytest

import jitreplay as jr
from tests.helpers import run_python

FIELDS = {"x": jr.Ragged("int32", max_length=10**6), "n": jr.Field((), int), "score": jr.Field()}
KEEPS = [jr.Newest(), jr.Reservoir(), jr.Best("score")]


def add(buffer, rng, count, longest):
    """Each value counts up from its step's `n`, and its length follows from that too."""
    for _ in range(count):
        n = int(rng.integers(longest + 1)) + 10_000 * int(rng.integers(1000))
        env = None if buffer.num_envs is None else rng.integers(buffer.num_envs)
        buffer.add(x=n + np.arange(n % 10_000), n=n, score=rng.random(), envs=env)


def checked(batch):
    batch = batch.numpy()
    assert np.array_equal(batch.x.lengths, batch.n % 10_000)
    assert np.array_equal(batch.x.values, np.concatenate([[], *(n + np.arange(n % 10_000) for n in batch.n)]))
    return batch.n.tolist()


def all_of(buffer):
    return checked(buffer.get(buffer.ids()))


@pytest.mark.parametrize("num_envs", [None, 3])
@pytest.mark.parametrize("keep", KEEPS, ids=str)
def test_values_stay_whole_through_drift_saves_and_loads(tmp_path, keep, num_envs):
    rng, buffer = np.random.default_rng(0), jr.ReplayBuffer(30, FIELDS, num_envs=num_envs, keep=keep, seed=0)
    for turn, longest in enumerate((5, 3000, 0, 1100, 9000, 20, 2048, 1)):
        add(buffer, rng, rng.integers(1, 60), longest)
        buffer.save(tmp_path)
        copies = [jr.load(tmp_path), jr.load(tmp_path, mmap=True), pickle.loads(pickle.dumps(buffer))]
        assert [all_of(copy) for copy in copies] == [all_of(buffer)] * 3
        buffer = [buffer, *copies][turn % 4]
        if turn == 5:
            buffer.clear()


@pytest.mark.parametrize("keep", KEEPS[::2], ids=str)
def test_a_mapped_folder_goes_on(tmp_path, keep):
    rng, held = np.random.default_rng(0), []
    for mode in ("create", "open", "open"):
        with jr.ReplayBuffer(20, FIELDS, keep=keep, storage=jr.Mapped(tmp_path, mode)) as buffer:
            assert mode == "create" or all_of(buffer) == held
            add(buffer, rng, 50, 4000)
            held = all_of(buffer)


@pytest.mark.parametrize("storage", [jr.Heap(), jr.Shared()], ids=str)
def test_a_resize_and_a_load_into_other_storage_keep_them(tmp_path, storage):
    buffer = jr.ReplayBuffer(20, FIELDS, num_envs=2)
    add(buffer, np.random.default_rng(0), 70, 3000)
    buffer.save(tmp_path)
    with jr.load(tmp_path, storage=storage) as loaded:
        loaded.resize(8)
        assert all_of(loaded) == checked(buffer.get(buffer.ids(grid=True)[-4:].T.ravel()))


def test_a_second_save_writes_only_what_was_added_or_assigned(tmp_path):
    buffer = jr.ReplayBuffer(500, FIELDS)
    buffer.extend(x=np.zeros((500, 2000), int), n=np.zeros(500), score=np.zeros(500))
    buffer.save(tmp_path)
    buffer.add(x=[1], n=0, score=0)
    buffer.assign(250, x=np.full(2000, 2))
    buffer.save(tmp_path)
    assert sorted(path.stat().st_size for path in tmp_path.glob("*.pieces"))[0] < 40_000
    loaded = jr.load(tmp_path)
    assert loaded.get(loaded.ids()).x.values.sum() == 4001


def test_an_open_episode_goes_on_after_a_load_only_if_the_text_matches(tmp_path):
    buffer = jr.ReplayBuffer(8, dict.fromkeys(("obs", "next_obs"), jr.Text(max_length=2)), num_envs=2)
    buffer.add(obs=["a", "a"], next_obs=["b", "b"])
    buffer.save(tmp_path)
    loaded = jr.load(tmp_path)
    loaded.add(obs=["b", "c"], next_obs=["d", "d"])
    assert loaded.episodes()["length"].tolist() == [2, 1, 1]


def test_a_bag_moves_its_values_so_that_holes_stay_few():
    rng, buffer = np.random.default_rng(0), jr.ReplayBuffer(2000, FIELDS, keep=jr.Reservoir(), seed=0)
    add(buffer, rng, 2000, 6000)
    add(buffer, rng, 6000, 100)
    assert buffer.nbytes < 1.25 * 4 * sum(n % 10_000 for n in all_of(buffer)) + 2**21


@pytest.mark.parametrize("keep", KEEPS[::2], ids=str)
def test_a_step_may_leave_at_any_point_of_a_sample(keep):
    buffer = jr.ReplayBuffer(2, FIELDS, keep=keep, output="numpy", seed=0)
    buffer.add(x=[1], n=1, score=1)
    checked(buffer.sample(8))
    for point in range(2, 100):
        calls = itertools.count(2)

        def add_at_the_point(frame, event, argument, n=point, calls=calls):
            is_ours = frame.f_globals["__name__"].startswith(("jitreplay.engine", "jitreplay.table"))
            if event == "call" and is_ours and next(calls) == n:
                buffer.add(x=n + np.arange(n), n=n, score=n)

        sys.setprofile(add_at_the_point)
        try:
            batch = buffer.sample(8)
        finally:
            sys.setprofile(None)
        assert len(checked(batch)) == 8
    assert next(calls) < point  # so every point was tried


def change_word(folder, name, index, value):
    words = np.memmap(folder / f"{name}.array", np.int64)
    words[index] = value
    words.flush()


@pytest.mark.parametrize("keep", KEEPS[::2], ids=str)
@pytest.mark.parametrize(
    ("name", "index", "value"),
    [("ragged.0.refs", 1, 2**40), ("rows", 0, -1), ("ragged.0.0", 16 * 512 + 3, 99), ("ragged.0.0", 16 * 512 + 4, 0)],
    ids=["a reference", "a length", "a link", "a segment's use"],
)
def test_a_damaged_log_is_refused(tmp_path, keep, name, index, value):
    with jr.ReplayBuffer(8, FIELDS, keep=keep, storage=jr.Mapped(tmp_path)) as buffer:
        buffer.extend(x=np.ones((3, 1000), int), n=[0] * 3, score=[0] * 3)
    change_word(tmp_path, name, index, value)
    with pytest.raises(jr.CheckpointError, match="field 'x' lead outside"):
        jr.ReplayBuffer(8, FIELDS, keep=keep, storage=jr.Mapped(tmp_path, "open"))


def test_a_bag_never_follows_the_reference_of_an_unused_slot(tmp_path):
    rng = np.random.default_rng(0)
    with jr.ReplayBuffer(8, FIELDS, keep=jr.Reservoir(), storage=jr.Mapped(tmp_path)) as buffer:
        add(buffer, rng, 2, 100)
    change_word(tmp_path, "ragged.0.refs", 6, 2**40)
    with jr.ReplayBuffer(8, FIELDS, keep=jr.Reservoir(), storage=jr.Mapped(tmp_path, "open")) as buffer:
        add(buffer, rng, 10, 100)
        assert len(all_of(buffer)) == 8


@pytest.mark.slow
def test_memory_and_addresses_follow_the_lengths_held():
    grown = run_python("""
        import numpy as np, jitreplay as jr
        def megabytes():
            return np.array(open("/proc/self/statm").read().split()[:2], int) * 4096 / 1e6
        fields = {"x": jr.Ragged("int32", max_length=10**9)}
        jr.ReplayBuffer(1, fields).extend(x=[[1]] * 2)
        before, buffer, found = megabytes(), jr.ReplayBuffer(500, fields), []
        for length in (50_000, 50_000, 50):
            for _ in range(500):
                buffer.add(x=np.ones(length, "int32"))
            found += list(megabytes() - before)
        print(*found)
    """)
    addresses, long, short = np.array(grown.split(), float)[[2, 3, 5]]
    assert (addresses < 220, 100 < long < 112, short < 10) == (True, True, True), grown
