"""The stress test, a few turns at a time, on one buffer and its readers that last for the whole run."""

import contextlib
import itertools
from collections import Counter
from random import Random
from typing import Any

import jitreplay as jr
from tests.buffer.model.comparing import WrongValues
from tests.soak import stress, stress_choosing, stress_varying
from tests.soak.games import Venue

OPERATIONS = ["rows sampled beside running writers", "writers killed beside a reader", "steps of a steady loop"]
_CHOSEN = "rows sampled beside a writer, from a pool, with uses or from a queue"
_VARYING = "rows sampled beside running writers, with offsets or ragged fields"
OPERATIONS += [_CHOSEN, _VARYING]
_STEADY_STEPS = 100  # in a call of `play`


class Race:
    def __init__(self, venue: Venue, seed: str) -> None:
        self._venue, self._random, self._resources = venue, Random(seed), contextlib.ExitStack()
        self._reader: jr.BufferReader | None = None

    def open(self) -> None:
        keep = self._resources.enter_context
        self._buffer = keep(stress.new_buffer(True, storage=jr.Shared(self._venue.memory)))
        readers = [keep(reader) for reader in stress.new_readers(self._buffer)]
        self._random.shuffle(readers)
        self._readers = itertools.cycle(readers)
        self._steady = keep(self._buffer.reader(views=[jr.NStep(3, 0.5)], seed=0))
        self._buffer.end_episode()  # the first writers would anyway, and this way they find its kernel loaded
        self._actors = keep(contextlib.closing(stress.Actors(self._buffer)))
        self._actors.close()
        contests = [stress_choosing.Contest(kind, self._random, self._venue.memory) for kind in stress_choosing.KINDS]
        self._contests = [keep(contextlib.closing(contest)) for contest in contests]
        contests = [stress_varying.Contest(ragged, self._random, self._venue.memory) for ragged in (False, True)]
        self._varying_contests = [keep(contextlib.closing(contest)) for contest in contests]

    def close(self) -> None:
        self._resources.close()

    def describe(self) -> str:
        return "the race" + ("" if self._reader is None else f": {self._reader!r} and {self._reader.views}")

    def laps(self) -> int:
        return self._buffer.stats()["added"] // self._buffer.capacity

    def play(self, turns: int) -> None:
        self._race(turns)
        self._train()
        self._hold(self._contests, _CHOSEN)
        self._hold(self._varying_contests, _VARYING)

    def _race(self, turns: int) -> None:
        """The writers run only during this call."""
        found: Counter[str] = Counter()
        self._actors.start()
        for _ in range(turns):
            self._reader = next(self._readers)
            if self._random.randrange(stress.LIFE) == 0:
                self._actors.replace(self._random.randrange(len(stress.CREWS)))
                found["kills"] += 1
            self._check(self._reader, 3, found)
            stress.forget_rare_shapes(self._reader)
        self._actors.close()
        self._venue.counts["rows sampled beside running writers"] += found["rows"]
        self._venue.counts["writers killed beside a reader"] += found["kills"] + len(stress.CREWS)

    def _train(self) -> None:
        """Sample and update with views that never change, so that nothing frees what those calls may leak."""
        self._reader = self._steady
        self._check(self._steady, _STEADY_STEPS, Counter())
        self._venue.counts["steps of a steady loop"] += _STEADY_STEPS

    def _hold(self, contests: list[Any], operation: str) -> None:
        self._reader = None
        found: Counter[str] = Counter()
        for contest in contests:
            contest.play(found)
        if faults := stress_choosing.faults_in(found):
            raise WrongValues(f"beside a running writer: {faults}", sum(faults.values()))
        self._venue.counts[operation] += found["rows"]
        self._venue.counts["writers killed beside a reader"] += found["kills"]

    def _check(self, reader: jr.BufferReader, samples: int, found: Counter[str]) -> None:
        for _ in range(samples):
            stress.check_a_sample(reader, stress.BATCH, self._buffer, self._actors, found)
        if found["faulty rows"]:
            raise WrongValues(f"rows were torn or mixed: {dict(found)}", found["faulty rows"])
