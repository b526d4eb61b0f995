"""The core's speed beside every peer, and its memory, scaling and start-up."""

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
    for name in OURS:
        report.at_least(f"{name}: uniform 256, against the deque", cells[1].times["deque"] / cells[1].times[name], 250)


def adds(report: Report) -> None:
    obs, action, reward, next_obs, terminated = workload.one_step()
    data = workload.columns(workload.STEPS)

    def add_one(buffer: jr.ReplayBuffer) -> Call:
        buffer.extend(data)
        return lambda: buffer.add(obs=obs, action=action, reward=reward, next_obs=next_obs, terminated=terminated)

    calls = {sampler: add_one(jr.ReplayBuffer(workload.STEPS, sampler=sampler)) for sampler in SAMPLERS}
    times = race({None: Numpy(data).add, **calls})
    for sampler in SAMPLERS:
        report.at_most(f"add under {type(sampler).__name__}, over numpy's time", times[sampler] / times[None], 2)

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
    for name, allowance in (("Uniform", 0), ("Prioritized", 32)):
        laps = in_new_process("benchmarks.footprint", "memory", name)
        report.result.facts[f"bytes under {name}"] = max(laps)
        limit = 1.05 * workload.STEP_BYTES + allowance
        report.at_most(f"resident memory a step under {name} ({workload.STEP_BYTES} raw)", max(laps), limit, " B")
        report.at_most(f"growth from lap 1 to lap 10 under {name}", 100 * (laps[-1] / laps[0] - 1), 1, "%")


def start_up(report: Report) -> None:
    with tempfile.TemporaryDirectory() as cache:
        cold, warm = (in_new_process("benchmarks.footprint", "start", NUMBA_CACHE_DIR=cache) for _ in range(2))
    report.at_most("first prioritized step after the imports, cold cache", cold, 8, " s")
    report.at_most("first prioritized step after the imports, warm cache", warm, 1, " s")


def main() -> None:
    with reporting(*PACKAGES) as report:
        report.result.facts |= {"steps": workload.STEPS, "raw bytes": workload.STEP_BYTES}
        for benchmark in (against_peers, adds, scaling, memory, start_up):
            benchmark(report)


if __name__ == "__main__":
    main()
