import collections
import contextlib
import copy
import gc
import os
import signal
import threading
import weakref

import numba
import numpy as np
import pytest
from numba.core.errors import TypingError

import jitreplay as jr
from jitreplay.storage import files
from jitreplay.utils import nests
from tests.costs import functions_entered
from tests.helpers import all_masses, counting, held, observe, plain, refused, run_python

Step = collections.namedtuple("Step", "obs action reward next_obs terminated")
X = collections.namedtuple("X", "x")
Pair = collections.namedtuple("Pair", "obs next_obs")
FIELDS = {
    "obs": jr.Field(3),
    "action": jr.Field((), "int8"),
    "reward": jr.Field(),
    "next_obs": jr.Field(3),
    "terminated": jr.Field((), bool),
}
GOOD = Step(np.ones(3), 1, 0.5, np.ones(3, np.float32), False)


@numba.njit
def add(handle, step, env=None):
    handle.add(step, env)


@numba.njit
def sample(handle, batch, beta=None):
    handle.sample(batch, beta)


@numba.njit
def update(handle, ids, errors):
    handle.update_priorities(ids, errors)


@numba.njit
def end_episode(handle, env=None):
    handle.end_episode(env)


@numba.njit
def length(handle):
    return len(handle)


@numba.njit
def step_at(t):
    return Step(np.full(3, t / 7), t % 5, t / 3, np.full(3, (t + 1) / 7), t % 11 == 10)


@numba.njit(nogil=True)
def train(handle, batch, start, stop, envs):
    """`envs` is None, or their number. Returns the ids drawn."""
    drawn = np.empty((stop - start, batch.ids.size), np.int64)
    for t in range(start, stop):
        if envs is None:
            handle.add(step_at(t))
        else:
            handle.add(step_at(t), t * t % envs)
        if t % 17 == 0:
            handle.end_episode()
        handle.sample(batch, beta=t / 1000)
        handle.update_priorities(batch.ids, batch.weights)
        drawn[t - start] = batch.ids.ravel()
    return drawn


def new_buffer(steps=12, capacity=40, **options):
    options = {"ends": jr.Ends(truncated=None), "output": "numpy", "seed": 0} | options
    buffer = jr.ReplayBuffer(capacity, FIELDS, **options)
    for t in range(steps):
        buffer.add(step_at(t)._asdict(), envs=None if buffer.num_envs is None else 0)
    return buffer


def train_in_python(buffer, size, start, stop):
    drawn = []
    for t in range(start, stop):
        buffer.add(step_at(t)._asdict(), envs=buffer.num_envs and t * t % buffer.num_envs)
        if t % 17 == 0:
            buffer.end_episode()
        batch = buffer.sample(size, beta=t / 1000).numpy()
        buffer.update_priorities(batch.ids, batch.weights)
        drawn.append(batch.ids.ravel().tolist())
    return drawn, batch


def contents(batch):
    named = {**batch, "ids": batch.ids, "weights": batch.weights} if isinstance(batch, jr.Batch) else batch._asdict()
    return {name: (array.dtype, array.tolist()) for name, array in named.items()}


def warmed(handle, buffer):
    """A batch, once every method of the handle has gone over to its kernel."""
    batch = handle.new_batch(4)
    train(handle, batch, 16, 20, buffer.num_envs)
    length(handle)
    return batch


WINDOWS = jr.Sequence(3, edges="pad", burn_in=1)


@pytest.mark.parametrize("loop", [train, train.py_func], ids=["compiled", "python"])
@pytest.mark.parametrize(
    ("size", "options"),
    [
        (4, {}),
        (4, {"sampler": jr.Uniform(replace=False), "output": "torch"}),
        (4, {"sampler": jr.Prioritized(), "track_coverage": True}),
        (4, {"sampler": jr.Prioritized(replace=False, normalize="buffer"), "storage": jr.Shared()}),
        ((2, 3), {"sampler": jr.Prioritized()}),
        (4, {"sampler": jr.Prioritized(), "views": [jr.NStep(3, 0.9)], "num_envs": 4}),
        (4, {"views": [jr.NStep(2, 0.5)], "num_envs": 4}),
        (4, {"views": [WINDOWS, jr.NStep(2, 0.5)]}),
        (4, {"sampler": jr.Prioritized(), "views": [WINDOWS, jr.NStep(2, 0.5)]}),
    ],
    ids=str,
)
def test_a_loop_draws_what_the_buffers_own_calls_draw(loop, size, options):
    ours, theirs = new_buffer(**options), new_buffer(**options)
    with ours.compiled() as handle:
        batch = handle.new_batch(size)
        drawn = loop(handle, batch, 12, 150, ours.num_envs)
        assert length(handle) == len(handle) == len(ours)
    expected, last = train_in_python(theirs, size, 12, 150)
    assert drawn.tolist() == expected
    assert contents(batch) == contents(last)
    assert observe(ours)[:3] == observe(theirs)[:3]
    assert ours.stats() | {"nbytes": 0} == theirs.stats() | {"nbytes": 0}
    assert ours.episodes().tolist() == theirs.episodes().tolist()


@pytest.mark.parametrize("options", [{}, {"sampler": jr.Prioritized(), "views": [jr.NStep(3, 0.9)], "num_envs": 4}])
def test_a_longer_loop_enters_no_more_python(options):
    buffer = new_buffer(**options)
    with buffer.compiled() as handle:
        if buffer.num_envs:  # or ending every env's episode would have Python claim their rings
            buffer.add(nests.map_leaves(lambda value: np.stack([value] * 4), GOOD._asdict()))
        batch = warmed(handle, buffer)
        short = functions_entered(lambda: train(handle, batch, 0, 0, buffer.num_envs))
        assert functions_entered(lambda: train(handle, batch, 0, 500, buffer.num_envs)) == short


def test_declared_fields_are_enough_and_an_empty_buffer_says_so():
    buffer = jr.ReplayBuffer(4, {"x": jr.Field((), "int64")}, output="numpy")
    with buffer.compiled() as handle:
        batch = handle.new_batch(2)
        assert length(handle) == 0
        with pytest.raises(ValueError, match="the buffer is empty"):
            sample(handle, batch)
        add(handle, X(7))
        sample(handle, batch)
    assert (batch.x.tolist(), batch.ids.tolist(), batch.weights.tolist()) == ([7, 7], [0, 0], [1, 1])


@pytest.mark.parametrize(
    "value",
    [
        np.arange(6.0).reshape(2, 3),
        np.arange(6, dtype=np.float32).reshape(3, 2).T,
        np.arange(24, dtype=np.int16).reshape(4, 6)[::-2, 1::2],
        np.broadcast_to(np.array([True, False, True]), (2, 3)),
    ],
    ids=["float64", "transposed", "strided", "broadcast"],
)
def test_values_of_any_layout_and_dtype_are_stored_as_python_would(value):
    buffer = jr.ReplayBuffer(4, {"x": jr.Field((2, 3))}, output="numpy")
    with buffer.compiled() as handle:
        add(handle, X(value))
        add(handle, X(exact := value.astype(np.float32, "C")))
        assert functions_entered(lambda: add(handle, X(value))) == functions_entered(lambda: add(handle, X(exact)))
    assert held(buffer) == [value.astype(np.float32).tolist()] * 4


def test_nests_are_named_tuples_in_any_order():
    Obs, Outer = collections.namedtuple("Obs", "pair image"), collections.namedtuple("Outer", "z obs nothing")
    buffer = jr.ReplayBuffer(2, output="numpy")
    buffer.add(obs={"image": np.zeros((2, 2), np.uint8), "pair": (0, 0.0)}, nothing=np.zeros(0), z=0j)
    step = Outer(1j, Obs((5, 2.5), np.eye(2, dtype=np.uint8)), np.zeros(0))
    with buffer.compiled() as handle:
        batch = handle.new_batch(1)
        for put, fill in [(add, sample), (add.py_func, sample.py_func)]:
            put(handle, step)
            put(handle, step)
            fill(handle, batch)
            assert [array.tolist() for _, array in nests.leaves(batch)][:5] == [
                [[[1, 0], [0, 1]]],
                [5],
                [2.5],
                [[]],
                [1j],
            ]
            assert batch.obs.pair[1] == 2.5
            batch.obs.image[:] = 9


@pytest.mark.parametrize("is_mapped_as_it_grows", [False, True])
def test_frames_are_shared_as_in_python(is_mapped_as_it_grows, tmp_path, monkeypatch):
    film = np.random.default_rng(0).integers(0, 256, (30, 8, 8), np.uint8)
    fields, storages = {"obs": jr.Frames(2, shape=(2, 8, 8), dtype="uint8")}, [jr.Heap(), jr.Heap()]
    if is_mapped_as_it_grows:  # which takes Python at each sample
        monkeypatch.setattr(files, "SMALL_RESERVATION", 0)
        monkeypatch.setattr(files, "address_space_left", lambda: 2**40)  # as under `ulimit -v`
        storages = [jr.Mapped(tmp_path / name) for name in "ab"]
    ours, theirs = (jr.ReplayBuffer(16, fields, storage=storage, seed=0) for storage in storages)
    with ours.compiled() as handle:
        for t in range(27):
            add(handle, Pair(film[t : t + 2], film[t + 1 : t + 3]))
            theirs.add(obs=film[t : t + 2], next_obs=film[t + 1 : t + 3])
        sample(handle, batch := handle.new_batch(5))
    assert contents(batch) == contents(theirs.sample(5).numpy())
    assert ours.nbytes == theirs.nbytes
    assert [pool.may_outgrow_its_mapping for pool in ours._table.pools] == [is_mapped_as_it_grows]


@pytest.mark.parametrize("call", [sample, sample.py_func], ids=["compiled", "python"])
def test_a_sample_without_beta_takes_the_buffers(call):
    buffer = counting(2, priority=[1, 4], sampler=plain(beta=1))
    with buffer.compiled() as handle:
        batch = handle.new_batch(16)

        def least_weight(beta=None):
            call(handle, batch, beta)
            return batch.weights.min()

        assert least_weight() == pytest.approx(1 / 4)
        buffer.beta = 0.5
        assert [least_weight(), least_weight(0.0), least_weight()] == pytest.approx([1 / 2, 1, 1 / 2])
        del buffer.beta
        assert least_weight() == pytest.approx(1 / 4)


@pytest.mark.parametrize("call", [add, add.py_func], ids=["compiled", "python"])
def test_a_flag_of_nan_is_refused_just_if_there_is_a_view(call):
    fields, ends = FIELDS | {"terminated": jr.Field()}, jr.Ends(truncated=None)
    bare, viewed = (jr.ReplayBuffer(4, fields, ends=ends, output="numpy") for _ in "ab")
    with bare.compiled() as lenient, viewed.compiled() as strict:
        for handle in (lenient, strict) * 2:
            call(handle, GOOD._replace(terminated=0.0))
        viewed.views = [jr.NStep(1, 0.5)]
        call(strict, GOOD._replace(terminated=1.0))
        call(lenient, GOOD._replace(terminated=np.nan))
        with refused(viewed, ValueError, "true or false, not NaN"):
            call(strict, GOOD._replace(terminated=np.nan))
    np.testing.assert_equal(held(bare, "terminated"), [0, 0, np.nan])


def test_an_update_skips_and_counts_steps_that_have_left():
    buffer = counting(6, 4, sampler=plain())
    with buffer.compiled() as handle:
        for count in (1, 2, 3):
            update(handle, np.array([0, 5]), np.array([9.0, count]))
            assert (all_masses(buffer), buffer.stats()["stale_updates"]) == ([1, 1, 1, count], count)


def test_compiled_can_still_be_an_attribute_of_the_users_own():
    for owner in (counting(1), jr.SumTree(1)):
        owner.compiled = True
        assert owner.compiled is True


def test_an_update_takes_one_id_or_any_shape_of_them():
    buffer = counting(4, sampler=plain())
    with buffer.compiled() as handle:
        for scale in (1, 2):
            update(handle, 0, -5 * scale)
            update(handle, np.array([[1], [-1]], np.int32), np.full((2, 1, 1), 6 * scale, np.float32))
            update(handle, np.arange(4)[:1:-1], np.array([8.0, 7.0]) * scale)
            update(handle, np.zeros(0, np.int64), np.zeros(0))
            assert all_masses(buffer) == [5 * scale, 6 * scale, 7 * scale, 8 * scale]


@pytest.mark.parametrize(
    ("call", "arguments", "message"),
    [
        (add, [collections.namedtuple("Slip", "obs action rewards next_obs terminated")(*GOOD)], "mean 'reward'"),
        (add, [collections.namedtuple("Short", Step._fields[:4])(*GOOD[:4])], "missing the field 'terminated'"),
        (add, [tuple(GOOD)], "step must be a named tuple"),
        (add, [GOOD._replace(obs=np.ones((1, 3)))], "step.obs needs 1 axis, but the value has 2 axes"),
        (add, [GOOD._replace(action=0.5)], "step.action takes integers or bools, but the value is float64"),
        (add, [GOOD._replace(reward=1j)], "step.reward takes real numbers"),
        (add, [GOOD._replace(reward="high")], "step.reward must be a number"),
        (add, [GOOD, 0.0], "env takes integers"),
        (sample, [32], "new_batch"),
        (sample, [GOOD], "missing the field 'ids'"),
        (update, [np.ones(2), np.ones(2)], "ids takes integers"),
        (update, [np.ones(2, int), 1.0], "errors needs 1 axis"),
    ],
)
def test_wrong_names_ranks_and_kinds_do_not_compile(call, arguments, message):
    with new_buffer().compiled() as handle, pytest.raises(TypingError, match=message):
        call(handle, *arguments)


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    "reward", [np.zeros(4), np.zeros((4, 1), np.float32), np.zeros(8, np.float32)[::2], read_only(np.zeros(4, "f4"))]
)
def test_a_batch_that_bytes_cannot_be_copied_into_does_not_compile(reward):
    with new_buffer().compiled() as handle, pytest.raises(TypingError, match="batch.reward must be"):
        sample(handle, handle.new_batch(4)._replace(reward=reward))


@pytest.mark.parametrize("is_compiled", [True, False])
@pytest.mark.parametrize(
    ("call", "arguments", "message"),
    [
        (add, lambda batch: [GOOD._replace(obs=np.ones(4)), 0], r"field 'obs' has shape \(3,\)"),
        (add, lambda batch: [GOOD._replace(obs=np.ones(0)), 0], r"field 'obs' has shape \(3,\)"),
        (add, lambda batch: [GOOD._replace(obs=np.full(3, 1e300)), 0], "can't hold 1e"),
        (add, lambda batch: [GOOD._replace(action=128), 0], "can't hold 128"),
        (add, lambda batch: [GOOD, 2], "env must be a whole number from 0 to 1"),
        (add, lambda batch: [GOOD, -1], "env must be"),
        (end_episode, lambda batch: [2**62], "env must be"),
        (sample, lambda batch: [batch._replace(obs=np.zeros((4, 2), "f4"))], r"batch.obs has shape \(4, 2\)"),
        (sample, lambda batch: [batch._replace(weights=batch.weights[:3])], "batch.weights has shape"),
        (sample, lambda batch: [batch._make(array[:0] for array in batch)], "a batch size must be"),
        (sample, lambda batch: [batch, -0.5], "beta must be"),
        (sample, lambda batch: [batch, np.nan], "beta must be"),
        (sample, lambda batch: [batch, 32], "no exponent"),
        (update, lambda batch: [np.array([0, 10**6]), np.ones(2)], "1000000"),
        (update, lambda batch: [np.array([0, -2]), np.ones(2)], "-2"),
        (update, lambda batch: [np.array([0, 2]), np.array([1, np.nan])], "errors must be finite"),
        (update, lambda batch: [np.array([0, 2]), np.ones(3)], "one error for each id"),
        (update, lambda batch: [np.array([0, 2]), np.ones((2, 2))], "one error for each id"),
    ],
)
def test_wrong_shapes_ranges_and_ids_raise_and_change_nothing(is_compiled, call, arguments, message):
    ours, theirs = (new_buffer(num_envs=2, sampler=jr.Prioritized()) for _ in "ab")
    with ours.compiled() as handle, theirs.compiled() as other:
        batch, expected = warmed(handle, ours), warmed(other, theirs)
        with refused(ours, ValueError, message):
            (call if is_compiled else call.py_func)(handle, *arguments(batch))
        assert contents(batch) == contents(expected)
    assert ours.sample(8).ids.tolist() == theirs.sample(8).ids.tolist()


@pytest.mark.parametrize("call", [add, add.py_func], ids=["compiled", "python"])
@pytest.mark.parametrize(
    ("num_envs", "env", "error", "message"),
    [(1, None, TypeError, r"add\(step, env\)"), (None, 0, ValueError, "needs a buffer made with num_envs=")],
)
def test_a_step_has_an_env_just_if_the_buffer_has_envs(call, num_envs, env, error, message):
    buffer = new_buffer(num_envs=num_envs)
    with buffer.compiled() as handle:
        warmed(handle, buffer)
        with refused(buffer, error, message):
            call(handle, GOOD, env)


def test_a_hand_made_batch_is_filled_too():
    Mine = collections.namedtuple("Mine", "weights ids x")
    mine = Mine(np.zeros(3, np.float32), np.zeros(3, np.int64), np.zeros(3, np.int64))
    theirs = counting(9)
    with counting(9).compiled() as handle:
        for _ in range(2):
            sample(handle, mine)
            assert contents(mine) == contents(theirs.sample(3))


def test_many_batch_sizes_can_take_turns():
    theirs = counting(50)
    with counting(50).compiled() as handle:
        batches = [handle.new_batch(size) for size in range(1, 21)]
        for batch in batches * 2:
            sample(handle, batch)
            assert batch.x.tolist() == theirs.sample(len(batch.x)).x.tolist()


def test_compiled_code_can_catch_a_refusal_and_go_on():
    @numba.njit
    def add_what_fits(handle, values):
        refusals = 0
        for value in values:
            try:
                handle.add(X(value))
            except Exception:
                refusals += 1
        return refusals

    buffer = jr.ReplayBuffer(4, {"x": jr.Field((), "uint8")}, output="numpy")
    with buffer.compiled() as handle:
        assert add_what_fits(handle, np.array([1, 256, 2, -1])) == 2
    assert held(buffer) == [1, 2]


def test_an_error_that_compiled_code_caught_keeps_no_buffer_alive():
    @numba.njit
    def could_sample(handle, batch):
        try:
            handle.sample(batch)
        except Exception:
            return False
        return True

    buffer = jr.ReplayBuffer(8, {"x": jr.Field()})
    with buffer.compiled() as handle:
        assert not could_sample(handle, handle.new_batch(2))
    reference = weakref.ref(buffer)
    del buffer
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize(("ending", "message"), [("block", "block has ended"), ("close", "the buffer is closed")])
def test_a_handle_raises_once_its_block_or_its_buffer_has_ended(ending, message):
    buffer = new_buffer(sampler=jr.Prioritized())
    rows = weakref.ref(buffer._table.rows.data)
    with contextlib.ExitStack() as stack:
        handle = stack.enter_context(buffer.compiled())
        batch = warmed(handle, buffer)
        if ending == "block":
            stack.close()
            del buffer
        else:
            buffer.close()
        gc.collect()
        assert rows() is None
        calls = {add: [GOOD], sample: [batch], update: [batch.ids, batch.weights], end_episode: [], length: []}
        for call, arguments in calls.items():
            for each in (call, call.py_func):
                with pytest.raises(ValueError, match=message):
                    each(handle, *arguments)


def test_a_handle_that_compiled_code_keeps_is_safe_after_the_block():
    buffer = counting(3)
    with buffer.compiled() as handle:
        kept = numba.typed.List([handle])
        count = numba.njit(lambda: len(handle))
        assert (count(), numba.njit(lambda handles: handles[0])(kept)) == (3, handle)
    with buffer.compiled() as other:
        kept.append(other)
    del other
    gc.collect()
    for use in (count, lambda: numba.njit(lambda handles: len(handles[1]))(kept)):
        with pytest.raises(ValueError, match="block has ended"):
            use()
    with pytest.raises(TypeError, match="can't be copied"):
        copy.copy(handle)


@pytest.mark.parametrize("sampler", [jr.Uniform(), jr.Prioritized()], ids=str)
def test_the_handle_follows_the_buffers_own_calls(sampler):
    ours, theirs = (new_buffer(sampler=sampler, views=[WINDOWS, jr.NStep(2, 0.5)]) for _ in "ab")
    state = theirs.state_dict()

    def clear_and_refill(buffer):
        buffer.clear()
        for t in range(12):
            buffer.add(step_at(t)._asdict())

    changes = [
        lambda buffer: buffer.sample(7),
        lambda buffer: setattr(buffer, "views", [WINDOWS, jr.NStep(3, 0.9)]),
        lambda buffer: setattr(buffer, "views", [jr.Sequence(4, edges="skip"), jr.NStep(1, 0.9)]),
        lambda buffer: buffer.assign(buffer.ids(), reward=np.arange(len(buffer))),
        clear_and_refill,
        lambda buffer: buffer.load_state_dict(state),
    ]
    with ours.compiled() as handle:
        batch = handle.new_batch(4)
        for change in changes:
            change(ours)
            change(theirs)
            expected, last = train_in_python(theirs, 4, 20, 40)
            assert train(handle, batch, 20, 40, None).tolist() == expected
            assert contents(batch) == contents(last)
        ours.views = []
        with pytest.raises(ValueError, match="views have changed the fields"):
            sample(handle, batch)


def test_threads_share_a_buffer_with_loops_that_hold_no_gil():
    buffer = new_buffer(capacity=64, sampler=jr.Prioritized(), views=[jr.NStep(1, 0.5)])
    with buffer.compiled() as handle:
        batches = [handle.new_batch(2048) for _ in range(2)]  # a gather this large lets other threads run
        threads = [threading.Thread(target=train, args=(handle, batch, 0, 150, None)) for batch in batches]
        train(handle, batches[0], 0, 0, None)
        for thread in threads:
            thread.start()
        for t in range(50):
            train_in_python(buffer, 8, t, t + 1)
            buffer.views = [jr.NStep(1 + t % 2, 0.5)]
        for thread in threads:
            thread.join()
    assert buffer.stats()["added"] == 12 + 2 * 150 + 50
    assert buffer.stats()["sampled"] == 2 * 150 * 2048 + 50 * 8
    assert buffer.stats()["total_mass"] == pytest.approx(sum(all_masses(buffer)))
    for batch in batches:
        assert (batch.action == np.rint(7 * batch.obs[:, 2]) % 5).all()


@numba.njit(nogil=True)
def sample_for_ever(handle, batch):
    while True:
        handle.sample(batch)


def test_closing_a_buffer_stops_a_loop_in_another_thread():
    buffer, errors = counting(1000), []

    def run():
        try:
            sample_for_ever(handle, batch)
        except ValueError as error:
            errors.append(str(error))

    with buffer.compiled() as handle:
        batch, thread = handle.new_batch(2**14), threading.Thread(target=run)
        thread.start()
        while thread.is_alive() and not batch.x.any():
            thread.join(0.01)
        buffer.close()
        thread.join()
    assert errors == ["the buffer is closed"]


@pytest.mark.skipif(not hasattr(signal, "SIGUSR1"), reason="there is no signal to spare")
def test_a_signal_stops_a_loop():
    def interrupt():
        while not batch.x.any() and not done.wait(0.01):
            pass
        os.kill(os.getpid(), signal.SIGUSR1)

    buffer, done, old = counting(1000), threading.Event(), signal.signal(signal.SIGUSR1, signal.default_int_handler)
    with buffer.compiled() as handle:
        batch, thread = handle.new_batch(8), threading.Thread(target=interrupt)
        thread.start()
        try:
            with pytest.raises(KeyboardInterrupt):
                sample_for_ever(handle, batch)
        finally:
            signal.signal(signal.SIGUSR1, signal.SIG_IGN)
            done.set()
            thread.join()
            signal.signal(signal.SIGUSR1, old)
    assert len(buffer.sample(1).x) == 1


@pytest.mark.parametrize(
    ("fields", "options", "message"),
    [
        (None, {}, "needs to know the fields"),
        (FIELDS, {"sampler": jr.Ranked()}, "not Ranked"),
        (FIELDS, {"sampler": jr.Epochs()}, "not Epochs"),
        (FIELDS, {"rate_limit": jr.RateLimit(1, 1, 8)}, "rate_limit"),
        (None, {"views": [jr.Hindsight(np.equal, terminated_fn=np.equal)]}, "not Hindsight"),
        ({"x": jr.Field((), "float16")}, {}, "field 'x', since compiled code has no float16"),
        ({"x": jr.Field((), "U3")}, {}, "field 'x'"),
        ({"x": {"a b": jr.Field()}}, {}, "field 'x.a b', since no named tuple"),
        ({"lambda": jr.Field()}, {}, "field 'lambda'"),
        ({"obs": jr.Frames()}, {}, "needs its shape and dtype"),
    ],
)
def test_what_a_handle_cannot_serve_is_refused(fields, options, message):
    buffer = jr.ReplayBuffer(8, fields, output="numpy", **options)
    with refused(buffer, ValueError, message):
        buffer.compiled()
    assert buffer._table.layout is None


SCRIPT = """
import collections, re, sys
import numba, numpy as np
import jitreplay as jr

Step = collections.namedtuple("Step", "x")
ordinary = jr.ReplayBuffer(4, sampler=jr.Prioritized(), output="numpy")
ordinary.add(x=1.0)
ordinary.update_priorities(ordinary.sample(2).ids, np.ones(2))
assert not [name for name in sys.modules if re.match(r"jitreplay.*(compiled|extension)", name)]

@numba.njit(cache=True)
def run(handle, batch, tree):
    for x in range(6):
        handle.add(Step(x / 2))
        handle.sample(batch)
        handle.update_priorities(batch.ids, batch.x)
        tree.update(x, x)
    ends = batch.x > 1
    return tree.sample(4), jr.gae(batch.x, batch.weights, batch.x, ends, ends, gamma=0.5, lam=0.5)[0]

buffer = jr.ReplayBuffer(4, {"x": jr.Field()}, sampler=jr.Prioritized(), output="numpy", seed=0)
with buffer.compiled() as handle, jr.SumTree(6, seed=0).compiled() as tree:
    print(*run(handle, handle.new_batch(5), tree), "torch" in sys.modules, end=" ")
print(len(run.stats.cache_hits) if hasattr(run, "stats") else "-")
"""


@pytest.mark.slow
def test_a_users_function_is_cached_and_runs_uncompiled_too(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    code = f"import sys; sys.path.append({str(tmp_path)!r}); import script"
    outputs = [run_python(code), run_python(code), run_python(code, NUMBA_DISABLE_JIT="1")]
    assert [output[-7:] for output in outputs] == ["False 0", "False 1", "False -"]
    assert len({output[:-1] for output in outputs}) == 1
