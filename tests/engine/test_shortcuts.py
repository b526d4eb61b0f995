"""Each hot call is one Python function around one kernel, however it is called."""

import collections
import pickle

import numpy as np
import pytest
import torch

import jitreplay as jr
from jitreplay.kernels.compiler.decorators import IS_CHECKED, IS_COMPILED
from jitreplay.table.plan import Block
from tests.costs import needs_tensors_in_kernels, python_functions

pytestmark = pytest.mark.skipif(IS_CHECKED or not IS_COMPILED, reason="Python stands around each kernel, or is it")

Pair = collections.namedtuple("Pair", "left right")

FILM = np.random.default_rng(0).integers(256, size=(1000, 6, 6), dtype="u1")
OPTIONS = {
    "plain": {},
    "numpy": {"output": "numpy"},
    "n-step": {"views": [jr.NStep(3, 0.9)]},
    "windows": {"views": [jr.Sequence(4, edges="pad")]},
    "windows of returns": {"views": [jr.Sequence(4, edges="pad"), jr.NStep(2, 0.9)], "num_envs": 3},
    "envs": {"num_envs": 3},
    "frames": {"fields": {"obs": jr.Frames()}},
    "compressed frames": {"fields": {"obs": jr.Frames(compress=True)}, "views": [jr.NStep(3, 0.9)], "num_envs": 2},
    "coverage": {"track_coverage": True},
    "shared": {"storage": jr.Shared()},
}


def step_at(t, envs=None):
    step = {"obs": FILM[t : t + 4], "next_obs": FILM[t + 1 : t + 5], "reward": 0.5, "terminated": t % 10 == 9}
    step["truncated"] = False
    return step if envs is None else {name: np.stack([value] * envs) for name, value in step.items()}


def filled(**options):
    buffer = jr.ReplayBuffer(96, **{"sampler": jr.Prioritized(), "seed": 0} | options)
    for t in range(40):
        buffer.add(**step_at(t, buffer.num_envs))
    return buffer


def entered_once_warm(call):
    for _ in range(3):
        call()
    return python_functions(call)


@pytest.mark.parametrize("sampler", [jr.Uniform(), jr.Prioritized()], ids=str)
@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
@needs_tensors_in_kernels
def test_a_plain_script_enters_one_function_a_call(sampler, options):
    buffer = jr.ReplayBuffer(48, sampler=sampler, seed=0, **options)
    steps, errors = [step_at(t, buffer.num_envs) for t in range(400)], torch.rand(8)

    def train(steps):
        for step in steps:
            buffer.add(**step)
            batch = buffer.sample(8)
            _ = batch.obs, batch.reward, batch.weights
            buffer.update_priorities(batch.ids, errors)

    for step in steps[:10]:
        buffer.add(**step)
    train(steps[10:300])
    assert python_functions(lambda: train(steps[300:])) == ["train", *["add", "sample", "update_priorities"] * 100]


@pytest.mark.parametrize(
    "change",
    [
        lambda buffer, folder: setattr(buffer, "views", [jr.Sequence(3, edges="pad")]) or buffer,
        lambda buffer, folder: buffer.load_state_dict(buffer.state_dict()) or buffer,
        lambda buffer, folder: buffer.end_episode() or buffer,
        lambda buffer, folder: pickle.loads(pickle.dumps(buffer)),
        lambda buffer, folder: (buffer.save(folder), buffer)[1],
        lambda buffer, folder: (buffer.save(folder), jr.load(folder))[1],
    ],
)
@needs_tensors_in_kernels
def test_the_shortcuts_come_back_after_any_change(change, tmp_path):
    buffer, step, errors = filled(), step_at(0), np.ones(4)

    def train():
        buffer.add(**step)
        buffer.update_priorities(buffer.sample(4).ids, errors)

    train()
    buffer = change(buffer, tmp_path / "saved")
    assert entered_once_warm(train) == ["add", "sample", "update_priorities"]


@pytest.mark.parametrize(
    "convert",
    [
        torch.tensor,
        lambda value: torch.tensor(value, requires_grad=True),
        lambda value: torch.tensor(value, dtype=torch.bfloat16),
        lambda value: value.tolist(),
        lambda value: value.astype("f8"),
        lambda value: np.asfortranarray(value),
    ],
)
@needs_tensors_in_kernels
def test_an_add_takes_tensors_and_lists_in_its_kernel(convert):
    buffer, value = jr.ReplayBuffer(8, output="numpy"), np.arange(6, dtype="f4").reshape(2, 3)
    buffer.add(x={"a": value, "b": Pair(value[0], 1.5)})
    step = {"a": convert(value), "b": Pair(convert(value[0]), np.float32(1.5))}
    assert entered_once_warm(lambda: buffer.add(x=step)) == ["add"]
    last = buffer.get(buffer.ids()[-1]).x
    assert (last["a"].tolist(), last["b"].left.tolist(), last["b"].right) == (value.tolist(), [0, 1, 2], 1.5)


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        (3, {"where": np.array([True, False, True])}),
        (3, {"where": [True, False, True]}),
        (3, {"where": torch.tensor([True, False, True])}),
        (2, {"envs": [2, 0]}),
        (2, {"envs": torch.tensor([2, 0]), "priority": torch.ones(2)}),
        (3, {"priority": 2}),
    ],
)
@needs_tensors_in_kernels
def test_an_add_chooses_its_envs_in_its_kernel(rows, options):
    buffer, step = filled(num_envs=3), step_at(0, rows)
    assert entered_once_warm(lambda: buffer.add(**step, **options)) == ["add"]


@needs_tensors_in_kernels
def test_extend_get_assign_and_len_enter_one_function():
    buffer, steps, rewards = filled(), step_at(0, 8), torch.ones(8)
    ids = buffer.ids()[-8:]
    assert entered_once_warm(lambda: buffer.get(ids)) == ["get"]
    assert entered_once_warm(lambda: buffer.assign(ids, reward=rewards)) == ["assign"]
    assert entered_once_warm(lambda: buffer.extend(**steps)) == ["extend"]
    assert entered_once_warm(lambda: len(buffer)) == ["__len__"]


@pytest.mark.parametrize(
    "errors",
    [
        np.full(4, 2, "f4"),
        np.full(4, -2.0),
        np.full(8, 2.0)[::2],
        torch.full((4, 1), 2.0, requires_grad=True),
        torch.full((4,), 2, dtype=torch.bfloat16),
        torch.full((4, 3), 2.0)[:, 1],
        [2, 2.0, -2, 2],
    ],
)
@needs_tensors_in_kernels
def test_an_update_takes_errors_of_any_form_in_its_kernel(errors):
    buffer = filled(sampler=jr.Prioritized(alpha=1, eps=0))
    ids = buffer.ids()[:4]
    assert entered_once_warm(lambda: buffer.update_priorities(ids, errors)) == ["update_priorities"]
    assert buffer.masses(ids) == pytest.approx([2] * 4)


@pytest.mark.parametrize(
    ("n", "beta"), [(8, 0.5), (np.int64(8), np.float64(0.5)), (8, np.float32(0.5)), ((2, 8), 1), (8, torch.tensor(0.5))]
)
@needs_tensors_in_kernels
def test_a_sample_takes_its_arguments_in_its_kernel(n, beta):
    buffer = filled()
    assert entered_once_warm(lambda: buffer.sample(n, beta)) == ["sample"]


def test_batch_sizes_that_vary_need_no_new_plans():
    buffer, sizes = filled(), np.random.default_rng(0).integers(200, 312, 300).tolist()

    def draw(sizes):
        for size in sizes:
            assert buffer.sample(size).reward.shape == (size,)

    draw([200, 311, 230])
    assert python_functions(lambda: draw(sizes)) == ["draw", *["sample"] * 300]


@pytest.mark.parametrize("sampler", [jr.Uniform(), jr.Prioritized(), jr.Ranked()], ids=str)
def test_annealed_returns_draw_as_if_never_changed_and_need_no_new_plans(sampler):
    buffer, twin = (filled(sampler=sampler, views=[jr.NStep(5, 0.5)]) for _ in range(2))
    for n, gamma in [(5, 0.6), (4, 0.7), (2, 1.0), (7, 0.25)]:
        assert buffer.sample(8).ids.tolist() == twin.sample(8).ids.tolist()
        buffer.views = [jr.NStep(n, gamma)]
        batches = []
        assert "edit" not in python_functions(lambda: batches.append(buffer.sample(8)))  # noqa: B023
        (batch,), ids = batches, twin.sample(8).ids
        steps = np.minimum(n, 10 - ids.numpy() % 10)
        assert batch.ids.tolist() == ids.tolist()
        assert batch.reward.tolist() == pytest.approx([0.5 * sum(gamma**i for i in range(k)) for k in steps])


@pytest.mark.parametrize("prefetch", [1, 3, 8])
def test_batches_that_are_drawn_ahead_reuse_their_blocks(prefetch, monkeypatch):
    made = count_blocks(monkeypatch)
    with filled().batches(16, prefetch=prefetch) as batches:
        for _ in range(100):
            batch = next(batches)
    assert batch.batch_size == 16
    assert len(made) <= prefetch + 4


def test_two_large_batch_sizes_in_turn_reuse_their_blocks(monkeypatch):
    buffer, made = jr.ReplayBuffer(4), count_blocks(monkeypatch)
    buffer.add(x=np.zeros(56_448, "u1"))
    for _ in range(5):
        assert buffer.sample(512).batch_size + buffer.sample(1024).batch_size == 1536
    assert len(made) == 2


def count_blocks(monkeypatch):
    made, make = [], Block.__init__
    monkeypatch.setattr(Block, "__init__", lambda *args: made.append(make(*args)))
    return made
