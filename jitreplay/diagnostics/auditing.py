"""A scan of a buffer's steps for the usual mistakes in collecting them."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from jitreplay.buffer.calls import ReadCalls, reader_of
from jitreplay.diagnostics.columns import (
    Column,
    are_comparable,
    columns_of,
    differ,
    entries_of,
    form_of,
    join,
    show,
    steps_with,
)
from jitreplay.diagnostics.findings import WORDS, Audit, Finding
from jitreplay.engine import gating
from jitreplay.fields.specs import Ends, Ragged, Text, entry_of, is_flag, plain_field, twin_of
from jitreplay.utils import nests
from jitreplay.utils.arrays import Ids, Mask
from jitreplay.utils.messages import count_of, describe
from jitreplay.utils.nests import Path, dotted
from jitreplay.views.nstep import NStep, rewards_unlike_discount

Leaves = dict[Path, Column]

_CHUNK_BYTES = 2**23
_CHUNK_STEPS = 2**16
_EXAMPLES = 5
_STUCK_STEPS = 8  # a shorter episode may well stand still by chance
_OF_NO_STEP = ("unlike", "broadcasts", "no_flag")  # findings about a field itself


def audit(buffer: Any) -> Audit:
    """Look through the held steps for NaNs, infinities, broken `next_*` fields, unset flags and constant fields.

    Every field `x` with a twin `next_x` is checked as `obs` is, entry by entry in a nest, and NaN equals NaN there.
    Excluded steps are left out, unless a view may read them. Under `Reservoir` and `Best`, no neighbours are compared.

    It draws nothing and changes nothing. It reads about 8 MB of steps at a time, and beyond that only the lists of ids
    and episodes grow with the buffer. Writers may go on meanwhile, and their new steps aren't read.

    Args:
        buffer: A `ReplayBuffer` or a `BufferReader`.
    """
    if not all(hasattr(buffer, name) for name in ("ids", "get", "episodes", "fields", "ends")):
        raise TypeError(f"audit() takes a ReplayBuffer, not {describe(buffer)}")
    # In this order, any of `ids` that can still be read afterwards is in `episodes`, however writers go on.
    ids = buffer.ids()
    if not len(ids):
        return Audit(0, 0, ())
    ids, starts, banned = _steps_to_scan(buffer, ids)
    size = max(1, min(_CHUNK_STEPS, _CHUNK_BYTES // max(_step_bytes(buffer, len(ids)), 1)))
    scan = _Scan(ids, starts, buffer.ends)
    for start in range(0, len(ids), size):
        # Each chunk reads the step before it again, to compare across the seam.
        places, columns = _read(buffer, ids, np.arange(max(start - 1, 0), min(start + size, len(ids))))
        if len(places):
            scan.take(places, columns, places >= start)
    findings = [*scan.findings(), *_findings_about_fields(buffer, scan)]
    findings.sort(key=lambda finding: (not finding.fault, list(WORDS).index(finding.kind)))
    return Audit(scan.all.count, len(ids) - scan.all.count, tuple(findings), **banned)


def _findings_about_fields(buffer: Any, scan: "_Scan") -> Iterator[Finding]:
    """What the fields' names and shapes show, whatever the steps hold."""
    if not scan.all.count:
        return
    fields, ends = buffer.fields, buffer.ends
    if scan.flags and not any(is_flag(fields.get(name), ends.per_agent) for name in scan.flags):
        yield scan.finding("no_flag", (scan.flags[0],), scan.all, fault=False)
    if any(isinstance(view, NStep) for view in getattr(buffer, "views", ())):
        for path, shapes in rewards_unlike_discount(fields, ends):
            yield scan.finding("broadcasts", path, scan.all, fault=False, detail=shapes)


def _step_bytes(buffer: Any, steps: int) -> int:
    """Values that vary in length take no more than their limits allow, nor than a step's share of the buffer."""
    fixed = varying = 0
    for _, spec in nests.leaves(buffer.fields):
        if isinstance(spec, Ragged | Text):
            varying += (spec.count or 1) * (8 + spec.max_length * entry_of(spec).nbytes)
        elif field := plain_field(spec):
            fixed += field.nbytes
    if varying and hasattr(buffer, "nbytes"):
        varying = min(varying, buffer.nbytes // max(steps, 1))
    return fixed + varying


def _steps_to_scan(buffer: Any, ids: Ids) -> tuple[Ids, Ids, dict[str, int]]:
    """The ids, the places among them where a run of consecutive steps begins, and the counts of those never drawn."""
    reader = reader_of(buffer) if isinstance(buffer, ReadCalls) else None
    if reader is not None and not reader.table.keep.keeps_order:
        is_start = np.ones(len(ids), bool)
    else:
        is_start = np.isin(ids, buffer.episodes()["first_id"])
    if reader is None or not reader.is_gated:
        return ids, np.flatnonzero(is_start), {}
    with reader.lock:
        stats = gating.stats_of(reader)
        is_read = ~reader.state.is_excluded(ids) | any(view.needs_order for view in reader.views)
    is_start[1:] |= ~is_read[:-1]
    return ids[is_read], np.flatnonzero(is_start[is_read]), {name: stats[name] for name in ("excluded", "expired")}


@dataclass
class _Tally:
    count: int = 0
    ids: tuple[int, ...] = ()

    def add(self, ids: Ids) -> None:
        self.count += len(ids)
        self.ids += tuple(ids[: _EXAMPLES - len(self.ids)].tolist())


class _Scan:
    """What the chunks have shown so far. A step's place is its position in `ids`, and episodes begin at `starts`."""

    def __init__(self, ids: Ids, starts: Ids, ends: Ends) -> None:
        self._ids, self._starts = ids, starts
        self._by_agent = ends.terminated if ends.per_agent else None  # the name of the agents' terminations
        self.flags = [name for name in (ends.terminated, ends.truncated) if name is not None]
        self.all = _Tally()
        self._found: dict[tuple[str, Path], _Tally] = defaultdict(_Tally)
        self._firsts: Leaves = {}
        self._varied: set[Path] = set()
        self._compared: dict[Path, bool] = {}  # for each `next_` leaf, whether it ever differed from its twin
        self._lengths = np.zeros(len(starts), np.int64)
        self._moved: dict[str | int, Mask] = defaultdict(lambda: np.zeros(len(starts), bool))

    def take(self, places: Ids, columns: Leaves, is_new: Mask) -> None:
        ids, episodes = self._ids[places], np.searchsorted(self._starts, places, "right") - 1
        follows = (np.diff(places) == 1) & (np.diff(episodes) == 0)
        if self._by_agent is not None and isinstance(gone := columns.get((self._by_agent,)), np.ndarray):
            was_gone = np.roll(gone != 0, 1, axis=0) & np.append(False, follows)[:, None]
            follows &= ~((gone != 0) & ~was_gone).any(1)[:-1]  # zeros may follow an agent's last observation
        self.all.add(ids[is_new])
        np.add.at(self._lengths, episodes[is_new], 1)
        for path, column in columns.items():
            entries = entries_of(column)
            if entries.dtype.kind in "fc" and not np.isfinite(entries).all():
                self._found["nan", path].add(ids[steps_with(column, np.isnan(entries)) & is_new])
                self._found["inf", path].add(ids[steps_with(column, np.isinf(entries)) & is_new])
            if path not in self._firsts:
                self._firsts[path] = column[np.zeros(1, np.int64)]
            if path not in self._varied and differ(column, self._firsts[path]).any():
                self._varied.add(path)
            twin = twin_of(path)
            if (later := columns.get(twin)) is None:
                continue
            if form_of(column) != form_of(later):
                self._found["unlike", twin].add(ids[is_new])
            if are_comparable(column, later):
                self._found["mismatch", twin].add(ids[:-1][follows & differ(column[1:], later[:-1])])
                moved = differ(column, later)
                self._compared[twin] = self._compared.get(twin, False) or bool(moved.any())
                self._moved[twin[0]][episodes[moved]] = True

    def findings(self) -> Iterator[Finding]:
        for (kind, path), tally in self._found.items():
            if tally.count:
                yield self.finding(kind, path, tally, fault=kind != "unlike")
        several = self.all.count > 1
        for path, first in self._firsts.items():
            if path in self._varied:
                continue
            is_dense = isinstance(first, np.ndarray)
            if path[0] in self.flags and is_dense and first.dtype.kind in "biuf" and not first.any():
                yield self.finding("never_set", path, self.all, fault=False)
            elif several:
                value = f" at {show(first.flat[0])}" if is_dense and first.size == 1 else ""
                yield self.finding("constant", path, self.all, fault=path in (("obs",), ("next_obs",)), detail=value)
        if not several:
            return
        for name, moved in self._moved.items():
            # Other pairs, and single entries of an observation, may be goals, which rightly stay as they are.
            is_observation = name == "next_obs" or (len(self._moved) == 1 and "goal" not in str(name))
            if not moved.any():
                yield self.finding("unchanged", (name,), self.all, fault=is_observation)
                continue
            for path, differed in self._compared.items():
                if path[0] == name and not differed:
                    yield self.finding("unchanged", path, self.all, fault=False)
            if is_observation and (stuck := ~moved & (self._lengths >= _STUCK_STEPS)).any():
                examples = tuple(self._ids[self._starts[stuck][:_EXAMPLES]].tolist())
                yield self.finding("stuck", (name,), _Tally(int(self._lengths[stuck].sum()), examples), fault=False)

    def finding(self, kind: str, path: Path, tally: _Tally, *, fault: bool, detail: str = "") -> Finding:
        (found, cause), name, steps = WORDS[kind], dotted(path), self.all.count
        where = f"all {steps:,} steps" if tally.count == steps > 1 else f"{tally.count:,} of {count_of(steps, 'step')}"
        found = found.format(twin=name.removeprefix("next_")) + detail
        message = f"{name} {found}" if kind in _OF_NO_STEP else f"{name} {found} ({where})"
        return Finding(kind, name, tally.count, tally.ids, fault, message, cause)


def _read(buffer: Any, ids: Ids, places: Ids) -> tuple[Ids, Leaves]:
    """The places whose steps are still held, and those steps."""
    try:
        return places, columns_of(buffer.get(ids[places]))
    except ValueError:
        held = np.isin(ids[places], buffer.ids())
        if held.all():
            raise
    # A writer may evict more before each new try, so this halves what fails, and needs no luck to end.
    pieces, waiting = [], [places[held]]
    while waiting:
        if len(piece := waiting.pop()):
            try:
                pieces.append((piece, columns_of(buffer.get(ids[piece]))))
            except ValueError:
                if len(piece) > 1:
                    waiting += reversed(np.array_split(piece, 2))
    if not pieces:
        return places[:0], {}
    columns = {path: join([read[path] for _, read in pieces]) for path in pieces[0][1]}
    return np.concatenate([piece for piece, _ in pieces]), columns
