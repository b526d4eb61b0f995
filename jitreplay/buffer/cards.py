"""What a buffer shows in a notebook. It draws nothing, and unless there are gates, never waits for a sample."""

import math
from functools import partial
from typing import Any

import numpy as np

from jitreplay.engine import gating
from jitreplay.engine.config import Config
from jitreplay.engine.reader import Reader
from jitreplay.fields.specs import Field, Frames, Ragged, Text
from jitreplay.table.episodes import episode_table
from jitreplay.table.halves import Half, HalfSnapshot
from jitreplay.table.ring import steps_added
from jitreplay.table.table import Table
from jitreplay.utils import markup
from jitreplay.utils.memory import format_bytes
from jitreplay.utils.messages import count_of

_NEWEST = 250_000  # the most rewards that a card reads


class HasCard:
    """A buffer that a notebook shows as a card."""

    def _repr_html_(self) -> str:
        raise NotImplementedError

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        return {"text/html": self._repr_html_()}


class Adapter(HasCard):
    """Another library's interface over a buffer, whose card and plots it shares."""

    buffer: Any

    def _repr_html_(self) -> str:
        return str(self.buffer._repr_html_())


def closed_card(title: str, capacity: int) -> str:
    return markup.card(title, f"of {count_of(capacity, 'step')}, closed")


def buffer_card(title: str, buffer: Any, reader: Reader, config: Config) -> str:
    """The card of an open `ReplayBuffer` or `BufferReader`."""
    table, size = reader.table, len(buffer)
    envs = "" if buffer.num_envs is None else f" in {count_of(buffer.num_envs, 'env')}"
    rows = [
        ("memory", f"{format_bytes(buffer.nbytes)}, in {type(config.storage).__name__} storage"),
        ("traffic", f"{count_of(steps_added(table.ring), 'step')} added, {count_of(reader.sampled, 'row')} sampled"),
        ("sampler", str(buffer.sampler)),
        *(("view", str(view)) for view in buffer.views),
    ]
    rows += [(name, str(option)) for name, option in config.choices.items()]
    if reader.is_gated:
        stats = reader.locked(partial(gating.stats_of, reader))
        rows += [("servable", count_of(stats["servable"], "step")), ("not drawn", describe_gates(stats))]
    if size and table.keep.keeps_order:
        rows += _episodes(table, size, reader.half)
    if not table.nest:
        rows.append(("fields", "set by the first add"))
    return markup.card(
        title,
        f"{size:,} of {count_of(buffer.capacity, 'step')}{envs} ({100 * size // buffer.capacity}%)",
        markup.bar(size / buffer.capacity),
        markup.facts(rows),
        markup.field_table(table.nest, ("shape", "dtype", "a step"), _cells) if table.nest else "",
    )


def describe_gates(stats: dict[str, Any]) -> str:
    version = "" if stats.get("version") is None else f", at version {stats['version']:,}"
    return f"{stats['excluded']:,} excluded, {stats['expired']:,} expired{version}"


def _episodes(table: Table, size: int, half: Half | None) -> list[tuple[str, str]]:
    snapshot = table.new_snapshot() if half is None else HalfSnapshot(table.ring, half)
    reward = table.nest.get("reward")
    rewards = max(math.prod(reward.shape), 1) if isinstance(reward, Field) else 1
    with table.lock, np.errstate(all="ignore"):
        snapshot.refresh()
        cursors, envs, oldest = snapshot.cursors, table.ring.envs, snapshot.cursors.oldest.copy()
        if size * rewards > _NEWEST:
            np.maximum(oldest, cursors.ends - max(_NEWEST // rewards // envs, 1) * envs, out=cursors.oldest)
        rows = episode_table(table, snapshot)
        clipped = cursors.oldest > oldest
        # An episode that begins where the reading does may have begun earlier.
        is_whole = rows["whole"] & ~(clipped[rows["env"]] & (rows["first_id"] == cursors.oldest[rows["env"]]))
        whole, steps = rows[is_whole & (rows["end"] != "open")], int(rows["length"].sum())
        counts = {end: np.count_nonzero(rows["end"] == end) for end in ("terminated", "truncated", "cut", "open")}
        ends = ", ".join(f"{count:,} {end}" for end, count in counts.items() if count)
        found = [("episodes", ends + (f", in the newest {steps:,} steps" if clipped.any() else ""))]
        # Where few episodes fit into what was read, those that do are the short ones.
        if len(whole) and (not clipped.any() or 2 * whole["length"].sum() >= steps):
            found.append(("length", _spread(whole["length"])))
            if isinstance(reward, Field) and reward.dtype.kind in "biuf" and math.prod(reward.shape) == 1:
                found.append(("return", _spread(whole["return"])))
    return found


def _spread(values: Any) -> str:
    mean, low, high = (
        f"{value:,.0f}" if 100 <= abs(value) < 1e12 else f"{value:.3g}"
        for value in (values.mean(), values.min(), values.max())
    )
    return mean if low == high else f"mean {mean}, from {low} to {high}"


def _cells(spec: Field | Frames | Ragged | Text) -> tuple[str, str, str]:
    if isinstance(spec, Ragged | Text):
        group = () if spec.count is None else (spec.count,)
        most = f"up to {spec.max_length:,} {'bytes' if isinstance(spec, Text) else 'entries'}{' each' if group else ''}"
        if isinstance(spec, Text):
            return str(group), "str", most
        return str((*group, "ragged", *spec.shape)).replace("'", ""), str(spec.dtype), most
    if isinstance(spec, Field):
        return str(spec.shape), str(spec.dtype), format_bytes(spec.nbytes) if spec.nbytes != 1 else "1 byte"
    kept = f"{count_of(spec.stack, 'frame')}, {'compressed' if spec.compress else 'shared'}"
    return "?" if spec.shape is None else str(spec.shape), "?" if spec.dtype is None else str(spec.dtype), kept
