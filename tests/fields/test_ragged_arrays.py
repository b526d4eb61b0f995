"""`RaggedArray`, and `pack`."""

import pickle

import numpy as np
import pytest
import torch

import jitreplay as jr

ROWS = [[[1, 2], []], [[3], [4, 5, 6]]]


@pytest.fixture(params=["numpy", "torch", "with a gradient"])
def array(request):
    values = np.arange(1.0, 7.0) if request.param == "numpy" else torch.arange(1.0, 7.0)
    return jr.RaggedArray(values.requires_grad_() if "gradient" in request.param else values, [[2, 0], [1, 3]])


def test_it_knows_where_its_values_lie(array):
    assert (array.tolist(), array.offsets.tolist(), len(array)) == (ROWS, [0, 2, 2, 3, 6], 2)
    assert pickle.loads(pickle.dumps(array)).tolist() == ROWS


@pytest.mark.skipif(torch.__version__ < "2.4", reason="torch can't make jagged tensors from offsets")
def test_it_becomes_a_jagged_tensor(array):
    assert [row.tolist() for row in array.to_nested().unbind()] == array.flatten().tolist() == ROWS[0] + ROWS[1]


def test_padding_goes_on_either_side(array):
    assert array.padded().tolist() == [[[1, 2, 0], [0, 0, 0]], [[3, 0, 0], [4, 5, 6]]]
    left = array.padded(-1, side="left", length=4)
    assert left.tolist() == [[[-1, -1, 1, 2], [-1] * 4], [[-1, -1, -1, 3], [-1, 4, 5, 6]]]
    assert array.mask(side="left", length=4).tolist() == (left > 0).tolist()
    assert array.padded()[array.mask()].tolist() == array.values.tolist()
    with pytest.raises(ValueError, match="length=2 would cut a value of 3"):
        array.padded(length=2)


def test_a_long_padding_is_filled_to_its_end_with_a_number_that_fits():
    array = jr.RaggedArray(np.ones((1, 3), np.uint8), [1, 0])
    assert array.padded(9, length=5000).sum() == 3 + 9 * 3 * 9999
    with pytest.raises(ValueError, match="can't hold -100"):
        array.padded(-100)


def test_an_index_selects_rows(array):
    assert array[[1, 1]].tolist() == [ROWS[1]] * 2
    assert array[:, 1].tolist() == [[], [4, 5, 6]]
    assert array[array.lengths > 1].tolist() == [[1, 2], [4, 5, 6]]
    assert (type(array[1, 1]), array[1, 1].tolist()) == (type(array.values), [4, 5, 6])
    assert [row.tolist() for row in array] == ROWS


@pytest.mark.parametrize("index", [2, 2.5, "text", 2**63, slice(0, 1, 0), [[0], [0, 1]], (0, 0, 0)], ids=str)
def test_a_bad_index_is_refused(array, index):
    with pytest.raises(IndexError, match="selects no values of RaggedArray"):
        array[index]


def test_only_a_dense_tensor_holds_values():
    assert jr.RaggedArray(torch.tensor([1j]).conj(), [1]).padded().tolist() == [[-1j]]
    for values in (torch.ones(3, device="meta"), torch.ones(3).to_sparse()):
        with pytest.raises(TypeError, match="plain, dense tensor"):
            jr.RaggedArray(values, [1, 2])


def test_a_list_larger_than_memory_is_no_fill():
    with pytest.raises(MemoryError, match="Pass fewer"):
        jr.RaggedArray([1], [1]).padded([[[[0] * 3000] * 3000] * 3000] * 3000)


def test_iterating_gives_each_value_by_itself(array):
    assert [(type(value), value.tolist()) for value in array.flatten()] == [
        (type(array.values), value) for value in ROWS[0] + ROWS[1]
    ]
    assert list(array[:0]) == []
    with pytest.raises(TypeError, match="is one value"):
        list(jr.RaggedArray(array.values, 6))


def test_lengths_that_were_changed_in_place_are_refused(array):
    array.lengths[0, 0] = 10**9
    for call in (array.padded, array.tolist, lambda: array[0], lambda: jr.RaggedArray([1], [2, -1])):
        with pytest.raises(ValueError, match="add up to the first axis"):
            call()


def test_a_batchs_rows_can_be_selected_converted_and_pickled():
    buffer = jr.ReplayBuffer(3, {"x": jr.Ragged("int8", max_length=2), "t": jr.Text(max_length=1, count=2)})
    buffer.extend(x=[[1], [], [2, 3]], t=[["a", "b"], ["c", ""], ["e", "f"]])
    batch = buffer.get([0, 1, 2])
    for rows in (batch[batch.ids != 1], batch.numpy()[::2].to("cpu"), pickle.loads(pickle.dumps(batch))[[0, 2]]):
        assert (rows.x.tolist(), rows.t) == ([[1], [2, 3]], [["a", "b"], ["e", "f"]])
    assert (batch[2].x.tolist(), batch[2].t) == ([2, 3], ["e", "f"])
    assert repr(batch) == "Batch(batch_size=3, x: int8[3, ragged], t: str[3, 2])"


@pytest.mark.parametrize("seed", range(20))
def test_packing_is_first_fit_decreasing(seed):
    rng = np.random.default_rng(seed)
    budget = int(rng.integers(1, 40))
    lengths = rng.integers(0, budget + 1, (rng.integers(30), 2))
    groups = []
    for position in sorted(range(lengths.size), key=lambda position: -lengths.flat[position]):
        fitting = [group for group in groups if lengths.flat[[*group, position]].sum() <= budget]
        fitting[0].append(position) if fitting else groups.append([position])
    assert [group.tolist() for group in jr.pack(torch.tensor(lengths), budget)] == groups


@pytest.mark.parametrize("lengths", [[3, 9], [3, -1]])
def test_a_length_that_no_group_can_take_is_refused(lengths):
    with pytest.raises(ValueError, match=f"budget of 8, but one is {lengths[1]}"):
        jr.pack(lengths, 8)


def test_values_are_not_packed_in_place_of_their_lengths():
    with pytest.raises(TypeError, match="Pass its `lengths`"):
        jr.pack(jr.RaggedArray([1, 2, 3, 4], [2, 2]), 4)
