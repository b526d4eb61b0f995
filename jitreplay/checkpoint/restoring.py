"""Make a buffer's parts from a checkpoint: as they were, or with other arguments."""

import sys
from dataclasses import dataclass, fields, replace
from numbers import Real
from typing import Any

import numpy as np

from jitreplay.checkpoint.manifest import CheckpointSource, Manifest, shapes_of
from jitreplay.checkpoint.moving import move_priorities, move_steps
from jitreplay.checkpoint.queue import QUEUE
from jitreplay.engine.config import Config
from jitreplay.engine.description import CodeStandIn, Description
from jitreplay.engine.parts import Parts, build_parts
from jitreplay.fields.declaring import declare
from jitreplay.fields.specs import Ends
from jitreplay.samplers import Sampler, Uniform
from jitreplay.samplers.custom import Candidates, CustomSampler
from jitreplay.storage import Arrays, Heap, Mapped, Storage, aligned_zeros
from jitreplay.storage.files import require_posix
from jitreplay.table.keeping import Keep
from jitreplay.table.ring import drop_unkept_priorities
from jitreplay.utils.arrays import Ids
from jitreplay.utils.checks import check_bool, check_choice
from jitreplay.utils.commits import finish
from jitreplay.utils.memory import require_memory
from jitreplay.utils.messages import describe
from jitreplay.utils.progress import Progress
from jitreplay.utils.ranges import merge_ranges, size_of_ranges
from jitreplay.utils.stored import CheckpointError, as_checkpoint_error


class _BorrowedArrays(Arrays):
    in_memory = False

    def require(self, what: str, steps: int, bookkeeping: int) -> None:
        require_memory(f"the bookkeeping of {what}", bookkeeping, "Load it with sampler=Uniform().")


@dataclass(frozen=True)
class _Borrowed(Storage):
    """The heap, for a buffer whose steps stay in a checkpoint's files."""

    def open(self) -> Arrays:
        return _BorrowedArrays()


def restore(
    source: CheckpointSource, overrides: dict[str, Any], progress: Progress, *, mmap: bool, open_episodes: str
) -> Parts:
    check_choice("open_episodes", open_episodes, "auto", "continue", "cut")
    stored = source.manifest.description
    config = _overridden(stored, overrides)
    if check_bool("mmap", mmap):
        require_posix("mmap=True")
        if config.capacity != stored.config.capacity or config.storage != Heap():
            raise ValueError("mmap=True leaves the steps in the checkpoint, so it takes no other capacity or storage")
        config = replace(config, storage=_Borrowed())

    def build(arrays: Arrays) -> Parts:
        parts = Parts(config, arrays, is_complete=stored.complete, is_gated=stored.is_gated)
        if config.capacity != stored.config.capacity:
            work = sum(file.size for file in source.manifest.files)
            progress.expect(work)
            move_steps(peek(source, config, progress, check_all=True), parts, progress, work)
        else:
            _fill(source, parts, progress, mapped=mmap, check_all=not mmap)
            if config.sampler.prioritized and not stored.is_continued_by(config.sampler):
                move_priorities(peek(source, config, Progress(), check_all=False).reader, parts.reader)
        if mmap:
            source.defer_checks(parts)
        parts.reader.reseed(config.seed)
        parts.reader.assign_beta(stored.beta_under(config.sampler))
        return parts.begin(open_episodes)

    return build_parts(config, build)


def replace_content(parts: Parts, source: CheckpointSource, open_episodes: str) -> Parts:
    """New parts with the arguments of these, which count as closed if their folder had to be emptied for that."""
    if parts.lent:
        raise ValueError(
            "load_state_dict() would leave this buffer's writers and readers behind, so call it before them"
        )
    own = vars(parts.config) | {"fields": parts.table.nest, "views": parts.reader.views, "seed": None}
    storage = storage_to_replace(parts)

    def into(storage: Storage) -> Parts:
        return restore(source, own | {"storage": storage}, Progress(), mmap=False, open_episodes=open_episodes)

    def erase() -> None:
        if not parts.closed:
            parts.table.arrays.erase()
        parts.close()

    with parts.reader.lock:
        parts.reader.delivery.free_device_memory()
    if isinstance(storage, Mapped):  # its folder has room for one buffer only
        into(Heap())
        finish(erase)
    return into(storage)


def storage_to_replace(parts: Parts) -> Storage:
    """Where the parts that replace these are made."""
    storage = parts.config.storage
    if isinstance(storage, Mapped):
        return Mapped(storage.path)
    return Heap() if isinstance(storage, _Borrowed) else storage


def peek(source: CheckpointSource, like: Config | None, progress: Progress, *, check_all: bool) -> Parts:
    """The stored buffer with no views and with numpy output, mapped if it can be. `like` may have a sampler for it."""
    stored = source.manifest.description
    sampler = _stored_sampler(source.manifest, like)
    mapped = sys.platform != "win32"
    plain = {"views": (), "device": "cpu", "transfer": "auto", "output": "numpy", "rate_limit": None}
    config = replace(stored.config, sampler=sampler, storage=_Borrowed() if mapped else Heap(), **plain)  # type: ignore[arg-type]
    parts = Parts(config, config.storage.open(), is_complete=stored.complete, is_gated=stored.is_gated)
    _fill(source, parts, progress, mapped=mapped, check_all=check_all)
    return parts.begin()


def _stored_sampler(manifest: Manifest, like: Config | None) -> Sampler:
    """The stored sampler, or if that was code, one that can read what `like` needs of its arrays."""
    saved = manifest.description.config.sampler
    if not isinstance(saved, CodeStandIn):
        return saved
    if like is not None and manifest.description.is_continued_by(like.sampler):
        return like.sampler
    if like is not None and saved.had_priorities and "custom.priorities" in manifest.arrays:
        namesake: Sampler = type(saved.kind, (_PriorityKeeper,), {})()
        return namesake
    return Uniform()


class _PriorityKeeper(CustomSampler):
    """Reads the priorities that a user's sampler of the same class name left."""

    prioritized = True

    def masses(self, steps: Candidates, ids: Ids) -> Any:
        return np.ones(len(ids))


def _overridden(stored: Description, overrides: dict[str, Any]) -> Config:
    names = [field.name for field in fields(Config)]
    unknown = [name for name in overrides if name not in names]
    if unknown:
        raise TypeError(
            f"load() has no argument {unknown[0]!r}. It takes mmap, open_episodes, progress and {', '.join(names)}."
        )
    for name in ("num_envs", "ends", "keep"):
        saved = getattr(stored.config, name)
        value = overrides.get(name, saved)
        if not isinstance(value, Ends | Keep | Real | None) or value != saved:
            raise ValueError(f"the buffer was saved with {name}={saved!r}, which can't be changed to {describe(value)}")
    if "views" not in overrides and any(isinstance(view, CodeStandIn) for view in stored.config.views):
        views = ", ".join(map(repr, stored.config.views))
        raise ValueError(f"a checkpoint holds no code, so pass the views again: views=[{views}], or views=[] for none")
    given = declare({} if overrides.get("fields") is None else overrides["fields"])
    nest = stored.fields_under(given) if stored.complete else stored.config.fields | given
    if "output" in overrides and check_choice("output", overrides["output"], "torch", "numpy") == "numpy":
        overrides = {"device": "cpu", "transfer": "auto"} | overrides
    config = replace(replace(stored.config, **overrides), fields=nest)
    if config.capacity != stored.config.capacity:
        config.keep.require_order("a load with another capacity")
    if isinstance(config.storage, Mapped) and config.storage.mode == "open":
        raise ValueError("a checkpoint is loaded into new storage, so Mapped needs mode='create'")
    return config


def _fill(source: CheckpointSource, parts: Parts, progress: Progress, *, mapped: bool, check_all: bool) -> None:
    """Fill the arrays of empty parts that have the stored capacity, and check them."""
    manifest, table, reader = source.manifest, parts.table, parts.reader
    stored = manifest.description
    continues = stored.is_continued_by(reader.sampler)
    with as_checkpoint_error(source.name):
        for log in table.logs.values():
            log.map_stored(manifest.arrays.__contains__)
    wanted = parts.arrays_to_fill(stored, manifest.arrays)
    for name, shape in shapes_of(wanted).items():
        if manifest.arrays.get(name) != shape:
            raise CheckpointError(
                f"{source.name} is invalid: the dtype and bytes of the array {name!r} must be {shape}, "
                f"not {manifest.arrays.get(name)}"
            )
    arrays = {name: array.view(np.uint8) for name, array in wanted.items()}
    draws_alike = stored.draws_like(reader.sampler, reader.views)
    queue = manifest.queue if draws_alike and parts.config.seed is None else None
    if queue is not None:
        arrays[QUEUE] = aligned_zeros(manifest.arrays[QUEUE][1])
    check = set(manifest.arrays if check_all else arrays)
    if mapped and not check_all:
        check -= table.arrays.bulk
    _secure_pieces(source, table.arrays)
    source.fill(arrays, progress, mapped=mapped, check=check)

    with as_checkpoint_error(source.name):
        table.restore()
        if continues and parts.kept.keys() == manifest.arrays.keys() - {QUEUE}:
            source.remember(parts, digest=not mapped)
        reader.restore(sampler=continues, exact=draws_alike and stored.config.expire == reader.expire)
        if queue is not None:
            queue.unpack(arrays[QUEUE], reader)
        if check_all:
            for pool in table.pools:
                pool.recount(parts.writer.lease.envs)
    for pool in table.pools:
        pool.secure_used()
    drop_unkept_priorities(table.ring, manifest.arrays)
    if reader.coverage is not None and not stored.config.track_coverage:
        reader.coverage.begin_late()


def _secure_pieces(source: CheckpointSource, arrays: Arrays) -> None:
    for name, reservation in arrays.reservations.items():
        if reservation.needs_securing:
            pieces = [piece for file in source.manifest.files for piece in file.pieces if piece.array == name]
            starts = np.array([piece.offset for piece in pieces], np.int64)
            starts, stops = merge_ranges(starts, starts + np.array([piece.length for piece in pieces], np.int64), 0)
            what = f"loading the frames of {source.name}"
            reservation.require(what, size_of_ranges((starts, stops)))
            for start, stop in zip(starts.tolist(), stops.tolist(), strict=True):
                reservation.secure(what, start, stop)
