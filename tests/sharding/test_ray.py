"""Ray runs only in a network namespace of its own, so the tests that need it are in a second pytest: `on_ray.py`."""

import contextlib
import os
import signal
import subprocess
import sys

import numpy as np
import pytest

import jitreplay as jr
from jitreplay.fields.layout import Layout
from jitreplay.sharding.blocks import StepBlock, share_frames, values_of
from jitreplay.sharding.folders import carry
from tests.helpers import ROOT, counting, held, run_python

X = {"x": jr.Field()}


@pytest.mark.slow
def test_everything_on_a_cluster_of_two_nodes():
    command = [
        sys.executable,
        "examples/local_ray.py",
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "tests/sharding/on_ray.py",
    ]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "PYTEST_ADDOPTS": "-p no:cacheprovider"}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "start_new_session": True}
    with subprocess.Popen(command, cwd=ROOT, env=environment, **options) as inner:
        try:
            output = inner.communicate(timeout=900)[0]
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(inner.pid, signal.SIGKILL)
    assert inner.returncode == 0, output


@pytest.mark.slow
def test_ray_is_an_extra():
    code = """
        import sys, jitreplay as jr
        assert "ray" not in sys.modules
        sys.modules["ray"] = None
        try:
            jr.ShardedBuffer(8, {"x": jr.Field()}, num_shards=1, num_envs=1)
        except ImportError as error:
            print(error)
    """
    assert '"ray" extra' in run_python(code)


@pytest.mark.parametrize(("stack", "axis"), [(1, 0), (1, -1), (3, 0), (3, -1)])
def test_a_frame_that_repeats_anywhere_in_a_block_travels_once(stack, axis):
    frames = np.arange(5 * 2 * 4, dtype="uint16").reshape(5, 2, 4)
    stacks = np.array([np.concatenate(frames[(t + np.arange(stack)) % 5], axis) for t in range(12)])
    layout = Layout({"obs": jr.Frames(stack, axis=axis, shape=stacks.shape[1:], dtype="uint16")})
    block = StepBlock([0], [12], [False], np.zeros(12, bool), np.ones(12), *share_frames(layout, [stacks]))
    assert block.frames == [frames.tobytes()]
    assert values_of(layout, block)[0].tolist() == stacks.tolist()


def test_carrying_a_lost_shards_checkpoint_removes_the_files_that_it_replaces(tmp_path):
    for name, count in (("from", 3), ("to", 2)):
        counting(count).save(tmp_path / name / "shard-0")
    assert carry(0, tmp_path / "from", tmp_path / "to")
    assert held(jr.load(tmp_path / "to/shard-0")) == [0, 1, 2]
    assert sorted(os.listdir(tmp_path / "to/shard-0")) == sorted(os.listdir(tmp_path / "from/shard-0"))


class Doubled(jr.CustomView):
    def choose(self, drawn, rng):
        return {}

    def compute(self, rows, chosen):
        return {"x": 2 * rows["x"]}


@pytest.mark.parametrize(
    ("options", "error", "match"),
    [
        ({"views": [Doubled()]}, ValueError, "only choose among the steps of one shard"),
        ({"sampler": jr.Ranked()}, ValueError, "only the ranks among its own steps"),
        ({"sampler": jr.Epochs()}, ValueError, "a pass would lose"),
        ({"sampler": jr.Prioritized(replace=False)}, ValueError, "each draw changes the shards' shares"),
        ({"fields": None}, ValueError, "declare all of them"),
        ({"fields": {"obs": jr.Frames()}}, ValueError, "needs its shape and dtype"),
        ({"fields": {"name": jr.Field((), "U3")}}, TypeError, "torch can't hold"),
        ({"num_shards": 3}, ValueError, "needs at least as many envs"),
        ({"num_shards": 65, "num_envs": 65}, ValueError, "from 1 to 64"),
        ({"prefetch": -1}, ValueError, "prefetch must be"),
        ({"block": 0}, ValueError, "block must be"),
        ({"rate_limit": 4}, TypeError, "rate_limit must be"),
    ],
)
def test_bad_arguments_are_refused_before_ray_is_needed(monkeypatch, options, error, match):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(error, match=match):
        jr.ShardedBuffer(8, **{"fields": X, "num_shards": 2, "num_envs": 2} | options)
