"""DQN on CartPole in the manner of CleanRL, with Stable-Baselines3's buffer. It needs the `sb3` extra."""

import argparse
import copy
import random

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3.common.buffers import ReplayBuffer
from stopwatch import Stopwatch
from torch import nn

BUFFER_SIZE = 10_000
BATCH_SIZE = 128
GAMMA = 0.99
LEARNING_STARTS = 500
TRAIN_FREQUENCY = 10
TARGET_FREQUENCY = 500


def train(steps: int, seed: int) -> Stopwatch:
    random.seed(seed)
    np.random.seed(seed)  # noqa: NPY002 (the buffer draws from it)
    torch.manual_seed(seed)
    envs = gym.vector.SyncVectorEnv(
        [lambda: gym.make("CartPole-v1")], autoreset_mode=gym.vector.AutoresetMode.SAME_STEP
    )
    envs.action_space.seed(seed)

    q_network = nn.Sequential(nn.Linear(4, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 2))
    target_network = copy.deepcopy(q_network).requires_grad_(False)
    optimizer = torch.optim.Adam(q_network.parameters(), lr=2.5e-4)
    spaces = envs.single_observation_space, envs.single_action_space
    rb = ReplayBuffer(BUFFER_SIZE, *spaces, "cpu", handle_timeout_termination=False)

    stopwatch, episodes = Stopwatch(), 0
    obs, _ = envs.reset(seed=seed)
    for global_step in stopwatch.steps(steps):
        if random.random() < max(0.05, 1 - 2 * global_step / steps):
            actions = envs.action_space.sample()
        else:
            with torch.no_grad():
                actions = q_network(torch.from_numpy(obs)).argmax(1).numpy()
        next_obs, rewards, terminations, truncations, infos = envs.step(actions)

        real_next_obs = next_obs.copy()
        for env in np.flatnonzero(terminations | truncations):
            real_next_obs[env] = infos["final_obs"][env]
            episodes += 1
        with stopwatch:
            rb.add(obs, real_next_obs, actions, rewards, terminations, infos)
        obs = next_obs

        if global_step >= LEARNING_STARTS and global_step % TRAIN_FREQUENCY == 0:
            with stopwatch:
                data = rb.sample(BATCH_SIZE)
            ahead = target_network(data.next_observations).amax(1, keepdim=True)
            goal = data.rewards + GAMMA * (1 - data.dones) * ahead
            loss = nn.functional.mse_loss(q_network(data.observations).gather(1, data.actions), goal)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        if global_step % TARGET_FREQUENCY == 0:
            target_network.load_state_dict(q_network.state_dict())

    print(f"{episodes:,} episodes ended in {steps:,} steps.")
    return stopwatch


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=0)
    torch.set_num_threads(1)
    print(train(**vars(parser.parse_args())))
