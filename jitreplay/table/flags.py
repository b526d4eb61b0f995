"""NaN where it would mislead: in a field that decides what is kept or drawn, and in a flag per agent or under views."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitreplay.fields.layout import Layout
from jitreplay.fields.specs import float_flags
from jitreplay.table.table import Table
from jitreplay.utils.commits import Change, set_items
from jitreplay.utils.nests import Path


def refuse_watched_nan(table: Table, values: dict[Path, NDArray[Any]]) -> None:
    for name, user in table.watched.items():
        if (array := values.get((name,))) is not None and array.dtype.kind == "f" and np.isnan(array).any():
            raise ValueError(f"field {name!r} can't be NaN, since {user} goes by it")


def check_added_flags(table: Table, layout: Layout, arrays: list[NDArray[Any]]) -> None:
    """Refuse the values of an add, one array for each leaf, if one that must be a number is NaN."""
    if table.watched:
        refuse_watched_nan(table, dict(zip(layout.leaves, arrays, strict=True)))
    if not table.is_viewed[0] and not table.ends.per_agent:
        return
    for name in float_flags(layout.nest, table.ends):
        if np.isnan(arrays[list(layout.leaves).index((name,))]).any():
            raise ValueError(
                f"field {name!r} is an episode flag, so it must be true or false, not NaN. "
                "Pass False where no episode ends, as np.nan_to_num(flags) does."
            )


def admitting_views(table: Table) -> Change:
    """Refuse a locked table's first views if a held flag is NaN. Returns what has its writers refuse such flags."""
    if table.layout is not None and not table.is_viewed[0]:
        _check_held_flags(table, table.layout)
    return set_items(table.is_viewed, 0, True)


def _check_held_flags(table: Table, layout: Layout) -> None:
    snapshot = table.new_snapshot()
    snapshot.refresh()
    for name in float_flags(layout.nest, table.ends):
        column = table.column(layout.leaves[name,])
        for ids in snapshot.slices():
            unknown = ids[np.isnan(column[table.ring.slots_of(ids)]).any(tuple(range(1, column.ndim)))]
            if len(unknown):
                raise ValueError(
                    f"field {name!r} is NaN in the step with id {unknown[0]}, which a view would take for the end of "
                    "an episode. Add the steps again, with False where no episode ends."
                )
