"""Every leading peer inside a training loop on torch's default threads, and what the whole step takes with each.

It is the loop of `benchmarks.step`, with DQN's network for Atari. torch's idle workers spin after its calls, and
compete with a buffer's. The figures are medians of 8 interleaved rounds. A whole step counts as lost when a peer's is
faster in every round.
"""

import time
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks import atari, workload
from benchmarks.harness import WAY, Call, bare_copy, floor_of, frozen_heap, settle
from benchmarks.learners import DQN, Critic, Learner
from benchmarks.peers import atari as atari_peers
from benchmarks.peers import core
from benchmarks.report import FLOOR, US, Cell, Report, figure, reporting
from benchmarks.workload import SIZES, sized

ROUNDS, ROUND_SECONDS, LEAST_STEPS = sized((8, 0.04, 3), (1, 0, 1))
ATARI_BATCH = 32
# The peers that lead in the cells of the core, and of Atari.
STANDARD = ("numpy arrays", "numpy, packed rows", "numpy and the Rust sumtree", "rlox", "Flashbax")
ATARI = ("numpy frames", "torch frames", "cpprb")


class Calls(NamedTuple):
    """A buffer's side of the loop. With an `update`, `draw` gives the weights and the rows too."""

    add: Call
    draw: Callable[[], Any]
    update: Callable[[Any, Tensor], object] | None = None


class Times(NamedTuple):
    """Mean microseconds a step, in one round."""

    buffer: float
    whole: float


def train(calls: Calls, learn: Learner, steps: int) -> Times:
    """The first step isn't counted. A batch is let go when the next replaces it, which is on the buffer's time."""
    (add, draw, update), clock = calls, time.perf_counter
    inside, weights, rows = 0.0, None, None
    for count in range(steps + 1):
        start = clock()
        if count == 1:
            began, inside = start, 0.0
        add()
        if update is None:
            batch = draw()
        else:
            batch, weights, rows = draw()
        inside += clock() - start
        errors = learn(batch, weights)
        if update is not None:
            start = clock()
            update(rows, errors)
            inside += clock() - start
    return Times(1e6 * inside / steps, 1e6 * (clock() - began) / steps)


def with_floor(contenders: dict[str, Calls], added_bytes: int) -> dict[str, Calls]:
    """The floor gives the same batch at each step, and updates nothing."""
    floor, add = floor_of(contenders[US].draw()), bare_copy(added_bytes)
    if contenders[US].update is None:
        return contenders | {FLOOR: Calls(add, floor)}

    def draw() -> Any:
        *batch, weights, rows = floor()
        return batch, weights, rows

    return contenders | {FLOOR: Calls(add, draw, lambda rows, errors: None)}


def race_loops(contenders: dict[str, Calls], learn: Learner) -> dict[str, list[Times]]:
    """Each contender's rounds, in its fastest way. All train one network, and each round starts with another one."""
    names, rounds = list(contenders), {name: [] for name in contenders}
    with frozen_heap():
        quickest = min(train(calls, learn, 1).whole for calls in contenders.values())
        steps = max(LEAST_STEPS, round(1e6 * ROUND_SECONDS / quickest))
        for turn in range(ROUNDS):
            first = turn % len(names)
            for name in names[first:] + names[:first]:
                settle()
                rounds[name].append(train(contenders[name], learn, steps))
    best: dict[str, list[Times]] = {}
    for name, found in rounds.items():
        peer = name.partition(WAY)[0]
        best[peer] = min(found, best.get(peer, found), key=lambda each: medians(each).buffer)
    return best


def medians(rounds: list[Times]) -> Times:
    return Times(*map(median, zip(*rounds, strict=True)))


def loops(report: Report) -> Iterator[tuple[str, dict[str, Calls], Learner]]:
    def build(makers: dict[str, Any], peers: tuple[str, ...], steps: Any) -> dict[str, Any]:
        chosen = (name for name in makers if name.partition(WAY)[0] in (US, *peers))
        return report.build({name: partial(makers[name], steps) for name in chosen})

    made = build(core.OURS | core.PEERS, STANDARD, workload.columns(workload.STEPS))
    for n in SIZES:
        calls = {name: Calls(it.add, partial(it.sample, n)) for name, it in made.items() if hasattr(it, "sample")}
        yield f"uniform {n}", with_floor(calls, workload.STEP_BYTES), Critic()
    for n in SIZES:
        calls = {
            name: Calls(it.push, partial(it.draw, n), it.update) for name, it in made.items() if hasattr(it, "draw")
        }
        yield f"prioritized {n}", with_floor(calls, workload.STEP_BYTES), Critic()
    if plays := atari.recordings(report):
        made, play = build(atari_peers.OURS | atari_peers.PEERS, ATARI, atari.mix(plays)), plays[atari.ADD_GAME]
        calls = {name: Calls(atari.adder(it, play), partial(it.sample, ATARI_BATCH)) for name, it in made.items()}
        yield f"Atari {ATARI_BATCH}", with_floor(calls, play.frames[0].nbytes), DQN()


def show(report: Report, found: dict[str, dict[str, list[Times]]]) -> None:
    ratios = []
    for label, rounds in found.items():
        cell = Cell(label, {name: medians(each).buffer for name, each in rounds.items()})
        ratios.append(report.judge(cell))
        # Whole steps differ by less than their noise, so a peer is ahead only if it is so in every round.
        ahead = {
            name: medians(rounds[name]).whole
            for name in cell.peers()
            if all(theirs.whole < ours.whole for theirs, ours in zip(rounds[name], rounds[US], strict=True))
        }
        report.compare(f"the whole step: {cell.label}", medians(rounds[US]).whole, ahead)

    def row(name: str) -> list[Any]:
        times = (medians(rounds[name]) if name in rounds else None for rounds in found.values())
        return [name, *(each and f"{figure(each.buffer)} ({figure(each.whole)})" for each in times)]

    peers = dict.fromkeys(name for rounds in found.values() for name in rounds if name not in (US, FLOOR))
    rows = [row(US), row(FLOOR), ["the buffer's speed-up", *ratios], *map(row, peers)]
    report.table([f"µs in the buffer (whole step), {torch.get_num_threads()} torch threads", *found], rows)


def main() -> None:
    torch.manual_seed(0)
    with reporting("sumtree", "rlox", "flashbax", "jax", "cpprb", "ale-py") as report:
        show(report, {label: race_loops(contenders, learn) for label, contenders, learn in loops(report)})


if __name__ == "__main__":
    main()
