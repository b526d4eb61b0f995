"""A TensorDict from a collector as columns of steps, and the fields that they need."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from jitreplay.adapters.torchrl import keys
from jitreplay.adapters.torchrl.keys import MASK, REWARD, Columns, Key
from jitreplay.fields import casting
from jitreplay.fields.specs import Field, Frames, plain_field
from jitreplay.utils import nests
from jitreplay.utils.arrays import Ids


class Steps(NamedTuple):
    """The steps of a batch, env by env, without its padding."""

    columns: Columns
    errors: Any  # what the data has under the priority key, or None
    rows: Ids | None  # each step's row in the data, if that has a time axis
    axes: dict[Key, int]  # the further batch axes of nested TensorDicts
    places: Ids  # each step's place in the flattened data


def read(data: Any, num_envs: int | None, priority_key: Key) -> Steps:
    if not data.ndim:
        raise ValueError("extend() needs a time axis, but the data has batch size []. For one step use add().")
    columns, axes = keys.read(data)
    timed, lead = "time" in data.names, tuple(data.shape)
    time, count = data.names.index("time") if timed else data.ndim - 1, math.prod(lead)
    columns = {
        key: np.moveaxis(array, time, data.ndim - 1).reshape(count, *array.shape[data.ndim :])
        for key, array in columns.items()
        if key not in keys.LABELS
    }
    if not columns.keys() - {priority_key}:
        raise ValueError(f"a step needs at least one tensor, but the data has the keys {list(data.keys())}")
    rows = np.arange(count) // max(lead[time], 1)
    places = np.moveaxis(np.arange(count).reshape(lead), time, -1).ravel()
    if MASK in columns:
        if columns[MASK].size != count:
            raise ValueError(f"{keys.label(MASK)} must be one flag a step, but has shape {tuple(data[MASK].shape)}")
        real = columns[MASK].ravel() != 0
        columns, rows, places = {key: array[real] for key, array in columns.items()}, rows[real], places[real]
    elif num_envs and data.ndim > 1 and count != num_envs * lead[time]:
        raise ValueError(f"the data has batch size {list(lead)}, but num_envs={num_envs} needs [{num_envs}, T]")
    if num_envs and len(rows) % num_envs:
        raise ValueError(
            f"{len(rows):,} steps can't be shared among num_envs={num_envs}. "
            "Leave num_envs out for batches whose envs took different numbers of steps."
        )
    errors = columns.pop(priority_key, None)
    further = {key: n - data.ndim for key, n in axes.items() if n > data.ndim}
    return Steps(columns, errors, rows if timed else None, further, places)


def fields_to_declare(columns: Columns, known: dict[str, Any], declared: dict[Key, Any]) -> dict[Key, Field | Frames]:
    """The fields for which a buffer would infer float32, where TorchRL keeps another dtype."""
    fields: dict[Key, Field | Frames] = {}
    specs = dict(nests.leaves(known))
    for key, array in columns.items():
        spec = specs.get(keys.path_of(key))
        if spec is None and key[0] == "next" and isinstance(declared.get(key[1:]), Frames):
            continue
        if array.dtype != np.float32 and (array.dtype.kind == "f" or key[:2] == REWARD):
            if spec is None:
                fields[key] = Field(array.shape[1:], array.dtype)
            elif isinstance(spec, Frames) and spec.dtype is None:
                fields[key] = replace(spec, dtype=array.dtype)
    return fields


def require_fit(fields: dict[str, Any], values: dict[str, Any], count: int) -> None:
    specs = dict(nests.leaves(fields))
    for path, value in casting.match(fields, values):
        casting.cast(path, plain_field(specs[path]), value, (count,))
