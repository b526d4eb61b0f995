"""A buffer's arguments, checked and in their normal forms."""

from dataclasses import dataclass
from typing import Any

from jitreplay.checks import device_name, flag, require, settle, whole
from jitreplay.fields import Ends, declare
from jitreplay.pacing import RateLimit
from jitreplay.ring import MAX_ENVS
from jitreplay.samplers import Sampler
from jitreplay.storage import Storage


@dataclass(frozen=True)
class Config:
    """See `ReplayBuffer`. The views and the arguments of the delivery are checked by the parts that take them."""

    capacity: Any
    fields: Any
    num_envs: int | None
    sampler: Sampler
    views: Any
    ends: Ends
    storage: Storage
    device: Any
    transfer: str
    output: str
    seed: int | None
    track_coverage: bool
    rate_limit: RateLimit | None

    def __post_init__(self) -> None:
        require("sampler", self.sampler, Sampler, "Prioritized()")
        self.sampler._check()
        require("ends", self.ends, Ends, "Ends(terminated='done', truncated=None)")
        require("storage", self.storage, Storage, "Heap()")
        device_name(self.device)
        if self.rate_limit is not None:
            require("rate_limit", self.rate_limit, RateLimit, "RateLimit(8, 1000, 2000)")
        settle(self, num_envs=None if self.num_envs is None else whole("num_envs", self.num_envs, 1, MAX_ENVS))
        settle(self, capacity=-(-whole("capacity", self.capacity, 1, 2**62) // self.envs) * self.envs)
        settle(self, fields=declare({} if self.fields is None else self.fields))
        settle(self, track_coverage=flag("track_coverage", self.track_coverage))

    @property
    def envs(self) -> int:
        return self.num_envs or 1
