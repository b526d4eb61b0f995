"""The classes that stand in for those of the PyTorch DQN tutorial and of CleanRL's Rainbow."""

import pickle
import random

import numpy as np
import pytest
import torch

from jitreplay.classic import PrioritizedReplayBuffer, ReplayMemory, TransitionMemory


def test_transitions_come_back_as_pushed_with_none_at_an_episodes_end():
    memory, pushed = TransitionMemory(4, seed=0), []
    for i in range(6):
        state = torch.full((1, 2), float(i))
        reward = torch.tensor([i / 2 if i % 2 else -i])  # float32 and int64 in turn
        pushed.append((state, torch.tensor([[i]]), None if i in (0, 1, 2, 5) else state + 1, reward))
        memory.push(*pushed[-1])
        copied = pickle.loads(pickle.dumps(memory))
        sample = sorted(copied.sample(len(memory)), key=lambda transition: transition.action.item())
        torch.testing.assert_close([tuple(each) for each in sample], pushed[-4:], rtol=0, atol=0)
    assert (len(memory), memory.capacity) == (4, 4)


def test_each_item_keeps_its_type():
    items = 1, 0.1, True, np.float32(2), np.arange(2, dtype=np.uint8), torch.ones(2, dtype=torch.bfloat16), None
    memory = TransitionMemory(2)
    memory.push(*items)
    (sampled,) = memory.sample(1)
    assert [type(item) for item in sampled] == [type(item) for item in items]
    torch.testing.assert_close(sampled, items, rtol=0, atol=0)


def test_a_transition_is_copied_on_its_way_in_and_out():
    memory, state = TransitionMemory(1), torch.zeros(2)
    memory.push(state)
    state += 1
    memory.sample(1)[0][0].add_(1)
    assert memory.sample(1)[0][0].tolist() == [0, 0]


def test_the_random_modules_seed_repeats_a_run():
    def run(seed):
        random.seed(seed)
        memory = TransitionMemory(20)
        for i in range(20):
            memory.push(i)
        return memory.sample(20)

    assert run(0) == run(0) != run(1)


@pytest.mark.parametrize(
    ("items", "error", "match"),
    [
        ((), TypeError, "needs the items"),
        ((np.ones(2),), ValueError, "2 items, like the first"),
        ((np.ones(3), 1.0), ValueError, "shape"),
        (({"x": 1}, None), TypeError, "item 0 must hold numbers"),
    ],
)
def test_a_bad_transition_changes_nothing(items, error, match):
    memory = TransitionMemory(4)
    memory.push(np.zeros(2), None)
    with pytest.raises(error, match=match):
        memory.push(*items)
    memory.push(np.zeros(2), np.ones(5))
    assert sorted(np.shape(last) for _, last in memory.sample(2)) == [(), (5,)]
    with pytest.raises(ValueError, match="only 2"):
        memory.sample(3)


def test_replay_memory_points_to_the_class_that_keeps_none():
    memory = ReplayMemory(4)
    memory.push(0, 0, 1, 0)
    with pytest.raises(TypeError, match="TransitionMemory"):
        memory.push(1, 0, None, 0)


def rainbow(starts, done=(), n_step=3, **options):
    """A step with a reward of 1 from each of these times, as a vector of one env gives it."""
    buffer = PrioritizedReplayBuffer(20, (2, 1, 1), torch.device("cpu"), n_step, 0.5, seed=0, **options)
    for t in starts:
        obs = np.array([t, t + 1], np.uint8).reshape(1, 2, 1, 1)
        buffer.add(obs, np.array([t]), np.ones(1), obs + 1, np.array([t in done]))
    return buffer


def returns(buffer):
    batch = buffer.sample(100)
    assert batch.actions.shape == batch.rewards.shape == batch.dones.shape == batch.weights.shape == (100, 1)
    assert torch.equal(batch.observations[:, 0, 0], batch.actions)
    columns = batch.actions, batch.rewards, batch.next_observations[:, 0], batch.dones
    return sorted(set(zip(*(column.flatten().tolist() for column in columns))))


def test_rainbows_returns_have_n_rewards_unless_the_episode_terminated():
    assert returns(rainbow([0, 1, 2, 3])) == [(0, 1.75, 3, False), (1, 1.75, 4, False)]
    assert returns(rainbow([0, 1, 2], done=[1])) == [(0, 1.5, 2, True), (1, 1, 2, True)]
    assert returns(rainbow([0, 1, 7, 8, 9])) == [(7, 1.75, 10, False)]


def test_rainbows_beta_can_be_annealed():
    buffer = rainbow([0, 1], n_step=1, alpha=1, beta=0.5, eps=0)
    batch = buffer.sample(2)
    buffer.update_priorities(batch.indices, 1 + 3 * batch.actions.flatten().numpy())
    assert set(buffer.sample(50).weights.flatten().tolist()) == {1, 0.5}
    buffer.beta = 1.0
    assert set(buffer.sample(50).weights.flatten().tolist()) == {1, 0.25}


def test_a_bad_step_leaves_rainbows_waiting_steps_as_they_were():
    buffer, obs = rainbow([0, 1]), np.array([2, 3]).reshape(2, 1, 1)
    with pytest.raises(ValueError, match="'next_obs' is uint8"):
        buffer.add(obs, 2, 1, obs + 0.5, False)
    buffer.add(obs, 2, 1, obs + 1, False)
    assert returns(buffer) == [(0, 1.75, 3, False)]
