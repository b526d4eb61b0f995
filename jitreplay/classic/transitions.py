"""The memory of the PyTorch DQN tutorial, which gives back each transition as it was pushed."""

import random
import sys
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jitreplay.classic.tuples import Tuples, own_dtype
from jitreplay.delivery.devices import unpickled_overrides
from jitreplay.samplers import Uniform
from jitreplay.utils.arrays import is_tensor, to_array
from jitreplay.utils.assignments import WatchedOptions
from jitreplay.utils.checks import check_int
from jitreplay.utils.commits import commit, set_attributes


class Transition(NamedTuple):
    state: Any
    action: Any
    next_state: Any
    reward: Any


@dataclass(frozen=True)
class _Form:
    """What an item was before it became a row of an array."""

    kind: str
    dtype: Any = None
    device: Any = None

    def restore(self, rows: NDArray[Any]) -> Any:
        """A sequence of such items, one for each row."""
        if self.kind == "none":
            return [None] * len(rows)
        if self.kind == "tensor":
            return sys.modules["torch"].from_numpy(rows).to(self.device, self.dtype).unbind()
        rows = rows.astype(self.dtype, copy=False)
        return rows if self.kind == "array" else rows.tolist()


def _form_of(item: Any, array: Any) -> _Form:
    if item is None:
        return _Form("none")
    if is_tensor(item):
        return _Form("tensor", item.dtype, item.device)
    return _Form("number" if type(item) in (bool, int, float) else "array", array.dtype)


class TransitionMemory(WatchedOptions):
    """The latest `capacity` transitions, usually `(state, action, next_state, reward)`. Any item may be None.

    Args:
        capacity: The most transitions held.
        seed: Fixes what `sample` draws. By default it is taken from the `random` module, so that a script's
            `random.seed` repeats a run.
    """

    def __init__(self, capacity: int, *, seed: int | None = None) -> None:
        self._seed = random.getrandbits(63) if seed is None else seed
        self._tuples = self._new_tuples(capacity)  # each holds a transition's items, and then their forms' numbers
        self._forms: list[_Form] = []
        self._blanks: list[Any] = []  # zeros that stand in for each item, or None while it has never had a value

    def _options_in_force(self) -> dict[str, Any]:
        return {"capacity": self.capacity, "seed": self._seed}

    def __setstate__(self, state: dict[str, Any]) -> None:
        moved = [device for device in {form.device for form in state["_forms"]} if unpickled_overrides(device)]
        forms = [replace(form, device="cpu") if form.device in moved else form for form in state["_forms"]]
        vars(self).update(state, _forms=forms)

    def _new_tuples(self, capacity: int) -> Tuples:
        return Tuples(capacity, own_dtype, sampler=Uniform(replace=False), output="numpy", seed=self._seed)

    @property
    def capacity(self) -> int:
        """The most transitions held."""
        return self._tuples.buffer.capacity

    def __len__(self) -> int:
        """The number of transitions held."""
        return len(self._tuples.buffer)

    def push(self, *transition: Any) -> None:
        """Store a copy of one transition.

        Args:
            *transition: Tensors, arrays, numbers or Nones. Each item keeps the shape of its first value.
        """
        if not transition:
            raise TypeError("push needs the items of a transition, as in push(state, action, next_state, reward)")
        blanks = list(self._blanks) or [None] * len(transition)
        if len(transition) != len(blanks):
            raise ValueError(f"expected a transition of {len(blanks)} items, like the first, not of {len(transition)}")
        arrays, numbers, first_values = [], [], []
        for place, item in enumerate(transition):
            array = None if item is None else to_array(f"item {place}", item)
            if array is not None and blanks[place] is None:
                blanks[place] = np.zeros_like(array)
                first_values.append(place)
            arrays.append(blanks[place] if array is None else array)
            numbers.append(self._number_of(_form_of(item, array)))
        tuples = self._with_blanks(blanks, first_values) if first_values else self._tuples
        tuples.add((*(False if array is None else array for array in arrays), np.array(numbers, np.int16)))
        if first_values or not self._blanks:
            commit(set_attributes(self, _tuples=tuples, _blanks=blanks))

    def _number_of(self, form: _Form) -> int:
        if form not in self._forms:
            self._forms.append(form)
        return self._forms.index(form)

    def _with_blanks(self, blanks: list[Any], places: list[int]) -> Tuples:
        """A copy of the transitions, now that the shapes of the items in these places are known."""
        tuples = self._new_tuples(self.capacity)
        for age in reversed(range(len(self))):
            items = list(self._tuples.recent(age))
            for place in places:
                items[place] = blanks[place]
            tuples.add(items)
        return tuples

    def sample(self, batch_size: int) -> list[tuple[Any, ...]]:
        """A list of distinct transitions. Each item has the type, dtype and device that it was pushed with.

        A list comes back as an array, and a tensor without its gradient. A transition of four items is a named tuple
        of `state`, `action`, `next_state` and `reward`, and any other is a plain tuple.

        Args:
            batch_size: How many transitions. More than are held raises `ValueError`.
        """
        *columns, numbers = vars(self._tuples.buffer.sample(check_int("batch_size", batch_size))).values()
        items = [self._restored(column, numbers[:, place]) for place, column in enumerate(columns)]
        rows = zip(*items, strict=True)
        return list(map(Transition._make, rows) if len(items) == len(Transition._fields) else rows)

    def _restored(self, column: NDArray[Any], numbers: NDArray[np.int16]) -> list[Any]:
        items = [None] * len(column)
        for number in set(numbers.tolist()):
            rows = np.flatnonzero(numbers == number)
            for row, item in zip(rows.tolist(), self._forms[number].restore(column[rows]), strict=True):
                items[row] = item
        return items
