"""A buffer's arguments as JSON values, and back. Only jitreplay's own classes are ever made from them."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from jitreplay.engine.config import Config
from jitreplay.engine.pacing import RateLimit
from jitreplay.fields.layout import Layout
from jitreplay.fields.serializing import read_nest, write_nest
from jitreplay.fields.specs import Ends, Frames
from jitreplay.samplers import Sampler
from jitreplay.samplers.expiry import Expire
from jitreplay.storage import Heap
from jitreplay.table.keeping import Best, Keep, Newest, Reservoir
from jitreplay.table.ring import MAX_CAPACITY
from jitreplay.table.table import Table
from jitreplay.utils import nests
from jitreplay.utils.checks import check_bool, check_choice, check_int
from jitreplay.utils.messages import describe
from jitreplay.utils.priorities import check_beta
from jitreplay.utils.stored import check_list, check_short_name
from jitreplay.views import Offsets, View

_UNSAID = ("over", "steps")  # so that format 1 can describe a plain `Uniform`


@dataclass(frozen=True)
class CodeStandIn(Sampler):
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
    """A stored buffer's arguments, and whether its first add has completed the fields.

    Attributes:
        beta: The exponent that was assigned to it, if any was.
        is_gated: Whether its reader has the arrays of `Bans`.
    """

    config: Config
    complete: bool
    beta: float | None = None
    is_gated: bool = False

    def beta_under(self, sampler: Sampler) -> float | None:
        """The assigned exponent, unless this sampler brings another `beta` than the stored one had."""
        saved = self.config.sampler
        is_same = isinstance(saved, CodeStandIn) or getattr(saved, "beta", None) == getattr(sampler, "beta", None)
        return self.beta if is_same else None

    def is_continued_by(self, sampler: Sampler) -> bool:
        saved = self.config.sampler
        if isinstance(saved, CodeStandIn):
            return _options(sampler) == _options(saved)
        return sampler.continues(saved)

    def draws_like(self, sampler: Sampler, views: tuple[View, ...]) -> bool:
        """Whether these are the stored sampler and views, as far as their options were stored."""
        both = (self.config.sampler, *self.config.views), (sampler, *views)
        saved, given = (sorted(str(_options(part)) for part in each) for each in both)
        return saved == given

    def fields_under(self, given: dict[str, Any]) -> dict[str, Any]:
        """The stored fields, in the classes of named tuples that are `given`, which must agree with them."""
        return _agree(self.config.fields, given, ())


def write_description(
    config: Config, table: Table, layout: Layout | None, views: tuple[View, ...], is_gated: bool
) -> dict[str, Any]:
    """It has a `format` if it needs a later one than the first."""
    later: dict[str, Any] = {"gated": True} if is_gated else {}
    if config.expire is not None:
        later["expire"] = dataclasses.asdict(config.expire)
    if config.keep != Newest():
        later["keep"] = _options(config.keep)
    if later or _has_later_parts(config, layout or Layout(table.declared), views):
        later["format"] = 2
    return later | {
        "capacity": config.capacity,
        "num_envs": config.num_envs,
        "fields": write_nest(table.declared if layout is None else layout.nest),
        "complete": layout is not None,
        "sampler": _options(config.sampler),
        "views": [_options(view) for view in views],
        "ends": config.ends.__getstate__(),
        "device": str(config.device or "cpu") if type(config.device) is not int else f"cuda:{config.device}",
        "transfer": config.transfer,
        "output": config.output,
        "track_coverage": config.track_coverage,
        "rate_limit": config.rate_limit and dataclasses.asdict(config.rate_limit),
    }


def _has_later_parts(config: Config, layout: Layout, views: tuple[View, ...]) -> bool:
    """Whether a field, a view, the sampler or the flags are of a kind that format 1 lacks."""
    has_offsets = any(isinstance(view, Offsets) for view in views)
    draws_episodes = "over" in (_options(config.sampler)["options"] or ())
    return bool(layout.ragged) or has_offsets or draws_episodes or config.ends.per_agent


def read_description(stored: Any) -> Description:
    config = Config(
        capacity=check_int("capacity", stored["capacity"], 1, MAX_CAPACITY),
        fields=read_nest(stored["fields"], 0),
        num_envs=stored["num_envs"],
        sampler=_read_options(stored["sampler"], Sampler),
        views=tuple(_read_options(view, View) for view in check_list(stored["views"], 16)),
        ends=Ends(**stored["ends"]),
        storage=Heap(),
        device=check_short_name(stored["device"]),
        transfer=check_short_name(stored["transfer"]),
        output=check_choice("output", stored["output"], "torch", "numpy"),
        seed=None,
        track_coverage=stored["track_coverage"],
        rate_limit=None if stored["rate_limit"] is None else RateLimit(**stored["rate_limit"]),
        expire=Expire(**stored["expire"]) if "expire" in stored else None,
        keep=_read_keep(stored["keep"]) if "keep" in stored else Newest(),
    )
    layout, complete = Layout(config.fields), check_bool("complete", stored["complete"])
    if config.capacity != stored["capacity"]:
        raise ValueError("its capacity is no multiple of num_envs")
    if complete and not 0 < len(layout.leaves) == len(list(nests.leaves(config.fields))):
        raise ValueError("its fields are incomplete")
    return Description(
        config, complete, check_beta(stored.get("beta")), check_bool("gated", stored.get("gated", False))
    )


def _read_keep(stored: Any) -> Keep:
    kind = check_choice("kind", stored["kind"], "Reservoir", "Best")
    return Best(**stored["options"]) if kind == "Best" else Reservoir(**stored["options"])


def _is_storable(kind: Any) -> bool:
    """Whether a class is one of the package's own samplers or views, and its options are plain values."""
    is_ours = kind.__module__.startswith(("jitreplay.samplers.", "jitreplay.views.", "jitreplay.table.keeping"))
    return is_ours and dataclasses.is_dataclass(kind) and not getattr(kind, "holds_code", False)


def _options(value: Any) -> dict[str, Any]:
    if _is_storable(type(value)):
        options = {name: option for name, option in dataclasses.asdict(value).items() if (name, option) != _UNSAID}
        return {"kind": type(value).__name__, "options": options}
    if not isinstance(value, CodeStandIn):
        value = CodeStandIn(type(value).__name__, isinstance(value, Sampler) and value.prioritized)
    return {"kind": value.kind, "options": None} | ({"prioritized": True} if value.had_priorities else {})


def _read_options(stored: Any, base: type) -> Any:
    if stored["options"] is None:
        return CodeStandIn(
            check_short_name(stored["kind"]), check_bool("prioritized", stored.get("prioritized", False))
        )
    kinds: list[type] = base.__subclasses__()
    known = {kind.__name__: kind for kind in kinds if _is_storable(kind)}
    return known[check_choice("kind", stored["kind"], *known)](**stored["options"])


def _agree(stored: Any, given: Any, path: nests.Path) -> Any:
    if isinstance(given, Frames) and isinstance(stored, Frames):
        given = dataclasses.replace(given, shape=given.shape or stored.shape, dtype=given.dtype or stored.dtype)
    what = nests.label(path) if path else "fields"
    if isinstance(given, dict) and isinstance(stored, dict):
        if unknown := [key for key in given if key not in stored]:
            raise ValueError(f"{what} is stored as {describe(list(stored))}, so it can't have {describe(unknown)}")
        return {
            key: _agree(child, given[key], (*path, key)) if key in given else child for key, child in stored.items()
        }
    if isinstance(given, tuple) and isinstance(stored, tuple) and len(given) == len(stored):
        return nests.like(given, [_agree(child, given[i], (*path, i)) for i, child in enumerate(stored)])
    if nests.is_container(given) or given != stored:
        raise ValueError(f"{what} is stored as {describe(stored)}, so it can't be {describe(given)}")
    return stored
