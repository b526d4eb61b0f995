"""The README's chart: a panel for each cell, with a bar for our rate and for every counted peer's."""

from collections.abc import Mapping
from pathlib import Path

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.report import US, Cell, figure

INK, FAINT, OURS, THEIRS = "#1f2328", "#59636e", "#0969da", "#b1bac4"
# The chart has a ground of its own, since no one colour of text reads well on both dark and light pages.
GROUND = "#fbfcfd"


def _panel(axes: Axes, title: str, cell: Cell) -> None:
    times = {US: cell.times[US]} | cell.rivals()
    names = sorted(times, key=times.__getitem__, reverse=True)
    rates = [1e6 / times[name] for name in names]
    bars = axes.barh(names, rates, height=0.7, color=[OURS if name == US else THEIRS for name in names])
    axes.bar_label(bars, [figure(float(f"{rate:.3g}")) for rate in rates], padding=4)
    axes.get_yticklabels()[names.index(US)].set(color=OURS, weight="bold")
    axes.set(xticks=[], xlim=(0, 1.2 * max(rates)), facecolor=GROUND)
    axes.set_title(title, loc="left", size=11)
    axes.margins(y=0.02)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)


def draw(panels: Mapping[str, Cell], machine: str, path: Path) -> None:
    with mpl.rc_context({"font.size": 10, "svg.hashsalt": "jitreplay", "text.color": INK, "ytick.color": INK}):
        chart = Figure((10, 3.9), facecolor=GROUND, layout="constrained")
        for number, (title, cell) in enumerate(panels.items(), 1):
            _panel(chart.add_subplot(1, len(panels), number), title, cell)
        chart.suptitle("Batches of 256 a second: longer is better", size=13, weight="bold")
        chart.supxlabel(f"Calls back to back, with {machine}.", size=9, color=FAINT)
        path.parent.mkdir(parents=True, exist_ok=True)
        chart.savefig(path, metadata={"Date": None})
