"""Saves and loads of a full prioritized buffer beside the peers'. It needs Linux.

It takes about eight times the buffer's size in memory, and twice its size in the temporary folder (see TMPDIR).

The buffer holds 2 GB of the standard steps. cpprb and TorchRL take long, so they race on a tenth of it. Every save is
synced, and times are medians, of up to five saves and three loads. The floor is a raw write of our bytes, and extra
memory is the growth of the peak during a save. A mapped open is timed in a new process, after the imports, and its
first batch includes loading the kernels and rebuilding the tree.
"""

import argparse
import json
import os
import re
import shutil
import tempfile
import time
from collections import defaultdict
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

import jitreplay as jr
from benchmarks import workload
from benchmarks.harness import Call, in_new_process
from benchmarks.peers.disk import PACKAGES, PEERS, Jitreplay, Raw, sync
from benchmarks.report import US, Report, figure, precise, reporting
from benchmarks.workload import sized

ROUNDS, LOAD_ROUNDS = sized((5, 3), (1, 1))
PATIENCE = 10  # seconds; a slow peer whose saves have taken as long in all gets no more rounds
SLOW_PEERS, SLOW_SHARE = ("cpprb", "TorchRL"), 10  # they race on a buffer so many times smaller
RAW = "a raw write"  # of our bytes
COLUMNS = {
    "save": ("save", "s", median),
    "cold": ("load", "s", median),
    "cached": ("cached load", "s", median),
    "memory": ("extra memory", "MB", max),
    "size": ("size", "MB", max),
}


def timed(call: Call) -> tuple[float, Any]:
    start = time.perf_counter()
    result = call()
    return time.perf_counter() - start, result


def peak_memory() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def remove(folder: Path) -> None:
    """The sync keeps the file system's share of the work out of the next timing."""
    shutil.rmtree(folder)
    sync(folder.parent)


def evict(folder: Path) -> None:
    for path in folder.rglob("*"):
        descriptor = os.open(path, os.O_RDONLY)
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        os.close(descriptor)


def save_and_load(contender: Any, folder: Path, steps: int, load: bool) -> dict[str, float]:
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts anew
    before = peak_memory()
    figures = {"save": timed(partial(contender.save, folder))[0]}
    figures |= {"memory": (peak_memory() - before) / 1e6, "size": size_of(folder) / 1e6}
    evict(folder)
    for name in ("cold", "cached") if load and hasattr(contender, "load") else ():
        figures[name], (buffer, loaded) = timed(partial(contender.load, folder))
        assert loaded == steps
        del buffer
    remove(folder)
    return figures


def race_saves(contenders: dict[str, Any], folder: Path, steps: int) -> dict[str, dict[str, list[float]]]:
    results: dict[str, dict[str, list[float]]] = {name: defaultdict(list) for name in contenders}
    for turn in range(ROUNDS):
        for name, contender in contenders.items():
            if name not in SLOW_PEERS or sum(results[name]["save"]) < PATIENCE:
                for key, value in save_and_load(contender, folder, steps, load=turn < LOAD_ROUNDS).items():
                    results[name][key].append(value)
    return results


def against_peers(report: Report, ours: Jitreplay, data: workload.Columns, folder: Path, slow: bool) -> list[list[Any]]:
    ours.save(folder)
    contenders = {US: ours, RAW: Raw(folder)}
    remove(folder)
    contenders |= report.build(
        {name: partial(make, data) for name, make in PEERS.items() if (name in SLOW_PEERS) == slow}
    )
    results, note = race_saves(contenders, folder, len(ours.buffer)), ", a tenth" * slow

    rows = {name: [name + note] for name in results}
    for key, (what, unit, summary) in COLUMNS.items():
        found = {name: summary(each[key]) for name, each in results.items() if each[key]}
        show, peers = precise if unit == "s" else figure, {name: found[name] for name in found if name in PEERS}
        shown = {name: show(value) for name, value in found.items()}
        shown[US] = report.compare(f"a tenth: {what}" if slow else what, found[US], peers, show)
        if key == "memory" and not slow:
            shown[US] = report.at_most(what, found[US], 100, "")
        for name, row in rows.items():
            row.append(shown.get(name))
    for name, each in results.items():
        rows[name][1] += f" ({min(each['save']):.2f}–{max(each['save']):.2f} in {len(each['save'])})"
    if not slow:
        report.at_most("save, over a raw write", median(results[US]["save"]) / median(results[RAW]["save"]), 1.5)
    return list(rows.values())


def repeated_saves(report: Report, ours: Jitreplay, folder: Path) -> None:
    buffer, rng = ours.buffer, np.random.default_rng(0)
    fresh = workload.columns(len(buffer) // 100)

    def add() -> None:
        buffer.extend(fresh)

    def add_and_update() -> None:
        add()
        buffer.update_priorities(rng.choice(buffer.ids(), len(buffer) // 10), rng.random(len(buffer) // 10))

    changes = {
        "full save": lambda: None,
        "after adding 1%": add,
        "and updating priorities all over": add_and_update,
    }
    times, written = defaultdict(list), {}
    for _ in range(ROUNDS):
        for name, change in changes.items():
            change()
            before = size_of(folder)
            times[name].append(timed(partial(ours.save, folder))[0])
            written[name] = (size_of(folder) - before) / 1e6
        remove(folder)
    rows = [[name, 1e3 * median(times[name]), written[name], None] for name in changes]
    for row in rows[1:]:
        row[-1] = report.at_most(f"{row[0]}, of a full save", 100 * row[1] / rows[0][1], 15, "%")
    report.table(["", "ms", "written, MB", "of a full save"], rows)


def open_mapped(folder: Path) -> list[float]:
    """Seconds until the buffer is open, and until it has given a batch. Run it in a new process."""
    opening, buffer = timed(partial(jr.load, folder, mmap=True, progress=False))
    return [opening, opening + timed(partial(buffer.sample, 256))[0]]


def mapped_opens(report: Report, ours: Jitreplay, folder: Path) -> None:
    ours.save(folder)
    run = partial(in_new_process, "benchmarks.disk", "--open", folder)
    run()  # fills the kernels' cache
    cold, cached = [], []
    for _ in range(LOAD_ROUNDS):
        evict(folder)
        cold.append(run())
        cached.append(run())
    remove(folder)
    rows = []
    for name, runs in (("from the disk", cold), ("cached", cached)):
        opening, first = np.median(runs, 0)
        rows.append([name, report.at_most(f"open with mmap=True {name}", opening, 0.2, " s"), first])
    report.table(["`mmap=True`", "open", "first batch of 256, s"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--gigabytes", type=float, default=sized(2, 0.01), help="the size of the steps; the targets are for 2"
    )
    parser.add_argument("--open", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.open:
        return print(json.dumps(open_mapped(args.open)))

    data = workload.columns(round(args.gigabytes * 1e9 / workload.STEP_BYTES))
    fewer = {name: column[: len(column) // SLOW_SHARE] for name, column in data.items()}
    ours = Jitreplay(data)
    with reporting(*PACKAGES) as report, tempfile.TemporaryDirectory() as parent:
        folder = Path(parent) / "buffer"
        repeated_saves(report, ours, folder)
        mapped_opens(report, ours, folder)
        rows = against_peers(report, ours, data, folder, slow=False)
        rows += against_peers(report, Jitreplay(fewer), fewer, folder, slow=True)
        report.table([f"{len(ours.buffer):,} steps", *(f"{what}, {unit}" for what, unit, _ in COLUMNS.values())], rows)


if __name__ == "__main__":
    main()
