"""A scan of a buffer's steps for the usual mistakes in collecting them. It uses a buffer's public calls alone."""

import textwrap
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitreplay import nests
from jitreplay.checks import show, some
from jitreplay.fields import Frames, is_flag, twin_of
from jitreplay.nests import Path, dotted
from jitreplay.ring import Ids

Mask = NDArray[np.bool_]
Columns = dict[Path, NDArray[Any]]

_CHUNK_BYTES = 2**23
_CHUNK_STEPS = 2**16
_EXAMPLES = 5
_STUCK_STEPS = 8  # a shorter episode may well stand still by chance

# For each kind of finding, what was found and its likely cause.
_WORDS = {
    "nan": (
        "holds NaN",
        "the simulator or the policy diverged, or a normaliser divided by a variance of zero.",
    ),
    "inf": (
        "holds an infinity",
        "an overflow, a division by zero, the log of zero, or a sensor that reports no reading as infinity.",
    ),
    "mismatch": (
        "isn't the next step's {twin} inside an episode",
        "a reset with no flag set and no end_episode(), a loop that lacks `obs = next_obs`, several envs added as "
        "one, steps skipped or shuffled, or an array that changed before it was added.",
    ),
    "unchanged": (
        "equals its {twin} throughout",
        "both are one array, which the env changes in place (copy it before stepping), or `obs = next_obs` comes "
        "before the add. It is normal for a goal.",
    ),
    "stuck": (
        "equals its {twin} for whole episodes",
        "one env has stalled or changes its array in place, or the agent never moves.",
    ),
    "unlike": (
        "differs from {twin} in shape or dtype",
        "only one of the two was declared. They are compared, at the lower precision, only if both are numbers or "
        "both strings, of one shape.",
    ),
    "never_set": (
        "is never set",
        "no episode has ended this way, which is normal for many envs, or the flag is lost before the add.",
    ),
    "no_flag": (
        "is named by Ends, but is no field of one number a step",
        "the flag has another name, so episodes run into each other. Pass it, as in "
        "ends=Ends(terminated='done', truncated=None), or say that there is none with Ends(None, None).",
    ),
    "constant": (
        "is constant",
        "a placeholder, or a variable that the loop never updates. It is normal for a reward that is paid for every "
        "step, or hasn't been reached yet.",
    ),
}


@dataclass(frozen=True)
class Finding:
    """One thing that an audit found in one field.

    Attributes:
        kind: Which check found it, such as `"nan"` or `"mismatch"`.
        field: The field's name, with dots inside a nest.
        count: The steps that it was found in.
        ids: The first few of those.
        fault: Whether the data is almost surely wrong. Otherwise it is only worth a look.
        message: What was found, in words.
        cause: What usually leads to it.
    """

    kind: str
    field: str
    count: int
    ids: tuple[int, ...]
    fault: bool
    message: str
    cause: str

    def __str__(self) -> str:
        examples = ", ".join(map(str, self.ids)) + (", ..." if self.count > len(self.ids) else "")
        cause = textwrap.fill(f"likely cause: {self.cause}", 100, initial_indent=" " * 7, subsequent_indent=" " * 7)
        return f"{'FAULT' if self.fault else 'note '}  {self.message}\n       ids: {examples}\n{cause}"


@dataclass(frozen=True, repr=False)
class Audit:
    """What `audit` found, faults first. It is true if `ok`.

    Attributes:
        steps: The steps that were read.
        skipped: The steps that left the buffer before their turn.
    """

    steps: int
    skipped: int
    findings: tuple[Finding, ...]

    @property
    def faults(self) -> tuple[Finding, ...]:
        return tuple(finding for finding in self.findings if finding.fault)

    @property
    def notes(self) -> tuple[Finding, ...]:
        return tuple(finding for finding in self.findings if not finding.fault)

    @property
    def ok(self) -> bool:
        """Whether there is no fault. There may be notes."""
        return not self.faults

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        skipped = f" ({self.skipped:,} more left the buffer meanwhile)" if self.skipped else ""
        found = f"{some(len(self.faults), 'fault')}, {some(len(self.notes), 'note')}"
        return "\n".join([f"Audit of {some(self.steps, 'step')}{skipped}: {found}", *map(str, self.findings)])


def audit(buffer: Any) -> Audit:
    """Look through the held steps for NaNs, infinities, broken `next_*` fields, unset flags and constant fields.

    It reads a chunk at a time, draws nothing and changes nothing. Writers may go on meanwhile.
    """
    if not all(hasattr(buffer, name) for name in ("ids", "get", "episodes", "fields", "ends")):
        raise TypeError(f"audit() takes a ReplayBuffer, not {show(buffer)}")
    # In this order, any of `ids` that can still be read afterwards is in `episodes`, however writers go on.
    ids = buffer.ids()
    if not len(ids):
        return Audit(0, 0, ())
    starts = np.flatnonzero(np.isin(ids, buffer.episodes()["first_id"]))
    fields, ends = buffer.fields, buffer.ends
    step_bytes = sum(_nbytes(spec) for _, spec in nests.leaves(fields))
    size = max(1, min(_CHUNK_STEPS, _CHUNK_BYTES // max(step_bytes, 1)))

    flags = [name for name in (ends.terminated, ends.truncated) if name is not None]
    scan = _Scan(ids, starts, flags)
    for start in range(0, len(ids), size):
        # Each chunk reads the step before it again, to compare across the seam.
        places, columns = _read(buffer, ids, np.arange(max(start - 1, 0), min(start + size, len(ids))))
        if len(places):
            scan.take(places, columns, places >= start)
    findings = list(scan.findings())
    if scan.all.count and not any(is_flag(fields.get(name)) for name in flags):
        findings += [scan.finding("no_flag", (name,), scan.all, False) for name in flags[:1]]
    findings.sort(key=lambda finding: (not finding.fault, list(_WORDS).index(finding.kind)))
    return Audit(scan.all.count, len(ids) - scan.all.count, tuple(findings))


@dataclass
class _Tally:
    count: int = 0
    ids: tuple[int, ...] = ()

    def add(self, ids: Ids) -> None:
        self.count += len(ids)
        self.ids += tuple(ids[: _EXAMPLES - len(self.ids)].tolist())


class _Scan:
    """What the chunks have shown so far. A step's place is its position in `ids`, and episodes begin at `starts`."""

    def __init__(self, ids: Ids, starts: Ids, flags: list[str]) -> None:
        self._ids, self._starts, self._flags = ids, starts, flags
        self.all = _Tally()
        self._found: dict[tuple[str, Path], _Tally] = defaultdict(_Tally)
        self._firsts: Columns = {}
        self._varied: set[Path] = set()
        self._compared: dict[Path, bool] = {}  # for each `next_` leaf, whether it ever differed from its twin
        self._lengths = np.zeros(len(starts), np.int64)
        self._moved: dict[str | int, Mask] = defaultdict(lambda: np.zeros(len(starts), bool))

    def take(self, places: Ids, columns: Columns, is_new: Mask) -> None:
        ids, episodes = self._ids[places], np.searchsorted(self._starts, places, "right") - 1
        follows = (np.diff(places) == 1) & (np.diff(episodes) == 0)
        self.all.add(ids[is_new])
        np.add.at(self._lengths, episodes[is_new], 1)
        for path, column in columns.items():
            if column.dtype.kind in "fc" and not np.isfinite(column).all():
                self._found["nan", path].add(ids[_rows(np.isnan(column)) & is_new])
                self._found["inf", path].add(ids[_rows(np.isinf(column)) & is_new])
            if path not in self._firsts:
                self._firsts[path] = column[:1].copy()
            if path not in self._varied and _differ(column, self._firsts[path]).any():
                self._varied.add(path)
            if (later := columns.get(twin := twin_of(path))) is None:
                continue
            if (column.dtype, column.shape) != (later.dtype, later.shape):
                self._found["unlike", twin].add(ids[is_new])
            if pair := _comparable(column, later):
                self._found["mismatch", twin].add(ids[:-1][follows & _differ(pair[0][1:], pair[1][:-1])])
                moved = _differ(*pair)
                self._compared[twin] = self._compared.get(twin, False) or bool(moved.any())
                self._moved[twin[0]][episodes[moved]] = True

    def findings(self) -> Iterator[Finding]:
        for (kind, path), tally in self._found.items():
            if tally.count:
                yield self.finding(kind, path, tally, kind != "unlike")
        several = self.all.count > 1
        for path, first in self._firsts.items():
            if path in self._varied:
                continue
            if path[0] in self._flags and first.dtype.kind in "biuf" and not first.any():
                yield self.finding("never_set", path, self.all, False)
            elif several:
                value = f" at {first.flat[0]!s}" if first.size == 1 else ""
                yield self.finding("constant", path, self.all, path in (("obs",), ("next_obs",)), value)
        for name, moved in self._moved.items() if several else ():
            # Other pairs, and single entries of an observation, may be goals, which rightly stay as they are.
            is_observation = name == "next_obs" or (len(self._moved) == 1 and "goal" not in str(name))
            if not moved.any():
                yield self.finding("unchanged", (name,), self.all, is_observation)
                continue
            for path, differed in self._compared.items():
                if path[0] == name and not differed:
                    yield self.finding("unchanged", path, self.all, False)
            if is_observation and (stuck := ~moved & (self._lengths >= _STUCK_STEPS)).any():
                examples = tuple(self._ids[self._starts[stuck][:_EXAMPLES]].tolist())
                yield self.finding("stuck", (name,), _Tally(int(self._lengths[stuck].sum()), examples), False)

    def finding(self, kind: str, path: Path, tally: _Tally, fault: bool, detail: str = "") -> Finding:
        (found, cause), name, steps = _WORDS[kind], dotted(path), self.all.count
        where = f"all {steps:,} steps" if tally.count == steps > 1 else f"{tally.count:,} of {some(steps, 'step')}"
        found = found.format(twin=name.removeprefix("next_")) + detail
        message = f"{name} {found}" if kind in ("unlike", "no_flag") else f"{name} {found} ({where})"
        return Finding(kind, name, tally.count, tally.ids, fault, message, cause)


def _read(buffer: Any, ids: Ids, places: Ids) -> tuple[Ids, Columns]:
    """The places whose steps are still held, and those steps."""
    try:
        return places, _columns(buffer.get(ids[places]))
    except ValueError:
        held = np.isin(ids[places], buffer.ids())
        if held.all():
            raise
    # A writer may evict more before each new try, so this halves what fails, and needs no luck to end.
    pieces, waiting = [], [places[held]]
    while waiting:
        if len(piece := waiting.pop()):
            try:
                pieces.append((piece, _columns(buffer.get(ids[piece]))))
            except ValueError:
                waiting += reversed(np.array_split(piece, 2)) if len(piece) > 1 else []
    if not pieces:
        return places[:0], {}
    columns = {path: np.concatenate([read[path] for _, read in pieces]) for path in pieces[0][1]}
    return np.concatenate([piece for piece, _ in pieces]), columns


def _columns(batch: Any) -> Columns:
    """Each array that holds anything, with each member of a structured dtype as an array of its own."""
    columns, waiting = {}, list(nests.leaves(dict(batch.numpy())))
    while waiting:
        path, array = waiting.pop(0)
        if array.dtype.names:
            waiting[:0] = [((*path, name), array[name]) for name in array.dtype.names]
        elif array.size:
            columns[path] = array
    return columns


def _nbytes(spec: Any) -> int:
    field = spec.field if isinstance(spec, Frames) else spec
    return 0 if field is None else field.nbytes


def _comparable(a: NDArray[Any], b: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]] | None:
    """A field and its twin at the lower of their precisions, or None if comparing them has no meaning."""
    kinds = {a.dtype.kind, b.dtype.kind}
    if a.shape != b.shape or not (a.dtype == b.dtype or kinds <= set("biufc") or kinds in ({"U"}, {"S"})):
        return None
    if kinds in ({"f"}, {"c"}):
        dtype = min(a.dtype, b.dtype, key=lambda dtype: dtype.itemsize)
        with np.errstate(all="ignore"):
            return a.astype(dtype, copy=False), b.astype(dtype, copy=False)
    return a, b


def _differ(a: NDArray[Any], b: NDArray[Any]) -> Mask:
    """Which steps differ. NaN is the same as NaN."""
    unequal = a != b
    if a.dtype.kind in "fcmM" and unequal.any():
        unequal &= (a == a) | (b == b)
    return _rows(unequal)


def _rows(mask: Mask) -> Mask:
    return np.asarray(mask.any(axis=tuple(range(1, mask.ndim))))
