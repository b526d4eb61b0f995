"""The table of known keys: each role that a key can have, and how it is spelled."""

import re
from typing import NamedTuple


class Role(NamedTuple):
    meaning: str  # completes "If it ..."
    usual: str = ""  # these win over any other match, where they are spelled exactly so
    other: str = ""
    hint: str = "(?!)"  # a pattern for folded keys that may have this role, but aren't known to

    @property
    def spellings(self) -> list[str]:
        return f"{self.usual} {self.other}".split()


_EPISODE = "(episode|ep|eps|traj|trajectory|path|rollout|demo|game|env|seq|sequence)s?"
_NEGATED = "(is)?(not|non)(done|termin)"
_OBS = "(o|s|obs|observation|state)s?"

ROLES = {
    "obs": Role("is the observation", "obs observations observation states state"),
    "action": Role("is the action", "action actions acts act"),
    "reward": Role("is the reward", "reward rewards rews rew"),
    "next_obs": Role(
        "holds each step's next observation",
        "next_obs next_observations next_observation next_states next_state obs_next obs2",
        "new_obs new_observation new_observations new_state new_states",
        f".*(next|successor).*(obs|state).*|(n|next|new|after|post){_OBS}|{_OBS}(next|new|after|prime|p|tp1|t1|2)",
    ),
    "not_terminated": Role(
        "is 0 at each termination",
        hint="masks?|discounts?|cont|continues?|(is)?alive",
    ),
    "truncated": Role(
        "is 1 where a time limit ended an episode",
        "truncated timeouts timeout truncations truncateds",
        "truncation is_truncated TimeLimit.truncated",
        ".*(timeout|timedout|timelimit|trunc).*",
    ),
    "terminated": Role(
        "is 1 at each termination",
        "terminated terminals terminal terminations terminateds is_terminal",
        "termination is_terminated",
        ".*termina.*|terms?|(is)?(dead|absorbing)",
    ),
    "done": Role(
        "is 1 at each episode's last step",
        "done dones dones_float",
        "is_done episode_terminals",
        f".*done.*|d|(is)?({_EPISODE})?(end|ended|last|final|over|finished|boundary|boundarie)(step|flag)?s?"
        f"|(is)?(endof|last){_EPISODE}",
    ),
    "first": Role(
        "is 1 at each episode's first step, or lists those rows",
        other="episode_starts episode_start is_first is_init",
        hint=f"(is)?({_EPISODE})?(first|start|begin|init|initial|reset)(step|flag|idx|index|indice)?s?"
        f"|(is)?(new|startof){_EPISODE}",
    ),
    "episode": Role(
        "changes where an episode does",
        other="episode episode_id episode_ids episode_index eps_id traj_id traj_ids trajectory_id collector/traj_ids",
        hint=f"{_EPISODE}(id|idx|index|indice|num|number|no|name|uuid)?s?",
    ),
    "step": Role(
        "counts each episode's steps",
        hint=f"({_EPISODE})?(t|time|timestep|timestamp|step|frame)s?(id|idx|index|num|number|count|type|in{_EPISODE})?",
    ),
    "episode_ends": Role(
        "lists the row after each episode's last",
        other="episode_ends meta/episode_ends",
        hint=f"({_EPISODE})?(end|boundary|boundarie|split|offset)(idx|index|indice)?s?",
    ),
    "episode_lengths": Role(
        "lists the episodes' lengths",
        other="episode_lengths traj_lengths",
        hint=f"({_EPISODE})?(len|length)s?",
    ),
}

#: Of the flags only two are stored. `done` is either kind of end, and is read to tell them apart.
FLAG_ROLES = ("terminated", "truncated", "done", "not_terminated")
STEP_ROLES = ("obs", "action", "reward", "next_obs", *FLAG_ROLES)

#: These say where episodes end, but not why. Several keys may share one.
BOUNDARY_ROLES = tuple(role for role in ROLES if role not in STEP_ROLES)

#: Groups that are left unread with no warning, as folded keys.
HARMLESS = ("info", "infos", "metadata")


def fold(key: str) -> str:
    """A key without its case and separators."""
    return re.sub(r"[\W_]", "", key).casefold()


# `obs_2` is as likely to be a second camera, so only the exact `obs2` is a next observation.
_BY_FOLDED = {fold(key): name for name, role in ROLES.items() for key in role.spellings if key != "obs2"}


def role_of(key: str) -> str | None:
    return _BY_FOLDED.get(fold(key))


def hinted_roles(key: str) -> list[str]:
    """The roles that a key looks like, by its whole path or its last part."""
    last = key.rpartition("/")[2]
    if re.match(_NEGATED, fold(last)):
        return ["not_terminated"]
    forms = {fold(key), fold(last), fold(re.sub("['_]$", "prime", last))}
    hinted = [name for name, role in ROLES.items() if any(re.fullmatch(role.hint, form) for form in forms)]
    return list(dict.fromkeys(filter(None, [role_of(key), *hinted])))
