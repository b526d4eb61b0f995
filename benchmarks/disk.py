"""Saves and loads of a full prioritized buffer beside the peers', and the cost of tracking coverage. It needs Linux.

It takes about eight times the buffer's size in memory, and twice its size in the temporary folder (see TMPDIR).
"""

import argparse
import itertools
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
from benchmarks.harness import Call, Targets, build, describe_machine, in_new_process, race, table
from benchmarks.peers.disk import PACKAGES, PEERS, Jitreplay, Raw, sync

ROUNDS = 5
PATIENCE = 20  # seconds; a peer's saves or loads that have taken as long aren't repeated
SIZES = (32, 256, 4096)
RAW = "a raw write of jitreplay's bytes"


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


def save_and_load(contender: Any, folder: Path, steps: int) -> dict[str, float]:
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts anew
    before = peak_memory()
    figures = {"save": timed(partial(contender.save, folder))[0]}
    figures |= {"memory": (peak_memory() - before) / 1e6, "size": size_of(folder) / 1e6}
    evict(folder)
    for name in ("cold", "cached") if hasattr(contender, "load") else ():
        figures[name], (buffer, loaded) = timed(partial(contender.load, folder))
        assert loaded == steps
        del buffer
        if figures[name] > PATIENCE:
            break
    remove(folder)
    return figures


def against_peers(targets: Targets, ours: Jitreplay, data: workload.Columns, folder: Path) -> None:
    ours.save(folder)
    contenders = {RAW: Raw(folder), "jitreplay": ours}
    remove(folder)
    contenders |= build({name: partial(make, data) for name, make in PEERS.items()})
    results: dict[str, dict[str, list[float]]] = {name: defaultdict(list) for name in contenders}
    for _ in range(ROUNDS):
        for name, contender in contenders.items():
            if name not in PEERS or sum(results[name]["save"]) < PATIENCE:
                for key, value in save_and_load(contender, folder, len(ours.buffer)).items():
                    results[name][key].append(value)

    rows = []
    for name, each in results.items():
        saves, loads = each["save"], (median(each[key]) if each[key] else None for key in ("cold", "cached"))
        spread = f"{min(saves):.2f} to {max(saves):.2f} in {len(saves)}"
        rows.append([name, f"{median(saves):.2f}", spread, max(each["memory"]), *loads, max(each["size"])])
    table(["medians", "save, s", "rounds", "extra memory, MB", "load, s", "load from cache, s", "on disk, MB"], rows)
    ratio = median(results["jitreplay"]["save"]) / median(results[RAW]["save"])
    targets.at_most("full save, over a raw write and sync", ratio, 1.5)
    targets.at_most("extra memory of a full save", max(results["jitreplay"]["memory"]), 100, " MB")


def repeated_saves(targets: Targets, ours: Jitreplay, folder: Path) -> None:
    buffer, rng = ours.buffer, np.random.default_rng(0)
    fresh = workload.columns(len(buffer) // 100)

    def add() -> None:
        buffer.extend(fresh)

    def add_and_update() -> None:
        add()
        buffer.update_priorities(rng.choice(buffer.ids(), len(buffer) // 10), rng.random(len(buffer) // 10))

    changes = {
        "full save": lambda: None,
        "save after adding 1%": add,
        "save after adding 1% and updating priorities all over": add_and_update,
    }
    times, written = defaultdict(list), {}
    for _ in range(ROUNDS):
        for name, change in changes.items():
            change()
            before = size_of(folder)
            times[name].append(timed(partial(ours.save, folder))[0])
            written[name] = (size_of(folder) - before) / 1e6
        remove(folder)
    table(["medians", "ms", "written, MB"], ([name, 1e3 * median(times[name]), written[name]] for name in changes))
    for name in list(changes)[1:]:
        targets.at_most(f"{name}, of a full save", 100 * median(times[name]) / median(times["full save"]), 15, "%")


def open_mapped(folder: Path) -> list[float]:
    """Seconds until the buffer is open, and until it has given a batch. Run it in a new process."""
    opening, buffer = timed(partial(jr.load, folder, mmap=True, progress=False))
    return [opening, opening + timed(partial(buffer.sample, 256))[0]]


def mapped_opens(targets: Targets, ours: Jitreplay, folder: Path) -> None:
    ours.save(folder)
    run = partial(in_new_process, "benchmarks.disk", "--open", folder)
    run()  # fills the kernels' cache
    cold, cached = [], []
    for _ in range(3):
        evict(folder)
        cold.append(run())
        cached.append(run())
    remove(folder)
    rows = {"from the disk": np.median(cold, 0), "from the page cache": np.median(cached, 0)}
    table(["mmap=True in a new process", "open, s", "first batch of 256, s"], ([k, *row] for k, row in rows.items()))
    for name, (opening, _) in rows.items():
        targets.at_most(f"open with mmap=True {name}, after the imports", opening, 0.2, " s")


def coverage(targets: Targets, data: workload.Columns) -> None:
    rows = []
    for steps, sampler in itertools.product((workload.STEPS, len(data["obs"])), (jr.Uniform(), jr.Prioritized())):
        pair = [jr.ReplayBuffer(steps, sampler=sampler, seed=0, track_coverage=on) for on in (False, True)]
        for buffer in pair:
            buffer.extend({name: column[:steps] for name, column in data.items()})
        for n in SIZES:
            plain, tracked = race({i: partial(buffer.sample, n) for i, buffer in enumerate(pair)}, 40).values()
            rows.append([what := f"{type(sampler).__name__} sample of {n} from {steps:,} steps", plain, tracked])
            targets.at_most(f"cost of coverage on a {what}", 100 * (tracked / plain - 1), 15, "%")
    table(["µs per call", "plain", "with track_coverage"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=2, help="the size of the steps; the targets are for 2")
    parser.add_argument("--open", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.open:
        return print(json.dumps(open_mapped(args.open)))

    describe_machine(*PACKAGES)
    targets, data = Targets(), workload.columns(round(args.gigabytes * 1e9 / workload.STEP_BYTES))
    print(f"{len(data['obs']):,} steps of {workload.STEP_BYTES} bytes.\n")
    ours = Jitreplay(data)
    with tempfile.TemporaryDirectory() as parent:
        folder = Path(parent) / "buffer"
        repeated_saves(targets, ours, folder)
        mapped_opens(targets, ours, folder)
        coverage(targets, data)
        against_peers(targets, ours, data, folder)
    targets.report()


if __name__ == "__main__":
    main()
