"""The buffer's share of a training step in each script of this folder, before and after its port.

The scripts take turns, with one torch thread, and each figure is the median of the rounds. It needs the `sb3` and
`zarr` extras, and takes a few minutes. Run nothing else meanwhile.
"""

import argparse
import contextlib
import io
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import cleanrl_after
import cleanrl_before
import diffusion_after
import diffusion_before
import torch
import tutorial_after
import tutorial_before
import tutorial_drop_in
from stopwatch import Stopwatch

PAGE = Path(__file__).resolve().parents[2] / "docs/porting.md"
CLEANRL_STEPS, TUTORIAL_STEPS, DIFFUSION_STEPS = 20_000, 3000, 200

Train = Callable[..., Stopwatch]  # it takes a seed
Pair = tuple[Stopwatch, Stopwatch]  # before and after


def ports(pusht: Path | None) -> dict[str, tuple[Train, Train]]:
    """Each row's two runs."""
    rows = {
        "CleanRL": (cleanrl_before, cleanrl_after, {"steps": CLEANRL_STEPS}),
        "The tutorial": (tutorial_before, tutorial_after, {"steps": TUTORIAL_STEPS}),
        "The tutorial, drop-in": (tutorial_before, tutorial_drop_in, {"steps": TUTORIAL_STEPS}),
    }
    if pusht:
        options = {"path": pusht, "steps": DIFFUSION_STEPS}
        rows["Diffusion Policy"] = diffusion_before, diffusion_after, options
        rows["The same, `--workers 1`"] = diffusion_before, diffusion_after, options | {"workers": 1}
    return {
        name: (partial(before.train, **options), partial(after.train, **options))
        for name, (before, after, options) in rows.items()
    }


def table(results: dict[str, list[Pair]]) -> str:
    lines = ["| Script | Share before | Share after | A step before | A step after |", "| --- " * 5 + "|"]
    for name, rounds in results.items():
        sides = list(zip(*rounds, strict=True))
        shares = [f"{median(each.share for each in side):.1%}" for side in sides]
        steps = [f"{median(each.step_seconds for each in side) * 1e3:.3g} ms" for side in sides]
        lines.append(f"| {' | '.join([name, *shares, *steps])} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pusht", type=Path, nargs="?", help="the Push-T Zarr store; without it, only the DQNs run")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--write-docs", action="store_true", help="put the table into docs/porting.md")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    if args.pusht and not args.pusht.exists():
        parser.error(f"{args.pusht} doesn't exist. Give the path of Diffusion Policy's Push-T store.")
    if args.write_docs and not args.pusht:
        parser.error("--write-docs needs the path of the Push-T store, since the page has its rows")
    torch.set_num_threads(1)

    results: dict[str, list[Pair]] = {}
    for seed in range(args.rounds):
        for name, trains in ports(args.pusht).items():
            with contextlib.redirect_stdout(io.StringIO()):
                before, after = (train(seed=seed) for train in trains)
            print(f"{name}, round {seed + 1}\n  Before: {before}\n  After: {after}", flush=True)
            results.setdefault(name, []).append((before, after))
    print(f"\n{table(results)}")
    if args.write_docs:
        figures = re.compile(r"(?<=<!-- generated: shares -->).*?(?=<!-- end of generated -->)", re.DOTALL)
        PAGE.write_text(figures.sub(f"\n\n{table(results)}\n\n", PAGE.read_text()))


if __name__ == "__main__":
    main()
