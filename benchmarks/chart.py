"""The README's chart: for each cell, our time beside every counted peer's and the floor."""

from collections.abc import Sequence
from pathlib import Path

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from benchmarks.report import FLOOR, US, Cell, figure

INK, FAINT, WON, LOST = "#1f2328", "#d8dee4", "#0969da", "#cf222e"
# The chart has a ground of its own, since no one colour of text reads well on both dark and light pages.
GROUND = "#fbfcfd"
MARKS = {
    US: {"marker": "o", "markersize": 9, "color": WON, "zorder": 4},
    "jitreplay, where it loses": {"marker": "X", "markersize": 10, "color": LOST, "zorder": 4},
    "fastest peer": {"marker": "D", "markersize": 6, "color": INK, "zorder": 3},
    "other peers": {"marker": "o", "markersize": 5, "color": "#9aa4af", "zorder": 2},
    "floor: a bare copy and the tensors": {"marker": "|", "markersize": 15, "markeredgewidth": 2, "color": "#bf8700"},
}


def verdict(cell: Cell) -> str:
    ratio = cell.speed_up()
    if ratio >= 1:
        return f"{figure(ratio)}× as fast as {cell.fastest()}"
    return f"{1 / ratio:.{2 if ratio > 0.9 else 1}f}× as slow as {cell.fastest()}"


def _row(axes: Axes, y: float, cell: Cell) -> None:
    won, lost, fastest, others, floor = MARKS.values()
    ours, times = won if cell.speed_up() >= 1 else lost, cell.times
    axes.plot([times[US], times[cell.fastest()]], [y, y], color=ours["color"], linewidth=3, alpha=0.45)
    rest = [time for name, time in cell.rivals().items() if name != cell.fastest()]
    for xs, mark in (([times[US]], ours), ([times[cell.fastest()]], fastest), (rest, others), ([times[FLOOR]], floor)):
        axes.plot(xs, [y] * len(xs), linestyle="", **mark)
    axes.text(1.015, y, verdict(cell), transform=axes.get_yaxis_transform(), va="center", color=ours["color"])


def draw(groups: Sequence[Sequence[Cell]], machine: str, path: Path) -> None:
    rows = [(cell, number) for number, group in enumerate(groups) for cell in group]
    places = [i + 0.5 * number for i, (_, number) in enumerate(rows)]
    colours = dict.fromkeys(("text.color", "axes.labelcolor", "xtick.color", "ytick.color"), INK)
    with mpl.rc_context({"font.size": 10, "svg.hashsalt": "jitreplay", **colours}):
        chart = Figure((10, 1.3 + 0.33 * len(rows)), facecolor=GROUND, layout="constrained")
        axes = chart.add_subplot(xscale="log", facecolor=GROUND, ylim=(places[-1] + 0.6, -0.6))
        for y, (cell, _) in zip(places, rows, strict=True):
            _row(axes, y, cell)
        axes.set_yticks(places, [cell.label for cell, _ in rows])
        axes.xaxis.set_major_formatter(lambda value, _: f"{value:,.0f}" if value >= 1 else f"{value:g}")
        axes.set_xlabel(f"µs per call, less is better ({machine})")
        axes.tick_params(which="both", length=0)
        axes.grid(color=FAINT, linewidth=0.6)
        axes.spines[:].set_visible(False)
        handles = [Line2D([], [], linestyle="", label=label, **mark) for label, mark in MARKS.items()]
        chart.legend(handles=handles, loc="outside upper center", ncols=len(MARKS), frameon=False, handletextpad=0.2)
        path.parent.mkdir(parents=True, exist_ok=True)
        chart.savefig(path, metadata={"Date": None})
