"""Four workers drive 3,041 recorded scenarios from one mapped copy. Killed midway and resumed, they use each once.

Needs the `examples` extra, and Linux, whose /proc tells what memory the workers share.
"""

import argparse
import json
import multiprocessing
import re
import sys
import tempfile
import time
import zlib
from collections import Counter
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

import jitreplay as jr

WORKERS = 4
SHORTEST, LONGEST = 200, 1000  # steps of a scenario
CARS = 12  # the driver's and its neighbours, each with a position and a velocity in the plane
ROUNDS = 12  # memory is measured after each
SHARE_LIMIT = 1.2  # all workers' memory for the data, over its size
GROWTH_LIMIT = 2e6  # bytes of a worker's private memory, after its first round


def synthesize(rng: np.random.Generator) -> dict[str, np.ndarray]:
    """A scenario, which ends in a crash or when the recording does."""
    steps, crash = rng.integers(SHORTEST, LONGEST + 1), rng.random() < 0.1
    acceleration = rng.standard_normal((steps, CARS, 2), np.float32)
    velocity = np.float32([25, 0]) + 0.1 * acceleration.cumsum(0)
    position = 30 * rng.standard_normal((CARS, 2), np.float32) + 0.1 * velocity.cumsum(0)
    obs, last = np.concatenate([position, velocity], -1), np.arange(steps) == steps - 1
    ends = {"terminated": last & crash, "truncated": last & (not crash)}
    return {"obs": obs, "action": acceleration[:, 0], "reward": velocity[:, 0, 0] / 25, **ends}


def record(path: Path, count: int, seed: int) -> list[int]:
    """Save the scenarios as a buffer's episodes, and return the checksum of each."""
    rng, checksums = np.random.default_rng(seed), []
    with jr.ReplayBuffer(count * LONGEST, output="numpy") as buffer:
        for _ in tqdm(range(count), "record", unit="scenario"):
            buffer.extend(scenario := synthesize(rng))
            checksums.append(zlib.crc32(scenario["obs"]))
        buffer.save(path)
    return checksums


def drive(data: jr.ReplayBuffer, number: int) -> int:
    """Stands in for an agent, which plays one scenario and learns from steps of them all."""
    data.sample(1024)
    return zlib.crc32(data.episode(number).obs)


def committed(log: Path) -> list[dict[str, Any]]:
    """A log's whole lines. What a kill left of another is cut off."""
    with log.open("a+b") as file:
        file.seek(0)
        text = file.read()
        file.truncate(end := text.rfind(b"\n") + 1)
    return [json.loads(line) for line in text[:end].splitlines()]


def work(folder: Path, index: int, count: int, seed: int, link: Connection) -> None:
    """Drive one shard's first pass, as many scenarios at a time as `link` asks for."""
    scenarios, log = jr.Scenarios(count, shard=(index, WORKERS), seed=seed), folder / f"worker-{index}.jsonl"
    for line in committed(log)[-1:]:
        scenarios.load_state_dict(line["state"])

    # A rehearsal loads the kernels, so that all the memory taken from here on can be charged to the data.
    with jr.load(folder / "rehearsal", mmap=True) as data:
        drive(data, next(jr.Scenarios(1)))
    link.send("ready")
    quota = link.recv()

    with jr.load(folder / "data", mmap=True) as data, log.open("a") as file:
        while True:
            for _ in range(min(quota, scenarios.coverage()["unseen"])):
                number = next(scenarios)
                # One line commits the result and the order's state: a kill keeps both or neither.
                line = {"scenario": number, "result": drive(data, number), "state": scenarios.state_dict()}
                print(json.dumps(line), file=file, flush=True)
            link.send("done")
            quota = link.recv()


def memory(pid: int, data: Path) -> np.ndarray:
    """Bytes of the checkpoint that a process has mapped in (RSS), its share of them (PSS), and its private memory."""
    found, is_data = Counter(), False
    for line in Path(f"/proc/{pid}/smaps").read_text().splitlines():
        if re.match(r"\w+-\w+ ", line):
            is_data = f"{data}/" in line
        elif line.endswith(" kB"):
            name, kilobytes, _ = line.split()
            found[is_data, name] += 1024 * int(kilobytes)
    return np.array([found[True, "Rss:"], found[True, "Pss:"], found[False, "Anonymous:"]])


def run_workers(folder: Path, count: int, seed: int, rounds: int, *, interrupt: bool) -> np.ndarray:
    """Returns what each worker's `memory` has grown by since before its load, shaped (rounds, WORKERS, 3)."""
    context, workers, links = multiprocessing.get_context("spawn"), [], []
    quota = -(-count // (WORKERS * ROUNDS))

    def start_round() -> None:
        for link in links:
            link.send(quota)

    def measure() -> np.ndarray:
        for link in links:
            link.recv()  # shares add up only if no worker reads on meanwhile
        return np.array([memory(worker.pid, folder / "data") for worker in workers])

    try:
        for index in range(WORKERS):
            ours, theirs = context.Pipe()
            (worker := context.Process(target=work, args=(folder, index, count, seed, theirs))).start()
            theirs.close()
            workers.append(worker)
            links.append(ours)
        before, measured = measure(), []
        for _ in tqdm(range(rounds), "drive" if interrupt else "resume", unit="round"):
            began = time.perf_counter()
            start_round()
            measured.append(measure() - before)
        if interrupt:
            seconds = time.perf_counter() - began
            start_round()
            time.sleep(seconds / 4)
    finally:
        for worker in workers:
            worker.kill()
            worker.join()
    return np.array(measured)


def results(folder: Path) -> list[dict[str, Any]]:
    return [line for log in folder.glob("worker-*.jsonl") for line in committed(log)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--scenarios", type=int, default=3041, help="how many to make; at least 1,000")
    args = parser.parse_args()
    if (count := args.scenarios) < 1000:
        parser.error(f"--scenarios must be at least 1,000, not {count}: a worker's fixed costs would outweigh the data")

    began = time.perf_counter()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name).resolve()
        record(folder / "rehearsal", 1, args.seed)
        checksums = record(folder / "data", count, args.seed)
        size = sum(path.stat().st_size for path in (folder / "data").iterdir())
        first = run_workers(folder, count, args.seed, ROUNDS // 2, interrupt=True)
        midway = len(results(folder))
        second = run_workers(folder, count, args.seed, ROUNDS // 2, interrupt=False)
        lines = results(folder)

    print(f"{count:,} scenarios take {size / 1e6:.0f} MB. MB over all {WORKERS} workers, after each round:")
    print(f"{'round':>5} {'mapped, RSS':>12} {'mapped, PSS':>12} {'private':>8}")
    totals = np.concatenate([first, second]).sum(1)
    for number, (rss, pss, private) in enumerate(totals / 1e6, 1):
        print(f"{number:5} {rss:12.1f} {pss:12.1f} {private:8.1f}")
        if number == len(first):
            print(f"Killed with SIGKILL after {midway:,} scenarios, and resumed.")

    once = sum(uses == 1 for uses in Counter(line["scenario"] for line in lines).values())
    right = sum(line["result"] == checksums[line["scenario"]] for line in lines)
    share = totals[:, 1:].sum(1).max() / size
    growth = max((life[:, :, 2] - life[0, :, 2]).max() for life in (first, second))
    goals = {
        f"{once:,} of {count:,} scenarios were used exactly once": once == count,
        f"{right:,} of {len(lines):,} results match the recordings": right == len(lines),
        f"The workers' PSS and private memory peaked at {share:.2f}× the data's size": share < SHARE_LIMIT,
        f"A worker's private memory grew by at most {growth / 1e6:.1f} MB after its first round": growth < GROWTH_LIMIT,
    }
    for goal, met in goals.items():
        print(f"{goal}: {'met' if met else 'MISSED'}.")
    print(f"It all took {time.perf_counter() - began:.0f} s.")
    sys.exit(0 if all(goals.values()) else "A goal was missed.")


if __name__ == "__main__":
    main()
