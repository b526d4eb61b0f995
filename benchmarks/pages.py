"""The generated parts of docs/benchmarks.md and the README, from the parts' results."""

import re
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from benchmarks.report import COMPRESSED, US, Cell, Result, figure, markdown

PAGE, README, CHART = "docs/benchmarks.md", "README.md", "docs/images/speed.svg"
# Each part's module, in the page's order, and the heading that it stands under.
PARTS = {
    "step": "A training step",
    "core": "The core",
    "forms": "Other ways to call",
    "compiled": "A compiled loop",
    "atari": "Atari",
    "codec": "The frame codec",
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
# The README's rows of speed, from the part `loop`, and its chart's panels, from `core`.
IN_TRAINING = {
    "uniform 256": "Uniform, batch 256",
    "prioritized 256": "Prioritized, batch 256",
    "Atari 32": "Atari, batch 32",
}
CHARTED = {"uniform 256": "Uniform sample", "prioritized 256": "Prioritized sample and update"}
# What the README says of a lost cell, for as long as it is lost.
CHIEF_LOSSES = {
    ("core", "add"): "a deque or unchecked numpy adds faster",
    ("disk", "save"): "Stable-Baselines3 saves faster",
    ("codec", "Atari: bytes"): "zstd packs frames smaller",
}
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


def _names(names: Iterable[str]) -> str:
    """Names that agree up to a colon share that part, as in "add: plain, compressed"."""
    groups: dict[str, list[str]] = defaultdict(list)
    for name in names:
        start, colon, rest = name.partition(": ")
        groups[start + colon].append(rest)
    return "; ".join(start + ", ".join(rests) for start, rests in groups.items())


def shortfalls(results: Results) -> str:
    """The name of every missed target, every cell that a peer wins, and everything that wasn't measured."""
    measured = _measured(results)
    missed = {part: [each.what for each in result.targets if not each.met] for part, result in measured.items()}
    lost = {part: result.losses for part, result in measured.items()}
    gaps = [f"Skipped {note}." for note in dict.fromkeys(n for each in measured.values() for n in each.skipped)]
    gaps += [f"The last run of `{part}` **failed**." for part in PARTS if part in results and results[part].failed]
    if absent := [f"`{part}`" for part in PARTS if part not in measured]:
        gaps.append(f"No figures for {', '.join(absent)}.")

    targets, blocks = sum(len(result.targets) for result in measured.values()), []
    for title, found in ((f"Targets missed, of {targets}", missed), ("Cells where a peer is faster or smaller", lost)):
        blocks.append(f"**{title}: {sum(map(len, found.values()))}.**")
        blocks.append("\n".join(f"- {_link(part)}. {_names(names)}" for part, names in found.items() if names))
    return "\n\n".join(filter(None, [*blocks, _wrap(" ".join(gaps))]))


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


def _cells(results: Results, part: str, titles: Mapping[str, str]) -> dict[str, Cell]:
    """Those of a part's cells that have a title and a peer, by their titles."""
    cells = results.get(part, Result()).cells
    return {titles[cell.label]: cell for cell in cells if cell.label in titles and cell.fastest()}


def charted(results: Results) -> dict[str, Cell]:
    return _cells(results, "core", CHARTED)


def _beside_the_best_peer(results: Results) -> Iterator[list[str]]:
    rows = [(title, cell, US, "µs") for title, cell in _cells(results, "loop", IN_TRAINING).items()]
    for part, title, ours in (("core", "MuJoCo memory", US), ("atari", "Atari memory, compressed", COMPRESSED)):
        rows.append((title, Cell(title, results.get(part, Result()).bytes_a_step), ours, "bytes"))
    for title, cell, ours, unit in rows:
        if peer := cell.fastest():
            yield [title, f"{figure(cell.times[ours])} {unit}", f"{figure(cell.times[peer])} ({peer})"]


def headline(results: Results) -> str:
    """The README's table, chart and line of losses. A figure whose part has no result is left out."""
    if not (measured := _measured(results)):
        return f"See the [benchmarks]({PAGE}). {UNMEASURED}"
    blocks = []
    if rows := list(_beside_the_best_peer(measured)):
        blocks.append(markdown(["The buffer's cost per step of a training loop", US, "Best other buffer"], rows))
    if charted(measured):
        blocks.append(f"![Batches a second from jitreplay and other buffers]({CHART})")
    lost = [text for (part, cell), text in CHIEF_LOSSES.items() if part in measured and cell in measured[part].losses]
    where = f"Where we lose: {'; '.join(lost)}. " if lost else ""
    link = f"The benchmarks list [every loss and missed target]({PAGE}#where-jitreplay-falls-short)."
    return "\n\n".join([*blocks, _wrap(where + link)])
