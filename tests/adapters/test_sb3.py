import copy
import pickle
import runpy
import sys

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from matplotlib.figure import Figure
from stable_baselines3 import DQN, SAC, TD3, HerReplayBuffer
from stable_baselines3.common import buffers
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

import jitreplay as jr
from jitreplay.adapters.sb3 import PrioritizedDQN, PrioritizedSAC, PrioritizedTD3, ReplayBuffer
from jitreplay.utils.nests import leaves
from tests.helpers import ROOT, refused, run_python

VECTOR, TORQUE, IMAGE = Box(-1, 1, (3,)), Box(-1, 1, (2,)), Box(0, 255, (36, 36, 1), np.uint8)
MIXED = Dict(image=Box(0, 99, (2, 4, 4), np.uint8), state=VECTOR, room=Discrete(50))
PARENTS = {PrioritizedDQN: DQN, PrioritizedSAC: SAC, PrioritizedTD3: TD3}
THREE_STEPS = {"n_steps": 3, "gamma": 0.5}


class Noise(gym.Env):
    """Random observations and rewards. Episodes terminate at random, and time out at their sixth step."""

    def __init__(self, observation_space=VECTOR, action_space=TORQUE, endless=False):
        self.observation_space, self.action_space = copy.deepcopy(observation_space), copy.deepcopy(action_space)
        self.endless = endless

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(seed)
        self.steps = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        self.steps += 1
        ends = (False, False) if self.endless else (self.np_random.random() < 0.15, self.steps == 6)
        return self.observation_space.sample(), self.np_random.normal(0, 3), *ends, {}


def make(algorithm, env=None, envs=1, space=VECTOR, endless=False, **options):
    actions = Discrete(3) if issubclass(algorithm, DQN) else TORQUE
    env = env or make_vec_env(lambda: Noise(space, actions, endless), envs)
    defaults = {"buffer_size": 60, "learning_starts": 8, "batch_size": 8, "train_freq": 1, "seed": 0, "device": "cpu"}
    policy = "MultiInputPolicy" if isinstance(env.observation_space, Dict) else "MlpPolicy"
    return algorithm(policy, env, **defaults | {"policy_kwargs": {"net_arch": [8]}} | options)


def steps_of(env, count):
    """The arguments of each `add`, as the library's own collection makes them."""
    steps = []

    class Recorder(buffers.BaseBuffer):
        _get_samples = None

        def __init__(self, *args, **kwargs):
            pass

        def add(self, *step):
            steps.append(copy.deepcopy(step))

    algorithm = DQN if isinstance(env.action_space, Discrete) else TD3
    make(algorithm, env, replay_buffer_class=Recorder, learning_starts=10**6).learn(count * env.num_envs)
    return steps


def filled(kind, env, steps, size=60, **options):
    buffer = kind(size, env.observation_space, env.action_space, "cpu", env.num_envs, **options)
    for step in copy.deepcopy(steps):
        buffer.add(*step)
    return buffer


def assert_same_samples(ours, theirs, env=None):
    """Each of our rows equals the library's row for that step, and every held step is among them."""
    assert (ours.size(), ours.pos, ours.full) == (theirs.size(), theirs.pos, theirs.full)
    assert (ours.buffer_size, ours.obs_shape, ours.action_dim) == (
        theirs.buffer_size,
        theirs.obs_shape,
        theirs.action_dim,
    )
    got, _, ids = ours.sample_weighted(700, env)
    assert set(ids.tolist()) == set(ours.buffer.ids().tolist())
    rows, envs = np.divmod(ids.numpy(), ours.n_envs)
    with pytest.MonkeyPatch.context() as patch:  # the library takes the rows, but draws the envs itself
        patch.setattr(np.random, "randint", lambda *args, **kwargs: envs)
        wanted = theirs._get_samples(rows % ours.buffer_size, env)
    assert type(got) is type(wanted) is type(ours.sample(4, env))
    got, wanted = (dict(leaves(each._asdict())) for each in (got, wanted))
    assert got.keys() == wanted.keys()
    for path, value in got.items():
        rounded = ours.gamma is not None and path in (("rewards",), ("discounts",))
        torch.testing.assert_close(value, wanted[path], **{} if rounded else {"rtol": 0, "atol": 0})
        assert value is None or value.is_contiguous()


def compare(env, peer, size=60, count=45, fields=None, **options):
    steps = steps_of(env, count)
    ours = filled(ReplayBuffer, env, steps, size, fields=fields, seed=0, **options)
    theirs = filled(peer, env, steps, size, **options)
    assert_same_samples(ours, theirs, env if isinstance(env, VecNormalize) else None)
    return ours


def chain(count, start=0, **options):
    """One env's steps start → start + 1 → ..., with a reward of 1 each."""
    buffer = ReplayBuffer(20, Box(0, 99, (1,)), Discrete(2), "cpu", seed=0, **options)
    walk(buffer, count, start)
    return buffer


def walk(buffer, count, start):
    for x in range(start, start + count):
        obs = np.full((1, 1), x, np.float32)
        buffer.add(obs, obs + 1, np.array([0]), np.ones(1, np.float32), np.array([False]), [{}])


def destinations(buffer):
    samples = buffer.sample(500)
    return dict(zip(samples.observations[:, 0].tolist(), samples.next_observations[:, 0].tolist()))


def lengths(model):
    return model.replay_buffer.buffer.episodes()["length"].tolist()


def weights_of(model):
    return model.policy.state_dict() | {"temperature": getattr(model, "log_ent_coef", None)}


@pytest.mark.parametrize("envs", [1, 3])
@pytest.mark.parametrize(
    ("space", "actions"),
    [
        (VECTOR, TORQUE),
        (Box(-1, 1, (2, 3), np.float64), Box(-1, 1, (2, 2), np.float64)),
        (Discrete(50), Discrete(3)),
        (MultiDiscrete([4, 5]), Discrete(3)),
        (MultiBinary(5), TORQUE),
        (MIXED, Discrete(3)),
    ],
    ids=["vector", "float64", "discrete", "multi-discrete", "binary", "dict"],
)
def test_samples_equal_the_librarys(space, actions, envs):
    env = make_vec_env(lambda: Noise(space, actions), envs)
    ours = compare(env, buffers.DictReplayBuffer if space is MIXED else buffers.ReplayBuffer, size=61)
    assert {"terminated", "truncated"} <= set(ours.buffer.episodes()["end"])


@pytest.mark.parametrize("timeouts", [True, False])
@pytest.mark.parametrize("normalized", [False, True])
@pytest.mark.parametrize("n", [None, 1, 2, 5])
def test_returns_time_limits_and_normalization_equal_the_librarys(n, normalized, timeouts):
    env = make_vec_env(Noise, 3)
    env = VecNormalize(env, clip_obs=1, clip_reward=0.5) if normalized else env
    peer, options = (
        (buffers.ReplayBuffer, {}) if n in (None, 1) else (buffers.NStepReplayBuffer, {"n_steps": n, "gamma": 0.9})
    )
    compare(env, peer, handle_timeout_termination=timeouts, **options)


@pytest.mark.filterwarnings("ignore:the frames of")
def test_a_dict_is_normalized_only_at_the_chosen_keys():
    env = VecNormalize(make_vec_env(lambda: Noise(MIXED), 2), norm_obs_keys=["state"])
    compare(env, buffers.DictReplayBuffer, fields={"obs": {"image": jr.Frames(2)}}, count=20)


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize(("peer", "options"), [(buffers.ReplayBuffer, {}), (buffers.NStepReplayBuffer, THREE_STEPS)])
def test_frames_of_the_librarys_stacks_are_kept_once_and_equal_its_own(peer, options, compress):
    env = DQN._wrap_env(VecFrameStack(make_vec_env(lambda: Noise(IMAGE, Discrete(3)), 2), 4))
    assert env.observation_space.shape == (4, 36, 36)
    ours = compare(env, peer, fields={"obs": jr.Frames(4, compress=compress)}, **options)
    assert ours.buffer.nbytes < 60 * 4 * 36 * 36


def test_a_transposed_image_is_read_again_after_it_was_changed_in_place():
    buffer = ReplayBuffer(9, Dict(image=Box(0, 9, (2, 1, 2), np.uint8)), Discrete(2), "cpu")
    memory = np.array([[[[0, 1], [2, 3]]]], np.uint8)
    for _ in range(2):
        obs = {"image": memory.transpose(0, 3, 1, 2)}
        buffer.add(obs, obs, [0], [0], [False], [{}])
        memory += 4
    assert buffer.buffer.get(buffer.buffer.ids()).obs["image"].ravel().tolist() == [0, 2, 1, 3, 4, 6, 5, 7]


def test_returns_work_with_dict_observations_which_the_library_refuses():
    buffer = ReplayBuffer(9, Dict(x=Discrete(9)), Discrete(2), "cpu", seed=0, **THREE_STEPS)
    for x, reward in enumerate([1, 10, 100, 1000]):
        buffer.add({"x": [x]}, {"x": [x + 1]}, [0], [reward], [x == 2], [{}])
    got = buffer.sample(100)
    columns = got.observations["x"], got.next_observations["x"], got.rewards, got.dones, got.discounts
    assert torch.cat(columns, 1).unique(dim=0).tolist() == [
        [0, 3, 31, 1, 0.125],
        [1, 3, 60, 1, 0.25],
        [2, 3, 100, 1, 0.5],
        [3, 4, 1000, 0, 0.5],
    ]


def test_the_audit_finds_no_fault_in_the_fields_that_returns_add():
    report = str(jr.audit(make(PrioritizedDQN, envs=2, n_steps=3, learning_starts=99).learn(50).replay_buffer.buffer))
    assert "50 steps" in report
    assert "FAULT" not in report


def test_a_return_stops_at_a_reset_that_set_no_flag():
    buffer = chain(2, **THREE_STEPS)
    walk(buffer, 2, start=50)
    assert destinations(buffer) == {0: 2, 1: 2, 50: 52, 51: 52}


def test_only_the_env_that_was_reset_is_cut():
    buffer = ReplayBuffer(20, Dict(a=Discrete(99), b=Discrete(99)), Discrete(2), "cpu", 2, **THREE_STEPS)
    for before, after in (([0, 10], [1, 11]), ([1, 50], [2, 51])):
        obs, next_obs = ({"a": np.zeros(2, int), "b": np.array(b)} for b in (before, after))
        buffer.add(obs, next_obs, np.zeros(2, int), np.ones(2), np.zeros(2, bool), [{}, {}])
    assert buffer.buffer.episodes()[["env", "length"]].tolist() == [(0, 2), (1, 1), (1, 1)]


@pytest.mark.parametrize("reset", [lambda buffer: pickle.loads(pickle.dumps(buffer)), ReplayBuffer.end_episode])
def test_a_load_or_a_call_stops_returns_even_where_the_observation_repeats(reset):
    buffer = chain(2, **THREE_STEPS)
    buffer = reset(buffer) or buffer
    walk(buffer, 2, start=2)
    assert destinations(buffer) == {0: 2, 1: 2, 2: 4, 3: 4}


@pytest.mark.parametrize(
    ("algorithm", "space", "options"),
    [
        (DQN, VECTOR, {"replay_buffer_class": ReplayBuffer, "replay_buffer_kwargs": THREE_STEPS}),
        (PrioritizedDQN, Discrete(1), {"n_steps": 3}),
    ],
)
def test_a_second_learn_starts_an_episode_only_if_it_resets_the_envs(algorithm, space, options):
    model = make(algorithm, space=space, endless=True, **options)
    assert lengths(model.learn(4).learn(3, reset_num_timesteps=False).learn(5)) == [7, 5]


def test_asking_for_returns_is_never_ignored_in_silence():
    with pytest.warns(UserWarning, match="n_steps=3.* is ignored"):
        assert make(DQN, replay_buffer_class=ReplayBuffer, n_steps=3).replay_buffer.buffer.views == ()
    with pytest.raises(ValueError, match="needs the model's gamma"):
        make(DQN, replay_buffer_class=ReplayBuffer, replay_buffer_kwargs={"n_steps": 3})


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("options", [{"n_steps": 3}, {"replay_buffer_kwargs": {"n_steps": 3}}])
def test_a_prioritized_model_passes_on_its_n_steps_and_gamma(options):
    assert make(PrioritizedDQN, gamma=0.5, **options).replay_buffer.buffer.views == (jr.NStep(3, 0.5),)


@pytest.mark.parametrize("options", [{}, THREE_STEPS])
def test_steps_added_by_hand_may_lack_axes_of_one(options):
    buffer = ReplayBuffer(9, VECTOR, Box(-1, 1, (2, 2)), "cpu", **options)
    buffer.add([1, 2, 3], np.zeros(3), np.arange(4), 5, True, [{"TimeLimit.truncated": True}])
    got = buffer.sample(1)
    assert [each.tolist() for each in got[:5]] == [[[1, 2, 3]], [[0, 1, 2, 3]], [[0, 0, 0]], [[0]], [[5]]]


@pytest.mark.parametrize("options", [{}, THREE_STEPS])
@pytest.mark.parametrize(
    ("bad", "match"),
    [
        ({"obs": np.zeros((1, 2))}, "'obs' has shape"),
        ({"next_obs": np.array([[1e39]])}, "'next_obs' is float32, which can't hold"),
        ({"obs": np.array([[50.0]]), "action": np.array([0.5])}, "'action' is int64, which can't hold 0.5"),
        ({"reward": np.ones(2)}, "'reward' has shape"),
        ({"reward": np.array([1e39])}, "'reward' is float32, which can't hold"),
        ({"done": np.array([2])}, "'done' is bool"),
        ({"done": np.array([True]), "infos": {}}, "infos must be a list"),
    ],
)
def test_a_bad_step_changes_nothing(options, bad, match):
    buffer, obs = chain(2, **options), np.full((1, 1), 2, np.float32)
    step = {"obs": obs, "next_obs": obs, "action": [0], "reward": [1], "done": [False], "infos": [{}]}
    with refused(buffer.buffer, ValueError, match):
        buffer.add(**step | bad)
    walk(buffer, 1, start=2)
    assert (buffer.size(), buffer.buffer.episodes()["length"].tolist()) == (3, [3])


@pytest.mark.parametrize(
    ("algorithm", "options", "error", "match"),
    [
        (DQN, {"replay_buffer_kwargs": {"fields": {"reward": jr.Field()}}}, ValueError, "which observations are"),
        (DQN, {"replay_buffer_kwargs": {"fields": {"obs": jr.Field(3)}}}, TypeError, "can only be Frames"),
        (DQN, {"replay_buffer_kwargs": {"fields": {"obs": jr.Frames(4)}}}, ValueError, "can't be cut"),
        (DQN, {"replay_buffer_kwargs": {"fields": {"obs": jr.Frames(3, dtype="u1")}}}, ValueError, "is float32"),
        (DQN, {"space": MIXED, "replay_buffer_kwargs": {"fields": {"obs": jr.Frames()}}}, ValueError, "'image'"),
        (PrioritizedDQN, {"replay_buffer_class": HerReplayBuffer}, TypeError, "needs jitreplay's ReplayBuffer"),
        (PrioritizedDQN, {"replay_buffer_kwargs": {"sampler": jr.Uniform()}}, TypeError, "needs the sampler"),
        (PrioritizedDQN, {"replay_buffer_kwargs": THREE_STEPS}, ValueError, "gamma is 0.99, but 0.5"),
        (PrioritizedDQN, {"n_steps": 2, "gamma": 0.5, "replay_buffer_kwargs": THREE_STEPS}, ValueError, "n_steps is 2"),
        (PrioritizedDQN, {"alpha": -1}, ValueError, "alpha"),
        (PrioritizedDQN, {"final_beta": -1}, ValueError, "final_beta"),
    ],
)
def test_options_without_a_meaning_are_refused(algorithm, options, error, match):
    with pytest.raises(error, match=match):
        make(algorithm, **{"replay_buffer_class": ReplayBuffer} | options)


def test_reset_empties_the_buffer():
    buffer = chain(25, **THREE_STEPS)
    buffer.reset()
    walk(buffer, 2, start=25)
    assert (buffer.size(), buffer.full, destinations(buffer)) == (2, False, {25: 27, 26: 27})


def test_a_mapped_buffer_reopens(tmp_path):
    chain(2, storage=jr.Mapped(tmp_path), **THREE_STEPS).buffer.close()
    buffer = chain(2, start=2, storage=jr.Mapped(tmp_path, mode="open"), **THREE_STEPS)
    assert (buffer.size(), destinations(buffer)) == (4, {0: 2, 1: 2, 2: 4, 3: 4})


def test_the_librarys_arrays_point_to_the_buffer():
    with pytest.raises(AttributeError, match=r"\.buffer\.get"):
        chain(1).rewards  # noqa: B018


def test_samples_follow_the_device_which_the_library_sets_after_a_load():
    buffer = chain(3, **THREE_STEPS)
    buffer.device = torch.device("meta")
    samples, weights, ids = buffer.sample_weighted(4)
    assert ({each.device.type for each in (*samples, weights)}, ids.device.type) == ({"meta"}, "cpu")


def test_a_sample_outlives_later_ones():
    buffer = chain(9)
    kept = buffer.sample(8).rewards.mul_(7)
    assert [buffer.sample(8).rewards.sum() for _ in range(9)] == [8] * 9
    assert kept.sum() == 56


@pytest.mark.parametrize("algorithm", [DQN, SAC, TD3])
def test_the_models_seed_repeats_a_run(algorithm):
    first, second = (make(algorithm, envs=2, replay_buffer_class=ReplayBuffer).learn(20) for _ in range(2))
    assert first._n_updates == 6
    torch.testing.assert_close(weights_of(first), weights_of(second), rtol=0, atol=0)


def test_the_default_seed_follows_numpys_generator_and_leaves_it_alone():
    def draws(seed):
        np.random.seed(seed)  # noqa: NPY002
        buffer = ReplayBuffer(20, Box(0, 99, (1,)), Discrete(2), "cpu")
        assert np.random.random() == np.random.RandomState(seed).random()  # noqa: NPY002
        walk(buffer, 20, 0)
        return buffer.sample(20).observations.tolist()

    assert draws(1) == draws(1) != draws(2)


@pytest.mark.filterwarnings("ignore:the frames of")
def test_a_saved_buffer_and_model_go_on(tmp_path):
    options = THREE_STEPS | {"fields": {"obs": {"image": jr.Frames(2)}}}
    model = make(SAC, space=MIXED, replay_buffer_class=ReplayBuffer, replay_buffer_kwargs=options)
    model.learn(10).save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "steps")
    loaded = SAC.load(tmp_path / "model", model.env)
    assert (type(loaded.replay_buffer), loaded.replay_buffer.size()) == (ReplayBuffer, 0)
    loaded.load_replay_buffer(tmp_path / "steps")
    torch.testing.assert_close(loaded.replay_buffer.sample(9), model.replay_buffer.sample(9), rtol=0, atol=0)
    assert loaded.learn(2, reset_num_timesteps=False).replay_buffer.size() == 12


@pytest.mark.filterwarnings("ignore:sample.. drops the weights")
@pytest.mark.parametrize(
    ("algorithm", "n", "options"),
    [
        (PrioritizedDQN, 1, {"max_grad_norm": 0.1, "target_update_interval": 4}),
        (PrioritizedDQN, 3, {"space": MIXED["room"]}),
        (PrioritizedSAC, 1, {"target_update_interval": 2}),
        (PrioritizedSAC, 3, {"ent_coef": 0.2, "use_sde": True, "policy_kwargs": {"net_arch": [8], "n_critics": 3}}),
        (PrioritizedTD3, 1, {"target_noise_clip": 0.1}),
        (PrioritizedTD3, 3, {"policy_delay": 3, "space": Dict(state=VECTOR)}),
    ],
)
def test_with_no_alpha_and_beta_a_model_learns_and_logs_as_its_parent(algorithm, n, options):
    def run(kind, **more):
        schedule = {"gradient_steps": 3, "learning_rate": lambda left: 0.01 * (1 + left), "tau": 0.3, "gamma": 0.5}
        model = make(kind, envs=2, **schedule | copy.deepcopy(options) | more)
        model.set_logger(Logger(None, []))
        model.learn(16, log_interval=None)
        return weights_of(model), dict(model.logger.name_to_value), dict(model.logger.name_to_excluded)

    same_draws = {"sampler": jr.Prioritized(alpha=0)} | (THREE_STEPS if n > 1 else {})
    parent = run(PARENTS[algorithm], replay_buffer_class=ReplayBuffer, replay_buffer_kwargs=same_draws)
    weights, log, excluded = run(algorithm, alpha=0, beta=0, final_beta=0, n_steps=n)
    assert (log.pop("train/beta"), excluded.pop("train/beta")) == (0, ("",))
    torch.testing.assert_close(weights, parent[0])
    assert log == pytest.approx(parent[1], rel=1e-4)
    assert (excluded, log["train/n_updates"]) == (parent[2], 12)


@pytest.mark.parametrize(
    ("algorithm", "name", "losses"),
    [
        (PrioritizedDQN, "loss", [0.5, 2.5]),
        (PrioritizedSAC, "critic_loss", [1, 9]),
        (PrioritizedTD3, "critic_loss", [2, 18]),
    ],
)
def test_the_loss_is_weighted_and_errors_become_priorities(algorithm, name, losses):
    """Every value is 0, so the errors are the rewards, 1 and 3. Masses of 1 and 4 give weights of 1 and 1/2."""
    sampler = jr.Prioritized(alpha=1, beta=0.5, eps=0, replace=False)
    model = make(algorithm, replay_buffer_kwargs={"sampler": sampler})
    model.set_logger(Logger(None, []))
    for parameter in model.policy.parameters():
        parameter.data.zero_()
    adapter, obs = model.replay_buffer, np.zeros((1, 3))
    for reward in (1, -3):
        adapter.add(obs, obs, model.action_space.sample(), reward, True, [{}])
    adapter.update_priorities(ids := adapter.buffer.ids(), [1, 4])
    model.train(gradient_steps=1, batch_size=2)
    assert model.logger.name_to_value[f"train/{name}"] == pytest.approx((losses[0] + losses[1] / 2) / 2)
    assert adapter.buffer.masses(ids).tolist() == [1, 3]


def test_beta_rises_along_a_line_and_stops_at_its_end():
    model, betas = make(PrioritizedDQN, beta=0.5, train_freq=4, learning_starts=0), []
    model.set_logger(Logger(None, []))
    model.learn(10, lambda *_: betas.append(model.logger.name_to_value.get("train/beta")) or True, log_interval=None)
    assert [*betas[4::4], model.logger.name_to_value["train/beta"]] == pytest.approx([0.7, 0.9, 1])


def test_a_plain_model_is_told_that_it_ignores_priorities():
    with pytest.warns(UserWarning, match="PrioritizedDQN"):
        chain(1, sampler=jr.Prioritized()).sample(1)


@pytest.mark.parametrize("algorithm", PARENTS)
def test_a_prioritized_model_is_saved_with_its_options_and_priorities(algorithm, tmp_path):
    model = make(
        algorithm, alpha=0.3, beta=0.2, final_beta=0.9, replay_buffer_kwargs={"sampler": jr.Ranked()}, n_steps=2
    )
    model.learn(12).save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "steps")
    loaded = algorithm.load(tmp_path / "model", model.env)
    torch.testing.assert_close(weights_of(loaded), weights_of(model), rtol=0, atol=0)
    buffer = loaded.replay_buffer.buffer
    assert (buffer.sampler, buffer.views, loaded.current_beta) == (jr.Ranked(0.3, 0.2), (jr.NStep(2, 0.99),), 0.9)
    loaded.load_replay_buffer(tmp_path / "steps")
    torch.testing.assert_close(loaded.replay_buffer.sample_weighted(9), model.replay_buffer.sample_weighted(9))
    assert loaded.learn(2, reset_num_timesteps=False)._n_updates == 6


def test_a_plain_model_and_its_buffer_become_prioritized(tmp_path):
    make(DQN, n_steps=3, gamma=0.5).save(tmp_path / "model")
    plain = make(DQN, replay_buffer_class=ReplayBuffer, replay_buffer_kwargs=THREE_STEPS)
    plain.learn(10).save_replay_buffer(tmp_path / "steps")
    model = PrioritizedDQN.load(tmp_path / "model", plain.env, alpha=0.7)
    model.load_replay_buffer(tmp_path / "steps")
    buffer = model.learn(2).learn(9).replay_buffer.buffer
    assert (buffer.sampler, len(buffer)) == (jr.Prioritized(alpha=0.7), 21)
    assert len(set(buffer.masses(buffer.ids()))) > 1


@pytest.mark.parametrize(
    ("kind", "error", "match"),
    [(None, TypeError, "saved by jitreplay"), (ReplayBuffer, ValueError, "one-step returns")],
)
def test_a_prioritized_model_keeps_its_buffer_if_a_saved_one_does_not_fit(kind, error, match, tmp_path):
    make(DQN, replay_buffer_class=kind).save_replay_buffer(tmp_path / "steps")
    model = make(PrioritizedDQN, n_steps=3).learn(3)
    with pytest.raises(error, match=match):
        model.load_replay_buffer(tmp_path / "steps")
    assert model.replay_buffer.size() == 3


def test_one_step_returns_leave_the_discount_to_the_model():
    model = make(DQN, gamma=0.9, replay_buffer_class=ReplayBuffer, replay_buffer_kwargs={"n_steps": 1, "gamma": 0.99})
    assert model.learn(3).replay_buffer.sample(2).discounts is None


@pytest.mark.parametrize(("name", "value"), [("gamma", 0.9), ("n_steps", 2)])
def test_a_prioritized_model_refuses_to_train_on_other_returns_than_its_own(name, value):
    model = make(PrioritizedDQN, **THREE_STEPS).learn(3)
    setattr(model, name, value)
    for call in (model.learn, model.train):
        with pytest.raises(ValueError, match=f"{name}={value}.*its buffer was made for"):
            call(1)
    assert model.replay_buffer.size() == 3


@pytest.mark.parametrize("algorithm", [DQN, PrioritizedDQN])
def test_a_saved_buffer_of_other_envs_is_refused(algorithm, tmp_path):
    make(algorithm, replay_buffer_class=ReplayBuffer).save_replay_buffer(tmp_path / "steps")
    model = make(algorithm, envs=2, replay_buffer_class=ReplayBuffer)
    with pytest.raises(ValueError, match="n_envs=1, but"):
        model.load_replay_buffer(tmp_path / "steps") or model.learn(2)


@pytest.mark.parametrize("algorithm", [DQN, PrioritizedDQN])
def test_a_model_with_mapped_storage_loads_with_other_buffer_arguments(algorithm, tmp_path):
    live, file = tmp_path / "live", tmp_path / "model"
    model = make(algorithm, replay_buffer_class=ReplayBuffer, replay_buffer_kwargs={"storage": jr.Mapped(live)})
    model.learn(3).save(file)
    model.replay_buffer.buffer.close()
    assert algorithm.load(file, replay_buffer_kwargs={}).replay_buffer.size() == 0
    opened = algorithm.load(file, replay_buffer_kwargs={"storage": jr.Mapped(live, "open")}).replay_buffer
    with opened.buffer:
        assert opened.size() == 3


def test_the_adapter_has_a_card_and_plots():
    buffer = make(PrioritizedDQN).learn(3).replay_buffer
    assert "3 of 60 steps" in buffer._repr_mimebundle_()["text/html"]
    assert jr.plots.ages(buffer, ax=Figure().subplots()).get_title() == "Mean age: 1 drawn, 1 held"


@pytest.mark.slow
def test_a_missing_library_names_the_extra():
    code = """
        import sys
        sys.modules["stable_baselines3"] = None
        try:
            import jitreplay.adapters.sb3
        except ImportError as error:
            print(error)
    """
    assert 'its "sb3" extra' in run_python(code)


@pytest.mark.slow
@pytest.mark.parametrize(("script", "steps"), [("sb3_pendulum.py", "120"), ("sb3_cartpole.py", "520")])
def test_an_example_runs_and_reports_that_it_had_too_few_steps(script, steps, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [script, "--steps", steps])
    with pytest.raises(SystemExit, match="didn't reach"):
        runpy.run_path(str(ROOT / "examples" / script), run_name="__main__")
    assert f"after {steps} steps" in capsys.readouterr().out


@pytest.mark.parametrize("done", [np.zeros(2, bool), np.zeros(2)])
def test_a_timeout_stops_a_return_even_where_done_is_not_set(done):
    box, found = Box(0, 99, (1,)), []
    for kind in (buffers.NStepReplayBuffer, ReplayBuffer):
        buffer = kind(20, box, box, "cpu", 2, **THREE_STEPS)
        for t in range(3):
            obs = np.array([[t], [t + 10]], np.float32)
            buffer.add(obs, obs + 1, obs, np.ones(2), done, [{}, {"TimeLimit.truncated": t == 1}])
        batch = buffer.sample(500)
        columns = batch.observations, batch.rewards, batch.dones
        found.append(sorted(set(zip(*(column.flatten().tolist() for column in columns)))))
    assert found[0] == found[1] == [(0, 1.75, 0), (1, 1.5, 0), (2, 1, 0), (10, 1.5, 0), (11, 1, 0), (12, 1, 0)]


def test_cleanrls_loop_runs_with_its_own_arguments():
    envs = gym.vector.SyncVectorEnv([lambda: gym.make("Pendulum-v1")])
    envs.single_observation_space.dtype = np.float32
    spaces = envs.single_observation_space, envs.single_action_space
    buffer = ReplayBuffer(9, *spaces, torch.device("cpu"), optimize_memory_usage=True, handle_timeout_termination=False)
    obs, _ = envs.reset(seed=0)
    next_obs, rewards, terminations, _, infos = envs.step(actions := np.ones((1, 1), np.float32))
    buffer.add(obs, next_obs, actions, rewards, terminations, infos)
    batch = buffer.sample(1)
    assert (batch.observations.tolist(), batch.next_observations.tolist()) == (obs.tolist(), next_obs.tolist())


def test_optimize_memory_usage_keeps_each_observation_once_and_survives_a_second_learn():
    options = {"space": IMAGE, "endless": True, "learning_starts": 99}
    model = make(DQN, replay_buffer_class=ReplayBuffer, optimize_memory_usage=True, **options).learn(50)
    plain = make(DQN, **options).learn(50)
    ours, theirs = (each.replay_buffer for each in (model, plain))
    np.testing.assert_array_equal(ours.buffer.get(ours.buffer.ids()).next_obs, theirs.next_observations[:50, 0])
    assert ours.buffer.nbytes < 0.7 * 2 * theirs.observations[:50].nbytes
    with pytest.warns(UserWarning, match="last trajectory"):
        model.learn(2)
    assert ours.buffer.episodes()["length"].tolist() == [50, 2]
    with pytest.raises(AttributeError, match="aren't kept in arrays"):
        ours.dones[0] = True
