"""The networks' steps that run between a buffer's calls in a training loop."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.peers import atari as atari_peers
from benchmarks.workload import ACTION, OBS

GAMMA = 0.99


class Learner:
    """One step of Adam on the squared TD error, against a target network."""

    def __init__(self, network: nn.Module) -> None:
        self.online, self.target = network, copy.deepcopy(network).requires_grad_(False)
        self.optimizer = torch.optim.Adam(network.parameters(), 1e-4, fused=True)

    def values(self, obs: Tensor, action: Tensor, next_obs: Tensor) -> tuple[Tensor, Tensor]:
        raise NotImplementedError

    def __call__(self, batch: Any, weights: Tensor | None) -> Tensor:
        obs, action, reward, next_obs, terminated = batch
        value, later = self.values(obs, action, next_obs)
        error = value - (reward.flatten() + GAMMA * (1 - terminated.flatten().float()) * later)
        self.optimizer.zero_grad()
        (error**2 if weights is None else weights * error**2).mean().backward()
        self.optimizer.step()
        return error.detach()


class Critic(Learner):
    """The size of SAC's. It has no actor, so the stored action stands in for the next one."""

    def __init__(self) -> None:
        hidden = [nn.Linear(OBS + ACTION, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU()]
        super().__init__(nn.Sequential(*hidden, nn.Linear(256, 1), nn.Flatten(0)))

    def values(self, obs: Tensor, action: Tensor, next_obs: Tensor) -> tuple[Tensor, Tensor]:
        return self.online(torch.cat([obs, action], 1)), self.target(torch.cat([next_obs, action], 1))


class DQN(Learner):
    def __init__(self) -> None:
        shapes = ((atari_peers.STACK, 32, 8, 4), (32, 64, 4, 2), (64, 64, 3, 1))
        trunk = [layer for shape in shapes for layer in (nn.Conv2d(*shape), nn.ReLU())]
        head = [nn.Flatten(), nn.Linear(64 * 7 * 7, 512), nn.ReLU(), nn.Linear(512, atari_peers.ACTIONS)]
        super().__init__(nn.Sequential(*trunk, *head))

    def values(self, obs: Tensor, action: Tensor, next_obs: Tensor) -> tuple[Tensor, Tensor]:
        return self.online(obs / 255).gather(1, action.reshape(-1, 1))[:, 0], self.target(next_obs / 255).amax(1)
