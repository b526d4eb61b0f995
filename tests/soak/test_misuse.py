"""A slice of `python -m tests.soak.misuse`, proof that it can fail, and the faults that it found."""

import os
import signal

import gymnasium
import numpy as np
import pytest
import torch

import jitreplay as jr
from jitreplay.adapters import sb3
from jitreplay.utils.messages import describe
from tests.helpers import run_python
from tests.soak import calls, calls_extras, calls_sharded, misuse
from tests.soak.calls_table import Call
from tests.soak.calls_values import WRONG


def wrong(name, good=None):
    return WRONG[name](good)


def test_every_public_call_has_an_entry():
    entries = [*misuse.table(), *calls_sharded.ON_RAY]
    assert misuse.missing(entries) == []
    gone = ["Mix.shares=", "ReplayBuffer.get", "classic.SumTree", "cli.info", "gae"]
    assert misuse.missing([call for call in entries if call.name not in gone]) == gone


@pytest.mark.slow
def test_a_slice_of_the_sweep_finds_no_fault():
    names = "add", "update_priorities", "get", "assign"
    entries = [call for call in calls.CALLS if str(call) in [f"ReplayBuffer.{name}" for name in names]]
    values = ["None", "nan", "text", "list in itself", "huge list", "huge broadcast", "unissued ids", "one item fewer"]
    outcomes = list(misuse.sweep(entries, values))
    assert [each for each in outcomes if each.kind == "FAULT"] == []
    assert sum(each.kind == "refused" for each in outcomes) > 100


class Faulty:
    def __init__(self):
        self.calls = 0

    def run(self, value):
        if value is None:
            os.kill(os.getpid(), signal.SIGKILL)
        while value == 0:
            pass
        self.calls += value == -1
        return np.ones(value) if value == 2**31 - 1 else jr.SumTree(value)


@pytest.mark.slow
def test_the_sweep_reports_each_kind_of_fault_and_goes_on():
    outcomes = misuse.sweep([Call("Faulty.run", {"value": 1}, Faulty)], ["None", "0", "-1", "2**31-1", "text"], 0.5)
    found = {each.value: f"{each.kind}: {each.detail}" for each in outcomes}
    assert found["None"] == "FAULT: it crashed, with exit code -9"
    assert found["0"] == "FAULT: it hung"
    assert found["-1"] == "FAULT: it changed its object"
    assert found["2**31-1"].startswith("FAULT")
    assert "MemoryError" in found["2**31-1"]
    assert found["text"] == "refused: capacity must be a whole number, not 'text'"


@pytest.mark.parametrize("name", ["list in itself", "deep list", "deep tuple", "huge list", "dict in itself"])
def test_a_message_shows_only_the_start_of_an_endless_value(name):
    assert len(text := describe(wrong(name))) == 80
    assert text.endswith("...")


@pytest.mark.parametrize("value", [(), (1,), [1, ("a", None)], {"a": [1.5], 2: {}}, np.ones(2), "text"])
def test_a_message_shows_a_small_value_whole(value):
    assert describe(value) == repr(value)


@pytest.mark.parametrize("value", ["huge range", "huge broadcast", "huge expanded tensor"])
def test_a_value_that_only_looks_small_is_refused_by_its_size(value):
    with pytest.raises(MemoryError, match="ids, with 1,0.* items, needs about"):
        calls.buffer().get(wrong(value, calls.IDS))


@pytest.mark.slow
def test_a_limit_on_the_address_space_counts_as_the_memory():
    code = """
        import resource, jitreplay as jr
        size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (size + 2**28, -1))
        for make in (jr.SumTree, jr.Scenarios):
            try:
                make(10**8)
            except MemoryError as error:
                print(error)
    """
    assert run_python(code).count("needs about") == 2


def test_integers_that_numpy_calls_long_long_reach_torch():
    buffer = jr.ReplayBuffer(1)
    buffer.add(big=2**63, small=np.longlong(3))
    assert [value.numpy().tolist() for value in buffer.sample(1).values()] == [[2**63], [3]]


def test_a_bad_device_is_refused_before_the_draw():
    memories = [jr.classic.ReplayMemory(64, seed=0) for _ in range(2)]
    for memory in memories:
        for i in range(64):
            memory.push(i)
    for device in (True, torch.float16, "nowhere"):
        with pytest.raises((TypeError, ValueError), match="device"):
            memories[0].sample(8, device)
    assert torch.equal(*(memory.sample(8)[0] for memory in memories))


def test_an_iterators_beta_is_checked_when_it_is_set():
    batches = calls.buffer().batches(2, beta=0.5)
    with pytest.raises(TypeError, match="beta must be a number"):
        batches.beta = "high"
    assert batches.beta == 0.5


def load_torchrl(**changes):
    buffer = calls_extras._torchrl()
    buffer.load_state_dict(buffer.state_dict() | changes)


BOX = gymnasium.spaces.Box(0, 1)
REFUSALS = {
    "device must be a name": lambda: jr.ReplayBuffer(1, device=wrong("deep list")),
    "beta=an integer of": lambda: calls.buffer().sample(1, 10**5000),
    "gamma must be a number": lambda: jr.NStep(1, np.timedelta64(1, "ns")),
    "gamma must be a number or a regular array": lambda: jr.NStep(1, torch.ones((), device="meta")),
    "or holds itself": lambda: jr.ReplayBuffer(1).extend(obs=wrong("dict in itself")),
    "nests more than 16": lambda: jr.classic.ReplayMemory(1).push(wrong("dict in itself")),
    "no NUL": lambda: jr.load("a\0b"),
    "output must be one of": lambda: calls.buffer().reader(output=np.ones(2)),
    "a slice of slots": lambda: jr.SumTree(4)[::0],
    "errors must be real numbers": lambda: jr.sequence_priority(np.ones((1, 2), complex)),
    "a plain, dense tensor": lambda: jr.sequence_priority(torch.ones(1, 2).to_sparse()),
    "must be a Field, Frames": lambda: jr.ReplayBuffer.from_env(calls_extras.cartpole(), 1, {"obs": np.ones(2)}),
    "selects no rows": lambda: calls.buffer().sample(2)[0.5],
    "an index must be a plain": lambda: calls.buffer().sample(2)[torch.tensor([0], device="meta")],
    "takes names": lambda: calls.buffer().sample(2).unpack(["obs", "action"]),
    "a batch of this size": lambda: jr.mix({"a": (calls.buffer(), 1)}).sample(wrong("huge pair")),
    "a batch of shape": lambda: calls.buffer(views=[jr.Sequence(4, edges="pad")]).sample(wrong("huge pair")),
    "field 'obs.obs.obs' nests": lambda: jr.datasets.from_arrays(wrong("dict in itself")),
    "opened as an HDF5 file": lambda: jr.datasets.from_d4rl(__file__),
    "nests over 64 deep": lambda: jr.plots.ages(calls.buffer(), wrong("list in itself")),
    "observation_space must be": lambda: sb3.ReplayBuffer(1, (3,), BOX),
    "gamma must be finite": lambda: sb3.ReplayBuffer(1, BOX, BOX, gamma=-1),
    "must be a VecNormalize": lambda: sb3.ReplayBuffer(1, BOX, BOX).sample(1, 0.4),
    "the state's time": lambda: load_torchrl(time=-1),
}


@pytest.mark.parametrize("words", REFUSALS)
def test_a_wrong_value_is_refused_in_the_librarys_words(words):
    with pytest.raises((ValueError, TypeError, IndexError, OSError), match=words) as caught:
        REFUSALS[words]()
    assert misuse.complaint(caught.value) is None
