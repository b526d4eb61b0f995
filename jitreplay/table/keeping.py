"""Which step leaves when a buffer is full."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from jitreplay.fields.layout import Layout
from jitreplay.kernels import bags, labels
from jitreplay.kernels.compiler.tasks import Task, new_task
from jitreplay.kernels.ring import Cursors
from jitreplay.kernels.rows import Rows
from jitreplay.storage import Arrays
from jitreplay.table.columns import check_field_name, column_of, new_tournament, require_number
from jitreplay.table.trails import follower_of, new_trail
from jitreplay.utils.arrays import Ids


class Keep(ABC):  # noqa: B024
    """A choice of what to keep: a frozen dataclass with no state, so that one can serve many buffers."""

    #: Whether the steps stay in the order of time, so that there are episodes, neighbours and an oldest.
    keeps_order: ClassVar[bool] = False
    #: The most memory that it takes per step, for the check that a buffer fits.
    step_bytes: ClassVar[int] = 0

    @property
    def watched(self) -> tuple[str, ...]:
        """The fields whose values it must follow. They can't be NaN."""
        return ()

    @property
    def fixed(self) -> tuple[str, ...]:
        """The fields that can't be assigned."""
        return ()

    def check_fields(self, nest: dict[str, Any], *, is_complete: bool) -> None:
        for name in self.watched + self.fixed:
            require_number(self, name, nest, is_complete=is_complete)

    def require_order(self, what: object) -> None:
        if not self.keeps_order:
            raise ValueError(
                f"{what} needs steps in the order of time, but keep={self} holds them in none. "
                "Leave one of the two out, or use a second buffer."
            )


@dataclass(frozen=True)
class Newest(Keep):
    """Each env keeps its latest `capacity / num_envs` steps."""

    keeps_order: ClassVar[bool] = True


@dataclass(frozen=True)
class Bag:
    """What a rule may use of its table. `cursors` are the rule's own."""

    arrays: Arrays
    rows: Rows
    layout: Layout
    cursors: Cursors
    seed: Ids
    edits: Ids

    def rule(self, choose: Task, leaf: int, *catch_up: Task, **progress: Ids) -> bags.Rule:
        words = {name: np.zeros(1, np.int64) for name in ("taken", "dropped", "seen_edits")} | progress
        return bags.Rule(choose=choose, leaf=leaf, cursors=self.cursors, catch_up=catch_up, edits=self.edits, **words)


class BagKeep(Keep):
    """All envs share one bag of steps."""

    step_bytes: ClassVar[int] = 23

    @abstractmethod
    def start(self, bag: Bag) -> bags.Rule:
        """Make its state, which must follow from the held steps and the seed alone."""


@dataclass(frozen=True)
class Reservoir(BagKeep):
    """Every step that was added since the last `clear` is equally likely to be held.

    Args:
        per: An integer field, such as a class or a task. Its values share the capacity equally, a rare one's spare
            room goes to the others, and each holds a fair sample of its own steps.
    """

    per: str | None = None

    def __post_init__(self) -> None:
        if self.per is not None:
            check_field_name("per", self.per)

    @property
    def fixed(self) -> tuple[str, ...]:
        return () if self.per is None else (self.per,)

    def check_fields(self, nest: dict[str, Any], *, is_complete: bool) -> None:
        super().check_fields(nest, is_complete=is_complete)
        if self.per in nest and nest[self.per].dtype.kind == "f":
            raise ValueError(f"{self} needs field {self.per!r} to hold integers, not {nest[self.per].dtype}")

    def start(self, bag: Bag) -> bags.Rule:
        ring, arrays = bag.rows.ring, bag.arrays
        if self.per is None:
            return bag.rule(new_task(bags.choose_at_random, bags.Lottery(ring=ring, seed=bag.seed)), -1)
        values = arrays.scratch("labels.values", ring.slots, sparse=True)
        job = labels.Labels(
            cursors=bag.cursors,
            column=column_of(bag.rows, bag.layout, self.per),
            seed=bag.seed,
            count=np.zeros(1, np.int64),
            table=arrays.scratch("labels.table", 4 << ring.slots.bit_length(), np.int32, sparse=True),
            sizes=new_tournament(arrays, "labels.sizes", ring.slots, values, sparse=True),
            roots=arrays.scratch("labels.roots", ring.slots, np.int32, sparse=True),
            children=arrays.scratch("labels.children", 2 * ring.slots + 2, np.int32, per_step=True),
        )
        return bag.rule(new_task(labels.choose_by_label, job), job.column.leaf, new_task(labels.rebuild_labels, job))


@dataclass(frozen=True)
class Best(BagKeep):
    """The steps with the largest values of a field are kept, and among equals the newer.

    Args:
        field: The name of a field with one real number a step, which can't be NaN. After an `assign` to it, the new
            values decide which step leaves.
    """

    field: str

    def __post_init__(self) -> None:
        check_field_name("field", self.field)

    @property
    def watched(self) -> tuple[str, ...]:
        return (self.field,)

    def start(self, bag: Bag) -> bags.Rule:
        ring = bag.rows.ring
        tree = new_tournament(bag.arrays, "best", ring.slots, ring.arrivals)
        job = bags.Ranking(cursors=bag.cursors, column=column_of(bag.rows, bag.layout, self.field), tree=tree)
        trail = new_trail(bag.cursors, bags.follow_ranking, job, edits=bag.edits)
        progress = {"taken": trail.taken, "dropped": trail.dropped, "seen_edits": trail.seen_edits}
        return bag.rule(new_task(bags.choose_worst, job), job.column.leaf, follower_of(trail), **progress)
