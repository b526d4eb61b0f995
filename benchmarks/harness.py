"""Interleaved timing, and Markdown reports with each figure beside its target."""

import gc
import importlib.metadata
import json
import os
import platform
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch

K = TypeVar("K")
T = TypeVar("T")
Call = Callable[[], object]

ROUNDS = 15
_ROUND_SECONDS = 0.03


def _seconds(call: Call, repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        result = call()  # noqa: F841 (a training loop holds its last batch while it draws the next)
    return (time.perf_counter() - start) / repeats


def race(calls: Mapping[K, Call], rounds: int = ROUNDS) -> dict[K, float]:
    """Microseconds per call in each one's best round. They take turns, so that noise falls on all alike.

    Every other round runs with one torch thread, since more can stall a peer tenfold on busy cores.
    """
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    repeats = {}
    for name, call in calls.items():
        _seconds(call, 3)
        repeats[name] = max(1, round(_ROUND_SECONDS / _seconds(call, 3)))
    best = dict.fromkeys(calls, float("inf"))
    gc.collect()
    gc.freeze()  # or a full collection would charge a deque's million tuples to whoever triggered it
    for turn in range(rounds):
        torch.set_num_threads(threads if turn % 2 else 1)
        for name, call in calls.items():
            best[name] = min(best[name], 1e6 * _seconds(call, repeats[name]))
    gc.unfreeze()
    torch.set_num_threads(threads)
    return best


def build(makers: Mapping[str, Callable[[], T]]) -> dict[str, T]:
    """Make each contender, and report those that aren't installed as skipped."""
    made = {}
    for name, make in makers.items():
        try:
            made[name] = make()
        except ImportError as error:
            print(f"Skipped {name}: {error}\n")
    return made


def in_new_process(module: str, *args: object, **environment: str) -> Any:
    """Run a module of this package in a new interpreter, and read the JSON on its last line."""
    command = [sys.executable, "-m", module, *map(str, args)]
    done = subprocess.run(command, env=os.environ | environment, stdout=subprocess.PIPE, text=True, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def figure(value: float | str | None) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return f"{value:,.0f}" if value >= 99.5 else f"{value:.1f}" if value >= 0.995 else f"{value:.2f}"


def table(header: Sequence[str], rows: Iterable[Sequence[float | str | None]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(figure, row)) + " |")
    print(flush=True)


class Targets:
    def __init__(self) -> None:
        self._rows: list[list[str]] = []

    def at_least(self, what: str, value: float, target: float, unit: str = "×") -> None:
        self._add(what, value, f"≥ {target:,g}", unit, value >= target)

    def at_most(self, what: str, value: float, target: float, unit: str = "×") -> None:
        self._add(what, value, f"≤ {target:,g}", unit, value <= target)

    def _add(self, what: str, value: float, target: str, unit: str, met: bool) -> None:
        shown = f"{value:.2f}" if value < 10 else figure(value)
        self._rows.append([what, shown + unit, target + unit, "met" if met else "**missed**"])

    def report(self) -> None:
        table(["", "measured", "target", ""], self._rows)


def describe_machine(*packages: str) -> None:
    processor = platform.processor()
    if Path("/proc/cpuinfo").exists():
        facts = dict(
            map(str.strip, line.split(":", 1)) for line in Path("/proc/cpuinfo").read_text().splitlines() if ":" in line
        )
        processor = (
            f"{facts.get('model name', processor)} (family {facts.get('cpu family')}, {facts.get('cpu MHz')} MHz)"
        )
    versions = [f"Python {platform.python_version()}"]
    for package in ("numba", "numpy", "torch", *packages):
        try:
            versions.append(f"{package} {importlib.metadata.version(package)}")
        except importlib.metadata.PackageNotFoundError:
            continue
    print(f"{os.cpu_count()} cores of {processor}; {', '.join(versions)}.\n")
