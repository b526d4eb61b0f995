"""Reads, saves and edits beside writers that lap the rings, and writers that die at the worst moment."""

import contextlib
import faulthandler
import itertools
import json
import mmap
import pickle
import resource
import time

import numpy as np
import pytest

import jitreplay as jr
from tests.actors import PATIENCE, Actor, draw, new_buffer, running, until, write
from tests.helpers import held, run_python
from tests.soak import stress

slow = pytest.mark.slow


def run_stress(redraw):
    code = f"""
        import json, signal
        from tests.soak import stress
        signal.alarm({4 * PATIENCE})
        print(json.dumps([stress.run(15_000, frames, {redraw}) for frames in (False, True)]))
    """
    return json.loads(run_python(code))


@slow
def test_no_sampler_or_view_shows_a_torn_step_while_writers_are_killed_and_replaced():
    for counts in run_stress(redraw=True):
        assert counts["faulty rows"] == 0, counts
        assert min(counts["rows redrawn"], counts["kills"], counts["laps"]) > 0


@slow
def test_that_check_fails_without_the_redraw():
    assert all(counts["faulty rows"] for counts in run_stress(redraw=False))


def assert_whole(batch):
    for name, values in stress.steps(batch.ids, "plain" in batch).items():
        assert np.array_equal(batch[name], values), name


@contextlib.contextmanager
def lapped(storage, ring=stress.RING):
    with stress.new_buffer(True, ring, storage=storage) as buffer:
        buffer.end_episode()
        with contextlib.closing(stress.Actors(buffer)) as actors:
            until(lambda: stress.held_ends(buffer)[0].min() > buffer.capacity)
            yield buffer, actors


@slow
@pytest.mark.parametrize("kind", [jr.Shared, jr.Mapped])
def test_get_and_episodes_give_whole_steps_or_say_that_they_left(tmp_path, kind):
    with lapped(kind(tmp_path)) as (buffer, actors):
        whole = 0
        while whole < 30:
            rows = buffer.episodes()
            first, last = rows["first_id"], rows["first_id"] + stress.ENVS * (rows["length"] - 1)
            start, stop = actors.episodes(first)
            assert (rows["return"] == (first + last) * rows["length"] / 2).all()
            assert (rows["whole"] == (first == start)).all()
            assert np.where(rows["end"] == "open", last <= stop, last == stop).all()
            try:
                batches = buffer.get(buffer.ids()), buffer.episode(0)
            except ValueError as error:
                assert "has left the buffer" in str(error)  # noqa: PT017 (either outcome is right)
                continue
            for batch in batches:
                assert_whole(batch)
            whole += 1


@slow
def test_saves_beside_writers_hold_only_whole_steps_and_can_be_written_on(tmp_path):
    with lapped(jr.Shared(tmp_path), ring=1000) as (buffer, actors):
        trimmed = 0
        for turn in itertools.count():
            if turn % 4 == 3:
                actors.replace(turn // 4 % 2)
            buffer.update_priorities(buffer.sample(8).ids, np.full(8, 3.0))
            # Pausing once lets the writers overwrite part of what is being saved.
            pauses = iter([0.002 * (turn % 3)])
            buffer.save(tmp_path / "saved", progress=lambda *_, pauses=pauses: time.sleep(next(pauses, 0)))
            copy = jr.load(tmp_path / "saved", mmap=turn % 2 == 1) if turn % 5 else pickle.loads(pickle.dumps(buffer))
            trimmed += len(copy) < buffer.capacity
            if len(set(copy.ids() % stress.ENVS)) == stress.ENVS:
                oldest, newest = stress.held_ends(copy)
                copy.views = views = stress.VIEWS[3]
                for name, wrong in stress.faults(copy.sample(256), views, actors, oldest, newest):
                    assert not wrong.any(), name
                assert_whole(copy.get(copy.ids()))
                copy.extend(stress.steps(newest + stress.ENVS * np.arange(1, 50)[:, None], True))
            assert_whole(copy.get(copy.ids()))
            if turn >= 7 and trimmed:
                break


@pytest.mark.parametrize("written", [3, 20])
def test_a_save_leaves_out_the_steps_that_were_overwritten_meanwhile(tmp_path, written):
    with new_buffer(jr.Shared(tmp_path), 8, num_envs=None) as buffer, buffer.writer() as writer:
        write(writer, *range(8))
        late = iter(range(8, 8 + written))
        buffer.save(tmp_path / "saved", progress=lambda *_: write(writer, *late))
        assert held(jr.load(tmp_path / "saved")) == list(range(written, 8))
        buffer.save(tmp_path / "saved")
        assert held(jr.load(tmp_path / "saved")) == list(range(written, 8 + written))


def test_threads_sample_whole_steps_from_a_heap_buffer_that_others_lap():
    buffer = stress.new_buffer(True, storage=jr.Heap())
    writer, ids = buffer.writer(), itertools.count(buffer.capacity, stress.ENVS)
    with running(lambda: writer.add(stress.steps(next(ids) + np.arange(stress.ENVS), True))):
        for sampler in stress.SAMPLERS:
            with buffer.reader(sampler=sampler) as reader:
                for _ in range(4):
                    assert_whole(reader.sample(200))


def read_rows(reader, times):
    """The values met in rows that each hold only one, by `sample` and by `get`."""
    seen, ids = set(), reader.ids()
    while len(seen) < times:
        for rows in (reader.sample(16).x, reader.get(ids).x):
            assert (rows == rows[:, :1]).all()
            seen.update(rows[:, 0].tolist())


@slow
@pytest.mark.parametrize("method", ["fork", "thread"])
def test_a_second_reader_never_sees_half_an_assign(tmp_path, method):
    with jr.ReplayBuffer(16, storage=jr.Shared(tmp_path), output="numpy") as buffer:
        buffer.extend(x=np.zeros((16, 2048), int))
        with Actor(buffer.reader(), method) as learner:
            learner.begin(read_rows, 40)
            for value in itertools.takewhile(lambda _: not learner.is_done(), itertools.count(1)):
                buffer.assign(buffer.ids(), x=np.full((16, 2048), value))
            learner.result()


def die_in_mid_write(writer, path):
    """Add a step whose second field lies past the end of its file, which kills the process as it copies that."""
    path.write_bytes(bytes(8 * 512))
    with path.open("r+b") as file:
        doomed = np.frombuffer(mmap.mmap(file.fileno(), 0), np.int64)
        file.truncate(0)
    faulthandler.disable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    writer.add(x=np.full(512, 99), y=doomed, terminated=False, truncated=False)


def write_wide(writer, *values):
    for value in values:
        writer.add(x=np.full(512, value), y=np.full(512, value), terminated=False, truncated=False)


@slow
def test_a_step_whose_writer_died_in_mid_write_is_never_drawn_and_the_rest_go_on(tmp_path):
    flag, wide = jr.Field((), bool), jr.Field((512,), "int64")
    fields = {"x": wide, "y": wide, "terminated": flag, "truncated": flag}
    with new_buffer(jr.Shared(tmp_path), 6, fields=fields) as buffer:
        with Actor(buffer.writer(0)) as doomed, Actor(buffer.writer(1)) as other:
            doomed(write_wide, 0, 1, 2, 3)
            doomed.begin(die_in_mid_write, tmp_path / "short")
            doomed.process.join(PATIENCE)
            assert doomed.process.exitcode < 0
            other(write_wide, 10)
        assert np.unique(draw(buffer, 100)).tolist() == [1, 2, 3, 10]
        write_wide(buffer.writer(0), 4)
        assert np.unique(draw(buffer, 100)).tolist() == [2, 3, 4, 10]
        assert buffer.episodes()[["length", "end"]].tolist() == [(2, "cut"), (1, "open"), (1, "open")]


@contextlib.contextmanager
def unannounced(buffer):
    """Leave what a writer adds as if it had died between publishing the step and raising the version."""
    version = buffer._table.ring.version
    before = version[0]
    yield
    version[0] = before


def test_a_step_that_len_counts_can_be_sampled(tmp_path):
    with new_buffer(jr.Shared(tmp_path), num_envs=None) as buffer, buffer.writer() as writer:
        with pytest.raises(ValueError, match="empty"):
            buffer.sample(1)
        with unannounced(buffer):
            write(writer, 7)
        assert (len(buffer), draw(buffer, 1)) == (1, [7])
        with unannounced(buffer):
            write(writer, 8)
        assert held(buffer) == [7, 8]


def test_a_takeover_warns_readers_before_it_frees_an_evicted_steps_frames(tmp_path, monkeypatch):
    with stress.new_buffer(True, 4, storage=jr.Shared(tmp_path)) as buffer:
        with buffer.writer() as writer:
            writer.end_episode()
            buffer.sample(1)
            with unannounced(buffer):
                writer.add(stress.steps(np.arange(12, 15), True))
        pool, batches = buffer._table.pools[-1], []
        recount = pool.recount
        monkeypatch.setattr(pool, "recount", lambda envs: (recount(envs), batches.append(buffer.sample(200))))
        buffer.writer().end_episode()
        assert_whole(batches[0])
