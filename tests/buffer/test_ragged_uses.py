"""Ragged and text fields in what is built on buffers and batches."""

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from torch.utils import _pytree
from torch.utils.data import DataLoader

import jitreplay as jr
from jitreplay import classic, plots
from jitreplay.diagnostics.cli import main
from tests.buffer.test_torch import compiles
from tests.stored import read_arrays, read_sealed, write_arrays, write_sealed
from tests.varying import FIELDS, assert_follows_from_x, filled, of_each, points, steps, text

OUTPUTS = pytest.mark.parametrize("options", [{}, {"output": "numpy"}, {"transfer": "copy"}], ids=str)
TOKENS = jr.Ragged("float32", max_length=8)


@OUTPUTS
def test_a_mix_joins_them_whatever_their_limits(options):
    shorter = FIELDS | {
        "points": jr.Ragged("float32", max_length=3, shape=(2,)),
        "names": jr.Text(max_length=2, count=2),
    }
    mixed = jr.mix(
        {"a": (filled(range(10), **options), 0.5), "b": (filled(range(10, 20), shorter, **options), 0.5)}, seed=0
    )
    for size in (1, 8, 8, (3, 5)):
        assert_follows_from_x(batch := mixed.sample(size))
        assert batch.source.tolist() == (batch.x // 10).tolist()
    for ids in (batch.ids, batch.ids[0, 0], batch.ids[0, :0]):
        assert_follows_from_x(mixed.get(ids))
    assert mixed.get(batch.ids).x.tolist() == batch.x.tolist()


def test_a_mix_joins_their_windows():
    options = {"views": [jr.Sequence(3, edges="skip")], "ends": jr.Ends(None, None)}
    mixed = jr.mix({"a": (filled(range(10), **options), 0.5), "b": (filled(range(10, 20), **options), 0.5)}, seed=0)
    assert_follows_from_x(batch := mixed.sample((2, 4)))
    assert batch.points.lengths.shape == (2, 4, 3)


@pytest.mark.parametrize(
    ("spec", "value", "shown"),
    [
        (jr.Field((), "int64"), 1, r"int64\[\]"),
        (jr.Text(max_length=4), "a", r"str\[\]"),
        (jr.Ragged("int32", max_length=8), [1], r"int32\[ragged\]"),
        (jr.Ragged("float32", max_length=8, count=1), [[1]], r"float32\[1, ragged\]"),
        (jr.Ragged("float32", max_length=8, shape=1), [[1]], r"float32\[ragged, 1\]"),
    ],
)
def test_a_mix_refuses_unlike_ones(spec, value, shown):
    a, b = jr.ReplayBuffer(2, {"v": TOKENS}), jr.ReplayBuffer(2, {"v": spec})
    a.add(v=[1])
    b.add(v=value)
    with pytest.raises(ValueError, match=rf"is float32\[ragged\] in source 'a', but {shown} in 'b'"):
        jr.mix({"a": (a, 0.5), "b": (b, 0.5)}).sample(2)


@OUTPUTS
@pytest.mark.parametrize("size", [4, (2, 3)])
def test_batches_that_were_drawn_ahead_are_saved(tmp_path, options, size):
    buffer = filled(range(20), **options)
    with buffer.batches(size, prefetch=2) as batches:
        next(batches)
        buffer.extend(steps(range(100, 164)))  # their steps leave
        buffer.save(tmp_path)
        expected = [next(batches).x.tolist() for _ in range(2)]
    found = list(jr.load(tmp_path).batches(size, count=2))
    assert [batch.x.tolist() for batch in found] == expected
    for batch in found:
        assert batch.x.max() < 20
        assert_follows_from_x(batch)


@pytest.mark.parametrize(
    ("change", "match"),
    [
        (lambda ragged, data: data.put(0, 3), "add up to"),
        (lambda ragged, data: data.put(7, 255), "0 or more"),
        (lambda ragged, data: data.put(-1, 255), "utf-8"),
        (lambda ragged, data: ragged[0].update(leaf=1), "ragged leaf"),
        (lambda ragged, data: ragged[0]["values"].update(dtype="|i1"), "must be bytes"),
        (lambda ragged, data: ragged[0]["values"].update(shape=[]), "array of entries"),
        (lambda ragged, data: ragged.clear(), "don't take the"),
    ],
)
def test_a_damaged_batch_that_was_drawn_ahead_is_refused(tmp_path, change, match):
    buffer = jr.ReplayBuffer(2, {"text": jr.Text(max_length=4)})
    buffer.add(text="ab")
    with buffer.batches(2, prefetch=1) as batches:
        next(batches)
        buffer.save(tmp_path)
    arrays = read_arrays(tmp_path)
    document = read_sealed(tmp_path / "manifest.json")
    change(document["queue"]["batches"][0]["ragged"], arrays["queue"])
    write_arrays(tmp_path, arrays)
    write_sealed(tmp_path / "manifest.json", read_sealed(tmp_path / "manifest.json") | {"queue": document["queue"]}, 2)
    with pytest.raises(jr.CheckpointError, match=match):
        jr.load(tmp_path)


@pytest.mark.parametrize("output", ["torch", "numpy"])
def test_a_tensordict_has_them_padded_or_as_text(output):
    buffer = filled(range(8), output=output)
    data = buffer.get([[1, 2], [4, 0]]).to_tensordict()
    assert data["points", "padded"][0].tolist() == [[[1, 0], [0, 0]], [[2, 0], [2, 1]]]
    assert data[0]["points", "mask"].tolist() == [[True, False], [True, True]]
    assert data["said", "text"] == [[text(1), text(2)], [text(4), ""]]
    assert (data[1, 0]["said", "text"], data[1, 0]["names"]) == (text(4), ["4", ""])
    assert buffer.get(1).to_tensordict()["said", "text"] == text(1)
    assert buffer.get([]).to_tensordict().batch_size == (0,)


@compiles
def test_a_ragged_array_is_a_pytree_and_compiles():
    batch = filled(range(8)).sample(4)
    assert_follows_from_x(copy := _pytree.tree_map_only(torch.Tensor, torch.clone, batch))
    assert copy.points.values.data_ptr() != batch.points.values.data_ptr()
    assert ".points.lengths" in [_pytree.keystr(path) for path, _ in _pytree.tree_flatten_with_path(batch)[0]]

    def total(batch):
        return batch.points.values.sum() + batch.points.offsets[-1] + batch.to("cpu").points.lengths.sum()

    torch.compiler.reset()
    assert torch.compile(total, fullgraph=True, backend="eager")(batch) == total(batch)


@pytest.mark.parametrize(("output", "workers"), [("numpy", 0), pytest.param("torch", 1, marks=pytest.mark.slow)])
def test_a_data_loader_gives_them(output, workers):
    dataset = filled(range(8), output=output).dataset(4, count=2)
    batches = list(DataLoader(dataset, batch_size=None, num_workers=workers))
    assert len(batches) == 2
    for batch in batches:
        assert_follows_from_x(batch)


def test_cards_and_the_command_show_them(tmp_path, capsys):
    buffer = filled(range(8))
    card = buffer.get([1, 2])._repr_html_()
    assert all(part in card for part in ("(2, ragged, 2)", "(2, 2, ragged)", "str, such as &#x27;&lt;b&gt;🙂1"))
    assert all(part in buffer._repr_html_() for part in ("(ragged, 2)", "up to 64 bytes", "up to 8 entries each"))
    assert "(0,)" in buffer.get([])._repr_html_()
    buffer.save(tmp_path)
    assert main(["info", str(tmp_path)]) == main(["verify", str(tmp_path)]) == 0
    assert "said.group.0: Ragged('int32', max_length=8, count=2)" in capsys.readouterr().out


def test_frames_passes_over_them():
    buffer = jr.ReplayBuffer(
        2, {"text": jr.Text(max_length=9), "images": jr.Ragged("uint8", max_length=2, shape=(8, 8))}
    )
    buffer.add(text="$x^$", images=np.ones((2, 8, 8), "uint8"), obs=np.eye(8))
    assert plots.frames(buffer, ax=Figure().subplots()).get_title() == "obs"
    with pytest.raises(ValueError, match="needs images of one shape, but field 'images' is Ragged"):
        plots.frames(buffer, field="images")
    with pytest.raises(ValueError, match="no field of images"):
        plots.frames(filled(range(2)))


def test_an_audit_reads_their_values():
    obs = {"v": TOKENS, "t": jr.Text(max_length=8)}
    fields = {"obs": obs, "next_obs": obs, "same": TOKENS, "note": obs["t"], "long": TOKENS, "none": TOKENS}
    buffer = jr.ReplayBuffer(8, fields, ends=jr.Ends(None, None))
    buffer.extend(
        obs={"v": [[], [1, np.nan], [2], [3, 3], [4]], "t": ["a", "b", "c", "d", "e"]},
        next_obs={"v": [[1, np.nan], [2], [3, 4], [4, 4], [np.inf]], "t": ["b\0", "c", "d", "e", "f"]},
        same=[[1, 2]] * 5,
        note=["<i>"] * 5,
        long=[[1, 2]] * 4 + [[1, 3]],
        none=[[]] * 5,
    )
    findings = jr.audit(buffer).findings
    assert {(each.kind, each.field): each.ids for each in findings} == {
        ("nan", "obs.v"): (1,),
        ("nan", "next_obs.v"): (0,),
        ("inf", "next_obs.v"): (4,),
        ("mismatch", "next_obs.v"): (2, 3),
        ("mismatch", "next_obs.t"): (0,),
        **{("constant", name): (0, 1, 2, 3, 4) for name in ("same", "note", "none")},
    }
    assert "note is constant at '<i>' (all 5 steps)" in [each.message for each in findings]
    assert jr.audit(filled(range(20), ends=jr.Ends(None, None))).findings == ()


def test_an_audit_notes_twins_of_two_kinds():
    buffer = jr.ReplayBuffer(8, {"obs": TOKENS}, ends=jr.Ends(None, None))
    buffer.extend(obs=[[1], [2, 2]], next_obs=[2, 1])
    assert [(each.kind, each.field) for each in jr.audit(buffer).findings] == [("unlike", "next_obs")]


def test_a_rollout_holds_them():
    rollout = jr.RolloutBuffer(3, 2, FIELDS | {"next_obs": FIELDS["points"]}, ends=jr.Ends(None, None), seed=0)
    for start in (0, 10):
        for x in range(start, start + 6, 2):
            rollout.add(steps([x, x + 1]), reward=[0, 0], value=[0.0, 0.0], next_obs=of_each(points, [x + 2, x + 3]))
        rollout.finish(lambda obs: obs.lengths, gamma=1, lam=1)
        assert rollout.batch().returns.tolist() == [(start + 6) % 4] * 3 + [(start + 7) % 4] * 3
        rollout.load_state_dict(rollout.state_dict())
        batches = list(rollout.minibatches(4))
        assert sorted(x for batch in batches for x in batch.x.tolist()) == list(range(start, start + 6))
        for batch in batches:
            assert_follows_from_x(batch)
    with pytest.raises(ValueError, match="'reward' of real numbers, but it is Ragged"):
        jr.RolloutBuffer(3, None, {"reward": TOKENS}, ends=jr.Ends(None, None)).add(reward=[1], value=0.0)


def test_a_dataset_fills_them_and_minari_refuses_them(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    data = {
        "observations": np.array(["a", "b🙂", ""]),
        "next_observations": np.array(["b🙂", "", "d"]),
        "actions": np.arange(6).reshape(3, 2),
        "rewards": np.ones(3),
        "terminals": np.array([False, False, True]),
    }
    buffer = jr.datasets.from_arrays(data, fields={"obs": jr.Text(max_length=8), "action": TOKENS})
    batch = buffer.get(buffer.ids())
    assert (batch.obs, batch.next_obs) == (["a", "b🙂", ""], ["b🙂", "", "d"])
    assert batch.action.tolist() == data["actions"].tolist()
    with pytest.raises(TypeError, match="writes arrays of one shape, but field 'obs' is Text"):
        jr.datasets.to_minari(buffer, "text-v0")
    assert not list(tmp_path.iterdir())


def test_a_classic_memory_refuses_them_and_says_what_takes_them():
    memory = classic.TransitionMemory(4)
    memory.push([1], 0)
    with pytest.raises(ValueError, match=r"use a jr\.ReplayBuffer with fields=\{'item 0': jr\.Ragged"):
        memory.push([1, 2], 0)
    assert len(memory) == 1
