"""`tutorial_before.py`, with a `ReplayBuffer` in place of its deque."""

import argparse
import copy
import math
import random

import gymnasium as gym
import torch
from stopwatch import Stopwatch
from torch import nn

import jitreplay as jr

BATCH_SIZE = 128
GAMMA = 0.99
TAU = 0.005


def train(steps: int, seed: int) -> Stopwatch:
    random.seed(seed)
    torch.manual_seed(seed)
    env = gym.make("CartPole-v1")

    policy_net = nn.Sequential(nn.Linear(4, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 2))
    target_net = copy.deepcopy(policy_net).requires_grad_(False)
    optimizer = torch.optim.AdamW(policy_net.parameters(), lr=3e-4)
    memory = jr.ReplayBuffer(10_000, num_envs=1, ends=jr.Ends(truncated=None), seed=seed)
    stopwatch, episodes = Stopwatch(), 0

    @torch.no_grad()
    def select_action(state: torch.Tensor, step: int) -> torch.Tensor:
        if random.random() < 0.01 + 0.9 * math.exp(-step / 2500):
            return torch.tensor([[random.randrange(2)]])
        return policy_net(state).argmax(1, keepdim=True)

    def optimize_model() -> None:
        with stopwatch:
            batch = memory.sample(BATCH_SIZE)
            states, actions, rewards = batch.unpack("state", "action", "reward")
            goes_on = ~batch.terminated
            next_states = batch.next_state[goes_on]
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
            memory.add(state=state, action=action, next_state=next_state, reward=reward, terminated=[terminated])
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
