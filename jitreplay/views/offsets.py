"""Each field at its own steps around the drawn one, as imitation learning reads them."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, ClassVar

import numpy as np

from jitreplay.fields.intake import int64s
from jitreplay.fields.layout import Layout, Leaf
from jitreplay.fields.specs import Ends
from jitreplay.kernels.compiler.tasks import new_task
from jitreplay.kernels.intrinsics.primitives import LOCAL
from jitreplay.kernels.offsets import (
    Needs,
    Reach,
    ShiftedReadJob,
    ShiftJob,
    Shifts,
    decide_reach,
    read_shifted,
    shift_ids,
)
from jitreplay.storage import CACHE_LINE
from jitreplay.table.plan import Part, Plan, row_columns
from jitreplay.table.snapshot import Snapshot
from jitreplay.utils import nests
from jitreplay.utils.arrays import Ids, to_int_array
from jitreplay.utils.checks import check_choice, check_int, set_frozen
from jitreplay.utils.messages import describe
from jitreplay.utils.nests import Path, label
from jitreplay.views.base import View, ViewState
from jitreplay.views.hindsight import Hindsight, relabelled_paths
from jitreplay.views.nstep import NStep, is_read_at_last_step
from jitreplay.views.sequence import Sequence as SequenceView

MAX_OFFSETS = 2**16  # of one field
_NARROW = 128  # bytes of a step, up to which one kernel finds the steps and reads them
_SECOND_NAME = "Store it under a second name too."
_EXAMPLE = "{'image': [-1, 0], 'action': range(-1, 15)}"


@dataclass(frozen=True, init=False)
class Offsets(View):
    """Each named field is read at its own steps around the drawn one, and gets the shape (B, K, ...).

    `batch.valid` is nested as those fields are. Each entry is (B, K), and false outside the episode or the held steps.
    A step of an open episode waits until the steps after it are written. Other fields stay as they are.

    Args:
        fields: For each top-level name, or tuple that is a path, its K offsets: up to 65,536, in any order. They count
            from where the field would be read without them, so under `NStep` those of `next_obs` follow the return's
            end. What `NStep` or `Hindsight` works out can't be named.
        edges: Outside, `"repeat"` gives the nearest step inside and `"zero"` gives zeros. `"skip"` serves only the
            steps that need neither. If its offsets look back from a return's end, a step waits for its whole return.
        drop_last: So many of each episode's last steps aren't drawn. A ring (`capacity / num_envs`) must have room for
            the steps that this and `"skip"` need.
    """

    fields: tuple[tuple[Path, tuple[int, ...]], ...]
    edges: str
    drop_last: int

    stage: ClassVar[int] = 3
    follows_rings: ClassVar[bool] = True

    def __init__(self, fields: Mapping[Any, Any], *, edges: str, drop_last: int = 0) -> None:
        set_frozen(self, fields=_check_fields(fields), edges=check_choice("edges", edges, "repeat", "zero", "skip"))
        set_frozen(self, drop_last=check_int("drop_last", drop_last, 0))

    def __repr__(self) -> str:
        fields = {path if path[1:] else path[0]: _shortest_form(offsets) for path, offsets in self.fields}
        return f"Offsets({fields}, edges={self.edges!r}, drop_last={self.drop_last})"

    @property
    def adds(self) -> tuple[str, ...]:
        return ("valid",)

    def check_ring(self, steps: int) -> None:
        needs = _needs_of(self, ())
        if (span := needs.before + 1 + needs.after) > steps:
            raise ValueError(
                f"{self} needs {span:,} steps of an episode, but a ring holds capacity / num_envs = {steps:,}"
            )

    def rewrites(self, layout: Layout, ends: Ends) -> set[str]:
        for path, _ in self.fields:
            if not _leaves_under(layout, path):
                keys = [each if each[1:] else each[0] for each in layout.leaves]
                parts = tuple(re.split("[./]", str(path[0])))
                advice = f". A path is a tuple, such as {parts}." if parts[1:] and parts[0] in layout.nest else ""
                raise ValueError(f"Offsets names {label(path)}, but the fields are {keys}{advice}")
        return set()

    def check_beside(self, other: View, layout: Layout | None, ends: Ends) -> None:
        if isinstance(other, SequenceView):
            raise ValueError(
                "Offsets and Sequence both make windows, so use one of them. Offsets can name every field."
            )
        computed: list[Path] = [("reward",), ("discount",)] if isinstance(other, NStep) else []
        if isinstance(other, Hindsight) and layout is not None:
            computed = relabelled_paths(other, layout, ends)
        for path, _ in self.fields:
            if clash := next((each for each in computed if each[: len(path)] == path[: len(each)]), None):
                advice = "Name the other entries by their paths." if clash[len(path) :] else _SECOND_NAME
                raise ValueError(
                    f"{type(other).__name__} works out {label(clash)} for the drawn step alone, so Offsets can't name "
                    f"it. {advice}"
                )
            if isinstance(other, Hindsight) and other.terminated_fn and is_read_at_last_step(str(path[0]), ends):
                raise ValueError(
                    f"{label(path)} is read where a return ends, which Hindsight's terminated_fn can move, so Offsets "
                    f"can't name it. {_SECOND_NAME}"
                )

    def setting(self, views: Sequence[View], ends: Ends) -> tuple[int, tuple[Path, ...]]:
        """The most steps from a drawn one to its return's last, and the paths that are read from there."""
        links = max((view.n - 1 for view in views if isinstance(view, NStep)), default=0)
        late = tuple(path for path, _ in self.fields if links and is_read_at_last_step(str(path[0]), ends))
        return links if late else 0, late

    def start(self, snapshot: Snapshot, rng: Ids) -> ViewState:
        return self.start_in((0, ()), snapshot, rng)

    def start_in(self, setting: Any, snapshot: Snapshot, rng: Ids) -> ViewState:
        return _OffsetsState(self, snapshot, *setting)


def _check_fields(fields: Any) -> tuple[tuple[Path, tuple[int, ...]], ...]:
    """A mapping, or the pairs that a checkpoint holds."""
    pairs = list(fields.items()) if isinstance(fields, Mapping) else fields
    if not isinstance(pairs, list | tuple) or not all(isinstance(p, list | tuple) and len(p) == 2 for p in pairs):
        raise TypeError(f"fields must be a dict of offsets, such as {_EXAMPLE}, not {describe(fields)}")
    if not pairs:
        raise ValueError(f"Offsets needs at least one field, as in {_EXAMPLE}")
    checked = tuple((path := _check_path(key), _check_offsets(path, offsets)) for key, offsets in pairs)
    for shorter, longer in pairwise(sorted((path for path, _ in checked), key=lambda path: list(map(repr, path)))):
        if longer[: len(shorter)] == shorter:
            raise ValueError(f"Offsets names {label(longer)} twice")
    return checked


def _check_path(key: Any) -> Path:
    path = tuple(key) if isinstance(key, tuple | list) else (key,)
    if not path or not isinstance(path[0], str) or not all(isinstance(part, str) or type(part) is int for part in path):
        raise TypeError(f"each key of Offsets must be a field's name, or a tuple that is a path, not {describe(key)}")
    return path


def _check_offsets(path: Path, given: Any) -> tuple[int, ...]:
    name = f"the offsets of {label(path)}"
    offsets = to_int_array(name, given)
    if offsets.ndim != 1 or not 0 < len(offsets) <= MAX_OFFSETS:
        raise ValueError(
            f"{name} must be a list of 1 to {MAX_OFFSETS:,} integers, such as [-1, 0], not {describe(given)}"
        )
    for extreme in (offsets.min(), offsets.max()):
        check_int(f"each of {name}", extreme, 1 - 2**31)
    return tuple(offsets.tolist())


def _shortest_form(offsets: tuple[int, ...]) -> Any:
    run = range(offsets[0], offsets[0] + len(offsets))
    return run if len(run) > 3 and tuple(run) == offsets else list(offsets)


def _leaves_under(layout: Layout, path: Path) -> list[Path]:
    return [each for each in layout.leaves if each[: len(path)] == path]


def _extent(offsets: Sequence[int]) -> tuple[int, int]:
    """How far they reach back, and ahead."""
    return -min([0, *offsets]), max([0, *offsets])


def _extents(view: Offsets, late: tuple[Path, ...]) -> tuple[int, int, int, int]:
    """The extent of the fields that count from the drawn step, then of the `late` ones, from a return's end."""
    own = [offset for path, offsets in view.fields if path not in late for offset in offsets]
    return *_extent(own), *_extent([offset for path, offsets in view.fields if path in late for offset in offsets])


def _needs_of(view: Offsets, late: tuple[Path, ...], links: int = 0) -> Needs:
    before, after, before_last, after_last = _extents(view, late) if view.edges == "skip" else (0, 0, 0, 0)
    after = max(after, view.drop_last)
    return Needs(before=before, after=after, links=links, before_last=before_last, after_last=after_last)


class _OffsetsState(ViewState):
    def __init__(self, config: Offsets, snapshot: Snapshot, links: int, late: tuple[Path, ...]) -> None:
        self._config, self._snapshot = config, snapshot
        needs, (before, after, before_last, after_last) = _needs_of(config, late, links), _extents(config, late)
        wait = max(after, config.drop_last, links + after_last if after_last or needs.before_last else 0)
        snapshot.history, snapshot.narrowing = max(before, before_last), max(needs.before, needs.before_last)
        if wait or snapshot.narrowing:
            arrived, snapshot.decided, unbroken, starts, narrowed = np.zeros((5, snapshot.ring.envs), np.int64)
            snapshot.servable = snapshot.derived.new("offsets.servable", snapshot.ring.slots, np.uint8, per_step=True)
            reach = Reach(
                cursors=snapshot.cursors,
                needs=needs,
                wait=wait,
                servable=snapshot.servable,
                arrived=arrived,
                decided=snapshot.decided,
                unbroken=unbroken,
                starts=starts,
                narrowed=narrowed,
            )
            self.followers = (new_task(decide_reach, reach),)

    def edit(self, plan: Plan) -> None:
        groups: dict[tuple[Part, tuple[int, ...]], list[Path]] = {}
        valid: dict[Any, Any] = {}
        for path, offsets in self._config.fields:
            leaves = _leaves_under(plan.layout, path)
            groups.setdefault((plan.sources[leaves[0]], offsets), []).extend(leaves)
            branch = valid
            for key in path[:-1]:
                branch = branch.setdefault(key, {})
            branch[path[-1]] = nests.map_leaves(lambda _: None, nests.at(plan.layout.nest, path))
        plan.nest["valid"] = valid
        for (base, offsets), leaves in groups.items():
            self._shift(plan, base, offsets, leaves)

    def _shift(self, plan: Plan, base: Part, offsets: tuple[int, ...], paths: list[Path]) -> None:
        """Have these leaves read at `offsets` from the ids in `base`."""
        shape, (before, after) = (*plan.shape, len(offsets)), _extent(offsets)
        shifts = Shifts(
            cursors=plan.snapshot.cursors,
            offsets=int64s(offsets),
            before=before,
            after=after,
            repeats=self._config.edges == "repeat",
            skips=self._config.edges == "skip",
            count=math.prod(plan.shape),
            ids_at=base.offset,
            valid_at=int64s(plan.compute(("valid", *path), shape, bool).offset for path in paths),
        )
        leaves = [plan.layout.leaves[path] for path in paths]
        is_narrow = all(leaf.is_in_row for leaf in leaves) and 0 < sum(leaf.size for leaf in leaves) <= _NARROW
        if is_narrow and len(offsets) <= LOCAL and plan.table.arrays.in_memory:
            _read_at_once(plan, base, shifts, leaves)
        else:
            steps = plan.part(shape, np.int64)
            plan.sources.update(dict.fromkeys(paths, steps))
            plan.add_task(new_task(shift_ids, ShiftJob(shifts=shifts, steps_at=steps.offset)), base)

    def stats(self) -> dict[str, Any]:
        servable = self._snapshot.count_servable()
        return {"servable": servable, "unservable_steps": len(self._snapshot) - servable}


def _read_at_once(plan: Plan, base: Part, shifts: Shifts, leaves: list[Leaf]) -> None:
    """Add one task that finds the steps and copies these leaves, so that the batch holds no ids for them."""
    shape, rows = (*plan.shape, len(shifts.offsets)), plan.table.rows
    reads = [(leaf, plan.compute(leaf.path, shape + leaf.field.shape, leaf.field.dtype)) for leaf in leaves]
    oldest = plan.part(plan.shape, np.int64)
    columns, distances = row_columns(reads), shifts.offsets * (rows.ring.envs * rows.width)
    edges = np.append(distances + columns.start, distances + columns.stop - 1)
    job = ShiftedReadJob(
        shifts=shifts,
        rows=rows,
        columns=columns,
        distances=distances,
        fetched=edges[np.unique(edges // CACHE_LINE, return_index=True)[1]],
        nbytes=plan.nbytes,
        oldest_at=oldest.offset,
    )
    plan.add_task(new_task(read_shifted, job), base)
    plan.read([], oldest)  # reads nothing, but finds the rows that a writer overwrote meanwhile
