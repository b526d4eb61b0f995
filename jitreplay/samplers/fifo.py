"""A queue."""

from dataclasses import dataclass
from typing import ClassVar

from jitreplay.kernels import servable
from jitreplay.kernels.compiler.tasks import new_task
from jitreplay.samplers.base import Sampler, SamplerState
from jitreplay.samplers.servable import SetState, new_servable_set
from jitreplay.storage import Arrays
from jitreplay.table.snapshot import Snapshot
from jitreplay.utils.arrays import Floats, Ids
from jitreplay.utils.checks import check_bool, check_float, set_frozen
from jitreplay.utils.stored import check_stored


@dataclass(frozen=True)
class Fifo(Sampler):
    """The oldest steps that can be drawn, in order, each once. Envs take turns.

    Args:
        block: Make a queue that loses nothing. A sample waits for its rows, and an add while it would overwrite a
            step that is still to be drawn. Otherwise too few steps raise, and a step that is overwritten is lost.
        timeout: The seconds after which a waiting call raises `RateLimitError`, or None for no limit.
    """

    block: bool = False
    timeout: float | None = 60.0

    step_bytes: ClassVar[int] = 7
    needs_order: ClassVar[bool] = True

    def __post_init__(self) -> None:
        set_frozen(self, block=check_bool("block", self.block))
        if self.timeout is not None:
            set_frozen(self, timeout=check_float("timeout", self.timeout))

    @property
    def distinct(self) -> bool:
        return True

    def start(self, snapshot: Snapshot, arrays: Arrays, rng: Ids) -> SamplerState:
        return _FifoState(snapshot, arrays, rng, self.block)


def blocks(sampler: Sampler) -> bool:
    return isinstance(sampler, Fifo) and sampler.block


class _FifoState(SetState):
    """It is the gates that keep a step from being drawn again."""

    def __init__(self, snapshot: Snapshot, arrays: Arrays, rng: Ids, block: bool) -> None:
        super().__init__(snapshot, arrays, rng)
        self._block = block
        self.changed_by_draws = arrays.new("fifo.turn", 1)
        self.refresh_gates()

    def refresh_gates(self) -> None:
        self.steps = new_servable_set(self.snapshot, by_env=True)
        queue = servable.Queue(steps=self.steps, turn=self.changed_by_draws)
        if self._block:
            snapshot = self.snapshot
            fronts = servable.Fronts(steps=self.steps, decided=snapshot.decided, history=snapshot.history)
            self.after_regating = (new_task(servable.publish_fronts, fronts),)
        self.follow(servable.follow_servable, self.steps, new_task(servable.draw_oldest, queue))

    def draw(self, ids: Ids, masses: Floats, size: int) -> int:
        self.journal.note(self.changed_by_draws)
        return super().draw(ids, masses, size)

    def restore(self, exact: bool) -> None:
        check_stored("fifo.turn", self.changed_by_draws, 0, self.snapshot.ring.envs - 1)

    def take_place_of(self, other: SamplerState) -> None:
        if isinstance(other, _FifoState):
            self.changed_by_draws[:] = other.changed_by_draws
