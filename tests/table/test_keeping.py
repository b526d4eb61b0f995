"""`Reservoir` and `Best`."""

import itertools
import multiprocessing
import pickle
import re
from collections import Counter

import numpy as np
import pytest

import jitreplay as jr
from tests.helpers import assert_frequencies

KEEPS = [jr.Reservoir(), jr.Reservoir(per="label"), jr.Best("label")]


def held(buffer, name="x"):
    return sorted(buffer.get(buffer.ids())[name].tolist())


@pytest.mark.parametrize("keep", KEEPS[:2], ids=str)
def test_every_step_is_equally_likely_to_be_held(keep):
    buffer, kept = jr.ReplayBuffer(5, num_envs=2, keep=keep, output="numpy", seed=0), []
    for _ in range(2000):
        buffer.clear()
        buffer.extend(x=np.arange(40).reshape(20, 2), label=np.zeros((20, 2), int))
        kept += held(buffer)
    assert (len(kept), buffer.stats()["added"]) == (10_000, 80_000)
    assert_frequencies(kept, dict.fromkeys(range(40), 1))


def test_labels_share_the_capacity_and_each_holds_a_fair_sample():
    labels = np.repeat([7, -1, 2**40, 7], [20, 2, 15, 10])
    buffer, kept = jr.ReplayBuffer(10, keep=jr.Reservoir(per="label"), output="numpy", seed=0), []
    for _ in range(1500):
        buffer.clear()
        buffer.extend(x=np.arange(len(labels)), label=labels)
        kept += held(buffer)
    assert Counter(labels[kept].tolist()) == {7: 6000, -1: 3000, 2**40: 6000}
    for label in (7, 2**40):
        own = np.flatnonzero(labels == label).tolist()
        assert_frequencies([x for x in kept if x in own], dict.fromkeys(own, 1))


def test_many_labels_get_one_step_each():
    buffer = jr.ReplayBuffer(300, keep=jr.Reservoir(per="label"), output="numpy")
    buffer.extend(label=np.repeat(np.arange(400), 3))
    assert held(buffer, "label") == list(range(300))


@pytest.mark.parametrize("capacity", [1, 15, 16, 300])
def test_best_keeps_the_largest_and_the_newer_among_equals(capacity):
    scores = np.random.default_rng(0).integers(-20, 20, 2000) / 2
    buffer = jr.ReplayBuffer(capacity, keep=jr.Best("score"), output="numpy")
    for stop in range(100, 2001, 100):
        buffer.extend(x=np.arange(stop - 100, stop), score=scores[stop - 100 : stop])
        assert held(buffer) == sorted(np.argsort(scores[:stop], kind="stable")[-capacity:])


def test_best_tells_the_largest_integers_apart():
    buffer = jr.ReplayBuffer(2, keep=jr.Best("x"), output="numpy")
    buffer.extend(x=2**63 - np.array([1, 3, 1, 2, 1, 2], object))
    assert (held(buffer), buffer.ids().tolist()) == ([2**63 - 1] * 2, [4, 2])


def test_an_assign_to_the_field_decides_who_leaves_and_nan_is_refused():
    buffer = jr.ReplayBuffer(3, keep=jr.Best("x"), output="numpy")
    buffer.extend(x=[1.0, 2.0, 3.0])
    buffer.assign([0, 2], x=[9, 0])
    for call in (
        lambda: buffer.extend(x=[8, np.nan]),
        lambda: buffer.add(x=np.nan),
        lambda: buffer.assign(0, x=np.nan),
    ):
        with pytest.raises(ValueError, match="can't be NaN"):
            call()
    buffer.add(x=1)
    assert (held(buffer), buffer.stats()["added"]) == ([1, 2, 9], 4)


@pytest.mark.parametrize("lag", [3, 500])
def test_a_late_update_misses_the_step_that_took_its_slot(lag):
    buffer = jr.ReplayBuffer(4, keep=jr.Best("x"), sampler=jr.Prioritized(1, eps=0), track_coverage=True)
    buffer.extend(x=[0, 1, 2, 1000], priority=[1, 2, 3, 4])
    old = buffer.ids()
    buffer.sample(50)
    buffer.exclude(old[:2])
    buffer.extend(x=10 + np.arange(lag))
    buffer.update_priorities(old, [100, 100, 100, 5])
    ids = buffer.ids()
    assert buffer.masses(ids).tolist() == [5 if id_ == old[3] else 4 for id_ in ids]
    assert (buffer.sample_counts(ids) > 0).tolist() == (ids == old[3]).tolist()
    assert (buffer.stats()["stale_updates"], buffer.stats()["excluded"]) == (3, 0)


@pytest.mark.parametrize("sampler", [jr.Uniform(), jr.Uniform(replace=False), jr.Prioritized(), jr.Epochs()], ids=str)
@pytest.mark.parametrize("keep", KEEPS, ids=str)
def test_a_load_goes_on_as_the_buffer_would(tmp_path, keep, sampler):
    buffer, labels = jr.ReplayBuffer(40, keep=keep, sampler=sampler, output="numpy"), np.arange(30) % 7 // 2

    def play(each, turn):
        each.extend(x=np.arange(30) + 30 * turn, label=labels)
        batch = each.sample(8)
        each.update_priorities(batch.ids, batch.x)
        return batch.ids.tolist(), batch.x.tolist(), each.ids().tolist()

    for turn in range(5):
        buffer.save(tmp_path)
        copies = jr.load(tmp_path), jr.load(tmp_path, mmap=True), pickle.loads(pickle.dumps(buffer))
        assert [play(copy, turn) for copy in copies] == [play(buffer, turn)] * 3


def test_held_steps_are_drawn_alike():
    buffer = jr.ReplayBuffer(50, keep=jr.Reservoir(), output="numpy", seed=0)
    buffer.extend(x=np.arange(500))
    assert_frequencies(buffer.sample(20_000).x, dict.fromkeys(held(buffer), 1))


@pytest.mark.parametrize("transfer", ["mirror", "direct"])
def test_a_device_sees_the_steps_that_replaced_others(transfer):
    buffer = jr.ReplayBuffer(64, keep=jr.Best("x"), transfer=transfer)
    for first, count in ((0, 70), (70, 3), (73, 200)):
        buffer.extend(x=first + np.arange(count))
        assert set(buffer.sample(2000).x.tolist()) == set(range(first + count - 64, first + count))


@pytest.mark.parametrize(
    "options",
    [
        {"sampler": jr.Fifo()},
        {"sampler": jr.Ranked()},
        {"sampler": jr.Uniform(over="episodes")},
        {"views": [jr.NStep(2, 0.9)]},
        {"views": [jr.Sequence(2, edges="pad")]},
        {"fields": {"obs": jr.Frames()}},
    ],
    ids=str,
)
def test_options_that_need_the_order_of_time_are_refused(options):
    with pytest.raises(ValueError, match="needs steps in the order of time"):
        jr.ReplayBuffer(10, keep=jr.Reservoir(), **options)


def test_calls_that_need_the_order_of_time_are_refused(tmp_path):
    buffer = jr.ReplayBuffer(10, keep=jr.Reservoir(), views=[jr.NStep(1, 0.5)], output="numpy")
    buffer.add(reward=1, terminated=False, truncated=True)
    buffer.end_episode()
    buffer.save(tmp_path)
    calls = buffer.episodes, buffer.newest, lambda: buffer.split(0.5), lambda: buffer.resize(5)
    for call in (*calls, lambda: buffer.ids(grid=True), lambda: jr.load(tmp_path, capacity=5)):
        with pytest.raises(ValueError, match="needs steps in the order of time"):
            call()
    with pytest.raises(ValueError, match="keep=Reservoir"):
        jr.load(tmp_path, keep=jr.Newest())
    assert buffer.sample(1).discount == 0.5


def test_a_second_live_writer_is_refused_with_advice_that_fits():
    buffer = jr.ReplayBuffer(4, num_envs=2, keep=jr.Reservoir())
    first, second = buffer.writer(0), buffer.writer(1)
    first.add(x=1)
    for call in (lambda: second.add(x=2), lambda: buffer.add(x=[2, 2]), lambda: buffer.writer(1)):
        with pytest.raises(ValueError, match=r"under keep=Reservoir\(per=None\) it can have only one"):
            call()
    with pytest.raises(ValueError, match="only one writer, not num_workers=2"):
        jr.Collector(list, len, buffer, num_workers=2)
    first.close()
    second.add(x=3)
    assert held(buffer) == [1, 3]


def replace_steps(writer):
    for x in itertools.count(4):
        writer.add(x=x, copies=np.full(64, x))


@pytest.mark.slow
@pytest.mark.parametrize("sampler", [jr.Prioritized(), jr.Epochs(), jr.Epochs(drop_last=True)], ids=str)
def test_no_row_is_torn_and_no_id_used_twice_beside_a_writer_in_another_process(tmp_path, sampler):
    with jr.ReplayBuffer(4, keep=jr.Best("x"), sampler=sampler, storage=jr.Shared(tmp_path), output="numpy") as buffer:
        buffer.extend(x=np.arange(4), copies=np.arange(4).repeat(64).reshape(4, 64))
        actor, seen = multiprocessing.get_context("fork").Process(target=replace_steps, args=(buffer.writer(),)), {}
        actor.start()
        try:
            while len(seen) < 100:
                try:
                    batch = buffer.sample(2)
                except (ValueError, RuntimeError) as error:  # the writer may outrun it
                    assert re.search("can be drawn|overwrote", str(error))  # noqa: PT017
                    continue
                assert len(batch.ids) > 0
                assert (batch.copies == batch.x[:, None]).all()
                assert all(seen.setdefault(i, x) == x for i, x in zip(batch.ids.tolist(), batch.x, strict=True))
        finally:
            actor.kill()
            actor.join()
