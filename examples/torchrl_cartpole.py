"""TorchRL's collector and DQN loss on CartPole-v1, with prioritized 3-step returns from jitreplay.

Needs the `examples` and `torchrl` extras. It stops once 20 greedy episodes have a mean return of 475.
"""

import argparse
import sys
import time

import gymnasium as gym
import numpy as np
import torch
from tensordict.nn import TensorDictSequential
from torch import nn
from torchrl.collectors import Collector
from torchrl.envs import GymEnv
from torchrl.modules import EGreedyModule, QValueActor
from torchrl.objectives import DQNLoss, SoftUpdate

import jitreplay as jr
from jitreplay.adapters.torchrl import ReplayBuffer

GOAL = 475
GAMMA = 0.99
WARM_UP = 1000  # env steps before learning starts
FRAMES = 100  # env steps in each of the collector's batches
UPDATES = 25  # training steps after each
EVALUATE_EVERY = 1000  # env steps


@torch.no_grad()
def evaluate(network: nn.Module, seed: int, episodes: int = 20) -> float:
    envs = gym.make_vec("CartPole-v1", episodes)
    obs, _ = envs.reset(seed=seed)
    returns, running = np.zeros(episodes), np.ones(episodes, bool)
    while running.any():
        obs, reward, terminated, truncated, _ = envs.step(network(torch.from_numpy(obs)).argmax(-1).numpy())
        returns += reward * running
        running &= ~(terminated | truncated)
    return returns.mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=60_000, help="the most env steps to take")
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(args.seed)

    began, env = time.perf_counter(), GymEnv("CartPole-v1")
    env.set_seed(args.seed)
    network = nn.Sequential(nn.Linear(4, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 2))
    actor = QValueActor(network, in_keys=["observation"], spec=env.action_spec)
    explore = EGreedyModule(env.action_spec, eps_end=0.05, annealing_num_steps=5000)
    loss = DQNLoss(actor, action_space=env.action_spec, double_dqn=True)
    loss.make_value_estimator(gamma=GAMMA)
    optimizer, target = torch.optim.Adam(loss.parameters(), lr=1e-3), SoftUpdate(loss, tau=0.05)

    buffer = ReplayBuffer(
        100_000, batch_size=128, loss=loss, sampler=jr.Prioritized(), views=[jr.NStep(3, GAMMA)], seed=args.seed
    )
    policy = TensorDictSequential(actor, explore)
    collector = Collector(
        env, policy, frames_per_batch=FRAMES, total_frames=args.steps, auto_register_policy_transforms=False
    )
    score = 0.0
    for data in collector:
        buffer.extend(data)
        explore.step(FRAMES)
        steps = buffer.write_count
        if steps <= WARM_UP:
            continue
        buffer.beta = 0.4 + 0.6 * steps / args.steps
        for _ in range(UPDATES):
            sample = buffer.sample()
            optimizer.zero_grad()
            loss(sample)["loss"].backward()
            nn.utils.clip_grad_norm_(loss.parameters(), 10)
            optimizer.step()
            target.step()
            buffer.update_tensordict_priority(sample)
        if steps % EVALUATE_EVERY == 0:
            score = evaluate(network, args.seed + steps)
            print(f"{steps:,} steps: {score:.1f}", flush=True)
            if score >= GOAL:
                break
    collector.shutdown()
    print(f"Mean return {score:.1f} after {buffer.write_count:,} steps and {time.perf_counter() - began:.0f} s.")
    sys.exit(0 if score >= GOAL else f"The mean return didn't reach {GOAL}.")


if __name__ == "__main__":
    main()
