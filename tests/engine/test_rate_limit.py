import math
import time

import pytest

import jitreplay as jr
from tests.actors import PATIENCE, Actor, close, draw, new_buffer, until, write
from tests.helpers import refused

slow = pytest.mark.slow
MOMENT = 0.05  # seconds in which a call that wasn't held back would have ended


def limited(*limit, timeout=0, storage=None, **options):
    options = {"num_envs": None, "rate_limit": jr.RateLimit(*limit, timeout=timeout)} | options
    return new_buffer(storage or jr.Heap(), 64, **options)


def until_held_back(call):
    for count in range(1000):
        try:
            call()
        except jr.RateLimitError:
            return count


def test_each_side_runs_until_it_is_past_the_tolerance():
    buffer = limited(2, 3, 4)
    write(buffer, 0, 0)
    assert until_held_back(lambda: buffer.sample(1)) == 0
    assert until_held_back(lambda: write(buffer, 0)) == 4  # 6 steps, which earn (6 - 3) * 2 rows
    assert until_held_back(lambda: buffer.sample(1)) == 11  # 5 more than were earned
    assert until_held_back(lambda: write(buffer, 0)) == 5


def test_a_call_larger_than_the_tolerance_goes_through_and_the_other_side_makes_up_for_it():
    buffer = limited(1, 1, 0)
    buffer.extend(x=list(range(11)), terminated=[False] * 11, truncated=[False] * 11)
    assert until_held_back(lambda: write(buffer, 0)) == 0
    assert until_held_back(lambda: buffer.sample((2, 15))) == 1
    assert until_held_back(lambda: write(buffer, 0)) == 21


def test_all_envs_and_all_readers_count_but_windows_count_as_rows_and_get_is_free():
    buffer = limited(3, 2, 0, num_envs=2)
    write(buffer, [0, 10], [1, 11])
    buffer.get(buffer.ids())
    buffer.reader(views=[jr.Sequence(2, edges="skip")]).sample(4)
    assert until_held_back(lambda: buffer.sample(1)) == 3


def test_a_call_that_times_out_says_so_and_changes_nothing():
    buffer = limited(1, 2, 0, timeout=0.02)
    write(buffer, 0)
    began = time.monotonic()
    with refused(buffer, jr.RateLimitError, r"sample\(\) waited 0.02 s for a writer"):
        buffer.sample(1)
    assert time.monotonic() - began >= 0.02
    write(buffer, 1, 2)
    with refused(buffer, TimeoutError, r"add\(\) waited 0.02 s for a reader"):
        write(buffer, 3)


def test_a_refused_sample_isnt_counted():
    buffer = limited(1, 1, 0, sampler=jr.Uniform(replace=False))
    write(buffer, 0, 1)
    with pytest.raises(ValueError, match="only 2"):
        buffer.sample(3)
    assert until_held_back(lambda: buffer.sample(1)) == 2


@pytest.mark.parametrize("ratio", [0.3, 4])
def test_writers_arent_left_waiting_for_samples_of_steps_that_were_cleared(ratio):
    buffer = limited(ratio, 1, 0)
    until_held_back(lambda: write(buffer, 0))
    buffer.clear()
    write(buffer, 1)
    assert len(buffer) == 1


def test_a_loaded_buffer_keeps_its_limit_and_owes_nothing(tmp_path):
    buffer = limited(2, 1, 100)
    write(buffer, *range(20))
    buffer.save(tmp_path / "saved")
    loaded = jr.load(tmp_path / "saved")
    assert until_held_back(lambda: loaded.sample(1)) == 101


@pytest.mark.parametrize(
    ("arguments", "match"),
    [
        ({"samples_per_insert": 0}, "samples_per_insert"),
        ({"samples_per_insert": math.nan}, "samples_per_insert"),
        ({"min_size": 0}, "min_size"),
        ({"tolerance": -1}, "tolerance"),
        ({"timeout": -1}, "timeout"),
    ],
)
def test_a_bad_limit_is_refused(arguments, match):
    with pytest.raises(ValueError, match=match):
        jr.RateLimit(**{"samples_per_insert": 1, "min_size": 1, "tolerance": 1} | arguments)


def write_for_ever(writer):
    while True:
        write(writer, 0)


def draw_for_ever(reader):
    while True:
        reader.sample(1)


@slow
@pytest.mark.parametrize("method", ["fork", "thread"])
def test_the_ratio_holds_between_two_actors_and_a_learner(tmp_path, method):
    buffer = limited(4, 10, 16, timeout=PATIENCE, storage=jr.Shared(tmp_path), num_envs=2)
    with Actor(buffer.writer(0), method) as a, Actor(buffer.writer(1), method) as b, buffer:
        for actor in (a, b):
            actor.begin(write_for_ever)
        for sampled in range(8, 1608, 8):
            buffer.sample(8)
            lead = 4 * (buffer.stats()["added"] - 10) - sampled
            assert -16 - 8 <= lead <= 16 + 2 * 4  # the tolerance, and one call for each who may be making one


@slow
@pytest.mark.parametrize("method", ["fork", "thread"])
def test_a_waiting_call_goes_on_once_the_other_side_catches_up(tmp_path, method):
    buffer = limited(1, 2, 0, timeout=None, storage=jr.Shared(tmp_path))
    with buffer, Actor(buffer.reader(), method) as learner, Actor(buffer.writer(), method) as actor:
        learner.begin(draw, 1)
        actor(write, 7)
        assert not learner.is_done(MOMENT)
        actor(write, 7)
        assert learner.result() == [7]
        actor(write, 7, 7)
        actor.begin(write, 7)
        assert not actor.is_done(MOMENT)
        learner(draw, 1)
        actor.result()


def assert_gives_up(actor, match):
    with pytest.raises(jr.RateLimitError, match=match) as caught:
        actor.result()
    assert caught.value.peer_gone


ENDINGS = pytest.mark.parametrize("end", [Actor.kill, lambda actor: actor(close)], ids=["killed", "closed"])


@slow
@ENDINGS
def test_a_learner_stops_waiting_when_the_last_writer_is_gone(tmp_path, end):
    buffer = limited(1, 5, 0, timeout=None, storage=jr.Shared(tmp_path), num_envs=2)
    with buffer, Actor(buffer.writer(0)) as a, Actor(buffer.writer(1)) as b, Actor(buffer.reader()) as learner:
        a(write, 0)
        b(write, 0)
        learner.begin(draw, 1)
        end(a)
        assert not learner.is_done(MOMENT)
        end(b)
        assert_gives_up(learner, "every writer has closed or died")
        write(buffer.writer(0), 0, 0, 0)
        assert learner(draw, 1) == [0]


@slow
@ENDINGS
def test_an_actor_stops_waiting_when_the_learner_is_gone_though_the_owner_looks_on(tmp_path, end):
    buffer = limited(1, 1, 0, timeout=None, storage=jr.Shared(tmp_path))
    with buffer, Actor(buffer.writer()) as actor, Actor(buffer.reader()) as learner:
        actor.begin(write_for_ever)
        learner(draw, 1)
        until(lambda: len(buffer) == 3)
        assert not actor.is_done(MOMENT)
        end(learner)
        assert_gives_up(actor, "every reader has closed or died")


@slow
@pytest.mark.parametrize("method", ["fork", "thread"])
def test_an_actor_stops_waiting_when_the_buffer_closes(tmp_path, method):
    with limited(1, 1, 0, timeout=None, storage=jr.Shared(tmp_path)) as buffer, Actor(buffer.writer(), method) as actor:
        actor.begin(write_for_ever)
        until(lambda: len(buffer) == 2)
        buffer.close()
        assert_gives_up(actor, "every reader has closed or died")


@pytest.mark.parametrize(("lend", "call"), [("writer", write_for_ever), ("reader", draw_for_ever)])
def test_closing_a_handle_wakes_the_thread_that_waits_in_it(lend, call):
    buffer = limited(1, 1, 0, timeout=None)
    handle = getattr(buffer, lend)()
    with Actor(handle, "thread") as actor:
        actor.begin(call)
        until(lambda: lend == "reader" or len(buffer) == 2)
        assert not actor.is_done(MOMENT)
        handle.close()
        with pytest.raises((jr.RateLimitError, ValueError), match="closed"):  # the latter if it hadn't begun to wait
            actor.result()


def test_a_writer_that_is_held_back_at_its_first_add_counts_as_alive():
    buffer = limited(1, 1, 0)
    with buffer.writer() as first:
        write(first, 0, 1)
    second = buffer.writer()
    assert until_held_back(lambda: write(second, 2)) == 0
    buffer.sample(2)
    with pytest.raises(jr.RateLimitError, match="waited") as caught:
        buffer.sample(1)
    assert not caught.value.peer_gone
