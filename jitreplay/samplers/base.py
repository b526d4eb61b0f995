"""The contract between a buffer's reader and its sampler."""

import copy
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jitreplay.kernels.compiler.tasks import Task
from jitreplay.storage import Arrays
from jitreplay.table.snapshot import Snapshot
from jitreplay.utils.arrays import Floats, Ids, Mask
from jitreplay.utils.checks import check_instance
from jitreplay.utils.commits import Change, Journal, commit


class Sampler(ABC):
    """A choice of how to draw: a frozen dataclass with no state, so that one can serve many buffers."""

    #: Whether the rings keep the priorities given to `add`, and batches carry weights.
    prioritized: ClassVar[bool] = False
    #: The most memory that its state takes per step, for the check that a buffer fits.
    step_bytes: ClassVar[int] = 0
    #: Whether this process's writers wait during a sample, because a redraw would break the sampler's promise.
    exclusive: ClassVar[bool] = False
    #: Whether it goes by the steps' ages or episodes, which a bag doesn't have.
    needs_order: ClassVar[bool] = False

    @property
    def distinct(self) -> bool:
        """Whether draws are without replacement."""
        return False

    def _check(self) -> None:  # noqa: B027
        """Refuse a class that can't work. The underscore keeps the name apart from those of users' subclasses."""

    def largest_priority(self, capacity: int) -> float:
        return sys.float_info.max

    def continues(self, other: "Sampler") -> bool:
        """Whether it can go on from the arrays that another sampler left."""
        return type(other) is type(self)

    @abstractmethod
    def start(self, snapshot: Snapshot, arrays: Arrays, rng: Ids) -> "SamplerState":
        """Make the state for one buffer. Whatever must outlive a save goes in `arrays`."""


def check_sampler(sampler: Sampler) -> None:
    check_instance("sampler", sampler, Sampler, "Prioritized()")
    sampler._check()


class SamplerTasks(NamedTuple):
    """A state's methods of the same names, for the kernels of `kernels/reading.py`. A tuple has one task or none."""

    catch_up: tuple[Task, ...]
    new_draw: Callable[[tuple[int, ...]], Task]  # for samples of up to a shape
    weigh: tuple[Task, ...]
    update: tuple[Task, ...]
    new_counts: Callable[[int], tuple[Task, ...]] = lambda ids_at: ()  # `counting`, for the ids at an offset in a block


class TooFewError(ValueError):
    """A draw that may succeed once more steps have come."""


class SamplerState(ABC):
    """A sampler at work. Its reader calls it from one thread at a time, with checked arguments.

    Any method may be interrupted, so those that have much to change return their changes for the reader to commit.

    Attributes:
        journal: A draw notes there each array that it changes in place, other than `rng`.
        assigned_beta: One word, for a task that weighs: the exponent that replaces the sampler's, or NaN.
        regate: Tasks that are given up to `LOCAL` decided slots whose bytes in `snapshot.servable` have changed.
        after_regating: Tasks to run once gates have changed for good.
        changed_by_draws: The few words, other than `rng`, that the task of a draw changes.
    """

    regate: tuple[Task, ...] = ()
    after_regating: tuple[Task, ...] = ()
    changed_by_draws: Ids = np.zeros(0, np.int64)

    def __init__(self, snapshot: Snapshot, arrays: Arrays, rng: Ids) -> None:
        self.snapshot = snapshot
        self.arrays = arrays
        self.rng = rng
        self.journal = Journal()
        self.assigned_beta = np.full(1, np.nan)

    @abstractmethod
    def draw(self, ids: Ids, masses: Floats, size: int) -> int:
        """Fill `ids` with independent batches of `size` servable steps, and return how many were drawn.

        A single batch may be short. A prioritized sampler fills `masses` too. If it can't draw, it raises
        `ValueError` and changes nothing.
        """

    def draw_beside(self, kept: Ids, ids: Ids, masses: Floats, size: int) -> int:
        """Draw further rows for a sample that has the rows `kept`."""
        return self.draw(ids, masses, size)

    def could_repeat(self, ids: Ids, kept: Ids) -> Mask:
        """For some of the rows `kept`: whether `draw_beside` could draw their steps again."""
        return self.snapshot.can_serve(ids)

    def is_excluded(self, ids: Ids) -> Mask:
        return np.zeros(ids.shape, bool)

    def without_excluded(self, ids: Ids) -> Ids:
        return ids

    def counting(self, ids: Ids) -> list[Change]:
        """What takes note of a batch once it is whole."""
        return []

    @property
    def inner(self) -> "SamplerState":
        """The state that the sampler made, which this may only wrap."""
        return self

    def tasks(self) -> SamplerTasks | None:
        """None if it needs Python. It has caught up, and they last until `restore`."""
        return None

    def check_shape(self, shape: tuple[int, ...]) -> None:  # noqa: B027
        """Refuse a shape of sample that has no meaning for this sampler."""

    def catch_up(self) -> None:  # noqa: B027
        """Take in the steps that arrived, left or became servable. When this is called has no effect on the draws."""

    def copy_for(self, snapshot: Snapshot) -> "SamplerState":
        """A state that could go on from this one, which has caught up, under other views. This one stays as it is."""
        other = copy.copy(self)
        other.snapshot = snapshot
        other.refresh_gates()
        return other

    def refresh_gates(self) -> None:  # noqa: B027
        """Make anew, and not in place, whatever follows from `snapshot.servable` and `snapshot.decided`."""

    def taking_over(self) -> list[Change]:
        """What changes in the arrays when a state from `copy_for` takes the other's place."""
        return []

    def reopening(self) -> list[Change]:
        """What changes when excluded steps are included again, beside what `regate` sees to."""
        return []

    def take_place_of(self, other: "SamplerState") -> None:  # noqa: B027
        """Go on as the state of a buffer of another capacity would have, once its priorities are inherited."""

    def clearing(self) -> list[Change]:
        """What changes when the buffer is emptied, beside what `catch_up` will see to."""
        return []

    def before_save(self) -> None:  # noqa: B027
        """Put into the arrays whatever can't be rebuilt from them. This has no effect on the draws."""

    def restore(self, exact: bool) -> None:  # noqa: B027
        """The arrays came from a file, and `snapshot` is out of date. Raise `CheckpointError` if they are unsafe.

        Unless `exact`, the views or the expiry may have changed, or the last owner may have been killed in a call.
        """

    def priorities(self, ids: Ids) -> Floats:
        """The priorities of held steps, with NaN for those that have none."""
        return np.full(len(ids), np.nan)

    def inherit(self, other: "SamplerState", ids: Ids, limit: float) -> None:
        """Take these held steps' priorities, up to `limit`, from the state of another sampler or another capacity."""
        priorities = other.priorities(ids)
        known = ~np.isnan(priorities)
        if known.any():
            self.update(self.snapshot.ring.slots_of(ids[known]), np.minimum(priorities[known], limit), int(known.sum()))

    def weigh(self, masses: Floats, weights: NDArray[np.float32], size: int, beta: float | None) -> None:
        """Fill in the importance weights of batches of `size`, if the sampler is prioritized."""
        weights.fill(1)

    def updating(self, slots: Ids, priorities: Floats, count: int) -> list[Change]:
        """What sets the priorities of the first `count` slots, which are held. Both arrays may be overwritten."""
        return []

    def update(self, slots: Ids, priorities: Floats, count: int) -> None:
        commit(*self.updating(slots, priorities, count))

    def masses(self, ids: Ids) -> Floats:
        """The masses of servable steps."""
        return np.ones(len(ids))

    def totals(self) -> tuple[float, float, float]:
        """What a shard reports: the total mass, then the largest and the smallest, or 0 for one that isn't kept."""
        return float(self.masses(self.snapshot.servable_ids()).sum()), 0.0, 0.0

    def stats(self) -> dict[str, float]:
        return {}

    def count_servable(self) -> int:
        return self.snapshot.count_servable()

    def too_few(self, size: int, able: int | None = None) -> ValueError:
        """The error for a draw of `size` distinct steps when only `able`, or the servable ones, can be drawn."""
        held, servable = len(self.snapshot), self.count_servable()
        able = servable if able is None else able
        if held == 0:
            return TooFewError("the buffer is empty: add steps before sampling")
        if servable == 0 and self.snapshot.ring.is_bag:  # whose views hold nothing back
            return TooFewError(f"none of the {held:,} steps held can be drawn, or a writer has just replaced them all")
        if servable == 0:
            return TooFewError(f"none of the {held:,} steps held starts a window that the views can serve yet")
        if able == 0:
            return TooFewError(f"none of the {held:,} steps held has any mass: raise their priorities, or use eps > 0")
        return TooFewError(f"a batch of {size:,} distinct steps was asked for, but only {able:,} can be drawn")
