"""Soft actor-critic with 3-step returns on Pendulum-v1, with a buffer that fills itself as the env is stepped.

Needs the `examples` extra. It stops once 100 greedy episodes have a mean return of -200.
"""

import argparse
import copy
import math
import sys
import time

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

import jitreplay as jr

GOAL = -200
GAMMA = 0.98
BATCH = 128
TORQUE = 2.0  # the largest action
WARM_UP = 1000  # env steps before learning starts
EVALUATE_EVERY = 500  # env steps


def network(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, outputs))


class Critics(nn.ModuleList):
    def forward(self, obs: Tensor, action: Tensor) -> Tensor:
        """Each critic's values, shaped (critics, B)."""
        return torch.stack([critic(torch.cat([obs, action], 1)).squeeze(1) for critic in self])


class Agent:
    def __init__(self) -> None:
        self.actor = network(3, 2)
        self.critics = Critics([network(4, 1), network(4, 1)])
        self.targets = copy.deepcopy(self.critics).requires_grad_(False)
        self.log_alpha = torch.tensor(-1.0, requires_grad=True)
        self.actor_optimizer = torch.optim.Adam([*self.actor.parameters(), self.log_alpha], lr=1e-3)
        self.critic_optimizer = torch.optim.Adam(self.critics.parameters(), lr=1e-3)

    def policy(self, obs: Tensor, greedy: bool = False) -> tuple[Tensor, Tensor]:
        """An action from a Gaussian squashed by tanh, and its log density before it is scaled to a torque."""
        mean, log_std = self.actor(obs).chunk(2, -1)
        log_std, noise = log_std.clamp(-5, 2), torch.zeros_like(mean) if greedy else torch.randn_like(mean)
        action = torch.tanh(mean + log_std.exp() * noise)
        log_prob = -(noise**2 + math.log(2 * math.pi)) / 2 - log_std - torch.log(1 - action**2 + 1e-6)
        return TORQUE * action, log_prob.sum(-1)

    @torch.no_grad()
    def act(self, obs: np.ndarray, greedy: bool = False) -> np.ndarray:
        return self.policy(torch.from_numpy(obs), greedy)[0].numpy()

    def learn(self, batch: jr.Batch) -> None:
        alpha = self.log_alpha.detach().exp()
        with torch.no_grad():
            action, log_prob = self.policy(batch.next_obs)
            # Pendulum's episodes only time out. There the return has fewer steps, and `discount` still bootstraps.
            goal = batch.reward + batch.discount * (self.targets(batch.next_obs, action).amin(0) - alpha * log_prob)
        self.critic_optimizer.zero_grad()
        ((self.critics(batch.obs, batch.action) - goal) ** 2).mean().backward()
        self.critic_optimizer.step()

        action, log_prob = self.policy(batch.obs)
        actor_loss = alpha * log_prob - self.critics(batch.obs, action).amin(0)
        alpha_loss = -self.log_alpha * (log_prob.detach() - 1)  # aims at an entropy of -1
        self.actor_optimizer.zero_grad()
        (actor_loss + alpha_loss).mean().backward()
        self.actor_optimizer.step()
        with torch.no_grad():
            for slow, fast in zip(self.targets.parameters(), self.critics.parameters(), strict=True):
                slow.lerp_(fast, 0.01)


def evaluate(agent: Agent, seed: int, episodes: int = 100) -> float:
    envs = gym.make_vec("Pendulum-v1", episodes)
    obs, _ = envs.reset(seed=seed)
    returns, truncated = np.zeros(episodes), np.zeros(episodes, bool)
    while not truncated.any():  # all episodes have the same length
        obs, reward, _, truncated, _ = envs.step(agent.act(obs, greedy=True))
        returns += reward
    return returns.mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=20_000, help="the most env steps to take")
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(args.seed)

    began, agent, env = time.perf_counter(), Agent(), gym.make("Pendulum-v1")
    buffer = jr.ReplayBuffer.from_env(env, 100_000, views=[jr.NStep(3, GAMMA)], seed=args.seed)
    env = jr.record(env, buffer)
    env.action_space.seed(args.seed)
    obs, _ = env.reset(seed=args.seed)
    score = -math.inf
    with tqdm(range(1, args.steps + 1), unit="step") as progress:
        for step in progress:
            obs, _, terminated, truncated, _ = env.step(agent.act(obs) if step > WARM_UP else env.action_space.sample())
            if terminated or truncated:
                obs, _ = env.reset()
            if step > WARM_UP:
                agent.learn(buffer.sample(BATCH))
            if step > WARM_UP and step % EVALUATE_EVERY == 0:
                score = evaluate(agent, args.seed + step)
                progress.set_postfix(mean_return=f"{score:.0f}")
                if score >= GOAL:
                    break
    print(f"Mean return {score:.1f} after {len(buffer):,} steps and {time.perf_counter() - began:.0f} s.")
    sys.exit(0 if score >= GOAL else f"The mean return didn't reach {GOAL}.")


if __name__ == "__main__":
    main()
