"""The generated parts of docs/benchmarks.md and the README, from the parts' results."""

import re
import textwrap
from collections import defaultdict
from collections.abc import Mapping

from benchmarks.report import US, Cell, Result, figure, markdown

PAGE, README, CHART = "docs/benchmarks.md", "README.md", "docs/images/speed.svg"
# Each part's module, in the page's order, and the heading that it stands under.
PARTS = {
    "step": "A training step",
    "core": "The core",
    "forms": "Other ways to call",
    "compiled": "A compiled loop",
    "atari": "Atari",
    "loop": "Other libraries in a training loop",
    "views": "Views",
    "robots": "Robot demonstrations",
    "ragged": "Ragged fields",
    "keeping": "What is drawn and kept",
    "disk": "Disk",
    "coverage": "Coverage",
    "processes": "Processes",
    "collector": "The collector",
    "sharded": "Ray",
    "gpu": "GPUs",
    "sb3": "The adapters",
    "torchrl_adapter": "The adapters",
}
IN_TRAINING = "in training, "
UNMEASURED = "Not measured: `make bench` writes the figures here."
_END = "<!-- end of generated -->"

Results = Mapping[str, Result]


def rewrite(text: str, blocks: Mapping[str, str]) -> str:
    """Put each block between its marker and the next end marker, and leave all else as it is."""
    for name, block in blocks.items():
        marker = f"<!-- generated: {name} -->"
        if text.count(marker) != 1:
            raise ValueError(f"the page must hold {marker} once, but holds it {text.count(marker)} times")
        before, _, rest = text.partition(marker)
        old, end, after = rest.partition(_END)
        if not end or "<!-- generated:" in old:
            raise ValueError(f"{marker} is never closed: put {_END} after its figures")
        text = f"{before}{marker}\n\n{block}\n\n{_END}{after}"
    return text


def _link(part: str) -> str:
    return f"[{PARTS[part]}](#{PARTS[part].lower().replace(' ', '-')})"


def _wrap(text: str) -> str:
    """A line never starts with a number, which Markdown could take for a list's."""
    tied = re.sub(r" (?=\d)", "\0", text)
    return textwrap.fill(tied, 130, break_long_words=False, break_on_hyphens=False).replace("\0", " ")


def _measured(results: Results) -> dict[str, Result]:
    return {part: results[part] for part in PARTS if part in results and results[part].machine}


def shortfalls(results: Results) -> str:
    """Every missed target, every cell that a peer wins, and everything that wasn't measured."""
    measured = _measured(results)
    targets = [(part, target) for part, result in measured.items() for target in result.targets]
    missed = [[_link(part), each.what, each.measured, each.target] for part, each in targets if not each.met]
    lost = [[_link(part), *loss] for part, result in measured.items() for loss in result.losses]
    gaps = [f"- Skipped {note}." for note in dict.fromkeys(n for each in measured.values() for n in each.skipped)]
    gaps += [f"- The last run of `{part}` **failed**." for part in PARTS if part in results and results[part].failed]
    if absent := [f"`{part}`" for part in PARTS if part not in measured]:
        gaps.append(f"- No figures for {', '.join(absent)}.")

    blocks = []
    if measured:
        blocks.append(f"**Targets missed: {len(missed)} of {len(targets)}.**")
        blocks += [markdown(["", "missed", "measured", "target"], missed)] if missed else []
        blocks.append(f"**Cells where a peer is faster or smaller: {len(lost)}.**")
        blocks += [markdown(["", "lost", US, "ahead of it"], lost)] if lost else []
    return "\n\n".join([*blocks, "\n".join(gaps)] if gaps else blocks)


def setting(results: Results) -> str:
    """The hardware, the dates and the versions. Where parts differ in those, it says which had which."""
    measured = _measured(results)
    if not measured:
        return UNMEASURED
    runs: dict[str, list[str]] = defaultdict(list)
    versions: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for part, result in measured.items():
        runs[f"on {result.date} with {result.machine}"].append(part)
        for package, version in result.versions.items():
            versions[package][version].append(part)

    def either(choices: Mapping[str, list[str]]) -> str:
        return " and ".join(
            f"{key} ({', '.join(parts)})" if len(choices) > 1 else key for key, parts in choices.items()
        )

    packages = ", ".join(f"{package} {either(found)}" for package, found in versions.items())
    return _wrap(f"Measured {either(runs)}: {packages}.")


def tables(result: Result | None) -> str:
    if result is None:
        return UNMEASURED
    earlier = " These figures are from an earlier one." if result.blocks else ""
    return "\n\n".join([f"**The last run of this part failed.**{earlier}"] * result.failed + result.blocks)


def page(results: Results) -> dict[str, str]:
    blocks = {part: tables(results.get(part)) for part in PARTS}
    return {"shortfalls": shortfalls(results), "setting": setting(results), **blocks}


def charted(results: Results) -> list[list[Cell]]:
    """The cells of the README's chart, in groups."""
    groups = ([cell for cell in results[part].cells if cell.fastest()] for part in ("core", "atari") if part in results)
    return [group for group in groups if group]


def _span(cells: list[Cell], kind: str) -> str | None:
    ratios = sorted(cell.speed_up() for cell in cells if cell.label.startswith(kind) and cell.fastest())
    return " to ".join(dict.fromkeys(map(figure, (ratios[0], ratios[-1])))) if ratios else None


def _in_training(step: Result) -> str:
    """The table that the README's figures open with."""
    rows = [
        [cell.label.removeprefix(IN_TRAINING), cell.times[US], cell.times[peer], f"{figure(cell.speed_up())}×"]
        for cell in step.cells
        if cell.label.startswith(IN_TRAINING) and (peer := cell.fastest())
    ]
    header = ["µs of add, sample and update inside a training loop", US, "the best hand-written buffer", "speed-up"]
    return markdown(header, rows) + "\n\n" if rows else ""


def headline(results: Results) -> str:
    """The README's table, paragraph of figures and chart. A claim whose part has no result is left out."""
    measured, said = _measured(results), []
    core, atari = (measured.get(part, Result()) for part in ("core", "atari"))
    if (prioritized := _span(core.cells, "prioritized")) and (uniform := _span(core.cells, "uniform")):
        cells = {cell.label: cell.times for cell in core.cells}
        batch, add = cells["uniform 256"], cells["add"]
        said.append(
            f"Back to back on {core.facts['steps']:,} MuJoCo-sized steps, a prioritized step runs at {prioritized} "
            f"times the speed of the fastest other buffer measured, and a uniform sample at {uniform} times, or "
            f"{figure(batch['deque'] / batch[US])} times a deque's at a batch of 256. An add takes {figure(add[US])} "
            f"µs, where unchecked numpy takes {figure(add['numpy arrays'])}. A step of {core.facts['raw bytes']} "
            f"bytes takes {figure(core.facts['bytes under Uniform'])}."
        )
    if large := _span(atari.cells, "Atari 512"):
        said.append(
            f"An Atari sample of 512 runs at {large} times the fastest other's speed, and a compressed step takes "
            f"{figure(atari.facts['compressed bytes'])} bytes on average."
        )
    if said:
        said.append("These ratios leave out buffers whose batches overwrite or overlap each other.")
    if not measured:
        return f"See the [benchmarks]({PAGE}). {UNMEASURED}"
    missed = sum(not target.met for result in measured.values() for target in result.targets)
    lost = sum(len(result.losses) for result in measured.values())
    said.append(
        f"The [benchmarks]({PAGE}) open with the targets missed ({missed}) and the cells that others win ({lost})."
    )
    chart = f"\n\n![Time per call of jitreplay, its peers and the floor]({CHART})" if charted(results) else ""
    return _in_training(measured.get("step", Result())) + _wrap(" ".join(said)) + chart
