"""Continual learning: one DQN meets six tasks, one after another, with a buffer that holds few of their steps.

Each task is a walk to another goal on a grid, and the agent is told which task it is in. It is trained twice, at the
same capacity. With `keep=Reservoir()` it must still solve the first task at the end, and with the default forget it.
"""

import argparse
import copy
import sys

import numpy as np
import torch
from torch import nn

import jitreplay as jr

KEPT, FORGOTTEN = 0.9, 0.5  # shares of the starts from which a task is solved
SIDE = 9
GOALS = np.array([[1, 1], [7, 7], [1, 7], [7, 1], [4, 4], [7, 4]])  # one for each task
MOVES = np.array([[1, 0], [-1, 0], [0, 1], [0, -1]])
TIME_LIMIT = 2 * SIDE
GAMMA = 0.9
EXPLORE = 0.3  # the chance of a random action
ENVS = 8  # each takes one step per gradient step
BATCH = 128


def starts(task: int) -> np.ndarray:
    """Every cell but the task's goal."""
    cells = np.indices((SIDE, SIDE)).reshape(2, -1).T
    return cells[(cells != GOALS[task]).any(1)]


def observe(cells: np.ndarray, task: int) -> np.ndarray:
    """The cells' coordinates, from -2 to 2, and the task as a one-hot vector."""
    cue = np.eye(len(GOALS))[np.full(len(cells), task)]
    return np.hstack([4 * cells / (SIDE - 1) - 2, cue], dtype=np.float32)


def move(cells: np.ndarray, action: np.ndarray, task: int) -> tuple[np.ndarray, np.ndarray]:
    """The next cells, and which of them are the goal."""
    cells = (cells + MOVES[action]).clip(0, SIDE - 1)
    return cells, (cells == GOALS[task]).all(1)


class Agent:
    def __init__(self) -> None:
        layers = nn.Linear(2 + len(GOALS), 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, len(MOVES))
        self.online = nn.Sequential(*layers)
        self.target = copy.deepcopy(self.online).requires_grad_(False)
        self.optimizer = torch.optim.Adam(self.online.parameters(), lr=1e-3, fused=True)

    @torch.no_grad()
    def act(self, obs: np.ndarray) -> np.ndarray:
        return self.online(torch.from_numpy(obs)).argmax(1).numpy()

    def learn(self, batch: jr.Batch) -> None:
        target = batch.reward + batch.discount * self.target(batch.next_obs).amax(1)
        value = self.online(batch.obs).gather(1, batch.action[:, None]).squeeze(1)
        self.optimizer.zero_grad()
        nn.functional.mse_loss(value, target).backward()
        self.optimizer.step()
        with torch.no_grad():
            for slow, fast in zip(self.target.parameters(), self.online.parameters(), strict=True):
                slow.lerp_(fast, 0.05)


def evaluate(agent: Agent, task: int) -> float:
    """The share of all starts from which the greedy policy reaches the goal in time."""
    cells, arrivals = starts(task), []
    for _ in range(TIME_LIMIT):
        cells, arrived = move(cells, agent.act(observe(cells, task)), task)
        arrivals.append(arrived)
    return float(np.any(arrivals, axis=0).mean())


def practise(agent: Agent, buffer: jr.ReplayBuffer, task: int, steps: int, rng: np.random.Generator) -> None:
    choices = starts(task)
    cells, ages = rng.choice(choices, ENVS), np.zeros(ENVS, int)
    for _ in range(steps):
        obs = observe(cells, task)
        action = np.where(rng.random(ENVS) < EXPLORE, rng.integers(len(MOVES), size=ENVS), agent.act(obs))
        cells, arrived = move(cells, action, task)
        ages += 1
        late = ~arrived & (ages == TIME_LIMIT)
        reward, next_obs = arrived.astype(np.float32), observe(cells, task)
        buffer.add(obs=obs, action=action, reward=reward, next_obs=next_obs, terminated=arrived, truncated=late)
        agent.learn(buffer.sample(BATCH))
        ended = arrived | late
        cells[ended], ages[ended] = rng.choice(choices, ended.sum()), 0


def train(keep: jr.Newest | jr.Reservoir, capacity: int, steps: int, seed: int) -> list[float]:
    """The first task's score at the end of each task."""
    torch.manual_seed(seed)
    agent, rng = Agent(), np.random.default_rng(seed)
    buffer = jr.ReplayBuffer(capacity, num_envs=ENVS, keep=keep, views=[jr.NStep(1, GAMMA)], seed=seed)
    first = []
    for task in range(len(GOALS)):
        practise(agent, buffer, task, steps, rng)
        scores = [evaluate(agent, each) for each in range(task + 1)]
        cues = buffer.get(buffer.ids(), fields=["obs"]).obs[:, 2:]
        solved = ", ".join(f"{score:.0%}" for score in scores)
        print(
            f"  After task {task + 1}: solves {solved}; holds {cues.sum(0).int().tolist()} steps of each.", flush=True
        )
        first.append(scores[0])
    return first


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=2500, help="gradient steps on each task")
    parser.add_argument("--capacity", type=int, default=4000, help="of both buffers")
    args = parser.parse_args()
    if args.seed < 0 or args.steps < 1 or args.capacity < ENVS or args.capacity % ENVS:
        parser.error(f"--seed must be at least 0, --steps at least 1, and --capacity a positive multiple of {ENVS}")
    torch.set_num_threads(1)

    runs = []
    for keep in (jr.Reservoir(), jr.Newest()):
        print(f"With keep={type(keep).__name__}():")
        runs.append(train(keep, args.capacity, args.steps, args.seed))
    reservoir, newest = runs
    print(f"The first task at the end: {reservoir[-1]:.0%} with Reservoir, and {newest[-1]:.0%} with the default.")
    if min(reservoir[0], newest[0]) < KEPT:
        sys.exit(f"An agent never learned the first task: it solved under {KEPT:.0%} of the starts.")
    if reservoir[-1] < KEPT:
        sys.exit(f"With Reservoir, the first task fell under {KEPT:.0%}.")
    if newest[-1] > FORGOTTEN:
        sys.exit(f"With the default, the first task stayed over {FORGOTTEN:.0%}, so it needs no reservoir.")


if __name__ == "__main__":
    main()
