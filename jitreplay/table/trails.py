"""Have a kernel follow the slots that change."""

from collections.abc import Callable

import numpy as np

from jitreplay.kernels.compiler.arguments import Struct
from jitreplay.kernels.compiler.tasks import Task, new_task
from jitreplay.kernels.ring import Cursors
from jitreplay.kernels.trails import Trail, follow_trail
from jitreplay.table.snapshot import Snapshot
from jitreplay.utils.arrays import Ids

_NONE = np.zeros(0, np.int64)


def new_trail(
    cursors: Cursors,
    visit: Callable[..., int],
    job: Struct,
    *,
    taken: Ids | None = None,
    decisions: Snapshot | None = None,
    edits: Ids = _NONE,
) -> Trail:
    """One that starts with the steps that are held, or with those from `taken` on, which it keeps up.

    It also tells of what the views decide in the snapshot `decisions`.
    """
    envs = cursors.ring.envs
    return Trail(
        cursors=cursors,
        visit=new_task(visit, job),
        taken=np.zeros(envs, np.int64) if taken is None else taken,
        dropped=np.arange(envs, dtype=np.int64),
        decided=_NONE if decisions is None or decisions.decided is cursors.ends else decisions.decided,
        narrowing=0 if decisions is None else decisions.narrowing,
        opened=np.zeros(envs, np.int64),
        edits=edits,
        seen_edits=edits[:1].copy(),
    )


def follower_of(trail: Trail) -> Task:
    return new_task(follow_trail, trail)
