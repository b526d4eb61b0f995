import threading

import numba
import numpy as np
import pytest
from numba.core.errors import TypingError

import jitreplay as jr
from tests.costs import functions_entered


@numba.njit
def update(tree, slots, values):
    tree.update(slots, values)


@numba.njit
def find(tree, masses):
    return tree.find(masses)


@numba.njit
def get(tree, slots):
    return tree[slots]


@numba.njit
def sample(tree, n):
    return tree.sample(n)


@numba.njit(nogil=True)
def play(tree, rounds):
    seen = []
    for t in range(rounds):
        tree.update(t * 7 % len(tree), t + 0.5)
        slots = tree.sample(1 + t % 5, stratified=t % 2 == 0)
        tree.update(slots, tree[slots] / 2)
        found = tree.find(np.array([0, 0.3, 2]) * tree.total)
        seen.append((slots[0], found[0], found[1], found[2], tree.find(1), tree[0], tree.max, tree.capacity))
    return seen


@pytest.mark.parametrize("loop", [play, play.py_func], ids=["compiled", "python"])
def test_a_loop_sees_what_the_trees_own_calls_give(loop):
    ours, theirs = jr.SumTree(100, seed=0), jr.SumTree(100, seed=0)
    with ours.compiled() as handle:
        assert loop(handle, 200) == play.py_func(theirs, 200)
    assert ours[:].tolist() == theirs[:].tolist()


def test_a_longer_loop_enters_no_more_python():
    with jr.SumTree(100).compiled() as handle:
        play(handle, 10)
        assert functions_entered(lambda: play(handle, 500)) == functions_entered(lambda: play(handle, 1))


@pytest.mark.parametrize("call", [sample, sample.py_func], ids=["compiled", "python"])
def test_an_array_in_place_of_a_count_is_filled(call):
    ours, theirs, slots = jr.SumTree(9, seed=0), jr.SumTree(9, seed=0), np.empty(6, np.int64)
    with ours.compiled() as handle:
        for tree in (handle, theirs):
            tree.update(np.arange(9), 1)
        for _ in range(2):
            assert call(handle, slots).tolist() == slots.tolist() == theirs.sample(6).tolist()


def test_slots_may_have_any_shape_and_are_left_as_they_are():
    tree, slots = jr.SumTree(100), np.array([[90, 1], [2, 90]])
    with tree.compiled() as handle:
        for scale in (1, 2):
            update(handle, slots, np.array([[1, 2], [3, 4]]) * scale)
            assert get(handle, slots).tolist() == (np.array([[4, 2], [3, 4]]) * scale).tolist()
            assert find(handle, np.array([[0], [2 * scale]])).tolist() == [[1], [2]]
    assert slots.tolist() == [[90, 1], [2, 90]]


@pytest.mark.parametrize(
    ("call", "arguments", "error", "message"),
    [
        (update, (np.array([0, 8]), np.ones(2)), IndexError, "slot 8 is out of range"),
        (update, (-1, 1.0), IndexError, "slot -1"),
        (update, (np.array([0, 1]), np.array([1, -1.0])), ValueError, "not negative"),
        (update, (0, np.nan), ValueError, "must be finite"),
        (update, (0, 1e308), ValueError, "overflow"),
        (update, (np.array([0, 1]), np.ones(3)), ValueError, "values has shape"),
        (get, (8,), IndexError, "slot 8"),
        (find, (np.nan,), ValueError, "negative or NaN"),
        (sample, (-3,), ValueError, "not -3"),
        (update, (0.5, 1.0), TypingError, "slots takes integers"),
        (update, (0, np.ones(2)), TypingError, "values needs no axes"),
        (sample, (np.ones(2),), TypingError, "must be an array of int64"),
    ],
)
def test_bad_arguments_raise_and_change_nothing(call, arguments, error, message):
    tree = jr.SumTree(8, seed=0)
    with tree.compiled() as handle:
        play(handle, 10)
        before = tree.__reduce__()[2]
        with pytest.raises(error, match=message):
            call(handle, *arguments)
    np.testing.assert_equal(tree.__reduce__()[2], before)


def test_threads_share_a_tree_with_loops_that_hold_no_gil():
    tree, played = jr.SumTree(100), []
    with tree.compiled() as handle:
        play(handle, 10)
        threads = [threading.Thread(target=lambda: played.append(len(play(handle, 2000)))) for _ in range(2)]
        for thread in threads:
            thread.start()
        play.py_func(tree, 100)
        for thread in threads:
            thread.join()
    assert played == [2000, 2000]
    assert tree.total == pytest.approx(tree[:].sum())


def test_a_tree_that_has_lost_its_mass_says_so():
    with jr.SumTree(8).compiled() as handle:
        play(handle, 10)
        update(handle, np.arange(8), np.zeros(8))
        for call in (find, sample):
            with pytest.raises(ValueError, match="no slot has any mass"):
                call(handle, 1)


def test_a_handle_raises_once_its_block_has_ended():
    with jr.SumTree(8).compiled() as handle:
        play(handle, 10)
    for call in (find, get, sample, play, play.py_func):
        with pytest.raises(ValueError, match="block has ended"):
            call(handle, 1)
