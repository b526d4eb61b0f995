"""Double DQN with prioritized replay on CartPole-v1, and the share of a training step that the buffer takes.

Needs the `examples` extra. It stops once 100 greedy episodes have a mean return of 475. With `--checkpoint`, a
run that is killed and started again ends with the same weights as an unbroken one.
"""

import argparse
import copy
import hashlib
import os
import random
import sys
import time
import warnings
from collections import deque
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

import jitreplay as jr

GOAL = 475
GAMMA = 0.99
BATCH = 128
WARM_UP = 1000  # env steps before learning starts
ENV_STEPS = 4  # per training step
EVALUATE_EVERY = 1000  # env steps; a checkpoint follows each evaluation


class Agent(nn.Module):
    def __init__(self, device: str) -> None:
        super().__init__()
        self.device = device
        self.online = nn.Sequential(nn.Linear(4, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 2))
        self.target = copy.deepcopy(self.online).requires_grad_(False)
        self.to(device)
        self.optimizer = torch.optim.Adam(self.online.parameters(), lr=1e-3)

    @torch.no_grad()
    def act(self, obs: np.ndarray) -> np.ndarray:
        return self.online(torch.from_numpy(obs).to(self.device)).argmax(-1).cpu().numpy()

    def learn(
        self, obs: Tensor, action: Tensor, reward: Tensor, next_obs: Tensor, discount: Tensor, weights: Tensor
    ) -> Tensor:
        """Take one gradient step, and return the TD errors."""
        with torch.no_grad():
            best = self.online(next_obs).argmax(1, keepdim=True)
            goal = reward + discount * self.target(next_obs).gather(1, best).squeeze(1)
        error = self.online(obs).gather(1, action[:, None]).squeeze(1) - goal
        self.optimizer.zero_grad()
        (weights * error**2).mean().backward()
        nn.utils.clip_grad_norm_(self.online.parameters(), 10)
        self.optimizer.step()
        with torch.no_grad():
            for slow, fast in zip(self.target.parameters(), self.online.parameters(), strict=True):
                slow.lerp_(fast, 0.05)
        torch.get_device_module(self.device).synchronize()  # or a GPU's work would be timed as the buffer's
        return error


class Run:
    """Everything that the rest of the training depends on."""

    def __init__(self, seed: int, steps: int, device: str) -> None:
        torch.manual_seed(seed)
        self.seed, self.steps, self.step, self.score = seed, steps, 0, 0.0
        self.buffer = jr.ReplayBuffer(
            100_000, sampler=jr.Prioritized(alpha=0.6), views=[jr.NStep(1, GAMMA)], device=device, seed=seed
        )
        self.agent, self.env, self.rng = Agent(device), gym.make("CartPole-v1"), np.random.default_rng(seed)
        self.obs, _ = self.env.reset(seed=seed)

    def save(self, folder: Path) -> None:
        """Two buffer folders take turns, so the one that run.pt names stays as it is until run.pt is replaced."""
        name = f"buffer-{self.step // EVALUATE_EVERY % 2}"
        self.buffer.save(folder / name)
        state = {
            "settings": f"--seed {self.seed} --steps {self.steps}",
            "progress": (self.step, self.score),
            "buffer": name,
            "agent": self.agent.state_dict(),
            "optimizer": self.agent.optimizer.state_dict(),
            "env": (self.env.unwrapped.state.tolist(), self.env.get_wrapper_attr("_elapsed_steps")),
            "rngs": (self.rng.bit_generator.state, self.env.np_random.bit_generator.state),
        }
        with (folder / "run.tmp").open("wb") as file:
            torch.save(state, file)
            file.flush()
            os.fsync(file.fileno())
        (folder / "run.tmp").replace(folder / "run.pt")

    def load(self, folder: Path) -> None:
        state = torch.load(folder / "run.pt", map_location="cpu", weights_only=True)
        if state["settings"] != f"--seed {self.seed} --steps {self.steps}":
            sys.exit(f"{folder} holds a run with {state['settings']}. Pass those, or another folder.")
        self.step, self.score = state["progress"]
        self.buffer = jr.load(folder / state["buffer"], open_episodes="continue", device=self.agent.device)
        self.agent.load_state_dict(state["agent"])
        self.agent.optimizer.load_state_dict(state["optimizer"])
        cart, elapsed = state["env"]
        self.env.unwrapped.state, self.obs = np.array(cart), np.array(cart, np.float32)
        self.env.set_wrapper_attr("_elapsed_steps", elapsed)
        self.rng.bit_generator.state, self.env.np_random.bit_generator.state = state["rngs"]


def evaluate(agent: Agent, seed: int, episodes: int = 100) -> float:
    envs = gym.make_vec("CartPole-v1", episodes)
    obs, _ = envs.reset(seed=seed)
    returns, running = np.zeros(episodes), np.ones(episodes, bool)
    while running.any():
        obs, reward, terminated, truncated, _ = envs.step(agent.act(obs))
        returns += reward * running
        running &= ~(terminated | truncated)
    return float(returns.mean())


def train(run: Run, checkpoint: Path | None) -> float | None:
    """Returns the buffer's share of the time spent adding, sampling and learning, if there was any."""
    agent, buffer, env, rng, clock = run.agent, run.buffer, run.env, run.rng, time.perf_counter
    adding, in_buffer, in_network = 0.0, [], []
    with tqdm(initial=run.step, total=run.steps, unit="step") as progress:
        while run.step < run.steps and run.score < GOAL:
            run.step += 1
            step, obs = run.step, run.obs
            progress.update()
            explore = step < WARM_UP or rng.random() < max(0.05, 1 - step / 8000)
            action = int(rng.integers(2) if explore else agent.act(obs))
            next_obs, reward, terminated, truncated, _ = env.step(action)
            start = clock()
            buffer.add(
                obs=obs, action=action, reward=reward, next_obs=next_obs, terminated=terminated, truncated=truncated
            )
            adding += clock() - start
            run.obs = env.reset()[0] if terminated or truncated else next_obs

            if step >= WARM_UP and step % ENV_STEPS == 0:
                start = clock()
                batch = buffer.sample(BATCH, beta=0.4 + 0.6 * step / run.steps)
                columns = batch.unpack("obs", "action", "reward", "next_obs", "discount", "weights")
                sampled = clock()
                error = agent.learn(*columns)
                learned = clock()
                buffer.update_priorities(batch.ids, error)
                in_buffer.append(adding + sampled - start + clock() - learned)
                in_network.append(learned - sampled)
                adding = 0.0

            if step > WARM_UP and step % EVALUATE_EVERY == 0:
                run.score = evaluate(agent, run.seed + step)
                progress.set_postfix(mean_return=f"{run.score:.0f}")
                if checkpoint:
                    run.save(checkpoint)
    # The first training step pays for the warm-up's adds and for loading the kernels, so it is left out.
    return sum(in_buffer[1:]) / sum(in_buffer[1:] + in_network[1:]) if in_buffer[1:] else None


def deque_share(agent: Agent, buffer: jr.ReplayBuffer, steps: int = 200) -> float:
    """The same share for a deque of the same steps, which has no priorities to keep, and the same network."""
    warnings.filterwarnings("ignore", "Creating a tensor from a list of numpy")
    obs, *scalars, next_obs = (
        buffer.get(buffer.ids()).numpy().unpack("obs", "action", "reward", "terminated", "next_obs")
    )
    action, reward, terminated = (column.tolist() for column in scalars)
    memory = deque(zip(obs, action, reward, next_obs, terminated, strict=True), maxlen=buffer.capacity)
    agent, weights = copy.deepcopy(agent), torch.ones(BATCH, device=agent.device)
    in_buffer, began = 0.0, time.perf_counter()
    for _ in range(steps):
        start = time.perf_counter()
        rows = random.sample(memory, BATCH)
        *columns, ended = (torch.as_tensor(column, device=agent.device) for column in zip(*rows, strict=True))
        in_buffer += time.perf_counter() - start
        agent.learn(*columns, GAMMA * ~ended, weights)
    return in_buffer / (time.perf_counter() - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=80_000, help="the most env steps to take")
    parser.add_argument("--device", default="cpu", help="where the networks run and the batches arrive, such as cuda")
    parser.add_argument("--checkpoint", type=Path, metavar="FOLDER", help="where to save the run and resume it from")
    args = parser.parse_args()
    torch.set_num_threads(1)

    began, run = time.perf_counter(), Run(args.seed, args.steps, args.device)
    if args.checkpoint and (args.checkpoint / "run.pt").exists():
        run.load(args.checkpoint)
        print(f"Resumed after {run.step:,} steps.", flush=True)
    share = train(run, args.checkpoint)
    print(f"Mean return {run.score:.1f} after {run.step:,} steps and {time.perf_counter() - began:.0f} s.")
    weights = nn.utils.parameters_to_vector(run.agent.parameters()).detach().cpu().numpy()
    print(f"Digest of the weights: {hashlib.sha256(weights).hexdigest()[:16]}")
    if share is not None:
        deques = deque_share(run.agent, run.buffer)
        print(f"Share of a training step spent in the buffer: jitreplay {share:.1%}, a deque {deques:.1%}.")
    sys.exit(0 if run.score >= GOAL else f"The mean return didn't reach {GOAL}.")


if __name__ == "__main__":
    main()
