"""A soak's figures as Markdown, and their place in the manual."""

import importlib.metadata
import os
import platform
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from tests.soak.gauges import ALLOWANCES, LEAST_READINGS
from tests.soak.run import FEATURES, OPERATIONS, Soak

PAGE = Path(__file__).parents[2] / "docs" / "testing.md"
_START, _END = "<!-- soak -->\n", "<!-- /soak -->\n"


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def _machine() -> str:
    models = re.findall(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("numba", "numpy", "torch"))
    return (
        f"{os.cpu_count()} cores of {[*models, platform.machine()][0]}; Python {platform.python_version()}, {versions}"
    )


def _memory(soak: Soak) -> str:
    if not soak.is_judged:
        return f"Memory was not judged, which takes {LEAST_READINGS} rounds."
    rows = [
        [name, *(f"{value:,.{int('MiB' in name)}f}" for value in soak.gauges.quarters(name)), f"{allowance:,}"]
        for name, allowance in ALLOWANCES.items()
    ]
    verdict = "Memory **rose**." if soak.gauges.rising() else "Memory was **flat**."
    return f"{verdict}\n\n" + _table(["Median", "Warm-up", "2nd quarter", "3rd", "4th", "Rise allowed"], rows)


def figures(soak: Soak) -> str:
    counts = soak.venue.counts
    parts = [
        f"Seed {soak.seed} {'failed' if soak.failures else 'passed'}, in {soak.seconds / 60:.1f} minutes and "
        f"{soak.rounds:,} rounds, on {_machine()}.",
        f"{counts['values']:,} sampled values were compared with the model. Wrong values: **{soak.wrong_values:,}**.",
        f"Operations: {'; '.join(f'{name} {counts[name]:,}' for name in OPERATIONS)}.",
        f"Samples by feature: {'; '.join(f'{name} {counts[name]:,}' for name in FEATURES)}.",
        f"Laps of the lasting buffers: {'; '.join(f'{name} {laps:,}' for name, laps in soak.laps.items())}.",
        _memory(soak),
        _table(["Tree", "Its total", "A fresh tree's"], soak.totals),
    ]
    return "\n\n".join(parts) + "\n"


def around_figures(page: str) -> tuple[str, str]:
    """The text that stays before and after them."""
    before, _, rest = page.partition(_START)
    _, end, after = rest.partition(_END)
    if not end:
        raise ValueError(f"{PAGE} needs the line {_START.strip()} and, below it, {_END.strip()}")
    return f"{before}{_START}\n", f"\n{_END}{after}"
