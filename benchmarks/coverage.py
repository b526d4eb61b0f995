"""What `track_coverage` adds to a sample, on the standard buffer and on one of 2 GB.

Each pair races for 80 rounds. Coverage adds one random read for each row, beside the row's own three or four.
"""

import itertools
from functools import partial

import jitreplay as jr
from benchmarks import workload
from benchmarks.harness import race
from benchmarks.report import figure, reporting
from benchmarks.workload import SIZES, STEPS, sized

ROUNDS = sized(80, 2)
LAPS = (1, 12)  # of the standard steps, in a buffer


def main() -> None:
    data, rows = workload.columns(STEPS), []
    with reporting() as report:
        for laps, sampler in itertools.product(LAPS, (jr.Uniform(), jr.Prioritized())):
            pair = [jr.ReplayBuffer(laps * STEPS, sampler=sampler, seed=0, track_coverage=on) for on in (False, True)]
            for buffer in pair * laps:
                buffer.extend(data)
            rows.append(row := [f"{type(sampler).__name__}, {laps * STEPS:,}"])
            for n in SIZES:
                plain, tracked = race({i: partial(buffer.sample, n) for i, buffer in enumerate(pair)}, ROUNDS).values()
                cost = report.at_most(f"{row[0]}: {n}", 100 * (tracked / plain - 1), 15, "%")
                row.append(report.listed({f"{figure(plain)} to {figure(tracked)}:": cost}))
        report.table(["µs without and with, and the cost (≤ 15%)", *map(str, SIZES)], rows)


if __name__ == "__main__":
    main()
