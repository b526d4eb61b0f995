"""A buffer of tuples whose dtypes widen as needed, since a pasted class never had to declare them."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jitreplay.buffer.calls import reader_of
from jitreplay.buffer.replay import ReplayBuffer
from jitreplay.delivery.devices import is_lacking
from jitreplay.fields import casting
from jitreplay.fields.specs import Field
from jitreplay.utils import nests
from jitreplay.utils.arrays import to_array
from jitreplay.utils.commits import commit, set_attributes
from jitreplay.utils.messages import describe
from jitreplay.utils.nests import Path

#: The dtype in which to keep a value, from its path, the tuple's length and the value.
Choose = Callable[[Path, int, Any], np.dtype[Any]]


def own_dtype(path: Path, length: int, value: Any) -> np.dtype[Any]:
    return to_array("an item", value).dtype


class Tuples:
    """Item i of each tuple is the field `names[i]`. A reward of 0 and then 0.5 turns its integers into floats."""

    def __init__(self, capacity: int, choose: Choose, names: tuple[str, ...] = (), **options: Any) -> None:
        self._choose = choose
        self._options = options
        self.buffer = ReplayBuffer(capacity, **options)
        self.names = names
        self._fields: dict[str, Any] = {}
        self._kinds: dict[tuple[Any, ...], bool] = {}  # whether items of these types are known to fit

    def options(self) -> dict[str, Any]:
        """What a script may take for options of the class that holds these tuples."""
        return {
            "capacity": self.buffer.capacity,
            "device": self._options.get("device") or "cpu",
            "seed": self._options.get("seed"),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if is_lacking(self._options.get("device")):  # the buffer has moved, and warned
            self._options = self._options | {"device": "cpu"}

    def add(self, items: Any) -> None:
        if not isinstance(items, tuple | list) or not items:
            raise TypeError(f"expected a tuple of arrays and numbers, not {describe(items)}")
        names = self.names or tuple(f"item {name}" for name in getattr(items, "_fields", range(len(items))))
        if len(items) != len(names):
            raise ValueError(f"expected a tuple of {len(names)} items, like the first, not of {len(items)}")
        values = dict(zip(names, items))  # noqa: B905 (checked above)
        kinds = tuple(getattr(value, "dtype", type(value)) for value in values.values())
        try:
            if self._kinds.get(kinds):
                self.buffer.add(values)
                return
            fields = self._widened(values) if self._fields else self._first_fields(values)
            if fields == self._fields:
                self.buffer.add(values)
            else:
                self._rebuild(fields, names, values)
        except ValueError as error:  # these classes take no fields
            error.args = (str(error).replace("varies, declare it:", "varies, use a jr.ReplayBuffer with"),)
            raise
        self._kinds[kinds] = not any(isinstance(value, tuple | list | dict) for value in values.values())

    def _field_for(self, path: Path, values: dict[str, Any], value: Any) -> Field:
        if value is None:
            raise TypeError(
                f"{nests.label(path)} is None, but this class stores only arrays and numbers. Pass the true value, or "
                "use classic.TransitionMemory, which keeps None as the PyTorch tutorial's memory does."
            )
        position = (list(values).index(str(path[0])), *path[1:])
        return Field(to_array(nests.label(path), value).shape, self._choose(position, len(values), value))

    def _first_fields(self, values: dict[str, Any]) -> Any:
        fields = [self._field_for(path, values, value) for path, value in nests.leaves(values)]
        return nests.fill(values, iter(fields))

    def _widened(self, values: dict[str, Any]) -> Any:
        fields = []
        known = dict(nests.leaves(self._fields))
        for path, value in casting.match(self._fields, values):
            old = known[path]
            new = self._field_for(path, values, value).dtype
            if old.dtype.kind in "biuf" and new.kind in "biuf":
                is_number = new.kind == "f" and old.dtype.kind != "f" and not hasattr(value, "dtype")
                old = Field(old.shape, new if is_number else np.promote_types(old.dtype, new))
            fields.append(old)
        return nests.fill(self._fields, iter(fields))

    def _rebuild(self, fields: dict[str, Any], names: tuple[str, ...], values: dict[str, Any]) -> None:
        buffer = ReplayBuffer(self.buffer.capacity, fields, **self._options)
        ids = self.buffer.ids()
        for start in range(0, len(ids), 1024):
            buffer.extend(self.buffer.get(ids[start : start + 1024]))
        buffer.add(values)
        commit(set_attributes(self, buffer=buffer, _fields=fields, names=names))

    def position(self) -> tuple[ReplayBuffer, int]:
        """Something that every add changes."""
        return self.buffer, reader_of(self.buffer).table.ring.ends.item(0)

    def recent(self, age: int) -> tuple[Any, ...]:
        """Copies of the items of the tuple that was added `age` before the newest, as numpy arrays."""
        table = reader_of(self.buffer).table
        assert table.layout is not None
        slot = table.ring.slots_of(table.ring.ends[0] - 1 - age)
        copies = (table.column(leaf)[slot, ...].copy() for leaf in table.layout.leaves.values())
        return tuple(nests.fill(table.layout.nest, copies).values())
