"""100,000 steps of Atari Pong in under 100 MB, read back bit for bit.

Needs the `examples` extra. It records random play into compressed frames, and keeps a log of
digests that never passes through the buffer. Every stored step, and prioritized 3-step samples, must match that log.
"""

import argparse
import hashlib
import mmap
import sys
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from ale_py.vector_env import AtariVectorEnv
from tqdm import tqdm

import jitreplay as jr

LIMIT = 100e6  # bytes
ENVS = 4
N_STEP = 3
GAMMA = 0.99
ALPHA, BETA = 0.6, 0.4
BATCH = 256
STEP = np.dtype(
    [("obs", "V32"), ("action", "i8"), ("reward", "f8"), ("next_obs", "V32"), ("terminated", "?"), ("truncated", "?")]
)


def digests(stacks: np.ndarray) -> np.ndarray:
    return np.array([hashlib.sha256(stack).digest() for stack in stacks], "V32")


def summarize(batch: jr.Batch) -> np.ndarray:
    """A batch in the form of the log."""
    columns = (digests(batch[name]) if name.endswith("obs") else batch[name] for name in STEP.names)
    return np.rec.fromarrays(list(columns), STEP)


def resident() -> int | None:
    """This process's resident bytes, on Linux."""
    statm = Path("/proc/self/statm")
    return int(statm.read_text().split()[1]) * mmap.PAGESIZE if statm.exists() else None


def require(holds: bool, what: str) -> None:
    if not holds:
        sys.exit(f"Failed: {what}.")


def play(envs: gym.vector.VectorEnv, steps: int, seed: int) -> tuple[np.ndarray, int | None]:
    """Returns each env's last `steps` steps, shaped (ENVS, steps), and the growth of resident memory."""
    rng, log, counts = np.random.default_rng(seed), np.empty((ENVS, steps), STEP), np.zeros(ENVS, int)
    log.view(np.uint8).fill(0)  # touch its pages now, so that the growth leaves the log out
    obs, ended, before = digests(envs.reset(seed=seed)[0]), np.zeros(ENVS, bool), None
    with tqdm(total=ENVS * steps, desc="record", unit="step") as progress:
        while counts.min() < steps:
            action = rng.integers(envs.single_action_space.n, size=ENVS)
            stacks, reward, terminated, truncated, _ = envs.step(action)
            next_obs = digests(stacks)
            for env in np.flatnonzero(~ended):  # the step after an episode's end is only a reset
                row = obs[env], action[env], reward[env], next_obs[env], terminated[env], truncated[env]
                log[env, counts[env] % steps] = row
                counts[env] += 1
            obs, ended = next_obs, terminated | truncated
            before = before or resident()  # after the first add, which loads the kernels
            progress.update(ENVS * int(counts.min()) - progress.n)
    growth = before and resident() - before
    return np.stack([np.roll(ring, -count) for ring, count in zip(log, counts, strict=True)]), growth


def check_steps(buffer: jr.ReplayBuffer, ids: np.ndarray, log: np.ndarray) -> None:
    for start in tqdm(range(0, len(ids), BATCH), "read back", unit="batch"):
        rows = slice(start, start + BATCH)
        batch = buffer.get(ids[rows]).numpy()
        require((summarize(batch) == log[rows]).all(), f"steps from {start:,} on differ from the log")


def n_step(log: np.ndarray) -> tuple[tuple, float]:
    """The first of these consecutive steps as `NStep` should serve it, and its discount."""
    reward, discount = 0.0, 1.0
    for last in log[:N_STEP]:
        reward, discount = reward + discount * last["reward"], discount * GAMMA
        if last["terminated"] or last["truncated"]:
            break
    row = log[0]["obs"], log[0]["action"], reward, last["next_obs"], last["terminated"], last["truncated"]
    return row, 0.0 if last["terminated"] else discount


def check_samples(buffer: jr.ReplayBuffer, ids: np.ndarray, log: np.ndarray, batches: int = 40) -> None:
    """Favours the steps that lead up to a point, where returns and episode ends are, and checks what is drawn."""
    favoured = np.any([np.roll(log["reward"], -k, 1) != 0 for k in range(N_STEP)], 0)
    priority = np.where(favoured, 50.0, 1.0)
    buffer.update_priorities(ids, priority)
    mass, places = priority**ALPHA, dict(zip(ids.flat, np.ndindex(ids.shape), strict=True))
    hits = ends = 0
    for _ in tqdm(range(batches), "sample", unit="batch"):
        batch = buffer.sample(BATCH).numpy()
        envs, times = np.array([places[step] for step in batch.ids]).T
        rows, discounts = zip(*(n_step(log[env, t:]) for env, t in zip(envs, times, strict=True)), strict=True)
        got, expected, weights = summarize(batch), np.array(list(rows), STEP), mass[envs, times] ** -BETA
        for name in STEP.names:
            same = np.isclose(got[name], expected[name]) if name == "reward" else got[name] == expected[name]
            require(same.all(), f"a sampled {name} differs from the log")
        require(np.allclose(batch.discount, discounts), "a sampled discount differs from the log")
        require(np.allclose(batch.weights, weights / weights.max()), "the weights don't match the priorities")
        hits, ends = hits + favoured[envs, times].sum(), ends + (batch.terminated | batch.truncated).sum()
    share, due = hits / (batches * BATCH), mass[favoured].sum() / mass.sum()
    require(abs(share - due) < 0.02, f"favoured steps were {share:.1%} of the draws, not {due:.1%}")
    print(f"{batches * BATCH:,} sampled {N_STEP}-step returns match the log, {ends} of them at an episode's end.")
    print(f"Favoured steps are {favoured.mean():.1%} of the buffer, and {share:.1%} of the draws ({due:.1%} expected).")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=100_000, help="the steps to keep, over all envs")
    parser.add_argument("--device", help="read the batches as tensors on this device, such as cuda, and not as arrays")
    args = parser.parse_args()

    began, envs = time.perf_counter(), AtariVectorEnv("pong", ENVS, num_threads=1)
    buffer = jr.ReplayBuffer.from_env(
        envs,
        args.steps,
        fields={"obs": jr.Frames(compress=True)},
        sampler=jr.Prioritized(alpha=ALPHA, beta=BETA),
        views=[jr.NStep(N_STEP, GAMMA)],
        device=args.device or "cpu",
        output="torch" if args.device else "numpy",
        seed=args.seed,
    )
    log, growth = play(jr.record(envs, buffer), buffer.capacity // ENVS, args.seed)
    require(len(buffer) == log.size, f"the buffer holds {len(buffer):,} steps, not {log.size:,}")
    ids = buffer.ids(grid=True).T
    check_steps(buffer, ids.ravel(), log.ravel())
    print(f"All {len(buffer):,} steps match the log bit for bit.")
    check_samples(buffer, ids, log)

    plain = len(buffer) * 2 * envs.single_observation_space.low.nbytes
    print(f"The buffer takes {buffer.nbytes / 1e6:.1f} MB. Whole obs and next_obs would take {plain / 1e6:,.0f} MB.")
    if growth is not None:
        print(f"Resident memory grew by {growth / 1e6:.1f} MB after the first step.")
    print(f"It all took {time.perf_counter() - began:.0f} s.")
    require(buffer.nbytes < LIMIT, f"the buffer takes {LIMIT / 1e6:.0f} MB or more")


if __name__ == "__main__":
    main()
