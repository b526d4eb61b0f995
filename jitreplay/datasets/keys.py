"""Which of a dataset's keys holds which field. Where that isn't certain, it is refused."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jitreplay.fields.specs import Ends
from jitreplay.utils import checks, nests
from jitreplay.utils.messages import describe

# `done` is either kind of end. It is read, to tell the two apart, but never stored. Nor is `not_terminated`.
KNOWN = {
    "obs": "obs observations observation states state".split(),
    "action": "action actions acts act".split(),
    "reward": "reward rewards rews rew".split(),
    "next_obs": "next_obs next_observations next_observation next_states next_state obs_next obs2".split(),
    "terminated": "terminated terminals terminal terminations terminateds is_terminal".split(),
    "truncated": "truncated timeouts timeout truncations truncateds".split(),
    "done": "done dones dones_float".split(),
    "not_terminated": [],
}


def tree_of(data: Mapping[Any, Any], path: nests.Path = ()) -> dict[Any, Any]:
    """The data as nested dicts, where a key such as `infos/qpos` is a path. No array is read."""
    if len(path) > nests.MAX_DEPTH:
        raise nests.too_deep(path)
    tree: dict[Any, Any] = {}
    for key, value in data.items():
        place(tree, key, tree_of(value, (*path, key)) if isinstance(value, Mapping) else value)
    return tree


def place(tree: dict[Any, Any], key: Any, value: Any) -> None:
    *groups, last = key.split("/") if isinstance(key, str) else [key]
    node = tree
    for group in groups:
        node = node.setdefault(group, {}) if isinstance(node, dict) else None
    if not isinstance(node, dict) or last in node:
        raise ValueError(f"key {key!r} overlaps another key, as 'a/b' does 'a': give only one of them")
    node[last] = value


def find(tree: dict[Any, Any], key: str) -> Any:
    node = tree
    for part in key.split("/"):
        if not isinstance(node, dict) or part not in node:
            raise ValueError(f"there is no key {key!r}: the keys are {_listing(tree)}")
        node = node[part]
    return node


def key_of(path: nests.Path) -> str:
    return "/".join(map(str, path))


def choose(tree: dict[Any, Any], names: Any, ends: Ends, limit_is_known: bool) -> dict[str, str]:
    """The key for each name in `KNOWN` that the data has."""
    names = {} if names is None else names
    if not isinstance(names, Mapping) or not all(key is None or isinstance(key, str) for key in names.values()):
        raise TypeError(f"names must map fields to keys, as in {{'obs': 'pixels'}}, not {describe(names)}")
    for name in names:
        checks.check_choice("each field in names", name, *KNOWN)
    chosen = dict(names)
    for name, known in KNOWN.items():
        found = [] if name in chosen else [key for key in known if key in tree and key not in chosen.values()]
        if len(found) > 1:
            raise ValueError(
                f"keys {found[0]!r} and {found[1]!r} could both be {name}. "
                f"Say which, as in names={{{name!r}: {found[0]!r}}}."
            )
        if found:
            chosen[name] = found[0]
    for name in ("obs", "action", "reward"):
        if chosen.get(name) is None:
            raise ValueError(f"no key holds {name}: the keys are {_listing(tree)}. Pass names={{{name!r}: <its key>}}.")
    _refuse_final_rows(tree, chosen)
    # `masks` can mean many things, but beside `done` it is IQL's: 0 where nothing is bootstrapped.
    masks = tree.get("masks", {})
    is_iql = chosen.get("done") and "terminated" not in chosen and "masks" not in chosen.values()
    if is_iql and not isinstance(masks, dict) and tuple(np.shape(masks)[1:]) in ((), (1,)):
        chosen.setdefault("not_terminated", "masks")
    if chosen.get("not_terminated"):
        if names.get("terminated"):
            raise ValueError("names has both 'terminated' and 'not_terminated': give only one of them")
        chosen["terminated"] = None
    # The names in `ends` only say what would be unknown otherwise, so they never override a more exact flag.
    if ends.truncated in tree and ends.truncated not in chosen.values():
        chosen.setdefault("truncated", ends.truncated)
    timeouts_are_known = limit_is_known or chosen.get("truncated") is not None
    if "terminated" not in chosen and not (timeouts_are_known and chosen.get("done")):
        if ends.terminated not in tree:
            raise _no_terminations(tree, chosen.get("done"))
        chosen["terminated"] = ends.terminated
    return {name: key for name, key in chosen.items() if key is not None}


def _refuse_final_rows(tree: dict[Any, Any], chosen: dict[str, Any]) -> None:
    """RLDS and Dreamer share these keys, but put a step's reward in different rows."""
    ends_are_known = any(chosen.get(name) for name in ("truncated", "done"))
    for key in ["is_last"] if ends_are_known else ["is_last", "is_first"]:
        if key in tree and key not in chosen.values():
            raise ValueError(
                f"key {key!r} suggests RLDS's or Dreamer's layout, where an episode's last row is only its final "
                "observation, but each row must be a step. Pair each other row with the next one's observation and "
                "flags, as the manual's page on datasets shows. If each row is a step, name the key of the episodes' "
                "ends, as in names={'done': 'is_last'}."
            )


def _no_terminations(tree: dict[Any, Any], done: str | None) -> ValueError:
    if done is None:
        return ValueError(
            f"no key holds terminated: the keys are {_listing(tree)}. "
            "Pass names={'terminated': <its key>}, or names={'terminated': None} if no episode terminates."
        )
    return ValueError(
        f"key {done!r} doesn't tell terminations from time limits. Pass the limit as max_episode_steps=, or "
        f"names={{'terminated': {done!r}}} if all ends are terminations, or names={{'terminated': None}} if none is."
    )


def extra_keys(extras: Any) -> list[str]:
    """The keys in an `extras` argument. `infos/*` is the whole of `infos`."""
    found = [key.removesuffix("/*") for key in checks.check_names("extras", extras)]
    for key in found:
        if (name := key.split("/")[0]) in KNOWN:
            raise ValueError(f"extras names {key!r}, but {name!r} is kept for one of the standard fields")
    return found


def _listing(tree: dict[Any, Any]) -> str:
    found = [key_of(path) for path, _ in nests.leaves(tree)]
    return f"{found[:30]} and more" if len(found) > 30 else str(found)
