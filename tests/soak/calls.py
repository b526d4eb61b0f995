"""One good call of everything that needs only numpy and torch."""

import contextlib
import io
import itertools
import os
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import jitreplay as jr
from jitreplay.diagnostics import cli
from tests.soak.calls_table import Call, plain, state_of, use

IDS, ERRORS = np.array([20, 21, 23]), np.array([0.5, 1.0, 2.0], np.float32)
STEP = {"obs": np.ones(3, np.float32), "action": 1, "reward": 1.0, "next_obs": np.ones(3, np.float32)}
STEP |= {"terminated": False, "truncated": False}
OPTIONS = {"sampler": jr.Uniform(), "views": [], "device": "cpu", "transfer": "auto", "output": "torch"}
OPTIONS |= {"track_coverage": False, "seed": 0}

_numbers = itertools.count()


def new_folder() -> str:
    return f"folder-{os.getpid()}-{next(_numbers)}"


def steps(*lead: int, step: dict[str, Any] = STEP) -> dict[str, Any]:
    return {name: np.broadcast_to(value, (*lead, *np.shape(value))).copy() for name, value in step.items()}


def buffer(**options: Any) -> jr.ReplayBuffer:
    """Two envs that hold the ids 8 to 23, so 0 is stale. One episode of each is held whole."""
    options = {"sampler": jr.Prioritized(), "track_coverage": True, "seed": 0} | options
    made, columns = jr.ReplayBuffer(16, num_envs=2, **options), steps(12, 2)
    columns["terminated"][[5, 9]] = True
    made.extend(columns, priority=np.arange(1, 25).reshape(12, 2) / 24)
    return made


def _handle(make: Callable[[jr.ReplayBuffer], Any]) -> Any:
    handle = make(owner := buffer())
    handle.watched = handle if isinstance(handle, jr.BufferReader) else owner
    return handle


def _batches() -> Any:
    batches = (owner := buffer()).batches(2, prefetch=0)
    batches.watched = owner
    return batches


def saved() -> str:
    if not os.path.exists("saved"):
        buffer().save("saved")
    return "saved"


def _fill(made: jr.ReplayBuffer, step: dict[str, Any] = STEP) -> None:
    with made:
        made.extend(steps(4, *[made.num_envs] * bool(made.num_envs), step=step))
        use(made)


def fill_as(option: str, step: dict[str, Any] = STEP, wrap: Callable[[Any], Any] = lambda each: each) -> Any:
    """Uses a choice in a buffer."""
    return lambda choice: _fill(jr.ReplayBuffer(8, **{option: wrap(choice)}), step)


class _Returning(jr.CustomSampler):
    """Returns what it is told to."""

    prioritized = True
    ids: Any = IDS
    values: Any = ERRORS

    def masses(self, steps: jr.Candidates, ids: Any) -> Any:
        return self.values

    def draw(self, steps: jr.Candidates, n: int, rng: Any) -> Any:
        self.steps = steps
        return self.ids


class _Results:
    """Samples once, with this result from one of a custom sampler's methods."""

    def __init__(self) -> None:
        self.buffer = buffer(sampler=_Returning())

    def masses(self, values: Any, ids: Any = IDS) -> jr.Batch:
        vars(self.buffer.sampler).update(values=values, ids=ids)
        return self.buffer.sample(len(IDS))

    def draw(self, ids: Any) -> jr.Batch:
        return self.masses(ERRORS, ids)


def _candidates() -> jr.Candidates:
    buffer(sampler=(sampler := _Returning())).sample(len(IDS))
    return sampler.steps


def _goal_reward(achieved: Any, desired: Any, **_: Any) -> Any:
    return (achieved == desired).astype(np.float32)


def _rollout(finished: bool = False) -> jr.RolloutBuffer:
    made = jr.RolloutBuffer(4, 2, seed=0)
    for _ in range(3):
        made.add(steps(2), value=np.ones(2))
    if finished:
        made.finish(np.ones(2), gamma=0.9, lam=0.9)
    return made


def _tree() -> jr.SumTree:
    tree = jr.SumTree(24, seed=0)
    tree.update(IDS, ERRORS)
    return tree


def _mix() -> jr.Mix:
    return jr.mix({"a": (buffer(), 0.5), "b": (buffer(), 0.5)}, seed=0)


def _mix_state(mix: jr.Mix) -> Any:
    return mix.state_dict(), [state_of(source) for source in mix.sources.values()]


def _classic(kind: Any, add: Callable[[Any], Any]) -> Any:
    made = kind(8, seed=0)
    for _ in range(4):
        add(made)
    return made


_RAINBOW = {"capacity": 32, "obs_shape": (2, 3, 3), "device": "cpu", "n_step": 2, "gamma": 0.9}
_RAINBOW_STEP = {"obs": np.ones((2, 3, 3)), "action": 0, "reward": 1.0, "next_obs": np.ones((2, 3, 3)), "done": True}


def _rainbow() -> Any:
    made = jr.classic.PrioritizedReplayBuffer(**_RAINBOW, seed=0)
    for _ in range(24):
        made.add(**_RAINBOW_STEP)
    made.watched = made._buffer
    return made


def _classic_state(made: Any) -> Any:
    return len(made), state_of(made._tuples.buffer), state_of(getattr(made, "_tree", None))


def _command(name: str, path: Any) -> None:
    """It must exit with 0, or with 1 after one line on standard error."""
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()) as errors:
        status = cli.main([name, path])
    assert status == errors.getvalue().count("\n") <= (path != "saved"), errors.getvalue()


def writing(owner: str, subject: Callable[[], Any], **options: Any) -> list[Call]:
    call = partial(Call, subject=subject, **options)
    return [
        call(f"{owner}.add", steps(2)),
        call(f"{owner}.extend", steps(3, 2)),
        *plain(owner, subject, "end_episode", **options),
        *(call(f"{owner}.{name}", stops_at="use add(") for name in ("append", "push", "store")),
    ]


def looping(owner: str, subject: Callable[[], Any], **options: Any) -> list[Call]:
    call = partial(Call, subject=subject, **options)
    return [
        call(f"{owner}.batches", {"size": 2, "prefetch": 1}, then=lambda made: (next(made, None), made.close())),
        call(f"{owner}.dataset", {"batch_size": 2}, then=lambda made: use(iter(made))),
    ]


def _reading(owner: str, subject: Callable[[], Any]) -> list[Call]:
    return [
        Call(f"{owner}.sample", {"n": (2, 2)}, subject, inside=("n",)),
        *looping(owner, subject),
        Call(f"{owner}.update_priorities", {"ids": IDS, "errors": ERRORS}, subject),
        *(Call(f"{owner}.{name}", {"ids": IDS}, subject) for name in ("get", "masses", "sample_counts")),
        Call(f"{owner}.episode", {"i": 0}, subject),
        Call(f"{owner}.views=", {"value": [jr.NStep(2, 0.9)]}, subject, inside=("value",)),
        Call(f"{owner}.beta=", {"value": 0.5}, subject),
        *plain(owner, subject, "ids episodes stats close"),
    ]


_GOALS = STEP | {"achieved_goal": 0, "next_achieved_goal": 1, "desired_goal": 1}
_TEXTS = ("text", "empty text", "long text", "text with NUL")
_FIELDS = {"obs": jr.Field(3), "action": jr.Field((), "int64")}
_ITEMS = (np.ones(3), 1, np.ones(3), 1.0, False)
_DQN = {"s": np.ones(3), "a": 1, "r": 1.0, "s_": np.ones(3), "a_": 1, "d": False}
_GAE = {name: np.ones((3, 2)) for name in ("rewards", "values", "next_values")}
_GAE |= {"terminated": np.zeros((3, 2), bool), "truncated": np.zeros((3, 2), bool), "gamma": 0.9, "lam": 0.9}

_writer = partial(_handle, lambda owner: owner.writer())
_reader = partial(_handle, lambda owner: owner.reader(seed=0))
_scenarios = partial(jr.Scenarios, 8, seed=0)
_dqn = partial(_classic, jr.classic.DQNBuffer, lambda made: made.store(**_DQN))
_memory = partial(_classic, jr.classic.ReplayMemory, lambda made: made.store(_ITEMS))
_transitions = partial(_classic, jr.classic.TransitionMemory, lambda made: made.push(*_ITEMS))
_classic_tree = partial(_classic, jr.classic.SumTree, lambda made: made.add(1.0, _ITEMS))
_of_mix = partial(Call, subject=_mix, state=_mix_state)
_of_classic = partial(Call, state=_classic_state)
_of_rainbow = partial(Call, subject=_rainbow)
_as_obs = partial(fill_as, "fields", wrap=lambda spec: {"obs": spec})
_as_view = partial(fill_as, "views", wrap=lambda view: [view])


def _batch() -> jr.Batch:
    return buffer().sample(3)


def _batch_state(batch: jr.Batch) -> Any:
    return [value.tobytes() for value in batch.numpy().unpack(*batch, "ids", "weights")]


CALLS = [
    Call("ReplayBuffer", {"capacity": 8, "fields": _FIELDS}, then=_fill, inside=("fields",)),
    *writing("ReplayBuffer", buffer),
    Call("ReplayBuffer.add", STEP, lambda: jr.ReplayBuffer(8), note="the first"),
    Call("ReplayBuffer.extend", steps(3), lambda: jr.ReplayBuffer(8), note="the first"),
    Call(
        "ReplayBuffer.add",
        steps(2) | {"where": np.array([True, False]), "priority": np.ones(2)},
        lambda: buffer(fields={"obs": jr.Frames(3)}, views=[jr.NStep(2, 0.9)]),
        only=("obs", "next_obs", "where", "priority"),
        note="frames and a mask",
    ),
    *_reading("ReplayBuffer", buffer),
    *(
        Call("ReplayBuffer.sample", {"n": 2}, partial(buffer, **options), note=note)
        for note, options in {
            "no replacement": {"sampler": jr.Uniform(replace=False), "output": "numpy"},
            "ranked": {"sampler": jr.Ranked(), "transfer": "copy"},
            "epochs": {"sampler": jr.Epochs()},
            "windows": {"views": [jr.Sequence(2, edges="pad")]},
        }.items()
    ),
    Call("ReplayBuffer.assign", {"ids": IDS, "reward": ERRORS}, buffer),
    Call("ReplayBuffer.reader", OPTIONS, buffer),
    Call("ReplayBuffer.save", lambda _: {"path": new_folder()}, buffer),
    Call("ReplayBuffer.load_state_dict", lambda made: {"state": made.state_dict()}, buffer, inside=("state",)),
    *plain("ReplayBuffer", buffer, "writer clear state_dict compiled"),
    Call(
        "load",
        lambda _: (
            {"path": saved(), "capacity": 16, "fields": None, "num_envs": 2, "ends": jr.Ends(), "storage": jr.Heap()}
            | {"rate_limit": None}
            | OPTIONS
        ),
    ),
    *writing("BufferWriter", _writer),
    *plain("BufferWriter", _writer, "close"),
    *_reading("BufferReader", _reader),
    *plain("Batches", _batches, "close"),
    Call("Batches.beta=", {"value": 0.5}, _batches),
    # A batch's leaves may be anything, as they are after a pytree's map.
    Call("Batch", {"fields": {"x": ERRORS}, "ids": IDS, "weights": ERRORS}, then=list, only=("fields",)),
    Call("Batch.__getitem__", {"key": np.array([0, 1])}, _batch, state=_batch_state),
    Call("Batch.__getitem__", {"key": np.array([0, 1])}, lambda: _batch().numpy(), state=_batch_state, note="numpy"),
    Call("Batch.__contains__", {"name": "obs"}, _batch, state=_batch_state),
    Call("Batch.unpack", {"names": ("obs",)}, _batch, state=_batch_state, inside=("names",)),
    Call("Batch.to", {"device": "cpu"}, _batch, repr, state=_batch_state),
    *plain("Batch", _batch, "numpy", state=_batch_state),
    Call("Field", {"shape": (3,)}, then=_as_obs(), inside=("shape",)),
    Call("Frames", {"stack": 3, "compress": True}, then=_as_obs()),
    Call("Ends", then=lambda ends: use(buffer(ends=ends, views=[jr.NStep(2, 0.9)]))),
    *(Call(name, then=fill_as("sampler")) for name in ("Uniform", "Prioritized", "Ranked", "Epochs")),
    *(
        Call(f"CustomSampler.{name}", given, _Results, state=lambda made: made.buffer.stats(), only=tuple(given))
        for name, given in (("masses", {"values": ERRORS}), ("draw", {"ids": IDS}))
    ),
    Call("Candidates.at", {"positions": np.arange(3)}, _candidates, state=len),
    *(Call(f"Candidates.{name}", {"ids": IDS}, _candidates, state=len) for name in ("positions", "ages", "priorities")),
    Call("NStep", {"n": 2, "gamma": 0.9}, then=_as_view()),
    Call("Sequence", {"length": 2, "edges": "pad"}, then=_as_view()),
    Call("Hindsight", {"reward_fn": _goal_reward, "terminated_fn": None, "ratio": 1}, then=_as_view(_GOALS)),
    Call("Heap", then=fill_as("storage")),
    Call("Shared", {"folder": "."}, then=fill_as("storage")),
    Call("Mapped", lambda _: {"path": new_folder()}, then=fill_as("storage")),
    Call("RateLimit", {"samples_per_insert": 1, "min_size": 1, "tolerance": 64}),
    Call("sequence_priority", {"errors": np.ones((2, 3))}),
    Call("sequence_priority", lambda _: {"errors": _batch().obs, "mask": np.ones((3, 3), bool)}, note="tensors"),
    Call("gae", _GAE),
    Call("audit", lambda made: {"buffer": made}, buffer),
    Call("SumTree", {"capacity": 8}),
    Call("SumTree.update", {"slots": IDS, "values": ERRORS}, _tree),
    Call("SumTree.__getitem__", {"slots": IDS}, _tree),
    Call("SumTree.find", {"masses": ERRORS}, _tree),
    Call("SumTree.sample", {"n": 2}, _tree),
    *plain("SumTree", _tree, "compiled"),
    Call("Scenarios", {"count": 8, "shard": (0, 2)}, inside=("shard",)),
    Call("Scenarios.load_state_dict", lambda made: {"state": made.state_dict()}, _scenarios, inside=("state",)),
    *plain("Scenarios", _scenarios, "counts coverage seen unseen state_dict"),
    Call("mix", lambda made: {"sources": {"a": (made, 1.0)}}, buffer, inside=("sources",)),
    Call("Mix", lambda made: {"sources": {"a": (made, 1.0)}}, buffer),
    _of_mix("Mix.sample", {"n": 4}),
    _of_mix("Mix.update_priorities", {"ids": IDS, "errors": ERRORS}),
    _of_mix("Mix.split", {"ids": IDS}),
    _of_mix("Mix.shares=", {"value": {"a": 1.0, "b": 0.0}}, inside=("value",)),
    _of_mix("Mix.load_state_dict", lambda made: {"state": made.state_dict()}, inside=("state",)),
    _of_mix("Mix.get", {"ids": IDS}),
    *plain("Mix", _mix, "state_dict stats", state=_mix_state),
    *looping("Mix", _mix, state=_mix_state),
    Call("RolloutBuffer", {"steps": 4, "num_envs": 2}),
    Call("RolloutBuffer.add", steps(2) | {"value": np.ones(2)}, _rollout),
    Call("RolloutBuffer.add", steps(2) | {"value": np.ones(2)}, lambda: jr.RolloutBuffer(4, 2), note="the first"),
    Call("RolloutBuffer.finish", {"next_values": np.ones(2), "gamma": 0.9, "lam": 0.9}, _rollout),
    Call("RolloutBuffer.minibatches", {"size": 2}, partial(_rollout, True)),
    Call("RolloutBuffer.minibatches", {"size": 2, "length": 2}, partial(_rollout, True), note="windows"),
    Call("RolloutBuffer.load_state_dict", lambda made: {"state": made.state_dict()}, _rollout, inside=("state",)),
    *plain("RolloutBuffer", _rollout, "end_episode clear batch state_dict close"),
    Call("classic.DQNBuffer", {"maxlen": 8}, then=lambda made: (made.store(**_DQN), made.sample(1))),
    _of_classic("classic.DQNBuffer.store", _DQN, _dqn),
    _of_classic("classic.DQNBuffer.sample", {"batch_size": 2}, _dqn),
    Call("classic.ReplayMemory", {"capacity": 8}, then=lambda made: (made.store(_ITEMS), made.sample(1))),
    _of_classic("classic.ReplayMemory.store", {"transition": _ITEMS}, _memory),
    _of_classic("classic.ReplayMemory.push", {"transition": _ITEMS}, _memory, inside=("transition",)),
    _of_classic(
        "classic.ReplayMemory.push",
        {"transition": _ITEMS[-2:]},
        partial(jr.classic.ReplayMemory, 8),
        inside=("transition",),
        note="the first",
    ),
    _of_classic("classic.ReplayMemory.sample", {"batchsize": 2}, _memory),
    Call("classic.TransitionMemory", {"capacity": 8}, then=lambda made: (made.push(*_ITEMS), made.sample(1))),
    _of_classic("classic.TransitionMemory.push", {"transition": _ITEMS}, _transitions, inside=("transition",)),
    _of_classic("classic.TransitionMemory.sample", {"batch_size": 2}, _transitions),
    Call("classic.PrioritizedReplayBuffer", _RAINBOW, then=lambda made: (made.add(**_RAINBOW_STEP), made.sample(1))),
    _of_rainbow("classic.PrioritizedReplayBuffer.add", _RAINBOW_STEP),
    _of_rainbow("classic.PrioritizedReplayBuffer.sample", {"batch_size": 2}),
    _of_rainbow("classic.PrioritizedReplayBuffer.update_priorities", {"indices": IDS, "priorities": ERRORS}),
    Call("classic.SumTree", {"capacity": 8}, then=lambda made: (made.add(1.0, _ITEMS), made.sample(1))),
    _of_classic("classic.SumTree.add", {"p": 1.0, "experience": _ITEMS}, _classic_tree, inside=("experience",)),
    _of_classic("classic.SumTree.update", {"tree_idx": 8, "p": 1.0}, _classic_tree),
    _of_classic("classic.SumTree.get_leaf", {"value": 1.0}, _classic_tree),
    _of_classic("classic.SumTree.sample", {"batch_size": 2}, _classic_tree),
    *(Call(f"cli.{name}", lambda _: {"path": saved()}, lambda: _command, values=_TEXTS) for name in ("info", "verify")),
]
