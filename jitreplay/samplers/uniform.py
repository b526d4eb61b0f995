"""Every servable step is equally likely."""

from dataclasses import dataclass

import numpy as np

from jitreplay.kernels import priorities, uniform
from jitreplay.kernels.compiler.tasks import Task, new_task
from jitreplay.samplers.base import Sampler, SamplerState, SamplerTasks
from jitreplay.samplers.masses import MassState
from jitreplay.storage import Arrays
from jitreplay.table.snapshot import Snapshot
from jitreplay.utils.arrays import Floats, Ids
from jitreplay.utils.checks import check_bool, set_frozen


@dataclass(frozen=True)
class Uniform(Sampler):
    """Every step is equally likely. With `replace=False` a batch holds no step twice."""

    replace: bool = True

    def __post_init__(self) -> None:
        set_frozen(self, replace=check_bool("replace", self.replace))

    @property
    def distinct(self) -> bool:
        return not self.replace

    def start(self, snapshot: Snapshot, arrays: Arrays, rng: Ids) -> SamplerState:
        return _UniformState(snapshot, arrays, rng, self.replace)


class _UniformState(SamplerState):
    """Draws by arithmetic where every step can be served, and otherwise from a tree of ones and zeros."""

    def __init__(self, snapshot: Snapshot, arrays: Arrays, rng: Ids, replace: bool) -> None:
        super().__init__(snapshot, arrays, rng)
        self._replace = replace
        self._draw: tuple[int, Task] | None = None
        self.refresh_gates()

    def refresh_gates(self) -> None:
        self._gated = None
        if self.snapshot.gated:
            self._gated = MassState(
                self.snapshot, self.snapshot.derived, self.rng, replace=self._replace, stratified=False
            )
            self._gated.catch_up()

    def catch_up(self) -> None:
        if self._gated is not None:
            self._gated.catch_up()

    def totals(self) -> tuple[float, float, float]:
        return float(len(self.snapshot) if self._gated is None else self._gated.tree.total[0]), 0.0, 0.0

    def tasks(self) -> SamplerTasks:
        if self._gated is None:
            return SamplerTasks((), self._new_draw, (), ())
        return SamplerTasks((new_task(priorities.follow_flat, self._gated.state),), self._gated.new_draw, (), ())

    def _new_draw(self, shape: tuple[int, ...]) -> Task:
        table = np.empty(0 if self._replace else 4 << shape[-1].bit_length(), np.int64)
        job = uniform.UniformDraw(cursors=self.snapshot.cursors, rng=self.rng, table=table)
        return new_task(uniform.draw if self._replace else uniform.draw_distinct, job)

    def draw(self, ids: Ids, masses: Floats, size: int) -> int:
        if self._gated is not None:
            return self._gated.draw(ids, masses, size)
        if self._draw is None or self._draw[0] != size:
            self._draw = size, self._new_draw((size,))
        if not self._draw[1](ids, masses, size):
            raise self.too_few(size)
        return len(ids)
