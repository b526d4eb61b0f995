"""How a mix's shares become whole rows."""

import functools
import math


def apportion(shares: list[float], owed: list[float], k: int, n: int) -> tuple[list[list[int]], list[float]]:
    """Each source's rows in each of k batches of n, and what it is owed after them.

    All get the whole part of `n * share`. The spare rows go to those owed most, among the ones with a fraction left.
    """
    floors, fractions = _quotas(n, *shares)
    counts, owed = [], owed[:]
    for _ in range(k):
        batch = list(floors)
        if fractions:
            for i, fraction in fractions.items():
                owed[i] += fraction
            for i in sorted(fractions, key=owed.__getitem__, reverse=True)[: n - sum(floors)]:
                batch[i] += 1
                owed[i] -= 1
        counts.append(batch)
    return counts, owed


@functools.lru_cache(64)
def _quotas(n: int, *shares: float) -> tuple[tuple[int, ...], dict[int, float]]:
    """The whole part of each source's rows, and the fractions of those that have one."""
    total = math.fsum(shares)
    quotas = [n * share / total for share in shares]
    quotas = [round(q) if abs(q - round(q)) < n * 1e-15 else q for q in quotas]  # 100 * 0.29 is just under 29
    return tuple(map(int, quotas)), {i: quota - int(quota) for i, quota in enumerate(quotas) if quota != int(quota)}
