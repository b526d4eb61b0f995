"""Look held steps up, by their ids or their episodes, which draws nothing and counts nothing."""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitreplay.delivery import BlockPool, BlockPools
from jitreplay.delivery.batch import Batch
from jitreplay.engine.planning import Shape
from jitreplay.engine.reader import Reader
from jitreplay.engine.redrawing import MAX_REDRAWS
from jitreplay.engine.shortcuts import Shortcut, decline
from jitreplay.fields import casting
from jitreplay.fields.intake import notice_torch
from jitreplay.fields.layout import Layout
from jitreplay.table.episodes import episode_table
from jitreplay.table.plan import Block, Plan
from jitreplay.table.snapshot import Snapshot
from jitreplay.utils.arrays import Floats, Ids
from jitreplay.utils.checks import check_bool, check_int, check_names
from jitreplay.utils.messages import describe

Names = tuple[str, ...] | None  # None for all

_MOST_GOTTEN = 2**22  # bytes of a `get` whose block is kept
_MOST_GETTERS = 8
_ID_BYTES = 20  # that a block takes for each id, beside the step's values


def held_ids(reader: Reader, grid: bool) -> Ids:
    if grid:
        reader.table.keep.require_order("grid=True")
    with reader.lock:
        reader.catch_up()
        ids = reader.snapshot.ids()
    if not grid:
        return ids
    counts = np.bincount(ids % reader.table.ring.envs, minlength=reader.table.ring.envs)
    if counts.min() != counts.max():
        raise ValueError(f"grid=True needs every env to hold as many steps, but they hold {describe(counts.tolist())}")
    return ids.reshape(len(counts), counts[0]).T.copy()


def newest(reader: Reader, k: Any, env: Any) -> Ids:
    reader.table.keep.require_order("newest()")
    k, envs = check_int("k", k, 0, 2**62), reader.table.ring.envs
    if env is None and envs > 1:
        raise ValueError(f"this buffer has {envs:,} envs, so say whose steps you want, as in newest({k}, env=0)")
    env = 0 if env is None else check_int("env", env, 0, envs - 1)
    with reader.lock:
        reader.catch_up()
        ids = reader.snapshot.newest(k, env)
    if k > (held := len(ids)):
        whose = f"env {env}" if envs > 1 else "the buffer"
        raise ValueError(f"newest() was asked for {k:,} steps, but {whose} holds {held:,}")
    return ids


def masses(reader: Reader, ids: Any) -> Floats:
    with reader.lock:
        reader.catch_up()
        ids = reader.snapshot.issued(ids)
        found, servable = np.zeros(ids.shape), reader.state.snapshot.can_serve(ids)
        found[servable] = reader.state.masses(ids[servable])
        return found


def sample_counts(reader: Reader, ids: Any) -> Ids:
    if reader.coverage is None:
        raise ValueError("sample_counts() needs a buffer made with track_coverage=True")
    with reader.lock:
        reader.catch_up()
        return reader.coverage.counts(reader.snapshot.issued(ids))


def episodes(reader: Reader) -> NDArray[Any]:
    reader.table.keep.require_order("episodes()")

    def read() -> NDArray[Any]:
        reader.catch_up()
        return episode_table(reader.table, reader.snapshot)

    return reader.unedited(read)


def episode(reader: Reader, index: Any) -> Batch:
    reader.table.keep.require_order("episode()")

    def read() -> Batch:
        reader.catch_up()
        return get(reader, reader.episode_index.ids_of(check_int("an episode's number", index, -(2**62), 2**62)))

    return reader.with_table(read)


def get(reader: Reader, ids: Any, fields: Any = None, views: Any = False) -> Batch:
    names, views = None if fields is None else check_names("fields", fields), check_bool("views", views)
    if names is not None:
        with reader.lock:
            getter = reader.getters.get((names, views))
            batch: Batch | None = None if getter is None else getter.at_once(ids)
        if batch is not None:
            return batch
    notice_torch()
    return reader.unedited(partial(_get, reader, ids, names, views))


def _get(reader: Reader, ids: Any, names: Names, views: bool) -> Batch:
    reader.catch_up()
    ids = reader.snapshot.issued(ids)
    _require_held(reader.snapshot, ids)
    if reader.table.layout is None:
        raise reader.state.too_few(0)
    getter = reader.getters.get((names, views)) or _Getter(reader, reader.table.layout, names, views)
    batch = getter.bind_and_get(reader, ids)
    if batch is None:
        batch = getter.get_in_steps(reader, ids)
    reader.getters[names, views] = getter
    if names is None and not views:
        reader.get_at_once = getter.at_once
    elif len(reader.getters) > _MOST_GETTERS:
        del reader.getters[next(key for key in reader.getters if key != (None, False))]
    return batch


class _Getter:
    """The plans and the blocks of one choice of fields, with or without the views. Its reader keeps it.

    Attributes:
        at_once: Its shortcut. With views there is none.
    """

    def __init__(self, reader: Reader, layout: Layout, names: Names, views: bool) -> None:
        self._layout, self._names, self._views = layout, names, views
        self._binder = None if views or names == () or reader.half is not None else reader.new_binder()
        self._pools = BlockPools()
        self._step_bytes = sum(
            leaf.field.nbytes for path, leaf in layout.leaves.items() if names is None or path[0] in names
        )
        self._reads_ragged = any(names is None or leaf.path[0] in names for leaf in layout.ragged)
        self.at_once: Shortcut = decline

    def _plan(self, reader: Reader, shape: Shape) -> Plan:
        """A plan that is yet to be finished."""
        if self._views:
            reader.accept(self._layout)  # a second reader had no say in the fields
            plan = reader.planner.new_plan(shape)
        else:
            plan = Plan(reader.table, self._layout, reader.snapshot, shape, 1)
        plan.names = self._names
        if self._names is not None and not plan.has_columns:  # whose names are known only once they are computed
            casting.match(dict.fromkeys(plan.nest), dict.fromkeys(self._names), partial=True)
            plan.nest = {name: plan.nest[name] for name in self._names}
            if not plan.after_gather:  # which may need any field
                plan.sources = {path: at for path, at in plan.sources.items() if path[0] in plan.nest}
        return plan

    def bind_and_get(self, reader: Reader, ids: Ids) -> Batch | None:
        is_small = 0 < ids.size * (self._step_bytes + _ID_BYTES) <= _MOST_GOTTEN
        if self._binder is None or not reader.delivery.fills_in_place or ids.ndim not in (1, 2) or not is_small:
            return None
        if any(pool.may_outgrow_its_mapping for pool in reader.table.pools) or self._reads_ragged:
            return None
        self.at_once = self._binder.bind_get(
            ids.shape, lambda shape: reader.delivery.new_pool(self._plan(reader, shape))
        )
        return self.at_once(ids)

    def get_in_steps(self, reader: Reader, ids: Ids) -> Batch:
        plan, block = self._take_block(reader, ids.shape)
        in_use = block.owner  # noqa: F841 (so that a view's function, or a handler, isn't given this block)
        block.ids[:] = ids.ravel()
        if not ids.size:  # which no step is run for
            block.values = {
                part.number: np.zeros((0, *entry.shape), entry.dtype) for part, entry in plan.ragged.items()
            }
        for _ in range(MAX_REDRAWS):
            _require_held(reader.snapshot, ids)  # again, since a shortcut that declined has moved the snapshot
            if self._views:
                _require_servable(reader, plan.snapshot, ids)
            if not ids.size or not reader.keeping_the_stream(partial(plan.fill, block)):
                return reader.delivery.deliver(plan, block, False)
            reader.catch_up()
        raise RuntimeError(f"writers overwrote the steps around these {MAX_REDRAWS} times in a row. Get newer ones.")

    def _take_block(self, reader: Reader, shape: Shape) -> tuple[Plan, Block]:
        """One that the host fills alone, whatever the delivery."""
        pool = self._pools.get(shape) or BlockPool(self._plan(reader, shape).finish())
        return pool.plan, self._pools.take(pool) if pool.plan.nbytes <= _MOST_GOTTEN else Block(pool.plan)


def _require_held(snapshot: Snapshot, ids: Ids) -> None:
    missing = ids[~snapshot.holds(ids)]
    if len(missing) and missing[0] < 0:
        raise ValueError("the id -1 is no step")
    if len(missing):
        elsewhere = ", or belongs to the other half" if len(snapshot.own) else ""
        raise ValueError(f"the step with id {missing[0]} has left the buffer{elsewhere}")


def _require_servable(reader: Reader, of_views: Snapshot, ids: Ids) -> None:
    refused = ids[~of_views.can_serve(ids)]
    if len(refused):
        views = ", ".join(map(str, reader.views))
        raise ValueError(
            f"the step with id {refused[0]} can't be served under {views}. Get it with views=False, or choose another."
        )
