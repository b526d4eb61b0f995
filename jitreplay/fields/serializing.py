"""A nest of fields as JSON values, and back."""

import json
import re
from contextlib import suppress
from typing import Any

import numpy as np

from jitreplay.fields.specs import Field, Frames, Ragged, Text
from jitreplay.utils import nests
from jitreplay.utils.checks import check_choice, check_int
from jitreplay.utils.messages import describe
from jitreplay.utils.stored import check_list, check_short_name

_PLAIN_DTYPE = re.compile(r"[<|][biufcSUVmM]\d{1,9}(\[\w{1,16}\])?")


def require_describable(nest: dict[str, Any]) -> None:
    """Refuse a dtype that would come back as another, such as one that a library adds to numpy."""
    for path, spec in nests.leaves(nest):
        if isinstance(spec, Text):
            continue
        with suppress(TypeError, ValueError):
            if spec.dtype is None or _read_dtype(json.loads(json.dumps(_write_dtype(spec.dtype)))) == spec.dtype:
                continue
        raise ValueError(
            f"a checkpoint can't describe {nests.label(path)}, whose dtype is {spec.dtype}. "
            "Store it as a plain dtype of numpy's own."
        )


def write_nest(node: Any) -> dict[str, Any]:
    if isinstance(node, Field):
        return {"kind": "field", "shape": node.shape, "dtype": _write_dtype(node.dtype)}
    if isinstance(node, Frames):
        return {"kind": "frames", **vars(node), "dtype": None if node.dtype is None else _write_dtype(node.dtype)}
    if isinstance(node, Ragged):
        return {"kind": "ragged", **vars(node), "dtype": _write_dtype(node.dtype)}
    if isinstance(node, Text):
        return {"kind": "text", **vars(node)}
    items = [write_nest(child) for _, child in nests.children(node)]
    if hasattr(node, "_fields"):
        return {"kind": "named tuple", "name": type(node).__name__, "keys": node._fields, "items": items}
    if isinstance(node, tuple):
        return {"kind": "tuple", "items": items}
    return {"kind": "dict", "keys": list(node), "items": items}


def read_nest(stored: Any, depth: int) -> Any:
    kind = check_choice(
        "a field's kind", stored["kind"], "field", "frames", "ragged", "text", "dict", "tuple", "named tuple"
    )
    if kind == "field":
        return Field(stored["shape"], _read_dtype(stored["dtype"]))
    if kind == "frames":
        dtype = None if stored["dtype"] is None else _read_dtype(stored["dtype"])
        return Frames(stored["stack"], stored["axis"], stored["compress"], stored["shape"], dtype)
    if kind == "ragged":
        dtype = _read_dtype(stored["dtype"])
        return Ragged(dtype, max_length=stored["max_length"], shape=stored["shape"], count=stored["count"])
    if kind == "text":
        return Text(max_length=stored["max_length"], count=stored["count"])
    if depth > nests.MAX_DEPTH:
        raise ValueError(f"its fields nest more than {nests.MAX_DEPTH} deep")
    items = [read_nest(item, depth + 1) for item in check_list(stored["items"], 4096)]
    if kind == "tuple":
        return tuple(items)
    keys = check_list(stored["keys"], len(items))
    if len(set(keys)) != len(items):
        raise ValueError(f"{len(items)} fields can't have the names {describe(keys)}")
    if kind == "dict":
        return dict(zip(keys, items, strict=True))
    return nests.named_tuple(check_short_name(stored["name"]), tuple(map(check_short_name, keys)))(*items)


def _write_dtype(dtype: np.dtype[Any]) -> Any:
    if dtype.subdtype:
        return {"base": _write_dtype(dtype.base), "shape": dtype.shape}
    if dtype.names is None or dtype.fields is None:
        return dtype.str
    members = [[name, _write_dtype(dtype[name]), dtype.fields[name][1]] for name in dtype.names]
    return {"members": members, "itemsize": dtype.itemsize}


def _read_dtype(stored: Any) -> np.dtype[Any]:
    if isinstance(stored, str):
        if not _PLAIN_DTYPE.fullmatch(stored.replace(">", "<", 1)):
            raise ValueError(f"{describe(stored)} is no dtype that a field can have")
        return np.dtype(stored)
    if "base" in stored:
        return np.dtype((_read_dtype(stored["base"]), Field(stored["shape"]).shape))
    members = check_list(stored["members"], 4096)
    layout: Any = {
        "names": [name for name, _, _ in members],
        "formats": [_read_dtype(dtype) for _, dtype, _ in members],
        "offsets": [check_int("an offset", offset, 0) for _, _, offset in members],
        "itemsize": check_int("itemsize", stored["itemsize"], 0),
    }
    return np.dtype(layout)
