"""A reader's views at work: the plan that they make of each shape of batch, and the pools of those plans."""

from jitreplay.delivery import BlockPool, BlockPools, Delivery
from jitreplay.delivery.pool import rounded_up
from jitreplay.kernels.compiler.tasks import Task
from jitreplay.table.plan import Plan
from jitreplay.table.snapshot import Snapshot
from jitreplay.table.table import Table
from jitreplay.utils.arrays import Ids
from jitreplay.utils.commits import Change, set_attributes
from jitreplay.views import View, ViewState

Shape = tuple[int, ...]

_MOST_ROUNDED = 2**24  # bytes of a block that is made larger than its batch


class Planner:
    """It is replaced when the views change, unless `retuning` can take the change.

    Args:
        kept: States to go on with, by their view. The other views are started.

    Attributes:
        pools: Those of the delivery.
        needs_python: Whether a plan has turned out to have a step that is no task.
        host_pools: Blocks that the host fills alone, whatever the delivery.
    """

    def __init__(
        self,
        table: Table,
        snapshot: Snapshot,
        delivery: Delivery,
        views: tuple[View, ...],
        rng: Ids,
        kept: dict[type, ViewState],
    ) -> None:
        self._table, self._snapshot, self._delivery = table, snapshot, delivery
        self.views = views
        self.states = {
            type(view): kept.get(type(view)) or view.start_in(view.setting(views, table.ends), snapshot, rng)
            for view in sorted(views, key=lambda view: view.stage)
        }
        self.followers: tuple[Task, ...] = sum((state.followers for state in self.states.values()), ())
        self.needs_python = False
        self.pools, self.host_pools = BlockPools(), BlockPools()

    def retuning(self, views: tuple[View, ...]) -> list[Change] | None:
        """What takes other options for one of the views, if every plan can stay as it is."""
        if list(map(type, views)) != list(map(type, self.views)) or self.states_for(views) is None:
            return None
        changed = [new for old, new in zip(self.views, views, strict=True) if new != old]
        if not changed:
            return [set_attributes(self, views=views)]
        change = self.states[type(changed[0])].retuning(changed[0]) if len(changed) == 1 else None
        return None if change is None else [change, set_attributes(self, views=views)]

    def states_for(self, views: tuple[View, ...]) -> dict[type, ViewState] | None:
        """The states that other views can go on with, or None if what follows the rings has to start again."""
        ours, theirs = (
            {type(view): (view, view.setting(each, self._table.ends)) for view in each if view.follows_rings}
            for each in (self.views, views)
        )
        return {kind: self.states[kind] for kind in ours} if ours == theirs else None

    def new_plan(self, shape: Shape) -> Plan:
        """A plan that is yet to be finished."""
        table = self._table
        assert table.layout is not None
        horizon = min(max((view.horizon for view in self.views), default=1), table.capacity // table.ring.envs)
        plan = Plan(table, table.layout, self._snapshot, shape, horizon)
        for state in self.states.values():
            state.edit(plan)
        return plan

    def pool(self, shape: Shape) -> BlockPool:
        pool = self.pools.get(shape)
        if pool is None:
            pool = self._delivery.new_pool(self.new_plan(shape))
            self.needs_python = pool.plan.fills() is None
        return pool

    def host_pool(self, shape: Shape) -> BlockPool:
        return self.host_pools.get(shape) or BlockPool(self.new_plan(shape).finish())

    def numpy_pool(self, shape: Shape) -> BlockPool:
        """A new pool that a kernel can fill, whatever the delivery."""
        return Delivery().new_pool(self.new_plan(shape))

    def roomy_pool(self, shape: Shape) -> BlockPool:
        """The pool that a kernel will choose for this shape.

        Once a batch size has outgrown a pool, the next has a power of two, so that sizes that vary need few pools.
        """
        if (pool := self.pools.serving(shape)) is not None:
            return pool
        outgrown = self.pools.serving((-(-shape[0] // 2), *shape[1:]))
        if outgrown is not None and 4 * outgrown.plan.nbytes <= _MOST_ROUNDED:
            return self.pool(rounded_up(shape))
        return self.pool(shape)
