import re
import subprocess
import sys
import time

import pytest

from tests.helpers import ROOT

TIMEOUT = 600


def run(folder, script, *arguments):
    command = [sys.executable, ROOT / "examples" / script, *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=TIMEOUT)


def wait_for(path, process):
    deadline = time.monotonic() + TIMEOUT
    while not path.exists() and process.poll() is None and time.monotonic() < deadline:
        time.sleep(0.001)
    assert path.exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "arguments", "status", "text"),
    [
        ("cartpole_ppo.py", ["--rollouts", "2"], 1, "Mean return"),
        ("pendulum_sac.py", ["--steps", "1100"], 1, "Mean return"),
        ("memory_r2d2.py", ["--steps", "1200"], 1, "Right answers"),
        ("pong_frames.py", ["--steps", "2000", "--device", "cpu"], 0, "bit for bit"),
    ],
)
def test_an_example_runs_outside_the_checkout(tmp_path, script, arguments, status, text):
    """The agents get too few steps to learn, which each must report as a failure."""
    done = run(tmp_path, script, *arguments)
    assert text in done.stdout, done.stderr
    assert done.returncode == status


@pytest.mark.slow
def test_cartpole_killed_between_its_two_files_resumes_to_the_same_weights(tmp_path):
    script, folder = ("cartpole_dqn.py", "--steps", "3200"), tmp_path / "run"
    unbroken = run(tmp_path, *script)
    assert "Share of a training step spent in the buffer" in unbroken.stdout, unbroken.stderr
    assert unbroken.returncode == 1

    command = [sys.executable, ROOT / "examples" / script[0], *script[1:], "--checkpoint", folder]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            wait_for(folder / "run.pt", process)
            older = (folder / "run.pt").read_bytes()
            wait_for(folder / "buffer-1", process)
        finally:
            process.kill()
    (folder / "run.pt").write_bytes(older)  # in case the kill came a moment late

    resumed = run(tmp_path, *script, "--checkpoint", folder)
    assert "Resumed after 2,000 steps." in resumed.stdout, resumed.stderr
    assert re.search("Digest of the weights: [0-9a-f]{16}", unbroken.stdout)[0] in resumed.stdout


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_killed_workers_share_one_copy_and_use_each_scenario_once(tmp_path):
    done = run(tmp_path, "scenarios.py", "--scenarios", "1000")
    assert done.returncode == 0, done.stdout + done.stderr
    assert 500 < int(re.search(r"SIGKILL after (\d+) scenarios", done.stdout)[1]) < 1000
    assert "1,000 of 1,000 scenarios were used exactly once" in done.stdout
