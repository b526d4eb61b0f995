"""A step of add, sample and update beside the best hand-written buffer: in a training loop, and back to back.

A step includes reading the batch's tensors. In training, a critic with two layers of 256 and a target network takes a
step of Adam between the calls, so the buffer finds its code and data out of the caches. The hand-written buffer is the
faster of numpy arrays and packed rows, under priorities with the Rust `sumtree` package, and it checks nothing.
Everyone first draws a quarter of the steps untimed. Times are medians of 21 interleaved rounds, on one torch thread.

Two limits lie behind the misses. A sample of one row takes over 3 µs, most of it to make and free seven tensors, where
a hand-written uniform buffer makes five, since it has no `ids` and `weights`. And after a network's step, each call
fetches its code and the interpreter's from memory again, and takes about three times as long as back to back.
"""

import time
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any, NamedTuple

import torch
from torch import Tensor

import jitreplay as jr
from benchmarks import workload
from benchmarks.harness import best_ways, frozen_heap, read_every_page
from benchmarks.learners import Critic
from benchmarks.peers.core import Numpy, NumpyPacked, RustSumTree
from benchmarks.report import US, Cell, Report, reporting
from benchmarks.workload import ALPHA, BETA, EPS, Columns, sized

ROUNDS, TRAINING_STEPS, ROWS_A_ROUND = sized((21, 15, 40_000), (1, 1, 4_200))
TRAINING, BACK_TO_BACK, PEER = "in training", "back to back", "hand-written"
TARGETS = {
    (TRAINING, "uniform"): {32: 2.5, 256: 2},
    (TRAINING, "prioritized"): {32: 4, 256: 3.5},
    (BACK_TO_BACK, "uniform"): {32: 2, 256: 1.5, 4096: 1.3},
    (BACK_TO_BACK, "prioritized"): {32: 4, 256: 4.5, 4096: 4.5},
}

Learn = Callable[[Any, Tensor | None], Tensor]


class Calls(NamedTuple):
    """With an `update`, `draw` gives the weights and the rows too."""

    add: Callable[..., object]
    draw: Callable[[int], Any]
    update: Callable[[Any, Tensor], object] | None = None


def uniform(data: Columns) -> dict[str, Callable[[], Calls]]:
    def ours() -> Calls:
        buffer = jr.ReplayBuffer(len(data["obs"]), seed=0)
        buffer.extend(data)

        def draw(n: int) -> Any:
            batch = buffer.sample(n)
            return batch.obs, batch.action, batch.reward, batch.next_obs, batch.terminated

        return Calls(buffer.add, draw)

    def peer(store: type[Numpy]) -> Calls:
        made = store(data)
        return Calls(made.add, made.sample)

    return {US: ours, PEER: partial(peer, Numpy), f"{PEER} / packed rows": partial(peer, NumpyPacked)}


def prioritized(data: Columns) -> dict[str, Callable[[], Calls]]:
    def ours() -> Calls:
        buffer = jr.ReplayBuffer(len(data["obs"]), sampler=jr.Prioritized(ALPHA, BETA, EPS), seed=0)
        buffer.extend(data)

        def draw(n: int) -> Any:
            batch = buffer.sample(n)
            return (batch.obs, batch.action, batch.reward, batch.next_obs, batch.terminated), batch.weights, batch.ids

        return Calls(buffer.add, draw, buffer.update_priorities)

    def peer(store: type[Numpy]) -> Calls:
        made = RustSumTree(data, store)
        return Calls(made.push, made.draw, made.update)

    return {US: ours, PEER: partial(peer, Numpy), f"{PEER} / packed rows": partial(peer, NumpyPacked)}


def time_steps(calls: Calls, n: int, learn: Learn, steps: int) -> float:
    """The mean microseconds that a step spends in the buffer."""
    (add, draw, update), clock = calls, time.perf_counter
    obs, action, reward, next_obs, terminated = workload.one_step()
    inside, weights, rows = 0.0, None, None
    for _ in range(steps):
        start = clock()
        add(obs=obs, action=action, reward=reward, next_obs=next_obs, terminated=terminated)
        if update is None:
            batch = draw(n)
        else:
            batch, weights, rows = draw(n)
        inside += clock() - start
        errors = learn(batch, weights)
        if update is not None:
            start = clock()
            update(rows, errors)
            inside += clock() - start
    return 1e6 * inside / steps


def race_steps(contenders: dict[str, Calls], n: int, setting: str) -> dict[str, float]:
    errors = torch.rand(n) + 0.01
    learn: Learn = Critic() if setting == TRAINING else lambda batch, weights: errors
    steps = TRAINING_STEPS if setting == TRAINING else ROWS_A_ROUND // (n + 100)
    with frozen_heap():
        for calls in contenders.values():
            time_steps(calls, n, learn, 3)
        rounds = [[time_steps(calls, n, learn, steps) for calls in contenders.values()] for _ in range(ROUNDS)]
    return best_ways(dict(zip(contenders, map(median, zip(*rounds, strict=True)), strict=True)))


def measure(report: Report) -> None:
    data, tables = workload.columns(workload.STEPS), {TRAINING: [], BACK_TO_BACK: []}
    contenders = {kind.__name__: report.build(kind(data)) for kind in (uniform, prioritized)}
    for (setting, kind), targets in TARGETS.items():
        for calls in contenders[kind].values():
            read_every_page(calls.draw)
        for n, target in targets.items():
            cell = Cell(f"{setting}: {kind} {n}", race_steps(contenders[kind], n, setting))
            tables[setting].append([f"{kind} {n}", cell.times[US], cell.times.get(PEER), report.judge(cell, target)])
    for setting, rows in tables.items():
        report.table([f"µs {setting}", US, PEER, "speed-up"], rows)


def main() -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    with reporting("sumtree") as report:
        measure(report)


if __name__ == "__main__":
    main()
