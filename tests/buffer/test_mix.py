import collections
import copy
import io
import json
import pickle

import numpy as np
import pytest
import torch

import jitreplay as jr
from tests.costs import needs_tensors_in_kernels, python_functions
from tests.helpers import SAMPLERS, all_masses, counting, plain, refused, run_python


def numbered(start, count=10, **options):
    """A buffer that holds x = start, start + 1, ..."""
    buffer = jr.ReplayBuffer(count, **{"output": "numpy", "seed": start} | options)
    buffer.extend(x=np.arange(start, start + count))
    return buffer


def pair(share=0.5, **options):
    """Source `a` holds x = 0 to 9, and `b` 100 to 109."""
    a, b = numbered(0, **options), numbered(100, **options)
    return jr.mix({"a": (a, share), "b": (b, 1 - share)}, seed=0), a, b


def holding(output="numpy", device="cpu", fields=None, **columns):
    buffer = jr.ReplayBuffer(8, fields, output=output, device=device, seed=0)
    buffer.extend(**columns)
    return buffer


def halves(a, b):
    return jr.mix({"a": (a, 0.5), "b": (b, 0.5)}, seed=0)


class Counter:
    """A source that is no buffer. Its rows are 0, 1, 2, ... and it keeps the updates that it gets."""

    def __init__(self, first_id=0, wrap=np.asarray):
        self.first_id, self.wrap, self.updates = first_id, wrap, []

    def sample(self, n):
        rows = np.arange(n)
        return jr.Batch({"x": self.wrap(rows)}, rows + self.first_id, self.wrap(np.ones(n, np.float32)))

    def update_priorities(self, ids, errors):
        self.updates.append((ids.tolist(), errors.tolist()))


@pytest.mark.parametrize("output", ["numpy", "torch"])
@pytest.mark.parametrize("sampler", SAMPLERS, ids=str)
@pytest.mark.parametrize("shape", [(8,), (3, 8)])
def test_a_batch_holds_exactly_the_shares_and_says_which(output, sampler, shape):
    mix, _, _ = pair(0.25, output=output, sampler=sampler)
    batch = mix.sample(shape)
    kind = np.ndarray if output == "numpy" else torch.Tensor
    assert {(type(value), value.shape) for value in batch.unpack("x", "source", "ids", "weights")} == {(kind, shape)}
    batch = batch.numpy()
    assert (mix.names, list(batch)) == (("a", "b"), ["x", "source"])
    assert (batch.source.dtype, batch.ids.dtype, batch.weights.dtype) == (np.int64, np.int64, np.float32)
    assert (batch.source.sum(-1) == 6).all()
    assert (batch.source == batch.x // 100).all()


def test_every_row_is_as_likely_to_come_from_a_source():
    mix, _, _ = pair(0.25)
    assert mix.sample((2000, 4)).source.mean(0) == pytest.approx([0.75] * 4, abs=0.04)
    assert np.mean([mix.sample(4).source for _ in range(1000)], 0) == pytest.approx([0.75] * 4, abs=0.05)


def test_a_share_of_less_than_a_row_gets_its_turn():
    mix, _, _ = pair(0.01)
    counts = [4 - mix.sample(4).source.sum() for _ in range(100)]
    assert (max(counts), sum(counts)) == (1, 4)


def test_k_batches_are_rounded_as_k_calls_are():
    def thirds():
        return jr.mix({name: (numbered(100 * i), 1 / 3) for i, name in enumerate("abc")})

    batch, other = thirds().sample((3, 4)), thirds()
    expected = [[2, 1, 1], [1, 2, 1], [1, 1, 2]]
    assert [np.bincount(row).tolist() for row in batch.source] == expected
    assert [np.bincount(other.sample(4).source).tolist() for _ in range(3)] == expected
    assert (batch.source == batch.x // 100).all()


def test_a_whole_share_is_exact_whatever_came_before():
    mix, _, _ = pair(0.29)
    for n in range(1, 20):
        mix.sample(n)
        assert mix.sample(100).source.sum() == 71
        assert mix.sample(100_000).source.sum() == 71_000


def test_totals_follow_shares_and_sizes_that_keep_changing():
    rng, names = np.random.default_rng(0), "abcde"
    mix, owed = jr.mix({name: (Counter(), 0.2) for name in names}), np.zeros(5)
    for _ in range(300):
        shares, n = rng.dirichlet([0.3] * 5), int(rng.integers(1, 9))
        mix.shares = dict(zip(names, shares))
        missing = n * shares - np.bincount(mix.sample(n).source, minlength=5)
        owed += missing
        assert abs(missing).max() < 1
        assert abs(owed).max() <= 2


def test_shares_are_set_as_a_whole():
    mix, _, _ = pair()
    mix.shares = {"b": 0.75, "a": 0.25}
    assert mix.sample(8).source.sum() == 6
    with pytest.raises(TypeError):
        mix.shares["a"] = 0.5
    for shares, match in [
        ({"a": 1}, "must name each of"),
        ({"a": 0.5, "b": 0.4}, "add up to 0.9"),
        ({"a": -0.5, "b": 1.5}, "the share of 'a'"),
        ({"a": np.nan, "b": 1}, "the share of 'a'"),
    ]:
        with pytest.raises(ValueError, match=match):
            mix.shares = shares
    assert (mix.shares, repr(mix)) == ({"a": 0.25, "b": 0.75}, "<Mix of a 25%, b 75%>")


def test_an_empty_source_is_refused_before_any_draw_unless_its_share_is_zero():
    a = numbered(0)
    mix = halves(a, jr.ReplayBuffer(4))
    with refused(a, ValueError, "source 'b' is empty"):
        mix.sample(4)
    mix.shares = {"a": 1, "b": 0}
    assert mix.sample(4).source.tolist() == [0] * 4


def test_a_short_batch_is_filled_from_the_next_pass():
    mix = halves(numbered(0, 3, sampler=jr.Epochs()), numbered(100))
    batches = [mix.sample(8) for _ in range(3)]
    assert [batch.source.sum() for batch in batches] == [4, 4, 4]
    assert collections.Counter(x for batch in batches for x in batch.x[batch.source == 0]) == {0: 4, 1: 4, 2: 4}
    with pytest.raises(ValueError, match=r"source 'a': sample\(\(k, n\)\) needs Epochs"):
        mix.sample((2, 4))


@pytest.mark.parametrize("output", ["numpy", "torch"])
@pytest.mark.parametrize("shape", [(20,), (2, 20)])
def test_priorities_find_their_way_back(output, shape):
    mix, a, b = pair(output=output, sampler=plain(replace=False))
    batch = mix.sample(shape)
    errors = -(torch.as_tensor(batch.x) + torch.ones((), requires_grad=True))
    mix.update_priorities(batch.ids, errors[..., None])
    assert (all_masses(a), all_masses(b)) == (list(range(1, 11)), list(range(101, 111)))


def test_an_update_skips_no_step_and_stale_ids_and_the_last_of_equal_ids_wins():
    mix, a, b = pair(0, sampler=plain(replace=False))
    first, second = np.sort(mix.sample(10).ids)[:2]
    b.add(x=110)
    mix.update_priorities([-1, first, second, second], [9, 8, 7, 6])
    mix.update_priorities([], [])
    assert (all_masses(a), all_masses(b), b.stats()["stale_updates"]) == ([1] * 10, [6] + [1] * 9, 1)


@pytest.mark.parametrize(
    ("ids", "errors", "match"),
    [
        ([0, 2**59], [5, np.nan], "errors must be finite"),
        ([0, 2**59], [5, 1e308], "source 'b': errors holds 1e.308"),
        ([0, 2**59], [1e308, 5], "source 'a': errors holds 1e.308"),
        ([0, 2**59 + 10], [5, 5], "source 'b': this buffer never issued"),
        ([10, 2**59], [5, 5], "source 'a': this buffer never issued"),
        ([0, 2**60], [5, 5], "this mix never issued"),
        ([0, -2], [5, 5], "this mix never issued the id -2"),
        ([0, 2**59], [5], "one error for each id"),
    ],
)
def test_a_refused_update_changes_no_source(ids, errors, match):
    mix, a, b = pair(sampler=plain())
    for source in (a, b):
        with refused(source, ValueError, match):
            mix.update_priorities(ids, errors)
    assert all_masses(a) == all_masses(b) == [1] * 10


def test_a_source_that_cannot_be_asked_beforehand_refuses_before_a_buffer_changes():
    class Refusing(Counter):
        def update_priorities(self, ids, errors):
            raise ValueError("not today")

    a = numbered(0, sampler=plain())
    mix = halves(a, Refusing())
    ids = mix.sample(4).ids
    with refused(a, ValueError, "source 'b': not today"):
        mix.update_priorities(ids, [5] * 4)


def test_each_row_keeps_its_own_sources_weight():
    a, b = counting(2, priority=[1, 3], sampler=plain(beta=0)), numbered(100)
    mix = halves(a, b)
    assert mix.sample(8).weights.tolist() == [1] * 8
    batch = mix.sample(8, beta=1)
    assert batch.weights == pytest.approx(np.where(batch.x == 1, 1 / 3, 1))


@pytest.mark.parametrize("output", ["numpy", "torch"])
def test_a_windows_step_ids_lead_back_too(output):
    def episode(start):
        buffer = jr.ReplayBuffer(4, views=[jr.Sequence(3, edges="pad", stride=3)], sampler=plain(), output=output)
        buffer.extend(x=[start, start + 1], terminated=[0, 1], truncated=[0, 0])
        return buffer

    mix = halves(episode(1), episode(101))
    batch = mix.sample(2)
    rows = batch.numpy()[np.argsort(batch.numpy().source)]
    assert rows.x.tolist() == [[1, 2, 0], [101, 102, 0]]
    assert rows.step_ids[:, 2].tolist() == [-1, -1]
    assert (rows.step_ids[:, 0] == rows.ids).all()
    for name, ids in mix.split(batch.step_ids).items():
        mix.sources[name].assign(ids, x=-batch.x)
    assert [source.get(source.ids()).x.tolist() for source in mix.sources.values()] == [[-1, -2], [-101, -102]]


def test_a_stored_field_named_step_ids_is_left_alone():
    assert halves(holding(step_ids=[7]), holding(step_ids=[7])).sample(2).step_ids.tolist() == [7, 7]


@pytest.mark.parametrize("output", ["numpy", "torch"])
@pytest.mark.parametrize("shape", [(6,), (2, 5)])
def test_nests_and_large_fields_keep_their_rows_together(output, shape):
    x = np.arange(8, dtype=np.uint8)
    image = np.tile(x[:, None, None], (1, 128, 128))
    a = holding(output, obs={"image": image[:4], "pair": (x[:4], x[:4] / 2)}, none=np.zeros((4, 0)), x=x[:4])
    b = holding(output, x=x[4:], none=np.zeros((4, 0)), obs={"pair": (x[4:], x[4:] / 2), "image": image[4:]})
    batch = halves(a, b).sample(shape).numpy()
    assert (batch.source == batch.x // 4).all()
    assert (batch.obs["image"] == batch.x[..., None, None]).all()
    assert np.array_equal(batch.obs["pair"], (batch.x, batch.x / 2))
    assert (batch.obs["image"].dtype, batch.obs["image"].flags.c_contiguous) == (np.uint8, True)
    assert batch.none.shape == (*shape, 0)


def test_tensors_stay_on_their_device():
    batch = halves(holding("torch", "meta", x=np.ones((2, 3))), holding("torch", "meta", x=np.ones((2, 3)))).sample(4)
    assert {value.device.type for value in batch.unpack("x", "source", "ids", "weights")} == {"meta"}
    assert batch.x.shape == (4, 3)


def test_tensors_that_numpy_cannot_hold_are_shuffled_alike():
    def narrow(array):
        return torch.tensor(array, dtype=torch.bfloat16)

    batch, expected = halves(Counter(0, narrow), Counter(0, narrow)).sample(8), halves(Counter(), Counter()).sample(8)
    assert batch.x.dtype == torch.bfloat16
    assert (batch.x.tolist(), batch.source.tolist()) == (expected.x.tolist(), expected.source.tolist())


@pytest.mark.parametrize(
    ("other", "match"),
    [
        ({"x": [1.0], "y": [1]}, "source 'b' gives field 'y', but 'a' doesn't"),
        ({"x": [[1.0]]}, r"field 'x' is float32\[\] in source 'a', but float32\[1\] in 'b'"),
        ({"x": [1]}, r"field 'x' is float32\[\] in source 'a', but int64\[\] in 'b'"),
        ({"x": [1.0], "output": "torch"}, "source 'a' gives numpy arrays, but 'b' gives tensors on cpu"),
    ],
)
def test_sources_that_differ_are_refused(other, match):
    mix = halves(holding(x=[1.0]), holding(**other))
    before = mix.state_dict()
    with pytest.raises(ValueError, match=match):
        mix.sample(3)
    assert mix.state_dict() == before


def test_a_field_named_source_is_refused_whenever_it_appears():
    with pytest.raises(ValueError, match="source 'b' has a field named 'source'"):
        halves(numbered(0), holding(source=[1]))
    late = jr.ReplayBuffer(4)
    mix = jr.mix({"late": (late, 1)})
    late.add(source=1)
    with pytest.raises(ValueError, match="source 'late' has a field named 'source'"):
        mix.sample(1)


@pytest.mark.parametrize(
    ("sources", "error", "match"),
    [
        ([(Counter(), 1)], TypeError, "sources must be a dict"),
        ({}, ValueError, "from 1 to 16 sources"),
        ({str(i): (Counter(), 1 / 17) for i in range(17)}, ValueError, "not 17"),
        ({1: (Counter(), 1)}, TypeError, "name must be a string"),
        ({"a": Counter()}, TypeError, "must be a pair"),
        ({"a": (1, Counter())}, TypeError, "must have sample"),
        ({"a": (Counter(), "1")}, TypeError, "the share of 'a'"),
        ({"a": (halves(Counter(), Counter()), 1)}, TypeError, "mixes don't nest"),
    ],
)
def test_bad_sources_are_refused(sources, error, match):
    with pytest.raises(error, match=match):
        jr.mix(sources)


@pytest.mark.parametrize("n", [0, 2.5, (2, 0), (1, 2, 3)])
def test_a_bad_batch_size_is_refused(n):
    with pytest.raises(ValueError, match="batch size"):
        pair()[0].sample(n)


def test_sixteen_sources_keep_all_59_bits_of_their_ids():
    mix = jr.mix({str(i): (Counter(2**59 - 1), 1 / 16) for i in range(16)})
    batch = mix.sample(16)
    mix.update_priorities(batch.ids, batch.source)
    assert [source.updates for source in mix.sources.values()] == [[([2**59 - 1], [i])] for i in range(16)]
    with pytest.raises(ValueError, match="source '0' must give ids from -1"):
        mix.sample(32)


def test_a_sources_minus_one_stays_minus_one():
    batch = halves(Counter(-1), Counter(-1)).sample(2)
    assert (batch.ids.tolist(), sorted(batch.source)) == ([-1, -1], [0, 1])


def draws(mix):
    return [mix.sample(7).ids.tolist() for _ in range(5)]


def test_a_seed_repeats_the_shuffle_and_no_seed_reads_no_global_state():
    def run(seed):
        torch.manual_seed(0)
        np.random.seed(0)  # noqa: NPY002
        return draws(jr.mix({"a": (Counter(), 0.5), "b": (Counter(), 0.5)}, seed=seed))

    assert run(1) == run(1) != run(2)
    assert run(None) != run(None)


def test_a_saved_mix_continues():
    mix, loaded, file = halves(Counter(), Counter()), halves(Counter(), Counter()), io.BytesIO()
    mix.shares = {"a": 0.3, "b": 0.7}
    draws(mix)
    torch.save(json.loads(json.dumps(mix.state_dict())), file)
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    copies = [loaded, pickle.loads(pickle.dumps(mix)), copy.deepcopy(mix)]
    assert [draws(each) for each in copies] == [draws(mix)] * 3


@pytest.mark.parametrize(
    "change", [{"names": ["b", "a"]}, {"shares": [1, 1]}, {"owed": [0]}, {"owed": [0, np.nan]}, {"rng": 0.5}, {"x": 1}]
)
def test_a_bad_state_is_refused_whole(change):
    mix = pair()[0]
    before = mix.state_dict()
    with pytest.raises(ValueError, match=r"state|shares"):
        mix.load_state_dict(before | {"shares": [1, 0], "rng": 1} | change)
    assert mix.state_dict() == before


def test_len_sums_the_sources_and_stats_has_each_under_its_name():
    a, b = numbered(0, 3), numbered(100, 4)
    mix = jr.mix({"a": (a, 1), "b": (b, 0)})
    mix.sample(2)
    assert len(mix) == 7
    assert mix.stats() == {"a": a.stats(), "b": b.stats()}


def test_an_empty_mix_is_true():
    mix = halves(jr.ReplayBuffer(4), jr.ReplayBuffer(4))
    assert (len(mix), bool(mix)) == (0, True)


@pytest.mark.parametrize("output", ["numpy", "torch"])
def test_get_takes_mixed_ids_and_says_where_each_is_from(output):
    mix, _, b = pair(output=output)
    batch = mix.sample((3, 4))
    steps = mix.get(batch.ids)
    assert type(steps.x) is type(steps.source) is type(batch.x)
    assert [steps[key].tolist() for key in ("x", "source")] == [batch[key].tolist() for key in ("x", "source")]
    b.clear()
    with pytest.raises(ValueError, match=r"source 'b': the step with id \d has left"):
        mix.get(batch.ids)


def test_get_refuses_sources_whose_steps_differ():
    with pytest.raises(ValueError, match=r"int64\[\] in source 'a', but float32\[\] in 'b'"):
        halves(holding(x=[1]), holding(x=[0.5])).get([0, 2**59])


def test_a_source_that_lacks_a_call_raises_only_when_it_is_needed():
    mix = halves(numbered(0), Counter())
    assert mix
    (batch,) = mix.batches(4, count=1)
    assert mix.get(batch.ids[batch.source == 0]).x.tolist() == batch.x[batch.source == 0].tolist()
    for call in (lambda: len(mix), mix.stats, lambda: mix.get(batch.ids)):
        with pytest.raises(TypeError, match="source 'b', but Counter has none"):
            call()


def test_a_loop_draws_nothing_ahead_so_a_copy_made_during_it_goes_on_alike():
    mix = pair(0.3)[0]
    batches = mix.batches(5, count=4, prefetch=2)
    next(batches)
    twin = copy.deepcopy(mix)
    assert [batch.ids.tolist() for batch in batches] == [twin.sample(5).ids.tolist() for _ in range(3)]


@pytest.mark.slow
def test_numpy_output_never_imports_torch():
    code = """
        import sys, jitreplay as jr
        buffer = jr.ReplayBuffer(4, output="numpy")
        buffer.add(x=1)
        mix = jr.mix({"a": (buffer, 0.5), "b": (buffer, 0.5)})
        mix.update_priorities(mix.sample(2).ids, [1, 2])
        print("torch" in sys.modules)
    """
    assert run_python(code) == "False"


class Wrapped:
    """A source that a mix knows nothing about, so that no kernel joins its batches."""

    def __init__(self, buffer):
        self.sample, self.update_priorities = (lambda n: buffer.sample(n)), buffer.update_priorities


def nested(output, seed, **options):
    buffer, rng = jr.ReplayBuffer(50, output=output, seed=seed, **options), np.random.default_rng(seed)
    obs = {"image": rng.integers(256, size=(50, 13, 11), dtype="u1"), "pair": (rng.random(50), rng.random((50, 3)))}
    flags = rng.random(50) < 0.1
    buffer.extend(obs=obs, reward=rng.random(50), terminated=flags, truncated=flags, priority=rng.random(50))
    return buffer


@pytest.mark.parametrize("output", ["numpy", "torch"])
@pytest.mark.parametrize("sampler", [jr.Prioritized(), jr.Epochs()], ids=str)
def test_the_kernel_joins_what_python_would(output, sampler):
    def play(wrap):
        buffers = [nested(output, seed, sampler=sampler) for seed in range(3)]
        mix = jr.mix({str(i): (wrap(buffers[i]), share) for i, share in enumerate([0.3, 0.69, 0.01])}, seed=0)
        for views in ([], [jr.Sequence(3, edges="pad")], [jr.NStep(2, 0.5)]):
            for buffer in buffers:
                buffer.views = views
            yield from [mix.sample(n) for n in (20, 20, 31, 17, 1, 1, 20, 20)]

    for quick, general in zip(play(lambda buffer: buffer), play(Wrapped), strict=True):
        assert repr(quick) == repr(general)
        torch.testing.assert_close(*({**b, "ids": b.ids, "w": b.weights} for b in (quick, general)), rtol=0, atol=0)


@needs_tensors_in_kernels
def test_a_mix_of_buffers_joins_in_a_kernel_and_still_refuses_unlike_rows():
    a, b = nested("torch", 0), nested("torch", 1)
    mix = halves(a, b)
    mix.sample(8)
    assert "rows_of" not in python_functions(lambda: mix.sample(7))
    b.views = [jr.NStep(2, 0.5)]
    with pytest.raises(ValueError, match="'b' gives field 'discount', but 'a' doesn't"):
        mix.sample(8)


def test_every_call_names_a_source_that_is_closed():
    mixed, _, b = pair()
    ids = mixed.sample(4).ids
    b.close()
    calls = [lambda: mixed.sample(4), lambda: mixed.get(ids), lambda: mixed.update_priorities(ids, np.ones(4))]
    for call in (*calls, lambda: len(mixed), mixed.stats):
        with pytest.raises(ValueError, match="source 'b': the buffer is closed"):
            call()


def test_no_ids_give_the_fields_while_a_source_is_still_empty():
    mixed = jr.mix({"online": (jr.ReplayBuffer(8, output="numpy"), 0.75), "offline": (numbered(0), 0.25)})
    assert {name: column.shape for name, column in mixed.get([]).items()} == {"x": (0,), "source": (0,)}
