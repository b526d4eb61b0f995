"""An assignment takes effect, or says that it doesn't."""

import copy
import json
import pickle
import warnings
from dataclasses import dataclass

import gymnasium as gym
import numpy as np
import pytest
import torch

import jitreplay as jr
from jitreplay.adapters import sb3, torchrl
from jitreplay.kernels.compiler.decorators import IS_CHECKED, IS_COMPILED
from tests.costs import python_functions
from tests.helpers import counting, plain

pytestmark = pytest.mark.filterwarnings("error:assigning")


@dataclass
class ByPriority(jr.CustomSampler):
    beta: float = 0.5
    prioritized = True

    def masses(self, steps, ids):
        return steps.priorities(ids)


def weighted(sampler=None, **options):
    """Two steps, of which one has four times the other's mass. So its weight is 4 ** -beta."""
    return counting(2, priority=[1, 4], sampler=sampler or plain(beta=0.5), **options)


def beta_used(source, *given):
    return pytest.approx(-np.log(float(source.sample(200, *given).weights.min())) / np.log(4), abs=1e-5)


@pytest.mark.parametrize(
    ("sampler", "options"),
    [
        (plain(beta=0.5), {}),
        (plain(beta=0.5), {"output": "torch", "transfer": "copy"}),
        (plain(beta=0.5), {"rate_limit": jr.RateLimit(1, 1, 1e6)}),
        (jr.Ranked(alpha=2), {}),
        (ByPriority(), {}),
    ],
    ids=str,
)
def test_an_assigned_beta_takes_effect(sampler, options):
    buffer = weighted(sampler, **options)
    assert buffer.beta == beta_used(buffer) == 0.5
    for beta in (1, 0.0, np.float32(0.25), torch.tensor(0.75), 2):
        buffer.beta = beta
        assert buffer.beta == float(beta) == beta_used(buffer)
        assert beta_used(buffer, 0.125) == 0.125
    assert buffer.sampler.beta == 0.5
    del buffer.beta
    assert buffer.beta == beta_used(buffer) == 0.5


def test_an_assigned_beta_outlasts_a_clear_and_new_views():
    buffer = weighted(ends=jr.Ends(None, None))
    buffer.beta = 1
    buffer.clear()
    buffer.extend(x=[0, 1], priority=[1, 4])
    buffer.views = [jr.Sequence(1, edges="cross")]
    assert beta_used(buffer) == 1


def test_beta_assigned_to_a_sampler_that_is_not_frozen_takes_effect():
    buffer = weighted(ByPriority())
    buffer.sampler.beta = 1
    assert buffer.beta == beta_used(buffer) == 1


def test_without_priorities_beta_is_taken_and_the_weights_are_one():
    buffer = counting(2)
    assert buffer.beta == 0
    buffer.beta = 1
    assert (buffer.beta, buffer.sample(3).weights.tolist()) == (1, [1, 1, 1])


@pytest.mark.parametrize("value", [None, "linear", -1, float("nan"), float("inf"), True, [0.5], np.ones(2), abs])
def test_any_other_beta_warns_and_reads_back(value):
    buffer = weighted()
    buffer.beta = 1
    with pytest.warns(UserWarning, match="`beta` has no effect unless") as caught:
        buffer.beta = value
    assert [each.filename for each in caught] == [__file__]
    assert buffer.beta is value
    assert beta_used(buffer) == 1 == beta_used(copy.deepcopy(buffer))


def test_beta_can_be_assigned_before_the_buffer_is_built_and_after_it_is_closed():
    class Annealed(jr.ReplayBuffer):
        def __init__(self):
            self.alpha, self.beta = 1, 0.25
            super().__init__(2, sampler=plain(), output="numpy")

    buffer = Annealed()
    buffer.extend(x=[0, 1], priority=[1, 4])
    assert buffer.beta == beta_used(buffer) == 0.25
    buffer.close()
    assert buffer.beta == 0.25
    buffer.beta, buffer.alpha = 1, 2
    assert (buffer.beta, buffer.alpha) == (1, 2)


@pytest.mark.parametrize("sampler", [plain(beta=0.5), jr.Ranked(alpha=2), ByPriority()], ids=repr)
def test_beta_is_saved(sampler, tmp_path):
    buffer, other = weighted(sampler), weighted(sampler)
    buffer.save(tmp_path)
    buffer.beta, other.beta = 0.75, 0.125
    buffer.save(tmp_path)
    other.load_state_dict(buffer.state_dict())
    loads = [jr.load(tmp_path, sampler=sampler, **options) for options in ({}, {"capacity": 9}, {"mmap": True})]
    for restored in (other, pickle.loads(pickle.dumps(buffer)), *loads):
        assert restored.beta == beta_used(restored) == 0.75


def test_a_load_with_another_samplers_beta_takes_that(tmp_path):
    buffer = weighted()
    buffer.beta = 0.75
    buffer.save(tmp_path)
    loaded = jr.load(tmp_path, sampler=plain(beta=0.25))
    assert loaded.beta == beta_used(loaded) == 0.25


def test_a_state_with_no_assigned_beta_leaves_the_buffers():
    buffer, state = weighted(), weighted().state_dict()
    assert "beta" not in json.loads(state["manifest"])["buffer"]
    buffer.beta = 1
    buffer.load_state_dict(state)
    assert buffer.beta == beta_used(buffer) == 1


def test_a_beta_that_an_old_pickle_holds_as_an_attribute_takes_effect():
    buffer = jr.ReplayBuffer.__new__(jr.ReplayBuffer)
    buffer.__setstate__(weighted().__getstate__() | {"attributes": {"beta": 1.0}})
    assert buffer.beta == beta_used(buffer) == 1


def test_a_reader_starts_from_the_buffers_beta_and_then_has_its_own():
    with weighted(storage=jr.Shared()) as buffer:
        buffer.beta = 1
        reader, other = buffer.reader(), buffer.reader(sampler=plain(beta=0.25))
        assert (reader.beta, other.beta) == (beta_used(reader), beta_used(other)) == (1, 0.25)
        reader.beta = 0.75
        assert beta_used(reader) == 0.75 == beta_used(pickle.loads(pickle.dumps(reader)))
        assert beta_used(buffer) == 1


def test_batches_that_are_drawn_ahead_keep_the_old_beta():
    buffer = weighted()
    with buffer.batches(200, prefetch=2) as batches:
        next(batches)
        buffer.beta = 1
        assert [next(batches).weights.min() for _ in range(3)] == pytest.approx([0.5, 0.5, 0.25])


@pytest.mark.skipif(IS_CHECKED or not IS_COMPILED, reason="Python stands around each kernel, or is it")
def test_annealing_beta_leaves_a_sample_one_function():
    buffer = weighted()
    buffer.sample(8)
    for beta in (0.5, 0.6):
        buffer.beta = beta
        assert python_functions(lambda: buffer.sample(8)) == ["sample"]


def cartpole():
    return gym.make("CartPole-v1")


def sb3_adapter():
    env = cartpole()
    return sb3.ReplayBuffer(8, env.observation_space, env.action_space, "cpu", n_steps=3, gamma=0.9)


def returns():
    options = {"views": [jr.NStep(3, 0.9)], "rate_limit": jr.RateLimit(2, 1, 100), "seed": 1}
    return jr.ReplayBuffer(8, num_envs=2, sampler=jr.Prioritized(alpha=0.5), **options)


# What makes an object, and the names that can't take effect on it, each with the value that is in force or with None.
IGNORED = {
    "buffer": (
        returns,
        {"alpha": 0.5, "eps": 1e-6, "normalize": "batch", "gamma": 0.9, "n": 3, "n_step": 3, "n_steps": 3, "n_envs": 2}
        | {"device": torch.device("cpu"), "transfer": "auto", "output": "torch", "seed": 1, "storage": jr.Heap()}
        | {"track_coverage": False, "samples_per_insert": 2, "rate_limit": jr.RateLimit(2, 1, 100)}
        | {"view": jr.NStep(3, 0.9), "veiws": [jr.NStep(3, 0.9)], "Beta": 0.4, "betas": 0.4, "betta": 0.4, "alhpa": 0.5}
        | {"capcity": 8, "capasity": 8, "num_env": 2, "samplers": None, "ratelimit": None},
    ),
    "uniform buffer": (lambda: counting(2), {"alpha": None, "gamma": None, "replace": True}),
    "reader": (lambda: returns().reader(sampler=jr.Ranked()), {"alpha": 0.7, "view": None, "device": "cpu"}),
    "writer": (lambda: returns().writer(0), {"beta": 0.4, "views": None, "capacty": 8}),
    "batches": (lambda: counting(2).batches(4, count=9), {"size": 4, "count": 9, "prefetch": 0, "betas": None}),
    "dataset": (lambda: counting(2).dataset(4, beta=0.5), {"batch_size": 4, "beta": 0.5, "count": None}),
    "mix": (lambda: jr.mix({"a": (counting(2), 1)}), {"beta": None, "share": {"a": 1}, "seed": None}),
    "rollout": (lambda: jr.RolloutBuffer(4, 2), {"gamma": None, "lam": None, "device": "cpu", "steps": 3}),
    "tree": (lambda: jr.SumTree(4), {"seed": None, "stratified": None}),
    "scenarios": (lambda: jr.Scenarios(4, seed=2), {"seed": 2, "shards": (0, 1)}),
    "collector": (
        lambda: jr.Collector(cartpole, abs, None, num_workers=0, steps=5),
        {"policy": abs, "steps": 5, "num_workers": 0, "log_every": 10},
    ),
    "recorder": (lambda: jr.record(cartpole(), jr.ReplayBuffer(4)), {"buffer": None, "transform": None}),
    "DQNBuffer": (lambda: jr.classic.DQNBuffer(4), {"device": "cpu", "max_len": 4}),
    "ReplayMemory": (lambda: jr.classic.ReplayMemory(4, seed=1), {"seed": 1, "device": "cpu"}),
    "TransitionMemory": (lambda: jr.classic.TransitionMemory(4, seed=1), {"seed": 1, "capacty": 4}),
    "classic tree": (lambda: jr.classic.SumTree(4), {"seed": None}),
    "Rainbow's": (
        lambda: jr.classic.PrioritizedReplayBuffer(4, (2,), "cpu", 3, 0.9),
        {"alpha": 0.6, "n_step": 3, "gamma": 0.9, "Beta": 0.4},
    ),
    "SB3's buffer": (sb3_adapter, {"n_steps": 3, "gamma": 0.9, "beta": 0, "buffer_size": 8, "pos": 0, "full": False}),
    "SB3's model": (lambda: sb3.PrioritizedDQN("MlpPolicy", cartpole(), buffer_size=8), {"alpha": 0.6}),
    "TorchRL's": (
        lambda: torchrl.ReplayBuffer(8, batch_size=2),
        {"sampler": jr.Uniform(), "transform": None, "views": [], "batchsize": 2, "alpha": None},
    ),
}


@pytest.mark.parametrize("kind", IGNORED)
def test_an_option_warns_unless_its_value_is_in_force(kind):
    make, names = IGNORED[kind]
    target = make()
    for name, in_force in names.items():
        if in_force is not None:
            setattr(target, name, in_force)
        with pytest.warns(UserWarning, match=f"assigning `{name}` has no effect") as caught:
            setattr(target, name, 77)
        assert [each.filename for each in caught] == [__file__]
        assert getattr(target, name) == 77


@pytest.mark.parametrize("kind", IGNORED)
def test_other_names_are_the_users_own(kind):
    target = IGNORED[kind][0]()
    for name in "meta eta theta speed samples sampled epsilon ep task history length info name _alpha obs_mean".split():
        setattr(target, name, value := np.ones(3))
        assert getattr(target, name) is value


def test_the_warning_says_what_to_do():
    buffer = returns()
    for name, advice in [("view", "Did you mean `views`"), ("gamma", "NStep"), ("alpha", "of the sampler")]:
        with pytest.warns(UserWarning, match=advice):
            setattr(buffer, name, 0.1)


def test_a_loop_warns_once():
    buffer = returns()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        for buffer.alpha in (0.1, 0.2, 0.3):
            pass
    assert len(caught) == 1


def test_a_name_that_a_subclass_defines_is_its_own():
    class Discounted(jr.ReplayBuffer):
        gamma = 0.99

    buffer = Discounted(2)
    buffer.gamma = 0.5
    assert buffer.gamma == 0.5


def test_a_rollout_whose_steps_were_raised_loses_none():
    rollout = jr.RolloutBuffer(1, None, ends=jr.Ends(None, None))
    with pytest.warns(UserWarning, match="`steps` is fixed"):
        rollout.steps = 2
    rollout.add(reward=0.0, value=0.0)
    assert rollout.full
    with pytest.raises(ValueError, match="already holds the rollout's 1 steps"):
        rollout.add(reward=0.0, value=0.0)
