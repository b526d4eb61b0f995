"""One good call of everything to do with values that vary in length, `Offsets` and `CustomView`."""

from functools import partial
from typing import Any

import numpy as np

import jitreplay as jr
from tests.soak.calls import IDS, STEP, buffer, fill_as
from tests.soak.calls_table import Call, plain, use

_FIELDS = {
    "tokens": jr.Ragged("int32", max_length=8),
    "group": jr.Ragged("float32", max_length=8, shape=(2,), count=2),
    "text": jr.Text(max_length=8),
}
_STEP = {"tokens": [1, 2, 3], "group": [np.ones((1, 2)), np.ones((0, 2))], "text": "a🙂"}
_STEPS = {name: [value] * 3 for name, value in _STEP.items()}


def _array() -> jr.RaggedArray:
    return jr.RaggedArray(np.arange(9), np.array([3, 3, 3]))


def _varying(**options: Any) -> jr.ReplayBuffer:
    made = jr.ReplayBuffer(4, _FIELDS, seed=0, **options)
    for _ in range(2):
        made.extend(_STEPS)
    return made


def _use_array(array: Any) -> None:
    if isinstance(array, jr.RaggedArray):
        use(array)
        array.tolist()
        assert array.padded().shape[: array.lengths.ndim + 1] == array.mask().shape


def _fill_with(value: Any, spec: Any) -> None:
    made = jr.ReplayBuffer(4, {"value": spec})
    made.add(value=value)
    use(made)


class _Returning(jr.CustomView):
    """Returns what it is told to."""

    chosen: Any = {"other": IDS}  # noqa: RUF012
    columns: Any = {"extra": np.ones(3)}  # noqa: RUF012

    def choose(self, drawn: jr.DrawnSteps, rng: Any) -> Any:
        self.drawn = drawn
        return self.chosen

    def compute(self, rows: Any, chosen: Any) -> Any:
        return self.columns


class _ViewResults:
    """Samples once, with this result from one of a custom view's methods."""

    def __init__(self) -> None:
        self.buffer = buffer(views=[_Returning()])

    def _sample(self, chosen: Any = _Returning.chosen, columns: Any = _Returning.columns) -> jr.Batch:
        vars(self.buffer.views[0]).update(chosen=chosen, columns=columns)
        return self.buffer.sample(len(IDS))

    def choose(self, chosen: Any) -> jr.Batch:
        return self._sample(chosen=chosen)

    def compute(self, columns: Any) -> jr.Batch:
        return self._sample(columns=columns)

    def reads(self, names: Any) -> jr.Batch:
        return buffer(views=[type("Reading", (_Returning,), {"reads": names})()]).sample(len(IDS))


def _drawn() -> jr.DrawnSteps:
    buffer(views=[view := _Returning()]).sample(len(IDS))
    return view.drawn


_of_array = partial(Call, subject=_array, then=_use_array)
_of_varying = partial(Call, subject=_varying, inside=tuple(_STEP), only=tuple(_STEP), note="ragged")
_of_results = partial(Call, subject=_ViewResults, state=lambda results: results.buffer.ids().tobytes())

CALLS = [
    Call("Ragged", {"dtype": "int32", "max_length": 8}, then=partial(_fill_with, [1, 0])),
    Call("Text", {"max_length": 8}, then=partial(_fill_with, "a")),
    Call("RaggedArray", {"values": np.arange(3), "lengths": np.array([1, 0, 2])}, then=_use_array),
    _of_array("RaggedArray.__getitem__", {"index": np.array([2, 0])}),
    _of_array("RaggedArray.padded", {"fill": -1, "side": "left", "length": 4}),
    _of_array("RaggedArray.mask", {"side": "left", "length": 4}),
    *plain("RaggedArray", _array, "flatten tolist to_nested"),
    Call("pack", {"lengths": np.array([1, 0, 2]), "budget": 2}),
    _of_varying("ReplayBuffer.add", _STEP),
    _of_varying("ReplayBuffer.extend", _STEPS),
    _of_varying("ReplayBuffer.extend", _STEPS | {"tokens": _array()}, inside=(), only=("tokens",), note="packed"),
    _of_varying("ReplayBuffer.add", _STEP, subject=partial(_varying, keep=jr.Reservoir()), note="ragged, in a pool"),
    _of_varying("ReplayBuffer.assign", _STEPS | {"ids": np.array([2, 3, 5])}, only=("ids", *_STEP)),
    _of_varying("ReplayBuffer.get", {"ids": np.array([2, 3, 5])}, inside=(), only=("ids",)),
    _of_varying("ReplayBuffer.sample", {"n": (2, 2)}, inside=("n",), only=("n",)),
    Call(
        "Offsets",
        {"fields": {"obs": [-1, 0], ("action",): range(2)}, "edges": "repeat", "drop_last": 1},
        then=fill_as("views", STEP, lambda view: [view]),
        inside=("fields",),
    ),
    _of_results("CustomView.choose", {"chosen": _Returning.chosen}, inside=("chosen",)),
    _of_results("CustomView.compute", {"columns": _Returning.columns}, inside=("columns",)),
    _of_results("CustomView.reads", {"names": ("obs",)}, inside=("names",)),
    Call("DrawnSteps.at", {"offsets": np.zeros(3, int)}, _drawn, state=lambda drawn: drawn.ids.tobytes()),
    Call("DrawnSteps.random", None, _drawn, state=type),
]
