"""Saves from several machines to one folder, under the rules that network file systems have for locks."""

import errno
import fcntl
import itertools
import os
import shutil
import stat
import sys
import threading
from random import Random

import pytest

import jitreplay as jr
from tests.helpers import counting, held

FLOCK = fcntl.flock
FILE_CALLS = {"open", "listdir", "scandir", "stat", "mkdir", "rmdir", "replace", "rename", "unlink", "readall"}
PAIRS = [("first", "first"), ("base", "base"), ("delta", "base"), ("base", "delta"), ("delta", "delta")]


def as_on_nfs(descriptor, operation):
    """Only a lock on a regular file that is open for writing reaches the server."""
    is_writable = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY
    if stat.S_ISREG(os.fstat(descriptor).st_mode) and is_writable:
        FLOCK(descriptor, operation)


def only_local(descriptor, operation):
    """No other machine hears of the lock."""


def unsupported(*_):
    raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "buffer"


@pytest.mark.parametrize("earlier_saves", [0, 1])
def test_on_nfs_the_second_of_two_saves_is_refused(path, monkeypatch, earlier_saves):
    monkeypatch.setattr(fcntl, "flock", as_on_nfs)
    for _ in range(earlier_saves):
        counting(2).save(path)

    def save_another(done, total):
        with pytest.raises(BlockingIOError, match="being saved"):
            counting(9).save(path)

    counting(3).save(path, progress=save_another)
    assert held(jr.load(path)) == [0, 1, 2]
    assert len(list(path.parent.rglob("*"))) == 3


@pytest.mark.parametrize("flock", [only_local, unsupported])
@pytest.mark.parametrize("earlier_saves", [0, 1])
def test_without_locks_the_save_that_is_overtaken_is_refused(path, monkeypatch, flock, earlier_saves):
    monkeypatch.setattr(fcntl, "flock", flock)
    for _ in range(earlier_saves):
        counting(2).save(path)
    with pytest.raises(BlockingIOError, match="being saved"):
        counting(3).save(path, progress=lambda done, total: counting(4).save(path))
    assert held(jr.load(path)) == [0, 1, 2, 3]
    assert len(list(path.parent.rglob("*"))) == 3


def test_an_error_of_the_progress_function_is_not_taken_for_another_save(path):
    with pytest.raises(FileNotFoundError, match="missing"):
        counting(3).save(path, progress=lambda done, total: (path.parent / "missing").read_text())


class SteppedSave:
    """A save on a thread of its own, which stops before each of its calls to the file system."""

    def __init__(self, buffer, path):
        self.outcome = None
        self._go, self._stopped = threading.Semaphore(0), threading.Semaphore(0)
        threading.Thread(target=self._run, args=(buffer, path), daemon=True).start()
        self._stopped.acquire()

    def _run(self, buffer, path):
        sys.setprofile(self._watch)
        try:
            buffer.save(path, progress=False)
            self.outcome = "saved"
        except Exception as error:
            self.outcome = error
        finally:
            self._stopped.release()

    def _watch(self, frame, event, function):
        if event == "c_call" and function.__name__ in FILE_CALLS:
            self._stopped.release()
            self._go.acquire()

    def step(self):
        self._go.release()
        self._stopped.acquire()


def saver(kind, path, last):
    """A buffer whose next save to `path` is of this kind, and whose newest step is `last`."""
    buffer = jr.load(path) if kind == "delta" else counting(2000)
    buffer.add(x=last)
    return buffer


@pytest.mark.parametrize("kinds", PAIRS, ids="-".join)
def test_without_locks_a_checkpoint_loads_however_two_saves_interleave(path, monkeypatch, kinds):
    monkeypatch.setattr(fcntl, "flock", only_local)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    random, refusals = Random("-".join(kinds)), 0
    for _ in range(12):
        shutil.rmtree(path, ignore_errors=True)
        if "first" not in kinds:
            counting(2000).save(path)
        saves = [SteppedSave(saver(kind, path, -number), path) for number, kind in enumerate(kinds)]
        for save in itertools.cycle(saves):
            for _ in range(random.choice([1, 2, 4, 8, 30])):
                if save.outcome is None:
                    save.step()
            if path.exists() or save.outcome == "saved":
                assert jr.load(path).get(1999).x == 1999
            if all(each.outcome is not None for each in saves):
                break
        for save in saves:
            assert save.outcome == "saved" or isinstance(save.outcome, BlockingIOError), save.outcome
            refusals += save.outcome != "saved"
    assert 0 < refusals < 2 * 12
