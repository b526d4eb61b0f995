import collections
import copy
import io
import itertools
import json
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import jitreplay as jr


def take(scenarios, count):
    return list(itertools.islice(scenarios, count))


def test_each_pass_gives_every_scenario_once_as_a_python_int():
    scenarios = jr.Scenarios(3041, seed=0)
    passes = [take(scenarios, 3041) for _ in range(3)]
    assert all(sorted(order) == list(range(3041)) for order in passes)
    assert len(set(map(tuple, passes))) == 3
    assert {type(scenario) for scenario in passes[0]} == {int}


@pytest.mark.parametrize("count", [2, 3, 4])
def test_even_a_few_scenarios_never_come_in_the_last_passes_order(count):
    scenarios = jr.Scenarios(count, seed=0)
    assert all(a != b for a, b in itertools.pairwise(take(scenarios, count) for _ in range(200)))


def test_every_order_is_as_likely():
    orders = collections.Counter(tuple(take(jr.Scenarios(3, seed=seed), 3)) for seed in range(3000))
    assert list(orders.values()) == pytest.approx([500] * 6, abs=80)


def test_one_scenario_repeats():
    assert take(jr.Scenarios(3, shard=(2, 3)), 3) == [2, 2, 2]


@pytest.mark.parametrize("seeds", [(0, 0, 0), (1, 2, 3), (None, None, None)])
def test_shards_are_disjoint_and_complete_whatever_their_seeds(seeds):
    shards = [jr.Scenarios(8, shard=(i, 3), seed=seed) for i, seed in enumerate(seeds)]
    for _ in range(2):
        passes = [sorted(take(shard, size)) for shard, size in zip(shards, (3, 3, 2))]
        assert passes == [[0, 3, 6], [1, 4, 7], [2, 5]]
    assert sum(shard.counts() for shard in shards).tolist() == [2] * 8


def test_the_order_of_a_seed_is_fixed_for_good():
    assert take(jr.Scenarios(10, seed=0), 20) == [3, 2, 6, 7, 5, 4, 0, 9, 8, 1, 2, 7, 0, 4, 1, 9, 6, 3, 8, 5]


def test_other_seeds_and_no_seed_give_other_orders():
    assert len({tuple(take(jr.Scenarios(100, seed=seed), 20)) for seed in (0, 1, None, None)}) == 4


def test_coverage_tells_what_was_given():
    scenarios = jr.Scenarios(8, shard=(1, 2), seed=0)
    assert (scenarios.seen().tolist(), scenarios.unseen().tolist()) == ([], [1, 3, 5, 7])
    given = take(scenarios, 3)
    assert scenarios.coverage() == {"scenarios": 4, "seen": 3, "unseen": 1, "fraction": 0.75, "passes": 0, "given": 3}
    assert repr(scenarios) == "<Scenarios, shard (1, 2) of 8: 3 of 4 seen, 3 into pass 1>"
    assert scenarios.seen().tolist() == sorted(given)
    unseen = scenarios.unseen().tolist()
    given += take(scenarios, 7)
    assert unseen == [given[3]]
    assert scenarios.coverage() == {"scenarios": 4, "seen": 4, "unseen": 0, "fraction": 1, "passes": 2, "given": 10}
    assert scenarios.counts().tolist() == np.bincount(given, minlength=8).tolist()
    assert (scenarios.seen().tolist(), scenarios.unseen().tolist()) == ([1, 3, 5, 7], [])


@pytest.mark.parametrize("given", [0, 3, 5, 12])
@pytest.mark.parametrize("seed", [None, 2**100])
def test_a_saved_iterator_continues(given, seed):
    scenarios, loaded, file = jr.Scenarios(10, shard=(1, 2), seed=seed), jr.Scenarios(10, shard=(1, 2)), io.BytesIO()
    take(scenarios, given)
    next(loaded)
    torch.save(json.loads(json.dumps(scenarios.state_dict())), file)
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert loaded.counts().tolist() == scenarios.counts().tolist()
    copies = [loaded, pickle.loads(pickle.dumps(scenarios)), copy.deepcopy(scenarios)]
    assert [take(each, 20) for each in copies] == [take(scenarios, 20)] * 3


@pytest.mark.parametrize(
    ("change", "error", "match"),
    [
        ({"count": 11}, ValueError, r"of 11 scenarios, but this is shard \(0, 2\) of 10"),
        ({"shard": [1, 2]}, ValueError, r"the state is of shard \(1, 2\)"),
        ({"given": -1}, ValueError, "the state's given"),
        ({"seed": None}, TypeError, "the state's seed"),
        ({"other": 1}, ValueError, "must come from Scenarios.state_dict"),
    ],
)
def test_a_bad_state_is_refused_whole(change, error, match):
    scenarios = jr.Scenarios(10, shard=(0, 2), seed=0)
    before = scenarios.state_dict()
    with pytest.raises(error, match=match):
        scenarios.load_state_dict(before | {"seed": 1, "given": 1} | change)
    assert scenarios.state_dict() == before


@pytest.mark.parametrize(
    ("arguments", "error", "match"),
    [
        ({"count": 0}, ValueError, "count"),
        ({"count": ["a", "b"]}, TypeError, "count"),
        ({"shard": 1}, TypeError, "must be a pair"),
        ({"shard": (2, 2)}, ValueError, "from 0 to 1, not 2"),
        ({"shard": (0, 0)}, ValueError, "n in shard"),
        ({"shard": (0, 5)}, ValueError, "4 scenarios can't fill 5 shards"),
        ({"seed": -1}, ValueError, "seed"),
    ],
)
def test_bad_arguments_are_refused(arguments, error, match):
    with pytest.raises(error, match=match):
        jr.Scenarios(**{"count": 4} | arguments)


def test_threads_share_the_passes():
    scenarios = jr.Scenarios(100, seed=0)
    with ThreadPoolExecutor(4) as pool:
        given = list(pool.map(take, [scenarios] * 4, [5000] * 4))
    assert np.bincount(np.ravel(given)).tolist() == [200] * 100
