"""imitation's trajectories, each with one more observation than it has steps, and one `terminal` flag.

Its .npz joins them, and `indices` splits the steps. Its Arrow folder has a row for each. `terminal` is true at a time
limit too, which only `infos` tells: pickles in the .npz, and JSON in the folder.
"""

import json
from typing import Any

import numpy as np

from jitreplay.datasets import tables
from jitreplay.datasets.columns import Column, count_rows, read_whole, select_rows
from jitreplay.datasets.layouts.base import Layout, at_last_steps
from jitreplay.datasets.request import Request
from jitreplay.datasets.steps import as_flags
from jitreplay.datasets.tree import Tree
from jitreplay.utils.messages import describe

_KEYS = {"obs", "acts", "terminal"}


def recognise(source: Any, tree: Tree, request: Request) -> Layout | None:
    if not {*_KEYS, "indices"} <= tree.keys() or count_rows(tree["obs"]) == count_rows(tree["acts"]):
        return None
    rest = dict(tree)
    splits = read_whole("indices", rest.pop("indices"))
    terminal = as_flags("key 'terminal'", read_whole("terminal", rest.pop("terminal")))
    steps, observations = (Column(key, tree[key]).shape[0] for key in ("acts", "obs"))
    bounds = np.array([0, *splits.ravel().astype(np.int64), steps])
    lengths = np.diff(bounds)
    if (lengths < 0).any() or len(terminal) != len(lengths) or observations != steps + len(lengths):
        raise ValueError(
            f"the keys are imitation's, but 'indices', {describe(splits.tolist())}, doesn't split {steps:,} steps and "
            f"{observations:,} observations into the {len(terminal):,} trajectories of 'terminal'"
        )
    runs = [(int(bounds[index]) + index, int(bounds[index + 1]) + index) for index in range(len(lengths))]
    timed_out = rest.pop("timeouts", None)
    is_blind = timed_out is None and not request.limit_is_known and "terminated" not in request.names
    flat = {
        "obs": select_rows(tree["obs"], runs),
        "next_obs": select_rows(tree["obs"], [(start + 1, stop + 1) for start, stop in runs]),
        "done": at_last_steps(terminal, lengths),
        "timeouts": at_last_steps(False if timed_out is None else read_whole("timeouts", timed_out), lengths),
    }
    return Layout(rest | flat, bounds.tolist(), warnings=_time_limit_warnings(terminal, lengths) if is_blind else ())


def _time_limit_warnings(terminal: Any, lengths: Any) -> list[str]:
    longest = int(lengths.max())
    count = int((terminal & (lengths == longest)).sum())
    if count < 2:
        return []
    return [
        f"imitation marks a time limit as terminal too, and {count:,} of {len(lengths):,} trajectories end after "
        f"exactly {longest:,} steps. If that is the env's limit, pass max_episode_steps={longest}, so that they are "
        "bootstrapped from. If it had none, pass math.inf."
    ]


def is_table(table: Any) -> bool:
    """Whether an Arrow table has a trajectory in each row."""
    import pyarrow as pa

    types = dict(zip(table.column_names, table.schema.types, strict=True))
    texts = (pa.list_(pa.string()), pa.large_list(pa.string()))
    return types.keys() >= _KEYS and types.get("infos") in texts


def from_table(table: Any) -> Tree:
    """The table's columns as the .npz has them."""
    import pyarrow as pa
    import pyarrow.compute as pc

    listed = [key for key in ("obs", "acts", "rews") if key in table.column_names]
    lengths = {key: np.asarray(pc.list_value_length(table[key])) - (key == "obs") for key in listed}
    for key in listed:
        if len(wrong := np.flatnonzero(lengths[key] != lengths["acts"])):
            raise ValueError(f"in imitation's trajectory {wrong[0]:,}, key {key!r} doesn't fit the number of actions")
    tree = tables.arrow_columns(table.drop_columns(listed))
    for key in listed:
        tree |= tables.arrow_columns(pa.table({key: pc.list_flatten(table[key])}))
    tree["indices"] = np.cumsum(lengths["acts"])[:-1]
    limits = [json.loads(infos[-1].as_py()).get("TimeLimit.truncated") for infos in table["infos"]]
    if all(isinstance(limit, bool | None) for limit in limits) and any(limit is not None for limit in limits):
        tree["timeouts"] = np.array(limits, bool)
    return tree
