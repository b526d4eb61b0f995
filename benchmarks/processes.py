"""An actor and a learner in two processes, beside the peers; and what idle writers and many envs cost a learner.

One forked actor and one prioritized learner run on the standard steps, alone and then both flat out, in 9 rounds of 0.3
s. The learner's step is a sample of 256 and its update.
"""

import contextlib
import multiprocessing
import time
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch

from benchmarks import workload
from benchmarks.harness import Call, race, settle
from benchmarks.peers.processes import CONTENDERS, PACKAGES, Jitreplay
from benchmarks.report import US, Report, reporting
from benchmarks.workload import sized

BATCH = 256
ROUNDS, SECONDS = sized((9, 0.3), (1, 0.05))


class Rate(NamedTuple):
    calls: float  # a second
    cpu: float  # microseconds a call, which other programs on the same cores disturb less


def flat_out(call: Call, start: float) -> Rate:
    """Call for `SECONDS` from a moment that the other process knows too."""
    time.sleep(max(start - time.monotonic(), 0))
    count, cpu = 0, time.process_time()
    while not count or time.monotonic() < start + SECONDS:
        for _ in range(16):
            result = call()  # noqa: F841 (a training loop holds its last batch while it draws the next)
        count += 16
    return Rate(count / (time.monotonic() - start), 1e6 * (time.process_time() - cpu) / count)


def _act(add: Call, pipe: Any, other_end: Any) -> None:
    other_end.close()  # so that it ends with its parent
    pipe.send(add())
    while True:
        pipe.send(flat_out(add, pipe.recv()))


@contextlib.contextmanager
def actor(add: Call) -> Iterator[Any]:
    """A pipe to a process that has added once, and runs flat out from each moment that it is sent."""
    pipe, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(target=_act, args=(add, theirs, pipe), daemon=True)
    process.start()
    theirs.close()
    try:
        pipe.recv()
        yield pipe
    finally:
        process.kill()
        process.join()


def one_round(step: Call, pipe: Any) -> tuple[Rate, Rate, Rate, Rate]:
    """The actor alone, the learner alone, and each beside the other."""
    pipe.send(time.monotonic() + 0.01)
    adds = pipe.recv()
    step()  # catching up with all those adds belongs to neither measurement
    steps = flat_out(step, time.monotonic())
    pipe.send(start := time.monotonic() + 0.01)
    steps_together = flat_out(step, start)
    return adds, steps, pipe.recv(), steps_together


def side_by_side(report: Report) -> None:
    data, errors = workload.columns(workload.STEPS), torch.randn(BATCH)
    contenders = report.build({name: partial(make, data) for name, make in CONTENDERS.items()})
    rounds: dict[str, list[tuple[Rate, ...]]] = {name: [] for name in contenders}
    with contextlib.ExitStack() as stack:
        pipes = {name: stack.enter_context(actor(each.add)) for name, each in contenders.items()}
        for _ in range(ROUNDS):
            for name, each in contenders.items():
                settle()
                rounds[name].append(one_round(partial(each.step, BATCH, errors), pipes[name]))

    # Both rates of a pair come from one round, since either side would look best in a round where the other stalled.
    best = {}
    for name, found in rounds.items():
        adds, steps = (max(rates[side] for rates in found) for side in (0, 1))
        shares = [min(rates[2].calls / adds.calls, rates[3].calls / steps.calls) for rates in found]
        best[name] = adds, steps, *found[shares.index(max(shares))][2:]
    header = ["adds alone", f"steps of {BATCH} alone", "adds together", "steps together"]
    rows = ([name, *(rate.calls for rate in rates), *(rate.cpu for rate in rates[2:])] for name, rates in best.items())
    report.table(["calls a second", *header, "their CPU µs, an add", "a step"], rows)
    for i, what in enumerate(header):
        times = {name: 1e6 / rates[i].calls for name, rates in best.items()}
        report.compare(what, times.pop(US), times)
    ours = best[US]
    kept = {
        who: report.at_least(f"rate together: {who}", 100 * ours[side + 2].calls / ours[side].calls, 60, "%")
        for side, who in enumerate(("the actor", "the learner"))
    }
    report.say(f"Our rates together, over those alone (≥ 60%): {report.listed(kept)}.")


def idle(report: Report) -> None:
    one, errors = Jitreplay(workload.columns(workload.STEPS)), torch.randn(BATCH)
    hundred, many = (Jitreplay(workload.columns(workload.STEPS // envs, envs), envs) for envs in (100, 4096))
    step = {name: column[0] for name, column in workload.columns(1).items()}
    with contextlib.ExitStack() as stack:
        for env in range(100):
            stack.enter_context(actor(partial(hundred.buffer.writer(env).add, step)))
        times = race({each: partial(each.step, BATCH, errors) for each in (one, hundred, many)})
    ratios = {
        what: report.at_most(f"a step: {what}", times[each] / times[one], 1.3)
        for what, each in (("with 100 idle writers", hundred), ("with 4,096 envs", many))
    }
    report.say(f"A step's time, over that with one env (≤ 1.3×): {report.listed(ratios)}.")


def main() -> None:
    torch.set_num_threads(1)  # each process has one core
    with reporting(*PACKAGES) as report:
        side_by_side(report)
        idle(report)


if __name__ == "__main__":
    main()
