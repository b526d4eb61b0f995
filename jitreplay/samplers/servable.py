"""The servable steps as a set that follows the rings: the state shared by the samplers that have no masses."""

from collections.abc import Callable

import numpy as np

from jitreplay.kernels.bits import Bits
from jitreplay.kernels.compiler.arguments import Struct
from jitreplay.kernels.compiler.tasks import Task, new_task
from jitreplay.kernels.servable import ServableSet
from jitreplay.samplers.base import SamplerState, SamplerTasks
from jitreplay.table.snapshot import Snapshot
from jitreplay.table.trails import follower_of, new_trail
from jitreplay.utils.arrays import Floats, Ids


def new_bits(snapshot: Snapshot, name: str) -> Bits:
    words = 1 << (snapshot.ring.slots // 64).bit_length()
    return Bits(
        words=snapshot.derived.scratch(f"{name}.words", words),
        counts=snapshot.derived.scratch(f"{name}.counts", 2 * words, np.int32),
    )


def new_servable_set(snapshot: Snapshot, *, by_env: bool) -> ServableSet:
    lanes = snapshot.ring.envs if by_env else 1
    return ServableSet(
        cursors=snapshot.cursors,
        servable=snapshot.servable,
        bits=new_bits(snapshot, "servable"),
        lanes=lanes,
        length=snapshot.ring.slots // lanes,
    )


def following(snapshot: Snapshot, visit: Callable[..., int], job: Struct) -> tuple[Task, Task]:
    """A task that has `visit` catch up with the snapshot, and one that tells it of gates."""
    return follower_of(new_trail(snapshot.cursors, visit, job, decisions=snapshot)), new_task(visit, job)


class SetState(SamplerState):
    """Draws from the set of servable steps. A subclass's `refresh_gates` makes `steps` and calls `follow`."""

    steps: ServableSet

    def follow(self, visit: Callable[..., int], job: Struct, draw: Task) -> None:
        """From now on, keep `job` up to date with the kernel `visit`, and draw with the task `draw`."""
        self._follower, regate = following(self.snapshot, visit, job)
        self.regate, self._draw = (regate,), draw
        self.catch_up()

    def catch_up(self) -> None:
        for task in (self._follower, *self.after_regating):
            task()

    def tasks(self) -> SamplerTasks:
        return SamplerTasks((self._follower, *self.after_regating), lambda shape: self._draw, (), ())

    def draw(self, ids: Ids, masses: Floats, size: int) -> int:
        if not self._draw(ids, masses, size):
            raise self.too_few(size)
        return len(ids)

    def count_servable(self) -> int:
        return int(self.steps.bits.counts[1])

    def totals(self) -> tuple[float, float, float]:
        return float(self.count_servable()), 0.0, 0.0
