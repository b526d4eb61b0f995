"""Run the benchmarks, each part in a process of its own, and write their figures into the docs and the README.

`make bench` installs the peers first. A part run by itself, as in `python -m benchmarks.core`, only prints its tables.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

from benchmarks import pages
from benchmarks.pages import CHART, PAGE, PARTS, README
from benchmarks.report import RESULT_VARIABLE, Result
from benchmarks.workload import QUICK_VARIABLE

ROOT = Path(__file__).resolve().parent.parent
RESULTS = "benchmarks/results.json"


def load(folder: Path) -> dict[str, Result]:
    kept = json.loads((folder / RESULTS).read_text()) if (folder / RESULTS).exists() else {}
    return {part: Result.from_json(result) for part, result in kept.items()}


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")


def _has_figures(result: Result) -> bool:
    return len(result.blocks) > len(result.skipped)


def run(modules: Mapping[str, str], folder: Path, quick: bool) -> list[str]:
    """Run each part's module, and keep its result at once. Return the parts that failed.

    Their old figures stay, as do those of a part that this machine can only skip, such as the GPU's.
    """
    environment = {name: value for name, value in os.environ.items() if name != QUICK_VARIABLE}
    environment |= {QUICK_VARIABLE: "1"} if quick else {}
    for part, module in modules.items():
        print(f"# {part}\n", flush=True)
        began = time.monotonic()
        with tempfile.TemporaryDirectory() as scratch:
            path = Path(scratch, "result.json")
            done = subprocess.run(
                [sys.executable, "-m", module], cwd=ROOT, env=environment | {RESULT_VARIABLE: str(path)}
            )
            results = load(folder)
            if done.returncode == 0 and path.exists():
                result = Result.from_json(json.loads(path.read_text()))
                if _has_figures(result) or not _has_figures(results.get(part, Result())):
                    results[part] = result
                results[part].failed = False
            else:
                results.setdefault(part, Result()).failed = True
        _write(folder / RESULTS, json.dumps({name: asdict(each) for name, each in results.items()}, indent=1) + "\n")
        print(f"{part} {'FAILED after' if results[part].failed else 'took'} {time.monotonic() - began:.0f} s.\n")
    return [part for part in modules if load(folder)[part].failed]


def publish(folder: Path) -> None:
    """Write the repository's pages into the folder, with the figures that are kept there."""
    results = load(folder)
    for name, blocks in ((PAGE, pages.page(results)), (README, {"headline": pages.headline(results)})):
        _write(folder / name, pages.rewrite((ROOT / name).read_text(encoding="utf-8"), blocks))
    if panels := pages.charted(results):
        from benchmarks import chart

        chart.draw(panels, results["core"].machine, folder / CHART)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"run only these, and keep the others' figures: {', '.join(PARTS)}")
    parser.add_argument("--quick", type=Path, metavar="FOLDER", help="try the code at tiny sizes, and write there")
    parser.add_argument("--pages", action="store_true", help="run nothing, and write the pages from the kept results")
    args = parser.parse_args(arguments)
    if unknown := [part for part in args.parts if part not in PARTS]:
        parser.error(f"no part is called {', '.join(unknown)}; choose among {', '.join(PARTS)}")
    if args.pages and args.parts:
        parser.error("--pages runs nothing, so it takes no parts")
    folder = args.quick.resolve() if args.quick else ROOT
    if args.quick and (folder == ROOT or folder.is_relative_to(ROOT / "docs")):
        parser.error(f"--quick measures nothing real, so it can't write into {args.quick}; give it a scratch folder")

    modules = {} if args.pages else {part: f"benchmarks.{part}" for part in args.parts or PARTS}
    try:
        failed = run(modules, folder, quick=args.quick is not None)
    finally:
        publish(folder)
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}. The other parts' figures are written.")


if __name__ == "__main__":
    main()
