"""Views that users write."""

import pickle
from dataclasses import dataclass

import numpy as np
import pytest

import jitreplay as jr
from tests.helpers import assert_frequencies


@dataclass(frozen=True)
class Around(jr.CustomView):
    reads = ("x",)

    def choose(self, drawn, rng):
        return {"ends": drawn.at(np.stack([-drawn.before, drawn.after], 1)), "any": drawn.random()}

    def compute(self, rows, chosen):
        return {"ends": chosen["ends"]["x"], "any": chosen["any"]["x"], "double": 2 * rows["x"]}


class Scripted(jr.CustomView):
    ids = staticmethod(lambda drawn: drawn.ids)
    columns = staticmethod(lambda rows, chosen: {"y": chosen["step"]["x"]})

    def choose(self, drawn, rng):
        return {"step": self.ids(drawn)}

    def compute(self, rows, chosen):
        return self.columns(rows, chosen)


def filled(view, **options):
    """It holds the episodes x = 2, 3 and 4, 5, 6 and 7, 8, the last of which is open."""
    buffer = jr.ReplayBuffer(7, views=view, ends=jr.Ends("done", None), seed=0, **options)
    buffer.extend(x=np.arange(9), done=np.isin(np.arange(9), [3, 6]))
    return buffer


@pytest.mark.parametrize("options", [{}, {"output": "numpy"}, {"transfer": "mirror"}], ids=str)
def test_it_knows_each_episodes_bounds(options):
    batch = filled(Around(), **options).sample((3, 700)).numpy()
    assert np.array_equal(batch.ends, np.array([[2, 3]] * 4 + [[4, 6]] * 3 + [[7, 8]] * 2)[batch.x])
    assert np.array_equal(batch.double, 2 * batch.x)
    assert_frequencies(batch.any, dict.fromkeys(range(2, 9), 1))


def test_it_repeats_across_a_load_and_get_shows_its_columns(tmp_path):
    buffer = filled(Around())
    buffer.save(tmp_path)
    assert dict(buffer.get(5, ["ends"], views=True).numpy())["ends"].tolist() == [4, 6]
    with pytest.raises(ValueError, match="pass the views again"):
        jr.load(tmp_path)
    copies = jr.load(tmp_path, views=[Around()]), pickle.loads(pickle.dumps(buffer))
    assert [copy.sample(20).any.tolist() for copy in copies] == [buffer.sample(20).any.tolist()] * 2


def test_a_halfs_random_steps_are_its_own():
    for half in filled(Around()).split(0.3, seed=0):
        assert set(half.sample(200).any.tolist()) == set(half.ids().tolist())


@pytest.mark.parametrize(
    ("method", "result", "words"),
    [
        ("ids", lambda drawn: drawn.ids + 9, "never issued"),
        ("ids", lambda drawn: drawn.ids * 0, "id 0, whose step this reader doesn't hold"),
        ("ids", lambda drawn: drawn.ids / 1, "must be integers"),
        ("ids", lambda drawn: drawn.ids[1:], r"shape \(2,\), but 3 steps"),
        ("ids", lambda drawn: drawn.at(3), "outside its episode"),
        ("ids", lambda drawn: drawn.at(drawn.after / 2), "offsets must be integers"),
        ("columns", lambda rows, chosen: {"ids": rows["x"]}, "no column can be named 'ids'"),
        ("columns", lambda rows, chosen: {"y": ["a"] * 3}, "must hold numbers"),
        ("columns", lambda rows, chosen: rows.update(x=rows) or {"y": rows}, "deep"),
        ("columns", lambda rows, chosen: None, "must return a dict"),
    ],
)
@pytest.mark.parametrize("sampler", [jr.Epochs(), jr.Prioritized(), jr.Fifo()], ids=lambda each: type(each).__name__)
def test_a_bad_result_raises_and_changes_nothing(sampler, method, result, words):
    view = Scripted()
    buffer, twin = filled(view, sampler=sampler), filled(Scripted(), sampler=sampler)
    setattr(view, method, result)
    with pytest.raises(ValueError, match=words):
        buffer.sample(3)
    delattr(view, method)
    assert (buffer.sample(5).y.tolist(), buffer.stats()) == (twin.sample(5).y.tolist(), twin.stats())


def test_a_row_whose_chosen_step_was_overwritten_is_drawn_again():
    view = Scripted()
    buffer, writes = filled(view), [[9, 10]]

    def oldest_then_write(drawn):
        ids = np.where(drawn.ids % 2, drawn.ids, drawn.at(-drawn.before))
        if writes:
            buffer.extend(x=writes.pop(), done=[False, False])
        return ids

    view.ids, view.columns = oldest_then_write, lambda rows, chosen: {"y": chosen["step"]["x"] - chosen["step"]["ids"]}
    batch = buffer.sample(200)
    assert (batch.y.tolist(), batch.x.tolist()) == ([0] * 200, batch.ids.tolist())


@pytest.mark.parametrize("again", [np.ones((64, 1), int), np.full((64, 3), 0.5), {"a": np.ones(64)}], ids=range(3))
def test_a_column_that_changes_its_form_for_redrawn_rows_is_refused(again):
    view, results = Scripted(), [again, np.zeros((64, 3), int)]
    buffer = filled(view)

    def overwrite_once(drawn):
        if len(results) == 2:
            buffer.extend(x=np.arange(7), done=np.zeros(7, bool))
        return drawn.ids

    view.ids, view.columns = overwrite_once, lambda rows, chosen: {"y": results.pop()}
    with pytest.raises(ValueError, match=r"gave {'y': 'int64\[3\]'}, and then .* for rows that were drawn again"):
        buffer.sample(64)


def test_a_name_that_the_base_uses_is_refused():
    @dataclass(frozen=True)
    class Far(Around):
        horizon: int = 5

    with pytest.raises(TypeError, match="Far.horizon needs another name"):
        filled(Far())
