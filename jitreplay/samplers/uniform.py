"""Every servable step is equally likely, or every episode."""

from dataclasses import KW_ONLY, dataclass

import numpy as np

from jitreplay.kernels import episodes, servable, uniform
from jitreplay.kernels.compiler.tasks import Task, new_task
from jitreplay.samplers.base import Sampler, SamplerState, SamplerTasks
from jitreplay.samplers.servable import SetState, new_bits, new_servable_set
from jitreplay.storage import Arrays
from jitreplay.table.snapshot import Snapshot
from jitreplay.utils.arrays import Floats, Ids
from jitreplay.utils.checks import check_bool, check_choice, set_frozen


@dataclass(frozen=True, repr=False)
class Uniform(Sampler):
    """Every step is equally likely.

    Args:
        replace: With False, a batch holds no step twice.
        over: With `"episodes"`, an episode is drawn first, each alike, and then one of its steps or windows.
    """

    replace: bool = True
    _: KW_ONLY
    over: str = "steps"

    def __post_init__(self) -> None:
        set_frozen(self, replace=check_bool("replace", self.replace))
        check_choice("over", self.over, "steps", "episodes")

    def __repr__(self) -> str:
        over = "" if self.over == "steps" else f", over={self.over!r}"
        return f"{type(self).__name__}(replace={self.replace}{over})"

    @property
    def distinct(self) -> bool:
        return not self.replace

    @property
    def needs_order(self) -> bool:  # type: ignore[override]
        return self.over == "episodes"

    def start(self, snapshot: Snapshot, arrays: Arrays, rng: Ids) -> SamplerState:
        return _state_for(self, snapshot)(snapshot, arrays, rng, self)


class _UniformState(SamplerState):
    """Which subclass draws depends on the snapshot, so a copy for other views may be of another subclass."""

    def __init__(self, snapshot: Snapshot, arrays: Arrays, rng: Ids, config: Uniform) -> None:
        super().__init__(snapshot, arrays, rng)
        self._config = config
        self.refresh_gates()

    def copy_for(self, snapshot: Snapshot) -> SamplerState:
        other = self._config.start(snapshot, self.arrays, self.rng)
        other.journal, other.assigned_beta = self.journal, self.assigned_beta
        return other


def _state_for(config: Uniform, snapshot: Snapshot) -> type[_UniformState]:
    if config.over == "episodes":
        return _EpisodesState
    return _ServableState if snapshot.gated else _HeldState


class _HeldState(_UniformState):
    """Draws by arithmetic, since every step can be served."""

    _sized_draw: tuple[int, Task] | None = None

    def totals(self) -> tuple[float, float, float]:
        return float(len(self.snapshot)), 0.0, 0.0

    def tasks(self) -> SamplerTasks:
        return SamplerTasks((), self._new_draw, (), ())

    def _new_draw(self, shape: tuple[int, ...]) -> Task:
        replace = self._config.replace
        table = np.empty(0 if replace else 4 << shape[-1].bit_length(), np.int64)
        job = uniform.UniformDraw(cursors=self.snapshot.cursors, rng=self.rng, table=table)
        return new_task(uniform.draw if replace else uniform.draw_distinct, job)

    def draw(self, ids: Ids, masses: Floats, size: int) -> int:
        if self._sized_draw is None or self._sized_draw[0] != size:
            self._sized_draw = size, self._new_draw((size,))
        if not self._sized_draw[1](ids, masses, size):
            raise self.too_few(size)
        return len(ids)


class _ServableState(_UniformState, SetState):
    """Draws from a set of steps, since views or bans hold some back."""

    def refresh_gates(self) -> None:
        self.steps = new_servable_set(self.snapshot, by_env=False)
        kernel = servable.draw_servable if self.snapshot.has_first_draws else servable.try_for_servable
        if not self._config.replace:
            kernel = servable.draw_distinct_servable
        draw = new_task(kernel, servable.SetDraw(steps=self.steps, rng=self.rng))
        self.follow(servable.follow_servable, self.steps, draw)


class _EpisodesState(_UniformState, SetState):
    """Draws from a set of the episodes that have a servable step, and then among that episode's."""

    def refresh_gates(self) -> None:
        snapshot, ring = self.snapshot, self.snapshot.ring
        self.steps = new_servable_set(snapshot, by_env=True)
        episode_of, sizes, firsts = (
            snapshot.derived.scratch(f"episodes.{name}", ring.slots, np.int32, per_step=True)
            for name in ("places", "sizes", "firsts")
        )
        job = self._episodes = episodes.Episodes(
            steps=self.steps,
            eligible=new_bits(snapshot, "episodes"),
            episode_of=episode_of,
            sizes=sizes,
            firsts=firsts,
            newest=np.zeros(ring.envs, np.int64),
            rng=self.rng,
            is_distinct=not self._config.replace,
        )
        self.follow(episodes.follow_episodes, job, new_task(episodes.draw_by_episode, job))

    def masses(self, ids: Ids) -> Floats:
        job, ring = self._episodes, self.snapshot.ring
        return 1 / job.sizes[ids % ring.envs * self.steps.length + job.episode_of[ring.slots_of(ids)]]
