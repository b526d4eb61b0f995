"""DQN on CartPole in the manner of PyTorch's tutorial, with a deque of named tuples."""

import argparse
import copy
import math
import random
from collections import deque, namedtuple

import gymnasium as gym
import torch
from stopwatch import Stopwatch
from torch import nn

BATCH_SIZE = 128
GAMMA = 0.99
TAU = 0.005

Transition = namedtuple("Transition", "state action next_state reward")


class ReplayMemory:
    def __init__(self, capacity: int) -> None:
        self.transitions = deque(maxlen=capacity)

    def __len__(self) -> int:
        return len(self.transitions)

    def push(self, *items: torch.Tensor | None) -> None:
        self.transitions.append(Transition(*items))

    def sample(self, count: int) -> list[Transition]:
        return random.sample(self.transitions, count)


def train(steps: int, seed: int) -> Stopwatch:
    random.seed(seed)
    torch.manual_seed(seed)
    env = gym.make("CartPole-v1")

    policy_net = nn.Sequential(nn.Linear(4, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 2))
    target_net = copy.deepcopy(policy_net).requires_grad_(False)
    optimizer = torch.optim.AdamW(policy_net.parameters(), lr=3e-4)
    memory = ReplayMemory(10_000)
    stopwatch, episodes = Stopwatch(), 0

    @torch.no_grad()
    def select_action(state: torch.Tensor, step: int) -> torch.Tensor:
        if random.random() < 0.01 + 0.9 * math.exp(-step / 2500):
            return torch.tensor([[random.randrange(2)]])
        return policy_net(state).argmax(1, keepdim=True)

    def optimize_model() -> None:
        with stopwatch:
            batch = Transition(*zip(*memory.sample(BATCH_SIZE), strict=True))
            states, actions, rewards = map(torch.cat, (batch.state, batch.action, batch.reward))
            goes_on = torch.tensor([each is not None for each in batch.next_state])
            next_states = torch.cat([each for each in batch.next_state if each is not None])
        ahead = torch.zeros(BATCH_SIZE)
        ahead[goes_on] = target_net(next_states).amax(1)
        loss = nn.functional.smooth_l1_loss(policy_net(states).gather(1, actions)[:, 0], rewards + GAMMA * ahead)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        for slow, fast in zip(target_net.parameters(), policy_net.parameters(), strict=True):
            slow.lerp_(fast.detach(), TAU)

    state = torch.tensor(env.reset(seed=seed)[0][None])
    for step in stopwatch.steps(steps):
        action = select_action(state, step)
        observation, reward, terminated, truncated, _ = env.step(action.item())
        next_state, reward = torch.tensor(observation[None]), torch.tensor([reward])
        with stopwatch:
            memory.push(state, action, None if terminated else next_state, reward)
        state = next_state
        if terminated or truncated:
            state = torch.tensor(env.reset()[0][None])
            episodes += 1
        if step >= BATCH_SIZE:
            optimize_model()

    print(f"{episodes:,} episodes ended in {steps:,} steps.")
    return stopwatch


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20_000)
    parser.add_argument("--seed", type=int, default=0)
    torch.set_num_threads(1)
    print(train(**vars(parser.parse_args())))
