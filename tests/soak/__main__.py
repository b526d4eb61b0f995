"""Play every feature against the naive model for a long time, and check values, memory and the trees' totals."""

import argparse
import faulthandler
import math
import signal
import sys
import warnings

import torch

from tests.soak import report
from tests.soak.run import Soak


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tests.soak", description=__doc__)
    parser.add_argument("--minutes", type=float, default=20, help="wall time in all; the round under way is finished")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--updates", type=float, default=1e8, help="of each of the two trees")
    parser.add_argument("--write-docs", action="store_true", help="put a passing run's figures in docs/testing.md")
    options = parser.parse_args()
    if not (0 <= options.minutes < math.inf and options.seed >= 0 and 1 <= options.updates < math.inf):
        parser.error("--minutes and --seed must be 0 or more, and --updates 1 or more")
    if sys.platform != "linux" or not __debug__:
        parser.error("the soak needs Linux's /proc, and assert statements, which -O removes")
    if options.write_docs:
        report.around_figures(report.PAGE.read_text())  # so that a page with no place for them fails now

    faulthandler.enable()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    warnings.filterwarnings("ignore", ".*overlap", UserWarning)
    torch.set_num_threads(1)
    print(f"Soaking with seed {options.seed} for {options.minutes:g} minutes.", file=sys.stderr)
    soak = Soak(options.seed)
    try:
        soak.run(options.minutes, int(options.updates))
    except KeyboardInterrupt:
        print(f"Interrupted in round {soak.rounds}.", file=sys.stderr)
        return 130

    print(figures := report.figures(soak), flush=True)
    if soak.failures:
        print(f"FAILED with --seed {options.seed}", *soak.failures, sep="\n", file=sys.stderr)
        return 1
    if options.write_docs:
        if not soak.is_judged:
            print("The run was too short for the manual. Give it more --minutes.", file=sys.stderr)
            return 1
        report.PAGE.write_text(figures.join(report.around_figures(report.PAGE.read_text())))
    return 0


if __name__ == "__main__":
    sys.exit(main())
