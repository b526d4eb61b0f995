"""A collector's worker on CartPole, with its monitor on, beside a bare loop of the same policy and env.

They take turns, and the bare loop stores nothing. The cheaper the policy, the more the add shows.
"""

import functools
import os
import signal
import time
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

import jitreplay as jr
from benchmarks.report import reporting
from benchmarks.workload import STEPS, sized

ROUNDS, _ROUND_SECONDS = sized((15, 0.25), (2, 0.05))

make_env = functools.partial(gym.make, "CartPole-v1")


class Greedy(nn.Sequential):
    def forward(self, obs: Tensor) -> int:
        return int(super().forward(obs).argmax())


def policies() -> dict[str, Callable[[Any], int]]:
    first, second = (np.random.default_rng(0).normal(size=shape).astype(np.float32) for shape in ((4, 64), (64, 2)))
    torch.manual_seed(0)
    return {
        "a rule": lambda obs: int(obs[2] + obs[3] > 0),
        "a numpy network": lambda obs: int((np.maximum(obs @ first, 0) @ second).argmax()),
        "a torch network": Greedy(nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 2)),
    }


@torch.no_grad()
def bare_rate(env: gym.Env[Any, Any], policy: Callable[[Any], int]) -> float:
    """It stores nothing, and times nothing but the whole."""
    act = (lambda obs: policy(torch.from_numpy(obs))) if isinstance(policy, nn.Module) else policy
    obs, steps, began = env.reset()[0], 0, time.perf_counter()
    while (seconds := time.perf_counter() - began) < _ROUND_SECONDS:
        for _ in range(100):
            obs, _, terminated, truncated, _ = env.step(act(obs))
            if terminated or truncated:
                obs = env.reset()[0]
        steps += 100
    return steps / seconds


def worker_rate(collector: jr.Collector) -> float:
    """The worker runs only in its turn, so that neither side has the other beside it."""
    before, began = collector.stats()["steps"], time.perf_counter()
    os.kill(collector.pids[0], signal.SIGCONT)
    time.sleep(_ROUND_SECONDS)
    os.kill(collector.pids[0], signal.SIGSTOP)
    return (collector.stats()["steps"] - before) / (time.perf_counter() - began)


def rates(policy: Callable[[Any], int]) -> tuple[float, float]:
    """Steps a second in the best round of the bare loop, and of the worker."""
    env = make_env()
    with (
        jr.ReplayBuffer.from_env(env, STEPS, sampler=jr.Prioritized(), storage=jr.Shared()) as buffer,
        jr.Collector(make_env, policy, buffer, num_workers=1, seed=0, log_every=1) as collector,
    ):
        collector.collect(100)
        try:
            worker, bare = zip(*((worker_rate(collector), bare_rate(env, policy)) for _ in range(ROUNDS)), strict=True)
        finally:
            os.kill(collector.pids[0], signal.SIGCONT)
    return max(bare), max(worker)


def main() -> None:
    torch.set_num_threads(1)
    with reporting("gymnasium") as report:
        rows = []
        for name, policy in policies().items():
            bare, worker = rates(policy)
            share = report.at_least(name, 100 * worker / bare, 70, "%")
            rows.append([name, bare, worker, share])
        report.table(["steps a second", "bare loop", "worker", "share"], rows)


if __name__ == "__main__":
    main()
