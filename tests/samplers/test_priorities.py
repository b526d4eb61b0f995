import math

import numpy as np
import pytest
import torch

import jitreplay as jr
from tests.helpers import SAMPLERS, all_masses, counting, plain, refused


@pytest.mark.parametrize("wrap", [list, np.array, lambda values: torch.tensor(values, dtype=torch.float64)])
@pytest.mark.parametrize(
    ("errors", "match"),
    [([5, math.nan], "nan"), ([5, math.inf], "inf"), ([1e308, 1e308], r"1e\+308"), ([5, 5, 5], r"\(3,\)")],
)
def test_a_bad_update_is_refused_whole(errors, match, wrap):
    buffer = counting(2, sampler=plain())
    with refused(buffer, ValueError, match):
        buffer.update_priorities(buffer.ids(), wrap(errors))


@pytest.mark.parametrize("sampler", SAMPLERS, ids=str)
def test_every_sampler_checks_tensors_read_in_place(sampler):
    buffer = counting(2, sampler=sampler, output="torch")
    ids = buffer.sample(2).ids
    with refused(buffer, ValueError, "-inf"):
        buffer.update_priorities(ids, torch.tensor([5, -math.inf]))
    with refused(buffer, ValueError, r"shape \(1, 2\)"):
        buffer.update_priorities(ids, torch.ones(1, 2))
    for unknown in (2, -2, 2**50, -(2**63)):
        with refused(buffer, ValueError, f"never issued the id {unknown}"):
            buffer.update_priorities(torch.tensor([0, unknown]), torch.ones(2))
    with refused(buffer, TypeError, "integers"):
        buffer.update_priorities(torch.ones(2), ids)
    with refused(buffer, ValueError, "errors"):
        buffer.update_priorities(ids, torch.ones(2).to_sparse())


def test_a_priority_is_the_size_of_the_error():
    buffer = counting(1, sampler=plain())
    buffer.update_priorities(buffer.ids(), [-0.001])
    assert all_masses(buffer) == [0.001]


@pytest.mark.parametrize(
    "errors",
    [
        torch.tensor([1.0, -2, 3], requires_grad=True) * 1,
        torch.tensor([[1.0], [2], [3]]),
        torch.tensor([1.0, 0, 2, 0, 3])[::2],
        torch.tensor([0.0, 1, 2, 3])[1:],
        torch.tensor([1, 2, 3], dtype=torch.bfloat16),
        np.array([3, 2, 1], np.float32)[::-1],
        np.array([1, 2, 3], ">f4"),
        np.array([1, -2, 3], np.int8),
    ],
)
def test_errors_come_in_any_form(errors):
    buffer = counting(3, sampler=plain(), output="torch")
    buffer.update_priorities(buffer.get(buffer.ids()).ids, errors)
    assert all_masses(buffer) == [1, 2, 3]


def test_the_last_of_equal_ids_wins_and_minus_one_is_skipped():
    buffer = counting(4, sampler=plain())
    third = buffer.ids()[2]
    buffer.update_priorities([third, third, -1], [5, 3, 7])
    assert all_masses(buffer) == [1, 1, 3, 1]
    assert (buffer.stats()["total_mass"], buffer.stats()["stale_updates"]) == (6, 0)


@pytest.mark.parametrize("adds", [1, 2, 3])
def test_an_update_to_an_overwritten_step_is_skipped_and_counted(adds):
    buffer = counting(2, sampler=plain())
    first = buffer.ids()[0]
    buffer.extend(x=np.arange(adds))
    buffer.update_priorities([first], [9])
    assert all_masses(buffer) == [1, 1]
    assert (buffer.masses([first]), buffer.stats()["stale_updates"]) == (0, 1)


def test_a_new_step_gets_the_largest_mass_now_held():
    buffer = counting(2, 8, sampler=plain(alpha=0.5))
    buffer.update_priorities(buffer.ids(), [100, 0.25])
    buffer.update_priorities(buffer.ids()[:1], [0.04])
    buffer.add(x=2)
    assert all_masses(buffer) == [0.2, 0.5, 0.5]


def test_looking_at_masses_does_not_change_what_a_new_step_gets():
    buffer = counting(1, 8, priority=9, sampler=plain())
    assert all_masses(buffer) == [9]
    buffer.add(x=1)
    buffer.sample(1)
    buffer.add(x=2)
    assert all_masses(buffer) == [9, 1, 9]


@pytest.mark.parametrize(("normalize", "weights"), [("batch", {1: 1, 2: 0.5}), ("buffer", {1: 0.5, 2: 0.25})])
def test_weights_are_normalised_as_asked(normalize, weights):
    buffer = counting(3, 8, priority=[1, 2, 4], sampler=plain(beta=1, normalize=normalize))
    batch = next(batch for batch in (buffer.sample(2) for _ in range(100)) if set(batch.x) == {1, 2})
    assert dict(zip(batch.x, batch.weights)) == weights


def test_each_of_k_batches_has_its_own_strata_and_weights():
    batch = counting(4, priority=[1, 1, 2, 4], sampler=plain()).sample((50, 2), beta=1)
    assert ((batch.x == 3).sum(axis=1) == 1).all()
    assert set(batch.weights[batch.x == 3]) == {0.25, 0.5}
    assert (batch.weights.max(axis=1) == 1).all()


def test_lap_has_a_floor_and_no_weights():
    buffer = counting(3, priority=[0, 0.5, 32], sampler=jr.Prioritized(alpha=0.4, beta=0, eps=0, floor=1))
    assert all_masses(buffer) == pytest.approx([1, 1, 4], rel=1e-14)
    assert set(buffer.sample(64).weights) == {1}


@pytest.mark.parametrize("alpha", [0, 0.5, 0.6, 1, 2])
def test_zero_stays_zero_at_any_alpha(alpha):
    buffer = counting(2, priority=[0, 1], sampler=plain(alpha=alpha))
    assert all_masses(buffer) == [0, 1]
    buffer.update_priorities(buffer.ids(), [0, 0])
    with refused(buffer, ValueError, "any mass"):
        buffer.sample(1)


@pytest.mark.parametrize("alpha", [0.01, 0.6, 0.95])
def test_masses_and_weights_match_the_formula_over_the_whole_range(alpha):
    priorities = np.append(10 ** np.random.default_rng(0).uniform(-320, 300, 2000), [5e-324, 1, 2])
    buffer = counting(len(priorities), priority=priorities, sampler=plain(alpha=alpha, normalize="buffer"))
    on_add = all_masses(buffer)
    buffer.update_priorities(buffer.ids(), priorities)
    assert all_masses(buffer) == on_add
    np.testing.assert_allclose(on_add, priorities**alpha, rtol=1e-12)
    batch = buffer.sample(500, beta=0.01)
    np.testing.assert_allclose(batch.weights, (5e-324**0.01 / priorities[batch.x] ** 0.01) ** alpha, rtol=1e-6)


@pytest.mark.parametrize("alpha", [0.999, 1, 2, 50])
def test_a_full_buffer_of_the_largest_priority_does_not_overflow(alpha):
    sampler = plain(alpha=alpha)
    largest = sampler.largest_priority(1000)
    buffer = counting(1000, priority=largest, sampler=sampler)
    assert 1e308 < buffer.stats()["total_mass"] < math.inf
    assert set(buffer.sample(10).weights) == {1}
    with refused(buffer, ValueError, "overflow"):
        buffer.add(x=0, priority=largest * 1.001)


@pytest.mark.parametrize("priority", [-1, math.nan, math.inf, [1, 2], "high"])
def test_a_bad_priority_refuses_the_add(priority):
    buffer = counting(2, sampler=plain())
    with refused(buffer, (ValueError, TypeError), "priority"):
        buffer.add(x=9, priority=priority)


def test_uniform_ignores_priorities():
    buffer = counting(2, priority=[0, 5])
    buffer.update_priorities(buffer.ids(), [0, 9])
    assert all_masses(buffer) == [1, 1]
    assert buffer.sample(3, beta=0.4).weights.tolist() == [1, 1, 1]


@pytest.mark.parametrize("sampler", SAMPLERS, ids=str)
def test_ids_from_before_a_clear_are_stale(sampler):
    buffer = counting(3, priority=50, sampler=sampler)
    old = buffer.sample(3).ids
    buffer.clear()
    with refused(buffer, ValueError, "empty"):
        buffer.sample(1)
    buffer.add(x=7)
    buffer.update_priorities(old, [9, 9, 9])
    assert buffer.ids()[0] not in old
    assert (all_masses(buffer), buffer.stats()["stale_updates"], buffer.sample(1).x.tolist()) == ([1], 3, [7])
