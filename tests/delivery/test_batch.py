import copy
import pickle

import numpy as np
import pytest
import torch

import jitreplay as jr
from tests.helpers import counting, held, plain, run_python


def nested(output="torch", **options):
    buffer = jr.ReplayBuffer(100, output=output, seed=0, **options)
    x = np.arange(100)
    buffer.extend(flag=x > 50, obs={"v": np.stack([x, -x, x], 1) / 1}, x=x)
    return buffer


def test_a_batch_is_a_mapping_of_its_fields():
    batch = nested().sample(5)
    assert (list(batch), len(batch), batch.batch_size) == (["flag", "obs", "x"], 3, 5)
    assert batch["x"] is batch.x is dict(batch)["x"] is batch.unpack("obs", "x")[1]
    assert batch.unpack("ids")[0] is batch.ids
    assert (batch.x.shape, batch.obs["v"].shape, batch.ids.dtype) == ((5,), (5, 3), torch.int64)
    assert torch.equal(batch.weights, torch.ones(5))
    assert "ids" not in batch
    assert batch.get("nope") is None
    assert not hasattr(batch, "nope")
    assert repr(batch) == "Batch(batch_size=5, flag: bool[5], obs.v: float32[5, 3], x: int64[5])"


@pytest.mark.parametrize("output", ["torch", "numpy"])
@pytest.mark.parametrize("rows", [2, -1, slice(1, 4), [3, 0], np.arange(5) % 2 == 0, torch.arange(5) > 2], ids=str)
def test_an_index_selects_rows_of_everything(output, rows):
    batch = nested(output, sampler=plain()).sample(5)
    part, x = batch[rows].numpy(), batch.numpy().x[np.asarray(rows) if torch.is_tensor(rows) else rows]
    assert part.x.tolist() == part.obs["v"][..., 0].tolist() == part.ids.tolist() == x.tolist()
    assert part.weights.shape == x.shape


def test_an_index_cannot_cut_into_fields():
    buffer = jr.ReplayBuffer(4)
    buffer.add(v=[1, 2, 3])
    with pytest.raises(IndexError):
        buffer.sample(2)[:, 0]
    assert buffer.sample((4, 2))[:, 0].v.shape == (4, 3)
    assert (buffer.sample((4, 2)).batch_size, buffer.sample((4, 2))[1].batch_size) == ((4, 2), 2)


def test_tensors_use_the_memory_that_the_kernel_filled():
    buffer = nested(sampler=plain())
    batch = buffer.sample(7)
    memory = buffer._reader.planner.pools[7,].owners[0]
    for tensor in (batch.flag, batch.obs["v"], batch.x, batch.ids, batch.weights):
        assert np.shares_memory(tensor.numpy(), memory)
        assert tensor.is_contiguous()
        assert tensor.data_ptr() % 64 == 0
    assert np.shares_memory(batch.numpy().x, memory)
    assert batch.numpy().to("cpu").x.data_ptr() == batch.x.data_ptr()


KEEPERS = {
    "torch": [
        lambda batch: batch.x,
        lambda batch: batch.x[1:].detach(),
        lambda batch: batch.x.numpy()[::2],
        lambda batch: torch.from_dlpack(batch.obs["v"]),
        lambda batch: batch.ids,
        lambda batch: batch.weights,
        lambda batch: batch[:3].x,
    ],
    "numpy": [
        lambda batch: batch.x,
        lambda batch: batch.obs["v"].T[0],
        lambda batch: batch.ids[1:],
        lambda batch: memoryview(batch.x),
        lambda batch: torch.from_numpy(batch.weights),
    ],
}


@pytest.mark.parametrize(("output", "keep"), [(output, keep) for output in KEEPERS for keep in KEEPERS[output]])
def test_no_later_call_changes_anything_taken_from_a_batch(output, keep):
    buffer = nested(output, sampler=plain())
    buffer.update_priorities(buffer.ids(), np.arange(100))
    kept = keep(buffer.sample(8))
    before = kept.tolist()
    for _ in range(100):
        buffer.sample(8)
    assert kept.tolist() == before


def test_ids_read_late_are_still_the_batchs_own():
    buffer = counting(100)
    batches = [buffer.sample(8) for _ in range(20)]
    assert all(buffer.get(batch.ids).x.tolist() == batch.x.tolist() for batch in batches)


def test_a_graph_keeps_its_inputs_until_backward():
    buffer, scale = nested(), torch.ones((), requires_grad=True)
    v = buffer.sample(8).obs["v"]
    loss, expected = (scale * v).sum(), v.sum().item()
    del v
    for _ in range(10):
        buffer.sample(8)
    loss.backward()
    assert scale.grad == expected


@pytest.mark.parametrize("output", ["torch", "numpy"])
def test_editing_a_batch_changes_neither_the_buffer_nor_the_next_batch(output):
    buffer = counting(1, output=output)
    batch = buffer.sample(4)
    address = batch.numpy().x.ctypes.data
    batch.x[:], batch.weights[:] = 9, 9
    batch.x.unsqueeze_(1) if output == "torch" else batch.x.setflags(write=False)
    del batch
    batch = buffer.sample(4).numpy()
    assert batch.x.ctypes.data == address  # the block was free again
    assert (held(buffer), batch.x.tolist(), batch.weights.tolist()) == ([0], [0] * 4, [1] * 4)
    assert batch.x.flags.writeable


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda batch: pickle.loads(pickle.dumps(batch))])
def test_a_batch_can_be_copied(clone):
    batch = nested().sample(3)
    other = clone(batch)
    assert (other.ids.tolist(), other.obs["v"].tolist()) == (batch.ids.tolist(), batch.obs["v"].tolist())


@pytest.mark.parametrize(
    "device", ["meta", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))]
)
def test_batches_arrive_on_the_device(device):
    for batch in (nested(device=device).sample(3), nested("numpy").sample(3).to(device)):
        assert {t.device.type for t in (batch.x, batch.obs["v"], batch.ids, batch.weights)} == {device}


@pytest.mark.slow
def test_torch_is_imported_at_the_first_sample_and_never_for_numpy():
    code = """
        import sys, jitreplay as jr
        for output in ("numpy", "torch"):
            buffer = jr.ReplayBuffer(4, sampler=jr.Prioritized(), output=output)
            buffer.add(x=[1.0])
            assert "torch" not in sys.modules
            batch = buffer.sample(2)
            buffer.update_priorities(batch.ids, batch.x)
            print("torch" in sys.modules)
    """
    assert run_python(code).split() == ["False", "True"]
