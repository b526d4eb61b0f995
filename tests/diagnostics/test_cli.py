import os
import subprocess
import sys

import pytest

import jitreplay as jr
from jitreplay.diagnostics.cli import main
from tests.checkpoint.test_checkpoints import InTurn
from tests.helpers import ROOT, counting
from tests.stored import fed, files_of, goal_reward


@pytest.fixture
def run(capsys):
    return lambda *arguments: (main(list(map(str, arguments))), *capsys.readouterr())


def test_info_says_what_a_checkpoint_holds(tmp_path, run):
    fields = {"obs": {"screen": jr.Frames(2)}}
    buffer = jr.ReplayBuffer(
        6, fields, num_envs=2, sampler=jr.Epochs(), ends=jr.Ends("done", None), track_coverage=True
    )
    buffer.extend(obs={"screen": [[0, 0]] * 5}, done=[False, False, True, False, True], envs=0)
    buffer.add(obs={"screen": [0, 0]}, done=False, envs=1)
    buffer.sample(3)
    buffer.save(tmp_path)
    size = next(tmp_path.glob("*.pieces")).stat().st_size
    assert run("info", tmp_path) == (
        0,
        f"""checkpoint: {tmp_path}
format:     1
size:       {size} bytes in 1 file
steps:      4 of 6, in 2 envs
added:      6
sampled:    3
episodes:   2 ended
sampler:    Epochs(drop_last=False)
views:      none
ends:       Ends(terminated='done', truncated=None)
output:     torch on cpu
coverage:   25.0% never sampled, 100.0% evicted unseen
fields:
  obs.screen: Frames(stack=2, axis=0, compress=False, shape=(2,), dtype=dtype('int64'))
  done: Field((), 'bool')
""",
        "",
    )


def test_code_and_devices_are_not_needed_and_nothing_is_written(tmp_path, run):
    views = [jr.Hindsight(goal_reward, terminated_fn=None)]
    fed(5, sampler=InTurn(), views=views, output="torch", device="meta").save(tmp_path)
    before = files_of(tmp_path)
    assert "sampler:    InTurn(...)\nviews:      Hindsight(...)\n" in run("info", tmp_path)[1]
    assert run("verify", tmp_path)[1].startswith(f"OK: {tmp_path} is whole, with 10 steps and ")
    assert files_of(tmp_path) == before


def test_only_verify_reads_the_steps(tmp_path, run):
    counting(3).save(tmp_path)
    with open(file := next(tmp_path.glob("*.pieces")), "r+b") as opened:
        opened.write(b"!")
    assert run("info", tmp_path)[0] == 0
    complaint = f"jitreplay: {file} is damaged: the checksum of bytes 0 to 24 of the array 'rows' doesn't match\n"
    assert run("verify", tmp_path) == (1, "", complaint)


@pytest.mark.parametrize("command", ["info", "verify"])
def test_an_empty_buffer_is_shown_and_other_paths_get_one_line(tmp_path, run, command, monkeypatch):
    monkeypatch.chdir(tmp_path)
    jr.ReplayBuffer(5).save("empty")
    assert run(command, "empty")[0] == 0
    counting(3, storage=jr.Mapped("mapped")).close()
    causes = {"mapped": "Mapped storage", "mapped/locks": "is a file", "": "no checkpoint", "~draft": "no checkpoint"}
    for path, cause in causes.items():
        status, out, err = run(command, path)
        assert (status, out, err.count("\n")) == (1, "", 1)
        assert cause in err


def test_control_codes_in_a_name_do_not_reach_the_terminal(tmp_path, run):
    jr.ReplayBuffer(5, {"a\x1b[2J\n": jr.Field()}).save(tmp_path)
    assert run("info", tmp_path)[1].endswith("  a\\x1b[2J\\n: Field((), 'float32')\n")


@pytest.mark.parametrize("arguments", [[], ["info"], ["repair", "x"]])
def test_wrong_arguments_show_the_usage(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert "usage: jitreplay" in capsys.readouterr().err


@pytest.mark.slow
def test_the_module_runs_as_a_program_without_torch(tmp_path):
    counting(3, output="torch").save(tmp_path / "saved")
    (tmp_path / "torch.py").write_text("raise SystemExit('torch was imported')")
    for name, status in (("saved", 0), ("absent", 1)):
        command = [sys.executable, "-m", "jitreplay", "verify", tmp_path / name]
        environment = os.environ | {"PYTHONPATH": str(tmp_path)}
        done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=300)
        assert (done.returncode, (done.stdout + done.stderr)[:3]) == (status, "jit" if status else "OK:")
