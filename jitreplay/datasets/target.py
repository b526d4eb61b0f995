"""The buffer that a dataset goes into. The data is read twice: to count and check it, and then to add it."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from jitreplay.buffer.replay import ReplayBuffer
from jitreplay.datasets.steps import StepSource, length_of, prune, rows
from jitreplay.fields.specs import Ends, plain_field
from jitreplay.table.ring import MAX_ENVS
from jitreplay.utils import nests
from jitreplay.utils.checks import check_instance, check_int
from jitreplay.utils.commits import with_cleanup
from jitreplay.utils.messages import describe, warn_caller
from jitreplay.views import Hindsight


class Target:
    """An existing buffer, or the arguments for a new one."""

    def __init__(self, into: ReplayBuffer | None, capacity: Any, fields: Any, options: dict[str, Any]) -> None:
        self.into, self.capacity, self.options = into, capacity, options
        if into is None:
            fields = {} if fields is None else fields
            if not isinstance(fields, Mapping):
                raise TypeError(f"fields must be a dict, not {describe(fields)}")
            list(nests.leaves(fields))  # refuses a nest with no end
            self.fields = dict(fields)
            if "obs" in fields:
                self.fields.setdefault("next_obs", fields["obs"])
            self.ends, num_envs = options.get("ends", Ends()), options.get("num_envs")
            check_instance("ends", self.ends, Ends, "Ends()")
        else:
            if not isinstance(into, ReplayBuffer):
                raise TypeError(f"into must be a ReplayBuffer, not {describe(into)}")
            for name, value in ({"capacity": capacity, "fields": fields} | options).items():
                if value is not None:
                    raise TypeError(f"{name}= is for a new buffer, so it can't be given with into=")
            self.fields, self.ends, num_envs = into.fields, into.ends, into.num_envs
        if self.ends.per_agent:
            raise ValueError(
                f"a dataset has one flag a step, so it can't fill {self.ends}. Add its arrays with extend()."
            )
        self.num_envs = None if num_envs is None else check_int("num_envs", num_envs, 1, MAX_ENVS)

    def fill(self, source: StepSource) -> ReplayBuffer:
        fullest = self._dry_run(source)
        needed, buffer = fullest * (self.num_envs or 1), self.into
        for message in source.warnings():
            warn_caller(message)
        if buffer is not None:
            warn_of_overflow(buffer, needed)
        try:
            if buffer is None:
                capacity = needed if self.capacity is None else self.capacity
                buffer = ReplayBuffer(capacity, without_none(self.fields), **self.options)
            with_cleanup(partial(self._add, source, buffer), buffer.end_episode)
        except BaseException:
            if buffer is not None and buffer is not self.into:  # the traceback would keep its folder in use
                buffer.close()
            raise
        return buffer

    def _add(self, source: StepSource, buffer: ReplayBuffer) -> None:
        buffer.end_episode()
        for env, columns, cut in self._runs(source):
            envs = None if self.num_envs is None else env
            buffer.extend(columns, envs=envs)
            if cut:
                buffer.end_episode(envs)

    def _dry_run(self, source: StepSource) -> int:
        """Offer every step to a stand-in for the buffer. Returns the most steps that one env gets."""
        counts, trial = [0] * (self.num_envs or 1), None
        for env, columns, _ in self._runs(source):
            if trial is None:
                trial = self._stand_in(columns)
            trial.extend(columns)
            counts[env] += length_of(columns)
        if trial is None:
            raise ValueError("the data holds no step whose next observation is known")
        return max(counts)

    def _stand_in(self, columns: dict[str, Any]) -> ReplayBuffer:
        """A buffer of one step that refuses what the real one would, and spends no time on frames."""
        declared = without_none(self.fields)
        for path, array in nests.leaves(columns):
            if array.dtype.kind in "SU" and path not in dict(nests.leaves(declared)):
                keep = "jr.Text(max_length=1000)"
                if array.dtype.kind == "S":
                    keep += ", or for raw bytes their width with output='numpy',"
                raise TypeError(
                    f"{nests.label(path)} holds text, such as {describe(array[0])}. Declare {keep} in fields=, or "
                    "leave it out with None there, as in {'obs': {'mission': None}}."
                )
        if self.into is not None:  # once its fields are fixed, it refuses other names even for no steps
            self.into.extend(rows(columns, slice(0)), envs=None if self.num_envs is None else 0)
        first = ReplayBuffer(1, declared, output="numpy")
        first.extend(rows(columns, slice(1)))
        plain = nests.map_leaves(plain_field, first.fields)
        return ReplayBuffer(1, plain, output="numpy")

    def _runs(self, source: StepSource) -> Iterator[tuple[int, dict[str, Any], bool]]:
        """Steps for one `extend`, their env, and whether a cut follows. An episode goes to the emptiest env."""
        counts, env = np.zeros(self.num_envs or 1, np.int64), 0
        views = self.options.get("views", ()) if self.into is None else self.into.views
        relabels = isinstance(views, list | tuple) and any(isinstance(view, Hindsight) for view in views)
        for columns, cuts in source.chunks():
            terminated, truncated = columns["terminated"], columns["truncated"]
            if terminated.any():
                self._check_terminations(relabels and source.lacks_final_obs)
            if self.ends.truncated is None:
                cuts = cuts | truncated
            ended = cuts | terminated | truncated
            columns, start = self._stored(columns), 0
            breaks = cuts if len(counts) == 1 else ended
            for last in [*np.flatnonzero(breaks[:-1]).tolist(), len(cuts) - 1]:
                yield env, rows(columns, slice(start, last + 1)), bool(cuts[last])
                counts[env] += last + 1 - start
                start = last + 1
                if ended[last]:
                    env = int(counts.argmin())

    def _check_terminations(self, needs_unknown_obs: bool) -> None:
        if self.ends.terminated is None:
            raise ValueError(
                f"the data has terminated steps, but {self.ends} has no field for them, so they would be bootstrapped "
                "from. Name one in ends=."
            )
        if needs_unknown_obs:
            raise ValueError(
                "Hindsight reads the goal that a terminated step achieved, but the data has no next observations. "
                "Save them too, or leave the view out."
            )

    def _stored(self, columns: dict[str, Any]) -> dict[str, Any]:
        """The columns under the buffer's names, less those that it leaves out."""
        names = {"terminated": self.ends.terminated, "truncated": self.ends.truncated}
        if taken := (columns.keys() - names.keys()) & {self.ends.terminated, self.ends.truncated}:
            raise ValueError(f"{self.ends} names {min(taken)!r} as a flag, but the data has another field of that name")
        renamed = {names.get(name, name): value for name, value in columns.items()}
        renamed.pop(None, None)
        return prune(renamed, self.fields)


def warn_of_overflow(into: ReplayBuffer, needed: int) -> None:
    if needed > into.capacity:
        warn_caller(
            f"the data needs a capacity of {needed:,} steps, but the buffer has {into.capacity:,}, "
            "so its first steps are overwritten"
        )


def without_none(fields: dict[str, Any]) -> dict[str, Any]:
    return prune(fields, fields)
