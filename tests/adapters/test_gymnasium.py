import copy

import ale_py
import gymnasium as gym
import numpy as np
import pytest
from ale_py.vector_env import AtariVectorEnv
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import AtariPreprocessing, Autoreset, FrameStackObservation, TransformObservation

import jitreplay as jr
from jitreplay.utils.nests import leaves
from tests.helpers import held, run_python

gym.register_envs(ale_py)
NAMES = ("obs", "action", "reward", "next_obs", "terminated", "truncated")


class Log(gym.Wrapper):
    """Keeps what one env really did, beneath any vector env or autoreset."""

    def __init__(self, env):
        super().__init__(env)
        self.steps = []

    def reset(self, **options):
        result = self.env.reset(**options)
        self.obs = copy.deepcopy(result[0])
        return result

    def step(self, action):
        result = next_obs, reward, terminated, truncated, _ = self.env.step(action)
        self.steps.append(copy.deepcopy((self.obs, action, np.float32(reward), next_obs, terminated, truncated)))
        self.obs = self.steps[-1][3]
        return result


def assert_matches(buffer, logs):
    steps = [step for log in logs for step in log[-buffer.capacity // len(logs) :]]
    batch = buffer.get(buffer.ids()).numpy()
    assert len(steps) == len(buffer)
    for i, step in enumerate(steps):
        expected = dict(leaves(dict(zip(NAMES, step))))
        for path, column in leaves(dict(batch)):
            assert column[i].tobytes() == np.asarray(expected[path], column.dtype).tobytes(), (i, path)


def play(env, buffer, steps, resets=True, **options):
    env = jr.record(env, buffer, **options)
    env.reset(seed=0)
    env.action_space.seed(0)
    for _ in range(steps):
        _, _, terminated, truncated, _ = env.step(env.action_space.sample())
        if resets and np.any(terminated | truncated):
            env.reset(options={"reset_mask": terminated | truncated} if buffer.num_envs else None)
    return env


class Counter(gym.Env):
    """Counts from 1, and from 50 after that. It reuses one array for its observations."""

    observation_space, action_space = spaces.Box(0, 999, (1,)), spaces.Discrete(2)

    def __init__(self, limit):
        self.limit, self.obs = limit, np.zeros(1, "float32")

    def reset(self, *, seed=None, options=None):
        self.obs[:] = 50 if self.obs[0] else 1
        return self.obs, {"lives": 3}

    def step(self, action):
        self.obs += 1
        ended = self.obs[0] == self.limit
        return self.obs.copy() if ended else self.obs, 5.0, False, ended, {"lives": 2}


class Nested(gym.Env):
    action_space = spaces.Tuple([spaces.Discrete(3), spaces.MultiDiscrete([2, 5])])
    observation_space = spaces.Dict(
        z=spaces.MultiBinary(3), a=spaces.Tuple([spaces.Discrete(9), spaces.Box(0, 1, (2,))])
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(10**6)))
        return self.observation_space.sample(), {}

    def step(self, action):
        return dict(reversed(self.observation_space.sample().items())), 1, self.np_random.random() < 0.2, False, {}


MAKERS = {
    "CartPole": lambda: gym.make("CartPole-v1", max_episode_steps=20),
    "Pendulum": lambda: gym.make("Pendulum-v1", max_episode_steps=15),
    "Blackjack": lambda: gym.make("Blackjack-v1"),
    "nested": Nested,
}


@pytest.mark.parametrize("autoreset", [False, True])
@pytest.mark.parametrize("name", MAKERS)
def test_a_single_env_is_recorded_bit_for_bit(name, autoreset):
    log = Log(MAKERS[name]())
    buffer = jr.ReplayBuffer.from_env(log, 70)
    play(Autoreset(log) if autoreset else log, buffer, 150, resets=not autoreset)
    assert_matches(buffer, [log.steps])


@pytest.mark.parametrize(
    ("mode", "resets"), [*((mode, mode.name == "DISABLED") for mode in AutoresetMode), (AutoresetMode.NEXT_STEP, True)]
)
@pytest.mark.parametrize("name", MAKERS)
def test_a_vector_env_is_recorded_bit_for_bit(name, mode, resets):
    envs = SyncVectorEnv([lambda: Log(MAKERS[name]())] * 3, copy=False, autoreset_mode=mode)
    buffer = jr.ReplayBuffer.from_env(envs, 120)
    play(envs, buffer, 100, resets)
    assert_matches(buffer, [log.steps for log in envs.envs])
    assert "cut" not in buffer.episodes()["end"]


@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_time_limit_in_one_env_costs_the_others_nothing(mode):
    envs = SyncVectorEnv([lambda: Counter(2), lambda: Counter(99)], autoreset_mode=mode)
    buffer, steps = jr.ReplayBuffer.from_env(envs, 20), 3 if mode == AutoresetMode.NEXT_STEP else 2
    play(envs, buffer, steps, resets=mode == AutoresetMode.DISABLED)
    pairs = np.hstack([held(buffer, "obs"), held(buffer, "next_obs")]).tolist()
    assert pairs == [[1, 2], [50, 51], *([t, t + 1] for t in range(1, steps + 1))]


def test_a_reset_in_mid_episode_cuts_it():
    buffer = jr.ReplayBuffer(20, num_envs=2)
    envs = play(SyncVectorEnv([lambda: Counter(99)] * 2), buffer, 2)
    envs.reset(options={"reset_mask": np.array([False, True])})
    envs.step(np.zeros(2, int))
    assert buffer.episodes()[["env", "length", "end"]].tolist() == [(0, 3, "open"), (1, 2, "cut"), (1, 1, "open")]
    assert np.ravel(held(buffer, "obs")).tolist() == [1, 2, 3, 1, 2, 50]


def test_a_transform_edits_only_what_is_stored():
    def transform(step):
        step["next_obs"] *= 100
        return step | {"reward": min(step["reward"], 1), "lives": step.info["lives"], "priority": 4}

    buffer = jr.ReplayBuffer.from_env(Counter(99), 9, sampler=jr.Prioritized(alpha=1, eps=0))
    obs, reward, *_ = play(Counter(99), buffer, 1, transform=transform).step(0)
    assert (obs.tolist(), reward, buffer.masses(buffer.ids()).tolist()) == ([3], 5, [4, 4])
    assert [held(buffer, name) for name in ("obs", "next_obs", "reward", "lives")] == [
        [[1], [2]],
        [[200], [300]],
        [1, 1],
        [2, 2],
    ]


def test_a_refused_step_and_a_flag_that_is_not_stored_both_cut_the_episode():
    buffer = jr.ReplayBuffer(9, ends=jr.Ends("done", None))
    env = play(Counter(5), buffer, 1)
    with pytest.raises(ValueError, match="no field 'oops'"):
        env.step(0, oops=1)
    env.step(0), env.step(0)
    assert buffer.episodes()[["length", "end"]].tolist() == [(1, "cut"), (2, "cut")]
    with pytest.raises(RuntimeError, match="reset"):
        env.step(0)


def pong(shape):
    env = gym.make("ALE/Pong-v5", frameskip=1, max_episode_steps=200)
    rgb = shape == (9, 84, 84)
    env = FrameStackObservation(AtariPreprocessing(env, grayscale_obs=not rgb), 3 if rgb else 4)
    order = (0, 3, 1, 2) if rgb else (0, 1, 2) if shape[0] == 4 else (1, 2, 0)
    return TransformObservation(
        env, lambda obs: obs.transpose(order).reshape(shape), spaces.Box(0, 255, shape, "uint8")
    )


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize(("shape", "stack", "axis"), [((4, 84, 84), 4, 0), ((84, 84, 4), 4, -1), ((9, 84, 84), 3, 0)])
def test_pong_is_recorded_bit_for_bit_in_a_frame_a_step(shape, stack, axis, compress):
    log = Log(pong(shape))
    buffer = jr.ReplayBuffer.from_env(log, 100, {"obs": jr.Frames(stack, axis, compress)})
    play(log, buffer, 160)
    assert_matches(buffer, [log.steps])
    assert buffer.nbytes < 100 * np.prod(shape) / stack * (0.25 if compress else 1.15)


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
@pytest.mark.parametrize(
    ("game", "options"),
    [
        ("pong", {"max_num_frames_per_episode": 200}),
        ("breakout", {"life_loss_info": True}),
        ("breakout", {"episodic_life": True}),
    ],
    ids=str,
)
def test_ales_vector_env_stores_each_true_step_once(game, options, mode):
    envs = AtariVectorEnv(game, 2, autoreset_mode=mode, **options)
    buffer = jr.ReplayBuffer.from_env(envs, 1000, {"obs": jr.Frames(compress=True)})
    envs, logs = jr.record(envs, buffer), [[], []]
    obs, _ = envs.reset(seed=0)
    for actions in np.random.default_rng(0).integers(4, size=(330, 2)):
        before = obs.copy()
        obs, rewards, terminated, truncated, info = envs.step(actions)
        for env, log in enumerate(logs):
            # A true step slides the stack by one frame, and a reset doesn't.
            outcomes = [obs[env], *([info["final_obs"][env]] if "final_obs" in info else [])]
            for after in [stack for stack in outcomes if np.array_equal(stack[:3], before[env, 1:])][:1]:
                log.append((before[env], actions[env], rewards[env], after.copy(), terminated[env], truncated[env]))
    assert_matches(buffer, logs)
    assert len(buffer.episodes()) > 6
    assert len(buffer) == 660 if mode == "SameStep" else len(buffer) < 660


def test_from_env_declares_the_spaces_and_takes_overrides():
    buffer = jr.ReplayBuffer.from_env(Nested(), 9, {"obs": {"z": jr.Field(3, bool)}, "cost": jr.Field()})
    obs = {"z": jr.Field(3, bool), "a": (jr.Field((), "int64"), jr.Field(2))}
    assert buffer.fields == {
        "obs": obs,
        "action": (jr.Field((), "int64"), jr.Field(2, "int64")),
        "next_obs": obs,
        **dict.fromkeys(("reward", "cost"), jr.Field()),
        **dict.fromkeys(("terminated", "truncated"), jr.Field((), bool)),
    }


@pytest.mark.parametrize(
    "space",
    [
        spaces.Sequence(spaces.Text(5)),
        spaces.Sequence(spaces.Discrete(2)),
        spaces.OneOf([spaces.Discrete(2)]),
        spaces.Graph(spaces.Discrete(2), None),
    ],
)
def test_spaces_with_no_fixed_shape_are_refused_by_name(space):
    env = Nested()
    env.observation_space = spaces.Dict(odd=space)
    with pytest.raises(TypeError, match=f"'obs.odd' is a {type(space).__name__} space"):
        jr.ReplayBuffer.from_env(env, 9)


def test_record_refuses_a_buffer_for_another_number_of_envs():
    with pytest.raises(ValueError, match="num_envs=2"):
        jr.record(SyncVectorEnv([Nested] * 2), jr.ReplayBuffer(9))


@pytest.mark.slow
def test_without_gymnasium_the_error_names_the_extra():
    code = """
        import sys
        sys.modules["gymnasium"] = None
        import jitreplay as jr
        try:
            jr.record(None, None)
        except ImportError as error:
            print(error)
    """
    assert '"gymnasium" extra' in run_python(code)


def test_an_env_that_ignores_the_reset_mask_is_cut_everywhere():
    buffer = jr.ReplayBuffer(20, num_envs=2)
    envs = play(gym.make_vec("CartPole-v1", 2), buffer, 3)
    obs, _ = envs.reset(options={"reset_mask": np.array([True, False])})
    envs.step(np.zeros(2, int))
    assert buffer.episodes()["length"].tolist() == [3, 1, 3, 1]
    assert buffer.get(buffer.ids(grid=True)[-1]).obs.tolist() == obs.tolist()


def test_slips_in_step_and_transform_are_not_lost():
    with pytest.raises(TypeError, match="reward="):
        play(Counter(9), jr.ReplayBuffer(9), 0).step(0, reward=1)
    with pytest.raises(AttributeError, match="reward"):
        play(Counter(9), jr.ReplayBuffer(9), 1, transform=lambda step: setattr(step, "reward", 1))
    with pytest.warns(UserWarning, match="terminated=None"):
        play(Nested(), jr.ReplayBuffer(9, ends=jr.Ends(None, None)), 50)


def test_a_tuple_action_may_be_a_list_and_info_a_list_of_dicts():
    buffer = jr.ReplayBuffer.from_env(Nested(), 9)
    play(Nested(), buffer, 0).step([2, [1, 4]])
    assert [part.tolist() for part in buffer.sample(1).action] == [[2], [[1, 4]]]
    envs, buffer = SyncVectorEnv([lambda: Counter(2)], autoreset_mode="SameStep"), jr.ReplayBuffer(9, num_envs=1)
    play(gym.wrappers.vector.DictInfoToList(envs), buffer, 2, resets=False)
    assert held(buffer, "next_obs") == [[2], [51]]


def test_from_env_can_drop_what_cannot_be_stored():
    env = Nested()
    env.observation_space = spaces.Dict(image=spaces.Box(0, 9, (4, 4), "uint8"), mission=spaces.Text(5))
    fields = jr.ReplayBuffer.from_env(env, 9, {"obs": {"mission": None, "image": jr.Frames()}, "action": None}).fields
    assert fields["obs"] == fields["next_obs"] == {"image": jr.Frames(shape=(4, 4), dtype="uint8")}
    assert "action" not in fields
    with pytest.raises(TypeError, match="name one"):
        jr.ReplayBuffer.from_env(env, 9, {"obs": jr.Frames()})


def test_frames_along_the_wrong_axis_get_a_warning():
    env = pong((84, 84, 4))
    with pytest.warns(UserWarning, match="axis="):
        play(env, jr.ReplayBuffer.from_env(env, 100, {"obs": jr.Frames(4)}), 45)


@pytest.mark.parametrize("dtype", [np.float32, "float32", np.float64, float])
def test_a_spaces_dtype_may_be_set_to_a_type_or_a_name(dtype):
    envs = SyncVectorEnv([lambda: gym.make("Pendulum-v1")])
    envs.single_observation_space.dtype = dtype
    assert jr.ReplayBuffer.from_env(envs, 4).fields["obs"] == jr.Field(3, "float32")


def test_a_copy_of_a_recording_env_adds_to_a_copy_of_its_buffer():
    buffer = jr.ReplayBuffer(9)
    env = jr.record(gym.make("CartPole-v1"), buffer)
    env.reset(seed=0)
    env.step(0)
    twin, its_buffer = copy.deepcopy((env, buffer))
    twin.step(1)
    assert (len(buffer), len(its_buffer)) == (1, 2)
