"""Batches from all shards, fetched ahead. A round is several batches of one size, for one call to each shard."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from jitreplay.delivery.joining import scatter
from jitreplay.delivery.tags import tag_step_ids
from jitreplay.delivery.varying import is_varying, join_varying, nbytes_of
from jitreplay.samplers import Prioritized
from jitreplay.sharding.actors import PendingCalls, ShardActors
from jitreplay.sharding.shard import ShardReport, ShardRows
from jitreplay.utils import nests
from jitreplay.utils.arrays import Floats, Ids

_ROUND_BYTES = 2**22  # past this, a call's cost is small beside its copies
_INLINE_BYTES = 90_000  # a larger answer goes through the object stores, which costs several calls
_MOST_ROUNDS = 4  # of one size, in flight
_MOST_FAILURES = 64


class Drawn(NamedTuple):
    """One batch, before beta is known."""

    fields: dict[str, Any]
    ids: Ids
    odds: Floats | None  # the log of each row's probability over the smallest, by which weights are normalised


@dataclass
class _Round:
    size: int
    born: int  # the batches that had been taken when it was sent
    totals: Floats  # the shards' masses that it was split by
    counts: Ids  # for each batch and shard
    visit: PendingCalls | None  # None once it has arrived
    batches: list[Drawn] = field(default_factory=list)


class Rounds:
    """No batch is handed out more than `prefetch` batches after it was asked for."""

    def __init__(self, actors: ShardActors, prefetch: int, seed: int) -> None:
        self._actors, self._prefetch = actors, prefetch
        self._rounds: list[_Round] = []
        self._row_bytes = 1
        self.restart(seed)

    def restart(self, seed: int | None = None) -> int:
        """Drop what was fetched ahead. Returns a seed from which the same draws would follow."""
        seed = int(self._rng.integers(2**63)) if seed is None else seed
        self._rng: np.random.Generator = np.random.default_rng(seed)
        self._rounds.clear()
        self._taken = 0
        return seed

    def take(self, size: int) -> Drawn:
        self._rounds = [each for each in self._rounds if self._taken - each.born <= self._prefetch]
        for _ in range(_MOST_FAILURES):
            current = next((each for each in self._rounds if each.size == size), None)
            if current is None:
                self._actors.refresh()
                current = self._send(size, 1)
                if current is None:
                    raise self._too_few(size)
            if current.visit is not None:
                self._receive(current, current.visit)
            if len(current.batches) <= 1:
                self._rounds = [each for each in self._rounds if each is not current]
            if current.batches:
                drawn = current.batches.pop()
                self._fetch_ahead(size)
                self._taken += 1
                return drawn
        raise RuntimeError(f"the shards failed to give a batch {_MOST_FAILURES} times in a row")

    def _fetch_ahead(self, size: int) -> None:
        count = self._round_length(size)
        while True:
            ours = [each for each in self._rounds if each.size == size]
            ahead = sum(len(each.counts if each.visit else each.batches) for each in ours)
            in_flight = sum(each.visit is not None for each in ours)
            if ahead + count > min(self._prefetch, 2 * self._taken + 1) or in_flight == _MOST_ROUNDS:
                return
            if self._send(size, count) is None:
                return

    def _round_length(self, size: int) -> int:
        """Rounds start small, so that a caller who wants one batch doesn't pay for many."""
        totals = [report.total for report in self._actors.reports.values()]
        largest_share = max(totals) / sum(totals) if any(totals) else 1
        batch_bytes = size * self._row_bytes
        inline = int(_INLINE_BYTES / batch_bytes / largest_share)
        fitting = inline if inline >= 4 else _ROUND_BYTES // batch_bytes
        return max(min((self._prefetch + 1) // 2, fitting, self._taken), 1)

    def _totals(self) -> Floats:
        totals = np.zeros(self._actors.spec.num_shards)
        for shard, report in self._actors.living.items():
            totals[shard] = report.total
        return totals

    def _send(self, size: int, count: int) -> _Round | None:
        spec, totals = self._actors.spec, self._totals()
        if totals.sum() <= (size - 1 if spec.sampler.distinct else 0):
            return None
        if spec.sampler.distinct:
            counts = self._rng.multivariate_hypergeometric(totals.astype(np.int64), size, count)
        elif spec.stratified:
            # Evenly spaced points from a random start: each shard gets its share, rounded down or up.
            edges = np.cumsum(totals)
            passed = np.minimum((edges / edges[-1] * size + self._rng.random((count, 1))).astype(np.int64), size)
            counts = np.diff(passed, prepend=0)
        else:
            counts, some = np.zeros((count, len(totals)), np.int64), totals > 0
            counts[:, some] = self._rng.multinomial(size, totals[some] / totals.sum(), count)
        self._rounds.append(_Round(size, self._taken, totals, counts, self._actors.send(counts)))
        return self._rounds[-1]

    def _too_few(self, size: int) -> Exception:
        living, able = self._actors.living, int(self._totals().sum())
        held = sum(report.size for report in living.values())
        if not living:
            return RuntimeError(f"every shard is lost: restore() brings them back. {self._actors.why_lost(0)}")
        if not held:
            return ValueError("the buffer is empty: add steps, and flush their writers, before sampling")
        if able:
            return ValueError(f"a batch of {size:,} distinct steps was asked for, but only {able:,} can be drawn")
        return ValueError(f"none of the {held:,} steps held has any mass, or starts a window that the views can serve")

    def _receive(self, current: _Round, visit: PendingCalls) -> None:
        """Join the shards' rows into shuffled batches. If any are missing, the round has none."""
        answers = self._actors.receive(visit)
        current.visit = None
        asked = np.flatnonzero(current.counts.any(axis=0)).tolist()
        parts = {shard: rows for shard, (_, rows) in answers.items() if rows is not None}
        if len(parts) < len(asked):
            return
        count, size = len(current.counts), current.size
        owners = np.concatenate([np.repeat(np.arange(count), current.counts[:, shard]) for shard in parts])
        places = np.empty(count * size, np.int64)
        shuffled = self._rng.permuted(np.arange(count * size).reshape(count, size), axis=1)
        places[owners.argsort(kind="stable")] = shuffled.ravel()

        def join(arrays: Any) -> Any:
            if is_varying(arrays[0]):
                return join_varying(arrays, places.argsort().reshape(count, size))
            return scatter(arrays, places, (count, size))

        nest = parts[asked[0]].fields
        by_shard = [self._leaves(shard, rows) for shard, rows in parts.items()]
        leaves = [join(arrays) for arrays in zip(*by_shard, strict=True)]
        ids = join([rows.ids | self._actors.tag(shard) for shard, rows in parts.items()])
        self._row_bytes = sum(map(nbytes_of, leaves)) // ids.size + 16
        odds, sampler = None, self._actors.spec.sampler
        if isinstance(sampler, Prioritized):
            reports = {shard: report for shard, (report, _) in answers.items()}
            scales = _scales(current.totals, reports)
            odds = join([np.log(rows.masses) + scales[shard] for shard, rows in parts.items()])
            if sampler.normalize == "buffer":
                odds -= min(np.log(reports[shard].smallest) + scale for shard, scale in scales.items())
            else:
                odds -= odds.min(axis=1, keepdims=True)
        is_flat = not any(map(nests.is_container, nest.values()))
        for i in reversed(range(count)):
            values = (leaf[i] for leaf in leaves)
            fields = dict(zip(nest, values, strict=True)) if is_flat else nests.fill(nest, values)
            current.batches.append(Drawn(fields, ids[i], None if odds is None else odds[i]))

    def _leaves(self, shard: int, rows: ShardRows) -> list[Any]:
        leaves = dict(nests.leaves(rows.fields))
        tag_step_ids(leaves, self._actors.tag(shard), self._actors.spec.fields)
        return list(leaves.values())


def _scales(totals: Floats, reports: dict[int, ShardReport]) -> dict[int, float]:
    """The log of what turns each shard's masses into probabilities, but for a common factor.

    A shard was chosen by its total of a moment ago, and drew by its total of now. Weights are for that very draw.
    """
    return {
        shard: np.log(totals[shard]) - np.log(report.total)
        for shard, report in reports.items()
        if totals[shard] and report.total
    }
