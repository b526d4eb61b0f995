"""A buffer's arguments, checked and in their normal forms."""

from dataclasses import dataclass
from typing import Any

from jitreplay.engine.pacing import RateLimit
from jitreplay.fields.declaring import declare
from jitreplay.fields.specs import Ends
from jitreplay.samplers.base import Sampler, check_sampler
from jitreplay.storage import Storage
from jitreplay.table.ring import MAX_ENVS
from jitreplay.utils.checks import check_bool, check_instance, check_int, device_name, set_frozen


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
        check_sampler(self.sampler)
        check_instance("ends", self.ends, Ends, "Ends(terminated='done', truncated=None)")
        check_instance("storage", self.storage, Storage, "Heap()")
        device_name(self.device)
        if self.rate_limit is not None:
            check_instance("rate_limit", self.rate_limit, RateLimit, "RateLimit(8, 1000, 2000)")
        set_frozen(self, num_envs=None if self.num_envs is None else check_int("num_envs", self.num_envs, 1, MAX_ENVS))
        set_frozen(self, capacity=-(-check_int("capacity", self.capacity, 1, 2**62) // self.envs) * self.envs)
        set_frozen(self, fields=declare({} if self.fields is None else self.fields))
        set_frozen(self, track_coverage=check_bool("track_coverage", self.track_coverage))

    @property
    def envs(self) -> int:
        return self.num_envs or 1
