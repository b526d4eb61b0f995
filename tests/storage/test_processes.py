"""Writers and readers in other processes and threads: who may do what, and what each sees."""

import multiprocessing.reduction
import pickle
import threading

import gymnasium
import numpy as np
import pytest

import jitreplay as jr
from tests.actors import Actor, close, draw, new_buffer, write
from tests.helpers import all_masses, held, plain, refused, run_python

slow = pytest.mark.slow


@pytest.fixture
def shared(tmp_path):
    return jr.Shared(tmp_path)


@pytest.fixture(params=["Shared", "Mapped"])
def lasting(request, tmp_path):
    return getattr(jr, request.param)(tmp_path)


def episodes(buffer):
    return buffer.episodes()[["env", "length", "end"]].tolist()


@slow
@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver", "thread"])
def test_two_actors_add_three_steps_each_and_no_window_mixes_them(shared, method):
    with new_buffer(shared, views=[jr.Sequence(2, edges="cross")]) as buffer:
        with Actor(buffer.writer(0), method) as a, Actor(buffer.writer(1), method) as b:
            for x in range(3):
                a.begin(write, x)
                b(write, 10 + x)
                a.result()
        assert held(buffer) == [0, 1, 2, 10, 11, 12]
        assert set(map(tuple, draw(buffer, 200))) == {(0, 1), (1, 2), (10, 11), (11, 12)}


@slow
@pytest.mark.parametrize("method", ["fork", "spawn", "thread"])
def test_a_second_reader_follows_the_writers_from_elsewhere(shared, method):
    with new_buffer(shared) as buffer, Actor(buffer.reader(sampler=jr.Epochs()), method) as learner:
        write(buffer, [0, 10])
        assert sorted(learner(draw, 9)) == [0, 10]
        write(buffer, [1, 11])
        assert sorted(learner(draw, 9)) == [0, 1, 10, 11]
        assert buffer.stats()["sampled"] == 0


@pytest.mark.parametrize("send", [lambda handle: handle, lambda handle: pickle.loads(pickle.dumps(handle))])
def test_a_second_reader_has_its_own_priorities_views_and_seed(lasting, send):
    with new_buffer(lasting, sampler=plain(), num_envs=None) as buffer:
        first, second = (send(buffer.reader(seed=7)) for _ in range(2))
        windows = send(buffer.reader(sampler=jr.Uniform(), views=[jr.Sequence(3, edges="skip")]))
        writer = send(buffer.writer())
        for x in range(3):
            write(writer, x, priority=x + 1)
        assert draw(first, 20) == draw(second, 20)
        first.update_priorities(first.ids(), [0, 0, 9])
        assert [all_masses(each) for each in (first, second, buffer)] == [[0, 0, 9], [1, 2, 3], [1, 2, 3]]
        assert draw(windows, 1) == [[0, 1, 2]]


def test_a_writer_of_several_envs_chooses_among_them_by_position(shared):
    with new_buffer(shared, num_envs=4) as buffer, buffer.writer([3, 1]) as writer:
        write(writer, [30, 10])
        write(writer, [-1, 11], where=[False, True])
        write(writer, 31, envs=0)
        writer.end_episode([0])
        assert (writer.envs, writer.num_envs, held(buffer)) == ((3, 1), 2, [10, 11, 30, 31])
        assert episodes(buffer) == [(1, 2, "open"), (3, 2, "cut")]


@pytest.mark.parametrize(
    ("call", "error", "match"),
    [
        (lambda buffer: buffer.writer(2), ValueError, "from 0 to 1"),
        (lambda buffer: buffer.writer([1, 1]), ValueError, "twice"),
        (lambda buffer: buffer.writer([]), ValueError, "at least one env"),
        (lambda buffer: buffer.writer([True, False]), TypeError, "numbers of envs"),
        (lambda buffer: buffer.reader(capacity=3), TypeError, "no argument 'capacity'"),
        (lambda buffer: buffer.reader(views=[jr.Sequence(9, edges="pad")]), ValueError, "longer than a ring"),
        (lambda buffer: write(buffer.writer(0), 0.5), ValueError, "'x'"),
        (multiprocessing.reduction.ForkingPickler.dumps, TypeError, "buffer.writer"),
    ],
)
def test_a_bad_handle_or_a_bad_first_write_changes_nothing(shared, call, error, match):
    with new_buffer(shared) as buffer:
        write(buffer, [0, 10])
        with refused(buffer, error, match):
            call(buffer)
        write(buffer, [1, 11])
        assert episodes(buffer) == [(0, 2, "open"), (1, 2, "open")]


def test_handles_on_shared_storage_need_the_fields(shared):
    with new_buffer(shared, fields=None) as buffer:
        with pytest.raises(ValueError, match="need to know the fields"):
            buffer.writer(0)
        write(buffer, [0, 10])
        write(pickle.loads(pickle.dumps(buffer.writer(0))), 1)
        assert held(buffer) == [0, 1, 10]


@slow
def test_a_ring_has_one_live_writer_and_a_takeover_cuts_its_episode(lasting):
    with new_buffer(lasting) as buffer:
        spare, both = buffer.writer(0), buffer.writer([1, 0])
        with Actor(buffer.writer(0)) as actor:
            actor(write, 0, 1)
            for call in (
                lambda: buffer.writer(0),
                lambda: write(spare, 9),
                lambda: write(both, [9, 9]),
                lambda: write(buffer, [9, 9]),
                buffer.end_episode,
            ):
                with refused(buffer, ValueError, "already has a live writer"):
                    call()
            write(buffer, 10, envs=1)
        write(spare, 2, 3, 4)
        assert episodes(buffer) == [(0, 2, "cut"), (0, 3, "open"), (1, 1, "open")]


@slow
def test_a_forked_child_doesnt_inherit_a_claim_nor_keep_it_alive(shared):
    with new_buffer(shared) as buffer:
        write(writer := buffer.writer(0), 0)
        with Actor(writer) as actor:
            with pytest.raises(ValueError, match="env 0 already has a live writer"):
                actor(write, 9)
            writer.close()
            actor(write, 1)
            actor(close)
            write(buffer, 2, envs=0)
        assert episodes(buffer) == [(0, 1, "cut"), (0, 1, "cut"), (0, 1, "open")]


def write_and_leave(writer, times):
    for x in range(times):
        with pickle.loads(pickle.dumps(writer)) as copy:
            write(copy, x)


@slow
@pytest.mark.parametrize("meddle", [lambda buffer: buffer.writer(0), lambda buffer: buffer.assign([], x=[])])
def test_a_first_write_isnt_refused_because_the_owner_is_checking_for_writers(shared, meddle):
    with new_buffer(shared) as buffer, Actor(buffer.writer(0)) as actor:
        actor.begin(write_and_leave, 150)
        while not actor.is_done():
            try:
                meddle(buffer)
            except ValueError as error:
                assert "writer" in str(error)  # noqa: PT017 (it may also find none)
        actor.result()
        assert buffer.stats()["added"] == 150


@slow
def test_assign_and_clear_are_refused_while_another_process_writes(lasting):
    with new_buffer(lasting) as buffer, Actor(buffer.writer(0)) as actor, buffer.writer(1) as local:
        actor(write, 0)
        write(local, 10)
        for call in (buffer.clear, lambda: buffer.assign(buffer.ids(), x=[5, 6])):
            with refused(buffer, ValueError, "refused while another process writes"):
                call()
        actor(write, 1)
        actor(close)
        buffer.assign(buffer.ids(), x=[5, 6, 7])
        assert held(buffer) == [5, 6, 7]
        buffer.clear()
        assert len(buffer) == 0


@pytest.mark.parametrize("sampler", [jr.Uniform(), jr.Prioritized(), jr.Ranked(), jr.Epochs()], ids=repr)
@pytest.mark.parametrize("views", [[], [jr.Sequence(2, edges="pad")]], ids=["steps", "windows"])
def test_a_second_reader_draws_nothing_from_before_a_clear(shared, sampler, views):
    with new_buffer(shared, num_envs=None) as buffer, buffer.reader(sampler=sampler, views=views) as reader:
        write(buffer, 1, 2, 3, 4)
        reader.sample(1)
        buffer.clear()
        with pytest.raises(ValueError, match="empty"):
            reader.sample(1)
        write(buffer, 5, 6)
        assert set(np.ravel(draw(reader, 50))) == {5, 6}


def test_threads_share_a_heap_buffer_whose_first_step_fixes_the_fields():
    buffer = new_buffer(jr.Heap(), 400, fields=None)
    reader = buffer.reader()
    threads = [threading.Thread(target=write, args=(buffer.writer(e), *range(200 * e, 200 * e + 200))) for e in (0, 1)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert held(reader) == list(range(400))


def test_a_second_readers_views_are_checked_once_the_fields_are_known():
    buffer = new_buffer(jr.Heap(), fields=None, num_envs=None)
    reader = buffer.reader(views=[jr.NStep(2, 0.5)])
    buffer.add(reward=1, done=True)
    with pytest.raises(ValueError, match="must know where episodes end"):
        reader.sample(1)


@slow
def test_a_heap_buffers_handles_dont_reach_other_processes():
    buffer = new_buffer(jr.Heap())
    for handle in (buffer.writer(0), buffer.reader()):
        with pytest.raises(TypeError, match="storage=Shared"):
            pickle.dumps(handle)
    with Actor(buffer.writer(0)) as actor, pytest.raises(ValueError, match="only a copy"):
        actor(write, 0)


def test_a_closed_handle_and_a_handle_on_a_closed_buffer_say_so(shared):
    with new_buffer(shared) as buffer:
        writer, reader, sent = buffer.writer(0), buffer.reader(), pickle.dumps(buffer.writer(1))
        for handle in (writer, reader, writer, reader):
            handle.close()
    for call in (lambda: write(writer, 0), lambda: reader.sample(1), lambda: pickle.loads(sent)):
        with pytest.raises(ValueError, match="closed"):
            call()


@slow
def test_a_mapped_buffer_reopens_only_once_the_last_owners_writers_and_readers_are_gone(tmp_path):
    def reopen():
        return new_buffer(jr.Mapped(tmp_path, "open"))

    with new_buffer(jr.Mapped(tmp_path)) as buffer:
        reader, idle, actor = buffer.reader(), buffer.writer(1), Actor(buffer.writer(0))
    with actor:
        actor(write, 0)
        with pytest.raises(ValueError, match="in use"):
            reopen()
    with reader, pytest.raises(ValueError, match="in use"):
        reopen()
    with reopen() as buffer:
        assert draw(buffer, 1) == [0]
        write(idle, 10)  # it had claimed nothing, and the new owner must notice what it writes
        assert set(draw(buffer, 50)) == {0, 10}


def play(writer, seed):
    env = jr.record(gymnasium.make("CartPole-v1", max_episode_steps=3), writer)
    for episode in range(2):
        env.reset(seed=seed + episode)
        for _ in range(3 - episode):
            env.step(0)


@slow
def test_actors_record_their_envs_through_writers(shared):
    env = gymnasium.make("CartPole-v1")
    with jr.ReplayBuffer.from_env(env, 20, num_envs=2, storage=shared, output="numpy") as buffer:
        for number in range(2):
            with Actor(buffer.writer(number)) as actor:
                actor(play, 10 * number)
        assert episodes(buffer) == [(0, 3, "truncated"), (0, 2, "open"), (1, 3, "truncated"), (1, 2, "open")]
        steps = buffer.episode(2)
        assert steps.obs[0].tolist() == env.reset(seed=10)[0].tolist()
        assert steps.obs[1:].tolist() == steps.next_obs[:-1].tolist()


def test_a_vector_env_records_through_a_writer_of_as_many_envs(shared):
    envs = gymnasium.make_vec("CartPole-v1", 2, "sync")
    with jr.ReplayBuffer.from_env(envs, 30, num_envs=3, storage=shared, output="numpy") as buffer:
        envs = jr.record(envs, buffer.writer([2, 0]))
        first, _ = envs.reset(seed=0)
        envs.step(np.array([0, 1]))
        assert held(buffer, "obs") == first[::-1].tolist()
        assert episodes(buffer) == [(0, 1, "open"), (2, 1, "open")]


@pytest.mark.slow
def test_forked_learners_with_no_seed_draw_different_batches():
    code = """
    import os, jitreplay as jr
    for seed in (None, 0):
        buffer = jr.ReplayBuffer(1000, output="numpy", seed=seed)
        buffer.extend(x=list(range(1000)))
        buffer.sample(8)
        for _ in range(2):
            if not os.fork():
                print(buffer.sample(8).x, flush=True)
                os._exit(0)
            os.wait()
    """
    first, second, *seeded = run_python(code).splitlines()
    assert first != second
    assert seeded[0] == seeded[1]
