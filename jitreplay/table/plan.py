"""What one shape of batch is made of: the arrays in its block of memory, and the steps that fill them."""

import math
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from jitreplay.fields.layout import Layout, Leaf
from jitreplay.fields.specs import Field
from jitreplay.kernels.handover import run_short_job
from jitreplay.kernels.rows import GatherJob, gather
from jitreplay.kernels.threads import run_on_two_threads, short_job
from jitreplay.storage import CACHE_LINE, aligned_zeros
from jitreplay.table.frames import FramePool
from jitreplay.table.snapshot import Snapshot
from jitreplay.table.table import Table, columns_of
from jitreplay.utils import nests
from jitreplay.utils.arrays import Bytes, Mask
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


class Swaps(NamedTuple):
    """Rewards and terminations that stand in for the stored ones, `Plan.horizon` for each position where `swapped`."""

    swapped: Part
    ends: Part | None  # None keeps the stored terminations
    rewards: Part


class Plan:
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
        deferred: The fields that a device gathers instead, and the ids to read them at. They have no part.
    """

    def __init__(self, table: Table, layout: Layout, snapshot: Snapshot, shape: tuple[int, ...], horizon: int) -> None:
        self.table = table
        self.layout = layout
        self.snapshot = snapshot
        self.shape = shape
        self.horizon = horizon
        self.swaps: Swaps | None = None
        self.parts: list[Part] = []
        self.nbytes = 0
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
        self.nest = dict(layout.nest)
        self.extra: Any = None  # for the delivery

    def part(self, shape: tuple[int, ...], dtype: DTypeLike) -> Part:
        """Make room for an array in each block."""
        part = Part(len(self.parts), shape, np.dtype(dtype), self.nbytes)
        self.parts.append(part)
        # An empty part gets room too, since `torch.save` refuses tensors of two dtypes at one address.
        self.nbytes += max(-(-math.prod(shape) * part.dtype.itemsize // CACHE_LINE), 1) * CACHE_LINE
        return part

    def compute(self, path: Path, shape: tuple[int, ...], dtype: DTypeLike) -> Part:
        """Make room for a field of the batch that a view fills in, in place of any stored one."""
        self.sources.pop(path, None)
        self.nest.setdefault(str(path[0]), None)
        self.outputs[path] = self.part(shape, dtype)
        return self.outputs[path]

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
        return [out for _, _, out in reads]

    def _read_frames(self, pool: FramePool, reads: list[tuple[Leaf, Part, Part]]) -> None:
        places = np.array([[item.offset for item in read] for read in reads], np.int64).T.copy()
        fill = pool.gatherer(places, math.prod(reads[0][1].shape), self.nbytes)
        self.steps.append(lambda block: fill(block.address))

    def read_references(self, leaf: Leaf, at: Part) -> Part:
        """Add the step that gathers where each frame of a `Frames` field lies in its pool."""
        references = Leaf(leaf.path, Field(leaf.size // 8, np.int64), leaf.offset)
        return self.read([references], at)[0]

    def _read_rows(self, at: Part, reads: list[tuple[Leaf, Part]]) -> None:
        columns = columns_of([leaf for leaf, _ in reads], np.array([out.offset for _, out in reads], np.int64))
        count = math.prod(at.shape)
        job = GatherJob(
            rows=self.table.rows,
            cursors=self.snapshot.cursors,
            columns=columns,
            count=count,
            ids_at=at.offset,
            nbytes=self.nbytes,
        )
        row_bytes = int(columns.sizes.sum())
        is_short = count * max(row_bytes, CACHE_LINE) < _SMALL_GATHER and self.table.arrays.in_memory
        if count * row_bytes >= _LARGE_GATHER:
            piece = -(-_PIECE // row_bytes)
            self.steps.append(lambda block: run_on_two_threads(gather, job, job, block.address, count, piece))
        elif is_short and (short := short_job(gather, job, count)):
            self.steps.append(lambda block: run_short_job(short, block.address))
        else:
            self.steps.append(lambda block: gather(job, block.address, 0, count))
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
        self.names = None if any(map(nests.is_container, self.nest.values())) else tuple(self.nest)
        return self

    def fill(self, block: "Block") -> int:
        """Read the steps of a block's ids. Returns how many may have been overwritten meanwhile."""
        return sum(step(block) for step in self.steps)

    def checks(self) -> list[FillStep]:
        """Steps that read nothing, and only count the steps of a block that have left since they were drawn."""
        first = len(self.steps)
        for at in list(self.read_at):
            self._read_rows(at, [])
        checks, self.steps[first:] = self.steps[first:], []
        return checks

    def _require_memory(self) -> None:
        require_memory(f"a batch of shape {self.shape}", self.nbytes, "Ask for fewer steps at a time.")

    def overwritten(self, block: "Block") -> Mask:
        """For each row of a filled block: whether any step that it read is no longer held."""
        lost = np.zeros(len(block.ids), bool)
        for part in self.read_at:
            ids = block.flat[part.number].reshape(len(lost), -1)
            lost |= ((ids >= 0) & ~self.snapshot.holds(ids)).any(axis=1)
        return lost


class Block:
    """One batch's memory. `flat` holds each part as a flat array for kernels, and `shown` those that users get.

    `extra` is for the delivery.
    """

    __slots__ = (
        "address",
        "extra",
        "flat",
        "ids",
        "masses",
        "memory",
        "shown",
        "shown_ids",
        "shown_weights",
        "weights",
    )

    def __init__(self, plan: Plan, memory: Bytes | None = None) -> None:
        self.memory = aligned_zeros(plan.nbytes) if memory is None else memory
        self.extra: Any = None
        self.address = self.memory.ctypes.data
        self.flat = [np.ndarray(math.prod(p.shape), p.dtype, self.memory, p.offset) for p in plan.parts]
        self.ids = self.flat[plan.ids.number]
        self.masses = self.flat[plan.masses.number]
        self.weights = self.flat[plan.weights.number]
        self.shown = [self[part] for part in plan.shown]
        self.shown_ids = self[plan.ids]
        self.shown_weights = self[plan.weights]

    def __getitem__(self, part: Part) -> NDArray[Any]:
        return self.flat[part.number].reshape(part.shape)

    def items(self, part: Part, at: Part) -> NDArray[Any]:
        """A part with one leading axis, along which it has an item for each of the ids in `at`."""
        return self.flat[part.number].reshape(len(self.flat[at.number]), *part.shape[len(at.shape) :])


def read_steps(table: Table, leaves: list[Leaf], ids: NDArray[np.int64]) -> list[NDArray[Any]]:
    """These fields of held steps, which no writer is overwriting."""
    assert table.layout is not None
    plan = Plan(table, table.layout, Snapshot(table.ring), ids.shape, 1)
    parts = plan.read(leaves, plan.ids)
    plan.shown = parts
    block = Block(plan)
    block.ids[:] = ids
    plan.fill(block)
    return block.shown
