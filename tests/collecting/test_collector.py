import contextlib
import functools
import importlib
import logging
import os
import pickle
import signal
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode

import jitreplay as jr
from jitreplay.collecting import pool
from tests.helpers import ROOT, held

slow = pytest.mark.slow
PATIENCE = 120


@pytest.fixture(autouse=True)
def _deadline():
    def fail(*_):
        raise TimeoutError("the test hangs")

    before = signal.signal(signal.SIGALRM, fail)
    signal.alarm(2 * PATIENCE)
    yield
    signal.alarm(0)
    signal.signal(signal.SIGALRM, before)


class Counter(gym.Env):
    """Its observation counts an episode's steps, in one array that each step writes over. A step earns 1."""

    observation_space = gym.spaces.Box(0, np.inf, (1,))
    action_space = gym.spaces.Discrete(2**40)

    def __init__(self, length=3, pause=0.0):
        self.length, self.pause = length, pause

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.obs = np.zeros(1, np.float32)
        return self.obs, {}

    def step(self, action):
        if self.pause:
            time.sleep(self.pause)
        self.obs += 1
        return self.obs, 1.0, bool(self.obs[0] == self.length), False, {}


def counters(*lengths, mode=AutoresetMode.NEXT_STEP):
    return lambda: gym.vector.SyncVectorEnv([functools.partial(Counter, n) for n in lengths], autoreset_mode=mode)


def zeros(obs):
    return 0 if obs.ndim == 1 else np.zeros(len(obs), np.int64)


class Constant(torch.nn.Module):
    def __init__(self, value):
        super().__init__()
        self.value = torch.nn.Parameter(torch.tensor([float(value)]))

    def forward(self, obs):
        assert obs.dtype == torch.float32
        assert not torch.is_grad_enabled()
        return (0 * obs + self.value).sum(-1).long()

    def act(self, obs, more=0):
        return int(self.value) + more

    def reward(self, step):
        step["reward"] = float(self.value)


def new_buffer(num_envs=None, fields=None, capacity=1000, **options):
    return jr.ReplayBuffer.from_env(Counter(), capacity, fields, num_envs=num_envs, output="numpy", **options)


@functools.cache
def load_kernels():
    """So that each fork needn't."""
    jr.Collector(Counter, zeros, new_buffer(), num_workers=0, steps=5).run()


def forked(make_env, policy, buffer, num_workers=2, **options):
    load_kernels()
    return jr.Collector(make_env, policy, buffer, num_workers=num_workers, start_method="fork", **options)


def inline(make_env, policy, buffer, **options):
    return jr.Collector(make_env, policy, buffer, num_workers=0, **options)


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def lives(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout.strip()
    return bool(state) and not state.startswith("Z")


def moves(buffer):
    return [(obs, next_obs) for (obs,), (next_obs,) in zip(held(buffer, "obs"), held(buffer, "next_obs"))]


# What is stored


def test_a_single_env_stores_true_transitions_up_to_the_limit():
    buffer = new_buffer()
    summary = inline(Counter, zeros, buffer, steps=5).run()
    assert moves(buffer) == [(0, 1), (1, 2), (2, 3), (0, 1), (1, 2)]
    assert buffer.episodes()["end"].tolist() == ["terminated", "cut"]
    assert (summary["steps"], summary["episodes"], summary["episode_return"]) == (5, 1, 3)


@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_vector_env_stores_true_final_observations_and_only_its_share_of_episodes(mode):
    buffer = new_buffer(2)
    summary = inline(counters(1, 3, mode=mode), zeros, buffer, episodes=4).run()
    assert moves(buffer) == [(0, 1)] * 2 + [(0, 1), (1, 2), (2, 3)] * 2
    assert (summary["steps"], sorted(summary["returns"])) == (8, [1, 1, 3, 3])


@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_limit_in_steps_is_exact_in_a_vector_env(mode):
    buffer = new_buffer(3)
    assert inline(counters(2, 3, 4, mode=mode), zeros, buffer, steps=20).run()["steps"] == len(buffer) == 20


def test_collecting_in_pieces_leaves_no_gap():
    buffer = new_buffer(2)
    with inline(counters(4, 4), zeros, buffer) as collector:
        collector.collect(3)
        collector.collect(1)
        assert collector.running
        assert moves(buffer) == [(0, 1), (1, 2), (2, 3)] * 2
        assert not collector.wait(0.01)
    assert not collector.running


def test_extra_fields_and_first_priorities_are_stored():
    def prioritize(step):
        step["priority"], step["reward"] = step["next_obs"][0], 0.5

    buffer = new_buffer(sampler=jr.Prioritized(alpha=1, eps=0))
    policy = lambda obs: (7, {"value": torch.tensor(10 * obs[0])})  # noqa: E731
    summary = inline(Counter, policy, buffer, episodes=1, transform=prioritize).run()
    assert (held(buffer, "action"), held(buffer, "value"), held(buffer, "reward")) == ([7] * 3, [0, 10, 20], [0.5] * 3)
    assert buffer.masses(buffer.ids()).tolist() == [1, 2, 3]
    assert summary["returns"] == [3]


@pytest.mark.parametrize("lanes", [None, 1])
def test_extra_fields_are_copied_before_the_env_writes_over_them(lanes):
    make_env = (lambda: gym.vector.SyncVectorEnv([Counter], copy=False)) if lanes else Counter
    policy = lambda obs: (zeros(obs), {"raw": obs, "tensor": torch.from_numpy(obs), "list": [*obs[..., None]]})  # noqa: E731
    buffer = new_buffer(lanes)
    inline(make_env, policy, buffer, steps=3).run()
    assert [np.ravel(held(buffer, name)).tolist() for name in ("raw", "tensor", "list")] == [[0, 1, 2]] * 3


def test_a_tuple_action_that_ends_in_a_dict_is_not_taken_for_extra_fields():
    def make_env():
        env = Counter()
        env.action_space = gym.spaces.Tuple([gym.spaces.Discrete(3), gym.spaces.Dict(b=gym.spaces.Discrete(3))])
        return env

    buffer = jr.ReplayBuffer.from_env(make_env(), 10, output="numpy")
    inline(make_env, lambda obs: (1, {"b": 2}), buffer, steps=2).run()
    first, second = buffer.get(buffer.ids()).action
    assert (first.tolist(), second["b"].tolist()) == ([1, 1], [2, 2])


def test_episodes_are_cut_where_the_buffer_keeps_no_flag():
    buffer = new_buffer(ends=jr.Ends("done", None))
    inline(lambda: gym.wrappers.TimeLimit(Counter(), 2), zeros, buffer, episodes=2).run()
    assert (buffer.episodes()["length"].tolist(), held(buffer, "done")) == ([2, 2], [False] * 4)


def test_a_seed_repeats_an_inline_run_and_leaves_global_state_alone():
    def returns(seed):
        policy = lambda obs: jr.current_worker().env.action_space.sample()  # noqa: E731
        return inline(lambda: gym.make("CartPole-v1"), policy, None, episodes=5, seed=seed).run()["returns"]

    before = torch.get_rng_state()
    assert returns(1) == returns(1) != returns(2)
    assert torch.equal(torch.get_rng_state(), before)
    assert torch.is_grad_enabled()


def test_an_evaluation_does_not_favour_short_episodes():
    assert inline(counters(1, 50), zeros, None, episodes=4).run()["episode_return"] == 25.5


# Weights


@pytest.mark.parametrize("weights", [Constant(5), Constant(5).state_dict(), {"value": np.array([5.0])}])
def test_a_module_gets_tensors_and_new_weights(weights):
    buffer = new_buffer()
    with inline(Counter, Constant(1), buffer) as collector:
        collector.collect(2)
        collector.update_policy(weights)
        collector.collect(2)
    assert held(buffer, "action") == [1, 1, 5, 5]


@pytest.mark.parametrize("form", [lambda net: net, lambda net: net.act, lambda net: functools.partial(net.act, more=0)])
def test_inline_weights_go_to_a_copy_and_never_change_the_users_module(form, caplog):
    net, buffer = Constant(1), new_buffer()
    with inline(Counter, form(net), buffer, transform=net.reward) as collector:
        collector.update_policy(net)
        net.value.data += 1
        collector.collect(1)
        collector.update_policy(Constant(7))
        collector.collect(1)
    assert (net.value.item(), held(buffer, "action"), held(buffer, "reward")) == (2, [1, 7], [1, 7])
    assert not caplog.messages


def test_weights_for_an_inline_policy_that_cannot_be_copied_are_refused():
    net = Constant(1)
    net.lock = threading.Lock()
    with inline(Counter, net, None) as collector:
        with pytest.raises(TypeError, match="copying failed"):
            collector.update_policy(net)
        collector.collect(1)


@pytest.mark.parametrize("new", [inline, pytest.param(functools.partial(forked, num_workers=1), marks=slow)])
def test_weights_reach_a_method_and_a_policy_that_ignores_them_is_reported(new, caplog):
    net = Constant(1)
    for policy, action, version, warnings in [(net.act, 5, 1, 0), (lambda obs: net.act(obs), 1, 0, 1)]:
        with new_buffer(1, storage=jr.Shared()) as buffer:
            collector = new(Counter, policy, buffer, steps=2)
            collector.update_policy(Constant(5))
            assert (collector.run()["policy_version"], held(buffer, "action")) == (version, [action] * 2)
        assert caplog.text.count("update_policy() has had no effect") == warnings


def test_weights_are_copied_and_may_come_before_the_start():
    buffer, weights = new_buffer(), {"a": np.array(4)}
    collector = inline(Counter, lambda obs: jr.current_worker().weights["a"], buffer, steps=2)
    collector.update_policy(weights)
    weights["a"] += 1
    assert collector.run()["policy_version"] == 1
    assert held(buffer, "action") == [4, 4]


@pytest.mark.parametrize(
    ("weights", "error", "match"),
    [
        ({"value": np.zeros(2)}, ValueError, r"has shape \(1,\), but the new weights have shape \(2,\)"),
        ({}, ValueError, "'value'.*no such entry"),
        ([1.0], TypeError, "a module, a state dict or a dict of arrays"),
    ],
)
def test_weights_that_do_not_fit_are_refused(weights, error, match):
    buffer = new_buffer()
    collector = inline(Counter, Constant(1), buffer, steps=1)
    with pytest.raises(error, match=match):
        collector.update_policy(weights)
    assert (collector.run()["policy_version"], held(buffer, "action")) == (0, [1])


@slow
def test_no_worker_acts_on_half_written_weights_while_workers_are_killed():
    def policy(obs):
        worker = jr.current_worker()
        assert all(array.min() == array.max() == worker.version for array in worker.weights.values())
        return 0

    weights = lambda version: {name: np.full(20_000, version) for name in "ab"}  # noqa: E731
    collector = forked(Counter, policy, None)
    collector.update_policy(weights(1))
    with collector:
        for version in range(2, 301):
            collector.update_policy(weights(version))
            if version % 100 == 0:
                os.kill(pid := collector.pids[0], signal.SIGKILL)
                until(lambda pid=pid: collector.pids[0] != pid)
        until(lambda: collector.stats()["policy_version"] == 300)
    assert collector.close()["restarts"] == 3


# The monitor


def test_the_monitor_charges_each_part_its_own_time():
    def policy(obs):
        time.sleep(0.002)
        return 0

    began = time.perf_counter()
    summary = inline(lambda: Counter(pause=0.004), policy, new_buffer(), steps=9).run()
    seconds = time.perf_counter() - began
    assert summary["policy_time"] >= 0.002
    assert summary["env_time"] >= 0.004
    assert 0 < summary["buffer_time"] <= seconds / 9 - summary["policy_time"] - summary["env_time"]
    assert 9 / seconds <= summary["steps_per_second"] <= 1 / 0.006
    assert summary["timestep_size"] == 4 + 8 + 8 + 4 + 1 + 1
    assert summary["norm_env_time"] == pytest.approx(summary["env_time"] / 26e-6)
    assert summary["workers"] == [{key: value for key, value in summary.items() if key != "workers"}]


def test_the_window_forgets_and_the_summary_does_not():
    def policy(obs):
        if not obs[0]:
            collector.update_policy({})
            collector.update_policy({})
        return 0

    with inline(lambda: Counter(100), policy, None, window=0.01) as collector:
        collector.collect(4)
        assert collector.stats()["policy_lag"] == 0.5
        time.sleep(0.02)
        collector.collect(4)
        assert collector.stats()["policy_lag"] == 0
    assert collector.close()["policy_lag"] == 0.25


def test_tables_are_logged_and_tensorboard_reads_the_figures(tmp_path, caplog):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    caplog.set_level(logging.INFO, "jitreplay.collector")
    with inline(Counter, zeros, None, log_every=0.001, tensorboard=tmp_path) as collector:
        for _ in range(2):
            time.sleep(0.002)
            collector.collect(3)
    assert [message.split(":")[0] for message in caplog.messages] == ["Collecting", "Collecting", "Collected"]
    assert caplog.messages[-1].endswith(collector.table())
    assert collector.table().splitlines()[-1].split()[:3] == ["total", "6", "2"]
    events = EventAccumulator(str(tmp_path)).Reload()
    assert [(each.step, each.value) for each in events.Scalars("collector/episodes")] == [(3, 1), (6, 2), (6, 2)]
    assert events.Scalars("collector_worker_0/episode_return")[0].value == 3


def test_tensorboard_names_its_extra_where_it_is_missing(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard.compat.proto.event_pb2", None)
    with pytest.raises(ImportError, match='"tensorboard" extra'):
        inline(Counter, zeros, None, tensorboard=tmp_path)


# Refusals


@pytest.mark.parametrize(
    ("changes", "error", "match"),
    [
        ({"num_workers": 3}, ValueError, r"num_envs=2. Make it with num_envs=3, storage=Shared\(\)"),
        ({"num_workers": 1}, ValueError, "Make it with num_envs=1"),
        ({"make_env": counters(1, 2)}, ValueError, "Make it with num_envs=4"),
        ({}, TypeError, r"storage=Shared\(\)"),
        ({"make_env": Counter()}, TypeError, "make_env must be a function"),
        ({"make_env": lambda: "CartPole-v1"}, TypeError, "must return a Gymnasium env"),
        ({"buffer": []}, TypeError, "buffer must be"),
        ({"num_workers": -1}, ValueError, "num_workers"),
        ({"steps": 0}, ValueError, "steps"),
        ({"start_method": "thread"}, ValueError, "start_method"),
    ],
)
def test_bad_arguments_are_refused(changes, error, match):
    with pytest.raises(error, match=match):
        jr.Collector(**{"make_env": Counter, "policy": zeros, "buffer": new_buffer(2), "num_workers": 2} | changes)


@pytest.mark.parametrize("make_env", [Counter, counters(3)])
@pytest.mark.parametrize(
    ("policy", "match"), [(lambda obs: None, "must return an action"), (lambda obs: (zeros(obs), {"obs": 1}), "'obs'")]
)
def test_an_inline_error_comes_up_as_it_is_and_frees_the_ring(make_env, policy, match):
    buffer = new_buffer(1)
    collector = inline(make_env, policy, buffer)
    with pytest.raises(TypeError, match=match):
        collector.collect(1)
    assert not collector.running
    assert inline(make_env, zeros, buffer, steps=2).run()["steps"] == len(buffer) == 2


@pytest.mark.parametrize("error", [KeyboardInterrupt, jr.RateLimitError])
def test_collecting_after_an_inline_error_raises(error):
    def policy(obs):
        if error is KeyboardInterrupt:
            raise error
        return 0

    with inline(Counter, policy, new_buffer(rate_limit=jr.RateLimit(1, 1, 0, timeout=0))) as collector:
        with pytest.raises(error):
            collector.collect(5)
        for call in (collector.collect, collector.wait):
            with pytest.raises(RuntimeError, match=f"an earlier {error.__name__} ended the collection"):
                call(1)


def test_a_pickled_module_is_a_copy_and_keeps_its_transform():
    net = Constant(1)
    job = pickle.loads(pool._pickle(inline(Counter, net, None, transform=net.reward)._job))
    net.value.data += 1
    assert (job.policy.value.item(), job.transform.__self__) == (1, job.policy)


def test_a_policy_that_does_not_pickle_is_refused():
    lock = threading.Lock()
    with pytest.raises(TypeError, match="must pickle"):
        jr.Collector(Counter, lambda obs: lock, None, num_workers=1).start()


def test_a_closed_collector_keeps_its_summary_and_does_not_start_again():
    collector = inline(Counter, zeros, None, steps=2)
    assert collector.run() is collector.close()
    with pytest.raises(ValueError, match="closed"):
        collector.start()
    with pytest.raises(RuntimeError, match="only in a make_env, policy or transform"):
        jr.current_worker()


# Processes


@slow
@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_each_worker_fills_its_own_ring_with_its_own_seed(method):
    def policy(obs):
        assert method == "fork" or "torch" not in sys.modules
        return jr.current_worker().id, {"seed": jr.current_worker().seed}

    fields = {"seed": jr.Field((), "int64")}
    make_env = functools.partial(gym.make, "CartPole-v1")
    with jr.ReplayBuffer.from_env(make_env(), 100, fields, num_envs=2, storage=jr.Shared(), output="numpy") as buffer:
        summary = jr.Collector(make_env, policy, buffer, num_workers=2, steps=7, seed=0, start_method=method).run()
        assert held(buffer, "action") == [0] * 4 + [1] * 3
        assert len(set(held(buffer, "seed"))) == 2
    assert [each["steps"] for each in summary["workers"]] == [4, 3]


@slow
def test_workers_share_a_limit_in_episodes_over_all_their_envs():
    with new_buffer(4, storage=jr.Shared()) as buffer:
        summary = forked(counters(1, 3), Constant(2), buffer, episodes=7).run()
        assert buffer.episodes()["env"].tolist() == [0, 0, 1, 1, 2, 2, 3]
        assert held(buffer, "action") == [2] * 13
    assert sorted(summary["returns"]) == [1] * 4 + [3] * 3


@slow
def test_an_env_may_start_processes_of_its_own():
    make_env = lambda: gym.vector.AsyncVectorEnv([Counter] * 2, context="fork")  # noqa: E731
    assert forked(make_env, zeros, None, 1, episodes=2).run()["returns"] == [3, 3]


@slow
def test_forks_draw_different_global_random_numbers():
    with new_buffer(2, storage=jr.Shared()) as buffer:
        forked(Counter, lambda obs: torch.randint(2**30, ()), buffer, steps=4).run()
        assert len(set(held(buffer, "action"))) == 4


def fail_in_worker_one(obs):
    if jr.current_worker().id == 1 and obs[0] == 2:
        raise KeyError("no such move")
    return 0


@slow
@pytest.mark.parametrize("call", ["stats", "wait", "close"])
def test_a_workers_exception_stops_the_rest_and_reaches_the_next_call_once(call, tmp_path):
    def policy(obs):
        until((tmp_path / "go").exists)
        return fail_in_worker_one(obs)

    collector = forked(Counter, policy, None).start()
    (tmp_path / "go").touch()
    until(lambda: collector.pids == [None, None])
    with pytest.raises(jr.WorkerError, match=r"(?s)worker 1 raised.*in fail_in_worker_one.*no such move") as caught:
        getattr(collector, call)()
    assert (caught.value.worker, type(caught.value.__cause__)) == (1, KeyError)
    with pytest.raises((RuntimeError, ValueError), match="an earlier WorkerError" if call == "stats" else "closed"):
        collector.collect(1)
    assert collector.close()["workers"][1]["steps"] == 2


@slow
def test_a_killed_worker_is_replaced_with_a_new_seed_and_the_latest_weights_and_limits_stay_exact():
    def policy(obs):
        worker = jr.current_worker()
        if worker.restarts == 0 and obs[0] == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        return worker.weights["a"], {"seed": worker.seed}

    with new_buffer(1, {"seed": jr.Field((), "int64")}, storage=jr.Shared()) as buffer:
        collector = forked(Counter, policy, buffer, 1, steps=6)
        collector.update_policy({"a": 9})
        assert collector.run()["restarts"] == 1
        assert buffer.episodes()[["length", "end"]].tolist() == [(2, "cut"), (3, "terminated"), (1, "cut")]
        assert held(buffer, "action") == [9] * 6
        assert held(buffer, "seed")[0] != held(buffer, "seed")[-1]


@slow
def test_an_evaluation_keeps_the_episodes_of_a_killed_worker():
    seen = []

    def policy(obs):
        seen.append(obs)
        if len(seen) == 5:
            os.kill(os.getpid(), signal.SIGKILL)
        return 0

    summary = forked(Counter, policy, None, 1, episodes=3).run()
    assert (summary["returns"], summary["restarts"]) == ([3, 3, 3], 2)


@slow
def test_a_worker_that_keeps_dying_is_given_up():
    with pytest.raises(jr.WorkerError, match=r"worker 0 died \(exit code 3\) after max_restarts=2"):
        forked(Counter, lambda obs: os._exit(3), None, 1, max_restarts=2).run()


@slow
@pytest.mark.parametrize("timeout", [None, 0.01])
def test_a_held_back_worker_outlasts_a_pause_and_stops_cleanly(timeout, caplog):
    with new_buffer(1, storage=jr.Shared(), rate_limit=jr.RateLimit(1, 4, 0, timeout=timeout)) as buffer:
        with forked(lambda: Counter(100), zeros, buffer, 1) as collector:
            until(lambda: len(buffer) == 5)
            collector.collect(2, timeout=0.1)
            buffer.sample(2)
            until(lambda: len(buffer) == 7)
        assert moves(buffer) == [(i, i + 1) for i in range(7)]
    assert collector.close()["steps"] == 7
    assert not caplog.messages


@slow
def test_a_learner_waits_through_a_restart_but_not_past_the_end():
    def policy(obs):
        if jr.current_worker().restarts == 0 and obs[0] == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        return 0

    buffer = new_buffer(1, storage=jr.Shared(), rate_limit=jr.RateLimit(1, 5, 0, timeout=None))
    with buffer, forked(Counter, policy, buffer, 1, steps=5):
        assert buffer.sample(4).batch_size == 4
        with pytest.raises(jr.RateLimitError, match="every writer"):
            buffer.sample(4)


@slow
def test_workers_wait_for_their_parent_when_the_readers_are_gone_unless_it_waits_for_them():
    for parent_samples in (True, False):
        buffer = new_buffer(1, storage=jr.Shared(), rate_limit=jr.RateLimit(1, 4, 0, timeout=None))
        with buffer, forked(Counter, zeros, buffer, 1, steps=7) as collector:
            with buffer.reader() as reader:
                reader.sample(1)
            until(lambda buffer=buffer: len(buffer) == 6)
            assert not collector.wait(0.1)
            if parent_samples:
                buffer.sample(1)
                assert (collector.wait(), len(buffer)) == (True, 7)
            else:
                with pytest.raises(jr.WorkerError, match="every reader has closed or died"):
                    collector.wait()


SCRIPT = """
    import os, sys, time
    import gymnasium as gym, jitreplay as jr

    make_env = lambda: gym.make("CartPole-v1")
    options = {"storage": jr.Shared(), "output": "numpy", "rate_limit": jr.RateLimit(1, 10, 0, timeout=None)}
    workers = 2 if sys.argv[1] == "fork" else 1
    buffer = jr.ReplayBuffer.from_env(make_env(), 100, num_envs=workers, **options)
    if workers == 2:  # so that each fork needn't load the kernels
        jr.Collector(make_env, lambda obs: 0, buffer, num_workers=0, steps=2).run()
    policy = lambda obs: 1 // (len(sys.argv) == 2) if os.path.exists("go") else time.sleep(0.01) or 0
    collector = jr.Collector(make_env, policy, buffer, num_workers=workers, start_method=sys.argv[1]).start()
    print(buffer._table.arrays.folder, collector._pool.stats.address.folder, *collector.pids, flush=True)
    open("go", "w")
    while any(collector.pids):
        buffer.sample(1) if len(sys.argv) == 3 and len(buffer) > 10 else time.sleep(0.01)
"""


@contextlib.contextmanager
def script(folder, *args):
    """A learner that never closes its collector, in a process group of its own."""
    hear = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"  # a background job ignores it
    command = [sys.executable, "-c", hear + textwrap.dedent(SCRIPT), *args]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen(command, cwd=folder, env=os.environ | {"PYTHONPATH": str(ROOT)}, **options) as process:
        try:
            words = process.stdout.readline().split()
            assert len(words) >= 3, process.stderr.read()
            yield process, list(map(Path, words[:2])), list(map(int, words[2:]))
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@slow
def test_ctrl_c_leaves_no_process_and_no_shared_memory(tmp_path):
    with script(tmp_path, "spawn") as (process, folders, pids):
        os.killpg(process.pid, signal.SIGINT)
        errors = process.communicate(timeout=PATIENCE)[1]
        assert errors.count("Traceback") == 1
        assert errors.strip().endswith("KeyboardInterrupt")
        assert not any(map(lives, pids))
        assert not any(folder.exists() for folder in folders)


@slow
@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_workers_end_with_a_killed_parent_and_the_next_start_reclaims_the_memory(method, tmp_path):
    with script(tmp_path, method) as (process, folders, pids):
        process.kill()
        process.communicate(timeout=PATIENCE)  # until no process holds its output open
        until(lambda: not any(map(lives, pids)))
        new_buffer(storage=jr.Shared()).close()
        assert not any(folder.exists() for folder in folders)


@slow
def test_an_exception_that_no_call_collected_is_shown_at_exit(tmp_path):
    with script(tmp_path, "fork", "fail") as (process, _, _):
        assert "ZeroDivisionError" in process.communicate(timeout=PATIENCE)[1]


@slow
def test_a_script_without_a_main_guard_is_told_so(tmp_path):
    (tmp_path / "run.py").write_text(
        "import gymnasium as gym, jitreplay as jr\n"
        "jr.Collector(lambda: gym.make('CartPole-v1'), lambda obs: 0, None, num_workers=1).run()"
    )
    done = subprocess.run([sys.executable, tmp_path / "run.py"], capture_output=True, text=True, timeout=PATIENCE)
    assert "died as it started" in done.stderr.splitlines()[-1]


@slow
def test_the_apex_example_replaces_a_killed_actor_and_prints_its_table(monkeypatch, caplog, capsys):
    """It runs here and forks, since each new process would import torch."""
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setattr(jr, "Collector", functools.partial(jr.Collector, start_method="fork"))
    example = importlib.import_module("cartpole_apex")
    monkeypatch.setattr(example, "KILL_AT", 10)  # the two sides stay within 800 updates, so the end needs a new actor
    monkeypatch.setattr(example, "WARM_UP", 100)
    monkeypatch.setattr(example, "ENV_STEPS", 1)
    monkeypatch.setattr(example, "EVALUATE_EVERY", 800)
    monkeypatch.setattr(sys, "argv", ["apex", "--actors", "1", "--kill", "--updates", "850", "--goal", "501"])
    caplog.set_level(logging.INFO, "jitreplay.collector")
    with torch.random.fork_rng([]), pytest.raises(SystemExit, match="didn't reach 501"):
        example.main()
    assert [line.split()[-1] for line in caplog.text.splitlines() if " total" in line][-1] == "1"
    assert "Mean return" in capsys.readouterr().out
