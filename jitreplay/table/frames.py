"""The pool behind a `Frames` field and its `next_` twin."""

import contextlib
import inspect
import warnings

import numpy as np
from numpy.typing import NDArray

from jitreplay.fields.layout import Layout, Leaf
from jitreplay.kernels import frames as kernels
from jitreplay.kernels.codec import HASH_BITS, SLACK
from jitreplay.kernels.compiler.decorators import preload
from jitreplay.kernels.compiler.tasks import Task, new_task
from jitreplay.kernels.frames import (
    GRANTED,
    HAS_WARNED,
    HEADER,
    STATE_WORDS,
    TOUCHED,
    PoolMemory,
    Scratch,
    Stacks,
    StoreJob,
)
from jitreplay.kernels.rows import Rows
from jitreplay.kernels.threads import on_two_threads, without_gil
from jitreplay.storage import Arrays, aligned_zeros
from jitreplay.table.ring import id_slices
from jitreplay.utils.arrays import Ids
from jitreplay.utils.memory import TooLargeError
from jitreplay.utils.nests import label
from jitreplay.utils.ranges import Ranges, intersect_ranges, merge_ranges
from jitreplay.utils.stored import CheckpointError, check_stored

_GRANT = 2**25  # bytes that a pool may grow by between two looks at the free memory
_AHEAD = 64  # a ring secures one part in so many of its frames ahead
_COMPRESSION = 8  # frames in a chunk, for that estimate
_LARGE_GATHER = 2**20  # bytes; below this, waking a second thread costs more than it saves
_UNCACHED = 2**23  # bytes; below this, writing past the caches only slows the batch's first use
_PIECE = 2**19  # the most bytes that a thread gathers at a time
_PIECES = 12  # the fewest that a shared gather is cut into, so that neither thread waits long for the other
_HUGE_RING = 2**27  # from here, the huge page that each ring leaves half used is under 2%


def expected_bytes(leaves: list[Leaf]) -> int:
    """What the check that a buffer fits counts for each step: one frame, or none if it is compressed."""
    frames = leaves[0].frames
    return 0 if frames is None or frames.compress else leaves[0].field.nbytes // frames.stack


class FramePool:
    """Has addresses for frames that never repeat. Only the chunks in use take room, and nothing moves.

    Attributes:
        may_outgrow_its_mapping: Whether other processes may write chunks that this one must `map_used` to read.
    """

    def __init__(self, arrays: Arrays, name: str, rows: Rows, layout: Layout, leaves: list[Leaf]) -> None:
        frames, envs = leaves[0].frames, rows.ring.envs
        assert frames is not None
        self.name, self.leaves, self._grant = name, leaves, arrays.grant
        self.is_compressed = frames.compress
        self._count = count = len(leaves) * frames.stack
        runs, _, piece = leaves[0].stack_shape
        size = runs * piece
        # Each reference of a ring's rows, and of the step being written, may pin a chunk of its own.
        chunks = (rows.ring.slots // envs + 1) * count + 1
        chunk = 2 * (size + HEADER) if frames.compress else size
        is_huge = expected_bytes(leaves) * rows.ring.slots // envs >= _HUGE_RING
        self._reservation = reservation = arrays.reserve(
            f"{name}.data", envs * chunks * chunk + size + 2 * SLACK, run=chunks * chunk, huge=is_huge
        )
        self.may_outgrow_its_mapping = reservation.needs_mapping and arrays.outlives_process
        share = rows.ring.slots // envs // _AHEAD // (_COMPRESSION if frames.compress else 1)
        self._ahead = min(share, _GRANT // chunk) + count  # chunks
        self.memory = PoolMemory(
            rows=rows,
            offsets=np.array([leaf.offset for leaf in leaves], np.int64),
            stack=frames.stack,
            runs=runs,
            piece=piece,
            size=size,
            chunk=chunk,
            chunks=chunks,
            data=reservation.data,
            used=arrays.new(f"{name}.used", envs),
            mapped=np.full(envs, 0 if reservation.needs_mapping else chunks - 1, np.int64),
            secured=np.full(envs, 0 if reservation.needs_securing else chunks - 1, np.int64),
            users=arrays.scratch(f"{name}.users", envs * chunks, sparse=True),
            free=arrays.scratch(f"{name}.free", envs * chunks, sparse=True),
            state=arrays.scratch(f"{name}.state", envs * STATE_WORDS),
            previous=arrays.scratch(f"{name}.previous", envs * count),
            recent=arrays.scratch(f"{name}.recent", envs * (count + 1) * (size + SLACK) * frames.compress, np.uint8),
            zeros=aligned_zeros(size + SLACK),
            totals=arrays.scratch(f"{name}.totals", 3),
        )
        self._job = StoreJob(
            pool=self.memory,
            scratch=self._new_scratch(count + 1),
            leaves=np.array([list(layout.leaves).index(leaf.path) for leaf in leaves], np.int64),
            limits=np.array([0, count == 1], np.int64),
        )
        reservation.map(label(leaves[0].path), 0, chunk)  # the frame of zeros

    def _new_scratch(self, frames: int) -> Scratch:
        return Scratch(
            refs=np.zeros(2 * self._count + 1, np.int64),
            frames=aligned_zeros(frames * (self.memory.size + SLACK)),
            labels=np.zeros(frames, np.int64),
            table=np.zeros(2**HASH_BITS, np.int32),
        )

    @property
    def nbytes(self) -> int:
        return int(self.memory.used.sum()) * (self.memory.chunk + 8)

    def require_room(self, sources: Ids, steps: int, lanes: Ids) -> None:
        """Refuse the steps of a `StepSink.append` if there might not be the room for their frames."""
        most, limits = kernels.bytes_after(self._job, steps * len(lanes)), self._job.limits
        if most > limits[GRANTED]:
            needed = min(most, len(self.memory.data)) - int(self.memory.totals[TOUCHED])
            limits[GRANTED] = most + self._grant(self._adding, needed, _GRANT)
        if kernels.lacks_chunks(self.memory, steps, lanes):
            envs, wanted = lanes[lanes >= 0], self._chunks_after(sources, steps, lanes)
            short = wanted > self.memory.secured[envs]
            self._secure(self._adding, envs[short], wanted[short])
            with contextlib.suppress(TooLargeError):
                self._secure(self._adding, envs[short], np.minimum(wanted[short] + self._ahead, self.memory.chunks - 1))

    @property
    def _adding(self) -> str:
        return f"adding to {label(self.leaves[0].path)}"

    def _chunks_after(self, sources: Ids, steps: int, lanes: Ids) -> Ids:
        """The most chunks that each lane's ring can have used after these steps. Many steps are read to find out."""
        pool, most, found = self.memory, steps * self._count, []
        frames = aligned_zeros(2 * self._count * (pool.size + SLACK)) if most > self._ahead else None
        for lane, env in enumerate(lanes.tolist()):
            if env >= 0:
                if frames is not None:
                    most = kernels.count_new_frames(self._job, frames, sources, steps, lane, len(lanes))
                found.append(kernels.chunks_after(pool, env, most))
        return np.array(found, np.int64)

    def _secure(self, what: str, envs: Ids, counts: Ids) -> None:
        """Take the room for so many chunks of each of these rings."""
        pool = self.memory
        new = np.maximum(counts - np.maximum(pool.secured[envs], pool.used[envs]), 0)
        if new.any():
            self._reservation.require(what, int(new.sum()) * pool.chunk)
        for env, count in zip(envs.tolist(), counts.tolist(), strict=True):
            if count > pool.secured[env]:
                self._map(what, env, count)
                start, stop = self._bytes_of(env, int(pool.secured[env]), count)
                self._reservation.secure(what, start, stop + min(SLACK, pool.chunk))  # no further ring's frames
                pool.secured[env] = count

    def _map(self, what: str, env: int, count: int) -> None:
        pool = self.memory
        if count > (mapped := int(pool.mapped[env])):
            start, stop = self._bytes_of(env, mapped, count)
            self._reservation.map(what, start, stop + pool.size + 2 * SLACK)  # as far as a torn reference can lead
            np.maximum.at(pool.mapped, env, count)  # in one step, since another thread may have gone further

    def _bytes_of(self, env: int, known: int, count: int) -> tuple[int, int]:
        """Where a ring's chunks lie, from the number `known` to the number `count`."""
        pool = self.memory
        return (env * pool.chunks + known) * pool.chunk, (env * pool.chunks + count + 1) * pool.chunk

    def secure_used(self) -> None:
        """Take the room for the chunks that a checkpoint says are in use."""
        self._secure(f"loading {label(self.leaves[0].path)}", np.arange(len(self.memory.used)), self.memory.used)

    def map_used(self) -> None:
        """Make every chunk that is in use by now readable."""
        pool = self.memory
        for env in np.flatnonzero(pool.used > pool.mapped).tolist():
            self._map(f"reading {label(self.leaves[0].path)}", env, int(pool.used[env]))

    def zero_unmapped(self, chunks: Ids) -> None:
        """Replace the numbers of chunks that can't be read, as torn references give, with that of the zeros."""
        if self._reservation.needs_mapping:
            self.map_used()
            envs, within = np.divmod(chunks, self.memory.chunks)
            chunks[(within == 0) | (within > self.memory.mapped[envs])] = 0

    def check(self) -> None:
        """Refuse counts, from a file, that would lead outside the pool."""
        check_stored(f"{self.name}.used", self.memory.used, 0, self.memory.chunks - 1)

    def recount(self, envs: NDArray[np.int64]) -> None:
        """Take over these rings' chunks from whoever wrote them."""
        for env in envs.tolist():
            if not kernels.recount(self.memory, env):
                raise CheckpointError(f"a step of env {env} refers to a frame that '{self.name}.data' doesn't hold")

    def chunks_of(self, slots: NDArray[np.int64]) -> NDArray[np.int64]:
        """The chunks that these rows refer to, in order. A row that is being overwritten may add others."""
        pool, rows = self.memory, self.memory.rows
        shape, strides = (rows.ring.slots, pool.stack), (rows.width, 8)
        refs = [np.ndarray(shape, np.int64, rows.data, leaf.offset, strides)[slots] for leaf in self.leaves]
        chunks = np.sort(np.concatenate(refs, axis=1) // pool.chunk, axis=None)
        chunks = chunks[(np.diff(chunks, prepend=0) > 0) & (chunks > 0) & (chunks < len(pool.users))]
        self.zero_unmapped(chunks)
        return chunks[chunks > 0]

    def ranges_to_save(self, firsts: Ids, ends: Ids) -> dict[str, Ranges]:
        """The chunks that the steps from each env's first id to its end refer to."""
        starts, stops, size = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)], self.memory.chunk
        for ids in id_slices(firsts, ends, 2**18 // self.memory.stack):
            chunks = self.chunks_of(self.memory.rows.ring.slots_of(ids))
            some_starts, some_stops = merge_ranges(chunks * size, (chunks + 1) * size, SLACK)
            starts.append(some_starts)
            stops.append(some_stops)
        ranges = merge_ranges(np.concatenate(starts), np.concatenate(stops))
        if self._reservation.needs_securing:  # merging may have bridged a gap that has no pages
            pool = self.memory
            zeroth, counts = np.arange(len(pool.used)) * pool.chunks, np.minimum(pool.used, pool.mapped)
            ranges = intersect_ranges(ranges, ((zeroth + 1) * size, (zeroth + 1 + counts) * size))
        return {f"{self.name}.data": ranges}

    def store_task(self) -> Task:
        """Its part of `AppendJob.stores`."""
        return new_task(kernels.store_compressed if self.is_compressed else kernels.store_plain, self._job)

    def doubt_task(self) -> Task:
        """Its part of `AddJob.doubts`: whether `require_room` or the warning may have anything to do."""
        if self._reservation.needs_securing:
            preload(kernels.count_new_frames)
        return new_task(kernels.doubts_store, self._job)

    def warn_once_if_nothing_overlaps(self) -> None:
        if kernels.needs_warning(self._job, 0):
            self._job.limits[HAS_WARNED] = 1
            warnings.warn(
                f"the frames of {label(self.leaves[0].path)} don't overlap from one step to the next, so they take "
                f"up to {self._count} times the memory. Check stack= and axis=, and add each env's steps in order.",
                stacklevel=_outside_the_package(),
            )

    def gather_task(self, places: NDArray[np.int64], count: int, nbytes: int) -> Task:
        """What gathers `count` items into the block of `nbytes` at an address. `places` is `Stacks`' three arrays."""
        pool, (offsets, ids, outs) = self.memory, places
        item_bytes = len(offsets) * pool.stack * pool.size
        gather = kernels.gather_compressed if self.is_compressed else kernels.gather_plain
        own, other = (
            Stacks(
                pool=pool,
                scratch=self._new_scratch(2 * pool.stack + self._count + 2 if self.is_compressed else 0),
                offsets=offsets,
                ids=ids,
                outs=outs,
                count=count,
                nbytes=nbytes,
                streaming=count * item_bytes >= _UNCACHED,
            )
            for _ in range(2)
        )
        if count * item_bytes >= _LARGE_GATHER:
            piece = min(-(-_PIECE // item_bytes), -(-count // _PIECES))
            return on_two_threads(new_task(gather, own), new_task(gather, other), piece)
        return without_gil(new_task(gather, own))


def _outside_the_package() -> int:
    """The stack level of the user's call."""
    frame, level = inspect.currentframe(), 0
    while frame is not None and frame.f_globals.get("__name__", "").startswith("jitreplay."):
        frame, level = frame.f_back, level + 1
    return level
