"""The Stable-Baselines3 adapter beside that library's own buffers, through the calls that its algorithms make."""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete
from stable_baselines3.common import buffers

import jitreplay as jr
from benchmarks import atari, workload
from benchmarks.harness import Call, floor_of, race
from benchmarks.peers.atari import ACTIONS, FRAME, STACK, Play
from benchmarks.peers.core import without_copies
from benchmarks.report import COMPRESSED, FLOOR, US, Cell, Report, reporting
from jitreplay.adapters.sb3 import ReplayBuffer

THEIRS = "Stable-Baselines3"
EPISODE = 500  # steps
Step = tuple[Any, ...]


def episode(envs: int) -> list[Step]:
    """What the library hands over, until all envs time out."""
    data = workload.columns(EPISODE + 1, envs)
    obs, ends = data["obs"], [False] * (EPISODE - 1) + [True]
    return [
        (obs[t], obs[t + 1], data["action"][t], data["reward"][t], np.full(envs, end), infos(end) * envs)
        for t, end in enumerate(ends)
    ]


def infos(timed_out: bool) -> list[dict[str, bool]]:
    return [{"TimeLimit.truncated": timed_out}]


def adder(buffer: Any, steps: list[Step]) -> Call:
    cycle = itertools.cycle(steps)
    return lambda: buffer.add(*next(cycle))


def sample_times(made: dict[str, Any]) -> dict[str, float]:
    calls = {name: partial(buffer.sample, 256) for name, buffer in made.items()}
    return race({FLOOR: floor_of(calls[US]()), **calls})


def row(report: Report, cell: Cell, target: float) -> list[Any]:
    return [cell.label, cell.times[US], cell.times.get(FLOOR), cell.times[THEIRS], report.judge(cell, target)]


def speed(report: Report) -> None:
    spaces, rows = (Box(0, 1, (workload.OBS,)), Box(0, 1, (workload.ACTION,))), []
    for what, envs, peer, options in (
        ("", 1, buffers.ReplayBuffer, {}),
        (", 16 envs", 16, buffers.ReplayBuffer, {}),
        (", 3-step returns", 1, buffers.NStepReplayBuffer, {"n_steps": 3, "gamma": 0.99}),
    ):
        kinds, steps = {US: ReplayBuffer, THEIRS: peer}, episode(envs)
        made = {name: kind(workload.STEPS, *spaces, "cpu", envs, **options) for name, kind in kinds.items()}
        without_copies(made[THEIRS])
        adders = {name: adder(buffer, steps) for name, buffer in made.items()}
        for add, _ in itertools.product(adders.values(), range(workload.STEPS // envs)):
            add()
        rows.append(row(report, Cell(f"sample of 256{what}", sample_times(made)), 4))
        rows.append(row(report, Cell(f"add{what}", race(adders)), 1))
    report.table(["µs per call", US, FLOOR, THEIRS, "speed-up"], rows)


def stacks(play: Play) -> Iterator[Step]:
    """As from `VecFrameStack` and `VecTransposeImage`: the channels come first, but lie last in memory."""
    for obs, action, reward, next_obs, terminated, truncated in play:
        obs, next_obs = (np.stack(list(each), -1)[None].transpose(0, 3, 1, 2) for each in (obs, next_obs))
        done = np.array([terminated or truncated])
        yield obs, next_obs, np.array([action]), np.array([reward], np.float32), done, infos(truncated)


def bytes_a_step(buffer: Any) -> float:
    if isinstance(buffer, ReplayBuffer):
        return buffer.buffer.nbytes / len(buffer.buffer)
    return sum(value.nbytes for value in vars(buffer).values() if isinstance(value, np.ndarray)) / buffer.size()


def pong(report: Report, play: Play) -> None:
    common = (len(play), Box(0, 255, (STACK, *FRAME), np.uint8), Discrete(ACTIONS), "cpu")
    optimized = f"{THEIRS}, optimize_memory_usage"
    made = {
        US: ReplayBuffer(*common, fields={"obs": jr.Frames(STACK)}),
        COMPRESSED: ReplayBuffer(*common, fields={"obs": jr.Frames(STACK, compress=True)}),
        THEIRS: without_copies(buffers.ReplayBuffer(*common)),
        optimized: without_copies(
            buffers.ReplayBuffer(*common, optimize_memory_usage=True, handle_timeout_termination=False)
        ),
    }
    for step in stacks(play):
        for buffer in made.values():
            buffer.add(*step)
    sizes = {name: bytes_a_step(buffer) for name, buffer in made.items()}
    samples = sample_times(made)
    steps = list(stacks(atari.pack([itertools.islice(play, 100, 100 + atari.ADD_STEPS)])))
    adds = race({name: adder(buffer, steps) for name, buffer in made.items()})
    cells = [Cell("Pong: sample of 256", samples), Cell("Pong: add", adds)]
    report.races(f"µs per call, {len(play):,} steps", cells, {cells[0].label: 4, cells[1].label: 1})
    goals = {US: 7, COMPRESSED: 50}
    gains = {
        name: report.at_least(f"Pong: memory of {name}", sizes[THEIRS] / sizes[name], goals[name]) for name in goals
    }
    report.table(["Pong", "bytes a step", "times smaller"], ([name, sizes[name], gains.get(name)] for name in made))


def main() -> None:
    with reporting("stable-baselines3") as report:
        speed(report)
        for play in report.build({"Pong": partial(atari.recording, "pong")}).values():
            pong(report, play)


if __name__ == "__main__":
    main()
