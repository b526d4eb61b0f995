"""The one rule for keys that hold none of a step's fields: none passes in silence.

A key that is known to mark episodes is read. Any other is named in a warning, unless it is harmless. If it looks like
a next observation that the load lacks, or marks an episode's end that the load doesn't have, it is refused,
unless the next observations show that it is no boundary.
"""

from typing import Any

import numpy as np

from jitreplay.datasets.boundaries import marked_ends
from jitreplay.datasets.columns import Column, count_rows, is_faulty
from jitreplay.datasets.keys import ChosenKeys
from jitreplay.datasets.layouts.base import Layout
from jitreplay.datasets.request import Request
from jitreplay.datasets.spellings import BOUNDARY_ROLES, FLAG_ROLES, HARMLESS, ROLES, fold, hinted_roles, role_of
from jitreplay.datasets.tree import find, is_under, leaves, listing
from jitreplay.utils import nests
from jitreplay.utils.arrays import Mask

_TIME_LIMIT_ROLES = {"truncated", "done", *BOUNDARY_ROLES} - {"step"}


class OtherKeys:
    """The keys that `ChosenKeys` left, of which those that mark episodes are read."""

    def __init__(self, layout: Layout, request: Request, choice: ChosenKeys, length: int) -> None:
        self._tree, self._request, self._keys, self._length = layout.tree, request, choice.keys, length
        accounted = [*choice.keys.values(), *choice.overruled, *layout.bookkeeping]
        self._unread = {
            key: data
            for key, data in leaves(layout.tree).items()
            if not is_under(key, accounted) and fold(key.partition("/")[0]) not in HARMLESS
        }
        #: For each key that marks episodes, the rows after which one ends. The last row isn't among them.
        self.marks: dict[str, Mask] = {}
        for role in BOUNDARY_ROLES:
            self._read_boundaries(role)
        self._unread = {key: data for key, data in self._unread.items() if not is_under(key, request.extras)}
        if "next_obs" not in choice.keys and "next_obs" not in request.names:
            self._refuse_next_obs()

    def _read_boundaries(self, role: str) -> None:
        named = self._request.names.get(role)
        known = [key for key in self._unread if role_of(key) == role]
        if role in self._request.names and named is None:
            self._unread = {key: data for key, data in self._unread.items() if key not in known}
            return
        for key in known if named is None else [named, *known]:
            ends = marked_ends(role, find(self._tree, key), self._length)
            if ends is not None:
                self.marks[key] = ends
                self._unread.pop(key, None)
            elif key == named:
                raise ValueError(
                    f"names gives key {key!r} as {role!r}, which {ROLES[role].meaning}, but its values don't do "
                    f"that for {self._length:,} rows"
                )

    def _refuse_next_obs(self) -> None:
        obs = _shapes(find(self._tree, self._keys["obs"]))
        groups = [key.partition("/")[0] for key in self._unread]
        for key in dict.fromkeys([*groups, *self._unread]):
            if "next_obs" in hinted_roles(key) and _shapes(find(self._tree, key)) in (obs, None):
                raise _refusal(key, "next_obs", "looks like a next observation")

    def check(self, ended: Mask, sees_every_end: bool) -> None:
        """Refuse a key that marks an end beyond those in `ended`, or that may, for all that the load can see."""
        for key, data in self._unread.items():
            roles = [role for role in hinted_roles(key) if self._could_be(key, role)]
            readings = {role: ends for role in roles if (ends := marked_ends(role, data, self._length)) is not None}
            if readings:
                role, ends = next(iter(readings.items()))
                missed = np.flatnonzero(ends & ~ended[:-1])
                if len(missed) and not (
                    self._fits_other_side(role, data, ended) or self._is_refuted(role, ends, ended)
                ):
                    cause = f"seems to end an episode after row {missed[0]:,}, where nothing else does"
                    raise _refusal(key, "done" if role in self._keys else role, cause)
            elif not sees_every_end and _TIME_LIMIT_ROLES.intersection(roles) and (count_rows(data) or is_faulty(data)):
                raise ValueError(
                    f"key {key!r} seems to mark episodes, but not in a way that can be read for {self._length:,} rows. "
                    f"Replace it with a key 'episode' that holds each row's episode. If it marks none, pass "
                    f"ignore=[{key!r}]."
                )

    def _could_be(self, key: str, role: str) -> bool:
        """Whether naming the key could change the load. One that lost its role to another key has been weighed."""
        if role in BOUNDARY_ROLES:
            return role not in self._request.names
        if role == "not_terminated":
            return not self._keys.keys() & {"terminated", "not_terminated"}
        if role not in FLAG_ROLES:
            return False
        is_twin = role_of(fold(key).removeprefix("next")) == role
        return role not in self._keys or not (is_twin or "done" in self._keys)

    def _fits_other_side(self, role: str, data: Any, ended: Mask) -> bool:
        """A flag such as `reset` may be set at an episode's last step or at the next one's first."""
        if role not in ("first", "done"):
            return False
        ends = marked_ends("done" if role == "first" else "first", data, self._length)
        return ends is not None and bool(ends.any()) and not (ends & ~ended[:-1]).any()

    def _is_refuted(self, role: str, ends: Mask, ended: Mask) -> bool:
        """Take a time of day: it starts again where the observations run on, and runs on where an episode ends."""
        return role in ("done", *BOUNDARY_ROLES) and "next_obs" in self._keys and bool((ended[:-1] & ~ends).any())

    def warnings(self) -> list[str]:
        unread = [key for key in self._unread if not self._request.leaves_out(key.partition("/")[0])]
        if not unread:
            return []
        return [f"the keys {listing(unread)} weren't read. List them in ignore=, or in extras= to store a column."]


def _refusal(key: str, role: str, cause: str) -> ValueError:
    return ValueError(
        f"key {key!r} {cause}. If it {ROLES[role].meaning}, pass "
        f"names={{{role!r}: {key!r}}}. If it says nothing about the order of the steps, pass ignore=[{key!r}]."
    )


def _shapes(nest: Any) -> dict[nests.Path, tuple[int, ...]] | None:
    """None if a column can't be read."""
    if any(is_faulty(data) for _, data in nests.leaves(nest)):
        return None
    return {path: Column("", data).shape if count_rows(data) else () for path, data in nests.leaves(nest)}
