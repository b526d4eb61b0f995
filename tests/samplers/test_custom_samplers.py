import copy
from dataclasses import dataclass, make_dataclass

import numpy as np
import pytest

import jitreplay as jr
from tests.costs import functions_entered, peak_bytes


@dataclass(frozen=True)
class InOrder(jr.CustomSampler):
    """Shows the candidates as they are listed."""

    def masses(self, steps, ids):
        return steps.positions(ids) + 1

    def draw(self, steps, n, rng):
        return steps.at(np.arange(n) % len(steps))


@dataclass(frozen=True)
class ByPriority(jr.CustomSampler):
    prioritized = True
    beta: float = 1.0

    def masses(self, steps, ids):
        return np.nan_to_num(steps.priorities(ids), nan=0.5)


def make(sampler, capacity=4, **options):
    return jr.ReplayBuffer(capacity, sampler=sampler, output="numpy", seed=0, **options)


def test_candidates_take_the_envs_in_turn_from_the_newest_step():
    buffer = make(InOrder(), 9, num_envs=3)
    buffer.extend(x=[0], envs=0)
    buffer.extend(x=[20, 21, 22, 23], envs=2)
    assert buffer.sample(5).x.tolist() == [23, 0, 22, 21, 23]
    assert buffer.masses(buffer.ids()).tolist() == [2, 4, 3, 1]


@pytest.mark.parametrize("seed", range(20))
def test_positions_and_ids_agree_for_uneven_envs_under_a_sequence(seed):
    rng, views = np.random.default_rng(seed), [jr.Sequence(2, edges="skip")] * (seed % 2)
    buffer, twin = (make(sampler, 24, num_envs=4, views=views) for sampler in (InOrder(), jr.Uniform()))
    for t in range(12):
        step = {"t": [t] * 4, "terminated": rng.random(4) < 0.2, "truncated": [False] * 4}
        where = rng.random(4) < [0.3, 0.9, 0.1, 0.6]
        for each in (buffer, twin):
            each.add(step, where=where)
    servable = twin.ids()[twin.masses(twin.ids()) > 0]
    listed = buffer.sample(len(servable)).ids
    ages = [np.sum((twin.ids() % 4 == i % 4) & (twin.ids() > i)) for i in listed]
    assert (sorted(listed), ages) == (sorted(servable), sorted(ages))
    assert buffer.masses(listed).tolist() == list(range(1, len(listed) + 1))


@dataclass(frozen=True)
class Anywhere(InOrder):
    """Checks a few look-ups against the list of all candidates."""

    def draw(self, steps, n, rng):
        listed, positions = steps.at(np.arange(len(steps))), rng.integers(len(steps), size=n)
        positions[:2] = 0, len(steps) - 1
        assert steps.at(positions).tolist() == listed[positions].tolist()
        assert steps.positions(listed[positions].reshape(2, -1)).tolist() == positions.reshape(2, -1).tolist()
        assert type(steps.at(0)) is type(steps.positions(listed[0])) is np.int64
        return listed[positions]


@pytest.mark.parametrize("envs", [1, 5])
@pytest.mark.parametrize("seed", range(3))
def test_a_few_look_ups_agree_with_the_list_through_laps_clears_and_new_views(envs, seed):
    rng, choices = np.random.default_rng(seed), [jr.Sequence(4, edges="skip"), jr.Sequence(3, edges="pad", stride=2)]
    buffer = make(Anywhere(), 1000 * envs, num_envs=envs, views=choices[0])
    for turn in range(15):
        if turn == 6:
            buffer.clear()
        if turn % 5 == 4:
            buffer.views = choices[turn % 2]
        for env in range(envs):
            count = rng.choice([3, 40, 1500] if env else [400, 2500])
            buffer.extend(x=[0] * count, terminated=rng.random(count) < 0.2, truncated=[False] * count, envs=env)
        buffer.sample(10)
        assert buffer.masses(buffer.ids()).max() == buffer.stats()["servable"]


def test_a_sample_under_a_sequence_does_not_look_at_every_step():
    def cost(capacity):
        buffer, ends = make(InOrder(), capacity, views=jr.Sequence(8, edges="skip")), np.arange(capacity) % 50 == 0
        buffer.extend(x=ends, terminated=ends, truncated=ends)

        def step():
            buffer.add(x=False, terminated=False, truncated=False)
            buffer.sample(32)

        step()
        return peak_bytes(step), functions_entered(step)

    (few_bytes, few_calls), (many_bytes, many_calls) = cost(2**12), cost(2**19)
    assert many_bytes < 2 * few_bytes
    assert many_calls < 2 * few_calls


def test_priorities_follow_adds_updates_and_evictions():
    buffer = make(ByPriority())
    buffer.extend(x=[0, 1, 2], priority=[9, 9, 3])
    buffer.update_priorities(buffer.ids()[[1, 1]], [7, -2])
    buffer.extend(x=[3, 4])
    assert buffer.masses(buffer.ids()).tolist() == [2, 3, 0.5, 0.5]
    batch = buffer.sample((2, 3000))
    assert np.bincount(batch.x.ravel()) / 6000 == pytest.approx([0, 2 / 6, 3 / 6, 1 / 12, 1 / 12], abs=0.02)
    assert batch.weights == pytest.approx(0.5 / buffer.masses(batch.ids))
    assert buffer.sample(8, beta=0).weights.tolist() == [1] * 8


def test_it_continues_after_a_save_and_hands_its_priorities_on(tmp_path):
    buffer = make(ByPriority())
    buffer.extend(x=[0, 1, 2], priority=[1, 2, 3])
    first = buffer.sample(20).x.tolist()
    buffer.save(tmp_path)
    with pytest.raises(ValueError, match=r"pass sampler=ByPriority"):
        jr.load(tmp_path)
    twins = jr.load(tmp_path, sampler=ByPriority()), copy.deepcopy(buffer)
    assert twins[0].sample(20).x.tolist() == twins[1].sample(20).x.tolist() == buffer.sample(20).x.tolist() != first
    for options in ({"capacity": 2, "sampler": ByPriority()}, {"sampler": jr.Prioritized(alpha=1, eps=0)}):
        assert jr.load(tmp_path, **options).masses(buffer.ids()[1:]).tolist() == [2, 3]


def test_a_cleared_buffer_has_no_candidates():
    buffer = make(InOrder())
    buffer.add(x=1)
    buffer.sample(1)
    buffer.clear()
    with pytest.raises(ValueError, match="empty"):
        buffer.sample(1)


@pytest.mark.parametrize(
    ("method", "result", "message"),
    [
        ("draw", lambda steps: [2**60, 1], "never issued"),
        ("draw", lambda steps: [0, 1], "id 0 isn't among"),
        ("draw", lambda steps: [-1, 1], "id -1 isn't among"),
        ("draw", lambda steps: [1], r"Faulty.draw\(\) has shape \(1,\)"),
        ("draw", lambda steps: [1.0, 2.0], "must be integers"),
        ("draw", lambda steps: steps.at([0, 4]), "no position 4"),
        ("draw", lambda steps: steps.priorities([1]), "prioritized = True"),
        ("masses", lambda steps: [1, 1, np.nan, 1], "finite"),
        ("masses", lambda steps: [1, 1, -1, 1], "negative"),
        ("masses", lambda steps: 1, r"has shape \(\)"),
        ("masses", lambda steps: [0] * 4, "any mass"),
    ],
)
def test_a_wrong_result_is_refused_and_changes_nothing(method, result, message):
    class Faulty(jr.CustomSampler):
        def masses(self, steps, ids):
            return np.ones(len(ids))

    buffer, twin = make(Faulty()), make(Faulty())
    for each in (buffer, twin):
        each.extend(x=np.arange(5))
    setattr(buffer.sampler, method, lambda steps, *_: result(steps))
    with pytest.raises((TypeError, ValueError), match=message):
        buffer.sample(2)
    delattr(buffer.sampler, method)
    assert buffer.sample(9).x.tolist() == twin.sample(9).x.tolist()


def test_a_drawn_step_needs_mass():
    class Massless(InOrder):
        def masses(self, steps, ids):
            return steps.positions(ids)

    buffer = make(Massless())
    buffer.extend(x=[0, 1])
    with pytest.raises(ValueError, match=r"id 1, to which masses\(\) gives 0"):
        buffer.sample(2)


def test_ages_count_within_an_env():
    class Young(jr.CustomSampler):
        def masses(self, steps, ids):
            return 0.5 ** steps.ages(ids)

    buffer = make(Young(), 6, num_envs=2)
    buffer.extend(x=[0, 1], envs=0)
    buffer.extend(x=[0, 1, 2, 3], envs=1)
    assert buffer.masses(buffer.ids()).tolist() == [0.5, 1, 0.25, 0.5, 1]


def test_a_reader_keeps_priorities_where_its_buffer_keeps_none():
    buffer = make(jr.Uniform())
    buffer.extend(x=[0, 1, 2], priority=[4, 5, 6])
    reader = buffer.reader(sampler=ByPriority())
    reader.update_priorities([1], [-9.0])
    assert reader.masses([0, 1, 2]).tolist() == [0.5, 9, 0.5]


@pytest.mark.parametrize("before", [False, True])
def test_a_class_may_gain_or_lose_priorities_between_a_save_and_a_load(tmp_path, before):
    def edition(prioritized):
        masses = ByPriority.masses if prioritized else InOrder.masses
        return type("Mine", (jr.CustomSampler,), {"prioritized": prioritized, "masses": masses})()

    buffer = make(edition(before))
    buffer.extend(x=[0, 1], priority=[4, 5])
    buffer.save(tmp_path)
    assert jr.load(tmp_path, sampler=edition(not before)).masses([0, 1]).tolist() == ([2, 1] if before else [0.5, 0.5])
    assert jr.load(tmp_path, sampler=edition(before)).masses([0, 1]).tolist() == ([4, 5] if before else [2, 1])


@pytest.mark.parametrize("name", ["start", "distinct", "exclusive", "step_bytes"])
def test_a_field_cannot_take_a_name_of_the_base(name):
    kind = make_dataclass("Mine", [(name, int, 0)], bases=(InOrder,), frozen=True)
    with pytest.raises(TypeError, match=f"Mine.{name} needs another name"):
        make(kind(1))
