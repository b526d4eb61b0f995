"""How a buffer is cut into shards: which env lives where, and which samplers survive the cut."""

from dataclasses import dataclass
from typing import Any

from jitreplay.delivery.tags import SHARD
from jitreplay.engine.pacing import RateLimit
from jitreplay.fields.declaring import complete, declare
from jitreplay.fields.specs import Ends
from jitreplay.samplers import Epochs, Prioritized, Ranked, Sampler, Uniform
from jitreplay.table.ring import MAX_ENVS
from jitreplay.utils.checks import check_float, check_instance, check_int, set_frozen

MAX_SHARDS = SHARD.limit

#: The seconds between a writer's signs of life, and those of silence after which another may take its rings.
HEARTBEAT, LEASE = 1.0, 10.0
#: The first and the longest pause, in seconds, of a call that a rate limit holds back. Each look costs a call.
PAUSES = 4e-3, 0.05


@dataclass(frozen=True)
class Spec:
    """What the learner, shards and writers all know. Env e is env `e // num_shards` of shard `e % num_shards`."""

    capacity: int
    fields: Any
    num_shards: int
    num_envs: int
    sampler: Sampler
    ends: Ends
    rate_limit: RateLimit | None
    block: int
    flush_after: float
    has_views: bool = False

    def __post_init__(self) -> None:
        check_sampler(self.sampler)
        if self.rate_limit is not None:
            check_instance("rate_limit", self.rate_limit, RateLimit, "RateLimit(8, 1000, 2000)")
        fields = complete(declare({} if self.fields is None else self.fields))
        if not fields:
            raise ValueError("other processes need to know the fields: declare all of them with fields= or from_env()")
        set_frozen(self, fields=fields, num_envs=check_int("num_envs", self.num_envs, 1, MAX_ENVS))
        set_frozen(self, num_shards=check_int("num_shards", self.num_shards, 1, MAX_SHARDS))
        if self.num_shards > self.num_envs:
            raise ValueError(
                f"each env's ring lives on one shard, so num_shards={self.num_shards} needs at least as many envs, "
                f"not num_envs={self.num_envs}"
            )
        capacity = check_int("capacity", self.capacity, 1, 2**62)
        set_frozen(self, capacity=capacity + -capacity % self.num_envs)  # rounded up to whole rings
        set_frozen(self, block=check_int("block", self.block))
        set_frozen(self, flush_after=check_float("flush_after", self.flush_after, 1e-3, LEASE / 2))

    def envs_on(self, shard: int) -> int:
        return len(range(shard, self.num_envs, self.num_shards))

    def capacity_of(self, shard: int) -> int:
        return self.capacity // self.num_envs * self.envs_on(shard)

    @property
    def largest_priority(self) -> float:
        return self.sampler.largest_priority(self.capacity)

    @property
    def stratified(self) -> bool:
        return isinstance(self.sampler, Prioritized) and self.sampler.stratified is not False


def check_sampler(sampler: Any) -> None:
    check_instance("sampler", sampler, Sampler, "Prioritized()")
    if (type(sampler) is Uniform and sampler.over == "steps") or (type(sampler) is Prioritized and sampler.replace):
        return
    reasons: dict[type, str] = {
        Prioritized: "without replacement, each draw changes the shards' shares of the next",
        Uniform: "a shard's share of a batch goes by its steps, not its episodes",
        Ranked: "a shard knows only the ranks among its own steps",
        Epochs: "a pass would lose the batches that were fetched ahead and dropped",
    }
    reason = reasons.get(type(sampler), "its draws aren't known to follow the shards' total masses")
    raise ValueError(f"{sampler} can't be sharded: {reason}. Use Uniform() or Prioritized().")
