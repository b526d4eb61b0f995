"""The parts of examples/grpo_replay.py, and the start of its training."""

import pytest
import torch

from examples import grpo_replay as grpo
from examples.grpo_replay import END, METHODS


@pytest.mark.parametrize(
    ("answer", "expected"),
    [([5, 0, 1, END], 1), ([5, 0, END], 2 / 4), ([5, 0, 1, 2, END], 3 / 5), ([4, 0, 1, END], 0), ([END], 0)],
)
def test_the_reward_counts_the_tokens_before_the_first_mistake(answer, expected):
    assert grpo.reward([3, 4, *answer]) == expected


def test_packing_changes_no_gradient():
    torch.manual_seed(0)
    model, buffer = grpo.Transformer(), grpo.make_buffer(METHODS["fresh"], seed=0)
    batch = buffer.sample(grpo.collect(model, buffer, version=0))
    gradients = []
    for budget in (grpo.PROMPT + grpo.ANSWER, 1000):
        model.zero_grad()
        grpo.accumulate_gradients(model, batch, 0.1, budget)
        gradients.append([weights.grad for weights in model.parameters()])
    torch.testing.assert_close(*gradients)
    assert all(gradient.any() for gradient in gradients[0])


def test_a_round_whose_rewards_are_all_equal_stores_nothing(monkeypatch):
    monkeypatch.setattr(grpo, "reward", lambda tokens: 0.5)
    buffer = grpo.make_buffer(METHODS["replay"], seed=0)
    assert (grpo.collect(grpo.Transformer(), buffer, version=0), len(buffer)) == (0, 0)


@pytest.mark.slow
def test_the_model_starts_to_learn_with_replay():
    rollouts, exact = grpo.train(METHODS["replay"], seed=0, rounds=40)
    assert rollouts == 2560
    assert 0.1 < exact < grpo.GOAL
