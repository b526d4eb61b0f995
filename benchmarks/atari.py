"""Memory and speed on Atari stacks from random play. The first run records the games, and later ones reuse them."""

import itertools
import tracemalloc
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import jitreplay as jr
from benchmarks.harness import Call, Targets, build, describe_machine, race, table
from benchmarks.peers.atari import COMPRESSED, OURS, PACKAGES, PEERS, PLAIN, Play, Step

GAMES = ("pong", "breakout", "seaquest", "ms_pacman", "space_invaders", "enduro")
GAME_STEPS, RACE_STEPS = 10_000, 50_000
TRACED_STEPS = 2_500  # tracing a peer's allocations is slow
ADD_GAME, ADD_STEPS = "ms_pacman", 64  # few enough to stay in the CPU's cache, like stacks that an env just wrote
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


def adder(contender: Any, play: Play) -> Call:
    """Each stack is an array of its own, as from an env, and a step's obs is the previous step's next_obs."""
    steps = list(pack([itertools.islice(play, 100, 100 + ADD_STEPS)]))
    stacks = [steps[0].obs.copy(), *(step.next_obs.copy() for step in steps)]
    cycle = itertools.cycle([step._replace(obs=stacks[i], next_obs=stacks[i + 1]) for i, step in enumerate(steps)])
    return lambda: contender.add(next(cycle))


def speed(targets: Targets, plays: dict[str, Play]) -> list[str]:
    """Race the contenders, and return the names of those that are installed."""
    mixed = pack(itertools.islice(play, RACE_STEPS // len(plays)) for play in plays.values())
    contenders = build({name: partial(make, mixed) for name, make in (OURS | PEERS).items()})
    small, large = (race({name: partial(each.sample, n) for name, each in contenders.items()}) for n in (32, 512))
    adds = race({name: adder(each, plays[ADD_GAME]) for name, each in contenders.items() if hasattr(each, "add")})
    header = [f"µs per call, {len(mixed):,} steps", "sample 32", "sample 512", "add"]
    table(header, ([name, small[name], large[name], adds.get(name)] for name in contenders))

    # Overlapping views are shown, but do other work: obs and next_obs are neither contiguous nor independent.
    best = min((PEERS.keys() & large.keys()) - {"numpy frames, overlapping views"}, key=large.__getitem__)
    targets.at_least(f"sample of 512, against {best}", large[best] / large[PLAIN], 2.5)
    targets.at_least(f"compressed sample of 512, against {best}", large[best] / large[COMPRESSED], 1)
    if "cpprb" in contenders:
        targets.at_least("sample of 32, against cpprb", small["cpprb"] / small[PLAIN], 1)
    if "Tianshou" in contenders:
        targets.at_least("add, against Tianshou", adds["Tianshou"] / adds[PLAIN], 2)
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


def memory(targets: Targets, plays: dict[str, Play], installed: list[str]) -> None:
    names = [name for name in (*OURS, "cpprb", "Tianshou") if name in installed]
    sizes = {name: [bytes_a_step(name, play) for play in plays.values()] for name in names}
    table(["bytes a step", *plays, "mean"], ([name, *row, np.mean(row)] for name, row in sizes.items()))
    targets.at_most("bytes a step, in the worst game", max(sizes[PLAIN]), 7300, " B")
    targets.at_most("compressed bytes a step, on average", np.mean(sizes[COMPRESSED]), 1000, " B")
    targets.at_most("compressed bytes a step, in the worst game", max(sizes[COMPRESSED]), 1700, " B")


def main() -> None:
    describe_machine(*PACKAGES)
    plays = build({game: partial(recording, game) for game in GAMES})
    if len(plays) < len(GAMES):
        return
    targets = Targets()
    memory(targets, plays, speed(targets, plays))
    targets.report()


if __name__ == "__main__":
    main()
