"""The cases of the sweep of interrupts for what is built on buffers."""

import functools
from dataclasses import replace

import gymnasium
import numpy as np
import torch
from tensordict import TensorDict

import jitreplay as jr
from jitreplay.adapters import sb3, torchrl
from tests.datasets import robots
from tests.soak.interrupted_calls import (
    ENVS,
    Case,
    Folder,
    Subject,
    attempts,
    observe_reader,
    plain,
    step,
    steps,
)


def cases_on(owner, make, look):
    """What makes the cases of one object, from calls that take it."""

    def on(name, call, *prefixes, saves=True, make=make):
        calls = [lambda s, each=each: each(s.it) for each in (call, *prefixes)]
        subject = functools.partial(Subject, make=make, look=look)
        return Case(f"{owner}'s {name}", subject, calls[0], saves, tuple(calls[1:]))

    return on


def observe_draws(it):
    return attempts(size=lambda: len(it), draws=lambda: it.sample(4))


def rollout_step(time):
    return step(time) | {"value": np.full(ENVS, time / 4, np.float32)}


def new_rollout(added, is_finished):
    rollout = jr.RolloutBuffer(4, ENVS, output="numpy", seed=0)
    for time in range(added):
        rollout.add(rollout_step(time))
    if is_finished:
        finish(rollout)
    return rollout


def finish(rollout):
    rollout.finish(np.ones((len(rollout) // ENVS, ENVS)), gamma=0.5, lam=0.5)


def observe_rollout(rollout):
    return attempts(
        state=lambda: (repr(rollout), rollout.batch()),
        finish=lambda: finish(rollout),
        minibatches=lambda: list(rollout.minibatches(3, length=2)),
    )


def rollout_cases():
    def on(name, call, added=3, is_finished=False):
        make = functools.partial(Subject, make=lambda: new_rollout(added, is_finished), look=observe_rollout)
        return Case(f"a rollout's {name}", make, lambda s: call(s.it))

    state = functools.cache(lambda: new_rollout(2, True).state_dict())
    yield on("first add", lambda it: it.add(rollout_step(0)), added=0)
    yield on("add", lambda it: it.add(rollout_step(3), where=[True, False]))
    yield on("add after finish", lambda it: it.add(rollout_step(3)), is_finished=True)
    yield on("end_episode", lambda it: it.end_episode())
    yield on("finish", finish)
    yield on("minibatches", lambda it: next(it.minibatches(3, length=2)), is_finished=True)
    yield on("batch and state_dict", lambda it: (it.batch(), it.state_dict()), is_finished=True)
    yield replace(on("close", lambda it: it.close()), saves=False)
    yield on("clear", lambda it: it.clear(), is_finished=True)
    yield on("load_state_dict", lambda it: it.load_state_dict(state()))


def new_source(seed):
    source = jr.ReplayBuffer(16, num_envs=ENVS, sampler=jr.Prioritized(), output="numpy", seed=seed)
    source.extend(steps(seed, seed + 8))
    source.update_priorities(source.sample(3).ids, [1.0, 2.0, 3.0])
    return source


def new_mix(is_warm=True):
    mixed = jr.mix({"a": (new_source(0), 0.5), "b": (new_source(1), 0.5)}, seed=0)
    for _ in range(2 * is_warm):
        mixed.sample(6)
    return mixed


def observe_mix(mixed):
    return attempts(state=mixed.state_dict, stats=mixed.stats, draws=lambda: mixed.sample(6))


def mix_cases():
    """A mix's call is whole in each source, and may have reached only the first."""
    on, ids = cases_on("a mix", new_mix, observe_mix), functools.cache(lambda: new_mix().sample(6).ids)

    def drawing(shape, names):
        return lambda it: [it.sources[name].sample(shape) for name in names]

    def update_first(it):
        it.sources["a"].update_priorities(it.split(ids())["a"], np.arange(6.0))

    state = {"names": ["a", "b"], "shares": [0.3, 0.7], "owed": [0.5, -0.5], "rng": 7}
    yield on("first sample", lambda it: it.sample(6), drawing(3, "a"), drawing(3, "ab"), make=lambda: new_mix(False))
    yield on("sample", lambda it: it.sample(6), drawing(3, "a"), drawing(3, "ab"))
    yield on("sample of two", lambda it: it.sample((2, 6)), drawing((2, 3), "a"), drawing((2, 3), "ab"))
    yield on("batches", lambda it: next(it.batches(6)), drawing(3, "a"), drawing(3, "ab"))
    yield on("update_priorities", lambda it: it.update_priorities(ids(), np.arange(6.0)), update_first)
    yield on("shares", lambda it: setattr(it, "shares", {"a": 1, "b": 0}))
    yield on("load_state_dict", lambda it: it.load_state_dict(state))
    yield on("get, stats and state_dict", lambda it: (it.get(ids()), it.stats(), it.state_dict()))


def new_tree():
    tree = jr.SumTree(8, seed=0)
    tree.update(np.arange(8), np.arange(8.0))
    return tree


def new_scenarios():
    scenarios = jr.Scenarios(3, seed=0)
    for _ in range(3):
        next(scenarios)
    return scenarios


def small_cases():
    on = cases_on("a tree", new_tree, lambda it: attempts(masses=lambda: (it[:], it.max)) | observe_draws(it))
    yield on("update", lambda it: it.update([1, 2], [9.0, 0.0]))
    yield on("sample", lambda it: it.sample(3))
    yield on("find, max and items", lambda it: (it.find(3.0), it.max, it[2]))
    yield on("compiled", lambda it: it.compiled().update([1, 2], [9.0, 0.0]))
    on = cases_on("Scenarios", new_scenarios, lambda it: attempts(state=it.state_dict, next=lambda: next(it)))
    yield on("next", next)
    yield on("load_state_dict", lambda it: it.load_state_dict({"count": 3, "shard": [0, 1], "seed": 5, "given": 1}))
    yield on("counts", lambda it: (it.counts(), it.seen(), it.unseen(), it.state_dict()))


def new_rainbow():
    buffer = jr.classic.PrioritizedReplayBuffer(8, (2,), "cpu", 3, 0.5, seed=0)
    for time in range(4):
        buffer.add([time, 0], 0, 1.0, [time + 1, 0], False)
    buffer.update_priorities(buffer.sample(4).indices, np.arange(4.0))
    return buffer


def observe_rainbow(buffer):
    seen = attempts(held=lambda: len(buffer), add=lambda: buffer.add([5, 0], 0, 1.0, [6, 0], True))
    return seen | observe_draws(buffer)


def new_memory(kind):
    memory = kind(8, seed=0)
    for time in range(4):
        memory.push(np.full(2, time), time, None if kind is jr.classic.TransitionMemory else np.ones(2), 1)
    memory.sample(2)
    return memory


def observe_memory(memory):
    seen = observe_draws(memory)
    return seen | attempts(push=lambda: memory.push(np.ones(2), 1, np.ones(2), 1), later=lambda: memory.sample(1))


def new_dqn():
    buffer = jr.classic.DQNBuffer(4, seed=0)
    for time in range(4):
        buffer.store([time, 0.0], 0, 1.0, [time + 1, 0.0], 1, False)
    buffer.sample(2)
    return buffer


def new_classic_tree(count=5):
    tree = jr.classic.SumTree(4, seed=0)
    for time in range(count):
        tree.add(time + 1.0, (np.full(2, time), time))
    assert (tree.tree[0], tree.max_p) == (tree.total_p, count)  # both are kept from now on
    return tree


def observe_classic_tree(tree):
    return attempts(
        sums=lambda: (len(tree), tree.total_p, tree.max_p, tree.tree),
        add=lambda: tree.add(0.5, (np.full(2, 20), 20)),
        leaves=lambda: [tree.get_leaf(tree.total_p * share) for share in np.linspace(0, 1, 8)],
        draws=lambda: tree.sample(1),
    )


def classic_cases():
    on = cases_on("Rainbow", new_rainbow, observe_rainbow)
    yield on("add", lambda it: it.add([4, 0], 0, 1.0, [5, 0], True))
    yield on("sample", lambda it: it.sample(4))
    yield on("update_priorities", lambda it: it.update_priorities([0, 1], [5.0, 0.1]))
    yield on("beta", lambda it: setattr(it, "beta", 1.0))
    for kind in (jr.classic.ReplayMemory, jr.classic.TransitionMemory):
        on = cases_on(kind.__name__, functools.partial(new_memory, kind), observe_memory)
        last = None if kind is jr.classic.TransitionMemory else np.ones(2)
        yield on("push", lambda it, last=last: it.push(np.full(2, 9), 9, last, 1))
        yield on("widening push", lambda it: it.push(np.ones(2), 1, np.ones(2), 0.5))
        yield on("sample", lambda it: it.sample(2))
    on = cases_on("DQNBuffer", new_dqn, observe_draws)
    yield on("store", lambda it: it.store([9, 0.0], 0, 1.0, [9, 1.0], 1, True))
    yield on("sample", lambda it: it.sample(2))
    on = cases_on("a classic tree", new_classic_tree, observe_classic_tree)
    yield on("first add", lambda it: it.add(9.0, (np.full(2, 9), 9)), make=lambda: new_classic_tree(0))
    yield on("add", lambda it: it.add(9.0, (np.full(2, 9), 9)))
    yield on("update", lambda it: it.update(4, 9.0))
    yield on("sample", lambda it: (it.get_leaf(1.0), it.sample(2)))


#: An episode that terminates, and one that the data stops in.
DATA = {
    "obs": np.arange(5, dtype=np.float32),
    "action": np.arange(5),
    "reward": np.ones(5, np.float32),
    "next_obs": np.arange(1, 6, dtype=np.float32),
    "terminated": np.arange(5) == 2,
    "truncated": np.zeros(5, bool),
}


def new_target():
    buffer = jr.ReplayBuffer(16, num_envs=ENVS, output="numpy", seed=0)
    buffer.extend({name: column[:2] for name, column in DATA.items()}, envs=0)
    return buffer


def loading(runs, ends):
    def load(buffer):
        buffer.end_episode()
        for env, rows in enumerate([slice(3), slice(3, 5)][:runs]):
            buffer.extend({name: column[rows] for name, column in DATA.items()}, envs=env)
        if ends:
            buffer.end_episode()

    return load


class FolderForData(Folder):
    """A load that is interrupted may leave a buffer there with no steps, or with no fields yet."""

    def observe(self):
        self.close()
        mode = "open" if (self.source.folder / "mapped" / "mapped.json").exists() else "create"
        with jr.ReplayBuffer(5, storage=replace(self.storage, mode=mode), output="numpy") as buffer:
            return attempts(steps=lambda: len(buffer) and buffer.get(buffer.ids()), episodes=buffer.episodes)


def dataset_cases():
    on = cases_on("a dataset", new_target, observe_reader)
    prefixes = [loading(runs, False) for runs in range(3)]
    yield on("load into a buffer", lambda it: jr.datasets.from_arrays(DATA, into=it), *prefixes)
    make = functools.partial(FolderForData, is_used=False)
    yield Case("a dataset's load into Mapped", make, lambda s: jr.datasets.from_d4rl(DATA, storage=s.storage), False)


class Demonstrations(Subject):
    """A buffer with an open episode, and the files of one format to load into it."""

    def __init__(self, folder, write, read):
        path = write(folder / "data")
        self.read = functools.partial(read, path)
        loaded = self.read(output="numpy")
        self.episodes = [dict(loaded.episode(number)) for number in range(len(robots.LENGTHS))]
        buffer = jr.ReplayBuffer(32, loaded.fields, ends=loaded.ends, output="numpy", seed=0)
        buffer.extend(self.episodes[1])
        super().__init__(folder, make=lambda: buffer, look=observe_reader)


def adding_episodes(count, is_cut):
    def add(subject):
        subject.it.end_episode()
        for episode in subject.episodes[:count]:
            subject.it.end_episode()
            subject.it.extend(episode)
        if is_cut:
            subject.it.end_episode()

    return add


def demonstration_cases():
    prefixes = tuple(adding_episodes(count, is_cut) for count in range(4) for is_cut in (False, True))[1:-1]
    for read, write in (
        (jr.datasets.from_zarr, robots.write_zarr),
        (jr.datasets.from_robomimic, robots.write_robomimic),
        (jr.datasets.from_lerobot, functools.partial(robots.write_lerobot, version="v2.1")),
    ):
        make = functools.partial(Demonstrations, write=write, read=read)
        yield Case(f"{read.__name__} into a buffer", make, lambda s: s.read(into=s.it), prefixes=prefixes)


class Counter(gymnasium.Env):
    """It shows how many steps and resets it has taken, and its episodes have three steps."""

    observation_space = gymnasium.spaces.Box(0, 1000)
    action_space = gymnasium.spaces.Discrete(2)
    time = 0

    def reset(self, *, seed=None, options=None):
        self.time = self.time // 10 * 10 + 10
        return np.float32([self.time]), {}

    def step(self, action):
        self.time += 1
        return np.float32([self.time]), 1.0, self.time % 10 == 3, False, {}


def new_recording(is_vector):
    env = gymnasium.vector.SyncVectorEnv([Counter] * ENVS) if is_vector else gymnasium.wrappers.Autoreset(Counter())
    buffer = jr.ReplayBuffer.from_env(env, 64, output="numpy")
    env, action = jr.record(env, buffer), np.zeros(ENVS, int) if is_vector else 0
    env.reset()
    for _ in range(2):
        env.step(action)
    return env, action, buffer


def observe_recording(recording):
    """An env's step can't be taken back, so all that must hold is that no false step or episode is stored."""
    env, action, buffer = recording
    before = len(buffer)
    for _ in range(6):
        env.step(action)
    episodes = [buffer.episode(i) for i in range(len(buffer.episodes()))]
    return {
        "goes on": len(buffer) > before,
        "steps": all((each.next_obs == each.obs + 1).all() for each in episodes),
        "episodes": all((each.next_obs[:-1] == each.obs[1:]).all() for each in episodes),
    }


def recording_cases():
    for owner, is_vector in (("a recorded env", False), ("a recorded vector env", True)):
        on = cases_on(owner, functools.partial(new_recording, is_vector), observe_recording)
        yield on("step", lambda it: it[0].step(it[1]), saves=False)
        yield on("reset", lambda it: it[0].reset(), saves=False)
    env = Counter()
    yield Case(
        "from_env and record",
        functools.partial(Subject, make=lambda: None, look=lambda it: {}),
        lambda s: (jr.record(env, buffer := jr.ReplayBuffer.from_env(env, 4)), jr.mix({"a": (buffer, 1)})),
        False,
    )


def add_to_sb3(buffer, reward):
    obs = np.zeros((1, 1), np.float32)
    buffer.add(obs, obs, np.zeros(1, int), np.array([reward]), np.zeros(1, bool), [{}])


def new_sb3(kind=jr.Prioritized):
    spaces = Counter.observation_space, Counter.action_space
    buffer = sb3.ReplayBuffer(16, *spaces, "cpu", n_steps=3, gamma=0.5, sampler=kind(), seed=0)
    for reward in range(4):
        add_to_sb3(buffer, reward)
    buffer.update_priorities(buffer.sample_weighted(2)[2], [1.0, 2.0])
    return buffer


def observe_sb3(buffer):
    for reward in range(3):
        add_to_sb3(buffer, 10 + reward)
    return attempts(draws=lambda: buffer.sample_weighted(32))


def new_tensordict(start, stop):
    time = torch.arange(start, stop, dtype=torch.float32)[:, None]
    following = {"observation": time + 1, "reward": time, "done": time < 0, "terminated": time < 0}
    return TensorDict({"observation": time, "next": following}, [stop - start])


def new_torchrl():
    buffer = torchrl.ReplayBuffer(16, batch_size=4, sampler=jr.Prioritized(), td_error="absolute", seed=0)
    buffer.update_priority(buffer.extend(new_tensordict(0, 4)), torch.arange(4.0))
    buffer.sample()
    buffer.set_("observation", buffer["observation"])
    return buffer


def observe_torchrl(buffer):
    buffer.extend(new_tensordict(6, 8))
    return {"count": buffer.write_count, "draws": plain(buffer.sample().to_dict())} | observe_reader(buffer.buffer)


class Dumped(Subject):
    def __init__(self, folder):
        super().__init__(folder, new_torchrl, observe_torchrl)
        self.it.dumps(folder / "other")
        self.it.extend(new_tensordict(4, 6))

    def save(self):
        self.it.dumps(self.folder / "saved")

    def observe_saved(self, _):
        other = new_torchrl()
        other.loads(self.folder / "saved")
        return observe_torchrl(other)


def adapter_cases():
    on = cases_on("SB3", new_sb3, observe_sb3)
    cuts = lambda it: it.end_episode(), lambda it: (add_to_sb3(it, 4), it.end_episode())
    yield on("add", lambda it: add_to_sb3(it, 4), *cuts)
    yield on("sample", lambda it: it.sample_weighted(2))
    uniform = functools.partial(new_sb3, jr.Uniform)
    yield on("uniform sample", lambda it: it.sample(2), make=uniform)
    yield on("update_priorities", lambda it: it.update_priorities([0, 1], [5.0, 0.1]))
    yield on("end_episode", cuts[0])
    yield on("reset", lambda it: it.reset())
    on, data = cases_on("TorchRL", new_torchrl, observe_torchrl), new_tensordict(4, 6)
    rewards = TensorDict({"next": {"reward": torch.ones(4, 1)}}, [4])
    errors = TensorDict({"index": torch.arange(2), "td_error": torch.ones(2)}, [2])
    yield on("extend", lambda it: it.extend(data))
    yield on("add after a gap", lambda it: it.add(data[1]), lambda it: it.buffer.end_episode())
    yield on("iteration", lambda it: next(iter(it)))
    yield on("read_all_in_order", lambda it: it.read_all_in_order())
    yield on("write_all", lambda it: it.write_all(rewards))
    yield on("update_", lambda it: it.update_(rewards))
    yield on("set_", lambda it: it.set_("observation", torch.ones(4, 1)))
    yield on("update_tensordict_priority", lambda it: it.update_tensordict_priority(errors))
    yield on("empty", lambda it: it.empty())
    yield Case("TorchRL's dumps", Dumped, lambda s: s.it.dumps(s.folder / "saved"))
    yield Case("TorchRL's loads", Dumped, lambda s: s.it.loads(s.folder / "other"))


CASES = [
    *rollout_cases(),
    *mix_cases(),
    *small_cases(),
    *classic_cases(),
    *dataset_cases(),
    *demonstration_cases(),
    *recording_cases(),
    *adapter_cases(),
]
