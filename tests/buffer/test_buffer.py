import gc
import threading
import weakref

import numpy as np
import pytest

import jitreplay as jr
from jitreplay.kernels.ring import ID_LIMIT
from jitreplay.utils.memory import memory_limit
from tests.helpers import SAMPLERS, all_masses, counting, held, plain, refused


def three_envs(**options):
    buffer = jr.ReplayBuffer(9, num_envs=3, output="numpy", **options)
    buffer.add(x=[0, 10, 20])
    return buffer


def test_capacity_is_rounded_up_to_a_multiple_of_the_envs():
    assert (jr.ReplayBuffer(1e6).capacity, jr.ReplayBuffer(10, num_envs=4).capacity) == (1_000_000, 12)


def test_each_env_has_a_ring_of_its_own():
    buffer = three_envs(sampler=plain())
    buffer.add(x=[1, np.nan, 21], where=[True, False, True], priority=[2, np.nan, 3])
    buffer.add(x=np.array([22, 2]), envs=[2, 0], priority=[4, 5])
    buffer.add(x=np.array([3, 0, 0]), where=np.array([True, False, False]))
    buffer.add(x=11, envs=1)
    assert held(buffer) == [1, 2, 3, 10, 11, 20, 21, 22]
    assert all_masses(buffer) == [2, 5, 1, 1, 1, 1, 3, 4]
    assert (len(buffer), buffer.stats()["added"]) == (8, 9)
    with pytest.raises(ValueError, match=r"\[3, 2, 3\]"):
        buffer.ids(grid=True)
    buffer.extend(x=[[12], [13]], envs=[1])
    assert buffer.get(buffer.ids(grid=True)).x.tolist() == [[1, 11, 20], [2, 12, 21], [3, 13, 22]]


@pytest.mark.parametrize(
    ("options", "match"),
    [
        ({"envs": [True, False, True]}, "where="),
        ({"where": [1, 0, 1]}, "envs="),
        ({"envs": [0, 1, 3]}, "0 to 2"),
        ({"envs": [0, 1, -1]}, "0 to 2"),
        ({"envs": [0, 1, 1]}, "twice"),
        ({"envs": [0.0, 1.0, 2.0]}, "integers"),
        ({"envs": [0, 1]}, r"needs shape \(2,\)"),
        ({"where": [True, False]}, "3 envs"),
        ({"where": [True] * 3, "envs": [0, 1, 2]}, "not both"),
    ],
)
def test_a_bad_choice_of_envs_is_refused(options, match):
    buffer = three_envs()
    with refused(buffer, (ValueError, TypeError), match):
        buffer.add(x=np.array([1, 2, 3]), **options)


def test_choosing_envs_needs_num_envs():
    for options in ({"envs": [0]}, {"where": [True]}):
        with pytest.raises(ValueError, match="num_envs"):
            counting(1).add(x=1, **options)


def test_get_takes_ids_of_any_shape_and_refuses_those_not_held():
    buffer = counting(4)
    ids = buffer.ids()
    assert buffer.get(ids.reshape(2, 1, 2)).x.tolist() == [[[0, 1]], [[2, 3]]]
    assert (buffer.get(ids[3]).x.tolist(), buffer.get([]).x.shape) == (3, (0,))
    buffer.add(x=4)
    for bad, match in ((ids[0], "has left"), (-1, "no step"), (99, "never issued")):
        with pytest.raises(ValueError, match=match):
            buffer.get([ids[1], bad])


def test_assign_writes_fields_back_and_skips_ids_not_held():
    buffer = jr.ReplayBuffer(3, output="numpy")
    buffer.extend(x=[0, 1, 2], state={"h": np.zeros((3, 2)), "c": np.zeros(3)}, terminated=[False] * 3)
    a, b, c = buffer.ids()
    buffer.add(x=3, state={"h": [0, 0], "c": 0}, terminated=False)
    buffer.assign([[a, c], [-1, c]], x=[[7, 8], [7, 9]])
    buffer.assign(b, state={"h": [4, 5]})
    batch = buffer.get(buffer.ids())
    assert (batch.x.tolist(), batch.state["h"].tolist()) == ([1, 9, 3], [[4, 5], [0, 0], [0, 0]])
    with refused(buffer, ValueError, "episode flag"):
        buffer.assign([b], x=[5], terminated=[True])
    with refused(buffer, ValueError, "'state.c'"):
        buffer.assign([b], x=[5], state={"c": [1, 2]})
    with refused(buffer, ValueError, "no field 'y'"):
        buffer.assign([b], y=[5])


def test_a_buffer_that_cannot_fit_is_refused_with_both_sizes():
    with pytest.raises(MemoryError, match=r"about 7 TB .* has [\d.]+ [GT]B"):
        jr.ReplayBuffer(10**9, {"obs": jr.Field((84, 84), "uint8")})
    buffer = jr.ReplayBuffer(10**7)
    with refused(buffer, MemoryError, "10 TB"):
        buffer.add(obs=np.zeros(10**6, "uint8"))


@pytest.mark.parametrize(
    ("line", "file"), [("0::/pod/job", "pod/memory.max"), ("4:memory:/pod/job", "memory/memory.limit_in_bytes")]
)
def test_a_containers_limit_counts(tmp_path, line, file):
    files = {"proc/self/cgroup": line, f"sys/fs/cgroup/{file}": "123456\n", "sys/fs/cgroup/pod/job/memory.max": "max\n"}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert memory_limit(tmp_path) == 123456


@pytest.mark.parametrize(
    "options",
    [
        {"capacity": 0},
        {"capacity": 2.5},
        {"capacity": "9"},
        {"capacity": float("inf")},
        {"num_envs": 0},
        {"fields": ["obs"]},
        {"sampler": jr.Prioritized},
        {"storage": "heap"},
        {"output": "jax"},
        {"device": "nowhere"},
        {"device": "cuda", "output": "numpy"},
        {"transfer": "teleport"},
        {"seed": -1},
    ],
    ids=str,
)
def test_a_bad_argument_is_refused_by_name(options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        jr.ReplayBuffer(**{"capacity": 4} | options)


def test_nbytes_grows_with_the_data_and_then_stays():
    buffer, sizes = jr.ReplayBuffer(10_000, {"x": jr.Field(25)}), []
    for _ in range(4):
        buffer.extend(x=np.zeros((5000, 25)))
        sizes.append(buffer.nbytes)
    assert 500_000 < sizes[0] < 510_000
    assert 1_000_000 < sizes[1] == sizes[3] < 1_020_000


@pytest.mark.parametrize("name", ["append", "push", "store"])
def test_other_libraries_names_point_to_add(name):
    with pytest.raises(TypeError, match=r"use add\("):
        getattr(counting(1), name)((1, 2))


def test_repr_says_what_is_held():
    text = repr(three_envs(sampler=jr.Ranked()))
    assert all(part in text for part in ("3 of 9 steps in 3 envs", "Ranked(alpha=0.7", "x: int64[]"))


def test_a_closed_buffer_raises_but_its_batches_live_on():
    with counting(1) as buffer:
        batch = buffer.sample(2)
    buffer.close()
    for call in (lambda: buffer.add(x=1), lambda: buffer.sample(1), lambda: len(buffer), buffer.stats):
        with pytest.raises(ValueError, match="closed"):
            call()
    assert batch.x.tolist() == [0, 0]
    assert "closed" in repr(buffer)


@pytest.mark.parametrize("sampler", SAMPLERS, ids=str)
def test_dropping_a_buffer_frees_its_rows_at_once(sampler):
    counting(4, sampler=sampler).sample(2)  # compiling leaves garbage that refers to its callers
    gc.disable()
    try:
        buffer = counting(4, sampler=sampler)
        batch, rows = buffer.sample(2), weakref.ref(buffer._table.rows.data)
        del buffer
        assert rows() is None
        assert batch.batch_size == 2
    finally:
        gc.enable()


def test_the_last_ids_work_and_then_adds_are_refused():
    buffer = jr.ReplayBuffer(21, num_envs=3, sampler=plain(), output="numpy")
    ring = buffer._table.ring
    ring.version[0] = ID_LIMIT // 3 - 12
    ring.ends[:] = ring.floors[:] = ring.origins[:] = ring.ends + 3 * ring.version[0]
    buffer._writer.lease.resume()
    buffer.extend(x=np.arange(30).reshape(10, 3))
    batch = buffer.sample(21)
    assert sorted(batch.x) == list(range(9, 30))
    assert buffer.get(batch.ids).x.tolist() == batch.x.tolist()
    with refused(buffer, OverflowError, "run out of ids"):
        buffer.extend(x=np.zeros((5, 3), int))


@pytest.mark.parametrize("sampler", SAMPLERS, ids=str)
def test_threads_never_see_a_torn_step(sampler):
    buffer = jr.ReplayBuffer(32, sampler=sampler, output="numpy")
    buffer.extend(a=np.zeros((32, 3000), int), b=np.zeros(32, int))
    stop, failures = threading.Event(), []

    def write():
        k = 0
        while not stop.is_set():
            k += 1
            buffer.add(a=np.full(3000, k), b=k)

    def learn():
        try:
            for _ in range(25):
                batch = buffer.sample(24)
                buffer.update_priorities(batch.ids, batch.b)
                assert (batch.a == batch.b[:, None]).all()
                assert not (sampler.distinct or sampler.exclusive) or len(set(batch.ids)) == 24
        except Exception as error:
            failures.append(error)

    writers, learners = ([threading.Thread(target=job) for _ in range(2)] for job in (write, learn))
    for thread in writers + learners:
        thread.start()
    for thread in learners:
        thread.join()
    stop.set()
    for thread in writers:
        thread.join()
    assert failures == []


def test_end_episode_takes_a_mask_but_not_one_of_integers():
    buffer = three_envs()
    with refused(buffer, ValueError, "mask must hold bools"):
        buffer.end_episode([0, 0, 1])
    buffer.end_episode(np.array([False, False, True]))
    assert buffer.episodes()["end"].tolist() == ["open", "open", "cut"]


def test_a_call_with_no_steps_fixes_no_fields():
    buffer = jr.ReplayBuffer(4, num_envs=2)
    buffer.extend(x=[])
    buffer.add(x=[], envs=[])
    buffer.add(x=[0.5, 0.5], where=[False, False])
    buffer.add(x=[2**24 + 1, 0])
    assert held(buffer) == [2**24 + 1, 0]
