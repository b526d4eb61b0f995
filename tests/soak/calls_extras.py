"""One good call of everything that needs an extra, other than Ray."""

import os
import pickle
from functools import cache, partial
from pathlib import Path
from typing import Any

import gymnasium
import h5py
import matplotlib.pyplot as plt
import minari  # noqa: F401 (once, and not again in each child)
import numpy as np
import torch
from matplotlib.figure import Figure
from tensordict import TensorDict

import jitreplay as jr
from jitreplay.adapters import sb3, torchrl
from tests.adapters.test_pettingzoo import Relay, recording, two
from tests.datasets import robots
from tests.soak.calls import ERRORS, IDS, buffer, new_folder, steps
from tests.soak.calls_table import Call, plain, state_of

cartpole = partial(gymnasium.make, "CartPole-v1", disable_env_checker=True)

_ARRAYS = {"observations": np.ones((4, 3)), "actions": np.ones(4, int), "rewards": np.ones(4)}
_ARRAYS |= {"next_observations": np.ones((4, 3)), "terminals": np.arange(4) == 3, "timeouts": np.zeros(4, bool)}
_SPACES = {"observation_space": gymnasium.spaces.Box(-1, 1, (3,)), "action_space": gymnasium.spaces.Discrete(2)}
_SB3_STEP = {"obs": np.ones((2, 3)), "next_obs": np.ones((2, 3)), "action": np.ones(2, int), "reward": np.ones(2)}
_SB3_STEP |= {"done": np.array([True, False]), "infos": [{}, {}]}


def _hdf5() -> str:
    if not os.path.exists("steps.hdf5"):
        with h5py.File("steps.hdf5", "w") as file:
            file.update(_ARRAYS)
    return "steps.hdf5"


def _written(name: str, write: Any) -> Path:
    if not os.path.exists(name):
        write(Path(name))
    return Path(name)


_write_lerobot = partial(robots.write_lerobot, version="v3.0")


def _episodes() -> jr.ReplayBuffer:
    (made := jr.ReplayBuffer(8)).extend(steps(4) | {"terminated": np.arange(4) == 3})
    return made


@cache
def _minari() -> Any:
    return jr.datasets.to_minari(_episodes(), f"{new_folder()}-v0")


def _pictures() -> jr.ReplayBuffer:
    (made := jr.ReplayBuffer(24)).extend(obs=np.zeros((24, 8, 8), np.uint8))
    return made


@cache
def _axes() -> Any:
    return Figure().subplots()


def _plot(name: str, subject: Any = buffer, **given: Any) -> Call:
    return Call(f"plots.{name}", lambda made: {"buffer": made, "ax": _axes(), **given}, subject, lambda _: plt.close())


def _collector(buffer: Any = None) -> jr.Collector:
    return jr.Collector(cartpole, lambda obs: 0, buffer, num_workers=0, steps=8, log_every=None)


def _collect(collector: jr.Collector) -> None:
    with collector:
        collector.collect(2)


def _in_a_worker() -> None:
    jr.Collector(cartpole, lambda obs: jr.current_worker().id, None, num_workers=0, steps=1).run()


def _play(env: Any) -> None:
    env.reset(seed=0)
    env.step(0)


def _play_agents(env: Any) -> None:
    env.reset(seed=0)
    env.step({"a": 0, "b": 0})


def _agents_env() -> Any:
    (env := recording(Relay(dict.fromkeys("ab", (0, -1))))[0]).reset()
    return env


def _sb3() -> Any:
    made = sb3.ReplayBuffer(32, **_SPACES, device="cpu", n_envs=2, sampler=jr.Prioritized(), seed=0)
    for _ in range(12):
        made.add(**_SB3_STEP)
    made.watched = made.buffer
    return made


def _sb3_state(made: Any) -> Any:
    return made.pos, made.full, state_of(made.buffer)


def _model_arguments(name: str) -> dict[str, Any]:
    env = cartpole() if name == "PrioritizedDQN" else gymnasium.make("Pendulum-v1")
    return {"policy": "MlpPolicy", "env": env, "buffer_size": 32, "device": "cpu", "policy_kwargs": {"net_arch": [2]}}


@cache
def _model(name: str) -> Any:
    return getattr(sb3, name)(**_model_arguments(name)).learn(8)


def _saved_buffer(model: Any) -> dict[str, Any]:
    with open("buffer.pkl", "wb") as file:
        pickle.dump(model.replay_buffer, file)
    return {"path": "buffer.pkl"}


def _algorithm(name: str) -> list[Call]:
    """Only what the adapter adds is replaced: the other arguments are Stable-Baselines3's own."""
    full, own = f"adapters.sb3.{name}", {"subject": partial(_model, name)}
    own["state"] = lambda model: _sb3_state(model.replay_buffer)
    exponents = ("alpha", "beta", "final_beta") if name == "PrioritizedDQN" else ()  # one base class takes them
    return [
        Call(full, lambda _: _model_arguments(name), then=lambda model: model.current_beta, only=exponents),
        Call(f"{full}.train", {"gradient_steps": 1, "batch_size": 2}, only=("batch_size",), **own),
        Call(f"{full}.load_replay_buffer", _saved_buffer, only=(), **own),
    ]


def _tensordict() -> Any:
    flags = {name: torch.zeros(24, 1, dtype=torch.bool) for name in ("done", "terminated")}
    following = {"observation": torch.ones(24, 3), "reward": torch.ones(24, 1), **flags}
    return TensorDict({"observation": torch.ones(24, 3), "next": following}, [24])


def _torchrl() -> Any:
    made = torchrl.ReplayBuffer(32, batch_size=2, sampler=jr.Prioritized(), td_error="absolute", seed=0)
    made.extend(_tensordict())
    made.watched = made.buffer
    return made


def _dumped(made: Any) -> dict[str, Any]:
    made.dumps(path := new_folder())
    return {"path": path}


def _fill_torchrl(made: Any) -> None:
    made.extend(_tensordict())
    made.sample(2)


_of_collector = partial(Call, subject=_collector, state=lambda made: (repr(made), made._version))
_of_sb3 = partial(Call, subject=_sb3, state=_sb3_state)
_of_torchrl = partial(Call, subject=_torchrl, state=lambda made: (made.write_count, state_of(made.buffer)))
_SB3, _TORCHRL = "adapters.sb3.ReplayBuffer", "adapters.torchrl.ReplayBuffer"

CALLS = [
    Call("ReplayBuffer.from_env", lambda _: {"env": cartpole(), "capacity": 8, "ends": jr.Ends(), "num_envs": None}),
    Call(
        "ReplayBuffer.from_env",
        lambda _: {"env": cartpole(), "capacity": 8, "fields": {"obs": jr.Frames()}},
        only=(),
        inside=("fields",),
        note="fields",
    ),
    Call("record", lambda made: {"env": cartpole(), "buffer": made}, lambda: jr.ReplayBuffer(8), _play, state=type),
    Call("ReplayBuffer.from_env", lambda _: {"env": two(), "capacity": 8, "ends": jr.Ends()}, note="agents"),
    Call(
        "record", lambda made: {"env": two(), "buffer": made}, lambda: recording(two())[1], _play_agents, note="agents"
    ),
    Call(
        "ParallelRecorder.step",
        {"actions": {"a": 0, "b": 0}, "value": {"a": 0.5, "b": 0.5}},
        _agents_env,
        state=lambda env: len(env._buffer),
        inside=("actions", "value"),
    ),
    Call("Batch.to_tensordict", None, lambda: buffer().sample(2)),
    Call(
        "Collector",
        lambda _: {"make_env": cartpole, "policy": lambda obs: 0, "buffer": jr.ReplayBuffer(8), "num_workers": 0},
        then=_collect,
    ),
    _of_collector("Collector.collect", {"steps": 2}),
    _of_collector("Collector.update_policy", {"weights": {"w": np.ones(2)}}, inside=("weights",)),
    *(_of_collector(f"Collector.{name}") for name in "wait start run stats table close".split()),
    Call("current_worker", stops_at="works only in", subject=_in_a_worker),
    Call("datasets.from_arrays", {"source": _ARRAYS, "num_envs": None, "ends": jr.Ends()}, inside=("source",)),
    Call(
        "datasets.from_arrays",
        {"source": _ARRAYS, "names": {"obs": "observations"}, "fields": {"obs": jr.Field(3)}},
        only=(),
        inside=("names", "fields"),
        note="names",
    ),
    Call("datasets.from_d4rl", lambda _: {"source": _hdf5()}),
    Call("datasets.from_minari", lambda _: {"source": _minari()}),
    Call(
        "datasets.from_arrays",
        {"source": _ARRAYS, "episode_ends": [1, 4], "fields": {"timeouts": None}},
        inside=("source", "episode_ends", "fields"),
        note="demonstrations",
    ),
    Call("datasets.from_zarr", lambda _: {"source": _written("steps.zarr", robots.write_zarr)}),
    Call("datasets.from_robomimic", lambda _: {"source": _written("demos.hdf5", robots.write_robomimic)}),
    Call(
        "datasets.from_lerobot",
        lambda _: {"path": _written("lerobot", _write_lerobot), "episodes": [0, 1], "resize": (8, 8)},
        inside=("episodes", "resize"),
    ),
    Call("datasets.to_minari", lambda made: {"buffer": made, "dataset_id": f"{new_folder()}-v0"}, _episodes),
    *(_plot(name) for name in ("priorities", "coverage", "returns")),
    _plot("ages", samples=IDS),
    _plot("frames", _pictures, ids=IDS),
    Call(_SB3, {"buffer_size": 8, **_SPACES, "n_envs": 2}, then=lambda made: (made.add(**_SB3_STEP), made.sample(2))),
    _of_sb3(f"{_SB3}.add", _SB3_STEP, inside=("infos",)),
    _of_sb3(f"{_SB3}.sample", {"batch_size": 2}),
    _of_sb3(f"{_SB3}.sample_weighted", {"batch_size": 2}),
    _of_sb3(f"{_SB3}.update_priorities", {"ids": IDS, "errors": ERRORS}),
    *plain(_SB3, _sb3, "end_episode reset", state=_sb3_state),
    *(call for name in ("PrioritizedDQN", "PrioritizedSAC", "PrioritizedTD3") for call in _algorithm(name)),
    Call(_TORCHRL, {"capacity": 32, "sampler": jr.Uniform(), "views": []}, then=_fill_torchrl),
    _of_torchrl(f"{_TORCHRL}.add", lambda _: {"data": _tensordict()[0]}),
    _of_torchrl(f"{_TORCHRL}.extend", lambda _: {"data": _tensordict()}),
    _of_torchrl(f"{_TORCHRL}.update_priority", {"index": torch.tensor(IDS), "priority": torch.tensor(ERRORS)}),
    _of_torchrl(
        f"{_TORCHRL}.update_tensordict_priority",
        {"data": TensorDict({"index": torch.tensor(IDS), "td_error": torch.tensor(ERRORS)}, [3])},
    ),
    _of_torchrl(f"{_TORCHRL}.load_state_dict", lambda made: {"state": made.state_dict()}, inside=("state",)),
    _of_torchrl(f"{_TORCHRL}.append_transform", {"transform": lambda data: data}),
    _of_torchrl(f"{_TORCHRL}.insert_transform", {"index": 0, "transform": lambda data: data}),
    _of_torchrl(f"{_TORCHRL}.__getitem__", {"index": [0, 1]}),
    _of_torchrl(f"{_TORCHRL}.__setitem__", lambda _: {"index": [0, 1], "data": _tensordict()[:2]}),
    _of_torchrl(f"{_TORCHRL}.set_at_", {"key": "observation", "value": np.zeros((2, 3)), "index": [0, 1]}),
    _of_torchrl(f"{_TORCHRL}.set_", {"key": "observation", "value": np.zeros((24, 3))}),
    *(_of_torchrl(f"{_TORCHRL}.{name}", lambda _: {"data": _tensordict()}) for name in ("update_", "write_all")),
    *(_of_torchrl(f"{_TORCHRL}.{name}", lambda _: {"path": new_folder()}) for name in ("dumps", "save")),
    *(_of_torchrl(f"{_TORCHRL}.{name}", _dumped) for name in ("loads", "load")),
    _of_torchrl(f"{_TORCHRL}.share", only=(), stops_at="other processes can't write"),
    *(_of_torchrl(f"{_TORCHRL}.{name}") for name in ("sample", "empty", "state_dict", "read_all_in_order")),
]
