"""Stable-Baselines3's SAC on Pendulum-v1. Only `replay_buffer_class=` differs from a script for the library alone.

Needs the `sb3` extra. It stops once 100 greedy episodes have a mean return of -200.
"""

import argparse
import sys
import time

import torch
from stable_baselines3 import SAC
from stable_baselines3.common.callbacks import EvalCallback, StopTrainingOnRewardThreshold
from stable_baselines3.common.env_util import make_vec_env

from jitreplay.adapters.sb3 import ReplayBuffer

GOAL = -200
EVALUATE_EVERY = 500  # env steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=20_000, help="the most env steps to take")
    args = parser.parse_args()
    torch.set_num_threads(1)

    began = time.perf_counter()
    model = SAC(
        "MlpPolicy",
        "Pendulum-v1",
        replay_buffer_class=ReplayBuffer,
        learning_rate=2e-3,
        batch_size=128,
        gamma=0.98,
        tau=0.02,
        policy_kwargs={"net_arch": [64, 64]},
        seed=args.seed,
    )
    evaluation = EvalCallback(
        make_vec_env("Pendulum-v1", 100, seed=args.seed + 1),
        callback_on_new_best=StopTrainingOnRewardThreshold(GOAL),
        n_eval_episodes=100,
        eval_freq=min(EVALUATE_EVERY, args.steps),
    )
    model.learn(args.steps, evaluation)
    score = evaluation.last_mean_reward
    print(f"Mean return {score:.1f} after {model.num_timesteps:,} steps and {time.perf_counter() - began:.0f} s.")
    sys.exit(0 if score >= GOAL else f"The mean return didn't reach {GOAL}.")


if __name__ == "__main__":
    main()
