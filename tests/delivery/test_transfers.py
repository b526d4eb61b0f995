"""Every transfer gives the batch that the CPU gives. It all runs with the CPU as the device, and on CUDA too."""

import copy
import io
import pickle
import threading

import numpy as np
import pytest
import torch
import torch._lazy
from torch.utils._python_dispatch import TorchDispatchMode

import jitreplay as jr
from jitreplay.utils.memory import memory_limit
from tests.helpers import SAMPLERS, counting, held, refused

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
TRANSFERS = ["copy", "direct", "mirror"]
by_each_transfer = pytest.mark.parametrize("transfer", TRANSFERS)


def reached(achieved, desired):
    return (achieved >= desired).all(-1)


VIEWS = {
    "none": [],
    "n-step": [jr.NStep(3, 0.9)],
    "windows": [jr.Sequence(4, edges="pad", stride=2, burn_in=2, first_only="state"), jr.NStep(2, 0.5)],
    "crossing": [jr.Sequence(3, edges="cross")],
    "hindsight": [jr.Hindsight(reached, terminated_fn=reached), jr.NStep(2, 0.5)],
}


def step(t, envs=2):
    def stack(t):
        return np.stack([np.full((envs, 3, 5), (7 * (t + i)) % 251, np.uint8) for i in range(4)], 1) + np.arange(
            5, dtype="u1"
        )

    each = np.arange(envs) + t
    return {
        "obs": stack(t),
        "next_obs": stack(t + 1),
        "film": stack(t).transpose(0, 2, 3, 1).astype(np.int16),
        "state": np.linspace(0, 1, 200) + each[:, None],
        "action": {
            "arm": (each.astype(np.int8), np.outer(each, [1, 2, 3]).astype(np.complex64)),
            "none": np.zeros((envs, 0)),
        },
        "desired_goal": np.full((envs, 2), 50.0),
        "next_achieved_goal": np.outer(each, [1.0, 2.0]),
        "reward": each,
        "terminated": each % 11 == 0,
        "truncated": each % 7 == 0,
    }


def build(compress=False, **options):
    fields = {"obs": jr.Frames(compress=compress), "film": jr.Frames(axis=-1), "reward": jr.Field((), "float16")}
    buffer = jr.ReplayBuffer(60, fields, num_envs=2, seed=3, **options)
    for t in range(20):
        buffer.add(step(t))
    return buffer


def bits(batch):
    leaves = jr.utils.nests.leaves({**batch, "ids": batch.ids, "weights": batch.weights})
    return [(path, leaf.dtype, leaf.shape, leaf.cpu().numpy().tobytes()) for path, leaf in leaves]


def play(buffer):
    """Samples between adds that lap the ring, updates, edits and a clear. They are read only at the end."""
    batches = []
    for turn in range(8):
        batches.append(batch := buffer.sample((2, 3) if turn == 3 else 5))
        buffer.update_priorities(batch.ids, (batch.ids % 5).float())
        if turn % 2:
            buffer.assign(buffer.ids()[::3], state=np.full((len(buffer.ids()[::3]), 200), -turn))
            batches.append(buffer.sample(5))
        if turn == 5:
            buffer.clear()
        for t in range(20 + 12 * turn, 32 + 12 * turn):
            buffer.add(step(t), where=[True, t % 4 > 0])
    return [*batches, buffer.get(buffer.ids()[:4])]


def assert_same(buffer, reference, device):
    for ours, theirs in zip(play(buffer), play(reference), strict=True):
        assert bits(ours) == bits(theirs)
        for _, leaf in jr.utils.nests.leaves((dict(ours), ours.ids, ours.weights)):
            assert leaf.device.type == device
            assert leaf.is_contiguous()
            assert leaf.data_ptr() % 16 == 0


@on_each_device
@by_each_transfer
@pytest.mark.parametrize("views", VIEWS)
@pytest.mark.filterwarnings("ignore:the frames of")
def test_each_transfer_gives_the_cpus_batches_under_every_sampler_and_view(device, transfer, views):
    for sampler in SAMPLERS:
        options = {"sampler": sampler, "views": VIEWS[views]}
        assert_same(build(device=device, transfer=transfer, **options), build(**options), device)


@on_each_device
@pytest.mark.parametrize(
    ("transfer", "storage", "compress"),
    [(transfer, "shared", False) for transfer in TRANSFERS]
    + [(transfer, storage, True) for transfer in ("auto", "copy", "mirror") for storage in ("heap", "mapped", "mmap")],
)
@pytest.mark.filterwarnings("ignore:the frames of")
def test_each_transfer_gives_the_cpus_batches_from_every_storage(device, transfer, storage, compress, tmp_path):
    reference = build(compress, sampler=jr.Prioritized(), views=VIEWS["windows"])
    reference.save(tmp_path / "saved")
    where = {"shared": jr.Shared(), "mapped": jr.Mapped(tmp_path / "mapped")}.get(storage, jr.Heap())
    options = {"storage": where, "mmap": storage == "mmap", "open_episodes": "continue"}
    with jr.load(tmp_path / "saved", device=device, transfer=transfer, **options) as buffer:
        assert_same(buffer, reference, device)


@on_each_device
@by_each_transfer
@pytest.mark.parametrize("dtype", "? u1 u2 u4 u8 i1 i2 i4 i8 f2 f4 f8 c8 c16".split())
def test_every_dtype_arrives_whole(device, transfer, dtype):
    values = np.arange(30).reshape(10, 3).astype(dtype)
    buffer = jr.ReplayBuffer(10, {"x": jr.Field(3, dtype)}, device=device, transfer=transfer)
    buffer.extend(x=values)
    batch = buffer.sample(20).numpy()
    assert batch.x.dtype == dtype
    assert (batch.x == values[batch.ids]).all()


@on_each_device
@by_each_transfer
def test_a_short_last_batch_arrives(device, transfer):
    buffer = counting(5, sampler=jr.Epochs(), output="torch", device=device, transfer=transfer)
    batches = [buffer.sample(2).x.tolist() for _ in range(3)]
    assert sorted(map(len, batches)) == [1, 2, 2]
    assert sorted(x for batch in batches for x in batch) == [0, 1, 2, 3, 4]


@on_each_device
@by_each_transfer
def test_changing_one_field_in_place_spoils_no_others_gradient(device, transfer):
    buffer = jr.ReplayBuffer(4, device=device, transfer=transfer)
    with torch.inference_mode():
        buffer.add(obs=[1.0, 2.0], reward=3)
        buffer.sample(2)
    buffer.add(obs=[1.0, 2.0], reward=3)
    batch, weight = buffer.sample(2), torch.ones(2, device=device, requires_grad=True)
    loss = (batch.obs * weight).sum()
    batch.reward.mul_(2)
    loss.backward()
    assert weight.grad.tolist() == [2, 4]


@on_each_device
@by_each_transfer
def test_a_batch_can_be_saved_and_copied(device, transfer):
    batch, file = build(device=device, transfer=transfer).sample(3), io.BytesIO()
    torch.save(batch, file)
    file.seek(0)
    for other in (torch.load(file, weights_only=False), pickle.loads(pickle.dumps(batch)), copy.deepcopy(batch)):
        assert bits(other) == bits(batch)


@on_each_device
@by_each_transfer
@pytest.mark.parametrize("storage", [jr.Heap(), jr.Shared()], ids=repr)
def test_no_row_mixes_steps_while_a_thread_laps_the_ring(device, transfer, storage):
    fields = {
        "x": jr.Field(300, "int64"),
        "y": jr.Field((), "int64"),
        "obs": jr.Frames(2, shape=(2, 64), dtype="int64"),
    }
    buffer = jr.ReplayBuffer(64, fields, storage=storage, sampler=jr.Prioritized(), device=device, transfer=transfer)
    done = threading.Event()

    def write(t):
        buffer.add(x=np.full(300, t), y=t, obs=np.array([[t] * 64, [t + 1] * 64]))

    def act(t=0):
        while not done.wait(1e-5):
            write(t := t + 1)

    write(0)
    (actor := threading.Thread(target=act)).start()
    try:
        while buffer.stats()["added"] < 400:
            batch = buffer.sample(256)
            assert (batch.y == batch.ids).all()
            assert (batch.x == batch.ids[:, None]).all()
            assert (batch.obs[:, 1] == batch.ids[:, None] + 1).all()
    finally:
        done.set()
        actor.join()
        buffer.close()


@on_each_device
@pytest.mark.filterwarnings("ignore:the frames of")
def test_a_mirror_grows_for_frames_that_never_repeat(device):
    buffer = jr.ReplayBuffer(200, {"obs": jr.Frames()}, num_envs=2, device=device, transfer="mirror")
    stacks = np.random.default_rng(0).integers(256, size=(150, 2, 4, 9), dtype=np.uint8)
    for t in range(0, 150, 10):
        buffer.extend(obs=stacks[t : t + 10])
        batch = buffer.sample(100).numpy()
        assert (batch.obs == stacks.reshape(300, 4, 9)[batch.ids]).all()


def test_direct_locks_only_the_pages_in_use_and_none_twice():
    buffer = jr.ReplayBuffer(30_000, {"obs": jr.Frames()}, num_envs=3, transfer="direct")
    second, frames = buffer.reader(), np.random.default_rng(0).integers(256, size=(1004, 3, 1000), dtype=np.uint8)
    for t in range(1000):
        buffer.add(obs=frames[t : t + 4].swapaxes(0, 1))
        if t % 90 == 0 or t == 999:
            (second if t % 180 else buffer).sample(1)
    pool, locked = buffer._table.pools[0].memory, np.zeros(len(buffer._table.pools[0].memory.data), np.uint8)
    for start, stop in buffer._reader.delivery.pages("frames.0.data").ranges:
        locked[start:stop] += 1
    assert locked.max() == 1
    assert all(locked[env * pool.chunks * 1000 :][:1_004_000].all() for env in range(3))
    assert locked.sum() < 1.6 * 3 * 1_004_000 < len(locked) / 20


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.append(function.__name__.split(".")[0])
        return function(*args, **kwargs or {})


@on_each_device
@pytest.mark.parametrize(("transfer", "gathers"), [("copy", 0), ("direct", 1), ("mirror", 1)])
def test_a_batch_of_small_fields_takes_one_transfer_and_one_gather(device, transfer, gathers):
    buffer = jr.ReplayBuffer(9, views=jr.NStep(3, 0.9), sampler=jr.Prioritized(), device=device, transfer=transfer)
    buffer.add(obs=np.ones(17), action=np.ones(6), reward=1, next_obs=np.ones(17), terminated=False, truncated=False)
    buffer.sample(8)
    with Calls() as calls:
        buffer.sample(8).unpack("obs", "ids", "weights")
    assert (calls.names.count("_to_copy"), calls.names.count("index")) == (1, gathers)


def test_pairs_that_cannot_work_are_refused(tmp_path):
    with pytest.raises(ValueError, match="'obs' is compressed.*transfer='copy'"):
        jr.ReplayBuffer(9, {"obs": jr.Frames(compress=True, shape=(4, 2), dtype="u1")}, transfer="direct")
    buffer = jr.ReplayBuffer(9, {"obs": jr.Frames(compress=True)}, transfer="direct")
    with refused(buffer, ValueError, "'obs' is compressed"):
        buffer.add(obs=np.zeros((4, 2)))
    with pytest.raises(ValueError, match="can't lock a mapped file"):
        jr.ReplayBuffer(9, storage=jr.Mapped(tmp_path / "mapped"), transfer="direct")
    counting(3).save(tmp_path / "saved")
    with pytest.raises(ValueError, match="can't lock a mapped file"):
        jr.load(tmp_path / "saved", mmap=True, output="torch", transfer="direct")
    with pytest.raises(ValueError, match="needs a CUDA device, not meta"):
        jr.ReplayBuffer(9, device="meta", transfer="direct")
    with pytest.raises(ValueError, match="transfer='mirror' needs output='torch'"):
        jr.ReplayBuffer(9, output="numpy", transfer="mirror")


def test_a_mirror_that_does_not_fit_is_refused_with_both_sizes():
    capacity, fields = int(0.6 * memory_limit() / 4e6), {"x": jr.Field(10**6)}
    assert jr.ReplayBuffer(capacity, fields, transfer="copy").capacity == capacity
    with pytest.raises(
        MemoryError, match=rf"\({(capacity + 1) * 4 * 10**6:,} bytes\) on cpu, which has [\d.]+ .B free"
    ):
        jr.ReplayBuffer(capacity, fields, transfer="mirror")


@pytest.fixture(params=["lazy", pytest.param("cuda", marks=needs_cuda)])
def remote(request):
    """A device other than the CPU. torch's lazy one holds real values, and is in every build."""
    if request.param == "lazy" and not getattr(torch._lazy, "is_ready", False):
        from torch._lazy import ts_backend

        ts_backend.init()
        torch._lazy.is_ready = True
    return request.param


class Transfers(torch.overrides.TorchFunctionMode):
    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function.__name__ in ("cpu", "to", "copy_", "numpy", "item", "tolist"):
            self.count += any(isinstance(arg, torch.Tensor) and not arg.is_cpu for arg in args)
        return result


def test_add_extend_and_update_take_one_transfer_a_call(remote):
    buffer = jr.ReplayBuffer(40, num_envs=4, sampler=jr.Prioritized(alpha=1, eps=0), output="numpy")
    x = torch.arange(4).to(remote)
    values = {
        "x": x,
        "done": x > 1,
        "obs": {"a": (x[:, None] * x).half(), "b": x.double(), "same": x},
        "plain": [1, 2, 3, 4],
    }
    columns = jr.utils.nests.map_leaves(lambda value: value[None] if torch.is_tensor(value) else [value], values)
    mask, priority, ids, errors = x != 1, (x + 1).float(), x[:2] * 2, (-9 * x[2:, None]).float()
    for call in (
        lambda: buffer.add(values),
        lambda: buffer.add(values, where=mask, priority=priority),
        lambda: buffer.extend(columns),
        lambda: buffer.update_priorities(ids, errors),
    ):
        with Transfers() as transfers:
            call()
        assert transfers.count == 1
    assert held(buffer) == [0, 0, 0, 1, 1, 2, 2, 2, 3, 3, 3]
    last = buffer.get(buffer.ids()[-1])
    assert (last.obs["a"].tolist(), last.obs["b"], last.done, last.plain) == ([0, 3, 6, 9], 3, True, 4)
    assert buffer.masses([0, 2, 7]).tolist() == [18, 27, 4]


@needs_cuda
@by_each_transfer
def test_no_add_overwrites_a_row_that_the_gpu_has_yet_to_read(transfer):
    buffer, stream = counting(1000, output="torch", device="cuda", transfer=transfer), torch.cuda.Stream()
    buffer.sample(512)
    batches = []
    for lap in range(1, 9):
        with torch.cuda.stream(stream if lap % 3 else torch.cuda.default_stream()):
            torch.cuda._sleep(50_000_000)
            batches.append(buffer.sample(512))
        buffer.extend(x=np.arange(1000) + 1000 * lap)
    torch.cuda.synchronize()
    assert all((batch.x == batch.ids).all() for batch in batches)


@needs_cuda
@pytest.mark.parametrize("transfer", ["direct", "mirror"])
def test_a_gather_on_one_stream_comes_after_what_was_queued_on_another(transfer):
    buffer = counting(1000, output="torch", device="cuda", transfer=transfer)
    buffer.sample(512)
    buffer.extend(x=np.arange(1000, 2000))
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        first = buffer.sample(512)
    second = buffer.sample(512)
    buffer.extend(x=np.arange(2000, 3000))
    torch.cuda.synchronize()
    assert all((batch.x == batch.ids).all() for batch in (first, second))


def test_a_change_of_stream_waits_for_the_last_one():
    waited = []

    class Stream(torch.Stream):
        def synchronize(self):
            waited.append(self.stream_id)

    buffer = counting(4, output="torch", transfer="mirror")
    for number in (1, 1, 2, 2, 1):
        buffer._reader.delivery.stream = lambda number=number: Stream(stream_id=number, device_index=0, device_type=0)
        buffer.sample(1)
    assert waited == [1, 2]


@needs_cuda
def test_direct_takes_none_of_the_gpus_memory_and_gives_its_pages_back():
    for _ in range(3):
        before = torch.cuda.memory_allocated()
        with counting(10**7, output="torch", device="cuda", transfer="direct") as buffer:
            batch = buffer.sample(8)
            assert torch.cuda.memory_allocated() - before < 10**6
        assert (batch.x == batch.ids).all()
