"""Hostile content, with valid checksums, in the arrays of gates, queues and bags."""

import collections
import copy
from random import Random

import numpy as np
import pytest

import jitreplay as jr
from tests.checkpoint.test_damage import FUZZ, assert_refused, attempt, end_a_hang, mutate_array  # noqa: F401
from tests.stored import fed, feed, play, read_arrays, write_arrays

EXPIRE = jr.Expire(uses=3, field="x", lag=50)
KINDS = {
    "queue": {"sampler": jr.Fifo(block=True, timeout=0), "expire": EXPIRE, "capacity": 80},
    "episodes": {"sampler": jr.Uniform(over="episodes"), "expire": EXPIRE},
    "best": {"keep": jr.Best("x"), "expire": EXPIRE},
    "labels": {"keep": jr.Reservoir(per="terminated"), "sampler": jr.Prioritized(), "expire": EXPIRE},
    "reservoir": {"keep": jr.Reservoir(), "sampler": jr.Epochs(), "expire": EXPIRE},
}


def saved_arrays(folder, kind, times=25):
    buffer = fed(times, frames="none", **KINDS[kind])
    buffer.advance(52)
    buffer.exclude(buffer.ids()[-1])
    play(buffer, 2)
    buffer.save(folder)
    return read_arrays(folder)


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        ("queue", "gates.bans", 16),
        ("queue", "gates.uses", -1),
        ("queue", "gates.taken", 100),
        ("queue", "gates.version", 3),
        ("queue", "fifo.turn", 2),
        ("best", "bag.arrivals", 100),
        ("best", "bag.writes", -1),
        ("best", "bag.spares", 41),
    ],
)
def test_a_stored_number_that_is_out_of_range_is_refused(tmp_path, kind, name, value):
    arrays = saved_arrays(tmp_path, kind)
    arrays[name][0] = value
    write_arrays(tmp_path, arrays)
    assert_refused(tmp_path / "manifest.json", f"the array {name!r} holds")


def exercise(random, buffer):
    def learn():
        ids = buffer.sample(random.choice([1, 4, 30])).ids
        assert np.isin(ids, buffer.ids()).all()
        buffer.update_priorities(ids, np.ones(len(ids)))

    def add():
        feed(buffer, random.choice([1, 25]))

    def look():
        assert len(buffer.get(buffer.ids()).x) == len(buffer)
        return buffer.stats(), buffer.state_dict()

    def gate():
        buffer.exclude(buffer.ids()[:3])
        buffer.include(buffer.ids())
        buffer.advance(70)

    for call in [*random.sample([learn, add, look, gate], 4), add, learn, look]:
        try:
            attempt(call)
        except jr.RateLimitError:
            assert isinstance(buffer.sampler, jr.Fifo)


@pytest.mark.parametrize("kind", KINDS)
def test_hostile_arrays_are_refused_or_safe_to_use(tmp_path, kind):
    random, outcomes = Random(kind), collections.Counter()
    for times in (8, 25):
        arrays = saved_arrays(folder := tmp_path / str(times), kind, times)
        names = sorted(name for name in arrays if name.startswith(("gates.", "bag.", "fifo.", "ring.")))
        for _ in range(FUZZ * 15):
            changed = copy.deepcopy(arrays)
            for name in random.sample([name for name in names if len(arrays[name])], random.choice([1, 1, 2])):
                mutate_array(random, name, changed[name])
            write_arrays(folder, changed)
            loaded = attempt(jr.load, folder)
            outcomes[loaded is None] += 1
            if loaded is not None:
                exercise(random, loaded)
    assert min(outcomes[True], outcomes[False]) > 2
