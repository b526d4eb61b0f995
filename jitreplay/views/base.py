"""The contract between a buffer's reader and its views."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from jitreplay.fields.layout import Layout
from jitreplay.fields.specs import Ends, Field, is_flag
from jitreplay.kernels.compiler.tasks import Task
from jitreplay.kernels.goals import EpisodeBounds
from jitreplay.kernels.intrinsics.numbers import code_of
from jitreplay.table.plan import Plan
from jitreplay.table.snapshot import Snapshot
from jitreplay.table.table import Table
from jitreplay.utils.arrays import Ids
from jitreplay.utils.commits import Change
from jitreplay.utils.messages import describe

_DONE_NAMES = ("done", "dones", "terminal", "terminals", "is_terminal", "terminated")


class View(ABC):
    """A choice of what to read: a frozen dataclass with no state, so that one can serve many buffers."""

    #: Views edit a plan in this order, whatever order the user lists them in. The package's own take 0 to 3.
    stage: ClassVar[int] = 4
    #: Whether its options include functions. A checkpoint then holds only its name, and otherwise its options too.
    holds_code: ClassVar[bool] = False
    #: Whether its state has followers. A change of other views alone leaves those, and the sampler, as they are.
    follows_rings: ClassVar[bool] = False

    @property
    def horizon(self) -> int:
        """How many rewards from each shown step on it reads."""
        return 1

    @property
    def needs_order(self) -> bool:
        """Whether it reads other steps than the drawn one, which a bag doesn't have."""
        return True

    @property
    def adds(self) -> tuple[str, ...]:
        """The keys that it adds to a batch, which no field may have."""
        return ()

    @property
    def may_be_stored(self) -> tuple[str, ...]:
        """Those of `adds` that a field may have all the same."""
        return ()

    @property
    def narrows(self) -> tuple[str, ...]:
        """The fields that it shows at fewer steps than the rest, which no other view may rewrite."""
        return ()

    def check_ring(self, steps: int) -> None:  # noqa: B027
        """Refuse rings of this many steps, if they are too short."""

    def check_beside(self, other: "View", layout: Layout | None, ends: Ends) -> None:  # noqa: B027
        """Refuse another view that it can't work with."""

    def setting(self, views: Sequence["View"], ends: Ends) -> Any:
        """What its state needs to know of the other views. It starts again when that changes."""
        return None

    def start_in(self, setting: Any, snapshot: Snapshot, rng: Ids) -> "ViewState":
        """`start`, for a view that has a `setting`."""
        return self.start(snapshot, rng)

    @abstractmethod
    def rewrites(self, layout: Layout, ends: Ends) -> set[str]:
        """The fields whose values it changes. It refuses a layout that lacks what it needs.

        Another view may rewrite the same field. `Plan.read` gives the stored values, so to build on that view's, add a
        step to `Plan.after_gather`.
        """

    @abstractmethod
    def start(self, snapshot: Snapshot, rng: Ids) -> "ViewState":
        """Make the state for one buffer. It must follow from the rings alone, and lives in `snapshot.derived`.

        `rng` is the reader's random stream, which is saved, for the helpers of `kernels/random.py`.
        """


class ViewState(ABC):
    #: Tasks that take in the steps that arrived and the episodes that were cut.
    followers: tuple[Task, ...] = ()

    @abstractmethod
    def edit(self, plan: Plan) -> None:
        """Add its parts and steps to a plan."""

    def retuning(self, view: Any) -> Change | None:
        """What takes the options of another view of its kind, if the plans that it has edited can stay as they are."""
        return None

    def stats(self) -> dict[str, Any]:
        return {}


def new_episode_bounds(snapshot: Snapshot, name: str) -> EpisodeBounds:
    """How far each step lies from its episode's ends, once the kernel `index_episodes` has followed the rings."""
    return EpisodeBounds(
        cursors=snapshot.cursors,
        behind=snapshot.derived.new(f"{name}.behind", snapshot.ring.slots, np.int32, per_step=True),
        ahead=snapshot.derived.new(f"{name}.ahead", snapshot.ring.slots, np.int32, per_step=True),
        indexed=np.zeros(snapshot.ring.envs, np.int64),
    )


def as_views(views: Any) -> tuple[View, ...]:
    """A user's view or views as a tuple, with one of each kind."""
    views = (views,) if isinstance(views, View) else views
    if not isinstance(views, tuple | list) or not all(isinstance(view, View) for view in views):
        raise TypeError(f"views must be a list such as [NStep(3, gamma=0.99)], not {describe(views)}")
    if len({type(view) for view in views}) < len(views):
        raise ValueError(f"views can hold only one of each kind, not {[type(view).__name__ for view in views]}")
    return tuple(views)


def check_views(given: Any, table: Table, layout: Layout | None) -> tuple[View, ...]:
    """A user's views as a tuple, if they work with each other and with the fields, where those are known."""
    views = as_views(given)
    for view in views:
        view.check_ring(table.capacity // table.ring.envs)
        if view.needs_order:
            table.keep.require_order(type(view).__name__ if view.holds_code else view)
        for other in views:
            view.check_beside(other, layout, table.ends)
        if taken := (layout.nest if layout else table.declared).keys() & (set(view.adds) - set(view.may_be_stored)):
            name = min(taken)
            raise ValueError(f"{type(view).__name__} sets batch.{name}, so no field can be named {name!r}: rename it")
    if views and layout is not None:
        check_flags(type(views[0]).__name__, layout, table.ends)
        rewritten = {name: view for view in views for name in view.rewrites(layout, table.ends)}
        if clashes := rewritten.keys() & [name for view in views for name in view.narrows]:
            name = min(clashes)
            raise ValueError(
                f"field {name!r} can't be in first_only, since {type(rewritten[name]).__name__} rewrites it"
            )
    return views


def check_flags(view: str, layout: Layout, ends: Ends) -> None:
    names = [name for name in (ends.terminated, ends.truncated) if name is not None]
    for name in names:
        if name not in layout.nest:
            terminated = next((n for n in (ends.terminated, *_DONE_NAMES) if n in layout.nest), None)
            truncated = ends.truncated if ends.truncated in layout.nest else None
            more = ", per_agent=True" if ends.per_agent else ""
            line = f"Ends(terminated={terminated!r}, truncated={truncated!r}{more})".replace("'", '"')
            raise ValueError(
                f"{view} must know where episodes end, but there is no field {name!r} among {list(layout.nest)}. "
                f"Add it, or say which flags there are, as in ends=jr.{line}. "
                "A flag named as terminated stops bootstrapping, so keep time limits out of it if you can."
            )
        if not is_flag(spec := layout.nest[name], ends.per_agent):
            advice = ". For one flag per agent, pass ends=jr.Ends(per_agent=True)." if is_flag(spec, True) else ""
            raise ValueError(f"{view} needs field {name!r} to be one flag a step, not {spec}{advice}")


def require_real(view: str, name: str, spec: Any) -> Field:
    if not isinstance(spec, Field) or spec.dtype.kind not in "biuf" or not code_of(spec.dtype):
        found = "there is none" if spec is None else f"it is {spec}"
        raise ValueError(f"{view} needs a field {name!r} of real numbers, but {found}")
    return spec
