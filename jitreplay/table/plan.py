"""What one shape of batch is made of: the arrays in its block of memory, and the steps that fill them."""

import functools
import math
import sys
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from jitreplay.fields.layout import Layout, Leaf
from jitreplay.fields.ragged import RaggedArray, concatenate, new_ragged, select_values
from jitreplay.fields.specs import Field
from jitreplay.kernels.batches import HEADER_WORDS
from jitreplay.kernels.compiler.tasks import Task, new_task
from jitreplay.kernels.rows import Fill, GatherJob, RowColumns, gather
from jitreplay.kernels.threads import on_two_threads, without_gil
from jitreplay.storage import CACHE_LINE, aligned_zeros
from jitreplay.table.frames import FramePool
from jitreplay.table.ragged_reads import RaggedRead, ValuesStep
from jitreplay.table.snapshot import Snapshot
from jitreplay.table.table import Table
from jitreplay.utils import nests
from jitreplay.utils.arrays import Bytes, Ids, Mask
from jitreplay.utils.commits import TakenBackError
from jitreplay.utils.memory import require_memory
from jitreplay.utils.nests import Path

_LARGE_GATHER = 2**19  # bytes of scattered rows; below this, waking a second thread costs more than it saves
_SMALL_GATHER = 2**16  # below this, a gather from memory keeps the GIL
_PIECE = 2**15  # bytes that a thread gathers at a time


class Part(NamedTuple):
    """One array of a block. Its shape starts with the batch's, so a row of the batch is a row of each part."""

    number: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    offset: int


#: Fills some parts of a block. It returns how many steps it may have read while they were being overwritten.
FillStep = Callable[["Block"], int]


@dataclass(frozen=True)
class TaskStep:
    """A step that needs no Python. A plan with no other kind is run by the kernel of `sample` itself."""

    fill: Fill
    rows: int

    def __call__(self, block: "Block") -> int:
        return self.fill.task(block.address, 0, self.rows * self.fill.items)


class Swaps(NamedTuple):
    """Rewards and terminations that stand in for the stored ones, `Plan.horizon` for each position where `swapped`."""

    swapped: Part
    ends: Part | None  # None keeps the stored terminations
    rewards: Part


def _whole_lines(nbytes: int) -> int:
    return nbytes + -nbytes % CACHE_LINE


def _map_frames(pool: FramePool, block: "Block") -> int:
    pool.map_used()
    return 0


def row_columns(reads: list[tuple[Leaf, Part]]) -> RowColumns:
    return RowColumns(
        offsets=np.array([leaf.offset for leaf, _ in reads], np.int64),
        sizes=np.array([leaf.size for leaf, _ in reads], np.int64),
        places=np.array([out.offset for _, out in reads], np.int64),
        start=min((leaf.offset for leaf, _ in reads), default=0),
        stop=max((leaf.offset + leaf.size for leaf, _ in reads), default=0),
    )


class BlockLayout:
    """Where arrays lie in a block of `nbytes`, after the header that its tensors need."""

    def __init__(self) -> None:
        self.parts: list[Part] = []
        self.nbytes = _whole_lines(8 * HEADER_WORDS)

    def part(self, shape: tuple[int, ...], dtype: DTypeLike) -> Part:
        """Make room for an array in each block."""
        part = Part(len(self.parts), shape, np.dtype(dtype), self.nbytes)
        self.parts.append(part)
        # An empty part gets room too, since `torch.save` refuses tensors of two dtypes at one address.
        self.nbytes += _whole_lines(math.prod(shape) * part.dtype.itemsize or 1)
        return part


class Plan(BlockLayout):
    """At first, a plan reads every field at the drawn ids. Views then edit it, and `finish` adds the gathers.

    Attributes:
        ids: The drawn ids.
        positions: The ids of the steps that a batch shows.
        lasts: For each position, the step that its flags come from.
        horizon: The most rewards that a view reads from a position on.
        steps: What fills a block, in order.
        after_gather: What makes the steps that follow the gathers, from the finished plan.
        sources: For each field to gather, the ids to read it at.
        outputs: For each field of the batch, its part.
        patched: The fields that a view changes after the gathers, which the host must therefore make.
        ragged: The parts that hold lengths, for each of which a block gets values with these entries.
        has_columns: Whether a view puts arrays of its own into each block's `columns`.
        deferred: The fields that a device gathers instead, and the ids to read them at. They have no part.
    """

    def __init__(self, table: Table, layout: Layout, snapshot: Snapshot, shape: tuple[int, ...], horizon: int) -> None:
        super().__init__()
        self.table = table
        self.layout = layout
        self.snapshot = snapshot
        self.shape = shape
        self.horizon = horizon
        self.swaps: Swaps | None = None
        self.steps: list[FillStep] = []
        self.after_gather: list[Callable[[Plan], FillStep]] = []
        self.read_at: set[Part] = set()
        self.ids = self.positions = self.lasts = self.part(shape, np.int64)
        self.masses = self.part(shape, np.float64)
        self.weights = self.part(shape, np.float32)
        self.sources: dict[Path, Part] = dict.fromkeys(layout.leaves, self.ids)
        self.outputs: dict[Path, Part] = {}
        self.patched: set[Path] = set()
        self.deferred: dict[Path, Part] = {}
        self.has_columns = False
        self.ragged: dict[Part, Field] = {}
        self.nest = dict(layout.nest)
        self.names: tuple[str, ...] | None = None  # the only ones that a batch gets
        self.extra: Any = None  # for the delivery

    def part(self, shape: tuple[int, ...], dtype: DTypeLike) -> Part:
        part = super().part(shape, dtype)
        if self.nbytes > sys.maxsize:  # no kernel could be told where the next part lies
            self._require_memory()
        return part

    def show(self, path: Path, part: Part) -> Part:
        """Make a part a field of the batch, in place of any stored one."""
        self.sources.pop(path, None)
        self.nest.setdefault(str(path[0]), None)
        self.outputs[path] = part
        return part

    def compute(self, path: Path, shape: tuple[int, ...], dtype: DTypeLike) -> Part:
        """Make room for a field of the batch that a view fills in."""
        return self.show(path, self.part(shape, dtype))

    def fill_of(self, task: Task, at: Part) -> Fill:
        """A task over the ids of a part. It is given a block's address and a range of them."""
        return Fill(task=task, items=math.prod(at.shape[len(self.shape) :]))

    def add_task(self, task: Task, at: Part) -> None:
        self.steps.append(TaskStep(self.fill_of(task, at), math.prod(self.shape)))

    def fills(self) -> tuple[Fill, ...] | None:
        """The steps, if none of them needs Python."""
        fills = tuple(step.fill for step in self.steps if isinstance(step, TaskStep))
        return fills if len(fills) == len(self.steps) else None

    def read_from(self, at: Part, names: Collection[str]) -> None:
        """Have these fields gathered at those ids."""
        self.sources.update({path: at for path in self.sources if path[0] in names})

    def read(self, leaves: list[Leaf], at: Part) -> list[Part]:
        """Add the steps that gather these fields at those ids."""
        return self._read([(leaf, at) for leaf in leaves], [at])

    def _read(self, wanted: list[tuple[Leaf, Part]], ids: list[Part]) -> list[Part]:
        reads = [(leaf, at, self.part(at.shape + leaf.field.shape, leaf.field.dtype)) for leaf, at in wanted]
        self._require_memory()
        # Frames come first, since it is the gather of the rows that notices an overwritten step.
        for pool in self.table.pools:
            for shape in {at.shape for leaf, at, _ in reads if leaf in pool.leaves}:
                self._read_frames(pool, [read for read in reads if read[0] in pool.leaves and read[1].shape == shape])
        for at in ids:
            self._read_rows(at, [(leaf, out) for leaf, source, out in reads if source is at and not leaf.frames])
        if ragged := [RaggedRead(self.table.logs[leaf.path], at, out) for leaf, at, out in reads if leaf.ragged]:
            checks = self._checks_of({read.at for read in ragged})
            is_shared = self.table.arrays.outlives_process
            self.steps.append(ValuesStep(ragged, self.snapshot.cursors, checks, is_shared=is_shared))
            self.ragged |= {read.lengths: read.log.leaf.entry for read in ragged}
        return [out for _, _, out in reads]

    def _read_frames(self, pool: FramePool, reads: list[tuple[Leaf, Part, Part]]) -> None:
        places = np.array([[item.offset for item in read] for read in reads], np.int64).T.copy()
        at = reads[0][1]
        if pool.may_outgrow_its_mapping:
            self.steps.append(functools.partial(_map_frames, pool))
        self.add_task(pool.gather_task(places, math.prod(at.shape), self.nbytes), at)

    def read_references(self, leaf: Leaf, at: Part) -> Part:
        """Add the step that gathers where each frame of a `Frames` field lies in its pool."""
        references = Leaf(leaf.path, Field(leaf.size // 8, np.int64), leaf.offset)
        return self.read([references], at)[0]

    def _read_rows(self, at: Part, reads: list[tuple[Leaf, Part]]) -> None:
        columns, count = row_columns(reads), math.prod(at.shape)
        job = GatherJob(
            rows=self.table.rows,
            cursors=self.snapshot.cursors,
            columns=columns,
            count=count,
            ids_at=at.offset,
            nbytes=self.nbytes,
        )
        task, row_bytes = new_task(gather, job), int(columns.sizes.sum())
        if count * row_bytes >= _LARGE_GATHER:
            task = on_two_threads(task, task, -(-_PIECE // row_bytes))
        elif count * max(row_bytes, CACHE_LINE) >= _SMALL_GATHER or not self.table.arrays.in_memory:
            task = without_gil(task)
        self.add_task(task, at)
        self.read_at.add(at)

    def finish(self, defer: Callable[[Leaf], bool] | None = None) -> "Plan":
        """Add the gathers, except those of the fields that `defer` wants to leave to a device."""
        # The positions are read even if no field is, since a view may have read those steps itself.
        ids, leaves = list(dict.fromkeys([*self.sources.values(), self.positions])), self.layout.leaves
        if defer is not None:
            self.deferred = {
                path: at for path, at in self.sources.items() if path not in self.patched and defer(leaves[path])
            }
        wanted = [(leaves[path], at) for path, at in self.sources.items() if path not in self.deferred]
        self.outputs.update(zip([leaf.path for leaf, _ in wanted], self._read(wanted, ids), strict=True))
        self.steps += [make(self) for make in self.after_gather]
        self.paths = [path for path, _ in nests.leaves(self.nest)]
        self.shown = [self.outputs[path] for path in self.paths if path in self.outputs]
        return self

    def fill(self, block: "Block") -> int:
        """Read the steps of a block's ids. Returns how many may have been overwritten meanwhile."""
        if self.has_columns:
            block.columns, block.further = {}, {}
        return sum([step(block) for step in self.steps])

    def checks(self) -> list[FillStep]:
        """Steps that read nothing, and only count the steps of a block that have left since they were drawn."""
        return self._checks_of(set(self.read_at))

    def _checks_of(self, ids: set[Part]) -> list[FillStep]:
        first = len(self.steps)
        for at in ids:
            self._read_rows(at, [])
        checks, self.steps[first:] = self.steps[first:], []
        return checks

    def _require_memory(self) -> None:
        require_memory(f"a batch of shape {self.shape}", self.nbytes, "Ask for fewer steps at a time.")

    def overwritten(self, block: "Block") -> Mask:
        """For each row of a filled block: whether any step that it read is no longer held."""
        lost = np.zeros(len(block.ids), bool)
        for read in [*(block.flat[part.number] for part in self.read_at), *block.further.values()]:
            ids = read.reshape(len(lost), -1)
            lost |= ((ids >= 0) & ~self.snapshot.holds(ids)).any(axis=1)
        return lost


class Block:
    """One batch's memory.

    Attributes:
        flat: Each part as a flat array, for kernels.
        owner: The memory again, as the one array that a batch's arrays and tensors refer to.
        columns: Further fields of the batch, with its rows along one axis.
        further: The ids of the steps that were read for those.
        values: For each part that holds lengths, by its number: those values, end to end.
        extra: For the delivery.
    """

    __slots__ = (
        "address",
        "columns",
        "extra",
        "flat",
        "further",
        "ids",
        "masses",
        "memory",
        "owner",
        "values",
        "weights",
    )

    def __init__(self, plan: Plan, memory: Bytes | None = None) -> None:
        self.memory = aligned_zeros(plan.nbytes) if memory is None else memory
        # numpy looks past an array for a base, but not past a memoryview.
        self.owner = np.frombuffer(self.memory.data, np.uint8)
        self.extra: Any = None
        self.columns: dict[str, Any] = {}
        self.further: dict[Any, Ids] = {}
        self.values: dict[int, NDArray[Any]] = {}
        self.address = self.memory.ctypes.data
        self.flat = [np.ndarray(math.prod(p.shape), p.dtype, self.memory, p.offset) for p in plan.parts]
        self.ids = self.flat[plan.ids.number]
        self.masses = self.flat[plan.masses.number]
        self.weights = self.flat[plan.weights.number]

    def show(self, part: Part) -> NDArray[Any]:
        """A part as a new array, for as long as which the block isn't reused."""
        return np.ndarray(part.shape, part.dtype, self.owner, part.offset)

    def __getitem__(self, part: Part) -> NDArray[Any]:
        return self.flat[part.number].reshape(part.shape)

    def ragged(self, part: Part) -> RaggedArray:
        return new_ragged(self.values[part.number], self[part])

    def replace_rows(self, rows: Ids, other: "Block", sources: Ids) -> None:
        """Put those rows of another block of the same parts, or of this one, in the place of these."""
        if _forms(self.columns) != _forms(other.columns):
            raise TakenBackError(
                f"a CustomView gave {_forms(self.columns)}, and then {_forms(other.columns)} for rows that were drawn "
                "again. Beside live writers, its columns need the same names, dtypes and widths in every call."
            )
        for number, (ours, theirs) in enumerate(zip(self.flat, other.flat, strict=True)):
            ours, theirs = ours.reshape(len(self.ids), -1), theirs.reshape(len(other.ids), -1)
            if number in self.values:
                both = concatenate([new_ragged(self.values[number], ours), new_ragged(other.values[number], theirs)])
                order = np.arange(len(ours))
                order[rows] = len(ours) + sources
                self.values[number] = select_values(both, order).values
            ours[rows] = theirs[sources]
        for path, column in nests.leaves(self.columns):
            column[rows] = nests.at(other.columns, path)[sources]

    def items(self, part: Part, at: Part) -> NDArray[Any]:
        """A part with one leading axis, along which it has an item for each of the ids in `at`."""
        return self.flat[part.number].reshape(len(self.flat[at.number]), *part.shape[len(at.shape) :])


def _forms(columns: dict[str, Any]) -> dict[str, str]:
    return {nests.dotted(path): f"{array.dtype}{list(array.shape[1:])}" for path, array in nests.leaves(columns)}


def read_steps(table: Table, leaves: list[Leaf], ids: Ids) -> list[Any]:
    """These fields of held steps, which no writer is overwriting. A ragged one is a `RaggedArray`, a `Text` too."""
    assert table.layout is not None
    plan = Plan(table, table.layout, table.new_snapshot(), ids.shape, 1)
    parts = plan.read(leaves, plan.ids)
    block = Block(plan)
    block.ids[:] = ids.ravel()
    plan.fill(block)
    return [block.ragged(part) if leaf.ragged else block[part] for leaf, part in zip(leaves, parts, strict=True)]
