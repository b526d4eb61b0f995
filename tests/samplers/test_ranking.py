"""`Ranked`'s sort of a buffer that is too large to be sorted in one piece."""

import numpy as np
import pytest

import jitreplay as jr
from jitreplay.samplers import ranking
from tests.costs import peak_bytes
from tests.helpers import counting

PRIORITIES = {
    "spread": lambda rng, n: rng.random(n),
    "tied": lambda rng, n: rng.choice([0, 5e-324, 1, 1e300], n),
    "apart by their last bits": lambda rng, n: 1 + rng.integers(2**12, size=n) * 2.0**-52,
    "in short runs": lambda rng, n: rng.integers(1, 2000, n) * (1 + rng.integers(4, size=n) * 2.0**-52),
}


def uneven_buffer(kind, views):
    """Two envs that have lapped unequally and one that is nearly empty, and each id's priority: infinity for none."""
    rng, priorities = np.random.default_rng(0), np.full(300_000, np.inf)
    buffer = jr.ReplayBuffer(90_000, num_envs=3, sampler=jr.Ranked(alpha=1), views=views, output="numpy", seed=0)
    for env, count in enumerate([70_000, 5, 40_000]):
        buffer.extend(x=np.zeros(count), terminated=rng.random(count) < 0.1, truncated=np.zeros(count, bool), envs=env)
    given = buffer.ids()[rng.random(len(buffer)) < 0.95]
    priorities[given] = PRIORITIES[kind](rng, len(given))
    buffer.update_priorities(given, priorities[given])
    return buffer, priorities


@pytest.mark.parametrize("views", [[], [jr.Sequence(3, edges="skip")]], ids=["plain", "sequence"])
@pytest.mark.parametrize("kind", PRIORITIES)
def test_ranks_follow_the_priorities_and_then_the_ids(kind, views):
    buffer, priorities = uneven_buffer(kind, views)
    ids = buffer.ids()[buffer.masses(buffer.ids()) > 0]
    assert len(ids) == buffer.stats()["servable"] > 2 * ranking._SLICE
    by_rank = ids[np.lexsort((-ids, -priorities[ids]))]
    ranks = np.arange(1, len(ids) + 1)
    np.testing.assert_allclose(1 / buffer.masses(by_rank), ranks, rtol=1e-9)
    buffer.sample(1)
    np.testing.assert_allclose(1 / buffer.masses(by_rank), ranks, rtol=1e-9)


@pytest.mark.parametrize("kind", PRIORITIES)
def test_estimated_ranks_draw_as_they_do_after_a_plain_sort(kind, monkeypatch):
    def draws():
        buffer, _ = uneven_buffer(kind, [])
        first = buffer.sample(500).ids
        buffer.update_priorities(first, PRIORITIES[kind](np.random.default_rng(1), 500))
        return first.tolist(), buffer.masses(first).tolist(), buffer.sample(500).ids.tolist()

    by_words = draws()
    monkeypatch.setattr(ranking, "_MOST_LOW_BITS", 0)
    assert by_words == draws()


@pytest.mark.parametrize("kind", ["spread", "tied"])
def test_a_sort_takes_under_half_of_the_buffers_memory(kind):
    counting(4, sampler=jr.Ranked()).sample(1)  # compiles
    buffer = counting(2**19, sampler=jr.Ranked(), priority=PRIORITIES[kind](np.random.default_rng(0), 2**19))
    assert peak_bytes(lambda: buffer.sample(1)) < buffer.nbytes / 2
