"""The buffer's time inside a training loop, where a network's step has pushed its code and data out of the caches."""

import copy
import time
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from benchmarks import atari, workload
from benchmarks.harness import WAY, Call, bare_copy, floor_of, frozen_heap, settle
from benchmarks.peers import atari as atari_peers
from benchmarks.peers import core
from benchmarks.report import FLOOR, US, Cell, Report, figure, reporting
from benchmarks.workload import ACTION, OBS, SIZES, sized

ROUNDS, ROUND_SECONDS, LEAST_STEPS = sized((8, 0.04, 3), (1, 0, 1))
GAMMA, ATARI_BATCH = 0.99, 32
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


class Learner:
    """One step of Adam on the squared TD error, against a target network."""

    def __init__(self, network: nn.Module) -> None:
        self.online, self.target = network, copy.deepcopy(network).requires_grad_(False)
        self.optimizer = torch.optim.Adam(network.parameters(), 1e-4, fused=True)

    def values(self, obs: Tensor, action: Tensor, next_obs: Tensor) -> tuple[Tensor, Tensor]:
        raise NotImplementedError

    def __call__(self, batch: Any, weights: Tensor | None) -> Tensor:
        obs, action, reward, next_obs, terminated = batch
        value, later = self.values(obs, action, next_obs)
        error = value - (reward.flatten() + GAMMA * (1 - terminated.flatten().float()) * later)
        self.optimizer.zero_grad()
        (error**2 if weights is None else weights * error**2).mean().backward()
        self.optimizer.step()
        return error.detach()


class Critic(Learner):
    """The size of SAC's. It has no actor, so the stored action stands in for the next one."""

    def __init__(self) -> None:
        hidden = [nn.Linear(OBS + ACTION, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU()]
        super().__init__(nn.Sequential(*hidden, nn.Linear(256, 1), nn.Flatten(0)))

    def values(self, obs: Tensor, action: Tensor, next_obs: Tensor) -> tuple[Tensor, Tensor]:
        return self.online(torch.cat([obs, action], 1)), self.target(torch.cat([next_obs, action], 1))


class DQN(Learner):
    def __init__(self) -> None:
        shapes = ((atari_peers.STACK, 32, 8, 4), (32, 64, 4, 2), (64, 64, 3, 1))
        trunk = [layer for shape in shapes for layer in (nn.Conv2d(*shape), nn.ReLU())]
        head = [nn.Flatten(), nn.Linear(64 * 7 * 7, 512), nn.ReLU(), nn.Linear(512, atari_peers.ACTIONS)]
        super().__init__(nn.Sequential(*trunk, *head))

    def values(self, obs: Tensor, action: Tensor, next_obs: Tensor) -> tuple[Tensor, Tensor]:
        return self.online(obs / 255).gather(1, action.reshape(-1, 1))[:, 0], self.target(next_obs / 255).amax(1)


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


def show(report: Report, threads: int, found: dict[str, dict[str, list[Times]]]) -> None:
    setting, ratios = f"{threads} torch thread{'s' * (threads > 1)}", []
    for label, rounds in found.items():
        cell = Cell(f"{label}, {setting}", {name: medians(each).buffer for name, each in rounds.items()})
        ratios.append(report.judge(cell))
        # Whole steps differ by less than their noise, so a peer is ahead only if it is so in every round.
        ahead = {
            name: medians(rounds[name]).whole
            for name in cell.peers()
            if all(theirs.whole < ours.whole for theirs, ours in zip(rounds[name], rounds[US], strict=True))
        }
        report.compare(f"the whole step of {cell.label}", medians(rounds[US]).whole, ahead)

    def row(name: str) -> list[Any]:
        times = (medians(rounds[name]) if name in rounds else () for rounds in found.values())
        return [name, *(" / ".join(map(figure, each)) for each in times)]

    peers = dict.fromkeys(name for rounds in found.values() for name in rounds if name not in (US, FLOOR))
    rows = [row(US), row(FLOOR), ["the buffer's speed-up over the fastest peer", *ratios], *map(row, peers)]
    report.table([f"µs in the buffer / whole step, {setting}", *found], rows)


def main() -> None:
    torch.manual_seed(0)
    found: dict[int, dict[str, Any]] = {threads: {} for threads in (1, torch.get_num_threads())}
    with reporting("sumtree", "rlox", "flashbax", "jax", "cpprb", "ale-py") as report:
        for label, contenders, learn in loops(report):
            for threads, cells in found.items():
                torch.set_num_threads(threads)
                cells[label] = race_loops(contenders, learn)
        for threads, cells in found.items():
            show(report, threads, cells)


if __name__ == "__main__":
    main()
