"""Blind Cliffwalk (Schaul et al. 2016, appendix B.1): the updates that Q-learning needs under each sampler.

Only one of the 2**n action sequences is rewarded, and the buffer holds them all. At its largest n, the median
learner must need at most half as many updates with `Prioritized`, and with `Ranked`, as with `Uniform`. The learner
is an `@njit` loop that calls the buffer through `buffer.compiled()`.
"""

import argparse
import importlib.util
import math
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numba
import numpy as np

import jitreplay as jr

GOAL = 2  # times fewer updates than uniform replay
STEP_SIZE = 1 / 4
TOLERANCE = 1e-3  # of the mean squared error over all 2n values
PATIENCE = 200  # updates per transition held, after which a run has failed
SAMPLERS = {"uniform": jr.Uniform(), "proportional": jr.Prioritized(alpha=1, eps=1e-6), "ranked": jr.Ranked(alpha=1)}


def true_values(n: int) -> np.ndarray:
    """Q, shaped (state, action). The right action in state s is s % 2."""
    values, states = np.zeros((n, 2)), np.arange(n)
    values[states, states % 2] = (1 - 1 / n) ** (n - 1 - states)
    return values


def transitions(n: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """The episodes of all 2**n action sequences, in random order. Bit s of a sequence is its action in state s."""
    steps = []
    for sequence in rng.permutation(2**n).tolist():
        for state in range(n):
            action = sequence >> state & 1
            right, last = action == state % 2, state == n - 1
            ended = last or not right
            steps.append((state, action, right and last, 0 if ended else state + 1, ended))
            if ended:
                break
    return dict(zip(("obs", "action", "reward", "next_obs", "terminated"), np.array(steps).T, strict=True))


def replay(handle: Any, batch: Any, q: np.ndarray, truth: np.ndarray, step_size: float, limit: int) -> float:
    """Learn from one step at a time. Returns the updates until Q was within the tolerance, or infinity."""
    squares = ((q - truth) ** 2).sum()  # kept equal to this
    for update in range(1, limit + 1):
        handle.sample(batch)
        state, action, next_state = batch.obs[0], batch.action[0], batch.next_obs[0]
        error = batch.reward[0] + batch.discount[0] * max(q[next_state, 0], q[next_state, 1]) - q[state, action]
        squares -= (q[state, action] - truth[state, action]) ** 2
        q[state, action] += step_size * error
        squares += (q[state, action] - truth[state, action]) ** 2
        if squares < TOLERANCE * q.size:
            return update
        handle.update_priorities(batch.ids[0], error)
    return math.inf


compiled_replay = numba.njit(replay)


class PythonHandle:
    """`Ranked` sorts in Python, so it has no compiled handle. With this one, the same loop runs uncompiled."""

    def __init__(self, buffer: jr.ReplayBuffer) -> None:
        self.buffer, self.update_priorities = buffer, buffer.update_priorities

    def sample(self, batch: SimpleNamespace) -> None:
        drawn = self.buffer.sample(1)
        vars(batch).update(drawn, ids=drawn.ids)


def learn(n: int, sampler: jr.Uniform | jr.Prioritized | jr.Ranked, seed: int) -> tuple[float, np.ndarray]:
    """The number of updates that a learner needed, and its Q."""
    rng = np.random.default_rng(seed)
    steps, ends, views = transitions(n, rng), jr.Ends(truncated=None), [jr.NStep(1, gamma=1 - 1 / n)]
    buffer = jr.ReplayBuffer(len(steps["obs"]), sampler=sampler, views=views, ends=ends, output="numpy", seed=seed)
    buffer.extend(steps)

    q = rng.normal(0, 0.1, (n, 2))
    task = q, true_values(n), STEP_SIZE, PATIENCE * len(buffer)
    if isinstance(sampler, jr.Ranked):
        return replay(PythonHandle(buffer), SimpleNamespace(), *task), q
    with buffer.compiled() as handle:
        return compiled_replay(handle, handle.new_batch(1), *task), q


def plot(updates: dict[str, dict[int, list[float]]], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure((6.4, 3.8), facecolor="white", layout="constrained")
    ax = figure.subplots()
    for (name, runs), marker in zip(updates.items(), "so^", strict=True):
        sizes, counts = list(runs), np.array(list(runs.values()))
        (line,) = ax.plot(sizes, np.median(counts, 1), marker=marker, markersize=4, label=name)
        ax.fill_between(sizes, counts.min(1), counts.max(1), color=line.get_color(), alpha=0.2, linewidth=0)
    ax.set(title="Blind Cliffwalk", xlabel="states, n", ylabel="updates to learn Q", yscale="log")
    ax.set_xticks(list(updates["uniform"]))
    ax.grid(alpha=0.3)
    ax.legend(loc="upper left")
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="the first seed")
    parser.add_argument("--seeds", type=int, default=10, help="how many seeds to take the median of")
    parser.add_argument("--states", type=int, default=16, help="the largest n; each further state doubles the work")
    parser.add_argument("--ranked-states", type=int, default=14, help="the largest n for Ranked, which is not compiled")
    parser.add_argument("--plot", type=Path, metavar="PATH", help="a picture to write, such as cliffwalk.svg")
    args = parser.parse_args()
    if args.seed < 0 or args.seeds < 1 or min(args.states, args.ranked_states) < 2:
        parser.error("--seed must be at least 0, --seeds at least 1, and --states and --ranked-states at least 2")
    if args.plot and not (args.plot.parent.is_dir() and importlib.util.find_spec("matplotlib")):
        parser.error("--plot needs a path in a folder that exists, and matplotlib (the `plots` extra)")

    seeds, updates = range(args.seed, args.seed + args.seeds), {name: {} for name in SAMPLERS}
    print("Median updates\n n" + "".join(f"{name:>14}" for name in SAMPLERS))
    for n in range(2, args.states + 1):
        for name, sampler in SAMPLERS.items():
            if name != "ranked" or n <= args.ranked_states:
                updates[name][n] = [learn(n, sampler, seed)[0] for seed in seeds]
        medians = [np.median(runs[n]) for runs in updates.values() if n in runs]
        print(f"{n:2}" + "".join(f"{median:14,.0f}" for median in medians), flush=True)
    if args.plot:
        plot(updates, args.plot)
    for name in ("proportional", "ranked"):
        n = max(updates[name])
        median, uniform = np.median(updates[name][n]), np.median(updates["uniform"][n])
        if math.inf in (median, uniform):
            sys.exit(f"The median learner didn't converge within {PATIENCE} updates per transition.")
        if GOAL * median > uniform:
            sys.exit(f"Priorities didn't cut the updates by a factor of {GOAL}.")


if __name__ == "__main__":
    main()
