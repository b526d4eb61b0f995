"""The core's speed beside every peer, and its memory, scaling and start-up."""

import itertools
import tempfile
from functools import partial
from typing import Any

import torch

import jitreplay as jr
from benchmarks import workload
from benchmarks.harness import Call, Targets, build, describe_machine, in_new_process, race, table
from benchmarks.peers.core import OURS, PACKAGES, PEERS, Numpy

SIZES = (32, 256, 4096)
SAMPLERS = (jr.Uniform(), jr.Prioritized(), jr.Ranked(), jr.Epochs())
TARGETS = {"sample": (1, 2, 2), "step": (2.5, 4, 3.5)}


def against_peers(targets: Targets) -> None:
    data = workload.columns(workload.STEPS)
    contenders = build({name: partial(make, data) for name, make in (OURS | PEERS).items()})
    cells: list[tuple[str, tuple[Any, ...]]] = [("sample", (n,)) for n in SIZES]
    cells += [("step", (n, torch.randn(n))) for n in SIZES]
    cells += [("add", ())]
    times = [
        race({name: partial(getattr(each, call), *args) for name, each in contenders.items() if hasattr(each, call)})
        for call, args in cells
    ]
    header = ["µs per call", *(f"uniform {n}" for n in SIZES), *(f"prioritized {n}" for n in SIZES), "add"]
    table(header, ([name, *(cell.get(name) for cell in times)] for name in contenders))

    for (call, args), cell in zip(cells[:-1], times, strict=False):
        if peers := [name for name in cell if name in PEERS]:
            best = min(peers, key=cell.__getitem__)
            what = f"{'uniform sample' if call == 'sample' else 'prioritized step'} of {args[0]}, against {best}"
            targets.at_least(what, cell[best] / cell["jitreplay"], TARGETS[call][SIZES.index(args[0])])
    for name in OURS:
        targets.at_least(f"{name}: sample of 256, against the deque", times[1]["deque"] / times[1][name], 250)


def adds(targets: Targets) -> None:
    obs, action, reward, next_obs, terminated = workload.one_step()
    data = workload.columns(workload.STEPS)

    def add_one(buffer: jr.ReplayBuffer) -> Call:
        buffer.extend(data)
        return lambda: buffer.add(obs=obs, action=action, reward=reward, next_obs=next_obs, terminated=terminated)

    calls = {sampler: add_one(jr.ReplayBuffer(workload.STEPS, sampler=sampler)) for sampler in SAMPLERS}
    times = race({None: Numpy(data).add, **calls})
    for sampler in SAMPLERS:
        targets.at_most(f"add under {type(sampler).__name__}, over numpy's time", times[sampler] / times[None], 3)

    envs, rows = 4096, workload.STEPS // 4096
    step, arrays, cursor = workload.columns(envs), workload.columns(rows, envs), itertools.cycle(range(rows))

    def assign() -> None:
        i = next(cursor)
        for name, value in step.items():
            arrays[name][i] = value

    buffer = jr.ReplayBuffer(rows * envs, num_envs=envs, sampler=jr.Prioritized())
    buffer.extend(arrays)
    times = race({None: assign, buffer.sampler: lambda: buffer.add(**step)})
    targets.at_most("add of 4,096 envs, over numpy's time", times[buffer.sampler] / times[None], 3)


def scaling(targets: Targets) -> None:
    data, errors = workload.columns(100_000), torch.randn(256)

    def stepper(steps: int) -> Call:
        buffer = jr.ReplayBuffer(steps, sampler=jr.Prioritized(), seed=0)
        for _ in range(steps // 100_000):
            buffer.extend(data)

        def step() -> object:
            batch = buffer.sample(256)
            buffer.update_priorities(batch.ids, errors)
            return batch, batch.weights

        return step

    small, large = race({steps: stepper(steps) for steps in (100_000, 10_000_000)}).values()
    targets.at_most("prioritized step of 256 at 10 million steps, over 100,000", large / small, 4)


def memory(targets: Targets) -> None:
    for name, allowance in (("Uniform", 0), ("Prioritized", 32)):
        laps = in_new_process("benchmarks.footprint", "memory", name)
        limit = 1.05 * workload.STEP_BYTES + allowance
        targets.at_most(f"resident memory a step under {name} ({workload.STEP_BYTES} raw)", max(laps), limit, " B")
        targets.at_most(f"growth from lap 1 to lap 10 under {name}", 100 * (laps[-1] / laps[0] - 1), 1, "%")


def start_up(targets: Targets) -> None:
    with tempfile.TemporaryDirectory() as cache:
        cold, warm = (in_new_process("benchmarks.footprint", "start", NUMBA_CACHE_DIR=cache) for _ in range(2))
    targets.at_most("first prioritized step after the imports, cold cache", cold, 8, " s")
    targets.at_most("first prioritized step after the imports, warm cache", warm, 1, " s")


def main() -> None:
    describe_machine(*PACKAGES)
    targets = Targets()
    for benchmark in (against_peers, adds, scaling, memory, start_up):
        benchmark(targets)
    targets.report()


if __name__ == "__main__":
    main()
