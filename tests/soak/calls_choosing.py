"""One good call of everything that chooses what is drawn and what is kept."""

from functools import partial
from typing import Any

import jitreplay as jr
from tests.soak.calls import ERRORS, IDS, STEP, buffer, fill_as, saved, steps
from tests.soak.calls_table import Call, use

_EXPIRE = jr.Expire(uses=9, field="reward", lag=1)
_POOLS = {"Reservoir": jr.Reservoir(), "per label": jr.Reservoir(per="action"), "Best": jr.Best("reward")}


def _expiring(**options: Any) -> jr.ReplayBuffer:
    made = buffer(expire=_EXPIRE, **options)
    made.advance(1)
    made.exclude(IDS[0])
    return made


def _reader() -> jr.BufferReader:
    return _expiring().reader(seed=0)


def _half() -> jr.BufferReader:
    """It holds most of the episodes, and so can be split again."""
    return _expiring().split(0.2, seed=0)[0]


def _queue() -> jr.ReplayBuffer:
    made = jr.ReplayBuffer(16, num_envs=2, sampler=jr.Fifo(block=True, timeout=0))
    made.extend(steps(4, 2))
    return made


def _use_halves(halves: Any) -> None:
    for half in halves:
        use(half)


def _with_held_ids(made: Any, **others: Any) -> dict[str, Any]:
    return {"ids": made.ids()[:3]} | others


def _reading(owner: str, subject: Any, note: str = "") -> list[Call]:
    call = partial(Call, subject=subject, note=note)
    return [
        *(call(f"{owner}.{name}", _with_held_ids) for name in ("exclude", "include")),
        call(f"{owner}.advance", {"version": 1.5}),
        call(f"{owner}.split", {"fraction": 0.5, "seed": 0}, then=_use_halves),
        call(f"{owner}.newest", {"k": 2, "env": 1}),
        call(f"{owner}.moments", {"field": "obs"}),
        Call(
            f"{owner}.get",
            partial(_with_held_ids, fields=["obs"], views=True),
            subject,
            inside=("fields",),
            note=f"{note}, with options".lstrip(", "),
        ),
    ]


def _in_pool(note: str, keep: Any) -> list[Call]:
    call = partial(Call, subject=partial(buffer, keep=keep), note=note)
    decisive = ("reward", "action", "priority")
    return [
        call("ReplayBuffer.add", steps(2), only=(*decisive, "where", "envs")),
        call("ReplayBuffer.extend", steps(3, 2), only=decisive),
        call("ReplayBuffer.assign", partial(_with_held_ids, reward=ERRORS)),
        call("ReplayBuffer.update_priorities", partial(_with_held_ids, errors=ERRORS), only=("ids",)),
        *(call(f"ReplayBuffer.{name}", _with_held_ids, only=("ids",)) for name in ("get", "masses", "exclude")),
    ]


CALLS = [
    *_reading("ReplayBuffer", _expiring),
    *_reading("BufferReader", _reader),
    *_reading("BufferReader", _half, "a half"),
    Call("ReplayBuffer.resize", {"capacity": 8}, _expiring),
    Call("ReplayBuffer.assign", {"ids": IDS, "reward": 1.0, "obs": STEP["obs"]}, _expiring, note="one value for all"),
    Call("ReplayBuffer.add", steps(2), _expiring, only=("reward",), note="a version"),
    Call("ReplayBuffer.reader", {"expire": _EXPIRE}, buffer, only=("expire",), note="expiry"),
    Call("load", lambda _: {"path": saved(), "expire": _EXPIRE}, only=("expire", "keep"), note="expiry"),
    Call("ReplayBuffer.extend", steps(2, 2), _queue, only=("obs", "envs"), note="a queue that blocks"),
    *(
        Call("ReplayBuffer.sample", {"n": (2, 2)}, subject, inside=("n",), note=note)
        for note, subject in {
            "uses": _expiring,
            "episodes": partial(buffer, sampler=jr.Uniform(over="episodes")),
            "a queue": partial(buffer, sampler=jr.Fifo()),
            "a queue that blocks": _queue,
        }.items()
    ),
    *(call for note, keep in _POOLS.items() for call in _in_pool(note, keep)),
    Call("Expire", {"uses": 2, "field": "reward", "lag": 1}, then=fill_as("expire")),
    Call("Fifo", then=fill_as("sampler")),
    Call("Fifo", {"block": True, "timeout": 0}, then=fill_as("sampler"), note="that blocks"),
    Call("Newest", then=fill_as("keep")),
    Call("Reservoir", {"per": "action"}, then=fill_as("keep")),
    Call("Best", {"field": "reward"}, then=fill_as("keep")),
]
