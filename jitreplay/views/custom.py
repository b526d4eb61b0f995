"""Views that users write in plain numpy. Whatever they return is checked before a kernel sees it."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from jitreplay.fields.declaring import RESERVED_NAMES
from jitreplay.fields.layout import Layout, Leaf
from jitreplay.fields.ragged import decode, new_ragged
from jitreplay.fields.specs import Ends, Text
from jitreplay.kernels.compiler.tasks import new_task
from jitreplay.kernels.goals import EpisodeBounds, index_episodes
from jitreplay.kernels.intrinsics.numbers import code_of
from jitreplay.table.plan import Block, Part, Plan
from jitreplay.table.snapshot import Snapshot
from jitreplay.utils import nests
from jitreplay.utils.arrays import Ids, to_array, to_int_array
from jitreplay.utils.checks import check_names
from jitreplay.utils.commits import TakenBackError
from jitreplay.utils.messages import describe
from jitreplay.views.base import View, ViewState, new_episode_bounds

_RESERVED_ATTRIBUTES = [name for name in vars(View) if not name.startswith("_")]
_ROUNDS = 16  # of random steps that may be the other half's, before the half's own are listed
_MOST_PLANS = 8


class DrawnSteps:
    """The steps that a sample has drawn, along one axis, and their episodes. It is valid for one call.

    Attributes:
        ids: Their ids.
        before: For each, how many held steps its episode has before it.
        after: How many it has after it. An open episode ends, for now, at its newest step.
    """

    def __init__(self, snapshot: Snapshot, index: EpisodeBounds, ids: Ids, rng: np.random.Generator) -> None:
        self._snapshot, self._rng = snapshot, rng
        ring, cursors = snapshot.ring, snapshot.cursors
        slots, envs = ring.slots_of(ids), ids % ring.envs
        self.ids = ids.copy()
        self.before = np.minimum(index.behind[slots], (ids - cursors.oldest[envs]) // ring.envs)
        self.after = np.where(index.ahead[slots] < 0, snapshot.ages(ids), index.ahead[slots])
        self._own = ids, self.before.copy(), self.after.copy()  # the user may change the attributes in place

    def at(self, offsets: Any) -> Ids:
        """The ids so many steps on from each drawn one, or back, within its episode.

        Args:
            offsets: One integer, or an array with the drawn steps as its first axis. One outside the episode raises.
        """
        try:
            offsets = to_int_array("offsets", offsets)
        except (TypeError, ValueError) as error:
            raise TakenBackError(str(error)) from None
        if offsets.shape[:1] not in ((), (1,), self._own[0].shape):
            raise TakenBackError(f"offsets has shape {offsets.shape}, but {len(self._own[0]):,} steps were drawn")
        ids, before, after = (each.reshape(-1, *[1] * (offsets.ndim - 1)) for each in self._own)
        if ((offsets < -before) | (offsets > after)).any():
            raise TakenBackError(
                "an offset leads outside its episode. Use np.clip(offsets, -drawn.before, drawn.after)."
            )
        shifted: Ids = ids + offsets * self._snapshot.ring.envs
        return shifted

    def random(self) -> Ids:
        """For each drawn step, the id of any held one, each equally likely. In a half of `split`, it is the half's."""
        snapshot, cursors = self._snapshot, self._snapshot.cursors
        ids = np.full(len(self._own[0]), -1)
        for _ in range(_ROUNDS):
            if not len(missing := np.flatnonzero(~snapshot.holds(ids))):
                return ids
            positions = self._rng.integers(cursors.before[-1], size=len(missing))
            envs = np.searchsorted(cursors.before, positions, "right") - 1
            ids[missing] = cursors.oldest[envs] + (positions - cursors.before[envs]) * snapshot.ring.envs
        missing = np.flatnonzero(~snapshot.holds(ids))
        ids[missing] = self._rng.choice(snapshot.ids(), len(missing))
        return ids


class CustomView(View):
    """The base of a view of your own, which needs `choose` and `compute`. Make it a frozen dataclass with no state.

    Both methods work on numpy arrays, with the rows of `sample((k, n))` along one axis. A bad id, or a result of the
    wrong form, raises and changes nothing. If a method itself raises, the stored steps are unharmed, but that draw is
    spent. A class that reuses one of the base's own names, such as `horizon` or `start`, is refused.

    Attributes:
        reads: The top-level fields to read at the steps that it chooses, or None for all.
    """

    holds_code: ClassVar[bool] = True
    follows_rings: ClassVar[bool] = True

    @abstractmethod
    def choose(self, drawn: DrawnSteps, rng: np.random.Generator) -> Mapping[str, Any]:
        """Further steps to read: for names of your choice, ids whose first axis is the drawn steps'. -1 reads zeros.

        Args:
            drawn: The steps that the sampler drew, and their episodes.
            rng: Take every random number from it, so that a seed repeats a run.
        """

    @abstractmethod
    def compute(self, rows: dict[str, Any], chosen: dict[str, dict[str, Any]]) -> Mapping[str, Any]:
        """Columns for the batch, each with the drawn steps as its first axis. One replaces a field of its name.

        Args:
            rows: The batch's fields as the package's views have made them, and `"ids"`. They are read-only.
            chosen: For each name of `choose`, the fields of those steps as they were added, and `"ids"`.
        """

    def check_ring(self, steps: int) -> None:
        for name in _RESERVED_ATTRIBUTES:
            if name in vars(self) or _class_that_defines(self, name) not in (CustomView, View):
                raise TypeError(f"{type(self).__name__}.{name} needs another name: CustomView uses that one itself")

    def rewrites(self, layout: Layout, ends: Ends) -> set[str]:
        _leaves_to_read(self, layout)
        return set()

    def start(self, snapshot: Snapshot, rng: Ids) -> ViewState:
        return _CustomState(self, snapshot, rng)


def _class_that_defines(view: CustomView, name: str) -> type:
    return next(kind for kind in type(view).__mro__ if name in vars(kind))


def _leaves_to_read(view: CustomView, layout: Layout) -> tuple[dict[str, Any], list[Leaf]]:
    given = getattr(view, "reads", None)
    names = layout.nest if given is None else check_names("reads", given)
    if unknown := [name for name in names if name not in layout.nest]:
        raise ValueError(f"{type(view).__name__}.reads names {unknown[0]!r}, but the fields are {list(layout.nest)}")
    nest = {name: layout.nest[name] for name in names}
    return nest, [layout.leaves[path] for path, _ in nests.leaves(nest)]


class _CustomState(ViewState):
    def __init__(self, view: CustomView, snapshot: Snapshot, rng: Ids) -> None:
        self._view, self._snapshot, self._rng = view, snapshot, rng
        self._name = type(view).__name__
        self._index = new_episode_bounds(snapshot, self._name)
        self.followers = (new_task(index_episodes, self._index),)
        self._reading: dict[tuple[int, ...], tuple[Plan, list[Any]]] = {}

    def edit(self, plan: Plan) -> None:
        nest = dict(plan.nest)
        plan.patched |= set(plan.layout.leaves)
        plan.has_columns = True
        plan.after_gather.append(lambda finished: lambda block: self._fill(finished, nest, block))

    def _fill(self, plan: Plan, nest: dict[str, Any], block: Block) -> int:
        """Run the user's two methods on a gathered block. Returns how many steps were overwritten as they were read."""
        rng, count = np.random.default_rng(self._rng.view(np.uint64)), len(block.ids)
        self._rng[0] = rng.integers(2**63)
        drawn = DrawnSteps(self._snapshot, self._index, block.ids.copy(), rng)
        wanted = self._checked("choose", self._view.choose(drawn, rng), count, self._checked_ids)
        chosen, lost = {}, 0
        for name, ids in wanted.items():
            block.further[self._name, name] = ids
            chosen[name], overwritten = self._read(plan, ids)
            lost += overwritten
        rows = nests.fill(nest, (_rows_of(plan, block, path) for path, _ in nests.leaves(nest)))
        columns = self._view.compute(rows | {"ids": block.ids.copy()}, chosen)
        block.columns |= self._checked("compute", columns, count, _checked_column)
        return lost

    def _checked(self, method: str, result: Any, count: int, check: Any) -> dict[str, Any]:
        what = f"{self._name}.{method}()"
        try:
            if not isinstance(result, Mapping) or not all(isinstance(name, str) for name in result):
                raise TypeError(f"it must return a dict of arrays by name, not {describe(result)}")
            checked = {name: check(name, value) for name, value in result.items()}
            for path, array in nests.leaves(checked):
                if array.shape[:1] != (count,):
                    raise ValueError(f"{nests.dotted(path)!r} has shape {array.shape}, but {count:,} steps were drawn")
        except (TypeError, ValueError) as error:
            raise TakenBackError(f"the result of {what} is refused: {error}") from None
        return checked

    def _checked_ids(self, name: str, given: Any) -> Ids:
        ids = self._snapshot.issued(given)
        if len(missing := ids[(ids >= 0) & ~self._snapshot.holds(ids)]):
            raise ValueError(f"{name!r} holds the id {missing[0]}, whose step this reader doesn't hold")
        return ids

    def _read(self, main: Plan, ids: Ids) -> tuple[dict[str, Any], int]:
        """The fields at these ids, and how many of their steps were overwritten meanwhile."""
        nest, leaves = _leaves_to_read(self._view, main.layout)
        if ids.shape not in self._reading:
            plan = Plan(main.table, main.layout, self._snapshot, ids.shape, 1)
            kept = dict(list(self._reading.items())[1 - _MOST_PLANS :])
            self._reading = kept | {ids.shape: (plan, plan.read(leaves, plan.ids))}
        plan, parts = self._reading[ids.shape]
        block = Block(plan)
        block.ids[:] = ids.ravel()
        lost = plan.fill(block)
        values = (_value_of(leaf, block, part, block[part]) for leaf, part in zip(leaves, parts, strict=True))
        return nests.fill(nest, values) | {"ids": ids.copy()}, lost


def _value_of(leaf: Leaf | None, block: Block, part: Part, array: NDArray[Any]) -> Any:
    """A part's array as its field's value, which is more than that if it holds lengths."""
    if leaf is None or leaf.ragged is None:
        return array
    values = new_ragged(block.values[part.number].copy(), array)
    # Text that a writer has torn may be no UTF-8. Its row will be drawn again.
    return decode(values, errors="replace") if isinstance(leaf.ragged, Text) else values


def _rows_of(plan: Plan, block: Block, path: nests.Path) -> Any:
    part = plan.outputs[path]
    array = block.show(part).reshape(len(block.ids), *part.shape[len(plan.shape) :])
    array.flags.writeable = False
    return _value_of(plan.layout.leaves.get(path), block, part, array)


def _checked_column(name: str, value: Any) -> Any:
    if name in RESERVED_NAMES or name.startswith("_"):
        raise ValueError(f"no column can be named {name!r}")

    def check(leaf: Any) -> NDArray[Any]:
        array = np.array(to_array(repr(name), leaf), order="C")
        if not code_of(array.dtype):
            raise TypeError(f"{name!r} must hold numbers, not {array.dtype}")
        return array

    list(nests.leaves(value, (name,)))  # refuses a nest with no end
    return nests.map_leaves(check, value)
