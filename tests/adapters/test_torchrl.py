import contextlib
import copy
import io
import pickle
import sys
from collections import namedtuple

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn
from torchrl import objectives
from torchrl.checkpoint import Checkpoint
from torchrl.collectors import Collector, MultiSyncCollector
from torchrl.collectors.utils import split_trajectories
from torchrl.data import LazyTensorStorage, MultiStep, TensorDictReplayBuffer
from torchrl.envs import GymEnv, SerialEnv, StepCounter, TransformedEnv
from torchrl.modules import (
    MLP,
    DistributionalQValueActor,
    OneHotCategorical,
    ProbabilisticActor,
    QValueActor,
    TanhNormal,
    ValueOperator,
)
from torchrl.objectives import DDPGLoss, DiscreteSACLoss, DistributionalDQNLoss, DQNLoss, SACLoss, SoftUpdate, TD3Loss
from torchrl.objectives.value.functional import td1_return_estimate
from torchrl.trainers import ReplayBufferTrainer, Trainer
from torchrl.trainers.algorithms import DQNTrainer

import jitreplay as jr
from jitreplay.adapters.torchrl import ReplayBuffer
from tests import helpers
from tests.helpers import all_masses, plain

pytestmark = pytest.mark.filterwarnings("ignore:DQNTrainer is an experimental")

GAMMA = 0.5
THREE = [jr.NStep(3, GAMMA)]


def steps(at, ids=0, *, terminated=(), truncated=()):
    """Steps from the observations `at` to `at + 1`, each with a reward of 1. The flags list observations."""
    at = torch.tensor(at, dtype=torch.float32)[..., None]
    ended, cut = (torch.isin(at, torch.tensor(flagged)) for flagged in (terminated, truncated))
    after = {"observation": at + 1, "reward": torch.ones_like(at)}
    after |= {"done": ended | cut, "terminated": ended, "truncated": cut}
    data = TensorDict({"observation": at, "next": after}, at.shape[:-1])
    if ids is not None:
        data["collector", "traj_ids"] = torch.tensor(ids).expand(data.shape).clone()
    return data


def filled(*batches, capacity=100, fields=None, **options):
    buffer = ReplayBuffer(capacity, fields, **{"sampler": jr.Epochs(), "seed": 0} | options)
    for batch in batches:
        buffer.extend(batch)
    return buffer


def everything(buffer):
    """One pass of `Epochs`, env by env and oldest first."""
    sample = buffer.sample(len(buffer))
    order = {id_: place for place, id_ in enumerate(buffer.buffer.ids().tolist())}
    return sample[
        torch.tensor([order[id_] for id_ in sample["index"].reshape(len(sample), -1)[:, 0].tolist()]).argsort()
    ]


def lengths(buffer):
    return everything(buffer)["steps_to_next_obs"].flatten().tolist()


def assert_same(ours, theirs):
    assert set(ours.keys(True)) == set(theirs.keys(True))
    assert ours.shape == theirs.shape
    for key, value in theirs.items(True):
        if isinstance(value, torch.Tensor):
            torch.testing.assert_close(ours[key], value, rtol=0, atol=0, equal_nan=True, msg=str(key))
        else:
            assert ours[key].shape == value.shape


@contextlib.contextmanager
def refused(buffer, error, match):
    before = buffer.buffer.episodes().tolist(), buffer.write_count, buffer.state_dict()["tails"]
    with helpers.refused(buffer.buffer, error, match):
        yield
    assert (buffer.buffer.episodes().tolist(), buffer.write_count, buffer.state_dict()["tails"]) == before


def cartpole():
    env = TransformedEnv(GymEnv("CartPole-v1"), StepCounter(12))
    env.set_seed(0)
    return env


def dqn(gamma=GAMMA):
    torch.manual_seed(0)
    actor = QValueActor(nn.Linear(4, 2), in_keys=["observation"], action_space="one-hot")
    loss = DQNLoss(actor, action_space="one-hot", reduction="none")
    loss.make_value_estimator(gamma=gamma)
    SoftUpdate(loss, tau=0.1)
    return actor, loss


class Critic(nn.Linear):
    def forward(self, *inputs):
        return super().forward(torch.cat(inputs, -1))


def sac(version=2):
    torch.manual_seed(0)
    head = TensorDictModule(nn.Sequential(nn.Linear(3, 2), NormalParamExtractor()), ["observation"], ["loc", "scale"])
    actor = ProbabilisticActor(head, ["loc", "scale"], distribution_class=TanhNormal)
    critic = ValueOperator(Critic(4, 1), ["observation", "action"])
    value = ValueOperator(nn.Linear(3, 1), ["observation"]) if version == 1 else None
    loss = SACLoss(
        actor, critic, value, num_qvalue_nets=1, target_entropy=-1, reduction="none", scalar_output_mode="exclude"
    )
    loss.make_value_estimator(gamma=GAMMA)
    SoftUpdate(loss, tau=0.1)
    return actor, loss


def deterministic(kind, **options):
    torch.manual_seed(0)
    actor = TensorDictModule(nn.Linear(3, 1), ["observation"], ["action"])
    return actor, kind(actor, ValueOperator(Critic(4, 1), ["observation", "action"]), reduction="none", **options)


def discrete_sac():
    torch.manual_seed(0)
    head, critic = (TensorDictModule(nn.Linear(4, 2), ["observation"], [key]) for key in ("logits", "action_value"))
    actor = ProbabilisticActor(head, ["logits"], distribution_class=OneHotCategorical)
    options = {"num_qvalue_nets": 1, "reduction": "none", "scalar_output_mode": "exclude"}
    return actor, DiscreteSACLoss(actor, critic, action_space="one-hot", num_actions=2, **options)


def c51():
    torch.manual_seed(0)
    actor = DistributionalQValueActor(MLP(4, (5, 2), depth=0), torch.arange(5.0), action_space="one-hot")
    return actor, DistributionalDQNLoss(actor, gamma=GAMMA, reduction="none")


def collect(env, policy, frames, batches):
    env.set_seed(0)
    collector = Collector(env, policy, frames_per_batch=frames, total_frames=frames * batches)
    found = [batch.clone() for batch in collector]
    collector.shutdown()
    return found


@pytest.fixture(scope="module")
def poles():
    """Three batches shaped (2, 10), in which episodes both terminate and time out."""
    actor = dqn()[0]
    actor[0].module.bias.data[0] = 10  # always left, so the pole falls after 8 to 11 steps
    found = collect(TransformedEnv(SerialEnv(2, lambda: GymEnv("CartPole-v1")), StepCounter(9)), actor, 20, 3)
    whole = torch.cat(found, 1)["next"]
    assert whole["terminated"].any()
    assert (whole["truncated"] & ~whole["terminated"]).any()
    return found


@pytest.fixture(scope="module")
def swings():
    return collect(TransformedEnv(GymEnv("Pendulum-v1"), StepCounter(7)), sac()[0], 10, 2)


@pytest.mark.parametrize("num_envs", [None, 2])
@pytest.mark.parametrize(("source", "agent"), [("poles", dqn), ("swings", sac)])
def test_samples_and_losses_equal_those_of_torchrls_own_buffer(request, source, agent, num_envs):
    batches = request.getfixturevalue(source)
    theirs = TensorDictReplayBuffer(storage=LazyTensorStorage(100))
    for batch in batches:
        theirs.extend(batch.reshape(-1).clone())
    ours, expected = filled(*batches, num_envs=num_envs).sample(len(theirs)), theirs.sample(4)
    assert set(ours.keys(True)) == set(expected.keys(True))
    assert (ours["index"].dtype, ours["index"].ndim, ours.device) == (torch.int64, 1, expected.device)

    ours, expected = (data[data["observation"][:, 2].argsort()].exclude("index") for data in (ours, theirs[:]))
    assert_same(ours, expected)
    loss, results = agent()[1], []
    for data in (ours, expected):
        torch.manual_seed(0)
        results.append(loss(data).detach())
    assert_same(*results)
    assert_same(ours, expected)


@pytest.mark.parametrize(
    "shape",
    [lambda data: data, lambda data: data.reshape(-1), lambda data: data.transpose(0, 1), split_trajectories],
    ids=["as collected", "flattened", "time first", "split and padded"],
)
def test_returns_equal_those_of_multistep_over_the_whole_run(poles, shape):
    if shape is split_trajectories:
        shape = lambda data: split_trajectories(data, prefix="collector")  # noqa: E731
    ours = everything(filled(*(shape(batch.clone()) for batch in poles), num_envs=2, views=THREE))
    whole = torch.cat(poles, 1)
    theirs = MultiStep(GAMMA, 3)(whole).reshape(-1)
    assert ours["steps_to_next_obs"].shape == (60, 1)
    assert torch.equal(ours["steps_to_next_obs"][:, 0], theirs["steps_to_next_obs"].flatten())
    for key in ("observation", "action", ("next", "observation"), ("next", "reward"), ("next", "step_count")):
        torch.testing.assert_close(ours[key], theirs[key])
    last = torch.arange(60) + ours["steps_to_next_obs"][:, 0] - 1
    for flag in ("done", "terminated", "truncated"):
        assert torch.equal(ours["next", flag], whole.reshape(-1)["next", flag][last])


@pytest.mark.parametrize(("end", "targets"), [("terminated", [1.75, 1.5, 1]), ("truncated", [2.75, 3.5, 5])])
def test_the_loss_bootstraps_a_return_with_gamma_to_the_power_of_its_length(end, targets):
    data = steps([0, 1, 2], **{end: [2]})
    data["action"] = torch.ones(3, 1, dtype=torch.int64)
    network = nn.Linear(1, 1)
    network.load_state_dict({"weight": torch.zeros(1, 1), "bias": torch.tensor([8.0])})
    loss = DQNLoss(QValueActor(network, in_keys=["observation"], action_space="one-hot"), action_space="one-hot")
    loss.make_value_estimator(gamma=GAMMA)
    sample = everything(filled(data, views=THREE, loss=loss))
    loss(sample)
    assert (8 - sample["td_error"].sqrt()).flatten().tolist() == targets


@pytest.mark.parametrize(
    ("batches", "options", "expected"),
    [
        pytest.param([steps([0, 1]), steps([2, 3])], {}, [3, 3, 2, 1], id="one trajectory in two batches"),
        pytest.param([steps([0, 1]), steps([2, 3], 1)], {}, [2, 1, 2, 1], id="a new id between batches"),
        pytest.param([steps([0, 1, 2, 3], [0, 0, 1, 1])], {}, [2, 1, 2, 1], id="flattened envs"),
        pytest.param([steps([[0, 1], [2, 3]], [[0], [1]])], {}, [2, 1, 2, 1], id="envs in one ring"),
        pytest.param([steps([0, 1]), steps([7, 8])], {}, [2, 1, 2, 1], id="two collectors with one id"),
        pytest.param([steps([0, 1])] * 2, {}, [2, 1, 2, 1], id="a batch twice"),
        pytest.param([steps([2, 0, 1, 3])], {}, [1, 2, 1, 1], id="shuffled"),
        pytest.param([steps([0, 1, 2, 3], truncated=[1])], {}, [2, 1, 2, 1], id="a flag alone"),
        pytest.param([steps([0, 1], truncated=[1]), steps([2, 3])], {}, [2, 1, 2, 1], id="a flag ends a batch"),
        pytest.param([steps([[0, 1], [2, 3]], None).refine_names(None, "time")], {}, [2, 1, 2, 1], id="a rollout"),
        pytest.param(
            [steps([0, 1], None).refine_names("time"), steps([2, 3], None).refine_names("time")],
            {},
            [2, 1, 2, 1],
            id="two rollouts",
        ),
        pytest.param(
            [steps([[0], [5]], [[0], [1]]), steps([[1], [6]], [[0], [2]])],
            {"num_envs": 2},
            [2, 1, 1, 1],
            id="one env is reset",
        ),
        pytest.param([steps([0, 1, 2]), steps([3, 4, 5])], {"capacity": 4}, [3, 3, 2, 1], id="the ring wraps"),
    ],
)
def test_a_return_stays_in_its_trajectory(batches, options, expected):
    sample = everything(filled(*batches, views=THREE, **options))
    assert sample["steps_to_next_obs"].flatten().tolist() == expected
    assert (sample["next", "observation"] - sample["observation"]).flatten().tolist() == expected
    assert sample["next", "reward"].flatten().tolist() == [{1: 1, 2: 1.5, 3: 1.75}[k] for k in expected]


def test_steps_that_seldom_follow_each_other_get_a_warning_that_names_the_key():
    with pytest.warns(UserWarning, match="key 'observation' differs"):
        assert lengths(filled(steps(list(range(0, 20, 2))), views=THREE)) == [1] * 10


def test_add_takes_one_step_of_each_env():
    buffer = filled(num_envs=2, views=THREE)
    for t in range(3):
        buffer.add(steps([t, 10 + t], [0, 1]))
    assert (lengths(buffer), buffer.write_count) == ([3, 2, 1, 3, 2, 1], 6)
    buffer.empty()
    assert (len(buffer), buffer.write_count) == (0, 0)


@pytest.mark.parametrize("extend_buffer", [True, False])
def test_a_collector_writes_to_the_buffer_by_itself(extend_buffer):
    buffer = filled(views=THREE)
    options = {"frames_per_batch": 2, "total_frames": 6, "init_random_frames": 2, "extend_buffer": extend_buffer}
    for _ in Collector(cartpole(), None, replay_buffer=buffer, **options):
        pass
    assert lengths(buffer) == [3, 3, 3, 3, 2, 1]


def test_a_collector_with_processes_is_refused_before_it_writes():
    buffer = filled(steps([0, 1]))
    with refused(buffer, TypeError, "call extend"):
        MultiSyncCollector([cartpole], None, frames_per_batch=2, replay_buffer=buffer)


def test_every_key_dtype_and_nested_batch_size_comes_back():
    data = steps([0, 1, 2])
    names = "reward terminated discount mask weights _hidden next_x root_x ring_time is_first".split()
    for number, name in enumerate(names):
        data[name], data["next", name] = torch.full((3, 1), number), torch.full((3, 1), number + 0.5)
    data["wide"], data["narrow"] = torch.full((3,), 0.1, dtype=torch.float64), torch.ones(3, 2, dtype=torch.float16)
    data["agents"] = TensorDict({"seen": torch.arange(12).reshape(3, 2, 2), "own": {"x": torch.ones(3, 2)}}, (3, 2))
    buffer, loaded = filled(data), filled()
    loaded.load_state_dict(buffer.state_dict())
    for each in (buffer, loaded):
        assert_same(everything(each).exclude("index"), data)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float64])
@pytest.mark.parametrize("compress", [False, True])
def test_frames_are_kept_once_and_come_back_whole(compress, dtype):
    torch.manual_seed(0)
    stacks = torch.randint(256, (2, 44, 32, 32)).to(dtype).unfold(1, 4, 1).permute(0, 1, 4, 2, 3)
    data = steps([list(range(40))] * 2, [[0], [1]])
    data["camera", "pixels"], data["next", "camera", "pixels"] = stacks[:, :-1], stacks[:, 1:]
    fields = {("camera", "pixels"): jr.Frames(4, compress=compress)}
    buffer = filled(data[:, :20], data[:, 20:], fields=fields, num_envs=2, views=THREE)
    sample = everything(buffer).reshape(2, 40)
    torch.testing.assert_close(sample["camera", "pixels"], stacks[:, :-1])
    torch.testing.assert_close(sample["next", "camera", "pixels"][:, :38], stacks[:, 3:])
    assert buffer.buffer.nbytes < 80 * 3 * 32 * 32 * dtype.itemsize


def test_mapped_storage_asks_for_the_dtypes_that_it_cannot_infer(tmp_path):
    data = steps([0, 1]).set("wide", torch.full((2,), 0.1, dtype=torch.float64))
    with pytest.raises(ValueError, match=r"'wide',\): Field\(\(\), 'float64'\)"):
        filled(data, storage=jr.Mapped(tmp_path / "a"))
    buffer = filled(data, fields={"wide": jr.Field((), "float64")}, storage=jr.Mapped(tmp_path / "b"))
    assert everything(buffer)["wide"].tolist() == [0.1, 0.1]


@pytest.mark.parametrize(
    ("source", "agent", "key"),
    [
        pytest.param("poles", dqn, "loss", id="DQN"),
        pytest.param("poles", c51, "loss", id="distributional DQN"),
        pytest.param("poles", discrete_sac, "loss_qvalue", id="discrete SAC"),
        pytest.param("swings", sac, "loss_qvalue", id="SAC"),
        pytest.param("swings", lambda: sac(1), "loss_qvalue", id="SAC with state values"),
        pytest.param("swings", lambda: deterministic(DDPGLoss), "loss_value", id="DDPG"),
        pytest.param(
            "swings", lambda: deterministic(TD3Loss, bounds=(-2, 2), num_qvalue_nets=1), "loss_qvalue", id="TD3"
        ),
    ],
)
def test_a_priority_is_the_size_of_the_error_whether_or_not_the_loss_squares_it(request, source, agent, key):
    loss = agent()[1]
    loss.loss_function = "l1"
    views = [jr.NStep(3, GAMMA if agent is c51 else float(loss.value_estimator.gamma))]
    buffer = filled(*request.getfixturevalue(source), sampler=plain(replace=False), loss=loss, views=views)
    sample = buffer.sample(8)
    errors = loss(sample)[key].detach()
    buffer.update_tensordict_priority(sample)
    assert buffer.buffer.masses(sample["index"]) == pytest.approx(errors.flatten().numpy(), rel=1e-5)


def test_the_loss_is_weighted_and_beta_can_be_annealed(poles):
    loss = dqn()[1]
    data = poles[0][0, :2].clone().set("td_error", torch.tensor([[1.0], [16.0]]))
    buffer = filled(data, sampler=plain(beta=0.5, replace=False), loss=loss)
    assert all_masses(buffer.buffer) == [1, 4]
    assert everything(buffer)["priority_weight"].tolist() == [1, 0.5]
    buffer.beta = 1
    sample = everything(buffer)
    assert (loss(sample)["loss"] / sample["td_error"][:, 0]).tolist() == [1, 0.25]
    sample, info = buffer.sample(2, return_info=True)
    assert_same(TensorDict(info, 2), sample.select("index", "priority_weight"))


def test_the_largest_of_a_steps_errors_counts_and_a_late_one_is_skipped():
    buffer = filled(steps([0, 1]), capacity=2, sampler=plain(replace=False), td_error="absolute", priority_key="e")
    sample = everything(buffer).set("e", torch.tensor([[9.0, 9], [2, -3]]))
    buffer.extend(steps([2]))
    buffer.update_tensordict_priority(sample)
    assert all_masses(buffer.buffer) == [3, 1]


def test_windows_are_masked_and_their_errors_make_one_priority():
    views = [jr.Sequence(3, edges="pad", stride=3)]
    data = steps([0, 1, 5, 6, 7], [0, 0, 1, 1, 1])
    buffer = filled(data, views=views, sampler=plain(replace=False), td_error="squared")
    sample = buffer.sample(2)
    sample = sample[sample["index"][:, 0].argsort()]
    assert (sample.shape, sample.names, sample["priority_weight"].shape) == ((2, 3), [None, "time"], (2, 3))
    assert sample["observation"][..., 0].tolist() == [[0, 1, 0], [5, 6, 7]]
    assert sample["collector", "mask"].tolist() == [[True, True, False], [True] * 3]
    sample["td_error"] = torch.tensor([[1.0, 9, 10_000], [4, 4, 4]])[..., None]
    buffer.update_tensordict_priority(sample)
    assert buffer.buffer.masses(sample["index"][:, 0]) == pytest.approx([0.9 * 3 + 0.1 * 2, 2])
    buffer.update_priority(sample["index"], 4 * sample["td_error"])
    assert buffer.buffer.masses(sample["index"][:, 0]) == pytest.approx([0.9 * 6 + 0.1 * 4, 4])
    last = sample[:, 2:]  # of the first window, only padding
    buffer.update_tensordict_priority(last)
    assert buffer.buffer.masses(sample["index"][:, 0]) == pytest.approx([0.9 * 6 + 0.1 * 4, 2])
    with refused(buffer, ValueError, "keep the sample's time axis"):
        buffer.update_priority(sample["index"].T, sample["td_error"].transpose(0, 1))
    with refused(buffer, ValueError, "keep the sample's time axis"):
        buffer.update_tensordict_priority(sample.reshape(-1))


@pytest.mark.parametrize("edges", ["pad", "cross"])
def test_a_return_over_a_window_stops_where_a_trajectory_broke_off(edges):
    batches = [steps([0, 1]), steps([5, 6], 1)]
    for batch in batches:
        batch["is_init"] = torch.zeros(2, 1, dtype=torch.bool)
    sample = filled(*batches, views=[jr.Sequence(4, edges=edges, stride=4)]).sample(1)
    after = sample["next"]
    returns = td1_return_estimate(
        GAMMA, torch.full((1, 4, 1), 8.0), after["reward"], after["done"], after["terminated"]
    )
    assert returns.flatten().tolist()[:2] == [3.5, 5]
    assert after["truncated"].flatten().tolist() == [False, True, False, False]
    assert sample["is_init"][0, 2].item() == (edges == "cross")


def test_dqn_trains_from_windows_of_returns(poles):
    loss = dqn()[1]
    buffer = filled(*poles, num_envs=2, sampler=plain(), loss=loss, views=[*THREE, jr.Sequence(4, edges="pad")])
    sample = buffer.sample(32)
    assert torch.equal(loss(sample)["loss"] > 0, sample["collector", "mask"])
    buffer.update_tensordict_priority(sample)
    assert (buffer.buffer.masses(sample["index"][:, 0]) != 1).all()


def through_torch_save(buffer, fresh, folder):
    torch.save(buffer.state_dict(), file := io.BytesIO())
    fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    return fresh


def through_torchrl(buffer, fresh, folder):
    Checkpoint(replay_buffer=buffer).save(folder / "run")
    Checkpoint(replay_buffer=fresh).load(folder / "run")
    return fresh


@pytest.mark.parametrize(
    "restore",
    [through_torch_save, through_torchrl, lambda b, *_: pickle.loads(pickle.dumps(b)), lambda b, *_: copy.deepcopy(b)],
    ids=["torch.save", "Checkpoint", "pickle", "deepcopy"],
)
def test_a_checkpoint_continues_as_an_unbroken_run(poles, tmp_path, restore):
    options = {"num_envs": 2, "sampler": plain(), "td_error": "squared", "views": THREE}
    buffer = filled(*poles[:2], **options)
    buffer.update_tensordict_priority(buffer.sample(8).set("td_error", torch.arange(8.0)))
    loaded = restore(buffer, filled(**options), tmp_path)
    for each in (buffer, loaded):
        each.extend(poles[2])
    assert_same(loaded.sample(200), buffer.sample(200))
    assert loaded.write_count == 60


def test_a_trajectory_that_starts_anew_after_a_load_is_not_joined_to_the_saved_one():
    loaded = filled(views=THREE)
    loaded.load_state_dict(filled(steps([0, 1]), views=THREE).state_dict())
    loaded.extend(steps([0, 1]))
    assert lengths(loaded) == [2, 1, 2, 1]


@pytest.mark.parametrize("kind", ["hook", "hook that flattens", "DQNTrainer"])
def test_a_trainer_fills_the_buffer_learns_from_it_and_sets_priorities(kind):
    actor, loss = dqn()
    loss.reduction, before = "mean", copy.deepcopy(actor.state_dict())
    buffer = filled(batch_size=8, sampler=plain(), loss=loss, views=THREE)
    options = {
        "collector": Collector(cartpole(), actor, frames_per_batch=10, total_frames=20),
        "loss_module": loss,
        "optimizer": torch.optim.SGD(loss.parameters(), 0.1),
    }
    options |= {"total_frames": 20, "frame_skip": 1, "optim_steps_per_batch": 2, "progress_bar": False}
    if kind == "DQNTrainer":
        trainer = DQNTrainer(
            **options, replay_buffer=buffer, target_net_updater=SoftUpdate(loss, tau=0.1), enable_logging=False
        )
    else:
        trainer = Trainer(**options)
        hook = ReplayBufferTrainer(buffer, flatten_tensordicts=kind != "hook")
        hook.register(trainer)
    trainer.train()
    assert (len(buffer), buffer.buffer.stats()["sampled"]) == (20, 32)
    assert len(set(all_masses(buffer.buffer))) > 8
    assert all(not torch.equal(value, before[name]) for name, value in actor.state_dict().items())
    if kind != "DQNTrainer":
        state, masses = hook.state_dict(), all_masses(buffer.buffer)
        buffer.empty()
        hook.load_state_dict(state)
        assert all_masses(buffer.buffer) == masses


def other(key=None, value=None):
    """A batch of other trajectories, so that accepting it would cut the open ones."""
    data = steps([[5, 6], [7, 8]], [[2], [3]])
    return data if key is None else data.set(key, value)


@pytest.mark.parametrize(
    ("data", "error", "match"),
    [
        ({"observation": 1}, TypeError, "takes a TensorDict"),
        (other()[0, 0], ValueError, "use add"),
        (TensorDict({}, 2), ValueError, "at least one tensor"),
        (steps([[5], [6], [7], [8]]), ValueError, r"batch size \[4, 1\], but num_envs=2"),
        (steps([5, 6, 7]), ValueError, "3 steps can't be shared"),
        (other().exclude("collector").reshape(-1), ValueError, "tell trajectories apart"),
        (other().exclude(("next", "terminated")), ValueError, "need key .'next', 'terminated'."),
        (other().exclude(("next", "observation")), ValueError, "an observation that is also under 'next'"),
        (MultiStep(GAMMA, 2)(other()), ValueError, "holds returns already"),
        (other(("next", "agents", "reward"), torch.ones(2, 2, 3)), ValueError, "'agents', 'reward'"),
        (other().set_non_tensor("note", "text"), TypeError, "key 'note' holds"),
        (other("extra", torch.ones(2, 2)), ValueError, "extra"),
        (other("observation", torch.ones(2, 2, 3)), ValueError, "observation"),
        (other(("collector", "traj_ids"), torch.full((2, 2), 0.5)), ValueError, "0.5"),
        (other("td_error", -torch.ones(2, 2)), ValueError, "holds -1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_steps_are_refused_whole(data, error, match):
    buffer = filled(steps([[0], [1]], [[0], [1]]), num_envs=2, views=THREE, sampler=plain(), td_error="squared")
    with refused(buffer, error, match):
        buffer.extend(data)


def test_views_that_come_after_the_steps_are_checked_too():
    buffer = filled(steps([0, 1, 2]))
    buffer.buffer.views = THREE
    assert lengths(buffer) == [3, 2, 1]
    buffer.load_state_dict(filled(MultiStep(GAMMA, 2)(steps([0, 1, 2]))).state_dict())
    with refused(buffer, ValueError, "holds returns already"):
        buffer.sample(1)


def test_bad_calls_are_refused():
    buffer = filled(steps([0, 1]), sampler=plain(), td_error="squared")
    sample = buffer.sample(2)
    with refused(buffer, ValueError, "pass batch_size="):
        buffer.sample()
    with refused(buffer, ValueError, "lacks key 'td_error'"):
        buffer.update_tensordict_priority(sample)
    with refused(buffer, ValueError, "finite"):
        buffer.update_tensordict_priority(sample.set("td_error", torch.tensor([1, torch.nan])))
    with refused(buffer, TypeError, "this adapter's state_dict"):
        buffer.load_state_dict(buffer.buffer.state_dict())


@pytest.mark.parametrize(
    ("options", "error", "match"),
    [
        ({"sampler": plain()}, ValueError, "td_error='squared'"),
        ({"td_error": "square"}, ValueError, "'squared'"),
        ({"loss": "DQN"}, TypeError, "TorchRL loss"),
        ({"output": "numpy"}, TypeError, "no output="),
        ({"views": [jr.Sequence(2, edges="pad", first_only=["h"])]}, ValueError, "without first_only"),
        ({"views": [jr.Hindsight(np.subtract, terminated_fn=None)]}, ValueError, "not Hindsight"),
    ],
)
def test_bad_arguments_are_refused(options, error, match):
    with pytest.raises(error, match=match):
        ReplayBuffer(10, **options)


@pytest.mark.parametrize("agent", [dqn, sac])
def test_a_gamma_that_is_not_the_losss_is_refused(agent):
    with pytest.raises(ValueError, match=r"gamma=0.99, but the loss has 0.5"):
        ReplayBuffer(10, loss=agent()[1], views=[jr.NStep(3, 0.99)])


def like_sac(kind, *networks):
    actor = sac()[0]
    critic = ValueOperator(Critic(4, 1), ["observation", "action"])
    return actor, kind(actor, critic, *networks, **{} if networks else {"target_entropy": -1})


@pytest.mark.filterwarnings("ignore:No target network updater")
@pytest.mark.parametrize(
    ("source", "agent"),
    [
        ("poles", dqn),
        ("poles", c51),
        ("poles", discrete_sac),
        ("poles", lambda: (None, objectives.DiscreteCQLLoss(dqn()[0], action_space="one-hot"))),
        ("swings", sac),
        ("swings", lambda: sac(1)),
        ("swings", lambda: deterministic(DDPGLoss)),
        ("swings", lambda: deterministic(TD3Loss, bounds=(-2, 2))),
        ("swings", lambda: deterministic(objectives.TD3BCLoss, bounds=(-2, 2))),
        ("swings", lambda: like_sac(objectives.CQLLoss)),
        ("swings", lambda: like_sac(objectives.CrossQLoss)),
    ],
)
def test_each_loss_that_takes_returns_raises_gamma_to_their_length(request, source, agent):
    loss, errors = agent()[1], []
    for gamma, length in ((0.125, 1), (0.5, 1), (0.5, 3)):
        setattr(loss, "gamma", gamma) if agent is c51 else loss.make_value_estimator(gamma=gamma)
        sample = filled(*request.getfixturevalue(source), loss=loss, views=[jr.NStep(3, gamma)]).sample(8)
        sample["next", "reward"].fill_(1)
        sample["steps_to_next_obs"].fill_(length)
        torch.manual_seed(0)
        loss(sample)
        errors.append(sample["td_error"])
    assert not torch.allclose(errors[0], errors[1])
    torch.testing.assert_close(errors[0], errors[2])


def test_a_loss_that_ignores_a_returns_length_takes_only_single_steps(swings):
    iql = like_sac(objectives.IQLLoss, ValueOperator(nn.Linear(3, 1), ["observation"]))[1]
    for loss in (iql, like_sac(objectives.REDQLoss)[1]):
        with pytest.raises(ValueError, match=f"{type(loss).__name__} isn't known to"):
            filled(loss=loss, views=THREE)
        assert lengths(filled(*swings, loss=loss, views=[jr.NStep(1, GAMMA)])) == [1] * 20


@pytest.mark.parametrize(
    ("change", "match"),
    [
        (lambda loss: loss.set_keys(reward="shaped"), "reward from 'shaped'"),
        (lambda loss: loss.set_keys(done="over"), "done from 'over'"),
        (lambda loss: loss.set_keys(terminated="dead"), "terminated from 'dead'"),
        (lambda loss: loss.set_keys(priority_weight="w"), "priority_weight from 'w'"),
        (lambda loss: loss.value_estimator.set_keys(steps_to_next_obs="k"), "steps_to_next_obs from 'k'"),
        (lambda loss: loss.make_value_estimator(gamma=0.25), "the loss has 0.25"),
        (lambda loss: loss.value_estimator.gamma.fill_(0.25), "the loss has 0.25"),
        (lambda loss: loss.make_value_estimator(objectives.ValueEstimators.TD1, gamma=GAMMA), "sum them again"),
        (lambda loss: loss.make_value_estimator(objectives.ValueEstimators.TDLambda, gamma=GAMMA), "sum them again"),
    ],
)
def test_a_loss_that_would_misread_samples_is_refused_whenever_it_was_changed(change, match):
    options = {"loss": (loss := dqn()[1]), "views": THREE, "sampler": plain()}
    buffer = filled(steps([0, 1]), **options)
    buffer.sample(1)
    change(loss)
    with refused(buffer, ValueError, match):
        buffer.sample(1)
    with pytest.raises(ValueError, match=match):
        filled(**options)
    assert len(filled(steps([0, 1]), loss=loss).sample(2)) == 2


def test_windows_need_the_key_done_only_for_an_estimator_that_reads_along_them():
    loss = dqn()[1]
    loss.set_keys(done="over")
    buffer = filled(steps([0, 1]), loss=loss, views=[jr.Sequence(2, edges="pad")])
    loss.make_value_estimator(objectives.ValueEstimators.TD1)
    with refused(buffer, ValueError, "done from 'over'"):
        buffer.sample(1)


def test_other_keys_than_the_first_steps_are_named_as_the_user_knows_them():
    buffer = filled(steps([0, 1], None).set(("next", "x"), torch.ones(2)))
    with refused(buffer, ValueError, r"new keys \[\('collector', 'traj_ids'\)\] and lacks \[\('next', 'x'\)\]"):
        buffer.extend(steps([2, 3]))


def test_the_adapter_has_a_card_and_plots():
    buffer = filled(steps([0, 1, 2], terminated=[2]))
    assert "3 of 100 steps" in buffer._repr_mimebundle_()["text/html"]
    assert jr.plots.returns(buffer, ax=Figure().subplots()).get_title() == "Returns of 1 episode"


def test_a_missing_library_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensordict", None)
    for call in (lambda: ReplayBuffer(10), helpers.counting(2).sample(2).to_tensordict):
        with pytest.raises(ImportError, match='"torchrl" extra'):
            call()


@pytest.mark.parametrize("output", ["torch", "numpy"])
@pytest.mark.parametrize("size", [4, (2, 4)])
def test_to_tensordict_shares_the_batchs_memory_and_has_its_ids_and_weights(output, size):
    buffer = helpers.counting(2, priority=[1, 3], sampler=plain(beta=1), output=output)
    batch = buffer.sample(size)
    data = batch.to_tensordict()
    assert (data.shape, data.device.type, set(data.keys())) == (batch.ids.shape, "cpu", {"x", "ids", "weights"})
    assert torch.equal(data["weights"], torch.tensor([1, 1 / 3])[data["x"]])
    assert np.array_equal(buffer.get(data["ids"]).x, data["x"])
    assert np.shares_memory(data["x"].numpy(), batch.numpy().x)


def test_to_tensordict_turns_positions_and_numbers_into_keys():
    buffer = jr.ReplayBuffer(1)
    buffer.add(obs={"pair": (1, 2), 7: 3}, point=namedtuple("Point", "x y")(4, 5))
    data = buffer.sample(2).to_tensordict().exclude("ids", "weights").flatten_keys()
    expected = {"obs.pair.0": 1, "obs.pair.1": 2, "obs.7": 3, "point.x": 4, "point.y": 5}
    assert {key: value.tolist() for key, value in data.items()} == {key: [x, x] for key, x in expected.items()}


@pytest.mark.parametrize("output", ["torch", "numpy"])
def test_to_tensordict_of_windows_has_one_row_a_window(output):
    views = [jr.Sequence(2, edges="skip", first_only=["state"])]
    buffer = jr.ReplayBuffer(2, views=views, ends=jr.Ends(None, None), output=output)
    buffer.extend(x=[1, 2], state=[5, 6])
    batch = buffer.sample(3)
    data = batch.to_tensordict()
    assert (data.shape, data["x"].tolist(), data["state"].tolist()) == ((3,), [[1, 2]] * 3, [5] * 3)
    assert_same(batch[0].to_tensordict(), data[0])


def test_to_tensordict_refuses_keys_that_are_equal_as_strings():
    buffer = jr.ReplayBuffer(1)
    buffer.add(obs={1: 0, "1": 0})
    with pytest.raises(ValueError, match="can't tell"):
        buffer.sample(1).to_tensordict()
