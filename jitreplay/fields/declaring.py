"""A buffer's nest of fields: declared by the user, and completed by the first add."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jitreplay.fields.casting import regular_array
from jitreplay.fields.specs import Field, Frames, Ragged, Text, complete_frames, twin_of
from jitreplay.utils import nests
from jitreplay.utils.messages import describe
from jitreplay.utils.nests import Path, label

RESERVED_NAMES = frozenset(
    "batch_size envs get ids items keys numpy priority to to_tensordict unpack values weights where".split()
)


def _check_container(path: Path, node: Any) -> None:
    if len(path) >= nests.MAX_DEPTH:
        raise nests.too_deep(path)
    for key, _ in nests.children(node):
        if not isinstance(key, str) and not (path and type(key) is int):
            where = f"the keys in {label(path)} must be strings or integers" if path else "field names must be strings"
            raise TypeError(f"{where}, not {describe(key)}")
        if not path and (key in RESERVED_NAMES or str(key).startswith("_")):
            raise ValueError(
                f"a field can't be named {key!r}. Names that start with an underscore are reserved, "
                f"and so are: {', '.join(sorted(RESERVED_NAMES))}."
            )


def declare(fields: Any, path: Path = ()) -> Any:
    """Check a user's `fields` argument, and return a copy that they can't change."""
    if path and isinstance(fields, Field | Frames | Ragged | Text):
        return fields
    example = "For example: fields={'obs': Field((17,), 'float32')}"
    if not path and not isinstance(fields, Mapping):
        raise TypeError(f"fields must be a dict, not {describe(fields)}. {example}")
    if not nests.is_container(fields):
        wanted = "a Field, Frames, Ragged or Text, or a dict or tuple of them"
        raise TypeError(f"{label(path)} must be {wanted}, not {describe(fields)}. {example}")
    _check_container(path, fields)
    return nests.like(fields, [declare(child, (*path, key)) for key, child in nests.children(fields)])


def infer(declared: dict[str, Any], values: dict[str, Any], lead: int) -> dict[str, Any]:
    """Complete `declared` from the first values, whose first `lead` axes are for time and envs."""
    nest = _infer(declared, values, lead, ())
    known = dict(nests.leaves(declared))
    specs = dict(nests.leaves(nest))
    for path, spec in list(specs.items()):
        if isinstance(spec, Frames) and (twin := twin_of(path)) in specs and twin not in known:
            specs[twin] = spec
    return nests.fill(nest, iter(specs.values()))


def complete(declared: dict[str, Any]) -> dict[str, Any]:
    """`declared` as all the fields that there are, with the `next_` twins that its `Frames` cover."""
    nest = dict(declared)
    for path, spec in nests.leaves(declared):
        if isinstance(spec, Frames):
            if spec.field is None:
                raise ValueError(
                    f"{label(path)} needs its shape and dtype, as in Frames(shape=(4, 84, 84), dtype='uint8')"
                )
            if not str(path[0]).startswith("next_"):
                nest.setdefault(str(twin_of(path)[0]), declared[str(path[0])])
    return nest


def _infer(declared: Any, values: Any, lead: int, path: Path) -> Any:
    if isinstance(declared, Field | Ragged | Text):
        return declared
    if isinstance(declared, Frames):
        field = _infer_leaf(path, values, lead)
        try:
            return complete_frames(declared, field)
        except ValueError as error:
            raise ValueError(f"{label(path)}: {error}") from None
    if not nests.is_container(values):
        return _infer_leaf(path, values, lead) if declared is None else declared
    _check_container(path, values)
    if declared is None:
        return nests.like(values, [_infer(None, child, lead, (*path, key)) for key, child in nests.children(values)])
    if isinstance(declared, tuple) != isinstance(values, tuple):
        return declared  # the values are refused when they are matched against it
    known, given = dict(nests.children(declared)), dict(nests.children(values))
    keys = list(known) if isinstance(declared, tuple) else [*known, *(key for key in given if key not in known)]
    found = [_infer(known.get(key), given[key], lead, (*path, key)) if key in given else known[key] for key in keys]
    return nests.like(declared, found) if isinstance(declared, tuple) else dict(zip(keys, found, strict=True))


def _infer_leaf(path: Path, value: Any, lead: int) -> Field:
    array = regular_array(path, value, lead)
    is_float = array.dtype.kind == "f" or (path[0] == "reward" and array.dtype.kind in "biu")
    if array.dtype.itemsize == 0:
        raise TypeError(f"{label(path)} must hold numbers, not {describe(value)}")
    return Field(array.shape[lead:], np.float32 if is_float else array.dtype)
