"""`diffusion_before.py`, with `from_zarr` and `Offsets` in place of its dataset. It needs the `zarr` extra."""

import argparse
from collections.abc import Iterator
from pathlib import Path

import torch
from stopwatch import Stopwatch
from torch import nn

import jitreplay as jr

BATCH_SIZE = 64
HORIZON, SEEN = 16, 2  # a window's actions, and its images and states
PAD_BEFORE, PAD_AFTER = 1, 7  # how far a window may reach outside its episode
TABLE = 512  # the width of the table, in the units of the states and actions


def endless_batches(path: Path, seed: int, workers: int) -> Iterator:
    """Every window once in each epoch, in random order."""
    window = range(-PAD_BEFORE, HORIZON - PAD_BEFORE)
    offsets = {"img": window[:SEEN], "state": window[:SEEN], "action": window}
    demos = jr.datasets.from_zarr(
        path,
        fields={"img": jr.Frames(stack=1, compress=True, dtype="uint8")},
        views=[jr.Offsets(offsets, edges="repeat", drop_last=window[-1] - PAD_AFTER)],
        sampler=jr.Epochs(),
        seed=seed,
    )
    return demos.batches(BATCH_SIZE, prefetch=2 * workers)


class Denoiser(nn.Module):
    """From what was seen, and actions with noise in them, it predicts the noise."""

    def __init__(self) -> None:
        super().__init__()
        self.eyes = nn.Sequential(
            *(nn.Conv2d(3, 16, 4, 4), nn.ReLU(), nn.Conv2d(16, 32, 3, 2, 1), nn.ReLU()),
            *(nn.Conv2d(32, 32, 3, 2, 1), nn.ReLU(), nn.Flatten(), nn.Linear(32 * 6 * 6, 32)),
        ).to(memory_format=torch.channels_last)
        self.head = nn.Sequential(
            *(nn.Linear(SEEN * (32 + 2) + 2 * HORIZON + 1, 256), nn.ReLU()),
            *(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 2 * HORIZON)),
        )

    def forward(
        self, images: torch.Tensor, positions: torch.Tensor, noisy: torch.Tensor, level: torch.Tensor
    ) -> torch.Tensor:
        seen = self.eyes(images.flatten(0, 1).permute(0, 3, 1, 2).float().div_(255)).reshape(len(images), -1)
        return self.head(torch.cat([seen, positions.flatten(1), noisy, level], 1))


def train(path: Path, steps: int, seed: int, workers: int = 0) -> Stopwatch:
    torch.manual_seed(seed)
    denoiser = Denoiser()
    optimizer = torch.optim.AdamW(denoiser.parameters(), lr=1e-3)
    batches = endless_batches(path, seed, workers)

    stopwatch, losses = Stopwatch(), []
    for _ in stopwatch.steps(steps):
        with stopwatch:
            batch = next(batches)
        positions, actions = 2 * batch["state"][..., :2] / TABLE - 1, 2 * batch["action"].flatten(1) / TABLE - 1
        noise, level = torch.randn_like(actions), torch.rand(len(actions), 1) * torch.pi / 2
        noisy = level.cos() * actions + level.sin() * noise
        loss = nn.functional.mse_loss(denoiser(batch["img"], positions, noisy, level), noise)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())

    print(f"The loss went from {losses[0]:.2f} to {losses[-1]:.2f} in {steps:,} steps.")
    return stopwatch


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path, help="the Push-T Zarr store, as a folder or a zip")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--workers", type=int, default=0, help="above 0, batches are made while the policy trains")
    torch.set_num_threads(1)
    print(train(**vars(parser.parse_args())))
