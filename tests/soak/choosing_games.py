"""Games that also choose what is drawn and what is kept, and have further readers."""

import itertools
from typing import Any

import jitreplay as jr
from tests.buffer.model.choosing import ChoosingMachine
from tests.buffer.model.learner import Learner
from tests.buffer.model.options import ALL_SAMPLERS, POOL_SAMPLERS, POOLS, some_expire
from tests.soak.games import Game, LongGame, Venue

OPERATIONS = ["exclusions", "inclusions", "advances", "splits", "resizes", "loads with another expiry"]
FEATURES = [
    *("Fifo", "a Fifo that blocks", "Uniform over episodes", "CustomSampler", "Expire by uses", "Expire by a field"),
    *("Reservoir", "Reservoir per label", "Best", "a further reader", "a half"),
]
_GATES = {"exclude": 3, "include": 3, "advance": 3}
_POOL_SAMPLERS = list(itertools.chain(*POOL_SAMPLERS.values()))


class _Choosing(Game, ChoosingMachine):
    writes, local_moves = Game.writes | _GATES, Game.local_moves | _GATES
    moves = Game.moves | _GATES | {"new_reader": 1.5, "split": 2.5, "set_beta": 0.5}

    def begin(self, *arguments: Any, **options: Any) -> None:
        self.choose_options()
        super().begin(*arguments, **options)
        self.is_shared = self.storage is not jr.Heap

    def impossible_moves(self) -> set[str]:
        impossible = super().impossible_moves()
        impossible |= {"kill_writers", "resize"} if self.keep else set()
        impossible |= {"kill_writers"} if self.model.blocks else set()
        return impossible | (set() if self.model.expire else {"change_expire"})

    def features(self, learner: Learner) -> list[str]:
        model = learner.model
        has = {
            "a Fifo that blocks": model.blocks,
            "Uniform over episodes": getattr(model.sampler, "over", None) == "episodes",
            "CustomSampler": isinstance(model.sampler, jr.CustomSampler),
            "Expire by uses": model.most_uses,
            "Expire by a field": model.version_field,
            type(self.keep).__name__: self.keep,
            "Reservoir per label": getattr(self.keep, "per", None),
            "a further reader": learner.twin is None,
            "a half": model.sides,
        }
        return super().features(learner) + [name for name, is_so in has.items() if is_so]

    def adopt(self, reader: jr.BufferReader, model: Any, tracks: bool) -> None:
        super().adopt(reader, model, tracks)
        self.counts["splits"] += bool(model.sides and model.sides[-1][1])

    def load(self) -> None:
        self.close_readers()
        super().load()

    def close(self) -> None:
        self.close_readers()
        super().close()


class ChoosingGame(_Choosing):
    """Games take each sampler and each pool in turn, by their `number`."""

    moves = _Choosing.moves | {"resize": 1.5, "change_expire": 0.7}

    def __init__(self, venue: Venue, seed: str, number: int) -> None:
        super().__init__(venue, seed)
        kinds = [(samplers, [None]) for samplers in ALL_SAMPLERS.values()]
        kinds += [(_POOL_SAMPLERS, pools) for pools in POOLS.values()]
        self.samplers, self.pools = kinds[number % len(kinds)]

    def may_have_agents(self) -> bool:
        return jr.Best("reward") not in self.pools

    def resume(self) -> None:
        super().resume()
        self.has_sent, self.is_shared = False, self.storage is not jr.Heap and not self.is_mmap

    def replace_buffer(self, buffer: jr.ReplayBuffer) -> None:
        super().replace_buffer(buffer)
        self.storage, self.is_mmap = jr.Heap, False

    def kill_writers(self) -> None:
        self.has_sent = True  # the writers' handles, to forked processes
        super().kill_writers()

    def resize(self) -> None:
        capacity = self.store.capacity
        super().resize()
        self.counts["resizes"] += self.store.capacity != capacity

    def change_expire(self) -> None:
        super().change_expire()
        self.counts["loads with another expiry"] += 1


class LongChoosingGame(_Choosing, LongGame):
    def some_expire(self) -> Any:
        return some_expire(self.random, True, True)

    def run_laps(self) -> None:
        self.world.version += 1
        super().run_laps()

    def rest(self) -> None:
        self.close_readers()
        super().rest()
