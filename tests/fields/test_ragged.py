"""`Ragged` and `Text` fields: what goes in, and what is refused."""

import numpy as np
import pytest
import torch

import jitreplay as jr

TEXTS = ["", "plain", "a\0b\0", "🙂 é", "<b>&"]


def everything(buffer, name):
    value = buffer.get(buffer.ids())[name]
    return value if isinstance(value, list) else value.tolist()


@pytest.mark.parametrize("options", [{}, {"output": "numpy"}, {"transfer": "copy"}], ids=str)
def test_values_come_back_as_they_were_added(options):
    points = jr.Ragged("float32", max_length=3, shape=2)
    fields = {"text": jr.Text(max_length=8), "pair": (jr.Field(), {"points": points})}
    buffer = jr.ReplayBuffer(5, fields, **options)
    for i, text in enumerate(TEXTS):
        buffer.add(text=text, pair=(i, {"points": np.full((i % 4, 2), i)}), other=i)
    batch = buffer.sample((2, 20))
    assert batch.text == [[TEXTS[i] for i in row] for row in batch.other.tolist()]
    assert batch.pair[1]["points"].tolist() == [[[[i, i]] * (i % 4) for i in row] for row in batch.other.tolist()]
    nothing = buffer.get([])
    assert (nothing.text, tuple(nothing.pair[1]["points"].padded().shape)) == ([], (0, 0, 2))
    assert type(batch.pair[1]["points"].values) is type(batch.ids)


@pytest.mark.parametrize(
    "group",
    [
        [[1, 2], [3, 4]],
        ([1.0, 2.0], np.array([3, 4], np.uint8)),
        torch.tensor([[1, 3], [2, 4]]).T,
        jr.RaggedArray(torch.arange(1, 5), [2, 2]),
        torch.nested.nested_tensor([torch.tensor([1, 2]), torch.tensor([3, 4])], layout=torch.jagged),
    ],
    ids=lambda group: type(group).__name__,
)
def test_a_group_may_come_in_any_form(group):
    buffer = jr.ReplayBuffer(4, {"x": jr.Ragged("int32", max_length=2, count=2)})
    buffer.add(x=group)
    buffer.extend(x=(group, [[], [5]]))
    assert everything(buffer, "x") == [[[1, 2], [3, 4]]] * 2 + [[[], [5]]]


def test_several_envs_take_lists_and_masked_values_are_ignored():
    buffer = jr.ReplayBuffer(8, {"x": jr.Ragged("int64", max_length=9), "t": jr.Text(max_length=9)}, num_envs=2)
    buffer.extend(x=[[[1], [2**63 - 1, 2]], [[], [3]]], t=[["a", "b"], ["c", "d"]])
    buffer.add(x=[None, [4, 4]], t=[None, "e"], where=[False, True])
    buffer.add(x=[5], t="f", envs=0)
    assert everything(buffer, "x") == [[1], [], [5], [2**63 - 1, 2], [3], [4, 4]]
    assert everything(buffer, "t") == list("acfbde")


def test_views_read_them_like_any_field():
    words = jr.Text(max_length=9)
    fields = {"obs": words, "next_obs": words, "x": jr.Ragged("int8", max_length=9)}
    buffer = jr.ReplayBuffer(9, fields, views=[jr.Sequence(3, edges="pad"), jr.NStep(2, 0.5)])
    for i, word in enumerate("ab"):
        buffer.add(obs=word, next_obs=word.upper(), x=[7] * (i + 1), reward=1, terminated=i == 1, truncated=False)
    row = buffer.get(0, views=True)
    assert (row.obs, row.next_obs, row.x.tolist()) == (["a", "b", ""], ["B", "B", ""], [[7], [7, 7], []])


def test_an_assign_takes_values_of_the_same_lengths():
    buffer = jr.ReplayBuffer(3, {"x": jr.Ragged("float32", max_length=9000, count=2), "t": jr.Text(max_length=2)})
    buffer.extend(x=[[[9], []], [[0] * 5000, [1]], [[2], [3]], [[4], [5]]], t=["", "ab", "é", "cd"])
    drawn = buffer.get([1, 2]).x
    buffer.assign([1, 2], x=jr.RaggedArray(drawn.values + 10, drawn.lengths))
    buffer.assign([0, 3, 3], x=[None, [[6], [6]], [[7], [8]]], t="zz")
    with pytest.raises(ValueError, match="can't change a length"):
        buffer.assign([2, 3], t=["ok", "x"])
    assert everything(buffer, "x") == [[[10] * 5000, [11]], [[12], [13]], [[7], [8]]]
    assert everything(buffer, "t") == ["ab", "é", "zz"]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"x": [[1] * 4, []]}, "max_length=3, but a value has 4 entries"),
        ({"x": [[1]]}, "list of 2 values here, for count=2, but got 1"),
        ({"x": [1, 2]}, r"needs shape \(length,\)"),
        ({"x": [[[1]], []]}, r"but one has shape \(1, 1\)"),
        ({"x": [[1], [256]]}, "can't hold 256"),
        ({"x": [[1], [0.5]]}, "can't hold 0.5"),
        ({"x": ["a", "b"]}, "needs shape"),
        ({"t": "éé"}, "4 bytes in UTF-8"),
        ({"t": "\ud800"}, "lone surrogate"),
        ({"t": b"a"}, "Decode it first"),
        ({"t": ["a"]}, "takes a str"),
    ],
    ids=lambda each: ascii(each)[:30],
)
def test_a_bad_value_is_refused_whole(change, words):
    buffer = jr.ReplayBuffer(4, {"x": jr.Ragged("uint8", max_length=3, count=2), "t": jr.Text(max_length=3)})
    good = {"x": [[1], [2, 3]], "t": "abc"}
    buffer.add(good)
    with pytest.raises((TypeError, ValueError), match=words):
        buffer.add(good | change)
    with pytest.raises((TypeError, ValueError), match=words):
        buffer.extend({name: [value, change.get(name, value)] for name, value in good.items()})
    assert (everything(buffer, "x"), everything(buffer, "t")) == ([good["x"]], ["abc"])


@pytest.mark.parametrize(
    ("first", "call", "declaration"),
    [
        ({"x": [1, 2]}, lambda buffer: buffer.add(x=[1]), "{'x': jr.Ragged('int64', max_length=1024)}"),
        (None, lambda buffer: buffer.extend(x=[[0.5], []]), "{'x': jr.Ragged('float32', max_length=1024)}"),
        (
            {"o": {"x": np.ones((2, 3))}},
            lambda buffer: buffer.add(o={"x": np.ones((5, 3))}),
            "{'o': {'x': jr.Ragged('float32', max_length=1024, shape=(3,))}}",
        ),
        ({"x": "ab"}, lambda buffer: buffer.add(x="abc"), "{'x': jr.Text(max_length=4096)}"),
    ],
)
def test_another_length_for_an_inferred_field_shows_the_declaration(first, call, declaration):
    buffer = jr.ReplayBuffer(4, output="numpy")
    if first:
        buffer.add(first)
    with pytest.raises(ValueError, match="If its length varies") as caught:
        call(buffer)
    assert f"fields={declaration}" in str(caught.value)


@pytest.mark.parametrize("fields", [None, {"x": jr.Ragged("int64", max_length=9)}])
@pytest.mark.parametrize("call", [lambda b, group: b.add(x=group), lambda b, group: b.extend(x=[group, group])])
def test_a_group_of_several_lengths_shows_a_declaration_that_takes_it(fields, call):
    group, advised = [[1, 2], [3], [4]], "{'x': jr.Ragged('int64', max_length=1024, count=3)}"
    with pytest.raises(ValueError, match="If its length varies") as caught:
        call(jr.ReplayBuffer(4, fields), group)
    assert f"fields={advised}" in str(caught.value)
    call(buffer := jr.ReplayBuffer(4, eval(advised)), group)
    assert buffer.sample(1).x.tolist() == [group]


@pytest.mark.parametrize("transfer", ["direct", "mirror"])
def test_a_device_that_gathers_is_refused(transfer):
    with pytest.raises(ValueError, match="Use transfer='copy'"):
        jr.ReplayBuffer(4, {"t": jr.Text(max_length=3)}, transfer=transfer)


@pytest.mark.parametrize("form", [list, tuple, lambda numbers: np.array(numbers, object)])
@pytest.mark.parametrize(("dtype", "numbers"), [("uint64", [2**63 + 1, 1]), ("int64", [2**53 + 1, 1.0])])
def test_large_integers_are_not_rounded(form, dtype, numbers):
    buffer = jr.ReplayBuffer(4, {"x": jr.Ragged(dtype, max_length=2)}, output="numpy")
    buffer.add(x=form(numbers))
    buffer.extend(x=[form(numbers), [3]])
    assert everything(buffer, "x") == [numbers, numbers, [3]]
