import collections

import numpy as np
import pytest
import torch

from jitreplay.classic import DQNBuffer, ReplayMemory, SumTree

Step = collections.namedtuple("Step", "state action reward extra")


def test_dqn_buffer_gives_six_float32_tensors_without_replacement():
    buffer = DQNBuffer(maxlen=4, seed=0)
    for i in range(6):
        buffer.store(np.full(2, i), i, i / 2, (i + 1, i + 1), np.int64(-i), i == 5)
    batch = buffer.sample(4)
    assert type(batch) is list
    assert {tensor.dtype for tensor in batch} == {torch.float32}
    rows = sorted(zip(*(tensor.tolist() for tensor in batch)))
    assert rows == [([i, i], i, i / 2, [i + 1, i + 1], -i, i == 5) for i in range(2, 6)]
    assert len(buffer) == 4
    with pytest.raises(ValueError, match="only 4"):
        buffer.sample(5)


def test_replay_memory_keeps_the_type_of_the_last_item():
    memory = ReplayMemory(3, seed=0)
    memory.store((np.zeros(2), 0, np.ones(2), 0, False))
    memory.push(torch.ones(2), 1, [2, 2], 0.5, True)
    batch = memory.sample(2, torch.device("cpu"))
    assert type(batch) is tuple
    assert [tensor.dtype for tensor in batch] == [torch.float32] * 4 + [torch.bool]
    assert sorted(zip(*(t.tolist() for t in batch))) == [([0, 0], 0, [1, 1], 0, False), ([1, 1], 1, [2, 2], 0.5, True)]
    assert (len(memory), memory.capacity, memory.sample(1, "meta")[0].device.type) == (2, 3, "meta")
    with pytest.raises(ValueError, match="only 2"):
        memory.sample(3, "cpu")
    with pytest.raises(ValueError, match="5 items"):
        memory.push(1, 2)


def test_a_last_item_of_zero_and_then_a_half_becomes_floats():
    memory = ReplayMemory(3)
    for reward in (7, 8, 9, 0, 0.5):
        memory.push(np.zeros(2), reward)
    assert sorted(memory.sample(3, "cpu")[1].tolist()) == [0, 0.5, 9]


@pytest.mark.parametrize("kind", [DQNBuffer, ReplayMemory])
def test_a_seed_repeats_and_an_empty_memory_raises(kind):
    def draws(seed):
        memory = kind(50, seed=seed)
        with pytest.raises(ValueError, match="empty"):
            memory.sample(1)
        for i in range(50):
            (memory.store if kind is DQNBuffer else memory.push)(*[i] * 6)
        return memory.sample(9)[0].tolist()

    assert draws(1) == draws(1) != draws(2)


def test_sum_tree_returns_the_same_kind_of_tuple():
    tree = SumTree(3, seed=0)
    for i, reward in enumerate([0, 0, 0, 0.1]):
        tree.add(i + 1, Step(np.full(2, i / 10), i, reward, (True, np.float32(i), torch.tensor([i]))))
    assert (tree.total_p, tree.max_p, tree.volume, tree.capacity) == (9, 4, 3, 3)
    assert [tree.get_leaf(value)[:2] for value in (0, 4, 6, 99)] == [(2, 4), (3, 2), (4, 3), (4, 3)]
    assert [tree.get_leaf(value)[2].action for value in (0, 4, 6)] == [3, 1, 2]
    step = tree.get_leaf(0)[2]
    assert (type(step), step.state.tolist(), step.reward, step.extra) == (Step, [0.3, 0.3], 0.1, (True, 3, 3))
    assert [type(item) for item in (step.action, *step.extra)] == [int, bool, np.float32, torch.Tensor]
    step.state[:] = 9
    assert tree.get_leaf(0)[2].state.tolist() == [0.3, 0.3]
    pairs = {tuple(sorted(index for index, _, _ in tree.sample(2))) for _ in range(200)}
    assert pairs == {(2, 3), (2, 4), (3, 3), (3, 4)}
    with pytest.raises(ValueError, match="only 3"):
        tree.sample(4)


@pytest.mark.parametrize("capacity", [1, 2, 5, 8, 11])
def test_the_tree_array_is_a_live_read_only_heap(capacity):
    early, late = SumTree(capacity), SumTree(capacity)
    live = early.tree
    for tree in (early, late):
        for i in range(capacity):
            tree.add(i + 1, (i,))
        tree.update(2 * capacity - 2, np.array([0.5]))
    assert live.tolist() == late.tree.tolist()
    assert live[-capacity:].tolist() == [*range(1, capacity), 0.5]
    assert (len(live), live[0], late.max_p) == (2 * capacity - 1, late.total_p, max(capacity - 1, 0.5))
    assert all(live[i] == live[2 * i + 1] + live[2 * i + 2] for i in range(capacity - 1))
    with pytest.raises(ValueError, match="read-only"):
        live[0] = 1


def test_sum_tree_refuses_bad_calls_whole():
    tree = SumTree(4)
    tree.add(1, (np.zeros(2), 0))
    for call, match in [
        (lambda: tree.add(-1, (np.ones(2), 1)), "negative"),
        (lambda: tree.add(1, (np.ones(3), 0.5)), "shape"),
        (lambda: tree.add(1, (None, 1)), "None"),
        (lambda: tree.add(1, 5), "tuple"),
        (lambda: tree.update(0, 1), "from 3 to 3"),
        (lambda: tree.update(4, 1), "from 3 to 3"),
        (lambda: tree.update(3, float("nan")), "nan"),
    ]:
        with pytest.raises((ValueError, TypeError), match=match):
            call()
    assert (tree.volume, tree.total_p, repr(tree.get_leaf(0)[2][1])) == (1, 1, "0")


def test_wider_items_widen_the_store_and_change_no_value():
    tree, added = SumTree(4), [2**24 + 1, np.float32(0.5), 0.1]
    for value in added:
        tree.add(1, (value, np.array([value], "f4" if value != 0.1 else "f8")))
    assert [tree.get_leaf(i)[2][0] for i in range(3)] == added
    assert tree.get_leaf(2)[2][1].tolist() == [0.1]
    memory = ReplayMemory(2)
    memory.push(0, 0), memory.push(0, -1.0)
    assert memory.sample(2)[1].dtype == torch.float32


def test_frames_are_kept_as_bytes_and_sampled_as_floats():
    memory, frame = ReplayMemory(2), np.full((84, 84), 200, "uint8")
    memory.push(frame, True)
    assert (memory.sample(1)[0].dtype, memory._tuples.buffer.nbytes < 3 * frame.size) == (torch.float32, True)
    memory.push(frame / 400, True)
    assert sorted(memory.sample(2)[0][:, 0, 0].tolist()) == [0.5, 200]
