"""`ShardedBuffer` on a private Ray cluster: what Atari costs a shard and the wire, and a learner's rate on CartPole.

Costs are CPU time, which other work on the machine distorts less than it does the clock.

The Atari shard is on another node, and bytes on the wire are all that crossed loopback. On CartPole, two actors first
run flat out beside a learner that takes batches of 128. Then the Ape-X example runs for 2,000 updates, where its rate
limit fixes the actors' share of the work.
"""

import importlib.util
import itertools
import math
import multiprocessing
import re
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import gymnasium as gym
import numpy as np
import psutil
import torch

import jitreplay as jr
from benchmarks.atari import recording
from benchmarks.report import Report, figure, precise, reporting
from benchmarks.workload import sized
from examples.local_ray import isolate, local_cluster

GAME, BATCH = "ms_pacman", 512
STEPS, BATCHES, CALLS, IDLE_SECONDS = sized((4000, 30, 500, 3), (200, 2, 20, 0.2))
# The paper estimate's load: each actor's steps a second, the learner's batches a second, and the steps held.
ACTORS, ACTOR_RATE, LEARNER_RATE, CAPACITY = 360, 35, 19, 2_000_000
FLUSH_AFTER = 0.5
SMALL_BATCH = 128
KINDS = SHARED, RAY = "shared memory", "Ray"
TURNS, TURN_SECONDS, FIRST_STEPS, UPDATES = sized((3, 3.0, 5000, 2000), (1, 0.3, 300, 20))
OPTIONS = {"sampler": jr.Prioritized(), "views": [jr.NStep(3, gamma=0.99)], "seed": 0}


def cost(work: Callable[[], object], count: int, shard: int) -> list[float]:
    """CPU milliseconds for each of `count` things: in this process, in the shard's, and in the rest of Ray.

    After those come the bytes that crossed loopback. What is used when idle is taken off.
    """
    this = psutil.Process()
    groups = [[this], [psutil.Process(shard)], [each for each in this.children(recursive=True) if each.pid != shard]]

    def used() -> Any:
        seconds = [sum(sum(each.cpu_times()[:2]) for each in group if each.is_running()) for group in groups]
        sent = sum(each.bytes_sent for name, each in psutil.net_io_counters(pernic=True).items() if name[:2] == "lo")
        return np.array([*(1e3 * each for each in seconds), sent])

    def timed(call: Callable[[], object]) -> tuple[Any, float]:
        before, began = used(), time.perf_counter()
        call()
        return used() - before, time.perf_counter() - began

    (idle, rested), (busy, worked) = timed(lambda: time.sleep(IDLE_SECONDS)), timed(work)
    return (np.maximum(busy - idle * worked / rested, 0) / count).tolist()


def atari(report: Report) -> None:
    import ray

    steps = [step._asdict() for step in itertools.islice(recording(GAME), STEPS)]
    flag, each_block = jr.Field((), bool), math.ceil(ACTOR_RATE * FLUSH_AFTER)
    fields = {"obs": jr.Frames(4, compress=True, shape=(4, 84, 84), dtype="uint8"), "action": jr.Field((), "int64")}
    fields |= {"reward": jr.Field(), "terminated": flag, "truncated": flag}
    # On the other node, so that blocks and batches pass between two object stores.
    here = ray.get_runtime_context().get_node_id()
    away = {"label_selector": {"ray.io/node-id": f"!{here}"}}
    options = {"num_shards": 1, "num_envs": 1, "block": each_block, "actor_options": away, "prefetch": 2} | OPTIONS
    with jr.ShardedBuffer(STEPS, fields, **options) as buffer, buffer.writer(0) as writer:

        def add() -> None:
            for step in steps:
                writer.add(step, priority=1.0)
            writer.flush()

        def learn(batches: int) -> None:
            for _ in range(batches):
                batch = buffer.sample(BATCH)
                buffer.update_priorities(batch.ids, batch.reward + 1)
            buffer.flush()

        add(), learn(3)
        shard = buffer.stats()["shards"][0]["pid"]
        call = cost(lambda: [len(buffer) for _ in range(CALLS)], CALLS, shard)
        step, batch = cost(add, STEPS, shard), cost(lambda: learn(BATCHES), BATCHES, shard)
        held = buffer.stats()["nbytes"] / len(buffer)

    rows = [["an empty call", *call], [f"a step, in blocks of {each_block}", *step]]
    rows += [[f"a batch of {BATCH} and its update", *batch]]
    report.table(["CPU ms, on compressed Atari steps", "caller", "shard", "rest of Ray", "bytes on the wire"], rows)

    rate = ACTORS * ACTOR_RATE
    cores = {
        "an actor": ACTOR_RATE * step[0],
        "the shards' adds": rate * step[1],
        "their samples": LEARNER_RATE * batch[1],
        "the learner": LEARNER_RATE * batch[0],
        "the rest of Ray": rate * step[2] + LEARNER_RATE * batch[2],
    }
    report.say(
        f"{rate:,} steps and {LEARNER_RATE} batches a second would need these cores: "
        f"{', '.join(f'{who} {figure(ms / 1e3)}' for who, ms in cores.items())}. "
        f"The shards would take in {figure(8 * rate * step[3] / 1e9)} Gbit/s and the learner "
        f"{figure(8 * LEARNER_RATE * batch[3] / 1e9)}, and {CAPACITY:,} steps fill {figure(CAPACITY * held / 1e9)} GB."
    )


def network() -> torch.nn.Module:
    layers = [torch.nn.Linear(4, 128), torch.nn.ReLU(), torch.nn.Linear(128, 128), torch.nn.ReLU()]
    return torch.nn.Sequential(*layers, torch.nn.Linear(128, 2))


def act(writers: list[Any], turn: Any) -> None:
    """Play flat out, into the writer whose turn it is."""
    torch.set_num_threads(1)
    env, policy = gym.make("CartPole-v1"), network().requires_grad_(False)
    obs, _ = env.reset(seed=0)
    while (index := turn.value) >= 0:
        action = int(policy(torch.from_numpy(obs)).argmax())
        next_obs, reward, terminated, truncated, _ = env.step(action)
        step = {"obs": obs, "action": action, "reward": reward, "next_obs": next_obs, "priority": 1.0}
        writers[index].add(**step, terminated=terminated, truncated=truncated)
        obs = env.reset()[0] if terminated or truncated else next_obs
    for writer in writers:
        writer.close()


def flat_out() -> dict[str, list[Any]]:
    """Two actors with no rate limit and a double DQN learner, which take turns on shared memory and on two shards.

    Returns the learner's updates a second with each, and its CPU milliseconds for one.
    """
    env, options = gym.make("CartPole-v1"), {"num_envs": 2} | OPTIONS
    online, target = network(), network()
    optimizer = torch.optim.Adam(online.parameters())

    def learn(buffer: Any) -> None:
        batch = buffer.sample(SMALL_BATCH)
        with torch.no_grad():
            value = target(batch.next_obs).gather(1, online(batch.next_obs).argmax(1, keepdim=True))[:, 0]
        error = online(batch.obs).gather(1, batch.action[:, None])[:, 0] - batch.reward - batch.discount * value
        optimizer.zero_grad()
        (batch.weights * error**2).mean().backward()
        optimizer.step()
        buffer.update_priorities(batch.ids, error)

    context = multiprocessing.get_context("spawn")
    turn, totals = context.RawValue("i", 0), np.zeros((2, 3))
    with (
        jr.ReplayBuffer.from_env(env, 100_000, storage=jr.Shared(), **options) as shared,
        jr.ShardedBuffer.from_env(env, 100_000, num_shards=2, **options) as sharded,
    ):
        buffers = shared, sharded
        actors = [context.Process(target=act, args=([b.writer(i) for b in buffers], turn), daemon=True) for i in (0, 1)]
        for actor in actors:
            actor.start()
        for turn.value, buffer in enumerate(buffers):
            while len(buffer) < FIRST_STEPS or (
                buffer is sharded and not all(s["size"] for s in buffer.stats()["shards"].values())
            ):
                if not all(actor.is_alive() for actor in actors):
                    raise RuntimeError("an actor has died")
                time.sleep(0.1)
            for _ in range(sized(50, 2)):
                learn(buffer)
        for turn.value, buffer in [*enumerate(buffers)] * TURNS:
            began, cpu, count = time.perf_counter(), time.process_time(), 0
            while time.perf_counter() - began < TURN_SECONDS:
                learn(buffer)
                count += 1
            totals[turn.value] += count, time.perf_counter() - began, time.process_time() - cpu
        turn.value = -1
        for actor in actors:
            actor.join()
    rates, cpu_ms = totals[:, 0] / totals[:, 1], 1e3 * totals[:, 2] / totals[:, 0]
    return {name: [rate, precise(ms)] for name, rate, ms in zip(KINDS, rates, cpu_ms, strict=True)}


def apex() -> dict[str, list[float]]:
    """The example itself, for a fixed number of updates, with each kind of buffer in turn."""
    script, rates = Path(__file__).parent.parent / "examples/cartpole_apex.py", {name: [] for name in KINDS}
    for _, name in itertools.product(range(TURNS), rates):
        command = [sys.executable, script, "--goal", "inf", "--updates", str(UPDATES), *["--ray"] * (name == RAY)]
        done = subprocess.run(command, capture_output=True, text=True)  # it exits with 1, since it misses that goal
        if not (found := re.search(r"\((\d+) a second\)", done.stdout)):
            raise RuntimeError(f"the Ape-X example gave no rate:\n{done.stderr}")
        rates[name].append(float(found[1]))
    return rates


def show_cartpole(report: Report, flat: dict[str, list[Any]], example: dict[str, list[float]]) -> None:
    gain = report.at_least("Ape-X", median(example[RAY]) / median(example[SHARED]), 0.7)
    rows = [[name, *flat[name], ", ".join(map(figure, example[name])), gain if name == RAY else None] for name in KINDS]
    report.table(["updates a second on CartPole", "actors flat out", "CPU ms each", "runs of Ape-X", "ratio"], rows)


def main() -> None:
    isolate()
    torch.set_num_threads(1)
    with reporting("ray") as report:
        if importlib.util.find_spec("ray") is None:
            return report.skip("Ray", "ray can't be imported")
        with local_cluster(nodes=2, store_bytes=200 * 2**20):
            atari(report)
            flat = flat_out()
        show_cartpole(report, flat, apex())


if __name__ == "__main__":
    main()
