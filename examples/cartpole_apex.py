"""Ape-X on CartPole-v1: actors with their own epsilons and first priorities feed one prioritized learner.

Needs the `examples` extra, and the `ray` one for `--ray`. It stops once 100 greedy episodes have a mean return of 475.
"""

import argparse
import contextlib
import copy
import functools
import logging
import os
import signal
import sys
import time
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import torch
from local_ray import isolate, local_cluster
from torch import Tensor, nn

import jitreplay as jr

GOAL = 475
GAMMA = 0.99
BATCH = 128
WARM_UP = 1000  # env steps before learning starts
ENV_STEPS = 4  # per training step, over all actors
SEND_EVERY = 10  # training steps
EVALUATE_EVERY = 200
KILL_AT = 150


class DuelingQ(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("scale", torch.tensor([1.0, 1.0, 10.0, 1.0]))  # the pole's angle is small
        self.layers = nn.Sequential(nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 3))

    def forward(self, obs: Tensor) -> Tensor:
        value, advantages = self.layers(obs * self.scale).split([1, 2], -1)
        return value + advantages - advantages.mean(-1, keepdim=True)


class Actor(nn.Module):
    def __init__(self, q: nn.Module) -> None:
        super().__init__()
        self.q = q

    def forward(self, obs: Tensor) -> int:
        worker = jr.current_worker()
        epsilon = 0.4 ** (1 + 3 * worker.id / max(worker.count - 1, 1))
        self.values = self.q(obs)
        return int(worker.rng.integers(2) if worker.rng.random() < epsilon else self.values.argmax())

    def prioritize(self, step: dict[str, Any]) -> None:
        """A step's first priority is its one-step TD error under the actor's weights."""
        step["reward"] = -float(step["terminated"])  # the same best policy as 1 a step, but values needn't climb to 100
        later = 0.0 if step["terminated"] else float(self.q(torch.from_numpy(step["next_obs"])).max())
        step["priority"] = abs(step["reward"] + GAMMA * later - float(self.values[int(step["action"])]))


class Learner:
    def __init__(self) -> None:
        self.online = DuelingQ()
        self.target = copy.deepcopy(self.online).requires_grad_(False)
        self.optimizer = torch.optim.Adam(self.online.parameters(), lr=1e-3, fused=True)

    def learn(self, batch: jr.Batch) -> Tensor:
        """Take one step of double DQN, and return the TD errors."""
        with torch.no_grad():
            best = self.online(batch.next_obs).argmax(1, keepdim=True)
            goal = batch.reward + batch.discount * self.target(batch.next_obs).gather(1, best).squeeze(1)
        error = self.online(batch.obs).gather(1, batch.action[:, None]).squeeze(1) - goal
        self.optimizer.zero_grad()
        (batch.weights * error**2).mean().backward()
        nn.utils.clip_grad_norm_(self.online.parameters(), 10)
        self.optimizer.step()
        with torch.no_grad():
            for slow, fast in zip(self.target.parameters(), self.online.parameters(), strict=True):
                slow.lerp_(fast, 0.05)
        return error

    def evaluate(self, seed: int, episodes: int = 100) -> float:
        evaluation = jr.Collector(
            lambda: gym.make_vec("CartPole-v1", episodes),
            lambda obs: self.online(torch.from_numpy(obs)).argmax(-1),
            None,
            num_workers=0,
            episodes=episodes,
            seed=seed,
            log_every=None,
        )
        return evaluation.run()["episode_return"]


@contextlib.contextmanager
def open_buffer(args: argparse.Namespace) -> Iterator[jr.ReplayBuffer | jr.ShardedBuffer]:
    """The rate limit fixes the ratio of learning to acting, whatever the machine and its load."""
    env = gym.make("CartPole-v1")
    options = {
        "num_envs": args.actors,
        "sampler": jr.Prioritized(alpha=0.6, beta=0.4),
        "views": [jr.NStep(3, GAMMA)],
        "rate_limit": jr.RateLimit(BATCH / ENV_STEPS, WARM_UP, tolerance=400 * BATCH),
        "seed": args.seed,
    }
    if args.ray:
        with (
            local_cluster(),
            jr.ShardedBuffer.from_env(env, 100_000, num_shards=min(args.actors, 2), prefetch=64, **options) as buffer,
        ):
            yield buffer
    else:
        with jr.ReplayBuffer.from_env(env, 100_000, storage=jr.Shared(), **options) as buffer:
            yield buffer


def train(buffer: jr.ReplayBuffer | jr.ShardedBuffer, args: argparse.Namespace) -> float:
    learner, score = Learner(), 0.0
    actor, make_env = Actor(learner.online), functools.partial(gym.make, "CartPole-v1")
    options = {"num_workers": args.actors, "transform": actor.prioritize, "seed": args.seed}
    with jr.Collector(make_env, actor, buffer, **options) as collector:
        buffer.sample(BATCH)  # this waits for the warm-up, which isn't timed
        began = time.perf_counter()
        for update in range(1, args.updates + 1):
            batch = buffer.sample(BATCH)
            buffer.update_priorities(batch.ids, learner.learn(batch))
            if update % SEND_EVERY == 0:
                collector.update_policy(actor)
            if args.kill and update == KILL_AT:
                os.kill(collector.pids[0], signal.SIGKILL)
            if update % EVALUATE_EVERY == 0 and (score := learner.evaluate(args.seed + update)) >= args.goal:
                break
        seconds = time.perf_counter() - began
    print(f"Mean return {score:.1f} after {update:,} updates and {seconds:.0f} s ({update / seconds:.0f} a second).")
    return score


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--actors", type=int, default=2)
    parser.add_argument("--updates", type=int, default=40_000, help="the most training steps to take")
    parser.add_argument("--goal", type=float, default=GOAL, help="the mean return to stop at")
    parser.add_argument("--kill", action="store_true", help=f"kill an actor after {KILL_AT} training steps")
    parser.add_argument("--ray", action="store_true", help="keep the steps in shards on a private Ray cluster")
    args = parser.parse_args()
    if args.ray:
        isolate()
    logging.basicConfig(level=logging.INFO, format="%(message)s", stream=sys.stdout)  # the monitor's tables
    torch.set_num_threads(1)
    torch.manual_seed(args.seed)

    with open_buffer(args) as buffer:
        score = train(buffer, args)
    sys.exit(0 if score >= args.goal else f"The mean return didn't reach {args.goal:g}.")


if __name__ == "__main__":
    main()
