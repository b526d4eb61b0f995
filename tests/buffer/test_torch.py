from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils import _pytree as pytree
from torch.utils.data import DataLoader, IterableDataset

import jitreplay as jr
from tests.helpers import counting, plain, run_python

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def nested(**options):
    buffer = jr.ReplayBuffer(9, seed=0, **options)
    buffer.extend(obs={"a": [[1.0, 2.0], [3.0, 4.0]], "b": ([5, 6],)}, reward=[1, 2], priority=[1, 4])
    return buffer


def test_a_batch_is_a_pytree_with_its_ids_and_weights():
    batch = nested().get([1])
    paths, leaves = zip(*pytree.tree_leaves_with_path(batch))
    assert list(map(pytree.keystr, paths)) == [".obs['a']", ".obs['b'][0]", ".reward", ".ids", ".weights"]
    assert [leaf.tolist() for leaf in leaves] == [[[3, 4]], [6], [2], [1], [1]]
    doubled = pytree.tree_map_only(torch.Tensor, lambda x: 2 * x if x.is_floating_point() else x, batch)
    assert (type(doubled), doubled.reward.item(), doubled.ids.item()) == (jr.Batch, 4, 1)
    assert torch.vmap(lambda row: row.obs["a"].sum() * row.reward)(batch).tolist() == [14]


compiles = pytest.mark.skipif(torch.__version__ < "2.13", reason="an older compiler may not trace a batch's methods")


@compiles
@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"sampler": plain()}, {"sampler": plain(), "transfer": "mirror"}], ids=repr)
def test_batches_pass_through_one_compiled_graph(options):
    def loss(batch):
        error = batch.obs["a"] @ scale - batch["reward"]
        return (batch.weights * error**2).sum() / batch.batch_size, batch[:2]

    graphs, scale, buffer = [], torch.ones(2, requires_grad=True), nested(**options)
    torch.compiler.reset()
    compiled = torch.compile(loss, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    for _ in range(3):
        value, head = compiled(batch := buffer.sample(8))
        assert value == loss(batch)[0]
        assert head.ids.tolist() == batch.ids[:2].tolist()
    assert len(graphs) == 1


@compiles
@pytest.mark.slow
def test_a_batchs_checks_break_no_graph():
    def parts(batch):
        chosen = [batch[rows].reward for rows in (1, slice(2), (slice(1, 3),), [0, 2], index)]
        return [*chosen, *batch.to("cpu").unpack("reward", "ids"), jr.sequence_priority(batch.obs["a"])]

    batch, index = nested().sample(4), torch.tensor([3, 0])
    torch.compiler.reset()
    torch.testing.assert_close(torch.compile(parts, fullgraph=True, backend="eager")(batch), parts(batch))


@pytest.mark.slow
def test_a_batch_is_a_pytree_even_if_torch_is_imported_last():
    code = """
    import jitreplay as jr
    buffer = jr.ReplayBuffer(4)
    buffer.add(x=7)
    batch = buffer.sample(1)
    from torch.utils import _pytree
    print(len(_pytree.tree_leaves(batch)))
    """
    assert run_python(code) == "3"


@pytest.mark.parametrize("output", ["torch", "numpy"])
def test_a_loader_with_no_workers_gives_the_buffers_own_samples(output):
    buffer, twin = nested(sampler=plain(), output=output), nested(sampler=plain())
    dataset = buffer.dataset(6, count=3, beta=1)
    assert isinstance(dataset, IterableDataset)
    loader = DataLoader(dataset, batch_size=None)
    assert len(loader) == 3
    for turn, batch in enumerate(loader):
        expected = twin.sample(6, beta=1)
        assert isinstance(batch, jr.Batch)
        assert all(map(torch.equal, pytree.tree_leaves(batch), pytree.tree_leaves(expected)))
        for each in (buffer, twin):
            each.update_priorities(batch.ids, batch.reward + turn)
    assert buffer.stats()["sampled"] == 18


def loaded(dataset, seed=0, **options):
    generator = torch.Generator().manual_seed(seed)
    options = {"multiprocessing_context": "fork", "timeout": 200} | options
    return DataLoader(dataset, batch_size=None, num_workers=2, generator=generator, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("storage", "options"),
    [
        ("heap", {}),
        ("heap", {"persistent_workers": True}),
        ("mapped", {}),
        ("shared", {"multiprocessing_context": "spawn", "persistent_workers": True}),
    ],
    ids=str,
)
def test_workers_and_epochs_draw_different_batches(storage, options, tmp_path):
    where = {"heap": jr.Heap(), "mapped": jr.Mapped(tmp_path), "shared": jr.Shared()}[storage]
    with counting(1000, output="torch", storage=where) as buffer:
        loader = loaded(buffer.dataset(8, count=5), **options)
        batches = [*loader, *loader]
        assert len({tuple(batch.x.tolist()) for batch in batches}) == len(batches) == 10
        assert all(torch.equal(batch.x, batch.ids) for batch in batches)


@pytest.mark.slow
def test_the_loaders_seed_repeats_its_workers_draws():
    dataset = counting(1000).dataset(4, count=4)
    runs = [[batch.x.tolist() for batch in loaded(dataset, seed)] for seed in (1, 1, 2)]
    assert runs[0] == runs[1] != runs[2]


@pytest.mark.slow
@pytest.mark.parametrize(("storage", "context"), [(jr.Heap(), "fork"), (jr.Shared(), "spawn")], ids=str)
def test_each_worker_draws_a_mixs_shares_from_streams_of_its_own(storage, context):
    with counting(1000, storage=storage) as buffer:
        mix = jr.mix({"a": (buffer, 0.25), "b": (buffer.reader(seed=0), 0.75)}, seed=0)
        batches = list(loaded(mix.dataset(8, count=4), multiprocessing_context=context))
        assert [batch.source.sum() for batch in batches] == [6] * 4
        assert len({x for batch in batches for x in batch.x.tolist()}) > 26
        assert all(mix.get(batch.ids).x.tolist() == batch.x.tolist() for batch in batches)


@pytest.mark.slow
def test_each_worker_draws_its_own_batches_from_a_reader():
    batches = loaded(counting(1000).reader(seed=0).dataset(8, count=4))
    assert len({tuple(batch.x.tolist()) for batch in batches}) == 4


@pytest.mark.slow
def test_workers_refuse_a_source_that_they_would_all_draw_alike_from():
    buffer = counting(4)
    source = SimpleNamespace(sample=buffer.sample, update_priorities=buffer.update_priorities)
    dataset = jr.mix({"a": (source, 1)}).dataset(2, count=1)
    assert len(list(dataset)) == 1
    with pytest.raises(TypeError, match="Use num_workers=0"):
        list(DataLoader(dataset, batch_size=None, num_workers=1, multiprocessing_context="fork"))


@pytest.mark.slow
def test_workers_share_a_pass_of_epochs():
    steps = torch.cat([batch.x for batch in loaded(counting(23, sampler=jr.Epochs()).dataset(5, count=10))])
    assert sorted(steps[:23].tolist()) == sorted(steps[23:].tolist()) == list(range(23))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:a DataLoader's workers keep")
def test_workers_start_from_the_buffers_priorities():
    buffer = counting(4, sampler=plain())
    buffer.update_priorities(buffer.ids(), [0, 0, 1, 0])
    assert {x for batch in loaded(buffer.dataset(9, count=4)) for x in batch.x.tolist()} == {2}


@pytest.mark.slow
@pytest.mark.filterwarnings("error:a DataLoader's workers keep")
def test_workers_warn_that_updates_do_not_reach_them():
    batches = iter(loaded(counting(4, sampler=plain()).dataset(2, count=2)))
    with pytest.raises(UserWarning, match="update_priorities.. doesn't reach"):
        next(batches)
    assert len(list(batches)) == 1  # the other worker's, after which both end


def test_a_dataset_refuses_bad_arguments_and_an_endless_one_has_no_length():
    with pytest.raises(ValueError, match="batch size"):
        counting(4).dataset(0)
    with pytest.raises(ValueError, match="count"):
        counting(4).dataset(2, count=-1)
    with pytest.raises(TypeError, match="endless"):
        len(counting(4).dataset(2))
    assert np.isin(next(iter(counting(4).dataset(2))).x, range(4)).all()


@pytest.mark.parametrize("batch_size", [1, 3])
def test_a_loader_that_would_stack_batches_is_refused(batch_size):
    with pytest.raises(ValueError, match="batch_size=None"):
        next(iter(DataLoader(counting(4).dataset(2), batch_size=batch_size)))
