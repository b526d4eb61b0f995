"""Flat columns, where one episode follows another, as transitions with their ends and next observations."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitreplay.datasets import keys
from jitreplay.datasets.steps import Chunk, StepSource, as_flags, as_rewards, jumps, rows, shapes
from jitreplay.fields.specs import Ends
from jitreplay.utils import nests
from jitreplay.utils.arrays import Mask, check_tensor, to_array
from jitreplay.utils.checks import check_int
from jitreplay.utils.messages import describe

CHUNK_BYTES = 2**21

# A step's next observation is in the row after it, and so is the timeout that it may inherit.
_LOOKAHEAD = 1
_FLAGS = ("terminated", "truncated", "done", "not_terminated")


class _Column:
    """An array, a tensor, a list or an array in a file, of which only the rows asked for are read."""

    def __init__(self, key: str, data: Any) -> None:
        self.name = f"key {key!r}"
        if hasattr(data, "is_nested"):
            check_tensor(self.name, data)
        self._data = data if hasattr(data, "shape") else to_array(self.name, data)
        if getattr(getattr(self._data, "dtype", None), "hasobject", False):
            raise TypeError(
                f"{self.name} holds Python objects, which are never unpickled. Save it as an array of numbers, "
                f"or a dict's entries as '{key}/<name>'."
            )
        if not self._data.shape:
            raise ValueError(f"{self.name} must have a row for each step, but it is a scalar")
        self.shape = tuple(self._data.shape)

    def __getitem__(self, part: slice) -> NDArray[Any]:
        return to_array(self.name, self._data[part])


class Transitions(StepSource):
    def __init__(self, data: Mapping[Any, Any], ends: Ends, names: Any, extras: Any, max_episode_steps: Any) -> None:
        self._limit_is_known = max_episode_steps is not None
        is_infinite = isinstance(max_episode_steps, float) and max_episode_steps == math.inf
        unlimited = max_episode_steps is None or is_infinite
        self._limit = 2**62 if unlimited else check_int("max_episode_steps", max_episode_steps, 1, 2**62)
        tree = keys.tree_of(data)
        self._keys = keys.choose(tree, names, ends, self._limit_is_known)
        has_terminations = "terminated" in self._keys or "not_terminated" in self._keys
        self._done_terminates = not has_terminations and "terminated" not in (names or ())
        self._columns = {name: _columns_at(tree, key) for name, key in self._keys.items()}
        for key in keys.extra_keys(extras):
            keys.place(self._columns, key, _columns_at(tree, key))
        first, *others = (column for _, column in nests.leaves(self._columns))
        self._length = first.shape[0]
        for column in others:
            if column.shape[0] != self._length:
                raise ValueError(
                    f"{column.name} has {column.shape[0]:,} rows, but {first.name} has {self._length:,}. Each needs "
                    "one row a step; final observations go in a key of their own, such as 'next_observations'."
                )
        self._check_shapes()
        self.lacks_final_obs = "next_obs" not in self._keys
        self._jumps = self._longest = self._terminations = self._suspects = 0
        # Where time limits taken for terminations pile up: D4RL's own loader drops each episode's last row.
        self._suspect_length = self._limit - 1 if self._done_terminates else self._limit

    def _check_shapes(self) -> None:
        for name in _FLAGS:
            if nests.is_container(self._columns.get(name)):
                raise ValueError(f"key {self._keys[name]!r} must be one array of flags, but it holds several")
        obs, next_obs = (shapes(self._columns.get(name, self._columns["obs"])) for name in ("obs", "next_obs"))
        if obs != next_obs:
            raise ValueError(
                f"keys {self._keys['obs']!r} and {self._keys['next_obs']!r} must be shaped alike, but their steps "
                f"are {_show_shapes(obs)} and {_show_shapes(next_obs)}"
            )

    def chunks(self) -> Iterator[Chunk]:
        # Counting 8 bytes a number leaves room for the masks and indices that are made for each row.
        size = max(1, CHUNK_BYTES // (8 * sum(map(math.prod, shapes(self._columns).values()))))
        age = self._jumps = self._longest = self._terminations = self._suspects = 0
        for start in range(0, self._length, size):
            block = rows(self._columns, slice(start, min(start + size + _LOOKAHEAD, self._length)))
            count = min(size, self._length - start)
            cuts, ages = self._infer_ends(block, start, age)
            lengths = np.append(age, ages[: count - 1])[block["terminated"][:count]] + 1
            self._terminations += len(lengths)
            self._suspects += int((lengths == self._suspect_length).sum())
            age = int(ages[count - 1])
            self._longest = max(self._longest, int(ages.max()))
            block["reward"] = as_rewards(block["reward"])
            if "next_obs" in block:
                yield Chunk(rows(block, slice(count)), cuts[:count])
            elif (chunk := _with_next_obs(block, count)).cuts.size:
                yield chunk

    def _infer_ends(self, block: dict[str, Any], start: int, age: int) -> tuple[Mask, NDArray[np.int64]]:
        """Give a block its two flags. `age` is the number of rows before it since the last end that the data shows.

        Returns the cuts, and that age after each row.
        """
        index = np.arange(len(next(nests.leaves(block))[1]))
        unset = np.zeros(len(index), bool)
        terminated, truncated, done, goes_on = (
            as_flags(f"key {self._keys[name]!r}", block.pop(name), start) if name in block else unset.copy()
            for name in _FLAGS
        )
        if "not_terminated" in self._keys:
            terminated = ~goes_on
        cuts = unset.copy()
        if "next_obs" in block:
            cuts[:-1] = jumps(block["obs"], block["next_obs"]) & ~(terminated | truncated | done)[:-1]
            self._jumps += int(cuts.sum())
        ended = terminated | truncated | done | cuts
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
        if self._jumps > self._length / 2:
            return [
                f"in {self._jumps:,} of {self._length:,} rows, key {self._keys['next_obs']!r} isn't the next row of "
                f"{self._keys['obs']!r}, so an episode ends at each. If the rows were shuffled, use them one step at a "
                "time: no view can read across them."
            ]
        inferred = self._done_terminates or "not_terminated" in self._keys
        if inferred and self._suspects >= max(2, self._terminations * min(0.5, 10 / self._limit)):
            return [
                f"{self._suspects:,} of {self._terminations:,} terminations come after exactly "
                f"{self._suspect_length:,} steps, so they may be time limits, which should be bootstrapped from. "
                f"If so, pass max_episode_steps={self._suspect_length}"
                + ("." if self._done_terminates else " and names={'not_terminated': None}.")
            ]
        has_dones = "done" in self._keys or self._keys.get("terminated") in keys.KNOWN["done"]
        if not (self._limit_is_known or has_dones or self._keys.keys() & {"next_obs", "truncated"}):
            return [
                "the data has neither timeouts nor next observations, so a time limit can't be seen, and episodes "
                f"that reached one would be joined. The longest run with no end is {self._longest:,} steps. "
                "Pass the limit as max_episode_steps=, or math.inf if there was none."
            ]
        return []


def _columns_at(tree: dict[Any, Any], key: str) -> Any:
    nest = keys.find(tree, key)
    columns = [_Column(keys.key_of(path), data) for path, data in nests.leaves(nest, (key,))]
    if not columns:
        raise ValueError(f"key {key!r} holds no arrays")
    return nests.fill(nest, iter(columns))


def _show_shapes(found: dict[nests.Path, tuple[int, ...]]) -> str:
    return describe(found.get((), {keys.key_of(path): shape for path, shape in found.items()}))


def _with_next_obs(block: dict[str, Any], count: int) -> Chunk:
    """The first `count` rows of a block that has no next observations, less those that would need one.

    Nothing is bootstrapped from a terminated step, so it stays, and repeats its own observation. Any other last step
    of an episode only supplies the final observation, and passes its timeout to the step before.
    """
    terminated, truncated = block["terminated"], block["truncated"]
    index = np.arange(len(terminated))
    timed_out = truncated & ~terminated
    kept = np.flatnonzero((terminated | (~timed_out & (index < index[-1])))[:count])
    following = kept + ~terminated[kept]
    columns = rows(block, kept)
    columns["truncated"] |= timed_out[following]
    standard = {name: columns.pop(name) for name in ("obs", "action", "reward")}
    return Chunk(standard | {"next_obs": rows(block["obs"], following)} | columns, np.zeros(len(kept), bool))
