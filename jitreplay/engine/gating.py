"""The calls that choose which steps a reader may draw."""

import itertools
from functools import partial
from typing import Any

import numpy as np

from jitreplay.engine.reader import Reader
from jitreplay.kernels.gates import EXCLUDED, STALE
from jitreplay.samplers import Epochs, Fifo, Sampler, SamplerState
from jitreplay.samplers.bans import Handover
from jitreplay.samplers.expiry import Expire, check_version
from jitreplay.table.halves import EVERYTHING, Half, split_episodes
from jitreplay.utils.commits import Change, commit


def exclude(reader: Reader, ids: Any) -> None:
    _change_bans(reader, ids, added=EXCLUDED)


def include(reader: Reader, ids: Any) -> None:
    _change_bans(reader, ids, removed=EXCLUDED)


def _change_bans(reader: Reader, ids: Any, *, added: int = 0, removed: int = 0) -> None:
    with reader.lock:
        reader = reader.latest()
        reader.catch_up()
        ids = reader.snapshot.issued(ids).ravel()
        ids = ids[reader.snapshot.holds(ids)]
        if removed:
            ids = ids[reader.state.is_excluded(ids)]
        if len(ids):
            state, changes = reader.gating()
            commit(*changes, *state.banning(reader.table.ring.slots_of(ids), added, removed))


def advance(reader: Reader, version: Any) -> None:
    version = check_version("version", version)
    with reader.lock:
        if reader.expire is None or reader.expire.field is None:
            raise ValueError("advance() needs a field to go by, as with expire=Expire(field='version', lag=4)")
        reader = reader.latest()
        reader.catch_up()
        state, _ = reader.gating()
        if state.bans.version is not None and version < state.bans.version:
            raise ValueError(f"versions only rise, but {version} is below the present one, {state.bans.version}")
        commit(*state.advancing(version))


def split(reader: Reader, fraction: Any, seed: Any) -> tuple[Half, Half]:
    reader.table.keep.require_order("split()")

    def find_halves() -> tuple[Half, Half]:
        reader.catch_up()
        return split_episodes(reader.snapshot, reader.half or EVERYTHING, fraction, seed)

    return reader.unedited(find_halves)


def stats_of(reader: Reader) -> dict[str, Any]:
    """Those of a reader's gates. Its lock is held."""
    reader.catch_up()
    return reader.state.stats()


def handover_of(reader: Reader) -> Handover | None:
    return reader.bans.hand_over() if reader.is_gated and reader.bans is not None else None


def start_from(reader: Reader, handover: Handover) -> None:
    """Give a new reader another's exclusions, and what it can use of that one's version."""
    exclude(reader, handover.excluded)
    ours, theirs = reader.expire, handover.expire
    if handover.version is None or ours is None or theirs is None or ours.field != theirs.field:
        return
    advance(reader, handover.version)
    if ours.lag == theirs.lag:
        _change_bans(reader, handover.stale, added=STALE)


def uses_steps_up(sampler: Sampler, expire: Expire | None) -> bool:
    return isinstance(sampler, Fifo) or (expire is not None and expire.uses is not None)


def rehearse(reader: Reader, counts: list[int]) -> None:
    """Wait as batches of these sizes would, and raise if they would. Nothing is drawn."""
    sampler = reader.sampler
    if not uses_steps_up(sampler, reader.expire):
        counts = [max(counts)]
    elif isinstance(sampler, Fifo) or not (sampler.distinct or isinstance(sampler, Epochs)):
        counts = [sum(counts)]
    reader.wait_to_sample(max(counts))
    with reader.lock:
        reader = reader.latest()
        reader.catch_up()
        reader.state.journal.run(partial(_draw_in_vain, reader.state, sorted(counts)))


def _draw_in_vain(state: SamplerState, counts: list[int]) -> tuple[None, list[Change]]:
    state.journal.note(state.rng)
    ids, masses, drawn = np.empty(sum(counts), np.int64), np.empty(sum(counts)), 0
    for stop in itertools.accumulate(counts):
        while drawn < stop:  # a pass's last batch may be short
            drawn += state.draw_beside(ids[:drawn], ids[drawn:stop], masses[drawn:stop], stop - drawn)
    state.journal.take_back()
    return None, []
