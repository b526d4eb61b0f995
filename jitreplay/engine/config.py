"""A buffer's arguments, checked and in their normal forms."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from jitreplay.engine.pacing import RateLimit
from jitreplay.fields.declaring import declare
from jitreplay.fields.specs import Ends
from jitreplay.samplers.base import Sampler, check_sampler
from jitreplay.samplers.custom import CustomSampler
from jitreplay.samplers.expiry import Expire
from jitreplay.samplers.fifo import blocks
from jitreplay.storage import Storage
from jitreplay.table.keeping import Best, Keep, Newest, Reservoir
from jitreplay.table.ring import MAX_ENVS
from jitreplay.utils.arrays import Ids
from jitreplay.utils.checks import check_bool, check_instance, check_int, device_name, set_frozen
from jitreplay.utils.messages import describe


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
    expire: Expire | None = None
    keep: Keep = Newest()

    def __post_init__(self) -> None:
        check_sampler(self.sampler)
        check_instance("ends", self.ends, Ends, "Ends(terminated='done', truncated=None)")
        check_instance("storage", self.storage, Storage, "Heap()")
        device_name(self.device)
        if self.rate_limit is not None:
            check_instance("rate_limit", self.rate_limit, RateLimit, "RateLimit(8, 1000, 2000)")
        if self.expire is not None:
            check_instance("expire", self.expire, Expire, "Expire(uses=2)")
        if type(self.keep) not in (Newest, Reservoir, Best):
            raise TypeError(f"keep must be Newest(), Reservoir() or Best(field), not {describe(self.keep)}")
        if isinstance(self.sampler, CustomSampler) or self.sampler.needs_order:
            self.keep.require_order(self.sampler)
        if blocks(self.sampler) and self.rate_limit is not None:
            raise ValueError("Fifo(block=True) takes the place of a rate_limit, so pass only one of them")
        set_frozen(self, num_envs=None if self.num_envs is None else check_int("num_envs", self.num_envs, 1, MAX_ENVS))
        set_frozen(self, capacity=-(-check_int("capacity", self.capacity, 1, 2**62) // self.rings) * self.rings)
        set_frozen(self, fields=declare({} if self.fields is None else self.fields))
        set_frozen(self, track_coverage=check_bool("track_coverage", self.track_coverage))

    @property
    def envs(self) -> int:
        return self.num_envs or 1

    @property
    def choices(self) -> dict[str, Any]:
        """`expire` and `keep`, where they aren't the defaults."""
        options = {"expire": self.expire, "keep": self.keep}
        return {name: value for name, value in options.items() if value not in (None, Newest())}

    @property
    def every_env(self) -> Ids:
        """Their numbers, with no axis if values have none."""
        envs = np.arange(self.envs, dtype=np.int64)
        return envs if self.num_envs else envs.reshape(())

    @property
    def rings(self) -> int:
        """One for each env, or one bag for all."""
        return self.envs if self.keep.keeps_order else 1
