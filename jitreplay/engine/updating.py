"""Take new priorities back from a learner, where no shortcut has."""

from typing import Any

import numpy as np

from jitreplay.delivery.fetching import to_host
from jitreplay.engine.reader import Reader
from jitreplay.engine.shortcuts import decline
from jitreplay.fields.intake import address, notice_torch
from jitreplay.kernels.priorities import Update, read_update
from jitreplay.kernels.reading import UpdateJob
from jitreplay.utils.arrays import Ids
from jitreplay.utils.commits import commit, set_items
from jitreplay.utils.priorities import check_errors, to_update_arrays

_MOST_UPDATED = 2**16  # ids for which an update's room is kept


def update(reader: Reader, ids: Any, errors: Any) -> None:
    notice_torch()
    ids, errors = to_update_arrays(*to_host(ids, errors))
    with reader.lock:
        if reader.successor is not None:
            update(reader.successor, ids, errors)
            return
        if reader.version[0] != reader.followed[0]:
            reader.catch_up()
        room = reader.update_room
        if room is None or len(ids) > len(room.slots):
            room = _new_room(reader, np.zeros(1, np.int64), len(ids))
            if len(ids) <= _MOST_UPDATED:
                reader.update_room, reader.update_at_once = room, decline
        if reader.update_at_once is decline and (binder := reader.binder()) is not None:
            reader.update_at_once = binder.bind_update(_room_for_kernel(reader))
        room.stale[:] = reader.stale
        kept = read_update(reader.snapshot.cursors, room, address(ids), address(errors), True, len(ids))
        if kept < 0:
            reader.snapshot.issued(ids)
            check_errors(errors, reader.largest_priority)
            raise AssertionError("the kernel refused an update that has no fault")
        commit(*reader.state.updating(room.slots, room.values, kept), set_items(reader.stale, ..., room.stale))


def update_job(reader: Reader) -> UpdateJob | None:
    """What a kernel needs to do a whole update, if one can. The reader's lock is held."""
    reader.catch_up()
    binder = reader.binder()
    return None if binder is None else binder.update_job(_room_for_kernel(reader))


def _room_for_kernel(reader: Reader) -> Update:
    """A kernel that does a whole update counts the stale ids in the reader's own count."""
    return _new_room(reader, reader.stale, 0 if reader.update_room is None else len(reader.update_room.slots))


def _new_room(reader: Reader, stale: Ids, count: int) -> Update:
    count = 1 << (count - 1).bit_length()  # so that sizes that vary soon all fit
    return Update(slots=np.empty(count, np.int64), values=np.empty(count), stale=stale, limit=reader.largest_priority)
