"""The time until a batch is on the device, under each transfer and the usual way. It needs no other library.

Run `python -m benchmarks.gpu`. Its targets are for a CUDA device; `--device cpu` only shows that every path runs.
"""

import argparse
import itertools
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

import jitreplay as jr
from benchmarks import workload
from benchmarks.harness import Call, seconds_per_call
from benchmarks.report import Report, reporting
from benchmarks.workload import sized

TRANSFERS = ("auto", "copy", "direct", "mirror")
USUAL, RESIDENT = "numpy take, then one copy per field (the usual way)", "plain device tensors and torch.randint"
CELLS = ("256", "4096", "32768", "Atari 32", "Atari 512")
TARGETS = {"auto": (1.5, 4, None, 3, 12), "direct": (1.5, 4, None, 3, 12), "mirror": (1.5, 4, None, 3, 40)}


class Bench:
    def __init__(self, report: Report, device: torch.device, scale: float, rounds: int) -> None:
        self.device, self.rounds = device, rounds
        self.steps, self.frames = int(workload.STEPS * scale), int(workload.STEPS * scale / 10)
        self.wait: Callable[[], None] = (
            partial(torch.cuda.synchronize, device) if device.type == "cuda" else lambda: None
        )
        self.rng, self.report = np.random.default_rng(0), report
        self.targets = report if device.type == "cuda" else Report()  # which nobody reads

    def race(self, calls: dict[str, Call]) -> dict[str, float]:
        """The median of interleaved rounds, waiting for the device after every call."""

        def seconds(call: Call, repeats: int) -> float:
            return seconds_per_call(lambda: (call(), self.wait()), repeats)

        repeats = {name: max(1, round(0.05 / min(seconds(call, 2), seconds(call, 2)))) for name, call in calls.items()}
        rounds = [{name: seconds(call, repeats[name]) for name, call in calls.items()} for _ in range(self.rounds)]
        return {name: 1e6 * statistics.median(each[name] for each in rounds) for name in calls}

    def buffer(self, data: workload.Columns, fields: Any = None, **options: Any) -> jr.ReplayBuffer:
        buffer = jr.ReplayBuffer(len(data["reward"]), fields, device=self.device, seed=0, **options)
        for start in range(0, buffer.capacity, 10_000):
            buffer.extend({name: column[start : start + 10_000] for name, column in data.items()})
        return buffer

    def cells(self, data: workload.Columns, sizes: tuple[int, ...], fields: Any = None) -> list[dict[str, float]]:
        count = len(data["reward"])
        samplers = {transfer: self.buffer(data, fields, transfer=transfer).sample for transfer in TRANSFERS}

        def usual(size: int) -> object:
            rows = self.rng.integers(count, size=size)
            taken = (column.take(rows, 0) if column.flags.c_contiguous else column[rows] for column in data.values())
            return [torch.from_numpy(column).to(self.device) for column in taken]

        def resident(size: int) -> object:
            rows = torch.randint(count, (size,), device=self.device)
            return [column[rows] for column in tensors]

        tensors = [] if fields else [torch.from_numpy(column).to(self.device) for column in data.values()]
        samplers = {USUAL: usual, **samplers} | ({RESIDENT: resident} if tensors else {})
        return [self.race({name: partial(sample, size) for name, sample in samplers.items()}) for size in sizes]

    def samples(self) -> None:
        frames = self.rng.integers(256, size=(self.frames + 4, 84, 84), dtype=np.uint8)
        stacks = np.moveaxis(np.lib.stride_tricks.sliding_window_view(frames, 4, 0), -1, 1)
        atari = workload.columns(self.frames) | {"obs": stacks[:-1], "next_obs": stacks[1:]}
        atari["action"] = self.rng.integers(18, size=self.frames)
        cells = self.cells(workload.columns(self.steps), (256, 4096, 32768))
        cells += self.cells(atari, (32, 512), {"obs": jr.Frames()})
        self.report.table(
            ["µs until it is on the device", *CELLS], ([name, *(cell.get(name) for cell in cells)] for name in cells[0])
        )
        for name, cell in zip(CELLS, cells, strict=True):
            peers = {peer: cell[peer] for peer in (USUAL, RESIDENT) if peer in cell}
            self.report.compare(f"a sample of {name} on the device, under auto", cell["auto"], peers)
        for transfer, targets in TARGETS.items():
            for name, cell, target in zip(CELLS, cells, targets, strict=True):
                if target is not None:
                    self.targets.at_least(
                        f"{transfer}: {name}, against the usual way", cell[USUAL] / cell[transfer], target
                    )

    def training(self, size: int = 4096) -> None:
        layers = [torch.nn.Linear(workload.OBS, 256), torch.nn.ReLU(), torch.nn.Linear(256, 256), torch.nn.ReLU()]
        network = torch.nn.Sequential(*layers, torch.nn.Linear(256, 1), torch.nn.Flatten(0)).to(self.device)
        optimizer, data = torch.optim.Adam(network.parameters()), workload.columns(self.steps)

        def learn(batch: Any, weights: torch.Tensor) -> torch.Tensor:
            with torch.no_grad():
                goal = batch["reward"] + 0.99 * ~batch["terminated"] * network(batch["next_obs"])
            error = network(batch["obs"]) - goal
            optimizer.zero_grad()
            (weights * error**2).mean().backward()
            optimizer.step()
            return error.detach()

        tensors = {name: torch.from_numpy(column).to(self.device) for name, column in data.items()}
        masses = torch.ones(self.steps, dtype=torch.float64, device=self.device)

        def resident() -> None:
            sums = masses.cumsum(0)
            points = torch.rand(size, dtype=torch.float64, device=self.device) * sums[-1]
            rows = torch.searchsorted(sums, points).clamp_(max=self.steps - 1)
            weights = masses[rows].float() ** -workload.BETA
            error = learn({name: column[rows] for name, column in tensors.items()}, weights / weights.max())
            masses[rows] = ((error.abs() + workload.EPS) ** workload.ALPHA).double()

        def ours(transfer: str, prefetch: int) -> Call:
            buffer = self.buffer(data, sampler=jr.Prioritized(), transfer=transfer)
            batches = buffer.batches(size, prefetch=prefetch)

            def step() -> None:
                batch = next(batches)
                buffer.update_priorities(batch.ids, learn(batch, batch.weights))

            return step

        peer = "device tensors, cumsum and searchsorted"
        calls = {f"{t}, prefetch={p}": ours(t, p) for t, p in itertools.product(("auto", "direct", "mirror"), (0, 1))}
        times = self.race({peer: resident, **calls})
        self.report.table(["µs", f"a prioritized training step of {size}"], times.items())
        self.targets.at_least(
            "a training step with prefetch, against cumsum", times[peer] / times["auto, prefetch=1"], 1
        )

    def adds(self, envs: int = 4096) -> None:
        step = {name: torch.from_numpy(column).to(self.device) for name, column in workload.columns(envs).items()}
        buffer, other = (jr.ReplayBuffer(max(self.steps, envs), num_envs=envs) for _ in range(2))
        by_field = lambda: other.add({name: value.cpu().numpy() for name, value in step.items()})  # noqa: E731
        times = self.race({"one transfer": lambda: buffer.add(step), "field by field": by_field})
        self.report.table(["µs", f"an add of {envs} envs"], times.items())
        self.targets.at_least("an add, against field by field", times["field by field"] / times["one transfer"], 1.5)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--scale", type=float, default=1, help="of the buffers: 1 million steps, and 100,000 of Atari")
    parser.add_argument("--rounds", type=int, default=sized(7, 1))
    args = parser.parse_args()
    is_cuda = args.device.type == "cuda"
    with reporting() as report:
        if is_cuda and not torch.cuda.is_available():
            return report.skip("the GPU benchmarks", "there is no CUDA device")
        report.say(f"Device: {torch.cuda.get_device_name(args.device) if is_cuda else args.device}.")
        bench = Bench(report, args.device, args.scale, args.rounds)
        for benchmark in (bench.samples, bench.training, bench.adds):
            benchmark()


if __name__ == "__main__":
    main()
