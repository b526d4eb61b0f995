"""What one reader knows of each step, and which steps that keeps from being drawn."""

from dataclasses import dataclass

from tests.naive.views import Viewer


@dataclass
class Standing:
    priority: float | None  # None until it is given one
    first_mass: float  # its mass under Prioritized until then
    is_excluded: bool = False
    is_stale: bool = False
    is_used_up: bool = False
    is_dequeued: bool = False
    uses: int = 0
    shown: int = 0  # times, in any place of a window

    @property
    def is_expired(self):
        return self.is_stale or self.is_used_up


class Gates(Viewer):
    def __init__(self, store, views, sides, expire):
        super().__init__(store, views, sides)
        self.expire, self.version = expire, None
        self.standings = {}  # by id, for each of its steps

    @property
    def most_uses(self):
        return self.expire and self.expire.uses

    @property
    def version_field(self):
        return self.expire and self.expire.field

    def forget(self, steps):
        for step in steps:
            self.standings.pop(step.id, None)

    def set_excluded(self, ids, is_excluded):
        for id_ in self.standings.keys() & ids:
            self.standings[id_].is_excluded = is_excluded

    def advance(self, version):
        self.version = version
        self.expire_steps()

    def expire_steps(self):
        for step in self.held().values():
            self.expire_step(step)

    def expire_step(self, step):
        standing = self.standings[step.id]
        if self.most_uses:
            standing.is_used_up |= standing.uses >= self.most_uses
        if self.version_field and self.version is not None:
            standing.is_stale |= float(step.values[self.version_field]) < self.version - self.expire.lag

    def is_servable(self, step):
        standing = self.standings[step.id]
        return not (standing.is_excluded or standing.is_expired or standing.is_dequeued) and bool(self.window(step))

    def servable(self):
        return [step for step in self.held().values() if self.is_servable(step)]

    def included(self):
        return [step for step in self.held().values() if not self.standings[step.id].is_excluded]
