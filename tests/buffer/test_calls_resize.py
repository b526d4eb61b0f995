import pickle
import shutil
import threading
import time

import numpy as np
import pytest

import jitreplay as jr
from tests.actors import Actor, draw, new_buffer, until, write
from tests.helpers import all_masses, counting, held, observe, plain, refused


@pytest.fixture(params=["heap", "shared", "mapped"])
def storage(request, tmp_path):
    return {"heap": jr.Heap(), "shared": jr.Shared(tmp_path), "mapped": jr.Mapped(tmp_path / "mapped")}[request.param]


@pytest.mark.parametrize("sampler", [jr.Uniform(), jr.Prioritized(), jr.Ranked(), jr.Epochs()], ids=repr)
@pytest.mark.parametrize("capacity", [7, 40])
def test_a_resize_is_a_load_with_that_capacity(tmp_path, storage, sampler, capacity):
    views = [jr.Sequence(2, edges="skip")]
    with new_buffer(storage, sampler=sampler, views=views, track_coverage=True) as buffer:
        write(buffer, *np.arange(22).reshape(11, 2))
        buffer.update_priorities(buffer.sample(4).ids, [1.0, 2.0, 3.0, 4.0])
        buffer.beta, buffer.note = 0.25, "mine"
        buffer.save(tmp_path / "saved")
        loaded = jr.load(tmp_path / "saved", capacity=capacity, open_episodes="continue")
        buffer.resize(capacity)
        assert (buffer.capacity, buffer.beta, buffer.note) == (capacity + capacity % 2, 0.25, "mine")
        seen = []
        for each in (buffer, loaded):
            write(each, [22, 23])
            batch, (*steps, stats, fields) = each.sample(3), observe(each)
            del stats["nbytes"]
            seen.append(
                [steps, stats, fields, batch.x.tolist(), batch.weights.tolist(), each.episodes()["end"].tolist()]
            )
        assert seen[0] == seen[1]
        assert seen[0][-1] == ["open", "open"]


def test_a_buffer_shrinks_to_its_newest_steps_and_grows_again(storage):
    with counting(6, priority=np.arange(1.0, 7.0), sampler=plain(), storage=storage) as buffer:
        buffer.resize(3)
        assert (buffer.ids().tolist(), held(buffer), all_masses(buffer)) == ([3, 4, 5], [3, 4, 5], [4, 5, 6])
        buffer.resize(5)
        buffer.extend(x=[6, 7, 8])
        assert held(buffer) == [4, 5, 6, 7, 8]
        with buffer.reader() as reader:
            assert held(reader) == [4, 5, 6, 7, 8]


def test_a_resize_leaves_the_fields_open_until_the_first_add(storage):
    with jr.ReplayBuffer(1, storage=storage, output="numpy") as buffer:
        buffer.resize(3)
        buffer.extend(x=[1, 2, 3, 4])
        assert held(buffer) == [2, 3, 4]


def test_frames_and_a_mapped_load_are_resized(tmp_path):
    frames = np.random.default_rng(0).integers(0, 256, (11, 4, 4), np.uint8)
    stacks = np.stack([frames[:-1], frames[1:]], 1)
    buffer = jr.ReplayBuffer(10, {"x": jr.Frames(stack=2)}, output="numpy")
    buffer.extend(x=stacks)
    buffer.save(tmp_path / "saved")
    loaded = jr.load(tmp_path / "saved", mmap=True)
    loaded.resize(4)
    loaded.save(tmp_path / "saved")
    assert held(loaded) == held(jr.load(tmp_path / "saved")) == stacks[6:].tolist()


def test_a_refused_resize_changes_nothing(storage):
    with new_buffer(storage, views=[jr.Sequence(3, edges="pad")]) as buffer:
        write(buffer, [0, 10], [1, 11])
        for capacity, error, message in [
            (0, ValueError, "capacity"),
            ("8", TypeError, "capacity"),
            (4, ValueError, "longer than a ring"),
            (2**50, (ValueError, MemoryError), "needs"),
        ]:
            with refused(buffer, error, message):
                buffer.resize(capacity)
        write(buffer, [2, 12])
        assert buffer.episodes()["length"].tolist() == [3, 3]


def test_a_mapped_folder_holds_the_old_buffer_or_the_new(tmp_path, monkeypatch):
    def reopened(capacity):
        return jr.ReplayBuffer(capacity, storage=jr.Mapped(tmp_path, "open"), output="numpy")

    with counting(6, storage=jr.Mapped(tmp_path)) as buffer:
        names, usage = sorted(tmp_path.iterdir()), shutil.disk_usage(tmp_path)
        with monkeypatch.context() as patch, refused(buffer, (ValueError, MemoryError), "larger disk"):
            patch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=1000))
            buffer.resize(1000)
        buffer.add(x=6)
        with pytest.raises(ValueError, match="in use"):
            reopened(6)
    with reopened(6) as buffer:
        assert held(buffer) == [1, 2, 3, 4, 5, 6]
        buffer.resize(3)
        buffer.add(x=7)
    with reopened(3) as buffer:
        assert held(buffer) == [5, 6, 7]
    assert sorted(tmp_path.iterdir()) == names


def test_only_live_handles_stand_in_the_way(storage):
    with new_buffer(storage) as buffer:
        write(buffer, [0, 10])
        for make in (buffer.reader, buffer.writer):
            with make(), refused(buffer, ValueError, "Close them first"):
                buffer.resize(8)
        with buffer.writer(1) as writer:
            write(writer, 11)
        dropped = buffer.reader()
        dropped.cycle = dropped
        del dropped
        buffer.resize(8)
        write(buffer, [1, 12])
        assert buffer.episodes()["length"].tolist() == [2, 1, 1, 1]  # each new writer of env 1 has cut its episode


def test_a_pickled_handle_stands_in_the_way_for_good(tmp_path):
    with counting(4, storage=jr.Shared(tmp_path)) as buffer:
        with buffer.writer() as writer:
            pickle.dumps(writer)
        with refused(buffer, ValueError, "has been pickled"):
            buffer.resize(8)


def start_reading(buffer):
    buffer.own_reader = buffer.reader()
    return draw(buffer.own_reader, 1)


@pytest.mark.slow
@pytest.mark.parametrize(("work", "message"), [((write, [1, 11]), "writes"), ((start_reading,), "reads")])
def test_a_forked_process_stands_in_the_way(tmp_path, work, message):
    with jr.ReplayBuffer(8, num_envs=2, storage=jr.Shared(tmp_path), output="numpy") as buffer:
        buffer.add(x=[0, 10], terminated=[False] * 2, truncated=[False] * 2)
        buffer.writer().close()
        with Actor(buffer) as actor:
            actor(*work)
            with refused(buffer, ValueError, f"another process {message}"):
                buffer.resize(16)


@pytest.mark.parametrize("sampler", [plain(), jr.Epochs()], ids=repr)
def test_no_call_of_another_thread_is_lost(storage, sampler):
    with counting(1, 10**5, sampler=sampler, storage=storage) as buffer:
        stop, turns = threading.Event(), [0, 0]

        def act():
            while not stop.wait(1e-4):
                buffer.add(x=turns[0] + 1)
                turns[0] += 1

        def learn():
            while not stop.wait(1e-4):
                buffer.sample(1)
                buffer.update_priorities([0], buffer.masses([0]) + 1)
                buffer.assign([0], x=buffer.get([0]).x - 1)
                turns[1] += 1

        threads = [threading.Thread(target=work) for work in (act, learn)]
        for thread in threads:
            thread.start()
        try:
            until(lambda: min(turns) > 2)
            for more in range(1, 9):
                buffer.resize(10**5 + more)
                time.sleep(0.005)
        finally:
            stop.set()
            for thread in threads:
                thread.join()
        assert held(buffer) == [-turns[1], *range(1, turns[0] + 1)]
        assert buffer.stats()["sampled"] == turns[1]
        assert buffer.masses([0]) == (1 + turns[1] if sampler.prioritized else 1)


def test_a_sample_that_a_rate_limit_holds_goes_on_waiting():
    buffer, drawn = counting(1, 8, rate_limit=jr.RateLimit(1, 2, 1)), []
    learner = threading.Thread(target=lambda: drawn.extend(draw(buffer, 1)))
    learner.start()
    time.sleep(0.02)
    buffer.resize(1)
    buffer.add(x=5)
    learner.join()
    assert drawn == [5]


def test_an_iterator_and_a_compiled_handle_go_on():
    buffer = counting(8)
    with buffer.batches(2, prefetch=2) as batches, buffer.compiled() as handle:
        next(batches)
        buffer.resize(1)
        handle.add({"x": 8})
        assert [next(batches).x.max() == 8 for _ in range(4)] == [False, False, True, True]


def test_a_new_iterator_ends_one_from_before_the_resize():
    buffer = counting(8)
    with buffer.batches(2, prefetch=1) as first:
        next(first)
        buffer.resize(4)
        with buffer.batches(2, prefetch=1), pytest.raises(RuntimeError, match="ended by a later batches"):
            next(first)


@pytest.mark.parametrize("pace", [{"rate_limit": jr.RateLimit(1, 2, 1)}, {"sampler": jr.Fifo(block=True)}], ids=str)
def test_an_iterator_that_is_held_back_goes_on_waiting(pace):
    buffer, drawn = counting(1, 8, **pace), []
    learner = threading.Thread(target=lambda: drawn.extend(buffer.batches(2, count=1, prefetch=2)))
    learner.start()
    time.sleep(0.02)
    buffer.resize(4)
    buffer.add(x=1)
    learner.join()
    assert set(drawn[0].x.tolist()) <= {0, 1}


def test_an_add_that_a_queue_holds_back_waits_for_the_resized_one():
    buffer = counting(4, sampler=jr.Fifo(block=True))
    actor = threading.Thread(target=lambda: buffer.extend(x=[4, 5]))
    actor.start()
    time.sleep(0.02)
    buffer.resize(5)
    assert buffer.sample(1).x.tolist() == [0]
    actor.join()
    assert buffer.sample(5).x.tolist() == [1, 2, 3, 4, 5]


def test_the_count_of_passes_stays():
    epochs = counting(2, sampler=jr.Epochs())
    epochs.sample(2)
    epochs.resize(8)
    assert epochs.stats()["passes"] == 1
