"""What is done with an unpickled object. Each use yields what it draws, which is on record, so they never change."""

import numpy as np
import torch
from tensordict import TensorDict

from tests.released.scripts import draw_and_update
from tests.released.steps import digest, priorities_of, steps_at
from tests.released.user_code import Pose, Transition


def add_steps(buffer, start, stop):
    times = np.arange(start, stop)
    buffer.extend(steps_at(times[:, None], np.arange(buffer.num_envs)) if buffer.num_envs else steps_at(times))


def add_poses(buffer, start, stop):
    for time in range(start, stop):
        buffer.add(x=time, nest={"pose": Pose(np.float32([time, -time]), time / 4)})


def add_to_sb3(adapter, start, stop):
    """Images come with their channels last in memory, as from `VecTransposeImage`."""
    envs, space = np.arange(adapter.n_envs), adapter.observation_space

    def obs_at(time):
        obs = np.add.outer(time + 100 * envs, np.arange(np.prod(space.shape))).astype(space.dtype)
        if len(space.shape) == 3:
            return obs.reshape(len(envs), *space.shape[1:], space.shape[0]).transpose(0, 3, 1, 2)
        return obs

    for time in range(start, stop):
        infos = [{"TimeLimit.truncated": time % 2 == 1} for _ in envs]
        reward, done = np.float32(time % 3 + envs), (time + envs) % 5 == 4
        adapter.add(obs_at(time), obs_at(time + 1), (time + envs) % 2, reward, done, infos)


def add_to_torchrl(adapter, start, stop):
    time = torch.arange(start, stop)[:, None]
    done = time % 5 == 4
    after = {"observation": time + 1.0, "reward": time % 3 / 2, "done": done, "terminated": done.clone()}
    steps = {"observation": time + 0.0, "action": time % 2, "next": after, "collector": {"traj_ids": time[:, 0] // 5}}
    adapter.extend(TensorDict(steps, [len(time)]))


def add_to_dqn_buffer(buffer, start, stop):
    for time in range(start, stop):
        buffer.store([time, 0.5], time % 2, time / 4, [time + 1, 0.5], 0, time % 5 == 4)


def add_to_memory(memory, start, stop):
    for time in range(start, stop):
        memory.store(Transition(np.float32([time, 0.5]), time % 2, time % 5 == 4))


def use_buffer(buffer, add=add_steps):
    yield draw_and_update(buffer, 4, 0)
    yield buffer.get(buffer.ids())
    yield buffer.masses(buffer.ids())
    add(buffer, 15, 20)
    yield draw_and_update(buffer, 4, 1)
    yield buffer.sample(4)
    yield buffer.get(buffer.ids())


def use_poses(buffer):
    return use_buffer(buffer, add_poses)


def use_empty(buffer):
    add_steps(buffer, 0, 15)
    return use_buffer(buffer)


def use_dataset(dataset):
    return torch.utils.data.DataLoader(dataset, batch_size=None)


def use_mix(mix):
    yield draw_and_update(mix, 5, 0)
    for source in mix.sources.values():
        add_steps(source, 15, 20)
    yield draw_and_update(mix, (2, 5), 1)
    yield mix.sample(5)


def use_sum_tree(tree):
    yield tree.sample(4)
    tree.update(1, 9)
    yield tree.sample(4)


def use_scenarios(scenarios):
    yield np.array([next(scenarios) for _ in range(12)], np.int64)


def use_dqn_buffer(buffer):
    yield buffer.sample(4)
    add_to_dqn_buffer(buffer, 15, 20)
    yield buffer.sample(8)


def use_memory(memory):
    yield memory.sample(4)
    add_to_memory(memory, 15, 20)
    yield memory.sample(8)


def use_sb3(adapter):
    for turn in range(3):
        samples, weights, ids = adapter.sample_weighted(6)
        yield ids
        yield samples, weights
        adapter.update_priorities(ids, priorities_of(ids))
        add_to_sb3(adapter, 15 + 4 * turn, 19 + 4 * turn)


def use_torchrl(adapter):
    for turn in range(3):
        batch = adapter.sample()
        yield batch["index"]
        yield batch
        adapter.update_priority(batch["index"], batch["index"] % 5 + 1.0)
        add_to_torchrl(adapter, 15 + 4 * turn, 19 + 4 * turn)


USES = {
    "buffer-uniform": use_buffer,
    "buffer-prioritized": use_buffer,
    "buffer-ranked": use_buffer,
    "buffer-epochs": use_buffer,
    "buffer-custom": use_buffer,
    "buffer-hindsight": use_buffer,
    "buffer-mapped": use_buffer,
    "buffer-subclass": use_buffer,
    "buffer-empty": use_empty,
    "buffer-named-tuples": use_poses,
    "buffer-loaded-named-tuples": use_poses,
    "dataset": use_dataset,
    "mix": use_mix,
    "sum-tree": use_sum_tree,
    "scenarios": use_scenarios,
    "classic-dqn-buffer": use_dqn_buffer,
    "classic-memory": use_memory,
    "sb3-plain": use_sb3,
    "sb3-n-steps": use_sb3,
    "sb3-images": use_sb3,
    "sb3-dqn-buffer": use_sb3,
    "torchrl-prioritized": use_torchrl,
    "torchrl-n-steps": use_torchrl,
    "torchrl-sequences": use_torchrl,
}


def record(name, unpickled):
    draws = list(USES[name](unpickled))
    first = draws[0][0] if isinstance(draws[0], tuple | list) else getattr(draws[0], "ids", draws[0])
    return {"first": first.tolist(), "digest": digest(draws)}
