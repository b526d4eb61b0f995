"""Fields of one number a step, which decide what is kept or drawn, and the tournament over such numbers."""

from typing import Any

import numpy as np

from jitreplay.fields.layout import Layout
from jitreplay.fields.specs import is_flag
from jitreplay.kernels.columns import NumberColumn
from jitreplay.kernels.intrinsics.numbers import code_of
from jitreplay.kernels.lowest import GROUP, NODE_WORDS, Tournament
from jitreplay.kernels.rows import Rows
from jitreplay.storage import Arrays
from jitreplay.utils.arrays import Ids
from jitreplay.utils.messages import describe


def check_field_name(option: str, name: Any) -> None:
    if not isinstance(name, str):
        raise TypeError(f"{option} must be the name of a field, not {describe(name)}")


def require_number(user: object, name: str, nest: dict[str, Any], *, is_complete: bool) -> None:
    """Refuse fields among which this one isn't, or can't come to be, one real number a step."""
    if name not in nest:
        if is_complete:
            raise ValueError(f"{user} needs a field {name!r}, but the fields are {list(nest)}")
    elif not is_flag(nest[name]) or not code_of(nest[name].dtype):
        raise ValueError(f"{user} needs field {name!r} to be one real number a step, not {describe(nest[name])}")


def column_of(rows: Rows, layout: Layout, name: str) -> NumberColumn:
    leaf, number = layout.leaves[name,], list(layout.leaves).index((name,))
    return NumberColumn(rows=rows, leaf=number, offset=leaf.offset, size=leaf.size, code=code_of(leaf.field.dtype))


def new_tournament(arrays: Arrays, name: str, leaves: int, ties: Ids, *, sparse: bool = False) -> Tournament:
    counts = [-(-leaves // GROUP)]
    while counts[-1] > 1:
        counts.append(-(-counts[-1] // GROUP))
    return Tournament(
        keys=arrays.scratch(f"{name}.keys", leaves, np.int64, per_step=True, sparse=sparse),
        ties=ties,
        nodes=arrays.scratch(f"{name}.nodes", NODE_WORDS * sum(counts), np.int64, per_step=True, sparse=sparse),
    )
