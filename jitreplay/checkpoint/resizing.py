"""Replace a live buffer's parts by those of another capacity, whole or not at all."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from jitreplay.checkpoint.moving import move_steps
from jitreplay.checkpoint.restoring import storage_to_replace
from jitreplay.engine.config import Config
from jitreplay.engine.parts import Parts, build_parts
from jitreplay.storage import Arrays, Mapped
from jitreplay.storage.aside import FilesAside
from jitreplay.storage.claims import READERS
from jitreplay.utils.commits import Change, commit, with_cleanup
from jitreplay.utils.progress import Progress


def resize(old: Parts, capacity: Any, wiring: Callable[[Parts], Change]) -> None:
    """`wiring` gives what puts the new parts in the buffer. Both of the old reader's locks are held.

    The new parts take over those locks, and the old ones pass on each call that was waiting for them.
    """
    table = old.table
    table.keep.require_order("resize()")
    config = replace(
        old.config, capacity=capacity, fields=table.nest, views=old.reader.views, storage=storage_to_replace(old)
    )
    if config.capacity != old.config.capacity:
        table.arrays.claims.alone("resize()", table.ring.envs, lambda: _replace(old, config, wiring))


def _replace(old: Parts, config: Config, wiring: Callable[[Parts], Change]) -> None:
    _require_no_other_reader(old)
    if old.check_source is not None:
        old.check_source(Progress())
    old.reader.delivery.free_device_memory()
    old.writer.lease.release()
    files = FilesAside(Path(config.storage.path)) if isinstance(config.storage, Mapped) else None
    made: list[Parts] = []

    def build(arrays: Arrays) -> Parts:
        arrays.claims.lock = old.table.lock
        made.append(Parts(config, arrays, is_complete=old.table.layout is not None, is_gated=old.reader.is_gated))
        return _fill(old, made[0])

    def move() -> None:
        if files is not None:  # a folder has one buffer, and one owner
            files.set_aside()
            old.table.arrays.claims.disown()
        new = build_parts(config, build)
        commit(wiring(new), *old.reader.giving_way(new.reader), old.writer.giving_way(new.writer))

    def close_unused() -> None:
        if old.reader.successor is not None:
            old.close()
            if files is not None:
                files.discard()
            return
        for new in made:
            new.close()
        if files is not None:
            files.put_back()
            _own_again(old)

    with_cleanup(move, close_unused)


def _fill(old: Parts, new: Parts) -> Parts:
    move_steps(old, new, Progress(), 0)
    new.reader.assign_beta(old.reader.assigned_beta)
    new.begin()
    new.writer.lease.take_place_of(old.writer.lease)
    return new


def _require_no_other_reader(parts: Parts) -> None:
    claims = parts.table.arrays.claims

    def has_other_reader() -> bool:
        claims.leave(READERS, parts.reader)
        return claims.anyone(READERS)

    if not parts.table.arrays.outlives_process:
        return
    if with_cleanup(has_other_reader, lambda: claims.join(READERS, parts.reader)):
        raise ValueError("resize() is refused while another process reads this buffer. Close its readers first.")


def _own_again(parts: Parts) -> None:
    claims = parts.table.arrays.claims
    claims.disown()
    claims.own(parts.table.arrays)
    claims.join(READERS, parts.reader)
