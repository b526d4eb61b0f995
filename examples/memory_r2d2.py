"""Recurrent Q-learning in the style of R2D2: prioritized sequences, stored states, burn-in and 3-step returns.

Needs the `examples` extra. The task is to repeat a cue that was shown some steps ago. The same agent is
trained twice: with a GRU it must get 95% of its answers right, and with a feed-forward core it can only guess.
"""

import argparse
import copy
import sys
import time
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

import jitreplay as jr

GOAL = 0.95
CUES = 4
WIDTH = 32  # of the recurrent state
BATCH = 32
N_STEP = 3
BURN_IN = 4
LEARNED = 8  # steps of a window that have a loss; N_STEP - 1 more follow them, to reach the states to bootstrap from
WARM_UP = 500  # env steps before learning starts
ENV_STEPS = 8  # per training step


class Recall(gym.Env):
    """Shows one of the cues, and asks for it 4 to 12 steps later. The right answer earns 1, and all else 0."""

    def __init__(self) -> None:
        self.observation_space = gym.spaces.Box(0, 1, (CUES + 1,))  # a light for each cue, and one for the question
        self.action_space = gym.spaces.Discrete(CUES)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.cue, self.wait = self.np_random.integers(CUES), int(self.np_random.integers(4, 13))
        return np.eye(CUES + 1, dtype=np.float32)[self.cue], {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        asked = self.wait == 0
        self.wait -= 1
        obs = np.array([0] * CUES + [self.wait == 0], np.float32)
        return obs, float(asked and action == self.cue), asked, False, {}


class Network(nn.Module):
    def __init__(self, recurrent: bool) -> None:
        super().__init__()
        self.recurrent = recurrent
        self.core = nn.GRUCell(CUES + 1, WIDTH) if recurrent else nn.Sequential(nn.Linear(CUES + 1, WIDTH), nn.Tanh())
        self.head = nn.Sequential(nn.Linear(WIDTH, 64), nn.ReLU(), nn.Linear(64, CUES))

    def forward(self, obs: Tensor, hidden: Tensor) -> Tensor:
        """The state after seeing `obs`, which `head` turns into Q-values."""
        return self.core(obs, hidden) if self.recurrent else self.core(obs)

    def unroll(self, batch: jr.Batch) -> Tensor:
        """The state after each step past the burn-in, shaped (B, T, WIDTH). Padding leaves the state as it is."""
        hidden, states = batch.hidden, []
        for t in range(batch.obs.shape[1]):
            with torch.set_grad_enabled(t >= BURN_IN):
                hidden = torch.where(batch.mask[:, t, None], self(batch.obs[:, t], hidden), hidden)
            states.append(hidden)
        return torch.stack(states[BURN_IN:], 1)

    def next_values(self, batch: jr.Batch, states: Tensor) -> Tensor:
        """Q-values of each learned step's `next_obs`, seen from the state after the last step of its return."""
        next_obs, before = batch.next_obs[:, BURN_IN : BURN_IN + LEARNED], states[:, N_STEP - 1 :]
        return self.head(self(next_obs.flatten(0, 1), before.flatten(0, 1))).unflatten(0, (-1, LEARNED))


class Agent:
    def __init__(self, recurrent: bool) -> None:
        self.online = Network(recurrent)
        self.target = copy.deepcopy(self.online).requires_grad_(False)
        self.optimizer = torch.optim.Adam(self.online.parameters(), lr=3e-3)

    @torch.no_grad()
    def act(self, obs: np.ndarray, hidden: Tensor) -> tuple[int, Tensor]:
        hidden = self.online(torch.from_numpy(obs), hidden)
        return int(self.online.head(hidden).argmax()), hidden

    def learn(self, batch: jr.Batch) -> Tensor:
        """Take one gradient step, and return each window's priority."""
        action, reward, discount, mask = (
            column[:, BURN_IN : BURN_IN + LEARNED] for column in batch.unpack("action", "reward", "discount", "mask")
        )
        states, target_states = self.online.unroll(batch), self.target.unroll(batch)
        with torch.no_grad():
            best = self.online.next_values(batch, states).argmax(2, keepdim=True)
            goal = reward + discount * self.target.next_values(batch, target_states).gather(2, best).squeeze(2)
        error = self.online.head(states[:, :LEARNED]).gather(2, action[..., None]).squeeze(2) - goal
        self.optimizer.zero_grad()
        (batch.weights[:, None] * error**2)[mask].mean().backward()
        nn.utils.clip_grad_norm_(self.online.parameters(), 1)
        self.optimizer.step()
        with torch.no_grad():
            for slow, fast in zip(self.target.parameters(), self.online.parameters(), strict=True):
                slow.lerp_(fast, 0.02)
        return jr.sequence_priority(error, mask)


def train(recurrent: bool, seed: int, steps: int) -> Agent:
    torch.manual_seed(seed)
    agent, env, rng = Agent(recurrent), Recall(), np.random.default_rng(seed)
    windows = jr.Sequence(LEARNED + N_STEP - 1, edges="pad", stride=4, burn_in=BURN_IN, first_only=("hidden",))
    views = [windows, jr.NStep(N_STEP, gamma=0.97)]
    buffer = jr.ReplayBuffer.from_env(env, 10_000, sampler=jr.Prioritized(alpha=0.9, beta=0.6), views=views, seed=seed)
    env = jr.record(env, buffer)
    obs, hidden = env.reset(seed=seed + 1)[0], torch.zeros(WIDTH)
    for step in tqdm(range(steps), "recurrent" if recurrent else "feed-forward", unit="step"):
        action, next_hidden = agent.act(obs, hidden)
        if rng.random() < max(0.1, 1 - 2 * step / steps):
            action = int(rng.integers(CUES))
        obs, _, terminated, _, _ = env.step(action, hidden=hidden)  # the state from before this step's obs
        obs, hidden = (env.reset()[0], torch.zeros(WIDTH)) if terminated else (obs, next_hidden)
        if step >= WARM_UP and step % ENV_STEPS == 0:
            batch = buffer.sample(BATCH)
            buffer.update_priorities(batch.ids, agent.learn(batch))
    return agent


def evaluate(agent: Agent, seed: int, episodes: int = 500) -> float:
    """The share of right answers."""
    env, right = Recall(), 0.0
    for episode in range(episodes):
        obs, hidden, terminated = env.reset(seed=seed + episode)[0], torch.zeros(WIDTH), False
        while not terminated:
            action, hidden = agent.act(obs, hidden)
            obs, reward, terminated, _, _ = env.step(action)
            right += reward
    return right / episodes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=16_000, help="env steps for each agent")
    args = parser.parse_args()
    torch.set_num_threads(1)

    began = time.perf_counter()
    recurrent, feed_forward = (evaluate(train(core, args.seed, args.steps), args.seed + 1000) for core in (True, False))
    print(f"Right answers: recurrent {recurrent:.1%}, feed-forward {feed_forward:.1%}, by chance {1 / CUES:.1%}.")
    print(f"Each took {args.steps:,} steps, and both together {time.perf_counter() - began:.0f} s.")
    if feed_forward > 1 / CUES + 0.1:
        sys.exit("The feed-forward agent did better than chance, so the task doesn't test memory.")
    sys.exit(0 if recurrent >= GOAL else f"The recurrent agent didn't reach {GOAL:.0%}.")


if __name__ == "__main__":
    main()
