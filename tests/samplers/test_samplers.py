import itertools
import random

import numpy as np
import pytest
import torch
from scipy.stats import chisquare

import jitreplay as jr
from tests.helpers import SAMPLERS, all_masses, counting, plain, refused

PRIORITIES = np.random.default_rng(0).permutation(37) + 1.0
RANKS = 38 - PRIORITIES


def assert_frequencies(drawn, masses):
    counts = np.bincount(np.ravel(drawn), minlength=len(masses))
    assert chisquare(counts, np.divide(masses, np.sum(masses)) * counts.sum()).pvalue > 0.001


@pytest.mark.parametrize("envs", [[37], [20, 0, 1, 16]], ids=["one env", "uneven envs"])
@pytest.mark.parametrize(
    ("sampler", "masses"),
    [
        (jr.Uniform(), np.ones(37)),
        (jr.Uniform(replace=False), np.ones(37)),
        (jr.Epochs(drop_last=True), np.ones(37)),
        (jr.Prioritized(alpha=0.6, eps=2), (PRIORITIES + 2) ** 0.6),
        (plain(stratified=False), PRIORITIES),
        (plain(alpha=0.4, floor=10, beta=0), np.maximum(PRIORITIES, 10) ** 0.4),
        (jr.Ranked(alpha=0.7), RANKS**-0.7),
    ],
)
def test_frequencies_follow_the_masses_in_every_row_of_a_batch(sampler, masses, envs):
    buffer = jr.ReplayBuffer(max(envs) * len(envs), num_envs=len(envs), sampler=sampler, output="numpy", seed=1)
    buffer.extend(x=[0] * 50, envs=0)  # so that this ring wraps
    for env, x in enumerate(np.split(np.arange(37), np.cumsum(envs)[:-1])):
        buffer.extend(x=x, envs=env, priority=PRIORITIES[x])
    drawn = buffer.sample((6000, 5)).x
    for rows in (drawn, drawn[:, 0], drawn[:, -1]):
        assert_frequencies(rows, masses)


@pytest.mark.parametrize("sampler", [jr.Uniform(replace=False), plain(replace=False)], ids=str)
def test_pairs_without_replacement_follow_successive_draws(sampler):
    buffer = counting(4, priority=[1, 2, 3, 10], sampler=sampler)
    p = np.divide(all_masses(buffer), sum(all_masses(buffer)))
    pairs = list(itertools.permutations(range(4), 2))
    drawn = [pairs.index(pair) for pair in map(tuple, buffer.sample((8000, 2)).x.tolist())]
    assert_frequencies(drawn, [p[a] * p[b] * (1 / (1 - p[a]) + 1 / (1 - p[b])) for a, b in pairs])


def test_without_replacement_skips_steps_with_no_mass():
    buffer, twin = (counting(3, priority=[1, 0, 1], sampler=plain(replace=False)) for _ in range(2))
    with refused(buffer, ValueError, "3 distinct steps .* only 2"):
        buffer.sample(3)
    drawn = buffer.sample((20, 2)).x
    assert drawn.tolist() == twin.sample((20, 2)).x.tolist()
    assert np.sort(drawn).tolist() == [[0, 2]] * 20


@pytest.mark.parametrize("sampler", [jr.Uniform(replace=False), plain(replace=False)], ids=str)
def test_without_replacement_can_take_everything(sampler):
    buffer = counting(300, priority=10.0 ** np.arange(-150, 150), sampler=sampler)
    before = buffer.stats().get("total_mass")
    assert sorted(buffer.sample(300).x) == list(range(300))
    assert buffer.stats().get("total_mass") == before


def test_a_stratified_batch_comes_in_random_order():
    x = counting(1000, sampler=plain()).sample(256).x
    assert (np.abs(np.sort(x) - np.arange(256) * 1000 / 256) < 5).all()
    for half in (x[:128], x[128:]):
        assert 44 < (half < 500).sum() < 84


def test_epochs_give_each_step_once_per_pass_in_a_new_order():
    buffer = counting(5, sampler=jr.Epochs())
    passes = [[buffer.sample(2) for _ in range(3)] for _ in range(4)]
    orders = {tuple(np.concatenate([batch.x for batch in batches])) for batches in passes}
    assert [[batch.batch_size for batch in batches] for batches in passes] == [[2, 2, 1]] * 4
    assert len(orders) > 1
    assert all(sorted(order) == [0, 1, 2, 3, 4] for order in orders)
    assert buffer.stats()["passes"] == 4


def test_steps_added_during_a_pass_join_the_next():
    buffer = counting(6, sampler=jr.Epochs())
    first = set(buffer.sample(2).x)
    buffer.extend(x=[6, 7])
    assert set(buffer.sample(99).x) == {2, 3, 4, 5} - first
    assert sorted(buffer.sample(99).x) == [2, 3, 4, 5, 6, 7]


def test_k_batches_of_epochs_need_drop_last():
    with pytest.raises(ValueError, match="drop_last=True"):
        counting(5, sampler=jr.Epochs()).sample((2, 2))
    buffer = counting(5, sampler=jr.Epochs(drop_last=True))
    assert len(set(buffer.sample((2, 2)).x.flat)) == 4
    with refused(buffer, ValueError, "only 5"):
        buffer.sample(6)


def test_ranks_put_new_steps_first_and_then_the_largest_errors():
    buffer = counting(3, 8, sampler=jr.Ranked(alpha=1, beta=1))
    buffer.update_priorities(buffer.ids(), [5, -9, 1])
    buffer.add(x=3)
    assert all_masses(buffer) == [1 / 3, 1 / 2, 1 / 4, 1]
    batch = buffer.sample(100)
    assert dict(zip(batch.x, batch.weights)) == {0: 0.75, 1: 0.5, 2: 1, 3: 0.25}


def test_between_sorts_a_changed_step_takes_its_place_in_the_last_sort():
    buffer = counting(4, priority=[40, 30, 20, 10], sampler=jr.Ranked(alpha=1, refresh_every=2))
    buffer.sample(1)
    buffer.update_priorities(buffer.ids()[3:], [35])
    assert all_masses(buffer) in ([1, 1 / 2, 1 / 3, 1 / 2], [1, 1 / 2, 1 / 3, 1 / 3])
    buffer.update_priorities(buffer.ids()[:1], [0])
    buffer.sample(1)
    assert all_masses(buffer) == [1 / 4, 1 / 2, 1 / 3, 1]


@pytest.mark.parametrize("sampler", SAMPLERS, ids=str)
def test_equal_seeds_give_equal_draws_and_touch_no_global_state(sampler):
    def global_state():
        return random.getstate(), np.random.get_state()[1].tobytes(), torch.get_rng_state().tolist()  # noqa: NPY002

    before = global_state()
    a, b, other = (counting(2000, sampler=sampler, seed=seed, output="torch") for seed in (7, 7, 8))
    for i in range(10):
        batches = [buffer.sample(16) for buffer in (a, other, b)]
        assert batches[0].ids.tolist() == batches[2].ids.tolist() != batches[1].ids.tolist()
        for buffer, batch in zip((a, other, b), batches):
            buffer.update_priorities(batch.ids, batch.x / 7)
            buffer.add(x=i)
        all_masses(a), a.stats(), repr(a)  # looking changes nothing
    assert global_state() == before


def test_no_seed_gives_new_draws():
    assert len({tuple(counting(1000, seed=None).sample(8).x) for _ in range(3)}) == 3


@pytest.mark.parametrize("sampler", SAMPLERS, ids=str)
def test_an_empty_buffer_raises(sampler):
    with pytest.raises(ValueError, match="empty"):
        jr.ReplayBuffer(4, sampler=sampler).sample(1)


@pytest.mark.parametrize("n", [0, -1, 2.5, True, "4", None, (), (1, 2, 3), (2, 0), 2**40, (2**20, 2**20)], ids=str)
def test_a_bad_batch_size_is_refused(n):
    buffer = counting(4)
    buffer.sample(1)
    with refused(buffer, (ValueError, TypeError), "batch"):
        buffer.sample(n)


@pytest.mark.parametrize("beta", [-0.1, float("nan"), float("inf"), "0.4", True, 32])
def test_a_bad_beta_is_refused(beta):
    with pytest.raises((ValueError, TypeError), match="beta"):
        counting(4).sample(1, beta=beta)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (jr.Prioritized, {"alpha": -1}),
        (jr.Prioritized, {"eps": float("nan")}),
        (jr.Prioritized, {"normalize": "max"}),
        (jr.Prioritized, {"stratified": True, "replace": False}),
        (jr.Uniform, {"replace": "no"}),
        (jr.Ranked, {"refresh_every": 0}),
        (jr.Epochs, {"drop_last": None}),
    ],
)
def test_bad_options_are_refused_by_name(kind, options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        kind(**options)


@pytest.mark.parametrize("change", ["ties", "new steps", "larger errors"])
def test_a_crowd_of_changed_steps_gets_about_its_exact_share_between_sorts(change):
    shares = []
    for refresh_every in (1, None):
        priorities = 1.0 if change == "ties" else np.random.default_rng(0).random(20_000)
        buffer = counting(20_000, 30_000, priority=priorities, sampler=jr.Ranked(refresh_every=refresh_every))
        buffer.sample(1)
        for part in np.split(buffer.ids()[:2000], 20):
            if change == "new steps":
                buffer.extend(x=[-1] * 100)
            else:
                buffer.update_priorities(part, np.full(100, 1 if change == "ties" else 2))
            buffer.sample(1)
        x = buffer.sample(20_000).x
        shares.append((x < (0 if change == "new steps" else 2000)).mean())
    assert shares[1] == pytest.approx(shares[0], abs=0.15)


@pytest.mark.parametrize("lengths", [[37], [9, 9], [20, 0, 1, 16]], ids=["one env", "even envs", "uneven envs"])
def test_uniform_draws_follow_splitmix64_across_batches_of_any_size(lengths):
    buffer = jr.ReplayBuffer(37 * len(lengths), num_envs=len(lengths), output="numpy", seed=0)
    for env, length in enumerate(lengths):
        buffer.extend(x=np.zeros((length, 1)), envs=[env])
    held = np.sort(buffer.ids()) if len(set(lengths)) == 1 else buffer.ids()
    state, expected = int(buffer._reader.arrays.kept["reader.rng"][0]), []
    for _ in range(1 + 7 + 100):
        bits = state = (state + 0x9E3779B97F4A7C15) % 2**64
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
            bits = (bits ^ bits >> shift) * factor % 2**64
        expected.append(held[(bits >> 11) * len(held) >> 53])
    assert [step for n in (1, 7, 100) for step in buffer.sample(n).ids] == expected
