"""Double DQN with prioritized replay on CartPole-v1, and the share of a training step that the buffer takes.

Needs the `examples` extra. It stops once 100 greedy episodes have a mean return of 475.
"""

import argparse
import copy
import random
import sys
import time
import warnings
from collections import deque

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

import jitreplay as jr

GOAL = 475
GAMMA = 0.99
BATCH = 128
WARM_UP = 1000  # env steps before learning starts
ENV_STEPS = 4  # per training step
EVALUATE_EVERY = 1000  # env steps


class Agent:
    def __init__(self) -> None:
        self.online = nn.Sequential(nn.Linear(4, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 2))
        self.target = copy.deepcopy(self.online).requires_grad_(False)
        self.optimizer = torch.optim.Adam(self.online.parameters(), lr=1e-3)

    @torch.no_grad()
    def act(self, obs: np.ndarray) -> np.ndarray:
        return self.online(torch.from_numpy(obs)).argmax(-1).numpy()

    def learn(
        self, obs: Tensor, action: Tensor, reward: Tensor, next_obs: Tensor, discount: Tensor, weights: Tensor
    ) -> Tensor:
        """Take one gradient step, and return the TD errors."""
        with torch.no_grad():
            best = self.online(next_obs).argmax(1, keepdim=True)
            goal = reward + discount * self.target(next_obs).gather(1, best).squeeze(1)
        error = self.online(obs).gather(1, action[:, None]).squeeze(1) - goal
        self.optimizer.zero_grad()
        (weights * error**2).mean().backward()
        nn.utils.clip_grad_norm_(self.online.parameters(), 10)
        self.optimizer.step()
        with torch.no_grad():
            for slow, fast in zip(self.target.parameters(), self.online.parameters(), strict=True):
                slow.lerp_(fast, 0.05)
        return error


def evaluate(agent: Agent, seed: int, episodes: int = 100) -> float:
    envs = gym.make_vec("CartPole-v1", episodes)
    obs, _ = envs.reset(seed=seed)
    returns, running = np.zeros(episodes), np.ones(episodes, bool)
    while running.any():
        obs, reward, terminated, truncated, _ = envs.step(agent.act(obs))
        returns += reward * running
        running &= ~(terminated | truncated)
    return returns.mean()


def train(agent: Agent, buffer: jr.ReplayBuffer, seed: int, steps: int) -> tuple[float, float]:
    """Returns the last mean return, and the buffer's share of the time spent adding, sampling and learning."""
    env, rng, clock = gym.make("CartPole-v1"), np.random.default_rng(seed), time.perf_counter
    obs, _ = env.reset(seed=seed)
    score, in_buffer, in_network = 0.0, [], []
    with tqdm(range(1, steps + 1), unit="step") as progress:
        adding = 0.0
        for step in progress:
            explore = step < WARM_UP or rng.random() < max(0.05, 1 - step / 8000)
            action = int(rng.integers(2) if explore else agent.act(obs))
            next_obs, reward, terminated, truncated, _ = env.step(action)
            start = clock()
            buffer.add(
                obs=obs, action=action, reward=reward, next_obs=next_obs, terminated=terminated, truncated=truncated
            )
            adding += clock() - start
            obs = env.reset()[0] if terminated or truncated else next_obs

            if step >= WARM_UP and step % ENV_STEPS == 0:
                start = clock()
                batch = buffer.sample(BATCH, beta=0.4 + 0.6 * step / steps)
                columns = batch.unpack("obs", "action", "reward", "next_obs", "discount", "weights")
                sampled = clock()
                error = agent.learn(*columns)
                learned = clock()
                buffer.update_priorities(batch.ids, error)
                in_buffer.append(adding + sampled - start + clock() - learned)
                in_network.append(learned - sampled)
                adding = 0.0

            if step > WARM_UP and step % EVALUATE_EVERY == 0:
                score = evaluate(agent, seed + step)
                progress.set_postfix(mean_return=f"{score:.0f}")
                if score >= GOAL:
                    break
    # The first training step pays for the warm-up's adds and for loading the kernels, so it is left out.
    return score, sum(in_buffer[1:]) / max(sum(in_buffer[1:]) + sum(in_network[1:]), 1e-9)


def deque_share(agent: Agent, buffer: jr.ReplayBuffer, steps: int = 200) -> float:
    """The same share for a deque of the same steps, which has no priorities to keep, and the same network."""
    warnings.filterwarnings("ignore", "Creating a tensor from a list of numpy")
    obs, *scalars, next_obs = (
        buffer.get(buffer.ids()).numpy().unpack("obs", "action", "reward", "terminated", "next_obs")
    )
    action, reward, terminated = (column.tolist() for column in scalars)
    memory = deque(zip(obs, action, reward, next_obs, terminated, strict=True), maxlen=buffer.capacity)
    agent, weights, in_buffer, began = copy.deepcopy(agent), torch.ones(BATCH), 0.0, time.perf_counter()
    for _ in range(steps):
        start = time.perf_counter()
        *columns, ended = map(torch.as_tensor, zip(*random.sample(memory, BATCH), strict=True))
        in_buffer += time.perf_counter() - start
        agent.learn(*columns, GAMMA * ~ended, weights)
    return in_buffer / (time.perf_counter() - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=80_000, help="the most env steps to take")
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(args.seed)

    began, agent = time.perf_counter(), Agent()
    buffer = jr.ReplayBuffer(100_000, sampler=jr.Prioritized(alpha=0.6), views=[jr.NStep(1, GAMMA)], seed=args.seed)
    score, share = train(agent, buffer, args.seed, args.steps)
    print(f"Mean return {score:.1f} after {len(buffer):,} steps and {time.perf_counter() - began:.0f} s.")
    deques = deque_share(agent, buffer)
    print(f"Share of a training step spent in the buffer: jitreplay {share:.1%}, a deque {deques:.1%}.")
    sys.exit(0 if score >= GOAL else f"The mean return didn't reach {GOAL}.")


if __name__ == "__main__":
    main()
