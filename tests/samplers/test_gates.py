"""Excluded and expired steps, under every sampler."""

import pickle
from collections import Counter
from dataclasses import dataclass

import numpy as np
import pytest

import jitreplay as jr
from tests.helpers import assert_frequencies, counting


@dataclass(frozen=True)
class Flat(jr.CustomSampler):
    def masses(self, steps, ids):
        return np.ones(len(ids))


WITH_REPLACEMENT = [jr.Uniform(), jr.Uniform(over="episodes"), jr.Prioritized(), jr.Ranked(), Flat()]
SAMPLERS = [*WITH_REPLACEMENT, jr.Uniform(replace=False), jr.Prioritized(replace=False), jr.Epochs(), jr.Fifo()]


def filled(count=10, capacity=10, **options):
    buffer = jr.ReplayBuffer(capacity, output="numpy", seed=0, ends=jr.Ends(None, None), **options)
    buffer.extend(x=np.arange(count))
    return buffer


def counts(buffer):
    stats = buffer.stats()
    return stats["size"], stats["servable"], stats["excluded"], stats["expired"]


@pytest.mark.parametrize("sampler", SAMPLERS, ids=str)
def test_an_excluded_step_is_drawn_again_only_once_it_is_included(sampler):
    buffer = filled(12, sampler=sampler)
    buffer.exclude([-1, 0, *range(4, 12)])
    assert counts(buffer) == (10, 2, 8, 0)
    assert set(buffer.sample(2).x) <= {2, 3}
    buffer.exclude([2, 3])
    with pytest.raises(ValueError, match="no step can be drawn. Of the 10 steps held: 10 excluded"):
        buffer.sample(1)
    buffer.include(7)
    assert buffer.sample(1).x == 7


def test_an_excluded_step_keeps_its_priority_and_its_slot_does_not_stay_excluded():
    buffer = filled(3, 3, sampler=jr.Prioritized(alpha=1, eps=0))
    buffer.exclude([0, 1])
    buffer.update_priorities([0, 1, 2], [9, 5, 2])
    buffer.extend(x=[3, 4])
    assert buffer.masses([2, 3, 4]).tolist() == [2, 2, 2]
    buffer.exclude(3)
    buffer.update_priorities(3, 7)
    buffer.include(3)
    assert buffer.masses([2, 3, 4]).tolist() == [2, 7, 2]


def test_a_view_reads_an_excluded_step_around_another():
    buffer = filled(3, views=[jr.Sequence(3, edges="skip")])
    buffer.exclude([1, 2])
    assert buffer.sample(1).x.tolist() == [[0, 1, 2]]


@pytest.mark.parametrize("num_envs", [None, 3])
@pytest.mark.parametrize("share", [0.1, 0.9])
def test_the_steps_that_are_left_are_equally_likely(share, num_envs):
    buffer = jr.ReplayBuffer(300, num_envs=num_envs, output="numpy", seed=0)
    buffer.extend(x=np.zeros((420, num_envs) if num_envs else 420))
    ids = buffer.ids()
    is_out = np.random.default_rng(0).random(300) < share
    buffer.exclude(ids[is_out])
    assert_frequencies(buffer.sample(60_000).ids, dict.fromkeys(ids[~is_out].tolist(), 1))


@pytest.mark.parametrize("sampler", WITH_REPLACEMENT, ids=str)
def test_uses_hold_within_one_batch(sampler):
    buffer = filled(sampler=sampler, expire=jr.Expire(uses=3))
    twin = pickle.loads(pickle.dumps(buffer))
    with pytest.raises(ValueError, match="31 rows were asked for, but the steps' uses ran out after 30"):
        buffer.sample(31)
    drawn = [buffer.sample(size).x for size in (7, 7, (2, 8))]
    assert drawn[0].tolist() == twin.sample(7).x.tolist()
    assert Counter(np.concatenate(drawn, axis=None).tolist()) == dict.fromkeys(range(10), 3)
    buffer.include(buffer.ids())
    assert counts(buffer) == (10, 0, 0, 10)
    with pytest.raises(ValueError, match="10 used up"):
        buffer.sample(1)


def test_rows_under_a_limit_on_uses_are_drawn_one_after_another():
    """Of masses 1 and 3 with two uses each, the pair that a batch of 3 holds twice is the heavy one 27 times in 32."""
    twice, buffer = [], filled(0, 2, sampler=jr.Prioritized(1, eps=0, stratified=False), expire=jr.Expire(uses=2))
    for _ in range(3000):
        buffer.extend(x=[0, 1], priority=[1, 3])
        twice.append(buffer.sample(3).x.sum() - 1)
    assert_frequencies(twice, {0: 5, 1: 27})


def test_a_use_counts_for_the_drawn_id_alone():
    buffer = filled(3, views=[jr.Sequence(2, edges="skip")], expire=jr.Expire(uses=1))
    assert sorted(buffer.sample(2).x.tolist()) == [[0, 1], [1, 2]]
    assert counts(buffer) == (3, 0, 0, 2)


@pytest.mark.parametrize("sampler", SAMPLERS, ids=str)
def test_a_step_below_the_version_is_never_drawn_even_if_it_arrives_later(sampler):
    buffer = filled(8, sampler=sampler, expire=jr.Expire(field="x", lag=2))
    buffer.advance(9)
    buffer.add(x=6)
    assert counts(buffer) == (9, 1, 0, 8)
    assert buffer.sample(1).x == 7


def test_an_assign_can_expire_a_step_and_never_revives_one():
    buffer = filled(4, expire=jr.Expire(field="x"))
    reader = buffer.reader()
    for each in (buffer, reader):
        each.advance(1)
    buffer.assign([0, 1, 2], x=[9, 9, 0])
    for each in (buffer, reader):
        each.advance(5)
    for each in (buffer, reader, buffer.reader(), pickle.loads(pickle.dumps(buffer))):
        assert each.masses(range(4)).tolist() == [0, 1, 0, 0]


@pytest.mark.parametrize(
    ("dtype", "values", "version"),
    [
        ("int64", [2**62, 2**62 + 1], 2**62 + 1),
        ("uint64", [2**63 - 2, 2**63], 2**63 - 1),
        ("int8", [-3, -2], -2.5),
        ("float32", [0.6, 0.7], 0.7),
        ("float16", [-np.inf, -0.0], 0),
        ("bool", [False, True], 1),
    ],
)
def test_versions_are_compared_at_the_fields_precision(dtype, values, version):
    buffer = jr.ReplayBuffer(2, {"v": jr.Field((), dtype)}, expire=jr.Expire(field="v"))
    buffer.advance(version)
    buffer.extend(v=np.array(values, dtype))
    assert buffer.masses([0, 1]).tolist() == [0, 1]


def test_bad_input_changes_nothing():
    buffer = jr.ReplayBuffer(4, expire=jr.Expire(field="v"), output="numpy")
    for values, words in [
        ({"w": 1.0}, "needs a field 'v'"),
        ({"v": [1, 2]}, "one real number"),
        ({"v": np.nan}, "NaN"),
    ]:
        with pytest.raises(ValueError, match=words):
            buffer.add(values)
    buffer.extend(v=[1.0, 2.0, 3.0])
    buffer.advance(2)
    calls = {
        "versions only rise": lambda: buffer.advance(1),
        "finite": lambda: buffer.advance(np.nan),
        "never issued": lambda: buffer.exclude([1, 3]),
        "can't be NaN": lambda: buffer.add(v=np.nan),
        "'v' can't be NaN": lambda: buffer.assign([1, 2], v=[0, np.nan]),
        "needs a field to go by": lambda: buffer.reader(expire=None).advance(3),
        "needs a field 'w'": lambda: buffer.reader(expire=jr.Expire(field="w")),
        "needs uses= or field=": jr.Expire,
    }
    for words, call in calls.items():
        with pytest.raises(ValueError, match=words):
            call()
    assert (counts(buffer), buffer.stats()["version"]) == ((3, 2, 0, 1), 2)


def test_a_new_reader_starts_from_the_exclusions_and_the_version_but_not_the_uses():
    with filled(6, expire=jr.Expire(1, "x"), storage=jr.Shared()) as buffer:
        buffer.exclude(5)
        buffer.advance(2)
        buffer.sample(3)
        reader = buffer.reader()
        reader.exclude(4)
        assert counts(buffer) == (6, 0, 1, 5)
        assert counts(reader) == counts(pickle.loads(pickle.dumps(reader))) == (6, 2, 2, 2)


def test_a_mapped_folder_keeps_them(tmp_path):
    with filled(storage=jr.Mapped(tmp_path)) as buffer:
        buffer.exclude(range(9))
    with jr.ReplayBuffer(10, ends=jr.Ends(None, None), storage=jr.Mapped(tmp_path, "open")) as buffer:
        assert buffer.sample(5).x.tolist() == [9] * 5


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({}, (10, 5, 1, 4)),
        ({"capacity": 7}, (7, 5, 1, 1)),
        ({"expire": None, "sampler": jr.Ranked()}, (10, 5, 1, 4)),
        ({"expire": jr.Expire(uses=1)}, (10, 0, 1, 9)),
    ],
)
def test_a_load_revives_nothing(tmp_path, overrides, expected):
    buffer = filled(sampler=jr.Epochs(), expire=jr.Expire(2, "x"))
    buffer.exclude(9)
    buffer.advance(4)
    buffer.sample(5)
    buffer.save(tmp_path)
    assert counts(jr.load(tmp_path, **overrides)) == expected


def test_a_step_that_came_stale_just_before_a_save_stays_expired_under_another_limit(tmp_path):
    buffer = filled(1, expire=jr.Expire(field="x"))
    buffer.advance(5)
    buffer.add(x=4)
    buffer.save(tmp_path)
    assert counts(jr.load(tmp_path, expire=None)) == (2, 0, 0, 2)


def test_a_draw_ahead_that_found_too_few_does_not_end_the_loop():
    buffer = filled(2, expire=jr.Expire(uses=1))
    with buffer.batches(2, prefetch=2) as batches:
        for first in (0, 2, 4):
            assert sorted(next(batches).x) == [first, first + 1]
            buffer.extend(x=[first + 2, first + 3])


def test_a_mix_uses_nothing_up_unless_every_source_can_give():
    queue, other = filled(sampler=jr.Fifo()), filled()
    other.exclude(other.ids())
    mixed = jr.mix({"queue": (queue, 0.5), "other": (other, 0.5)})
    with pytest.raises(ValueError, match="source 'other'.*excluded"):
        mixed.sample(4)
    other.include(9)
    assert sorted(mixed.sample(4).x) == [0, 1, 9, 9]


def test_a_queue_that_a_mix_has_twice_must_fill_both_shares():
    queue = filled(sampler=jr.Fifo())
    mixed = jr.mix({"a": (queue, 0.5), "b": (queue, 0.5)})
    with pytest.raises(ValueError, match="source 'a'"):
        mixed.sample(12)
    assert sorted(mixed.sample(10).x) == [*range(10)]


def test_moments_leave_out_excluded_steps():
    buffer = filled(4, expire=jr.Expire(field="x"))
    buffer.advance(2)
    buffer.exclude(3)
    assert (buffer.moments("x").count, buffer.moments("x").max) == (3, 2)


@pytest.mark.parametrize(
    ("options", "size", "error"),
    [
        ({"sampler": jr.Epochs(), "expire": jr.Expire(uses=1)}, 8, ValueError),
        ({"sampler": jr.Uniform(replace=False), "expire": jr.Expire(uses=1)}, (2, 4), ValueError),
        ({"rate_limit": jr.RateLimit(1, 5, 0, timeout=0)}, 2, jr.RateLimitError),
    ],
    ids=["a short pass", "later batches", "a rate limit"],
)
def test_a_mix_asks_each_source_for_all_of_its_rows_before_it_spends_any(options, size, error):
    queue, short = filled(sampler=jr.Fifo()), filled(3, **options)
    with pytest.raises(error):
        jr.mix({"queue": (queue, 0.5), "short": (short, 0.5)}).sample(size)
    assert (counts(queue), counts(short)) == ((10, 10, 0, 0), (3, 3, 0, 0))


def test_a_mix_draws_what_its_source_would_alone():
    source, twin = (filled(5, sampler=jr.Epochs(), expire=jr.Expire(uses=9)) for _ in range(2))
    mix = jr.mix({"only": (source, 1)})
    drawn = [sorted(mix.sample(3).x.tolist()) for _ in range(2)]
    assert drawn == [sorted(twin.sample(3).x.tolist()), sorted([*twin.sample(3).x.tolist(), *twin.sample(1).x])]


@dataclass(frozen=True)
class Odd(jr.CustomSampler):
    def masses(self, steps, ids):
        return ids % 2


@pytest.mark.parametrize(("sampler", "too_many"), [(Odd(), 11), (jr.Epochs(drop_last=True), (11, 2))], ids=str)
def test_a_sample_that_runs_out_of_uses_changes_no_later_one(sampler, too_many):
    buffer, twin = (filled(sampler=sampler, expire=jr.Expire(uses=2)) for _ in range(2))
    assert buffer.sample(2).x.tolist() == twin.sample(2).x.tolist()
    with pytest.raises(ValueError, match="uses ran out"):
        buffer.sample(too_many)
    assert buffer.sample((4, 2)).x.tolist() == twin.sample((4, 2)).x.tolist()


def test_a_reopened_folder_gives_new_steps_no_excluded_steps_mass(tmp_path):
    options = {"sampler": jr.Prioritized(alpha=1, eps=0), "ends": jr.Ends(None, None)}
    with jr.ReplayBuffer(4, storage=jr.Mapped(tmp_path), **options) as buffer:
        buffer.extend(x=[0, 1], priority=[2, 100])
        buffer.exclude(1)
        buffer.sample(1)
    with jr.ReplayBuffer(4, storage=jr.Mapped(tmp_path, "open"), **options) as buffer:
        buffer.add(x=2)
        assert buffer.masses(buffer.ids()).tolist() == [2, 0, 2]


def test_stats_counts_the_memory_that_new_views_need_for_staleness():
    buffer = jr.ReplayBuffer(64, expire=jr.Expire(field="version", lag=1), ends=jr.Ends(None, None))
    buffer.extend(version=np.arange(64))
    buffer.views = [jr.Sequence(2, edges="skip")]
    assert buffer.stats()["nbytes"] == buffer.stats()["nbytes"] == buffer.nbytes


def test_a_load_that_allows_fewer_uses_leaves_no_gap_in_the_ranks(tmp_path):
    buffer = counting(3, priority=[1, 2, 3], sampler=jr.Ranked(alpha=1), expire=jr.Expire(uses=99))
    drawn = np.bincount(buffer.sample(11).ids)
    assert drawn.tolist() == [2, 3, 6]
    buffer.save(tmp_path / "saved")
    assert jr.load(tmp_path / "saved", expire=jr.Expire(uses=5)).masses([0, 1, 2]).tolist() == [0.5, 1, 0]
