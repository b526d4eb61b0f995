"""Check the steps that a user adds, and pass them to a sink. A writer never touches a sampler."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from jitreplay.delivery.fetching import to_host
from jitreplay.engine.appending import StepSink
from jitreplay.engine.lease import RingLease
from jitreplay.engine.pacing import Pace, RateLimitError
from jitreplay.engine.shortcuts import Shortcut, decline
from jitreplay.fields import casting
from jitreplay.fields.declaring import infer
from jitreplay.fields.intake import address, new_intake, notice_torch
from jitreplay.fields.layout import Layout
from jitreplay.fields.ragged_casting import cast_leaf, count_items, sources_of
from jitreplay.fields.specs import float_flags
from jitreplay.kernels.compiler.decorators import bind, preload
from jitreplay.kernels.intake import LANES, PRIORITIES, Intake, take_steps
from jitreplay.kernels.interpreter import AVAILABLE
from jitreplay.kernels.writing import AddJob, add_steps
from jitreplay.table.flags import check_added_flags
from jitreplay.utils import nests
from jitreplay.utils.arrays import Floats, Ids, Mask, shape_of, to_array, to_float_array, to_int_array
from jitreplay.utils.commits import Change, set_attributes, with_cleanup
from jitreplay.utils.messages import describe
from jitreplay.utils.nests import Path
from jitreplay.utils.priorities import check_priorities

_NO_PRIORITIES = np.zeros(0)


class Writer:
    """Adds to some of a table's rings.

    Args:
        lease: Its hold on them.
        sink: Where the checked steps go.
        pace: What may hold an add back.
        rings: For each env of its values, the ring that it goes to. It has no axis if they have none.
        largest_priority: Larger ones are refused.
        accept: Raises if the rest of the buffer can't work with the fields that the first add brings.
        announce: Is given those fields just before they are fixed, and None if they then aren't.
        add_job: Gives what a kernel needs to stand in for the sink and the pace, if one can.

    Attributes:
        add_at_once: With `extend_at_once`, the shortcuts of the public calls, for use with `lock` held.
        job: What they run, once they are bound.
        successor: The writer that a resize has put in its place. It has the same lock, and takes the calls.
    """

    def __init__(
        self,
        lease: RingLease,
        sink: StepSink,
        pace: Pace,
        rings: Ids,
        largest_priority: float,
        accept: Callable[[Layout], None],
        announce: Callable[[Layout | None], None],
        add_job: Callable[[Intake], AddJob] | None = None,
    ) -> None:
        self.lease, self.pace, self._sink = lease, pace, sink
        self._table = table = lease.table
        self.lock = table.lock
        self._every_env = rings.ravel()
        self._lead: tuple[int, ...] = rings.shape
        self._largest_priority = largest_priority
        self._accept, self._announce, self._add_job = accept, announce, add_job
        self._intake: Intake | None = None
        self.job: AddJob | None = None
        self.add_at_once: Shortcut = decline
        self.extend_at_once: Shortcut = decline
        self.successor: Writer | None = None

    def giving_way(self, new: "Writer") -> Change:
        return set_attributes(self, successor=new, add_at_once=decline, extend_at_once=decline, job=None)

    def _paced(self, call: str, write: Callable[[], None]) -> None:
        try:
            self.pace.add(call, write)
        except RateLimitError:
            if self.successor is None:
                raise
            self.successor._paced(call, write)

    def _latest(self) -> "Writer":
        """Itself, or whichever has taken its place while a call waited for `lock`."""
        return self if self.successor is None else self.successor._latest()

    def add(self, values: dict[str, Any], where: Any, envs: Any, priority: Any) -> None:
        def write() -> None:
            with self.lock:
                self._latest()._add(values, where, envs, priority)

        self._paced("add", write)

    def _add(self, values: dict[str, Any], where: Any, envs: Any, priority: Any) -> None:
        intake = self._intake
        if intake is not None and take_steps(intake, False, None, values, where, envs, priority):
            lanes, priorities = intake.lanes[: intake.counts[LANES]], intake.priorities[: intake.counts[PRIORITIES]]
            self._sink.append(intake.forms.sources, 1, lanes, priorities)
            return
        values, where, envs, priority = to_host(values, where, envs, priority)
        lanes, lead = self.choose(envs, where)
        priorities = self._priorities(priority, lead, None if where is None else lanes >= 0)
        self._cast_and_append(values, 1, lanes, lead, priorities)

    def extend(self, columns: dict[str, Any], envs: Any, priority: Any) -> None:
        self._paced("extend", lambda: self.extend_now(columns, envs, priority))

    def extend_now(self, columns: dict[str, Any], envs: Any, priority: Any) -> None:
        """An `extend` that no rate limit holds back."""
        columns, envs, priority = to_host(columns, envs, priority)
        with self.lock:
            self._latest()._extend(columns, envs, priority)

    def _extend(self, columns: dict[str, Any], envs: Any, priority: Any) -> None:
        lanes, lead = self._choose(envs)
        steps = self._count_steps(columns)
        self._cast_and_append(columns, steps, lanes, (steps, *lead), self._priorities(priority, (steps, *lead), None))

    def end_episode(self, envs: Any) -> None:
        with self.lock:
            if envs is not None and self._lead and to_array("envs", envs).dtype == bool:
                envs = np.flatnonzero(self._mask(envs, None))  # type: ignore[arg-type]
            self._latest()._sink.cut(self._choose(envs)[0])

    def _cast_and_append(
        self, values: dict[str, Any], steps: int, lanes: Ids, lead: tuple[int, ...], priorities: Floats
    ) -> None:
        if self._table.layout is None and values and not (steps and (lanes >= 0).any()):
            return  # no step says what the fields are
        layout = self._table.layout or self._infer_layout(values, len(lead))
        keep = lanes >= 0 if lanes is not self._every_env and (lanes < 0).any() else None
        cast = [cast_leaf(layout.leaves[path], value, lead, keep) for path, value in casting.match(layout.nest, values)]
        arrays = sources_of(layout, cast)
        check_added_flags(self._table, layout, arrays[: len(cast)])
        if keep is not None:
            lanes, priorities = lanes[keep], priorities[keep] if len(priorities) else priorities
        sources = np.array([address(array) for array in arrays], np.int64)
        if self._table.layout is None:
            self.allocate(layout, lambda: self._sink.append(sources, steps, lanes, priorities))
        else:
            self._sink.append(sources, steps, lanes, priorities)
        notice_torch()
        if self._intake is None and AVAILABLE and not layout.ragged:
            self._bind(layout)

    def _infer_layout(self, values: dict[str, Any], lead: int) -> Layout:
        layout = Layout(infer(self._table.declared, values, lead))
        casting.match(layout.nest, values)  # a `Frames` that got no value has no leaf, so refuse that first
        if not layout.leaves:
            raise ValueError("a step needs at least one field, as in add(obs=obs, reward=reward)")
        self._table.check_fields(layout.nest, is_complete=True)
        self._accept(layout)
        return layout

    def allocate(self, layout: Layout, first_write: Callable[[], None] | None = None) -> None:
        """Make the rows and fix the fields: at once, or in one step with the first write."""
        table = self._table

        def fix_fields() -> None:
            table.prepare(layout)
            self._announce(layout)
            if first_write is not None:
                first_write()
            table.layout = layout

        def discard_unused() -> None:
            if table.layout is None:
                if table.prepared is not None:
                    with contextlib.suppress(OSError):
                        self._announce(None)
                table.discard()

        with_cleanup(fix_fields, discard_unused)

    def _bind(self, layout: Layout) -> None:
        preload(take_steps)
        intake = new_intake(
            layout,
            [*float_flags(layout.nest, self._table.ends), *self._table.watched],
            self._every_env,
            is_batched=bool(self._lead),
            largest_priority=self._largest_priority,
            keeps_priorities=len(self._table.ring.priorities) > 0,
        )
        if self._add_job is not None:
            job = self.job = self._add_job(intake)
            self.add_at_once, self.extend_at_once = bind(add_steps, job, False), bind(add_steps, job, True)
        self._intake = intake

    def _count_steps(self, columns: dict[str, Any]) -> int:
        """The length of the time axis, read off the first field."""
        layout = self._table.layout
        nest = self._table.nest
        known = {name: value for name, value in columns.items() if name in nest}
        ragged = {leaf.path for leaf in (layout or Layout(nest)).ragged}
        for path, value in (
            casting.match(nest, known, partial=True) if layout and known else _leaves_of(columns, ragged)
        ):
            count = count_items(value) if path in ragged or isinstance(value, list) else None
            shape = (count,) if count is not None else () if path in ragged else shape_of(nests.label(path), value)
            if not shape:
                raise ValueError(
                    f"extend() needs a leading time axis, but {nests.label(path)} is a scalar. "
                    + ("A tuple nests fields, so pass a column as a list or an array." if path[1:] else "Use add().")
                )
            return int(shape[0])
        return 0

    def choose(self, envs: Any, where: Any) -> tuple[Ids, tuple[int, ...]]:
        """The env of each lane, or -1 where it is masked, and the leading shape of values for them."""
        lanes, lead = self._choose(envs)
        keep = self._mask(where, envs)
        return lanes if keep is None else np.where(keep, lanes, -1), lead

    def _choose(self, envs: Any) -> tuple[Ids, tuple[int, ...]]:
        if envs is None:
            return self._every_env, self._lead
        if not self._lead:
            raise ValueError("envs= needs a buffer made with num_envs=")
        chosen = env_numbers(envs, len(self._every_env))
        return self._every_env[chosen.ravel()], chosen.shape

    def _mask(self, where: Any, envs: Any) -> Mask | None:
        if where is None:
            return None
        if not self._lead:
            raise ValueError("where= needs a buffer made with num_envs=")
        if envs is not None:
            raise ValueError("pass either where= (a mask over all envs) or envs= (their numbers), not both")
        mask = to_array("where", where)
        if mask.dtype != bool:
            raise TypeError(f"where= takes a mask of bools, not {describe(where)}. For the numbers of envs, use envs=.")
        if mask.shape != self._lead:
            raise ValueError(f"where has shape {mask.shape}, but there are {self._lead[0]} envs")
        return mask

    def _priorities(self, priority: Any, lead: tuple[int, ...], keep: Mask | None) -> Floats:
        if priority is None:
            return _NO_PRIORITIES
        given = to_float_array("priority", priority)
        if given.shape not in ((), lead, (*lead, 1)):
            raise ValueError(f"priority has shape {given.shape}, but this call needs one number or shape {lead}")
        given = given.ravel() if given.ndim else np.full(lead, given).ravel()
        check_priorities("priority", given if keep is None else given[keep], self._largest_priority)
        return given if len(self._table.ring.priorities) else _NO_PRIORITIES


def _leaves_of(values: Any, ragged: set[Path], path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """As `nests.leaves`, but a tuple that is given to a ragged field is a list of values."""
    if path in ragged:
        yield path, values
    elif nests.is_container(values) and any(each[: len(path)] == path for each in ragged):
        for key, child in nests.children(values):
            yield from _leaves_of(child, ragged, (*path, key))
    else:
        yield from nests.leaves(values, path)


def env_numbers(envs: Any, count: int) -> Ids:
    """One of `count` envs, or a list of distinct ones."""
    if to_array("envs", envs).dtype == bool:
        raise TypeError(f"envs= takes the numbers of envs, not {describe(envs)}. For a mask, use add(..., where=).")
    chosen = to_int_array("envs", envs).copy()
    if chosen.ndim > 1 or (chosen.size and not 0 <= chosen.min() <= chosen.max() < count):
        raise ValueError(f"envs must list numbers from 0 to {count - 1}, not {describe(envs)}")
    if len(set(chosen.ravel().tolist())) < chosen.size:
        raise ValueError(f"envs names an env twice: {describe(envs)}. A mask must hold bools.")
    return chosen


def merge_values(call: str, mapping: Any, named: dict[str, Any]) -> dict[str, Any]:
    """The values of a call that takes a mapping, keywords or both."""
    if not isinstance(mapping, Mapping):
        raise TypeError(
            f"{call}() takes values by name, as in {call}(obs=..., reward=...) or a dict, not {describe(mapping)}"
        )
    if not named:
        return mapping if type(mapping) is dict else dict(mapping)
    if twice := named.keys() & mapping.keys():
        raise TypeError(f"{call}() got field {min(twice)!r} twice")
    return {**mapping, **named}
