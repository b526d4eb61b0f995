"""One contract for all that can be read, and one for all that can be written. `sharding/on_ray.py` runs them too."""

import inspect

import numpy as np
import pytest
from torch.utils.data import DataLoader

import jitreplay as jr
from tests.helpers import held, plain

FIELDS = {"x": jr.Field((), "int64"), "reward": jr.Field(), "value": jr.Field()}
FIELDS |= {"terminated": jr.Field((), bool), "truncated": jr.Field((), bool)}


def step(x):
    return {name: np.zeros(np.shape(x), field.dtype) for name, field in FIELDS.items()} | {"x": np.array(x)}


FULL = step(np.arange(16).reshape(8, 2))


def empty(output="numpy"):
    return jr.ReplayBuffer(16, FIELDS, num_envs=2, sampler=plain(), output=output, seed=0)


def filled(output="numpy"):
    buffer = empty(output)
    buffer.extend(FULL)
    return buffer


def check_signatures(subject, protocol):
    """Each of the protocol's parameters is there, of the same kind and with the same default."""
    assert isinstance(subject, protocol)
    for name, method in vars(protocol).items():
        if inspect.isfunction(method) and not name.startswith("_"):
            own = inspect.signature(getattr(subject, name)).parameters
            for wanted in list(inspect.signature(method).parameters.values())[1:]:
                assert (own[wanted.name].kind, own[wanted.name].default) == (wanted.kind, wanted.default)


def check_readable(source, size):
    """`source` holds `size` steps, and its masses are their priorities."""
    check_signatures(source, jr.Readable)
    assert len(source) == size

    batch = source.sample((3, 4))
    for ids, x in [(batch.ids, batch.x), *((batch.ids[rows], batch.x[rows]) for rows in (0, (0, 0), slice(0)))]:
        steps = source.get(ids)
        assert (list(steps), steps.x.dtype, steps.x.shape) == (list(batch), x.dtype, x.shape)
        assert (steps.x.tolist(), steps.ids.tolist()) == (x.tolist(), ids.tolist())
        assert (steps.weights == 1).all()
    assert source.get([]).batch_size == 0

    before = source.stats()
    for call, match in [
        (lambda: source.get([-1]), "-1 is no step"),
        (lambda: source.get([2**40]), "never issued"),
        (lambda: source.get([2**62]), "never issued"),
        (lambda: source.update_priorities([2**40], [1]), "never issued"),
        (lambda: source.sample(0), "batch size"),
        (lambda: source.batches(0), "batch size"),
        (lambda: source.batches(2, prefetch=-1), "prefetch"),
        (lambda: source.dataset(2, count=-1), "count"),
        (lambda: source.dataset(2, beta=-1), "beta"),
    ]:
        with pytest.raises(ValueError, match=match):
            call()
    assert source.stats() == before
    source.sample(4)
    assert source.stats() != before

    every = source.sample(4096)
    source.update_priorities(every.ids, (every.x == 3) * 1.0 + (every.x == 4) * 4.0)
    loops = [source.batches(256, count=3, prefetch=2, beta=1), DataLoader(source.dataset(256, count=3, beta=1), None)]
    assert isinstance(loops[0], jr.Batches)
    for loop in loops:
        rows = [set(zip(batch.x.tolist(), np.round(batch.weights.tolist(), 4), strict=True)) for batch in loop]
        assert rows == [{(3, 1), (4, 0.25)}] * 3

    with source.batches((2, 4)) as endless:
        assert next(endless).batch_size == (2, 4)
    assert list(endless) == []


def check_writable(sink, stored):
    """`sink` is empty, and has two envs with room for four steps each. `stored()` gives each `x` that it took."""
    check_signatures(sink, jr.Writable)
    with sink as entered:
        assert entered is sink
        values = step([0, 1])
        sink.add(values)
        values["x"][:] = -1
        sink.add(**step([2, -1]), where=[True, False])
        sink.end_episode([0])
        sink.add(step([3]), envs=[1])
        for call, match in [
            (lambda: sink.add(step([4, 0.5])), "can't hold 0.5"),
            (lambda: sink.add(step([4, 5]), y=[0, 0]), "no field 'y'"),
            (lambda: sink.end_episode([2]), "env"),
        ]:
            with pytest.raises(ValueError, match=match):
                call()
        assert sorted(stored()) == [0, 1, 2, 3]
    sink.close()
    for call in (lambda: sink.add(step([4, 5])), sink.end_episode):
        with pytest.raises(ValueError, match="closed"):
            call()
    assert isinstance(sink, jr.Writable)


@pytest.mark.parametrize("output", ["numpy", "torch"])
@pytest.mark.parametrize("kind", ["buffer", "reader", "mix"])
def test_all_that_can_be_read_keep_one_contract(kind, output):
    buffer = filled(output)
    if kind == "mix":
        check_readable(jr.mix({"a": (buffer, 0.5), "b": (filled(output).reader(seed=1), 0.5)}, seed=0), 32)
    else:
        check_readable(buffer if kind == "buffer" else buffer.reader(seed=1), 16)


@pytest.mark.parametrize("kind", ["buffer", "writer", "rollout"])
def test_all_that_can_be_written_keep_one_contract(kind):
    if kind == "rollout":
        rollout = jr.RolloutBuffer(4, 2, FIELDS)
        check_writable(rollout, lambda: rollout.batch().x.tolist())
    else:
        buffer = empty()
        check_writable(buffer if kind == "buffer" else buffer.writer(), lambda: held(buffer))


def test_neither_side_passes_for_the_other():
    buffer = filled()
    assert not any(isinstance(each, jr.Writable) for each in (buffer.reader(), jr.mix({"a": (buffer, 1)})))
    assert not any(isinstance(each, jr.Readable) for each in (buffer.writer(), jr.RolloutBuffer(4, 2)))
