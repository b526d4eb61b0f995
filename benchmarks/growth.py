"""For the part `keeping`: how time and memory grow with the capacity, on narrow steps.

Growth is from 1 to 10 million steps of 18 bytes. The logarithm grows by 1.17 times and a scan by 10, and the larger
buffer misses the caches more, so the target is 3. A reader takes changes in at its next call, so a sample is timed with
an add before it, and `exclude` and `advance` with a sample of one row after them.
"""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import psutil
import torch

import jitreplay as jr
from benchmarks.harness import Burst, race_bursts
from benchmarks.peers.keeping import read_rows
from benchmarks.report import Report, figure
from benchmarks.workload import Columns, sized

SMALL, LARGE = CAPACITIES = sized((1_000_000, 10_000_000), (20_000, 40_000))
GROWTH = 3
ROUNDS, BURST = sized((12, 30), (2, 2))
BATCH, EPISODE, LABELS = 256, 100, 10
FEW, MANY = 10, SMALL // 100  # steps that a call affects. Each version has `FEW` steps.

KEEPS = {"Reservoir": jr.Reservoir(), "Reservoir(per=)": jr.Reservoir(per="label"), "Best": jr.Best("reward")}
EXCLUDED, VERSIONS = "10% excluded", "Expire(field=)"
WITH_ANY_SAMPLER = {
    "plain": {},
    EXCLUDED: {},
    VERSIONS: {"expire": jr.Expire(field="version")},
    "Expire(uses=1)": {"expire": jr.Expire(uses=1)},
    **{name: {"keep": keep} for name, keep in KEEPS.items()},
}
SAMPLERS = {"Fifo": jr.Fifo(), 'Uniform(over="episodes")': jr.Uniform(over="episodes")}

Row = list[Any]


def narrow_steps() -> Columns:
    rng, t = np.random.default_rng(0), np.arange(LARGE, dtype=np.int32)
    return {
        "x": t.astype(np.float32),
        "reward": rng.random(LARGE, np.float32),
        "version": t // FEW,
        "label": rng.integers(LABELS, size=LARGE, dtype=np.int32),
        "terminated": t % EPISODE == EPISODE - 1,
        "truncated": np.zeros(LARGE, bool),
    }


def filled(data: Columns, steps: int, **options: Any) -> jr.ReplayBuffer:
    buffer = jr.ReplayBuffer(steps, seed=0, **options)
    buffer.extend({name: column[:steps] for name, column in data.items()})
    read_rows(buffer)
    return buffer


def calls_of(buffer: jr.ReplayBuffer) -> dict[str, Burst]:
    """Rewards rise, so `Best` keeps every step. Each update gets other ids."""
    clock, errors, drawn = itertools.count(buffer.capacity), torch.rand(BATCH), []

    def add() -> None:
        t = next(clock)
        last = t % EPISODE == EPISODE - 1
        buffer.add(x=0.0, reward=t, version=t // FEW, label=t % LABELS, terminated=last, truncated=False)

    def add_and_sample() -> object:
        add()
        return buffer.sample(BATCH)

    def draw() -> None:
        drawn[:] = buffer.sample((BURST, BATCH)).ids

    calls = {"add": Burst(add, 30 * BURST), "add and sample": Burst(add_and_sample, BURST, add_and_sample)}
    if isinstance(buffer.sampler, jr.Prioritized):
        calls["update"] = Burst(lambda: buffer.update_priorities(drawn.pop(), errors), BURST, draw)
    return calls


def grown(report: Report, what: str, small: float, large: float) -> str:
    """A cell with the time at the small capacity, and its growth to the large one."""
    return report.listed({f"{figure(small)}:": report.at_most(what, large / small, GROWTH)})


def hot_calls(report: Report, data: Columns) -> Iterator[Row]:
    cases = [(name, name, options) for name, options in WITH_ANY_SAMPLER.items()]
    cases += [(name, name, {"sampler": sampler}) for name, sampler in SAMPLERS.items()]
    cases += [
        (f"Prioritized, {name}", name, each | {"sampler": jr.Prioritized()}) for name, each in WITH_ANY_SAMPLER.items()
    ]
    for title, name, options in cases:
        bursts = {}
        for steps in CAPACITIES:
            buffer = filled(data, steps, **options)
            if name == EXCLUDED:
                buffer.exclude(np.random.default_rng(0).choice(steps, steps // 10, replace=False))
            if name == VERSIONS:
                buffer.advance(steps // 10 // FEW)
            bursts |= {(call, steps): burst for call, burst in calls_of(buffer).items()}
        times, row = race_bursts(bursts, ROUNDS), [title]
        for call in ("add", "add and sample", "update"):
            is_timed = (call, SMALL) in times
            row.append(grown(report, f"{title}: {call}", times[call, SMALL], times[call, LARGE]) if is_timed else None)
        yield row


def excluding(buffer: jr.ReplayBuffer, count: int) -> Burst:
    """Each burst excludes new random steps, once those of the last are included again."""
    rng, repeats = np.random.default_rng(count), BURST if count == FEW else 1
    groups: list[Any] = []
    last = np.zeros(1, np.int64)

    def prepare() -> None:
        nonlocal last
        buffer.include(last)
        buffer.sample(1)
        last = rng.choice(buffer.capacity, (repeats, count), replace=False)
        groups[:] = last

    def call() -> object:
        buffer.exclude(groups.pop())
        return buffer.sample(1)

    return Burst(call, repeats, prepare)


def advancing(buffer: jr.ReplayBuffer, versions: list[int], count: int) -> Burst:
    """`versions` ends with the buffer's present one."""

    def call() -> object:
        versions.append(versions[-1] + count // FEW)
        buffer.advance(versions[-1])
        return buffer.sample(1)

    return Burst(call, BURST if count == FEW else 1, partial(buffer.sample, 1))


def gate_calls(report: Report, data: Columns) -> Iterator[Row]:
    expire, rng = jr.Expire(field="version"), np.random.default_rng(0)
    for title, sampler in itertools.product(
        ("exclude", "advance", "advance, unordered versions"), (jr.Uniform(), jr.Prioritized())
    ):
        bursts = {}
        for steps in CAPACITIES:
            if title == "exclude":
                make = partial(excluding, filled(data, steps, sampler=sampler))
            else:
                versions = data["version"] if title == "advance" else rng.permutation(data["version"][:steps])
                make = partial(
                    advancing, filled(data | {"version": versions}, steps, sampler=sampler, expire=expire), [0]
                )
            bursts |= {(count, steps): make(count) for count in (FEW, MANY)}
        times, row = race_bursts(bursts, ROUNDS), [f"{title}, {type(sampler).__name__}"]
        for count in (FEW, MANY):
            small, large = (1000 * times[count, steps] / count for steps in CAPACITIES)
            row.append(grown(report, f"{row[0]}: {count:,} steps", small, large))
        yield row


def memory(report: Report, data: Columns) -> Iterator[Row]:
    def bytes_a_step(**options: Any) -> np.ndarray:
        before = psutil.Process().memory_info().rss
        with jr.ReplayBuffer(LARGE, seed=0, **options) as buffer:
            for steps in (LARGE, SMALL // 10):
                buffer.extend({name: column[:steps] for name, column in data.items()})
                buffer.sample(BATCH)
            return np.array([buffer.nbytes, psutil.Process().memory_info().rss - before]) / LARGE

    plain = bytes_a_step()
    for name, keep in KEEPS.items():
        counted, resident = bytes_a_step(keep=keep) - plain
        yield [name, counted, report.at_most(f"more resident memory a step under {name}", resident, 24, " B")]


def measure(report: Report) -> None:
    data = narrow_steps()
    report.say(f"Each cell has a time at {SMALL:,} steps, and its growth to {LARGE:,} (≤ {GROWTH}×).")
    report.table(["µs", "add", f"add and sample of {BATCH}", "update"], hot_calls(report, data))
    report.table(["ns a step affected", f"{FEW} a call", f"{MANY:,} a call"], gate_calls(report, data))
    report.table(["more bytes a step than a plain buffer", "`nbytes`", "resident"], memory(report, data))
