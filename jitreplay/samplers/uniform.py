"""Every servable step is equally likely."""

from dataclasses import dataclass

import numpy as np

from jitreplay.checks import flag, settle
from jitreplay.kernels import uniform
from jitreplay.ring import Held, Ids
from jitreplay.samplers.base import Floats, Sampler, SamplerState
from jitreplay.samplers.masses import MassState
from jitreplay.storage import Arrays


@dataclass(frozen=True)
class Uniform(Sampler):
    """Every step is equally likely. With `replace=False` a batch holds no step twice."""

    replace: bool = True

    def __post_init__(self) -> None:
        settle(self, replace=flag("replace", self.replace))

    @property
    def distinct(self) -> bool:
        return not self.replace

    def start(self, held: Held, arrays: Arrays, rng: Ids) -> SamplerState:
        return _UniformState(held, arrays, rng, self.replace)


class _UniformState(SamplerState):
    """Draws by arithmetic where every step can be served, and otherwise from a tree of ones and zeros."""

    def __init__(self, held: Held, arrays: Arrays, rng: Ids, replace: bool) -> None:
        super().__init__(held, arrays, rng)
        self._replace = replace
        self._table = np.empty(0, np.int64)
        self.regate()

    def regate(self) -> None:
        self._gated = None
        if self.held.gated:
            self._gated = MassState(self.held, self.held.derived, self.rng, replace=self._replace, stratified=False)
            self._gated.catch_up()

    clear = regate

    def catch_up(self) -> None:
        if self._gated is not None:
            self._gated.catch_up()

    def totals(self) -> tuple[float, float, float]:
        return float(len(self.held) if self._gated is None else self._gated.tree.total[0]), 0.0, 0.0

    def draw(self, ids: Ids, masses: Floats, size: int) -> int:
        if self._gated is not None:
            return self._gated.draw(ids, masses, size)
        if self._replace:
            drawn = uniform.draw(self.held.seen, self.rng, ids)
        else:
            if len(self._table) != 4 << size.bit_length():
                self._table = np.empty(4 << size.bit_length(), np.int64)
            drawn = uniform.draw_distinct(self.held.seen, self.rng, ids, size, self._table)
        if not drawn:
            raise self.too_few(size)
        return len(ids)
