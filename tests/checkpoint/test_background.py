"""The thread that writes a save, when a signal's handler raises an ordinary error, and when there is none to be had."""

import _thread

import pytest

import jitreplay as jr
from jitreplay.checkpoint import saving
from jitreplay.utils import background
from tests.helpers import counting, held


@pytest.fixture(autouse=True)
def small_stages(monkeypatch):
    monkeypatch.setattr(saving, "_STAGE", 4096)


@pytest.mark.parametrize("has_started", [False, True])
def test_a_handlers_runtime_error_stops_a_save_and_the_last_checkpoint_loads(tmp_path, monkeypatch, has_started):
    counting(3).save(tmp_path)
    commit = background.commit

    def interrupted(*changes):
        if has_started:
            commit(*changes)
        raise RuntimeError("preempted")

    with monkeypatch.context() as patch:
        patch.setattr(background, "commit", interrupted)
        with pytest.raises(RuntimeError, match="preempted"):
            counting(1000).save(tmp_path)
    assert held(jr.load(tmp_path)) == [0, 1, 2]


@pytest.mark.parametrize("reason", ["can't start new thread", "can't create new thread at interpreter shutdown"])
def test_a_save_needs_no_thread(tmp_path, monkeypatch, reason):
    def refuse(*_):
        raise RuntimeError(reason)

    monkeypatch.setattr(_thread, "start_new_thread", refuse)
    counting(1000).save(tmp_path)
    assert held(jr.load(tmp_path)) == list(range(1000))
