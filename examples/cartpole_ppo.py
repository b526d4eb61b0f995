"""PPO on a vector of CartPole-v1 envs, with a rollout buffer that computes the advantages.

Needs the `examples` extra. It stops once 100 greedy episodes have a mean return of 475.
"""

import argparse
import sys
import time

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Categorical
from tqdm import tqdm

import jitreplay as jr

GOAL = 475
ENVS = 8
STEPS = 128  # per env in a rollout
BATCH = 256
EPOCHS = 10
CLIP = 0.2
EVALUATE_EVERY = 4  # rollouts


def network(outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs))


class Agent:
    def __init__(self) -> None:
        self.actor, self.critic = network(2), network(1)
        self.optimizer = torch.optim.Adam([*self.actor.parameters(), *self.critic.parameters()], lr=1e-3)

    def policy(self, obs: Tensor) -> Categorical:
        return Categorical(logits=self.actor(obs))

    def value(self, obs: Tensor) -> Tensor:
        return self.critic(obs).squeeze(-1)

    def learn(self, batch: jr.Batch) -> None:
        advantages = batch.advantages - batch.advantages.mean()
        advantages = advantages / (advantages.std(correction=0) + 1e-8)
        ratio = (self.policy(batch.obs).log_prob(batch.action) - batch.log_prob).exp()
        gain = torch.minimum(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages)
        self.optimizer.zero_grad()
        ((self.value(batch.obs) - batch.returns) ** 2 - gain).mean().backward()
        for part in (self.actor, self.critic):
            nn.utils.clip_grad_norm_(part.parameters(), 0.5)
        self.optimizer.step()


@torch.no_grad()
def evaluate(agent: Agent, seed: int, episodes: int = 100) -> float:
    envs = gym.make_vec("CartPole-v1", episodes)
    obs, _ = envs.reset(seed=seed)
    returns, running = np.zeros(episodes), np.ones(episodes, bool)
    while running.any():
        obs, reward, terminated, truncated, _ = envs.step(agent.actor(torch.from_numpy(obs)).argmax(-1).numpy())
        returns += reward * running
        running &= ~(terminated | truncated)
    return returns.mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rollouts", type=int, default=200, help="the most rollouts to learn from")
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(args.seed)

    began, agent = time.perf_counter(), Agent()
    rollout = jr.RolloutBuffer(STEPS, ENVS, seed=args.seed)
    # A vector env spends the step after an episode's end on a reset. `record` leaves those steps out.
    envs = jr.record(gym.make_vec("CartPole-v1", ENVS), rollout)
    obs, _ = envs.reset(seed=args.seed)
    score, count = 0.0, 0
    with tqdm(range(1, args.rollouts + 1), unit="rollout") as progress:
        for count in progress:
            with torch.no_grad():
                while not rollout.full:
                    seen = torch.from_numpy(obs)
                    policy = agent.policy(seen)
                    action = policy.sample()
                    obs, *_ = envs.step(action.numpy(), value=agent.value(seen), log_prob=policy.log_prob(action))
                rollout.finish(agent.value, gamma=0.98, lam=0.95)
            for batch in rollout.minibatches(BATCH, EPOCHS):
                agent.learn(batch)

            if count % EVALUATE_EVERY == 0:
                score = evaluate(agent, args.seed + count)
                progress.set_postfix(mean_return=f"{score:.0f}")
                if score >= GOAL:
                    break
    print(f"Mean return {score:.1f} after {count} rollouts and {time.perf_counter() - began:.0f} s.")
    sys.exit(0 if score >= GOAL else f"The mean return didn't reach {GOAL}.")


if __name__ == "__main__":
    main()
