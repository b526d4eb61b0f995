"""Memory and speed on Atari stacks from random play. The first run records the games, and later ones reuse them.

A stack is four frames of 84 by 84, and a sample gives `obs` and `next_obs`. "numpy frames" and "torch frames" are hand-
written indexing over single frames, whose add doesn't check that a stack follows the last. An add's floor copies one
frame. Our bytes are `nbytes` after two laps of a 10,000-step ring, and the peers' are traced on 2,500 steps.

A sample of 512 writes 29 MB. A bare copy of as many bytes can't meet the targets for large batches of frames, so those
are set against that copy.
"""

import itertools
import tracemalloc
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import jitreplay as jr
from benchmarks.harness import Call, bare_copy, best_ways, floor_of, race
from benchmarks.peers.atari import (
    OURS,
    OVERLAPPING,
    PACKAGES,
    PEERS,
    NumpyOverlapping,
    NumpyReusing,
    Play,
    Step,
    Torch,
)
from benchmarks.report import COMPRESSED, FLOOR, US, Cell, Report, reporting
from benchmarks.workload import sized

GAMES = ("pong", "breakout", "seaquest", "ms_pacman", "space_invaders", "enduro")
GAME_STEPS, RACE_STEPS = sized((10_000, 50_000), (300, 600))
TRACED_STEPS = sized(2_500, 50)  # tracing a peer's allocations is slow
ADD_GAME, ADD_STEPS = "ms_pacman", 64  # few enough to stay in the CPU's cache, like stacks that an env just wrote
SAME_ADD = (NumpyReusing, NumpyOverlapping, Torch)  # their add is that of "numpy frames"
CACHE = Path(__file__).parent.parent / ".cache" / "atari"


def pack(runs: Iterable[Iterable[Step]]) -> Play:
    """Join runs of consecutive steps, truncating the episode that each leaves open."""
    frames: list[Any] = []
    rows: list[list[Any]] = []
    for run in runs:
        fresh = True
        for obs, action, reward, next_obs, terminated, truncated in run:
            if fresh:
                frames.extend(obs)
            rows.append([len(frames) - len(obs), action, np.float32(reward), terminated, truncated])
            frames.append(next_obs[-1])
            fresh = terminated or truncated
        rows[-1][-1] = not rows[-1][-2]
    return Play(np.stack(frames), *map(np.array, zip(*rows, strict=True)))


def record(game: str) -> Play:
    from ale_py.vector_env import AtariVectorEnv

    env, rng = AtariVectorEnv(game, 1), np.random.default_rng(0)
    buffer = jr.ReplayBuffer.from_env(env, GAME_STEPS, output="numpy")
    env = jr.record(env, buffer)
    env.reset(seed=0)
    while len(buffer) < GAME_STEPS:
        env.step(rng.integers(env.single_action_space.n, size=1))
    env.close()
    steps = [Step(*row) for row in zip(*buffer.get(buffer.ids()).unpack(*Step._fields), strict=True)]
    play = pack([steps])
    for kept, real in zip(play, steps, strict=True):
        if not (np.array_equal(kept.obs, real.obs) and np.array_equal(kept.next_obs, real.next_obs)):
            raise RuntimeError(f"the stacks of {game} don't slide by one frame a step")
    return play


def recording(game: str) -> Play:
    path = CACHE / f"{game}-{GAME_STEPS}.npz"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_suffix(".part.npz")
        np.savez_compressed(unfinished, **vars(record(game)))
        unfinished.replace(path)
    with np.load(path) as arrays:
        return Play(**arrays)


def recordings(report: Report) -> dict[str, Play]:
    """Every game's, or none if they can't be recorded."""
    return report.build({"Atari": lambda: {game: recording(game) for game in GAMES}}).get("Atari", {})


def mix(plays: dict[str, Play]) -> Play:
    return pack(itertools.islice(play, RACE_STEPS // len(plays)) for play in plays.values())


def adder(contender: Any, play: Play) -> Call:
    """Each stack is an array of its own, as from an env, and a step's obs is the previous step's next_obs."""
    steps = list(pack([itertools.islice(play, 100, 100 + ADD_STEPS)]))
    stacks = [steps[0].obs.copy(), *(step.next_obs.copy() for step in steps)]
    cycle = itertools.cycle([step._replace(obs=stacks[i], next_obs=stacks[i + 1]) for i, step in enumerate(steps)])
    return lambda: contender.add(next(cycle))


def speed(report: Report, plays: dict[str, Play]) -> list[str]:
    """Race the contenders, and return the names of those that are installed."""
    mixed, cells = mix(plays), []
    contenders = report.build({name: partial(make, mixed) for name, make in (OURS | PEERS).items()})
    for n in (32, 512):
        calls = {name: partial(each.sample, n) for name, each in contenders.items()}
        cells.append(Cell(f"Atari {n}", best_ways(race({FLOOR: floor_of(calls[US]()), **calls})), [OVERLAPPING]))
    calls = {name: adder(each, plays[ADD_GAME]) for name, each in contenders.items() if not isinstance(each, SAME_ADD)}
    cells.append(Cell("Atari add", best_ways(race({FLOOR: bare_copy(mixed.frames[0].nbytes), **calls}))))
    report.races(f"µs per call, {len(mixed):,} steps", cells, {"Atari 512": 3.5})

    small, large, adds = cells
    report.speed_up(f"{large.label}, compressed, against {large.fastest()}", large, 1, COMPRESSED)
    if "cpprb" in contenders:
        report.at_least("Atari 32, against cpprb", small.times["cpprb"] / small.times[US], 1)
    if "Tianshou" in contenders:
        report.at_least("Atari add, against Tianshou", adds.times["Tianshou"] / adds.times[US], 2)
    return list(contenders)


def bytes_a_step(name: str, play: Play) -> float:
    """Ours is `nbytes` after a second lap of the ring. A peer's is traced, on a ring of the game's first steps."""
    if name in OURS:
        ours = OURS[name](play)
        for step in play:
            ours.add(step)
        return ours.buffer.nbytes / len(ours.buffer)
    play = pack([itertools.islice(play, TRACED_STEPS)])
    tracemalloc.start()
    peer = PEERS[name](play)  # noqa: F841 (alive while it is measured)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return held / len(play)


def memory(report: Report, plays: dict[str, Play], installed: list[str]) -> None:
    names = [name for name in (*OURS, "cpprb", "Tianshou") if name in installed]
    sizes = {name: [bytes_a_step(name, play) for play in plays.values()] for name in names}
    rows = {name: [*row, np.mean(row), max(row)] for name, row in sizes.items()}
    report.result.bytes_a_step = {name: np.mean(row) for name, row in sizes.items()}
    for i, game in enumerate(plays):
        peers = {name: row[i] for name, row in sizes.items() if name in PEERS}
        rows[US][i] = report.compare(f"uncompressed bytes: {game}", sizes[US][i], peers)
    for name, i, what, limit in (
        (US, -1, "bytes a step, in the worst game", 7300),
        (COMPRESSED, -2, "compressed bytes a step, on average", 1000),
        (COMPRESSED, -1, "compressed bytes a step, in the worst game", 1700),
    ):
        rows[name][i] = report.at_most(what, rows[name][i], limit, " B")
    report.table(["bytes a step", *plays, "mean", "worst"], ([name, *row] for name, row in rows.items()))


def main() -> None:
    with reporting(*PACKAGES) as report:
        if plays := recordings(report):
            memory(report, plays, speed(report, plays))


if __name__ == "__main__":
    main()
