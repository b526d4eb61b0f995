"""Each use of a buffer takes a device's tensors, and gives there what it gives on the CPU."""

import copy
import io
import tempfile

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves

import jitreplay as jr
from tests.delivery.test_transfers import by_each_transfer, needs_cuda, on_each_device


def filled(**options):
    """Eight episodes of five steps, from tensors on the buffer's device."""
    buffer = jr.ReplayBuffer(32, **{"seed": 1} | options)
    t = torch.arange(40, device=options["device"])
    obs = t[:, None] * torch.ones(3, device=t.device)
    buffer.extend(obs=obs, next_obs=obs + 1, reward=(t % 7).float(), version=t, terminated=t % 5 == 4, truncated=t < 0)
    return buffer


def offsets(**where):
    views = [jr.Offsets({"obs": [-1, 0], "reward": range(-1, 3)}, edges="repeat")]
    return filled(views=views, **where).sample(9)


def lookups(**where):
    buffer = filled(views=[jr.NStep(2, 0.5)], **where)
    ids = buffer.sample(4).ids
    buffer.assign(ids[:1], reward=ids[:1].float())
    return buffer.get(ids), buffer.get(ids, views=True), buffer.episode(-1), buffer.sample(32)


def bans(**where):
    buffer = filled(expire=jr.Expire(uses=2, field="version", lag=25), sampler=jr.Prioritized(), **where)
    buffer.exclude(buffer.sample(3).ids)
    buffer.advance(40)
    return buffer.sample(12), buffer.sample(12)


def queue(**where):
    return list(filled(sampler=jr.Fifo(), **where).batches(8, count=4, prefetch=1))


def bags(**where):
    batches = []
    for keep in (jr.Reservoir(), jr.Best("reward")):
        buffer = filled(keep=keep, **where)
        for _ in range(4):
            batches.append(batch := buffer.sample(24))
            buffer.extend({**batch, "reward": batch.reward + 3})
    return batches


def halves(**where):
    return [half.sample(6) for half in filled(**where).split(0.5, seed=0)]


def resizing(**where):
    buffer = filled(**where)
    batches = [buffer.sample(9)]
    for capacity in (64, 8):
        buffer.resize(capacity)
        batches.append(buffer.sample(9))
    return batches


def mixing(**where):
    mix = jr.mix({name: (filled(sampler=jr.Prioritized(), **where), 0.5) for name in "ab"}, seed=0)
    batch = mix.sample(8)
    mix.update_priorities(batch.ids, batch.reward)
    later = mix.sample(8)
    return batch, later["obs"], later.ids


def resuming(**where):
    buffer, file = filled(sampler=jr.Prioritized(), **where), io.BytesIO()
    batches = buffer.batches(5, prefetch=2)
    next(batches)
    torch.save(buffer.state_dict(), file)
    file.seek(0)
    other = filled(sampler=jr.Prioritized(), **where)
    other.sample(1)
    other.load_state_dict(torch.load(file, map_location=where["device"]))
    with tempfile.TemporaryDirectory() as folder:
        buffer.save(folder + "/saved")
        return [next(each.batches(5)) for each in (other, jr.load(folder + "/saved"), copy.deepcopy(buffer))]


def sequences(**where):
    buffer = filled(views=[jr.Sequence(4, edges="pad")], sampler=jr.Prioritized(alpha=1), **where)
    batch = buffer.sample(6)
    buffer.update_priorities(batch.ids, jr.sequence_priority(batch.reward, batch.mask, eta=1))
    return batch, buffer.sample(6)


def tokens(**where):
    fields = {
        "prompt": jr.Ragged("uint16", max_length=9),
        "group": jr.Ragged("int64", max_length=9, count=2),
        "say": jr.Text(max_length=9),
    }
    buffer = jr.ReplayBuffer(9, fields, seed=0, **where)
    t = torch.arange(9, device=where["device"])
    for n in range(4):
        buffer.add(prompt=t[:n], group=[t[n:], t[:1]], say="a" * n)
    buffer.extend(dict(buffer.sample(3)))
    batch, mixed = buffer.sample(6), jr.mix({"a": (buffer, 0.5), "b": (copy.deepcopy(buffer), 0.5)}, seed=0).sample(4)
    assert [len(text) for text in batch.say] == batch.prompt.lengths.tolist()
    padded = [(each.padded(7, side="left"), each.mask(), each.offsets) for each in (batch.prompt, batch.group)]
    parts = [batch[rows].prompt for rows in (batch.ids > 1, [2, 0], slice(1, 4), *jr.pack(batch.prompt.lengths, 4))]
    return padded, [(each.values, each.lengths) for each in (*parts, batch.group.flatten(), mixed.prompt)]


def rollouts(device):
    rollout, t = jr.RolloutBuffer(4, 3, device=device, seed=0), torch.arange(3.0, device=device)
    while not rollout.full:
        rollout.add(reward=t, value=t / 2, terminated=t > 1, truncated=t < 0)
    rollout.finish(t, gamma=0.5, lam=0.5)
    rows = t.expand(4, 3)
    return list(rollout.minibatches(4)), jr.gae(rows, rows, rows, rows > 1, rows < 0, gamma=0.5, lam=0.5)


def classics(device):
    dqn, memory = jr.classic.DQNBuffer(9, device, seed=0), jr.classic.ReplayMemory(9, seed=0)
    transitions = jr.classic.TransitionMemory(9, seed=0)
    prioritized = jr.classic.PrioritizedReplayBuffer(9, (2,), device, 1, 0.5, seed=0)
    for t in range(5):
        state = torch.full((2,), float(t), device=device)
        dqn.store(state, t, 1.0, state, 0, False)
        memory.push(state, t, state, 1.0, False)
        transitions.push(state, state.long())
        prioritized.add(state[None], np.array([t]), np.ones(1), state[None], np.array([False]))
    data = prioritized.sample(3)
    prioritized.update_priorities(data.indices, data.observations[:, 0])
    return dqn.sample(3), memory.sample(3, device), transitions.sample(3), prioritized.sample(3).observations


def assert_alike(found, expected, device):
    leaves = tree_leaves(found)
    assert {leaf.device.type for leaf in leaves} == {device}
    assert [(leaf.dtype, leaf.tolist()) for leaf in leaves] == [(x.dtype, x.tolist()) for x in tree_leaves(expected)]


@on_each_device
@by_each_transfer
@pytest.mark.parametrize("use", [offsets, lookups, bans, queue, bags, halves, resizing, mixing, resuming, sequences])
def test_a_use_gives_the_cpus_results_under_each_transfer(use, device, transfer):
    assert_alike(use(device=device, transfer=transfer), use(device="cpu"), device)


@on_each_device
def test_so_do_tokens(device):
    assert_alike(tokens(device=device, transfer="copy"), tokens(device="cpu"), device)


@needs_cuda
@pytest.mark.parametrize("use", [rollouts, classics])
def test_so_do_the_buffers_that_take_no_transfer(use):
    assert_alike(use("cuda"), use("cpu"), "cuda")
