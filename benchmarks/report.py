"""What one part of the benchmarks found: Markdown tables, each figure beside its target, and the cells that we lose."""

import contextlib
import datetime
import importlib.metadata
import json
import os
import platform
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")

RESULT_VARIABLE = "BENCHMARKS_RESULT"  # names the file that a part leaves its result in
US, COMPRESSED, FLOOR = "jitreplay", "jitreplay, compressed", "floor"
NEAR_FLOOR = 1.15


def figure(value: Any) -> str:
    if not isinstance(value, int | float) and not hasattr(value, "dtype"):
        return "" if value is None else str(value)
    return f"{value:,.0f}" if value >= 99.5 else f"{value:.1f}" if value >= 0.995 else f"{value:.2f}"


def precise(value: float) -> str:
    return f"{value:.2f}" if value < 10 else figure(value)


def markdown(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    return "\n".join("| " + " | ".join(map(figure, row)) + " |" for row in (header, ["---"] * len(header), *rows))


@dataclass
class Target:
    what: str
    measured: str
    target: str
    met: bool

    def __str__(self) -> str:
        return f"{self.measured} ({self.target})" if self.met else f"**{self.measured} ({self.target}: missed)**"

    def alone(self) -> str:
        """For a table whose heading states the target."""
        return self.measured if self.met else f"**{self.measured} (missed)**"


@dataclass
class Cell:
    """One race, in microseconds. Names that begin with "jitreplay" are ours, and all others but the floor are peers."""

    label: str
    times: dict[str, float]
    uncounted: Collection[str] = ()  # peers that do other work, so that no ratio is to them

    def peers(self) -> dict[str, float]:
        return {name: time for name, time in self.times.items() if name != FLOOR and not name.startswith(US)}

    def rivals(self) -> dict[str, float]:
        return {name: time for name, time in self.peers().items() if name not in self.uncounted}

    def fastest(self) -> str | None:
        return min(self.rivals(), key=self.times.__getitem__, default=None)

    def speed_up(self, ours: str = US) -> float:
        return min(self.rivals().values()) / self.times[ours]

    def show(self, name: str) -> str:
        """A contender's time. One of ours is bold where a peer's is less."""
        time = self.times.get(name)
        is_lost = time is not None and name.startswith(US) and any(other < time for other in self.peers().values())
        return f"**{figure(time)}**" if is_lost else figure(time)


@dataclass
class Result:
    """All that the pages need of one part. It is kept as JSON, so that other parts can be run again without it."""

    machine: str = ""
    date: str = ""
    versions: dict[str, str] = field(default_factory=dict)
    blocks: list[str] = field(default_factory=list)
    targets: list[Target] = field(default_factory=list)
    losses: list[str] = field(default_factory=list)  # the names of the cells where a peer is ahead
    cells: list[Cell] = field(default_factory=list)
    bytes_a_step: dict[str, float] = field(default_factory=dict)  # by contender, for the README
    skipped: list[str] = field(default_factory=list)
    failed: bool = False

    @classmethod
    def from_json(cls, kept: dict[str, Any]) -> "Result":
        targets, cells = [Target(**each) for each in kept["targets"]], [Cell(**each) for each in kept["cells"]]
        return cls(**kept | {"targets": targets, "cells": cells})


class Report:
    """Prints what it is given, and gathers it in `result`."""

    def __init__(self) -> None:
        self.result = Result()
        self._unshown: list[Target] = []

    def say(self, text: str) -> None:
        self.result.blocks.append(text)
        print(text + "\n", flush=True)

    def skip(self, what: str, why: object) -> None:
        if (note := f"{what}: {why}") not in self.result.skipped:
            self.result.skipped.append(note)
            self.say(f"Skipped {note}.")

    def build(self, makers: Mapping[str, Callable[[], T]]) -> dict[str, T]:
        """Make each contender, and report those that aren't installed as skipped."""
        made = {}
        for name, make in makers.items():
            try:
                made[name] = make()
            except ImportError as error:
                self.skip(name, f"{error.name or 'a library that it needs'} can't be imported")
        return made

    def table(self, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
        """A target that a whole column shares stands once, in its heading."""
        columns = []
        for title, *values in zip(header, *rows, strict=True):
            filled = [value for value in values if value is not None]
            targets = [value for value in filled if isinstance(value, Target)]
            self._mark_shown(targets)
            if len(targets) == len(filled) > 1 and len({each.target for each in targets}) == 1:
                title, values = f"{title} ({targets[0].target})", [value and value.alone() for value in values]
            columns.append([title, *values])
        titles, *lines = zip(*columns, strict=True)
        self.say(markdown(titles, lines))

    def listed(self, targets: Mapping[str, Target]) -> str:
        """Each name and its figure, for a sentence or a cell that states the target that they share."""
        self._mark_shown(list(targets.values()))
        return "; ".join(f"{name} {target.alone()}" for name, target in targets.items())

    def _mark_shown(self, targets: Sequence[Target]) -> None:
        self._unshown = [each for each in self._unshown if not any(each is target for target in targets)]

    def at_least(self, what: str, value: float, target: float, unit: str = "×") -> Target:
        """Record a target. Unless it is put in a table, `finish` shows it."""
        return self._add(Target(what, precise(value) + unit, f"≥ {target:,g}{unit}", bool(value >= target)))

    def at_most(self, what: str, value: float, target: float, unit: str = "×") -> Target:
        return self._add(Target(what, precise(value) + unit, f"≤ {target:,g}{unit}", bool(value <= target)))

    def _add(self, target: Target) -> Target:
        self.result.targets.append(target)
        self._unshown.append(target)
        return target

    def compare(self, what: str, ours: float, peers: Mapping[str, float], show: Callable[[float], str] = figure) -> str:
        """Record a loss if any peer's figure is less than ours. Return ours for a table, in bold if so."""
        if not any(value < ours for value in peers.values()):
            return show(ours)
        self.result.losses.append(what)
        return f"**{show(ours)}**"

    def judge(self, cell: Cell, target: float | None = None) -> Target | str | None:
        """Record a cell and its losses, and return our speed-up over its fastest peer, for a table."""
        self.result.cells.append(cell)
        for name, time in cell.times.items():
            if name.startswith(US):
                self.compare(cell.label if name == US else f"{name}: {cell.label}", time, cell.peers())
        if cell.fastest() is None:
            return None
        if target is not None:
            return self.speed_up(cell.label, cell, target)
        return f"{precise(cell.speed_up())}×" if cell.speed_up() >= 1 else f"**{precise(cell.speed_up())}×**"

    def speed_up(self, what: str, cell: Cell, target: float, ours: str = US) -> Target:
        """Record a target for the speed-up. Where even the floor misses it, the target is to stay near the floor."""
        if FLOOR not in cell.times or cell.speed_up(FLOOR) >= target:
            return self.at_least(what, cell.speed_up(ours), target)
        over = cell.times[ours] / cell.times[FLOOR]
        measured = f"{precise(cell.speed_up(ours))}×, in {precise(over)} floors"
        return self._add(Target(what, measured, f"≥ {target:g}× or ≤ {NEAR_FLOOR} floors", over <= NEAR_FLOOR))

    def races(self, title: str, cells: Sequence[Cell], targets: Mapping[str, float]) -> None:
        """A table with a column for each cell: our time, the floor, our speed-up, and then everyone else."""

        def row(name: str) -> list[Any]:
            note = " (not counted)" * any(name in cell.uncounted for cell in cells)
            return [name + note, *(cell.show(name) for cell in cells)]

        others = dict.fromkeys(name for cell in cells for name in cell.times if name not in (US, FLOOR))
        ratios = ["speed-up", *(self.judge(cell, targets.get(cell.label)) for cell in cells)]
        self.table([title, *(cell.label for cell in cells)], [row(US), row(FLOOR), ratios, *map(row, others)])

    def finish(self) -> None:
        if self._unshown:
            self.table(["", "measured"], ([target.what, target] for target in self._unshown))


def _machine() -> str:
    processor, about = platform.processor(), Path("/proc/cpuinfo")
    facts = dict(re.findall(r"^(model name|cpu family)\s*: (.*)", about.read_text(), re.M)) if about.exists() else {}
    if len(facts) == 2:
        processor = f"{facts['model name']} (family {facts['cpu family']})"
    return f"{os.cpu_count()} cores of {processor}, on {platform.system()}"


@contextlib.contextmanager
def reporting(*packages: str) -> Iterator[Report]:
    """The report of a part that uses these packages. Only a part that runs to its end leaves a result."""
    report = Report()
    result = report.result
    result.machine, result.date = _machine(), datetime.date.today().isoformat()
    result.versions["Python"] = platform.python_version()
    for package in ("numba", "numpy", "torch", *packages):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            result.versions[package] = importlib.metadata.version(package)
    print(f"{result.machine}; {', '.join(map(' '.join, result.versions.items()))}.\n", flush=True)
    yield report
    report.finish()
    if RESULT_VARIABLE in os.environ:
        Path(os.environ[RESULT_VARIABLE]).write_text(json.dumps(asdict(result), default=float))
