"""The calls of TorchRL's buffer beyond extend and sample, and its trainers."""

import copy
import pickle
import warnings

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, SamplerWithoutReplacement, TensorDictReplayBuffer
from torchrl.envs import GymEnv, MultiStepTransform, ObservationNorm, RewardScaling, SelectTransform
from torchrl.modules import ProbabilisticActor, TanhNormal, ValueOperator
from torchrl.objectives import ClipPPOLoss, SoftUpdate
from torchrl.trainers.algorithms import OfflineToOnlineTrainer, PPOTrainer

import jitreplay as jr
from jitreplay.adapters.torchrl import ReplayBuffer
from tests.adapters.test_torchrl import THREE, assert_same, collect, filled, refused, sac, steps
from tests.helpers import all_masses, plain

pytestmark = pytest.mark.filterwarnings("ignore:.*Trainer is an experimental")

PRIORITIZED = {"sampler": plain(), "td_error": "absolute"}


def numbers(start, stop):
    return TensorDict({"x": torch.arange(start, stop)}, [stop - start])


def both(capacity, drop_last=False, **options):
    sampler = SamplerWithoutReplacement(drop_last)
    theirs = TensorDictReplayBuffer(storage=LazyTensorStorage(capacity), sampler=sampler, **options)
    return ReplayBuffer(capacity, sampler=jr.Epochs(drop_last), **options), theirs


@pytest.mark.parametrize(
    ("count", "drop_last", "sizes"), [(8, False, [4, 4]), (9, False, [4, 4, 1]), (9, True, [4, 4])]
)
def test_each_loop_under_epochs_is_one_pass(count, drop_last, sizes):
    for buffer in both(20, drop_last, batch_size=4):
        buffer.extend(numbers(0, count))
        for _ in range(2):
            batches = [batch["x"] for batch in buffer]
            assert [len(batch) for batch in batches] == sizes
            assert len(torch.cat(batches).unique()) == sum(sizes)


def test_a_loop_finishes_a_pass_unless_the_buffer_has_grown():
    for buffer in both(20, batch_size=4):
        buffer.extend(numbers(0, 12))
        buffer.sample()
        assert len([*iter(buffer)]) == 2
        buffer.sample()
        buffer.extend(numbers(12, 16))
        assert sorted(torch.cat([batch["x"] for batch in buffer]).tolist()) == list(range(16))


def test_a_loop_under_another_sampler_goes_on():
    batches = iter(filled(numbers(0, 2), sampler=jr.Uniform(), batch_size=2))
    assert [len(next(batches)) for _ in range(5)] == [2] * 5


@pytest.mark.parametrize("count", [4, 6, 15])
def test_positions_are_those_of_torchrls_own_buffer(count):
    ours, theirs = both(6)
    for buffer in (ours, theirs):
        buffer.extend(numbers(50, 52))
        buffer.empty()
        for start in range(count):
            buffer.add(numbers(start, start + 1)[0])
    for index in (slice(None), slice(1, 3), 0, -1, [2, 0], torch.arange(len(ours)) % 2 == 0):
        assert_same(ours[index].exclude("index"), theirs[:][index].exclude("index"))
    assert ours["x"].tolist() == theirs["x"].tolist()
    assert_same(ours.read_all_in_order(3), ours[:3])


def test_a_tensor_of_ids_reads_those_steps_without_views():
    buffer = filled(steps([0, 1, 2, 3, 4]), capacity=3, views=THREE)
    sample = buffer.sample(3)
    read = buffer[sample["index"]]
    assert read["observation"].tolist() == sample["observation"].tolist()
    assert read["next", "reward"].tolist() == [[1]] * 3
    assert buffer["next", "observation"].flatten().tolist() == [4, 5, 3]


@pytest.mark.parametrize(
    ("index", "error", "match"),
    [
        (3, IndexError, "position 3 is out of range"),
        ([0, -4], IndexError, "position -4"),
        (torch.tensor([0]), IndexError, "has the id 0.*tolist"),
        (np.ones(2, bool), IndexError, "each of the 3 steps"),
        ((0, 1), IndexError, "along one axis"),
        ("y", KeyError, "no key 'y'"),
        (0.5, TypeError, "must be integers"),
        (slice(0.5), TypeError, "whole numbers"),
    ],
)
def test_an_index_that_names_no_step_is_refused(index, error, match):
    with pytest.raises(error, match=match):
        filled(numbers(0, 5), capacity=3)[index]


def test_steps_are_overwritten_as_in_torchrls_own_buffer():
    for buffer in both(4):
        buffer.extend(numbers(0, 5))
        buffer[1:3] = numbers(10, 12)
        buffer.set_at_("x", torch.tensor([7]), [3])
        assert buffer["x"].tolist() == [4, 10, 11, 7]
        buffer.write_all(buffer[:2].set("x", torch.tensor([5, 6])), end=2)
        assert buffer["x"].tolist() == [5, 6, 11, 7]
        assert buffer.update_(numbers(20, 24))["x"].tolist() == [20, 21, 22, 23]
        assert buffer.set_("x", torch.arange(4))["x"].tolist() == [0, 1, 2, 3]


def test_a_write_may_change_neither_the_keys_nor_where_trajectories_end():
    buffer = filled(steps([0, 1, 2]), views=THREE)
    data = buffer[:]
    data["next", "reward"] *= 2
    buffer[:] = data
    assert buffer["next", "reward"].tolist() == [[2]] * 3
    with refused(buffer, ValueError, "'done'.*where trajectories end"):
        buffer[:] = data.clone().set(("next", "done"), torch.ones(3, 1, dtype=bool))
    with refused(buffer, ValueError, "key 'value' isn't stored"):
        buffer["value"] = torch.ones(3)


@pytest.mark.parametrize("num_envs", [None, 2])
@pytest.mark.parametrize("time_first", [False, True])
def test_extend_and_add_return_each_steps_id(num_envs, time_first):
    buffer = filled(steps([[20], [30]]), num_envs=num_envs)
    data = steps([[0, 1, 2], [10, 11, 12]], [[0], [1]]).refine_names(None, "time")
    data = data.transpose(0, 1) if time_first else data
    assert torch.equal(buffer[buffer.extend(data)]["observation"], data["observation"])
    step = steps([5, 6]) if num_envs else steps(5)
    assert torch.equal(buffer[buffer.add(step)]["observation"], step["observation"])


@pytest.mark.parametrize("views", [[], THREE, [jr.Sequence(2, edges="pad")]])
def test_the_ids_from_extend_take_priorities(views):
    buffer = filled(views=views, **PRIORITIZED)
    data = steps([[0, 1], [5, 0]], [[0], [1]], terminated=[1, 5])
    data["collector", "mask"] = torch.tensor([[True, True], [True, False]])
    ids = buffer.extend(data)
    assert ids.tolist() == [[0, 1], [2, -1]]
    buffer.update_priority(ids, torch.tensor([[1.0, 2], [3, 4]]))
    assert all_masses(buffer.buffer) == [1, 2, 3]
    buffer.update_priority([0, 1], 7)
    buffer.update_priority(2, 0.5)
    assert all_masses(buffer.buffer) == [7, 7, 0.5]


def test_the_ids_of_steps_that_did_not_fit_are_skipped():
    buffer = filled(capacity=2, **PRIORITIZED)
    buffer.update_priority(buffer.extend(numbers(0, 5)), torch.arange(5.0))
    assert all_masses(buffer.buffer) == [3, 4]


def test_torchrls_switches_on_extend_sample_and_empty():
    buffer = filled(**PRIORITIZED)
    buffer.extend(numbers(0, 2).set("td_error", torch.tensor([2.0, 3])), update_priority=False)
    assert all_masses(buffer.buffer) == [1, 1]
    data, info = buffer.sample(2, return_info=True, include_info=False)
    assert (list(data.keys()), data["x"].tolist()) == (["x"], info["index"].tolist())
    buffer.empty(empty_write_count=False)
    assert (len(buffer), buffer.write_count, buffer.storage.max_size) == (0, 2, 100)


def test_transforms_run_as_in_torchrls_own_buffer():
    for buffer in both(4, transform=lambda data: data.set("x", data["x"] * 2)):
        assert buffer.append_transform(lambda data: data.set("x", data["x"] + 10), invert=True) is buffer
        buffer.insert_transform(0, ObservationNorm(1, 1, in_keys=["x"]))
        buffer.extend(numbers(0, 3))
        assert buffer["x"].tolist() == sorted(buffer.sample(3)["x"].tolist()) == [22, 24, 26]
        assert (buffer[1]["x"].item(), len(buffer.transform)) == (24, 3)


def test_a_transform_changes_neither_the_stored_steps_nor_the_ids():
    buffer = filled(numbers(0, 3), transform=lambda data: data.mul_(10), **PRIORITIZED)
    buffer.append_transform(SelectTransform("x"))
    for _ in range(2):
        sample = buffer.sample(8)
        assert torch.equal(sample["x"], 10 * sample["index"])
        assert sample["priority_weight"].tolist() == [1] * 8


def test_windows_that_a_transform_cuts_keep_their_ids():
    views = [jr.Sequence(3, edges="pad", stride=3)]
    buffer = filled(steps([0, 1], terminated=[1]), views=views, transform=lambda data: data[:, 1:], **PRIORITIZED)
    assert buffer.sample(1)["index"].tolist() == [[0, -1]]


def test_a_transform_may_reshape_a_sample_unless_its_weights_would_be_lost():
    assert filled(numbers(0, 4), transform=lambda data: data.reshape(2, 2)).sample(4).shape == (2, 2)
    with pytest.raises(ValueError, match="ids and weights"):
        filled(numbers(0, 4), transform=lambda data: data.reshape(2, 2), **PRIORITIZED).sample(4)


def test_a_transform_may_hold_steps_back():
    for buffer in both(10, batch_size=2):
        buffer.append_transform(MultiStepTransform(3, 0.5))
        assert buffer.extend(steps([0])).numel() == len(buffer) == 0
        buffer.extend(steps([1, 2, 3, 4]))
        assert buffer["next", "reward"].tolist() == [[1.75]] * 2


def scaled(scale):
    return filled(transform=RewardScaling(0, scale, in_keys=[("next", "reward")]), views=THREE, **PRIORITIZED)


def test_dumps_and_loads_continue_a_run_with_its_transforms(tmp_path):
    buffer, loaded = scaled(2), scaled(3)
    buffer.dumps(tmp_path / "run")
    buffer.update_priority(buffer.extend(steps([0, 1])), torch.tensor([1.0, 3]))
    buffer.dumps(tmp_path / "run")
    loaded.loads(str(tmp_path / "run"))
    copied = pickle.loads(pickle.dumps(buffer))
    for each in (buffer, loaded, copied):
        each.extend(steps([2]))
    sample = buffer.sample(50)
    assert_same(loaded.sample(50), sample)
    assert_same(copied.sample(50), sample)
    assert set(sample["next", "reward"].flatten().tolist()) == {2, 3, 3.5}
    assert len(list((tmp_path / "run").iterdir())) == 1


def test_a_load_that_fails_changes_nothing(tmp_path):
    buffer = scaled(2)
    buffer.extend(steps([0]))
    with refused(buffer, FileNotFoundError, "nothing from this adapter's dumps"):
        buffer.loads(tmp_path)
    with refused(buffer, TypeError, "state_dict"):
        buffer.load_state_dict(scaled(3).state_dict() | {"buffer": None})
    assert buffer["next", "reward"].item() == 2
    buffer.dumps(tmp_path)
    with pytest.raises(ValueError, match="saved with transforms"):
        filled().loads(tmp_path)
    (file,) = tmp_path.iterdir()
    torch.save(ReplayBuffer, file)
    with refused(buffer, jr.CheckpointError, "more than tensors"):
        buffer.loads(tmp_path)


def test_attributes_of_a_users_own_read_back():
    buffer = filled(numbers(0, 1))
    buffer.transform, buffer.sampler = abs, "mine"
    assert (buffer.transform, buffer.sampler, buffer.sample(1)["x"].item()) == (abs, "mine", 0)


def test_ppo_trainer_learns_from_whole_passes():
    head = TensorDictModule(nn.Sequential(nn.Linear(3, 2), NormalParamExtractor()), ["observation"], ["loc", "scale"])
    actor = ProbabilisticActor(head, ["loc", "scale"], distribution_class=TanhNormal, return_log_prob=True)
    loss = ClipPPOLoss(actor, ValueOperator(nn.Linear(3, 1), ["observation"]), entropy_bonus=False)
    buffer, before = filled(capacity=8, batch_size=4), copy.deepcopy(actor.state_dict())
    collector = Collector(GymEnv("Pendulum-v1"), actor, frames_per_batch=8, total_frames=16)
    options = {"total_frames": 16, "frame_skip": 1, "optim_steps_per_batch": 5, "num_epochs": 3}
    options |= {"optimizer": torch.optim.SGD(loss.parameters(), 0.01), "progress_bar": False, "enable_logging": False}
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Sampler is not")
        PPOTrainer(collector=collector, loss_module=loss, replay_buffer=buffer, **options).train()
    assert buffer.sampler == jr.Epochs()
    assert (buffer.buffer.stats()["passes"], buffer.buffer.stats()["sampled"]) == (6, 48)
    assert all(not torch.equal(value, before[name]) for name, value in actor.state_dict().items())


def test_offline_to_online_trainer_adds_to_a_dataset():
    actor, loss = sac()
    loss.reduction = "mean"
    (dataset,) = collect(GymEnv("Pendulum-v1"), actor, 6, 1)
    buffer = filled(dataset.exclude("collector", "loc", "scale"), sampler=jr.Uniform(), batch_size=4)
    options = {"total_frames": 8, "offline_steps": 2, "progress_bar": False, "enable_logging": False}
    options |= {"optimizer": torch.optim.SGD(loss.parameters(), 0.01), "target_net_updater": SoftUpdate(loss, tau=0.1)}
    collector = Collector(GymEnv("Pendulum-v1"), actor, frames_per_batch=4, total_frames=8)
    OfflineToOnlineTrainer(collector=collector, loss_module=loss, replay_buffer=buffer, **options).train()
    assert (len(buffer), buffer.buffer.stats()["sampled"]) == (14, 16)


@pytest.mark.parametrize("error", [RuntimeError, ValueError])
def test_what_cannot_be_sampled_raises_torchrls_error_and_ours(error):
    buffer = filled()
    with pytest.raises(error, match="Cannot sample from an empty storage"):
        buffer.sample(1)
    with pytest.raises(error, match="batch_size not specified"):
        buffer.sample()
    with pytest.raises(error, match="Cannot iterate"):
        next(iter(buffer))
