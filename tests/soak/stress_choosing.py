"""Sample beside a writer in another process, under `Reservoir`, `Best`, a limit on uses and a `Fifo` that blocks.

Every value follows from its step's number. Writers are killed and replaced, and each goes on from the count of steps
added. A pool is cleared now and then, since a reservoir soon takes hardly any step.
"""

import argparse
import contextlib
import os
import time
from collections import Counter
from collections.abc import Iterator
from random import Random
from typing import Any

import numpy as np

import jitreplay as jr
from tests.soak import children, stress, stress_varying

CAPACITY, BATCH, USES = 96, 32, 2
_WORDS, _LABELS = 64, 3
_SAMPLES = 24  # in a writer's life

KINDS = {
    "Reservoir": {"keep": jr.Reservoir()},
    "Reservoir per label": {"keep": jr.Reservoir(per="label"), "sampler": jr.Prioritized()},
    "Best": {"keep": jr.Best("score"), "sampler": jr.Uniform(replace=False)},
    "Best with uses": {"keep": jr.Best("score"), "sampler": jr.Prioritized(), "expire": jr.Expire(uses=USES)},
    "uses": {"expire": jr.Expire(uses=USES)},
    "uses with priorities": {"expire": jr.Expire(uses=USES), "sampler": jr.Prioritized()},
    "a queue that blocks": {"sampler": jr.Fifo(block=True)},
    "Reservoir with ragged fields": {"keep": jr.Reservoir(), "fields": stress_varying.FIELDS},
    "Best with ragged fields": {"keep": jr.Best("score"), "fields": stress_varying.FIELDS},
}


def steps(numbers: Any, is_varying: bool = False) -> dict[str, Any]:
    """Scores rise, but not in order, and no two are equal."""
    numbers = np.asarray(numbers, np.int64)
    wide = np.broadcast_to(numbers[..., None], (*numbers.shape, _WORDS))
    values = {"number": numbers, "wide": wide, "label": numbers % _LABELS, "score": numbers ^ 0xAA}
    return values | (stress_varying.varying_steps(numbers) if is_varying else {})


def act(writer: jr.BufferWriter, number: int, parent: int) -> None:
    is_varying = "tokens" in writer.fields
    os.nice(5)  # the checks need the processor more
    while os.getppid() == parent:
        writer.add(steps(number, is_varying))
        writer.extend(steps(number + np.arange(1, 16), is_varying))
        number += 16


class Contest:
    """One buffer, and what its reader has seen."""

    def __init__(self, kind: str, random: Random, folder: Any = None) -> None:
        self.kind, self._options, self._random = kind, KINDS[kind], random
        self._is_queue = isinstance(self._options.get("sampler"), jr.Fifo)
        self._buffer = jr.ReplayBuffer(CAPACITY, storage=jr.Shared(folder), output="numpy", seed=0, **self._options)
        self._buffer.extend(steps(np.arange(CAPACITY), "fields" in self._options))
        self._numbers: dict[int, int] = {}  # by id, of the steps that were drawn and may still be held
        self._uses: Counter[int] = Counter()
        self._dequeued = self._cleared_at = 0

    def close(self) -> None:
        self._buffer.close()

    def play(self, counts: Counter[str]) -> None:
        """One writer's life. `counts` gets the rows, and each kind of fault under a name that starts with "wrong"."""
        buffer = self._buffer
        if "keep" in self._options and self._random.random() < 0.5:
            buffer.clear()
            self._cleared_at = self._added()
        first = self._added()
        with buffer.writer() as writer:
            process = children.start(act, writer, first, os.getpid())
            try:
                while self._added() == first and not self._is_queue and process.is_alive():
                    time.sleep(0.0002)
                for _ in range(_SAMPLES):
                    self._sample(counts)
            finally:
                children.kill(process)
        counts.update(["kills", *(f"wrong {name} under {self.kind}" for name in self._faults_at_rest())])
        stress.forget_rare_shapes(buffer)

    def _added(self) -> int:
        return self._buffer.stats()["added"]

    def _sample(self, counts: Counter[str]) -> None:
        try:
            batch = self._buffer.sample(BATCH)
        except (ValueError, RuntimeError, jr.RateLimitError) as error:
            is_lapped = "times in a row" in str(error)
            is_short = isinstance(error, ValueError) and not self._is_queue
            if not (is_lapped or is_short or getattr(error, "peer_gone", False)):
                raise
            counts["samples refused"] += 1
            time.sleep(0.0005)
            return
        counts["rows"] += BATCH
        counts.update(f"wrong {name} under {self.kind}" for name in self._faults(batch))
        self._buffer.update_priorities(batch.ids, 1.0 + batch.number % 7)

    def _faults(self, batch: jr.Batch) -> Iterator[str]:
        yield from self._wrong_values(batch)
        ids = batch.ids.tolist()
        self._uses.update(ids)
        if "expire" in self._options and max(self._uses[id_] for id_ in ids) > USES:
            yield "uses"
        if self._buffer.sampler.distinct and len(set(ids)) < BATCH:
            yield "repeat"
        if not ((batch.weights > 0) & (batch.weights <= 1)).all():
            yield "weight"
        if self._is_queue:
            if batch.number.tolist() != list(range(self._dequeued, self._dequeued + BATCH)):
                yield "order"
            self._dequeued += BATCH

    def _wrong_values(self, batch: jr.Batch) -> Iterator[str]:
        yield from (name for name, values in steps(batch.number).items() if (batch[name] != values).any())
        if "tokens" in batch:
            yield from stress_varying.varying_faults(batch, batch.number)
        pairs = zip(batch.ids.tolist(), batch.number.tolist())
        if any(self._numbers.setdefault(id_, number) != number for id_, number in pairs):
            yield "id"

    def _faults_at_rest(self) -> Iterator[str]:
        ids = self._buffer.ids()
        held = self._buffer.get(ids)
        yield from self._wrong_values(held)
        self._numbers = {id_: self._numbers[id_] for id_ in ids.tolist()}
        self._uses = Counter({id_: self._uses[id_] for id_ in ids.tolist()})
        yield from self._wrong_steps(np.sort(held.number))

    def _wrong_steps(self, numbers: Any) -> Iterator[str]:
        keep, end = self._options.get("keep"), self._added()
        offered = np.arange(max(self._cleared_at, end - 1024), end)  # no earlier step can be among the best
        if len(np.unique(numbers)) != min(len(offered), CAPACITY) or len(numbers) != len(self._buffer):
            yield "count"
        if isinstance(keep, jr.Best):
            offered = offered[np.argsort(steps(offered)["score"])]
        if not isinstance(keep, jr.Reservoir) and sorted(offered[-CAPACITY:]) != numbers.tolist():
            yield "steps"
        if getattr(keep, "per", None) and np.ptp(np.bincount(numbers % _LABELS, minlength=_LABELS)) > 1:
            yield "shares"


def faults_in(counts: Counter[str]) -> dict[str, int]:
    return {name: count for name, count in counts.items() if name.startswith("wrong")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=float, default=1e6, help="the sampled steps to check, of each kind of buffer")
    rows, faults = parser.parse_args().rows, {}
    for kind in KINDS:
        counts: Counter[str] = Counter()
        with contextlib.closing(Contest(kind, Random(0))) as contest:
            while counts["rows"] < rows:
                contest.play(counts)
        print(f"{kind}: {', '.join(f'{count:,} {what}' for what, count in counts.items())}", flush=True)
        faults |= faults_in(counts)
    raise SystemExit(bool(faults))


if __name__ == "__main__":
    main()
