"""The two ways in which a block becomes tensors: DLPack's C exchange API, and `torch.from_numpy`."""

import gc
import itertools
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import jitreplay as jr
from jitreplay.delivery import pool
from jitreplay.kernels.interpreter import MAKE_TENSOR, dlpack_function
from tests.helpers import run_python

DTYPES = "? u1 u2 u4 u8 i1 i2 i4 i8 f2 f4 f8 c8 c16".split()


@pytest.fixture(params=["exchange", "from_numpy"])
def route(request, monkeypatch):
    if request.param == "from_numpy":
        monkeypatch.setattr(torch.Tensor, "__dlpack_c_exchange_api__", None, raising=False)
    elif torch.__version__ < "2.13":
        pytest.skip("this torch may lack the exchange API")
    assert bool(dlpack_function(torch.Tensor, MAKE_TENSOR)) == (request.param == "exchange")


def filled(**options):
    buffer = jr.ReplayBuffer(100, sampler=jr.Prioritized(), seed=0, **options)
    buffer.extend(x=np.arange(100.0), wide=np.ones((100, 1000), "f4"))
    return buffer


@pytest.mark.parametrize("size", [1, 5, (2, 3)])
@pytest.mark.parametrize("sampler", [jr.Uniform(), jr.Prioritized()], ids=["uniform", "prioritized"])
def test_tensors_are_the_arrays_of_numpy_output(route, sampler, size):
    shapes = {"scalar": (), "matrix": (2, 3), "thin": (1, 2, 1), "empty": (0, 2)}
    fields = {name: tuple(jr.Field(shape, dtype) for dtype in DTYPES) for name, shape in shapes.items()}
    rng = np.random.default_rng(0)
    steps = {name: tuple(rng.integers(2, size=(9, *shape)) for _ in DTYPES) for name, shape in shapes.items()}
    tensors, arrays = (jr.ReplayBuffer(9, fields, sampler=sampler, output=o, seed=0) for o in ("torch", "numpy"))
    for buffer in (tensors, arrays):
        buffer.extend(steps, priority=np.arange(9) + 1)
    got, expected = tensors.sample(size), arrays.sample(size)
    assert list(got) == list(shapes)
    pairs = [pair for name in shapes for pair in zip(got[name], expected[name], strict=True)]
    for tensor, array in [*pairs, (got.ids, expected.ids), (got.weights, expected.weights)]:
        assert (type(tensor), tensor.is_contiguous(), tensor.numpy().dtype) == (torch.Tensor, True, array.dtype)
        assert np.array_equal(tensor.numpy(), array)


@pytest.mark.parametrize("change", ["share_memory_", "requires_grad_", "squeeze_", "zero_"])
def test_what_is_done_to_a_tensor_is_forgotten_with_it(route, change):
    buffer = filled()
    getattr(buffer.sample((1, 8)).x, change)()
    batch = buffer.sample((1, 8))
    assert (batch.x.tolist(), batch.x.requires_grad) == (batch.ids.tolist(), False)


@pytest.mark.parametrize("keep", ["x", "ids", "weights"])
def test_memory_is_reused_only_after_its_last_tensor_went_on_whichever_thread(route, keep):
    buffer = filled()
    kept = [getattr(buffer.sample(8), keep)[1:]]
    address = kept[0].untyped_storage().data_ptr()
    others = [buffer.sample(8) for _ in range(2)]
    assert address not in [getattr(other, keep).data_ptr() for other in others]
    with ThreadPoolExecutor(1) as thread:
        thread.submit(kept.clear).result()
    assert getattr(buffer.sample(8), keep).data_ptr() == address


@pytest.mark.parametrize("output", ["torch", "numpy"])
@pytest.mark.parametrize("keep", ["x", "ids"])
def test_a_profiler_that_held_a_frame_of_the_first_sample_causes_no_reuse(route, output, keep):
    def first_sample(number):
        """Holds the frame and the result of one of its calls. Returns whether it made that many."""
        calls, held, buffer = itertools.count(), [], filled(output=output)
        buffer._reader.planner.pools[8,] = buffer._reader.planner.pool((8,))

        def hold(frame, event, result):
            module = frame.f_globals["__name__"]
            can_see_a_block = module.startswith("jitreplay") and not module.startswith("jitreplay.kernels")
            if event == "return" and can_see_a_block and next(calls) == number:
                held.append((frame, result))

        sys.setprofile(hold)
        try:
            kept = getattr(buffer.sample(8), keep)[1:]
        finally:
            sys.setprofile(None)
        before, found = kept.tolist(), bool(held)
        held.clear()
        buffer.sample(8)
        assert kept.tolist() == before
        return found

    filled(output=output).sample(8)
    assert len(list(itertools.takewhile(first_sample, itertools.count()))) > 10


@pytest.mark.parametrize("output", ["torch", "numpy"])
@pytest.mark.parametrize("platform", ["linux", "win32"])
def test_a_mapped_block_is_reused_once_its_last_view_has_gone(route, monkeypatch, output, platform):
    monkeypatch.setattr("jitreplay.storage.pages.sys", SimpleNamespace(platform=platform))
    buffer = filled(output=output)
    kept = np.asarray(buffer.sample(1000).x)[1:]
    address, others = kept.ctypes.data, [np.asarray(buffer.sample(1000).x)[1:] for _ in range(2)]
    assert address not in [other.ctypes.data for other in others]
    del kept
    assert np.asarray(buffer.sample(1000).x)[1:].ctypes.data == address


@pytest.mark.parametrize("output", ["torch", "numpy"])
def test_an_interpreter_that_counts_references_differently_gets_fresh_memory(monkeypatch, output):
    assert pool.counts_are_exact()
    monkeypatch.setattr(pool, "getrefcount", lambda obj: 3)  # as if every block were always free
    monkeypatch.setattr(pool, "counts_are_exact", pool.counts_are_exact.__wrapped__)
    buffer = filled(output=output)
    batches = [buffer.sample(8) for _ in range(6)]
    assert len({tuple(batch.ids.tolist()) for batch in batches}) == 6
    assert all(batch.x.tolist() == batch.ids.tolist() for batch in batches)


def test_a_batch_with_an_empty_field_can_be_saved(route, tmp_path):
    buffer = jr.ReplayBuffer(2)
    buffer.add(empty=np.zeros(0), x=7)
    torch.save(dict(buffer.sample(2)), tmp_path / "batch")
    assert torch.load(tmp_path / "batch")["x"].tolist() == [7, 7]


def test_a_tensor_outlives_its_buffer_and_then_frees_its_block(route):
    filled().sample(200)
    tracemalloc.start()
    try:
        with filled() as buffer:
            wide = buffer.sample(200).wide
        gc.collect()
        before = tracemalloc.get_traced_memory()[0]
        assert wide.sum() == 200_000
        del wide
        assert before - tracemalloc.get_traced_memory()[0] >= 800_000
    finally:
        tracemalloc.stop()


@pytest.mark.slow
def test_a_process_may_end_with_tensors_alive():
    code = """
        import sys, torch, jitreplay as jr
        buffer = jr.ReplayBuffer(4)
        buffer.add(x=2.0)
        cycle = sys.kept = [buffer.sample(3), buffer.sample(3).x * torch.ones(3, requires_grad=True)]
        cycle.append(cycle)
        print(cycle[1].tolist())
    """
    assert run_python(code) == "[2.0, 2.0, 2.0]"
