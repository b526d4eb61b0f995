"""Bit flipping (Andrychowicz et al. 2017, section 3.1): DQN with and without hindsight replay.

An action flips one of n bits, and the reward is -1 until all of them match a random goal. The same agent is trained
twice on the same budget. With `Hindsight` it must solve over 90% of fresh goals, and without it under 5%.
"""

import argparse
import copy
import importlib.util
import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn

import jitreplay as jr

GOAL = 0.9
ALMOST_NONE = 0.05
GAMMA = 0.98
EXPLORE = 0.2  # the chance of a random action
ENVS = 16  # each takes one step per gradient step
BATCH = 128
EVALUATE_EVERY = 250  # gradient steps
TRIALS = 1000  # fresh goals in an evaluation

Observation = dict[str, np.ndarray]


def reached(achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
    return (achieved == desired).all(-1)


def reward(achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
    return reached(achieved, desired) - 1.0


class BitFlipping:
    """Many envs at once. An episode ends at its goal, or is truncated after n steps. Bits are -1 and 1."""

    def __init__(self, n: int, envs: int, rng: np.random.Generator) -> None:
        self.n, self.rng = n, rng
        self.bits, self.goals, self.ages = np.ones((envs, n), np.int8), np.ones((envs, n), np.int8), np.zeros(envs, int)
        self.reset(np.ones(envs, bool))

    def reset(self, envs: np.ndarray) -> None:
        """Start new episodes in the envs of a mask. No episode starts at its goal."""
        while envs.any():
            self.bits[envs], self.goals[envs] = self.rng.choice([-1, 1], (2, envs.sum(), self.n))
            self.ages[envs] = 0
            envs = envs & reached(self.bits, self.goals)

    def observe(self) -> Observation:
        return {"achieved_goal": self.bits.copy(), "desired_goal": self.goals.copy()}

    def step(self, action: np.ndarray) -> dict[str, np.ndarray | Observation]:
        """Flip a bit in each env, and return the transitions. Envs whose episodes ended start new ones."""
        obs = self.observe()
        self.bits[np.arange(len(action)), action] *= -1
        self.ages += 1
        terminated = reached(self.bits, self.goals)
        truncated = ~terminated & (self.ages == self.n)
        step = {"obs": obs, "action": action, "reward": reward(self.bits, self.goals), "next_obs": self.observe()}
        self.reset(terminated | truncated)
        return step | {"terminated": terminated, "truncated": truncated}


class Agent:
    def __init__(self, n: int) -> None:
        self.online = nn.Sequential(nn.Linear(2 * n, 256), nn.ReLU(), nn.Linear(256, n))
        self.target = copy.deepcopy(self.online).requires_grad_(False)
        self.optimizer = torch.optim.Adam(self.online.parameters(), lr=1e-3)

    @staticmethod
    def inputs(obs: Observation | dict[str, torch.Tensor]) -> torch.Tensor:
        return torch.cat([torch.as_tensor(obs["achieved_goal"]), torch.as_tensor(obs["desired_goal"])], 1).float()

    @torch.no_grad()
    def act(self, obs: Observation) -> np.ndarray:
        return self.online(self.inputs(obs)).argmax(1).numpy()

    def learn(self, batch: jr.Batch) -> None:
        with torch.no_grad():
            ahead = self.target(self.inputs(batch.next_obs)).amax(1).clamp(max=0)  # no return is positive
        value = self.online(self.inputs(batch.obs)).gather(1, batch.action[:, None]).squeeze(1)
        self.optimizer.zero_grad()
        nn.functional.mse_loss(value, batch.reward + batch.discount * ahead).backward()
        self.optimizer.step()
        with torch.no_grad():
            for slow, fast in zip(self.target.parameters(), self.online.parameters(), strict=True):
                slow.lerp_(fast, 0.01)


def evaluate(agent: Agent, envs: BitFlipping) -> float:
    """The share of the envs' first episodes that the greedy policy solves, which all end within n steps."""
    solved = [envs.step(agent.act(envs.observe()))["terminated"] for _ in range(envs.n)]
    return float(np.any(solved, axis=0).mean())


def train(n: int, hindsight: bool, seed: int, steps: int) -> dict[int, float]:
    """The share of fresh goals solved, by the number of gradient steps taken."""
    torch.manual_seed(seed)
    rng, trial_rng = np.random.default_rng(seed).spawn(2)
    agent, envs = Agent(n), BitFlipping(n, ENVS, rng)
    views = [jr.NStep(1, GAMMA)]
    if hindsight:
        views.append(jr.Hindsight(reward, terminated_fn=reached, strategy="future", ratio=0.8))
    buffer = jr.ReplayBuffer(steps * ENVS, num_envs=ENVS, views=views, seed=seed)

    curve = {0: evaluate(agent, BitFlipping(n, TRIALS, trial_rng))}
    for step in range(1, steps + 1):
        action = np.where(rng.random(ENVS) < EXPLORE, rng.integers(n, size=ENVS), agent.act(envs.observe()))
        buffer.add(envs.step(action))
        agent.learn(buffer.sample(BATCH))
        if step % EVALUATE_EVERY == 0 or step == steps:
            curve[step] = evaluate(agent, BitFlipping(n, TRIALS, trial_rng))
    return curve


def plot(curves: dict[str, list[dict[int, float]]], n: int, path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure((6.4, 3.8), facecolor="white", layout="constrained")
    ax = figure.subplots()
    for (name, runs), marker in zip(curves.items(), "os", strict=True):
        steps, solved = list(runs[0]), 100 * np.array([list(curve.values()) for curve in runs])
        (line,) = ax.plot(steps, np.median(solved, 0), marker=marker, markersize=4, label=name)
        ax.fill_between(steps, solved.min(0), solved.max(0), color=line.get_color(), alpha=0.2, linewidth=0)
    ax.set(title=f"Bit flipping, n = {n}", xlabel="gradient steps", ylabel="fresh goals solved (%)", ylim=(-4, 104))
    ax.grid(alpha=0.3)
    ax.legend(loc="center right")
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="the first seed")
    parser.add_argument("--seeds", type=int, default=1, help="how many seeds to run; each must meet the goal")
    parser.add_argument("--bits", type=int, default=20)
    parser.add_argument("--steps", type=int, default=5000, help="gradient steps for each agent")
    parser.add_argument("--plot", type=Path, metavar="PATH", help="a picture to write, such as bit-flipping.svg")
    args = parser.parse_args()
    if args.seed < 0 or min(args.seeds, args.bits, args.steps) < 1:
        parser.error("--seed must be at least 0, and --seeds, --bits and --steps at least 1")
    if args.plot and not (args.plot.parent.is_dir() and importlib.util.find_spec("matplotlib")):
        parser.error("--plot needs a path in a folder that exists, and matplotlib (the `plots` extra)")
    torch.set_num_threads(1)

    relabelled, plain = [], []
    for seed in range(args.seed, args.seed + args.seeds):
        for hindsight, name, runs in ((True, "with", relabelled), (False, "without", plain)):
            runs.append(train(args.bits, hindsight, seed, args.steps))
            print(f"Seed {seed}, {name} Hindsight: {runs[-1][args.steps]:.1%} of {TRIALS:,} goals solved.", flush=True)
    if args.plot:
        plot({"DQN with Hindsight": relabelled, "DQN alone": plain}, args.bits, args.plot)
    if min(curve[args.steps] for curve in relabelled) <= GOAL:
        sys.exit(f"With Hindsight, an agent didn't solve over {GOAL:.0%}.")
    if max(curve[args.steps] for curve in plain) >= ALMOST_NONE:
        sys.exit(f"Without Hindsight, an agent solved {ALMOST_NONE:.0%} or more, so the task doesn't need it.")


if __name__ == "__main__":
    main()
