"""Shared memory itself: a mount that is too small, and what is left behind."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import jitreplay as jr
from tests.actors import PATIENCE, Actor, close, draw, new_buffer, write
from tests.helpers import ROOT, held, run_python

slow = pytest.mark.slow


def test_closing_frees_the_default_mount():
    with new_buffer(jr.Shared()) as buffer:
        write(buffer, [0, 10])
        batch, folder = buffer.get(buffer.ids()), buffer._table.arrays.folder
        assert folder.parent == Path("/dev/shm") or not Path("/dev/shm").is_dir()
        assert any(folder.iterdir())
    assert not folder.exists()
    assert batch.x.tolist() == [0, 10]


def test_a_buffer_that_is_dropped_or_refused_leaves_nothing(tmp_path):
    write(new_buffer(jr.Shared(tmp_path)), [0, 10])
    with pytest.raises(ValueError, match="longer than a ring"):
        new_buffer(jr.Shared(tmp_path), views=[jr.Sequence(9, edges="pad")])
    assert not any(tmp_path.iterdir())


@slow
def test_a_child_that_closes_its_copy_and_a_new_buffer_leave_a_live_one_alone(tmp_path):
    with new_buffer(jr.Shared(tmp_path)) as buffer:
        with Actor(buffer) as child, pytest.raises(ValueError, match="can fix its fields"):
            child(write, [0, 10])
        buffer.writer()
        with Actor(buffer) as child:
            child(write, [0, 10])
            child(close)
            child(start_another, tmp_path)
        start_another(None, tmp_path)
        assert len(list(tmp_path.iterdir())) == 1
        assert held(buffer) == [0, 10]


def start_another(_, folder):
    new_buffer(jr.Shared(folder)).close()


@slow
def test_an_exit_without_close_leaves_nothing(tmp_path):
    code = """
        import os, sys, jitreplay as jr
        buffer = jr.ReplayBuffer(8, {"x": jr.Field()}, storage=jr.Shared(sys.argv[1]), output="numpy")
        writer = buffer.writer()
        print(len(os.listdir(sys.argv[1])))
    """
    assert run_python(code, tmp_path) == "1"
    assert not any(tmp_path.iterdir())


@slow
def test_the_next_start_frees_what_killed_processes_left(tmp_path):
    code = f"""if True:
        import time, jitreplay as jr
        from tests.actors import Actor, new_buffer, write
        buffer = new_buffer(jr.Shared({str(tmp_path)!r}))
        actor = Actor(buffer.writer(0))
        actor(write, 0)
        print("ready", flush=True)
        time.sleep({PATIENCE})
    """
    (tmp_path / "unrelated").mkdir()
    with subprocess.Popen(
        [sys.executable, "-c", code], cwd=ROOT, stdout=subprocess.PIPE, start_new_session=True
    ) as run:
        try:
            assert run.stdout.readline() == b"ready\n"
        finally:
            os.killpg(run.pid, signal.SIGKILL)
    assert len(list(tmp_path.iterdir())) == 2
    start_another(None, tmp_path)
    assert list(tmp_path.iterdir()) == [tmp_path / "unrelated"]


@slow
def test_actors_go_on_unharmed_when_the_owner_closes(tmp_path):
    buffer = new_buffer(jr.Shared(tmp_path))
    with Actor(buffer.writer(0)) as actor, Actor(buffer.reader()) as learner:
        buffer.close()
        actor(write, 5)
        assert learner(draw, 1) == [5]
        assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("field", [jr.Field((2**20,), "uint8"), jr.Frames(1, shape=(2**20,), dtype="uint8")])
def test_a_mount_that_is_too_small_is_refused_at_construction(tmp_path, field):
    capacity = 2 * shutil.disk_usage(tmp_path).free // 2**20 + 1
    with pytest.raises(MemoryError, match=r"needs about .* has only .* free.*--shm-size"):
        jr.ReplayBuffer(capacity, {"obs": field}, storage=jr.Shared(tmp_path))
    assert not any(tmp_path.iterdir())


def test_a_missing_mount_is_refused(tmp_path):
    with pytest.raises(NotADirectoryError, match="needs a folder that exists"):
        new_buffer(jr.Shared(tmp_path / "missing"))


_ON_A_SMALL_MOUNT = """
import os, sys, numpy as np, jitreplay as jr
storage, rng = jr.Shared(sys.argv[1]), np.random.default_rng(0)

def refusal(call):
    try:
        call()
    except MemoryError as error:
        return "--shm-size" in str(error)

def fill(buffer):
    for _ in range(1000):
        buffer.add(obs=rng.integers(0, 256, (buffer.num_envs, 3000), np.uint8))

print(refusal(lambda: jr.ReplayBuffer(2000, {"x": jr.Field((1000,))}, storage=storage)))
print(refusal(lambda: jr.ReplayBuffer(10**6, storage=storage, sampler=jr.Prioritized())))
with jr.ReplayBuffer(2000, storage=storage, output="numpy") as buffer:
    print(refusal(lambda: buffer.add(x=np.zeros(1000))))
with jr.ReplayBuffer(2000, {"obs": jr.Frames(1, compress=True)}, num_envs=8, storage=storage, output="numpy") as buffer:
    print(refusal(lambda: fill(buffer)), buffer.sample(64).obs.shape == (64, 3000))
print(os.listdir(sys.argv[1]))
"""


@slow
def test_a_real_mount_of_two_megabytes_gives_errors_and_never_a_crash(tmp_path):
    """The mount is made in a namespace of the child's own, so it goes with the child."""
    mounted = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=2m tmpfs "$0" && exec "$@"', tmp_path]
    if not shutil.which("unshare") or subprocess.run([*mounted, "true"], capture_output=True).returncode:
        pytest.skip("this system doesn't let a process mount a tmpfs of its own")
    command = [*mounted, sys.executable, "-c", _ON_A_SMALL_MOUNT, tmp_path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=PATIENCE)
    assert done.stdout.split() == ["True"] * 5 + ["[]"], done.stderr
