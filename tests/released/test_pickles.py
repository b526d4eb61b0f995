"""What version 0.1.0 pickled still opens, holds what it held, and works. The fixtures' make.py says what went in."""

import json
import pickle
import pickletools
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch

import jitreplay as jr
from jitreplay.adapters import sb3, torchrl
from tests.released import uses
from tests.released.steps import digest
from tests.released.user_code import NotedBuffer, Pose, Recent, goal_reached, goal_reward

FOLDER = Path(__file__).parents[1] / "fixtures/format-1-pickles"
RECORDED = json.loads((FOLDER / "draws.json").read_text())


def unpickle(name):
    return pickle.loads((FOLDER / f"{name}.pickle").read_bytes())


def record(name, unpickled):
    """Version 0.1.0 overlooked a timeout where `done` wasn't set, so the recorded returns run on past those."""
    if name == "sb3-n-steps":
        add = unpickled.add

        def add_timeouts_only_if_done(obs, next_obs, action, reward, done, infos):
            add(obs, next_obs, action, reward, done, [info if ended else {} for info, ended in zip(infos, done)])

        unpickled.add = add_timeouts_only_if_done
    return uses.record(name, unpickled)


@pytest.mark.parametrize("name", uses.USES)
def test_it_draws_the_recorded_batches_and_takes_more_steps(name):
    assert record(name, unpickle(name)) == RECORDED[name]


@pytest.mark.parametrize("name", uses.USES)
def test_it_pickles_again(name):
    assert record(name, pickle.loads(pickle.dumps(unpickle(name)))) == RECORDED[name]


def test_options_equal_new_ones():
    expected = [
        jr.Field((2, 3), "int16"),
        jr.Frames(3, axis=-1, compress=True, shape=(4, 4, 3), dtype="uint8"),
        jr.Ends("done", None),
        jr.Uniform(replace=False),
        jr.Prioritized(0.5, 0.25, 0.125, 0.0625, "buffer", stratified=False),
        jr.Ranked(0.5, 0.25, 7),
        jr.Epochs(drop_last=True),
        Recent(2, 0.25),
        jr.NStep(3, 0.5),
        jr.Sequence(4, edges="pad", stride=2, burn_in=1, first_only=("action",)),
        jr.Hindsight(goal_reward, terminated_fn=goal_reached, strategy="final", ratio=0.5),
        jr.Heap(),
        jr.Mapped("/data/replay", mode="open"),
        jr.Shared("/data"),
        jr.RateLimit(2, 10, 50, timeout=5),
    ]
    options = unpickle("options")
    assert options == expected
    assert list(map(repr, options)) == list(map(repr, expected))


def test_a_buffer_keeps_its_arguments_and_steps():
    buffer = unpickle("buffer-prioritized")
    assert type(buffer) is jr.ReplayBuffer
    assert (len(buffer), buffer.capacity, buffer.num_envs, buffer.stats()["added"]) == (24, 24, 2, 30)
    assert (buffer.sampler, buffer.views) == (jr.Prioritized(), (jr.NStep(3, 0.5),))
    assert buffer.fields["obs"] == jr.Frames(3, compress=True, shape=(3, 8), dtype="uint8")
    assert buffer.get(buffer.ids(grid=True)).action.tolist() == [[10 * t, 10 * t + 1] for t in range(3, 15)]


def test_a_buffer_keeps_its_coverage():
    buffer = unpickle("buffer-ranked")
    assert buffer.stats()["sampled"] == 3
    assert buffer.sample_counts(buffer.ids()).sum() >= 3


def test_a_buffer_keeps_its_rate_limit():
    buffer = unpickle("buffer-uniform")
    buffer.sample(900)
    buffer.sample(900)
    with pytest.raises(jr.RateLimitError):
        buffer.sample(900)


def test_a_buffer_keeps_its_class_and_its_users_attributes():
    buffer = unpickle("buffer-subclass")
    assert (type(buffer), buffer.note(), buffer.history) == (NotedBuffer, "reach: 12 steps", [1, 2])
    assert unpickle("buffer-named-tuples").task == "push"


def test_a_buffer_keeps_its_named_tuples():
    assert type(unpickle("buffer-named-tuples").sample(1).nest["pose"]) is Pose
    pose = unpickle("buffer-loaded-named-tuples").sample(1).nest["pose"]
    assert (type(pose).__name__, pose._fields) == ("Pose", Pose._fields)


@pytest.mark.parametrize(
    ("name", "kind"),
    [("numpy", np.ndarray), ("torch", torch.Tensor), ("loaded-numpy", np.ndarray), ("loaded-torch", torch.Tensor)],
)
def test_a_batch_keeps_its_rows(name, kind):
    batch = unpickle(f"batch-{name}")
    pose = batch.nest["pose"]
    assert (type(batch), batch.batch_size, list(batch)) == (jr.Batch, 2, ["x", "nest"])
    assert {type(each) for each in (batch.ids, batch.weights, batch.x, *pose)} == {kind}
    assert (batch.ids.tolist(), batch.weights.tolist(), batch.x.tolist()) == ([5, 9], [1, 1], [5, 9])
    assert (type(pose).__name__, pose.place.tolist(), pose.angle.tolist()) == ("Pose", [[5, -5], [9, -9]], [1.25, 2.25])
    assert pickle.loads(pickle.dumps(batch[1:])).numpy().nest["pose"].angle.tolist() == [2.25]


def test_a_batch_keeps_its_weights():
    assert unpickle("batch-weighted").weights.tolist() == [1, 0.25]


def test_a_data_loaders_batch_keeps_its_rows():
    batch = unpickle("batch-data-loader")
    assert isinstance(batch, jr.Batch)
    assert batch.batch_size == 4
    assert batch.x.tolist() == batch.ids.tolist() == (4 * batch.nest["pose"].angle).tolist()


def test_a_dataset_keeps_its_count():
    dataset = unpickle("dataset")
    assert len(dataset) == 3
    assert [batch.batch_size for batch in dataset] == [4, 4, 4]


def test_the_smaller_classes_keep_their_values():
    tree, scenarios, mix = unpickle("sum-tree"), unpickle("scenarios"), unpickle("mix")
    assert (type(tree), tree[:].tolist(), tree.total) == (jr.SumTree, [1, 0, 2, 0.5, 0], 3.5)
    assert type(scenarios) is jr.Scenarios
    assert scenarios.state_dict() == {"count": 20, "shard": [1, 2], "seed": 1, "given": 3}
    assert (type(mix), dict(mix.shares)) == (jr.Mix, {"offline": 0.25, "online": 0.75})


def test_the_classic_classes_keep_their_steps():
    buffer, memory = unpickle("classic-dqn-buffer"), unpickle("classic-memory")
    assert (type(buffer), buffer.maxlen) == (jr.classic.DQNBuffer, 12)
    assert (type(memory), memory.capacity) == (jr.classic.ReplayMemory, 12)
    for each in (buffer, memory):
        assert sorted(each.sample(12)[0][:, 0].tolist()) == list(range(3, 15))


def test_an_audit_keeps_its_findings():
    audit = unpickle("audit")
    (fault,) = audit.faults
    assert (type(audit), audit.steps, audit.skipped, audit.ok) == (jr.Audit, 3, 0, False)
    assert (type(fault), fault.kind, fault.field, fault.count, fault.ids) == (jr.Finding, "nan", "reward", 1, (1,))
    assert fault.message in repr(audit)


def test_errors_keep_their_classes_and_details():
    errors = unpickle("errors")
    checkpoint, limit, worker = errors["checkpoint"], errors["rate limit"], errors["worker"]
    assert (type(checkpoint), str(checkpoint)) == (jr.CheckpointError, "damaged")
    assert (type(limit), str(limit), limit.peer_gone) == (jr.RateLimitError, "held back", True)
    assert (type(worker), str(worker), worker.worker) == (jr.WorkerError, "died", 3)
    with pytest.raises(MemoryError) as too_large:
        jr.ReplayBuffer(2**30, {"x": jr.Field(2**20)})
    with pytest.raises(IndexError) as slot:
        jr.SumTree(5).update(5, 1)
    assert (type(errors["too large"]), str(errors["too large"])) == (too_large.type, "too large")
    assert (type(errors["slot"]), str(errors["slot"])) == (slot.type, "slot 5 is out of range: the slots are 0 to 4")


class NameCollector(pickle.Unpickler):
    def __init__(self, file):
        super().__init__(file)
        self.names = []

    def find_class(self, module, name):
        found = super().find_class(module, name)
        self.names.append((module, name))
        return found


@pytest.mark.parametrize("name", ["handle-writer", "handle-reader"])
def test_a_handle_finds_all_that_it_names_and_says_that_its_buffer_is_gone(name):
    with open(FOLDER / f"{name}.pickle", "rb") as file:
        unpickler = NameCollector(file)
        with pytest.raises(ValueError, match="the buffer behind this handle is closed"):
            unpickler.load()
        file.seek(0)
        assert len(unpickler.names) == sum(code.name == "STACK_GLOBAL" for code, *_ in pickletools.genops(file))


def test_the_adapters_keep_their_arguments():
    adapter = unpickle("sb3-n-steps")
    assert (type(adapter), adapter.n_steps, adapter.gamma, adapter.n_envs) == (sb3.ReplayBuffer, 3, 0.5, 2)
    assert (adapter.size(), adapter.full, adapter.pos) == (12, True, 3)
    adapter = unpickle("torchrl-prioritized")
    assert (type(adapter), len(adapter), adapter.write_count, adapter.batch_size) == (torchrl.ReplayBuffer, 12, 15, 4)


def test_a_saved_dqn_goes_on_learning_from_its_saved_buffer():
    model = sb3.PrioritizedDQN.load(FOLDER / "sb3-dqn.zip", gym.make("CartPole-v1"), device="cpu")
    model.load_replay_buffer(FOLDER / "sb3-dqn-buffer.pickle")
    buffer = model.replay_buffer.buffer

    def weights():
        return digest(torch.nn.utils.parameters_to_vector(model.policy.parameters()).detach())

    assert (model.alpha, model.final_beta, model.n_steps, model.num_timesteps) == (0.5, 0.75, 2, 40)
    assert (len(buffer), buffer.sampler) == (32, jr.Prioritized(alpha=0.5, beta=0.25))
    assert weights() == RECORDED["sb3-dqn"]["digest"]
    model.learn(8, reset_num_timesteps=False)
    assert buffer.stats()["added"] == 48
    assert weights() != RECORDED["sb3-dqn"]["digest"]
