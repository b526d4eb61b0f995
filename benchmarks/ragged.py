"""Fields that vary in length: samples and adds beside lists of tensors, memory after ten laps, and `pack`.

A row has three fields of 4-byte numbers, with one log-normal length (sigma 0.8) of at most 16,384. There are 100,000
rows at a mean length of 30, and 20,000 at 1,000. The peers join a batch with `torch.cat` or `pad_sequence`, and their
adds keep references and copy nothing. The floor is the copy alone. Memory is the growth of a fresh process. Its limit
is 16 MB and 32 bytes a value, plus 1.25 times what is held for resident memory, or twice the most that was held for
address space. `pack` has a budget of 16,384.
"""

import json
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import psutil
import torch

import jitreplay as jr
from benchmarks.harness import bare_copy, in_new_process, race
from benchmarks.peers.ragged import BATCH, DTYPES, FIELDS, MAX_LENGTH, PACKAGES, Ours, Row, TensorLists, TorchRL
from benchmarks.report import FLOOR, US, Cell, Report, reporting
from benchmarks.workload import sized

SHORT, LONG = 30, 1000  # mean lengths
SIGMA = 0.8  # of a length's logarithm
ROWS = sized({SHORT: 100_000, LONG: 20_000}, {SHORT: 500, LONG: 500})
TARGETS = {(SHORT, "values"): 5, (SHORT, "padded"): 10, (LONG, "values"): 1.5, (LONG, "padded"): 2}
CONTENDERS = {US: Ours, "lists of tensors": TensorLists, "TorchRL's ListStorage": TorchRL}
ENTRY_BYTES = sum(np.dtype(dtype).itemsize for dtype in DTYPES.values())
LAPS, CHUNK = 10, 100  # a chunk is the rows of one `extend`
PACKED = sized(100_000, 1000)
MB = 1e6


def draw_lengths(rng: np.random.Generator, mean: float, count: int) -> np.ndarray:
    return rng.lognormal(np.log(mean) - SIGMA**2 / 2, SIGMA, count).round().clip(1, MAX_LENGTH).astype(np.int64)


def make_rows(mean: int) -> list[Row]:
    lengths = draw_lengths(np.random.default_rng(0), mean, ROWS[mean]).tolist()
    dtypes = {name: getattr(torch, dtype) for name, dtype in DTYPES.items()}
    return [{name: torch.ones(length, dtype=dtype) for name, dtype in dtypes.items()} for length in lengths]


def against_peers(report: Report) -> None:
    samples, targets, adds = [], {}, []
    for mean in ROWS:
        rows = make_rows(mean)
        contenders = report.build({name: partial(make, rows) for name, make in CONTENDERS.items()})
        for form in ("values", "padded"):
            calls = {name: getattr(each, form) for name, each in contenders.items()}
            nbytes = np.mean([sum(tensor.nbytes for tensor in calls[US]()) for _ in range(50)])
            samples.append(Cell(f"{form}, mean length {mean:,}", race({FLOOR: bare_copy(int(nbytes)), **calls})))
            targets[samples[-1].label] = TARGETS[mean, form]
        calls = {name: each.add for name, each in contenders.items()}
        adds.append(Cell(f"add, mean length {mean:,}", race({FLOOR: bare_copy(mean * ENTRY_BYTES), **calls})))
    report.races(f"µs per sample of {BATCH}", samples, targets)
    report.races("µs per add", adds, {})


def footprint(first: int, last: int) -> dict[str, int]:
    """Bytes after ten laps, in which the mean length moves from `first` to `last` in even steps."""
    rng, capacity = np.random.default_rng(0), ROWS[first]
    source = {name: np.ones(CHUNK * MAX_LENGTH, dtype) for name, dtype in DTYPES.items()}

    def lap(buffer: jr.ReplayBuffer, mean: float) -> int:
        """Returns the bytes that are then held."""
        entries = 0
        for _ in range(buffer.capacity // CHUNK):
            lengths = draw_lengths(rng, mean, CHUNK)
            buffer.extend({name: jr.RaggedArray(data[: lengths.sum()], lengths) for name, data in source.items()})
            entries += int(lengths.sum())
        buffer.sample(BATCH)
        return entries * ENTRY_BYTES

    lap(jr.ReplayBuffer(CHUNK, FIELDS), first)  # load the kernels first
    before = psutil.Process().memory_info()
    buffer = jr.ReplayBuffer(capacity, FIELDS, seed=0)
    held = [lap(buffer, mean) for mean in np.linspace(first, last, LAPS)]
    after = psutil.Process().memory_info()
    return {"held": held[-1], "most": max(held), "resident": after.rss - before.rss, "mapped": after.vms - before.vms}


def memory(report: Report) -> Iterator[list[Any]]:
    for first, last in ((SHORT, SHORT), (LONG, LONG), (LONG, SHORT)):
        found = in_new_process("benchmarks.ragged", first, last)
        what = f"mean length {first:,}" + f" drifting to {last:,}" * (first != last)
        allowance = 32 * len(FIELDS) * ROWS[first] + 16 * MB
        resident, mapped = (
            report.at_most(f"{name}, {what}", found[key] / MB, round((limit + allowance) / MB, 1), " MB")
            for name, key, limit in (
                ("resident memory", "resident", 1.25 * found["held"]),
                ("address space", "mapped", 2 * found["most"]),
            )
        )
        yield [what, ROWS[first], found["held"] / MB, resident, mapped, ROWS[first] * MAX_LENGTH * ENTRY_BYTES / MB]


def packing(report: Report) -> Iterator[list[Any]]:
    for mean in ROWS:
        lengths = draw_lengths(np.random.default_rng(0), mean, PACKED)
        calls = {US: partial(jr.pack, lengths, MAX_LENGTH), "sort": partial(np.sort, lengths)}
        ours, sort = race(calls, sized(10, 2)).values()
        ratio = report.at_most(f"pack at a mean length of {mean:,}, over numpy's sort", ours / sort, 100)
        yield [f"mean length {mean:,}", ours, sort, ratio]


def main() -> None:
    with reporting(*PACKAGES) as report:
        against_peers(report)
        report.table(["MB after ten laps", "rows", "held", "resident", "address space", "if padded"], memory(report))
        report.table([f"µs for {PACKED:,} lengths", "`pack`", "numpy's sort", "ratio"], packing(report))


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print(json.dumps(footprint(*map(int, sys.argv[1:]))))
    else:
        main()
