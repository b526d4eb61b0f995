"""Changes to steps that are already held. No other process may write meanwhile."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitreplay.engine.reader import Reader
from jitreplay.engine.shortcuts import decline
from jitreplay.fields import casting
from jitreplay.fields.intake import notice_torch
from jitreplay.fields.layout import Layout, Leaf
from jitreplay.fields.ragged import RaggedArray, select_values
from jitreplay.fields.ragged_casting import cast_leaf
from jitreplay.kernels.compiler.decorators import bind
from jitreplay.kernels.ragged import assign_values
from jitreplay.kernels.ring import atomic_add
from jitreplay.table.flags import refuse_watched_nan
from jitreplay.table.table import Table
from jitreplay.utils.arrays import Ids, Mask, shape_of
from jitreplay.utils.commits import Change, commit, set_items
from jitreplay.utils.nests import Path, label


def assign(reader: Reader, ids: Any, values: dict[str, Any]) -> None:
    _alone(reader, "assign()", lambda latest: _assign(latest, ids, values))


def _alone(reader: Reader, call: str, edit: Callable[[Reader], None]) -> None:
    """`edit` is given the reader that is in place once the locks are held."""

    def claim() -> None:
        latest = reader.latest()
        latest.table.arrays.claims.alone(call, latest.table.ring.envs, lambda: edit(latest))

    reader.with_table(claim)


def _assign(reader: Reader, ids: Any, values: dict[str, Any]) -> None:
    table = reader.table
    reader.catch_up()
    ids = reader.snapshot.issued(ids)
    if table.layout is None:
        raise ValueError("the buffer is empty: there is nothing to assign to")
    found = _match_assignable(table, table.layout, values)
    held, leaves = np.asarray(reader.snapshot.holds(ids)), table.layout.leaves
    slots, from_the_end = np.unique(table.ring.slots_of(ids[held][::-1]), return_index=True)
    chosen = -1 - from_the_end
    arrays = {path: _values_for(leaves[path], value, held, chosen) for path, value in found if path not in table.logs}
    refuse_watched_nan(table, arrays)
    writes = [set_items(table.column(leaves[path]), slots, array) for path, array in arrays.items()]
    for path, value in found:
        if path in table.logs:
            ragged = _ragged_values_for(leaves[path], value, held, chosen)
            writes.append(_overwriting(table, leaves[path], ragged, slots))
    is_watched = any(watched and path in arrays for path, watched in zip(leaves, table.is_watched, strict=True))
    for log in table.logs.values():
        log.map_reached()
    commit(*table.editing(slots, writes), *(table.announcing(slots) if is_watched else ()))
    notice_torch()
    if reader.assign_at_once is decline and not table.arrays.outlives_process and (binder := reader.binder()):
        fixed = table.ends.terminated, table.ends.truncated, *table.keep.fixed
        reader.assign_at_once = binder.bind_assign(table, fixed)


def _match_assignable(table: Table, layout: Layout, values: dict[str, Any]) -> list[tuple[Path, Any]]:
    """Each leaf's path and value, unless one of them can't be assigned."""
    for name in (table.ends.terminated, table.ends.truncated):
        if name in values and name in layout.nest:
            raise ValueError(f"field {name!r} is an episode flag, which can't be assigned. See end_episode().")
    for name in table.keep.fixed:
        if name in values:
            raise ValueError(f"field {name!r} can't be assigned, since {table.keep} has chosen the steps by it")
    found = casting.match(layout.nest, values, partial=True)
    for path, _ in found:
        if layout.leaves[path].frames:
            raise ValueError(f"{label(path)} is Frames, whose frames other steps share, so it can't be assigned")
    return found


def _values_for(leaf: Leaf, value: Any, held: Mask, chosen: Ids) -> NDArray[Any]:
    """The values for the `chosen` among the held ids, or one for all of them. `held` is shaped like the ids."""
    own, given = leaf.field.shape, shape_of(label(leaf.path), value)
    if given == held.shape + own or not held.ndim:
        return casting.cast(leaf.path, leaf.field, value, held.shape, held)[chosen]
    if given != own:
        raise ValueError(
            f"{label(leaf.path)} has shape {own}, so this call needs shape {held.shape + own} with a value for each "
            f"id, or {own} with one for all, but the value has shape {given}."
        )
    return casting.cast(leaf.path, leaf.field, value, ())[None]


def _ragged_values_for(leaf: Leaf, value: Any, held: Mask, chosen: Ids) -> RaggedArray:
    try:
        return select_values(cast_leaf(leaf, value, held.shape, held), chosen)
    except (TypeError, ValueError) as error:
        try:
            one = cast_leaf(leaf, [value], (1,))
        except (TypeError, ValueError):
            raise error from None
    return select_values(one, np.zeros(len(chosen), np.int64))


def _overwriting(table: Table, leaf: Leaf, values: RaggedArray, slots: Ids) -> Change:
    stored = table.column(leaf)[slots]
    if len(wrong := np.flatnonzero(stored != values.lengths)):
        raise ValueError(
            f"assign() can't change a length, but a value of {label(leaf.path)} has {stored.flat[wrong[0]]:,}, and "
            f"the new one {values.lengths.flat[wrong[0]]:,}. Add a new step instead."
        )
    data = values.values.reshape(-1).view(np.uint8)
    return bind(assign_values, table.logs[leaf.path].memory, slots, values.lengths.reshape(-1), data)


def clear(reader: Reader, floors: Ids | None = None, *also: Change) -> None:
    """Drop every step, or those before each env's id in `floors`, in one step with some other changes."""

    def drop(reader: Reader) -> None:
        ring = reader.table.ring
        moves = reader.table.clearing(ring.ends if floors is None else floors)
        commit(*moves, bind(atomic_add, ring.version, 0, 1), *reader.clearing(), *also)

    _alone(reader, "clear()", drop)
