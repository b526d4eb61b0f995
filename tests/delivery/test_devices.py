"""What devices and platforms lack, as far as the CPU can show it. The rest needs CUDA."""

import dataclasses
import gc
import multiprocessing
import pickle
import platform
import sys

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import jitreplay as jr
from jitreplay.adapters import sb3, torchrl
from jitreplay.buffer.calls import reader_of
from jitreplay.buffer.replay import parts_of
from jitreplay.delivery.forking import withhold_from_children
from tests.delivery.test_transfers import by_each_transfer, needs_cuda, on_each_device
from tests.helpers import counting, held, refused, run_python

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's madvise")
UNSIGNED = [torch.uint16, torch.uint32, torch.uint64]
ABSENT = "cuda:99"


def add_before_the_version_rises(buffer, **step):
    """Leave the rings as another process's add does after it has published its steps."""
    buffer.add(step)
    reader_of(buffer).table.ring.version[0] -= 1


@on_each_device
@by_each_transfer
def test_a_step_that_a_reader_sees_before_the_version_rises_arrives(device, transfer):
    buffer = counting(9, capacity=4, output="torch", device=device, transfer=transfer)
    buffer.sample(64)
    add_before_the_version_rises(buffer, x=9)
    assert buffer.ids().tolist() == [6, 7, 8, 9]
    batch = buffer.sample(64)
    assert 9 in batch.ids
    assert batch.x.tolist() == batch.ids.tolist()


def test_direct_locks_the_pages_of_such_a_step():
    buffer = jr.ReplayBuffer(8, transfer="direct")
    buffer.add(x=np.zeros(2**16, "u1"))
    buffer.sample(1)
    add_before_the_version_rises(buffer, x=np.ones(2**16, "u1"))
    buffer.ids()
    buffer.sample(1)
    assert any(start < 2**17 <= stop for start, stop in reader_of(buffer).delivery.pages("rows").ranges)


@on_each_device
@by_each_transfer
@pytest.mark.parametrize("views", [[], [jr.NStep(2, 0.5)]], ids=str)
def test_a_compiled_loss_may_change_fields_in_place(device, transfer, views):
    buffer = jr.ReplayBuffer(4, views=views, device=device, transfer=transfer)
    buffer.add(obs=[1.0, 2.0], image=np.full(512, 3.0), action=1, reward=5.0, terminated=True, truncated=False)

    def loss(batch):
        batch.reward.clamp_(-1, 1)
        batch.image.neg_()
        return (batch.reward * batch.terminated * batch.weights + batch.action + batch.obs[:, 1] + batch.ids).sum()

    torch.compiler.reset()
    for batch in (buffer.sample(3), buffer.get([0, 0, 0])):
        assert torch.compile(loss, backend="aot_eager", fullgraph=True)(batch) == 3 * (1 + 1 + 2)
        assert (batch.reward.tolist(), batch.image[:, 0].tolist()) == ([1, 1, 1], [-3, -3, -3])


class Results(TorchDispatchMode):
    """Keeps each operation's name and tensors."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.calls.append((function.__name__, [each for each in tree_leaves((args, result)) if torch.is_tensor(each)]))
        return result


@on_each_device
@pytest.mark.parametrize("transfer", ["direct", "mirror"])
@pytest.mark.parametrize("size", [256, 32768])
def test_the_index_of_a_gather_is_smaller_than_its_batch(device, transfer, size):
    buffer = jr.ReplayBuffer(4, device=device, transfer=transfer)
    buffer.add(obs=np.arange(17.0), action=np.ones(6), next_obs=np.ones(17), terminated=True)
    with Results() as results:
        batch = buffer.sample(size)
    wide = {
        each.data_ptr(): each.nbytes for _, tensors in results.calls for each in tensors if each.dtype == torch.int64
    }
    assert 0 < max(wide.values()) < sum(field.nbytes for field in batch.values()) / 4
    assert batch.obs.unique(dim=0).tolist() == [list(range(17))]
    assert batch.terminated.all()


def unsigned_buffer(dtype, device):
    buffer = jr.ReplayBuffer(2, {"x": jr.Field((), dtype)}, device=device, sampler=jr.Epochs())
    buffer.extend(x=np.array([1, torch.iinfo(dtype).max], np.uint64))
    return buffer


@on_each_device
@pytest.mark.parametrize("dtype", UNSIGNED, ids=str)
def test_rows_of_unsigned_fields_can_be_selected_and_mixed(device, dtype):
    buffer, top = unsigned_buffer(dtype, device), torch.iinfo(dtype).max
    batch, mix = buffer.get([0, 1]), jr.mix({"a": (buffer, 0.5), "b": (unsigned_buffer(dtype, device), 0.5)})
    with Results() as results:
        chosen, mixed = [batch[batch.ids == 1], batch[[1]], batch[1:]], mix.sample(4)
    assert [(each.x.dtype, each.x.tolist()) for each in chosen] == [(dtype, [top])] * 3
    assert (mixed.x.dtype, sorted(mixed.x.tolist())) == (dtype, [1, 1, top, top])
    assert not [name for name, tensors in results.calls if name.startswith("index") and tensors[0].dtype == dtype]


@pytest.mark.parametrize("dtype", UNSIGNED, ids=str)
def test_a_mix_off_the_cpu_indexes_no_unsigned_field(dtype):
    mix = jr.mix({name: (unsigned_buffer(dtype, "meta"), 0.5) for name in "ab"})
    with Results() as results:
        assert mix.sample(4).x.dtype == dtype
    indexed = [tensors[0].dtype for name, tensors in results.calls if name.startswith("index")]
    assert indexed
    assert dtype not in indexed


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_double_precision_is_refused_on_mps_at_the_first_add(dtype):
    buffer = jr.ReplayBuffer(4, {"x": jr.Field((), dtype)}, transfer="copy")
    reader_of(buffer).delivery.device = torch.device("mps")
    with refused(buffer, TypeError, f"'x' is {dtype}, which MPS can't hold"):
        buffer.add(x=1.0)


@pytest.mark.parametrize(
    ("where", "owner", "name", "value"),
    [
        ("ROCm", torch.version, "hip", "6.2"),
        ("Windows", sys, "platform", "win32"),
        ("WSL2", platform, "release", lambda: "5.15.167.4-microsoft-standard-WSL2"),
    ],
)
def test_direct_is_refused_where_a_gpu_has_other_addresses(where, owner, name, value, monkeypatch):
    monkeypatch.setattr(owner, name, value)
    with pytest.raises(ValueError, match=f"addresses on {where}. Use 'copy'"):
        jr.ReplayBuffer(4, device="cuda", transfer="direct")
    assert counting(1, output="torch", transfer="direct").sample(1).x == 0


def in_a_fork(function):
    receiver, sender = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(target=lambda: sender.send(function()))
    child.start()
    sender.close()
    try:
        return receiver.recv()
    finally:
        child.join()


def error_of(call):
    try:
        call()
    except ValueError as error:
        return str(error)
    return None


def withheld(count, device, **options):
    """On the CPU no page is locked, so a sample withholds none."""
    buffer = counting(count, output="torch", device=device, transfer="direct", **options)
    buffer.sample(1)
    if device == "cpu":
        withhold_from_children(reader_of(buffer).table)
    return buffer


@on_linux
@on_each_device
@pytest.mark.parametrize("count", [5, 10**6])
def test_a_fork_gets_no_copy_of_the_pages_that_a_gpu_reads_and_says_so(device, count):
    buffer = withheld(count, device)
    calls = [lambda: buffer.sample(1), lambda: buffer.get([1]), buffer.state_dict, lambda: buffer.reader(device="cpu")]
    rows = reader_of(buffer).table.rows.data
    has_rows, errors = in_a_fork(lambda: (rows.any(), [error_of(call) for call in calls]))
    assert not has_rows
    assert all("storage=Shared()" in error for error in errors)
    buffer.extend(x=np.arange(count, 2 * count))
    batch = buffer.sample(64)
    assert batch.x.tolist() == batch.ids.tolist()


@on_linux
@on_each_device
def test_a_fork_reads_shared_pages_beside_a_gpu(device):
    with withheld(3, device, storage=jr.Shared()) as buffer:
        assert in_a_fork(lambda: held(buffer.reader(output="numpy"))) == [0, 1, 2]


@on_linux
def test_withheld_pages_are_ordinary_again_once_their_buffer_is_gone():
    buffer = withheld(5, "cpu")
    rows = reader_of(buffer).table.rows.data
    buffer.close()
    gc.collect()
    assert in_a_fork(rows.any)


def claim_the_absent_device(buffer, transfer="auto"):
    """It then pickles as it would on a machine that has that device."""
    parts = parts_of(buffer)
    parts.config = dataclasses.replace(parts.config, device=ABSENT, transfer=transfer)


def unpickled_with_a_warning(pickled):
    with pytest.warns(UserWarning, match=f"device='{ABSENT}', which isn't here") as caught:
        opened = pickle.loads(pickled)
    assert len(caught) == 1
    return opened


@pytest.mark.parametrize("transfer", ["auto", "direct", "mirror"])
def test_a_pickle_opens_on_the_cpu_where_its_device_is_absent(transfer):
    buffer = counting(9, output="torch")
    claim_the_absent_device(buffer, transfer)
    opened = unpickled_with_a_warning(pickle.dumps(buffer))
    assert opened.sample(5).x.tolist() == buffer.sample(5).x.tolist()
    assert held(pickle.loads(pickle.dumps(opened))) == list(range(9))


def test_so_does_a_readers():
    with counting(3, output="torch", storage=jr.Shared()) as buffer:
        reader = buffer.reader()
        reader._config = dataclasses.replace(reader._config, device=ABSENT)
        assert held(unpickled_with_a_warning(pickle.dumps(reader))) == [0, 1, 2]


def test_so_does_a_classic_buffers():
    buffer = jr.classic.DQNBuffer(4)
    buffer.store(np.uint8(1), 0, 0, 0, 0, 0)
    claim_the_absent_device(buffer._tuples.buffer)
    vars(buffer)["device"] = buffer._tuples._options["device"] = ABSENT
    opened = unpickled_with_a_warning(pickle.dumps(buffer))
    opened.store(0.5, 0, 0, 0, 0, 0)  # which makes a new buffer inside
    assert (opened.device, sorted(opened.sample(2)[0].tolist())) == ("cpu", [0.5, 1])


def test_so_does_a_memory_of_tensors():
    memory = jr.classic.TransitionMemory(4)
    memory.push(torch.ones(1), None)
    memory._forms[0] = dataclasses.replace(memory._forms[0], device=torch.device(ABSENT))
    assert unpickled_with_a_warning(pickle.dumps(memory)).sample(1) == [(torch.ones(1), None)]


def test_so_do_the_adapters():
    env = gym.make("CartPole-v1")
    adapter = sb3.ReplayBuffer(4, env.observation_space, env.action_space, "cpu")
    adapter.device = torch.device(ABSENT)
    assert unpickled_with_a_warning(pickle.dumps(adapter)).device == torch.device("cpu")
    adapter = torchrl.ReplayBuffer(4)
    claim_the_absent_device(adapter.buffer)
    adapter.storage.device = ABSENT
    assert unpickled_with_a_warning(pickle.dumps(adapter)).storage.device == "cpu"


@needs_cuda
def test_a_pickle_from_a_gpu_opens_in_a_process_that_sees_none(tmp_path):
    (tmp_path / "buffer").write_bytes(pickle.dumps(counting(3, output="torch", device="cuda")))
    code = "import pickle, sys; print(pickle.load(open(sys.argv[1], 'rb')).get([2]).x)"
    assert run_python(code, tmp_path / "buffer", CUDA_VISIBLE_DEVICES="") == "tensor([2])"
