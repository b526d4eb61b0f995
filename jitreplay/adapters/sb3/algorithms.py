"""DQN, SAC and TD3 with prioritized replay. Only the critics' losses are weighted.

Each draws its random numbers in the order that its parent does, so at `alpha=0` both learn alike from a batch.
"""

from collections import defaultdict
from typing import Any

import torch
from stable_baselines3 import DQN, SAC, TD3
from stable_baselines3.common.utils import polyak_update
from torch.nn.functional import mse_loss, smooth_l1_loss

from jitreplay.adapters.sb3.priorities import PrioritizedAlgorithm


def _optimize(optimizer: Any, loss: Any) -> float:
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()


def _lowest(values: tuple[torch.Tensor, ...]) -> torch.Tensor:
    return torch.cat(values, 1).min(1, keepdim=True).values


class PrioritizedDQN(PrioritizedAlgorithm, DQN):
    """The library's `DQN` with prioritized replay. With `alpha=0` it learns from a batch as `DQN` does.

    Args:
        *args: Those of `DQN`.
        alpha: How much priorities matter. By default the sampler's, which is 0.6.
        beta: The weights' exponent at the start of `learn()`. By default the sampler's, which is 0.4.
        final_beta: The exponent at its end, reached along a line.
        **kwargs: Those of `DQN`.

    Attributes:
        n_steps: The most rewards in a return. Training is refused once it or a return's `gamma` isn't the buffer's.
        replay_buffer: The adapter's `ReplayBuffer`, which the model makes.
        replay_buffer_class: That class, or a subclass.
        replay_buffer_kwargs: Its arguments. A `sampler` among them must be `Prioritized` or `Ranked`.
    """

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        """Train the Q-network on weighted batches, and update their priorities. `learn()` calls it.

        Args:
            gradient_steps: How many batches to train on.
            batch_size: The steps in each.
        """
        optimizer, history = self.policy.optimizer, defaultdict(list)
        beta = self._begin_training(optimizer)
        for _ in range(gradient_steps):
            steps, weights, ids = self._sample_weighted(batch_size, beta)
            with torch.no_grad():
                next_value = self.q_net_target(steps.next_observations).amax(1, keepdim=True)
            value = self.q_net(steps.observations).gather(1, steps.actions.long())
            loss: Any = self._td_loss(steps, weights, ids, [value], next_value, smooth_l1_loss)
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(self.policy.parameters(), self.max_grad_norm)
            optimizer.step()
            history["loss"].append(loss.item())
            self._n_updates += 1
        self._end_training(history)


class PrioritizedSAC(PrioritizedAlgorithm, SAC):
    """The library's `SAC` with prioritized replay. With `alpha=0` it learns from a batch as `SAC` does.

    Args:
        *args: Those of `SAC`.
        alpha: How much priorities matter. By default the sampler's, which is 0.6. The entropy's temperature is still
            `ent_coef`.
        beta: The weights' exponent at the start of `learn()`. By default the sampler's, which is 0.4.
        final_beta: The exponent at its end, reached along a line.
        **kwargs: Those of `SAC`.

    Attributes:
        n_steps: The most rewards in a return. Training is refused once it or a return's `gamma` isn't the buffer's.
        replay_buffer: The adapter's `ReplayBuffer`, which the model makes.
        replay_buffer_class: That class, or a subclass.
        replay_buffer_kwargs: Its arguments. A `sampler` among them must be `Prioritized` or `Ranked`.
    """

    def train(self, gradient_steps: int, batch_size: int = 64) -> None:
        """Train the critics and the actor on weighted batches, and update their priorities. `learn()` calls it.

        Args:
            gradient_steps: How many batches to train on.
            batch_size: The steps in each.
        """
        actor, critic, history = self.actor, self.critic, defaultdict(list)
        beta = self._begin_training(actor.optimizer, critic.optimizer, self.ent_coef_optimizer)
        for count in range(gradient_steps):
            steps, weights, ids = self._sample_weighted(batch_size, beta)
            if self.use_sde:
                actor.reset_noise()
            action, log_prob = actor.action_log_prob(steps.observations)
            log_prob = log_prob.reshape(-1, 1)
            if self.ent_coef_optimizer is None:
                temperature = self.ent_coef_tensor
            else:
                temperature = self.log_ent_coef.detach().exp()
                surplus = -log_prob.detach() - self.target_entropy
                loss = (self.log_ent_coef * surplus).mean()
                history["ent_coef_loss"].append(_optimize(self.ent_coef_optimizer, loss))
            history["ent_coef"].append(temperature.item())

            with torch.no_grad():
                next_action, next_log_prob = actor.action_log_prob(steps.next_observations)
                next_value = _lowest(self.critic_target(steps.next_observations, next_action))
                next_value -= temperature * next_log_prob.reshape(-1, 1)
            loss = self._td_loss(steps, weights, ids, critic(steps.observations, steps.actions), next_value, mse_loss)
            history["critic_loss"].append(_optimize(critic.optimizer, loss / 2))

            loss = (temperature * log_prob - _lowest(critic(steps.observations, action))).mean()
            history["actor_loss"].append(_optimize(actor.optimizer, loss))
            if count % self.target_update_interval == 0:
                polyak_update(critic.parameters(), self.critic_target.parameters(), self.tau)
                polyak_update(self.batch_norm_stats, self.batch_norm_stats_target, 1.0)
            self._n_updates += 1
        self._end_training(history)


class PrioritizedTD3(PrioritizedAlgorithm, TD3):
    """The library's `TD3` with prioritized replay. With `alpha=0` it learns from a batch as `TD3` does.

    Args:
        *args: Those of `TD3`.
        alpha: How much priorities matter. By default the sampler's, which is 0.6.
        beta: The weights' exponent at the start of `learn()`. By default the sampler's, which is 0.4.
        final_beta: The exponent at its end, reached along a line.
        **kwargs: Those of `TD3`.

    Attributes:
        n_steps: The most rewards in a return. Training is refused once it or a return's `gamma` isn't the buffer's.
        replay_buffer: The adapter's `ReplayBuffer`, which the model makes.
        replay_buffer_class: That class, or a subclass.
        replay_buffer_kwargs: Its arguments. A `sampler` among them must be `Prioritized` or `Ranked`.
    """

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        """Train the critics and the actor on weighted batches, and update their priorities. `learn()` calls it.

        Args:
            gradient_steps: How many batches to train on.
            batch_size: The steps in each.
        """
        actor, critic, history = self.actor, self.critic, defaultdict(list)
        beta = self._begin_training(actor.optimizer, critic.optimizer)
        for _ in range(gradient_steps):
            steps, weights, ids = self._sample_weighted(batch_size, beta)
            with torch.no_grad():
                noise = torch.empty_like(steps.actions).normal_(0, self.target_policy_noise)
                noise.clamp_(-self.target_noise_clip, self.target_noise_clip)
                next_action = (self.actor_target(steps.next_observations) + noise).clamp_(-1, 1)
                next_value = _lowest(self.critic_target(steps.next_observations, next_action))
            loss = self._td_loss(steps, weights, ids, critic(steps.observations, steps.actions), next_value, mse_loss)
            history["critic_loss"].append(_optimize(critic.optimizer, loss))

            self._n_updates += 1
            if self._n_updates % self.policy_delay:
                continue
            loss = -critic.q1_forward(steps.observations, actor(steps.observations)).mean()
            history["actor_loss"].append(_optimize(actor.optimizer, loss))
            for network, target, stats, target_stats in (
                (critic, self.critic_target, self.critic_batch_norm_stats, self.critic_batch_norm_stats_target),
                (actor, self.actor_target, self.actor_batch_norm_stats, self.actor_batch_norm_stats_target),
            ):
                polyak_update(network.parameters(), target.parameters(), self.tau)
                polyak_update(stats, target_stats, 1.0)
        self._end_training(history)
