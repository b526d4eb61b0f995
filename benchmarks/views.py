"""N-step returns, windows, advantages and hindsight beside their peers, and their cost as episodes multiply.

The steps are the standard ones with both flags, except for hindsight, which has dict observations and episodes of 50.
As episodes multiply, each call is an add and a sample of 256.
"""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

import jitreplay as jr
from benchmarks import workload
from benchmarks.harness import Call, floor_of, race
from benchmarks.peers import views as peers
from benchmarks.peers.views import BATCH, GAMMA, LENGTH, WINDOWS, N
from benchmarks.report import FLOOR, US, Cell, Report, reporting
from benchmarks.workload import STEPS, Columns

TIME_LIMIT = 1000
ROLLOUT, ENVS = 2048, 16
GOAL_SIZES = {"observation": 25, "achieved_goal": 3, "desired_goal": 3}
GOAL_ACTION, GOAL_EPISODE = 4, 50
FEW, MANY = 100, STEPS // 20
SHORT_WINDOW = 8  # it has to fit in the shortest episodes, which have 20 steps

Row = list[Any]


def standard_steps() -> Columns:
    """The standard workload, with the episodes that reach a time limit truncated."""
    data = workload.columns(STEPS)
    truncated = np.zeros(STEPS, bool)
    for before, last in itertools.pairwise([-1, *data["terminated"].nonzero()[0], STEPS]):
        truncated[before + TIME_LIMIT : last : TIME_LIMIT] = True
    return data | {"truncated": truncated}


def even_episodes(length: int) -> Columns:
    return {"terminated": np.zeros(STEPS, bool), "truncated": np.arange(1, STEPS + 1) % length == 0}


def goal_steps() -> Columns:
    """Steps the size of FetchPickAndPlace's."""
    rng = np.random.default_rng(0)
    obs, next_obs = ({name: rng.random((STEPS, n), np.float32) for name, n in GOAL_SIZES.items()} for _ in range(2))
    obs["desired_goal"] = next_obs["desired_goal"] = obs["desired_goal"][::GOAL_EPISODE].repeat(GOAL_EPISODE, 0)
    return {
        "obs": obs,
        "action": rng.random((STEPS, GOAL_ACTION), np.float32),
        "reward": peers.goal_reward(next_obs["achieved_goal"], next_obs["desired_goal"]),
        "next_obs": next_obs,
        **even_episodes(GOAL_EPISODE),
    }


def against_peers(report: Report, data: Columns, goals: Columns) -> Iterator[Row]:
    def pair(ours: Callable[..., Call], name: str, theirs: Callable[..., Call], *args: object) -> dict[str, Call]:
        return report.build({US: partial(ours, *args), name: partial(theirs, *args)})

    def duel(what: str, target: float, calls: dict[str, Call]) -> Row:
        cell = Cell(what, race({FLOOR: floor_of(calls[US]()), **calls}))
        peer = cell.fastest()
        return [what, cell.times[US], cell.times[FLOOR], peer, cell.times.get(peer), report.judge(cell, target)]

    calls = pair(peers.our_nstep, "Stable-Baselines3's NStepReplayBuffer", peers.sb3_nstep, data)
    yield duel(f"{N}-step sample of {BATCH}", 10, calls)

    calls = pair(peers.our_windows, "TorchRL's SliceSampler", peers.torchrl_windows, data, False)
    yield duel(f"add, then {WINDOWS} windows of {LENGTH}", 8, calls)

    calls = pair(peers.our_windows, "TorchRL's PrioritizedSliceSampler", peers.torchrl_windows, data, True)
    yield duel(f"add, then {WINDOWS} prioritized windows of {LENGTH} and their update", 40, calls)

    rollout = workload.columns(ROLLOUT, ENVS)
    values = np.random.default_rng(1).standard_normal((ROLLOUT + 1, ENVS), np.float32)
    arrays = rollout["reward"], values, rollout["terminated"]
    calls = pair(peers.our_gae, "Stable-Baselines3's RolloutBuffer", peers.sb3_gae, *arrays)
    for call in calls.values():
        torch.testing.assert_close(call(), calls[US](), rtol=1e-5, atol=1e-4)
    yield duel(f"GAE over {ROLLOUT:,} steps of {ENVS} envs", 100, calls)

    calls = pair(peers.our_hindsight, "Stable-Baselines3's HerReplayBuffer", peers.sb3_hindsight, goals)
    yield duel(f"hindsight sample of {BATCH}", 10, calls)


def by_episodes(report: Report, data: Columns, goals: Columns) -> Iterator[Row]:
    def stepper(view: Any, steps: Columns, episodes: int) -> Call:
        length = STEPS // episodes
        buffer = peers.filled(steps | even_episodes(length), view)
        step = {
            name: {key: leaf[0] for key, leaf in column.items()} if isinstance(column, dict) else column[0]
            for name, column in steps.items()
            if name not in ("terminated", "truncated")
        }
        count = itertools.count(1)

        def call() -> object:
            buffer.add(**step, terminated=False, truncated=next(count) % length == 0)
            return buffer.sample(BATCH)

        return call

    for name, view, steps in (
        (f"NStep({N})", jr.NStep(N, GAMMA), data),
        (f"Sequence({SHORT_WINDOW})", jr.Sequence(SHORT_WINDOW, edges="skip"), data),
        ("Hindsight", jr.Hindsight(peers.goal_reward, terminated_fn=None), goals),
    ):
        few, many = race({episodes: stepper(view, steps, episodes) for episodes in (FEW, MANY)}).values()
        what = f"{name}: add and sample with {MANY:,} episodes, over {FEW}"
        yield [name, few, many, report.at_most(what, many / few, 1.25)]


def main() -> None:
    data, goals = standard_steps(), goal_steps()
    with reporting(*peers.PACKAGES) as report:
        report.table(["µs per call", US, FLOOR, "peer", "its time", "speed-up"], against_peers(report, data, goals))
        header = ["µs per add and sample", f"{FEW} episodes", f"{MANY:,} episodes", "ratio"]
        report.table(header, by_episodes(report, data, goals))


if __name__ == "__main__":
    main()
