"""Which of a dataset's keys holds which field. Where that isn't certain, it is refused."""

import re
from typing import Any

from jitreplay.datasets.columns import Column, count_rows, is_faulty
from jitreplay.datasets.request import Request
from jitreplay.datasets.spellings import FLAG_ROLES, HARMLESS, ROLES, STEP_ROLES, fold, hinted_roles, role_of
from jitreplay.datasets.tree import Tree, find, key_of, leaves, listing
from jitreplay.utils import nests


class ChosenKeys:
    """The key for each of `STEP_ROLES` that the data has."""

    def __init__(self, tree: Tree, request: Request) -> None:
        self._tree, self._request = tree, request
        self._chosen = {role: key for role, key in request.names.items() if role in STEP_ROLES}
        self._candidates = [key for key in _candidates(tree) if key not in request.names.values()]
        self._outdated: list[str] = []
        self._refuse_starts_as_ends()
        self._prefer_keys_under_next()
        for role in STEP_ROLES:
            self._take(role, [key for key in ROLES[role].usual.split() if key in self._candidates])
        self._match_loosely()
        self._refuse_final_rows()
        self._choose_terminations()
        self.keys = {role: key for role, key in self._chosen.items() if key is not None}
        declined = [key for role, named in request.names.items() if named is None for key in _usual(role)]
        #: Keys that aren't read for a reason that is known.
        self.overruled = self._outdated + declined

    def _take(self, role: str, found: list[str]) -> None:
        if role in self._chosen or not found:
            return
        if len(found) > 1:
            raise ValueError(
                f"keys {found[0]!r} and {found[1]!r} could both be {role}. "
                f"Say which, as in names={{{role!r}: {found[0]!r}}}."
            )
        self._chosen[role] = found[0]

    def _refuse_starts_as_ends(self) -> None:
        for role in FLAG_ROLES:
            if (key := self._chosen.get(role)) and role != "not_terminated" and role_of(key) == "first":
                raise ValueError(
                    f"key {key!r} marks an episode's first step, but {role!r} is set at its last. "
                    f"Pass names={{'first': {key!r}}} instead."
                )

    def _prefer_keys_under_next(self) -> None:
        """TorchRL keeps what a step led to under `next`. The flags at its root are those from before the step."""
        after = {key: _role_after_step(key) for key in _candidates(self._tree)}
        flags = [key for key, role in after.items() if role in FLAG_ROLES]
        rewards = [key for key, role in after.items() if role == "reward"]
        # Beside a plain `reward`, a key such as `next_done` may be the following step's.
        is_grouped = any(re.match("next[./]", key, re.IGNORECASE) for key in flags)
        if not is_grouped and (self._spelled_as("reward") or not rewards):
            return
        for role in [*(["reward"] if rewards else []), *(FLAG_ROLES if flags else [])]:
            self._take(role, [key for key in after if after[key] == role and key in self._candidates])
            self._outdated += self._spelled_as(role)
        self._candidates = [key for key in self._candidates if key not in self._outdated]

    def _match_loosely(self) -> None:
        for role in ("obs", "action", "reward"):
            self._take(role, self._spelled_as(role))
            if self._chosen.get(role) is None and (role == "obs" or not self._request.leaves_out(role)):
                raise self._no_key(role)
        obs = str(self._chosen["obs"])
        twins = (f"next{fold(obs)}", f"{fold(obs)}next")
        self._take("next_obs", [key for key in self._candidates if fold(key) in twins])
        self._take("next_obs", self._spelled_as("next_obs"))
        if (truncated := self._request.ends.truncated) in self._candidates and truncated not in self._chosen.values():
            self._take("truncated", [str(truncated)])
        length = count_rows(find(self._tree, obs))
        for role in FLAG_ROLES:
            if role not in self._chosen:
                found = {key: find(self._tree, key) for key in self._spelled_as(role)}
                self._take(role, [key for key, data in found.items() if count_rows(data) == length or is_faulty(data)])

    def _spelled_as(self, role: str) -> list[str]:
        return [key for key in self._candidates if role_of(key) == role and key not in self._chosen.values()]

    def _no_key(self, role: str) -> ValueError:
        groups = _groups_with_obs(self._tree) if role == "obs" else []
        if len(groups) > 1:
            return ValueError(
                f"the steps lie in {len(groups):,} groups, such as {groups[0]!r} and {groups[1]!r}. For a Minari "
                "dataset, use from_minari(), and for robomimic's, from_robomimic(). Otherwise pass the groups one by "
                "one, with into=."
            )
        if role == "obs":
            advice = "If several keys make it up, rename them as 'obs/<name>'."
        else:
            advice = f"If the data has none, pass fields={{{role!r}: None}}."
        return ValueError(
            f"no key holds {role}: the keys are {listing(leaves(self._tree))}. "
            f"Pass names={{{role!r}: <its key>}}. {advice}"
        )

    def _refuse_final_rows(self) -> None:
        """RLDS and Dreamer share these keys, but put a step's reward in different rows."""
        ends_are_known = any(self._chosen.get(role) for role in ("truncated", "done"))
        suspects = {"islast": "done"} if ends_are_known else {"islast": "done", "isfirst": "first"}
        for folded, role in suspects.items():
            for key in self._candidates:
                if fold(key) == folded:
                    raise ValueError(
                        f"key {key!r} suggests RLDS's or Dreamer's layout, where an episode's last row is only its "
                        "final observation, but each row must be a step. Pair each other row with the next one's "
                        "observation and flags, as the manual's page on datasets shows. If each row is a step, "
                        f"pass names={{{role!r}: {key!r}}}."
                    )

    def _choose_terminations(self) -> None:
        chosen, ends = self._chosen, self._request.ends
        # `masks` can mean many things, but beside `done` it is IQL's: 0 where nothing is bootstrapped.
        if chosen.get("done") and "terminated" not in chosen:
            masks = [key for key in self._candidates if fold(key) == "masks" and _is_flat(find(self._tree, key))]
            self._take("not_terminated", ["masks"] if "masks" in masks else masks)
        if chosen.get("not_terminated"):
            chosen["terminated"] = None
        # The name in `ends` only says what would be unknown otherwise, so it never overrides a more exact flag.
        timeouts_are_known = self._request.limit_is_known or chosen.get("truncated") is not None
        if "terminated" not in chosen and not (timeouts_are_known and chosen.get("done")):
            if ends.terminated not in self._tree or ends.terminated in self._outdated:
                raise self._no_terminations()
            chosen["terminated"] = ends.terminated

    def _no_terminations(self) -> ValueError:
        if done := self._chosen.get("done"):
            return ValueError(
                f"key {done!r} doesn't tell terminations from time limits. Pass the limit as max_episode_steps=, or "
                f"names={{'terminated': {done!r}}} if all ends are terminations, or names={{'terminated': None}} if "
                "none is."
            )
        keys = leaves(self._tree)
        advice = "Pass names={'terminated': <its key>} if a key is 1 at each termination, or else add such a key."
        for key in keys:
            if "not_terminated" in hinted_roles(key):
                advice = f"Pass names={{'not_terminated': {key!r}}} if that key is 0 at each termination."
        return ValueError(
            f"no key holds terminated: the keys are {listing(keys)}. {advice} "
            "Pass names={'terminated': None} if no episode terminates."
        )


def _candidates(tree: Tree) -> list[str]:
    """The keys at the top, and those inside a group that is no field itself, such as `next`."""
    found = [key for key in tree if isinstance(key, str)]
    for group in [key for key in found if isinstance(tree[key], dict)]:
        if role_of(group) is None and fold(group) not in HARMLESS:
            found += [f"{group}/{key}" for key in tree[group] if isinstance(key, str) and "/" not in key]
    return found


def _groups_with_obs(tree: Tree) -> list[str]:
    """The groups that have both observations and actions, as where each episode has its own."""
    roles: dict[str, set[str | None]] = {}
    for path, _ in nests.leaves(tree):
        for depth in range(1, len(path)):
            roles.setdefault(key_of(path[:depth]), set()).add(role_of(str(path[depth])))
    return [group for group, found in roles.items() if {"obs", "action"} <= found]


def _role_after_step(key: str) -> str | None:
    return role_of(fold(key).removeprefix("next")) if fold(key).startswith("next") else None


def _usual(role: str) -> list[str]:
    return ["masks"] if role == "not_terminated" else ROLES[role].usual.split()


def _is_flat(data: Any) -> bool:
    """Whether it has one number a row."""
    return not nests.is_container(data) and bool(count_rows(data)) and Column("", data).shape[1:] in ((), (1,))
