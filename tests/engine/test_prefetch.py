import gc
import pickle
import threading
import time
import weakref

import numpy as np
import pytest
import torch

import jitreplay as jr
from tests.delivery.test_transfers import bits, by_each_transfer, needs_cuda, on_each_device
from tests.helpers import SAMPLERS, counting, refused, run_python


def learn(buffer, batch, turn):
    """What a loop does between two batches, with pauses that let the thread get ahead or fall behind."""
    time.sleep(0.001 * (turn % 3 == 0))
    buffer.extend(x=np.arange(3) + 100 + 3 * turn)
    buffer.update_priorities(batch.ids, batch.x % 7)


def by_hand(buffer, count, prefetch):
    queue, seen = [], []
    for turn in range(count):
        queue += [buffer.sample(4) for _ in range(min(prefetch + 1, count - turn) - len(queue))]
        seen.append(bits(batch := queue.pop(0)))
        learn(buffer, batch, turn)
    return seen


def by_iterator(buffer, batches, first_turn=0):
    seen = []
    for turn, batch in enumerate(batches, first_turn):
        seen.append(bits(batch))
        learn(buffer, batch, turn)
    return seen


def threads():
    return [thread for thread in threading.enumerate() if thread.name == "jitreplay-prefetch"]


@pytest.mark.parametrize("sampler", SAMPLERS, ids=repr)
@pytest.mark.parametrize("prefetch", [0, 1, 3])
def test_each_draw_sees_the_buffer_as_it_was_when_an_earlier_batch_was_handed_out(sampler, prefetch):
    buffer, twin = (counting(12, sampler=sampler, output="torch") for _ in range(2))
    assert by_iterator(buffer, buffer.batches(4, count=30, prefetch=prefetch)) == by_hand(twin, 30, prefetch)
    assert buffer.stats() == twin.stats()
    assert not threads()


@on_each_device
@by_each_transfer
def test_every_transfer_prefetches(device, transfer):
    buffer = counting(12, sampler=jr.Prioritized(), output="torch", device=device, transfer=transfer)
    twin = counting(12, sampler=jr.Prioritized(), output="torch")
    assert by_iterator(buffer, buffer.batches(4, count=20, prefetch=2)) == by_hand(twin, 20, 2)


@needs_cuda
@by_each_transfer
def test_a_batch_is_ready_on_the_stream_that_it_is_handed_out_on(transfer):
    batches = counting(1000, output="torch", device="cuda", transfer=transfer).batches(512, prefetch=2)
    for stream in [torch.cuda.Stream(), torch.cuda.Stream()] * 4:
        with torch.cuda.stream(stream):
            batch = next(batches)
            assert (batch.x == batch.ids).all()
            torch.cuda._sleep(50_000_000)


def test_the_draw_runs_while_the_caller_goes_on():
    may_finish, calls = threading.Event(), []

    def reward(achieved, desired):
        calls.append(threading.current_thread().name)
        assert len(calls) == 1 or may_finish.wait(30)
        return achieved

    buffer = jr.ReplayBuffer(4, views=jr.Hindsight(reward, terminated_fn=None, ratio=1), ends=jr.Ends(None, None))
    buffer.add(desired_goal=0.0, next_achieved_goal=1.0, reward=0)
    with buffer.batches(2, prefetch=1) as batches:
        assert next(batches).reward.tolist() == [1, 1]  # while the second draw is stuck
        may_finish.set()
        assert next(batches).reward.tolist() == [1, 1]
    assert set(calls) == {"jitreplay-prefetch"}


def test_beta_can_be_annealed_and_shapes_can_have_two_axes():
    buffer = counting(2, sampler=jr.Prioritized(alpha=1, eps=0), priority=[1, 4])
    batches = buffer.batches((2, 5), prefetch=1, beta=0)
    assert next(batches).weights.min() == 1
    batches.beta = 1.0
    assert [next(batches).weights.min() for _ in range(2)] == [1, 0.25]
    assert next(batches).x.shape == (2, 5)


def test_the_threads_error_is_raised_when_its_batch_is_due():
    buffer = counting(4)
    batches = buffer.batches(2, prefetch=1)
    next(batches)
    buffer.clear()
    assert next(batches).batch_size == 2
    with pytest.raises(ValueError, match="the buffer is empty"):
        next(batches)
    assert list(batches) == []
    assert not threads()


def test_leaving_the_loop_ends_the_thread_and_frees_the_buffer():
    buffer = counting(4)
    table = weakref.ref(buffer._table)
    gc.disable()
    try:
        for _ in buffer.batches(2, prefetch=2):
            assert len(threads()) == 1
            break
        assert not threads()
        del buffer
        assert table() is None
    finally:
        gc.enable()


def test_a_closed_buffer_or_a_newer_iterator_ends_the_loop():
    buffer = counting(4)
    older = buffer.batches(2, prefetch=1)
    next(older)
    plain, newer = buffer.batches(1), buffer.batches(3, prefetch=1)
    assert (next(newer).batch_size, next(plain).batch_size, next(newer).batch_size) == (3, 1, 3)
    with pytest.raises(RuntimeError, match="ended by a later batches"):
        next(older)
    buffer.close()
    with pytest.raises(ValueError, match="closed"):
        next(newer)
    newer.close()


def test_a_thread_can_add_while_a_rate_limit_holds_the_iterator_back():
    buffer = jr.ReplayBuffer(100, output="numpy", rate_limit=jr.RateLimit(2, 1, 4, timeout=30))
    actor = threading.Thread(target=lambda: [buffer.add(x=x) for x in range(40)])
    actor.start()
    assert len(list(buffer.batches(2, count=40, prefetch=2))) == 40
    actor.join()
    assert len(buffer) == 40


@pytest.mark.parametrize(
    "arguments", [{"size": 0}, {"size": (1, 2, 3)}, {"count": -1}, {"prefetch": 65}, {"prefetch": True}, {"beta": -1}]
)
def test_bad_arguments_are_refused_at_once(arguments):
    buffer = counting(4)
    with refused(buffer, (ValueError, TypeError), next(iter(arguments))):
        buffer.batches(**{"size": 2} | arguments)


@pytest.mark.slow
def test_a_program_exits_with_an_iterator_still_open():
    code = """
    import jitreplay as jr
    buffer = jr.ReplayBuffer(4, output="numpy")
    buffer.add(x=7)
    batches = buffer.batches(1, prefetch=2)
    print(next(batches).x)
    """
    assert run_python(code) == "[7]"


@pytest.mark.parametrize("sampler", [jr.Prioritized(), jr.Epochs()], ids=repr)
@pytest.mark.parametrize("way", ["load", "mmap", "pickle", "state_dict"])
def test_a_save_keeps_the_queued_draws_even_of_steps_that_have_left(sampler, way, tmp_path):
    buffer, other = (counting(7, sampler=sampler, output="torch") for _ in range(2))
    batches = buffer.batches(4, count=12, prefetch=3)
    for turn in range(5):
        learn(buffer, next(batches), turn)
        buffer.save(tmp_path)
    if way == "state_dict":
        other.load_state_dict(buffer.state_dict())
    else:
        other = pickle.loads(pickle.dumps(buffer)) if way == "pickle" else jr.load(tmp_path, mmap=way == "mmap")
    assert by_iterator(other, other.batches(4, count=7, prefetch=3), 5) == by_iterator(buffer, batches, 5)
    buffer.save(tmp_path)
    assert bits(next(jr.load(tmp_path).batches(4))) == bits(other.sample(4))


@pytest.mark.parametrize(("size", "overrides"), [(3, {}), (4, {"seed": 1}), (4, {"sampler": jr.Epochs()})], ids=str)
def test_queued_draws_are_dropped_where_they_no_longer_fit(size, overrides, tmp_path):
    buffer = counting(4)
    with buffer.batches(4, prefetch=2) as batches:
        next(batches)
        buffer.extend(x=[9, 9, 9, 9])
        buffer.save(tmp_path)
    assert next(jr.load(tmp_path).batches(4)).x.max() < 4
    assert next(jr.load(tmp_path, **overrides).batches(size, prefetch=2)).x.tolist() == [9] * size


@pytest.mark.parametrize("change", [lambda buffer: buffer.clear(), lambda buffer: setattr(buffer, "views", [])])
def test_a_loaded_queue_does_not_outlive_a_clear_or_a_change_of_views(change):
    buffer = counting(4)
    with buffer.batches(4, prefetch=2) as batches:
        next(batches)
        loaded = pickle.loads(pickle.dumps(buffer))
    change(loaded)
    loaded.extend(x=[9, 9, 9, 9])
    assert next(loaded.batches(4)).x.tolist() == [9, 9, 9, 9]


def test_a_rate_limit_withholds_no_batch_that_is_ready_and_is_charged_for_real_rows():
    buffer = counting(10, sampler=jr.Epochs(), rate_limit=jr.RateLimit(1, 10, 10, timeout=0))
    batches = buffer.batches(8, prefetch=5)
    assert [next(batches).batch_size for _ in range(3)] == [8, 2, 8]
    with pytest.raises(jr.RateLimitError):
        next(batches)
    batches.close()
