import copy
import math
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare

import jitreplay as jr


def tree_of(leaves, capacity=None):
    tree = jr.SumTree(capacity or len(leaves), seed=0)
    tree.update(np.arange(len(leaves)), leaves)
    return tree


def test_a_huge_mass_leaves_no_trace():
    tree = tree_of([1, 1])
    tree.update(0, 1e17)
    tree.update(0, 1)
    assert (tree.total, tree.max) == (2, 1)


def test_find_skips_empty_slots_and_stops_at_the_last_with_mass():
    assert tree_of([0, 2, 0, 1], 8).find([0, 1.9, 2, 3, math.inf]).tolist() == [1, 1, 3, 3, 3]


def test_no_mass_raises():
    for call in (lambda tree: tree.sample(1), lambda tree: tree.find(0)):
        with pytest.raises(ValueError, match="no slot has any mass"):
            call(tree_of([0, 0]))


def test_a_capacity_of_three_keeps_slot_order():
    tree = tree_of([1, 2, 3])
    assert tree.find([0.5, 1, 3, 5.5]).tolist() == [0, 1, 2, 2]
    assert np.bincount(tree.sample(6000)).tolist() == [1000, 2000, 3000]
    assert chisquare(np.bincount(tree.sample(6000, stratified=False)), [1000, 2000, 3000]).pvalue > 0.001


def test_a_capacity_of_one_works():
    tree = tree_of([2.5])
    assert (tree.total, tree.max, tree.find(9), tree.sample(2).tolist()) == (2.5, 2.5, 0, [0, 0])


def test_the_last_of_equal_slots_wins():
    tree = tree_of([1, 1, 1, 1])
    tree.update([2, 2], [5, 3])
    assert (tree[2], tree.total, tree.max) == (3, 6, 3)


@pytest.mark.parametrize(
    ("slots", "values", "match"),
    [
        ([0, 1], [5, math.nan], "nan"),
        ([0, 1], [5, math.inf], "inf"),
        ([0, 1], [1e308, 1e308], r"1e\+308"),
        ([0, 1], [5, 5, 5], r"\(3,\)"),
        ([0, 1], [5, -0.001], "-0.001"),
        ([0, -1], [5, 5], "slot -1"),
        ([0, 2], [5, 5], "slot 2"),
        ([0, 0.5], [5, 5], "integers"),
        ([True, False], [5, 5], "integers"),
        (np.array([0, 2**63], np.uint64), [5, 5], "out of range"),
    ],
)
def test_a_bad_update_is_refused_whole(slots, values, match):
    tree = tree_of([1, 1])
    with pytest.raises((ValueError, TypeError), match=match):
        tree.update(slots, values)
    assert (tree[:].tolist(), tree.total) == ([1, 1], 2)


@pytest.mark.parametrize("mass", [-1, math.nan])
def test_find_refuses_what_is_in_no_interval(mass):
    with pytest.raises(ValueError, match="negative or NaN"):
        tree_of([1]).find([0, mass])


def test_arguments_keep_their_shape_and_are_left_alone():
    tree, slots = jr.SumTree(100), np.array([[90, 10], [20, 30]])
    tree.update(slots, torch.ones(2, 2, requires_grad=True))
    assert slots.tolist() == [[90, 10], [20, 30]]
    assert tree[slots].shape == (2, 2)
    assert tree.find([[0, 1], [2, 3]]).tolist() == [[10, 20], [30, 90]]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda tree: pickle.loads(pickle.dumps(tree))])
def test_a_copy_continues_on_its_own(clone):
    tree = tree_of([1, 2, 3])
    other = clone(tree)
    assert other.sample(50).tolist() == tree.sample(50).tolist()
    other.update(0, 9)
    assert (tree.total, other.total) == (6, 14)


@given(st.sampled_from([1, 2, 7, 8, 9, 63, 64, 65, 511, 513, 5000]), st.integers(0, 2**32))
def test_it_agrees_with_a_running_sum(capacity, seed):
    rng, tree, leaves = np.random.default_rng(seed), jr.SumTree(capacity), np.zeros(capacity)
    for size in (1, 3, 300):
        slots, values = rng.integers(capacity, size=size), rng.integers(4, size=size)
        tree.update(slots, values)
        for slot, value in zip(slots, values):
            leaves[slot] = value
        assert (tree.total, tree.max) == (leaves.sum(), leaves.max())
        if leaves.any():
            points = rng.integers(2 * leaves.sum() + 3, size=size) / 2
            expected = np.minimum(np.searchsorted(leaves.cumsum(), points, "right"), np.flatnonzero(leaves)[-1])
            assert tree.find(points).tolist() == expected.tolist()


def test_wild_masses_never_drift_or_select_an_empty_slot():
    rng, tree = np.random.default_rng(0), jr.SumTree(700)
    for _ in range(300):
        tree.update(rng.integers(700, size=64), 10 ** rng.uniform(-15, 15, 64) * rng.integers(2, size=64))
        edges = tree[:].cumsum()
        assert tree[tree.find([edges, np.nextafter(edges, 0), np.nextafter(edges, math.inf)])].all()
        assert tree.max == tree[:].max()
    assert tree.total == tree_of(tree[:]).total
