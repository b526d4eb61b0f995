"""Measurements that need a process of their own. Each prints its result as JSON."""

import json
import sys
import time

import psutil
import torch

import jitreplay as jr
from benchmarks import workload


def start() -> float:
    """Seconds from the end of the imports to the end of the first prioritized step."""
    began = time.perf_counter()
    buffer = jr.ReplayBuffer(workload.STEPS, sampler=jr.Prioritized())
    obs, action, reward, next_obs, terminated = workload.one_step()
    for _ in range(256):
        buffer.add(obs=obs, action=action, reward=reward, next_obs=next_obs, terminated=terminated)
    batch = buffer.sample(256)
    buffer.update_priorities(batch.ids, batch.weights)
    return time.perf_counter() - began


def memory(sampler: str) -> list[float]:
    """The growth of resident memory, in bytes a step, after each of ten laps of the ring."""
    data, errors = workload.columns(1000), torch.randn(256)

    def lap(buffer: jr.ReplayBuffer) -> None:
        for _ in range(buffer.capacity // 1000):
            buffer.extend(data, priority=data["reward"])
            buffer.update_priorities(buffer.sample(256).ids, errors)

    lap(jr.ReplayBuffer(2000, sampler=getattr(jr, sampler)()))  # load the kernels first
    before = psutil.Process().memory_info().rss
    buffer, laps = jr.ReplayBuffer(workload.STEPS, sampler=getattr(jr, sampler)()), []
    for _ in range(10):
        lap(buffer)
        laps.append((psutil.Process().memory_info().rss - before) / workload.STEPS)
    return laps


if __name__ == "__main__":
    print(json.dumps({"start": start, "memory": memory}[sys.argv[1]](*sys.argv[2:])))
