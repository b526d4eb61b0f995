"""The core's speed beside every peer, and its memory, scaling and start-up.

The buffers are full of the standard steps, and everyone first draws a quarter of them untimed. A prioritized step is a
sample, its weights and ids, and the update. "Packed rows" keeps a step in one row of float32, and returns strided views
of one gather, where jitreplay returns contiguous tensors. The deque's add keeps references and copies nothing. Memory
is the growth of a fresh process's resident size, with priorities given to every add. The first step's time starts after
the imports.

A peer with several good ways to call it races in all of them. Hand-written numpy draws rows from scaled floats, and
takes them unchecked into new or reused memory. TorchRL's C++ tree is rebuilt against the installed torch. Stable-
Baselines3 skips its second copy of a batch, and Tianshou its `Batch`. Flashbax's calls are jitted, donate their state
and are waited for.

From a batch of 256 up, about half of a uniform sample or more is spent waiting for rows, which limits its speed-up.
"""

import itertools
import tempfile
from functools import partial
from typing import Any

import torch

import jitreplay as jr
from benchmarks import workload
from benchmarks.harness import Call, bare_copy, best_ways, floor_of, in_new_process, race, read_every_page
from benchmarks.peers.core import OURS, OVERWRITING, PACKAGES, PEERS, Numpy, NumpyOverwriting, NumpyReusing, Torch, step
from benchmarks.report import FLOOR, US, Cell, Report, reporting
from benchmarks.workload import SIZES, sized

SAMPLERS = (jr.Uniform(), jr.Prioritized(), jr.Ranked(), jr.Epochs())
TARGETS = {
    f"{kind} {n}": target
    for kind, targets in (("uniform", (1.5, 3, 3)), ("prioritized", (3.5, 6, 6)))
    for n, target in zip(SIZES, targets, strict=True)
}
SAME_ADD = (NumpyReusing, NumpyOverwriting, Torch)  # their add is that of `Numpy`
FEW, MANY = sized((100_000, 10_000_000), (5_000, 20_000))


def against_peers(report: Report) -> None:
    data = workload.columns(workload.STEPS)
    contenders = report.build({name: partial(make, data) for name, make in (OURS | PEERS).items()})

    def offering(method: str) -> list[tuple[str, Any]]:
        return [(name, each) for name, each in contenders.items() if hasattr(each, method)]

    def cell(label: str, calls: dict[str, Call], floor: Call | None = None) -> Cell:
        return Cell(label, best_ways(race({FLOOR: floor or floor_of(calls[US]()), **calls})), [OVERWRITING])

    for method in ("sample", "draw"):
        for _, each in offering(method):
            read_every_page(getattr(each, method))
    cells = [cell(f"uniform {n}", {name: partial(each.sample, n) for name, each in offering("sample")}) for n in SIZES]
    for n in SIZES:
        errors = torch.randn(n)
        cells += [cell(f"prioritized {n}", {name: partial(step, each, n, errors) for name, each in offering("draw")})]
    adders = {name: each.add for name, each in offering("add") if not isinstance(each, SAME_ADD)}
    cells += [cell("add", adders, bare_copy(workload.STEP_BYTES))]
    report.races("µs per call", cells, TARGETS)
    times = cells[1].times
    gains = {name: report.at_least(f"against the deque: {name}", times["deque"] / times[name], 250) for name in OURS}
    report.say(f"Against the deque at 256 (≥ 250×): {report.listed(gains)}.")


def adds(report: Report) -> None:
    obs, action, reward, next_obs, terminated = workload.one_step()
    data = workload.columns(workload.STEPS)

    def add_one(buffer: jr.ReplayBuffer) -> Call:
        buffer.extend(data)
        return lambda: buffer.add(obs=obs, action=action, reward=reward, next_obs=next_obs, terminated=terminated)

    calls = {sampler: add_one(jr.ReplayBuffer(workload.STEPS, sampler=sampler)) for sampler in SAMPLERS}
    times = race({None: Numpy(data).add, **calls})
    ratios = {type(sampler).__name__: times[sampler] / times[None] for sampler in SAMPLERS}
    targets = {name: report.at_most(f"add: under {name}", ratio, 2) for name, ratio in ratios.items()}
    report.say(f"An add over numpy's time (≤ 2×): {report.listed(targets)}.")

    envs, rows = 4096, workload.STEPS // 4096
    values, arrays, cursor = workload.columns(envs), workload.columns(rows, envs), itertools.cycle(range(rows))

    def assign() -> None:
        i = next(cursor)
        for name, value in values.items():
            arrays[name][i] = value

    buffer = jr.ReplayBuffer(rows * envs, num_envs=envs, sampler=jr.Prioritized())
    buffer.extend(arrays)
    times = race({None: assign, buffer.sampler: lambda: buffer.add(**values)})
    report.at_most("add of 4,096 envs, over numpy's time", times[buffer.sampler] / times[None], 3)


def scaling(report: Report) -> None:
    data, errors = workload.columns(FEW), torch.randn(256)

    def stepper(steps: int) -> Call:
        buffer = jr.ReplayBuffer(steps, sampler=jr.Prioritized(), seed=0)
        for _ in range(steps // FEW):
            buffer.extend(data)

        def call() -> object:
            batch = buffer.sample(256)
            buffer.update_priorities(batch.ids, errors)
            return batch, batch.weights

        return call

    small, large = race({steps: stepper(steps) for steps in (FEW, MANY)}).values()
    report.at_most(f"prioritized step of 256 at {MANY:,} steps, over {FEW:,}", large / small, 4)


def memory(report: Report) -> None:
    laps = {name: in_new_process("benchmarks.footprint", "memory", name) for name in ("Uniform", "Prioritized")}
    report.result.bytes_a_step = {US: max(laps["Uniform"]), "numpy arrays": workload.STEP_BYTES}
    rows = []
    for (name, sizes), allowance in zip(laps.items(), (0, 32), strict=True):
        size = report.at_most(f"memory: {name}", max(sizes), 1.05 * workload.STEP_BYTES + allowance, "")
        rows.append([name, size, report.at_most(f"growth: {name}", 100 * (sizes[-1] / sizes[0] - 1), 1, "%")])
    report.table(["", "resident bytes a step", "growth over ten laps"], rows)


def start_up(report: Report) -> None:
    with tempfile.TemporaryDirectory() as cache:
        cold, warm = (in_new_process("benchmarks.footprint", "start", NUMBA_CACHE_DIR=cache) for _ in range(2))
    report.at_most("first prioritized step, compiling", cold, 8, " s")
    report.at_most("first prioritized step, cached", warm, 1, " s")


def main() -> None:
    with reporting(*PACKAGES) as report:
        for benchmark in (against_peers, adds, scaling, memory, start_up):
            benchmark(report)


if __name__ == "__main__":
    main()
