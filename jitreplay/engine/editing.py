"""Changes to steps that are already held. No other process may write meanwhile."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jitreplay.engine.reader import Reader
from jitreplay.engine.shortcuts import decline
from jitreplay.fields import casting
from jitreplay.fields.intake import notice_torch
from jitreplay.kernels.compiler.decorators import bind
from jitreplay.kernels.ring import atomic_add
from jitreplay.utils.arrays import Ids
from jitreplay.utils.commits import Change, commit, set_items
from jitreplay.utils.nests import label


def assign(reader: Reader, ids: Any, values: dict[str, Any]) -> None:
    _alone(reader, "assign()", lambda: _assign(reader, ids, values))


def _alone(reader: Reader, call: str, edit: Callable[[], None]) -> None:
    reader.with_table(lambda: reader.table.arrays.claims.alone(call, reader.table.ring.envs, edit))


def _assign(reader: Reader, ids: Any, values: dict[str, Any]) -> None:
    table = reader.table
    reader.catch_up()
    ids = reader.snapshot.issued(ids)
    if table.layout is None:
        raise ValueError("the buffer is empty: there is nothing to assign to")
    flags = table.ends.terminated, table.ends.truncated
    for name in flags:
        if name in values and name in table.layout.nest:
            raise ValueError(f"field {name!r} is an episode flag, which can't be assigned. See end_episode().")
    held, leaves = np.asarray(reader.snapshot.holds(ids)), table.layout.leaves
    found = casting.match(table.layout.nest, values, partial=True)
    for path, _ in found:
        if leaves[path].frames:
            raise ValueError(f"{label(path)} is Frames, whose frames other steps share, so it can't be assigned")
    arrays = [casting.cast(path, leaves[path].field, value, ids.shape, held) for path, value in found]
    slots, last = np.unique(table.ring.slots_of(ids[held][::-1]), return_index=True)
    writes = [
        set_items(table.column(leaves[path]), slots, array[::-1][last])
        for (path, _), array in zip(found, arrays, strict=True)
    ]
    commit(*table.editing(slots, writes))
    notice_torch()
    if reader.assign_at_once is decline and not table.arrays.outlives_process and (binder := reader.binder()):
        reader.assign_at_once = binder.bind_assign(table, flags)


def clear(reader: Reader, floors: Ids | None = None, *also: Change) -> None:
    """Drop every step, or those before each env's id in `floors`, in one step with some other changes."""
    ring = reader.table.ring

    def drop() -> None:
        firsts = ring.ends if floors is None else floors
        moves = set_items(ring.floors, ..., firsts), set_items(ring.origins, ..., firsts)
        commit(*moves, bind(atomic_add, ring.version, 0, 1), *reader.clearing(), *also)

    _alone(reader, "clear()", drop)
