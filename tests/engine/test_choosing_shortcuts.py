"""Whatever chooses the steps that are drawn or kept, each hot call stays one Python function."""

import numpy as np
import pytest

import jitreplay as jr
from jitreplay.kernels.compiler.decorators import IS_CHECKED, IS_COMPILED
from tests.costs import python_functions

pytestmark = pytest.mark.skipif(IS_CHECKED or not IS_COMPILED, reason="Python stands around each kernel, or is it")

OPTIONS = {
    "excluded": {},
    "excluded with priorities": {"sampler": jr.Prioritized()},
    "uses": {"expire": jr.Expire(uses=3), "sampler": jr.Prioritized()},
    "versions": {"expire": jr.Expire(field="t", lag=20)},
    "queue": {"sampler": jr.Fifo()},
    "blocking queue": {"sampler": jr.Fifo(block=True), "views": [jr.Sequence(2, edges="cross")]},
    "episodes": {"sampler": jr.Uniform(over="episodes")},
    "reservoir": {"keep": jr.Reservoir()},
    "labels": {"keep": jr.Reservoir(per="terminated"), "sampler": jr.Prioritized()},
    "best": {"keep": jr.Best("t"), "expire": jr.Expire(uses=3)},
    "half": {},
}


@pytest.mark.parametrize("name", OPTIONS)
def test_a_training_loop_enters_one_function_a_call(name):
    buffer, errors = jr.ReplayBuffer(32, output="numpy", seed=0, **OPTIONS[name]), np.ones(1)
    steps = [{"t": t, "reward": 0.5, "terminated": t % 3 == 2, "truncated": False} for t in range(120)]
    for step in steps[:10]:
        buffer.add(**step)
    reader = buffer.split(0.3, seed=0)[0] if name == "half" else buffer

    def train(steps):
        for step in steps:
            buffer.add(**step)
            ids = reader.sample(1).ids
            reader.update_priorities(ids, errors)
            buffer.get(ids)  # a half checks in Python that they are its own
            buffer.assign(ids, reward=errors)

    train(steps[10:60])
    if name.startswith("excluded"):
        buffer.exclude(buffer.newest(2))
    if name == "versions":
        buffer.advance(60)
    train(steps[60:70])
    calls = ["add", "sample", "update_priorities", "get", "assign"]
    assert python_functions(lambda: train(steps[70:])) == ["train", *calls * 50]
