"""`stats()` and `episodes()` of a buffer whose steps are read in several slices."""

import numpy as np
import pytest

import jitreplay as jr
from tests.costs import peak_bytes


def episodes_of(lengths, capacity, envs=1, **options):
    """Every env plays episodes of these lengths, with a reward of 1 a step. The last one stays open."""
    buffer = jr.ReplayBuffer(capacity * envs, num_envs=envs, output="numpy", **options)
    ends = np.isin(np.arange(1, sum(lengths) + 1), np.cumsum(lengths[:-1]))
    for env in range(envs):
        buffer.extend(reward=np.ones(len(ends), "f4"), terminated=ends, truncated=np.zeros_like(ends), envs=env)
    return buffer


@pytest.mark.parametrize("before_a_slices_end", [-1, 0, 1, 2])
def test_an_episode_is_one_row_wherever_slices_end(before_a_slices_end):
    first = 2**15 - before_a_slices_end
    rows = episodes_of([10 + first, 100_000, 1, 7], first + 100_008, envs=2).episodes()
    expected = [(first, "terminated", False), (100_000, "terminated", True), (1, "terminated", True), (7, "open", True)]
    assert rows[["length", "end", "whole"]].tolist() == expected * 2
    assert rows["return"].tolist() == rows["length"].tolist()
    assert rows["env"].tolist() == [0] * 4 + [1] * 4


@pytest.mark.parametrize(
    ("view", "servable", "unservable"),
    [
        (jr.Sequence(4, edges="skip"), 6 * 10_000, 2 * 10_000 + 3),
        (jr.Sequence(4, edges="pad"), 11 * 10_000, 3),
        (jr.Sequence(4, edges="pad", stride=6), 3 * 10_000, 2 * 10_000 + 3),
    ],
    ids=["skip", "pad", "stride"],
)
def test_windows_are_counted_across_slices(view, servable, unservable):
    stats = episodes_of([9, 2] * 10_000 + [3], 120_000, envs=2, views=view).stats()
    assert (stats["servable"], stats["unservable_steps"]) == (2 * servable, 2 * unservable)


@pytest.mark.parametrize("summary", ["stats", "episodes"])
def test_a_summary_takes_a_small_share_of_the_buffers_memory(summary):
    buffer = episodes_of([500] * 4000, 2_000_000, views=jr.Sequence(8, edges="pad"))
    buffer.sample(1)
    assert peak_bytes(getattr(buffer, summary)) < buffer.nbytes / 10
