"""A buffer's arguments as JSON values, and back. Only jitreplay's own classes are ever made from them."""

import dataclasses
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from jitreplay import nests
from jitreplay.checks import CheckpointError, choice, flag, show, whole
from jitreplay.config import Config
from jitreplay.fields import Ends, Field, Frames, Layout
from jitreplay.pacing import RateLimit
from jitreplay.ring import MAX_CAPACITY
from jitreplay.samplers import Epochs, Prioritized, Ranked, Sampler, Uniform
from jitreplay.storage import Heap
from jitreplay.table import Table
from jitreplay.views import NStep, Sequence, View

_SAMPLERS = (Uniform, Prioritized, Ranked, Epochs)
_VIEWS = (NStep, Sequence)
_PLAIN_DTYPE = re.compile(r"[<|][biufcSUVmM]\d{1,9}(\[\w{1,16}\])?")


@dataclass(frozen=True)
class Foreign(Sampler):
    """Stands in for a sampler or a view that holds code, so that only its class's name was stored."""

    kind: str
    had_priorities: bool = False

    def start(self, *_: Any) -> Any:
        raise ValueError(
            f"the buffer was saved with a sampler of its own, which is code: pass sampler={self.kind}(...)"
        )

    def __repr__(self) -> str:
        return f"{self.kind}(...)"


@dataclass(frozen=True)
class Description:
    """A stored buffer's arguments, and whether its first add has completed the fields."""

    config: Config
    complete: bool

    def is_continued_by(self, sampler: Sampler) -> bool:
        saved = self.config.sampler
        if isinstance(saved, Foreign):
            return _options(sampler, _SAMPLERS) == _options(saved, _SAMPLERS)
        return sampler.continues(saved)

    def draws_like(self, sampler: Sampler, views: tuple[View, ...]) -> bool:
        """Whether these are the stored sampler and views, as far as their options were stored."""
        both = (self.config.sampler, *self.config.views), (sampler, *views)
        saved, given = (sorted(str(_options(part, _SAMPLERS + _VIEWS)) for part in each) for each in both)
        return saved == given

    def fields_under(self, given: dict[str, Any]) -> dict[str, Any]:
        """The stored fields, in the classes of named tuples that are `given`, which must agree with them."""
        return _agree(self.config.fields, given, ())


def describe(config: Config, table: Table, views: tuple[View, ...]) -> dict[str, Any]:
    return {
        "capacity": config.capacity,
        "num_envs": config.num_envs,
        "fields": write_nest(table.nest),
        "complete": table.layout is not None,
        "sampler": _options(config.sampler, _SAMPLERS),
        "views": [_options(view, _VIEWS) for view in views],
        "ends": dataclasses.asdict(config.ends),
        "device": str(config.device or "cpu") if type(config.device) is not int else f"cuda:{config.device}",
        "transfer": config.transfer,
        "output": config.output,
        "track_coverage": config.track_coverage,
        "rate_limit": config.rate_limit and dataclasses.asdict(config.rate_limit),
    }


def require_describable(nest: dict[str, Any]) -> None:
    """Refuse a dtype that would come back as another, such as one that a library adds to numpy."""
    for path, spec in nests.leaves(nest):
        with suppress(TypeError, ValueError):
            if spec.dtype is None or _read_dtype(json.loads(json.dumps(_write_dtype(spec.dtype)))) == spec.dtype:
                continue
        raise ValueError(
            f"a checkpoint can't describe {nests.label(path)}, whose dtype is {spec.dtype}. "
            "Store it as a plain dtype of numpy's own."
        )


@contextmanager
def blaming(name: object) -> Iterator[None]:
    """Report whatever is wrong with a file's content as that file's fault."""
    try:
        yield
    except CheckpointError as error:
        raise CheckpointError(str(error) if str(name) in str(error) else f"{name} is invalid: {error}") from None
    except KeyError as error:
        raise CheckpointError(f"{name} is invalid: it lacks {error}") from None
    except (TypeError, ValueError, AttributeError, OverflowError, RecursionError, SyntaxError) as error:
        raise CheckpointError(f"{name} is invalid: {error}") from None


def read_description(stored: Any) -> Description:
    config = Config(
        capacity=whole("capacity", stored["capacity"], 1, MAX_CAPACITY),
        fields=read_nest(stored["fields"], 0),
        num_envs=stored["num_envs"],
        sampler=_choice(stored["sampler"], _SAMPLERS),
        views=tuple(_choice(view, _VIEWS) for view in listed(stored["views"], 16)),
        ends=Ends(**stored["ends"]),
        storage=Heap(),
        device=text(stored["device"]),
        transfer=text(stored["transfer"]),
        output=choice("output", stored["output"], "torch", "numpy"),
        seed=None,
        track_coverage=stored["track_coverage"],
        rate_limit=None if stored["rate_limit"] is None else RateLimit(**stored["rate_limit"]),
    )
    layout, complete = Layout(config.fields), flag("complete", stored["complete"])
    if config.capacity != stored["capacity"]:
        raise ValueError("its capacity is no multiple of num_envs")
    if complete and not 0 < len(layout.leaves) == len(list(nests.leaves(config.fields))):
        raise ValueError("its fields are incomplete")
    return Description(config, complete)


def listed(value: Any, most: int) -> list[Any]:
    if not isinstance(value, list) or len(value) > most:
        raise ValueError(f"a list of up to {most:,} items is needed, not {show(value)}")
    return value


def text(value: Any) -> str:
    if not isinstance(value, str) or len(value) > 200 or not value.isprintable():
        raise ValueError(f"a short name is needed, not {show(value)}")
    return value


def _options(value: Any, kinds: tuple[type, ...]) -> dict[str, Any]:
    if type(value) in kinds:
        return {"kind": type(value).__name__, "options": dataclasses.asdict(value)}
    if not isinstance(value, Foreign):
        value = Foreign(type(value).__name__, isinstance(value, Sampler) and value.prioritized)
    return {"kind": value.kind, "options": None} | ({"prioritized": True} if value.had_priorities else {})


def _choice(stored: Any, kinds: tuple[type, ...]) -> Any:
    if stored["options"] is None:
        return Foreign(text(stored["kind"]), flag("prioritized", stored.get("prioritized", False)))
    known = {kind.__name__: kind for kind in kinds}
    return known[choice("kind", stored["kind"], *known)](**stored["options"])


def write_nest(node: Any) -> dict[str, Any]:
    if isinstance(node, Field):
        return {"kind": "field", "shape": node.shape, "dtype": _write_dtype(node.dtype)}
    if isinstance(node, Frames):
        return {"kind": "frames", **vars(node), "dtype": None if node.dtype is None else _write_dtype(node.dtype)}
    items = [write_nest(child) for _, child in nests.children(node)]
    if hasattr(node, "_fields"):
        return {"kind": "named tuple", "name": type(node).__name__, "keys": node._fields, "items": items}
    return (
        {"kind": "tuple", "items": items}
        if isinstance(node, tuple)
        else {"kind": "dict", "keys": list(node), "items": items}
    )


def read_nest(stored: Any, depth: int) -> Any:
    kind = choice("a field's kind", stored["kind"], "field", "frames", "dict", "tuple", "named tuple")
    if kind == "field":
        return Field(stored["shape"], _read_dtype(stored["dtype"]))
    if kind == "frames":
        dtype = None if stored["dtype"] is None else _read_dtype(stored["dtype"])
        return Frames(stored["stack"], stored["axis"], stored["compress"], stored["shape"], dtype)
    if depth > nests.MAX_DEPTH:
        raise ValueError(f"its fields nest more than {nests.MAX_DEPTH} deep")
    items = [read_nest(item, depth + 1) for item in listed(stored["items"], 4096)]
    if kind == "tuple":
        return tuple(items)
    keys = listed(stored["keys"], len(items))
    if len(set(keys)) != len(items):
        raise ValueError(f"{len(items)} fields can't have the names {show(keys)}")
    if kind == "dict":
        return dict(zip(keys, items, strict=True))
    return nests.named_tuple(text(stored["name"]), tuple(map(text, keys)))(*items)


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
            raise ValueError(f"{show(stored)} is no dtype that a field can have")
        return np.dtype(stored)
    if "base" in stored:
        return np.dtype((_read_dtype(stored["base"]), Field(stored["shape"]).shape))
    members = listed(stored["members"], 4096)
    layout: Any = {
        "names": [name for name, _, _ in members],
        "formats": [_read_dtype(dtype) for _, dtype, _ in members],
        "offsets": [whole("an offset", offset, 0) for _, _, offset in members],
        "itemsize": whole("itemsize", stored["itemsize"], 0),
    }
    return np.dtype(layout)


def _agree(stored: Any, given: Any, path: nests.Path) -> Any:
    if isinstance(given, Frames) and isinstance(stored, Frames):
        given = dataclasses.replace(given, shape=given.shape or stored.shape, dtype=given.dtype or stored.dtype)
    if isinstance(given, dict) and isinstance(stored, dict) and given.keys() <= stored.keys():
        return {
            key: _agree(child, given[key], (*path, key)) if key in given else child for key, child in stored.items()
        }
    if isinstance(given, tuple) and isinstance(stored, tuple) and len(given) == len(stored):
        return nests.like(given, [_agree(child, given[i], (*path, i)) for i, child in enumerate(stored)])
    if nests.is_container(given) or given != stored:
        what = nests.label(path) if path else "fields"
        raise ValueError(f"{what} is stored as {show(stored)}, so it can't be {show(given)}")
    return stored
