"""Behaviour cloning on Diffusion Policy's Push-T demonstrations: from two images, predict the next sixteen actions.

An action is the position that the agent is sent to, on a table that is 512 units wide. On episodes that it never saw,
the policy's error must be under that of repeating the agent's position.
"""

import argparse
import importlib.util
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import nn

import jitreplay as jr

TABLE = 512
SEEN, CHUNK = [-1, 0], range(16)
HELD_OUT = 0.1  # of the episodes
BATCH = 64
SIDE, CROP = 96, 84  # of an image, and of the part that the policy sees

Predictor = Callable[[jr.Batch], torch.Tensor]


def positions(batch: jr.Batch) -> torch.Tensor:
    """The agent's last two. The rest of the state is the block's pose, which the policy must read from the images."""
    return batch.state[..., :2]


def stand_still(batch: jr.Batch) -> torch.Tensor:
    return positions(batch)[:, -1:].expand_as(batch.action)


def crop(images: torch.Tensor, at_random: bool) -> torch.Tensor:
    """A random square of each row's images, which keeps the policy from learning them by heart, or their middle."""
    margin, shape = SIDE - CROP, (len(images), 2)
    corners = torch.randint(margin + 1, shape) if at_random else torch.full(shape, margin // 2)
    return torch.stack(
        [row[:, y : y + CROP, x : x + CROP] for row, (y, x) in zip(images, corners.tolist(), strict=True)]
    )


class Policy(nn.Module):
    """It predicts each action's distance from the agent, in standard deviations of the actions."""

    def __init__(self, train: jr.BufferReader) -> None:
        super().__init__()
        image, state, action = (train.moments(field) for field in ("img", "state", "action"))
        as_tensor = partial(torch.tensor, dtype=torch.float32)
        self.image_mean, self.image_std = float(image.mean.mean()), float(np.sqrt(np.mean(image.std**2))) + 1e-6
        self.position_mean, self.position_std = as_tensor(state.mean[:2]), as_tensor(state.std[:2]) + 1e-6
        self.action_std = as_tensor(action.std)
        self.eyes = nn.Sequential(
            *(nn.Conv2d(3, 16, 4, 4), nn.ReLU(), nn.Conv2d(16, 32, 3, 2, 1), nn.ReLU()),
            *(nn.Conv2d(32, 32, 3, 2, 1), nn.ReLU(), nn.Flatten(), nn.Linear(32 * 6 * 6, 32), nn.LayerNorm(32)),
        ).to(memory_format=torch.channels_last)
        self.head = nn.Sequential(
            nn.Linear(2 * 32 + 4, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 2 * len(CHUNK))
        )

    def forward(self, batch: jr.Batch) -> torch.Tensor:
        images = crop(batch.img, self.training).flatten(0, 1).float().sub_(self.image_mean).div_(self.image_std)
        seen = self.eyes(images.permute(0, 3, 1, 2)).reshape(len(batch.img), -1)
        before, now = ((positions(batch) - self.position_mean) / self.position_std).unbind(1)
        moves = self.head(torch.cat([seen, now, 10 * (now - before)], 1))  # a step is about a tenth of a deviation
        return stand_still(batch) + moves.reshape(batch.action.shape) * self.action_std


def distances(predict: Predictor, batch: jr.Batch) -> torch.Tensor:
    """From each predicted action to the recorded one, less the padding past an episode's end."""
    return (predict(batch) - batch.action).norm(dim=-1)[batch.valid["action"]]


def fit(train: jr.BufferReader, steps: int) -> Policy:
    policy = Policy(train)
    optimizer = torch.optim.AdamW(policy.parameters(), 2e-3, weight_decay=0.1, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    losses = []
    for step in range(1, steps + 1):
        loss = distances(policy, train.sample(BATCH)).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
        if step % 500 == 0:
            print(f"Step {step:,}: a training error of {np.mean(losses[-500:]):.1f}.", flush=True)
    return policy.eval()


@torch.no_grad()
def error(predict: Predictor, steps: jr.BufferReader) -> float:
    """The mean distance, over the chunks of all these steps."""
    batches = (steps.get(ids, views=True) for ids in np.array_split(steps.ids(), len(steps) // 256 + 1))
    return torch.cat([distances(predict, batch) for batch in batches]).mean().item()


@torch.no_grad()
def plot(policy: Policy, batch: jr.Batch, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((2.4 * len(batch.img), 2.8), facecolor="white", layout="constrained")
    panels = zip(figure.subplots(1, len(batch.img)), batch.img, batch.action, policy(batch), strict=True)
    for ax, images, recorded, predicted in panels:
        ax.imshow(images[-1].numpy(), extent=(0, TABLE, TABLE, 0))
        ax.plot(*recorded.numpy().T, "o-", color="black", markersize=2.5, linewidth=1, label="recorded")
        ax.plot(*predicted.numpy().T, "s-", color="tab:red", markersize=2.5, linewidth=1, label="predicted")
        ax.set(xticks=[], yticks=[], title=f"error {(predicted - recorded).norm(dim=-1).mean():.0f}")
    figure.legend(*ax.get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path, help="the Push-T Zarr store, as a folder or a zip")
    parser.add_argument("--seed", type=int, default=0, help="of the split, the batches and the weights")
    parser.add_argument("--steps", type=int, default=3000, help="gradient steps")
    parser.add_argument("--plot", type=Path, default="pusht.png", metavar="PATH", help="the picture to write")
    args = parser.parse_args()
    if args.seed < 0 or args.steps < 1:
        parser.error("--seed must be at least 0, and --steps at least 1")
    if not args.path.exists():
        parser.error(f"{args.path} doesn't exist. Give the path of Diffusion Policy's Push-T store.")
    if not (args.plot.parent.is_dir() and importlib.util.find_spec("matplotlib")):
        parser.error("--plot needs a path in a folder that exists, and matplotlib (the `plots` extra)")
    torch.manual_seed(args.seed)
    torch.set_num_threads(1)

    demos = jr.datasets.from_zarr(
        args.path,
        fields={"img": jr.Frames(stack=1, compress=True, shape=(SIDE, SIDE, 3), dtype="uint8")},
        views=[jr.Offsets({"img": SEEN, "state": SEEN, "action": CHUNK}, edges="repeat")],
    )
    train, held_out = demos.split(HELD_OUT, seed=args.seed)
    print(
        f"{len(demos):,} steps in {demos.nbytes / 1e6:.1f} MB: {len(train):,} to train on, {len(held_out):,} held out."
    )

    policy = fit(train, args.steps)
    learned, still = error(policy, held_out), error(stand_still, held_out)
    print(f"Held-out error: {learned:.1f} for the policy, and {still:.1f} for repeating the agent's position.")
    plot(policy, held_out.sample(4), args.plot)
    print(f"Four held-out chunks, drawn at random, are in {args.plot}.")
    if not learned < still:
        sys.exit("The policy is no better than repeating the agent's position.")


if __name__ == "__main__":
    main()
