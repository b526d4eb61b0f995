"""Flat columns, where one episode follows another, as transitions with their ends and next observations."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitreplay.datasets.columns import open_column
from jitreplay.datasets.keys import ChosenKeys
from jitreplay.datasets.layouts import Layout
from jitreplay.datasets.others import OtherKeys
from jitreplay.datasets.request import Request
from jitreplay.datasets.spellings import FLAG_ROLES, role_of
from jitreplay.datasets.steps import (
    CHUNK_BYTES,
    Chunk,
    StepSource,
    as_flags,
    as_rewards,
    jumps,
    length_of,
    prune,
    rows,
    shapes,
)
from jitreplay.datasets.tree import find, key_of, place
from jitreplay.utils import nests
from jitreplay.utils.arrays import Mask
from jitreplay.utils.messages import describe

# A step's next observation is in the row after it, and so is the timeout that it may inherit.
_LOOKAHEAD = 1


@dataclass
class _Tally:
    """What one reading of the data has found, for the refusals and warnings at its end."""

    jumps: int = 0  # rows with no flag whose `next_obs` isn't the following `obs`
    unflagged: int = 0  # ends that a key marks, and no flag
    longest: int = 0  # rows in a run with no end
    terminations: int = 0
    suspects: int = 0  # terminations that come just where a time limit would


class Transitions(StepSource):
    """The steps of flat columns, with the flags and next observations that the data implies."""

    def __init__(self, layout: Layout, request: Request) -> None:
        self._layout, self._request, self._limit = layout, request, request.limit
        choice = ChosenKeys(layout.tree, request)
        self._keys = choice.keys
        self._has_terminations = "terminated" in self._keys or "not_terminated" in self._keys
        self._done_terminates = not self._has_terminations and "terminated" not in request.names
        self._columns = {name: self._columns_at(name, key, self._declared(name)) for name, key in self._keys.items()}
        self._columns = {name: nest for name, nest in self._columns.items() if nest is not None}
        for key in request.extras:
            place(self._columns, key, self._columns_at(key, key, ...))
        self._length = self._count_rows()
        self._check_shapes()
        self._others = OtherKeys(layout, request, choice, self._length)
        self._marked = self._marked_ends()
        self._is_checked = False
        self.lacks_final_obs = "next_obs" not in self._keys
        self._tally = _Tally()
        # Where time limits taken for terminations pile up: D4RL's own loader drops each episode's last row.
        self._suspect_length = self._limit - 1 if self._done_terminates else self._limit

    def _declared(self, name: str) -> Any:
        """What `fields` says of a role, where None is an entry that isn't read. `...` says nothing."""
        fields = self._request.fields
        if name in ("action", "reward"):
            return fields.get(name, ...)
        only_jumps_show_ends = "next_obs" in self._keys and not self._keys.keys() & {"truncated", "done"}
        if name in FLAG_ROLES or only_jumps_show_ends or fields.get("obs") is not fields.get("next_obs"):
            return ...
        return fields["obs"] if nests.is_container(fields.get("obs")) else ...

    def _columns_at(self, name: str, key: str, declared: Any) -> Any:
        whole = find(self._layout.tree, key)
        if declared is None:
            return None
        nest = prune(whole, declared)
        if not list(nests.leaves(nest)):
            nest = whole
        specs = dict(nests.leaves(self._request.fields))
        columns = [
            open_column(key_of((key, *path)), data, specs.get((*name.split("/"), *path)))
            for path, data in nests.leaves(nest)
        ]
        if not columns:
            raise ValueError(f"key {key!r} holds no arrays")
        return nests.fill(nest, iter(columns))

    def _count_rows(self) -> int:
        first, *others = (column for _, column in nests.leaves({"obs": self._columns["obs"]} | self._columns))
        for column in others:
            if column.shape[0] != first.shape[0]:
                raise ValueError(
                    f"{column.name} has {column.shape[0]:,} rows, but {first.name} has {first.shape[0]:,}. Each needs "
                    "one row a step; final observations go in a key of their own, such as 'next_observations'."
                )
        return first.shape[0]

    def _marked_ends(self) -> Mask:
        """The rows after which the layout or a key ends an episode, with no word on why."""
        marked = np.zeros(self._length, bool)
        marked[[stop - 1 for stop in self._layout.stops if 0 < stop < self._length]] = True
        for ends in self._others.marks.values():
            marked[:-1] |= ends
        return marked

    def _check_shapes(self) -> None:
        for name in FLAG_ROLES:
            if nests.is_container(self._columns.get(name)):
                raise ValueError(f"key {self._keys[name]!r} must be one array of flags, but it holds several")
        obs, next_obs = (shapes(self._columns.get(name, self._columns["obs"])) for name in ("obs", "next_obs"))
        if obs != next_obs:
            raise ValueError(
                f"keys {self._keys['obs']!r} and {self._keys['next_obs']!r} must be shaped alike, but their steps "
                f"are {_show_shapes(obs)} and {_show_shapes(next_obs)}. If the second isn't the next observation, "
                "name the key that is, or pass names={'next_obs': None}."
            )

    def chunks(self) -> Iterator[Chunk]:
        # Counting 8 bytes a number leaves room for the masks and indices that are made for each row.
        widths = (math.prod(each.shape[1:]) * max(each.itemsize, 8) for _, each in nests.leaves(self._columns))
        size = max(1, CHUNK_BYTES // sum(widths))
        age, self._tally = 0, _Tally()
        ended = np.zeros(self._length, bool)
        for start in range(0, self._length, size):
            block = rows(self._columns, slice(start, min(start + size + _LOOKAHEAD, self._length)))
            count = min(size, self._length - start)
            cuts, ages = self._infer_ends(block, start, age)
            ended[start : start + count] = (cuts | block["terminated"] | block["truncated"])[:count]
            lengths = np.append(age, ages[: count - 1])[block["terminated"][:count]] + 1
            self._tally.terminations += len(lengths)
            self._tally.suspects += int((lengths == self._suspect_length).sum())
            age = int(ages[count - 1])
            self._tally.longest = max(self._tally.longest, int(ages.max()))
            if "reward" in block:
                block["reward"] = as_rewards(block["reward"])
            if "next_obs" in block:
                yield Chunk(rows(block, slice(count)), cuts[:count])
            elif (chunk := _with_next_obs(block, cuts, count)).cuts.size:
                yield chunk
        if not self._is_checked:
            can_count = self._has_terminations and self._request.limit_is_known
            self._others.check(ended, sees_every_end=can_count or self._shows_time_limits())
            self._refuse_interleaved()
            self._is_checked = True

    def _shows_time_limits(self) -> bool:
        has_dones = "done" in self._keys or role_of(self._keys.get("terminated", "")) == "done"
        has_marks = any(ends.any() for ends in self._others.marks.values())
        return has_dones or has_marks or bool(self._keys.keys() & {"next_obs", "truncated"})

    def _refuse_interleaved(self) -> None:
        """Without next observations, the step before each cut is lost."""
        if self.lacks_final_obs and self._tally.unflagged > self._length / 2:
            raise ValueError(
                f"the keys {list(self._others.marks)} begin a new episode after {self._tally.unflagged:,} of "
                f"{self._length:,} rows, and no key holds next observations. If the rows of several episodes take "
                "turns, sort them by episode and then by time. If those keys don't mark episodes, list them in ignore=."
            )

    def _infer_ends(self, block: dict[str, Any], start: int, age: int) -> tuple[Mask, NDArray[np.int64]]:
        """Give a block its two flags. `age` is the number of rows before it since the last end that the data shows.

        Returns the cuts, and that age after each row.
        """
        index = np.arange(length_of(block))
        unset = np.zeros(len(index), bool)
        terminated, truncated, done, goes_on = (
            as_flags(f"key {self._keys[name]!r}", block.pop(name), start) if name in block else unset.copy()
            for name in FLAG_ROLES
        )
        if "not_terminated" in self._keys:
            terminated = ~goes_on
        flagged = terminated | truncated | done
        cuts = self._marked[start : start + len(index)] & ~flagged
        self._tally.unflagged += int(cuts[:-1].sum())
        if "next_obs" in block:
            jumped = jumps(block["obs"], block["next_obs"]) & ~flagged[:-1]
            self._tally.jumps += int(jumped.sum())
            cuts[:-1] |= jumped
        ended = flagged | cuts
        before = np.maximum.accumulate(np.where(ended, index, -1 - age))
        timed_out = (index - np.append(-1 - age, before[:-1])) % self._limit == 0
        if self._done_terminates:
            terminated = done & ~(truncated | timed_out)
        truncated |= (done | timed_out) & ~terminated
        if "truncated" not in self._keys:
            truncated, cuts = truncated | cuts, unset.copy()
        block.update(terminated=terminated, truncated=truncated)
        return cuts, index - before

    def warnings(self) -> list[str]:
        return [*self._layout.warnings, *self._warnings_about_ends(), *self._others.warnings()]

    def _warnings_about_ends(self) -> list[str]:
        tally = self._tally
        if tally.jumps > self._length / 2:
            return [
                f"in {tally.jumps:,} of {self._length:,} rows, key {self._keys['next_obs']!r} isn't the next row of "
                f"{self._keys['obs']!r}, so an episode ends at each. If the rows were shuffled, use them one step at a "
                "time: no view can read across them."
            ]
        inferred = self._done_terminates or "not_terminated" in self._keys
        if inferred and tally.suspects >= max(2, tally.terminations * min(0.5, 10 / self._limit)):
            return [
                f"{tally.suspects:,} of {tally.terminations:,} terminations come after exactly "
                f"{self._suspect_length:,} steps, so they may be time limits, which should be bootstrapped from. "
                f"If so, pass max_episode_steps={self._suspect_length}"
                + ("." if self._done_terminates else " and names={'not_terminated': None}.")
            ]
        if not (self._request.limit_is_known or self._shows_time_limits()):
            return [
                "the data has neither timeouts nor next observations, so a time limit can't be seen, and episodes "
                f"that reached one would be joined. The longest run with no end is {tally.longest:,} steps. "
                "Pass the limit as max_episode_steps=, or math.inf if there was none."
            ]
        return []


def _show_shapes(found: dict[nests.Path, tuple[int, ...]]) -> str:
    return describe(found.get((), {key_of(path): shape for path, shape in found.items()}))


def _with_next_obs(block: dict[str, Any], cuts: Mask, count: int) -> Chunk:
    """The first `count` rows of a block that has no next observations, less those that would need one.

    Nothing is bootstrapped from a terminated step, so it stays, and repeats its own observation. Any other last step
    of an episode only supplies the final observation, and passes its timeout or its cut to the step before.
    """
    terminated, truncated = block["terminated"], block["truncated"]
    index = np.arange(len(terminated))
    timed_out = truncated & ~terminated
    kept = np.flatnonzero((terminated | (~timed_out & ~cuts & (index < index[-1])))[:count])
    following = kept + ~terminated[kept]
    columns = rows(block, kept)
    columns["truncated"] |= timed_out[following]
    standard = {name: columns.pop(name) for name in ("obs", "action", "reward") if name in columns}
    return Chunk(standard | {"next_obs": rows(block["obs"], following)} | columns, (cuts & ~timed_out)[following])
