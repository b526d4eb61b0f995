"""An endless, resumable order over a fixed set of scenarios."""

import hashlib
import secrets
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitreplay.kernels.uniform import permute
from jitreplay.utils.assignments import WatchedOptions
from jitreplay.utils.checks import check_int
from jitreplay.utils.memory import require_memory
from jitreplay.utils.messages import describe

_MAX_SEED = 2**128


class Scenarios(Iterator[int], WatchedOptions):
    """Gives each scenario of a shard once per pass, in a new order each pass, without end.

    Threads may share one, but a copy in another process repeats it. A pass's order takes 8 bytes for each scenario of
    the shard.

    Args:
        count: The scenarios are the numbers from 0 to `count - 1`. It is at most 2**31 - 1.
        shard: `(i, n)` takes the scenarios i, i + n, i + 2n, ... So n shards are disjoint and complete, whatever their
            seeds. Each needs at least one scenario.
        seed: Repeats the orders, on any machine and any version of numpy. To go on after a restart, and not start over,
            use `state_dict` or pickle.
    """

    def __init__(self, count: int, *, shard: tuple[int, int] = (0, 1), seed: int | None = None) -> None:
        self._count = check_int("count", count)
        self._shard = index, shards = _checked_shard("shard", shard)
        if shards > self._count:
            raise ValueError(f"{self._count:,} scenarios can't fill {shards:,} shards: each needs at least one")
        self._size = len(range(index, self._count, shards))
        require_memory(f"an order of {self._size:,} scenarios", 8 * self._size, "Split them into more shards.")
        # A JSON reader that keeps numbers as doubles holds 53 bits.
        self._seed = secrets.randbits(53) if seed is None else check_int("seed", seed, 0, _MAX_SEED)
        self._given = 0
        self._latest: tuple[tuple[int, int], NDArray[np.int64]] | None = None
        self._lock = threading.RLock()

    def _options_in_force(self) -> dict[str, Any]:
        return {"count": self._count, "shard": self._shard, "seed": self._seed}

    @property
    def count(self) -> int:
        """The scenarios in all shards."""
        return self._count

    @property
    def shard(self) -> tuple[int, int]:
        """`(i, n)`, for the i-th of n shards."""
        return self._shard

    def __next__(self) -> int:
        """The next scenario, which then counts as seen, whether or not its episode is finished."""
        with self._lock:
            passes, position = divmod(self._given, self._size)
            scenario = int(self._order(passes)[position])
            self._given += 1
            return scenario

    def _members(self) -> NDArray[np.int64]:
        return np.arange(self._shard[0], self._count, self._shard[1], dtype=np.int64)

    def _order(self, number: int) -> NDArray[np.int64]:
        """A pass's order. Saved states rely on it following from the seed, the shard and the pass's number alone."""
        if self._latest is None or self._latest[0] != (self._seed, number):
            order = self._members()
            permute(np.array([_stable_hash(self._seed, *self._shard, number)], np.int64), order)
            # The first two rise and fall by turns, so not even a tiny shard has one order twice in a row.
            if len(order) > 1 and (order[0] < order[1]) == (_stable_hash(self._seed, *self._shard) + number) % 2:
                order[[0, 1]] = order[[1, 0]]
            self._latest = (self._seed, number), order
        return self._latest[1]

    def coverage(self) -> dict[str, Any]:
        """The shard's `scenarios`, how many are `seen` and `unseen`, the `fraction` seen, whole `passes`, `given`."""
        given, size = self._given, self._size
        seen = min(given, size)
        counts = {"scenarios": size, "seen": seen, "unseen": size - seen}
        return counts | {"fraction": seen / size, "passes": given // size, "given": given}

    def counts(self) -> NDArray[np.int64]:
        """How often each of the `count` scenarios was given. It is 0 outside the shard, so shards' counts add up."""
        require_memory(f"a count for each of {self._count:,} scenarios", 8 * self._count, "Use coverage().")
        counts = np.zeros(self._count, np.int64)
        with self._lock:
            passes, position = divmod(self._given, self._size)
            counts[self._shard[0] :: self._shard[1]] = passes
            counts[self._order(passes)[:position]] += 1
        return counts

    def seen(self) -> NDArray[np.int64]:
        """The shard's scenarios that were given at least once, in rising order."""
        with self._lock:
            return np.sort(self._order(0)[: self._given]) if self._given < self._size else self._members()

    def unseen(self) -> NDArray[np.int64]:
        """The shard's scenarios that were never given, in rising order."""
        with self._lock:
            return np.sort(self._order(0)[self._given :]) if self._given < self._size else np.zeros(0, np.int64)

    def state_dict(self) -> dict[str, Any]:
        """The whole state, as a few integers that JSON can hold."""
        with self._lock:
            return {"count": self._count, "shard": list(self._shard), "seed": self._seed, "given": self._given}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from where a state was taken. Its seed replaces this one's.

        Args:
            state: What `state_dict()` returned, with the same count and shard.
        """
        if not isinstance(state, Mapping) or set(state) != {"count", "shard", "seed", "given"}:
            raise ValueError(f"the state must come from Scenarios.state_dict(), but is {describe(state)}")
        count = check_int("the state's count", state["count"])
        shard = _checked_shard("the state's shard", state["shard"])
        if (count, shard) != (self._count, self._shard):
            raise ValueError(
                f"the state is of shard {shard} of {count:,} scenarios, but this is shard {self._shard} of "
                f"{self._count:,}. Pass the count and shard that it was saved with."
            )
        seed = check_int("the state's seed", state["seed"], 0, _MAX_SEED)
        given = check_int("the state's given", state["given"], 0, 2**62)
        with self._lock:
            vars(self).update(_seed=seed, _given=given)

    def __getstate__(self) -> dict[str, Any]:
        return self.state_dict()

    def __setstate__(self, state: dict[str, Any]) -> None:
        Scenarios.__init__(self, state["count"], shard=state["shard"], seed=0)
        self.load_state_dict(state)

    def __repr__(self) -> str:
        given = self._given
        passes, position = divmod(given, self._size)
        shard = "" if self._shard[1] == 1 else f", shard {self._shard} of {self._count:,}"
        seen = f"{min(given, self._size):,} of {self._size:,} seen"
        return f"<Scenarios{shard}: {seen}, {position:,} into pass {passes + 1:,}>"


def _checked_shard(name: str, shard: Any) -> tuple[int, int]:
    if not isinstance(shard, tuple | list) or len(shard) != 2:
        raise TypeError(f"{name} must be a pair (i, n), for the i-th of n shards from 0, not {describe(shard)}")
    shards = check_int(f"n in {name} (i, n)", shard[1])
    return check_int(f"i in {name} (i, n)", shard[0], 0, shards - 1), shards


def _stable_hash(*numbers: int) -> int:
    """An int64 that depends on all the numbers, and is the same on every machine and in every version of numpy."""
    digest = hashlib.sha256(" ".join(map(str, numbers)).encode()).digest()
    return int.from_bytes(digest[:8], "little", signed=True)
