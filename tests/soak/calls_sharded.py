"""One good call of everything on Ray. `CALLS` need no cluster, and `ON_RAY` need one.

Starting a shard takes a second or two, so one buffer serves all the methods, and the constructors meet most wrong
values with no cluster there: those that pass their checks stop at its absence.
"""

from functools import cache, partial
from typing import Any

import gymnasium
import numpy as np

import jitreplay as jr
from tests.soak.calls import ERRORS, STEP, looping, new_folder, steps, writing
from tests.soak.calls_table import Call, plain

_FIELDS = {name: jr.Field(np.shape(value), np.asarray(value).dtype) for name, value in STEP.items()}
_GOOD = {"capacity": 16, "fields": _FIELDS, "num_shards": 1, "num_envs": 2, "sampler": jr.Prioritized()}
_NO_CLUSTER = "needs a Ray cluster"


@cache
def _one() -> Any:
    made = jr.ShardedBuffer(**_GOOD)
    made.own_writer = made.writer()
    made.own_writer.extend(steps(12, 2))
    made.own_writer.flush()
    made.save("sharded")
    return made


def _writer() -> Any:
    return _one().own_writer


def _state(_: Any) -> Any:
    _writer().flush()
    return _one().stats()["added"]


def _held_ids(made: jr.ShardedBuffer) -> Any:
    _writer().flush()
    made.flush()
    return made.sample(3).ids


def _sample_and_close(made: jr.ShardedBuffer) -> None:
    with made, made.writer() as writer:
        writer.extend(steps(4, 2))
        writer.flush()
        made.sample(2)


_of_one = partial(Call, subject=_one, state=_state)

CALLS = [
    Call("ShardedBuffer", _GOOD, stops_at=_NO_CLUSTER, note="no cluster"),
    Call(
        "ShardedBuffer.from_env",
        lambda _: {"env": gymnasium.make("CartPole-v1"), "capacity": 8, "num_shards": 1, "ends": jr.Ends()},
        stops_at=_NO_CLUSTER,
    ),
]

ON_RAY = [
    Call("ShardedBuffer", _GOOD, then=_sample_and_close, only=("views", "actor_options")),
    _of_one("ShardedBuffer.sample", {"n": 2}),
    _of_one("ShardedBuffer.update_priorities", lambda made: {"ids": made.sample(3).ids, "errors": ERRORS}),
    _of_one("ShardedBuffer.get", lambda made: {"ids": _held_ids(made)}),
    *looping("ShardedBuffer", _one, state=_state),
    _of_one("ShardedBuffer.save", lambda _: {"path": new_folder()}),
    _of_one("ShardedBuffer.restore", {"path": "sharded"}),
    _of_one("ShardedBuffer.load", {"path": "sharded"}, then=_sample_and_close),
    *plain("ShardedBuffer", _one, "writer flush stats", state=_state),
    *writing("ShardedWriter", _writer, state=_state),
    *plain("ShardedWriter", _writer, "flush"),
    *plain("ShardedWriter", lambda: _one().writer(), "close"),
    *plain("ShardedBuffer", lambda: jr.ShardedBuffer(**_GOOD), "close"),
]
