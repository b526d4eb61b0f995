import subprocess
import sys

import pytest

from tests.helpers import ROOT


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "arguments", "status", "text"),
    [
        ("cartpole_dqn.py", ["--steps", "1200"], 1, "Share of a training step spent in the buffer"),
        ("cartpole_ppo.py", ["--rollouts", "2"], 1, "Mean return"),
        ("pendulum_sac.py", ["--steps", "1100"], 1, "Mean return"),
        ("memory_r2d2.py", ["--steps", "1200"], 1, "Right answers"),
        ("pong_frames.py", ["--steps", "2000"], 0, "bit for bit"),
    ],
)
def test_an_example_runs_outside_the_checkout(tmp_path, script, arguments, status, text):
    """The agents get too few steps to learn, which each must report as a failure."""
    command = [sys.executable, ROOT / "examples" / script, *arguments]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert text in done.stdout, done.stderr
    assert done.returncode == status
